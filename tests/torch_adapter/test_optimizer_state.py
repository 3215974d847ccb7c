"""Edits of `opt.state` do what they do in serial PyTorch, and reads are right or refused."""

from collections import defaultdict

import torch

import hpcshard as hs
from support import torch_models as tm

OPTIMIZERS = {
    "AdamW": (lambda p: torch.optim.AdamW(p, 0.01, amsgrad=True), "exp_avg"),
    "SGD": (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5), "momentum_buffer"),
    "RAdam": (lambda p: torch.optim.RAdam(p, 0.01), "exp_avg"),
}


def edit(opt, parameters, slot, step):
    first, second, third = parameters[:3]
    if step == 1:
        for entry in opt.state.values():
            entry[slot].mul_(0.5)
    elif step == 7:
        for entry in opt.state.values():
            entry.update({key: value.clone() for key, value in entry.items() if key == "step"})
    elif step == 2:
        opt.state[first][slot].zero_()
        opt.state[third][slot][3:40] = 0.25
        opt.state[third][slot] *= torch.arange(67.0) % 2
    elif step == 3:
        opt.state.clear()
    elif step == 4:
        opt.state[second][slot] = torch.ones_like(opt.state[second][slot])
        del opt.state[first]
        opt.state[third] = {}
    elif step == 5:
        for entry in opt.state.values():
            if "step" in entry:
                entry["step"] += 5
    elif step == 6:
        opt.state = defaultdict(dict)


def test_edits_take_effect_and_are_saved(ranks, tmp_path):
    def check():
        for name, (make, slot) in OPTIMIZERS.items():
            reference = tm.built(tm.Mlp)
            serial = make(reference.parameters())
            model, opt = tm.sharded(optimizer=lambda m, f=make: f(m.parameters()))
            for step in range(9):
                edit(serial, list(reference.parameters()), slot, step)
                edit(opt, list(model.parameters()), slot, step)
                if step == 4:
                    hs.save(tmp_path / name, opt)
                    model, opt = tm.sharded(optimizer=lambda m, f=make: f(m.parameters()))
                    hs.load(tmp_path / name, opt)
                tm.sharded_step(model, opt, step), tm.serial_step(reference, serial, step)
                tm.assert_close(model, reference)
            torch.testing.assert_close(opt.full_state_dict()["state"], serial.state_dict()["state"])

    ranks(3, check)


def test_the_state_of_several_optimizers(ranks):
    def both(model):
        weights = list(model.parameters())
        return [torch.optim.Adam(weights[:2], 0.01), torch.optim.RAdam(weights[2:], 0.01)]

    def check():
        (model, opt), reference = tm.sharded(optimizer=both), tm.built(tm.Mlp)
        serial = both(reference)
        for step in range(8):
            edit(opt, list(model.parameters()), "exp_avg", step)
            joined = torch.optim.Optimizer([{"params": []}], {})
            joined.state.update({p: entry for one in serial for p, entry in one.state.items()})
            edit(joined, list(reference.parameters()), "exp_avg", step)
            for number, size in enumerate(tm.MICROBATCH_SIZES):
                (reference(step, number) * size / 8).backward()
            for one in serial:
                held = one.param_groups[0]["params"]
                one.state = defaultdict(dict, {p: joined.state[p] for p in held})
                one.step(), one.zero_grad()
            tm.sharded_step(model, opt, step)
            tm.assert_close(model, reference)

    ranks(2, check)


def test_what_is_refused(ranks):
    def check():
        model, opt = tm.sharded()
        assert not opt.state
        tm.sharded_step(model, opt, 0), tm.sharded_step(model, opt, 1)
        entry, other = opt.state[model.net[0].bias], opt.state[model.net[2].bias]
        moment = entry["exp_avg"]
        assert entry["step"] == 2 and moment.shape == (67,) and moment.to("cpu") is moment
        reads = torch.Tensor.norm, torch.clone, lambda t: t[0], other["exp_avg"].copy_
        for read in (*reads, torch.zeros(67).copy_, torch.Tensor.tolist):
            with tm.refused("call opt.full_state_dict"):
                read(moment)
        for wrong in (torch.zeros(3), other["exp_avg"], None):
            entry["exp_avg"] = wrong
            with tm.refused("opt.state of 'net.0.bias' must be empty, or have all of"):
                opt.step()
        entry["exp_avg"] = moment
        assert tm.sharded_step(model, opt, 2).step == 3

    ranks(2, check)


def test_an_edit_on_some_ranks_is_refused(ranks, tmp_path):
    def check():
        for step in (1, 3, 5):
            model, opt = tm.sharded()
            tm.sharded_step(model, opt, 0)
            if opt.mesh.rank == 1:
                edit(opt, list(model.parameters()), "exp_avg", step)
            with tm.refused("rank 1 has not made the same edits"):
                hs.save(tmp_path / "saved", opt)
            with tm.refused("rank 1 has not made the same edits"):
                tm.sharded_step(model, opt, 1)

    ranks(2, check)
