"""Any torch optimizer, or several, against serial PyTorch; and state that comes and goes."""

import copy
import inspect
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hpcshard as hs
from hpcshard.cli.main import main
from support import torch_models as tm
from support.checkpoints import warnings
from support.pages import PAGES

IN_TORCH = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if name not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
]


def muon_and_adamw(model):
    matrices = [p for n, p in model.named_parameters() if p.ndim == 2 and "wte" not in n]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(others, 0.01)]


class Noisy(torch.optim.Optimizer):
    """Draws random numbers, assigns to `.data`, and keeps state in every place that there is."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.calls, self.by_address, self.rng = 0, {}, np.random.default_rng(0)

    def step(self):
        self.calls += 1 + self.rng.random()
        self.state["total"] = self.state.get("total", torch.zeros(())) + 1
        for group in self.param_groups:
            group["scale"] = group.get("scale", torch.ones(())) * 0.9
            for p in (p for p in group["params"] if p.grad is not None):
                last, self.by_address[id(p)] = self.by_address.get(id(p), 0), p.grad
                mix = self.state[p].setdefault("mix", torch.eye(len(p)).add(0.1).triu().T.to(p))
                assert len(p) == 1 or not mix.is_contiguous()
                change = (
                    mix @ (p.grad + last) / self.calls + torch.randn_like(p) / self.state["total"]
                )
                p.data = p.data - group["lr"] * group["scale"] * change


def makers():
    """By name: a function from a model to its optimizer, and the classes to declare per_tensor."""
    import pytorch_optimizer as public

    def of(kind, **options):
        return lambda model: kind(model.parameters(), **{"lr": 0.01, **options})

    def lookahead(model):
        return public.Lookahead(torch.optim.Adagrad(model.parameters()), k=2)

    return {
        **{name: (of(getattr(torch.optim, name)), ()) for name in IN_TORCH},
        "amsgrad": (of(torch.optim.AdamW, amsgrad=True, betas=(0.9, 0.5)), ()),
        "Lion": (of(public.Lion), public.Lion),
        "Lamb": (of(public.Lamb), public.Lamb),
        "Lamb with a global norm": (of(public.Lamb, pre_norm=True, max_grad_norm=0.1), ()),
        "Prodigy": (of(public.Prodigy, lr=1.0, d0=1e-3), ()),
        "Lookahead": (lookahead, ()),
        "Muon": (muon_and_adamw, ()),
        "Noisy": (lambda model: Noisy(model.parameters()), ()),
    }


class Both:
    """A list of serial optimizers as one."""

    def __init__(self, given):
        self.members = given if isinstance(given, list) else [given]

    def step(self):
        for member in self.members:
            member.step()

    def zero_grad(self):
        for member in self.members:
            member.zero_grad()


def serially(make, steps, kind=tm.Mlp, clip_norm=None):
    model = tm.built(kind)
    opt = Both(make(model))
    for step in range(steps):
        tm.serial_step(model, opt, step, clip_norm)
    return model, opt.members


def trained(name, steps, dtype=torch.float64, load=None, save=None, kind=tm.Mlp, **options):
    make, per_tensor = makers()[name]
    model, opt = tm.sharded(kind, make, dtype, per_tensor=per_tensor, **options)
    tm.train_until(model, opt, steps, load, save)
    return model, opt


def test_every_optimizer_matches_serial_pytorch(ranks):
    def check():
        for name, (make, _) in makers().items():
            if name != "Noisy":
                model, _ = trained(name, 8, clip_norm=0.5, comm_buffer_mb=0.01)
                reference, _ = serially(make, 8, clip_norm=0.5)
                # An element that rounds the other way in bfloat16 moves by 0.4% of an update.
                tolerance = 2e-4 if name == "Muon" else 1e-9
                tm.assert_close(model, reference, tolerance)
                with pytest.raises(AssertionError):
                    tm.assert_close(model, tm.built(tm.Mlp), 100 * tolerance)

    ranks(3, check)


def test_every_optimizer_has_one_digest_on_any_ranks_and_across_a_resize(ranks, tmp_path):
    def digests(steps, load=False, save=False):
        return {
            (name, dtype): trained(name, steps, dtype, load and path, save and path)[1].digest()
            for name in makers()
            for dtype in (torch.float64, torch.bfloat16)
            if dtype == torch.float64 or name in ("amsgrad", "Adagrad", "Lookahead", "Muon")
            for path in [tmp_path / f"{name}-{dtype}"]
        }

    (expected,) = ranks(1, digests, 5)
    assert len(set(expected.values())) == len(expected)
    ranks(4, digests, 2, False, True)
    ranks(2, digests, 3, True, True)
    assert ranks(3, digests, 5, True) == [expected] * 3


def test_a_gpt_with_muon_schedulers_and_every_option_across_a_resize(ranks, tmp_path):
    def train(folder, steps, overlap):
        model, stepped = tm.built(tm.Gpt2, torch.bfloat16), []
        muon, adamw = muon_and_adamw(model)
        early = torch.optim.lr_scheduler.StepLR(muon, 2, 0.5)
        muon.register_step_post_hook(lambda *_: stepped.append(model.net.dtype))
        mesh = hs.Mesh(presum=2)
        options = {"clip_norm": 1.0, "loss_scale": "dynamic", "overlap": overlap}
        opt = hs.torch.shard(model, [muon, adamw], mesh, **options)
        late = torch.optim.lr_scheduler.StepLR(opt, 3, 0.9)
        sampler, losses = hs.Sampler(3, mesh, batch=3, microbatch=1), []
        with hs.Run(tmp_path / folder, opt, sampler=sampler, progress=False) as run:
            for step in run.steps(steps):
                for mb in sampler.at(step):
                    opt.backward(model(0, mb.number))
                losses.append(opt.step().loss)
                early.step()
                late.step()
        assert stepped == [torch.bfloat16] * len(losses)
        with tm.refused("a part of the one that shard returned"):
            muon.step()
        return opt.digest(), [group["lr"] for group in opt.param_groups], losses

    ((digest, rates, losses),) = ranks(1, train, "whole", 7, False)
    assert (
        rates == pytest.approx([0.01 * 0.125 * 0.81, 0.01 * 0.81]) and losses[6] < losses[0] - 0.3
    )
    ranks(2, train, "resized", 3, True)
    assert ranks(3, train, "resized", 7, True) == [(digest, rates, losses[3:])] * 3


def test_hpcshards_muon_is_torchs_to_its_rounding():
    for shape, options in [((30, 70), {}), ((70, 30), {"adjust_lr_fn": "match_rms_adamw"})]:
        options |= {"lr": 0.1, "nesterov": not options}
        theirs = nn.Parameter(torch.randn(shape, generator=tm.generator(0)))
        ours, start, state = *(theirs.detach().numpy().copy() for _ in range(2)), {}
        optimizer = torch.optim.Muon([theirs], **options)
        for step in range(4):
            theirs.grad = torch.randn(shape, generator=tm.generator(step, 1))
            optimizer.step()
            hs.Muon(**options).update(ours, theirs.grad.numpy(), state, 0.1)
        error = np.linalg.norm(ours - theirs.detach().numpy()) / np.linalg.norm(ours - start)
        assert error < 0.03


def test_state_is_split_only_where_that_is_safe_and_the_rest_says_so_once(ranks):
    def held(name):
        with warnings() as said:
            _, opt = trained(name, 2)
        return sum(state["exp_avg"].numel() for state in opt.state.values()), said

    total, largest = (f(p.numel() for p in tm.Mlp().parameters()) for f in (sum, max))
    for name in ("NAdam", "Lamb"):
        sizes, said = zip(*ranks(3, held, name), strict=True)
        assert sum(sizes) == total and max(sizes) <= total / 3 + largest and not any(said)
    sizes, said = zip(*ranks(3, held, "Lamb with a global norm"), strict=True)
    assert sizes == (total,) * 3 and list(map(len, said)) == [1, 0, 0]
    assert "every rank runs it whole" in said[0][0] and "per_tensor=Lamb" in said[0][0]


def test_a_converted_optimizer_keeps_its_class_hooks_and_the_first_ranks_state(ranks):
    def check():
        import pytorch_optimizer as public

        model, calls = tm.built(tm.Mlp, seed=hs.Mesh().rank), []
        given = makers()["Lookahead"][0](model)
        given.register_step_pre_hook(lambda *_: calls.append(1))
        opt = hs.torch.shard(model, given)
        for step in range(3):
            tm.sharded_step(model, opt, step)
        assert opt is given and isinstance(opt, public.Lookahead) and len(calls) == 3
        tm.assert_close(model, serially(makers()["Lookahead"][0], 3)[0])

    ranks(2, check)


@pytest.mark.parametrize("name", ["amsgrad", "SGD", "Adafactor", "Lamb", "Prodigy", "Muon"])
def test_a_full_state_dict_goes_on_in_plain_pytorch_and_back(ranks, name):
    def check():
        make, per_tensor = makers()[name]
        model, opt = trained(name, 3, comm_buffer_mb=0.01)
        plain, state = tm.built(tm.Mlp, seed=1), opt.full_state_dict()
        plain.load_state_dict(model.state_dict())
        serial = Both(make(plain))
        for member, one in zip(serial.members, Both(state).members, strict=True):
            member.load_state_dict(copy.deepcopy(one))
        for step in range(3, 5):
            tm.serial_step(plain, serial, step)

        model, opt = tm.sharded(tm.Mlp, make, per_tensor=per_tensor)
        model.load_state_dict(plain.state_dict())
        states = [member.state_dict() for member in serial.members]
        before = copy.deepcopy(states)
        opt.load_state_dict(states if name == "Muon" else states[0])
        for step in range(5, 7):
            tm.sharded_step(model, opt, step)
        tm.assert_close(model, serially(make, 7)[0], 2e-4 if name == "Muon" else 1e-9)
        torch.testing.assert_close([s["state"] for s in states], [s["state"] for s in before])

    ranks(3, check)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_half_precision_state_leaves_and_returns_with_its_float32_bits(ranks, tmp_path, name):
    def check():
        model, opt = trained(name, 3, torch.bfloat16)
        with torch.no_grad():
            model.net[0].bias[0] = 7  # Its master no longer counts.
        hs.save(tmp_path / "saved", opt)
        state, weights = opt.full_state_dict(), copy.deepcopy(model.state_dict())
        masters = state["masters"]
        assert masters["net.0.bias"][0] == 7
        assert all(
            masters[n].bfloat16().equal(w) and not masters[n].equal(w.float())
            for n, w in weights.items()
        )

        again, other = trained(name, 0, torch.bfloat16)
        again.load_state_dict(weights)
        other.load_state_dict(state)
        for pair in ((model, opt), (again, other)):
            for step in range(3, 6):
                tm.sharded_step(*pair, step)
        assert other.digest() == opt.digest()
        return state

    state = ranks(2, check)[0]
    out = tmp_path / "state.safetensors"
    assert main(["export", str(tmp_path / "saved"), str(out), "--optimizer"]) == 0
    names = list(state["masters"])
    expected = {
        f"optimizer/{names[i]}/{k}": v for i, s in state["state"].items() for k, v in s.items()
    }
    torch.testing.assert_close(load_file(out), expected | state["masters"], rtol=0, atol=0)


def test_an_export_goes_on_in_plain_pytorch_as_the_manual_says(ranks, tmp_path, caplog):
    (recipe,) = (b.code for b in PAGES["pytorch.md"].blocks_in("python") if "optimizer/" in b.code)
    names = ("Muon", "Lamb", "Lookahead")
    ranks(3, lambda: [trained(name, 3, save=tmp_path / name) and None for name in names])
    for name in names:
        out = str(tmp_path / f"{name}.safetensors")
        assert not caplog.text and main(["export", str(tmp_path / name), out, "--optimizer"]) == 0
    assert "self.optimizer" in caplog.text and "full_state_dict" in caplog.text

    def go_on(name, tolerance):
        model, (make, _) = tm.built(tm.Mlp, seed=1), makers()[name]
        plain, path = Both(make(model)), repr(str(tmp_path / f"{name}.safetensors"))
        given = {"model": model, "optimizers": plain.members}
        exec(recipe.replace('"state.safetensors"', path), given)
        for step in range(3, 6):
            tm.serial_step(model, plain, step)
        tm.assert_close(model, serially(make, 6)[0], tolerance)

    ranks(1, lambda: [go_on("Muon", 2e-4), go_on("Lamb", 1e-9)])


def test_a_resume_keeps_the_seed_and_finds_late_and_inner_schedulers(ranks, tmp_path):
    def digest(make, schedule, stop):
        for seed, steps in enumerate(sorted({stop, 5})):
            model = tm.built(tm.Mlp, seed=seed)
            opt = hs.torch.shard(model, make(model.parameters()))
            if seed:
                hs.load(tmp_path, opt)
            scheduler = torch.optim.lr_scheduler.LambdaLR(schedule(opt), lambda n: 1 / (1 + n))
            for step in range(opt.steps_taken, steps):
                tm.sharded_step(model, opt, step)
                scheduler.step()
            hs.save(tmp_path, opt)
        return opt.digest()

    def check():
        import pytorch_optimizer as public

        def wrapped(parameters):
            return public.Lookahead(torch.optim.AdamW(parameters))

        for make in (Noisy, public.ASGD, wrapped):  # The second writes its own rate.
            cases = (digest(make, lambda o: getattr(o, "optimizer", o), stop) for stop in (2, 5))
            assert len(set(cases)) == 1, make
        with tm.refused(r"Lookahead\(AdamW\), but .* is pytorch_optimizer.Lookahead\(Adagrad\)"):
            trained("Lookahead", 0, load=tmp_path)

    ranks(2, check)


class Unsound(torch.optim.SGD):
    """Keeps, from its constructor or its first step, what no checkpoint could bring back."""

    def __init__(self, parameters, fault):
        super().__init__(parameters, 0.1)
        self.fault, self.weight = fault, self.param_groups[0]["params"][0]
        self.flat, self.counter = torch.zeros(4), Counter()
        if fault == "a view of a weight":
            self.view = self.weight.detach()[1]
        if fault == "a view of state":
            self.state[self.weight]["part"] = self.flat[2:]
        if fault == "a name":
            self.loss_scale = 2

    def step(self):
        if self.fault == "a later view":
            self.state[self.weight]["flat"] = self.weight.detach().view(-1)
        if self.fault == "an object":
            self.counter["steps"] += 1
        if self.fault == "python's random":
            random.random()


def test_state_that_would_not_come_back_as_it_is_is_refused(ranks):
    def check():
        for fault, message in [
            (
                "a view of a weight",
                r"weight 'net.0.weight' and .*self\['view'\] share their memory",
            ),
            ("a view of state", "share their memory"),
            ("a later view", "share their memory"),
            ("an object", "has state in self.counter, a Counter"),
            ("python's random", "draws random numbers"),
            ("a name", "has a 'loss_scale' of its own"),
        ]:
            model = tm.built(tm.Mlp)
            with tm.refused(message):
                opt = hs.torch.shard(model, Unsound(model.parameters(), fault), per_tensor=Unsound)
                tm.sharded_step(model, opt, 0)
            tm.assert_close(model, tm.built(tm.Mlp), 0)

    ranks(2, check)


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        super().step()
        self.state[self.param_groups[0]["params"][0]]["helper"] = nn.Identity()


def test_bad_optimizers_are_refused_before_anything_changes(ranks, tmp_path):
    def check():
        import pytorch_optimizer as public

        model = tm.built(tm.Mlp)
        first, second = (torch.optim.RMSprop(model.parameters()) for _ in range(2))
        for given, options, message in [
            (torch.optim.SparseAdam(model.parameters()), {}, "needs sparse gradients"),
            ([first, second], {}, "'net.0.weight' twice. Give each parameter to one optimizer"),
            ([], {}, "list of optimizers is empty"),
            (first, {"per_tensor": True}, "per_tensor takes classes"),
        ]:
            with tm.refused(message):
                hs.torch.shard(model, given, **options)
        assert type(first) is torch.optim.RMSprop

        for kind, options, message in [
            (KeepsAnObject, {}, r"'net.0.weight'\['helper'\] is a Identity, which a checkpoint"),
            (Noisy, {"per_tensor": Noisy}, "draws random numbers"),
            (
                partial(public.SAM, base_optimizer=torch.optim.SGD, lr=0.1),
                {},
                "SAM.* failed.*losure",
            ),
        ]:
            model, opt = tm.sharded(tm.Mlp, lambda m, kind=kind: kind(m.parameters()), **options)
            before = opt.digest()
            with tm.refused(message):
                tm.sharded_step(model, opt, 0)
            assert opt.digest() == before

        model, opt = tm.sharded(tm.Mlp, makers()["Prodigy"][0], per_tensor=public.Prodigy)
        with tm.refused("ranks disagree"):
            for step in range(4):
                tm.sharded_step(model, opt, step)

        _, adamax = trained("Adamax", 1, save=tmp_path)
        _, opt = trained("RMSprop", 1)
        before = copy.deepcopy(opt.full_state_dict())
        with tm.refused("state of torch.Adamax, but this optimizer's rule is torch.RMSprop"):
            hs.load(tmp_path, opt)
        with tm.refused("belongs to another kind of optimizer"):
            opt.load_state_dict(adamax.full_state_dict())
        other = copy.deepcopy(before)
        other["state"][0]["square_avg"] = other["state"][0]["square_avg"].T
        with tm.refused(r"state of 'net.0.weight' is .*\(5, 67\).*another model"):
            opt.load_state_dict(other)
        with tm.refused("but must be .*exp_inf"):
            adamax.load_state_dict(trained("Adam", 1)[1].full_state_dict())
        torch.testing.assert_close(opt.full_state_dict()["state"], before["state"])

        with tm.refused("'net.0.weight' is in two optimizers: a Muon, and a sharded one"):
            torch.optim.Muon(opt.param_groups[0]["params"][:1]).step()

    ranks(2, check)


def test_a_parameter_that_is_trained_on_local_gradients_is_named(ranks, tmp_path):
    def train(is_inside, steps, change=lambda p: None):
        model, outside = tm.built(tm.Mlp), torch.ones((), requires_grad=True)
        loose = model.net[2].weight if is_inside else outside
        others = [p for p in model.parameters() if p is not loose]
        opt, plain = hs.torch.shard(model, torch.optim.Adam(others)), torch.optim.SGD([loose], 0.1)
        for step in range(steps):
            opt.backward(model(step, opt.mesh.rank) * outside)
            opt.step()
            change(loose)
            plain.step()
            plain.zero_grad()
        hs.save(tmp_path / str(steps), opt)

    def averaged(parameter):
        parameter.grad = hs.Mesh().sharding.allreduce(parameter.grad)

    def check():
        for steps in (1, 2):  # At the save, and at the step.
            with tm.refused("'net.2.weight' belongs to no sharded optimizer"):
                train(True, steps)
        with tm.refused(r"parameter 0 of a SGD, of shape \(\), belongs to no sharded optimizer"):
            train(False, 4)
        assert not list(tmp_path.iterdir())
        train(True, 3, averaged)
        train(True, 3, lambda parameter: parameter.grad.zero_())

    ranks(2, check)
    ranks(1, train, True, 2)
