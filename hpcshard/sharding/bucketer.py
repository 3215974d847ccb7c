"""Checks one microbatch's gradients as they arrive, and fills buckets with them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.transport import Transport
from hpcshard.core.checks import listed
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid
from hpcshard.device.interface import BLOCK, Device, round_up
from hpcshard.sharding.layout import MAX_IN_FLIGHT, Bucket, Layout, Segment, sends_copies

_VIEWS_REMEMBERED = 32
_PROGRESS_SECONDS = 50e-6  # Small gradients come far more often than messages finish.


class Buffer:
    """Memory for one bucket, whose `array` has the length and type that were last asked for."""

    def __init__(self, memory: Array) -> None:
        self.array = memory
        # Few shapes come up, and on a GPU a view costs about as much as a launch.
        self.view = functools.lru_cache(_VIEWS_REMEMBERED)(
            lambda count, dtype: memory[: count * DTYPES[dtype].itemsize].view(DTYPES[dtype])
        )


class BufferPool:
    """Lends any number of buffers, as gradients out of order need, but keeps only a few.

    On a GPU, those that every round needs are allocated now, before activations take the memory.
    """

    def __init__(
        self,
        device: Device,
        layout: Layout,
        buffer_bytes: int,
        grid: Grid,
        *,
        native: bool,
        two_levels: bool,
    ) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        buckets = layout.reduced_buckets
        # Each bucket in flight has an inbox and may be packed; each kind has one being filled.
        in_flight = (1 + two_levels) * MAX_IN_FLIGHT[device.kind]
        kinds = {(bucket.dtype, layout.first_tensor(bucket).rule) for bucket in buckets}
        self._kept = 2 * in_flight + len(kinds)
        packed = sum(bucket.packed for bucket in buckets)
        needed = buffers_in_use(
            device.kind, grid, len(buckets), packed, native=native, two_levels=two_levels
        )
        self._free = [self._allocate() for _ in range(needed if device.kind == "cuda" else 0)]

    def take(self, count: int, dtype: str) -> Buffer:
        buffer = self._free.pop() if self._free else self._allocate()
        buffer.array = buffer.view(count, dtype)
        return buffer

    def give_back(self, *buffers: Buffer | None) -> None:
        for buffer in buffers:
            if buffer is not None and len(self._free) < self._kept:
                self._free.append(buffer)

    def _allocate(self) -> Buffer:
        return Buffer(self._device.empty(self._buffer_bytes, np.dtype(np.uint8)))


def buffers_in_use(
    kind: str, grid: Grid, buckets: int, packed: int, *, native: bool, two_levels: bool
) -> int:
    """How many a round needs if gradients come in order. `packed` of its `buckets` are."""
    window, ranks = (
        min(buckets, MAX_IN_FLIGHT[kind]),
        grid.sharding if two_levels else grid.replicas,
    )
    receiving = 1 + (ranks > 1) if native else window * (ranks > 1)
    copied = buckets if sends_copies(kind, ranks) else packed
    return receiving + min(copied, max(receiving, 1)) + window * (two_levels and grid.data > 1)


class ReduceContext(NamedTuple):
    """What every part of an optimizer's reduction works with."""

    layout: Layout
    comms: ProcessGroups
    device: Device
    transport: Transport
    pool: BufferPool
    clock: Clock
    has_thread: bool
    """Whether a thread keeps messages between nodes moving while gradients are computed."""


class BucketSink(Protocol):
    """Where full buckets go: into a reduce-scatter, or into a local sum."""

    sends_data: bool
    """Whether submitted data goes to other ranks as it is."""

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        """Take this rank's `bucket.travelling` elements, or None if it has none.

        `weights` has each replica's microbatch weight, 0 for those with no microbatch. `data`
        must stay unchanged until `drain`. If it lies in `buffer`, that goes back to the pool.
        """

    def drain(self) -> None:
        """Finish with the data that was submitted."""


