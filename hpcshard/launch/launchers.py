"""The command lines of srun and of each kind of mpiexec, and which hosts they can reach."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import Enum
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host, total_slots
from hpcshard.launch.rank import NOT_EXECUTABLE, NOT_FOUND
from hpcshard.launch.schedulers.base import Scheduler
from hpcshard.launch.schedulers.slurm import Slurm, major_version

OVERLAP = {"SLURM_OVERLAP": "1"}
"""A step that lost a node can keep its CPUs on the others. With this, srun does not wait for it."""

_ASK_LIBRARY = "from hpcshard.comm.runtime import mpi; print(mpi().Get_library_version())"
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MPI4PY_LIBMPI")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PROBE_SECONDS = 30
_SPLIT = 8
_PROBES_AT_ONCE = 32


class Kind(Enum):
    """The launchers, each with a pattern for what its --version prints. The first match counts."""

    OPEN_MPI = "Open ?MPI|OpenRTE|Spectrum"
    INTEL = r"Intel\(R\) MPI"
    HYDRA = "HYDRA"
    PALS = r"^(mpiexec|mpirun) version \d"
    SRUN = r"^slurm(-wlm)? \d"
    UNKNOWN = ""


class Launcher(Protocol):
    environment: dict[str, str]

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        """The words that start one rank a slot. May write the file `listing`."""


def locate(name: str) -> str | None:
    """On the PATH, or else in this Python's environment, which need not be activated."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def find_launcher(given: str | None, scheduler: Scheduler) -> Launcher:
    """The launcher with the command line `given`, or else the scheduler's own.

    It may stand behind `env` or a site's wrapper. Its name tells its kind, or else its --version.
    """
    try:
        name, *options = shlex.split(scheduler.launcher if given is None else given)
    except ValueError:
        raise HpcshardError(
            f"--launcher must be a command line, such as 'srun --mpi=pmix', not {given!r}"
        ) from None
    if _ASSIGNMENT.match(name):
        name, options = "env", [name, *options]
    program = locate(name)
    if program is None:
        raise HpcshardError(
            f"the launcher {name!r} is not on the PATH. Load your site's MPI or Slurm module, or "
            "name another with --launcher. Where there is no MPI, run `pip install mpich`"
        )
    words = [program, *options]
    names = [Path(word).name if "=" not in word else "" for word in words]
    # After an mpiexec, srun is the value of an option such as -launcher-exec.
    if "srun" in takewhile(lambda name: not name.startswith(("mpiexec", "mpirun")), names):
        split = names.index("srun") + 1
    else:
        split, kind = len(words), kind_of(words)
        if not (kind is Kind.SRUN or (kind is Kind.UNKNOWN and "srun" in names[0])):
            return Mpiexec(words, kind, scheduler)
    if not (isinstance(scheduler, Slurm) and scheduler.has_allocation):
        raise HpcshardError("--launcher srun needs an allocation. Use sbatch or salloc first")
    return Srun(words[:split], words[split:], scheduler)


def kind_of(words: list[str]) -> Kind:
    """What the launcher that these words start says that it is."""
    done = _output_of([*words, "--version"], dict(os.environ))
    if done.returncode in (NOT_EXECUTABLE, NOT_FOUND):
        raise HpcshardError(f"cannot run the launcher {shlex.join(words)}: {done.stdout.strip()}")
    return next(kind for kind in Kind if re.search(kind.value, done.stdout, re.MULTILINE))


