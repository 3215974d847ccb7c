"""Which files a save writes, where a layout's elements go, and which a rank reads back. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from hpcshard.checkpoint.index import Entry, Index, Piece
from hpcshard.checkpoint.writer import StoreShape
from hpcshard.core.values import known_dtype
from hpcshard.sharding.layout import Bucket, Layout, owned_segments

FROZEN = "frozen"

_SHARED_BYTES_ON_ONE_NODE = 8 << 20
_MOST_SHARED_BYTES = 256 << 20  # A file's writer holds it all in memory.
_FILES_PER_NODE = 16


@dataclass(frozen=True)
class Source:
    """What some ranks have to save: a stage's trained or frozen slices, or one rank's arrays."""

    name: str
    """That of its part, unless it joins another's."""
    ranks: tuple[int, ...]
    """The holder of each slice."""
    stores: tuple[StoreShape, ...]

    @property
    def kind(self) -> str:
        return self.name.rstrip("0123456789")

    @cached_property
    def slice_bytes(self) -> int:
        """What each of the ranks holds."""
        slots = ((sum(s.widths), dtype) for s in self.stores for _, dtype in s.slots)
        return sum(length * known_dtype(dtype).itemsize for length, dtype in slots)

    def slices_per_file(self, files: int) -> int:
        return -(-len(self.ranks) // files)

    def ranks_in(self, number: int, files: int) -> tuple[int, ...]:
        """Those whose slices lie side by side in one of its part's files."""
        count = self.slices_per_file(files)
        return self.ranks[number * count : (number + 1) * count]


@dataclass(frozen=True)
class PartPlan:
    """A part: one source in any number of files, or several small ones in one."""

    sources: tuple[Source, ...]
    writers: tuple[int, ...]
    """For each file, the one rank that writes it."""

    @property
    def name(self) -> str:
        return self.sources[0].name

    @cached_property
    def members(self) -> dict[str, list[tuple[Source, StoreShape]]]:
        """For each store of the part, the sources' stores whose buckets it has, in order.

        Stores of one name have the same slots, since all stages agree on the rules.
        """
        members: dict[str, list[tuple[Source, StoreShape]]] = {}
        for source in self.sources:
            for store in source.stores:
                members.setdefault(store.name, []).append((source, store))
        return members

    @property
    def stores(self) -> tuple[StoreShape, ...]:
        files, stores = len(self.writers), []
        for name, members in self.members.items():
            widths = (w * of.slices_per_file(files) for of, store in members for w in store.widths)
            stores.append(StoreShape(name, tuple(widths), members[0][1].slots))
        return tuple(stores)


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
            stores[f"{bucket.dtype}-{FROZEN if first.frozen else first.rule}"].append(bucket)
    return dict(stores)


def part_of(store: str, stage: int) -> str:
    """Frozen weights have files of their own, which checkpoints can share."""
    return f"{FROZEN if store.endswith(FROZEN) else 'stage'}{stage}"


def plan_parts(sources: Sequence[Source], nodes: Sequence[str]) -> list[PartPlan]:
    """Put small slices in shared files, with writers spread over nodes. `nodes` has each rank's."""
    kinds: defaultdict[str, list[Source]] = defaultdict(list)
    for source in sources:
        kinds[source.kind].append(source)
    plans, load = [], Counter[str]()
    for alike in kinds.values():
        for together, files in _packed(alike, len(set(nodes))):
            writers = []
            for number in range(files):
                holders = (rank for source in together for rank in source.ranks_in(number, files))
                writers.append(min(holders, key=lambda rank: load[nodes[rank]]))
                load[nodes[writers[-1]]] += 1
            plans.append(PartPlan(tuple(together), tuple(writers)))
    return plans


def _packed(sources: Sequence[Source], nodes: int) -> Iterator[tuple[list[Source], int]]:
    """The sources of each part, and its number of files."""
    sizes = [source.slice_bytes * len(source.ranks) for source in sources]
    limit = shared_file_bytes(sum(sizes), nodes)
    small: list[Source] = []
    used = 0
    for source, size in zip(sources, sizes, strict=True):
        if size > limit:
            yield [source], -(-len(source.ranks) // max(limit // source.slice_bytes, 1))
            continue
        if used + size > limit:
            yield small, 1
            small, used = [], 0
        small.append(source)
        used += size
    if small:
        yield small, 1


def shared_file_bytes(total: int, nodes: int) -> int:
    """The most that several ranks put into one file, if they save `total` bytes of its kind.

    On a few nodes, files cost little and one more copy shows. On many, it is the other way round.
    """
    wanted = max(_SHARED_BYTES_ON_ONE_NODE * nodes**2, total // (_FILES_PER_NODE * nodes))
    return min(wanted, _MOST_SHARED_BYTES)


def placed(entries: Mapping[str, Entry], plans: Sequence[PartPlan]) -> dict[str, Entry]:
    """`entries` name their sources as parts. Those that join another's are moved there."""
    places = {}
    for plan in plans:
        for members in plan.members.values():
            first = 0
            for source, store in members:
                if source.name != plan.name:
                    places[source.name, store.name] = plan.name, first
                first += len(store.widths)

    def moved(entry: Entry) -> Entry:
        if (entry.part, entry.store) not in places:
            return entry
        part, first = places[entry.part, entry.store]
        pieces = tuple(Piece(first + p.bucket, p.offset, p.length) for p in entry.pieces)
        return msgspec.structs.replace(entry, part=part, pieces=pieces)

    return {name: moved(entry) for name, entry in entries.items()}


def shapes_of(
    layout: Layout, stage: int, slots: Callable[[Bucket], Mapping[str, str]]
) -> dict[str, tuple[StoreShape, ...]]:
    """The stores of each of a stage's sources. `slots` gives a bucket's, with their dtypes."""
    shapes: defaultdict[str, tuple[StoreShape, ...]] = defaultdict(tuple)
    for name, buckets in stores_of(layout).items():
        widths = tuple(bucket.slice_length for bucket in buckets)
        shapes[part_of(name, stage)] += (StoreShape(name, widths, (*slots(buckets[0]).items(),)),)
    return dict(shapes)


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