class GradBucketer:
    """One round's gradients on their way into buckets.

    It submits a chunk's buckets in their order, each as soon as it and all before it are full. So
    the order is the same on every rank, whatever the order in which gradients arrive.
    """

    def __init__(
        self, context: ReduceContext, chunk: int, weights: Sequence[float], sink: BucketSink
    ) -> None:
        self._layout, self._device, self._pool = context.layout, context.device, context.pool
        self._transport, self._reducing = context.transport, context.clock.reduce
        self._chunk, self._weights, self._sink = chunk, weights, sink
        self._buckets = self._layout.buckets_by_chunk.get(chunk, []) if any(weights) else []
        self._sends_copies = sink.sends_data and sends_copies(self._device.kind, len(weights))
        self.counts = weights[context.comms.replicas.rank] > 0
        """False if this rank has no microbatch, or one of weight 0."""
        self.arrived: set[int] = set()
        """The tensors whose gradients have come."""
        self.observer: Callable[[Bucket, Array], None] | None = None
        """Shown each bucket that has gradients, before it is submitted."""
        self._submitted, self._next_progress = 0, 0.0
        self._missing = {bucket.index: len(bucket.segments) for bucket in self._buckets}
        self._large: dict[int, Array] = {}
        """By bucket: its piece of a large gradient."""
        self._unpacked: dict[int, list[tuple[int, Array]]] = {}
        """By bucket: small gradients, with their offsets, that are packed when it is full."""
        self._buffers: dict[int, Buffer] = {}
        """By bucket: where its gradients were copied to."""
        self._failure: HpcshardError | None = None

    def put(self, name: str, gradient: Array, *, borrowed: bool) -> None:
        """A `borrowed` gradient may change once this returns; any other, once the round ends."""
        tensor = checked_index(self._layout, self._device, self._chunk, name, gradient)
        self._put(tensor, gradient, borrowed)
        # A GPU may have packed earlier buckets by now, which leave only when MPI is called.
        if self._device.asynchronous and perf_counter() > self._next_progress:
            self._transport.progress()
            self._next_progress = perf_counter() + _PROGRESS_SECONDS

    def put_checked(self, gradients: Mapping[int, Array]) -> None:
        """Gradients by their `checked_index`. None is borrowed."""
        with self._reducing:
            for tensor in sorted(gradients, reverse=True):
                self._put(tensor, gradients[tensor], False)

    def put_packed(self, tensors: Sequence[int], packed: Array) -> None:
        """Neighbours in a packed bucket, in its order and with its padding. Unchecked, borrowed."""
        assert self.arrived.isdisjoint(tensors)
        self.arrived.update(tensors)
        if self.counts:
            bucket, segment = self._layout.places[tensors[0]][0]
            with self._reducing:
                self._pack(bucket, [(segment.offset, packed)])
                self._missing[bucket.index] -= len(tensors)
                self._submit_full()

    def finish(self) -> None:
        """Submit what is left, with the gradients that never came marked absent."""
        if self._failure:
            raise self._failure
        self._device.follow_stream()
        with self._reducing:
            while self._submitted < len(self._buckets):
                self._submit_next()
            self._sink.drain()

    def _put(self, tensor: int, gradient: Array, borrowed: bool) -> None:
        if self._layout.tensors[tensor].frozen:
            return
        if tensor in self.arrived:
            raise HpcshardError(
                f"gradient {self._layout.tensors[tensor].name!r} came twice in one microbatch. Add "
                "the two yourself, or give each use of a shared weight its own name with `ties`"
            )
        self.arrived.add(tensor)
        if not self.counts:
            return
        self._device.follow_stream()
        places = self._layout.places[tensor]
        bucket, segment = places[0]
        try:
            if not bucket.packed:
                with self._reducing:
                    self._put_large(places, gradient, borrowed)
                return
            # Reading the clock for each small tensor would cost as much as packing it.
            if borrowed:
                self._pack(bucket, [(segment.offset, gradient)])
            else:
                self._unpacked.setdefault(bucket.index, []).append((segment.offset, gradient))
            self._missing[bucket.index] -= 1
            if not self._missing[bucket.index]:
                with self._reducing:
                    self._submit_full()
        except HpcshardError as error:  # Out of memory, with a bucket half sent.
            self._failure = error
            raise

    def _put_large(
        self, places: Sequence[tuple[Bucket, Segment]], gradient: Array, borrowed: bool
    ) -> None:
        is_next = places[0][0] is self._buckets[self._submitted]
        flat = self._device.flattened(gradient, copy=borrowed and not is_next)
        for bucket, segment in places:
            self._large[bucket.index] = flat[segment.start : segment.start + segment.length]
            self._missing[bucket.index] = 0
        self._submit_full()
        if borrowed and is_next and not self._sends_copies:  # It is sent from where it lies.
            self._sink.drain()

    def _submit_full(self) -> None:
        buckets = self._buckets
        while self._submitted < len(buckets) and not self._missing[buckets[self._submitted].index]:
            self._submit_next()

    def _submit_next(self) -> None:
        bucket = self._buckets[self._submitted]
        self._submitted += 1
        pieces = self._unpacked.pop(bucket.index, [])
        if pieces or (bucket.packed and bucket.index in self._buffers):
            self._pack(bucket, pieces, self._gaps(bucket))
        elif self._sends_copies and bucket.index in self._large:
            self._pack(bucket, [(0, self._large.pop(bucket.index))])
        buffer, large = self._buffers.pop(bucket.index, None), self._large.pop(bucket.index, None)
        data = buffer.view(bucket.travelling, bucket.dtype) if buffer else large
        if self.observer and data is not None:
            self.observer(bucket, data)
        self._sink.submit(bucket, data, self._weights, buffer)

    def _pack(
        self,
        bucket: Bucket,
        pieces: Sequence[tuple[int, Array]],
        gaps: Sequence[tuple[int, int]] = (),
    ) -> None:
        if bucket.index not in self._buffers:
            self._buffers[bucket.index] = self._pool.take(bucket.length, bucket.dtype)
        array = self._buffers[bucket.index].array
        # Plain stores would first take each line back from the cache of the rank that last read it.
        self._device.pack(array, pieces, gaps, streaming=self._sink.sends_data)

    def _gaps(self, bucket: Bucket) -> list[tuple[int, int]]:
        """All that lies between and after the gradients that came."""
        gaps, gap_start, segments = [], 0, bucket.segments
        if not self._missing[bucket.index]:
            gap_start, segments = segments[-1].offset, segments[-1:]
        for segment in segments:
            if segment.tensor in self.arrived:
                if gap_start < segment.offset:
                    gaps.append((gap_start, segment.offset))
                gap_start = round_up(segment.offset + segment.length, BLOCK)
        if gap_start < bucket.length:
            gaps.append((gap_start, bucket.length))
        return gaps