class Mpiexec:
    """Any MPI's own launcher. One of an unknown kind gets the options of MPICH's."""

    def __init__(self, words: list[str], kind: Kind, scheduler: Scheduler) -> None:
        self._words, self._kind, self._scheduler = words, kind, scheduler
        self._slurm = scheduler if isinstance(scheduler, Slurm) else None
        self.environment = dict(os.environ)
        if self._slurm:  # It starts its daemons with srun.
            self.environment = self._slurm.daemon_environment()
        if kind is Kind.INTEL:
            self.environment.setdefault("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", "0")
            if self._slurm:  # With a -machinefile it would turn to ssh.
                self.environment.setdefault("I_MPI_HYDRA_BOOTSTRAP", "slurm")
        elif kind is Kind.PALS:
            self.environment.pop("PALS_HOSTLIST", None)  # It would win over the file.

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        place = {Kind.OPEN_MPI: self._open_mpi, Kind.PALS: self._pals}.get(self._kind, self._hydra)
        options = [*place(hosts, listing), "-n", str(total_slots(hosts))]
        return [*self._gpus_of_daemons(hosts), *self._words, *options]

    def _gpus_of_daemons(self, hosts: Sequence[Host]) -> list[str]:
        if self._slurm is None:
            return []
        # Open MPI needs no daemon on its own host.
        own = os.environ.get("SLURMD_NODENAME") if self._kind is Kind.OPEN_MPI else None
        counts = [self._slurm.step_gpus.get(host.name, 0) for host in hosts if host.name != own]
        if not any(counts):
            return []
        if len(set(counts)) == 1:
            return ["env", f"SLURM_GPUS_PER_NODE={counts[0]}"]
        return ["env", "-u", "SLURM_OVERLAP", f"SLURM_GPUS={sum(counts)}"]  # See Srun._gpus.

    def _hydra(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        _write(listing, (" ".join([f"{h.name}:{h.slots}", *h.options]) for h in hosts))
        # Intel's ignores the counts in the file of -f.
        return ["-machinefile" if self._kind is Kind.INTEL else "-f", str(listing)]

    def _open_mpi(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        _write(listing, (" ".join([f"{h.name} slots={h.slots}", *h.options]) for h in hosts))
        if "," in str(listing):  # Open MPI would split a folder's name such as lr=1,seed=2.
            listing = Path("/proc/self/cwd", os.path.relpath(listing))
        words = ["--hostfile", str(listing)]
        words += [word for name in _FORWARDED if name in os.environ for word in ("-x", name)]
        if not _mentions(self._words, "(?i)-bind-to|\\bPE="):
            words += ["--bind-to", "none"]  # Else all of a rank's threads may get one core.
        # It keeps to a scheduler's slots, which may be fewer. Only Slurm's can be corrected.
        is_capped = self._scheduler.has_allocation and self._slurm is None
        if is_capped and not _mentions(self._words, "(?i)oversubscribe"):
            words.append("--oversubscribe")
        return words

    def _pals(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        """Its file holds bare names, and it fills each host with --ppn ranks in turn."""
        each = hosts[0].slots
        if any(host.slots != each for host in hosts[:-1]) or hosts[-1].slots > each:
            counts = " + ".join(str(host.slots) for host in hosts)
            raise HpcshardError(
                f"Cray PALS cannot place {counts} ranks: only the last host may have fewer than "
                "the others. Give all the same number, with --ranks-per-node"
            )
        _write(listing, (host.name for host in hosts))
        # It would otherwise copy the program to each host, and bind each rank to one CPU.
        words = ["--hostfile", str(listing), "--ppn", str(each), "--no-transfer"]
        if not _mentions(self._words, "-cpu-bind|PALS_CPU_BIND", "PALS_CPU_BIND"):
            words += ["--cpu-bind", "none"]
        return words


class Srun:
    """`start` runs srun. The user's `options` go after ours, so that they win."""

    def __init__(self, start: list[str], options: list[str], slurm: Slurm) -> None:
        self._start, self._options, self._slurm = start, options, slurm
        self.environment = slurm.step_environment()
        if slurm.lacks_cpus:  # MPICH's ranks would spin while they wait.
            self.environment.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
        given = [*start[1:], *options]
        self._asks_for_gpus = not _mentions(given, r"^(-G|--gpus|--gres(=|$)|--ntasks-per-gpu)")
        if slurm.is_rank_per_gpu and not _mentions(given, "(?i)cpu.bind", "SLURM_CPU_BIND"):
            self._options = ["--cpu-bind=none", *options]  # A rank moves to its GPU's CPUs itself.
        if not _mentions(given, "^--mpi|^SLURM_MPI_TYPE=", "SLURM_MPI_TYPE"):
            self._options = [f"--mpi={self._plugin()}", *self._options]

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        if len({host.slots for host in hosts}) == 1:
            _write(listing, (host.name for host in hosts))
            shape = [f"--nodes={len(hosts)}", f"--ntasks-per-node={hosts[0].slots}"]
        else:
            _write(listing, (host.name for host in hosts for _ in range(host.slots)))
            shape = ["--distribution=arbitrary"]
        shape += [f"--ntasks={total_slots(hosts)}", f"--nodelist={listing}"]
        cpus = self._slurm.cpus_per_rank
        shape.append("--overcommit" if self._slurm.lacks_cpus else f"--cpus-per-task={cpus}")
        shape += self._gpus(hosts) if self._asks_for_gpus else []
        return [*self._start, *shape, "--kill-on-bad-exit=1", "--export=ALL", *self._options]

    def _gpus(self, hosts: Sequence[Host]) -> list[str]:
        """The options that give the step all the job's GPUs on its hosts."""
        counts = [self._slurm.step_gpus.get(host.name, 0) for host in hosts]
        if not any(counts):
            return []
        is_overlapping = "SLURM_OVERLAP" in self.environment or "--overlap" in self._options
        is_uneven = len(set(counts)) > 1
        # Of a total, an overlapping step gets just one GPU on each node but the last.
        if is_uneven and not is_overlapping:
            return [f"--gpus={sum(counts)}"]
        if is_uneven and self._slurm.is_rank_per_gpu:
            # 22.05 would then name no GPU at all, so there a rank sees only its own.
            return ["--gpus-per-task=1", *["--gpu-bind=none"] * (major_version() >= 24)]
        return [f"--gpus-per-node={min(counts)}"]

    def _plugin(self) -> str:
        try:
            banner = library_banner()
        except HpcshardError as error:
            raise HpcshardError(
                f"{error}. If only the ranks' container has an MPI, name srun's plugin for it, as "
                "in --launcher 'srun --mpi=pmi2'"
            ) from None
        listing = _output_of([*self._start, "--mpi=list"], self.environment)
        if listing.returncode:
            raise HpcshardError(f"cannot run {shlex.join(self._start)}: {listing.stdout.strip()}")
        return fitting_plugin(banner, listing.stdout)


def _mentions(words: Iterable[str], pattern: str, variable: str = "") -> bool:
    """Whether the user has chosen something, in a launcher's words or in its variable."""
    return variable in os.environ or any(re.search(pattern, word) for word in words)


def _write(listing: Path, lines: Iterable[str]) -> None:
    listing.write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")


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
