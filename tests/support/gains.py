"""A model whose layers multiply by a vector, on the CPU or on the GPU.

Each operation is a kernel of its own and rounds once, so both devices give the same bits. Its
slices and activations are far above MPI's eager limit, as a real model's are.
"""

import importlib
from functools import partial

import numpy as np

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES
from support import problem

WIDTH, LAYERS, SAMPLES = 40_009, 5, 7


def wide(array):
    return array.astype(np.float32, copy=False)


def times(a, b):
    return (wide(a) * wide(b)).astype(a.dtype, copy=False)


class Gain:
    def __init__(self, values, rng):
        self.params = {"w": values}

    def forward(self, x, context):
        return times(x, self.params["w"]), x

    def backward(self, x, dy):
        return times(dy, self.params["w"]), {"w": times(dy, x)}


def loss(output, target, scale):
    error = wide(output) - wide(target)
    return error[0], (error * np.float32(scale)).astype(output.dtype, copy=False)


class Trainer:
    """With `stages`, through a Pipeline. Without, through a ShardedOptimizer."""

    def __init__(self, device, dtype, stages=None):
        def values(*key):
            return (1 + problem.noise(WIDTH, *key) / 8).astype(DTYPES[dtype])

        xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
        mesh = hs.Mesh(device=device, pipeline=stages or 1)
        self.sampler = hs.Sampler(SAMPLES, mesh, batch=SAMPLES, microbatch=1)
        self._samples = [[xp.asarray(values(n, part)) for part in "xy"] for n in range(SAMPLES)]
        initial = {f"gain{number}": values(number) for number in range(LAYERS)}
        options = {"rule": hs.AdamW(0.01), "clip_norm": 1.0}
        if stages:
            layers = {name: partial(Gain, array) for name, array in initial.items()}
            self.opt = hs.Pipeline(layers, loss, mesh, **options)
        else:
            self.opt = hs.ShardedOptimizer(initial, mesh=mesh, **options)

    def step(self, number):
        microbatches = self.sampler.at(number)
        if isinstance(self.opt, hs.Pipeline):
            return self.opt.step(microbatches, self._load)
        for microbatch in microbatches:
            self.opt.accumulate(self._gradients(*self._load(microbatch)))
        return self.opt.step()

    def _load(self, microbatch):
        return tuple(self._samples[microbatch.indices[0]])

    def _gradients(self, x, target):
        inputs = {}
        for name, gain in self.opt.params.items():
            inputs[name], x = x, times(x, gain)
        _, dy = loss(x, target, 1)
        for name in reversed(inputs):
            yield name, times(dy, inputs[name])
            dy = times(dy, self.opt.params[name])
