"""A rank's memory at its peak, and the fewest ranks that a workload fits on. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hpcshard.core.grid import Grid
from hpcshard.planning.cluster import MOST_DEVICES, Cluster, Machine
from hpcshard.planning.stages import Chunks, StageCost, cut, stages_of
from hpcshard.planning.workload import Workload
from hpcshard.sharding.bucketer import buffers_in_use

USABLE = 0.9
"""The share of a device that a plan may fill. The rest is for libraries and fragmentation."""

_POSTED_RECEIVES = 3


@dataclass(frozen=True)
class Memory:
    """A rank's bytes at its peak, by use."""

    weights: int
    gradient_sums: int
    optimizer: int
    """Masters and moments."""
    buffers: int
    """Buckets and messages under way, and the update's tables."""
    gradients: int
    """One layer's, until they are handed over."""
    activations: int
    start_up: int = 0
    """By how much the peak while the optimizer is built exceeds that of a step."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def memory_of(
    workload: Workload, stages: Sequence[StageCost], grid: Grid, kind: str
) -> tuple[Memory, ...]:
    """The memory of each stage, on devices of that kind."""
    memories, native = [], workload.reduction == "native"
    two_levels, rounds = workload.has_two_levels, workload.rounds(grid)
    for number, stage in enumerate(stages):
        counts = stage.buckets, stage.packed_buckets
        buckets = buffers_in_use(kind, grid, *counts, native=native, two_levels=two_levels)
        unsharded = stage.whole_sums * (workload.zero_stage == 1)
        receives = _POSTED_RECEIVES * sum(flow.bytes for flow in stage.p2p.values())
        in_step = Memory(
            weights=stage.weights,
            gradient_sums=stage.sums * (1 + grid.data * two_levels) + unsharded,
            optimizer=stage.state,
            buffers=stage.tables + buckets * stage.largest_bucket + receives,
            gradients=max(layer.bytes for chunk in stage.chunks for layer in chunk),
            activations=_activations(workload, stage.chunks, number, len(stages), rounds),
        )
        # Initial values stay on the host until they are copied. Zeros take no pages until used.
        at_start = 2 * stage.weights + stage.masters if kind == "cpu" else 0
        memories.append(replace(in_step, start_up=max(at_start - in_step.total, 0)))
    return tuple(memories)


def _activations(workload: Workload, chunks: Chunks, stage: int, stages: int, rounds: int) -> int:
    live = passes_in_flight(workload, stage, stages, rounds)
    saved = max(sum(layer.saved for layer in chunk) for chunk in chunks)
    if workload.recompute:  # A chunk's input is about as large as its first layer's output.
        return saved + live * max(chunk[0].output for chunk in chunks)
    return live * saved


def passes_in_flight(workload: Workload, stage: int, stages: int, rounds: int) -> int:
    """The most forward passes of a chunk that a stage keeps at once.

    This is what simulating the schedule gives, or a little more if it is interleaved and the
    microbatches are no multiple of the stages.
    """
    later = stages - 1 - stage
    if workload.schedule == "gpipe":
        return rounds
    if workload.schedule == "zero-bubble":
        return min(stages, rounds)
    ahead = later if workload.chunks == 1 else 2 * later + (workload.chunks - 1) * stages
    return min(ahead + 1, rounds * workload.chunks)


@dataclass(frozen=True)
class AllocationSize:
    ranks: int
    nodes: int
    pipeline: int


def smallest_allocation(
    workload: Workload, cluster: Cluster, pipeline: int | None = None
) -> AllocationSize | None:
    """The fewest ranks that fit, on any number of nodes like the cluster's largest, or None."""
    like = max((machine for machine in cluster.machines if machine.devices), key=_capacity)
    usable, kind = USABLE * _capacity(like)[0], like.devices[0].kind

    def fits(length: int, replicas: int) -> bool:
        sharding = math.gcd(replicas, len(like.devices))
        grid = Grid(replicas // sharding, sharding, length)
        stages = stages_of(workload, grid, kind)
        return max(memory.total for memory in memory_of(workload, stages, grid, kind)) <= usable

    # Laying out buckets takes time, so a lower bound picks the lengths that are worth it.
    candidates = []
    for length in [pipeline] if pipeline else range(1, workload.longest_pipeline + 1):
        if least := _fewest(_might_fit(workload, length, usable, kind), 1, MOST_DEVICES // length):
            candidates.append((least * length, length, least))
    best = None
    for _, length, least in sorted(candidates):
        most = (best.ranks - (length > best.pipeline) if best else MOST_DEVICES) // length
        if least <= most and (found := _fewest(partial(fits, length), least, most)):
            best = AllocationSize(found * length, -(-found * length // len(like.devices)), length)
    return best


def _capacity(machine: Machine) -> tuple[float, int]:
    return min(device.memory for device in machine.devices), len(machine.devices)


def _might_fit(workload: Workload, pipeline: int, limit: float, kind: str) -> Callable[[int], bool]:
    """A test of a number of replicas that leaves out padding, buffers and tied weights' copies."""
    parts, stages = cut(workload, pipeline), []
    for number in range(pipeline):
        mine = parts[number::pipeline]
        chunks = tuple(workload.layers[part.start : part.stop] for part in mine)
        sizes = [workload.layer_sizes[index] for part in mine for index in part]
        weights = sum(size.weights for size in sizes)
        if kind == "cpu" and 2 * weights > limit:
            return lambda _: False
        whole = weights + sum(size.sums for size in sizes) * (workload.zero_stage == 1)
        whole += max(layer.bytes for chunk in chunks for layer in chunk)
        stages.append((number, chunks, whole, sum(size.sums + size.state for size in sizes)))
    count = workload.microbatches
    return lambda replicas: all(
        whole
        + split / replicas
        + _activations(workload, chunks, number, pipeline, -(-count // replicas))
        <= limit
        for number, chunks, whole, split in stages
    )


def _fewest(fits: Callable[[int], bool], least: int, most: int) -> int | None:
    """The least number that fits, searched upwards: more replicas also mean larger buckets."""
    too_few, enough, stride = least - 1, least, 1
    while not fits(enough):
        if enough >= most:
            return None
        too_few, enough, stride = enough, min(enough + stride, most), 2 * stride
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
    return enough
