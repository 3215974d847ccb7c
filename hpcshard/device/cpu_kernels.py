"""The fused CPU kernels. They use no fused multiply-add and no reassociation.

kernels.cu performs the same operations in the same order; change the two together.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, get_args

import numba
import numpy as np
import xxhash
from numba import types
from numba.extending import register_jitable

from hpcshard.core import exact
from hpcshard.core.dtypes import wide
from hpcshard.core.exact import BIN_BITS, NON_FINITE
from hpcshard.device import cpu_blocks, cpu_scalars, interface
from hpcshard.device.cpu_blocks import (
    CACHE_LINE,
    align_stack,
    fence,
    load,
    load_as_is,
    plus,
    scaled,
    square_bits,
    store,
    stream,
)
from hpcshard.device.cpu_scalars import BFLOAT16, FLOAT16, is_half, narrow, widen
from hpcshard.device.interface import BLOCK, Column

_ELEMENTS = {
    "float64": types.float64,
    "float32": types.float32,
    "bfloat16": BFLOAT16,
    "float16": FLOAT16,
}
FORMULAS = get_args(interface.Formula)
_ADAM, _AMSGRAD, _SGD, _LOAD = map(FORMULAS.index, ("adam", "amsgrad", "sgd", "load"))
_inlined = register_jitable(error_model="numpy", forceinline=True)


def add(
    out: Any,
    first: Any,
    first_weight: Any,
    second: Any,
    second_weight: Any,
    fresh: Any,
    streaming: Any,
    bins: Any,
) -> None:
    """Adds two terms, and all of `out`'s squares to `bins`. `second` and `bins` may be empty."""
    align_stack()
    streaming = streaming and out.ctypes.data % CACHE_LINE == 0
    whole = first.size - first.size % BLOCK
    for start in range(0, whole, BLOCK):
        block = scaled(first_weight, load(first, start))
        if not fresh:
            block = plus(load(out, start), block)
        if second.size:
            block = plus(block, scaled(second_weight, load(second, start)))
        if streaming:
            stream(out, start, block)
        else:
            store(out, start, block)
        if bins.size:
            _add_to_bins(bins, square_bits(block))
    fence()

    for i in range(whole, first.size):
        total = first_weight * widen(first[i])
        if not fresh:
            total = out[i] + total
        out[i] = total + second_weight * widen(second[i]) if second.size else total
    if bins.size:
        for start in range(whole, out.size, BLOCK):
            _add_to_bins(bins, square_bits(load(out, start)))


def add_squares(bins: Any, values: Any) -> None:
    align_stack()
    for start in range(0, values.size, BLOCK):
        _add_to_bins(bins, square_bits(load(values, start)))


@_inlined
def _add_to_bins(bins: Any, bits: Any) -> None:
    mask = (1 << BIN_BITS) - 1
    exponent = (bits >> 52) & 0x7FF
    if exponent == 0x7FF:
        bins[NON_FINITE] += 1
        return
    mantissa = (bits & ((1 << 52) - 1)) | ((1 << 52) if exponent else 0)
    index, shift = divmod(max(exponent - 1, 0), BIN_BITS)
    upper = mantissa >> (BIN_BITS - shift)
    bins[index] += ((mantissa & mask) << shift) & mask
    bins[index + 1] += upper & mask
    bins[index + 2] += upper >> BIN_BITS


def copy(target: Any, source: Any) -> None:
    """Into an array of the same size, with streaming stores if that starts a cache line."""
    whole = 0 if target.ctypes.data % CACHE_LINE else source.size - source.size % BLOCK
    for start in range(0, whole, BLOCK):
        stream(target, start, load_as_is(source, start))
    fence()
    for i in range(whole, source.size):
        target[i] = source[i]


def update(
    formula: Any,
    weights: Any,
    master: Any,
    sums: Any,
    first: Any,
    second: Any,
    third: Any,
    block_tensors: Any,
    rows: Any,
    table: Any,
) -> None:
    """Updates each run of blocks that share a row. Arrays that a formula lacks are empty."""
    align_stack()
    block = 0
    while block < block_tensors.size:
        row, start = rows[block_tensors[block]], block * BLOCK
        while block < block_tensors.size and rows[block_tensors[block]] == row:
            block += 1
        if row < 0:
            continue
        run = slice(start, block * BLOCK)
        row_values = table[row].astype(sums.dtype)
        w, m, s = weights[run], master[run], sums[run]
        if formula == _ADAM:
            _adam(w, m, s, first[run], second[run], None, row_values)
        elif formula == _AMSGRAD:
            _adam(w, m, s, first[run], second[run], third[run], row_values)
        elif formula == _SGD:
            _sgd(w, m, s, first[run], row_values)
        elif formula == _LOAD:
            for i in range(s.size):
                s[i] = _load(w, m, i)
        else:
            for i in range(s.size):
                _store(w, m, i, s[i])


