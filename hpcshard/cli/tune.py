"""Measures this allocation, writes it as a cluster file, and finds the quickest settings.

Launch it as you would the job. It takes a few seconds.

examples:
  mpiexec -n 4 hpcshard tune
  srun hpcshard tune --device cuda --output h100.json
  hpcshard plan --params 7e9 --cluster h100.json
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpcshard.comm.mesh import Mesh, assemble, comms_of
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.runtime import mpi
from hpcshard.core.checks import counted
from hpcshard.core.columns import aligned
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.planning.cluster import Cluster, Link
from hpcshard.planning.cluster_file import cluster_json
from hpcshard.sharding import tuning
from hpcshard.sharding.layout import Tensor, default_bucket_bytes
from hpcshard.sharding.rules import AdamW
from hpcshard.sharding.settings import MIB, Settings
from hpcshard.training.live_cluster import measured_cluster, nodes_of

_NATIVE_COSTS = 'With "native", the bits depend on the number of ranks'


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        default="cluster.json",
        metavar="FILE",
        help="the cluster file to write (default: cluster.json)",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="what to measure (default: cpu)")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    with _reported_once():
        members = assemble(None, args.device)
        with members.group.failing_together():
            if members.group.rank == 0:
                _require_writable(args.output)
    cluster = measured_cluster(members, nodes_of(members))
    comms = comms_of(Mesh(device=args.device))
    facts = {"output": str(args.output), "ranks": members.group.size, **_compare_settings(comms)}
    if cluster:
        text = cluster_json(cluster)
        with _writing(args.output):
            args.output.write_text(text, encoding="utf-8")
        if args.json:
            print(json.dumps(facts | {"cluster": json.loads(text)}, indent=2))
        else:
            print("\n".join([*_machines(cluster), "", *_advice(facts)]))
    return 0


@contextmanager
def _reported_once() -> Iterator[None]:
    """For errors that all ranks have, which need no abort."""
    try:
        yield
    except HpcshardError as error:
        if (world := mpi().COMM_WORLD).size == 1:
            raise
        if world.rank == 0:
            print(f"hpcshard: {error}", file=sys.stderr, flush=True)
        world.Barrier()  # Or the launcher might kill the first before it has spoken.
        raise PlannedExit(1) from None


def _compare_settings(comms: ProcessGroups) -> dict[str, Any]:
    device, ranks = comms.device, comms.world.size
    assert device is not None
    usual = default_bucket_bytes(device.message_bytes, ranks)
    sizes, sample_bytes = tuning.candidates(usual)
    sample = [Tensor("sample", (sample_bytes // 4,), "float32")]
    seconds: dict[str, dict[int, float]] = {"ordered": {}, "native": {}}
    for size in sizes if ranks > 1 else ():
        for reduction, found in seconds.items():
            settings = Settings.checked(AdamW(), comm_buffer_mb=size / MIB, reduction=reduction)
            found[size] = tuning.step_seconds(sample, settings, device, comms)
    reduction, size = "ordered", usual
    if ranks > 1:
        best = {name: min(found.values()) for name, found in seconds.items()}
        reduction = tuning.quickest(best, "ordered")
        size = tuning.quickest(seconds["ordered"], usual)
    return {
        "comm_buffer_mb": size / MIB,
        "reduction": reduction,
        "note": _NATIVE_COSTS,
        "trial_parameters": sample[0].size,
        "trials": [
            {"reduction": name, "comm_buffer_mb": size / MIB, "seconds": time}
            for name, found in seconds.items()
            for size, time in found.items()
        ],
    }


def _machines(cluster: Cluster) -> list[str]:
    def link(found: Link | None) -> str:
        return f"{found.bandwidth / 1e9:.2f} GB/s, {found.latency * 1e6:.1f} us" if found else "-"

    rows = [("node", "devices", "GB each", "Gflop/s each", "within the node", "to other nodes")]
    for machine in cluster.machines:
        devices = machine.devices
        rows.append(
            (
                machine.hostname,
                f"{len(devices)} {devices[0].kind}",
                f"{min(device.memory for device in devices) / 1e9:.1f}",
                f"{min(device.flops for device in devices) / 1e9:.1f}",
                link(machine.interconnect),
                link(machine.network),
            )
        )
    return aligned(rows)


def _advice(facts: dict[str, Any]) -> list[str]:
    lines = ["One rank sends nothing, so any comm_buffer_mb and reduction will do."]
    if found := facts["trials"]:
        columns = {"comm_buffer_mb": list(dict.fromkeys(f"{t['comm_buffer_mb']:g}" for t in found))}
        for trial in found:
            columns.setdefault(trial["reduction"], []).append(f"{1e3 * trial['seconds']:.1f}")
        best = f'Best: comm_buffer_mb={facts["comm_buffer_mb"]:g}, reduction="ordered".'
        if facts["reduction"] == "native":
            best += ' "native" is quicker here.'
        lines = [
            f"Milliseconds for a step of {facts['trial_parameters']:,} float32 parameters:",
            *aligned([(name, *cells) for name, cells in columns.items()]),
            "",
            f"{best} {_NATIVE_COSTS}.",
        ]
    return [*lines, f"Wrote {facts['output']}, which describes {counted(facts['ranks'], 'rank')}."]


def _require_writable(path: Path) -> None:
    """Before measuring, and without touching a file that is there."""
    with (
        _writing(path),
        path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent),
    ):
        pass


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HpcshardError(f"cannot write --output {path}: {error.strerror}") from None
