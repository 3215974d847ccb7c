"""The ways in which full buckets of gradients become sums in the owners' shards."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Protocol

from hpcshard.comm import routes
from hpcshard.comm.mesh import Groups
from hpcshard.comm.transport import NOTHING, Request, Transport
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import DTYPES, NAME_OF, Array, wide
from hpcshard.device.interface import Device
from hpcshard.sharding.gradients import GradientShard
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.pool import IN_FLIGHT, Buffer, BufferPool

_PLANS_REMEMBERED = 128


class Reduction(Protocol):
    sends_data: bool
    """Whether submitted data goes to other ranks as it is, and not into a local sum."""

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], lease: Buffer | None
    ) -> None:
        """Take this rank's `bucket.travelling` elements, or None if it has none.

        `weights` has each replica's microbatch weight, 0 for those with no microbatch. `data`
        must stay unchanged until `drain`. If it is the `lease`'s, the lease is given back.
        """

    def drain(self) -> None:
        """Finish all that was submitted."""


@dataclass(frozen=True)
class Wiring:
    """What a reduction works with."""

    groups: Groups
    device: Device
    link: Transport
    pool: BufferPool
    shard: GradientShard
    clock: Clock
    slices: Sequence[int]
    """The slice of every bucket that each replica owns."""


class _Plan(NamedTuple):
    """This replica's part in the reduce-scatter of buckets of one shape."""

    route: routes.Route
    senders: list[int]
    """In the order of the route's receives."""
    spans: list[slice]
    """By replica, where its term lies: this one's in its own bucket, and others' in the inbox."""


class _Flight(NamedTuple):
    bucket: Bucket
    plan: _Plan
    request: Request
    data: Array | None
    weights: Sequence[float]
    inbox: Buffer
    outbox: Buffer | None


class OrderedReduction:
    """Each replica sends every owner its slice, and the owner adds them in replica order."""

    def __init__(self, wiring: Wiring, *, widened: bool) -> None:
        self._wiring, self._widened = wiring, widened
        self._replicas = wiring.groups.replicas
        self._flights: deque[_Flight] = deque()
        self._plan = functools.lru_cache(_PLANS_REMEMBERED)(
            functools.partial(_plan, wiring.slices, self._replicas.rank)
        )
        self.sends_data = self._replicas.size > 1

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], lease: Buffer | None
    ) -> None:
        wiring = self._wiring
        if not self.sends_data:
            if data is not None:
                wiring.shard.add(bucket, [data], weights)
            wiring.pool.give_back(lease)
            return
        dtype = wide(bucket.dtype) if self._widened else bucket.dtype
        inbox = wiring.pool.take(bucket.length, dtype)
        shape = bucket.slice_length, bucket.travelling, DTYPES[dtype].itemsize
        plan = self._plan(*shape, bytes(map(bool, weights)), data is not None)
        source = NOTHING if data is None else data
        request = wiring.link.start(self._replicas, plan.route, source, inbox.array)
        self._flights.append(_Flight(bucket, plan, request, data, weights, inbox, lease))
        if len(self._flights) >= IN_FLIGHT[wiring.device.kind]:
            self._land()

    def drain(self) -> None:
        while self._flights:
            self._land()

    def _land(self) -> None:
        bucket, plan, request, data, weights, inbox, outbox = self._flights.popleft()
        request.wait()
        me, order = self._replicas.rank, list(compress(plan.senders, request.filled()))
        if data is not None and plan.spans[me].start < plan.spans[me].stop:
            order.append(me)
        if order:
            order.sort()
            terms = [data if replica == me else inbox.array for replica in order]
            spans = [plan.spans[replica] for replica in order]
            self._wiring.shard.add(bucket, terms, [weights[replica] for replica in order], spans)
        self._wiring.pool.give_back(inbox, outbox)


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


class NativeReduction:
    """MPI_Reduce_scatter_block within the sharding group, then across the data group."""

    sends_data = False

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], lease: Buffer | None
    ) -> None:
        groups, device, pool = self._wiring.groups, self._wiring.device, self._wiring.pool
        partial = pool.take(bucket.length, wide(bucket.dtype))
        present = 0 if data is None else data.size
        if present:
            weight = weights[groups.replicas.rank]
            device.ordered_sum(partial.array[:present], [data], [weight], fresh=True)
        device.fill_absent(partial.array[present:])
        pool.give_back(lease)
        for group in (groups.sharding, groups.data):
            if group.size > 1:
                # Never in place: Open MPI overruns its staging buffer on device arrays.
                reduced = pool.take(partial.array.size // group.size, NAME_OF[partial.array.dtype])
                self._wiring.link.reduce_scatter(group, partial.array, reduced.array)
                pool.give_back(partial)
                partial = reduced
        self._wiring.shard.add(bucket, [partial.array], [1.0])
        pool.give_back(partial)

    def drain(self) -> None:
        """Nothing is left under way."""


class LocalSums:
    """Stage 1: a full gradient sum on every rank, reduced once a step."""

    sends_data = False

    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._layout, self._wiring = layout, wiring
        flat = {
            dtype: wiring.device.empty(length * layout.replicas, DTYPES[wide(dtype)])
            for dtype, length in layout.shard_lengths(layout.reduced_buckets).items()
        }
        self._sums = {
            b.index: flat[b.dtype][b.shard_offset * layout.replicas :][: b.travelling]
            for b in layout.buckets
            if b.shard_offset is not None
        }
        self._filled: set[int] = set()

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], lease: Buffer | None
    ) -> None:
        if data is not None:
            weight = weights[self._wiring.groups.replicas.rank]
            fresh = bucket.index not in self._filled
            self._wiring.device.ordered_sum(self._sums[bucket.index], [data], [weight], fresh=fresh)
            self._filled.add(bucket.index)
        self._wiring.pool.give_back(lease)

    def drain(self) -> None:
        """Nothing is left under way."""

    def send_through(self, reduction: Reduction) -> None:
        """Collective."""
        ones = [1.0] * self._layout.replicas
        for chunk in {bucket.chunk for bucket in self._layout.reduced_buckets}:
            self._wiring.shard.begin_round(chunk)
        for bucket in self._layout.reduced_buckets:
            data = self._sums[bucket.index] if bucket.index in self._filled else None
            reduction.submit(bucket, data, ones, None)
        reduction.drain()

    def clear(self) -> None:
        self._filled.clear()
