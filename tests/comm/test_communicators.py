"""MPICH has 2,048 communicators. A mesh takes ten, and a pipeline one more."""

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.comm.runtime import library_name


def test_dropped_meshes_are_freed_and_those_that_any_rank_holds_are_not(mpiexec):
    script = """
import numpy as np, hpcshard as hs
from hpcshard.comm import communicators
ones = {"w": np.ones(3)}
opt = hs.ShardedOptimizer(ones, hs.SGD(lr=1), hs.Mesh())
alone = hs.Mesh().sharding
uneven = hs.Mesh()
if uneven.rank == 0:
    del uneven  # The other rank will still ask for it at exit.
for _ in range(300):
    mesh = hs.Mesh()
    mesh.data.Free()  # A user may do that.
    mesh.cycle = mesh
opt.accumulate(ones)
opt.step()
assert alone.allreduce(1) == 2 and not opt.params["w"].any()
assert len(communicators._registry().held) < 300"""
    assert mpiexec(2, "-c", script, timeout=240).returncode == 0


def test_dropped_pipelines_are_freed(ranks):
    class Scale:
        forward = backward = print

        def __init__(self, rng):
            self.params = {"w": np.ones(1)}

    def held_after_many():
        from hpcshard.comm import communicators

        mesh = hs.Mesh()
        before = len(communicators._registry().held)
        for _ in range(300):
            hs.Pipeline([Scale], print, mesh, rule=hs.SGD())
        return len(communicators._registry().held) - before

    assert ranks(1, held_after_many)[0] < 270


def test_holding_too_many_is_explained(mpiexec, ranks):
    if not ranks(1, lambda: library_name())[0].startswith("MPICH"):
        pytest.skip("other MPIs have far more")
    script = "import hpcshard as hs; meshes = [hs.Mesh() for _ in range(300)]"
    job = mpiexec(1, "-c", script, check=False, timeout=240)
    assert job.returncode == 1
    assert "could not make a communicator" in job.stderr and "Reuse one Mesh" in job.stderr
