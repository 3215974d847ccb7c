"""Decides, alike on all ranks, when a run must stop: on a signal, a request or the deadline."""

import functools
import os
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.checks import positive
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import HANG_TIMEOUT_VARIABLE, Wish
from hpcshard.launch.wishes import checked, described
from hpcshard.training.deadline import Deadline
from hpcshard.training.reporter import Reporter
from hpcshard.training.stop_signals import StopSignals
from hpcshard.training.watchdog import Watchdog


class JobControl:
    """`start`, `stop_reason` and `finish` are collective."""

    def __init__(
        self,
        folder: Path,
        comms: ProcessGroups,
        *,
        stop_signals: Sequence[int | str],
        hang_timeout: float | None,
    ) -> None:
        self._folder, self._world = folder, comms.world
        self._signals = StopSignals(stop_signals)
        self._hang_timeout = _checked_timeout(hang_timeout)
        self._reporter: Reporter | None = None
        self._deadline: Deadline | None = None
        self._watchdog: Watchdog | None = None
        self._first_step = 0
        self._wanted: Wish | HpcshardError | None = None
        """This rank's request for a relaunch, or what is wrong with it."""
        self._granted: Wish | None = None
        self._last_refusal = ""

    def listen(self) -> None:
        self._signals.listen()

    def start(self, step: int) -> None:
        world, self._first_step = self._world, step
        self._wanted = self._granted = None
        timeout = world.broadcast(self._hang_timeout)
        reporter = Reporter(self._folder, step, world.size, timeout)
        if world.rank == 0:
            reporter.begin()
            self._reporter, self._deadline = reporter, Deadline()
        if timeout is not None:
            hosts = dict(world.allgather((world.job_rank, socket.gethostname())))
            launch = world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            self._watchdog = Watchdog(
                timeout,
                self._folder / "hangs" / launch,
                world.job_rank,
                [host for _, host in sorted(hosts.items())],
                on_tick=reporter.beat if self._reporter else lambda: None,
                on_hang=functools.partial(reporter.end, "hung"),  # Rank 0 may be the frozen one.
            )
            self._watchdog.beat(step)

    def ask_for_relaunch(self, ranks: object) -> None:
        try:
            self._wanted = checked(ranks)
        except HpcshardError as error:  # Raised here, it would cost the steps since the last save.
            self._wanted = error

    def stop_reason(
        self, step: int, *, saved_step: int | None, save_seconds: float | None
    ) -> str | None:
        """Call once before every step."""
        reason = None
        if self._reporter and self._deadline:
            reason = self._reporter.request(saved_step)
            if self._deadline.is_near(save_seconds):
                reason = "the allocation's time limit is near"
        if number := self._signals.received:
            reason = f"{signal.Signals(number).name} on rank {self._world.job_rank}"
        # Every launch takes a step first, so that no sequence of wishes can hold the run up.
        is_wishing = self._wanted is not None and step > self._first_step
        has_news = self._world.first_rank_with(reason is not None or is_wishing) is not None
        if self._watchdog:  # After the collective, so that all ranks' watchdogs fire together.
            self._watchdog.beat(step)
        if not has_news:
            return None
        if (asker := self._world.first_rank_with(reason is not None)) is not None:
            return self._world.broadcast(reason, asker)
        return self._settle_wish()

    def _settle_wish(self) -> str | None:
        """Rank 0 judges the lowest rank's wish. Returns a reason to stop if it is granted."""
        world, wanted = self._world, self._wanted
        self._wanted = None
        wish = world.broadcast(wanted, world.first_rank_with(wanted is not None) or 0)
        reason = None
        if self._reporter:
            try:
                if isinstance(wish, HpcshardError):
                    raise wish
                if self._reporter.offer().is_change(wish):
                    self._granted, reason = wish, f"it asked to be relaunched on {described(wish)}"
            except HpcshardError as error:
                if str(error) != self._last_refusal:
                    world.warn(f"the run goes on without a relaunch: {error}")
                self._last_refusal = str(error)
        return world.broadcast(reason)

    def finish(self, step: int, reason: str | None) -> None:
        """Record why the run ends, before any rank exits and the launcher kills the rest."""
        if self._watchdog:
            self._watchdog.beat(step)
        if self._reporter:
            state = "finished" if reason is None else "stopped"
            self._reporter.end(state, step, reason, self._granted)
        if reason is not None:
            self._signals.ignore_until_exit()
        self._world.barrier()

    def close(self) -> None:
        for part in (self._watchdog, self._deadline, self._reporter):
            if part:
                part.close()
        self._watchdog = self._deadline = self._reporter = None
        self._signals.restore()


def _checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None:
        return positive("hang_timeout", seconds)
    if not (text := os.environ.get(HANG_TIMEOUT_VARIABLE)):
        return None
    try:
        return positive(HANG_TIMEOUT_VARIABLE, float(text))
    except ValueError:
        raise HpcshardError(f"{HANG_TIMEOUT_VARIABLE} must be seconds, not {text!r}") from None
