"""The four parameter types, and the type in which each is summed and updated."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

Gradients: TypeAlias = Mapping[str, Array] | Iterable[tuple[str, Array]]

DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}

NAME_OF: dict[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()}
"""The inverse of DTYPES. `dtype.name` takes microseconds, and ignores byte order."""


def is_half(dtype: str) -> bool:
    return DTYPES[dtype].itemsize == 2


def full_precision(weights: HostArray, masters: HostArray) -> HostArray:
    """Each master, unless it no longer rounds to its weight, which was then edited."""
    with np.errstate(over="ignore"):
        holds = masters.astype(weights.dtype).view(np.uint16) == weights.view(np.uint16)
    return np.where(holds, masters, weights.astype(masters.dtype))


def non_finite(values: HostArray) -> int:
    """How many are infinite or NaN."""
    if values.itemsize > 2:
        return values.size - int(np.count_nonzero(np.isfinite(values)))
    exponent = np.array(np.inf, values.dtype).view(np.uint16)  # NumPy is slow in half precision.
    return int(np.count_nonzero(values.view(np.uint16) & exponent == exponent))


def wide(dtype: str) -> str:
    """The type of a parameter's gradient sums, master copy and moments."""
    return "float32" if is_half(dtype) else dtype
