"""One microbatch of a step, and its random streams. Users' pickles name this module."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hpcshard.core.dtypes import HostArray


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

    def take(self, dataset: Any) -> Any:
        """`dataset[indices]`, also for h5py, which reads only rising positions without repeats."""
        rising, places = np.unique(self.indices, return_inverse=True)
        return dataset[rising][places]


def stream_of(microbatch: Microbatch, *key: int) -> np.random.Generator:
    """One of a microbatch's random streams."""
    return random_stream(microbatch._seed, microbatch.step, microbatch.number, *key)


def random_stream(seed: int, *key: int) -> np.random.Generator:
    """Streams with different keys are independent. Keys of different lengths are different."""
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)))
