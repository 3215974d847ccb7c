"""The mesh: a job's ranks arranged into data, sharding and pipeline groups.

A placement only orders the private communicators. `Mesh.rank` stays the launcher's number, so that
messages, hang reports and GPU binding name the same process wherever it is placed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpcshard.comm.abort import abort_job_on_failure
from hpcshard.comm.group import Group
from hpcshard.comm.roll_call import RollCall
from hpcshard.comm.routes import Teams
from hpcshard.comm.runtime import bind_gpu_before_mpi, mpi, world
from hpcshard.core.checks import one_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid
from hpcshard.device.select import bind_device

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from hpcshard.device.interface import Device


@dataclass(frozen=True)
class Groups:
    """The library's side of a mesh: private communicators that users never send on."""

    grid: Grid
    everyone: Group
    """All ranks, by grid position. Its rank 0 is `Mesh.rank` 0."""
    replicas: Group
    """The ranks of this stage. Its rank is the replica's number."""
    data: Group
    sharding: Group
    pipeline: Group
    """The stages of this replica. Its rank is the stage's number."""
    teams: Teams
    """The replicas by sharding group or, if only one axis holds them, by node."""
    device: Device | None
    """The device that the user asked for. If None, the parameters decide."""
    replicas_roll: RollCall
    stages_roll: RollCall
    choice: Mapping[str, object] | None
    """If the mesh was chosen automatically: what was chosen, for the run folder."""

    def meet(self, call: str) -> None:
        """Open a public collective: raises on every rank unless all have reached `call`."""
        self.replicas_roll.attend(call)
        self.stages_roll.attend(call)


@dataclass(frozen=True)
class Members:
    """The ranks of a mesh that has no shape yet, each bound to its device."""

    group: Group
    """In the launcher's order."""
    local_rank: int
    node: int
    """The lowest rank on this rank's node."""
    device: Device | None


def assemble(comm: Intracomm | None, device: str | None) -> Members:
    """Collective."""
    if device == "cuda":
        bind_gpu_before_mpi()
    if mpi().COMM_WORLD.size > 1:
        abort_job_on_failure()
    comm = _checked(comm)
    group = Group(comm.Dup(), comm.rank)
    local_rank, node = _place_on_node(group)
    with group.failing_together():
        one_of("device", device, (None, "cpu", "cuda"))
    group.require_same("the mesh", {"device": device})
    with group.failing_together():
        bound = bind_device(device, local_rank) if device else None
    return Members(group, local_rank, node, bound)


class Mesh:
    """Splits a job's ranks into data x sharding x pipeline. Collective.

    The axis left unset takes the remaining ranks; sharding does if both are unset.
    `device="cuda"` binds this rank's GPU and then starts MPI, so create the mesh before any GPU
    array and before importing mpi4py.MPI.

    Sharding groups are kept within nodes where they fit. The order of a given `comm` is kept.
    `data`, `sharding` and `pipeline` are mpi4py communicators for your own messages.
    """

    def __init__(
        self,
        *,
        data: int | None = None,
        pipeline: int = 1,
        sharding: int | None = None,
        device: str | None = None,
        comm: Intracomm | None = None,
    ) -> None:
        members = assemble(comm, device)
        group = members.group
        with group.failing_together():
            grid = Grid.fit(group.size, data=data, sharding=sharding, pipeline=pipeline)
        group.require_same("the mesh", vars(grid))
        # Ordering by node keeps sharding groups within nodes under a cyclic distribution too.
        # With one group there is nothing to gain, and scripts may deal their work by rank.
        keeps_order = comm is not None or group.size in (grid.data, grid.sharding)
        self._arrange(members, grid, group.rank if keeps_order else members.node, None)

    def _arrange(
        self, members: Members, grid: Grid, key: int, choice: Mapping[str, object] | None
    ) -> None:
        """Ranks take the grid's positions in the order of `key`, and then of their numbers."""
        self.rank: int = members.group.rank
        self.size: int = members.group.size
        self.local_rank: int = members.local_rank
        everyone = members.group.split(0, key)
        members.group.comm.Free()

        stage, replica = divmod(everyone.rank, grid.replicas)
        data_index, shard_index = divmod(replica, grid.sharding)
        replicas = everyone.split(stage, replica)
        stages = everyone.split(replica, stage)
        self._groups = Groups(
            grid=grid,
            everyone=everyone,
            replicas=replicas,
            data=replicas.split(shard_index, data_index),
            sharding=replicas.split(data_index, shard_index),
            pipeline=stages,
            teams=_teams(grid, replicas.allgather(members.node)),
            device=members.device,
            replicas_roll=RollCall(replicas),
            stages_roll=RollCall(stages),
            choice=choice,
        )
        self.data: Intracomm = self._groups.data.comm.Dup()
        self.sharding: Intracomm = self._groups.sharding.comm.Dup()
        self.pipeline: Intracomm = self._groups.pipeline.comm.Dup()

    def __repr__(self) -> str:
        grid = self._groups.grid
        return f"Mesh(data={grid.data}, sharding={grid.sharding}, pipeline={grid.pipeline})"


def placed_mesh(
    members: Members, grid: Grid, order: Sequence[int], choice: Mapping[str, object]
) -> Mesh:
    """The mesh in which rank `order[p]` has position p. Collective."""
    assert order[0] == 0, "users count on rank 0 being the one whose extra and metrics are kept"
    mesh = Mesh.__new__(Mesh)
    mesh._arrange(members, grid, order.index(members.group.rank), choice)
    return mesh


def groups_of(mesh: Mesh) -> Groups:
    if not isinstance(mesh, Mesh):
        raise HpcshardError(f"mesh must be an hpcshard.Mesh, not {type(mesh).__name__}")
    return mesh._groups


def _checked(comm: Intracomm | None) -> Intracomm:
    if comm is None:
        return world()
    is_intracomm = isinstance(comm, mpi().Intracomm)
    if not is_intracomm or not comm:
        raise HpcshardError(f"comm must be a live mpi4py intracommunicator, not {comm!r}")
    if comm != mpi().COMM_SELF:
        world()  # A copy or a part of a world of one is no better.
    return comm


def _teams(grid: Grid, nodes: Sequence[int]) -> Teams:
    """`nodes` has each replica's."""
    has_both_axes = grid.data > 1 and grid.sharding > 1
    teams: dict[int, list[int]] = {}
    for replica, node in enumerate(nodes):
        teams.setdefault(replica // grid.sharding if has_both_axes else node, []).append(replica)
    return list(teams.values())


def _place_on_node(group: Group) -> tuple[int, int]:
    """This rank's number on its node, and the lowest rank on that node."""
    node = group.comm.Split_type(mpi().COMM_TYPE_SHARED, group.rank)
    place = node.rank, node.bcast(group.rank)
    node.Free()
    return place
