"""What an audit adds to a step, and so what `audit_every=100` costs a run."""

import shutil
import tempfile
import time
from functools import partial
from itertools import pairwise

from tables import median, table, timing

import hpcshard as hs
from parts import pipelines

DEPTH, EVERY = 12, 100
CASES = {
    "1 microbatch of 256 rows": (1, 256, False),
    "1 microbatch of 2 rows": (1, 2, False),
    "8 microbatches of 64 rows": (8, 64, False),
    "Pipeline, 4 microbatches of 64 rows": (4, 64, True),
}


def module_step(mesh, sampler, rows, width):
    import torch
    from torch import nn

    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(DEPTH))
    model, x = nn.Sequential(*blocks), torch.from_numpy(pipelines.inputs(rows, width))
    opt = hs.torch.shard(model, torch.optim.AdamW(model.parameters()), mesh)

    def take(step):
        for mb in sampler.at(step):
            opt.backward((model(x + mb.number) - x).square().mean())
        opt.step()

    return opt, take


def pipeline_step(mesh, sampler, rows, width):
    layers, x = [partial(pipelines.Linear, width)] * DEPTH, pipelines.inputs(rows, width)
    pipe = hs.Pipeline(layers, pipelines.squared_error, mesh, rule=hs.AdamW())
    return pipe, lambda step: pipe.step(sampler.at(step), lambda mb: (x + mb.number, x))


def audited_in_turn(each, rows, is_pipeline, width, rounds):
    """The seconds from the start of one step to the next, of which every other is audited."""
    mesh = hs.Mesh(pipeline=1 + is_pipeline)
    batch = rows * each * mesh.replicas.size
    sampler = hs.Sampler(batch, mesh, batch=batch, microbatch=rows)
    opt, take = (pipeline_step if is_pipeline else module_step)(mesh, sampler, rows, width)
    folder, starts = mesh.world.bcast(mesh.rank or tempfile.mkdtemp(prefix="audits-")), []
    with hs.Run(folder, opt, sampler=sampler, audit_every=2, progress=False) as run:
        for step in run.steps(2 * rounds + 5):
            starts.append(time.perf_counter())
            take(step)
    if mesh.rank == 0:
        shutil.rmtree(folder)
    seconds = [later - start for start, later in pairwise(starts[4:])]
    return {"plain": seconds[::2], "audited": seconds[1::2]}


def cost(seconds):
    return (median(seconds["audited"]) / median(seconds["plain"]) - 1) / EVERY


def sections(suite):
    for name, case in CASES.items():
        arguments = *case, 8 if suite.tiny else 1024, suite.rounds(15)
        ranks = 4 if case[-1] else 2
        yield name, partial(suite.pool.run, audited_in_turn, *arguments, ranks=ranks)


def tables(figures):
    rows = [
        [name, timing(it["plain"]), timing(it["audited"], it["plain"]), f"{cost(it):.2%}"]
        for name, it in figures.items()
    ]
    columns = ["Each replica has", "A step", "An audited step", f"`audit_every={EVERY}`"]
    return {"cost": table(columns, rows)}
