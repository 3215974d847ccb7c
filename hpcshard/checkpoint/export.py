"""Writes a checkpoint's tensors to one file, with their true shapes. No MPI."""

import json
import os
import secrets
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias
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
from hpcshard.checkpoint.index import Entry
from hpcshard.checkpoint.reader import Reader
from hpcshard.checkpoint.values import bytes_of, is_float, is_native, known_dtype
from hpcshard.checkpoint.weights import ESCAPED
from hpcshard.checkpoint.writer import SparseFile
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError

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

Writer: TypeAlias = Callable[[int, Reader, dict[str, Entry]], None]


def export(reader: Reader, out: Path, *, aliases: bool = True) -> dict[str, Entry]:
    """Write the weights to `out`, a few MiB at a time and atomically. Returns what it holds."""
    write = _WRITERS.get(out.suffix.lower())
    if write is None:
        raise HpcshardError(f"{out} must end in one of {listed(_WRITERS)}, which sets its format")
    index = reader.index
    entries = {n: e for n, e in index.weights.items() if aliases or n not in index.ties}
    with explained("write", out):
        if out.is_dir() or is_own_name(out.name):
            raise HpcshardError(f"{out} is a folder, or a checkpoint's file. Choose another name")
        make_folder(out.parent)
        with created(out, f".{secrets.token_hex(4)}") as descriptor:
            write(descriptor, reader, entries)
        sync_folder(out.parent)
    return entries


def _write_hdf5(descriptor: int, reader: Reader, entries: dict[str, Entry]) -> None:
    sparse, index, places = SparseFile(), reader.index, {}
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
        _write_array(descriptor, reader, entries[name], at)


def _hdf5_paths(entries: dict[str, Entry]) -> dict[str, str]:
    groups = {name[:at] for name in entries for at, letter in enumerate(name) if letter == "/"}

    def path_of(name: str) -> str:
        steps = name.split("/")
        is_path = _is_text(name) and not {"", "."} & {*steps} and steps[0] != ESCAPED
        if is_path and name not in groups:
            return name
        return f"{ESCAPED}/{quote(name, safe='', errors='surrogatepass').replace('.', '%2E')}"

    return {name: path_of(name) for name in entries}


def _write_safetensors(descriptor: int, reader: Reader, entries: dict[str, Entry]) -> None:
    """Without the library, which can write only from arrays that are all in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", "step": str(reader.index.step)}}
    # The widest elements go first, so that every array is aligned.
    ordered = sorted(entries.items(), key=lambda item: -known_dtype(item[1].dtype).itemsize)
    end = 0
    for name, entry in ordered:
        if name in header or not _is_text(name) or entry.dtype not in _SAFETENSORS_DTYPES:
            raise HpcshardError(f"safetensors cannot hold {name!r} ({entry.dtype}). Export to .h5")
        span = [end, end := end + entry.nbytes]
        dtype = _SAFETENSORS_DTYPES[entry.dtype]
        header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    at = write_at(descriptor, [memoryview(struct.pack("<Q", len(text)) + text)], 0)
    for _, entry in ordered:
        at = _write_array(descriptor, reader, entry, at)


def _write_npz(descriptor: int, reader: Reader, entries: dict[str, Entry]) -> None:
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
                for piece in reader.pieces(entry):
                    member.write(bytes_of(piece.astype(dtype, copy=False)))


def _write_array(descriptor: int, reader: Reader, entry: Entry, at: int) -> int:
    for piece in reader.pieces(entry):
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
