"""Weights by name, read from a checkpoint or from files. No MPI."""

import functools
import json
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np

from hpcshard.checkpoint.files import PathLike, explained, names_in, path_of
from hpcshard.checkpoint.folders import checkpoints_in, is_checkpoint, is_own_name, set_aside_in
from hpcshard.checkpoint.hugging_face import shards_of, weights_file_in
from hpcshard.checkpoint.reader import newest_at
from hpcshard.checkpoint.torch_weights import tensors_in, weight_copy
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.trial import for_reading
from hpcshard.core.values import dtype_named, is_native, known_dtype

Getters: TypeAlias = dict[str, Callable[[], HostArray]]

ESCAPED = ".escaped"
"""The HDF5 group of the names that cannot be HDF5 paths. They are percent-encoded there."""

_SAFETENSORS_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_LFS_POINTER = b"version https://git-lfs."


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
        path: A checkpoint, a run folder for its newest, a Hugging Face folder or the index of its
            shards, an .h5, .safetensors or .npz file, or a .pt, .pth, .bin or .ckpt file that
            torch's weights-only loader takes.
    """
    source = for_reading(path_of("path", path))
    with explained("read", source):
        is_file = source.is_file()
        is_foreign = is_file or (source.is_dir() and not _is_own_folder(source))
        if is_foreign and not is_file:
            source = weights_file_in(source)
    with _reading(source):
        return Weights(source, _open_file(source) if is_foreign else _open_checkpoint(source))


def _is_own_folder(folder: Path) -> bool:
    """Whether it is a checkpoint or a run. An export in one never stands in for its checkpoints."""
    is_marked = any(name.startswith(("hpcshard-has-", ".hpcshard-")) for name in names_in(folder))
    return is_marked or is_checkpoint(folder) or any([checkpoints_in(folder), set_aside_in(folder)])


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


def _open_file(path: Path) -> Getters:
    if is_own_name(path.name):
        raise HpcshardError(f"{path} is only one file of a checkpoint. Give its folder")
    if (opener := _OPENERS.get(path.suffix.lower())) is None:
        raise HpcshardError(f"{path} must be a folder, or end in one of {listed(_OPENERS, 10)}")
    if not path.is_file():
        raise HpcshardError(f"{path} is not a file, or is a link whose file is gone")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise HpcshardError(f"{path} is only a pointer to the weights. Run `git lfs pull`")
    return opener(path)


def _open_index(path: Path) -> Getters:
    """Opens every shard, so that a bad one is found before any weight is used."""
    places, shards = shards_of(path), {}
    for shard in dict.fromkeys(places.values()):
        if shard.suffix.lower() == ".json":
            raise HpcshardError(f"{path} names {shard.name} as a shard, which holds no weights")
        with _reading(shard):
            shards[shard] = Weights(shard, _open_file(shard))
    for name, shard in places.items():
        if name not in shards[shard]:
            raise HpcshardError(
                f"{shard} lacks {name!r}, which {path.name} places there. Take all the files from "
                "one version of the model"
            )
    return {name: functools.partial(shards[at].__getitem__, name) for name, at in places.items()}


def _open_torch(path: Path) -> Getters:
    return {n: functools.partial(weight_copy, n, tensor) for n, tensor in tensors_in(path).items()}


def _open_safetensors(path: Path) -> Getters:
    from safetensors import safe_open

    file: Any = safe_open(path, "numpy")
    names = file.keys()
    getters: Getters = {name: functools.partial(file.get_tensor, name) for name in names}
    # The library has checked the header, but cannot make NumPy arrays of float8.
    if float8 := [n for n in names if file.get_slice(n).get_dtype() in _SAFETENSORS_FLOAT8]:
        content = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        header = json.loads(content[8:start].tobytes())
        for name in float8:
            dtype = known_dtype(_SAFETENSORS_FLOAT8[header[name]["dtype"]])
            data = content[start:][slice(*header[name]["data_offsets"])].view(dtype)
            getters[name] = functools.partial(np.array, data.reshape(header[name]["shape"]))
    return getters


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
    ".json": _open_index,
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), _open_torch),
}
