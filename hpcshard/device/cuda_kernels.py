"""Compiles kernels.cu, and lays out the structures that its kernels take by value."""

import functools
import struct
from array import array
from collections.abc import Sequence
from importlib import resources
from typing import Any, get_args

import cupy
import numpy as np

from hpcshard.core import exact
from hpcshard.core.dtypes import DTYPES, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import BLOCK, Column, Formula

THREADS = 256
VECTOR_BYTES = 16
MAX_TERMS = 64
"""Terms that one launch of the ordered sum adds."""
MAX_PIECES = 64
"""Pieces that a launch can take as its argument. More need a table on the GPU."""
PIECE_FIELDS = 5
TEAM = 8
"""Threads that share a norm block."""

NAMES: tuple[str, ...] = ("pack_few", "pack_many", "ordered_sum", "add_squares", "checksum")
NAMES += tuple(f"{formula}_update" for formula in get_args(Formula))


def source() -> str:
    return resources.files("hpcshard.device").joinpath("kernels.cu").read_text()


def options(dtype: str) -> tuple[str, ...]:
    constants = {
        "ELEMENT": dtype,
        "THREADS": THREADS,
        "MAX_TERMS": MAX_TERMS,
        "MAX_PIECES": MAX_PIECES,
        "TEAM": TEAM,
        "BLOCK": BLOCK,
        "BIN_BITS": exact.BIN_BITS,
        "NON_FINITE": exact.NON_FINITE,
        "COLUMNS": len(Column),
        **{column.name: column.value for column in Column},
    }
    rounding = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
    return ("--std=c++17", *rounding, *(f"-D{name}={value}" for name, value in constants.items()))


def build(dtype: str) -> dict[str, Any]:
    """The kernels for parameters of `dtype`, by name, on the current GPU."""
    try:
        # Not cupy.RawModule, which appends -ftz=true: flushing subnormals would change the bits.
        binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source(), options(dtype))
        module = cupy.cuda.Module()
        module.load(binary)
    except (RuntimeError, OSError, ImportError, cupy.cuda.compiler.CompileException) as error:
        raise HpcshardError(
            "the GPU kernels could not be built. CuPy needs NVRTC of its own CUDA version, which "
            "must support this GPU: load your site's CUDA module, or install CuPy with its `ctk` "
            f"extra. CuPy said: {error}"
        ) from None
    return {name: module.get_function(name) for name in NAMES}


def words(*values: int, room: int = 0) -> Any:
    """A structure of pointers and indices, with `room` for so many if that is more.

    CuPy passes an array of one element by value.
    """
    data = struct.pack(f"{len(values)}q", *values).ljust(8 * room, b"\0")
    return np.frombuffer(data, _opaque(len(data)))


def terms(addresses: Sequence[int], weights: Sequence[float], dtype: str) -> Any:
    """The ordered sum's structure, for terms of `dtype`."""
    rounded = array(DTYPES[wide(dtype)].char, weights)
    data = array("q", addresses).tobytes().ljust(8 * MAX_TERMS, b"\0")
    data += rounded.tobytes().ljust(rounded.itemsize * MAX_TERMS, b"\0")
    return np.frombuffer(data, _opaque(len(data)))


@functools.cache
def _opaque(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))
