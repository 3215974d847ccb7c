"""Linear regression. Run `mpiexec -n 2 python minimal.py`, stop it, and go on with any -n."""

import numpy as np

import hpcshard as hs

rng = np.random.default_rng(0)  # Every rank makes the same data.
X = rng.standard_normal((4096, 32), dtype=np.float32)
Y = X @ rng.standard_normal(32, dtype=np.float32) + 3

mesh = hs.Mesh()
params = {"w": np.zeros(32, np.float32), "b": np.zeros((), np.float32)}
opt = hs.ShardedOptimizer(params, hs.AdamW(lr=0.02), mesh, clip_norm=1.0)
sampler = hs.Sampler(len(X), mesh, batch=256, microbatch=16, seed=0)

with hs.Run("runs/minimal", opt, sampler=sampler, save_every=100) as run:
    for step in run.steps(1000):  # From where the run stands.
        for mb in sampler.at(step):  # This rank's share of the batch.
            x, y = X[mb.indices], Y[mb.indices]
            error = x @ opt.params["w"] + opt.params["b"] - y
            grads = {"w": 2 * x.T @ error / len(x), "b": np.mean(2 * error)}
            opt.accumulate(grads, weight=len(x), loss=np.mean(error**2))
        opt.step()

digest = opt.digest()  # Every rank takes part.
if mesh.rank == 0:
    print("weights", digest)
