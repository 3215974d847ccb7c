"""Writes a checkpoint's tensors to one file, with their true shapes. No MPI."""

import functools
import json
import math
import os
import re
import secrets
import struct
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import numpy as np

from hpcshard.checkpoint.files import (
    created,
    explained,
    make_folder,
    sync_folder,
    write_at,
)
from hpcshard.checkpoint.folders import is_own_name
from hpcshard.checkpoint.index import MASTER, WEIGHT, Entry, Index
from hpcshard.checkpoint.reader import Reader
from hpcshard.checkpoint.weights import ESCAPED
from hpcshard.checkpoint.writer import SparseFile
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray, full_precision, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import VALUE, bytes_of, decode, is_float, is_native, known_dtype
from hpcshard.sharding.rules import count_slot

_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Exported(NamedTuple):
    """One tensor of the file."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[HostArray]]
    """Its elements in C order, a few MiB at a time."""


Tensors: TypeAlias = dict[str, Exported]
Writer: TypeAlias = Callable[[int, Index, Tensors], None]


def tensors_of(reader: Reader, *, aliases: bool, trained: bool, masters: bool) -> Tensors:
    """The weights and buffers, or only the `trained` weights. See `hpcshard export`."""
    index, tensors = reader.index, Tensors()
    for name, entry in index.weights.items():
        if (aliases or name not in index.ties) and (
            not trained or index.ties.get(name, name) in index.updates
        ):
            has_master = masters and MASTER in index.store_of(entry).slots
            tensors[name] = _master(reader, entry) if has_master else _slot(reader, entry, WEIGHT)
    return tensors


def optimizer_state(reader: Reader) -> tuple[Tensors, list[str]]:
    """As `optimizer/<parameter>/<slot>`, and the names of what is not simply such a tensor."""
    index, tensors, irregular = reader.index, Tensors(), []

    def add(name: str, value: Any, *, is_slot: bool) -> None:
        if isinstance(value, dict) and VALUE in value:
            value, is_slot = value[VALUE], is_slot and value.get("kind") == "tensor"
        if isinstance(value, np.ndarray):
            value = value.item()
        if isinstance(value, Entry):
            tensors[name] = _slot(reader, value, WEIGHT)
        elif type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64):
            tensors[name] = _held(np.array(value))
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}/{key}", item, is_slot=False)
            return
        if not is_slot or (name not in tensors and value is not None):
            irregular.append(name)

    def decoded(value: Any) -> Any:
        return decode(value, lambda key: np.array(index.arrays[key], object), tensors=False)

    for name, entry in index.parameters.items():
        for slot, value in decoded(index.state.get(name, {})).items():
            add(f"optimizer/{name}/{slot}", value, is_slot=True)
        if name not in index.state and (count := index.updates.get(name)):
            counts = count_slot(index.rules[name], count)
            tensors |= {f"optimizer/{name}/{slot}": _held(n) for slot, n in counts.items()}
            for slot in sorted(index.store_of(entry).slots.keys() - {WEIGHT, MASTER}):
                tensors[f"optimizer/{name}/{slot}"] = _slot(reader, entry, slot)
    for name, value in (index.attachments[0] if index.attachments else {}).items():
        if match := re.fullmatch(r"optimizer([0-9]+)", name):
            for path, values in decoded(value).items():
                place, _, group = path.partition(".")
                for key, item in values.items():
                    if place == "param_groups" and type(item) in (bool, int, float):
                        add(f"groups/{match[1]}/{group}/{key}", item, is_slot=True)
                    else:
                        add(f"{name}/{path}/{key}", item, is_slot=False)
    return tensors, irregular


def _slot(reader: Reader, entry: Entry, slot: str) -> Exported:
    dtype = reader.index.store_of(entry).slots[slot].dtype
    return Exported(dtype, entry.shape, functools.partial(reader.pieces, entry, slot))


def _master(reader: Reader, entry: Entry) -> Exported:
    def pieces() -> Iterable[HostArray]:
        return map(full_precision, reader.pieces(entry), reader.pieces(entry, MASTER))

    return Exported(wide(entry.dtype), entry.shape, pieces)


def _held(array: HostArray) -> Exported:
    return Exported(array.dtype.name, array.shape, lambda: [array])


def export(index: Index, tensors: Tensors, out: Path) -> None:
    """Write a checkpoint's `tensors` to `out`, a few MiB at a time and atomically."""
    write = _WRITERS.get(out.suffix.lower())
    if write is None:
        raise HpcshardError(f"{out} must end in one of {listed(_WRITERS)}, which sets its format")
    with explained("write", out):
        if out.is_dir() or is_own_name(out.name):
            raise HpcshardError(f"{out} is a folder, or a checkpoint's file. Choose another name")
        make_folder(out.parent)
        with created(out, f".{secrets.token_hex(4)}") as descriptor:
            write(descriptor, index, tensors)
        sync_folder(out.parent)


