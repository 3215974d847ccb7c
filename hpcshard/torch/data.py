"""Loads a Sampler's microbatches, from a map-style data set or from streams."""

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from hpcshard.core.checks import listed, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.torch import workers
from hpcshard.torch.seeding import all_seeded as all_seeded
from hpcshard.torch.seeding import built_seeded as built_seeded
from hpcshard.torch.seeding import seeded as seeded
from hpcshard.torch.seeding import seeded_for_loading as seeded_for_loading
from hpcshard.torch.seeding import torch_seeded as torch_seeded
from hpcshard.torch.streams import Position, StreamedMicrobatches, Streams
from hpcshard.training.sampler import Dealer, Sampler, dealer_of

_DECIDED_BY_SAMPLER = {
    "batch_sampler",
    "batch_size",
    "drop_last",
    "generator",
    "in_order",
    "shuffle",
}
_MOST_MARKS, _MOST_ITEMS = 1000, 16


class Loader:
    """Loads the microbatches that `sampler` deals to this rank. Workers read ahead across steps.

    The data set's random draws depend on the microbatch alone, on any ranks and workers.

    Args:
        dataset: A map-style data set with as many samples as the sampler deals, or an
            IterableDataset if the sampler has `n=None`.
        sampler: The run's Sampler.
        collate_fn: Makes a microbatch of a list of samples. Torch's `default_collate` by default.
        streams: Into how many parts an IterableDataset's `shard(num_shards, index)` cuts it. A rank
            reads those that its microbatches come from. With 1, every rank reads all.
        options: Those of torch's DataLoader, such as `num_workers` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        streams: int = 1,
        **options: Any,
    ) -> None:
        self._sampler, self._dealer = sampler, dealer_of(sampler)
        check_options(options)
        self._streams = whole_number("streams", streams)
        kind = _StreamSource if self._dealer.settings["n"] is None else _IndexedSource
        self._source = kind(dataset, collate_fn or default_collate, self._dealer, streams, options)
        self._next: tuple[int, int, int] | None = None
        """The step and the place in it that the source stands at, and this rank's share of it."""

    def at(self, step: int) -> Iterator[Any]:
        """Yield this rank's microbatches of a step, collated. The loop's body runs `seeded`.

        Args:
            step: The step's number, as `run.steps` yields it.
        """
        microbatches = self._sampler.at(step)
        share, is_stale = len(microbatches), self._source.is_stale(step)
        audit = next(iter(self._dealer.comms.audits), None)
        load, attachment = self._source.load, 0
        for place, microbatch in enumerate(microbatches):
            if audit and place >= share:
                batch = load(microbatch) if load else _unpacked(audit.attachment(attachment))
            else:
                if self._next != (step, place, share) or (is_stale and not place):
                    self._source.start(_Order(self._dealer, step, place))
                self._next = None  # Unknown, should loading fail.
                batch = self._source.take(microbatch)
                self._next = (step, place + 1, share) if place + 1 < share else (step + 1, 0, share)
                if audit and not (place or load):
                    attachment = audit.attach(_packed(batch))
            with seeded(microbatch):
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """Each stream's position, alike on all ranks, for `run.track`. Collective."""
        comms = self._dealer.comms
        comms.check_same_collective("loader.state_dict()")
        found = (
            item for some in comms.world.allgather(self._source.positions) for item in some.items()
        )
        self._source.positions = newest = dict(sorted(found, key=lambda item: item[1].step))
        return {"streams": self._streams, "positions": {s: vars(newest[s]) for s in sorted(newest)}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have `at` go on from these positions, in place of reading each stream from its start.

        Args:
            state_dict: From a Loader of the same streams, on any ranks.
        """
        if state_dict["streams"] != self._streams:
            raise HpcshardError(
                f"the run has read {state_dict['streams']} streams, not {self._streams}, so "
                "samples would be repeated or missed. Keep the number"
            )
        self._source.positions = {s: Position(**at) for s, at in state_dict["positions"].items()}
        self._next = None


def check_options(options: Mapping[str, Any]) -> None:
    if decided := sorted(options.keys() & _DECIDED_BY_SAMPLER):
        raise HpcshardError(f"hpcshard decides the batches and order. Drop {listed(decided)}")


def _packed(batch: Any) -> bytes:
    torch.save(batch, file := io.BytesIO())
    return file.getvalue()


def _unpacked(data: bytes) -> Any:
    """Tensors that were on another rank's GPU arrive on this one's."""

    def moved(storage: Any, place: str) -> Any:
        return storage if place == "cpu" else storage.cuda()

    return torch.load(io.BytesIO(data), moved, weights_only=False)


class _Order:
    """This rank's microbatches from a place in a step on, for as long as its share stays."""

    def __init__(self, dealer: Dealer, step: int, place: int) -> None:
        self._dealer, self.step, self.place = dealer, step, place

    def __iter__(self) -> Iterator[Microbatch]:
        share = len(self._dealer.own(self.step))
        steps = map(self._dealer.own, itertools.count(self.step))
        alike = itertools.takewhile(lambda microbatches: len(microbatches) == share, steps)
        return itertools.islice(itertools.chain.from_iterable(alike), self.place, None)


class _IndexedSource:
    """A map-style data set. Workers have copies of it, so they start anew when it may differ."""

    def __init__(
        self, dataset: Any, collate: Any, dealer: Dealer, streams: int, options: dict[str, Any]
    ) -> None:
        count = dealer.settings["n"]
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise HpcshardError(
                f"a {type(dataset).__name__} cannot be read by index. To read it as a stream, make "
                "the sampler with n=None"
            )
        if hasattr(dataset, "__len__") and len(dataset) != count:
            raise HpcshardError(
                f"the data set has {len(dataset)} samples, but the sampler deals {count}. "
                "Make the sampler with n=len(dataset)"
            )
        if streams != 1:
            raise HpcshardError("streams is for an IterableDataset, and a sampler with n=None")
        self._microbatches, self._dealer = Microbatches(dataset, collate), dealer
        self._options, self._order = options, _Order(dealer, 0, 0)
        self._loader = self._new_loader()
        self.load = None if self._loader.num_workers else self._microbatches.__getitem__
        """Gives any microbatch at once. Where nothing does, an audit sends the loaded batch."""
        self._seen: tuple[int, list[object]] | None = None
        self.positions: dict[int, Position] = {}

    def is_stale(self, step: int) -> bool:
        """In a new epoch, as with a DataLoader, and once the script has changed the data set."""
        if not self._loader.num_workers:
            return False
        epoch = 0 if self._loader.persistent_workers else self._dealer.batching.span(step).epoch
        seen, self._seen = self._seen, (epoch, _marks(self._microbatches))
        if is_stale := seen not in (None, self._seen):
            self._loader = self._new_loader()
        return is_stale

    def start(self, order: _Order) -> None:
        self._order.step, self._order.place = order.step, order.place
        self._batches: Iterator[Any] = iter(())  # The old workers end first.
        self._batches = workers.start(self._loader)

    def take(self, microbatch: Microbatch) -> Any:
        return next(self._batches)

    def _new_loader(self) -> DataLoader[Any]:
        return workers.loader_of(self._microbatches, sampler=self._order, **self._options)


class Microbatches(Dataset[Any]):
    """A map-style data set's samples by microbatch, collated, with seeded draws."""

    def __init__(self, samples: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._samples, self._collate = samples, collate

    def __getitem__(self, microbatch: Microbatch) -> Any:
        with seeded_for_loading(microbatch):
            return self._collate(fetched(self._samples, microbatch.indices.tolist()))


def fetched(dataset: Any, indices: list[Any]) -> Any:
    """A map-style data set's samples, as a DataLoader gets them."""
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


class _StreamSource:
    """An iterable data set. Each worker is a DataLoader's only one, or it might split a stream."""

    def __init__(
        self, dataset: Any, collate: Any, dealer: Dealer, streams: int, options: dict[str, Any]
    ) -> None:
        name = type(dataset).__name__
        if not isinstance(dataset, IterableDataset):
            raise HpcshardError(
                f"a sampler with n=None is for an IterableDataset, which a {name} is not. For a "
                "map-style data set, pass n=len(dataset)"
            )
        if streams > 1 and not hasattr(dataset, "shard"):
            raise HpcshardError(
                f"streams={streams} needs a method shard(num_shards, index) that returns a part of "
                f"the {name}. Add one, or leave streams at 1"
            )
        size = dealer.settings["microbatch"]
        if streams > (fewest := -(-dealer.batching.smallest // size)):
            raise HpcshardError(f"streams={streams} is more than a step's {fewest} microbatches")
        splits: Any = dataset
        parts = [dataset] if streams == 1 else [splits.shard(streams, at) for at in range(streams)]
        self._streams = Streams(parts, collate, dealer.batching, size, dealer.settings["seed"])
        self._dataset, self._attributes = dataset, _attributes_of(dataset)
        self._dealer, self._options = dealer, options
        self._has_started, self.load = False, None
        self.positions: dict[int, Position] = {}

    def is_stale(self, step: int) -> bool:
        if _attributes_of(self._dataset) != self._attributes:
            raise HpcshardError(
                "the script has changed the IterableDataset, but its streams are read ahead, and "
                "again after a resume. Let it depend on its own set_epoch, which the Loader calls"
            )
        return False

    def start(self, order: _Order) -> None:
        count, wanted = len(self._streams.datasets), self._options.get("num_workers", 0)
        if order.step and not (self.positions or self._has_started):
            self._dealer.comms.world.warn(
                f"the streams are read from their start up to step {order.step}. To go on from "
                "saved positions, call run.track(loader=loader) before the loop"
            )
        self._has_started = True
        own = sorted({one.number % count for one in self._dealer.own(order.step)})
        self._batches: dict[int, Iterator[Any]] = {}
        for worker in range(readers := min(max(wanted, 1), len(own))):
            some = own[worker::readers]
            options = self._options | {"num_workers": min(wanted, 1)}
            options["sampler"] = _OfStreams(order, some, count)
            loader = workers.loader_of(
                StreamedMicrobatches(self._streams, self.positions), **options
            )
            self._batches |= dict.fromkeys(some, workers.start(loader))

    def take(self, microbatch: Microbatch) -> Any:
        batch, position = next(self._batches[microbatch.number % len(self._streams.datasets)])
        if position:
            self.positions[microbatch.number] = position
        return batch


class _OfStreams:
    """Those of `order` that come from `some` of `count` streams."""

    def __init__(self, order: _Order, some: list[int], count: int) -> None:
        self._order, self._some, self._count = order, some, count

    def __iter__(self) -> Iterator[Microbatch]:
        return (one for one in self._order if one.number % self._count in self._some)


def _attributes_of(dataset: object) -> dict[str, object]:
    return {key: _mark(value) for key, value in vars(dataset).items()}


def _marks(root: object) -> list[object]:
    """A summary of an object and what it holds, nearest first. Most changes show in it."""
    marks: list[object] = []
    pending = deque([root])
    while pending and len(marks) < _MOST_MARKS:
        marks.append(_mark(value := pending.popleft()))
        parts: Iterable[object] = ()
        if isinstance(value, Tensor):
            marks.append(value.is_inference() or value._version)
        elif type(value) is np.ndarray:
            marks.append(value.flat[:: value.size // _MOST_ITEMS or 1].tobytes())
        elif isinstance(value, list | tuple):
            marks.append(len(value))
            parts = value[:: len(value) // _MOST_ITEMS or 1]
        elif isinstance(value, dict | set):
            marks.append(len(value))
            parts = itertools.islice(value.values() if isinstance(value, dict) else (), _MOST_ITEMS)
        elif not isinstance(value, type | ModuleType | FunctionType):
            parts = getattr(value, "__dict__", {}).values()
        pending.extend(parts)
    return marks


def _mark(value: object) -> object:
    """Its value if that is small, as a multiprocessing.Value's is, and otherwise its identity."""
    is_small = isinstance(value, int | float | np.generic) or type(value).__module__ == "ctypes"
    return repr(value) if is_small else hash(value) if isinstance(value, str) else id(value)
