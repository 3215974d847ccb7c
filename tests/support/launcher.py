"""Starts real MPI jobs on this machine, with whichever mpiexec is first on the PATH."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"


def environment(**extra):
    """Lets any number of ranks share few cores, as root too, and import from tests/."""
    return {
        **os.environ,
        "PATH": os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)]),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "self,sm,vader",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_threads_pthreads_yield_strategy": "nanosleep",  # A mere yield still spins.
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        **extra,
    }


@functools.cache
def mpiexec_path(folders=None):
    path = shutil.which("mpiexec", path=folders or environment()["PATH"])
    assert path, "the tests need an mpiexec: run them with `make test`"
    return path


@functools.cache
def is_open_mpi():
    version = subprocess.run([mpiexec_path(), "--version"], capture_output=True, text=True)
    return "Open" in version.stdout


def start(count, *arguments, env=None, python=(sys.executable,), **options):
    """Start `python ARGUMENTS` on `count` ranks, or with no launcher if `count` is None."""
    env = environment(**env or {})
    launcher = [mpiexec_path(env["PATH"]), "-n", str(count)] if count else []
    command = [*launcher, *python, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, text=True, **options)


def kill(process):
    """End a process that `start` returned, and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)
    process.kill()
    process.wait()


def run(count, *arguments, timeout=120, check=True, **options):
    """Like `start`, but waits. Fails the test on a timeout or, with `check`, a non-zero status."""
    process = start(count, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill(process)
        output = "".join(process.communicate())
        raise AssertionError(f"still running after {timeout} s:\n{output}") from None
    finally:
        if process.poll() is None:
            kill(process)
    assert not (check and process.returncode), f"status {process.returncode}:\n{stdout}{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
