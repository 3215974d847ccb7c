"""Reads a run's metrics into columns, a block of lines at a time."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hpcshard.checkpoint.files import explained
from hpcshard.core.clock import PHASES
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.training.metrics import BATCH, FILE_NAME, LONGEST_SECONDS, SPLIT, parsed

MOST_VALUES, MOST_CURVES = 100, 12
_COLUMNS = ("step", "loss", "ranks", "seconds", "time", BATCH)
_NOT_LISTED = {*_COLUMNS, SPLIT, "skipped"}
_NOT_DRAWN = {*_NOT_LISTED, "grad_norm", "lr", "loss_scale"}
_BLOCK_BYTES = 1 << 16
_LARGEST = 1e290  # Sums of such numbers stay finite.
_NUMBERS = {int, float, type(None)}


@dataclass(frozen=True)
class Steps:
    """The steps that stand, in order. NaN stands for whatever is missing or is no number."""

    step: HostArray
    loss: HostArray
    ranks: HostArray
    seconds: HostArray
    """With the pause before the step, where the split tells it."""
    time: HostArray
    batch: HostArray
    """Its samples, where they are not the usual number."""
    split: HostArray
    """A row for each step, and a column for each phase."""
    skipped: HostArray
    values: dict[str, tuple[int, Any]]
    """The last step and value of each other metric."""
    curves: dict[str, HostArray]
    """For some of the user's own metrics, a row of steps and a row of their numbers."""
    last_line: dict[str, Any] | None
    unread_lines: int


def read_steps(run: Path) -> Steps:
    path = run / FILE_NAME
    if not path.is_file():
        raise HpcshardError(
            f"{run} is not a run folder: it has no {FILE_NAME}. Give the folder that was passed "
            "to hpcshard.Run"
        )
    tables = [np.empty((len(_COLUMNS) + 1 + len(PHASES), 0))]
    values: dict[str, tuple[int, Any]] = {}
    curves: dict[str, list[HostArray]] = {}
    last_line, unread = None, 0
    with explained("read", path):
        for lines in _blocks(path):
            records = _records(lines)
            # The last line lacks its end if the run is writing it, or was killed while it did.
            is_torn = not lines[-1].endswith(b"\n") and not parsed(lines[-1])
            unread += len(lines) - len(records) - is_torn
            if records:
                tables.append(_table(records))
                _note_values(records, values)
                _note_curves(records, curves)
                last_line = records[-1]
    if unread and not last_line:
        raise HpcshardError(
            f"{path} holds no metrics: each line must be a JSON object with a whole-number `step`"
        )
    table = _joined(tables)
    step, loss, ranks, seconds, time, batch, skipped = table[: -len(PHASES)]
    split = table[-len(PHASES) :].T
    for durations in (split, seconds):
        durations[(durations < 0) | (durations >= LONGEST_SECONDS)] = np.nan
    whole = split.sum(axis=1)
    split[np.isnan(whole)] = np.nan
    seconds = np.where(np.isnan(whole), seconds, whole)
    columns = step, loss, ranks, seconds, time, batch, split, skipped > 0
    drawn = {name: _joined(parts) for name, parts in curves.items()}
    return Steps(*columns, values, drawn, last_line, unread)


def _joined(tables: list[HostArray]) -> HostArray:
    """One table, in the order of its first row, the steps. The list is emptied."""
    table = np.concatenate(tables, axis=1)
    tables.clear()
    if np.any(np.diff(table[0]) <= 0):  # Files were joined. Of a step's lines, the last stands.
        table = table[:, ::-1][:, np.unique(table[0, ::-1], return_index=True)[1]]
    return table


def _blocks(path: Path) -> Iterator[list[bytes]]:
    """The lines that are not blank."""
    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        while block := file.readlines(_BLOCK_BYTES):
            if len(block) == 1:  # Its lines may end in a lone CR.
                block = block[0].splitlines(keepends=True)
            if lines := [line for line in block if not line.isspace()]:
                yield lines
            if not block[-1].endswith(b"\n"):  # What a live run adds now is no whole line.
                return


def _records(lines: list[bytes]) -> list[dict[str, Any]]:
    """A sound block is parsed at once, several times as fast as line by line."""
    with suppress(msgspec.DecodeError, RecursionError, ValueError, TypeError, KeyError):
        records: list[dict[str, Any]] = msgspec.json.decode(b"[" + b",".join(lines) + b"]")
        steps = [record["step"] for record in records]
        is_whole = len(steps) == len(lines) and set(map(type, steps)) == {int}
        if is_whole and min(steps) >= 0 and max(steps) < 2**53:
            return records
    return [record for record in map(parsed, lines) if record and 0 <= record["step"] < 2**53]


def _table(records: list[dict[str, Any]]) -> HostArray:
    splits = [split if type(split := record.get(SPLIT)) is dict else {} for record in records]
    columns: list[list[Any]] = [
        *([record.get(name) for record in records] for name in _COLUMNS),
        [int(record.get("skipped") is True) for record in records],
        *([split.get(phase) for split in splits] for phase in PHASES),
    ]
    table = np.array([_numbers(column) for column in columns])
    table[np.abs(table) > _LARGEST] = np.nan
    return table


def _numbers(column: Sequence[Any]) -> HostArray:
    if set(map(type, column)) <= _NUMBERS:
        with suppress(OverflowError):
            return np.array(column, float)
    kept = (x if type(x) in (int, float) and abs(x) <= _LARGEST else None for x in column)
    return np.array(list(kept), float)


def _note_values(records: list[dict[str, Any]], values: dict[str, tuple[int, Any]]) -> None:
    for name in sorted(set().union(*records) - _NOT_LISTED):
        if name in values or len(values) < MOST_VALUES:
            record = next(record for record in reversed(records) if name in record)
            values[name] = record["step"], record[name]


def _note_curves(records: list[dict[str, Any]], curves: dict[str, list[HostArray]]) -> None:
    """Those of numbers, and of the numbers in a dict, such as an evaluation's."""
    points: dict[str, list[tuple[int, Any]]] = {}
    for name in sorted(set().union(*records) - _NOT_DRAWN):
        for record in records:
            value: Any = record.get(name)
            for key, item in value.items() if type(value) is dict else [(None, value)]:
                if type(item) in (int, float) and abs(item) <= _LARGEST:
                    label = name if key is None else f"{name}.{key}"
                    points.setdefault(label, []).append((record["step"], item))
    for name, pairs in points.items():
        if name in curves or len(curves) < MOST_CURVES:
            curves.setdefault(name, []).append(np.array(pairs, float).T)
