"""Reads iterable data sets as streams, of which each fills the same microbatches on any ranks.

Of S streams, stream s fills the microbatches s, s + S, ... of every step, and begins again when it
ends. So where it stands follows from the step. A saved position only shortens the way there.
"""

import copy
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.values import fingerprint
from hpcshard.torch.seeding import seeded_for_loading
from hpcshard.training.batching import Batching

_SHARED_BYTES = 1 << 24


@dataclass(frozen=True)
class Position:
    """Where a stream stood before its first microbatch of a step."""

    step: int
    epoch: int
    began: tuple[int, int, int]
    """The step and number of the microbatch in which that epoch began, and its samples by then."""
    state: Any = None
    """The data set's own `state_dict()`, if it has one and `check` can tell that it is exact."""
    check: str | None = None
    """A hash of that first microbatch, unless it holds objects."""


@dataclass(frozen=True)
class Streams:
    """The data sets, and how their samples become microbatches."""

    datasets: Sequence[Any]
    collate: Callable[[list[Any]], Any]
    batching: Batching
    microbatch: int
    seed: int

    def places(self, step: int, number: int) -> Iterator[tuple[int, int, int]]:
        """The step, number and size of one stream's microbatches, from this one on."""
        stride = len(self.datasets)
        for now in itertools.count(step):
            samples = self.batching.span(now).size
            for at in range(number, -(-samples // self.microbatch), stride):
                yield now, at, min(self.microbatch, samples - at * self.microbatch)
            number %= stride


class StreamedMicrobatches(Dataset[Any]):
    """Gives microbatches in rising order, each with its stream's position if it opens a step."""

    def __init__(self, streams: Streams, saved: Mapping[int, Position]) -> None:
        self._streams, self._saved = streams, dict(saved)
        self._readers: dict[int, _Reader] = {}

    def __getitem__(self, microbatch: Microbatch) -> tuple[Any, Position | None]:
        stream = microbatch.number % len(self._streams.datasets)
        if stream not in self._readers:
            self._readers[stream] = self._reader(stream, microbatch.step)
        return self._readers[stream].read(microbatch.step, microbatch.number)

    def _reader(self, stream: int, step: int) -> "_Reader":
        """From the nearest position that gives the samples which it gave before."""
        saved = self._saved.get(stream)
        if saved is None or saved.step > step:
            return _Reader(self._streams, stream, Position(0, 0, (0, stream, 0)))
        # A state_dict may be inexact, as one is that lacks a shuffle buffer.
        for position in [saved] * (saved.state is not None) + [replace(saved, state=None)]:
            reader = _Reader(self._streams, stream, position)
            found = reader.read(saved.step, stream)[1]
            if found and found.check == saved.check:
                return reader
            if position.state is not None:
                log.warning(
                    "hpcshard: the state_dict of stream %d does not bring back its samples, so "
                    "it is read again from the start of its epoch",
                    stream,
                )
        raise HpcshardError(
            f"stream {stream} no longer gives the samples that it gave in step {saved.step}. Keep "
            "its data, and let its order depend on no rank, clock or unseeded generator"
        )


class _Reader:
    """One stream, read on from a position."""

    def __init__(self, streams: Streams, stream: int, position: Position) -> None:
        self._streams, self._stream = streams, stream
        self._iterator: Iterator[Any] | None = None
        self._begin(position.epoch, position.began)
        step, number, self._taken = position.began
        if position.state is not None:
            self._dataset.load_state_dict(copy.deepcopy(position.state))
            step, number, self._taken = position.step, stream, 0
        self._state = position.state
        self._places = streams.places(step, number)
        self._last: tuple[tuple[int, int], tuple[Any, Position | None]] | None = None

    def read(self, step: int, number: int) -> tuple[Any, Position | None]:
        """That microbatch, collated. Those before it are other ranks', or were trained on."""
        if self._last and self._last[0] == (step, number):
            return self._last[1]
        while (place := next(self._places))[:2] < (step, number):
            self._samples(*place)
        position = self._position(step) if number == self._stream else None
        samples = self._samples(*place)
        with seeded_for_loading(self._microbatch(step, number)):
            batch = self._streams.collate(samples)
        if position:
            check = _hash_of(batch) or _hash_of(samples)
            position = replace(position, check=check, state=position.state if check else None)
        self._last = (step, number), (batch, position)
        return batch, position

    def _position(self, step: int) -> Position:
        if self._iterator is not None and hasattr(self._dataset, "load_state_dict"):
            self._state = copy.deepcopy(self._dataset.state_dict())
        return Position(step, self._epoch, self._began, self._state)

    def _samples(self, step: int, number: int, size: int) -> list[Any]:
        samples: list[Any] = []
        taken, self._taken = self._taken, 0
        while True:
            with seeded_for_loading(self._microbatch(step, number), self._epoch):
                if self._iterator is None:
                    self._iterator = iter(self._dataset)
                samples += itertools.islice(self._iterator, size - taken - len(samples))
            if (here := (step, number, taken + len(samples)))[2] == size:
                return samples
            if here == self._began:
                raise HpcshardError(f"stream {self._stream} has no samples. Use fewer streams")
            self._begin(self._epoch + 1, here)

    def _begin(self, epoch: int, began: tuple[int, int, int]) -> None:
        """On a copy, as a DataLoader's workers do, so that no epoch depends on those before."""
        self._dataset = _copy_of(self._streams.datasets[self._stream])
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        self._epoch, self._began, self._state = epoch, began, None
        self._iterator = None

    def _microbatch(self, step: int, number: int) -> Microbatch:
        return Microbatch(np.empty(0, np.int64), self._streams.seed, step, number)


def _hash_of(value: Any) -> str | None:
    try:
        return fingerprint("a batch", value).hash
    except HpcshardError:
        return None


def _copy_of(dataset: Any) -> Any:
    """A deep copy, which shares only large arrays and what cannot be copied, such as open files."""
    shared: dict[int, Any] = {}
    seen, pending = {id(dataset)}, gc.get_referents(dataset)
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, str | int | float | type | FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            if value.nbytes >= _SHARED_BYTES or isinstance(value, np.memmap):
                shared[id(value)] = value
        elif isinstance(value, dict | list | tuple) or _can_be_copied(value):
            pending += gc.get_referents(value)
        else:
            shared[id(value)] = value
    return copy.deepcopy(dataset, shared)


def _can_be_copied(value: object) -> bool:
    try:
        if not hasattr(value, "__deepcopy__"):
            value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # The latter is multiprocessing's.
        return False
    return not isinstance(value, ModuleType)
