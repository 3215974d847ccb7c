"""Feeds a torch DataLoader from a Sampler."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.assignment import Microbatch
from hpcshard.torch.seeding import DATA, seeded, seeded_for
from hpcshard.training.sampler import Sampler, settings_of

_DECIDED_BY_SAMPLER = {
    "batch_sampler",
    "batch_size",
    "drop_last",
    "generator",
    "in_order",
    "shuffle",
}


class Loader:
    """Loads the microbatches that `sampler` deals to this rank. Workers read ahead across steps.

    `options` go to torch's DataLoader: `num_workers`, `pin_memory` and so on. The data set's random
    draws depend on the microbatch alone, whatever the number of ranks and workers.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        _check(dataset, sampler, options)
        self._sampler, self._order = sampler, _Order(sampler)
        self._loader = DataLoader(
            _Microbatches(dataset, collate_fn or default_collate),
            batch_size=None,
            sampler=self._order,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or each start would draw from the global one.
            **options,
        )
        self._batches: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None
        """The step, and the place among this rank's microbatches, that `_batches` stands at."""

    def at(self, step: int) -> Iterator[Any]:
        """Yield this rank's microbatches of a step, collated. The loop's body runs `seeded`."""
        microbatches = self._sampler.at(step)
        for place, microbatch in enumerate(microbatches):
            if self._next != (step, place):
                self._order.start = step, place
                self._batches = iter(self._loader)
            self._next = None  # Unknown, should loading fail.
            batch = next(self._batches)
            self._next = (step, place + 1) if place + 1 < len(microbatches) else (step + 1, 0)
            with seeded(microbatch):
                yield batch


class _Order:
    """This rank's microbatches from `start` on, without end."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.start = sampler, (0, 0)

    def __iter__(self) -> Iterator[Microbatch]:
        step, place = self.start
        steps = map(self._sampler.at, itertools.count(step))
        return itertools.islice(itertools.chain.from_iterable(steps), place, None)


class _Microbatches(Dataset[Any]):
    def __init__(self, samples: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._samples, self._collate = samples, collate

    def __getitem__(self, microbatch: Microbatch) -> Any:
        indices = microbatch.indices.tolist()
        fetch_all = getattr(self._samples, "__getitems__", None)
        with seeded_for(DATA, microbatch):
            samples = fetch_all(indices) if fetch_all else [self._samples[i] for i in indices]
            return self._collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _check(dataset: Any, sampler: Sampler, options: dict[str, Any]) -> None:
    if not isinstance(sampler, Sampler):
        raise HpcshardError(f"sampler must be an hpcshard.Sampler, not {type(sampler).__name__}")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise HpcshardError(
            f"a {type(dataset).__name__} cannot be read by index, so its samples cannot be dealt "
            "alike on every rank count. Pass a map-style data set"
        )
    count = settings_of(sampler)["n"]
    if hasattr(dataset, "__len__") and len(dataset) != count:
        raise HpcshardError(
            f"the data set has {len(dataset)} samples, but the sampler deals {count}. "
            "Make the sampler with n=len(dataset)"
        )
    if decided := sorted(options.keys() & _DECIDED_BY_SAMPLER):
        raise HpcshardError(f"the sampler decides the batches and order. Drop {listed(decided)}")
