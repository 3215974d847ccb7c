"""The reduce-scatter: full buckets go to their slices' owners, who add them to their shards."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcshard.comm import routes
from hpcshard.comm.consensus import Group
from hpcshard.comm.transport import NOTHING, Request
from hpcshard.core import exact
from hpcshard.core.dtypes import DTYPES, NAME_OF, Array, HostArray, wide
from hpcshard.device.interface import Device
from hpcshard.sharding.bucketer import BucketSink, Buffer, ReduceContext
from hpcshard.sharding.layout import MAX_IN_FLIGHT, Bucket, Layout

_PLANS_REMEMBERED = 128


class GradShard:
    """This rank's shard of one step's gradient sums, and their exact sum of squares.

    Sums are never zeroed: a step's first term overwrites them. A bucket is squared in the pass
    that makes its last sum. Which sum is the last is guessed from the step before. A wrong guess
    costs one more pass, and changes no bit.
    """

    def __init__(self, layout: Layout, device: Device) -> None:
        self._layout, self._device = layout, device
        self.flat = flat = {
            dtype: device.zeros(length, DTYPES[wide(dtype)])
            for dtype, length in layout.shard_lengths(layout.reduced_buckets).items()
        }
        self._sums = {
            bucket.index: flat[bucket.dtype][bucket.shard_offset :][: bucket.slice_length]
            for bucket in layout.reduced_buckets
        }
        self._rounds: Counter[int] = Counter()
        self.clear()

    def clear(self) -> None:
        self._expected_rounds, self._rounds = self._rounds, Counter()
        self._filled: set[int] = set()
        self.touched = np.zeros(len(self._layout.tensors), np.uint8)
        """Which tensors had a gradient on this rank."""
        self.microbatches: list[tuple[float, Any]] = []
        """This rank's weights and losses. A loss may be None, or still on the device."""
        self._forget_squares()

    def begin_round(self, chunk: int) -> None:
        self._rounds[chunk] += 1
        if self._squared and self._rounds[chunk] > self._expected_rounds[chunk]:
            self._forget_squares()

    def sums(self, bucket: Bucket) -> Array:
        return self._sums[bucket.index]

    def settled_sums(self, bucket: Bucket) -> Array:
        """The sums, marked absent if nothing was added in this step."""
        if bucket.index not in self._filled:
            self._device.fill_absent(self.sums(bucket))
            self._filled.add(bucket.index)
        return self.sums(bucket)

    def add(
        self,
        bucket: Bucket,
        terms: Sequence[Array],
        weights: Sequence[float],
        spans: Sequence[slice] | None = None,
        *,
        ends_round: bool = True,
    ) -> None:
        """As in `Device.ordered_sum`. Terms may stop short of the slice's padding.

        Unless this `ends_round`, the bucket may get more terms before the next `begin_round`.
        """
        fresh = bucket.index not in self._filled
        is_last = self._rounds[bucket.chunk] == self._expected_rounds[bucket.chunk]
        squaring = is_last and ends_round and self._layout.first_tensor(bucket).tie is None
        bins = self._bins if squaring else None
        sums = self.sums(bucket)
        self._device.ordered_sum(sums, terms, weights, fresh=fresh, bins=bins, spans=spans)
        self._filled.add(bucket.index)
        if squaring:
            self._squared.add(bucket.index)

    def read_back(self) -> tuple[HostArray, list[tuple[float, Any]]]:
        """A step's one download: the exact bins of this part of the norm, and the microbatches.

        Combine tied sums first.
        """
        device = self._device
        for bucket in self._layout.updated_buckets:
            pending = bucket.index in self._filled and bucket.index not in self._squared
            if pending and not self._layout.first_tensor(bucket).is_alias:
                device.add_squares(self._bins, self.sums(bucket))
                self._squared.add(bucket.index)
        queued = [loss for _, loss in self.microbatches if device.holds(loss)]
        bins, *losses = device.download_together([self._bins, *queued])
        values = (loss[0] for loss in losses)
        return exact.carried(bins), [
            (weight, next(values) if device.holds(loss) else loss)
            for weight, loss in self.microbatches
        ]

    def _forget_squares(self) -> None:
        self._bins = self._device.zeros(exact.BINS, np.dtype(np.int64))
        self._squared: set[int] = set()


