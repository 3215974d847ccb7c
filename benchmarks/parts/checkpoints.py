"""Saving and loading 805 MB of state, against raw writes, a memory copy and PyTorch's checkpoints.

Files go to the temporary folder, so set TMPDIR to measure another file system.
"""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from harness import join_gloo, take_turns
from msgspec.structs import replace
from tables import duration, table, timing

import hpcshard as hs
from hpcshard.checkpoint.index import index_bytes, parse_index, read_index
from hpcshard.checkpoint.plan import entries_of, plan_reads, stores_of
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.checkpoint.writer import StoreShape, template_of
from hpcshard.sharding.engine import engine_of
from hpcshard.sharding.layout import Tensor, plan_layout

SLOTS = ("weight", "exp_avg", "exp_avg_sq")


def shapes_of(width):
    return {f"t{i}": shape for i, shape in enumerate([(width, width - 1), (width,)] * 16)}


def state_bytes(width):
    return 4 * len(SLOTS) * 16 * width * width


def optimizer(mesh, width):
    params = {n: np.broadcast_to(np.float32(1), shape) for n, shape in shapes_of(width).items()}
    return hs.ShardedOptimizer(params, hs.AdamW(), mesh)


def trained(mesh, width):
    opt, rng = optimizer(mesh, width), np.random.default_rng(mesh.rank)
    shapes = reversed(shapes_of(width).items())
    opt.accumulate((name, rng.random(shape, np.float32)) for name, shape in shapes)
    opt.step()
    return opt


def torch_state(mesh, width):
    """The same tensors, sharded by rows as FSDP2 does it."""
    import torch
    from torch.distributed.tensor import Shard, init_device_mesh, zeros

    join_gloo()
    sharded = {"device_mesh": init_device_mesh("cpu", (mesh.size,)), "placements": [Shard(0)]}
    shapes = shapes_of(width).items()
    state = {f"{name}.{slot}": zeros(shape, **sharded) for name, shape in shapes for slot in SLOTS}
    for tensor in state.values():
        tensor.to_local().uniform_(generator=torch.Generator().manual_seed(mesh.rank))
    return state


def raw_shard(mesh, width):
    return np.random.default_rng(0).random(state_bytes(width) // mesh.size // 4, np.float32)


def saving(folder, width, rounds):
    import torch.distributed.checkpoint as dcp

    mesh = hs.Mesh()
    opt, state, shard = trained(mesh, width), torch_state(mesh, width), raw_shard(mesh, width)

    def raw_write():
        with (folder / f"raw{mesh.rank}").open("wb", buffering=0) as file:
            file.write(shard)
            os.fsync(file.fileno())

    def clean():
        if mesh.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()

    saves = {
        "floor": raw_write,
        "ours": lambda: hs.save(folder / "one", opt),
        "theirs": lambda: dcp.save(state, checkpoint_id=folder / "one"),
    }
    turns = {}
    for name, save in saves.items():
        turns |= {f"before {name}": clean, name: save}
    times = take_turns(mesh.sharding, turns, repeats=rounds, warmups=1)
    return {name: times[name] for name in saves}


def stalling(folder, width, rounds):
    import torch.distributed.checkpoint as dcp

    mesh = hs.Mesh()
    opt, state, shard = trained(mesh, width), torch_state(mesh, width), raw_shard(mesh, width)
    copy, pending = np.ones_like(shard), []
    options = {"keep": 1, "keep_every": None, "asynchronous": True, "sampler": None}
    run = RunFolder(folder / "ours", engine_of(opt), **options)
    run.open()

    def finish():
        run.save_seconds = None
        while run.save_seconds is None:
            time.sleep(0.01)
            run.poll()
        opt.step()

    turns = {
        "floor": lambda: np.copyto(copy, shard),
        "ours": lambda: run.save({}),
        "after ours": finish,
        "theirs": lambda: pending.append(dcp.async_save(state, checkpoint_id=folder / "theirs")),
        "after theirs": lambda: pending.pop().result(),
    }
    times = take_turns(mesh.sharding, turns, repeats=1 + rounds, warmups=0)
    run.close()
    later = {name: times[name][1:] for name in ("floor", "ours", "theirs")}
    return later | {"first": times["ours"][0]}


def writing(folder, width):
    import torch.distributed.checkpoint as dcp

    mesh = hs.Mesh()
    opt = trained(mesh, width)
    hs.save(folder / "ours", opt)
    dcp.save(torch_state(mesh, width), checkpoint_id=folder / "theirs")
    return opt.digest()


def loading(folder, width, rounds):
    import torch.distributed.checkpoint as dcp

    mesh = hs.Mesh()
    state, opts, shard = torch_state(mesh, width), [None], raw_shard(mesh, width)
    shard.tofile(raw := folder / f"raw{mesh.rank}")

    def rebuild():
        opts[0] = optimizer(mesh, width)

    def load():
        hs.load(folder / "ours", opts[0])

    def raw_read():
        with raw.open("rb", buffering=0) as file:
            file.readinto(shard)

    turns = {
        "floor": raw_read,
        "theirs": lambda: dcp.load(state, checkpoint_id=folder / "theirs"),
        "rebuild": rebuild,
        "ours": load,
    }
    times = take_turns(mesh.sharding, turns, repeats=rounds, warmups=1)
    del times["rebuild"]
    before = psutil.Process().io_counters().read_chars
    load()
    most = max(mesh.sharding.allgather(psutil.Process().io_counters().read_chars - before))
    return times | {"share": most * mesh.size / state_bytes(width)}, opts[0].digest()


def resharding(pool, writers, folder, width, rounds):
    saved = pool.run(writing, folder, width, ranks=writers)
    result, loaded = pool.run(loading, folder, width, rounds)
    return result | {"agrees": loaded == saved}


def planning(folder, count):
    """From the index's bytes to one rank's list of reads."""
    sizes = np.random.default_rng(0).choice([4096, 1 << 20, 4096 * 4096], count).tolist()
    tensors = [Tensor(f"layer{i}.weight", (size,), "float32") for i, size in enumerate(sizes)]
    old, new = (plan_layout(tensors, ranks, 256 << 20) for ranks in (4096, 3000))
    data = index_bytes(index_for(old, folder / "small"))
    start = time.perf_counter()
    plan = plan_reads(parse_index(data, Path()), new, 1234)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "tensors": count, "reads": len(plan)}


