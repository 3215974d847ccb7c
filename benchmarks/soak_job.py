"""The training job that soak.py disturbs. Rank 0 prints what happens, as lines of JSON."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import hpcshard as hs
from hpcshard.training import watchdog

KEEP = 2
PATIENCE_SECONDS = 0.5
SIZES = {"wide": (40_009, np.float32), "half": (20_011, ml_dtypes.bfloat16), "few": (3, np.float32)}
PACKAGE = str(Path(hs.__file__).parent)


class PlantedError(Exception):
    """The exception that a line of hpcshard is made to raise."""


class Tripwire:
    """Counts hpcshard's lines in one step, and raises after a `share` of as many in the next."""

    def __init__(self, share):
        self._share, self._lines, self._at = share, 0, None

    @contextlib.contextmanager
    def step(self):
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(None)
        self._at = self._at or self._lines + 1 + int(self._share * self._lines)

    def _trace(self, frame, event, _):
        self._lines += event == "line"
        if event == "line" and self._lines == self._at:
            print(f"planted at {frame.f_code.co_filename}:{frame.f_lineno}", file=sys.stderr)
            raise PlantedError
        return self._trace if frame.f_code.co_filename.startswith(PACKAGE) else None


def train(folder, presum, steps, data=1, buffer_mb=None, async_save=None, hurry=None, trip=None):
    """One run. The file `hurry` shortens the watchdog's limits, and `trip` plants an exception."""
    from mpi4py import MPI

    def tell(**facts):
        if mesh.rank == 0:
            print(json.dumps(facts), flush=True)

    def take_step(opt, step):
        for mb in sampler.at(step):
            noise = mb.rng.standard_normal(97, np.float32) + mb.indices.sum() % 3
            grads = {
                n: (np.resize(noise, w.size) + w).astype(w.dtype) for n, w in opt.params.items()
            }
            opt.accumulate(grads)
        opt.step()

    def optimizer():
        params = {name: np.ones(size, dtype) for name, (size, dtype) in SIZES.items()}
        return hs.ShardedOptimizer(params, hs.AdamW(), mesh, clip_norm=1, comm_buffer_mb=buffer_mb)

    def loop(total, wire):
        for step in run.steps(total):
            if run.extra.get("noted", 0) == step:  # Once, however often the step is begun.
                sums[step % 7] += opt.params["few"][0]
                run.extra["noted"] = step + 1
            with wire.step() if wire else contextlib.nullcontext():
                take_step(opt, step)
            tell(step=step + 1)

    mesh = hs.Mesh(data=data, presum=presum)
    sampler = hs.Sampler(101, mesh, batch=10, microbatch=2)
    take_step(optimizer(), 0)  # Loads the kernels, so that the faults land in real work.
    opt = optimizer()
    watchdog._ROUND_SECONDS = PATIENCE_SECONDS / 5
    if hurry:
        threading.Thread(target=lose_patience_on, args=[Path(hurry)], daemon=True).start()
    wire = trip and trip["rank"] in (None, mesh.rank) and Tripwire(trip["share"])
    saving = (
        {"save_every": 1, "keep": KEEP, "async_save": async_save} if async_save is not None else {}
    )
    tell(pids=MPI.COMM_WORLD.allgather(os.getpid()))
    with hs.Run(folder, opt, sampler=sampler, progress=False, **saving) as run:
        sums = run.extra.setdefault("sums", np.zeros(7))
        total = opt.steps_taken + 9 if trip else steps
        while opt.steps_taken < total:
            try:
                loop(total, wire)
            except KeyboardInterrupt:
                tell(interrupted=opt.steps_taken, is_saved=step_is_saved(folder, opt))
            except PlantedError:
                wire = None
                Path(hurry).touch()
                if trip["then"] == "raise":
                    raise
                if trip["then"] == "leave":
                    break
    tell(digest=opt.digest(), sums=sums.tolist())


def lose_patience_on(hurry):
    """Only once a hang has been provoked, so that a busy machine is not taken for one."""
    while not hurry.exists():
        time.sleep(0.1)
    for name in ("_QUIET_SECONDS", "_STANDSTILL_SECONDS", "_STOPPING_SECONDS"):
        setattr(watchdog, name, PATIENCE_SECONDS)


def step_is_saved(folder, opt):
    return Path(folder, f"step-{opt.steps_taken:08d}").exists()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's is ignored.
    for options in json.loads(sys.argv[1]):
        train(**options)
