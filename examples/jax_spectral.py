"""A small Fourier network in JAX, with complex weights, on samples that it reads from HDF5.

Run `mpiexec -n 2 python jax_spectral.py`, stop it, and go on with any -n.
"""

import argparse
import os
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np

import hpcshard as hs

os.environ["PJRT_NPROC"] = "1"  # JAX's threads, which would follow the cores that a rank gets.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("heat.h5"), help="written if it is missing")
parser.add_argument("--run-dir", default="runs/jax")
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

POINTS, MODES, WIDTH = 32, 17, 4


def write_samples(path):
    """Temperatures around a ring, before and after they spread and drift."""
    before = np.random.default_rng(0).standard_normal((1000, POINTS))
    k = np.arange(MODES)
    after = np.fft.irfft(np.fft.rfft(before) * np.exp(-0.02 * k**2 - 0.3j * k))
    with h5py.File(path, "w") as file:
        file["before"], file["after"] = before.astype(np.float32), after.astype(np.float32)


def new_layer(rng, inputs, outputs):
    w = jnp.asarray(rng.normal(0, 0.3, (inputs, outputs)), jnp.float32)
    return {"w": w, "modes": jnp.zeros((MODES, inputs, outputs), jnp.complex64)}


@jax.jit
@jax.value_and_grad
def loss_and_grads(params, before, after):
    x = before[..., None]
    for layer in params["layers"]:
        waves = jnp.einsum("bki,kio->bko", jnp.fft.rfft(x, axis=1), layer["modes"])
        x = jnp.tanh(x @ layer["w"] + jnp.fft.irfft(waves, axis=1))
    return jnp.mean((x @ params["head"] - after) ** 2)


mesh = hs.Mesh()
if mesh.rank == 0 and not args.data.exists():
    write_samples(args.data)
mesh.world.Barrier()

rng = np.random.default_rng(0)
layers = [new_layer(rng, 1, WIDTH), new_layer(rng, WIDTH, WIDTH)]
params = {"layers": layers, "head": jnp.ones(WIDTH)}
opt = hs.ShardedOptimizer(params, hs.AdamW(lr=0.01), mesh, conjugate=True)  # As JAX's need.

with h5py.File(args.data) as data:
    sampler = hs.Sampler(len(data["before"]), mesh, batch=96, microbatch=16)
    with hs.Run(args.run_dir, opt, sampler=sampler, save_every=100) as run:
        for step in run.steps(args.steps):
            for mb in sampler.at(step):
                before, after = mb.take(data["before"]), mb.take(data["after"])
                loss, grads = loss_and_grads(opt.params, before, after)
                opt.accumulate(grads, weight=len(before), loss=loss)
            opt.step()

digest = opt.digest()
if mesh.rank == 0:
    print("weights", digest)
