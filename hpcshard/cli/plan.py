"""Rank the meshes of an allocation by predicted step time, and say whether a model fits.

The model is a transformer of --params parameters, or the one in a checkpoint or run folder.
The machines are those of --cluster, which `hpcshard tune` can write, or else nodes of eight
80 GB A100 GPUs. Needs no MPI.

example: hpcshard plan --params 7e9 --ranks 64
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from rich.filesize import decimal

from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.reader import newest_at
from hpcshard.core.checks import counted, positive
from hpcshard.core.columns import aligned
from hpcshard.core.dtypes import DTYPES
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.schedules import SCHEDULES
from hpcshard.planning.cluster import MOST_DEVICES, REFERENCE_NODE, Cluster, repeated
from hpcshard.planning.cluster_file import read_cluster
from hpcshard.planning.memory import USABLE, AllocationSize, smallest_allocation
from hpcshard.planning.plans import MeshPlan, out_of_memory, rank_meshes
from hpcshard.planning.step_cost import EFFICIENCY
from hpcshard.planning.workload import (
    MOST_LAYERS,
    Workload,
    parse_count,
    stored_workload,
    transformer,
)
from hpcshard.sharding.settings import MIB

_TOKENS = _MICROBATCHES = 2048
_MOMENTS = {"adam": 2, "adamw": 2, "sgd": 1}
_LIMITS = {
    "params": 10**15,
    "ranks": MOST_DEVICES,
    "layers": MOST_LAYERS,
    "microbatches": 10**9,
    "tokens": 10**9,
    "pipeline": MOST_DEVICES,
    "presum": 10**9,
}
_LEADERS, _ALL_UP_TO, _GROUPS_SHOWN, _HOSTS_SHOWN = 3, 12, 16, 4


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", nargs="?", help="a checkpoint or a run folder")
    add("--params", metavar="N", help="in place of PATH: the model's size, such as 7B or 7e9")
    add("--ranks", metavar="N", help="default: the cluster's, the checkpoint's, or the fewest")
    add("--cluster", metavar="FILE", help="a cluster description in JSON")
    add("--json", action="store_true", help="print the facts as JSON")
    add = parser.add_argument_group("with --params").add_argument
    add("--layers", metavar="N", help="default: as is usual for a transformer of that size")
    add("--dtype", type=str.lower, choices=DTYPES, help="default: bfloat16")
    add("--rule", type=str.lower, choices=_MOMENTS, help="default: adam; sgd has momentum")
    add = parser.add_argument_group("how it is trained").add_argument
    add("--microbatches", metavar="N", help=f"a step; default: the sampler's, or {_MICROBATCHES}")
    add("--tokens", metavar="N", help=f"in a microbatch; default: {_TOKENS}")
    add("--presum", metavar="K", help="the microbatches that a sharding group adds up by itself")
    add("--pipeline", metavar="N", help="rank only the meshes with this many stages")
    add("--schedule", type=str.lower, choices=SCHEDULES, default="1f1b", help="default: 1f1b")
    add("--recompute", action="store_true", help="keep only the input of a pipeline stage")
    add("--stage", type=int, choices=(1, 2), default=2, help="default: 2")
    add("--reduction", type=str.lower, choices=("ordered", "native"), default="ordered")
    add("--comm-buffer-mb", type=float, metavar="MB", help="default: the optimizer's")


def run(args: argparse.Namespace) -> int:
    for name, most in _LIMITS.items():
        if (text := getattr(args, name)) is not None:
            setattr(args, name, parse_count(f"--{name}", text, most))
    workload, stored_ranks = _workload(args)
    cluster = repeated(REFERENCE_NODE, 1) if args.cluster is None else read_cluster(args.cluster)
    least = smallest_allocation(workload, cluster, args.pipeline)
    ranks = args.ranks
    if args.cluster is None:
        ranks = ranks or stored_ranks or (least.ranks if least else args.pipeline or 1)
        cluster = repeated(REFERENCE_NODE, -(-ranks // len(REFERENCE_NODE.devices)))
    plans = rank_meshes(workload, cluster, ranks, pipeline=args.pipeline)
    if not plans[0].fits:
        raise out_of_memory(workload, cluster, plans[0], args.pipeline)
    facts = {"assumptions": _assumptions(args, workload, cluster)}
    facts |= _facts(workload, cluster, plans, least)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0


def _workload(args: argparse.Namespace) -> tuple[Workload, int | None]:
    """The workload, and the number of ranks that the checkpoint had."""
    if (args.path is None) == (args.params is None):
        raise HpcshardError(
            "give either --params or a checkpoint, as in: hpcshard plan --params 7e9 --ranks 64"
        )
    workload, ranks = (_sized(args), None) if args.path is None else _stored(args)
    megabytes = args.comm_buffer_mb
    if megabytes is not None:
        megabytes = min(positive("--comm-buffer-mb", megabytes), MIB)
    workload = replace(
        workload,
        microbatches=args.microbatches or workload.microbatches,
        presum=args.presum or workload.presum,
        zero_stage=args.stage,
        reduction=args.reduction,
        schedule=args.schedule,
        chunks=2 if args.schedule == "interleaved" else 1,
        recompute=args.recompute,
        bucket_bytes=megabytes and max(int(megabytes * MIB), 1),
    )
    if (stages := args.pipeline or 1) > workload.longest_pipeline:
        raise HpcshardError(
            f"{counted(stages, 'stage')} with --schedule {workload.schedule} would need "
            f"{stages * workload.chunks} layers, but the model has {len(workload.layers)}"
        )
    return workload, ranks


def _sized(args: argparse.Namespace) -> Workload:
    if (args.layers or 1) > args.params:
        raise HpcshardError(f"--layers {args.layers} is more than --params {args.params}")
    dtype, tokens = args.dtype or "bfloat16", args.tokens or _TOKENS
    layers = transformer(args.params, dtype, layers=args.layers, tokens=tokens)
    return Workload(layers, _MICROBATCHES, moments=_MOMENTS[args.rule or "adam"])


def _stored(args: argparse.Namespace) -> tuple[Workload, int]:
    for name in ("layers", "dtype", "rule"):
        if getattr(args, name):
            raise HpcshardError(f"--{name} goes with --params. A checkpoint has its own")
    index = newest_at(path_of("PATH", args.path)).index
    workload = stored_workload(index, args.tokens or _TOKENS, _MICROBATCHES)
    return workload, index.history[-1].mesh.size


def _assumptions(args: argparse.Namespace, workload: Workload, cluster: Cluster) -> list[str]:
    first = next(machine for machine in cluster.machines if machine.devices)
    device, network = first.devices[0], first.network
    source = "the cluster file" if args.cluster else "nodes of A100s, for want of --cluster"
    reach = f" and {network.bandwidth / 1e9:g} GB/s of network" if network else ""
    return [
        f"{workload.parameters:,} {workload.dtype} parameters with "
        f"{counted(workload.moments, 'moment')}, in {counted(len(workload.layers), 'layer')} "
        "that cost what transformer blocks do.",
        f"{workload.microbatches:,} microbatch{'es' * (workload.microbatches > 1)} of "
        f"{args.tokens or _TOKENS:,} tokens a step; stage {args.stage}, {args.reduction} "
        f"reduction, {args.schedule}{', recomputed' * args.recompute}.",
        f"{source}. The first has {counted(len(first.devices), 'device')} of "
        f"{decimal(int(device.memory))}{reach}.",
        f"a rank can use {USABLE:.0%} of its memory, and reaches {EFFICIENCY:.0%} of its speed.",
    ]


def _facts(
    workload: Workload, cluster: Cluster, plans: Sequence[MeshPlan], least: AllocationSize | None
) -> dict[str, Any]:
    """What --json prints. Sizes are in bytes."""
    mapping = _mapping(cluster, plans[0])
    return {
        "parameters": workload.parameters,
        "dtype": workload.dtype,
        "layers": len(workload.layers),
        "microbatches": workload.microbatches,
        "presum": workload.presum,
        "recommended_presum": _recommended_presum(workload, mapping),
        "ranks": len(mapping),
        "nodes": len({place["hostname"] for place in mapping}),
        "best": _mesh(workload, plans[0]),
        "smallest": least and asdict(least),
        "meshes": [_mesh(workload, plan) for plan in plans],
        "mapping": mapping,
    }


def _recommended_presum(workload: Workload, mapping: Sequence[dict[str, Any]]) -> int | None:
    """A part for each of a stage's nodes. None if there is one node, or nothing to add in it."""
    nodes = len({place["hostname"] for place in mapping if place["pipeline"] == 0})
    return -(-workload.microbatches // nodes) if 1 < nodes <= workload.microbatches // 2 else None


def _mesh(workload: Workload, plan: MeshPlan) -> dict[str, Any]:
    grid = plan.grid
    is_idle = workload.assignment(grid).firsts() >= workload.microbatches
    return {
        **asdict(grid),
        "fits": plan.fits,
        "memory_bytes": plan.memory.total,
        "usable_bytes": int(plan.usable),
        "memory_split": asdict(plan.memory),
        "step_seconds": plan.time.total,
        "time_split": asdict(plan.time),
        "sent_bytes": plan.traffic.bytes,
        "network_bytes": plan.traffic.network_bytes,
        "messages": plan.traffic.messages,
        "idle_ranks": int(is_idle.sum()) * grid.pipeline,
    }


def _mapping(cluster: Cluster, plan: MeshPlan) -> list[dict[str, Any]]:
    local_ids = {device.global_id: device.local_id for device in cluster.devices}
    mapping = []
    for rank, global_id in enumerate(plan.order):
        stage, replica = divmod(rank, plan.grid.replicas)
        data_index, shard_index = divmod(replica, plan.grid.sharding)
        mapping.append(
            {
                "rank": rank,
                "data": data_index,
                "sharding": shard_index,
                "pipeline": stage,
                "hostname": cluster.machines[cluster.machine_of[global_id]].hostname,
                "local_id": local_ids[global_id],
                "global_id": global_id,
            }
        )
    return mapping


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    best, least = facts["best"], facts["smallest"]
    yield from (f"Assumed: {sentence}" for sentence in facts["assumptions"])
    yield ""
    yield from _mesh_lines(facts["meshes"])
    yield ""
    yield from _mapping_lines(facts["mapping"], best["sharding"])
    yield ""
    axes = ", ".join(f"{axis}={best[axis]}" for axis in ("data", "sharding", "pipeline"))
    axes += f", presum={facts['presum']}" if facts["presum"] else ""
    yield f"Best: Mesh({axes}) on {counted(facts['nodes'], 'node')}"
    memory = ", ".join(
        f"{name.replace('_', ' ')} {decimal(size)}"
        for name, size in best["memory_split"].items()
        if size
    )
    yield f"  {decimal(best['memory_bytes'])} of a usable {decimal(best['usable_bytes'])}: {memory}"
    phases = ", ".join(f"{name} {_time(s)}" for name, s in best["time_split"].items() if s)
    yield f"  {_time(best['step_seconds'])} a step, predicted: {phases}"
    if best["idle_ranks"]:
        yield f"  {counted(best['idle_ranks'], 'rank')} would get no microbatch. Use fewer ranks."
    if best["pipeline"] > 1:
        yield "  This needs an hpcshard.Pipeline. For the best mesh without one, add --pipeline 1."
    if (presum := facts["recommended_presum"]) and not facts["presum"]:
        yield f"  All gradients cross the network. With --presum {presum}, only sums do."
    if least:
        yield (
            f"It fits on as few as {counted(least['ranks'], 'rank')}, on "
            f"{counted(least['nodes'], 'node')}, with pipeline={least['pipeline']}."
        )


def _mesh_lines(meshes: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Of many, the leaders and the best of each length of pipeline: the others differ little."""
    header = "# data sharding pipeline memory fits sent off-node messages step"
    rows, lengths = [header.split()], set()
    for place, mesh in enumerate(meshes, 1):
        if len(meshes) <= _ALL_UP_TO or place <= _LEADERS or mesh["pipeline"] not in lengths:
            lengths.add(mesh["pipeline"])
            rows.append(
                [
                    *map(str, (place, mesh["data"], mesh["sharding"], mesh["pipeline"])),
                    decimal(mesh["memory_bytes"]),
                    "yes" if mesh["fits"] else "no",
                    decimal(mesh["sent_bytes"]),
                    decimal(mesh["network_bytes"]),
                    f"{mesh['messages']:,}",
                    _time(mesh["step_seconds"]),
                ]
            )
    yield from aligned(rows, right=len(rows[0]))
    more = f" --json has all {len(meshes)} meshes." if len(rows) <= len(meshes) else ""
    yield f"For one rank and step. Within 1% in time, the plainer mesh comes first.{more}"


def _mapping_lines(mapping: Sequence[dict[str, Any]], sharding: int) -> Iterator[str]:
    """One line for each sharding group."""
    rows = [["stage", "data", "ranks", "devices"]]
    for start in range(0, len(mapping), sharding)[:_GROUPS_SHOWN]:
        group = mapping[start : start + sharding]
        hosts = [
            f"{host if host.isprintable() else repr(host)}:{_runs([p['local_id'] for p in places])}"
            for host, places in itertools.groupby(group, key=lambda place: place["hostname"])
        ]
        if len(hosts) > _HOSTS_SHOWN:
            hosts[_HOSTS_SHOWN - 1 : -1] = ["..."]
        ranks = _runs([place["rank"] for place in group])
        rows.append([str(group[0]["pipeline"]), str(group[0]["data"]), ranks, " ".join(hosts)])
    yield from aligned(rows, right=3)
    if len(mapping) > sharding * _GROUPS_SHOWN:
        yield f"--json has the devices of all {len(mapping)} ranks."


def _runs(numbers: Sequence[int]) -> str:
    """Such as 0-3,6."""
    runs = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _time(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
