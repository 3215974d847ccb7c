"""Launches a command again and again, on the hosts that there are, until it finishes."""

import math
import os
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hpcshard.checkpoint import outage
from hpcshard.core.checks import counted
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import (
    EARLIER_RUNS_VARIABLE,
    HANG_TIMEOUT_VARIABLE,
    MAILBOX_VARIABLE,
    STOPPED_EARLY,
    Mailbox,
    Status,
    write_record,
)
from hpcshard.launch import rank
from hpcshard.launch.attempt import POLL_SECONDS, Attempt, LauncherProcess, Outcome, Reaper, Signals
from hpcshard.launch.launchers import OVERLAP, Launcher, unreachable
from hpcshard.launch.placement import (
    AvailableHosts,
    Host,
    RankRange,
    describe_request,
    host_of,
    place,
    total_slots,
)
from hpcshard.launch.requests import has_unserved_stop
from hpcshard.launch.schedulers.base import (
    STOP_BY_VARIABLE,
    JobState,
    Scheduler,
    SchedulerError,
    say,
)
from hpcshard.launch.state import MOST_STALLS, StateFolder

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_BAD_COMMAND = (2, rank.NOT_EXECUTABLE, rank.NOT_FOUND)  # 2 is argparse's, and Python's own.
_REPROBE_SECONDS = 10.0
_CANCELLED = 143
_CAUSES = {JobState.PREEMPTED: "preempted", JobState.OUT_OF_TIME: "the time limit has passed"}


@dataclass(frozen=True)
class Options:
    """The checked arguments of `hpcshard launch`."""

    command: list[str]
    ranks: RankRange
    max_restarts: int
    hang_timeout: float | None
    grace: float
    hold: float


