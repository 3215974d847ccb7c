"""Costs every mesh of an allocation, and ranks them. Pure."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from rich.filesize import decimal

from hpcshard.core.checks import counted, whole_number
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid
from hpcshard.planning.cluster import MOST_DEVICES, Cluster
from hpcshard.planning.fabric import Fabric
from hpcshard.planning.memory import USABLE, Memory, memory_of, smallest_allocation
from hpcshard.planning.placement import PlacementSearch
from hpcshard.planning.stages import StageCost, stages_of
from hpcshard.planning.step_cost import StepTime, TimeModel, sent_by
from hpcshard.planning.workload import Workload

_TIE = 0.01
"""Step times this close are beyond the model's power to tell apart."""


@dataclass(frozen=True)
class Traffic:
    """What one rank sends in a step."""

    bytes: int
    messages: int
    network_bytes: int
    """The part that leaves its node."""


@dataclass(frozen=True)
class MeshPlan:
    """One mesh, its placement, and what it is predicted to cost."""

    grid: Grid
    order: tuple[int, ...] = field(repr=False)
    """The global id of the device at each position of the grid."""
    memory: Memory
    """Of the rank whose device is fullest."""
    usable: float
    """The bytes that this rank may use."""
    time: StepTime
    traffic: Traffic
    """Of the first replica, on the stage where that sends most."""
    shards_within_nodes: bool

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.usable


def rank_meshes(
    workload: Workload,
    cluster: Cluster,
    ranks: int | None = None,
    *,
    data: int | None = None,
    sharding: int | None = None,
    pipeline: int | None = None,
    keep_first: bool = False,
) -> list[MeshPlan]:
    """All meshes, best first. Given axes stay, and with `keep_first` so does the first device."""
    ranks = len(cluster.devices) if ranks is None else whole_number("ranks", ranks)
    _require_devices(cluster, ranks)
    planner = _Planner(workload, cluster, keep_first)
    grids = _grids(workload, ranks, {"data": data, "sharding": sharding, "pipeline": pipeline})
    placed = {grid: planner.search(grid).best() for grid in grids}
    best, *others = _ranked([planner.plan(grid, order) for grid, order in placed.items()])
    improved = planner.search(best.grid).improved(placed[best.grid])
    return [planner.plan(best.grid, improved), *others]


def best_plan(
    workload: Workload, cluster: Cluster, *, pipeline: int | None = None, keep_first: bool = False
) -> MeshPlan:
    """The best mesh of all the cluster's devices. Raises if none fits."""
    best = rank_meshes(workload, cluster, pipeline=pipeline, keep_first=keep_first)[0]
    if not best.fits:
        raise out_of_memory(workload, cluster, best, pipeline)
    return best


def _require_devices(cluster: Cluster, ranks: int) -> None:
    if ranks > (devices := len(cluster.devices)):
        each = max(len(machine.devices) for machine in cluster.machines)
        raise HpcshardError(
            f"{ranks} ranks need {ranks} devices, but the cluster has {devices}, which is "
            f"{ranks - devices} short. Add {counted(-((devices - ranks) // each), 'node')} of "
            f"{counted(each, 'device')}, or ask for at most {counted(devices, 'rank')}"
        )


def out_of_memory(
    workload: Workload, cluster: Cluster, smallest: MeshPlan, pipeline: int | None
) -> HpcshardError:
    grid, needed, usable = smallest.grid, smallest.memory.total, smallest.usable
    if least := smallest_allocation(workload, cluster, pipeline):
        remedy = (
            f"The smallest allocation that would do is {counted(least.ranks, 'rank')} on "
            f"{counted(least.nodes, 'node')}, with pipeline={least.pipeline}"
        )
    else:
        remedy = (
            f"No allocation of up to {MOST_DEVICES} such devices would do: it takes more pipeline "
            "stages, smaller microbatches, or devices with more memory"
        )
    if grid.pipeline > 1 and not workload.recompute and smallest.memory.activations > needed / 4:
        spared = decimal(smallest.memory.activations)
        remedy += f". Recomputing would spare most of the {spared} of activations"
    return HpcshardError(
        f"the model fits on no mesh of {counted(grid.size, 'rank')}. The leanest, with "
        f"pipeline={grid.pipeline}, needs {decimal(needed)} on a rank that can use "
        f"{decimal(int(usable))}, which is {decimal(int(needed - usable))} short. {remedy}"
    )


