"""The CPU device: NumPy arrays and Numba kernels."""

import contextlib
import itertools
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcshard.core.dtypes import NAME_OF, HostArray, wide
from hpcshard.device import cpu_kernels
from hpcshard.device.cpu_kernels import compiled
from hpcshard.device.cpu_threads import parts_of, side_by_side, thread_count
from hpcshard.device.interface import ALIGNMENT, BLOCK, Device, Formula, InPlace, Operands, Transfer

_KERNEL_TYPES = {"bfloat16": np.uint16, "float16": np.int16}
_ARRAYS = (np.ndarray, np.generic)
_NO_BINS = np.empty(0, np.int64)
_CACHED_BYTES = 16 << 20
_LEAST_STREAMED_BYTES = 64 << 10  # Below this, calling the kernel costs more than it saves.
_PAGE = 4096
_places = itertools.count(0, 3 * ALIGNMENT)


class CpuDevice:
    """Implements Device."""

    kind = name = "cpu"
    asynchronous = False
    message_bytes = 2 << 20

    def describe(self) -> str:
        with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
        return platform.machine()

    def holds(self, value: object) -> bool:
        return isinstance(value, _ARRAYS)

    def host(self) -> Device:
        return self

    def load_kernels(self, dtype: str) -> None:
        compiled(cpu_kernels.add, dtype)
        compiled(cpu_kernels.add, wide(dtype))  # Stage 1 and native reductions add up sums.
        compiled(cpu_kernels.add_squares, wide(dtype))
        compiled(cpu_kernels.update, dtype)
        compiled(cpu_kernels.copy, dtype)
        compiled(cpu_kernels.copy, wide(dtype))  # Snapshots copy the optimizer's state.

    def bind_thread(self) -> None:
        """Every thread has the CPU."""

    def follow_stream(self) -> None:
        """There are no streams."""

    def synchronize(self) -> None:
        """Work is done when its call returns."""

    def transfer(self, *, staged: bool) -> Transfer:
        return InPlace()

    def empty(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        return _aligned(np.empty, count, dtype)

    def zeros(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        return _aligned(np.zeros, count, dtype)

    def flattened(self, array: HostArray, *, copy: bool) -> HostArray:
        if copy or not _is_plain(array):
            array = np.array(array, order="C")
        return np.asarray(array).reshape(-1)

    def new_base(self, array: HostArray) -> HostArray:
        return np.frombuffer(array.view(np.uint8).data, array.dtype)

    def assign(self, target: HostArray, source: HostArray) -> None:
        target[...] = source

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray, out: HostArray | None = None) -> HostArray:
        if out is None:
            return array
        out[...] = array
        return out

    def download_together(self, arrays: Sequence[HostArray]) -> list[HostArray]:
        return [np.ravel(array) for array in arrays]

    def fill_absent(self, array: HostArray) -> None:
        array.view(f"u{array.itemsize}").fill(1 << (8 * array.itemsize - 1))

    def fill_nan(self, array: HostArray) -> None:
        array.view(np.uint8).fill(0xFF)

    def pack(
        self,
        buffer: HostArray,
        pieces: Sequence[tuple[int, HostArray]],
        gaps: Sequence[tuple[int, int]] = (),
        *,
        streaming: bool = False,
    ) -> None:
        for start, stop in gaps:
            self.fill_absent(buffer[start:stop])
        for offset, piece in pieces:
            end = offset + piece.size
            # memcpy streams only within one very large call.
            if streaming and piece.nbytes >= _LEAST_STREAMED_BYTES and _is_plain(piece):
                copy = compiled(cpu_kernels.copy, NAME_OF[buffer.dtype])
                copy(_for_kernels(buffer[offset:end]), _for_kernels(np.asarray(piece).ravel()))
            elif piece.ndim == 1:
                buffer[offset:end] = piece
            else:
                buffer[offset:end].reshape(piece.shape)[...] = piece
            if end % BLOCK:
                buffer[end : end + -end % BLOCK] = -0.0

    def ordered_sum(
        self,
        out: HostArray,
        terms: Sequence[HostArray],
        weights: Sequence[float],
        *,
        fresh: bool,
        bins: HostArray | None = None,
        spans: Sequence[slice] | None = None,
    ) -> None:
        if spans is not None:
            terms = [term[span] for term, span in zip(terms, spans, strict=True)]
        # Sums that will have left the cache before they are read need not pass through it.
        streaming = fresh and len(terms) <= 2 and getattr(out.base, "nbytes", 0) > _CACHED_BYTES
        bins = _NO_BINS if bins is None else bins
        add = compiled(cpu_kernels.add, NAME_OF[terms[0].dtype])
        if thread_count() == 1:
            _add_in_pairs(add, out, terms, weights, fresh, streaming, bins)
            return
        parts = parts_of(terms[0].size)
        own_bins = [bins, *(np.zeros_like(bins) for _ in parts[1:])]

        def work(index: int) -> None:
            part = parts[index]
            pieces = [term[part] for term in terms]
            _add_in_pairs(add, out[part], pieces, weights, fresh, streaming, own_bins[index])

        side_by_side(work, len(parts))
        for more in own_bins[1:]:
            bins += more

    def add_squares(self, bins: HostArray, values: HostArray) -> None:
        compiled(cpu_kernels.add_squares, NAME_OF[values.dtype])(bins, values)

    def checksum(self, array: HostArray) -> int:
        return xxhash.xxh3_64_intdigest(array.view(np.uint8).data)

    def update(
        self, formula: Formula, operands: Operands, rows: HostArray, table: HostArray
    ) -> None:
        unused = operands.sums[:0]
        moments = (*operands.moments, unused, unused, unused)[:3]
        master = unused if operands.master is None else operands.master
        arrays = (_for_kernels(operands.weights), master, operands.sums, *moments)
        number = cpu_kernels.FORMULAS.index(formula)
        update = compiled(cpu_kernels.update, NAME_OF[operands.weights.dtype])
        if thread_count() == 1:
            update(number, *arrays, operands.block_tensors, rows, table)
            return
        parts = parts_of(operands.sums.size)

        def work(index: int) -> None:
            part = parts[index]
            pieces = [array[part] for array in arrays]
            blocks = operands.block_tensors[part.start // BLOCK :][: pieces[0].size // BLOCK]
            update(number, *pieces, blocks, rows, table)

        side_by_side(work, len(parts))


def _add_in_pairs(
    add: Callable[..., None],
    out: HostArray,
    terms: Sequence[HostArray],
    weights: Sequence[float],
    fresh: bool,
    streaming: bool,
    bins: HostArray,
) -> None:
    for i in range(0, len(terms), 2):
        first = _for_kernels(terms[i])
        is_pair, is_last = i + 1 < len(terms), i + 2 >= len(terms)
        second = (_for_kernels(terms[i + 1]), weights[i + 1]) if is_pair else (first[:0], 0.0)
        squares = bins if is_last else _NO_BINS
        add(out, first, weights[i], *second, fresh and i == 0, streaming, squares)


def _is_plain(array: HostArray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def _for_kernels(array: HostArray) -> HostArray:
    return array.view(_KERNEL_TYPES[NAME_OF[array.dtype]]) if array.itemsize == 2 else array


def _aligned(allocate: Callable[..., HostArray], count: int, dtype: np.dtype[Any]) -> HostArray:
    """Successive arrays start at different places in a page.

    A kernel walks several in step. At one place, they can evict each other from the first cache,
    which costs Adam a third of its speed on AMD's CPUs.
    """
    size = count * dtype.itemsize
    memory = allocate(size + _PAGE, np.uint8)
    start = (next(_places) - memory.ctypes.data) % _PAGE
    return memory[start : start + size].view(dtype)