class Supervisor:
    """The relaunch loop. Methods that return `int | None` give the exit status if it is over."""

    def __init__(
        self, options: Options, scheduler: Scheduler, launcher: Launcher, folder: StateFolder
    ) -> None:
        self._options, self._scheduler, self._launcher = options, scheduler, launcher
        self._folder, self._state = folder, folder.state
        self._signals, self._reaper = Signals(), Reaper()
        self._usable: list[Host] = []
        self._running: list[Host] = []
        self._lost: set[str] = set()
        self._runs: dict[str, Status] = {}
        self._working_folder = os.path.realpath(os.curdir)
        self._will_return = False

    def run(self) -> int:
        try:
            while (exit_status := self._launch_once()) is None:
                pass
            return exit_status
        finally:
            self._reaper.sweep()
            if not self._will_return:
                self._folder.remove()
            elif hosts := self._state.set_aside:
                try:
                    self._scheduler.exclude(hosts)
                except SchedulerError as error:
                    say(f"the job may be given {', '.join(hosts)} again, to leave idle: {error}")

    def _launch_once(self) -> int | None:
        self._running = self._wait_for_hosts()
        if away := self._wait_for_folders():
            return self._leave(self._scheduler.state(), f"{away} is out of reach")
        if self._signals.received:
            return self._leave(self._scheduler.state(), "a signal came between launches")
        if not self._running:
            least = counted(self._options.ranks.least, "rank")
            return self._leave(self._scheduler.state(), f"too few hosts are left for {least}")
        outcome, error = self._launch()
        return 0 if outcome.is_finished else self._after(outcome, error)

    def _launch(self) -> tuple[Outcome, str]:
        options, hosts, threads = self._options, self._running, self._state.threads
        mailbox = self._folder.next_mailbox()
        self._publish_hosts(mailbox)
        variables = self._scheduler.rank_variables() | dict.fromkeys(THREAD_VARIABLES, str(threads))
        variables[MAILBOX_VARIABLE] = str(mailbox.folder)
        if mailbox.earlier_runs.exists():
            variables[EARLIER_RUNS_VARIABLE] = str(mailbox.earlier_runs)
        if options.hang_timeout:
            variables[HANG_TIMEOUT_VARIABLE] = str(options.hang_timeout)
        if self._scheduler.stop_by < math.inf:
            variables[STOP_BY_VARIABLE] = str(int(self._scheduler.stop_by))
        if "PYTHONUNBUFFERED" not in os.environ:  # Or a rank that is killed takes its log along.
            variables["PYTHONUNBUFFERED"] = "1"
        words = self._launcher.command(hosts, mailbox.folder / "hosts")
        say(
            f"launch {self._state.launches}: {counted(total_slots(hosts), 'rank')} on "
            f"{counted(len(hosts), 'host')}, {counted(threads, 'thread')} each: "
            f"{shlex.join(words + options.command)}"
        )
        command = words + rank.wrapped(options.command, variables)
        process = LauncherProcess(command, self._launcher.environment)
        try:
            limit, lag = self._state.startup_limit(options.hang_timeout), self._folder.lag
            attempt = Attempt(process, mailbox, self._signals, options.grace, limit, lag)
            outcome = attempt.watch(lambda: self._new_shape(mailbox), self._requeue_if_out_of_time)
        finally:
            process.end()
            self._reaper.sweep()
        self._runs |= {status.folder: status for status in attempt.visible_runs()}
        if outcome.status or limit:  # One that was ended for being slow earns the next more time.
            self._state.note_startup(attempt.startup_seconds)
        return outcome, process.error_text()

    def _place(self) -> list[Host]:
        unusable = {*self._lost, *(self._state.set_aside or ())}
        self._usable = [host for host in self._scheduler.hosts() if host.name not in unusable]
        return place(self._state.resize, self._options.ranks, self._usable)

    def _publish_hosts(self, mailbox: Mailbox) -> None:
        ranks, quick = self._options.ranks, self._state.quick_resizes
        hosts = AvailableHosts(self._usable, self._running, ranks, quick)
        write_record(mailbox.available_hosts, hosts)

    def _new_shape(self, mailbox: Mailbox) -> str | None:
        if self._notice_edit():
            if self._place() != self._running:
                return "the hostfile changed"
            self._publish_hosts(mailbox)
        return None

    def _notice_edit(self) -> bool:
        """Whether the hosts have changed, which gives the lost ones another chance."""
        if has_changed := self._scheduler.has_changed():
            self._lost.clear()
        return has_changed

    def _requeue_if_out_of_time(self, statuses: list[Status]) -> None:
        """At once, since the scheduler may kill the supervisor before the ranks have stopped."""
        if self._scheduler.state() is JobState.OUT_OF_TIME:
            stalls = 0 if self._state.note(*statuses) else self._state.stalls + 1
            if stalls < MOST_STALLS:
                self._state.stalls = stalls
                self._requeue(_CAUSES[JobState.OUT_OF_TIME])

    def _after(self, outcome: Outcome, error: str) -> int | None:
        """Decide what follows a launch that did not finish."""
        ranks = (rank for status in outcome.statuses for rank in status.faulty or ())
        if faulty := list(dict.fromkeys(host_of(rank, self._running) for rank in ranks)):
            say(f"setting {', '.join(faulty)} aside: an audit has found it at fault")
            self._state.set_aside = [*(self._state.set_aside or ()), *faulty]
        if any(it.is_final or has_unserved_stop(Path(it.folder)) for it in outcome.statuses):
            if not outcome.is_planned:
                say(f"failed with status {outcome.exit_status} while it was asked to stop")
            say("stopped by `hpcshard stop`. Run the same command to go on")
            return STOPPED_EARLY if outcome.is_planned else outcome.exit_status
        job, state = self._scheduler.state(), self._state
        has_advanced = state.note(
            *outcome.statuses, planned_after=outcome.is_planned * outcome.seconds
        )
        is_own_stop = job is JobState.RUNNING and outcome.is_planned and not outcome.was_asked
        if not has_advanced and (is_own_stop or self._has_used_its_time(job)):
            state.stalls += 1
            if state.is_stuck:
                say(
                    f"giving up: the job stopped {MOST_STALLS} times without a new checkpoint. "
                    "If its time ran out, give it a longer limit"
                )
                return 1
        reason = (outcome.status and outcome.status.reason) or f"status {outcome.exit_status}"
        if job is not JobState.RUNNING or self._signals.received:
            return self._leave(job, reason)
        if not outcome.is_planned and not outcome.was_asked:
            return self._after_failure(outcome, error, has_advanced=has_advanced)
        is_resize = outcome.status is not None and outcome.status.resize is not None
        is_time_up = is_own_stop and self._scheduler.stop_by < math.inf
        if (self._scheduler.has_allocation or is_time_up) and not is_resize:
            return self._leave(job, reason)
        say(f"the job stopped ({reason})")
        return None

    def _has_used_its_time(self, job: JobState) -> bool:
        """USR1 counts, since `sbatch --signal=B:USR1` sends it in every allocation."""
        was_warned = bool(self._signals.received) and not self._signals.final
        return job is JobState.OUT_OF_TIME or (
            job is JobState.RUNNING and was_warned and self._scheduler.has_allocation
        )

    def _after_failure(self, outcome: Outcome, error: str, *, has_advanced: bool) -> int | None:
        state, most = self._state, self._options.max_restarts
        if away := self._away():  # No fault of the job's, so it costs none of its tries.
            say(f"failed with status {outcome.exit_status} while {away} was out of reach")
            return None
        self._probe()
        left = {host.name for host in self._scheduler.hosts()} - self._lost
        if gone := [host.name for host in self._running if host.name not in left]:
            say(f"lost {', '.join(gone)}")
            self._launcher.environment |= OVERLAP
        else:
            state.stalls += 1
            if state.resize is not None and not has_advanced:  # It may not fit the script's mesh.
                request = describe_request(state.resize)
                say(f"dropping the request for {request}: no checkpoint came of it")
                state.resize = None
        state.first_failure = state.first_failure or (outcome.exit_status, error)
        has_ever_run = bool(state.saved)  # Then a missing file is the file system's fault.
        if outcome.no_relaunch and not gone:
            say(f"giving up: {outcome.no_relaunch}")
            return 1
        if left and left <= {*(state.set_aside or ())} and not self._scheduler.is_batch:
            say("giving up: no other host is left")
            return outcome.exit_status or 1
        if outcome.exit_status in _BAD_COMMAND and not has_ever_run and not gone:
            say(f"giving up: status {outcome.exit_status} means that the command line is wrong")
            return outcome.exit_status
        if state.is_stuck or state.restarts >= most:
            why = f"--max-restarts {most} is used up"
            if state.is_stuck:
                why = f"{MOST_STALLS} launches in a row failed with no new checkpoint between them"
            exit_status, first_error = state.first_failure
            say(f"giving up: {why}. The original failure had status {exit_status}:\n{first_error}")
            return exit_status
        state.restarts += 1
        when = f" in {state.pause:g} s" if state.pause else ""
        say(f"failed with status {outcome.exit_status}; restart {state.restarts} of {most}{when}")
        resume_at = time.monotonic() + state.pause
        while time.monotonic() < resume_at and not self._signals.received:
            time.sleep(POLL_SECONDS)
            self._notice_edit()
        return None

    def _leave(self, job: JobState, reason: str) -> int:
        """Leave these hosts, and come back through the queue unless the user said to stop."""
        final = self._signals.final
        if job is JobState.REQUEUED:
            self._keep_state()
            say(f"{self._scheduler.name} has requeued the job")
        elif job is JobState.CANCELLED:
            say("the job was cancelled")
            return _CANCELLED
        elif job is JobState.RUNNING and final:
            say(f"stopped by {final.name}. Run the same command to go on")
            return 128 + final
        elif self._scheduler.has_allocation:
            self._requeue(_CAUSES.get(job, reason))
        else:
            say(f"stopped ({reason}). Run the same command to go on")
        return STOPPED_EARLY

    def _requeue(self, reason: str) -> None:
        self._keep_state()
        say(f"requeueing job {self._scheduler.job_id} ({reason})")
        try:
            self._scheduler.requeue()
        except SchedulerError as error:
            self._will_return = self._scheduler.state() is JobState.REQUEUED
            if not self._will_return:
                say(f"the job was not requeued: {error}. Submit it again to go on")

    def _keep_state(self) -> None:
        with suppress(OSError):  # An outage must not keep the job from being requeued.
            self._folder.save()
        self._will_return = True

    def _probe(self) -> None:
        lost = unreachable(self._scheduler.hosts(), self._launcher, self._folder.path)
        self._lost = {host.name for host in lost}
        self._reaper.sweep()

    def _away(self) -> str | None:
        """A folder of the job's whose file system has gone away, if there is one."""
        if self._folder.is_away():
            return str(self._folder.path)
        return next((name for name, status in self._runs.items() if outage.is_away(status)), None)

    def _wait_for_folders(self) -> str | None:
        """Returns the one that is still away on a signal, or after --hold."""
        if away := self._away():
            say(f"{away} is out of reach. Holding for up to {self._options.hold:g} s")
            give_up = time.monotonic() + self._options.hold
            while away and time.monotonic() < give_up and not self._signals.received:
                time.sleep(outage.LOOK_SECONDS)
                away = self._away()
            with suppress(OSError):  # After a remount, the old one leads nowhere.
                os.chdir(self._working_folder)
        return away

    def _wait_for_hosts(self) -> list[Host]:
        """Where to launch. Empty on a signal, or if too few hosts are left for too long."""
        began = probed = time.monotonic()
        least, has_said = self._options.ranks.least, False
        while not self._signals.received:
            self._notice_edit()
            if placed := self._place():
                return placed
            slots = counted(total_slots(self._usable), "slot")
            if aside := self._state.set_aside:
                slots += f" without {', '.join(aside)}"
            shortage = f"the hosts have {slots}, but the job needs at least {least}"
            if self._scheduler.has_allocation:  # It cannot grow, so waiting is no use.
                if self._running:
                    break
                raise HpcshardError(
                    f"{shortage}. Ask for more nodes, raise --ranks-per-node, or lower --np"
                )
            if time.monotonic() - began >= self._options.hold:
                break
            if not has_said:
                say(f"{shortage}. Holding for up to {self._options.hold:g} s")
                has_said = True
            if self._lost and time.monotonic() - probed > _REPROBE_SECONDS:
                self._probe()
                probed = time.monotonic()
            time.sleep(POLL_SECONDS)
        return []
