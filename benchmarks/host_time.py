"""The host's time for a step's reduce and gather on a GPU, against the first release's.

Usage: python host_time.py [FOLDER]. FOLDER holds the release's `hpcshard`; without it, git does.

One process plays the first of many replicas. Its messages go through the real mpi4py to
MPI_PROC_NULL, so nothing waits for a peer, and MPI's own work on them is left out. Tensors and
buckets are all 1/256 of their size: there are as many of each, and the GPU keeps up.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "774fe5f"
TARGET = 1 / 4
SHRINK = 256
STEPS, WARMUPS, TURNS = 15, 3, 2

# Layers, width, the width of keys and of the feed-forward part, and the vocabulary.
MODELS = {"1B": (22, 2048, 256, 5632, 32000), "7B": (32, 4096, 4096, 11008, 32000)}
MESHES = [(1, 8), (8, 8), (1, 64)]
"""Data and sharding. The last gathers from every replica directly, as with one rank a node."""


def llama(layers, width, keys, hidden, vocabulary):
    """Each tensor's number of elements, in the order of the forward pass."""
    attention = [width * width, width * keys, width * keys, width * width]
    block = [*attention, *[width * hidden] * 3, width, width]
    return [vocabulary * width, *block * layers, width, vocabulary * width]


def imagined_world(ranks):
    """A communicator whose other ranks do just what this one does."""
    from mpi4py import MPI

    class Imagined(MPI.Intracomm):
        rank, size = 0, ranks

        def of(self, size):
            comm = Imagined(MPI.COMM_SELF.Dup())
            comm.size = size
            return comm

        def Dup(self):
            return self.of(self.size)

        def Split(self, color, key):
            return self.of(sizes.pop(0) if sizes else self.size)

        def Split_type(self, kind, key):
            return self.Dup()

        def Isend(self, message, peer, tag):
            return MPI.Intracomm.Isend(self, message, MPI.PROC_NULL, tag)

        def Irecv(self, message, peer, tag):
            return MPI.Intracomm.Irecv(self, message, MPI.PROC_NULL, tag)

        def Iallgather(self, mine, rows):
            rows[1:] = rows[0]
            return MPI.REQUEST_NULL

        def Allreduce(self, mine, values, op):
            if op == MPI.SUM:
                values *= self.size

        def allgather(self, value):
            return [value] * self.size

    sizes = []
    return Imagined(MPI.COMM_SELF), sizes


@functools.cache
def is_release():
    return find_spec("hpcshard.sharding.accumulator") is not None


def hand_over(engine, grads):
    if is_release():
        bucketer, end, record = (
            engine.accumulator,
            engine.accumulator.end,
            engine.accumulator.record,
        )
        bucketer.begin(1.0)
    else:
        bucketer, end, record = engine.begin_round(1.0), engine.end_round, engine.record_microbatch
    for name, gradient in grads.items():
        bucketer.put(name, gradient, borrowed=False)
    end()
    record(1.0, None)


def step_seconds(model, data, sharding):
    """The median of a step with one microbatch, handed over as PyTorch's hooks do it."""
    import hpcshard as hs
    from hpcshard.core.dtypes import DTYPES
    from hpcshard.device.select import bind_device

    replicas = data * sharding
    world, splits = imagined_world(replicas)
    # In the order in which a mesh makes them. The release makes the first by Dup.
    splits += [replicas] * (3 - is_release()) + [1, data, sharding]
    mesh = hs.Mesh(data=data, sharding=sharding, device="cuda", comm=world)
    device, sizes = bind_device("cuda", 0), llama(*MODELS[model])
    params = {f"t{at}": np.ones(n // SHRINK, DTYPES["bfloat16"]) for at, n in enumerate(sizes)}
    home = import_module(f"hpcshard.sharding.{'bucket_size' if is_release() else 'layout'}")
    megabytes = home.default_bucket_bytes(device.message_bytes, replicas) / SHRINK / 2**20
    grads = {name: device.upload(params[name]) for name in reversed(params)}

    def step():
        began = time.perf_counter()
        hand_over(opt._engine, grads)
        assert not opt.step().skipped
        return time.perf_counter() - began

    with mock.patch.object(device, "empty", device.zeros):  # No peer ever fills an inbox.
        opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, comm_buffer_mb=megabytes)
        step()
    seconds = [step() for _ in range(WARMUPS + STEPS)]
    layout = (opt._engine.state if is_release() else opt._engine).layout
    return statistics.median(seconds[WARMUPS:]), len(layout.buckets)


def measure():
    """In a process that imports one version of hpcshard."""
    from hpcshard.comm.runtime import mpi
    from hpcshard.device.binding import bind_gpu

    bind_gpu(0)
    MPI = mpi()

    class Filled(MPI.Status):
        def Get_count(self):
            return 1  # MPI_PROC_NULL sends nothing, which would mean an absent gradient.

    with mock.patch.object(MPI, "Status", Filled):
        return [step_seconds(model, *mesh) for model in MODELS for mesh in MESHES]


def measured_in(folder):
    paths = os.pathsep.join([str(folder), os.getenv("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "HPCSHARD_CUDA_AWARE": "1"}
    command = [sys.executable, __file__, "--measure"]
    job = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout.splitlines()[-1])


def compare(release):
    turns = [[measured_in(folder) for folder in (release, ROOT)] for _ in range(TURNS)]
    theirs, ours = np.min(turns, axis=0)
    print(f"host time of accumulate + step (target: at most {TARGET:.0%} of the release's)")
    cases = [f"{model} on {data} x {sharding}" for model in MODELS for data, sharding in MESHES]
    for case, (then, had), (now, has) in zip(cases, theirs, ours, strict=True):
        print(
            f"  {case:13} {now * 1e3:6.2f} ms in {has:3.0f} buckets, against {then * 1e3:6.2f} ms "
            f"in {had:3.0f}: {now / then:.0%}  {'met' if now <= TARGET * then else 'MISSED'}"
        )


def main(release=None):
    if release == "--measure":
        print(json.dumps(measure()))
    elif release:
        compare(Path(release).resolve())
    else:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "hpcshard"])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            compare(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
