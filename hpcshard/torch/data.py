"""Loads and seeds a Sampler's microbatches, so that no rank count changes a random draw."""

import contextlib
import itertools
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.microbatch import Microbatch, stream_of
from hpcshard.device.binding import current_gpu
from hpcshard.torch import workers
from hpcshard.training.sampler import Sampler, dealer_of

T = TypeVar("T")
_MODEL_STREAM, _DATA_STREAM = range(2)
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

    The data set's random draws depend on the microbatch alone, on any ranks and workers.

    Args:
        dataset: A map-style data set with as many samples as the sampler deals.
        sampler: The run's Sampler.
        collate_fn: Makes a microbatch of a list of samples. Torch's `default_collate` by default.
        options: Those of torch's DataLoader, such as `num_workers` and `pin_memory`.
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
        microbatches = _Microbatches(dataset, collate_fn or default_collate)
        self._loader = workers.loader_of(microbatches, sampler=self._order, **options)
        self._batches: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None
        """The step, and the place among this rank's microbatches, that `_batches` stands at."""

    def at(self, step: int) -> Iterator[Any]:
        """Yield this rank's microbatches of a step, collated. The loop's body runs `seeded`.

        Args:
            step: The step's number, as `run.steps` yields it.
        """
        microbatches = self._sampler.at(step)
        for place, microbatch in enumerate(microbatches):
            if self._next != (step, place):
                self._order.start = step, place
                self._batches = workers.start(self._loader)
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
        with seeded_for_loading(microbatch):
            return self._collate(fetched(self._samples, microbatch.indices.tolist()))


def fetched(dataset: Any, indices: list[Any]) -> Any:
    """A map-style data set's samples, as a DataLoader gets them."""
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


def _check(dataset: Any, sampler: Sampler, options: dict[str, Any]) -> None:
    if not isinstance(sampler, Sampler):
        raise HpcshardError(f"sampler must be an hpcshard.Sampler, not {type(sampler).__name__}")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise HpcshardError(
            f"a {type(dataset).__name__} cannot be read by index, so its samples cannot be dealt "
            "alike on every rank count. Pass a map-style data set"
        )
    count = dealer_of(sampler).settings["n"]
    if hasattr(dataset, "__len__") and len(dataset) != count:
        raise HpcshardError(
            f"the data set has {len(dataset)} samples, but the sampler deals {count}. "
            "Make the sampler with n=len(dataset)"
        )
    if decided := sorted(options.keys() & _DECIDED_BY_SAMPLER):
        raise HpcshardError(f"the sampler decides the batches and order. Drop {listed(decided)}")


def seeded(microbatch: Microbatch) -> contextlib.AbstractContextManager[None]:
    """A block in which random draws, such as dropout's, depend on the microbatch alone.

    It seeds the global generators of torch, NumPy and `random`, and puts them back at its end.

    Args:
        microbatch: One item of `sampler.at(step)`.
    """
    if not isinstance(microbatch, Microbatch):
        raise HpcshardError(f"seeded needs one item of sampler.at(step), not {microbatch!r}")
    # The keys are longer than those of `microbatch.rng` and of a pipeline's layers.
    return all_seeded(stream_of(microbatch, 0, _MODEL_STREAM))


def seeded_for_loading(
    microbatch: Microbatch, *key: int
) -> contextlib.AbstractContextManager[None]:
    """As `seeded`, with other draws: those of a data set."""
    return all_seeded(stream_of(microbatch, 0, _DATA_STREAM, *key))


@contextlib.contextmanager
def all_seeded(rng: np.random.Generator) -> Iterator[None]:
    """A block in which the global generators of torch, NumPy and `random` are seeded from `rng`."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        np.random.seed(rng.integers(1 << 32, size=2))
        random.seed(rng.bytes(8))
        with torch_seeded(rng):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def built_seeded(build: Callable[[], T], rng: np.random.Generator) -> T:
    """What `build()` returns with torch's generators seeded from `rng`."""
    seed = int(rng.integers(1 << 63))
    generators = _generators()
    with _seeding(generators, seed):
        built = build()
    if not _drew_unseeded(generators):
        return built
    del built  # It started CUDA itself, whose generators can only now be seeded.
    for generator in torch.cuda.default_generators:
        generator.set_offset(0)
    with _seeding(_generators(), seed):
        return build()


@contextlib.contextmanager
def torch_seeded(rng: np.random.Generator) -> Iterator[None]:
    """A block in which torch's generators are seeded from `rng`."""
    generators = _generators()
    with _seeding(generators, int(rng.integers(1 << 63))):
        yield
    if _drew_unseeded(generators):
        log.warning(
            "hpcshard: CUDA started inside a seeded block, so that block's random draws on the GPU "
            'were not seeded. Make the mesh with device="cuda", or call torch.cuda.init() first'
        )


@contextlib.contextmanager
def _seeding(generators: Sequence[torch.Generator], seed: int) -> Iterator[None]:
    """Unlike torch.manual_seed, this is quick, and can be undone."""
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _generators() -> list[torch.Generator]:
    """The CPU's and, in a GPU run, those of all GPUs, since each new thread starts on the first.

    Torch makes the latter only when it starts CUDA. Seeding one makes no context on its GPU.
    """
    if not _cuda_has_started() and _holds_a_gpu() and torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]
    return [
        torch.default_generator,
        *(torch.cuda.default_generators if _cuda_has_started() else ()),
    ]


def _holds_a_gpu() -> bool:
    """Whether a mesh, say, has made a context on one. A loader's workers must leave it alone."""
    may_hold = "cupy" in sys.modules and multiprocessing.parent_process() is None
    return may_hold and current_gpu() is not None


def _drew_unseeded(seeded: Sequence[torch.Generator]) -> bool:
    started_since = len(seeded) == 1 and _cuda_has_started()
    return started_since and any(gpu.get_offset() for gpu in torch.cuda.default_generators)


def _cuda_has_started() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
