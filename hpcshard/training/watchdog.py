"""Says who holds up a job that makes no progress, and ends it if it will never go on.

Steps are collective, so all ranks fall silent together. Each then leaves its stack in a shared
folder, and one reads them all. A rank that left none is the one that froze. Silence alone proves no
hang, since a rank may be evaluating, so it ends a job only under a timeout of the user's.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from statistics import median_low
from typing import NamedTuple

from hpcshard.comm.abort import abort_job
from hpcshard.comm.consensus import Group
from hpcshard.comm.runtime import traffic
from hpcshard.comm.signals import StopSignals
from hpcshard.core.clock import Stopwatch
from hpcshard.core.errors import log
from hpcshard.core.records import HUNG
from hpcshard.training.hang_folder import FRESH_ROUNDS, HangFolder
from hpcshard.training.stacks import StackDump, place_of, stack_texts, stacks, who_is_behind
from hpcshard.training.status import Ending, RunStatus

_QUIET_SECONDS, _STANDSTILL_SECONDS, _STOPPING_SECONDS = 60.0, 300.0, 15.0
_USUAL_STEPS = 10  # No limit is shorter than so many.
_ROUND_SECONDS, _RANKS_A_ROUND = 3.0, 128  # A round takes that much longer for so many more ranks.
_WORK_SECONDS = 0.02  # Of the processor. A thread that only polls for its data uses less.
_TICK_SECONDS = 0.25
_COLLECT_SECONDS = 3.0
_REPORT_SECONDS = 30.0
_STDERR = 2


class Limits(NamedTuple):
    """The seconds after which a watchdog acts."""

    look: float
    """Of silence: the ranks begin to exchange their stacks."""
    report: float
    """Of silence: one prints them."""
    standstill: float
    """In which all ranks only wait for each other."""
    stopping: float
    """The same, once a stop has been asked for."""
    idle: float
    """In which no rank works, after a stop has been asked for."""

    @classmethod
    def after(cls, usual: float, longest: float, timeout: float | None) -> "Limits":
        """For a run with such gaps between its steps. A user's `timeout` replaces `standstill`."""
        steps, known = _USUAL_STEPS * usual, 2 * longest
        return cls(
            look=max(_QUIET_SECONDS, steps),
            report=max(_QUIET_SECONDS, steps, known),
            standstill=timeout or max(_STANDSTILL_SECONDS, steps),
            stopping=max(_STOPPING_SECONDS, steps),
            idle=max(_STANDSTILL_SECONDS, steps, known),
        )


def why_hopeless(
    dumps: Mapping[int, StackDump], ranks: int, limits: Limits, *, spans_job: bool, meshes: int = 1
) -> str | None:
    """Why the job must end, if it must. `dumps` are those of the ranks that answer. Pure."""
    places, waited = (
        [d.place for d in dumps.values()],
        min(d.waited_seconds for d in dumps.values()),
    )
    # The script's own collective may be slow, or wait for ranks outside the mesh. Not so in a step.
    is_deadlock = all(place.is_waiting for place in places) or (
        spans_job and any(place.is_in_step for place in places)
    )
    if len(dumps) < ranks or not is_deadlock or (meshes > 1 and not spans_job):
        waited = 0.0
    stop = max(dump.stop_seconds for dump in dumps.values())
    idle = min(stop, *(dump.idle_seconds for dump in dumps.values()))
    if (stop and waited >= limits.stopping) or idle >= limits.idle:
        return "a stop was asked for, and cannot be served"
    return "no rank can go on" if waited >= limits.standstill else None


class _Activity:
    """Times how long a thread has waited, or done no work, by a look at it on every tick."""

    def __init__(self) -> None:
        self._waiting, self._idling = Stopwatch(), Stopwatch()
        self._works, self._used = 0, 0.0
        self.place, self.waited_seconds, self.idle_seconds = place_of(None), 0.0, 0.0

    def look(self, thread: int, beat: int) -> None:
        frame = sys._current_frames().get(thread)
        self.place = place = place_of(frame)
        is_waiting = bool(place.is_waiting or place.collective)
        used = time.clock_gettime(time.pthread_getcpuclockid(thread)) if frame else self._used
        if is_waiting or abs(used - self._used) > _WORK_SECONDS:
            self._works, self._used = self._works + (not is_waiting), used  # MPI spins as it waits.
        moves = beat, traffic.count
        self.waited_seconds = is_waiting * self._waiting.unchanged_for((moves, is_waiting))
        self.idle_seconds = self._idling.unchanged_for((moves, self._works))


