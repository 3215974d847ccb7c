"""A run on GPUs that stops and resumes on other rank counts ends with one CPU rank's weights."""

import pytest

import hpcshard as hs
from support import gains, gpu

# The ranks and the stages of each leg.
LEGS = {
    "sharded": [(1, None), (3, None), (5, None), (2, None), (4, None)],
    "pipeline": [(2, 2), (5, 5), (1, 1), (4, 2), (3, 3)],
}
STEPS_A_LEG = 2


def train(path, dtype, stages, folder, until):
    """The steps that this launch took, and the digest."""
    with gpu.using(path):
        trainer, taken = gains.Trainer("cuda", dtype, stages), []
        with hs.Run(folder, trainer.opt, sampler=trainer.sampler) as run:
            for step in run.steps(until):
                trainer.step(step)
                taken.append(step)
        return taken, trainer.opt.digest()


def uninterrupted(dtype, stages, count):
    """The digest after each step on the CPU."""
    trainer, digests = gains.Trainer("cpu", dtype, stages), []
    for step in range(count):
        trainer.step(step)
        digests.append(trainer.opt.digest())
    return digests


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", LEGS)
def test_one_to_five_ranks_take_turns(ranks, path, dtype, kind, tmp_path):
    total = STEPS_A_LEG * len(LEGS[kind])
    (expected,) = ranks(1, uninterrupted, dtype, 1 if kind == "pipeline" else None, total)
    assert len(set(expected)) == total
    for number, (count, stages) in enumerate(LEGS[kind]):
        start, stop = number * STEPS_A_LEG, (number + 1) * STEPS_A_LEG
        found = ranks(count, train, path, dtype, stages, tmp_path, stop)
        assert found == [(list(range(start, stop)), expected[stop - 1])] * count
