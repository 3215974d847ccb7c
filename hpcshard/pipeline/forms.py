"""What may pass between layers, and the shapes and dtypes that a link's two ends agree on."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from hpcshard.core.dtypes import NAME_OF, Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device
from hpcshard.pipeline.layer import Activation

MAX_ARRAYS = 256
FORM_BYTES = MAX_ARRAYS * 320
"""Room for any encoded form: NumPy allows an array 64 axes and 2**63 elements."""

PIECE_BYTES = 1 << 30  # Keeps every MPI count below 2**31.


def normalized(value: Activation, device: Device) -> Activation:
    """As it would come out of a link. Strides can change the bits of a product, so all get this."""
    if type(value) is np.ndarray and value.dtype in NAME_OF and value.flags.c_contiguous:
        return value
    if not isinstance(value, tuple):
        return _normalized_array(value, device)
    if len(value) > MAX_ARRAYS:
        raise HpcshardError(f"a tuple may hold up to {MAX_ARRAYS} arrays, not {len(value)}")
    return tuple(_normalized_array(array, device) for array in value)


def _normalized_array(array: Any, device: Device) -> Array:
    if array is None:
        return None
    if isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
    elif not device.holds(array):
        raise HpcshardError(
            "only arrays, None and flat tuples of them can pass between layers, "
            f"not a {type(array).__module__}.{type(array).__name__}"
        )
    dtype = array.dtype
    if dtype not in NAME_OF and not (dtype.kind in "biufc" and dtype.isnative):
        raise HpcshardError(f"only numbers can pass between layers, not an array of dtype {dtype}")
    return array if array.flags.c_contiguous else array.copy(order="C")


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + ("" if self.on_host else " on the GPU")

    def empty(self, device: Device) -> Array:
        if self.on_host:
            return np.empty(self.shape, self.dtype)
        return device.empty(math.prod(self.shape), self.dtype).reshape(self.shape)


class Form(NamedTuple):
    is_tuple: bool
    parts: tuple[Part | None, ...]

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts))
        return f"a tuple of {parts}" if self.is_tuple else parts

    @property
    def messages(self) -> int:
        """How many `pieces_of` gives."""
        sizes = (math.prod(part.shape) * part.dtype.itemsize for part in self.parts if part)
        return sum(-(-size // PIECE_BYTES) for size in sizes) or 1

    def encoded(self) -> HostArray:
        parts = [part and (part.shape, part.dtype.name, part.on_host) for part in self.parts]
        return np.frombuffer(bytearray(json.dumps([self.is_tuple, parts]).encode()), np.uint8)


def decoded(message: HostArray) -> Form:
    is_tuple, parts = json.loads(message.tobytes().rstrip(b"\0"))
    return Form(is_tuple, tuple(p and Part(tuple(p[0]), np.dtype(p[1]), p[2]) for p in parts))


def arrays_of(value: Activation) -> tuple[Array | None, ...]:
    return value if isinstance(value, tuple) else (value,)


def form_of(value: Activation) -> Form:
    parts = [
        None if array is None else Part(array.shape, array.dtype, isinstance(array, np.ndarray))
        for array in arrays_of(value)
    ]
    return Form(isinstance(value, tuple), tuple(parts))


def pieces_of(arrays: tuple[Array | None, ...]) -> list[Array]:
    """The messages that carry the arrays. There is at least one, and none is empty."""
    pieces = []
    for array in arrays:
        if array is not None:
            flat, most = array.reshape(-1), PIECE_BYTES // array.itemsize
            for start in range(0, flat.size, most):
                pieces.append(flat[start : start + most])
    return pieces or [np.zeros(1, np.uint8)]
