"""Activations on the GPU travel between stages, beside others that stay on the host."""

import numpy as np
import pytest

import hpcshard as hs
from support import gpu, layers


def for_floats(value, convert):
    """Floats live on the GPU, and tokens on the host."""
    if isinstance(value, tuple):
        return tuple(for_floats(item, convert) for item in value)
    return convert(value) if value is not None and value.dtype.kind == "f" else value


def up(value):
    def late(array):
        source = gpu.to_gpu(array)
        gpu.delay_stream()
        return source.copy()

    return for_floats(value, late)


def down(value):
    return for_floats(value, gpu.to_host)


class ThroughHost:
    """Computes on the host, so that the bits are those of a run without a GPU."""

    def __init__(self, inner):
        self.inner, self.params = inner, getattr(inner, "params", {})
        self.buffers = {"calls": gpu.to_gpu(np.zeros(1))}

    def forward(self, x, context):
        self.inner.params = {name: gpu.to_host(value) for name, value in self.params.items()}
        self.buffers["calls"] += 1
        y, saved = self.inner.forward(down(x), context)
        return up(y), saved

    def backward(self, saved, dy):
        dx, gradients = self.inner.backward(saved, down(dy))
        return up(dx), {name: up(gradient) for name, gradient in dict(gradients).items()}


def loss(output, target, scale):
    value, gradient = layers.loss(down(output), target, scale)
    return up((np.asarray(value), gradient))


def trained(stages, schedule, folder, **options):
    model = {n: lambda rng, f=f: ThroughHost(f(rng)) for n, f in layers.model().items()}
    options |= {"loss": loss, "schedule": schedule, "device": "cuda"}
    pipe, sampler = layers.pipeline(stages, model, **options)
    found = layers.train(pipe, sampler)
    hs.save(folder, pipe)
    calls = next(iter(pipe.layers.values())).buffers["calls"]
    before = gpu.to_host(calls)
    mean = pipe.evaluate(sampler.at(0), layers.load)
    assert gpu.to_host(calls) > before
    hs.load(folder, pipe)
    # Replicas get different numbers of microbatches, and the first one's buffers are saved.
    assert gpu.to_host(calls) == hs.Mesh(pipeline=stages).sharding.bcast(before)

    pipe, sampler = layers.pipeline(stages, device="cpu")
    assert found == layers.train(pipe, sampler)
    assert mean == pipe.evaluate(sampler.at(0), layers.load)


@pytest.mark.parametrize(
    ("count", "stages", "schedule"), [(2, 2, "interleaved"), (3, 3, "1f1b"), (4, 2, "zero-bubble")]
)
def test_the_bits_are_those_of_the_cpu(ranks, path, count, stages, schedule, tmp_path):
    def on_that_path():
        with gpu.using(path):
            trained(stages, schedule, tmp_path / "saved")

    ranks(count, on_that_path)


@pytest.mark.parametrize(("count", "stages", "offload"), [(3, 1, False), (4, 2, True)])
def test_overlap(ranks, path, count, stages, offload, tmp_path):
    def on_that_path():
        with gpu.using(path):
            trained(stages, "1f1b", tmp_path / "saved", overlap=True, offload=offload)

    ranks(count, on_that_path)
