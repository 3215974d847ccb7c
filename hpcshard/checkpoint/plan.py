"""Where a layout's elements go in a checkpoint, and which of them a rank reads back. Pure."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hpcshard.checkpoint.index import Entry, Index, Piece
from hpcshard.sharding.layout import Bucket, Layout, owned_segments

_FROZEN = "frozen"


class Span(NamedTuple):
    """Elements [start, start + length) of one saved slice."""

    part: str
    file: int
    store: str
    bucket: int
    start: int
    length: int


class Copy(NamedTuple):
    """A span goes to `offset` in the reader's slice."""

    span: Span
    offset: int


def stores_of(layout: Layout) -> dict[str, list[Bucket]]:
    """The buckets that a stage saves, by the name of their store."""
    stores = defaultdict(list)
    for bucket in layout.stored_buckets:
        first = layout.first_tensor(bucket)
        if not first.is_alias:
            stores[f"{bucket.dtype}-{_FROZEN if first.frozen else first.rule}"].append(bucket)
    return dict(stores)


def part_of(store: str, stage: int) -> str:
    """Frozen weights have files of their own, which checkpoints can share."""
    return f"{_FROZEN if store.endswith(_FROZEN) else 'stage'}{stage}"


def entries_of(layout: Layout, stage: int) -> dict[str, Entry]:
    places = {
        bucket.index: (store, number)
        for store, buckets in stores_of(layout).items()
        for number, bucket in enumerate(buckets)
    }
    entries = {}
    for tensor, segments in zip(layout.tensors, layout.places, strict=True):
        if not tensor.is_alias:
            pieces = tuple(Piece(places[b.index][1], s.offset, s.length) for b, s in segments)
            store = places[segments[0][0].index][0]
            entries[tensor.name] = Entry(
                tensor.dtype, tensor.shape, part_of(store, stage), store, pieces
            )
    return entries


def spans_of(index: Index, entry: Entry, start: int, stop: int) -> Iterator[Span]:
    """Where elements [start, stop) of an array lie, in order."""
    widths = index.store_of(entry).widths
    for piece in entry.pieces:
        at, end = piece.offset + max(start, 0), piece.offset + min(stop, piece.length)
        while at < end:
            file, within = divmod(at, widths[piece.bucket])
            length = min(end - at, widths[piece.bucket] - within)
            yield Span(entry.part, file, entry.store, piece.bucket, within, length)
            at += length
        start, stop = start - piece.length, stop - piece.length
        if stop <= 0:
            return


def plan_reads(index: Index, layout: Layout, slice_index: int) -> list[tuple[Bucket, list[Copy]]]:
    """What fills one replica's slice of each stored bucket, in the order of the files."""
    plan = []
    for bucket in layout.stored_buckets:
        copies = []
        for segment in owned_segments(bucket, slice_index):
            tensor, offset = layout.tensors[segment.tensor], segment.offset
            entry = index.parameters[tensor.tie or tensor.name]
            for span in spans_of(index, entry, segment.start, segment.start + segment.length):
                copies.append(Copy(span, offset))
                offset += span.length
        plan.append((bucket, sorted(copies)))
    return plan
