"""Where every element of a stage's parameters lives, and who owns it. Pure.

A bucket is the unit of communication. It holds either a piece of one large tensor, which can be
sent from where it lies, or several whole small tensors. Each bucket is cut into one equal slice
for every replica.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import xxhash

from hpcshard.core.dtypes import DTYPES, wide
from hpcshard.device.interface import BLOCK, round_up

MAX_BUCKET_BYTES = 1 << 30
"""Keeps every MPI count, in bytes, well below 2**31."""

MAX_IN_FLIGHT = {"cpu": 2, "cuda": 4}
"""Buckets under way at once. On a CPU one travels while the one before it is summed, in cache.
A GPU needs more, so that the host can queue work well ahead of the bucket that it waits for."""

LARGEST_DEFAULT_BUCKET = 256 << 20

# A tensor above this share of the cap gets buckets of its own. A lower share saves more packing
# copies, and sends more small messages.
_OWN_BUCKET_SHARE = 1 / 8


@dataclass(frozen=True, slots=True)
class Tensor:
    """A name that gradients arrive under: a parameter, or one use of a tied parameter."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    frozen: bool = False
    chunk: int = 0
    """The part of an interleaved pipeline stage that it belongs to."""
    tie: str | None = None
    """For every use of a tied weight, its own included: the weight's name."""
    stored: bool = True
    """False for a use whose weights another tensor of this stage holds."""
    rule: str = ""
    """The name of its UpdateRule, unless it is frozen."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_alias(self) -> bool:
        """Aliases stay out of the norm, the digest and checkpoints."""
        return self.tie not in (None, self.name)


@dataclass(frozen=True, slots=True)
class Segment:
    """Elements [start, start + length) of a tensor lie at `offset` in their bucket."""

    tensor: int
    start: int
    length: int
    offset: int


@dataclass(frozen=True, slots=True)
class Bucket:
    index: int
    dtype: str
    chunk: int
    packed: bool
    """Whether it holds whole small tensors, or else one piece of a large or tied tensor."""
    segments: tuple[Segment, ...]
    length: int
    """With padding: a multiple of BLOCK x replicas."""
    slice_length: int
    flat_offset: int | None
    """Its place among the weights of its dtype. None if its tensor is not stored."""
    shard_offset: int | None
    """Its slice's place among the sums and optimizer state of its dtype. None if frozen."""

    @property
    def travelling(self) -> int:
        """How many elements of a gradient bucket are sent. A piece's padding is not."""
        return self.length if self.packed else self.segments[0].length


@dataclass(frozen=True)
class Layout:
    replicas: int
    tensors: tuple[Tensor, ...]
    buckets: tuple[Bucket, ...]
    """In the order in which they fill when gradients arrive in the reverse order of `tensors`."""

    @cached_property
    def index_of(self) -> dict[str, int]:
        return {tensor.name: index for index, tensor in enumerate(self.tensors)}

    @cached_property
    def places(self) -> list[list[tuple[Bucket, Segment]]]:
        """For each tensor, its segments in order, each with its bucket."""
        places: list[list[tuple[Bucket, Segment]]] = [[] for _ in self.tensors]
        for bucket in self.buckets:
            for segment in bucket.segments:
                places[segment.tensor].append((bucket, segment))
        return places

    @cached_property
    def stored_buckets(self) -> tuple[Bucket, ...]:
        return tuple(bucket for bucket in self.buckets if bucket.flat_offset is not None)

    @cached_property
    def updated_buckets(self) -> tuple[Bucket, ...]:
        """Those with weights and optimizer state."""
        return tuple(bucket for bucket in self.stored_buckets if bucket.shard_offset is not None)

    @cached_property
    def reduced_buckets(self) -> tuple[Bucket, ...]:
        """Those with gradients."""
        return tuple(bucket for bucket in self.buckets if bucket.shard_offset is not None)

    @cached_property
    def buckets_by_chunk(self) -> dict[int, list[Bucket]]:
        """Those with gradients, by the round that fills them."""
        chunks: dict[int, list[Bucket]] = {}
        for bucket in self.reduced_buckets:
            chunks.setdefault(bucket.chunk, []).append(bucket)
        return chunks

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii(self).encode())

    def first_tensor(self, bucket: Bucket) -> Tensor:
        """A bucket's tensors agree on their rule, and on being frozen, stored, tied and aliases."""
        return self.tensors[bucket.segments[0].tensor]

    def shard_lengths(self, buckets: Sequence[Bucket]) -> dict[str, int]:
        """For each dtype, the elements in one replica's slices of `buckets`."""
        lengths: defaultdict[str, int] = defaultdict(int)
        for bucket in buckets:
            lengths[bucket.dtype] += bucket.slice_length
        return dict(lengths)