def _write_hdf5(descriptor: int, index: Index, entries: Tensors) -> None:
    sparse, places = SparseFile(), {}
    paths = _hdf5_paths(entries)
    with sparse.hdf5() as file:
        file.attrs["step"] = index.step
        for name, entry in entries.items():
            if name not in index.ties:
                places[name] = sparse.reserve(file, paths[name], entry.shape, entry.dtype)
        for alias in sorted(entries.keys() & index.ties.keys()):
            file[paths[alias]] = file[paths[index.ties[alias]]]  # A link, which takes no space.
    for at, data in sparse.metadata():
        write_at(descriptor, [data], at)
    for name, at in places.items():
        _write_array(descriptor, entries[name], at)


def _hdf5_paths(entries: Tensors) -> dict[str, str]:
    groups = {name[:at] for name in entries for at, letter in enumerate(name) if letter == "/"}

    def path_of(name: str) -> str:
        steps = name.split("/")
        is_path = _is_text(name) and not {"", "."} & {*steps} and steps[0] != ESCAPED
        if is_path and name not in groups:
            return name
        return f"{ESCAPED}/{quote(name, safe='', errors='surrogatepass').replace('.', '%2E')}"

    return {name: path_of(name) for name in entries}


def _write_safetensors(descriptor: int, index: Index, entries: Tensors) -> None:
    """Without the library, which can write only from arrays that are all in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", "step": str(index.step)}}
    # The widest elements go first, so that every array is aligned.
    ordered = sorted(entries.items(), key=lambda item: -known_dtype(item[1].dtype).itemsize)
    end = 0
    for name, entry in ordered:
        if name in header or not _is_text(name) or entry.dtype not in _SAFETENSORS_DTYPES:
            raise HpcshardError(f"safetensors cannot hold {name!r} ({entry.dtype}). Export to .h5")
        span = [end, end := end + math.prod(entry.shape) * known_dtype(entry.dtype).itemsize]
        dtype = _SAFETENSORS_DTYPES[entry.dtype]
        header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    at = write_at(descriptor, [memoryview(struct.pack("<Q", len(text)) + text)], 0)
    for _, entry in ordered:
        at = _write_array(descriptor, entry, at)


def _write_npz(descriptor: int, index: Index, entries: Tensors) -> None:
    with os.fdopen(descriptor, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:
        for name, entry in entries.items():
            if not _is_text(name):
                raise HpcshardError(f"an .npz file cannot hold the name {name!r}. Export to .h5")
            # NumPy lacks bfloat16 and float8, and float32 holds each of their values exactly.
            is_widened = is_float(entry.dtype) and not is_native(entry.dtype)
            dtype = known_dtype("float32" if is_widened else entry.dtype)
            header = {"descr": dtype.str, "fortran_order": False, "shape": entry.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for piece in entry.pieces():
                    member.write(bytes_of(piece.astype(dtype, copy=False)))


def _write_array(descriptor: int, entry: Exported, at: int) -> int:
    for piece in entry.pieces():
        at = write_at(descriptor, [bytes_of(piece)], at)
    return at


def _is_text(name: str) -> bool:
    """Whether it survives as a C string in UTF-8."""
    return "\0" not in name and name.encode(errors="ignore").decode() == name


_WRITERS: dict[str, Writer] = {
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
}
