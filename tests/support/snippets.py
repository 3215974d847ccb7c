"""Runs a page's Python blocks in order, on every rank, with the names that the page assumes."""

import os
import re
import shlex
from types import SimpleNamespace
from unittest import mock

import numpy as np

import hpcshard as hs
from hpcshard.cli.main import main
from hpcshard.sharding.engine import Engine

NEED_A_REAL_GPU = {("pytorch.md", "GPUs")}
"""Pages and headings whose blocks are only compiled: the mock GPU cannot hold torch's tensors."""

RECIPES = {
    ("checkpoints.md", "torch.distributed.checkpoint"),
    ("checkpoints.md", "DeepSpeed ZeRO"),
    ("pytorch.md", "State in and out"),
}
"""Those whose blocks tests/torch_adapter runs, to move a run between trainers."""

MOST_STEPS = 8
"""A `run.steps(1000)` is cut short, or it would take as long as all the rest."""


def run_page(path, blocks, folder):
    """Returns how many optimizer steps each block that ran has taken."""
    real_steps, steps = hs.Run.steps, {}
    with (
        mock.patch.object(hs.Run, "steps", lambda run, n: real_steps(run, min(n, MOST_STEPS))),
        mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step,
    ):
        os.chdir(folder)
        names = {"__name__": "page", **_GIVEN.get(path.name, _after_the_readme)()}
        for block in blocks:
            code = compile("\n" * block.line + block.code, path, "exec")
            if (path.name, block.heading) not in NEED_A_REAL_GPU | RECIPES:
                for command in re.findall(r"^# After: hpcshard (.*)", block.code, re.MULTILINE):
                    _run_once(command)
                step.reset_mock()
                exec(code, names)
                steps[block] = step.call_count
    return steps


def _run_once(command):
    from mpi4py import MPI

    assert MPI.COMM_WORLD.rank or main(shlex.split(command)) == 0
    MPI.COMM_WORLD.Barrier()


def _readme():
    def loss_and_grads(params, x, y, rng):
        error = x @ params["w"] + params["b"] - y
        return np.mean(error**2), {"w": 2 * x.T @ error / len(x), "b": 2 * error.mean()}

    x = np.random.default_rng(0).normal(size=(1024, 8))
    data = {"X": x, "Y": x.sum(axis=1), "loss_and_grads": loss_and_grads}
    return {"w": np.zeros(8), "b": np.zeros(()), **data}


def _after_the_readme():
    names, mesh = _readme(), hs.Mesh()
    params = {"w": names["w"], "b": names["b"]}
    return names | {
        "np": np,
        "hs": hs,
        "mesh": mesh,
        "params": params,
        "opt": hs.ShardedOptimizer(params, hs.AdamW(), mesh),
        "sampler": hs.Sampler(len(names["X"]), mesh, batch=256, microbatch=16),
    }


def _training():
    shapes = {"embedding": (4, 2), "encoder.weight": (2, 2), "decoder.bias": (2,)}
    params = {name: np.ones(shape) for name, shape in shapes.items()}
    layers = [
        SimpleNamespace(name=name, backward=lambda dy, weight=weight: (dy, weight))
        for name, weight in params.items()
    ]
    names = _after_the_readme()
    microbatch = {"mb": names["sampler"].at(0)[0], "dy": None, "loss": 0.5}
    return names | microbatch | {"params": params, "layers": layers}


def _gpu():
    import cupy

    def gradient(name):
        return cupy.ones((1024, 1024), np.float32)

    return {"names": ["w"], "stream_of": {"w": cupy.cuda.Stream()}, "gradient": gradient}


def _pytorch():
    import safetensors.torch
    import torch
    from torch import nn

    torch.manual_seed(0)
    x, y = torch.randn(512, 8), torch.randn(512, 1)

    class Rows(torch.utils.data.IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def shard(self, num_shards, index):
            return Rows(self.rows[index::num_shards])

        def __iter__(self):
            return ((x[row], y[row]) for row in self.rows)

    return {
        "torch": torch,
        "nn": nn,
        "F": nn.functional,
        "safetensors": safetensors,
        "model": nn.Linear(8, 1),
        "criterion": nn.MSELoss(),
        "X": x,
        "Y": y,
        "batches": list(zip(x.split(128), y.split(128), strict=True)),
        "dataset": torch.utils.data.TensorDataset(x, y),
        "held_out": torch.utils.data.TensorDataset(x[:100], y[:100]),
        "iterable_dataset": Rows(range(512)),
        "augment": torch.tanh,
        "tokens": np.random.default_rng(0).integers(1000, size=(512, 5)),
        "Block": lambda width: nn.Linear(width, width),
    }


_GIVEN = {
    "README.md": _readme,
    "training.md": _training,
    "gpu.md": _gpu,
    "pytorch.md": _pytorch,
    "pipeline.md": dict,
    "format.md": dict,
}
