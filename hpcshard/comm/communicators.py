"""Makes communicators, and frees them once every member has dropped them.

MPICH has only 2,048. Freeing is collective, so it cannot be left to a finalizer, which runs at
another time on each rank. Instead ranks compare what they have dropped whenever they hold many and
are about to make more.
"""

from __future__ import annotations

import functools
import gc
import uuid
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from hpcshard.comm.runtime import library_name, mpi
from hpcshard.core.errors import HpcshardError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MANY = 256  # Some 25 meshes. Below that, no mesh pays for a garbage collection.


@dataclass
class _Registry:
    """This process's communicators, each with its owner, under a name that all members share."""

    held: dict[str, tuple[Intracomm, weakref.ref[object]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # MPI deletes attributes as it frees, so this hears of it even if the user frees.
        self.key = mpi().Comm.Create_keyval(delete_fn=lambda _, __, name: self.held.pop(name))


_registry = functools.cache(_Registry)


def split(parent: Intracomm, color: int, key: int, owner: object = None) -> Intracomm:
    """As MPI_Comm_split. It is kept while any member has the result or, if given, `owner`."""
    try:
        comm = cast("Intracomm", parent.Split(color, key))
    except mpi().Exception as error:
        raise HpcshardError(
            f"{library_name()} could not make a communicator, with {len(_registry().held)} in use "
            "by hpcshard. Reuse one Mesh, or drop the earlier ones and their optimizers on every "
            f"rank. MPI said: {error}"
        ) from None
    registry, name = _registry(), comm.bcast(uuid.uuid4().hex)
    handle = mpi().Intracomm(comm) if owner is None else comm
    registry.held[name] = handle, weakref.ref(comm if owner is None else owner)
    comm.Set_attr(registry.key, name)
    return comm


def free_dropped(parent: Intracomm) -> None:
    """Free those whose members are all in `parent` and have all dropped them. Collective."""
    held = _registry().held
    if not parent.allreduce(len(held) > _MANY):
        return
    gc.collect()
    dropped = [name for name, (_, owner) in held.items() if owner() is None]
    votes = Counter(name for names in parent.allgather(dropped) for name in names)
    for name in sorted(dropped):
        if votes[name] == held[name][0].size:
            held[name][0].Free()
