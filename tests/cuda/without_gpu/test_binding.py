"""Which GPU a rank takes, and what it says when there is none or it is full."""

import gc
import re
import sys
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.device.binding import bind_gpu
from support import gpu, launcher, mock_cuda, problem


def seeing(masks, script):
    """CUDA reads which GPUs are visible only once, so these tests need jobs of their own."""
    return f"""if True:
        import os
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        os.environ["CUDA_VISIBLE_DEVICES"] = {masks}[int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])]
        import cupy, numpy as np, pytest, hpcshard as hs
        {script}
    """


@pytest.mark.parametrize(
    ("masks", "cards"),
    [(["0,1,2,3"] * 3, "012"), (["4", "6", "5"], "465"), (["0,1"] * 3, "010"), (["3"] * 3, "333")],
    ids=["sees all", "sees its own", "too few", "shares one"],
)
def test_the_node_local_rank_chooses_the_gpu(mpiexec, masks, cards):
    script = """
        from hpcshard.comm.runtime import gpu_at_start
        from hpcshard.device.binding import bind_gpu
        from support import gpu, problem
        mesh, opt = problem.build(mesh={"device": "cuda"})
        problem.train(opt, mesh, 1, gpu.gradients)
        assert opt.params["pair"].data.device_id == cupy.cuda.runtime.getDevice()
        assert gpu_at_start() == cupy.cuda.runtime.getDevice()
        bus_ids = mesh.sharding.gather((mesh.local_rank, bind_gpu(mesh.local_rank).bus_id))
        if rank == 0:
            print(*(bus_id for _, bus_id in sorted(bus_ids)))
    """
    job = mpiexec(3, "-c", seeing(masks, script))
    assert job.stdout.split() == [f"0000:0{card}:00.0" for card in cards]


def test_a_rank_without_a_gpu_fails_on_all(mpiexec):
    script = """
        # With smcuda, Open MPI hangs in MPI_Init if only some of a node's ranks have a context.
        os.environ["OMPI_MCA_btl"] = "self,sm"
        with pytest.raises(hs.HpcshardError) as caught:
            hs.Mesh(device="cuda")
        print(caught.value)
    """
    job = mpiexec(2, "-c", seeing(["0", ""], script))
    expected = "on rank 1: .*?none is visible .CUDA_VISIBLE_DEVICES is ''.*?--gpus-per-node"
    assert len(re.findall(expected, job.stdout)) == 2


def test_arrays_on_another_gpu(mpiexec):
    script = r"""
        cupy.cuda.runtime.setDevice(1)
        astray = cupy.ones(3)
        mesh = hs.Mesh(device="cuda")
        with pytest.raises(hs.HpcshardError, match=r"on cuda:1, but this rank's .* is cuda:0"):
            hs.ShardedOptimizer({"w": astray}, hs.SGD(), mesh)
        opt = hs.ShardedOptimizer({"w": np.ones(3)}, hs.SGD(), mesh)
        with pytest.raises(hs.HpcshardError, match=r"'w' .* on <CUDA Device 1>.*\(cuda:0\)"):
            opt.accumulate({"w": astray})
    """
    mpiexec(1, "-c", seeing(["0,1"], script))


def test_no_cupy():
    with (
        mock.patch.dict(sys.modules, {"cupy.cuda": None}),
        pytest.raises(hs.HpcshardError, match=r"needs CuPy.*pip install cupy-cuda12x"),
    ):
        bind_gpu(0)


@pytest.mark.parametrize(
    ("status", "driver", "expected"),
    [
        (35, 0, "needs an NVIDIA driver.*Run on a GPU node"),
        (35, 12040, r"supports CUDA 12\.4.*Install the CuPy for CUDA 12"),
        (100, 13000, "none is visible"),
        (999, 13000, "could not start .cudaErrorUnknown.*nvidia-smi"),
    ],
)
def test_the_real_cupys_errors_are_explained(status, driver, expected):
    from cupy.cuda import runtime

    with (
        mock.patch.object(runtime, "getDeviceCount", side_effect=runtime.CUDARuntimeError(status)),
        mock.patch.object(runtime, "driverGetVersion", return_value=driver),
        pytest.raises(hs.HpcshardError, match=expected),
    ):
        bind_gpu(0)


@pytest.mark.mpi
def test_the_real_cupy_without_a_gpu_ends_the_job_with_one_message():
    script = "import hpcshard; hpcshard.Mesh(device='cuda')"
    job = launcher.run(2, "-c", script, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert job.returncode != 0
    assert job.stderr.count('HpcshardError: device "cuda" needs') == 1


def test_one_rank_out_of_memory_at_the_start_fails_on_all(ranks):
    def attempt():
        mesh = hs.Mesh(device="cuda")
        gc.collect()  # Or CuPy would find room in the garbage of earlier tests.
        with (
            mock_cuda.leave_free(1 << 30 if mesh.rank == 0 else 50_000),
            pytest.raises(hs.HpcshardError, match=r"rank 1: cuda:0 is out of memory.*offload=True"),
        ):
            hs.ShardedOptimizer(problem.initial(), hs.AdamW(), mesh)

    ranks(2, attempt)


def test_out_of_memory_within_a_microbatch_ends_the_job(mpiexec):
    script = """if True:
        import os
        os.environ["HPCSHARD_CUDA_AWARE"] = "0"
        from support import gpu, mock_cuda, problem
        mesh, opt = problem.build(mesh={"device": "cuda"}, comm_buffer_mb=0.01)
        grads = gpu.gradients(opt.params, 0, 0)
        strided = grads["layer.w"].T.copy().T  # Packing it takes a contiguous copy.
        if mesh.rank == 0:
            mock_cuda.leave_free(0)
        opt.accumulate(iter((grads | {"layer.w": strided}).items()))
    """
    job = mpiexec(2, "-c", script, check=False)
    assert job.returncode != 0
    assert "cuda:0 is out of memory" in job.stderr
    assert job.stderr.count("staged through host memory") == 1


def test_each_rank_starts_mpi_on_its_own_gpu_and_is_warned_if_it_leaves_it(mpiexec):
    script = """if True:
        import hpcshard as hs
        from hpcshard.comm.runtime import gpu_at_start
        from support import problem
        mesh, _ = problem.build(mesh={"device": "cuda"})
        assert gpu_at_start() == mesh.local_rank
        problem.build(mesh={"device": "cuda", "comm": mesh.sharding.Split(0, -mesh.rank)})
    """
    job = mpiexec(2, "-c", script, env=gpu.environment() | {"CUDA_VISIBLE_DEVICES": "0,1"})
    assert job.stderr.count("hpcshard: ") == 1
    assert "MPI was started on GPU 1, but this rank now uses GPU 0" in job.stderr
