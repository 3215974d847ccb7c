"""Decides, alike on all ranks, when a run must stop: on a signal, a request or the deadline."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from hpcshard.checkpoint.run_folder import FLAG_BITS, RunFolder
from hpcshard.comm.consensus import Group
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.signals import StopSignals
from hpcshard.core.checks import positive
from hpcshard.core.clock import PHASES
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import HANG_TIMEOUT_VARIABLE, ResizeRequest
from hpcshard.launch import requests
from hpcshard.launch.placement import checked_request, describe_request
from hpcshard.launch.schedulers.base import Scheduler, SchedulerError
from hpcshard.training.status import Ending, RunStatus
from hpcshard.training.watchdog import Watchdog

_REFRESH_SECONDS = 300.0  # A time limit can be changed while the job runs.
_EXIT_SECONDS = 5.0  # For the ranks to exit and the job to requeue itself.
_SAFETY_FACTOR = 2.0  # The last save may have to wait for one that is under way.
_UNMEASURED_SAVE_SHARE = 0.1
_UNMEASURED_SAVE_SECONDS = 300.0

# Above the run folder's flags.
WANTS_VOTE, WANTS_SAVE, IS_INTERRUPTED, OPENS_LOOP, CLOSES_RUN = (
    1 << FLAG_BITS + bit for bit in range(5)
)
_LONG_WAIT_SECONDS = 0.5


class Deadline:
    """Tells when a run must stop in order to save before its allocation ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.end, self._started = min(scheduler.end_time, scheduler.stop_by), time.time()
        self._step: int | None = None
        self._steps = 0
        self._step_began = self._longest_step = self._longest_save = 0.0
        self._closed = threading.Event()
        if scheduler.has_allocation:  # In a thread, since a busy controller can take a minute.
            threading.Thread(target=self._follow, args=(scheduler,), daemon=True).start()

    def is_near(self, step: int, save_seconds: float | None) -> bool:
        """Whether taking `step` would leave too little time to save. Call it before each step."""
        if step != self._step:
            now = time.monotonic()
            if self._step is not None:
                # The first step compiles and warms up, so it counts only until there is a second.
                before = self._longest_step if self._steps > 2 else 0.0
                self._longest_step = max(before, now - self._step_began)
            self._step, self._step_began, self._steps = step, now, self._steps + 1
        self._longest_save = max(self._longest_save, save_seconds or 0.0)
        guess = min(_UNMEASURED_SAVE_SHARE * (self.end - self._started), _UNMEASURED_SAVE_SECONDS)
        save = self._longest_save or max(guess / _SAFETY_FACTOR, 0.0)
        need = _SAFETY_FACTOR * (self._longest_step + save) + _EXIT_SECONDS
        return time.time() + need >= self.end

    def close(self) -> None:
        self._closed.set()

    def _follow(self, scheduler: Scheduler) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            pause = _REFRESH_SECONDS / 10
            with contextlib.suppress(SchedulerError):
                self.end = min(scheduler.deadline(), scheduler.stop_by)
                pause = _REFRESH_SECONDS


