"""What a step costs on a mesh: its time, and the bytes and messages that each rank sends. Pure.

A rank sends its messages one after another, each at its link's speed, and hides none of them
behind computation. The slowest rank sets the pace.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcshard.comm.routes import PEERS_AT_ONCE
from hpcshard.core.dtypes import HostArray, is_half
from hpcshard.core.grid import Grid
from hpcshard.planning.fabric import Fabric
from hpcshard.planning.stages import Flow, StageCost
from hpcshard.planning.workload import Workload

EFFICIENCY = 0.5
"""The share of a device's stated speed that a model reaches."""

POSTING_SECONDS = 6e-6
"""What Python takes to post and complete a send and a receive, or to call a collective."""


@dataclass(frozen=True)
class StepTime:
    """The seconds of a step, by phase."""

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


class TimeModel:
    """The time of a step on one mesh, for many orders of the devices at once.

    An order gives the device at each position. Arrays have the axes order, stage and replica.
    """

    def __init__(
        self, workload: Workload, grid: Grid, stages: Sequence[StageCost], fabric: Fabric
    ) -> None:
        self._workload, self._grid, self._stages, self._fabric = workload, grid, stages, fabric
        self._rounds = workload.rounds(grid)
        self._is_busy = workload.assignment(grid).firsts() < workload.microbatches

    def of(self, order: HostArray) -> StepTime:
        each_round, once = self._phases(order[None])
        per_round, per_step = sum(each_round.values()), sum(once.values())
        slowest, last = np.argmax(per_round), np.argmax(per_step)
        seconds = dict.fromkeys(each_round | once, 0.0)
        for phases, rank, times in ((each_round, slowest, self._rounds), (once, last, 1)):
            for name, values in phases.items():
                seconds[name] += times * float(values.flat[rank])
        return StepTime(bubble=float(self._bubble(np.max(per_round, axis=2))[0]), **seconds)

    def totals(self, orders: HostArray) -> tuple[HostArray, HostArray]:
        """For each order: the step's time, and the time that all ranks together are busy."""
        per_round, per_step = (np.sum(list(p.values()), axis=0) for p in self._phases(orders))
        paces = per_round.max(axis=2)
        step = self._rounds * paces.max(axis=1) + self._bubble(paces) + per_step.max(axis=(1, 2))
        return step, (self._rounds * per_round + per_step).sum(axis=(1, 2))

    def _bubble(self, paces: HostArray) -> HostArray:
        """The time that the slowest stage waits while the others fill and drain the pipeline."""
        count = self._grid.pipeline
        others: HostArray = (paces.sum(axis=1) - paces.max(axis=1)) / max(count - 1, 1)
        return others * bubble_length(self._workload, count, self._rounds)

    def _phases(self, orders: HostArray) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """Each rank's seconds: those that every round takes, and those that come once a step."""
        workload, grid, stages, fabric = self._workload, self._grid, self._stages, self._fabric
        devices = orders.reshape(-1, grid.pipeline, grid.replicas)
        shaped = devices.reshape(-1, grid.pipeline, grid.data, grid.sharding)
        levels = (
            fabric.to_all(shaped).reshape(2, *devices.shape),
            fabric.to_all(shaped.swapaxes(2, 3)).swapaxes(3, 4).reshape(2, *devices.shape),
        )
        bandwidth = fabric.memory_bandwidth[devices]
        # Summing reads every term, and reads and writes the sums.
        summing = _column([s.whole_sums + 2 * s.sums for s in stages]) / bandwidth
        if workload.reduction == "native":
            reduce = self._in_two_levels(levels, [Flow(s.sums, s.buckets) for s in stages])
        elif workload.has_two_levels:
            within = self._direct(levels[0], [s.reduced for s in stages], grid.sharding, grid.data)
            reduce = within + self._headers(fabric.to_all(devices))
        else:
            to_all = fabric.to_all(devices)
            reduce = self._direct(to_all, [s.reduced for s in stages], grid.replicas, 1)
            reduce += self._headers(to_all)
        each_round = {
            "compute": self._compute(devices),
            "reduce": summing + reduce if workload.zero_stage == 2 else 2 * summing,
            "transfer": self._between_stages(devices, [stage.p2p for stage in stages]),
        }
        once = {
            "transfer": self._between_stages(devices, [stage.tied for stage in stages]),
            "update": _column([s.sums + 2 * (s.state + s.gathered.bytes) for s in stages])
            / bandwidth,
            "gather": self._in_two_levels(levels, [stage.gathered for stage in stages]),
        }
        once["reduce"] = (summing + reduce) * (workload.zero_stage == 1)
        if workload.has_two_levels:
            across = self._direct(levels[1], [s.summed for s in stages], grid.data, 1)
            adding = _column([(grid.data + 2) * s.sums for s in stages]) / bandwidth
            once["reduce"] += workload.parts(grid) * (across + adding)
        return each_round, once

    def _compute(self, devices: HostArray) -> HostArray:
        workload, fabric = self._workload, self._fabric
        speed = fabric.half_flops if is_half(workload.dtype) else fabric.flops
        reached = speed[devices] * EFFICIENCY / (2 if workload.dtype == "float64" else 1)
        passes = 3 + workload.recompute  # The backward pass is worth two forward passes.
        seconds: HostArray = _column([passes * s.flops for s in self._stages]) / reached
        seconds *= self._is_busy
        return seconds

    def _direct(
        self,
        to_all: HostArray,
        buckets: Sequence[Counter[tuple[int, int]]],
        ranks: int,
        slices: int,
    ) -> HostArray:
        """An ordered reduce-scatter in which each peer gets so many `slices` of a bucket.

        Peers are served in waves, whose latencies pass together.
        """
        sizes = [sum(size * count for (size, _), count in stage.items()) for stage in buckets]
        peers = ranks - 1
        waiting = math.ceil(peers / PEERS_AT_ONCE) * to_all[1] / max(peers, 1)
        waiting = _column([stage.total() for stage in buckets]) * (
            waiting + peers * POSTING_SECONDS
        )
        seconds: HostArray = _column(sizes) * slices / self._grid.replicas * to_all[0] + waiting
        return seconds

    def _headers(self, to_all: HostArray) -> HostArray:
        """Those that open a microbatch's rounds, among all replicas."""
        replicas = self._grid.replicas
        latency: HostArray = to_all[1] / max(replicas - 1, 1)
        return math.log2(replicas) * latency * self._workload.chunks

    def _in_two_levels(self, levels: Sequence[HostArray], slices: Sequence[Flow]) -> HostArray:
        """A collective on each axis, with a turn for each peer, as MPI takes for long messages."""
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


