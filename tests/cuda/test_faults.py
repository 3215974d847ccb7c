"""A device fault on one rank ends the job, with its name, the rank and the host."""

import os

import pytest

SETTING = """
import contextlib, os, sys
import hpcshard as hs
from support import gpu, problem
mesh = hs.Mesh(device="cuda")
os.environ["HPCSHARD_CUDA_AWARE"] = str(int(sys.argv[1] == "direct"))

def failing(params, step, number):
    for at, item in enumerate(gpu.gradients(params, step, number).items()):
        if (mesh.rank, step, at) == (1, 1, 5):
            gpu.inject_assert()
        yield item
"""
SCENES = {
    "in a microbatch": """
mesh, opt = problem.build(mesh={"device": "cuda"}, comm_buffer_mb=0.02)
problem.train(opt, mesh, 3, failing)
""",
    "caught by the script": """
mesh, opt = problem.build(mesh={"device": "cuda"}, comm_buffer_mb=0.02)
with contextlib.suppress(RuntimeError):
    problem.train(opt, mesh, 3, failing)
""",
    "in the gather": """
mesh, opt = problem.build(mesh={"device": "cuda"}, comm_buffer_mb=0.02)
device = opt._engine.device
if mesh.rank == 1:
    device.update = lambda *_: gpu.inject_assert()
problem.train(opt, mesh, 1, gpu.gradients)
""",
    "in a layer": """
class Failing:
    params = {"w": problem.noise(3, "w")}

    def forward(self, x, context):
        x = gpu.to_gpu(problem.noise(4096, "x"))
        if mesh.rank == 1:
            gpu.inject_assert()
            gpu.to_host(x)
        return x, None

    def backward(self, saved, dy):
        return dy, {}

stages = hs.Mesh(device="cuda", pipeline=2)
pipe = hs.Pipeline([lambda _: Failing()] * 2, lambda y, *_: (0.0, y), stages, rule=hs.SGD())
pipe.step(hs.Sampler(8, stages, batch=4, microbatch=1).at(0), lambda _: (None, None))
""",
}


@pytest.mark.parametrize(
    ("scene", "path"), [*((scene, "direct") for scene in SCENES), ("in a microbatch", "staged")]
)
def test_a_failed_assert_ends_the_job(mpiexec, scene, path):
    job = mpiexec(2, "-c", SETTING + SCENES[scene], path, check=False)
    assert job.returncode != 0
    assert f"the GPU of rank 1 on {os.uname().nodename} has failed: CUDA_ERROR_ASSERT" in job.stderr
