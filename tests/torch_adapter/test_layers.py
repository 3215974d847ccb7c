"""Torch modules as the layers of a Pipeline."""

import logging
import random
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import hpcshard as hs
import hpcshard.torch
from hpcshard.checkpoint.index import read_index
from hpcshard.cli.main import main as command
from support import torch_models as tm

TOKENS = np.random.default_rng(0).integers(13, size=(20, 5))
TOKENS.flags.writeable = False
TIES = {"5.weight": "0.weight"}


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), tokens != 0


class Block(nn.Module):
    """Changes its input in place, and returns an output that is not contiguous."""

    def __init__(self, dropout):
        super().__init__()
        self.linear, self.unused = nn.Linear(6, 6).double(), nn.Linear(2, 2).double()
        self.norm, self.dropout = nn.BatchNorm1d(4).double(), nn.Dropout(dropout)
        self.norm.bias.requires_grad_(False)

    def forward(self, x, mask):
        x = x.mul_(mask[..., None])
        return (x + self.dropout(self.norm(self.linear(x)))).mT.contiguous().mT, mask


class First(nn.Module):
    def forward(self, x, mask):
        return x


def layers(dropout):
    layer, double = hpcshard.torch.layer, {"dtype": torch.float64}
    ends = layer(First), layer(nn.Tanh), layer(nn.Linear, 6, 13, bias=False, **double)
    return [layer(Embed, 13, 6, **double), layer(Block, dropout), layer(Block, dropout), *ends]


def cross_entropy(logits, target):
    return functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def load(microbatch):
    return TOKENS[microbatch.indices, :-1], TOKENS[microbatch.indices, 1:]


def pipeline(stages, dropout, **options):
    mesh = hs.Mesh(pipeline=stages)
    loss, rule = hpcshard.torch.loss(cross_entropy), hs.AdamW(1e-2)
    pipe = hs.Pipeline(layers(dropout), loss, mesh, rule=rule, ties=TIES, **options)
    return pipe, hs.Sampler(len(TOKENS), mesh, batch=8, microbatch=3)


def serial_loss(model, microbatch):
    x, target = map(torch.tensor, load(microbatch))
    for module in model:
        x = module(*x) if isinstance(x, tuple) else module(x)
    return cross_entropy(x, target) * len(target) / 8


def test_a_pipeline_matches_serial_pytorch_and_exports_its_names(ranks, tmp_path):
    def train():
        pipe, sampler = pipeline(2, 0.0, recompute=True, loss_scale=8.0)
        hs.save(tmp_path / "start", pipe)
        losses = [pipe.step(sampler.at(step), load).loss for step in range(5)]
        losses.append(pipe.evaluate(sampler.at(5), load))
        hs.save(tmp_path / "end", pipe)
        return losses, [sampler.at(step) for step in range(6)]

    def exported(name):
        assert not command(["export", str(tmp_path / name), str(tmp_path / "out.safetensors")])
        return safetensors.torch.load((tmp_path / "out.safetensors").read_bytes())

    losses, steps = ranks(2, train)[0]
    ends = First(), nn.Tanh(), nn.Linear(6, 13, bias=False)
    model = nn.Sequential(Embed(13, 6), Block(0.0), Block(0.0), *ends).double()
    model[5].weight = model[0].weight
    model.load_state_dict(exported("start"))
    opt, expected = torch.optim.AdamW(model.parameters(), 1e-2), []
    for microbatches in steps[:5]:
        loss = sum(serial_loss(model, microbatch) for microbatch in microbatches)
        loss.backward()
        opt.step()
        opt.zero_grad()
        expected.append(loss.item())
    expected.append(sum(serial_loss(model.eval(), microbatch).item() for microbatch in steps[5]))
    assert losses == pytest.approx(expected, abs=1e-9)
    torch.testing.assert_close(exported("end"), dict(model.state_dict()), rtol=0, atol=1e-9)


