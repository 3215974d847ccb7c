"""Kills a training job with SIGKILL at random moments, and checks that it ends with the same bits.

Each launch has another rank count, mesh, bucket size and way of saving. The job saves after every
step, so most kills land inside a save. Set TMPDIR to soak another file system.

example: python benchmarks/soak.py --kills 200
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from harness import ENVIRONMENT

import hpcshard as hs
from hpcshard.checkpoint.folders import checkpoints_in, set_aside_in
from hpcshard.checkpoint.reader import problems_of

KEEP = 2
LAUNCH_SECONDS = 300
SIZES = {"wide": (40_009, np.float32), "half": (20_011, ml_dtypes.bfloat16), "few": (3, np.float32)}


def train(folder, steps, data, buffer_mb, async_save):
    """One launch. Rank 0 prints the ranks' process ids, then the steps, then the outcome."""
    from mpi4py import MPI

    def tell(value):
        if mesh.rank == 0:
            print(json.dumps(value), flush=True)

    def take_step(opt, step):
        for mb in sampler.at(step):
            noise = mb.rng.standard_normal(97, np.float32) + mb.indices.sum() % 3
            grads = {
                n: (np.resize(noise, w.size) + w).astype(w.dtype) for n, w in opt.params.items()
            }
            opt.accumulate(grads)
        return opt.step()

    def optimizer():
        params = {name: np.ones(size, dtype) for name, (size, dtype) in SIZES.items()}
        return hs.ShardedOptimizer(params, hs.AdamW(), mesh, clip_norm=1, comm_buffer_mb=buffer_mb)

    mesh = hs.Mesh(data=data)
    sampler = hs.Sampler(101, mesh, batch=10, microbatch=2)
    take_step(optimizer(), 0)  # Loads the kernels, so that the kills land in real work.
    opt = optimizer()
    saving = (
        {"save_every": 1, "keep": KEEP, "async_save": async_save} if async_save is not None else {}
    )
    tell(MPI.COMM_WORLD.allgather(os.getpid()))
    with hs.Run(folder, opt, sampler=sampler, progress=False, **saving) as run:
        norms = run.extra.setdefault("norms", np.zeros(7))
        for step in run.steps(steps):
            norms[step % 7] += take_step(opt, step).grad_norm
            tell(step)
    tell({"digest": opt.digest(), "norms": norms.tolist()})


@contextlib.contextmanager
def launched(ranks, folder, steps, data=1, buffer_mb=None, async_save=None):
    """Yields the job and its ranks' process ids, once it is about to resume."""
    arguments = json.dumps([str(folder), steps, data, buffer_mb, async_save])
    command = ["mpiexec", "-n", str(ranks), sys.executable, __file__, "--job", arguments]
    # Killed ranks leave their shared memory behind.
    scratch = {"OMPI_MCA_btl_sm_backing_directory": str(folder.parent)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            env=ENVIRONMENT | scratch | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as job,
    ):
        watchdog = threading.Timer(LAUNCH_SECONDS, job.terminate)
        watchdog.start()
        try:
            yield job, json.loads(job.stdout.readline())
        except BaseException:
            job.terminate()
            job.wait()
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            watchdog.cancel()


def finish(ranks, folder, steps, **options):
    with launched(ranks, folder, steps, **options) as (job, _):
        output = job.stdout.read()
        require(job.wait() == 0, "a launch that nobody killed has failed")
    return json.loads(output.splitlines()[-1])


def launch_and_kill(folder, chance):
    ranks = chance.randint(1, 5)
    options = {
        "data": chance.choice([count for count in range(1, 6) if ranks % count == 0]),
        "buffer_mb": chance.choice([None, 0.02, 0.1]),
        "async_save": chance.random() < 0.5,
    }
    while_resuming, kills_all = chance.random() < 0.15, chance.random() < 0.5
    victim, delay = chance.randrange(ranks), chance.random()
    with launched(ranks, folder, 10**9, **options) as (job, pids):
        for _ in range(0 if while_resuming else 2):
            require(job.stdout.readline().strip().isdigit(), "a relaunch did not get to train")
        time.sleep(delay * (0.03 if while_resuming else 0.15))
        require(job.poll() is None, "a launch ended before it was killed")
        for pid in pids if kills_all else [pids[victim]]:
            with contextlib.suppress(ProcessLookupError):  # The launcher was quicker.
                os.kill(pid, signal.SIGKILL)
        job.stdout.read()
    return f"{'all' if kills_all else f'rank {victim}'} of {ranks} killed"


def newest_step(folder):
    """Checks that whatever has been committed is sound."""
    checkpoints = checkpoints_in(folder) if folder.exists() else {}
    for path in checkpoints.values():
        require(not (problems := problems_of(path)), problems)
    require(not checkpoints or not set_aside_in(folder), "a checkpoint was set aside as damaged")
    return max(checkpoints, default=0)


def soak(scratch, kills, seed):
    folder, chance, step, inside = scratch / "killed", random.Random(seed), 0, 0
    for number in range(1, kills + 1):
        before = set(folder.glob(".step-*"))
        what = launch_and_kill(folder, chance)
        was_inside = bool(set(folder.glob(".step-*")) - before)
        inside += was_inside
        step, earlier = newest_step(folder), step
        require(step >= earlier, f"the checkpoint of step {earlier} was lost")
        print(f"{number}: {what} at step {step}{', inside a save' * was_inside}", flush=True)

    steps = step + 3
    outcome = finish(chance.randint(1, 5), folder, steps, async_save=True)
    expected = finish(1, scratch / "uninterrupted", steps)
    require(outcome == expected, f"{outcome} differs from the uninterrupted run's {expected}")
    require(list(checkpoints_in(folder)) == [steps - 1, steps], "retention did not hold")
    require(not list(folder.glob(".step-*")), "leftovers remain")
    logged = [json.loads(line)["step"] for line in (folder / "metrics.jsonl").open()]
    require(logged == list(range(1, steps + 1)), "the metrics miss or repeat a step")
    print(f"{kills} kills, {inside} inside saves, {steps} steps: same digest, {outcome['digest']}")


def require(condition, problem):
    if not condition:
        sys.exit(f"soak failed: {problem}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        train(*json.loads(args.job))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            soak(Path(scratch), args.kills, args.seed)


if __name__ == "__main__":
    main()
