"""A training script with audits, on hardware that a test can make faulty."""

import argparse
import socket

import numpy as np

import hpcshard as hs
from support import problem


def flipped(array):
    """With the lowest bit of its last element changed."""
    array = array.copy()
    array.reshape(-1)[-1:].view(np.uint8)[0] ^= 1
    return array


def gradients(opt, mb, is_faulty=False, name="layer.w"):
    grads = problem.gradients(opt.params, mb.step, mb.number)
    grads["pair"] = grads["pair"] + mb.rng.random(2).astype(grads["pair"].dtype)
    return grads | {name: flipped(grads[name])} if is_faulty else grads


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", default="run")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--faulty", default="", help="a host, which is so from step 9 on")
    parser.add_argument("--unseeded", action="store_true")
    args = parser.parse_args()
    mesh, opt = problem.build()
    sampler = hs.Sampler(100, mesh, batch=14, microbatch=2)
    with hs.Run(args.run_dir, opt, sampler=sampler, save_every=3, keep=1, audit_every=7) as run:
        for step in run.steps(args.steps):
            for mb in sampler.at(step):
                grads = gradients(opt, mb, step >= 9 and socket.gethostname() == args.faulty)
                if args.unseeded:
                    grads["pair"] += np.random.default_rng().random(2, np.float32)
                opt.accumulate(grads)
            opt.step()
    digest = opt.digest()
    if mesh.rank == 0:
        print(f"weights {digest}")
