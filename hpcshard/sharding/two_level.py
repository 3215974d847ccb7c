"""The two-level sum: a part's microbatches are added in one sharding group, and parts across them.

Between groups, which are usually nodes, only the parts' sums travel. The bits depend on the size
of a part, and on nothing else.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcshard.core.dtypes import DTYPES, Array, HostArray, wide
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.bucketer import Buffer, ReduceContext
from hpcshard.sharding.layout import Bucket
from hpcshard.sharding.reduce_scatter import GradShard, OrderedExchange, Terms


class _Share(NamedTuple):
    """A round's share of the parts that the groups are working on side by side, one each."""

    members: range
    """The ranks in each group whose microbatches belong to it."""
    senders: bytes = b""
    """If the parts end here and any has a term: for each group, whether its own has."""


class TwoLevelReduceScatter:
    """Implements ReduceScatter. The replicas must own their slices as in `Grid.slice_of`.

    A rank keeps the running sum of its group's part for one slice in `sharding` of each bucket.
    That slice is made up of those which the ranks in its place in all groups own. So when the part
    ends, they reduce-scatter it among themselves, bucket by bucket as the backward pass goes on.
    """

    def __init__(
        self, context: ReduceContext, shard: GradShard, assignment: Assignment, *, widened: bool
    ) -> None:
        self._context, self._shard, self._assignment = context, shard, assignment
        self._widened, comms, layout = widened, context.comms, context.layout
        self._member, self._members = comms.sharding.rank, comms.sharding.size
        self._group, self._groups = comms.data.rank, comms.data.size
        self._within = OrderedExchange(context, comms.sharding, range(self._members))
        self._across = OrderedExchange(context, comms.data, range(self._groups))
        self.sends_data = self._members > 1
        flat = {
            dtype: context.device.empty(length * self._groups, DTYPES[wide(dtype)])
            for dtype, length in layout.shard_lengths(layout.reduced_buckets).items()
        }
        self._sums: dict[int, Array] = {}
        """By bucket: the part's running sum, without the padding that does not travel."""
        for bucket in layout.reduced_buckets:
            assert bucket.shard_offset is not None
            width = bucket.length // self._members
            length = max(0, min(width, bucket.travelling - self._member * width))
            start = bucket.shard_offset * self._groups
            self._sums[bucket.index] = flat[bucket.dtype][start : start + length]
        self._shares: list[_Share] = []
        self.clear()

    def clear(self) -> None:
        self._rounds: Counter[int] = Counter()
        self._filled: set[int] = set()
        self._unsent: dict[int, tuple[int, HostArray]] = {}
        """By chunk: the turn of the parts under way, and which groups have a term in theirs."""

    def begin_round(self, chunk: int, weights: Sequence[float]) -> None:
        round, self._shares = self._rounds[chunk], []
        self._rounds[chunk] += 1
        if not any(weights):  # No bucket will come. Parts that end here leave with a later round.
            return
        has_term = np.reshape(weights, (self._groups, self._members)) > 0
        unsent_turn, senders = self._unsent.pop(chunk, (0, np.zeros(self._groups, bool)))
        for turn, members, ends in self._assignment.parts_in(round):
            if turn != unsent_turn and senders.any():
                self._shares.append(_Share(range(0), senders.tobytes()))
                senders[:] = False
            unsent_turn, senders = turn, senders | has_term[:, members].any(axis=1)
            self._shares.append(_Share(members, senders.tobytes() * bool(ends and senders.any())))
            senders &= not ends
        if senders.any():
            self._unsent[chunk] = unsent_turn, senders
        if any(share.senders for share in self._shares):
            self._shard.begin_round(chunk)

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        own = weights[self._group * self._members :][: self._members]
        dtype = wide(bucket.dtype) if self._widened else bucket.dtype
        shape = bucket.length // self._members, bucket.travelling, dtype
        add = functools.partial(self._add_round, bucket, own)
        self._within.start(shape, data, bytes(map(bool, own)), buffer, add)

    def drain(self) -> None:
        self._within.drain()

    def end_round(self) -> None:
        self._across.drain()

    def end_step(self) -> None:
        """Send the parts that the step's last round has left short."""
        for chunk, (_, senders) in sorted(self._unsent.items()):
            self._shard.begin_round(chunk)
            for bucket in self._context.layout.buckets_by_chunk.get(chunk, []):
                self._send_part(bucket, senders.tobytes(), copy=False, is_last=True)
        self._across.drain()

    def _add_round(self, bucket: Bucket, weights: Sequence[float], terms: Terms) -> None:
        for at, (members, senders) in enumerate(self._shares):
            if ranks := [rank for rank in terms.ranks if rank in members]:
                arrays, spans = terms.of(ranks)
                self._context.device.ordered_sum(
                    self._sums[bucket.index],
                    arrays,
                    [weights[rank] for rank in ranks],
                    fresh=bucket.index not in self._filled,
                    spans=spans,
                )
                self._filled.add(bucket.index)
            if senders:
                is_reused = bool(terms.ranks) and terms.ranks[-1] >= members.stop
                is_last = not any(later.senders for later in self._shares[at + 1 :])
                self._send_part(bucket, senders, copy=is_reused, is_last=is_last)

    def _send_part(self, bucket: Bucket, senders: bytes, *, copy: bool, is_last: bool) -> None:
        """A `copy` leaves if the next part begins in this round, which then need not wait."""
        sums, dtype = self._sums[bucket.index], wide(bucket.dtype)
        data, buffer = sums if bucket.index in self._filled else None, None
        self._filled.discard(bucket.index)
        if copy and data is not None:
            buffer = self._context.pool.take(sums.size, dtype)
            self._context.device.assign(data := buffer.array, sums)

        def add(terms: Terms) -> None:
            if terms.ranks:
                arrays, spans = terms.of(terms.ranks)
                self._shard.add(bucket, arrays, [1.0] * len(arrays), spans, ends_round=is_last)

        self._across.start((bucket.slice_length, sums.size, dtype), data, senders, buffer, add)
