"""Torch modules as the layers of a Pipeline on the GPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hpcshard as hs
from hpcshard.torch import layer, loss
from hpcshard.torch.arrays import as_tensor
from support import gpu
from support import torch_gpu as tg
from support.launcher import ROOT
from support.torch_gpu import DEVICE

TOKENS = np.random.default_rng(0).integers(13, size=(20, 5))
TOKENS.flags.writeable = False
TIES = {"6.weight": "1.weight"}


class Mask(nn.Module):
    """A first layer that has a buffer and no weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        assert tokens.device.type == DEVICE
        self.calls += 1
        return tokens, tokens != 0


class Embed(nn.Embedding):
    def forward(self, tokens, mask):
        return super().forward(tokens), mask


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, mask):
        x = x.mul_(mask[..., None])
        return tg.Late.apply(x + self.dropout(self.norm(self.linear(x)))), mask


class First(nn.Module):
    def forward(self, x, mask):
        return x


def builders(dropout):
    blocks = [lambda: Block(dropout)] * 2
    ends = First, lambda: nn.Dropout(dropout), lambda: nn.Linear(6, 13, bias=False)
    return [Mask, lambda: Embed(13, 6), *blocks, *ends]


def cross_entropy(logits, target):
    return functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def load(microbatch):
    return TOKENS[microbatch.indices, :-1], TOKENS[microbatch.indices, 1:]


def pipeline(stages, dtype, dropout=0.2, built_on="cpu", **options):
    def made(build):
        with torch.device(built_on):
            return build().to(dtype)

    mesh, layers = tg.exact_mesh(pipeline=stages), [layer(made, b) for b in builders(dropout)]
    pipe = hs.Pipeline(layers, loss(cross_entropy), mesh, rule=hs.AdamW(1e-2), ties=TIES, **options)
    return pipe, hs.Sampler(len(TOKENS), mesh, batch=8, microbatch=3)


def trained(stages, dtype, options, load=load):
    pipe, sampler = pipeline(stages, dtype, **options)
    losses = [pipe.step(sampler.at(step), load).loss for step in range(3)]
    return pipe.digest(), losses


