"""A checkpoint's index: its records, and its file of JSON under a checksum. See docs/format.md.

Nothing in an index is trusted until it is checked.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import xxhash
from msgspec import Meta, Struct

from hpcshard.checkpoint.files import damage, open_regular, read_into
from hpcshard.core.checks import is_too_dense
from hpcshard.core.dtypes import DTYPES, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid
from hpcshard.core.values import MAX_DIMENSIONS, array_keys, dtype_named, known_dtype
from hpcshard.core.version import VERSION

FORMAT = 2
INDEX_NAME = "hpcshard-index.json"
PART_NAME = r"(stage|frozen|state|arrays)[0-9]{1,9}"
SUFFIX = r"(\.[0-9a-f]{8})?"
OPTIMIZER_NAME = r"[A-Za-z0-9_]{1,64}"

WEIGHT = "weight"
"""The slot that every store has."""
MASTER = "master"

CHECKSUM_BYTES = 8
STAMP_BYTES = 16

MAX_INDEX_BYTES = 64 << 20
_MAX_COUNT = 1 << 60
_MAX_FILES = 1 << 20
_MAX_BLOCK = _MAX_METADATA = 16 << 20

_FORMAT_FIELD = re.compile(rb'\{\s*"format":\s*([0-9]{1,9})\s*,')
_FIRST_LINE = b'{"format": %d, "xxh3": "%s",\n'

Count: TypeAlias = Annotated[int, Meta(ge=0, le=_MAX_COUNT)]
Id: TypeAlias = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]


class Slot(Struct, frozen=True):
    """One flat dataset in every file of a part, by its position in bytes."""

    dtype: str
    at: Count
    checksums_at: Count


class Store(Struct, frozen=True, dict=True):
    """Buckets that share their slots. File f holds slice f of each bucket, end to end."""

    widths: tuple[Count, ...]
    """For each bucket, the elements in one slice."""
    slots: dict[str, Slot]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.widths)]


class Part(Struct, frozen=True, dict=True):
    """Files of one size and structure, each written by one rank."""

    files: Annotated[int, Meta(gt=0, le=_MAX_FILES)]
    size: Count
    block: Annotated[int, Meta(gt=0, le=_MAX_BLOCK)]
    """The bytes under one checksum. Blocks start afresh with each slice."""
    stamp_at: Count
    stores: dict[str, Store]
    id: Id | None = None
    """Of the checkpoint that wrote the files, if this one has only links to them."""

    @cached_property
    def first_blocks(self) -> dict[tuple[str, str], list[int]]:
        """The result of `first_blocks` for each store and slot."""
        return {
            (store_name, name): first_blocks(store.widths, slot.dtype, self.block)
            for store_name, store in self.stores.items()
            for name, slot in store.slots.items()
        }

    @cached_property
    def extents(self) -> list[tuple[int, int]]:
        """The position and length of every dataset."""
        extents = [(self.stamp_at, STAMP_BYTES)]
        for (store, name), blocks in self.first_blocks.items():
            slot, length = self.stores[store].slots[name], self.stores[store].starts[-1]
            extents.append((slot.at, length * known_dtype(slot.dtype).itemsize))
            extents.append((slot.checksums_at, blocks[-1] * CHECKSUM_BYTES))
        return extents


class Piece(Struct, frozen=True):
    """The next `length` elements of an array lie at `offset` in a bucket."""

    bucket: Count
    offset: Count
    length: Count


class Entry(Struct, frozen=True):
    """One array, and where its elements lie."""

    dtype: str
    shape: tuple[Count, ...]
    part: str
    store: str
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * known_dtype(self.dtype).itemsize


class Resize(Struct, frozen=True):
    """From this step on, the run had this mesh."""

    step: Count
    mesh: Grid


class DynamicScale(Struct, frozen=True):
    value: float
    good_steps: Count


class Index(Struct, frozen=True, kw_only=True):
    """What a checkpoint holds. Unknown keys are ignored, so that later releases can add some."""

    format: int = FORMAT
    id: Id
    suffix: Annotated[str, Meta(pattern=rf"^{SUFFIX}\Z")]
    """Sets the files' names apart from those of a checkpoint that this one replaced."""
    step: Count
    skipped: Count = 0
    """How many of the last steps were skipped, in a row."""
    time: str
    loss_scale: DynamicScale | None = None
    sampler: dict[str, Any] | None = None
    environment: dict[str, str]
    history: Annotated[tuple[Resize, ...], Meta(min_length=1)]
    parts: dict[Annotated[str, Meta(pattern=rf"^{PART_NAME}\Z")], Part]
    parameters: dict[str, Entry]
    updates: dict[str, Count]
    """For each trained parameter, how often it has been updated."""
    rules: dict[str, str]
    """For each trained parameter."""
    state: dict[str, Any]
    """For each parameter whose rule needs it whole: its state, encoded."""
    frozen: dict[str, str]
    """The hash of each parameter that lies in a part of frozen weights."""
    ties: dict[str, str]
    buffers: dict[str, Entry]
    arrays: dict[str, Entry]
    """Those that `state`, `extra`, `run` and `attachments` refer to."""
    optimizers: tuple[Annotated[str, Meta(pattern=rf"^{OPTIMIZER_NAME}\Z")], ...] = ()
    """Further ones that a run tracks. Each has a checkpoint of its own inside this one."""
    extra: Any = None
    run: Any = None
    """What a Run keeps for itself, such as the state of tracked objects."""
    attachments: tuple[dict[str, Any], ...]
    """For each pipeline stage."""

    @property
    def weights(self) -> dict[str, Entry]:
        """What a model consists of: parameters, their aliases, and buffers."""
        stored = self.parameters | self.buffers
        return stored | {alias: stored[name] for alias, name in self.ties.items()}

    def store_of(self, entry: Entry) -> Store:
        return self.parts[entry.part].stores[entry.store]

    def files(self) -> Iterator[tuple[str, int]]:
        return ((name, n) for name, part in self.parts.items() for n in range(part.files))