class Watchdog:
    """A thread that watches the one that created it. Construction is collective."""

    def __init__(self, world: Group, status: RunStatus, signals: StopSignals) -> None:
        self._timeout, self._status, self._signals = status.hang_timeout, status, signals
        self._rank, self._spans_job = world.job_rank, world.spans_job
        self._hosts = [h for _, h in sorted(world.allgather((self._rank, socket.gethostname())))]
        launch = world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        self._folder = HangFolder(status.run / "hangs" / launch, self._rank, world.size)
        self._round_seconds = _ROUND_SECONDS * (1 + world.size / _RANKS_A_ROUND)
        self._trainer, self._beats, self._step = threading.get_ident(), 0, status.first_step
        self._gaps: deque[float] = deque(maxlen=_USUAL_STEPS)
        self._longest_gap = 0.0
        self._beat_at = time.monotonic()
        self._activity, self._stopping = _Activity(), Stopwatch()
        self._begin_silence()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hpcshard watchdog", daemon=True)
        self._postpone_dump()
        self._thread.start()

    def beat(self, step: int) -> None:
        now = time.monotonic()
        if step != self._step:
            self._gaps.append(gap := now - self._beat_at)
            self._longest_gap = max(self._longest_gap, gap)
        self._step, self._beat_at, self._trainer = step, now, threading.get_ident()
        self._beats += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._folder.close(_COLLECT_SECONDS)

    def _watch(self) -> None:
        silence = Stopwatch()
        while not self._closed.wait(_TICK_SECONDS):
            self._postpone_dump()
            if seconds := silence.unchanged_for(beat := self._beats):
                self._on_silence(beat, seconds)
            else:
                self._begin_silence()
            self._status.heartbeat()
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()

    def _postpone_dump(self) -> None:
        """It happens only if a call holds the GIL, and so keeps the watchdog from reporting.

        A process has one such timer, so without a timeout it is left to the script.
        """
        if self._timeout:
            faulthandler.dump_traceback_later(self._timeout + 2 * _TICK_SECONDS, file=_STDERR)

    def _begin_silence(self) -> None:
        self._next_round, self._rounds, self._strikes, self._has_reported = 0.0, 0, 0, False
        self._folder.withdraw()

    def _on_silence(self, beat: int, seconds: float) -> None:
        self._activity.look(self._trainer, beat)
        number = self._signals.received
        stop_seconds = bool(number) * self._stopping.unchanged_for((beat, number))
        if self._timeout and seconds >= self._timeout:
            self._time_out(self._dump(beat, seconds, stop_seconds), self._timeout)
        usual = median_low(self._gaps.copy() or [0.0])  # Of two, not the one that compiled.
        limits = Limits.after(usual, self._longest_gap, self._timeout)
        is_time = seconds >= (min(limits.look, limits.stopping / 2) if number else limits.look)
        if is_time and seconds >= self._next_round:
            self._next_round, self._rounds = seconds + self._round_seconds, self._rounds + 1
            self._judge(self._dump(beat, seconds, stop_seconds), limits)

    def _dump(self, beat: int, seconds: float, stop_seconds: float) -> StackDump:
        seen = self._activity
        times = seconds, seen.waited_seconds, seen.idle_seconds, stop_seconds
        texts = stack_texts(self._trainer)
        return StackDump(socket.gethostname(), self._step, *texts, seen.place, beat, *times)

    def _judge(self, own: StackDump, limits: Limits) -> None:
        answers = self._folder.exchange(own)
        dumps = answers | {self._rank: own}
        is_judge = min(dumps) == self._rank and self._rounds > FRESH_ROUNDS
        why = why_hopeless(
            dumps, len(self._hosts), limits, spans_job=self._spans_job, meshes=traffic.meshes
        )
        # It must hold for longer than an answer counts, so that none of them is out of date.
        self._strikes = self._strikes + 1 if why and is_judge else 0
        head = f"no progress for {own.silent_seconds:.0f} s"
        if self._strikes > FRESH_ROUNDS:
            _exit_soon()
            abort_job(HUNG, lambda: self._report(f"{head}, and {why}", dumps), in_turn=not answers)
        is_due = own.silent_seconds >= limits.report + FRESH_ROUNDS * self._round_seconds
        # With no file system, every rank would take itself for the judge.
        if is_judge and is_due and not self._has_reported and (answers or self._rank == 0):
            self._has_reported = True
            summary = f"{head}; {who_is_behind(dumps, self._hosts)}"
            log.warning("hpcshard: %s\n%sThe job goes on waiting", summary, stacks(dumps))

    def _time_out(self, own: StackDump, timeout: float) -> None:
        def final_dumps() -> dict[int, StackDump]:
            found = self._folder.read(range(len(self._hosts))).items()
            return {r: dump for r, dump in found if dump.silent_seconds >= timeout} | {
                self._rank: own
            }

        faulthandler.cancel_dump_traceback_later()
        _exit_soon()
        self._folder.post(own)
        give_up = time.monotonic() + _COLLECT_SECONDS
        while time.monotonic() < give_up and (self._rank or len(final_dumps()) < len(self._hosts)):
            time.sleep(_TICK_SECONDS)
        abort_job(HUNG, lambda: self._report(f"no progress for {timeout:g} s", final_dumps()))

    def _report(self, head: str, dumps: Mapping[int, StackDump]) -> None:
        summary = f"{head}; {who_is_behind(dumps, self._hosts)}"
        where = f"The stacks of all threads are in {self._folder.path}"
        print(f"{summary}\n{stacks(dumps)}{where}", file=sys.stderr, flush=True)
        self._status.end(Ending("hung", dumps[self._rank].step, summary))


def _exit_soon() -> None:
    """The file system may be what hangs, so a last report has a time limit too."""
    threading.Timer(_REPORT_SECONDS, os._exit, [HUNG]).start()
