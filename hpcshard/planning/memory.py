"""A rank's memory at its peak. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpcshard.planning.job import Job, Layer
from hpcshard.planning.schedule_costs import live_passes
from hpcshard.planning.stages import Stage
from hpcshard.sharding.bucketer import buffers_in_use

USABLE = 0.9
"""The share of a device that a plan may fill. The rest is for libraries and fragmentation."""

_POSTED_RECEIVES = 3


@dataclass(frozen=True)
class Memory:
    """In bytes."""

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


def memory_of(job: Job, stages: Sequence[Stage], replicas: int, kind: str) -> tuple[Memory, ...]:
    """For each stage, on devices of that kind."""
    memories = []
    for number, stage in enumerate(stages):
        under_way = _bucket_buffers(job, stage, replicas, kind) + _link_buffers(stage)
        in_step = Memory(
            weights=stage.weights,
            gradient_sums=stage.sums + (stage.whole_sums if job.stage == 1 else 0),
            optimizer=stage.state,
            buffers=stage.tables + under_way,
            gradients=max(layer.bytes for chunk in stage.chunks for layer in chunk),
            activations=activations(job, stage.chunks, number, len(stages), replicas),
        )
        # Initial values stay on the host until they are copied. Zeros take no pages until used.
        at_start = 2 * stage.weights + stage.masters if kind == "cpu" else 0
        memories.append(replace(in_step, start_up=max(at_start - in_step.total, 0)))
    return tuple(memories)


def _bucket_buffers(job: Job, stage: Stage, replicas: int, kind: str) -> int:
    native = job.reduction == "native"
    count = buffers_in_use(kind, replicas, stage.buckets, stage.packed_buckets, native=native)
    return count * stage.largest_bucket


def _link_buffers(stage: Stage) -> int:
    return _POSTED_RECEIVES * sum(flow.bytes for flow in stage.handed_on.values())


def activations(
    job: Job, chunks: Sequence[Sequence[Layer]], stage: int, pipeline: int, replicas: int
) -> int:
    live = live_passes(job, stage, pipeline, job.rounds(replicas))
    saved = max(sum(layer.saved for layer in chunk) for chunk in chunks)
    if job.recompute:  # A chunk's input is about as large as its first layer's output.
        return saved + live * max(chunk[0].output for chunk in chunks)
    return live * saved
