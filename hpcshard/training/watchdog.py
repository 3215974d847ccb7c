"""Ends a job that has stopped making progress, and says which ranks held it up.

Steps are collective, so all ranks fall silent together. Each then leaves its stack in a shared
folder, and one reads them all. A rank that left none is the one that froze.
"""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from hpcshard.comm.abort import abort_job
from hpcshard.core.clock import Stopwatch
from hpcshard.core.records import HUNG, read_json, write_json
from hpcshard.training.hang_report import Sighting, sight, stacks, verdict

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 3.0
_REPORT_SECONDS = 30.0
_STDERR = 2


class Watchdog:
    """Watches the thread that creates it. `on_tick` and `on_hang` run in the watchdog's own."""

    def __init__(
        self,
        timeout: float,
        folder: Path,
        rank: int,
        hosts: list[str],
        *,
        on_tick: Callable[[], None],
        on_hang: Callable[[int, str], None],
    ) -> None:
        self._timeout, self._folder, self._rank, self._hosts = timeout, folder, rank, hosts
        self._on_tick, self._on_hang = on_tick, on_hang
        self._trainer = threading.get_ident()
        self._beats = self._step = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hpcshard watchdog", daemon=True)
        self._postpone_dump()
        self._thread.start()

    def beat(self, step: int) -> None:
        self._step = step
        self._beats += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        silence = Stopwatch()
        while not self._closed.wait(_TICK_SECONDS):
            self._postpone_dump()
            if silence.unchanged_for(self._beats) >= self._timeout:
                faulthandler.cancel_dump_traceback_later()
                self._end_job(sight(self._step, self._trainer))
            self._on_tick()
        faulthandler.cancel_dump_traceback_later()

    def _postpone_dump(self) -> None:
        """It happens only if a call holds the GIL, and so keeps the watchdog from reporting."""
        faulthandler.dump_traceback_later(self._timeout + 2 * _TICK_SECONDS, file=_STDERR)

    def _end_job(self, own: Sighting) -> None:
        # The file system may be what hangs, so the report has a time limit too.
        threading.Timer(_REPORT_SECONDS, os._exit, [HUNG]).start()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._folder / f"rank-{self._rank}.json", asdict(own))
        give_up = time.monotonic() + _ROLL_CALL_SECONDS
        # Only one rank looks, or the file system would list ranks² entries.
        while time.monotonic() < give_up and (
            self._rank or len(self._answers()) < len(self._hosts)
        ):
            time.sleep(_TICK_SECONDS)
        abort_job(HUNG, lambda: self._report(own))

    def _answers(self) -> list[Path]:
        with contextlib.suppress(OSError):
            return list(self._folder.glob("rank-*.json"))
        return []

    def _report(self, own: Sighting) -> None:
        sightings = {self._rank: own}
        for path in self._answers():
            if content := read_json(path):
                sightings[int(path.stem.removeprefix("rank-"))] = Sighting(**content)
        summary = f"no progress for {self._timeout:g} s; {verdict(sightings, self._hosts)}"
        where = f"The stacks of all threads are in {self._folder}"
        print(f"{summary}\n{stacks(sightings)}{where}", file=sys.stderr, flush=True)
        self._on_hang(own.step, summary)
