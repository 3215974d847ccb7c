"""Starts MPI on first use, and refuses a launch that MPI does not see as one job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hpcshard.core.errors import HpcshardError
from hpcshard.device.binding import bind_gpu, current_gpu

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# What each launcher tells its tasks of their number. The innermost launcher comes first.
_TASK_COUNTS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "PMI_SIZE": "the launcher",
    "PALS_LOCAL_SIZE": "Cray PALS",  # On this node. With PMIx it gives no total.
    "SLURM_STEP_NUM_TASKS": "srun",
}
# And of their number on their node.
_LOCAL_RANKS = (
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    *("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_RANK", "FLUX_TASK_LOCAL_ID"),
    "SLURM_LOCALID",
)
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


@dataclass(slots=True)
class Traffic:
    """What a watchdog needs to know of this process's messages, to tell slow from stuck."""

    count: int = 0
    """The exchanges that have finished."""
    meshes: int = 0
    """Those begun. With several, a rank may wait for ranks outside its run."""


traffic = Traffic()


@functools.cache
def gpu_at_start() -> int | None:
    """The GPU that had a context when MPI started. None also if the user started MPI.

    `mpi` makes the first call, whose answer stays.
    """
    return None if "mpi4py.MPI" in sys.modules else current_gpu()


@functools.cache
def mpi() -> Any:
    """The mpi4py.MPI module, with MPI started."""
    gpu_at_start()
    if "mpi4py.MPI" not in sys.modules:
        _yield_when_oversubscribed()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        first, *attempts = str(error).split("\n")  # One line for each library that it tried.
        raise HpcshardError(
            "no MPI library could be loaded. Load your site's (for example `module load openmpi`) "
            "or, where there is none, run `pip install mpich`. mpi4py said: "
            + "; ".join([first, *attempts[-1:]])
        ) from None
    return MPI


def before_finalize(callback: Callable[[], None]) -> None:
    """Call this while MPI still works, whoever finalizes it. Later callbacks come first."""
    pid, own = os.getpid(), mpi().COMM_SELF
    # MPI_Finalize first deletes COMM_SELF's attributes, which covers a user's own call of it.
    # mpi4py's call comes too late for Python code, so that atexit has to delete this one.
    key = own.Create_keyval(delete_fn=lambda *_: callback())
    own.Set_attr(key, None)
    atexit.register(lambda: os.getpid() != pid or mpi().Is_finalized() or own.Delete_attr(key))


def bind_gpu_before_mpi() -> None:
    """MPI looks for a CUDA context as it starts, and without one gives up its quick GPU paths.

    A rank that gets no GPU says so later, when all can hear it.
    """
    if "mpi4py.MPI" not in sys.modules:
        with contextlib.suppress(HpcshardError):
            bind_gpu(launched_local_rank(os.environ))


def launched_local_rank(environ: Mapping[str, str]) -> int:
    """This task's number on its node, as far as it can be known before MPI starts."""
    given = (environ.get(name, "") for name in _LOCAL_RANKS)
    return int(next(filter(str.isdecimal, given), 0))


def require_calls_from_any_thread(why: str) -> None:
    """Raise unless MPI lets threads take turns at calling it. `why` says who would."""
    levels = {getattr(mpi(), f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    if (granted := mpi().Query_thread()) < mpi().THREAD_SERIALIZED:
        raise HpcshardError(
            f"{why}, but {library_name()} runs at the thread level {levels[granted]!r}. Set "
            "MPI4PY_RC_THREAD_LEVEL=serialized, or load an MPI that was built with threads"
        )


def allows_concurrent_calls() -> bool:
    """Whether several threads may be inside MPI at once."""
    return bool(mpi().Query_thread() == mpi().THREAD_MULTIPLE)


def library_name() -> str:
    """The loaded MPI and its version, such as 'MPICH 5.0.2'."""
    vendor, version = mpi().get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def comm_world() -> Intracomm:
    """MPI_COMM_WORLD, once it is sure to hold all the tasks that the launcher started."""
    comm: Intracomm = mpi().COMM_WORLD
    if comm.size == 1:
        refuse_worlds_of_one(os.environ, library_name())
    return comm


def launched_tasks(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """If a launcher started this process among several: who, and the variable with their number."""
    counts = dict(_TASK_COUNTS)
    if "TORCHELASTIC_RUN_ID" in environ:
        counts = {"WORLD_SIZE": "torchrun", **counts}
    variable = next((name for name in counts if environ.get(name, "").isdecimal()), None)
    return (counts[variable], variable) if variable and int(environ[variable]) > 1 else None


def refuse_worlds_of_one(environ: Mapping[str, str], library: str) -> None:
    """Raise if a launcher started several tasks, given that MPI sees only this one."""
    if (launch := launched_tasks(environ)) is None:
        return
    launcher, variable = launch
    plugin = "pmix" if library.startswith("Open MPI") else "pmi2"
    raise HpcshardError(
        f"{launcher} started {environ[variable]} tasks ({variable}), but {library} sees "
        "each as a world of one, so that each would train alone and overwrite the others' files. "
        f"Launch with the mpiexec that belongs to {library}, or with `srun --mpi={plugin}`. "
        "For tasks that are meant to be independent, use Mesh(comm=MPI.COMM_SELF)"
    )


def _yield_when_oversubscribed() -> None:
    # MPICH's ranks spin while they wait, which starves the others when they share cores.
    # Open MPI notices that by itself.
    local_ranks = os.environ.get("MPI_LOCALNRANKS", "")
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has affinities.
        # A rank may be bound to one core, but its launcher has all that the job may use.
        if local_ranks.isdecimal() and int(local_ranks) > len(os.sched_getaffinity(os.getppid())):
            os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
