"""One job whose first ranks stand in for jobs of every smaller size.

For tests whose imports take far longer than they do: four processes import, not ten.
"""

import functools
import gc
from unittest import mock

from support import pool

SIZE = 4


class SharedJob(pool.Ranks):
    def __call__(self, count, function, *arguments, **options):
        assert count <= SIZE
        call = functools.update_wrapper(functools.partial(on_first, count, function), function)
        return super().__call__(SIZE, call, *arguments, **options)[:count]


def on_first(count, function, *arguments):
    """Runs the function where `hs.Mesh()` spans `count` ranks. The others go back to sleep."""
    from mpi4py import MPI

    from hpcshard.torch.optimizer import default_mesh

    takes_part = MPI.COMM_WORLD.rank < count
    world = MPI.COMM_WORLD.Split(0 if takes_part else MPI.UNDEFINED)
    if not takes_part:
        return None
    default_mesh.cache_clear()
    gc.collect()  # Or earlier tests' meshes would keep their communicators for good.
    gc.freeze()  # Or each search for schedulers would walk all that torch has imported.
    with mock.patch("hpcshard.comm.mesh.comm_world", lambda: world):
        result = function(*arguments)
    world.Free()
    return result
