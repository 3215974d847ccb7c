"""Starts torch.distributed over a mesh, for torchmetrics and the script's own collectives."""

import atexit
import socket

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.torch.optimizer import default_mesh


def init_process_group(mesh: Mesh | None = None, *, backend: str | None = None) -> None:
    """Start torch.distributed's default group, with the ranks of `mesh.world`. Collective.

    It needs no MASTER_ADDR or port, and does nothing if that group exists with these ranks.

    Args:
        mesh: The ranks to join. By default, all of them.
        backend: By default gloo, and NCCL for GPU tensors if the mesh has `device="cuda"`.
    """
    mesh = default_mesh() if mesh is None else mesh
    comms = comms_of(mesh)
    comms.check_same_collective("hpcshard.torch.init_process_group()")
    exists = distributed.is_initialized()
    comms.world.require_same("torch.distributed", {"the backend": backend, "started": exists})
    with comms.world.failing_together():
        if exists and (distributed.get_rank(), distributed.get_world_size()) != (
            mesh.rank,
            mesh.size,
        ):
            raise HpcshardError(
                "torch.distributed has been started already, with other ranks than the mesh's. "
                "Drop that call, or end it with torch.distributed.destroy_process_group()"
            )
    if exists:
        return
    is_local = len(set(comms.world.allgather(socket.gethostname()))) == 1 and comms.nodes == 1
    host = comms.world.broadcast("127.0.0.1" if is_local else socket.gethostname())
    if mesh.rank == 0:
        door = socket.create_server((host if is_local else "", 0), backlog=mesh.size)
        port = door.getsockname()[1]
        options = {"wait_for_workers": False, "master_listen_fd": door.detach()}
        store = TCPStore(host, port, mesh.size, True, **options)  # type: ignore[arg-type]
    port = comms.world.broadcast(port if mesh.rank == 0 else None)
    if mesh.rank != 0:
        store = TCPStore(host, port, mesh.size)
    has_gpu = comms.device is not None and comms.device.kind == "cuda" and torch.cuda.is_available()
    backend = backend or ("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    distributed.init_process_group(backend, store=store, rank=mesh.rank, world_size=mesh.size)
    atexit.unregister(_end)
    atexit.register(_end)


def _end() -> None:
    """Gloo's threads can abort an interpreter that ends under them."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
