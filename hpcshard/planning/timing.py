"""The time of a step, for many placements at once. Pure.

A rank sends its messages one after another, each at its link's speed, and hides none of them
behind computation. The slowest rank sets the pace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcshard.comm.routes import PEERS_AT_ONCE
from hpcshard.core.dtypes import HostArray, is_half
from hpcshard.core.grid import Grid
from hpcshard.planning.fabric import Fabric
from hpcshard.planning.job import Job
from hpcshard.planning.schedule_costs import idle_turns
from hpcshard.planning.stages import Flow, Stage

EFFICIENCY = 0.5
"""The share of a device's stated speed that a model reaches."""

POSTING_SECONDS = 6e-6
"""What Python takes to post and complete a send and a receive, or to call a collective."""


@dataclass(frozen=True)
class Time:
    """In seconds a step."""

    compute: float
    reduce: float
    transfer: float
    """Between stages."""
    bubble: float
    update: float
    gather: float

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


class Timing:
    """An order gives the index of the device at each position of the grid.

    Arrays have the axes order, stage and replica.
    """

    def __init__(self, job: Job, grid: Grid, stages: Sequence[Stage], fabric: Fabric) -> None:
        self._job, self._grid, self._stages, self._fabric = job, grid, stages, fabric
        self._rounds = job.rounds(grid.replicas)

    def of(self, order: HostArray) -> Time:
        each_round, once = self._phases(order[None])
        per_round, per_step = sum(each_round.values()), sum(once.values())
        slowest, last = np.argmax(per_round), np.argmax(per_step)
        seconds = dict.fromkeys(each_round | once, 0.0)
        for phases, rank, times in ((each_round, slowest, self._rounds), (once, last, 1)):
            for name, values in phases.items():
                seconds[name] += times * float(values.flat[rank])
        return Time(bubble=float(self._bubble(np.max(per_round, axis=2))[0]), **seconds)

    def totals(self, orders: HostArray) -> tuple[HostArray, HostArray]:
        """For each order: the step's time, and the time that all ranks together are busy."""
        per_round, per_step = (np.sum(list(p.values()), axis=0) for p in self._phases(orders))
        paces = per_round.max(axis=2)
        step = self._rounds * paces.max(axis=1) + self._bubble(paces) + per_step.max(axis=(1, 2))
        return step, (self._rounds * per_round + per_step).sum(axis=(1, 2))

    def _bubble(self, paces: HostArray) -> HostArray:
        """The slowest stage waits while the others fill and drain the pipeline."""
        count = self._grid.pipeline
        others: HostArray = (paces.sum(axis=1) - paces.max(axis=1)) / max(count - 1, 1)
        return others * idle_turns(self._job, count, self._rounds)

    def _phases(self, orders: HostArray) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """Each rank's seconds: those that every round takes, and those that come once a step."""
        job, grid, stages, fabric = self._job, self._grid, self._stages, self._fabric
        devices = orders.reshape(-1, grid.pipeline, grid.replicas)
        shaped = devices.reshape(-1, grid.pipeline, grid.data, grid.sharding)
        levels = (
            fabric.to_all(shaped).reshape(2, *devices.shape),
            fabric.to_all(shaped.swapaxes(2, 3)).swapaxes(3, 4).reshape(2, *devices.shape),
        )
        bandwidth = fabric.memory_bandwidth[devices]
        # Summing reads every term, and reads and writes the sums.
        summing = _column([s.whole_sums + 2 * s.sums for s in stages]) / bandwidth
        if job.reduction == "native":
            reduce = self._in_two_levels(levels, [Flow(s.sums, s.buckets) for s in stages])
        else:
            reduce = self._direct(fabric.to_all(devices))
        each_round = {
            "compute": self._compute(devices),
            "reduce": summing + reduce if job.stage == 2 else 2 * summing,
            "transfer": self._between_stages(devices, [stage.handed_on for stage in stages]),
        }
        once = {
            "transfer": self._between_stages(devices, [stage.tied for stage in stages]),
            "update": _column([s.sums + 2 * (s.state + s.gathered.bytes) for s in stages])
            / bandwidth,
            "gather": self._in_two_levels(levels, [stage.gathered for stage in stages]),
        }
        return each_round, once if job.stage == 2 else once | {"reduce": summing + reduce}

    def _compute(self, devices: HostArray) -> HostArray:
        job, fabric = self._job, self._fabric
        speed = fabric.half_flops if is_half(job.dtype) else fabric.flops
        reached = speed[devices] * EFFICIENCY / (2 if job.dtype == "float64" else 1)
        passes = 3 + job.recompute  # The backward pass is worth two forward passes.
        is_busy = np.arange(self._grid.replicas) < job.microbatches
        seconds: HostArray = _column([passes * s.flops for s in self._stages]) / reached * is_busy
        return seconds

    def _direct(self, to_all: HostArray) -> HostArray:
        """Peers are served in waves, and a wave's latencies pass together."""
        replicas, stages = self._grid.replicas, self._stages
        peers = replicas - 1
        sizes = [sum(size * count for (size, _), count in s.reduced.items()) for s in stages]
        buckets, latency = _column([s.buckets for s in stages]), to_all[1] / max(peers, 1)
        opening = math.log2(replicas) * latency * self._job.chunks
        waves = math.ceil(peers / PEERS_AT_ONCE)
        waiting = buckets * (waves * latency + peers * POSTING_SECONDS) + opening
        seconds: HostArray = _column(sizes) / replicas * to_all[0] + waiting
        return seconds

    def _in_two_levels(self, levels: Sequence[HostArray], slices: Sequence[Flow]) -> HostArray:
        """A collective takes a turn for each peer, as MPI's algorithms for long messages do."""
        grid, (sharding, data) = self._grid, levels
        calls = ((grid.sharding > 1) + (grid.data > 1)) * POSTING_SECONDS
        sending = _column([flow.bytes for flow in slices]) * (grid.data * sharding[0] + data[0])
        waiting = _column([flow.messages for flow in slices]) * (sharding[1] + data[1] + calls)
        seconds: HostArray = sending + waiting
        return seconds

    def _between_stages(self, devices: HostArray, flows: Sequence[dict[int, Flow]]) -> HostArray:
        seconds = np.zeros(devices.shape)
        hops = [(a, b, flow) for a, peers in enumerate(flows) for b, flow in peers.items()]
        if hops:
            sources, targets, sent = map(list, zip(*hops, strict=True))
            per_byte, latency = self._fabric.between(devices[:, sources], devices[:, targets])
            sending = _column([flow.bytes for flow in sent]) * per_byte
            waiting = _column([flow.messages for flow in sent]) * (latency + POSTING_SECONDS)
            np.add.at(seconds.swapaxes(0, 1), sources, (sending + waiting).swapaxes(0, 1))
        return seconds


def _column(by_stage: Sequence[float]) -> HostArray:
    return np.array(by_stage, float)[:, None]
