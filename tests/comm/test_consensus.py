import pytest

import hpcshard as hs
from support import problem

SETUP = """
import sys
import hpcshard as hs
from mpi4py import MPI
unused, mesh = hs.Mesh(), hs.Mesh(pipeline={stages})
"""


@pytest.mark.parametrize("stages", [1, 2])
def test_a_collective_call_after_the_others_have_ended_ends_the_job(mpiexec, stages):
    script = "if mesh.rank == 0: hs.Sampler(9, mesh, batch=2, microbatch=1)"
    job = mpiexec(2, "-c", SETUP.format(stages=stages) + script, check=False, timeout=60)
    assert job.returncode == 1
    assert "hpcshard.Sampler(), but rank 1 has reached the end of the script" in job.stderr


def test_ranks_may_end_in_different_ways(mpiexec):
    script = "MPI.Finalize() if mesh.rank == 0 else sys.exit(0); print('after')"
    job = mpiexec(2, "-c", SETUP.format(stages=1) + script, timeout=60)
    assert (job.stdout, job.stderr) == ("after\n", "")


def test_a_call_on_one_rank_while_the_others_train_raises_on_all(ranks, tmp_path):
    def attempt():
        mesh, opt = problem.build()
        for name, call in {
            r"opt.digest\(\)": opt.digest,
            r"hpcshard.save\(\)": lambda: hs.save(tmp_path, opt),
            r"hpcshard.load\(\)": lambda: hs.load(tmp_path, opt),
        }.items():
            with pytest.raises(hs.HpcshardError, match=f"{name}, but rank 1 .* a training step"):
                call() if mesh.rank == 0 else opt.step()
        return opt.step().step

    assert ranks(3, attempt, timeout=60) == [1] * 3