def test_every_schedule_and_shape_gives_one_digest_with_dropout(ranks):
    def train(stages, schedules, dropout=0.2):
        digests = set()
        for schedule in schedules:
            pipe, sampler = pipeline(stages, dropout, schedule=schedule, recompute=stages == 3)
            for step in range(3):
                pipe.step(sampler.at(step), load)
                pipe.evaluate(sampler.at(step), load)
            digests.add(pipe.digest())
        return digests

    (expected,) = ranks(1, train, 1, ["1f1b"])
    assert [expected] != ranks(1, train, 1, ["1f1b"], 0.0)
    for count, stages in ((2, 1), (2, 2), (3, 3)):
        found = ranks(count, train, stages, ["gpipe", "1f1b", "interleaved", "zero-bubble"])
        assert found == [expected] * count


def test_a_first_layer_of_the_users_gets_input_gradients_from_the_torch_layer_in_it(ranks):
    class Shifted:
        def __init__(self, rng):
            self.params = {"shift": np.zeros(3)}
            self.inner = hpcshard.torch.layer(nn.Tanh)(rng)

        def forward(self, x, context):
            return self.inner.forward(x + self.params["shift"], context)

        def backward(self, saved, dy):
            dx, _ = self.inner.backward(saved, dy)
            return dx, {"shift": dx.sum(axis=0)}

    def shift_after_a_step():
        mesh, loss = hs.Mesh(), hpcshard.torch.loss(lambda output, _: output.sum())
        pipe = hs.Pipeline([Shifted], loss, mesh, rule=hs.SGD(1.0))
        sampler = hs.Sampler(1, mesh, batch=1, microbatch=1)
        pipe.step(sampler.at(0), lambda _: (np.full((1, 3), 0.5), np.zeros(1)))
        return pipe.params["0.shift"].copy()

    np.testing.assert_allclose(ranks(1, shift_after_a_step)[0], np.tanh(0.5) ** 2 - 1)


def test_bad_layers(ranks):
    def check():
        mesh, layer, shared = hs.Mesh(), hpcshard.torch.layer, nn.Linear(2, 2)
        microbatches = hs.Sampler(4, mesh, batch=4, microbatch=2).at(0)
        with tm.refused("not a Linear object"):
            layer(shared)
        for factories, reduction, message in (
            ([layer(lambda: 3)], "mean", "must be a torch.nn.Module, not a int"),
            ([layer(nn.LSTM, 2, 2)], "mean", "LSTM must return a tensor or a flat tuple"),
            ([layer(lambda: shared)] * 2, "mean", "share their memory"),
            ([layer(nn.Linear, 2, 2)], "none", "the loss must be a tensor of one element"),
        ):
            loss = hpcshard.torch.loss(nn.MSELoss(reduction=reduction))
            with tm.refused(message):
                pipe = hs.Pipeline(factories, loss, mesh, rule=hs.SGD())
                pipe.step(microbatches, lambda _: (np.ones((2, 2), np.float32),) * 2)
        pipe = hs.Pipeline(
            [layer(nn.Linear, 2, 1)], lambda *_: (0.0, np.ones((2, 2))), mesh, rule=hs.SGD()
        )
        with tm.refused(r"shape \(2, 1\) got a gradient of shape \(2, 2\)"):
            pipe.step(microbatches, lambda _: (np.ones((2, 2), np.float32),) * 2)
        pipe = hs.Pipeline([layer(lambda: shared)], loss, mesh, rule=hs.SGD())
        shared.double()
        with tm.refused("moved or changed after sharding"):
            pipe.step(microbatches, lambda _: (np.ones((2, 2)),) * 2)

    ranks(1, check)


X = torch.randn(8, 4, dtype=torch.float64, generator=tm.generator(0))
LABELS = torch.tensor([0, 1, 2, 3, 0, -100, -100, -100])
LINEAR = hpcshard.torch.layer(nn.Linear, 4, 4, dtype=torch.float64)


def weights_of(pipe):
    return {name: torch.tensor(array) for name, array in pipe.params.items()}


class Head(nn.Linear):
    """A loss with parameters, which weights each microbatch by its labels."""

    def __init__(self):
        super().__init__(4, 4, dtype=torch.float64)
        self.bias.requires_grad_(False)

    def forward(self, y, labels):
        return functional.cross_entropy(super().forward(y), labels), (labels >= 0).sum()


