"""What a contender's ranks are asked to do. They hold one model at a time."""

import functools
import pkgutil
import time
from types import SimpleNamespace

import torch
from harness import memory_bytes, own_rank, reset_peak_memory

from contest import workloads

SAMPLES = 2048
"""Elements of each tensor that are compared between contenders."""

held = SimpleNamespace()


def build(case, system, settings):
    """Returns the number of parameters. Memory counts from before the model exists."""
    _build(case.tiny(), system, settings)
    step()  # Imports and loads whatever a first step does.
    vars(held).clear()
    held.baseline = reset_peak_memory()
    return _build(case, system, settings)


def _build(case, system, settings):
    dtype = getattr(torch, case.dtype)
    held.model = model = workloads.build(case.workload, case.shape, dtype)
    held.initial, held.dtype = _sample(model), dtype
    held.generator = torch.Generator().manual_seed(1 + own_rank())
    held.count = case.microbatches
    parameters = sum(parameter.numel() for parameter in model.parameters())
    held.step = pkgutil.resolve_name(system)(model, dtype, case.adamw, held.count, **settings)
    return parameters


def step(count=1):
    """When the first began and each ended, by a clock that all processes of a machine share."""
    draw = functools.partial(held.model.microbatch, held.generator, held.dtype)
    steps = [[draw() for _ in range(held.count)] for _ in range(count)]
    times = [time.monotonic()]
    for microbatches in steps:
        held.step(microbatches)
        times.append(time.monotonic())
    for parameter in held.model.parameters():
        parameter.detach()  # Waits for its gather, which would slow the next contender down.
    return times


def state():
    """The bytes of optimizer state that this rank holds, and of its largest tensor's."""
    sizes = getattr(held.step, "state_bytes", list)()
    return {"bytes": sum(sizes), "largest": max(sizes, default=0)}


def finish():
    """Peak bytes, how far a sample of the weights has moved, and the bytes never given back."""
    peak, baseline = memory_bytes("VmHWM") - held.baseline, held.baseline
    _gather_shards(held.model)
    update = (_sample(held.model).to(held.dtype).float() - held.initial).numpy()
    vars(held).clear()
    return peak, update, reset_peak_memory() - baseline


def _gather_shards(model):
    for module in model.modules():
        if hasattr(module, "unshard"):
            module.unshard()


def _sample(model):
    flat = (parameter.detach().reshape(-1) for parameter in model.parameters())
    # An odd stride, so that the sample does not keep to a few columns.
    return torch.cat([values[:: len(values) // SAMPLES | 1] for values in flat]).float()