class ReduceScatter(BucketSink, Protocol):
    """Adds the replicas' buckets, round by round, to their shards. Collective but for `clear`."""

    def begin_round(self, chunk: int, weights: Sequence[float]) -> None:
        """Unless all `weights` are 0, each of the chunk's buckets is then submitted in turn."""

    def end_round(self) -> None:
        """After `drain`: finish all messages."""

    def end_step(self) -> None:
        """Bring to the shards whatever has not reached them."""

    def clear(self) -> None:
        """Forget this step's rounds."""


class _Plan(NamedTuple):
    """This rank's part in the reduce-scatter of buckets of one shape."""

    route: routes.Route
    senders: list[int]
    """In the order of the route's receives."""
    spans: list[slice]
    """By replica, where its term lies: this one's in its own bucket, and others' in the inbox."""


class Terms(NamedTuple):
    """What the ranks of a group have given for this rank's slice."""

    ranks: list[int]
    """Those that had data, in order."""
    me: int
    own: Array
    inbox: Array
    spans: list[slice]

    def of(self, ranks: Sequence[int]) -> tuple[list[Array], list[slice]]:
        """The terms and spans for `Device.ordered_sum`."""
        arrays = [self.own if rank == self.me else self.inbox for rank in ranks]
        return arrays, [self.spans[rank] for rank in ranks]


class _Flight(NamedTuple):
    plan: _Plan
    request: Request
    data: Array | None
    inbox: Buffer
    sent_from: Buffer | None
    add: Callable[[Terms], None]


class OrderedExchange:
    """The messages of a reduce-scatter: each rank of a group sends every owner its slice.

    `slices` has the slice that each rank owns. Several buckets are under way at once.
    """

    def __init__(self, context: ReduceContext, group: Group, slices: Sequence[int]) -> None:
        self._context, self._group = context, group
        self._flights: deque[_Flight] = deque()
        self._plan = functools.lru_cache(_PLANS_REMEMBERED)(
            functools.partial(_plan, slices, group.rank)
        )

    def start(
        self,
        shape: tuple[int, int, str],
        data: Array | None,
        senders: bytes,
        buffer: Buffer | None,
        add: Callable[[Terms], None],
    ) -> None:
        """`add` gets the terms once they are here, in the order of these calls.

        `shape` is a slice's length, how many elements of all slices travel, and their dtype.
        `senders` has a flag for each rank. `data` and `buffer` are as in `BucketSink.submit`.
        """
        context, (width, travelling, dtype) = self._context, shape
        if self._group.size == 1:
            ranks = [] if data is None or not travelling else [0]
            add(Terms(ranks, 0, data, None, [slice(0, travelling)]))
            context.pool.give_back(buffer)
            return
        inbox = context.pool.take(width * self._group.size, dtype)
        plan = self._plan(width, travelling, DTYPES[dtype].itemsize, senders, data is not None)
        source = NOTHING if data is None else data
        request = context.transport.start(self._group, plan.route, source, inbox.array)
        if context.has_thread and self._group is not context.comms.sharding:
            context.transport.keep_moving(request)
        self._flights.append(_Flight(plan, request, data, inbox, buffer, add))
        if len(self._flights) >= MAX_IN_FLIGHT[context.device.kind]:
            self._land()

    def drain(self) -> None:
        while self._flights:
            self._land()

    def _land(self) -> None:
        plan, request, data, inbox, sent_from, add = self._flights.popleft()
        request.wait()
        me, ranks = self._group.rank, list(compress(plan.senders, request.filled()))
        if data is not None and plan.spans[me].start < plan.spans[me].stop:
            ranks.append(me)
        add(Terms(sorted(ranks), me, data, inbox.array, plan.spans))
        self._context.pool.give_back(inbox, sent_from)


