"""What planning takes, what the time split costs, and what each small tensor costs."""

import json
import math
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

from harness import take_turns
from jobs import TIMEOUT_SECONDS, JobFailed
from tables import duration, median, table

import hpcshard as hs
from hpcshard.core.clock import Clock
from hpcshard.sharding.engine import engine_of
from hpcshard.training.control import exchange_step
from hpcshard.training.timing import TimeSplit
from parts.step import MATRICES, library, models, parameters_in, random_gradient, views


def planning(ranks, rounds):
    """The whole command, with its imports."""
    words = ["plan", "--params", "175e9", "--recompute", "--ranks", str(ranks), "--json"]
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        command = [Path(sys.executable).with_name("hpcshard"), *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        seconds.append(time.perf_counter() - began)
        if done.returncode or "best" not in json.loads(done.stdout):
            raise JobFailed(f"hpcshard plan gave no plan\n{done.stderr}")
    return {"command": " ".join(["hpcshard", *words]), "seconds": seconds}


def time_split(shapes, rounds):
    """The clock's readings in a step, times the cost of one, and what `Run` does with them.

    A difference between steps with and without the clock would be lost in their spread.
    """
    mesh, clock, spans = hs.Mesh(), Clock(), []
    grads = views(random_gradient(mesh, sum(map(math.prod, shapes))), shapes)
    opt = hs.ShardedOptimizer(grads, hs.AdamW(), mesh, clip_norm=1.0)

    def step():
        opt.accumulate(reversed(grads.items()))
        opt.step()

    def block():
        with clock.reduce:
            pass

    seconds = take_turns(mesh.sharding, {"step": step}, repeats=rounds)["step"]
    engine_of(opt).clock.on_span = lambda *span: spans.append(span)
    step()
    reading = median(timeit.repeat(block, number=10_000, repeat=5)) / 20_000
    comms = engine_of(opt).comms
    split = TimeSplit(comms, clock, None)

    def end_step():
        lap = clock.lap()
        means, _ = exchange_step(comms, "a step", lap, 0)
        split.add_step(lap, means)
        json.dumps(means)

    totals = timeit.repeat(end_step, number=200, repeat=5)
    fixed = median(totals) / 200
    return {"seconds": seconds, "readings": len(spans), "reading": reading, "fixed": fixed}


def share_of_step(result):
    return (result["readings"] * result["reading"] + result["fixed"]) / median(result["seconds"])


def per_tensor(count, rounds):
    """Seconds that a tensor of 100 elements costs, over the same elements in one tensor."""
    mesh = hs.Mesh()
    gradient = random_gradient(mesh, count * 100)
    many = views(gradient, [(10, 10)] * count)
    contenders = {
        "one": library(mesh, {"w": gradient}),
        "generator": library(mesh, many),
        "mapping": library(mesh, many, streamed=False),
    }
    seconds = take_turns(mesh.sharding, contenders, repeats=rounds)
    one = median(seconds.pop("one"))
    return {name: (median(samples) - one) / count for name, samples in seconds.items()}


SPLITS = (MATRICES, "small tensors")


def sections(suite):
    run, count = suite.pool.run, 10 if suite.tiny else 10_000
    yield "plan", partial(planning, 256 if suite.tiny else 4096, suite.rounds(3))
    shapes = models(parameters_in(suite))[MATRICES], [(10, 10)] * count
    for name, model in zip(SPLITS, shapes, strict=True):
        yield name, partial(run, time_split, model, suite.rounds(7))
    yield "tensor", partial(run, per_tensor, count, suite.rounds(15))


def tables(figures):
    rows = []
    if plan := figures.get("plan"):
        rows.append([f"`{plan['command']}`", duration(median(plan["seconds"]))])
    for name in SPLITS:
        if split := figures.get(name):
            readings = f"{split['readings']:,} readings of {split['reading'] * 1e6:.2f} µs"
            readings += f", and {split['fixed'] * 1e6:.0f} µs"
            rows.append([f"The time split, on {name}", f"{share_of_step(split):.2%}: {readings}"])
    for form, seconds in figures.get("tensor", {}).items():
        rows.append([f"Each small tensor, from a {form}", f"{seconds * 1e6:.1f} µs"])
    return {"costs": table(["Measure", "Result"], rows)}
