"""Deals samples to microbatches, and microbatches to ranks, with no state but the step."""

import numpy as np

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.assignment import Assignment, Microbatch
from hpcshard.training.shuffle import MAX_SAMPLES, shuffled


class Sampler:
    """Shuffles `n` samples afresh for each epoch, and takes `batch` of them a step. Collective.

    Epochs follow each other without a gap, so every step has a full batch and every sample comes
    once per epoch. A step's last microbatch is short if `microbatch` does not divide `batch`.
    """

    def __init__(self, n: int, mesh: Mesh, *, batch: int, microbatch: int, seed: int = 0) -> None:
        comms = comms_of(mesh)
        comms.check_same_collective("hpcshard.Sampler()")
        with comms.world.failing_together():
            self._n = whole_number("n, the number of samples,", n)
            self._batch = whole_number("batch", batch)
            self._microbatch = whole_number("microbatch", microbatch)
            self._seed = whole_number("seed", seed, minimum=0)
            if self._n > MAX_SAMPLES:
                raise HpcshardError(f"n, the number of samples, must be at most 2**62, not {n}")
            if self._microbatch > self._batch:
                raise HpcshardError(
                    f"microbatch={microbatch} is larger than batch={batch}. "
                    "batch counts the samples of a step over all ranks together"
                )
        comms.world.require_same("the sampler", settings_of(self))
        replicas = comms.replicas
        self._count = -(-self._batch // self._microbatch)
        self._numbers = Assignment(replicas.size).numbers(replicas.rank, self._count)
        if self._count < replicas.size:
            comms.world.warn(
                f"a step has {self._count} microbatches, so {replicas.size - self._count} of "
                f"{replicas.size} replicas will compute nothing. Use fewer ranks, or start "
                "the run with a smaller microbatch"
            )

    def at(self, step: int) -> list[Microbatch]:
        """This rank's microbatches of a step, each with `.indices` and `.rng`. Possibly none."""
        step = whole_number("step", step, minimum=0)
        numbers = self._numbers
        if not numbers:
            return []
        size = self._microbatch
        places = (np.array(numbers)[:, None] * size + np.arange(size)).reshape(-1)
        first_epoch, start = divmod(step * self._batch, self._n)
        epochs, places = np.divmod(start + places[places < self._batch], self._n)
        indices = shuffled(places, first_epoch + epochs, self._n, self._seed)
        return [
            Microbatch(indices[k * size : (k + 1) * size], self._seed, step, number)
            for k, number in enumerate(numbers)
        ]


def settings_of(sampler: Sampler) -> dict[str, int]:
    """What the samples of a step depend on, and so what a resume must keep."""
    return {name: getattr(sampler, f"_{name}") for name in ("n", "batch", "microbatch", "seed")}