def bubble_length(workload: Workload, stages: int, rounds: int) -> float:
    """The bubble, in units of the time that a stage takes over one microbatch.

    This is what simulating the schedule gives, or a little more if it is interleaved and the
    microbatches are no multiple of the stages.
    """
    if workload.schedule == "zero-bubble":
        return (stages - 1 + max(stages - rounds, 0)) / 3
    # Chunks take turns at groups of `stages` microbatches, and a short last group keeps its gaps.
    gaps = -rounds % stages * (workload.chunks - 1)
    return (stages - 1 + gaps) / workload.chunks


def sent_by(
    workload: Workload, grid: Grid, stages: Sequence[StageCost], position: int
) -> HostArray:
    """What one rank sends in a step to each position: a row of bytes, and one of messages.

    A collective counts as each rank sending its peers their parts. Whatever algorithm MPI picks,
    as many bytes leave the rank. Empty messages and the microbatches' headers are left out.
    """
    number, replica = divmod(position, grid.replicas)
    stage, (data_index, shard_index) = stages[number], divmod(replica, grid.sharding)
    microbatches = workload.assignment(grid).count(replica, workload.microbatches)
    # Floats hold these counts exactly, and cannot overflow as integers could.
    sent = np.zeros((2, grid.pipeline, grid.data, grid.sharding))

    def in_two_levels(slices: Flow, times: int) -> None:
        """The data group deals in single slices, and the sharding group in a data group's."""
        single = np.array([[slices.bytes], [slices.messages]], float) * times
        sent[:, number, :, shard_index] += single
        sent[:, number, data_index, :] += single * [[grid.data], [1]]

    times = microbatches if workload.zero_stage == 2 else min(microbatches, 1)
    if workload.reduction == "native":
        times = workload.rounds(grid) if workload.zero_stage == 2 else 1
        in_two_levels(Flow(stage.sums, stage.buckets), times)
    elif workload.has_two_levels:
        wider = tuple(((size, width * grid.data), n) for (size, width), n in stage.reduced.items())
        sent[:, number, data_index] += times * _to_owners(wider, grid.sharding)
        by_slice = _to_owners(tuple(stage.summed.items()), grid.replicas)
        own = by_slice.reshape(2, grid.sharding, grid.data)[:, shard_index]
        sent[:, number, :, shard_index] += workload.parts(grid, data_index) * own
    else:
        by_slice = _to_owners(tuple(stage.reduced.items()), grid.replicas)
        sent[:, number] += times * by_slice.reshape(2, grid.sharding, grid.data).swapaxes(1, 2)
    in_two_levels(stage.gathered, 1)
    mine, rounds = sent[:, :, data_index, shard_index], workload.rounds(grid)
    for peer, flow in stage.p2p.items():
        blanks = flow.messages * (rounds - microbatches)  # A turn with no microbatch sends a byte.
        mine[:, peer] += float(flow.bytes) * microbatches + blanks, float(flow.messages) * rounds
    for peer, flow in stage.tied.items():
        mine[:, peer] += flow.bytes, flow.messages
    mine[:, number] = 0
    return sent.reshape(2, -1)


@functools.lru_cache(maxsize=256)  # Most stages are alike, in many meshes.
def _to_owners(reduced: tuple[tuple[tuple[int, int], int], ...], replicas: int) -> HostArray:
    """What one microbatch sends to the owner of each slice. Padding at the end does not travel."""
    sent = np.zeros((2, replicas))
    for (travelling, width), count in reduced:
        sizes = np.clip(travelling - width * np.arange(replicas), 0, width)
        sent += float(count) * np.array([sizes, sizes > 0])
    return sent
