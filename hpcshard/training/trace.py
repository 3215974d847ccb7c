"""One rank's timeline in the Trace Event Format, which Perfetto opens.

The file is a JSON array with an event on each line. Every write replaces the closing bracket and
ends in a new one, so the file is whole whenever the job is killed.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

from hpcshard.checkpoint.files import open_unshared, write_at
from hpcshard.core.clock import PHASES, Clock
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.records import json_object
from hpcshard.training.metrics import lines_backwards

FOLDER_NAME = "trace"
_MOST_EVENTS_HELD = 4096
_WRITE_SECONDS = 1.0
_STEP_TRACK, _PHASE_TRACK = 1, 2
_OPENING, _CLOSING = b"[", b"\n]\n"


def traced_steps(trace: object) -> range:
    if isinstance(trace, bool):
        return range(sys.maxsize if trace else 0)
    if not isinstance(trace, range):
        raise HpcshardError(
            f"trace must be True, False or steps such as range(100, 110), not {trace!r}"
        )
    return trace


class Trace:
    """A rank's trace file, added to by each launch. A failed write is a warning, and ends it."""

    def __init__(self, run: Path, rank: int, clock: Clock, steps: range) -> None:
        self._path = run / FOLDER_NAME / f"rank-{rank}.json"
        self._rank, self._clock, self._steps = rank, clock, steps
        self._file: int | None = None
        self._end = 0
        self._events: list[str] = []
        self._span_starts = [
            f'{{"name":"{phase}","ph":"X","pid":{self._rank},"tid":{_PHASE_TRACK},"ts":'
            for phase in PHASES
        ]
        self._to_unix_time = time.time() - time.perf_counter()
        self._written_at = time.perf_counter()
        self._phase = self._span_start = self._span_end = self._step = self._step_start = 0

    def begin_step(self, step: int) -> None:
        """Call just after a lap of the clock, with the step that the loop yields next."""
        if self._clock.on_span:
            self._end_span()
            self._add_event(
                _STEP_TRACK,
                name=f"step {self._step}",
                ph="X",
                ts=self._step_start,
                dur=self._span_end - self._step_start,
            )
        else:
            self._span_start = self._span_end = self._microseconds(time.perf_counter())
        self._step, self._step_start = step, self._span_end
        is_traced = step in self._steps
        self._clock.on_span = self._add_span if is_traced else None
        if not is_traced or time.perf_counter() - self._written_at >= _WRITE_SECONDS:
            self._write()

    def close(self) -> None:
        if self._clock.on_span:
            self._clock.lap()
            self._end_span()
        self._write()
        self._clock.on_span = None
        if self._file is not None:
            try:
                os.close(self._file)
            except OSError as error:  # NFS reports a full quota only now.
                self._give_up(error)

    def _microseconds(self, moment: float) -> int:
        return int((moment + self._to_unix_time) * 1e6)

    def _add_span(self, phase: int, _: float, end: float) -> None:
        """Neighbours of one phase become one event."""
        if phase != self._phase:
            self._end_span()
            self._phase = phase
        self._span_end = self._microseconds(end)

    def _end_span(self) -> None:
        start, self._span_start = self._span_start, self._span_end
        if length := self._span_end - start:
            self._events.append(f'{self._span_starts[self._phase]}{start},"dur":{length}}}')
            if len(self._events) >= _MOST_EVENTS_HELD:
                self._write()

    def _add_event(self, track: int, **fields: Any) -> None:
        event = fields | {"pid": self._rank, "tid": track}
        self._events.append(json.dumps(event, separators=(",", ":")))

    def _write(self) -> None:
        try:
            if self._events and self._steps:
                self._append(self._open() if self._file is None else self._file)
        except OSError as error:
            self._give_up(error)
        self._events.clear()
        self._written_at = time.perf_counter()

    def _give_up(self, error: OSError) -> None:
        log.warning("hpcshard: the trace ends here: %s: %s", self._path, error.strerror)
        self._steps, self._clock.on_span = range(0), None

    def _append(self, file: int) -> None:
        lead = b",\n" if self._end else _OPENING + b"\n"
        text = memoryview(lead + ",\n".join(self._events).encode() + _CLOSING)
        try:
            self._end = write_at(file, [text], self._end) - len(_CLOSING)
        except OSError:
            self._cut(file)
            raise

    def _cut(self, file: int) -> None:
        """Close the array after its last whole event."""
        os.ftruncate(file, self._end and write_at(file, [memoryview(_CLOSING)], self._end))

    def _open(self) -> int:
        self._path.parent.mkdir(exist_ok=True)
        self._file = file = open_unshared(self._path)
        for start, line in lines_backwards(file):  # A node that crashed may have torn the last.
            if json_object(event := line.rstrip(b",\r\n")):
                self._end = start + len(event)
                break
        self._cut(file)
        for track, kind, name in [
            (_STEP_TRACK, "process_name", f"rank {self._rank}"),
            (_STEP_TRACK, "thread_name", "steps"),
            (_PHASE_TRACK, "thread_name", f"phases on {socket.gethostname()}"),
        ]:
            self._add_event(track, name=kind, ph="M", args={"name": name})
        return file
