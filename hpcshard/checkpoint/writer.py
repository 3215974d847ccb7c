"""Writes one data file: its HDF5 metadata, its slices, and their checksums.

The HDF5 library only lays the file out in memory, and never touches the disk. So it takes no file
lock, cannot crash when the disk is full, and does not hold h5py's global lock during the write.
"""

import contextlib
import functools
import io
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from hpcshard.checkpoint.files import created, write_at
from hpcshard.checkpoint.index import Part, Slot, Store, block_checksums, first_blocks, gaps
from hpcshard.core.dtypes import HostArray
from hpcshard.core.values import bytes_of, is_native, known_dtype

_PAGE = 4096

Slices: TypeAlias = Callable[[str, str], Iterable[HostArray]]
"""Gives a file's slice of each bucket, for a store and a slot."""

# A reader verifies whole blocks, so they must be small beside a slice. And xxhash keeps the GIL
# for one of this size: a background thread would wait milliseconds each time to get it back.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 10, 32 << 10
_BLOCKS_PER_SLICE = 48

_BATCH_BYTES = 8 << 20
_BATCH_VIEWS = 512  # Below IOV_MAX.


class SparseFile(io.RawIOBase):
    """A file in memory, which HDF5 lays out with holes for the data."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._holes: list[tuple[int, int]] = []

    @contextmanager
    def hdf5(self) -> Iterator[Any]:
        import h5py

        # The 1.8 layout is compact, and every HDF5 in use can read it.
        with h5py.File(self, "w", libver=("v108", "v108")) as file:
            yield file

    def reserve(self, file: Any, name: str, shape: tuple[int, ...], dtype: str) -> int:
        """Add a dataset, and return the position of its bytes."""
        import h5py

        options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        options.set_obj_track_times(False)
        links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        links.set_create_intermediate_group(True)
        links.set_char_encoding(h5py.h5t.CSET_UTF8)
        stored = known_dtype(dtype)
        if not is_native(dtype):  # HDF5 lacks it, so it is stored as raw bits.
            stored = np.dtype(f"{'V' if stored.kind in 'US' else 'u'}{stored.itemsize}")
        kind = h5py.h5t.py_create(stored, logical=True)
        space = h5py.h5s.create_simple(shape)
        dataset = h5py.Dataset(h5py.h5d.create(file.id, name.encode(), kind, space, options, links))
        if not is_native(dtype):
            dataset.attrs["dtype"] = dtype
        at: int = dataset.id.get_offset() or 0
        self._holes.append((at, dataset.size * stored.itemsize))
        return at

    def metadata(self) -> list[tuple[int, memoryview]]:
        """All that is not data, with its positions."""
        pieces = []
        for at, length in gaps(self._holes, self.size):
            self.seek(at)
            pieces.append((at, memoryview(self.read(length))))
        return pieces

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any, /) -> int:
        for stored, given in self._walk(buffer):
            given[:] = stored
        return len(buffer)

    def write(self, buffer: Any, /) -> int:
        for stored, given in self._walk(buffer):
            stored[:] = given
        self.size = max(self.size, self._position)
        return len(buffer)

    def _walk(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Pair the next bytes of the file with those of `buffer`, a page at a time."""
        rest = memoryview(buffer).cast("B")
        while rest:
            number, start = divmod(self._position, _PAGE)
            page = self._pages.setdefault(number, bytearray(_PAGE))
            stored = memoryview(page)[start : start + len(rest)]
            yield stored, rest[: len(stored)]
            rest = rest[len(stored) :]
            self._position += len(stored)


@dataclass(frozen=True)
class StoreShape:
    """A store that has no place in a file yet."""

    name: str
    widths: tuple[int, ...]
    slots: tuple[tuple[str, str], ...]
    """Each slot's name and dtype."""


@dataclass(frozen=True)
class FileTemplate:
    """What all files of a part have in common."""

    part: Part
    metadata: list[tuple[int, memoryview]]


@functools.lru_cache(8)
def template_of(files: int, shapes: tuple[StoreShape, ...]) -> FileTemplate:
    block, sparse, stores = _block_bytes(shapes), SparseFile(), {}
    with sparse.hdf5() as file:
        stamp_at = sparse.reserve(file, "stamp", (2,), "uint64")
        for shape in shapes:
            slots = {}
            for slot, dtype in shape.slots:
                name, blocks = f"{shape.name}/{slot}", first_blocks(shape.widths, dtype, block)[-1]
                checksums_at = sparse.reserve(file, f"{name}.xxh3", (blocks,), "uint64")
                at = sparse.reserve(file, name, (sum(shape.widths),), dtype)
                slots[slot] = Slot(dtype, at, checksums_at)
            stores[shape.name] = Store(shape.widths, slots)
    return FileTemplate(Part(files, sparse.size, block, stamp_at, stores), sparse.metadata())


def write_file(path: Path, template: FileTemplate, key: int, slices: Slices) -> None:
    part = template.part
    with created(path) as descriptor:
        for at, data in template.metadata:
            write_at(descriptor, [data], at)
        metadata = b"".join(data for _, data in template.metadata)
        stamp = struct.pack("<QQ", key, xxhash.xxh3_64_intdigest(metadata, key))
        write_at(descriptor, [memoryview(stamp)], part.stamp_at)
        for store_name, store in part.stores.items():
            for name, slot in store.slots.items():
                _write_slot(descriptor, slot, part.block, key, slices(store_name, name))


def _write_slot(
    descriptor: int, slot: Slot, block: int, key: int, slices: Iterable[HostArray]
) -> None:
    checksums: list[int] = []
    batch: list[memoryview] = []
    written = hashed = slot.at
    for data in map(bytes_of, slices):
        for start in range(0, len(data), _BATCH_BYTES):
            batch.append(data[start : start + _BATCH_BYTES])
            checksums += block_checksums(batch[-1], block, key, hashed)
            hashed += len(batch[-1])
            if hashed - written >= _BATCH_BYTES or len(batch) == _BATCH_VIEWS:
                write_at(descriptor, batch, written)
                _start_writeback(descriptor, written, hashed - written)
                batch, written = [], hashed
    write_at(descriptor, batch, written)
    write_at(descriptor, [bytes_of(np.array(checksums, "<u8"))], slot.checksums_at)


def _start_writeback(descriptor: int, at: int, length: int) -> None:
    """Linux starts writing dirty pages on this advice, so the disk works while we hash."""
    with contextlib.suppress(AttributeError, OSError):  # Not every system takes advice.
        os.posix_fadvise(descriptor, at, length, os.POSIX_FADV_DONTNEED)


def _block_bytes(shapes: tuple[StoreShape, ...]) -> int:
    sizes = [w * known_dtype(s.slots[0][1]).itemsize for s in shapes for w in s.widths]
    # The size of the slice that a typical byte lies in.
    typical = sum(size * size for size in sizes) // max(sum(sizes), 1)
    block = 1 << max(typical // _BLOCKS_PER_SLICE, _SMALLEST_BLOCK).bit_length() - 1
    return min(block, _LARGEST_BLOCK)
