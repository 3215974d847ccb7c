"""Reads a checkpoint's data, and verifies every byte that it reads. No MPI.

Bytes are found through the index, so the HDF5 library never has to parse a damaged file.
"""

import contextlib
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from hpcshard.checkpoint.files import damage, open_regular, read_into
from hpcshard.checkpoint.folders import checkpoints_at
from hpcshard.checkpoint.index import (
    CHECKSUM_BYTES,
    STAMP_BYTES,
    WEIGHT,
    Entry,
    Index,
    block_checksums,
    file_key,
    file_name,
    gaps,
    optimizers_in,
    read_index,
)
from hpcshard.checkpoint.plan import Span, spans_of
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray, non_finite
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import bytes_of, known_dtype

_OPEN_FILES = 64
_READ_BYTES = 1 << 20  # Still in the cache when it is hashed.
_PIECE_BYTES = 8 << 20
_MOST_PROBLEMS = 20


class _DataFile:
    """One open file of a checkpoint."""

    def __init__(self, folder: Path, index: Index, part: str, number: int) -> None:
        self.path = folder / file_name(part, number, index.suffix)
        self._part = index.parts[part]
        self._key = file_key(self._part.id or index.id, part, number)
        self._descriptor, self._size = open_regular(self.path)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._last_block = (-1, memoryview(b""))

    def check_metadata(self) -> None:
        """Verify everything but the data and their checksums."""
        if self._size != self._part.size:
            raise damage(self.path, f"has {self._size} bytes instead of {self._part.size}")
        key, checksum = struct.unpack("<QQ", self._bytes(self._part.stamp_at, STAMP_BYTES))
        if key != self._key:
            raise damage(self.path, "is from another checkpoint or rank, or was overwritten")
        metadata = b"".join(self._bytes(*gap) for gap in gaps(self._part.extents, self._size))
        if xxhash.xxh3_64_intdigest(metadata, key) != checksum:
            raise damage(self.path, "has HDF5 metadata that do not match their checksum")

    def read(self, span: Span, slot_name: str, out: memoryview) -> None:
        """Whole blocks go straight into `out`, and those at its ends through a buffer."""
        store, block = self._part.stores[span.store], self._part.block
        slot = store.slots[slot_name]
        itemsize = known_dtype(slot.dtype).itemsize
        slice_at = slot.at + store.starts[span.bucket] * itemsize
        slice_bytes = store.widths[span.bucket] * itemsize
        first_block = self._part.first_blocks[span.store, slot_name][span.bucket]
        position = span.start * itemsize
        while out:
            number, within = divmod(position, block)
            at = slice_at + position - within
            checksums_at = slot.checksums_at + (first_block + number) * CHECKSUM_BYTES
            if not within and len(out) >= block:
                count = min(len(out), max(_READ_BYTES, block)) // block * block
                self._read_blocks(out[:count], at, checksums_at)
            else:
                if self._last_block[0] != at:
                    whole = memoryview(bytearray(min(block, slice_bytes - number * block)))
                    self._read_blocks(whole, at, checksums_at)
                    self._last_block = at, whole
                wanted = self._last_block[1][within : within + len(out)]
                count = len(wanted)
                out[:count] = wanted
            out, position = out[count:], position + count

    def _read_blocks(self, out: memoryview, at: int, checksums_at: int) -> None:
        read_into(self._descriptor, self.path, out, at)
        found = block_checksums(out, self._part.block, self._key, at)
        stored = self._bytes(checksums_at, len(found) * CHECKSUM_BYTES)
        if struct.pack(f"<{len(found)}Q", *found) != stored:
            raise damage(self.path, f"fails its checksum in bytes {at} to {at + len(out)}")

    def _bytes(self, at: int, length: int) -> bytearray:
        data = bytearray(length)
        read_into(self._descriptor, self.path, memoryview(data), at)
        return data