def test_a_loss_with_token_weights_and_parameters_of_its_own(ranks, tmp_path):
    def train(stages, options, steps, load=None, save=None):
        mesh, loss = hs.Mesh(pipeline=stages), hpcshard.torch.loss(tm.built(Head), trained=True)
        pipe = hs.Pipeline([LINEAR] * 3, loss, mesh, rule=hs.AdamW(1e-2), **options)
        sampler, first = hs.Sampler(8, mesh, batch=8, microbatch=2), weights_of(pipe)
        if load:
            hs.load(load, pipe)

        def data(mb):
            return X[mb.indices], LABELS[mb.indices]

        def accuracy(y, labels):
            known = labels >= 0
            return (labels[known] == 0).double().mean().item(), int(known.sum())

        losses = [pipe.step(sampler.at(step), data).loss for step in steps]
        scores = [pipe.evaluate(sampler.at(0), data, metric) for metric in (None, accuracy)]
        if save:
            hs.save(save, pipe)
        has_empty = any((data(mb)[1] < 0).all() for step in steps for mb in sampler.at(step))
        return pipe.digest(), scores, losses, first, weights_of(pipe), has_empty

    ((digest, scores, losses, first, last, has_empty),) = ranks(1, train, 1, {}, range(6))
    layers = {name: nn.Linear(4, 4).double() for name in "012"}
    model = nn.ModuleDict(layers | {"loss": Head()})
    model.load_state_dict(first)
    opt, expected = torch.optim.AdamW(model.parameters(), 1e-2), []
    for step in range(7):
        loss, _ = model["loss"](nn.Sequential(*layers.values())(X), LABELS)
        expected.append(loss.item())
        if step < 6:
            loss.backward(), opt.step(), opt.zero_grad()
    assert has_empty and [*losses, *scores] == pytest.approx([*expected, 0.4], abs=1e-9)
    torch.testing.assert_close(last, dict(model.state_dict()), rtol=0, atol=1e-9)
    ranks(3, train, 3, {"schedule": "zero-bubble"}, range(2), None, tmp_path / "a")
    ranks(3, train, 1, {"schedule": "interleaved"}, range(2, 4), tmp_path / "a", tmp_path / "b")
    found = ranks(2, train, 2, {"recompute": True}, range(4, 6), tmp_path / "b")
    assert [one[:2] for one in found] == [(digest, scores)] * 2


def test_all_generators_are_seeded_and_torchs_as_before(ranks):
    def noise():
        return 1 + random.random() * np.random.rand() * torch.rand(()).item()

    class Noisy(nn.Linear):
        def __init__(self):
            super().__init__(4, 4, dtype=torch.float64)
            self.bias.data += noise()
            self.weight.register_hook(lambda gradient: gradient * noise())

        def forward(self, x):
            return super().forward(x).tanh() * noise()

    def train(stages, recompute):
        mesh, loss = hs.Mesh(pipeline=stages), hpcshard.torch.loss(lambda y, _: y.sum() * noise())
        layers = [hpcshard.torch.layer(Noisy)] * 3
        pipe = hs.Pipeline(layers, loss, mesh, rule=hs.SGD(0.1), recompute=recompute)
        pipe.step(hs.Sampler(8, mesh, batch=8, microbatch=2).at(0), lambda mb: (X[mb.indices], 0))
        return pipe.digest()

    def torchs_seeds():
        seeds, mesh = [], hs.Mesh()

        class Noting(nn.Linear):
            def __init__(self):
                super().__init__(4, 4, dtype=torch.float64)
                seeds.append(torch.initial_seed())

            def forward(self, x):
                seeds.append(torch.initial_seed())
                return super().forward(x)

        loss = hpcshard.torch.loss(lambda y, _: y.sum())
        pipe = hs.Pipeline([hpcshard.torch.layer(Noting)], loss, mesh, rule=hs.SGD(), seed=5)
        (mb,) = hs.Sampler(8, mesh, batch=8, microbatch=8).at(0)
        np.random.seed(1), random.seed(1), np.random.randn()
        pipe.step([mb], lambda _: (X, 0))
        assert np.random.randn() == np.random.RandomState(1).randn(2)[1]
        assert random.random() == random.Random(1).random()
        streams = np.random.default_rng(5).spawn(1)[0], mb.rng.spawn(1)[0]
        assert seeds == [stream.integers(1 << 63) for stream in streams]

    assert (
        len({*ranks(1, train, 1, False), *ranks(2, train, 1, True), *ranks(3, train, 3, True)}) == 1
    )
    ranks(1, torchs_seeds)


