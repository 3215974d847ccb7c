"""One microbatch's gradients on their way into buckets."""

from collections.abc import Sequence

from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import BLOCK
from hpcshard.sharding.layout import Bucket, Layout, Segment, round_up
from hpcshard.sharding.pool import Buffer, sends_copies
from hpcshard.sharding.reduction import Reduction, Wiring


class Round:
    """Submits `buckets` in their order, each as soon as it and all before it are full.

    The order is the same on every rank, whatever the order in which gradients arrive.
    """

    def __init__(
        self,
        layout: Layout,
        buckets: Sequence[Bucket],
        weights: Sequence[float],
        reduction: Reduction,
        wiring: Wiring,
    ) -> None:
        self._places, self._buckets, self._weights = layout.places, buckets, weights
        self._reduction, self._device, self._pool = reduction, wiring.device, wiring.pool
        self._reducing = wiring.clock.reduce
        self._sends_copies = reduction.sends_data and sends_copies(self._device.kind, len(weights))
        self._submitted = 0
        self._missing = {bucket.index: len(bucket.segments) for bucket in buckets}
        self._arrived: set[int] = set()
        self._large: dict[int, Array] = {}
        """By bucket: its piece of a large gradient."""
        self._unpacked: dict[int, list[tuple[int, Array]]] = {}
        """By bucket: small gradients, with their offsets, that are packed when it is full."""
        self._leases: dict[int, Buffer] = {}
        """By bucket: the buffer that its gradients were copied to."""
        self._failure: HpcshardError | None = None

    def put(self, tensor: int, gradient: Array, *, borrowed: bool) -> None:
        """A `borrowed` gradient may change once this returns; any other, once `finish` does."""
        self._device.follow_stream()
        try:
            self._put(tensor, gradient, borrowed)
        except HpcshardError as error:  # Out of memory, with a bucket half sent.
            self._failure = error
            raise

    def put_packed(self, tensors: Sequence[int], packed: Array) -> None:
        """Like `put`, for borrowed neighbours in one bucket that already lie as they do there."""
        bucket, segment = self._places[tensors[0]][0]
        with self._reducing:
            self._pack(bucket, [(segment.offset, packed)])
            self._arrived.update(tensors)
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
            self._reduction.drain()

    def _put(self, tensor: int, gradient: Array, borrowed: bool) -> None:
        bucket, segment = self._places[tensor][0]
        if not bucket.packed:
            with self._reducing:
                self._put_large(self._places[tensor], gradient, borrowed)
            return
        # Reading the clock for each small tensor would cost as much as packing it.
        self._arrived.add(tensor)
        if borrowed:
            self._pack(bucket, [(segment.offset, gradient)])
        else:
            self._unpacked.setdefault(bucket.index, []).append((segment.offset, gradient))
        self._missing[bucket.index] -= 1
        if not self._missing[bucket.index]:
            with self._reducing:
                self._submit_full()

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
            self._reduction.drain()

    def _submit_full(self) -> None:
        buckets = self._buckets
        while self._submitted < len(buckets) and not self._missing[buckets[self._submitted].index]:
            self._submit_next()

    def _submit_next(self) -> None:
        bucket = self._buckets[self._submitted]
        self._submitted += 1
        pieces = self._unpacked.pop(bucket.index, [])
        if pieces or (bucket.packed and bucket.index in self._leases):
            self._pack(bucket, pieces, self._gaps(bucket))
        elif self._sends_copies and bucket.index in self._large:
            self._pack(bucket, [(0, self._large.pop(bucket.index))])
        lease = self._leases.pop(bucket.index, None)
        large = self._large.pop(bucket.index, None)
        data = lease.view(bucket.travelling, bucket.dtype) if lease else large
        self._reduction.submit(bucket, data, self._weights, lease)

    def _pack(
        self,
        bucket: Bucket,
        pieces: Sequence[tuple[int, Array]],
        gaps: Sequence[tuple[int, int]] = (),
    ) -> None:
        if bucket.index not in self._leases:
            self._leases[bucket.index] = self._pool.take(bucket.length, bucket.dtype)
        buffer = self._leases[bucket.index].array
        # Plain stores would first take each line back from the cache of the rank that last read it.
        self._device.pack(buffer, pieces, gaps, streaming=self._reduction.sends_data)

    def _gaps(self, bucket: Bucket) -> list[tuple[int, int]]:
        """All that lies between and after the gradients that came."""
        gaps, gap_start, segments = [], 0, bucket.segments
        if not self._missing[bucket.index]:
            gap_start, segments = segments[-1].offset, segments[-1:]
        for segment in segments:
            if segment.tensor in self._arrived:
                if gap_start < segment.offset:
                    gaps.append((gap_start, segment.offset))
                gap_start = round_up(segment.offset + segment.length, BLOCK)
        if gap_start < bucket.length:
            gaps.append((gap_start, bucket.length))
        return gaps
