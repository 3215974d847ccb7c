"""What a rank can know of its launch before MPI starts, and what it needs of MPI after."""

from unittest import mock

import pytest

from hpcshard.comm.runtime import launched_local_rank


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, 0),
        ({"SLURM_LOCALID": "3"}, 3),
        ({"PMI_LOCAL_RANK": "1"}, 1),
        ({"PALS_LOCAL_RANKID": "2"}, 2),
        ({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "5"}, 5),  # Slurm counts MPICH's proxies.
        ({"SLURM_LOCALID": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, 0),
        ({"SLURM_LOCALID": "1", "MPI_LOCALRANKID": ""}, 1),
    ],
)
def test_the_innermost_launcher_gives_the_local_rank(environ, expected):
    assert launched_local_rank(environ) == expected


def test_the_launchers_local_rank_is_the_meshs_once_a_gpu_is_bound(ranks):
    def both(order):
        import os

        import hpcshard as hs

        rank = hs.Mesh().rank
        given = {"OMPI_COMM_WORLD_LOCAL_RANK": order[rank]} if order else {}
        with mock.patch.dict(os.environ, given):
            assert hs.Mesh().local_rank == rank
            with mock.patch("hpcshard.comm.mesh.gpu_at_start", lambda: 0):
                return launched_local_rank(os.environ), hs.Mesh().local_rank

    assert ranks(3, both, "201") == [(2, 2), (0, 0), (1, 1)]  # Open MPI goes by its placement.
    assert sorted(ranks(3, both, None)) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("level", ["funneled", "serialized"])
def test_a_thread_level_that_is_too_low_is_refused(mpiexec, level):
    script = "from hpcshard.comm import runtime; runtime.require_calls_from_any_thread('hooks do')"
    job = mpiexec(1, "-c", script, env={"MPI4PY_RC_THREAD_LEVEL": level}, check=False)
    assert bool(job.returncode) == (level == "funneled")
    assert ("at the thread level 'funneled'. Set MPI4PY_RC" in job.stderr) == (level == "funneled")
