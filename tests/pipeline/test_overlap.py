"""`overlap=True` with layers of NumPy arrays."""

import copy
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from support import layers, two_nodes
from support.late_messages import late_gathers

SMALL = {"comm_buffer_mb": 1e-9, "batch": 14, "microbatch": 2}


class Wide(layers.Dense):
    """With a weight that spans all replicas' slices."""

    def __init__(self, rng):
        super().__init__(rng)
        self.params["shift"] = rng.standard_normal(1500) / 100

    def forward(self, x, context):
        return super().forward((x[0] + self.params["shift"].sum(), x[1]), context)

    def backward(self, saved, dy):
        dx, gradients = super().backward(saved, dy)
        return dx, dict(gradients) | {"shift": np.full(1500, dx[0].sum() / 100)}


def built(stages, overlap, axes=None, **options):
    mesh, model = hs.Mesh(pipeline=stages, **axes or {}), layers.model(a=Wide, d=Wide)
    with mock.patch.object(hs, "Mesh", lambda **_: mesh):
        return layers.pipeline(stages, model, overlap=overlap, **SMALL | options)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_every_schedule_keeps_its_bits(ranks, schedule):
    def trained(stages, overlap, data):
        with late_gathers():
            pipe, sampler = built(stages, overlap, {"data": data, "presum": 3}, schedule=schedule)
            results = [pipe.step(sampler.at(step), layers.load) for step in range(3)]
            return results, pipe.evaluate(sampler.at(0), layers.load), pipe.digest()

    (expected,) = ranks(1, trained, 1, False, 1)
    for count, stages, data in [(4, 1, 2), (4, 2, 2), (3, 1, 1)]:
        assert ranks(count, trained, stages, True, data) == [expected] * count


@pytest.mark.parametrize("keeps_a_view", [False, True])
def test_reads_between_steps(ranks, keeps_a_view):
    def watched(overlap):
        with late_gathers(), mock.patch("hpcshard.comm.consensus.log") as log:
            pipe, sampler = built(1, overlap)
            kept, seen = pipe.params["a.shift"][1:].view(np.int64) if keeps_a_view else 0, []
            for step in range(3):
                pipe.step(sampler.at(step), layers.load)
                seen += [np.sum(kept), pipe.layers["d"].params["shift"].sum()]
                pipe.params["a.shift"] /= 2
                pipe.layers["d"].params["shift"] *= 3
                seen.append(copy.deepcopy(pipe.layers["a"]).params["shift"].sum())
            messages = [call.args[1] for call in log.warning.call_args_list]
            return seen, pipe.digest(), [m for m in messages if "steps wait for 'a.shift'" in m]

    ((*expected, _),) = ranks(1, watched, False)
    (*first, warnings), (*second, _) = ranks(2, watched, True)
    assert first == second == expected and len(warnings) == keeps_a_view


def test_one_rank_reads_while_those_that_relay_for_it_are_in_their_own_collective(ranks):
    def check():
        with two_nodes.cyclic():
            pipe, sampler = built(1, True, {"presum": 4})
        from mpi4py import MPI

        for step in range(3):
            pipe.step(sampler.at(step), layers.load)
            first = MPI.COMM_WORLD.bcast(None if MPI.COMM_WORLD.rank else sum_of(pipe))
            assert first == sum_of(pipe)

    def sum_of(pipe):
        return sum(weight.sum() for weight in pipe.params.values())

    ranks(4, check)


SCRIPT = """
from support import layers
pipe, sampler = layers.pipeline(1, overlap=True)
pipe.step(sampler.at(0), layers.load)
"""


def test_a_script_may_end_right_after_a_step(mpiexec):
    assert mpiexec(3, "-c", SCRIPT).stderr == ""


def test_a_script_may_finalize_mpi_while_weights_are_under_way(mpiexec):
    slow = "import hpcshard.comm.transport as t; t._POLL_SECONDS = 0.5"
    last = "from mpi4py import MPI; MPI.Finalize(); print(len([*pipe.params.values()]) > 0)"
    job = mpiexec(3, "-c", slow + SCRIPT + last)
    assert (job.stdout.count("True"), job.stderr) == (3, "")


def test_without_threads_it_is_turned_off_with_a_warning(mpiexec):
    first = "import os; os.environ['MPI4PY_RC_THREAD_LEVEL'] = 'serialized'"
    assert mpiexec(2, "-c", first + SCRIPT).stderr.count("overlap=True has no effect") == 1
