"""A resume compares the steps that it takes again with their records."""

import logging
from unittest import mock

import pytest

import hpcshard as hs
from support import problem


def launch(folder, *, wrong_from=99, key="grad_norm", own_loss=False, stage=2):
    """Its warnings. It saves step 2, and fails after step 5."""
    mesh, opt = problem.build(stage=stage)
    with (
        mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning,
        pytest.raises(InterruptedError),
        hs.Run(folder, opt, progress=False) as run,
    ):
        for total in (2, 6):
            for step in run.steps(total):
                if step == 5:
                    raise InterruptedError
                is_wrong = {key: step >= wrong_from}
                for number in problem.numbers_of(mesh):
                    grads = problem.gradients(opt.params, step, number)
                    grads["gain"] += is_wrong.get("grad_norm", 0)
                    opt.accumulate(grads, loss=1.0 + is_wrong.get("loss", 0))
                opt.step()
                if own_loss:
                    run.log(loss=float(mesh.size))
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


@pytest.mark.parametrize("options", [{}, {"own_loss": True}, {"stage": 1}])
def test_a_sound_run_is_silent_on_any_ranks(ranks, tmp_path, options):
    for count in (2, 3, 3):
        assert ranks(count, lambda: launch(tmp_path, **options)) == [[]] * count


@pytest.mark.parametrize(("key", "wrong_from"), [("grad_norm", 3), ("loss", 2), ("loss", 4)])
def test_the_first_step_that_differs_is_named_once(ranks, tmp_path, key, wrong_from):
    ranks(2, launch, tmp_path)
    (warning,), *others = ranks(3, lambda: launch(tmp_path, wrong_from=wrong_from, key=key))
    assert f"step {wrong_from + 1} was taken again with other bits: its {key} was" in warning
    assert "hpcshard check" in warning and others == [[], []]
