"""Cuts a workload into stages and buckets with the engine's own code, and totals them. Pure."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hpcshard.core.dtypes import DTYPES, is_half, wide
from hpcshard.core.grid import Grid
from hpcshard.device.interface import BLOCK
from hpcshard.pipeline.schedules import partition
from hpcshard.planning.workload import LayerCost, Workload
from hpcshard.sharding.layout import (
    MAX_BUCKET_BYTES,
    Bucket,
    Layout,
    Tensor,
    buffers_hold_sums,
    default_bucket_bytes,
    plan_layout,
    sends_copies,
    wire_itemsize,
)
from hpcshard.sharding.model import Model, plan_model

Chunks = tuple[tuple[LayerCost, ...], ...]

MESSAGE_BYTES = {"cpu": 2 << 20, "cuda": 16 << 20}
"""Each device's `message_bytes`. Importing the devices would load Numba or CUDA."""


@dataclass(frozen=True)
class Flow:
    bytes: int = 0
    messages: int = 0

    def __add__(self, other: "Flow") -> "Flow":
        return Flow(self.bytes + other.bytes, self.messages + other.messages)


@dataclass(frozen=True)
class StageCost:
    """The totals of one pipeline stage, in bytes on one replica."""

    chunks: Chunks
    weights: int
    sums: int
    state: int
    """Masters and moments."""
    masters: int
    tables: int
    whole_sums: int
    """What stage=1 keeps."""
    largest_bucket: int
    packed_buckets: int
    reduced: Counter[tuple[int, int]]
    """How many gradient buckets there are of each size that travels and size of a slice."""
    summed: Counter[tuple[int, int]]
    """The same for sums, which are widened."""
    gathered: Flow
    """One slice of each updated bucket."""
    p2p: dict[int, Flow]
    """By stage: the activations and gradients of one microbatch."""
    tied: dict[int, Flow]
    """By stage: the sums of tied weights, once a step."""

    @property
    def buckets(self) -> int:
        return sum(self.reduced.values())

    @property
    def flops(self) -> float:
        return sum(layer.flops for chunk in self.chunks for layer in chunk)


def cut(workload: Workload, pipeline: int) -> list[range]:
    """The layers of each chunk, as `Pipeline` chooses them. Chunk c lies on stage c % pipeline."""
    layers, count = len(workload.layers), pipeline * workload.chunks
    if workload.costs is not None:
        names = list(map(str, range(layers)))
        return partition(names, pipeline, workload.chunks, workload.costs, None)
    each, longer = divmod(layers, count)  # The search would end with the longer chunks last.
    starts = (each * chunk + max(chunk + longer - count, 0) for chunk in range(count + 1))
    return [range(*ends) for ends in pairwise(starts)]


def stages_of(workload: Workload, grid: Grid, kind: str) -> tuple[StageCost, ...]:
    pipeline = grid.pipeline
    chunks = [workload.layers[part.start : part.stop] for part in cut(workload, pipeline)]
    given: list[list[Tensor]] = [[] for _ in range(pipeline)]
    p2p: list[dict[int, Flow]] = [{} for _ in range(pipeline)]
    for number, layers in enumerate(chunks):
        here, after = number % pipeline, (number + 1) % pipeline
        given[here] += [replace(t, chunk=number) for layer in layers for t in layer.tensors]
        if number + 1 < len(chunks) and here != after:
            for a, b in ((here, after), (after, here)):
                p2p[a][b] = p2p[a].get(b, Flow()) + Flow(layers[-1].output, 1)
    model = plan_model(given, workload.ties, workload.frozen)
    return tuple(
        _stage_cost(workload, model, number, grid, kind, tuple(chunks[number::pipeline]), flows)
        for number, flows in enumerate(p2p)
    )


def _stage_cost(
    workload: Workload,
    model: Model,
    number: int,
    grid: Grid,
    kind: str,
    chunks: Chunks,
    p2p: dict[int, Flow],
) -> StageCost:
    layout, repeats = _abridged_layout(workload, model.stages[number], grid, kind)
    replicas = grid.replicas

    def total(buckets: Iterable[Bucket], measure: Callable[[Bucket], int]) -> int:
        return sum(repeats[bucket.index] * measure(bucket) for bucket in buckets)

    def own_size(bucket: Bucket) -> int:
        return bucket.slice_length * DTYPES[bucket.dtype].itemsize

    def wide_size(bucket: Bucket) -> int:
        return bucket.slice_length * DTYPES[wide(bucket.dtype)].itemsize

    reduced: Counter[tuple[int, int]] = Counter()
    widened: Counter[tuple[int, int]] = Counter()
    tied: dict[int, Flow] = {}
    for bucket in layout.reduced_buckets:
        itemsize = wire_itemsize(bucket.dtype, widened=workload.sends_sums)
        count = repeats[bucket.index]
        reduced[bucket.travelling * itemsize, bucket.slice_length * itemsize] += count
        widened[bucket.travelling * DTYPES[wide(bucket.dtype)].itemsize, wide_size(bucket)] += count
        uses = model.ties.get(layout.first_tensor(bucket).tie or "", ())
        for stage in {use.stage for use in uses} - {number}:
            tied[stage] = tied.get(stage, Flow()) + Flow(count * wide_size(bucket), count)
    updated, summed = layout.updated_buckets, layout.reduced_buckets
    buffered = widened if _buffers_hold_sums(workload, grid) else reduced
    return StageCost(
        chunks=chunks,
        weights=total(layout.stored_buckets, own_size) * replicas,
        sums=total(summed, wide_size),
        state=total(updated, lambda b: wide_size(b) * (workload.moments + is_half(b.dtype))),
        masters=total(updated, lambda b: wide_size(b) * is_half(b.dtype)),
        tables=total(updated, lambda b: b.slice_length // BLOCK * 4),
        whole_sums=total(summed, lambda b: b.travelling * DTYPES[wide(b.dtype)].itemsize),
        largest_bucket=max((width * replicas for _, width in buffered), default=0),
        packed_buckets=sum(bucket.packed for bucket in summed),
        reduced=reduced,
        summed=widened,
        gathered=Flow(total(updated, own_size), total(updated, lambda _: 1)),
        p2p=p2p,
        tied=tied,
    )


def _buffers_hold_sums(workload: Workload, grid: Grid) -> bool:
    return buffers_hold_sums(workload.sends_sums, workload.presum, grid.sharding)


def _abridged_layout(
    workload: Workload, tensors: Sequence[Tensor], grid: Grid, kind: str
) -> tuple[Layout, list[int]]:
    """A layout in which one bucket stands for all of a tensor's full ones, and for how many."""
    replicas = grid.replicas
    cap = workload.bucket_bytes or default_bucket_bytes(MESSAGE_BYTES[kind], replicas)
    widened, full = _buffers_hold_sums(workload, grid), sends_copies(kind, replicas)
    stripe, abridged, counts = BLOCK * replicas, [], []
    for tensor in tensors:
        itemsize = wire_itemsize(tensor.dtype, widened=widened)
        capacity = max(min(cap, MAX_BUCKET_BYTES) // itemsize // stripe, 1) * stripe
        count, rest = divmod(tensor.size, capacity)
        abridged.append(replace(tensor, shape=(capacity + rest,)) if count > 1 else tensor)
        counts.append(max(count, 1))
    layout = plan_layout(abridged, replicas, cap, widened=widened, full=full)
    firsts = (bucket.segments[0] for bucket in layout.buckets)
    return layout, [1 if first.start else counts[first.tensor] for first in firsts]
