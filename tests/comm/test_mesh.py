import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.comm.runtime import refuse_worlds_of_one
from hpcshard.core.grid import Grid
from support import two_nodes


def members(options):
    mesh = hs.Mesh(**options)
    return [axis.allgather(mesh.rank) for axis in (mesh.data, mesh.sharding, mesh.pipeline)]


def test_sharding_is_innermost_and_pipeline_outermost(ranks):
    assert ranks(4, members, {})[2] == [[2], [0, 1, 2, 3], [2]]
    assert ranks(4, members, {"data": 2})[2] == [[0, 2], [2, 3], [2]]
    assert ranks(4, members, {"sharding": 1})[2] == [[0, 1, 2, 3], [2], [2]]
    assert ranks(4, members, {"pipeline": 2})[1] == [[1], [0, 1], [1, 3]]


@pytest.mark.parametrize(
    ("options", "gives_comm", "expected"),
    [
        ({"sharding": 2}, False, [[0, 2], [1, 3], [0, 2], [1, 3]]),
        ({"sharding": 2}, True, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ({}, False, [[0, 1, 2, 3]] * 4),  # Scripts that deal microbatches by rank keep their bits.
    ],
)
def test_sharding_groups_under_a_cyclic_distribution(ranks, options, gives_comm, expected):
    def on_two_nodes():
        from mpi4py import MPI

        with two_nodes.cyclic():
            return members({**options, "comm": MPI.COMM_WORLD if gives_comm else None})[1]

    assert ranks(4, on_two_nodes) == expected


def test_a_mesh_on_part_of_the_job(ranks):
    def halves():
        from mpi4py import MPI

        mesh = hs.Mesh(comm=MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2))
        return mesh.rank, mesh.size, mesh.local_rank

    assert ranks(3, halves) == [(0, 2, 0), (0, 1, 0), (1, 2, 1)]


def test_plain_python_is_a_mesh_of_one(mpiexec):
    script = "import hpcshard as hs; m = hs.Mesh(); print(m.rank, m.size, m.sharding.size, m)"
    assert mpiexec(None, "-c", script).stdout == "0 1 1 Mesh(data=1, sharding=1, pipeline=1)\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"data": 2}, "needs a multiple of 2 ranks, but the job has 3"),
        (lambda rank: {"data": 1, "sharding": 1}, "needs 1 ranks, but the job has 3"),
        (lambda rank: {"pipeline": 0}, "pipeline must be a whole number"),
        (lambda rank: {"data": 1.5 if rank == 2 else 1}, "on rank 2: data must be a whole"),
        (lambda rank: {"device": "tpu"}, "device must be one of"),
        (lambda rank: {"comm": "world"}, "comm must be a live mpi4py intracommunicator"),
        (lambda rank: {"data": 3 if rank == 1 else 1}, "data is 1 on rank 0 but 3 on rank 1"),
    ],
)
def test_a_bad_mesh_raises_on_every_rank(ranks, options, message):
    def attempt():
        from mpi4py import MPI

        with pytest.raises(hs.HpcshardError, match=message):
            hs.Mesh(**options(MPI.COMM_WORLD.rank))

    ranks(3, attempt)


@given(st.integers(1, 64), st.integers(1, 64))
def test_every_slice_has_one_owner(data, sharding):
    grid = Grid(data, sharding, 1)
    assert sorted(map(grid.slice_of, range(grid.replicas))) == list(range(grid.replicas))


@pytest.mark.parametrize(
    ("environ", "library", "fix"),
    [
        ({"PALS_LOCAL_SIZE": "4"}, "MPICH 5.0.2", "Cray PALS started 4"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "MPICH 5.0.2", "srun --mpi=pmi2"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "Open MPI 5.0.11", "srun --mpi=pmix"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "MPICH 5.0.2", "mpiexec that belongs to MPICH"),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4"}, "MPICH 5.0.2", "torchrun started"),
    ],
)
def test_worlds_of_one_are_refused_with_the_fix(environ, library, fix):
    with pytest.raises(hs.HpcshardError, match="started 4 tasks") as caught:
        refuse_worlds_of_one(environ, library)
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("environ", "refused"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_NTASKS": "4"}, False),  # Plain python in a batch script.
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
    ],
)
def test_mesh_checks_the_launcher(mpiexec, environ, refused):
    job = mpiexec(None, "-c", "import hpcshard; hpcshard.Mesh()", env=environ, check=False)
    assert (job.returncode != 0) == ("world of one" in job.stderr) == refused


def test_only_comm_self_opts_out_of_the_launcher_check(ranks):
    def attempt():
        from mpi4py import MPI

        with mock.patch.dict(os.environ, OMPI_COMM_WORLD_SIZE="4"):
            with pytest.raises(hs.HpcshardError, match="world of one"):
                hs.Mesh(comm=MPI.COMM_WORLD.Dup())
            return hs.Mesh(comm=MPI.COMM_SELF).size

    assert ranks(1, attempt) == [1]


def test_without_an_mpi_library_import_works_and_mesh_names_the_fix(mpiexec):
    script = "import hpcshard; print('imported'); hpcshard.Mesh()"
    job = mpiexec(None, "-c", script, env={"MPI4PY_LIBMPI": "/nonexistent"}, check=False)
    assert job.stdout == "imported\n"
    assert "pip install mpich" in job.stderr
