"""The CUDA device: CuPy arrays and the kernels of kernels.cu."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from hpcshard.core.dtypes import NAME_OF, Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device import cuda_kernels
from hpcshard.device.cpu import CpuDevice
from hpcshard.device.cuda_kernels import (
    MAX_PIECES,
    MAX_TERMS,
    PIECE_FIELDS,
    TEAM,
    THREADS,
    VECTOR_BYTES,
    words,
)
from hpcshard.device.interface import BLOCK, Device, Formula, Operands, Transfer, round_up
from hpcshard.device.streams import DirectTransfer, StagedTransfer, Streams, copy, mark, pinned

_BYTE = np.dtype(np.uint8)
_NORM_GRID_PER_MULTIPROCESSOR = 8  # Fills the GPU, with few atomic additions at the end.


class PinnedHost(CpuDevice):
    """The CPU, with its lasting arrays in pinned memory."""

    def zeros(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        array = pinned(count, dtype, pooled=False)
        array.fill(0)
        return array


class CudaDevice:
    """Implements Device, on the current GPU."""

    kind = "cuda"
    asynchronous = True
    message_bytes = 16 << 20

    def __init__(self) -> None:
        self._index: int = cupy.cuda.runtime.getDevice()
        self._properties = cupy.cuda.runtime.getDeviceProperties(self._index)
        self._streams = Streams(self._index)
        self._kernels = {"float32": cuda_kernels.build("float32")}  # Finds a missing NVRTC early.
        self.name = f"cuda:{self._index}"

    def describe(self) -> str:
        return str(self._properties["name"].decode())

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self._index

    def host(self) -> Device:
        return PinnedHost()

    def load_kernels(self, dtype: str) -> None:
        if dtype not in self._kernels:
            self._kernels[dtype] = cuda_kernels.build(dtype)

    def bind_thread(self) -> None:
        cupy.cuda.runtime.setDevice(self._index)

    def follow_stream(self) -> None:
        self._streams.current()

    def synchronize(self) -> None:
        self._streams.synchronize()

    def transfer(self, *, staged: bool) -> Transfer:
        return StagedTransfer(self._streams) if staged else DirectTransfer(self._streams)

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array:
        self._streams.current()
        return self._allocating(count * dtype.itemsize, cupy.empty, count, dtype)

    def zeros(self, count: int, dtype: np.dtype[Any]) -> Array:
        self._streams.current()
        return self._allocating(count * dtype.itemsize, cupy.zeros, count, dtype)

    def flattened(self, array: Array, *, copy: bool) -> Array:
        if copy or not array.flags.c_contiguous:
            flat = self.empty(array.size, array.dtype)
            self.assign(flat.reshape(array.shape), array)
            return flat
        return array.reshape(-1)

    def new_base(self, array: Array) -> Array:
        return cupy.ndarray(array.shape, array.dtype, array.data)

    def assign(self, target: Array, source: Array) -> None:
        stream = self._streams.current()
        if not isinstance(source, cupy.ndarray):
            values = np.asarray(source, target.dtype, order="C")
            if target.flags.c_contiguous:
                copy(target, values, stream)
                mark(stream).synchronize()  # The caller may now change or free the source.
                return
            source = self.upload(values)
        if source.dtype == target.dtype and target.itemsize <= 8:
            # As integers, the copy needs neither bfloat16 support nor care for subnormals.
            target, source = (array.view(f"u{array.itemsize}") for array in (target, source))
        # Overlapping arrays need a temporary one.
        self._allocating(source.nbytes, cupy.copyto, target, source, "unsafe")

    def upload(self, array: HostArray) -> Array:
        uploaded, stream = self.empty(array.size, array.dtype), self._streams.current()
        staged = self._streams.scratch(array.size, array.dtype)
        staged[:] = array.reshape(-1)
        copy(uploaded, staged, stream)
        self._streams.hold(staged, mark(stream))
        return uploaded.reshape(array.shape)

    def download(self, array: Array, out: HostArray | None = None) -> HostArray:
        if out is None:
            out = np.empty(array.shape, array.dtype)
        elif out.dtype != array.dtype or not out.flags.c_contiguous:
            out[...] = self.download(array)
            return out
        flat, stream = self.flattened(array, copy=False), self._streams.current()
        copy(out, flat, stream)
        mark(stream).synchronize()
        return out

    def download_together(self, arrays: Sequence[Array]) -> list[HostArray]:
        starts = [0, *itertools.accumulate(round_up(array.nbytes, 8) for array in arrays)]
        spans = [slice(at, at + array.nbytes) for at, array in zip(starts, arrays, strict=False)]
        joined, stream = self.empty(starts[-1], _BYTE), self._streams.current()
        for span, array in zip(spans, arrays, strict=True):
            copy(joined[span], array, stream)
        data = self.download(joined)
        return [data[span].view(a.dtype) for span, a in zip(spans, arrays, strict=True)]

    def fill_absent(self, array: Array) -> None:
        self.pack(array, [], [(0, array.size)])

    def fill_nan(self, array: Array) -> None:
        array.data.memset_async(0xFF, array.nbytes, self._streams.current())

    def pack(
        self,
        buffer: Array,
        pieces: Sequence[tuple[int, Array]],
        gaps: Sequence[tuple[int, int]] = (),
        *,
        streaming: bool = False,
    ) -> None:
        fields: list[int] = []  # Those of each Piece in turn.
        copies, covered = [], 0
        for offset, piece in pieces:
            if not piece.flags.c_contiguous:
                # Held until the launch, or the table could be given its memory.
                copies.append(piece := self.flattened(piece, copy=False))
            if size := piece.size:
                span = size + -size % BLOCK
                fields += covered, piece.data.ptr, size, offset, span
                covered += span
        for start, stop in gaps:
            if start < stop:
                fields += covered, 0, 0, start, stop - start
                covered += round_up(stop - start, BLOCK)
        count = np.int64(len(fields) // PIECE_FIELDS)
        if count > MAX_PIECES:
            table = self.upload(np.array(fields, np.int64))
            self._sweep("pack_many", buffer.dtype, covered, buffer, table, count)
        elif count:
            table = words(*fields, room=MAX_PIECES * PIECE_FIELDS)
            self._sweep("pack_few", buffer.dtype, covered, buffer, table, count)
        self._streams.hold_back_earlier()

    def ordered_sum(
        self,
        out: Array,
        terms: Sequence[Array],
        weights: Sequence[float],
        *,
        fresh: bool,
        bins: Array | None = None,
        spans: Sequence[slice] | None = None,
    ) -> None:
        length, dtype = terms[0].size, terms[0].dtype
        addresses = [term.data.ptr for term in terms]
        if spans is not None:
            length, step = spans[0].stop - spans[0].start, dtype.itemsize
            addresses = [at + span.start * step for at, span in zip(addresses, spans, strict=True)]
        for first in range(0, len(terms), MAX_TERMS):
            some = addresses[first : first + MAX_TERMS]
            factors = weights[first : first + MAX_TERMS]
            structure = cuda_kernels.terms(some, factors, NAME_OF[dtype])
            size, count, is_fresh = map(np.int64, (length, len(some), fresh and first == 0))
            self._sweep("ordered_sum", dtype, length, out, size, structure, count, is_fresh)
        self._streams.hold_back_earlier()
        if bins is not None:
            self.add_squares(bins, out)

    def add_squares(self, bins: Array, values: Array) -> None:
        blocks = values.size // BLOCK
        most = _NORM_GRID_PER_MULTIPROCESSOR * self._properties["multiProcessorCount"]
        grid = min(-(-blocks * TEAM // THREADS), most)
        self._launch("add_squares", values.dtype, grid, (bins, values, np.int64(blocks)))

    def checksum(self, array: Array) -> int:
        kernels = array.dtype if array.dtype in NAME_OF else np.dtype(np.float32)
        if (array.nbytes | array.data.ptr) % VECTOR_BYTES:
            padded = self.zeros(round_up(array.nbytes, VECTOR_BYTES), np.dtype(np.uint8))
            self.assign(padded[: array.nbytes], array.view(np.uint8))
            array = padded
        total, vectors = self.zeros(1, np.dtype(np.uint64)), array.nbytes // VECTOR_BYTES
        most = _NORM_GRID_PER_MULTIPROCESSOR * self._properties["multiProcessorCount"]
        grid = min(-(-vectors // THREADS), most)
        self._launch("checksum", kernels, grid, (total, array, np.int64(vectors)))
        return int(self.download(total)[0])

    def update(self, formula: Formula, operands: Operands, rows: Array, table: Array) -> None:
        weights = operands.weights
        moments = (*operands.moments, None, None, None)[:3]
        arrays = (weights, operands.master, operands.sums, *moments, operands.block_tensors)
        addresses = (0 if array is None else array.data.ptr for array in (*arrays, rows, table))
        self._sweep(
            f"{formula}_update", weights.dtype, weights.size, words(*addresses, weights.size)
        )

    def _sweep(self, kernel: str, dtype: np.dtype[Any], count: int, *arguments: object) -> None:
        """Launch a thread for each vector in `count` elements."""
        grid = -(-count * dtype.itemsize // (VECTOR_BYTES * THREADS))
        self._launch(kernel, dtype, grid, arguments)

    def _launch(
        self, kernel: str, dtype: np.dtype[Any], grid: int, arguments: tuple[object, ...]
    ) -> None:
        self._streams.current()
        name = NAME_OF[dtype]
        self.load_kernels(name)
        if grid:
            self._kernels[name][kernel]((grid,), (THREADS,), arguments)

    def _allocating(self, size: int, call: Callable[..., Array], *arguments: object) -> Array:
        """Make a call that needs `size` bytes, if need be from PyTorch's cache."""
        try:
            return call(*arguments)
        except cupy.cuda.memory.OutOfMemoryError:
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
        try:
            return call(*arguments)
        except cupy.cuda.memory.OutOfMemoryError:
            free, total = (value >> 20 for value in cupy.cuda.runtime.memGetInfo())
            raise HpcshardError(
                f"{self.name} is out of memory: {size / (1 << 20):.1f} MiB more are needed, and "
                f"{free} of {total} MiB are free. Use more GPUs, offload=True, or a smaller "
                "microbatch or comm_buffer_mb; pass the initial parameters as NumPy arrays"
            ) from None
