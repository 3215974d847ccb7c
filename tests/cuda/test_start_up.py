"""MPI must find a CUDA context as it starts. Where it may not have, the user is told."""

import json

import pytest

from support import gpu, jobs

TRAIN = """
import hpcshard as hs
from support import gpu, problem
mesh, opt = problem.build(mesh={"device": "cuda"})
problem.train(opt, mesh, 1, gpu.gradients)
print(opt._engine.transport.path)
"""
MPI_FIRST = "from mpi4py import MPI\n"
CONTEXT = """
import os, cupy
from hpcshard.comm.runtime import launched_local_rank
cupy.cuda.Device(launched_local_rank(os.environ) % cupy.cuda.runtime.getDeviceCount()).use()
cupy.zeros(1)
"""
REMEDY = 'Create hpcshard.Mesh(device="cuda") before any other mesh and before anything imports'


@pytest.mark.parametrize(
    "opening",
    ["", "import hpcshard; hpcshard.auto_mesh(1e6, microbatches=2, device='cuda', cluster=FILE)"],
    ids=["Mesh", "auto_mesh"],
)
def test_a_mesh_starts_cuda_first_and_takes_the_direct_path(mpiexec, opening, tmp_path):
    machine = {"devices": [{"count": 2, "type": "GPU", "memory": 80, "sp_gflops": 100}]}
    machine["interconnect"] = {"bandwidth": 50, "latency_us": 1}
    (tmp_path / "cluster.json").write_text(json.dumps({"nodes": 1, "machine": machine}))
    job = mpiexec(2, "-c", opening.replace("FILE", repr(str(tmp_path / "cluster.json"))) + TRAIN)
    assert job.stdout.count("direct") == 2
    assert "through" not in job.stderr


@pytest.mark.parametrize(
    "opening",
    [MPI_FIRST, MPI_FIRST + CONTEXT, "import hpcshard; hpcshard.Mesh()"],
    ids=["mpi4py", "mpi4py, then CuPy", "a plain mesh"],
)
def test_mpi_before_cuda_gets_one_warning_with_the_remedy(mpiexec, opening):
    job = mpiexec(2, "-c", opening + TRAIN)
    assert job.stderr.count(REMEDY) == 1
    # Only of Open MPI's own layer is it known that the direct path is lost.
    assert job.stdout.count("staged") == 2 * ("has dropped CUDA IPC" in job.stderr)
    assert gpu.ON_HARDWARE or "has dropped CUDA IPC" in job.stderr


def test_doctor_times_direct_and_staged_messages_beside_a_copy(mpiexec):
    job = mpiexec(2, jobs.HPCSHARD, "doctor", "--device", "cuda", "--json")
    found = {finding["check"]: finding for finding in json.loads(job.stdout)["findings"]}
    assert found["CUDA-aware MPI"]["level"] == "ok"
    for figure in ("within a node, ", " GB/s direct and ", " GB/s staged; a copy on the GPU moves"):
        assert figure in found["GPU messages"]["message"]
