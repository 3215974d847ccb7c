"""Deals samples to microbatches, and microbatches to ranks, with no state but the step."""

import numpy as np
import xxhash

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import whole_number
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.sharding.assignment import Assignment

MAX_SAMPLES = 1 << 62

_ROUNDS = 8
_FEWEST_HALF_BITS = 3  # A Feistel network on narrower halves favours some permutations.


class Sampler:
    """Shuffles `n` samples afresh for each epoch, and takes `batch` of them a step. Collective.

    Epochs follow each other without a gap, so every step has a full batch and every sample comes
    once per epoch. A step's last microbatch is short if `microbatch` does not divide `batch`.

    Args:
        n: The number of samples in the data set.
        mesh: The mesh over whose replicas the microbatches are dealt.
        batch: The samples of one step, over all ranks.
        microbatch: The samples of one forward and backward pass.
        seed: Decides the order of the samples, and each microbatch's `rng`.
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
        self._count = -(-self._batch // self._microbatch)
        assignment = Assignment.on(comms.grid, comms.presum)
        self._numbers = assignment.numbers(comms.replicas.rank, self._count)
        if advice := _idleness(assignment, self._count):
            comms.world.warn(advice)

    def at(self, step: int) -> list[Microbatch]:
        """This rank's microbatches of a step, each with `.indices` and `.rng`. Possibly none.

        Args:
            step: The step's number, counted from 0.
        """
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


def shuffled(places: HostArray, epochs: HostArray, n: int, seed: int) -> HostArray:
    """The sample at each place of each epoch's permutation of range(n). It must never change.

    The permutation is evaluated only where it is needed, so a data set of billions takes no memory.
    It does not depend on NumPy's generators, whose streams may change between releases.
    """
    half_bits = max(((n - 1).bit_length() + 1) // 2, _FEWEST_HALF_BITS)
    seed_key = np.uint64(xxhash.xxh64_intdigest(str(seed).encode()))
    keys = _mix(_mix(epochs.astype(np.uint64)) ^ seed_key)
    values = places.astype(np.uint64)
    # The network permutes a power of four. Applying it again until the value is below n
    # permutes range(n).
    pending = np.arange(values.size)
    while pending.size:
        values[pending] = _feistel(values[pending], keys[pending], half_bits)
        pending = pending[values[pending] >= np.uint64(n)]
    return values.astype(np.int64)


def _feistel(values: HostArray, keys: HostArray, half_bits: int) -> HostArray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        left, right = right, left ^ (_mix((right | np.uint64(number << 32)) ^ keys) & mask)
    joined: HostArray = (left << shift) | right
    return joined


def _mix(values: HostArray) -> HostArray:
    """SplitMix64's output function: every input bit affects every output bit."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def _idleness(assignment: Assignment, count: int) -> str | None:
    """A warning if some replicas get none of a step's `count` microbatches."""
    replicas = assignment.replicas
    if not (idle := int((assignment.firsts() >= count).sum())):
        return None
    remedy = "a smaller microbatch" if count < replicas else f"presum={count // assignment.groups}"
    parts = "" if count < replicas else f" in parts of {assignment.presum}"
    return (
        f"a step has {count} microbatches{parts}, so {idle} of {replicas} replicas will compute "
        f"nothing. Use fewer ranks, or start the run with {remedy}"
    )
