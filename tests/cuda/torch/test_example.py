"""examples/finetune_hf.py on the GPU."""

import re

import pytest

from support.finetuning import TEXT, finetune, generate, make_model
from support.torch_gpu import DEVICE

pytest.importorskip("transformers")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_learns_and_no_resize_changes_a_bit(ranks, tmp_path, dtype):
    def run(count, *arguments):
        return ranks(count, finetune, tmp_path, "--device", DEVICE, "--dtype", dtype, *arguments)[0]

    ranks(1, make_model, tmp_path / "base")
    (tmp_path / "text").write_text(TEXT, "utf-8")
    first, second = run(2, "--steps", 5), run(3, "--steps", 25)
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", first + second)]
    assert losses[0] > losses[1] == losses[2] > 2 * losses[3]
    assert ranks(1, generate, tmp_path / "run" / "model") == ["the quick brown fox jumps över"]

    whole = run(1, "--steps", 25, "--run-dir", tmp_path / "whole")
    assert whole.splitlines()[-1] == second.splitlines()[-1]
    assert whole.splitlines()[-1].startswith("weights ")
