"""Chooses the mesh, and each rank's place in it, for the allocation of this launch."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rich.filesize import decimal

from hpcshard.checkpoint.files import path_of
from hpcshard.comm.mesh import Mesh, assemble, placed_mesh
from hpcshard.core.checks import counted, one_of, whole_number
from hpcshard.core.dtypes import DTYPES
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.schedules import SCHEDULES
from hpcshard.planning.cluster_file import read_cluster
from hpcshard.planning.plans import MeshPlan, best_plan
from hpcshard.planning.workload import MOST_LAYERS, Workload, block, parse_count, transformer
from hpcshard.sharding.layout import Tensor
from hpcshard.training.live_cluster import measured_cluster, nodes_of, seated
from hpcshard.training.logger import announce

_MOST_PARAMETERS = 10**13


def auto_mesh(
    params: float | Iterable[int],
    *,
    microbatches: int,
    tokens: int = 2048,
    dtype: Any = "float32",
    schedule: str = "1f1b",
    recompute: bool = False,
    device: str | None = None,
    cluster: str | os.PathLike[str] | None = None,
    presum: int | None = None,
) -> Mesh:
    """The mesh on which a model fits and is predicted to train quickest with Adam. Collective.

    Args:
        params: The number of parameters. For a Pipeline, a list with each layer's: only then may
            the mesh have several stages.
        microbatches: How many a step has, over all ranks.
        tokens: The rows that a microbatch sends through each layer, such as samples x length.
        dtype: That of the weights.
        schedule: As you give it to Pipeline.
        recompute: As you give it to Pipeline.
        device: As for Mesh.
        cluster: A cluster file to go by, instead of measuring the allocation.
        presum: As for Mesh. The sharding groups are chosen for it.
    """
    members = assemble(None, device)
    group = members.group
    with group.failing_together():
        job = _job(params, microbatches, tokens, dtype, schedule, recompute)
        presum = None if presum is None else whole_number("presum", presum)
        path = None if cluster is None else path_of("cluster", cluster)
    sizes = [layer.bytes for layer in job.layers]
    facts = {"each layer's bytes": sizes, "measuring": path is None, "presum": presum}
    group.require_same("auto_mesh()", facts)
    nodes = nodes_of(members)
    measured = None if path else measured_cluster(members, nodes)
    stages = None if _is_list(params) else 1

    chosen = None
    with group.failing_together():  # One rank plans, so that all agree whatever their hardware.
        if group.rank == 0:
            found = seated(nodes, read_cluster(path)) if path else measured
            assert found is not None
            plan = best_plan(replace(job, presum=presum), found, pipeline=stages, keep_first=True)
            chosen = plan.grid, plan.order, _record(plan, path)
            announce(_summary(plan, presum, len(nodes)))
    return placed_mesh(members, presum, *group.broadcast(chosen))


def _job(
    params: Any, microbatches: int, tokens: int, dtype: Any, schedule: str, recompute: bool
) -> Workload:
    microbatches, tokens = _count("microbatches", microbatches), _count("tokens", tokens)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    one_of("dtype", name, DTYPES)
    one_of("schedule", schedule, SCHEDULES)
    one_of("recompute", recompute, (False, True))
    if not _is_list(params):
        count = _count("params", params)
        return Workload(transformer(count, name, tokens=tokens), microbatches)
    counts = [_count("each layer's number of parameters", n, least=0) for n in params]
    if len(counts) > MOST_LAYERS or not 0 < sum(counts) <= _MOST_PARAMETERS:
        raise HpcshardError(
            f"params must list at most {MOST_LAYERS} layers with 1 to {_MOST_PARAMETERS:,} "
            f"parameters in all, not {len(counts)} with {sum(counts):,}"
        )
    return Workload(
        tuple(block([Tensor(str(at), (n,), name)], tokens) for at, n in enumerate(counts)),
        microbatches,
        schedule=schedule,
        chunks=2 if schedule == "interleaved" else 1,
        recompute=recompute,
        costs=counts,
    )


def _count(name: str, value: object, least: int = 1) -> int:
    """Users write 125e6, and divide their batch with /."""
    return parse_count(name, str(value), _MOST_PARAMETERS, least)


def _is_list(params: object) -> bool:
    is_scalar = isinstance(params, str | bytes) or getattr(params, "ndim", None) == 0
    return isinstance(params, Iterable) and not is_scalar


def _record(plan: MeshPlan, path: os.PathLike[str] | None) -> dict[str, object]:
    return {
        "cluster": path and os.fspath(path),
        "order": list(plan.order),
        "predicted_bytes": int(plan.memory.total),
        "predicted_seconds": float(plan.time.total),
    }


def _summary(plan: MeshPlan, presum: int | None, nodes: int) -> str:
    given = {**vars(plan.grid), "presum": presum}
    shape = ", ".join(f"{name}={value}" for name, value in given.items() if value)
    return (
        f"chose Mesh({shape}) for {counted(plan.grid.size, 'rank')} on {counted(nodes, 'node')}. "
        f"Predicted: {decimal(int(plan.memory.total))} of {decimal(int(plan.usable))} a rank, "
        f"{plan.time.total:.2g} s a step"
    )
