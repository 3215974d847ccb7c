"""Checks MPI, threads, GPUs, the network and a run folder, and gives the fix for each fault.

Run it alone, or the way you launch a job, so that it sees what the job will see.

examples:
  hpcshard doctor
  sbatch --nodes=2 slurm/elastic.sbatch hpcshard doctor runs/demo
  mpiexec -n 4 hpcshard doctor --device cuda

exit status: 1 if there is an error, and 0 if there are at most warnings
"""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

from hpcshard.comm.abort import abort_job_on_failure
from hpcshard.comm.consensus import Group
from hpcshard.comm.diagnostics import (
    RankFacts,
    describe_ranks,
    try_collective,
    try_folder,
    try_gpu_messages,
)
from hpcshard.comm.runtime import bind_gpu_before_mpi, comm_world, library_name, mpi
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.launch import findings
from hpcshard.launch.findings import Finding
from hpcshard.launch.launchers import Mpiexec, fitting_plugin, library_banner, locate, plugins_for
from hpcshard.launch.schedulers import slurm

_TASK_NUMBERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_GPU_REQUESTS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", nargs="?", type=Path, help="a run folder; it need not exist yet")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cuda requires a GPU on every rank, and times messages between them (default: cpu)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    check = "launcher"
    try:
        _refuse_open_mpis_launcher_for_another_mpi()
        check = "library"
        bind_gpu_before_mpi()
        mpi()
        check = "launcher"
        comm = comm_world()
    except HpcshardError as error:  # Each task is on its own then, and only the first speaks.
        if next((os.environ[name] for name in _TASK_NUMBERS if name in os.environ), "0") != "0":
            return 0  # Or the launcher might kill the first before it has.
        _show([_explained(check, "error", error)], as_json=args.json)
        return 1
    abort_job_on_failure()
    world = Group(comm, comm.rank)
    found = _examine(world, args.dir and args.dir.absolute(), args.device)
    if world.rank == 0:
        _show(found, as_json=args.json)
    world.barrier()
    has_error = any(finding.level == "error" for finding in found)
    if has_error and world.size > 1:
        raise PlannedExit(1)
    return int(has_error)


def _examine(world: Group, folder: Path | None, device: str) -> list[Finding]:
    ranks = describe_ranks(world)
    expects_gpus = world.broadcast(any(name in os.environ for name in _GPU_REQUESTS))
    found = [
        findings.library(ranks),
        _launcher(world.size),
        findings.ranks_per_node(ranks),
        findings.threads(ranks),
        findings.gpu_binding(ranks, expects_gpus=expects_gpus or device == "cuda"),
        findings.cuda_aware_mpi(ranks),
        findings.collective(try_collective(world), world.size),
    ]
    if device == "cuda" and not any(isinstance(facts.gpu, str) for facts in ranks):
        found.append(_gpu_messages(world, ranks))
    if folder:
        found.append(findings.run_folder(folder, ranks, try_folder(world, folder)))
    return found


def _gpu_messages(world: Group, ranks: list[RankFacts]) -> Finding:
    try:
        return findings.gpu_messages(try_gpu_messages(world, ranks))
    except HpcshardError as error:  # The kernels could not be built.
        return _explained("GPU messages", "error", error)


def _launcher(size: int) -> Finding:
    """A launch of several ranks proves the match. Alone, look at the launchers on the PATH."""
    library, fits = library_name(), []
    if size > 1:
        return Finding("launcher", "ok", f"it fits {library}: all {size} tasks form one job")
    in_slurm = slurm.Slurm().has_allocation
    try:
        if locate("srun"):
            banner = mpi().Get_library_version()
            plugin = plugins_for(banner)[0]
            if in_slurm:
                plugin = fitting_plugin(banner, slurm.ask("srun", "--mpi=list"))
            fits.append(f"srun --mpi={plugin}")
        if program := locate("mpiexec"):
            if Mpiexec(program, []).is_open_mpi != library.startswith("Open MPI"):
                message = f"{program} belongs to another MPI than {library}"
                fix = f"Put the bin folder of {library} first on the PATH"
                return Finding("launcher", "warning" if in_slurm else "error", message, fix)
            fits.append(program)
    except HpcshardError as error:
        return _explained("launcher", "warning", error)
    if not fits:
        fix = "Load your site's MPI or Slurm module, or run `pip install mpich`"
        return Finding("launcher", "warning", "neither mpiexec nor srun is on the PATH", fix)
    return Finding("launcher", "ok", f"{library} can be launched with {' or '.join(fits)}")


def _refuse_open_mpis_launcher_for_another_mpi() -> None:
    """Looked for before MPI starts, since MPICH would abort."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "Open MPI" not in (banner := library_banner()):
        name = " ".join(banner.partition("\n")[0].split())
        raise HpcshardError(
            f"Open MPI's mpiexec started a program that loads another MPI ({name}). "
            "Launch with that MPI's own mpiexec, or load Open MPI's library"
        )


def _explained(check: str, level: str, error: HpcshardError) -> Finding:
    """Errors give the cause in their first sentence, and then the remedy."""
    cause, _, fix = str(error).partition(". ")
    return Finding(check, level, cause, fix or "Check the launcher's installation")


def _show(found: list[Finding], *, as_json: bool) -> None:
    lines = []
    for finding in found:
        lines.append(f"{finding.level:<8} {finding.check:<15} {finding.message}")
        if finding.fix:
            lines.append(f"{'':<8} {'':<15} Fix: {finding.fix}")
    report = {"findings": [asdict(finding) for finding in found]}
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines), flush=True)
