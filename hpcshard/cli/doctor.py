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
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hpcshard.comm.abort import abort_job_on_failure
from hpcshard.comm.consensus import Group
from hpcshard.comm.diagnostics import (
    TRIAL_BYTES,
    GpuTrial,
    RankFacts,
    Trial,
    describe_ranks,
    try_collective,
    try_folder,
    try_gpu_messages,
)
from hpcshard.comm.runtime import bind_gpu_before_mpi, comm_world, library_name, mpi
from hpcshard.core.checks import counted, listed
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.core.records import MAILBOX_VARIABLE, Mailbox
from hpcshard.device.binding import Binding
from hpcshard.launch.launchers import (
    Kind,
    fitting_plugin,
    kind_of,
    library_banner,
    locate,
    plugins_for,
)
from hpcshard.launch.schedulers import slurm

_TASK_NUMBERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
_GPU_REQUESTS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLOW_BYTES_A_SECOND = 200e6
# The least that direct messages reach, over staged ones, if they stay off the host. Between nodes
# the network may limit both.
_LEAST_GAIN_WITHIN, _LEAST_GAIN_BETWEEN = 1.25, 0.8


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    """One of ok, warning and error."""
    message: str
    fix: str | None = None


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
    is_first = next((os.environ[name] for name in _TASK_NUMBERS if name in os.environ), "0") == "0"
    if is_first:  # Beforehand, since some faults abort MPI.
        _forbid_relaunch("`hpcshard doctor` failed, and would fail again")
    check = "launcher"
    try:
        _refuse_open_mpis_launcher_for_another_mpi()
        check = "library"
        bind_gpu_before_mpi()
        mpi()
        check = "launcher"
        comm = comm_world()
    except HpcshardError as error:  # Each task is on its own then, and only the first speaks.
        if not is_first:
            return 0  # Or the launcher might kill the first before it has.
        _show([_explained(check, "error", error)], as_json=args.json)
        return 1
    abort_job_on_failure()
    world = Group(comm, comm.rank)
    found = _examine(world, args.dir and args.dir.absolute(), args.device)
    if world.rank == 0:
        _show(found, as_json=args.json)
    has_error = any(finding.level == "error" for finding in found)
    if is_first and not has_error:  # The same command may go on to train.
        _forbid_relaunch("")
    world.barrier()
    if has_error and world.size > 1:
        raise PlannedExit(1)
    return int(has_error)


def _forbid_relaunch(reason: str) -> None:
    if folder := os.environ.get(MAILBOX_VARIABLE):
        Mailbox(Path(folder)).forbid_relaunch(reason)


def _examine(world: Group, folder: Path | None, device: str) -> list[Finding]:
    ranks = describe_ranks(world)
    expects_gpus = world.broadcast(any(name in os.environ for name in _GPU_REQUESTS))
    found = [
        same_library(ranks),
        _launcher(world.size),
        ranks_per_node(ranks),
        threads(ranks),
        gpu_binding(ranks, expects_gpus=expects_gpus or device == "cuda"),
        cuda_aware_mpi(ranks),
        collective(try_collective(world), world.size),
    ]
    if device == "cuda" and not any(isinstance(facts.gpu, str) for facts in ranks):
        found.append(_gpu_messages(world, ranks))
    if folder:
        found.append(run_folder(folder, ranks, try_folder(world, folder)))
    return found


def _gpu_messages(world: Group, ranks: list[RankFacts]) -> Finding:
    try:
        return gpu_messages(try_gpu_messages(world, ranks))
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
            if (kind_of([program]) is Kind.OPEN_MPI) != library.startswith("Open MPI"):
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


def same_library(ranks: Sequence[RankFacts]) -> Finding:
    hosts = {facts.library: facts.host for facts in reversed(ranks)}
    if len(hosts) == 1:
        return Finding("library", "ok", ranks[0].library)
    mix = ", ".join(f"{name} on {host}" for name, host in sorted(hosts.items()))
    return Finding("library", "error", mix, "Load the same MPI module on every node")


