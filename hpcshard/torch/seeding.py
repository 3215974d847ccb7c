"""Blocks whose random draws depend on a microbatch or a generator alone, on any rank."""

import contextlib
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.microbatch import Microbatch, stream_of
from hpcshard.device.binding import current_gpu

T = TypeVar("T")
_MODEL_STREAM, _DATA_STREAM = range(2)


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
    with others_kept():
        np.random.seed(rng.integers(1 << 32, size=2))
        random.seed(rng.bytes(8))
        with torch_seeded(rng):
            yield


@contextlib.contextmanager
def others_kept() -> Iterator[None]:
    """A block after which the global generators of NumPy and `random` are as before."""
    numpy_state: Any = np.random.get_state(legacy=False)
    python_state = random.getstate()
    if numpy_state["bit_generator"] == "MT19937":  # NumPy reads a list back more quickly.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    try:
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