def index_for(layout, folder):
    """A small real checkpoint's index, with the tensors and files of `layout` in place of its."""
    hs.save(folder, hs.ShardedOptimizer({"w": np.ones(1)}, hs.AdamW(), hs.Mesh()))
    slots = tuple((slot, "float32") for slot in SLOTS)
    (name,) = stores_of(layout)
    store = StoreShape(name, tuple(b.slice_length for b in layout.buckets), slots)
    parts = {"stage0": template_of(layout.replicas, (store,)).part}
    entries = entries_of(layout, 0)
    small, updates = read_index(folder), dict.fromkeys(entries, 1000)
    rules = dict.fromkeys(entries, small.rules["w"])
    return replace(small, parts=parts, parameters=entries, updates=updates, rules=rules)


def sections(suite):
    def in_scratch(function, *arguments, **options):
        with tempfile.TemporaryDirectory() as scratch:
            return function(Path(scratch, "files"), *arguments, **options)

    width, run = 48 if suite.tiny else 2048, suite.pool.run
    yield "save", partial(in_scratch, partial(run, saving), width, suite.rounds(5))
    yield "stall", partial(in_scratch, partial(run, stalling), width, suite.rounds(3))
    load = partial(resharding, suite.pool, 2 if suite.tiny else 3)
    yield "load", partial(in_scratch, load, width, suite.rounds(5))
    yield "plan", partial(in_scratch, partial(run, planning), 10 if suite.tiny else 10_000, ranks=1)


MEASURES = {
    "save": ("Save", "write + fsync"),
    "stall": ("Stall of a background save", "memory copy"),
    "load": ("Load of 3 ranks' checkpoint, warm cache", "read"),
}


def tables(figures):
    rows, facts = [], []
    for name, (title, floor) in MEASURES.items():
        if times := figures.get(name):
            theirs, raw = (timing(times[who], times["ours"]) for who in ("theirs", "floor"))
            rows.append([title, timing(times["ours"]), theirs, f"{raw} ({floor})"])
    if "stall" in figures:
        facts.append(
            ["Stall of a run's first background save", duration(figures["stall"]["first"])]
        )
    if "load" in figures:
        facts.append(["Bytes that a rank reads, over its share", f"{figures['load']['share']:.3f}"])
    if plan := figures.get("plan"):
        what = f"Planning a rank's reads: {plan['tensors']:,} tensors, from 4,096 to 3,000 ranks"
        facts.append([what, duration(plan["seconds"])])
    return {
        "times": table(["", "hpcshard", "torch.distributed.checkpoint", "Floor"], rows),
        "facts": table(["Measure", "Result"], facts),
    }
