"""Which replica updates each whole tensor, and the messages between it and the slices. Pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpcshard.comm import routes
from hpcshard.core.dtypes import DTYPES, wide
from hpcshard.device.interface import BLOCK, round_up
from hpcshard.sharding.layout import Layout, owned_segments


def assign_owners(sizes: Sequence[int], costs: Sequence[float], replicas: int) -> list[int]:
    """The costliest first, each to the least busy replica among those within their share of size.

    So none gets more elements than its share plus the largest tensor's.
    """
    held, busy, total = np.zeros(replicas, np.int64), np.zeros(replicas), sum(sizes)
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -costs[index]):
        owners[index] = owner = int(np.where(held <= total // replicas, busy, np.inf).argmin())
        held[owner] += sizes[index]
        busy[owner] += costs[index]
    return owners


class Span(NamedTuple):
    """Elements of one tensor within one slice, by their place in the shard and in the buffer."""

    peer: int
    in_shard: int
    in_buffer: int
    length: int


class Exchange(NamedTuple):
    """One replica's all-to-all between its shard, and a buffer with the tensors that it holds."""

    offsets: dict[int, int]
    """Where each of those starts in the buffer."""
    length: int
    local: list[Span]
    """What lies both in this replica's shard and in its buffer."""
    to_owners: routes.Route
    to_slices: routes.Route


def plan_exchange(
    layout: Layout,
    owners: Mapping[int, int],
    replicated: Collection[int],
    slices: Sequence[int],
    me: int,
) -> Exchange:
    """For tensors of one dtype. Every replica holds the `replicated` ones, so none sends them back.

    Shards and buffers have the tensors in one order, so both ends list their messages alike.
    """
    buckets = [b for b in layout.updated_buckets if b.segments[0].tensor in owners]
    replica_of = {index: replica for replica, index in enumerate(slices)}
    offsets: dict[int, int] = {}
    length = 0
    mine: list[tuple[bool, Span]] = []  # Of this replica's slices, with whether they come back.
    theirs: list[tuple[bool, Span]] = []  # Of its tensors.
    for bucket in buckets:
        assert bucket.shard_offset is not None
        width = bucket.slice_length
        for part in owned_segments(bucket, slices[me]):
            is_replicated = part.tensor in replicated
            for peer in range(len(slices)) if is_replicated else [owners[part.tensor]]:
                span = Span(peer, bucket.shard_offset + part.offset, 0, part.length)
                mine.append((not is_replicated, span))
        for segment in bucket.segments:
            is_replicated = segment.tensor in replicated
            if not is_replicated and owners[segment.tensor] != me:
                continue
            if segment.tensor not in offsets:
                offsets[segment.tensor] = length
                length += round_up(layout.tensors[segment.tensor].size, BLOCK)
            at, end = segment.offset, segment.offset + segment.length
            while at < end:
                index, within = divmod(at, width)
                count = min(end - at, width - within)
                in_buffer = offsets[segment.tensor] + segment.start + at - segment.offset
                span = Span(replica_of[index], bucket.shard_offset + within, in_buffer, count)
                theirs.append((not is_replicated, span))
                at += count

    itemsize = DTYPES[wide(buckets[0].dtype)].itemsize

    def messages(spans: list[tuple[bool, Span]], place: str, *, back: bool) -> list[routes.Message]:
        return [
            routes.Message(span.peer, start * itemsize, (start + span.length) * itemsize)
            for returns, span in spans
            if span.peer != me and (returns or not back)
            for start in [getattr(span, place)]
        ]

    shard, buffer = (mine, "in_shard"), (theirs, "in_buffer")
    ranks = me, len(slices)
    return Exchange(
        offsets,
        length,
        [span for _, span in theirs if span.peer == me],
        routes.exchange(*ranks, messages(*shard, back=False), messages(*buffer, back=False)),
        routes.exchange(*ranks, messages(*buffer, back=True), messages(*shard, back=True)),
    )
