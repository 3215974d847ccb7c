"""A run's metrics as JSON Lines: one line for each step, however often the run resumes."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcshard.checkpoint.files import open_unshared, write_at
from hpcshard.core.clock import PHASES
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.records import json_object

FILE_NAME = "metrics.jsonl"
SPLIT = "time_split"
BATCH = "batch_samples"
"""The key of a step's samples, where they are not those of its launch's record."""
RESULTS = ("loss", "grad_norm")
"""The keys whose values a step must repeat when it is taken again."""
LONGEST_SECONDS = 1e9
"""A larger number is no duration."""
_BLOCK_BYTES = 1 << 16


@dataclass
class Tail:
    """How a metrics file ended before a resume cut it."""

    last_line: dict[str, Any] | None = None
    dropped_steps: int = 0
    dropped_seconds: float = 0.0
    results: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By dropped step: its `RESULTS`, and its ranks."""


class WarnOnce:
    """A block whose OSErrors are dropped, and the first one logged: training matters more."""

    def __init__(self, describe: Callable[[OSError], str]) -> None:
        self._describe, self._has_warned = describe, False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError) and not self._has_warned:
            log.warning("hpcshard: %s", self._describe(error))
            self._has_warned = True
        return isinstance(error, OSError)


class MetricsFile:
    """A run's metrics file. Opening it drops the lines after `step`, which the run takes again."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = path = folder / FILE_NAME
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0
        self._warn_once = WarnOnce(lambda e: f"metrics are being lost: {path}: {e.strerror}")
        self.tail = Tail()
        try:
            if step == 0:
                self._set_aside_if_foreign()
            self._file = open_unshared(self._path)
            self._find_last_line(step)
        except OSError as error:
            raise HpcshardError(f"cannot open {self._path}: {error.strerror}") from None
        if self._last:
            self.write(self._last["step"], {})  # Its newline may be missing.
        with self._warn_once:
            os.ftruncate(self._file, self._end)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Append the step's line, or add to it if it is the last one."""
        if self._last.get("step") != step:
            self._last, self._last_start = {"step": step}, self._end
        self._last.update(values)
        line = memoryview(json.dumps(self._last).encode() + b"\n")
        with self._warn_once:
            end = write_at(self._file, [line], self._last_start)
            if end < self._end:
                os.ftruncate(self._file, end)
            self._end = end

    def sync(self) -> None:
        """Call before a checkpoint, so that a crash cannot leave it ahead of the metrics."""
        with self._warn_once:
            os.fsync(self._file)

    def close(self) -> None:
        with self._warn_once:
            os.close(self._file)

    def _set_aside_if_foreign(self) -> None:
        """A run that starts afresh replaces the lines of its own earlier tries, but no others."""
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            first = next((line for line in lines if line.strip()), None)
            record = parsed(first or b"") or {}
            if first and "ranks" not in record and record.get("step") != 0:
                names = (self._path.with_name(f"{FILE_NAME}.{n}") for n in itertools.count(1))
                aside = self._path.rename(next(name for name in names if not name.exists()))
                log.warning("hpcshard: %s was not this run's, and is now %s", FILE_NAME, aside)

    def _find_last_line(self, step: int) -> None:
        for start, line in lines_backwards(self._file):
            if not (record := parsed(line)):
                continue
            self.tail.last_line = self.tail.last_line or dict(record)
            if record["step"] <= step:
                self._last, self._last_start, self._end = record, start, start + len(line)
                return
            self.tail.dropped_steps += 1
            kept = (key for key in (*RESULTS, "ranks") if key in record)
            self.tail.results[record["step"]] = {key: record[key] for key in kept}
            self.tail.dropped_seconds += _duration(record)


def as_json(name: str, value: Any) -> Any:
    """`value` in JSON's types. Numbers that are not finite become null, as JSON has none."""
    if hasattr(value, "tolist"):  # NumPy, CuPy and PyTorch scalars and arrays.
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, list | tuple):
        return [as_json(name, item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): as_json(name, item) for key, item in value.items()}
    raise HpcshardError(
        f"run.log: {name} holds a {type(value).__name__}. "
        "Metrics are numbers, strings, and lists or dicts of them"
    )


def parsed(line: bytes) -> dict[str, Any] | None:
    """None for a blank line, or one that a crash tore."""
    record = json_object(line)
    return record if record and type(record.get("step")) is int else None


def _duration(record: Mapping[str, Any]) -> float:
    """Users may have replaced either key with a value of their own."""
    split = record.get(SPLIT)
    phases = [split.get(phase) for phase in PHASES] if isinstance(split, dict) else [None]
    candidates: tuple[list[Any], ...] = (phases, [record.get("seconds")])
    for parts in candidates:
        if all(type(part) in (int, float) and 0 <= part < LONGEST_SECONDS for part in parts):
            return float(sum(parts))
    return 0.0


def lines_backwards(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Each line and where it starts, the last first, so that a long run resumes as fast as any."""
    start, text = os.fstat(descriptor).st_size, b""
    while start:
        size = min(start, max(_BLOCK_BYTES, len(text)))
        start -= size
        text = os.pread(descriptor, size, start) + text
        end = len(text)
        while end and (cut := text.rfind(b"\n", 0, end - 1) + 1):
            yield start + cut, text[cut:end]
            end = cut
        text = text[:end]
    yield 0, text