def exchange_step(
    comms: ProcessGroups, call: str, seconds: Sequence[float], flags: int, arrival: float = 0.0
) -> tuple[dict[str, float], int]:
    """`comms.check_same_collective(call)`, with all that ranks share between steps in its messages.

    Returns the mean over all ranks of each phase's `seconds`, and the OR of their `flags`. That has
    WANTS_VOTE too if their times of `arrival` are far apart: a stop may have come during the wait.
    """
    sums = [int(part * 1e9) for part in seconds]  # As integers, all ranks get the same.
    axes = ((comms.replicas, comms.replicas_check), (comms.pipeline, comms.stages_check))
    for group, check in axes:
        if group.size > 1:
            rows = check.exchange(call, (*sums, flags, arrival))
            whole, arrivals = rows[:, :-1].astype(np.int64), rows[:, -1]
            sums, flags = (
                whole[:, :-1].sum(axis=0).tolist(),
                int(np.bitwise_or.reduce(whole[:, -1])),
            )
            arrival = arrivals.max()
            flags |= WANTS_VOTE * bool(arrival - arrivals.min() > _LONG_WAIT_SECONDS)
    means = (total // (1000 * comms.world.size) / 1e6 for total in sums)  # Whole microseconds.
    return dict(zip(PHASES, means, strict=True)), flags


class JobControl:
    """Decides when a launch must stop. Construction and `vote` are collective."""

    def __init__(
        self,
        world: Group,
        status: RunStatus,
        signals: StopSignals,
        scheduler: Scheduler,
        is_check_over: Callable[[], bool],
    ) -> None:
        self._world, self._status, self._signals = world, status, signals
        self._is_check_over = is_check_over
        self._reason: str | None = None
        self._resize: ResizeRequest | HpcshardError | None = None
        """This rank's request for a relaunch, or what is wrong with it."""
        self._last_refusal = ""
        self._watchdog = Watchdog(world, status, signals)
        self._deadline = Deadline(scheduler) if world.rank == 0 else None

    def close(self) -> None:
        for part in (self._watchdog, self._deadline):
            if part:
                part.close()

    def note_progress(self, step: int) -> None:
        """Call it just after a collective, so that all ranks' watchdogs fire together."""
        self._watchdog.beat(step)

    def request_resize(self, ranks: object) -> None:
        try:
            self._resize = checked_request(ranks)
        except HpcshardError as error:  # Raised here, it would cost the steps since the last save.
            self._resize = error

    def wants_vote(self, step: int, folder: RunFolder) -> bool:
        """Whether this rank has a reason not to take `step`. Call it before every step."""
        self._reason = None
        if self._deadline:
            self._status.note_saves(folder.saved_step, folder.committed_step)
            self._reason = self._status.stop_request()
            if self._deadline.is_near(step, folder.save_seconds):
                self._reason = "the allocation's time limit is near"
            end = self._deadline.end
            self._status.update_launch(deadline=round(end) if 0 <= end < 2**53 else None)
        if self._is_check_over():
            self._reason = "hpcshard check"
        if number := self._signals.received:
            self._reason = f"{signal.Signals(number).name} on rank {self._world.job_rank}"
        if self._status.requests and self._status.requests.has(requests.STOP):
            self._reason = requests.REASON
        # Every launch takes a step first, so that no sequence of resizes can hold the run up.
        may_resize = step > self._status.first_step
        return self._reason is not None or (self._resize is not None and may_resize)

    def wants_save(self) -> bool:
        """Whether the user has asked for one since the last call. Only rank 0 hears of it."""
        return bool(self._status.requests and self._status.requests.take(requests.SAVE))

    def vote(self, step: int, folder: RunFolder) -> Ending | None:
        """How the launch ends, unless it goes on with `step`."""
        world = self._world
        if world.first_rank_with(self.wants_vote(step, folder)) is None:
            return None
        if (asker := world.first_rank_with(self._reason is not None)) is not None:
            reason: str = world.broadcast(self._reason, asker)
            return Ending("stopped", step, reason, is_final=reason == requests.REASON)
        own, self._resize = self._resize, None
        request = world.broadcast(own, world.first_rank_with(own is not None) or 0)
        return world.broadcast(self._judge(request, step) if world.rank == 0 else None)

    def pass_stop_on(self) -> None:
        """At a run's end: say so if a stop signal came too late for it. Collective."""
        number = self._signals.received
        if (rank := self._world.first_rank_with(bool(number))) is not None:
            name = signal.Signals(self._world.broadcast(number, rank)).name
            self._world.warn(
                f"{name} came when the run had no step left. It is saved, and the script goes on. "
                "Its next Run, if it has one, stops before its first step"
            )

    def _judge(self, request: ResizeRequest | HpcshardError, step: int) -> Ending | None:
        try:
            if isinstance(request, HpcshardError):
                raise request
            if self._status.available_hosts().is_change(request):
                reason = f"it asked to be relaunched on {describe_request(request)}"
                return Ending("stopped", step, reason, request)
        except HpcshardError as error:
            if str(error) != self._last_refusal:
                self._world.warn(f"the run goes on without a relaunch: {error}")
            self._last_refusal = str(error)
        return None


def checked_hang_timeout(seconds: float | None) -> float | None:
    """The argument of Run, or else the supervisor's."""
    if seconds is not None:
        return positive("hang_timeout", seconds)
    if not (text := os.environ.get(HANG_TIMEOUT_VARIABLE)):
        return None
    try:
        return positive(HANG_TIMEOUT_VARIABLE, float(text))
    except ValueError:
        raise HpcshardError(f"{HANG_TIMEOUT_VARIABLE} must be seconds, not {text!r}") from None
