"""One launch: its launcher's process, the requests to stop it, and leaving nothing behind."""

import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hpcshard.checkpoint.outage import mount_of
from hpcshard.core.clock import Stopwatch
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import HUNG, STOPPED_EARLY, Mailbox, Status, decisive
from hpcshard.launch.schedulers.base import say

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_KEPT_BYTES = 1 << 18
_ERROR_LINES = 40
_TERMINATE_SECONDS = 5
_LOOK_SECONDS = 0.02
_QUIET_SECONDS, _BACKLOG_SECONDS = 0.25, 2
_prctl = ctypes.CDLL(None).prctl
POLL_SECONDS = 0.1
_STATUS_SECONDS = 1.0
_EXIT_SECONDS = 15.0  # For ranks that have reported a hang.
_HELD_UP_SECONDS = 5.0  # For members that have finished, once the others have stopped.
_REPORT_SECONDS = 15.0  # The ranks' own report of a hang says more, so it gets a head start.


class Reaper:
    """Adopts the descendants of launchers that have died, so that it can end them."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._spared = _children()  # What a job script started before `exec hpcshard launch`.

    def sweep(self) -> None:
        while orphans := _children() - self._spared:
            for pid in orphans:
                try:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                except OSError:
                    self._spared.add(pid)


class LauncherProcess:
    """A running launcher, in a session of its own, so that Ctrl-C reaches only the supervisor.

    No lasting thread copies its output: a killed supervisor would send one TERM for each of its
    threads, and on a second, Open MPI's launcher exits and leaves its ranks running. If it
    `is_quiet`, its output is dropped, and its errors are kept only for `error_text`.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], *, is_quiet: bool = False
    ) -> None:
        self._is_quiet = is_quiet
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if is_quiet else None,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=_end_with_supervisor,
            )
        except OSError as error:
            raise HpcshardError(f"cannot run {command[0]}: {error.strerror}") from None
        assert self._process.stderr is not None
        self._pipe, self._stderr = self._process.stderr, bytearray()

    def wait(self, seconds: float) -> int | None:
        """The exit status as a shell would give it, or None if it is still running."""
        give_up = time.monotonic() + seconds
        self._copy_until_exit(give_up)
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(max(give_up - time.monotonic(), 0))
            return 128 - status if status < 0 else status
        return None

    @contextmanager
    def unattended(self) -> Iterator[None]:
        """For a rare, slow block with no `wait`, in which a full pipe would stop the ranks."""
        is_over = threading.Event()

        def copy() -> None:
            while not (is_over.is_set() or self._pipe.closed):
                self._copy_chunk()

        copier = threading.Thread(target=copy)
        copier.start()
        try:
            yield
        finally:
            is_over.set()
            copier.join()

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def end(self) -> None:
        """TERM first, on which launchers end their ranks on other hosts."""
        self._process.terminate()
        if self.wait(_TERMINATE_SECONDS) is None:
            self._process.kill()
            self._process.wait()
        # A wrapper's filter outlives it, and a sweep would cut off the filter's last lines.
        self._drain(_BACKLOG_SECONDS, _QUIET_SECONDS)

    def error_text(self) -> str:
        """The part of standard error that says why the job failed. Call it after a sweep."""
        self._drain(_TERMINATE_SECONDS)
        self._pipe.close()
        return telling_part(self._stderr.decode(errors="replace"))

    def _copy_until_exit(self, give_up: float) -> None:
        while not self._pipe.closed and time.monotonic() < give_up:
            is_last = self._process.poll() is not None
            self._copy_chunk()
            if is_last:  # An orphan may hold the pipe open.
                return

    def _drain(self, seconds: float, quiet_seconds: float = math.inf) -> None:
        """Copy until the pipe closes or falls quiet, for at most `seconds`."""
        give_up = time.monotonic() + seconds
        while not self._pipe.closed and (left := give_up - time.monotonic()) > 0:
            if not self._copy_chunk(min(quiet_seconds, left)):
                return

    def _copy_chunk(self, seconds: float = _LOOK_SECONDS) -> bool:
        """False if the pipe was silent for `seconds`."""
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        if not poller.poll(1000 * seconds):
            return False
        if not (chunk := os.read(self._pipe.fileno(), 1 << 16)):
            self._pipe.close()
        self._stderr = (self._stderr + chunk)[-_KEPT_BYTES:]
        if sys.stderr and not self._is_quiet:  # None under `2>&-`.
            with suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
        return True


