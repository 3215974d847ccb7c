"""Small torch models with their data, and the same training with and without hpcshard."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hpcshard as hs
import hpcshard.torch

MICROBATCH_SIZES = (3, 3, 2)


def generator(*key):
    return torch.Generator().manual_seed(hash(key) % 2**32)


class Regression(nn.Module):
    """Calling it with a step and a microbatch's number gives that microbatch's mean loss."""

    input_shape = (5,)

    def forward(self, step, number):
        rng, rows = generator(step, number), MICROBATCH_SIZES[number]
        x = torch.randn(rows, *self.input_shape, generator=rng).to(next(self.parameters()))
        y = self.predict(x, step, number)
        return functional.mse_loss(y, torch.randn(y.shape, generator=rng).to(y))

    def predict(self, x, step, number):
        return self.net(x)


class Mlp(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 67), nn.Tanh(), nn.Linear(67, 3)
        )


class ConvNet(Regression):
    input_shape = (3, 8, 8)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(3, 7, 3, bias=False), nn.BatchNorm2d(7), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(7, 5, 2), nn.Flatten(), nn.Linear(20, 3)),
        )


class Gpt2(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = tiny_gpt2(dropout)

    def forward(self, step, number):
        shape = MICROBATCH_SIZES[number], 9
        return self.loss(torch.randint(50, shape, generator=generator(step, number)))

    def loss(self, tokens):
        """The model's own loss would be computed in float32."""
        logits = self.net(tokens[:, :-1]).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def tiny_gpt2(dropout=0.0, vocabulary=50):
    import transformers

    config = transformers.GPT2Config(
        **{"vocab_size": vocabulary, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config)


def built(kind, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return kind().to(dtype)


def adamw(model):
    """In the two groups that most scripts have."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 3e-3}]
    return torch.optim.AdamW(groups, lr=1e-2, weight_decay=0.1)


def sharded(kind=Mlp, optimizer=adamw, dtype=torch.float64, mesh=None, **options):
    model = built(kind, dtype)
    return model, hpcshard.torch.shard(model, optimizer(model), mesh, **options)


def serial_step(model, opt, step, clip_norm=None):
    for number, size in enumerate(MICROBATCH_SIZES):
        (model(step, number) * size / sum(MICROBATCH_SIZES)).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    opt.step()
    opt.zero_grad()


def mine(opt):
    """The numbers of this rank's microbatches."""
    return range(opt.mesh.rank, len(MICROBATCH_SIZES), opt.mesh.size)


def sharded_step(model, opt, step):
    for number in mine(opt):
        opt.backward(model(step, number), weight=MICROBATCH_SIZES[number])
    result = opt.step()
    opt.zero_grad()
    return result


def train_until(model, opt, steps, load=None, save=None):
    if load:
        hs.load(load, opt)
    for step in range(opt.steps_taken, steps):
        sharded_step(model, opt, step)
    if save:
        hs.save(save, opt)


def assert_close(model, reference, tolerance=1e-9):
    pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
    for (name, found), expected in pairs:
        found, expected = (tensor.detach().double().cpu().numpy() for tensor in (found, expected))
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


def assert_trains_like_serial(kind, optimizer=adamw, steps=20, clip_norm=None, **options):
    """Returns the sharded model and its optimizer."""
    reference = built(kind)
    serial = optimizer(reference)
    model, opt = sharded(kind, optimizer, clip_norm=clip_norm, **options)
    for step in range(steps):
        serial_step(reference, serial, step, clip_norm)
        sharded_step(model, opt, step)
    assert_close(model, reference)
    with pytest.raises(AssertionError):
        assert_close(model, built(kind), 1e-4)
    return model, opt


def refused(message):
    return pytest.raises(hs.HpcshardError, match=message)
