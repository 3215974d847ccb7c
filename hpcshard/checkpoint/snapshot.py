"""A copy of some of a rank's slices, in host memory."""

import mmap
from collections.abc import Iterable

import numpy as np

from hpcshard.core.dtypes import DTYPES, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket

_CACHE_BYTES = 32 << 20


class Snapshot:
    def __init__(
        self, engine: Engine, slices: Iterable[tuple[Bucket, str]], *, reused: bool = False
    ) -> None:
        self._engine = engine
        typed = [(b, slot, DTYPES[engine.slots(b)[slot]]) for b, slot in slices]
        size = sum(bucket.slice_length * dtype.itemsize for bucket, _, dtype in typed)
        host = engine.device.host()
        try:  # Beside a GPU, `zeros` gives pinned memory, which is slow to get and quick to fill.
            memory = (host.zeros if reused else host.empty)(size, np.dtype(np.uint8))
        except MemoryError:
            raise HpcshardError(
                f"there is no memory for a copy of this rank's state ({size >> 20} MiB). "
                "Use more ranks, or save with async_save=False"
            ) from None
        if reused:  # Fresh pages cost as much again as the copy: pay before training starts.
            memory[:: mmap.PAGESIZE] = 0
        self._copies: dict[tuple[int, str], HostArray] = {}
        for bucket, slot, dtype in typed:
            length = bucket.slice_length * dtype.itemsize
            self._copies[bucket.index, slot], memory = memory[:length].view(dtype), memory[length:]
        self._streaming = reused and size > _CACHE_BYTES

    def take(self) -> None:
        for (index, slot), copy in self._copies.items():
            bucket = self._engine.layout.buckets[index]
            if self._streaming and isinstance(live := self._engine.owned(bucket, slot), np.ndarray):
                self._engine.optimizer_device.pack(copy, [(0, live)], streaming=True)
            else:
                self._engine.read(bucket, slot, copy)

    def put_back(self) -> None:
        for (index, slot), copy in self._copies.items():
            self._engine.write(self._engine.layout.buckets[index], slot, copy)

    def read(self, bucket: Bucket, slot: str) -> HostArray:
        return self._copies[bucket.index, slot]