def ranks_per_node(ranks: Sequence[RankFacts]) -> Finding:
    counts = Counter(facts.host for facts in ranks)
    fewest, most = min(counts.values()), max(counts.values())
    shape = f"{counted(len(ranks), 'rank')} on {counted(len(counts), 'node')}"
    if fewest == most:
        return Finding("ranks per node", "ok", f"{shape}, {most} on each")
    fix = "The fullest node sets the pace. Even them out with --ranks-per-node and --multiple-of"
    return Finding("ranks per node", "warning", f"{shape}, from {fewest} to {most} on each", fix)


def threads(ranks: Sequence[RankFacts]) -> Finding:
    for host, local in _by_host(ranks).items():
        cpus = len(frozenset().union(*(facts.cpus for facts in local)))
        total = sum(facts.threads for facts in local)
        if total > cpus:
            fix = f"Set OMP_NUM_THREADS={cpus // len(local)}, or ask for more with --cpus-per-task"
            if len(local) > cpus:
                fix = f"Start at most {counted(cpus, 'rank')} on it, or ask for more CPUs"
            message = f"{total} threads share {counted(cpus, 'CPU')} on {host}"
            return Finding("threads", "warning", message, fix)
    for rank, facts in enumerate(ranks):
        if facts.threads > len(facts.cpus):
            bound = counted(len(facts.cpus), "CPU")
            message = f"rank {rank} has {facts.threads} threads, but is bound to {bound}"
            fix = "Widen the binding: srun --cpus-per-task=N, or mpiexec --bind-to none"
            return Finding("threads", "warning", message, fix)
    counts = sorted({facts.threads for facts in ranks})
    if len(counts) > 1:
        message = f"ranks have from {counts[0]} to {counts[-1]} threads, and the bits depend on it"
        return Finding("threads", "warning", message, f"Set OMP_NUM_THREADS={counts[0]}")
    return Finding("threads", "ok", f"{counted(counts[0], 'thread')} a rank, on enough CPUs")


def gpu_binding(ranks: Sequence[RankFacts], *, expects_gpus: bool) -> Finding:
    check = "GPU binding"
    cards = Counter((r.host, r.gpu.bus_id) for r in ranks if isinstance(r.gpu, Binding))
    if not cards and not expects_gpus:
        return Finding(check, "ok", f"CPU only: {str(ranks[0].gpu).partition('. ')[0]}")
    for rank, facts in enumerate(ranks):
        if isinstance(facts.gpu, str):
            cause, _, fix = facts.gpu.partition(". ")
            return Finding(check, "error", f"rank {rank} on {facts.host}: {cause}", fix)
    (host, card), users = cards.most_common(1)[0]
    if users > 1:
        fix = "Start one rank for each GPU, or ask for more with --gpus-per-node"
        return Finding(check, "warning", f"{users} ranks share GPU {card} on {host}", fix)
    for host, local in _by_host(ranks).items():
        visible = max(facts.gpu.visible for facts in local if isinstance(facts.gpu, Binding))
        if visible > len(local) and len(ranks) > 1:
            message = f"{host} has {visible} GPUs for {counted(len(local), 'rank')}"
            return Finding(check, "warning", message, f"Use --ranks-per-node {visible}")
        if visible < len(local):
            message = f"ranks on {host} do not see each other's GPUs, which can break CUDA IPC"
            return Finding(check, "warning", message, "Use --gpus-per-node, not --gpus-per-task")
    for rank, facts in enumerate(ranks):
        if isinstance(facts.gpu, Binding) and facts.gpu.cpus and not facts.gpu.cpus & facts.cpus:
            message = f"rank {rank} on {facts.host} has no CPU near its GPU"
            fix = "Turn off the launcher's binding, or ask sbatch for --gres-flags=enforce-binding"
            return Finding(check, "warning", message, fix)
    names = sorted({facts.gpu.name for facts in ranks if isinstance(facts.gpu, Binding)})
    if len(names) > 1:
        message = f"the GPUs differ, and the bits depend on the kind: {listed(names)}"
        return Finding(check, "warning", message, "Ask for one kind, with --constraint")
    return Finding(check, "ok", f"each rank has its own {names[0]}")


