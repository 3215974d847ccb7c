"""comm_buffer_mb="auto"."""

from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.sharding import tuning
from hpcshard.sharding.layout import Tensor
from support import problem

MIB = 1 << 20
SHAPES = {"large": (600, 1000), "bias": (7,), "frozen": (5,)}


def trained(comm_buffer_mb, stages=1):
    """The digest and the largest bucket."""
    mesh = hs.Mesh(pipeline=stages)
    params = problem.initial(shapes=SHAPES)
    if stages == 2:  # The second stage's weights would fit any bucket.
        params = {k: v for k, v in params.items() if (k == "large") == (mesh.pipeline.rank == 0)}
    opt = hs.ShardedOptimizer(
        params, hs.AdamW(), mesh, comm_buffer_mb=comm_buffer_mb, frozen="frozen"
    )
    problem.train(opt, mesh, 1)
    return opt.digest(), 4 * max(bucket.length for bucket in opt._engine.layout.buckets)


@pytest.mark.parametrize(("count", "stages"), [(3, 1), (4, 2)])
def test_the_bits_are_those_of_any_other_size(ranks, count, stages):
    ((expected, _),) = ranks(1, trained, None)
    assert {digest for digest, _ in ranks(count, trained, "auto", stages)} == {expected}


def test_all_ranks_take_the_size_that_is_quickest_for_the_slowest(ranks):
    def with_clocks_that_disagree():
        def timed(tensors, settings, comms):
            table = [{MIB: 1.0, 2 * MIB: 2.0}, {MIB: 9.0, 2 * MIB: 3.0}][comms.world.rank]
            return np.full(3, table.get(settings.bucket_bytes, 5.0))

        with mock.patch.object(tuning, "_timed_steps", timed):
            return trained("auto")[1]

    assert ranks(2, with_clocks_that_disagree) == [2 * MIB] * 2


def test_noise_does_not_displace_the_usual_size():
    assert tuning.quickest({1: 0.98, 2: 1.0, 4: 1.2}, usual=2) == 2
    assert tuning.quickest({1: 0.80, 2: 1.0, 4: 1.2}, usual=2) == 1


def test_trials_take_only_a_part_of_a_large_model():
    tensors = [Tensor("a", (9,), "float32", frozen=True)]
    tensors += [Tensor(name, (10, 10), "bfloat16", tie="b") for name in "bcd"]
    expected = [Tensor("b", (100,), "bfloat16"), Tensor("c", (25,), "bfloat16")]
    assert tuning.sample(tensors, 250) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["fast", "fast"], "comm_buffer_mb must be a number or 'auto', not 'fast'"),
        (["auto", None], "comm_buffer_mb is 'auto' on rank 0 but None on rank 1"),
    ],
)
def test_bad_values(ranks, given, message):
    def attempt():
        from mpi4py import MPI

        with pytest.raises(hs.HpcshardError, match=message):
            problem.build(comm_buffer_mb=given[MPI.COMM_WORLD.rank])

    ranks(2, attempt)