def telling_part(stderr: str) -> str:
    """From the first abort or else the last traceback, since launchers add pages of their own."""
    lines = stderr.strip().splitlines()
    aborts = [at for at, line in enumerate(lines) if line.endswith("ends the job:")]
    tracebacks = [at for at, line in enumerate(lines) if line.startswith("Traceback (")]
    lines = lines[(aborts[:1] or tracebacks[-1:] or [-_ERROR_LINES])[0] :]
    # Frames are indented, and the exception follows them.
    end = next((at for at, line in enumerate(lines) if at > 1 and line[:1] != " "), len(lines))
    return "\n".join(lines[: end + _ERROR_LINES])


def _end_with_supervisor() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM.value, 0, 0, 0)
    # Its standard error is then a closed pipe, and a word there must not cut its clean-up short.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _children() -> set[int]:
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(folder.name))
    return found


class Signals:
    """The signals that the supervisor has received. Handlers only note them."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, lambda got, _: self.received.append(signal.Signals(got)))

    @property
    def final(self) -> signal.Signals | None:
        """The first that means "stop for good", whereas USR1 means "save and come back"."""
        return next((number for number in self.received if number != signal.SIGUSR1), None)


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    statuses: list[Status]
    """One for each Run that the command opened."""
    was_asked: bool
    """Whether the supervisor had asked it to stop."""
    seconds: float
    no_relaunch: str = ""
    """Why its failure is final, if the command said so."""

    @property
    def status(self) -> Status | None:
        return decisive(self.statuses)

    @property
    def is_planned(self) -> bool:
        """The record counts, since launchers report all sorts of statuses for a planned stop."""
        return self.status.state == "stopped" if self.status else self.exit_status == STOPPED_EARLY

    @property
    def is_finished(self) -> bool:
        return self.exit_status == 0 and not self.is_planned


class Attempt:
    """One launch, from the start of its launcher to its exit."""

    def __init__(
        self,
        process: LauncherProcess,
        mailbox: Mailbox,
        signals: Signals,
        grace: float,
        startup_limit: float | None = None,
        lag: float = 0.0,
    ) -> None:
        self._process, self._mailbox, self._signals, self._grace = process, mailbox, signals, grace
        self._startup_limit = startup_limit
        self.startup_seconds = 0.0
        """For how long the command ran before it opened a Run."""
        self._was_asked = False
        self._statuses: dict[tuple[int, str], Status] = {}
        self._lag = lag
        """How old a status may be, should the mailbox fail to get a fresh view."""
        self._has_spread_stop = False
        self._mounts: dict[str, str | None] = {}
        """Of each run folder as seen from this host, which need not have it at all."""
        self._forced_status: int | None = None
        """The exit status of a launch that the supervisor ended."""
        self._start_up, self._delay = Stopwatch(), Stopwatch()
        self._silences: defaultdict[tuple[int, str], Stopwatch] = defaultdict(Stopwatch)

    def watch(
        self, wants_relaunch: Callable[[], str | None], on_term: Callable[[list[Status]], None]
    ) -> Outcome:
        began = next_look = time.monotonic()
        handled = 0
        while (exit_status := self._process.wait(POLL_SECONDS)) is None:
            if handled < len(self._signals.received):
                handled += 1
                so_far = self._signals.received[:handled]
                if so_far[-1] == signal.SIGTERM:
                    with self._process.unattended():  # A scheduler may take minutes to answer.
                        self._read_status()
                        on_term(list(self._statuses.values()))
                self._on_signal(so_far)
            elif not self._was_asked and (reason := wants_relaunch()):
                self._ask_to_stop(reason)
            elif time.monotonic() >= next_look:
                next_look = time.monotonic() + _STATUS_SECONDS
                self._end_if_overdue()
        status = self._last_status(exit_status)
        if status and status.state == "hung":
            self._forced_status = HUNG
        elif status and status.state == "running" and not (exit_status or self._forced_status):
            # A wrapper script or `| tee` hides the status of a rank that was killed.
            say("the command exited with 0, but its Run was cut off")
            self._forced_status = 1
        seconds = time.monotonic() - began
        statuses = list(self._statuses.values())
        exit_status = self._forced_status or exit_status
        return Outcome(exit_status, statuses, self._was_asked, seconds, self._mailbox.no_relaunch())

    def visible_runs(self) -> list[Status]:
        """The statuses of the runs whose folders this host has seen, each with its mount here."""
        seen = ((status, self._mounts[status.folder]) for status in self._statuses.values())
        return [msgspec.structs.replace(it, mount=mount) for it, mount in seen if mount is not None]

    def _read_status(self) -> Status | None:
        self._statuses |= self._mailbox.statuses()
        for folder in {folder for _, folder in self._statuses} - self._mounts.keys():
            self._mounts[folder] = mount_of(Path(folder)) if os.access(folder, os.W_OK) else None
        return decisive(self._statuses.values())

    def _last_status(self, exit_status: int) -> Status | None:
        """After an orderly exit, a run that still seems to be running may be a cached view."""
        is_orderly = exit_status in (0, STOPPED_EARLY) and not self._forced_status
        give_up = time.monotonic() + self._lag * is_orderly
        while (status := self._read_status()) and status.state == "running":
            if time.monotonic() >= give_up or self._signals.final:
                break
            time.sleep(_STATUS_SECONDS)
        return status

    def _on_signal(self, so_far: list[signal.Signals]) -> None:
        number, status = so_far[-1], self._read_status()
        has_nothing_to_save = status is None or status.state in ("finished", "left")
        is_second_ctrl_c = number == signal.SIGINT and so_far.count(number) > 1
        if is_second_ctrl_c or (number != signal.SIGUSR1 and has_nothing_to_save):
            say(f"{number.name}: ending the job")
            self._was_asked = True
            self._end(128 + number)
        elif not self._was_asked:
            self._ask_to_stop(f"{number.name} to hpcshard launch")
            if number == signal.SIGINT:
                say("press Ctrl-C again to end it without saving")

    def _ask_to_stop(self, reason: str) -> None:
        say(f"{reason}: asking the job to save and stop")
        self._was_asked = True
        try:
            self._mailbox.ask_to_stop(reason)
            is_listening = self._read_status() is not None
        except OSError:
            is_listening = False
        if not is_listening:  # Either it has nothing to lose yet, or it has its own handler.
            self._process.send(signal.SIGUSR1)

    def _end_if_overdue(self) -> None:
        status = self._read_status()
        state = status.state if status else "starting"
        is_split = self._spread_stop()
        delay = self._delay.unchanged_for((self._was_asked, state, is_split))
        if status is None:
            self.startup_seconds = seconds = self._start_up.unchanged_for(None)
        if status is None and self._startup_limit and seconds > self._startup_limit:
            say(f"the job has not resumed after {seconds:.0f} s, unlike before. Ending it")
            self._end(HUNG)
        elif silence := self._overlong_silence():
            say(f"rank 0 is behind: no sign of life for {silence:.0f} s. Ending the job")
            self._end(HUNG)
        elif state == "stopped" and is_split and delay > min(_HELD_UP_SECONDS, self._grace):
            say("every run has saved, but those that had finished still wait. Ending the job")
            self._end(STOPPED_EARLY)
        elif state == "hung" and delay > _EXIT_SECONDS:
            self._end(HUNG)
        elif delay > self._grace and (
            state == "stopped" or is_split or (self._was_asked and state != "finished")
        ):
            say(f"the job has not exited within --grace {self._grace:g} s. Ending it")
            self._end(HUNG)
        elif delay > self._grace and self._was_asked and (final := self._signals.final):
            say(f"{final.name}: the run has finished, but not the script. Ending the job")
            self._end(128 + final)

    def _spread_stop(self) -> bool:
        """Whether only some members have stopped. They can come back only if the others do too."""
        stopped = {key[0]: it for key, it in self._statuses.items() if it.state == "stopped"}
        is_split = bool(stopped and {member for member, _ in self._statuses} - stopped.keys())
        if is_split and not (self._was_asked or self._has_spread_stop):
            first = stopped[min(stopped)]
            with suppress(OSError):
                self._mailbox.ask_to_stop(f"{first.folder} stopped: {first.reason}")
                self._has_spread_stop = True
        return is_split

    def _overlong_silence(self) -> float | None:
        """That of a run whose watchdog should have reported by now."""
        for key, status in self._statuses.items():
            silence = self._silences[key].unchanged_for(status)
            timeout = status.hang_timeout if status.state == "running" else None
            if timeout and silence > timeout + _REPORT_SECONDS + self._lag:
                return silence
        return None

    def _end(self, exit_status: int) -> None:
        self._forced_status = exit_status  # A launcher that is told to end may well exit with 0.
        self._process.end()
