"""These tests run on the mock driver, or on a real GPU under `make test-gpu`."""

import functools

import pytest

from support import gpu, launcher
from support.gpu import ON_HARDWARE
from support.pool import Ranks

# The first need the mock's counters and faults, or no driver at all. The mock cannot run torch.
collect_ignore = ["without_gpu"] if ON_HARDWARE else ["torch"]


def pytest_collection_modifyitems(config):
    if ON_HARDWARE:
        from hpcshard import HpcshardError
        from hpcshard.device.binding import bind_gpu

        try:
            bind_gpu(0)
        except HpcshardError as error:
            pytest.exit(f"these tests need a GPU: {error}", returncode=1)


@pytest.fixture(scope="session")
def ranks():
    """As everywhere, but these ranks have a GPU."""
    pools = Ranks(gpu.environment(), "cuda")
    yield pools
    pools.finish()


@pytest.fixture(scope="session")
def mpiexec():
    return functools.partial(launcher.run, env=gpu.environment())


@pytest.fixture(params=["direct", "staged"])
def path(request):
    """How GPU arrays reach MPI: see support.gpu.using."""
    return request.param
