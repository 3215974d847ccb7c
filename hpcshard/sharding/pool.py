"""Bucket-sized buffers, reused so that the steady path allocates nothing."""

import functools

import numpy as np

from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Layout

IN_FLIGHT = {"cpu": 2, "cuda": 4}
"""Buckets under way at once. On a CPU one travels while the one before it is summed, in cache.
A GPU needs more, so that the host can queue work well ahead of the bucket that it waits for."""

_VIEWS_REMEMBERED = 32


class Buffer:
    """Memory for one bucket, whose `array` has the length and type that were last asked for."""

    def __init__(self, memory: Array) -> None:
        self.array = memory
        # Few shapes come up, and on a GPU a view costs about as much as a launch.
        self.view = functools.lru_cache(_VIEWS_REMEMBERED)(
            lambda count, dtype: memory[: count * DTYPES[dtype].itemsize].view(DTYPES[dtype])
        )


def buffers_in_use(kind: str, replicas: int, buckets: int, packed: int, *, native: bool) -> int:
    """How many a round needs if gradients come in order. `packed` of its `buckets` are."""
    if native:
        receiving = 1 + (replicas > 1)
    else:
        receiving = min(buckets, IN_FLIGHT[kind]) if replicas > 1 else 0
    copied = buckets if sends_copies(kind, replicas) else packed
    return receiving + min(copied, max(receiving, 1))


def sends_copies(kind: str, replicas: int) -> bool:
    """Whether all gradients are copied into buffers, and none is sent from where it lies.

    On a GPU a copy costs less than the host's work for more buckets, and MPI has to map each
    allocation that it sends from into the peer.
    """
    return kind == "cuda" and replicas > 1


class BufferPool:
    """Lends any number of buffers, as gradients out of order need, but keeps only a few.

    On a GPU, those that every round needs are allocated now, before activations take the memory.
    """

    def __init__(self, device: Device, layout: Layout, buffer_bytes: int, *, native: bool) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        buckets = layout.reduced_buckets
        # Each bucket in flight has an inbox and may be packed; each dtype has one being filled.
        self._kept = 2 * IN_FLIGHT[device.kind] + len({bucket.dtype for bucket in buckets})
        packed = sum(bucket.packed for bucket in buckets)
        needed = buffers_in_use(device.kind, layout.replicas, len(buckets), packed, native=native)
        self._free = [self._allocate() for _ in range(needed if device.kind == "cuda" else 0)]

    def take(self, count: int, dtype: str) -> Buffer:
        buffer = self._free.pop() if self._free else self._allocate()
        buffer.array = buffer.view(count, dtype)
        return buffer

    def give_back(self, *buffers: Buffer | None) -> None:
        for buffer in buffers:
            if buffer is not None and len(self._free) < self._kept:
                self._free.append(buffer)

    def _allocate(self) -> Buffer:
        return Buffer(self._device.empty(self._buffer_bytes, np.dtype(np.uint8)))
