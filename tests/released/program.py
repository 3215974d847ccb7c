"""A user's program, written against the first release. Never edit it: it must run on every one.

Usage: program.py FOLDER STEPS. It trains each kind of optimizer in a run of its own, and prints
their digests. Gradients take one rounded operation at a time, with no BLAS and no reduction, so
the digests are the same on any machine.
"""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import hpcshard as hs
import hpcshard.torch

WIDTH, BETAS = 150, (0.5, 0.75)  # Their powers are exact.
DATA = (np.arange(23 * WIDTH, dtype=np.float32).reshape(23, WIDTH) % 17 - 8) / 7
RAMP = np.arange(1, WIDTH + 1, dtype=np.float32) / WIDTH


def row(microbatch):
    noise = microbatch.rng.integers(8, size=WIDTH).astype(np.float32) / 32
    return sum(DATA[index] for index in microbatch.indices) + noise


def train(folder, steps, opt, mesh, take_step):
    sampler = hs.Sampler(len(DATA), mesh, batch=9, microbatch=2, seed=5)
    with hs.Run(folder, opt, sampler=sampler, save_every=3, keep=1, progress=False) as run:
        for step in run.steps(steps):
            take_step(sampler.at(step))
            run.extra["taken"] = [*run.extra.get("taken", []), step]
            run.log(half=step / 2)
        assert run.extra["taken"] == list(range(steps))
    return opt.digest()


def with_numpy(folder, steps):
    mesh = hs.Mesh()
    opt = hs.ShardedOptimizer(
        {"w": RAMP, "half": RAMP.astype(ml_dtypes.bfloat16), "bias": -RAMP, "fixed": RAMP[:3] * 2},
        hs.AdamW(lr=hs.linear_schedule(0.1, 8, warmup=2), betas=BETAS),
        mesh,
        clip_norm=2.0,
        ties={"again": "w"},
        groups={"b*": {"weight_decay": 0.0}},
        frozen="fixed",
        loss_scale=hs.LossScale(init_scale=4, growth_interval=2),
    )

    def take_step(microbatches):
        for microbatch in microbatches:
            x = row(microbatch)
            grads = {
                name: ((value.astype(np.float32) - x) * opt.loss_scale).astype(value.dtype)
                for name, value in opt.params.items()
                if name != "fixed"
            }
            opt.accumulate(grads, weight=len(microbatch.indices), loss=float(x[0]))
        opt.step()

    return train(folder, steps, opt, mesh, take_step)


class Gain:
    def __init__(self, rng):
        self.params = {"gain": 1 + rng.integers(8, size=WIDTH).astype(np.float32) / 64}

    def forward(self, x, context):
        kept = context.rng.integers(8, size=WIDTH) > 0
        return x * kept * self.params["gain"], (x, kept)

    def backward(self, saved, dy):
        x, kept = saved
        return dy * kept * self.params["gain"], {"gain": dy * kept * x}


def with_a_pipeline(folder, steps):
    mesh = hs.Mesh(pipeline=2 if hs.Mesh().size % 2 == 0 else 1)
    pipe = hs.Pipeline(
        [Gain] * 3,
        lambda y, target, scale: (float(y[0]), (y - target) * scale),
        mesh,
        rule=hs.SGD(lr=0.01, momentum=0.5),
        seed=3,
    )
    return train(folder, steps, pipe, mesh, lambda mbs: pipe.step(mbs, lambda m: (row(m), RAMP)))


def with_torch(folder, steps):
    model = torch.nn.ParameterDict({"gain": torch.tensor(RAMP), "bias": torch.tensor(-RAMP)})
    model.register_buffer("steps", torch.zeros(()))
    groups = [{"params": [model["gain"]]}, {"params": [model["bias"]], "lr": 0.02}]
    opt = hpcshard.torch.shard(model, torch.optim.Adam(groups, lr=0.1, betas=BETAS), clip_norm=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)

    def take_step(microbatches):
        for microbatch in microbatches:
            error = model["gain"] * torch.tensor(row(microbatch)) + model["bias"] - model.steps
            opt.backward((error * error).sum(), weight=len(microbatch.indices))
        model.steps += 1
        opt.step()
        opt.zero_grad()
        scheduler.step()

    return train(folder, steps, opt, opt.mesh, take_step)


if __name__ == "__main__":
    kinds = {"numpy": with_numpy, "pipeline": with_a_pipeline, "torch": with_torch}
    digests = {name: run(Path(sys.argv[1], name), int(sys.argv[2])) for name, run in kinds.items()}
    if hs.Mesh().rank == 0:
        print(json.dumps(digests))