@_inlined
def _adam(
    weights: Any, master: Any, sums: Any, first: Any, second: Any, largest: Any, row: Any
) -> None:
    scale, decay = row[Column.SCALE.value], row[Column.L2_DECAY.value]
    first_rate, second_rate = row[Column.FIRST_RATE.value], row[Column.SECOND_RATE.value]
    beta2, correction = row[Column.MOMENTUM.value], row[Column.SECOND_CORRECTION.value]
    eps, shrink = row[Column.EPS.value], row[Column.SHRINK.value]
    step_size = row[Column.STEP_SIZE.value]
    for i in range(sums.size):
        weight = _load(weights, master, i)
        gradient = sums[i] * scale
        if decay != 0:
            gradient = gradient + decay * weight
        mean = first[i] + (gradient - first[i]) * first_rate
        square = second[i] * beta2 + (second_rate * gradient) * gradient
        first[i], second[i] = mean, square
        if largest is not None:
            square = largest[i] = largest[i] if largest[i] > square else square
        change = step_size * (mean / (np.sqrt(square) * correction + eps))
        _store(weights, master, i, weight * shrink - change)


@_inlined
def _sgd(weights: Any, master: Any, sums: Any, velocities: Any, row: Any) -> None:
    scale, decay = row[Column.SCALE.value], row[Column.L2_DECAY.value]
    momentum, rate = row[Column.MOMENTUM.value], row[Column.FIRST_RATE.value]
    nesterov, is_first = row[Column.NESTEROV.value] != 0, row[Column.IS_FIRST_UPDATE.value] != 0
    step_size = row[Column.STEP_SIZE.value]
    for i in range(sums.size):
        weight = _load(weights, master, i)
        gradient = sums[i] * scale
        if decay != 0:
            gradient = gradient + decay * weight
        if momentum != 0:
            velocity = gradient if is_first else velocities[i] * momentum + rate * gradient
            velocities[i] = velocity
            gradient = gradient + momentum * velocity if nesterov else velocity
        _store(weights, master, i, weight - step_size * gradient)


@_inlined
def _load(weights: Any, master: Any, i: int) -> Any:
    """The weight at full precision. A master that no longer rounds to it was edited away."""
    weight = widen(weights[i])
    if is_half(weights):
        kept = master[i]
        return kept if narrow(kept, weights) == weights[i] else weight
    return weight


@_inlined
def _store(weights: Any, master: Any, i: int, weight: Any) -> None:
    if is_half(weights):
        master[i] = weight
    weights[i] = narrow(weight, weights)


@functools.cache
def compiled(kernel: Callable[..., None], dtype: str) -> Callable[..., None]:
    """`kernel` as machine code for parameters of `dtype`, from Numba's disk cache if possible."""
    element, scalar = _ELEMENTS[dtype], _ELEMENTS[wide(dtype)]
    term, sums, indices = types.Array(element, 1, "C", readonly=True), scalar[::1], types.int32[::1]
    table, bins, flag = types.float64[:, ::1], types.int64[::1], types.boolean
    signature = {
        "add": (sums, term, scalar, term, scalar, flag, flag, bins),
        "add_squares": (bins, sums),
        "copy": (element[::1], term),
        "update": (types.int64, element[::1], *[sums] * 5, indices, indices, table),
    }[kernel.__name__]
    # Ranks compile at the same moment, and Numba's cache index is not safe when they add
    # different signatures to one function. So each signature is a function of its own.
    name = f"{kernel.__name__}_{dtype}_{_inlined_sources()}"
    variant = FunctionType(kernel.__code__, kernel.__globals__, name)
    variant.__qualname__ = variant.__name__
    jit = functools.partial(numba.njit, types.void(*signature), nogil=True, error_model="numpy")
    machine_code: Callable[..., None]
    try:
        machine_code = jit(cache=True)(variant)
    except (RuntimeError, OSError):  # Nowhere to write: a read-only install and home, or a quota.
        machine_code = jit(cache=False)(variant)
    return machine_code


def _inlined_sources() -> str:
    """Their hash. Numba's cache notices changes to this file only, and outlives an upgrade."""
    paths = (Path(str(module.__file__)) for module in (cpu_blocks, cpu_scalars, interface, exact))
    return xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in paths))
