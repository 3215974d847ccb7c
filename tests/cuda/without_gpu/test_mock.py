"""The mock driver is as strict as the other tests count on."""

import ctypes
import json
from unittest import mock

import numpy as np
import pytest

from support import gpu, mock_cuda
from support.mock_cuda import job


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_without_the_mpi_tests_are_skipped_except_in_ci(monkeypatch, required, outcome):
    monkeypatch.setenv("REQUIRE_CUDA_MPI", required)
    with (
        mock.patch.object(job, "obstacle", return_value="no MPI"),
        pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no MPI") as caught,
    ):
        gpu.environment()
    assert caught.type is outcome.Exception


def test_the_host_cannot_touch_device_memory(mpiexec):
    script = """if True:
        import ctypes, cupy
        array = cupy.ones(3)
        print(array.sum(), flush=True)
        ctypes.string_at(array.data.ptr, 8)
    """
    done = mpiexec(None, "-c", script, check=False)
    assert (done.stdout, done.returncode) == ("3.0\n", -11)


def test_work_runs_only_when_it_is_waited_for_or_polled(ranks):
    def check():
        import cupy

        side = cupy.cuda.Stream(non_blocking=True)
        with side:
            late, later = cupy.ones(1001), cupy.empty(1001)
        assert np.isnan(late.get()).all()
        cupy.cuda.get_current_stream().wait_event(side.record())
        assert (late.get() == 1).all()

        with side:
            later[...] = 2
        event = side.record()
        assert not event.done and np.isnan(mock_cuda.host_view(later)).all()
        assert [event.done, event.done] == [False, True]
        assert (mock_cuda.host_view(later) == 2).all()

    ranks(1, check)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_blocking_streams_and_the_default_stream_wait_for_each_other(ranks, non_blocking):
    def waits():
        import cupy

        streams, ran = [cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=non_blocking)], []
        for first, second in (streams, streams[::-1]):
            first.launch_host_func(ran.append, None)
            second.synchronize()
            yield bool(ran)
            first.synchronize()
            ran.clear()

    assert ranks(1, lambda: list(waits())) == [[not non_blocking] * 2]


def test_freed_memory_is_overwritten(ranks):
    def check():
        import cupy

        array = cupy.ones(5)
        dangling = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, None)
        del array
        assert np.isnan(cupy.ndarray(5, float, cupy.cuda.MemoryPointer(dangling, 0)).get()).all()

        pinned = cupy.cuda.alloc_pinned_memory(8)
        address = ctypes.memset(pinned.ptr, 0, 8)
        del pinned
        assert ctypes.string_at(address, 8) == b"\xff" * 8

    ranks(1, check)


def test_kernels_run_or_fail(ranks):
    def check():
        import cupy

        values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
        with mock_cuda.counting() as counts:
            array = cupy.asarray(values)
            assert (array.sum(axis=1).get() == values.sum(axis=1)).all()
        assert counts.launches == {"cupy_sum": 1}
        assert (counts.cupy.from_host, counts.cupy.to_host, counts.cupy.waits) == (96, 32, 1)
        assert ((array[0].T @ array[1]).get() == values[0].T @ values[1]).all()
        assert ((array @ array.swapaxes(1, 2)).get() == values @ values.swapaxes(1, 2)).all()

        source = 'extern "C" __global__ void put(float* at, int value) { *at = VALUE; }'
        with pytest.raises(cupy.cuda.compiler.CompileException, match="__shfl_sync"):
            cupy.RawKernel(source, "put", ("-DVALUE=__shfl_sync(1, value, 0)",)).compile()
        module = cupy.cuda.Module()
        module.load(cupy.cuda.compiler.compile_using_nvrtc(source, ("-DVALUE=value",))[0])
        with pytest.raises(AssertionError, match=r"put takes \[8, 4\] bytes, not \[8, 8\]"):
            module.get_function("put")((1,), (1,), (array, np.int64(7)))

    ranks(1, check)


def test_a_kernel_that_comes_compiled_ends_the_process(mpiexec):
    done = mpiexec(None, "-c", "import cupy; cupy.random.default_rng(0).beta(1, 1, 3)", check=False)
    assert done.returncode and "cannot run this kernel" in done.stderr


@pytest.mark.parametrize("context_first", [True, False])
def test_open_mpi_copies_between_gpus_only_if_a_context_came_first(mpiexec, context_first):
    script = f"""if True:
        import cupy
        from support import mock_cuda
        if {context_first}:
            cupy.cuda.runtime.setDevice(0)
        from mpi4py.MPI import COMM_WORLD as world
        mine, theirs = cupy.ones(1 << 17), cupy.empty(1 << 17)
        cupy.cuda.runtime.deviceSynchronize()
        for _ in range(3):
            with mock_cuda.counting() as counts:
                world.Sendrecv(mine, 1 - world.rank, 0, theirs)
        assert (theirs.get() == 1).all()
        if world.rank == 0:
            print([counts.mpi.on_device, counts.mpi.through_host])
    """
    expected = [1 << 20, 0] if context_first else [0, 2 << 20]
    assert json.loads(mpiexec(2, "-c", script).stdout) == expected


def test_a_fault_strikes_in_stream_order_and_stays(mpiexec):
    script = """if True:
        import cupy, pytest
        from support import mock_cuda
        array, stream = cupy.ones(3), cupy.cuda.get_current_stream()
        before = stream.record()
        mock_cuda.inject_fault(mock_cuda.ECC_UNCORRECTABLE)
        after = stream.record()
        before.synchronize()
        assert not any(after.done for _ in range(100)) and not before.done
        for call in (after.synchronize, array.get, cupy.cuda.Stream, lambda: array.fill(1)):
            with pytest.raises(RuntimeError, match="cudaErrorECCUnc|CUDA_ERROR_ECC_UNC"):
                call()
        print("failed")
    """
    assert mpiexec(None, "-c", script).stdout == "failed\n"
