"""What a checkpoint can hold: arrays of certain dtypes, and JSON values with arrays among them.

What JSON cannot express becomes an object with one key that starts with "$". Torch is imported only
to give back a tensor that was saved.
"""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError

_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_SMALL_FLOATS = re.compile(r"bfloat16|float8_\w+")
_TEXT_AND_TIME = re.compile(r"[US][1-9][0-9]{0,5}|(datetime|timedelta)64(\[[A-Za-z]{1,2}\])?")

_MAX_DEPTH = 64
_MAX_INT_BITS = 8192  # Python refuses to print much longer integers.
_ENTRY_BYTES = 256  # More than the index takes to describe an array.
MAX_DIMENSIONS = 32

VALUE = "$value"
"""In an optimizer's state, a dict with this key stands for that entry. The others are hints."""


@functools.lru_cache(256)
def dtype_named(name: str) -> np.dtype[Any] | None:
    if not any(kind.fullmatch(name) for kind in (_NATIVE, _SMALL_FLOATS, _TEXT_AND_TIME)):
        return None
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        return None
    return dtype


def known_dtype(name: str) -> np.dtype[Any]:
    """The dtype of a name that has been checked."""
    dtype = dtype_named(name)
    assert dtype is not None
    return dtype


@functools.lru_cache(256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """The name under which a dtype is stored, or None if it cannot be."""
    name = dtype.str[1:] if dtype.kind in "US" else dtype.name
    return None if dtype_named(name) is None else name


def is_native(name: str) -> bool:
    """Whether both HDF5 and plain NumPy have this type."""
    return bool(_NATIVE.fullmatch(name))


def is_float(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def bytes_of(array: HostArray) -> memoryview:
    """The bytes of a contiguous array, as a view."""
    return array.reshape(-1).view(np.uint8).data


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _array_of(where: str, tensor: Any) -> Any:
    import torch

    if hasattr(tensor, "full_tensor"):  # Gathering it is collective, and only one rank is here.
        raise HpcshardError(f"{where} is a DTensor. Pass its full_tensor(), made on every rank")
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtype_named(name)
    try:
        if dtype is None or is_native(name):
            return tensor.numpy(force=True)
        bits = tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        return bits.numpy(force=True).view(dtype)
    except (RuntimeError, TypeError) as error:  # Meta, sparse and quantized tensors, say.
        raise HpcshardError(f"{where} must be a dense tensor that has its data: {error}") from None


def _tensor_of(array: HostArray, on_gpu: bool) -> Any:
    """An array where there is no torch, and a tensor on the CPU where there is no GPU."""
    if find_spec("torch") is None:
        return array
    import torch

    if is_native(array.dtype.name):
        tensor = torch.from_numpy(array)
    else:
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}"))
        tensor = tensor.view(getattr(torch, array.dtype.name))
    return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor


def host_copy(where: str, value: Any) -> HostArray:
    """A contiguous copy of a NumPy or CuPy array, or a tensor, in this machine's byte order."""
    if is_tensor(value):
        value = _array_of(where, value)
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    is_plain = isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value)
    if not is_plain:
        raise HpcshardError(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Convert it to "
            "None, a bool, number, str, list, tuple, dict, array or tensor"
        )
    name = name_of(value.dtype)
    if name is None or value.ndim > MAX_DIMENSIONS:
        raise HpcshardError(
            f"{where} is a {value.ndim}-dimensional array of dtype {value.dtype}, which a "
            "checkpoint cannot hold. Use arrays of numbers, booleans, fixed-width text or times"
        )
    return np.array(value, known_dtype(name), order="C")


