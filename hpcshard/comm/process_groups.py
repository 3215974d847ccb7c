"""The library's side of a mesh: private communicators that users never send on."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from hpcshard.comm.consensus import CollectiveCheck, Group
from hpcshard.comm.routes import Teams
from hpcshard.core.grid import Grid
from hpcshard.device.interface import Device


@dataclass(frozen=True)
class ProcessGroups:
    """A rank's group along each axis of a mesh."""

    grid: Grid
    presum: int | None
    """The microbatches in a part of the two-level sum, if that is used."""
    world: Group
    """All ranks, by grid position. Its rank 0 is `Mesh.rank` 0."""
    replicas: Group
    """The ranks of this stage. Its rank is the replica's number."""
    data: Group
    sharding: Group
    pipeline: Group
    """The stages of this replica. Its rank is the stage's number."""
    teams: Teams
    """The replicas by sharding group or, if only one axis holds them, by node."""
    nodes: int
    """How many this stage lies on."""
    device: Device | None
    """The device that the user asked for. If None, the parameters decide."""
    choice: Mapping[str, object] | None
    """If the mesh was chosen automatically: what was chosen, for the run folder."""
    replicas_check: CollectiveCheck
    stages_check: CollectiveCheck
    reducers: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    """Those of the mesh's optimizers, by numbers from `serials`. Each may serve another's round."""
    serials: Iterator[int] = field(default_factory=itertools.count)
    engines: WeakSet[Any] = field(default_factory=WeakSet)
    audits: list[Any] = field(default_factory=list)
    """That of the step under way, if it has one. It covers all the mesh's optimizers."""
    auditors: list[Any] = field(default_factory=list)
    """Those of the open runs that have audits."""

    def check_same_collective(self, call: str) -> None:
        """Open a public collective: raises on every rank unless all have reached `call`."""
        self.replicas_check.require(call)
        self.stages_check.require(call)

    def mark_interrupted(self) -> None:
        """Peers wait for messages that will not come, so the job must end whatever is caught."""
        self.replicas_check.suspend()
        self.stages_check.suspend()


def split_along_axes(
    world: Group,
    grid: Grid,
    presum: int | None,
    node: int,
    device: Device | None,
    choice: Mapping[str, object] | None,
) -> ProcessGroups:
    """`world` is in the order of the grid, and `node` names this rank's. Collective."""
    stage, replica = divmod(world.rank, grid.replicas)
    data_index, shard_index = divmod(replica, grid.sharding)
    replicas, stages = world.split(stage, replica), world.split(replica, stage)
    nodes = replicas.allgather(node)
    return ProcessGroups(
        grid=grid,
        presum=presum,
        world=world,
        replicas=replicas,
        data=replicas.split(shard_index, data_index),
        sharding=replicas.split(data_index, shard_index),
        pipeline=stages,
        teams=_teams(grid, nodes),
        nodes=len(set(nodes)),
        device=device,
        choice=choice,
        replicas_check=CollectiveCheck(replicas),
        stages_check=CollectiveCheck(stages),
    )


def _teams(grid: Grid, nodes: Sequence[int]) -> Teams:
    """`nodes` has each replica's."""
    has_both_axes = grid.data > 1 and grid.sharding > 1
    teams: dict[int, list[int]] = {}
    for replica, node in enumerate(nodes):
        teams.setdefault(replica // grid.sharding if has_both_axes else node, []).append(replica)
    return list(teams.values())
