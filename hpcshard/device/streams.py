"""Orders GPU work by events, and moves arrays to and from pinned host memory.

Kernels run on CuPy's current stream, behind whatever produced their input. That also keeps CuPy's
and PyTorch's memory pools safe, which reuse a freed block at once on the stream it was made on.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from hpcshard.core.dtypes import Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device.binding import NOT_READY
from hpcshard.device.interface import WHOLE

Stream = Any
Event = Any


class Streams:
    def __init__(self, index: int) -> None:
        self._index = index
        self._latest = cupy.cuda.get_current_stream()
        self._earlier: set[Stream] = set()
        self._held: deque[tuple[Event, object]] = deque()
        # A stream for each direction, which the default stream does not hold up.
        self.to_host = cupy.cuda.Stream(non_blocking=True)
        self.to_device = cupy.cuda.Stream(non_blocking=True)

    def current(self) -> Stream:
        """The caller's stream, ordered after all that was queued on the ones it used before."""
        if cupy.cuda.runtime.getDevice() != self._index:  # Each new thread starts on GPU 0.
            cupy.cuda.runtime.setDevice(self._index)
        stream = cupy.cuda.get_current_stream()
        if stream is not self._latest and stream != self._latest:
            stream.wait_event(mark(self._latest))
            self._earlier = (self._earlier | {self._latest}) - {stream}
            self._latest = stream
        return stream

    def hold_back_earlier(self) -> None:
        """Keep earlier streams from reusing a gradient of theirs that is still to be read."""
        if self._earlier:
            event = mark(self._latest)
            for stream in self._earlier:
                stream.wait_event(event)

    def synchronize(self) -> None:
        mark(self.current()).synchronize()
        self._earlier.clear()

    def scratch(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        """Pinned memory from CuPy's pool, which knows nothing of streams: see `hold`."""
        while self._held and has_passed(self._held[0][0]):
            self._held.popleft()
        return pinned(count, dtype, pooled=True)

    def hold(self, memory: object, until: Event) -> None:
        """Keep scratch memory out of the pool while a copy may use it."""
        self._held.append((until, memory))


class DirectTransfer:
    """Implements Transfer for an MPI that takes GPU memory. Host arrays wait for nothing."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._ready: Event | None = None

    def is_ready(self) -> bool:
        return self._ready is None or has_passed(self._ready)

    def wait(self) -> None:
        if self._ready is not None:
            self._ready.synchronize()

    def expose(self, array: Array, valid: slice | None = WHOLE) -> Array:
        if self._ready is None and not isinstance(array, np.ndarray):
            self._ready = mark(self._streams.current())
        return array

    def take_back(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """The arrays were written in place."""


class StagedTransfer(DirectTransfer):
    """Implements Transfer through pinned memory. Its copies run beside the caller's kernels."""

    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        self._begun = mark(streams.current())

    def expose(self, array: Array, valid: slice | None = WHOLE) -> Array:
        if isinstance(array, np.ndarray):
            return array
        exposed = self._streams.scratch(array.size, array.dtype)
        if valid is not None:
            stream = self._streams.to_host
            stream.wait_event(self._begun)
            copy(exposed[valid], array[valid], stream)
            self._ready = mark(stream)
            self._streams.hold(exposed, self._ready)
        return exposed

    def take_back(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        staged = [(array, exposed) for array, exposed in pairs if exposed is not array]
        if not staged:
            return
        current, stream = self._streams.current(), self._streams.to_device
        stream.wait_event(self._begun)
        for array, exposed in staged:
            copy(array, exposed, stream)
        delivered = mark(stream)
        current.wait_event(delivered)
        self._streams.hold([exposed for _, exposed in staged], delivered)


def mark(stream: Stream) -> Event:
    """An event behind all that is queued on the stream."""
    return stream.record(cupy.cuda.Event(disable_timing=True))


def has_passed(event: Event) -> bool:
    """CuPy's `Event.done` would stay false for ever after a device fault. This raises."""
    status: int = cupy.cuda.runtime.eventQuery(event.ptr)
    if status not in (0, NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return status == 0


def copy(target: Array, source: Array, stream: Stream) -> None:
    """Queue a copy of the bytes of a contiguous array, on the host or on a GPU."""
    assert target.nbytes == source.nbytes
    if target.nbytes:
        runtime = cupy.cuda.runtime
        kind = runtime.memcpyDefault
        runtime.memcpyAsync(_address(target), _address(source), target.nbytes, kind, stream.ptr)


def pinned(count: int, dtype: np.dtype[Any], *, pooled: bool) -> HostArray:
    """The pool rounds sizes up to a power of two, so large and lasting arrays bypass it."""
    size = count * dtype.itemsize
    if size == 0:
        return np.empty(0, dtype)
    try:
        if pooled:
            memory = cupy.cuda.alloc_pinned_memory(size)
        else:
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise HpcshardError(
            f"{size / (1 << 20):.1f} MiB of host memory could not be pinned ({error}). Ask the "
            "scheduler for more memory (--mem), use more nodes, or do without offload=True"
        ) from None
    return np.frombuffer(memory, np.uint8, size).view(dtype)


def _address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