class _EveryRound:
    """For a ReduceScatter that keeps nothing from one round to the next."""

    _shard: GradShard

    def begin_round(self, chunk: int, weights: Sequence[float]) -> None:
        self._shard.begin_round(chunk)

    def end_round(self) -> None:
        """Nothing is left under way."""

    end_step = clear = end_round


class OrderedReduceScatter(_EveryRound):
    """Implements ReduceScatter. Owners add a round's gradients in the order of the replicas, which
    is that of their microbatches."""

    def __init__(
        self, context: ReduceContext, shard: GradShard, slices: Sequence[int], *, widened: bool
    ) -> None:
        self._shard, self._widened = shard, widened
        self._exchange = OrderedExchange(context, context.comms.replicas, slices)
        self.sends_data = context.comms.replicas.size > 1

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        def add(terms: Terms) -> None:
            if terms.ranks:
                arrays, spans = terms.of(terms.ranks)
                self._shard.add(bucket, arrays, [weights[rank] for rank in terms.ranks], spans)

        dtype = wide(bucket.dtype) if self._widened else bucket.dtype
        shape = bucket.slice_length, bucket.travelling, dtype
        self._exchange.start(shape, data, bytes(map(bool, weights)), buffer, add)

    def drain(self) -> None:
        self._exchange.drain()


def _plan(
    slices: Sequence[int],
    me: int,
    width: int,
    travelling: int,
    itemsize: int,
    has_microbatch: bytes,
    has_data: bool,
) -> _Plan:
    """A replica with no microbatch sends nothing, and one with no data sends empty messages."""

    def owned(replica: int) -> slice:
        start = slices[replica] * width
        return slice(start, max(start, min(start + width, travelling)))

    def message(peer: int, span: slice) -> routes.Message:
        return routes.Message(peer, span.start * itemsize, span.stop * itemsize)

    size, count = len(slices), owned(me).stop - owned(me).start
    spans = [slice(replica * width, replica * width + count) for replica in range(size)]
    spans[me] = owned(me)
    peers = [replica for replica in range(size) if replica != me]
    owners = [peer for peer in peers if has_microbatch[me] and slices[peer] * width < travelling]
    sends = [message(peer, owned(peer) if has_data else slice(0, 0)) for peer in owners]
    receives = [message(peer, spans[peer]) for peer in peers if count and has_microbatch[peer]]
    route = routes.exchange(me, size, sends, receives)
    return _Plan(route, [peer for phase in route.phases for peer in phase.receives.peers], spans)


class NativeReduceScatter(_EveryRound):
    """Implements ReduceScatter by MPI_Reduce_scatter_block: in the sharding group, then across."""

    sends_data = False

    def __init__(self, context: ReduceContext, shard: GradShard) -> None:
        self._context, self._shard = context, shard

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        comms, device, pool = self._context.comms, self._context.device, self._context.pool
        partial = pool.take(bucket.length, wide(bucket.dtype))
        present = 0 if data is None else data.size
        if present:
            weight = weights[comms.replicas.rank]
            device.ordered_sum(partial.array[:present], [data], [weight], fresh=True)
        device.fill_absent(partial.array[present:])
        pool.give_back(buffer)
        for group in (comms.sharding, comms.data):
            if group.size > 1:
                # Never in place: Open MPI overruns its staging buffer on device arrays.
                reduced = pool.take(partial.array.size // group.size, NAME_OF[partial.array.dtype])
                self._context.transport.reduce_scatter(group, partial.array, reduced.array)
                pool.give_back(partial)
                partial = reduced
        self._shard.add(bucket, [partial.array], [1.0])
        pool.give_back(partial)

    def drain(self) -> None:
        """Nothing is left under way."""
