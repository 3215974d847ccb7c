"""Torch's own optimizers on whole CUDA tensors."""

import pytest
import torch

import hpcshard as hs
from support import gpu
from support import torch_gpu as tg
from support import torch_models as tm

NAMES = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


class Subclass(torch.optim.AdamW):
    """Runs replicated."""


def optimizer_for(model, name):
    if name == "Muon":
        by_rank = [[p for p in model.parameters() if p.ndim == n] for n in (2, 1)]
        return [torch.optim.Muon(by_rank[0], 0.01), torch.optim.Adam(by_rank[1], amsgrad=True)]
    if name == "fused":
        return Subclass(model.parameters(), 0.01, fused=True)
    return getattr(torch.optim, name)(model.parameters(), 0.01)


def trained(name, dtype, steps, load=None, save=None, **options):
    mesh, model = tg.exact_mesh(), tm.built(tm.Mlp, dtype).to(tg.DEVICE)
    opt = hs.torch.shard(model, optimizer_for(model, name), mesh, clip_norm=0.5, **options)
    tm.train_until(model, opt, steps, load, save)
    return model, opt


def test_each_matches_serial_pytorch(ranks):
    def check():
        for name in [*NAMES, "fused"]:
            reference = tm.built(tm.Mlp).to(tg.DEVICE)
            serial = optimizer_for(reference, name)
            for step in range(5):
                tm.serial_step(reference, serial, step, 0.5)
            tm.assert_close(trained(name, torch.float64, 5)[0], reference)

    ranks(2, check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_has_one_digest_across_a_resize_and_a_state_dict(ranks, tmp_path, path, dtype):
    def digests(steps, load=False, save=False, **options):
        found = {}
        for name in [*NAMES, "fused", "Muon"]:
            with gpu.using(path), tg.on_side_stream():
                folders = load and tmp_path / name, save and tmp_path / name
                model, opt = trained(name, dtype, steps - 1, *folders, **options)
                opt.load_state_dict(opt.full_state_dict())
                tm.sharded_step(model, opt, steps - 1)
                found[name] = opt.digest()
        return found

    (expected,) = ranks(1, digests, 6)
    ranks(2, digests, 3, False, True)
    assert ranks(3, lambda: digests(6, True, overlap=True)) == [expected] * 3