def owned_segments(bucket: Bucket, slice_index: int) -> Iterator[Segment]:
    """The parts of tensors in one slice of a bucket, with offsets from the slice's start."""
    low = slice_index * bucket.slice_length
    for segment in bucket.segments:
        first = max(segment.offset, low)
        last = min(segment.offset + segment.length, low + bucket.slice_length)
        if first < last:
            start = segment.start + first - segment.offset
            yield Segment(segment.tensor, start, last - first, first - low)


def wire_itemsize(dtype: str, *, widened: bool) -> int:
    """Bytes an element in a gradient bucket. Buckets that hold sums are `widened`."""
    return DTYPES[wide(dtype) if widened else dtype].itemsize


def buffers_hold_sums(sends_sums: bool, presum: int | None, sharding: int) -> bool:
    """Whether a bucket must fit its buffer when widened, as the part's sum of a lone rank must."""
    return sends_sums or (presum is not None and sharding == 1)


def default_bucket_bytes(message_bytes: int, replicas: int) -> int:
    """A bucket is cut into one message for each replica, so it grows with them."""
    return min(message_bytes * max(replicas, 2), LARGEST_DEFAULT_BUCKET)


def sends_copies(kind: str, replicas: int) -> bool:
    """Whether all gradients are copied into buffers, and none is sent from where it lies.

    On a GPU a copy costs less than the host's work for more buckets, and MPI has to map each
    allocation that it sends from into the peer.
    """
    return kind == "cuda" and replicas > 1


def plan_layout(
    tensors: Sequence[Tensor],
    replicas: int,
    bucket_bytes: int,
    *,
    widened: bool = False,
    full: bool = False,
) -> Layout:
    """No bucket exceeds `bucket_bytes`, unless that is less than one block for each replica.

    With `full`, every tensor that fits into a bucket is packed.
    """
    stripe = BLOCK * replicas
    bucket_bytes = min(bucket_bytes, MAX_BUCKET_BYTES)
    capacities = {
        dtype: max(bucket_bytes // wire_itemsize(dtype, widened=widened) // stripe, 1) * stripe
        for dtype in DTYPES
    }
    drafts = _draft_buckets(tensors, capacities, 1 if full else _OWN_BUCKET_SHARE)
    lengths = [round_up(max(draft.used, 1), stripe) for draft in drafts]
    leaders = [tensors[draft.segments[0].tensor] for draft in drafts]

    flat_offsets: dict[int, int] = {}
    shard_offsets: dict[int, int] = {}
    flat_ends, shard_ends = dict.fromkeys(DTYPES, 0), dict.fromkeys(DTYPES, 0)
    # Unstored uses have sums but no state. They go last, so that both share their offsets.
    for index in sorted(range(len(drafts)), key=lambda index: not leaders[index].stored):
        leader = leaders[index]
        if leader.stored:
            flat_offsets[index] = flat_ends[leader.dtype]
            flat_ends[leader.dtype] += lengths[index]
        if not leader.frozen:
            shard_offsets[index] = shard_ends[leader.dtype]
            shard_ends[leader.dtype] += lengths[index] // replicas

    buckets = (
        Bucket(
            index=index,
            dtype=leaders[index].dtype,
            chunk=leaders[index].chunk,
            packed=draft.packed,
            segments=tuple(draft.segments),
            length=lengths[index],
            slice_length=lengths[index] // replicas,
            flat_offset=flat_offsets.get(index),
            shard_offset=shard_offsets.get(index),
        )
        for index, draft in enumerate(drafts)
    )
    return Layout(replicas, tuple(tensors), tuple(buckets))


@dataclass
class _Draft:
    packed: bool
    segments: list[Segment]
    used: int


def _draft_buckets(
    tensors: Sequence[Tensor], capacities: dict[str, int], own_share: float
) -> list[_Draft]:
    drafts: list[_Draft] = []
    filling: dict[tuple[str, int, bool, str], _Draft] = {}
    for index in reversed(range(len(tensors))):
        tensor = tensors[index]
        size, capacity = tensor.size, capacities[tensor.dtype]
        if tensor.frozen and not tensor.stored:
            continue
        # All uses of a tied weight are cut alike, so that one rank owns the same part of each.
        if tensor.tie is not None or size > capacity * own_share:
            for start in range(0, max(size, 1), capacity):
                length = min(capacity, size - start)
                drafts.append(_Draft(False, [Segment(index, start, length, 0)], length))
            continue
        kind = (tensor.dtype, tensor.chunk, tensor.frozen, tensor.rule)
        if kind not in filling or filling[kind].used + size > capacity:
            filling[kind] = _Draft(True, [], 0)
            drafts.append(filling[kind])
        draft = filling[kind]
        draft.segments.append(Segment(index, 0, size, draft.used))
        draft.used += round_up(size, BLOCK)
    # A bucket is full when its last tensor arrives. The sort is stable, so pieces stay in order.
    return sorted(drafts, key=lambda draft: -draft.segments[-1].tensor)
