"""Starting from torch's tensors and files, and float8 on the way in and out."""

import argparse
import contextlib
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import hpcshard as hs
from hpcshard.cli.main import main as command
from support import torch_models as tm
from support.checkpoints import error_of
from support.pages import PAGES
from support.snippets import RECIPES

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu]


def assert_reads(path, tensors):
    weights = hs.read_weights(path)
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert f"torch.{weights[name].dtype}" == str(tensor.dtype)
        assert weights[name].shape == tensor.shape
        np.testing.assert_array_equal(weights[name].astype(float), tensor.detach().double())
        weights[name][...] = 1  # A copy, so that the next look-up is as the first.
        np.testing.assert_array_equal(weights[name].astype(float), tensor.detach().double())


def test_files_of_every_dtype_read_exactly(tmp_path):
    values = torch.arange(1, 7).reshape(2, 3)
    dtypes = [*FLOAT8, torch.bfloat16, torch.float32, torch.int64, torch.bool]
    tensors = {str(dtype): values.float().to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0).to(FLOAT8[0]), "empty": torch.ones(0, 2).to(FLOAT8[0])}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert_reads(tmp_path, tensors)

    tensors |= {"turned": values.bfloat16().T, "trained": nn.Parameter(torch.ones(2).bfloat16())}
    for name, content in {
        "plain.bin": tensors | {"_extra_state": {"seen": values}, "epoch": 3},
        "nano.pt": {"model": tensors, "optimizer": {"state": {}}, "loss": torch.tensor(0.5)},
        "lightning.ckpt": {"state_dict": tensors, "global_step": 3},
        "nested.PTH": {"model": {"module": tensors}},
    }.items():
        torch.save(content, tmp_path / name)
        assert_reads(tmp_path / name, tensors)
    old = {"w": values.float()}
    torch.save(old, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert_reads(tmp_path / "old.pt", old)


def test_a_file_without_plain_weights_is_refused(tmp_path):
    path, weights = tmp_path / "model.pt", {"w": torch.ones(2)}
    for content, expected in (
        ({"model": weights, "args": argparse.Namespace()}, "an object of argparse.Namespace"),
        (nn.Linear(1, 1), "weights-only loader refuses"),
        (torch.ones(2), "holds a Tensor"),
        ({"model": weights, "state_dict": weights}, "cannot tell where the weights are"),
        ({"generator": weights, "loss": torch.ones(1)}, "keys are 'generator', 'loss'"),
    ):
        torch.save(content, path)
        assert expected in error_of(hs.read_weights, path)
    with mock.patch.object(torch, "__version__", type(torch.__version__)("2.5.1")):
        assert "before PyTorch 2.6" in error_of(hs.read_weights, path)
    for content in (path.read_bytes()[:-99], b"", b"\xff" * 99):
        path.write_bytes(content)
        assert str(path) in error_of(hs.read_weights, path)


def test_a_model_starts_from_what_torch_and_transformers_save(ranks, tmp_path):
    def start():
        source = tm.built(tm.tiny_gpt2, torch.float32, seed=1)
        wrapped = nn.DataParallel(source).state_dict(keep_vars=True)
        turned = {name: t.bfloat16().t().contiguous().t() for name, t in wrapped.items()}
        expected = source.bfloat16().state_dict()
        for given in (tmp_path, turned):
            model, opt = tm.sharded(tm.tiny_gpt2, dtype=torch.bfloat16)
            report = hs.load_weights(given, opt)
            assert not report.missing and not report.unexpected
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
        for bad in (torch.ones(16, device="meta"), torch.ones(16).to_sparse()):
            with tm.refused("must be a dense tensor"):
                hs.load_weights({"transformer.ln_f.bias": bad}, opt)

    def save():
        tm.built(tm.tiny_gpt2, torch.float32, 1).save_pretrained(tmp_path, max_shard_size="12KB")

    ranks(1, save)
    assert (tmp_path / "model.safetensors.index.json").exists()
    ranks(2, start)


@pytest.mark.parametrize("dtype", FLOAT8[:2], ids=str)
def test_a_float8_buffer_is_shared_saved_and_exported(ranks, tmp_path, dtype):
    def sharded(value):
        model = tm.built(tm.Mlp)
        model.register_buffer("table", torch.full((3,), value).to(dtype))
        return model, hs.torch.shard(model, tm.adamw(model))

    def holds(model, value):
        return model.table.dtype == dtype and model.table.float().tolist() == [value] * 3

    def train():
        model, opt = sharded(1.5 + hs.Mesh().rank)
        tm.sharded_step(model, opt, 0)
        assert holds(model, 1.5)
        hs.save(tmp_path / "saved", opt)

    def restore():
        for load, path in ((hs.load, tmp_path / "saved"), *((hs.load_weights, p) for p in exports)):
            model, opt = sharded(0.0)
            load(path, opt)
            assert holds(model, 1.5)
        with tm.refused("too large for float8"):
            hs.load_weights({"table": torch.full((3,), 1e6)}, opt)

    ranks(2, train)
    exports = [tmp_path / f"out{suffix}" for suffix in (".safetensors", ".h5", ".npz")]
    for path in exports:
        assert not command(["export", str(tmp_path / "saved"), str(path)])
    ranks(3, restore)


def save_as_dcp(model, opt, scheduler):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, state = get_state_dict(model, opt)
    old = {"model": weights, "optim": state, "step": 3, "scheduler": scheduler.state_dict()}
    checkpoint.save(old, checkpoint_id="checkpoint", no_dist=True)
    dcp_to_torch_save("checkpoint", "old.pt")


def save_as_deepspeed(model, opt, scheduler):
    """What the tools of DeepSpeed 0.20 leave, with the moments of both stage 2 and stage 3."""
    Path("fp32").mkdir()
    torch.save(model.state_dict(), "fp32/pytorch_model.bin")
    for name, parameter in model.named_parameters():
        (folder := Path("universal/zero", name)).mkdir(parents=True)
        torch.save({"param": opt.state[parameter]["exp_avg"]}, folder / "exp_avg.pt")
        torch.save(opt.state[parameter]["exp_avg_sq"].flatten(), folder / "exp_avg_sq.pt")
    torch.save({"global_steps": 3, "skipped_steps": 0}, "universal/mp_rank_00_model_states.pt")


@pytest.mark.parametrize(
    "recipe", sorted(r for r in RECIPES if r[0] == "checkpoints.md"), ids=lambda recipe: recipe[1]
)
def test_the_manuals_recipes_go_on_with_another_trainers_run(ranks, tmp_path, recipe):
    page, heading = recipe
    (code,) = (block.code for block in PAGES[page].blocks_in("python") if block.heading == heading)
    save, decay = (save_as_deepspeed, 1.0) if "DeepSpeed" in heading else (save_as_dcp, 0.9)

    def original():
        model = tm.built(tm.Mlp, seed=1)
        opt = tm.adamw(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, decay)
        for step in range(7):
            if step == 3:
                with inside(tmp_path):
                    save(model, opt, scheduler)
            tm.serial_step(model, opt, step)
            scheduler.step()
        return model

    def script(total):
        model, opt = tm.sharded()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, decay)
        names = {"model": model, "opt": opt, "scheduler": scheduler}
        with inside(tmp_path):
            exec(code, {"torch": torch, "hs": hs, **names})
        with hs.Run(tmp_path / "run", opt, progress=False) as run:
            for step in run.steps(total):
                tm.sharded_step(model, opt, step)
                scheduler.step()
        return model

    (reference,) = ranks(1, original)
    ranks(2, script, 5)
    tm.assert_close(ranks(3, script, 7)[0], reference)


@contextlib.contextmanager
def inside(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