def cuda_aware_mpi(ranks: Sequence[RankFacts]) -> Finding:
    check = "CUDA-aware MPI"
    doubt = next((facts.awareness for facts in ranks if not facts.awareness.aware), None)
    if doubt is None:
        return Finding(check, "ok", f"yes: {ranks[0].awareness.reason}")
    if not any(isinstance(facts.gpu, Binding) for facts in ranks):
        return Finding(check, "ok", f"no, and with no GPU it need not be: {doubt.reason}")
    message = f"no, so GPU messages go through host memory: {doubt.reason}"
    return Finding(check, "warning", message, doubt.remedy)


def gpu_messages(trial: GpuTrial) -> Finding:
    check = "GPU messages"
    if not trial.is_correct:
        fix = "Do not train like this. Report it to the site, and try HPCSHARD_CUDA_AWARE=0"
        return Finding(check, "error", "a message between GPUs arrived damaged", fix)
    places = [
        ("within a node", trial.within, _LEAST_GAIN_WITHIN),
        ("between nodes", trial.between, _LEAST_GAIN_BETWEEN),
    ]
    figures = [
        f"{where}, "
        + " and ".join(f"{rates[path] / 1e9:.3g} GB/s {path}" for path in sorted(rates))
        for where, rates, _ in places
        if rates
    ] or ["one rank has no link to measure"]
    message = "; ".join([*figures, f"a copy on the GPU moves {trial.copying / 1e9:.0f} GB/s"])
    for where, rates, gain in places:
        if "direct" in rates and rates["direct"] < gain * rates["staged"]:
            fix = (
                "Let a node's ranks see all its GPUs, and ask the site whether its MPI has CUDA "
                "IPC and GPUDirect RDMA. Meanwhile HPCSHARD_CUDA_AWARE=0 may be quicker"
            )
            message = f"MPI evidently passes them through the host {where}: {message}"
            return Finding(check, "warning", message, fix)
    return Finding(check, "ok", message)


def collective(trial: Trial, size: int) -> Finding:
    if not trial.is_correct:
        fix = "Do not train on these nodes. Report it to the site, and try another MPI"
        return Finding("collective", "error", "a sum over all ranks came out wrong", fix)
    if size == 1:
        message = "one rank has no link to measure; run under srun or mpiexec for that"
        return Finding("collective", "ok", message)
    bandwidth = TRIAL_BYTES * 2 * (size - 1) / size / trial.seconds  # What each rank must send.
    message = (
        f"a sum of {TRIAL_BYTES >> 20} MiB is right, at {bandwidth / 1e9:.2f} GB/s a rank; "
        f"one of 8 bytes takes {trial.latency * 1e6:.0f} us"
    )
    if bandwidth >= _SLOW_BYTES_A_SECOND:
        return Finding("collective", "ok", message)
    fix = "That is slow. Give each rank its own CPU, and load the MPI built for the site's fabric"
    return Finding("collective", "warning", message, fix)


def run_folder(folder: Path, ranks: Sequence[RankFacts], troubles: Sequence[str | None]) -> Finding:
    hosts = _by_host(ranks)
    if trouble := next(filter(None, troubles), None):
        where = {r.host: None for r, own in zip(ranks, troubles, strict=True) if own == trouble}
        fix = "Use a writable folder on the cluster's shared file system, not /tmp or a local disk"
        return Finding("run folder", "error", f"on {listed(where)}, {folder} is {trouble}", fix)
    scope = f"shared by all {len(hosts)} nodes"
    if len(hosts) == 1:
        scope = "only a launch on several nodes can show that it is shared"
    return Finding("run folder", "ok", f"{folder} is writable, and {scope}")


def _by_host(ranks: Iterable[RankFacts]) -> dict[str, list[RankFacts]]:
    hosts = defaultdict(list)
    for facts in ranks:
        hosts[facts.host].append(facts)
    return hosts
