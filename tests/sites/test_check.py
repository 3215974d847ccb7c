"""`hpcshard check` on every example, and on the flaws that scripts have."""

import re
import sys

import pytest

from support import finetuning, forking, jobs
from support.checking import causes_in, check, flawed
from support.launcher import EXAMPLES

pytestmark = pytest.mark.mpi

SCRIPT = """
import contextlib, sys
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
import hpcshard as hs

flaw, mesh = sys.argv[1], hs.Mesh()
with torch.random.fork_rng():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
    rows = torch.randn(256, 8)
if flaw == "rank":
    torch.manual_seed(mesh.rank)
opt = hs.torch.shard(model, torch.optim.Adagrad(model.parameters()), mesh)
sampler = hs.Sampler(256, mesh, batch=32, microbatch=4)
ema, seen = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999)), 0
with hs.Run("run", opt, sampler=sampler) as run:
    if flaw != "ema":
        run.track(ema=ema)
    for step in run.steps(100):
        seen += flaw == "counter"
        for mb in sampler.at(step):
            with contextlib.nullcontext() if flaw in ("dropout", "rank") else hs.torch.seeded(mb):
                opt.backward((model(rows[mb.indices]) - seen).square().mean())
        opt.step()
        ema.update_parameters(model)
        for name in ("best.pt", "new.pt", "run/last.pt"):
            if mesh.rank == 0:
                torch.save(ema.state_dict(), name)
                assert torch.load(f=name)["n_averaged"] == ema.n_averaged
"""

SAVING_TRAINER = """
import runpy, sys, transformers
usual = transformers.TrainingArguments
changes = {"save_steps": 1, "save_total_limit": 1, "eval_strategy": "steps", "eval_steps": 2}
transformers.TrainingArguments = lambda *args, **options: usual(*args, **options | changes)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""

SAVING_LIGHTNING = """
import runpy, sys, lightning
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
usual = lightning.Trainer
callbacks = [
    ModelCheckpoint("kept", every_n_train_steps=1, save_last="link"),
    LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint("kept/last.ckpt")),
    LambdaCallback(on_train_start=lambda trainer, _: open(f"{trainer.log_dir}/notes", "w").close()),
    WeightAveraging(),
]
changes = {"logger": True, "enable_checkpointing": True, "limit_train_batches": 12}
lightning.Trainer = lambda **options: usual(**options | changes, callbacks=callbacks)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(
    ("flaw", "cause", "expected"),
    [
        (
            "dropout",
            "NOT REPEATABLE",
            r"(?s)step 1, in\n  gradients: '0.bias'.*generator of 'torch'",
        ),
        ("rank", "DEPENDS ON THE RANK", r"(?s)step 1, in\n  gradients: .*Take no seed"),
        ("counter", "STATE LOST ON RESUME", r"(?s)step 4, in\n  gradients: .*'seen'.*run\.extra"),
        ("ema", "STATE LOST ON RESUME", r"(?s)step 4, in\n  untracked.*'ema.module.*run\.track"),
    ],
)
def test_the_usual_flaws_are_named(tmp_path, flaw, cause, expected):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "best.pt").write_text("a month's work")
    output = check(tmp_path, *forking.python(torch=True), "train.py", flaw, status=1)
    assert causes_in(output) == [cause] and re.search(expected, output), output


@pytest.mark.parametrize(
    ("flaws", "causes", "expected"),
    [
        (["init"], ["NOT REPEATABLE"], r"at the start.*\n  weights: 'w'\nUsual fix: Seed"),
        (["late"], ["NOT REPEATABLE"], r"at step 5, in\n  gradients: 'b', 'w'"),
        (["rank"], ["DEPENDS ON THE RANK"], r"(?s)one on 2 first differ at step 1.*'own_rng'"),
        (["1", "own clock"], ["DEPENDS ON THE RANK"], "'timer, which differs from rank.*\nstage=1"),
        (["tracked"], ["STATE LOST ON RESUME"], r"in\n  tracked objects: 'forgetful.total'\n"),
        (["periodic"], ["STATE LOST ON RESUME"], "resumed from step 2 first differ at step 3"),
        (
            ["ema", "three", "overflow"],
            ["DEPENDS ON THE RANK", "STATE LOST ON RESUME"],
            r"(?s)on 3 first differ at step 10.*weights: 'update_average.update.__self__.values.w'",
        ),
    ],
)
def test_the_cause_is_named(tmp_path, flaws, causes, expected):
    output = check(tmp_path, *flawed(*flaws), status=1)
    assert causes_in(output) == causes, output
    assert re.search(expected, output), output


def test_a_pipeline_gets_the_ranks_that_it_needs(tmp_path):
    gpt = *forking.python(), jobs.GPT, "--pipeline=2", "--dtype=float16"
    assert "on 2, 4 and 6 ranks" in check(tmp_path, "--steps=2", *gpt)


@pytest.mark.parametrize("example", ["minimal.py", "train_gpt.py"])
def test_numpy_examples(tmp_path, example):
    assert "Note" not in check(tmp_path, *forking.python(), EXAMPLES / example)


def test_the_jax_example(tmp_path):
    (tmp_path / "empty").mkdir()
    check(tmp_path / "empty", sys.executable, EXAMPLES / "jax_spectral.py", "--data=../heat.h5")


def test_the_fine_tuning_example(tmp_path):
    finetuning.make_model(tmp_path / "base")
    (tmp_path / "text").write_text(finetuning.TEXT)
    options = "--model=base --text=text --length=8 --batch=6 --held-out=3 --muon"
    check(tmp_path, *forking.python(torch=True), EXAMPLES / "finetune_hf.py", *options.split())


@pytest.mark.parametrize(
    ("wrapper", "example", "theirs"),
    [
        (SAVING_TRAINER, "trainer_lora.py", "runs/lora/checkpoint-1/model.safetensors"),
        (SAVING_LIGHTNING, "lightning_convnet.py", "kept/last.ckpt"),
    ],
    ids=["Trainer", "Lightning"],
)
def test_frameworks_pass_and_their_own_checkpoints_stay(tmp_path, wrapper, example, theirs):
    (tmp_path / "saving.py").write_text(wrapper)
    (tmp_path / theirs).parent.mkdir(parents=True)
    (tmp_path / theirs).write_text("a month's work")
    output = check(tmp_path, *forking.python(torch=True), "saving.py", EXAMPLES / example)
    assert f"6 steps of {tmp_path}/runs/" in output
