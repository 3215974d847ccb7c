"""The mesh: a job's ranks arranged into data, sharding and pipeline groups.

A placement only orders the private communicators. `Mesh.rank` stays the launcher's number, so that
messages, hang reports and GPU binding name the same process wherever it is placed.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpcshard.comm import communicators
from hpcshard.comm.abort import abort_job_on_failure
from hpcshard.comm.consensus import Group
from hpcshard.comm.process_groups import ProcessGroups, split_along_axes
from hpcshard.comm.runtime import (
    bind_gpu_before_mpi,
    comm_world,
    gpu_at_start,
    launched_local_rank,
    mpi,
    traffic,
)
from hpcshard.comm.signals import keeping_usr1
from hpcshard.core.checks import one_of, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid, UnfitRanksError
from hpcshard.core.trial import current_trial
from hpcshard.device.select import bind_device

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from hpcshard.device.interface import Device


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
    with keeping_usr1():
        mpi()
    if mpi().COMM_WORLD.size > 1:
        abort_job_on_failure()
    comm = _checked(comm)
    traffic.meshes += 1
    group = Group(communicators.split(_primed(comm), 0, comm.rank), comm.rank)
    communicators.free_dropped(group.comm)
    local_rank, node = place_on_node(group)
    with group.failing_together():
        one_of("device", device, (None, "cpu", "cuda"))
    group.require_same("the mesh", {"device": device})
    with group.failing_together():
        bound = bind_device(device, local_rank) if device else None
    return Members(group, local_rank, node, bound)


class Mesh:
    """Splits a job's ranks into data x sharding x pipeline. Collective.

    Sharding groups are kept within nodes where they fit. The attributes `world`, `replicas`,
    `data`, `sharding` and `pipeline` are mpi4py communicators for your own messages. `world` has
    all ranks, and `replicas` this stage's.

    Args:
        data: How many sharding groups each stage has. If unset, 1 or the ranks that remain.
        pipeline: How many stages the model is cut into.
        sharding: The ranks in a sharding group. If unset, all that remain.
        device: "cpu" or "cuda". If unset, the parameters decide. "cuda" binds this rank's GPU and
            then starts MPI, so create the mesh before any GPU array and before importing
            mpi4py.MPI.
        comm: The ranks to use, whose order is kept. If unset, all of the job's.
        presum: Add up so many microbatches in a row within one sharding group, and send only their
            sum to the other groups. The bits then depend on it, and still on no allocation. With
            neither `data` nor `sharding`, each node becomes a group.
    """

    def __init__(
        self,
        *,
        data: int | None = None,
        pipeline: int = 1,
        sharding: int | None = None,
        device: str | None = None,
        comm: Intracomm | None = None,
        presum: int | None = None,
    ) -> None:
        members = assemble(comm, device)
        group = members.group
        with group.failing_together():
            try:
                grid = Grid.fit(group.size, data=data, sharding=sharding, pipeline=pipeline)
            except UnfitRanksError as error:
                if trial := current_trial():  # The check then launches on a fitting number.
                    trial.note_multiple(error.multiple)
                raise
            presum = None if presum is None else whole_number("presum", presum)
        by_node = presum is not None and data is None and sharding is None
        facts = {"presum": presum, **vars(grid), "grouping by node": by_node}
        group.require_same("the mesh", facts)
        if by_node:  # The largest groups that fill every node and stage, however uneven.
            size = math.gcd(grid.replicas, *Counter(group.allgather(members.node)).values())
            grid = Grid(grid.replicas // size, size, grid.pipeline)
        # Ordering by node keeps sharding groups within nodes under a cyclic distribution too.
        # With one group there is nothing to gain, and scripts may deal their work by rank.
        keeps_order = comm is not None or group.size in (grid.data, grid.sharding)
        self._arrange(members, grid, presum, group.rank if keeps_order else members.node, None)

    def _arrange(
        self,
        members: Members,
        grid: Grid,
        presum: int | None,
        key: int,
        choice: Mapping[str, object] | None,
    ) -> None:
        """Ranks take the grid's positions in the order of `key`, and then of their numbers."""
        self.rank: int = members.group.rank
        self.size: int = members.group.size
        self.local_rank: int = members.local_rank
        world = members.group.split(0, key)
        members.group.comm.Free()
        self._comms = comms = split_along_axes(
            world, grid, presum, members.node, members.device, choice
        )
        self.world: Intracomm = _primed(world.split(0, self.rank).comm)
        self.replicas: Intracomm = _primed(comms.replicas.split(0, 0).comm)
        self.data: Intracomm = _primed(comms.data.split(0, 0).comm)
        self.sharding: Intracomm = _primed(comms.sharding.split(0, 0).comm)
        self.pipeline: Intracomm = _primed(comms.pipeline.split(0, 0).comm)

    def __repr__(self) -> str:
        given = {**vars(self._comms.grid), "presum": self._comms.presum}
        return f"Mesh({', '.join(f'{name}={value}' for name, value in given.items() if value)})"


def placed_mesh(
    members: Members,
    presum: int | None,
    grid: Grid,
    order: Sequence[int],
    choice: Mapping[str, object],
) -> Mesh:
    """The mesh in which rank `order[p]` has position p. Collective."""
    assert order[0] == 0, "users count on rank 0 being the one whose extra and metrics are kept"
    mesh = Mesh.__new__(Mesh)
    mesh._arrange(members, grid, presum, order.index(members.group.rank), choice)
    return mesh


def comms_of(mesh: Mesh) -> ProcessGroups:
    if not isinstance(mesh, Mesh):
        raise HpcshardError(f"mesh must be an hpcshard.Mesh, not {type(mesh).__name__}")
    return mesh._comms


def _checked(comm: Intracomm | None) -> Intracomm:
    if comm is None:
        return comm_world()
    is_intracomm = isinstance(comm, mpi().Intracomm)
    if not is_intracomm or not comm:
        raise HpcshardError(f"comm must be a live mpi4py intracommunicator, not {comm!r}")
    if comm != mpi().COMM_SELF:
        comm_world()  # A copy or a part of a world of one is no better.
    return comm


def _primed(comm: Intracomm) -> Intracomm:
    """A user's communicator, after its first reduction of objects. Collective.

    mpi4py holds the GIL in that one, so a rank that hung in it could not tell the watchdog.
    """
    if comm.size > 1:
        comm.allreduce(0)
    return comm


def place_on_node(group: Group) -> tuple[int, int]:
    """This rank's number on its node, and the lowest rank on that node. Collective."""
    # A rank must keep the GPU that it bound by the launcher's number, which may have another order.
    is_job = group.comm.Compare(mpi().COMM_WORLD) in (mpi().IDENT, mpi().CONGRUENT)
    key = launched_local_rank(os.environ) if is_job and gpu_at_start() is not None else group.rank
    node = group.comm.Split_type(mpi().COMM_TYPE_SHARED, key)
    place = node.rank, node.allreduce(group.rank, mpi().MIN)
    node.Free()
    return place