def encode(where: str, value: Any, keep: Callable[[HostArray], str], depth: int = 0) -> Any:
    """A copy of `value` in plain JSON. `keep` takes each array, and returns its key."""
    if depth > _MAX_DEPTH:
        raise HpcshardError(f"{where[:60]}... contains itself, or nests over {_MAX_DEPTH} deep")
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"$float": repr(value)}
    if kind is int:
        if value.bit_length() > _MAX_INT_BITS:
            raise HpcshardError(f"{where} has more than {_MAX_INT_BITS} bits. Save it as a str")
        return value
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, list | tuple):
        items = [encode(f"{where}[{i}]", item, keep, depth + 1) for i, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) and type(key) is not int:
                raise HpcshardError(f"{where} has the key {key!r}. Use strings or integers")
        fields = {k: encode(f"{where}[{k!r}]", v, keep, depth + 1) for k, v in value.items()}
        if not all(isinstance(key, str) for key in fields):
            return {"$pairs": [[encode(where, key, keep), item] for key, item in fields.items()]}
        return {"$dict": fields} if _tag(fields) else fields
    if kind is bytes:
        return {"$bytes": keep(np.frombuffer(value, np.uint8))}
    if is_tensor(value):
        return {"$gpu_tensor" if value.is_cuda else "$tensor": keep(host_copy(where, value))}
    return {"$scalar" if isinstance(value, np.generic) else "$array": keep(host_copy(where, value))}


def decode(value: Any, fetch: Callable[[str], HostArray], *, tensors: bool = True) -> Any:
    """The inverse of `encode`. Raises ValueError for what that cannot have made.

    Without `tensors`, each tensor stays what `fetch` gives.
    """
    inner = functools.partial(decode, fetch=fetch, tensors=tensors)
    if isinstance(value, list):
        return list(map(inner, value))
    if not isinstance(value, dict):
        return value
    tag = _tag(value)
    match tag, value[tag] if tag else value:
        case None | "$dict", dict(fields):
            return {key: inner(item) for key, item in fields.items()}
        case "$pairs", list(pairs) if all(map(_is_pair, pairs)):
            return {key: inner(item) for key, item in pairs}
        case "$tuple", list(items):
            return tuple(inner(items))
        case "$float", str(text):
            return float(text)
        case "$array", str(key):
            return fetch(key)
        case "$scalar", str(key):
            return fetch(key)[()]
        case "$bytes", str(key):
            return fetch(key).tobytes()
        case "$tensor" | "$gpu_tensor", str(key):
            return _tensor_of(fetch(key), tag == "$gpu_tensor") if tensors else fetch(key)
    raise ValueError(f"{tag!r} is malformed or unknown")


def array_keys(value: Any) -> list[str]:
    """The arrays that an encoded value refers to."""
    keys: list[str] = []

    def note(key: str) -> HostArray:
        keys.append(key)
        return np.empty(())

    decode(value, note, tensors=False)
    return keys


def copied(where: str, value: Any) -> Any:
    """What a checkpoint would give back."""
    arrays: list[HostArray] = []

    def keep(array: HostArray) -> str:
        arrays.append(array)
        return str(len(arrays) - 1)

    return decode(encode(where, value, keep), lambda key: arrays[int(key)])


class Fingerprint(NamedTuple):
    """Equal for equal values."""

    hash: str
    index_bytes: int
    """The most that the value takes in a checkpoint's index."""
    array_bytes: int


def fingerprint(where: str, value: Any) -> Fingerprint:
    """Raises if a checkpoint cannot hold `value`."""
    sizes = []

    def describe(array: HostArray) -> str:
        sizes.append(array.nbytes)
        contents = xxhash.xxh3_128_hexdigest(bytes_of(array))
        return f"{array.dtype} {array.shape} {contents}".ljust(_ENTRY_BYTES)

    text = json.dumps(encode(where, value, describe)).encode()
    return Fingerprint(xxhash.xxh3_128_hexdigest(text), len(text), sum(sizes))


def with_arrays(value: Any, change: Callable[[HostArray], Any]) -> Any:
    """A copy of dicts, lists and tuples, with `change` applied to each NumPy array among them."""
    if isinstance(value, dict):
        return {key: with_arrays(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_arrays(item, change) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and type(item[0]) in (str, int)


def _tag(fields: dict[str, Any]) -> str | None:
    return key if len(fields) == 1 and (key := next(iter(fields))).startswith("$") else None
