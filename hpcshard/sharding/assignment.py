"""A step's microbatches: what each one is, and on which replica and round it runs. Pure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcshard.core.dtypes import HostArray


@dataclass(frozen=True)
class Assignment:
    """Deals microbatches to replicas in turn. A round is one microbatch on each replica.

    Gradients are added in the order of their microbatches' numbers, which no dealing changes.
    """

    replicas: int

    def number(self, replica: int, round: int) -> int:
        """The microbatch that a replica computes in a round."""
        return round * self.replicas + replica

    def numbers(self, replica: int, microbatches: int) -> list[int]:
        """A replica's share of a step, round by round."""
        dealt = (self.number(replica, round) for round in range(self.rounds(microbatches)))
        return [number for number in dealt if number < microbatches]

    def rounds(self, microbatches: int) -> int:
        return -(-microbatches // self.replicas)

    def summation_order(self) -> list[int]:
        """The replicas, in the order in which their gradients of any one round are added."""
        return sorted(range(self.replicas), key=lambda replica: self.number(replica, 0))


@dataclass(frozen=True, eq=False)
class Microbatch:
    """The samples of one forward and backward pass."""

    indices: HostArray
    """The samples' positions in the data set."""
    _seed: int
    step: int
    number: int
    """The microbatch's place in its step, counted over all ranks."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that is the same on whichever rank the microbatch lands."""
        return stream_of(self)


def stream_of(microbatch: Microbatch, *key: int) -> np.random.Generator:
    """One of a microbatch's random streams."""
    return random_stream(microbatch._seed, microbatch.step, microbatch.number, *key)


def random_stream(seed: int, *key: int) -> np.random.Generator:
    """Streams with different keys are independent. Keys of different lengths are different."""
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)))
