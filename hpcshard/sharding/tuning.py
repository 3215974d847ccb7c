"""Chooses a bucket size by timing real steps of a part of the model, on the live allocation."""

import gc
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.dtypes import DTYPES, Array, HostArray
from hpcshard.core.errors import log
from hpcshard.device.benchmark import release_cache, timings
from hpcshard.device.interface import Device
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import LARGEST_DEFAULT_BUCKET, Tensor, default_bucket_bytes
from hpcshard.sharding.rules import SGD, AdamW
from hpcshard.sharding.settings import MIB, Settings

T = TypeVar("T")

_SAMPLE_BYTES = 64 * MIB  # Too much for most caches, as a model is.
_REPEATS = 4
_CLEAR_GAIN = 0.95  # A smaller one is likely noise, and would change the choice at each launch.


def make_engine(
    params: Mapping[str, Array],
    settings: Settings,
    comms: ProcessGroups,
    chunks: Mapping[str, int] | None = None,
) -> Engine:
    """An engine whose bucket size is measured, if the settings ask for that. Collective."""
    measures = settings.measures_buckets and comms.grid.replicas > 1
    return Engine(params, settings, comms, chunks, _measured_bucket if measures else None)


def candidates(usual: int) -> tuple[list[int], int]:
    """The bucket sizes worth trying, and how many bytes of a model to try them on."""
    near = (usual // 4, usual // 2, usual, 2 * usual, 4 * usual)
    sizes = [size for size in near if size <= LARGEST_DEFAULT_BUCKET]
    return sizes, max(_SAMPLE_BYTES, 2 * sizes[-1])


def sample(tensors: Iterable[Tensor], most_bytes: int) -> list[Tensor]:
    """The first trained tensors, up to so many bytes."""
    taken = []
    for tensor in tensors:
        itemsize = DTYPES[tensor.dtype].itemsize
        if not tensor.frozen and (size := min(tensor.size, most_bytes // itemsize)):
            taken.append(Tensor(tensor.name, (size,), tensor.dtype))
            most_bytes -= size * itemsize
    return taken


def step_seconds(
    tensors: Sequence[Tensor], like: Settings, device: Device, comms: ProcessGroups
) -> float:
    """The quickest accumulate + step, by the slowest rank's clock. Collective."""
    rule = AdamW() if any(len(names) > 1 for names in like.moments.values()) else SGD()
    plain = replace(like, rules=(rule,), group_patterns={}, ties={}, frozen=(), loss_scale=1.0)
    plain = replace(plain, overlap=False)
    seconds = _timed_steps(tensors, plain, replace(comms, device=device, nodes=1))  # No advice.
    gc.collect()  # The next engine needs this one's memory.
    release_cache(device)
    comms.world.max_in_place(seconds)
    return float(seconds.min())


def quickest(seconds: Mapping[T, float], usual: T) -> T:
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < _CLEAR_GAIN * seconds.get(usual, math.inf) else usual


def _timed_steps(tensors: Sequence[Tensor], settings: Settings, comms: ProcessGroups) -> HostArray:
    zeros = {tensor.name: np.zeros(tensor.shape, DTYPES[tensor.dtype]) for tensor in tensors}
    engine = Engine(zeros, settings, comms)

    def step() -> None:
        engine.accumulate(engine.params, 1.0, None)  # As gradients, which saves memory.
        engine.step()

    return timings(step, _REPEATS, before=comms.world.barrier)


def _measured_bucket(
    tensors: Sequence[Tensor], settings: Settings, device: Device, comms: ProcessGroups
) -> int:
    usual = default_bucket_bytes(device.message_bytes, comms.grid.replicas)
    sizes, sample_bytes = candidates(usual)
    part = sample(tensors, sample_bytes)
    most = np.array([sum(t.size * DTYPES[t.dtype].itemsize for t in part)])
    comms.world.max_in_place(most)
    if most[0] <= sizes[0]:  # Every size would give one bucket.
        return usual
    fixed = replace(settings, measures_buckets=False)
    seconds = {
        size: step_seconds(part, replace(fixed, bucket_bytes=size), device, comms) for size in sizes
    }
    best = quickest(seconds, usual)
    if comms.world.rank == 0:
        log.info('hpcshard: comm_buffer_mb="auto" chose %g', best / MIB)
    return best
