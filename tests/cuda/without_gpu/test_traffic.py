"""On the direct path, gradients, weights and activations stay on the GPUs."""

import pytest

from hpcshard.core.dtypes import DTYPES
from support import gains, gpu, mock_cuda

BOOKKEEPING_BYTES = 8 << 10
"""Tables, the norm and the losses. The smallest slice of one tensor is twice this."""


def counts_of_two_steps(path, dtype, stages):
    with gpu.using(path):
        trainer = gains.Trainer("cuda", dtype, stages)
        trainer.step(0)  # Open MPI agrees on IPC with a peer while it sends the first messages.
        with mock_cuda.counting() as counts:
            trainer.step(1)
            trainer.step(2)
    return counts


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("count", "stages"), [(2, None), (3, None), (4, None), (5, None), (3, 3), (4, 2)]
)
def test_nothing_passes_through_the_host_on_the_direct_path(ranks, count, stages, dtype):
    for counts in ranks(count, counts_of_two_steps, "direct", dtype, stages):
        assert counts.mpi.through_host == 0
        assert counts.cupy.through_host < BOOKKEEPING_BYTES
        assert counts.mpi.on_device > gains.WIDTH * DTYPES[dtype].itemsize


def test_all_of_it_does_on_the_staged_path(ranks):
    for counts in ranks(2, counts_of_two_steps, "staged", "bfloat16", None):
        assert counts.mpi.copies == 0
        assert min(counts.cupy.to_host, counts.cupy.from_host) > 2 * gains.WIDTH * gains.LAYERS
