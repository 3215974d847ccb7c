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


def train(path, device, dtype, stages, folder, until):
    """The steps that this launch took, and the digest."""
    with gpu.using(path):
        trainer, taken = gains.Trainer(device, dtype, stages), []
        with hs.Run(folder, trainer.opt, sampler=trainer.sampler) as run:
            for step in run.steps(until):
                trainer.step(step)
                taken.append(step)
        return taken, trainer.opt.digest()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("legs", LEGS.values(), ids=LEGS)
def test_one_to_five_ranks_take_turns(ranks, path, dtype, legs, tmp_path):
    digests = set()
    for number, (count, stages) in enumerate(legs):
        steps = list(range(number * STEPS_A_LEG, (number + 1) * STEPS_A_LEG))
        found = ranks(count, train, path, "cuda", dtype, stages, tmp_path / "gpu", steps[-1] + 1)
        folder = tmp_path / f"cpu{number}"
        ((_, expected),) = ranks(1, train, path, "cpu", dtype, stages and 1, folder, steps[-1] + 1)
        assert found == [(steps, expected)] * count
        digests.add(expected)
    assert len(digests) == len(legs)
