"""What an audit adds to a step, and so what `audit_every=100` costs a run."""

import shutil
import tempfile
import time
from functools import partial
from itertools import pairwise

from tables import median, table, timing

import hpcshard as hs
from parts import pipelines

DEPTH, EVERY, SAMPLES = 12, 100, 4096


def module_step(mesh, sampler, rows, width, workers=0):
    import torch
    from torch import nn

    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(DEPTH))
    model, x = nn.Sequential(*blocks), torch.from_numpy(pipelines.inputs(SAMPLES, width))
    loader = hs.torch.Loader(x, sampler, num_workers=workers, persistent_workers=workers > 0)
    opt = hs.torch.shard(model, torch.optim.AdamW(model.parameters()), mesh)

    def take(step):
        for batch in loader.at(step):
            opt.backward((model(batch) - batch).square().mean())
        opt.step()

    return opt, take


def pipeline_step(mesh, sampler, rows, width):
    layers, x = [partial(pipelines.Linear, width)] * DEPTH, pipelines.inputs(rows, width)
    pipe = hs.Pipeline(layers, pipelines.squared_error, mesh, rule=hs.AdamW())
    return pipe, lambda step: pipe.step(sampler.at(step), lambda mb: (x + mb.number, x))


CASES = {
    "1 microbatch of 256 rows": (module_step, 1, 256, 1024),
    "The same, from a worker": (partial(module_step, workers=1), 1, 256, 1024),
    "1 microbatch of 2 rows": (module_step, 1, 2, 1024),
    "The same, at width 8": (module_step, 1, 2, 8),
    "8 microbatches of 64 rows": (module_step, 8, 64, 1024),
    "Pipeline, 4 microbatches of 64 rows": (pipeline_step, 4, 64, 1024),
}


def audited_in_turn(name, tiny, rounds):
    """The seconds from the start of one step to the next, of which every other is audited."""
    build, each, rows, width = CASES[name]
    mesh = hs.Mesh(pipeline=stages_of(name))
    batch = rows * each * mesh.replicas.size
    sampler = hs.Sampler(SAMPLES, mesh, batch=batch, microbatch=rows)
    opt, take = build(mesh, sampler, rows, 8 if tiny else width)
    folder, starts = mesh.world.bcast(mesh.rank or tempfile.mkdtemp(prefix="audits-")), []
    with hs.Run(folder, opt, sampler=sampler, audit_every=2, progress=False) as run:
        for step in run.steps(2 * rounds + 5):
            starts.append(time.perf_counter())
            take(step)
    if mesh.rank == 0:
        shutil.rmtree(folder)
    seconds = [later - start for start, later in pairwise(starts[4:])]
    return {"plain": seconds[::2], "audited": seconds[1::2]}


def stages_of(name):
    return 1 + (CASES[name][0] is pipeline_step)


def cost(seconds):
    return (median(seconds["audited"]) / median(seconds["plain"]) - 1) / EVERY


def sections(suite):
    for name in CASES:
        arguments = name, suite.tiny, suite.rounds(15)
        yield name, partial(suite.pool.run, audited_in_turn, *arguments, ranks=2 * stages_of(name))


def tables(figures):
    rows = [
        [name, timing(it["plain"]), timing(it["audited"], it["plain"]), f"{cost(it):.2%}"]
        for name, it in figures.items()
    ]
    columns = ["Each replica has", "A step", "An audited step", f"`audit_every={EVERY}`"]
    return {"cost": table(columns, rows)}
