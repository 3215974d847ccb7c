"""One short training, through each of the paths that were tuned for speed. No bit may differ."""

from functools import partial

import ml_dtypes
import numpy as np
from jobs import HERE, WHEELS, Site, wheel
from namespaces import linked_namespaces
from tables import table

import hpcshard as hs

MICROBATCHES, STEPS = 4, 2
EXPECTED = {
    1000: "5974951a4923f506f6f4280dc8354962",
    5_000_000: "2f842ef6a4d31a6af547c9d12f640788",
}
"""By the largest tensor's size, as commit c33c833 gave them. No optimization may change these."""
RECORDED = "recorded"


def trained_digest(largest):
    """With tensors that are packed together and others that span buckets, in two dtypes."""
    mesh = hs.Mesh()
    sizes = [largest + 1, largest // 7, 3, *[largest // 100] * 30, *[101] * 300]
    dtypes = (np.float32, ml_dtypes.bfloat16)
    params = {f"{t.__name__}.{i}": np.ones(n, t) for t in dtypes for i, n in enumerate(sizes)}
    opt = hs.ShardedOptimizer(params, hs.AdamW(0.01), mesh, clip_norm=1.0)
    for step in range(STEPS):
        for number in range(mesh.rank, MICROBATCHES, mesh.size):
            rng = np.random.default_rng([step, number])
            grads = {n: rng.random(w.size, np.float32).astype(w.dtype) for n, w in params.items()}
            opt.accumulate(grads, weight=1 + number / 3)
        opt.step()
    return opt.digest()


def sections(suite):
    largest = (min if suite.tiny else max)(EXPECTED)
    run = partial(suite.pool.run, trained_digest, largest)

    def over_tcp():
        with linked_namespaces() as link:
            return run(site=link.site())

    yield RECORDED, lambda: EXPECTED[largest]
    yield "1 rank", partial(run, ranks=1)
    yield "1 rank, 2 threads", partial(run, ranks=1, site=HERE.with_env({"OMP_NUM_THREADS": "2"}))
    for name in WHEELS:
        yield f"2 ranks, {name}", lambda name=name: run(site=Site(wheel(name)))
    yield "2 ranks, TCP", over_tcp


def tables(figures):
    rows = [[where, f"`{digest[:16]}`"] for where, digest in figures.items() if where != RECORDED]
    return {"digests": table(["Trained on", "Digest"], rows)}
