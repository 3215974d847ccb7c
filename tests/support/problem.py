"""A small training problem whose gradients depend on the weights and on nothing of a rank's."""

import functools
import zlib

import numpy as np

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES

# Prime sizes, a scalar, an empty tensor, and fewer elements than ranks.
SHAPES = {
    "embed": (61, 37),
    "layer.w": (131, 53),
    "layer.bias": (53,),
    "gain": (),
    "nothing": (0, 3),
    "pair": (2,),
    "out.w": (29, 11),
    "out.bias": (11,),
}
MICROBATCH_WEIGHTS = (3, 3, 2, 7, 1, 0.3, 5)
MICROBATCHES = len(MICROBATCH_WEIGHTS)


def noise(shape, *key):
    """Small ones are kept, since many tests draw the same again and again."""
    draw = _draw if np.prod(shape) < 10_000 else _draw.__wrapped__
    return draw(shape, repr(key)).copy()


@functools.lru_cache(1024)
def _draw(shape, key):
    return np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape)


def initial(dtype="float32", shapes=SHAPES):
    """`dtype` may be "mixed", which gives the parameters the four types in turn."""
    cycle = list(DTYPES) if dtype == "mixed" else [dtype]
    return {
        name: np.asarray(noise(shape, name)).astype(DTYPES[cycle[index % len(cycle)]])
        for index, (name, shape) in enumerate(shapes.items())
    }


def gradients(params, step, number):
    """One microbatch's gradients, in backward order."""
    return {
        name: np.asarray(
            0.1 * params[name].astype(np.float64) + noise(params[name].shape, name, step, number)
        ).astype(params[name].dtype)
        for name in reversed(list(params))
    }


def numbers_of(mesh, count=MICROBATCHES):
    """The microbatches that fall to this rank."""
    replica = mesh.data.rank * mesh.sharding.size + mesh.sharding.rank
    return range(replica, count, mesh.data.size * mesh.sharding.size)


def train(opt, mesh, steps, gradients=gradients):
    """Take `steps` more steps, and return their results."""
    results = []
    for step in range(opt.steps_taken, opt.steps_taken + steps):
        for number in numbers_of(mesh):
            grads = gradients(opt.params, step, number)
            loss = float(noise((), step, number))
            opt.accumulate(grads, weight=MICROBATCH_WEIGHTS[number], loss=loss)
        results.append(opt.step())
    return results


def build(dtype="float32", rule=None, mesh=None, **options):
    """A mesh, from the arguments in `mesh`, and a clipping optimizer on it."""
    mesh = hs.Mesh(**mesh or {})
    options = {"clip_norm": 1.0, **options}
    return mesh, hs.ShardedOptimizer(initial(dtype), rule or hs.AdamW(lr=0.01), mesh, **options)


def copies(params):
    return {name: array.copy() for name, array in params.items()}
