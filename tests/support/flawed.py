"""A training script in NumPy, with the flaws that its arguments name."""

import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hpcshard as hs

flaws = set(sys.argv[1:])


class Timer:
    def __init__(self, world):
        self.world = world

    def state_dict(self):
        return {"at": time.time() if "own clock" in flaws else self.world.bcast(time.time())}

    def load_state_dict(self, state):
        pass


class Forgetful:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        pass


@dataclass(slots=True)
class Average:
    values: dict

    def update(self, params):
        for name, array in params.items():
            self.values[name] += 0.01 * (array - self.values[name])


def moving_average(params):
    update = Average({name: array.copy() for name, array in params.items()}).update
    return lambda: update(params)


def main():
    mesh = hs.Mesh(data=2, sharding=1) if "fixed" in flaws else hs.Mesh()
    rng = np.random.default_rng(None if "init" in flaws else 0)
    params = {"w": rng.random((20, 30), np.float32), "b": np.zeros(30, np.float32)}
    groups = {"w": hs.Muon()}
    opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, groups=groups, stage=2 - ("1" in flaws))
    sampler = hs.Sampler(100, mesh, batch=6, microbatch=1)
    own_rng, seen, began = np.random.default_rng(mesh.rank), 0, time.time()
    update_average, forgetful = moving_average(opt.params), Forgetful()
    folder = f"run-{began}" if "new folder" in flaws else "base/run"
    by_class, factor = np.zeros(30), 1
    if "warm start" in flaws:
        hs.load_weights("base", opt)
    if "clear" in flaws:
        shutil.rmtree("best")
    with hs.Run(folder, opt, sampler=sampler, progress=False, max_skipped=None) as run:
        if "own files" in flaws:
            Path(folder, "config.json").write_text("{}")
            np.save("losses.npy", np.zeros(3))
        run.track(timer=Timer(mesh.world), forgetful=forgetful)
        for step in run.steps(4 if "short" in flaws else 100):
            seen += 1
            by_class += 1
            factor = step + 2 if step % 3 == 0 and "periodic" in flaws else factor
            for mb in sampler.at(step):
                source = own_rng if "rank" in flaws else mb.rng
                if "late" in flaws and step >= 4:
                    source = np.random.default_rng()
                grads = {n: p * source.random(p.shape, np.float32) for n, p in opt.params.items()}
                grads["b"] += seen if "counter" in flaws else factor
                grads["b"] *= np.nan if "nan" in flaws or ("overflow" in flaws and step < 7) else 1
                grads["b"] *= 1 + ("three" in flaws and mesh.size == 3)
                opt.accumulate(grads)
            opt.step()
            forgetful.total += "tracked" in flaws
            if "ema" in flaws:
                update_average()
            if "best" in flaws:
                hs.save("best", opt)
                hs.load("best", opt)
                assert (hs.read_weights("best")["b"] == opt.params["b"]).all()
            if "early" in flaws and mesh.size == 2:
                break
            if "hang" in flaws and step == 1:
                time.sleep(600)
            if "crash" in flaws and mesh.rank == 1:
                raise RuntimeError("the planted fault")
    Path("exported").write_text(opt.digest())


if __name__ == "__main__":
    main()
