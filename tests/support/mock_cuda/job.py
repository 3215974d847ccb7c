"""The environment of a job on the mock driver, and what may keep one from running."""

import os
import platform
import shutil

from support import launcher
from support.mock_cuda import build

MPI = launcher.ROOT / ".venv" / "cuda-mpi"


def obstacle():
    """Why there can be no such job here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the mock driver needs Linux on x86-64"
    if not shutil.which("g++"):
        return "the mock driver needs g++"
    if not (MPI / "bin" / "mpiexec").exists():
        return "the CUDA-aware Open MPI is not installed: run `make cuda-mpi`"
    return None


def environment():
    """The mock driver, under the CUDA-aware Open MPI."""
    return driver_environment() | {
        "PATH": os.pathsep.join([str(MPI / "bin"), launcher.environment()["PATH"]]),
        "MPI4PY_LIBMPI": str(MPI / "lib" / "libmpi.so.40"),
        "OMPI_MCA_opal_cuda_support": "true",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm,smcuda",
    }


def driver_environment():
    """The mock driver, under the MPI of the other tests."""
    build.driver()  # Here, since Python carries on after an error in sitecustomize.
    return {
        "PYTHONPATH": os.pathsep.join([str(build.HERE / "startup"), str(launcher.ROOT / "tests")]),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_PATH": str(build.HERE),  # CuPy insists on finding CUDA's headers.
        "CUPY_ACCELERATORS": "",  # CUB's kernels come compiled, for cards only.
        "CUPY_CACHE_IN_MEMORY": "1",  # Keeps host code out of the user's cache of kernels.
    }