class Stateful(nn.Module):
    """Takes a dict, and has a frozen weight, a tied one, a hook and all kinds of state."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4).double(), 0
        self.again = self.linear.weight
        self.linear.bias.requires_grad_(False)
        self.linear.weight.register_post_accumulate_grad_hook(lambda p: p.grad[0].zero_() is None)
        self.register_buffer("seen", None)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls

    def forward(self, batch):
        self.calls += 1
        self.seen = torch.ones(1) if self.seen is None else torch.cat([self.seen, self.seen[:1]])
        return self.linear(batch["x"])


def test_a_layers_other_state_is_handled_as_by_shard(ranks, tmp_path):
    def train(stages, steps, load=None):
        module, mesh = tm.built(Stateful), hs.Mesh(pipeline=stages)
        first, loss = module.again.clone(), hpcshard.torch.loss(lambda y, _: y.square().mean())
        layers = [hpcshard.torch.layer(lambda: module), LINEAR]
        pipe = hs.Pipeline(
            layers, loss, mesh, rule=hs.AdamW(0.1), recompute=True, frozen=["0.*.bias"]
        )
        if load:
            hs.load(load, pipe)
        microbatches = hs.Sampler(8, mesh, batch=8, microbatch=8).at(0)
        for _ in range(steps):
            pipe.step(microbatches, lambda _: ({"x": X, "note": "text"}, None))
        hs.save(tmp_path / "saved", pipe)
        if "0" in pipe.layers:
            assert (module.again == first).all(dim=1).tolist() == [False] * 4
            torch.testing.assert_close(module.again[0], first[0] * 0.999**module.calls)
            return module.calls, len(module.seen)

    assert ranks(2, train, 1, 2) == [(2, 2)] * 2
    assert ranks(2, train, 2, 1, tmp_path / "saved") == [(3, 3), None]
    index = read_index(tmp_path / "saved")
    assert list(index.frozen) == ["0.linear.bias"] and index.ties == {"0.linear.weight": "0.again"}


def test_a_loss_is_trained_only_on_request(ranks):
    def check():
        mesh, head = hs.Mesh(), Head()
        first = head.weight.clone()
        for function in (head, head.forward):
            pipe = hs.Pipeline([LINEAR], hpcshard.torch.loss(function), mesh, rule=hs.SGD())
            with mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning:
                pipe.step(hs.Sampler(8, mesh, batch=8, microbatch=4).at(0), lambda _: (X, LABELS))
            assert warning.call_count == 1 and "trained=True" in warning.call_args.args[1]
            assert list(pipe.params) == ["0.weight", "0.bias"] and head.weight.equal(first)
        with tm.refused("needs the loss as a module"):
            hpcshard.torch.loss(head.forward, trained=True)

    ranks(1, check)


def test_a_weight_that_is_built_frozen_can_be_unfrozen(ranks):
    def check():
        mesh, loss = hs.Mesh(), hpcshard.torch.loss(lambda y, _: y.square().mean())
        module, reference = (tm.built(lambda: nn.Linear(4, 4)) for _ in range(2))
        module.weight.requires_grad = reference.weight.requires_grad = False
        layers = [hpcshard.torch.layer(lambda: module)]
        with mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning:
            pipe = hs.Pipeline(layers, loss, mesh, rule=hs.AdamW(0.1))
        assert mesh.rank or "'0.weight' require no gradient" in warning.call_args.args[1]
        opt = torch.optim.AdamW(reference.parameters(), 0.1)
        sampler = hs.Sampler(8, mesh, batch=8, microbatch=4)
        for step in range(4):
            module.weight.requires_grad = reference.weight.requires_grad = step >= 2
            pipe.step(sampler.at(step), lambda mb: (X[mb.indices], None))
            reference(X).square().mean().backward(), opt.step(), opt.zero_grad()
            tm.assert_close(module, reference)

    ranks(2, check)