@pytest.mark.parametrize("built_on", ["cpu", DEVICE])
def test_it_takes_the_steps_of_serial_pytorch(ranks, tmp_path, built_on):
    def train():
        pipe, sampler = pipeline(2, torch.float64, 0.0, built_on, recompute=True, loss_scale=8.0)
        hs.save(tmp_path / "start", pipe)
        losses = [pipe.step(sampler.at(step), load).loss for step in range(4)]
        losses.append(pipe.evaluate(sampler.at(4), load))
        hs.save(tmp_path / "end", pipe)
        return losses, [sampler.at(step) for step in range(5)]

    def saved(name):
        weights = hs.read_weights(tmp_path / name)
        found = {key: torch.tensor(weights[key]) for key in weights}
        return found | {alias: found[key] for alias, key in TIES.items()}

    def serial_loss(model, microbatch):
        x, target = (torch.tensor(array, device=DEVICE) for array in load(microbatch))
        for module in model:
            x = module(*x) if isinstance(x, tuple) else module(x)
        return cross_entropy(x, target) * len(target) / 8

    def compare(losses, steps):
        tg.exact_mesh()
        model = nn.Sequential(*(build() for build in builders(0.0))).to(DEVICE, torch.float64)
        model[6].weight = model[1].weight
        model.load_state_dict(saved("start"))
        opt, expected = torch.optim.AdamW(model.parameters(), 1e-2), []
        for microbatches in steps[:4]:
            total = sum(serial_loss(model, microbatch) for microbatch in microbatches)
            total.backward()
            opt.step()
            opt.zero_grad()
            expected.append(total.item())
        torch.testing.assert_close(saved("end"), tg.on_host(model), rtol=0, atol=1e-9)
        expected.append(sum(serial_loss(model.eval(), one).item() for one in steps[4]))
        assert losses == pytest.approx(expected, abs=1e-9)

    ranks(1, compare, *ranks(2, train)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_cut_or_schedule_changes_a_bit_with_dropout(ranks, path, dtype):
    def train(stages, options):
        with gpu.using(path):
            return trained(stages, dtype, options)

    (expected,) = ranks(1, train, 1, {})
    assert ranks(1, train, 1, {"dropout": 0.0})[0][0] != expected[0]
    for count, stages, options in (
        (2, 1, {}),
        (2, 2, {"schedule": "interleaved"}),
        (2, 2, {"schedule": "zero-bubble", "cuts": [1]}),
        (3, 3, {"schedule": "gpipe"}),
        (3, 3, {"recompute": True}),
    ):
        assert ranks(count, train, stages, options) == [expected] * count, options


def test_no_stream_or_kind_of_input_changes_a_bit(ranks):
    def check():
        import cupy

        def load_on_gpu(microbatch):
            return tuple(map(gpu.to_gpu, load(microbatch)))

        expected = trained(2, torch.bfloat16, {})
        assert trained(2, torch.bfloat16, {}, load_on_gpu) == expected
        with cupy.cuda.Stream(non_blocking=True):
            assert trained(2, torch.bfloat16, {}) == expected
        with tg.on_side_stream():
            assert trained(2, torch.bfloat16, {}) == expected

    ranks(2, check)


def test_numpy_inputs_and_targets_do_not_make_the_host_wait(ranks):
    def waits():
        mesh, layers = tg.exact_mesh(), [layer(nn.Linear, 3, 3)] * 2
        pipe = hs.Pipeline(layers, loss(functional.mse_loss), mesh, rule=hs.SGD(0.1))
        microbatches = hs.Sampler(8, mesh, batch=8, microbatch=2).at(0)
        with tg.counting_waits() as found:
            pipe.step(microbatches, lambda _: (np.ones((2, 3), np.float32),) * 2)
        return len(found)

    assert ranks(1, waits) == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_on_another_cut_with_its_buffers(ranks, tmp_path, dtype):
    def train(stages, steps, start, end):
        pipe, sampler = pipeline(stages, dtype)
        if start:
            hs.load(tmp_path / start, pipe)
        for step in steps:
            pipe.step(sampler.at(step), load)
        hs.save(tmp_path / end, pipe)
        return pipe.digest(), pipe.evaluate(sampler.at(9), load)

    def saved(name):
        weights = hs.read_weights(tmp_path / name)
        return {key: as_tensor(weights[key]) for key in weights}

    (expected,) = ranks(1, train, 1, range(4), None, "whole")
    ranks(2, train, 2, range(2), None, "half")
    assert ranks(3, train, 3, range(2, 4), "half", "resumed") == [expected] * 3
    assert saved("resumed")["0.calls"] == 12
    tg.assert_equal(saved("resumed"), saved("whole"))


def test_numpy_layers_and_recurrent_ones_fit_between_the_others(ranks):
    class Doubled:
        """On the host, with no weights."""

        def __init__(self, rng):
            pass

        def forward(self, x, context):
            return 2 * gpu.to_host(x), None

        def backward(self, saved, dy):
            assert type(dy) is np.ndarray
            return 2 * dy, {}

    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    def losses(device):
        tg.exact_mesh()
        mesh, rows = hs.Mesh(device=device), np.random.default_rng(0).random((2, 4, 3))
        ends = [layer(kind, 3, 3, dtype=torch.float64) for kind in (nn.Linear, Recurrent)]
        layers = [ends[0], Doubled, ends[1]]
        pipe = hs.Pipeline(layers, loss(functional.mse_loss), mesh, rule=hs.SGD(0.5))
        microbatches = hs.Sampler(2, mesh, batch=2, microbatch=2).at(0)
        return [pipe.step(microbatches, lambda _: (rows, rows)).loss for _ in range(3)]

    (found,), (expected,) = (ranks(1, losses, device) for device in (DEVICE, "cpu"))
    assert found == pytest.approx(expected, abs=1e-9) and found[2] < found[0]


def test_the_manuals_pipeline_runs_on_numpy_inputs(ranks):
    section = (ROOT / "docs" / "pytorch.md").read_text("utf-8").split("\n## Pipelines\n")[1]
    code = section.split("```python\n")[1].split("```")[0]
    assert "hs.Mesh(pipeline=2)" in code

    def loss_after_a_step(device):
        tg.exact_mesh()
        names = {"hs": hs, "nn": nn, "F": functional, "Block": lambda n: nn.Linear(n, n)}
        names["tokens"] = tokens = np.random.default_rng(0).integers(1000, size=(64, 5))
        exec(code.replace("pipeline=2", f"pipeline=2, device={device!r}"), names)
        return names["pipe"].evaluate(
            names["sampler"].at(0), lambda mb: (tokens[mb.indices, :-1], tokens[mb.indices, 1:])
        )

    found, expected = (ranks(2, loss_after_a_step, device) for device in (DEVICE, "cpu"))
    assert found == pytest.approx(expected, rel=1e-4)
