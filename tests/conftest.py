import gc

import pytest
from hypothesis import HealthCheck, settings

from support import launcher, slurm
from support.optional import skip_unless_required
from support.pool import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

COMPILE_KERNELS = """
from hpcshard.core.dtypes import DTYPES
from hpcshard.device.cpu import CpuDevice
for dtype in DTYPES:
    CpuDevice().load_kernels(dtype)
"""


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Fills Numba's cache while the workers collect, or every rank would compile for itself."""
    config.add_cleanup(launcher.start(None, "-c", COMPILE_KERNELS).wait)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from support.ordering import LongFirst

    return LongFirst(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that torch has imported.


@pytest.fixture(scope="session")
def ranks():
    """Runs a function on real MPI ranks: `ranks(3, function, *arguments)`."""
    pools = Ranks()
    yield pools
    pools.finish()


@pytest.fixture(scope="session")
def mpiexec():
    """Runs a fresh job to its end: `mpiexec(3, script, *arguments)`."""
    return launcher.run


@pytest.fixture(scope="module")
def cluster():
    if obstacle := slurm.obstacle():
        skip_unless_required("REQUIRE_SLURM", f"no real Slurm: {obstacle}")
    cluster = slurm.Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "mpiexec"} & set(item.fixturenames):
            item.add_marker(pytest.mark.mpi)