class _Planner:
    """Costs meshes on one cluster. Those that differ only in data x sharding share the work."""

    def __init__(self, workload: Workload, cluster: Cluster, keep_first: bool) -> None:
        self._workload, self._fabric, self._keep_first = workload, Fabric(cluster), keep_first
        self._ids = np.array([device.global_id for device in cluster.devices])
        self._stages = functools.cache(lambda grid: stages_of(workload, grid, self._fabric.kind))

    def search(self, grid: Grid) -> PlacementSearch:
        stages, memories = self._cost(grid)
        needs = np.repeat([float(memory.total) for memory in memories], grid.replicas)
        time_model = TimeModel(self._workload, grid, stages, self._fabric)
        return PlacementSearch(grid, self._fabric, time_model, needs, self._keep_first)

    def plan(self, grid: Grid, order: HostArray) -> MeshPlan:
        stages, memories = self._cost(grid)
        search, nodes = self.search(grid), self._fabric.node[order]
        usable = USABLE * self._fabric.memory[order]
        fullest = int(np.argmax(search.needs - usable))
        traffic = []
        for first in range(0, grid.size, grid.replicas):
            sizes, messages = sent_by(self._workload, grid, stages, first)
            remote = sizes[nodes != nodes[first]]
            traffic.append(Traffic(int(sizes.sum()), int(messages.sum()), int(remote.sum())))
        return MeshPlan(
            grid=grid,
            order=tuple(self._ids[order].tolist()),
            memory=memories[fullest // grid.replicas],
            usable=float(usable[fullest]),
            time=search.time_model.of(order),
            traffic=max(traffic, key=lambda sent: (sent.bytes, sent.network_bytes)),
            shards_within_nodes=not np.ptp(nodes.reshape(-1, grid.sharding), axis=1).any(),
        )

    def _cost(self, grid: Grid) -> tuple[Sequence[StageCost], Sequence[Memory]]:
        is_flat = self._workload.presum is None or grid.sharding > 1  # Buckets are then the same.
        stages = self._stages(Grid(1, grid.replicas, grid.pipeline) if is_flat else grid)
        return stages, memory_of(self._workload, stages, grid, self._fabric.kind)


def _grids(workload: Workload, ranks: int, axes: Mapping[str, int | None]) -> list[Grid]:
    given = {name: whole_number(name, size) for name, size in axes.items() if size is not None}
    divisors = [length for length in range(1, ranks + 1) if ranks % length == 0]
    every = (
        Grid(ranks // (stages * shards), shards, stages)
        for stages in divisors
        for shards in divisors
        if stages <= workload.longest_pipeline and ranks % (stages * shards) == 0
    )
    grids = [grid for grid in every if given.items() <= vars(grid).items()]
    if not grids:
        asked = "".join(f" with {name}={length}" for name, length in given.items())
        raise HpcshardError(
            f"no mesh{asked} has {counted(ranks, 'rank')}. The axes must multiply to that, and "
            f"{counted(len(workload.layers), 'layer')} make at most "
            f"{counted(workload.longest_pipeline, 'stage')} of {counted(workload.chunks, 'chunk')}"
        )
    return grids


def _ranked(plans: Sequence[MeshPlan]) -> list[MeshPlan]:
    """Of those about as fast as the fastest, the simplest. Those that do not fit come last."""

    def simplicity(plan: MeshPlan) -> tuple[int, bool, int]:
        grid = plan.grid
        return grid.pipeline, not (plan.shards_within_nodes and grid.sharding > 1), grid.data

    seconds = {plan.grid: plan.time.total for plan in plans}
    waiting = sorted((plan for plan in plans if plan.fits), key=lambda plan: seconds[plan.grid])
    ranked = []
    while waiting:
        limit = seconds[waiting[0].grid] * (1 + _TIE)
        ranked.append(min((p for p in waiting if seconds[p.grid] <= limit), key=simplicity))
        waiting.remove(ranked[-1])
    too_large = (plan for plan in plans if not plan.fits)
    return ranked + sorted(too_large, key=lambda p: (p.memory.total - p.usable, seconds[p.grid]))
