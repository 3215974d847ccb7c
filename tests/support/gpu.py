"""Helpers for code that runs on ranks with a GPU, real or mock."""

import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import numpy as np

from support import mock_cuda, problem
from support.mock_cuda import job

TESTS = Path(__file__).resolve().parents[1]

_HARDWARE = {
    "PYTHONPATH": os.pathsep.join([str(TESTS), os.getenv("PYTHONPATH", str(TESTS.parent))]),
    "OMPI_MCA_btl": "^tcp,openib,uct,ofi",  # Leaves in smcuda, where there is one.
}

ON_HARDWARE = os.environ.get("HPCSHARD_TEST_GPU") == "1"
"""Set by `make test-gpu`."""

_SPIN = """extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 10000000;) {}
}"""


def environment():
    """For ranks that need a GPU. Skips the test where the mock cannot run, but fails it in CI."""
    if ON_HARDWARE:
        return _HARDWARE
    if obstacle := job.obstacle():
        from support.optional import skip_unless_required

        skip_unless_required("REQUIRE_CUDA_MPI", obstacle)
    return job.environment()


def delay_stream():
    """Hold up the current stream for some milliseconds. The mock's are always late."""
    if ON_HARDWARE:
        _spin()((1,), (1,), ())


def inject_assert():
    """Queue a kernel whose assert fails, which leaves the GPU unusable for this process."""
    import cupy

    if ON_HARDWARE:
        cupy.RawKernel('extern "C" __global__ void fail() { assert(0); }', "fail")((1,), (1,), ())
    else:
        mock_cuda.inject_fault(mock_cuda.ASSERT)


@functools.cache
def _spin():
    import cupy

    return cupy.RawKernel(_SPIN, "spin")


@contextlib.contextmanager
def using(path):
    """Optimizers made in this block send GPU arrays by that path: "direct" or "staged"."""
    from hpcshard.comm.cuda_aware import cuda_awareness

    if path == "direct":
        found = cuda_awareness()
        assert found.aware, f"{found.reason}. Use a CUDA-aware MPI, or ARGS='-k \"not direct\"'"
    with mock.patch.dict(os.environ, HPCSHARD_CUDA_AWARE="1" if path == "direct" else "0"):
        yield


def to_gpu(array):
    """Through integers, which every CuPy copies bit for bit."""
    import cupy

    array = np.asarray(array, order="C")
    return cupy.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)


def to_host(array):
    if isinstance(array, np.ndarray):
        return array
    return array.view(f"u{array.itemsize}").get().view(array.dtype)


def gradients(params, step, number, make=problem.gradients):
    """The test problem's gradients, made on the host so that they have the same bits."""
    grads = make({name: to_host(array) for name, array in params.items()}, step, number)
    delay_stream()
    return {name: to_gpu(gradient) for name, gradient in grads.items()}
