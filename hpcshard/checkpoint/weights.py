"""Weights by name, read from a checkpoint or from files. No MPI."""

import functools
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np

from hpcshard.checkpoint.files import (
    PathLike,
    explained,
    path_of,
)
from hpcshard.checkpoint.folders import is_own_name
from hpcshard.checkpoint.reader import newest_at
from hpcshard.checkpoint.values import dtype_named, is_native
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError

Getters: TypeAlias = dict[str, Callable[[], HostArray]]

ESCAPED = ".escaped"
"""The HDF5 group of the names that cannot be HDF5 paths. They are percent-encoded there."""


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
                is_escaped = prefix == f"{ESCAPED}/"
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