def checked_index(layout: Layout, device: Device, chunk: int, name: str, gradient: Array) -> int:
    """The tensor that a gradient belongs to, if it fits."""
    index = layout.index_of.get(name) if isinstance(name, str) else None
    if index is None or layout.tensors[index].chunk != chunk:
        names = listed(t.name for t in layout.tensors if t.chunk == chunk)
        raise HpcshardError(f"gradient {name!r} belongs to no parameter. The names are {names}")
    tensor = layout.tensors[index]
    if not device.holds(gradient):
        kind = type(gradient)
        place = f" on {gradient.device}" if hasattr(gradient, "device") else ""
        raise HpcshardError(
            f"gradient {name!r} is a {kind.__module__}.{kind.__name__}{place}, but must be an "
            f"array on its parameter's device ({device.name}). Move it there, or leave it out "
            "if it is absent"
        )
    if gradient.shape != tensor.shape:
        raise HpcshardError(
            f"gradient {name!r} has shape {gradient.shape}, "
            f"but its parameter has shape {tensor.shape}"
        )
    if gradient.dtype != DTYPES[tensor.dtype]:
        raise HpcshardError(
            f"gradient {name!r} has dtype {gradient.dtype}, but its parameter has dtype "
            f"{tensor.dtype}. Convert it with .astype(opt.params[{name!r}].dtype)"
        )
    return index