def first_blocks(widths: tuple[int, ...], dtype: str, block: int) -> list[int]:
    """The number of blocks before each slice, and in all."""
    itemsize = known_dtype(dtype).itemsize
    return [0, *accumulate(-(-width * itemsize // block) for width in widths)]


def file_name(part: str, number: int, suffix: str) -> str:
    return f"{part}-{number:05d}{suffix}.h5"


def optimizer_folder(name: str, suffix: str) -> str:
    return f"hpcshard-optimizer-{name}{suffix}"


def optimizers_in(checkpoint: Path, index: Index) -> dict[str, Path]:
    """The checkpoints of its further optimizers."""
    return {name: checkpoint / optimizer_folder(name, index.suffix) for name in index.optimizers}


def file_key(checkpoint_id: str, part: str, number: int) -> int:
    """The seed of a file's checksums, so that they hold for no other file."""
    return xxhash.xxh3_64_intdigest(f"{checkpoint_id}/{part}/{number}".encode())


def block_checksums(data: memoryview, block: int, key: int, at: int) -> list[int]:
    """The checksums of whole blocks that start at byte `at` of the file. The last may be short."""
    checksum = xxhash.xxh3_64_intdigest
    return [checksum(data[i : i + block], key ^ (at + i)) for i in range(0, len(data), block)]


def gaps(extents: Iterable[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The (position, length) of what `extents` leave of a file."""
    found, end = [], 0
    for at, length in [*sorted(extent for extent in extents if extent[1]), (size, 0)]:
        if at != end:
            found.append((end, at - end))
        end = at + length
    return found


def index_bytes(index: Index) -> bytes:
    """The index as a file. Refuses one that could not be read back."""
    try:
        _check(index)
    except ValueError as error:
        raise HpcshardError(f"this state cannot be saved: {error}") from None
    # As in `parse_index`, the text is the standard library's work.
    encoder = json.JSONEncoder(default=msgspec.to_builtins, allow_nan=False, separators=(",", ":"))
    fields = msgspec.structs.asdict(index)
    lines = (f'"{key}": {encoder.encode(fields[key])}' for key in fields if key != "format")
    data = sealed((",\n".join(lines) + "}\n").encode())
    if len(data) > MAX_INDEX_BYTES:
        raise HpcshardError(
            f"the checkpoint's index would take {len(data) >> 20} MiB, but the limit is "
            f"{MAX_INDEX_BYTES >> 20}. Keep long lists in `extra` as NumPy arrays"
        )
    return data


def sealed(body: bytes, format: int = FORMAT) -> bytes:
    """Put the first line, with its checksum, before all the others."""
    return _first_line(body, format) + body


def _first_line(body: bytes, format: int) -> bytes:
    return _FIRST_LINE % (format, xxhash.xxh3_128_hexdigest(body, seed=format - 1).encode())


def read_index(folder: Path) -> Index:
    return parse_index(read_index_bytes(folder), folder)


def read_index_bytes(folder: Path) -> bytes:
    """The verified file. Refuses a newer format first, since that may follow other rules."""
    path = folder / INDEX_NAME
    descriptor, size = open_regular(path)
    try:
        data = bytearray(size if size <= MAX_INDEX_BYTES else 64)
        read_into(descriptor, path, memoryview(data), 0)
    finally:
        os.close(descriptor)
    found = _FORMAT_FIELD.match(data)
    format = int(found[1]) if found else 0
    if format > FORMAT and not _is_one_bit_off(bytes(data)):
        raise HpcshardError(
            f"{path} has checkpoint format {format}, which is newer than hpcshard "
            f"{VERSION} can read (format {FORMAT}). Upgrade hpcshard"
        )
    if size > MAX_INDEX_BYTES:
        raise damage(path, f"has {size} bytes, which is more than any index")
    if not format or data != sealed(bytes(data.partition(b"\n")[2]), format):
        raise damage(path, "does not match its checksum")
    return bytes(data)


def parse_index(data: bytes, folder: Path) -> Index:
    try:
        # msgspec's own parser refuses lone surrogates, which names and `extra` may hold.
        # What follows that key is the user's own, and may have any form.
        if is_too_dense(data, data.find(b'\n"extra": ')):
            raise ValueError("it has too many values for its size")
        index = msgspec.convert(_migrated(json.loads(data)), Index)
        _check(index)
    except MemoryError:
        raise HpcshardError(f"there is not enough memory to read {folder / INDEX_NAME}") from None
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise damage(folder / INDEX_NAME, f"is not a valid index ({str(error)[:300]})") from None
    return index


class _FirstFormat(Struct):
    """Format 1 had one rule for all parameters, and frozen weights among the others."""

    rule: str
    updates: dict[str, Any]


def _migrated(fields: Any) -> Any:
    if fields["format"] != 1:
        return fields
    old = msgspec.convert(fields, _FirstFormat)
    return fields | {"rules": dict.fromkeys(old.updates, old.rule), "state": {}, "frozen": {}}


def _is_one_bit_off(data: bytes) -> bool:
    """Whether this is a sound index of a known format, but for one bit of its first line.

    Each format seeds its checksum otherwise, so a newer one is never taken for such an index.
    """
    first, _, body = data.partition(b"\n")
    lines = (_first_line(body, format)[:-1] for format in range(1, FORMAT + 1))
    found = int.from_bytes(first, "big")
    return any((found ^ int.from_bytes(line, "big")).bit_count() == 1 for line in lines)


def _check(index: Index) -> None:
    """Raises ValueError for what the records' annotations cannot rule out."""
    axes = (length for resize in index.history for length in vars(resize.mesh).values())
    _require(all(0 <= length <= _MAX_COUNT for length in axes), "the history has a bad mesh")
    _require(not index.loss_scale or 0 < index.loss_scale.value < math.inf, "a bad loss scale")
    for name, part in index.parts.items():
        _check_part(name, part)
    entries = [*index.parameters.items(), *index.buffers.items(), *index.arrays.items()]
    for name, entry in entries:
        _require(_is_placed(entry, index), f"{name!r} does not fit the place given for it")
    claimed = sum(entry.size for _, entry in entries)
    stored = sum(p.files * s.starts[-1] for p in index.parts.values() for s in p.stores.values())
    _require(claimed <= stored, "the arrays have more elements than the files")
    for name, entry in index.parameters.items():
        _require(entry.dtype in DTYPES, f"parameter {name!r} has dtype {entry.dtype}")
        for slot_name, slot in index.store_of(entry).slots.items():
            _require(slot_name == WEIGHT or slot.dtype == wide(entry.dtype), "a bad slot dtype")
    for alias, name in index.ties.items():
        _require(name in index.parameters or name in index.buffers, f"{alias!r} is tied to nothing")
    for name, uses in Counter([*index.parameters, *index.ties, *index.buffers]).items():
        _require(uses == 1, f"{name!r} names more than one parameter, alias or buffer")
    _require(index.rules.keys() == index.updates.keys(), "a trained parameter has no rule")
    for names in (index.updates, index.state, index.frozen):
        _require(names.keys() <= index.parameters.keys(), "a name is not a parameter's")
    _require(all(isinstance(slots, dict) for slots in index.state.values()), "a bad state")
    attached = (value for stage in index.attachments for value in stage.values())
    for value in (index.extra, index.run, *attached, *index.state.values()):
        _require(index.arrays.keys() >= set(array_keys(value)), "a value names no array")


def _check_part(name: str, part: Part) -> None:
    for store in part.stores.values():
        _require(WEIGHT in store.slots, f"a store of {name} has no weights")
        for slot in store.slots.values():
            _require(dtype_named(slot.dtype) is not None, f"{slot.dtype!r} is not a dtype")
    metadata = [length for _, length in gaps(part.extents, part.size)]
    is_sound = min(metadata, default=0) > 0 and sum(metadata) <= _MAX_METADATA
    _require(is_sound, f"the datasets of {name} do not fit files of {part.size} bytes")


def _is_placed(entry: Entry, index: Index) -> bool:
    part = index.parts.get(entry.part)
    store = part.stores.get(entry.store) if part else None
    return (
        part is not None
        and store is not None
        and entry.dtype == store.slots[WEIGHT].dtype
        and len(entry.shape) <= MAX_DIMENSIONS
        and math.prod(filter(None, entry.shape)) <= _MAX_COUNT >> 20
        and sum(piece.length for piece in entry.pieces) == entry.size
        and all(first.bucket < second.bucket for first, second in pairwise(entry.pieces))
        and all(
            piece.bucket < len(store.widths)
            and piece.offset + piece.length <= store.widths[piece.bucket] * part.files
            for piece in entry.pieces
        )
    )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
