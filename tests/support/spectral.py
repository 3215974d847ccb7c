"""A small model with nested real and complex weights, and what serial PyTorch makes of it."""

import numpy as np

STEPS = 6
OPTIONS = {"clip_norm": 2.0}
RULES = [
    ("AdamW", {"lr": 0.05, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1, "momentum": 0.9, "nesterov": True}),
]


def noise(seed, *shape):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.array(real + 1j * imaginary)


MICROBATCHES = [noise(rows, rows, 50) for rows in (4, 2, 5, 3)]


def initial():
    layers = [{"z": noise(10, 50, 7) / 7}, (noise(11, 7).real.copy(), noise(12, 7))]
    return {"layers": layers, "gain": noise(13)}


def leaves(tree):
    first, second = tree["layers"]
    return [first["z"], *second, tree["gain"]]


def mapped(function, tree):
    z, w, b, gain = map(function, leaves(tree))
    return {"layers": [{"z": z}, (w, b)], "gain": gain}


def loss(tree, x):
    z, w, b, gain = leaves(tree)
    return (abs(gain * (x @ z) * w + b - 1) ** 2).mean()


def assert_as_in_torch(weights, kind, arguments):
    import torch

    tree = mapped(lambda array: torch.tensor(array, requires_grad=True), initial())
    optimizer = getattr(torch.optim, kind)(leaves(tree), **arguments)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(tree, torch.tensor(np.concatenate(MICROBATCHES))).backward()
        torch.nn.utils.clip_grad_norm_(leaves(tree), OPTIONS["clip_norm"])
        optimizer.step()
    for weight, tensor in zip(weights, leaves(tree), strict=True):
        np.testing.assert_allclose(weight, tensor.detach().numpy(), rtol=1e-9)