class Reader:
    """One checkpoint, whose files it opens when it needs them, a bounded number at a time."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index
        self._open: dict[tuple[str, int], _DataFile] = {}
        self._checked: set[tuple[str, int]] = set()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def check(self, part: str, number: int) -> None:
        """Verify that a file is there, whole, and of this checkpoint. Reads none of its data."""
        if (part, number) not in self._checked:
            self._file(part, number)

    def read(self, span: Span, slot: str, out: HostArray) -> None:
        self._file(span.part, span.file).read(span, slot, bytes_of(out))

    def array(self, entry: Entry) -> HostArray:
        for span in spans_of(self.index, entry, 0, entry.size):
            self.check(span.part, span.file)  # Before memory goes to a size that no file backs.
        return self._fill(np.empty(entry.shape, known_dtype(entry.dtype)), entry, 0)

    def pieces(self, entry: Entry, slot: str = WEIGHT) -> Iterator[HostArray]:
        """An array's elements in C order, a few MiB at a time. All its slots are cut alike."""
        dtype, size = known_dtype(self.index.store_of(entry).slots[slot].dtype), entry.size
        step = max(_PIECE_BYTES // known_dtype(entry.dtype).itemsize, 1)
        for start in range(0, size, step):
            yield self._fill(np.empty(min(step, size - start), dtype), entry, start, slot)

    def verify(self, part: str, number: int) -> None:
        """Check every byte of one file."""
        file = self._file(part, number)
        buffer = memoryview(bytearray(_PIECE_BYTES))
        for store_name, store in self.index.parts[part].stores.items():
            for slot_name, slot in store.slots.items():
                itemsize = known_dtype(slot.dtype).itemsize
                step = _PIECE_BYTES // itemsize
                for bucket, width in enumerate(store.widths):
                    for start in range(0, width, step):
                        length = min(step, width - start)
                        span = Span(part, number, store_name, bucket, start, length)
                        file.read(span, slot_name, buffer[: length * itemsize])

    def _fill(self, out: HostArray, entry: Entry, start: int, slot: str = WEIGHT) -> HostArray:
        rest = out.reshape(-1)
        for span in spans_of(self.index, entry, start, start + out.size):
            self.read(span, slot, rest[: span.length])
            rest = rest[span.length :]
        return out

    def _file(self, part: str, number: int) -> _DataFile:
        name = part, number
        file = self._open.pop(name, None) or _DataFile(self.folder, self.index, part, number)
        self._open[name] = file  # The dict's order is that of last use.
        if len(self._open) > _OPEN_FILES:
            self._open.pop(next(iter(self._open))).close()
        if name not in self._checked:
            file.check_metadata()
            self._checked.add(name)
        return file


def newest_at(path: Path) -> Reader:
    """A reader of the checkpoint at `path`, or of a run folder's newest."""
    folder = checkpoints_at(path)[-1]
    return Reader(folder, read_index(folder))


def problems_of(folder: Path) -> list[str]:
    """A message for each damaged file, up to a limit, or else for weights that are not finite."""
    try:
        index = read_index(folder)
    except HpcshardError as error:
        return [str(error)]
    problems: list[str] = []
    with contextlib.closing(Reader(folder, index)) as reader:
        for part, number in index.files():
            if len(problems) == _MOST_PROBLEMS:
                return [*problems, "the remaining files were not checked"]
            try:
                reader.verify(part, number)
            except HpcshardError as error:
                problems.append(str(error))
        if not problems and (names := [n for n in index.updates if _is_spoiled(reader, n)]):
            problems.append(f"{folder} has weights that are infinite or NaN, in {listed(names)}")
    inner = (path for path in optimizers_in(folder, index).values() if not path.is_symlink())
    return problems + [problem for path in inner for problem in problems_of(path)]


def _is_spoiled(reader: Reader, name: str) -> bool:
    """From format 2 on, a save has only the infinities that the model began with, as masks."""
    for piece in reader.pieces(reader.index.parameters[name]):
        if non_finite(piece) and (reader.index.format == 1 or np.isnan(piece).any()):
            return True
    return False
