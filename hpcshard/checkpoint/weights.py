"""Weights by name: read from a checkpoint or a single file, and exported to one. No MPI."""

import functools
import json
import os
import secrets
import struct
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

import numpy as np

from hpcshard.checkpoint.files import (
    PathLike,
    created,
    explained,
    make_folder,
    path_of,
    sync_folder,
    write_at,
)
from hpcshard.checkpoint.folders import is_own_name
from hpcshard.checkpoint.index import Entry
from hpcshard.checkpoint.reader import Reader, newest_at
from hpcshard.checkpoint.values import bytes_of, dtype_named, is_float, is_native, known_dtype
from hpcshard.checkpoint.writer import SparseFile
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError

Getters: TypeAlias = dict[str, Callable[[], HostArray]]

_ESCAPED = ".escaped"
"""The HDF5 group of the names that cannot be HDF5 paths. They are percent-encoded there."""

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


class Weights(Mapping[str, HostArray]):
    """Arrays by name, each read from disk when it is looked up. Files close with the mapping."""

    def __init__(self, path: Path, getters: Getters) -> None:
        self._path, self._getters = path, getters
        self._lock = threading.Lock()  # The getters share open files and buffers.

    def __getitem__(self, name: str) -> HostArray:
        getter = self._getters[name]
        with self._lock, _reading(self._path):
            return getter()

    def __contains__(self, name: object) -> bool:
        return name in self._getters

    def __iter__(self) -> Iterator[str]:
        return iter(self._getters)

    def __len__(self) -> int:
        return len(self._getters)

    def __repr__(self) -> str:
        return f"Weights({listed(self)})"


def read_weights(path: PathLike) -> Mapping[str, HostArray]:
    """The parameters, their aliases and the buffers, as NumPy arrays by name. Needs no MPI.

    An array is read only when it is looked up.

    Args:
        path: A checkpoint, a run folder for its newest, or an .h5, .safetensors or .npz file.
    """
    source = path_of("path", path)
    with explained("read", source):
        is_file = source.is_file()
    open_source = _OPENERS.get(source.suffix.lower()) if is_file else _open_checkpoint
    if is_file and is_own_name(source.name):
        raise HpcshardError(f"{source} is only one file of a checkpoint. Give its folder")
    if open_source is None:
        raise HpcshardError(f"{source} must be a folder, or end in one of {listed(_OPENERS)}")
    with _reading(source):
        return Weights(source, open_source(source))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except HpcshardError:
        raise
    except Exception as error:  # On a bad file, these libraries raise errors of a dozen kinds.
        raise HpcshardError(
            f"cannot read weights from {path}: {str(error) or repr(error)}"
        ) from error


def _open_checkpoint(path: Path) -> Getters:
    reader = newest_at(path)
    return {name: functools.partial(reader.array, e) for name, e in reader.index.weights.items()}


def _open_safetensors(path: Path) -> Getters:
    from safetensors import safe_open

    file: Any = safe_open(path, "numpy")
    return {name: functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118


def _open_npz(path: Path) -> Getters:
    archive = zipfile.ZipFile(path)

    def read(member: str) -> HostArray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    members = (name for name in archive.namelist() if name.endswith(".npy"))
    return {name.removesuffix(".npy"): functools.partial(read, name) for name in members}


def _open_hdf5(path: Path) -> Getters:
    import h5py

    file = h5py.File(path.open("rb"))  # Through a Python file, HDF5 takes no lock.
    getters: Getters = {}
    groups, seen = [("", file)], {file.id}
    for prefix, group in groups:
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                continue  # Any other link may lead out of the file.
            item = group[key]
            if isinstance(item, h5py.Dataset):
                is_escaped = prefix == f"{_ESCAPED}/"
                name = unquote(key, errors="surrogatepass") if is_escaped else prefix + key
                getters[name] = functools.partial(_read_dataset, file, prefix + key)
            elif isinstance(item, h5py.Group) and item.id not in seen:
                seen.add(item.id)
                groups.append((f"{prefix}{key}/", item))
    return getters


def _read_dataset(file: Any, name: str) -> HostArray:
    dataset = file[name]
    if dataset.is_virtual or dataset.external:
        raise ValueError(f"the data of {name!r} lie in other files")
    if dataset.size and not dataset.id.get_storage_size():
        raise ValueError(f"the data of {name!r} were never written")
    array, tag = np.asarray(dataset[...]), str(dataset.attrs.get("dtype"))
    dtype = None if is_native(tag) else dtype_named(tag)
    return array if dtype is None or dtype.itemsize != array.itemsize else array.view(dtype)


_OPENERS: dict[str, Callable[[Path], Getters]] = {
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
}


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
        is_path = _is_text(name) and not {"", "."} & {*steps} and steps[0] != _ESCAPED
        if is_path and name not in groups:
            return name
        return f"{_ESCAPED}/{quote(name, safe='', errors='surrogatepass').replace('.', '%2E')}"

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
