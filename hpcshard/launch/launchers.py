"""The command lines of srun and of each kind of mpiexec, and which hosts they can reach."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host, total_slots
from hpcshard.launch.schedulers import slurm
from hpcshard.launch.schedulers.base import Scheduler

OVERLAP = {"SLURM_OVERLAP": "1"}
"""A step that lost a node can keep its CPUs on the others. With this, srun does not wait for it."""

_ASK_LIBRARY = "from hpcshard.comm.runtime import mpi; print(mpi().Get_library_version())"
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MPI4PY_LIBMPI")
# The allocation's first shape, which srun would hold against a step of another.
_STALE = re.compile(r"SLURM_(NTASKS(_PER_NODE)?|NPROCS|CPUS_PER_(GPU|TASK)|DISTRIBUTION|HOSTFILE)")
_PROBE_SECONDS = 30
_SPLIT = 8
_PROBES_AT_ONCE = 32


class Launcher(Protocol):
    environment: dict[str, str]

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        """The words that start one rank a slot. May write the file `listing`."""


def locate(name: str) -> str | None:
    """On the PATH, or else in this Python's environment, which need not be activated."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def find_launcher(given: str | None, scheduler: Scheduler) -> Launcher:
    """The launcher with the command line `given`, or else the scheduler's own."""
    try:
        name, *options = shlex.split(scheduler.launcher if given is None else given)
    except ValueError:
        raise HpcshardError(
            f"--launcher must be a command line, such as 'srun --mpi=pmix', not {given!r}"
        ) from None
    program = locate(name)
    if program is None:
        raise HpcshardError(
            f"the launcher {name!r} is not on the PATH. Load your site's MPI or Slurm module, or "
            "name another with --launcher. Where there is no MPI, run `pip install mpich`"
        )
    if Path(program).name != "srun":
        return Mpiexec(program, options)
    if scheduler.launcher != "srun":
        raise HpcshardError("--launcher srun needs an allocation. Use sbatch or salloc first")
    return Srun(program, options, scheduler.cpus_per_rank)


class Mpiexec:
    def __init__(self, program: str, options: list[str]) -> None:
        self._program, self._options = program, options
        self.environment = dict(os.environ)
        version = _output_of([program, "--version"], self.environment).stdout
        self.is_open_mpi = bool(re.search("Open ?MPI|OpenRTE|Spectrum", version))

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        joint = " slots=" if self.is_open_mpi else ":"
        lines = (" ".join([f"{host.name}{joint}{host.slots}", *host.options]) for host in hosts)
        listing.write_text("".join(f"{line}\n" for line in lines))
        if "," in str(listing):  # Open MPI would split a folder's name such as lr=1,seed=2.
            listing = Path("/proc/self/cwd", os.path.relpath(listing))
        words = ["--hostfile" if self.is_open_mpi else "-f", str(listing)]
        if self.is_open_mpi:
            words += [word for name in _FORWARDED if name in os.environ for word in ("-x", name)]
            if not any("-bind-to" in option or "PE=" in option.upper() for option in self._options):
                words += ["--bind-to", "none"]  # Else all of a rank's threads may get one core.
        return [self._program, *self._options, *words, "-n", str(total_slots(hosts))]


class Srun:
    def __init__(self, program: str, options: list[str], cpus_per_rank: int) -> None:
        self._program, self._options, self._cpus = program, options, cpus_per_rank
        self.environment = {k: v for k, v in os.environ.items() if not _STALE.fullmatch(k)}
        if others := re.sub(r"cpu[:=]\d+,?", "", self.environment.pop("SLURM_TRES_PER_TASK", "")):
            self.environment["SLURM_TRES_PER_TASK"] = others.strip(",")
        is_chosen = any(option.startswith("--mpi") for option in options)
        if not is_chosen and "SLURM_MPI_TYPE" not in os.environ:
            plugin = fitting_plugin(library_banner(), slurm.ask(program, "--mpi=list"))
            self._options = [f"--mpi={plugin}", *options]

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        if len({host.slots for host in hosts}) == 1:
            names = [host.name for host in hosts]
            shape = [f"--nodes={len(hosts)}", f"--ntasks-per-node={hosts[0].slots}"]
        else:
            names = [host.name for host in hosts for _ in range(host.slots)]
            shape = ["--distribution=arbitrary"]
        listing.write_text("".join(f"{name}\n" for name in names))
        return [
            self._program,
            *shape,
            f"--ntasks={total_slots(hosts)}",
            f"--nodelist={listing}",
            f"--cpus-per-task={self._cpus}",
            "--kill-on-bad-exit=1",
            "--export=ALL",
            *self._options,
        ]


def plugins_for(banner: str) -> tuple[str, ...]:
    """The values of srun's --mpi that suit the MPI with this version text, the best first."""
    if version := re.search(r"Open MPI v(\d+)", banner):
        return ("pmix",) if int(version[1]) >= 5 else ("pmix", "pmi2")
    if "CRAY MPICH" in banner.upper():
        return ("cray_shasta", "pmi2")
    return ("pmix",) if re.search(r"--with-pmi(x\b(?!=no)|=pmix)", banner) else ("pmi2",)


def fitting_plugin(banner: str, listing: str) -> str:
    """`listing` is what `srun --mpi=list` prints."""
    wanted = plugins_for(banner)
    for plugin in wanted:
        if plugin in listing.split():
            return plugin
    library = " ".join(banner.strip().partition("\n")[0].partition(",")[0].split())
    raise HpcshardError(
        f"{library} needs `srun --mpi={wanted[0]}`, which this Slurm lacks. Load an MPI that was "
        "built for this cluster, or pass --launcher mpiexec"
    )


def library_banner() -> str:
    """Asked in another process and without starting MPI."""
    env = os.environ | {"MPI4PY_RC_INITIALIZE": "0"}
    done = _output_of([sys.executable, "-c", _ASK_LIBRARY], env)
    if done.returncode:
        raise HpcshardError(done.stdout.rpartition("HpcshardError: ")[2].strip())
    return done.stdout


def _output_of(command: list[str], env: dict[str, str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=300,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HpcshardError(f"cannot run {command[0]}: {error}") from None


def unreachable(hosts: list[Host], launcher: Launcher, folder: Path) -> list[Host]:
    """The hosts on which the launcher cannot start a process, which a scheduler is slow to notice.

    It takes one launch if all is well. Groups that fail are split until hosts stand alone.
    """

    def answers(index: int, group: list[Host]) -> bool:
        command = launcher.command([replace(h, slots=1) for h in group], folder / f"probe-{index}")
        with subprocess.Popen(
            [*command, "true"],
            env=launcher.environment | OVERLAP,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            try:
                return process.wait(_PROBE_SECONDS) == 0
            except subprocess.TimeoutExpired:
                process.kill()
                return False

    lost: list[Host] = []
    groups = [hosts] if len(hosts) > 1 else []
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        while groups:
            verdicts = pool.map(answers, range(len(groups)), groups)
            failed = [group for group, is_up in zip(groups, verdicts, strict=True) if not is_up]
            lost += [group[0] for group in failed if len(group) == 1]
            large = [group for group in failed if len(group) > 1]
            groups = [
                part for group in large for at in range(_SPLIT) if (part := group[at::_SPLIT])
            ]
    # If nothing starts anywhere, the launcher is at fault, and a real launch will show how.
    return [] if len(lost) == len(hosts) else lost
