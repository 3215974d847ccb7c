"""Which samples each step takes: its place in an epoch, the shuffle, weights and buckets. Pure.

None of this may ever change, or a resumed run would repeat or miss samples. So it does not use
NumPy's generators either, whose streams may change between releases.
"""

import bisect
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from hpcshard.core.dtypes import HostArray

BUCKET_STEPS = 32
"""How many steps' samples are sorted by length together."""

_ROUNDS = 8
_FEWEST_HALF_BITS = 3  # A Feistel network on narrower halves favours some permutations.


class Span(NamedTuple):
    """A step's run of places in the epochs' orders. It may go on into later epochs."""

    epoch: int
    start: int
    size: int


class Batching:
    """Cuts epochs of `n` samples into steps. `batches` has the size from each step on, and step 0.

    With `drop_last` None, a step may span epochs. Otherwise an epoch's rest is dropped, or makes a
    short step.
    """

    def __init__(self, n: int, batches: Mapping[int, int], drop_last: bool | None) -> None:
        self.n, self._drop_last = n, drop_last
        self.smallest, self.largest = min(batches.values()), max(batches.values())
        self._steps = sorted(batches)
        self._firsts = [Span(0, 0, batches[0])]
        for before, step in itertools.pairwise(self._steps):
            epoch, start, size = self._advanced(self._firsts[-1], step - before - 1)
            reached = start + size if drop_last is None else min(start + size, n)
            self._firsts.append(Span(epoch, reached, batches[step]))
        self._first_steps: dict[int, int] = {}

    def span(self, step: int) -> Span:
        at = bisect.bisect_right(self._steps, step) - 1
        span = self._advanced(self._firsts[at], step - self._steps[at])
        is_short = self._drop_last is False and span.start + span.size > self.n
        return span._replace(size=self.n - span.start) if is_short else span

    def first_step(self, epoch: int) -> int:
        """The first that begins in this epoch, or in a later one."""
        if epoch not in self._first_steps:
            found = bisect.bisect_left(range(1 << 62), epoch, key=lambda at: self.span(at).epoch)
            self._first_steps[epoch] = found
        return self._first_steps[epoch]

    def _advanced(self, span: Span, steps: int) -> Span:
        epoch, start, size = span
        if self._drop_last is None:
            epochs, start = divmod(start + steps * size, self.n)
            return Span(epoch + epochs, start, size)
        rounding = 0 if self._drop_last else size - 1
        if steps < (left := (self.n - start + rounding) // size):
            return Span(epoch, start + steps * size, size)
        epochs, steps = divmod(steps - left, (self.n + rounding) // size)
        return Span(epoch + 1 + epochs, steps * size, size)


class SampleOrder:
    """The samples of each step. With `weights` they are drawn, and with `lengths` bucketed."""

    def __init__(
        self, batching: Batching, seed: int, weights: HostArray | None, lengths: HostArray | None
    ) -> None:
        self._batching, self._seed, self._lengths = batching, seed, lengths
        self._bounds = None if weights is None else np.cumsum(weights / weights.max())
        self._bucketed = functools.lru_cache(2)(self._bucket)  # Workers read ahead.

    def samples(self, step: int, places: HostArray) -> HostArray:
        """Those at some places of a step's batch."""
        if self._lengths is None:
            return self._drawn(step, places)
        epoch = self._batching.span(step).epoch
        first = step - (step - self._batching.first_step(epoch)) % BUCKET_STEPS
        stop = min(first + BUCKET_STEPS, self._batching.first_step(epoch + 1))
        samples: HostArray = self._bucketed(range(first, stop))[step][places]
        return samples

    def _drawn(self, step: int, places: HostArray) -> HostArray:
        span, n = self._batching.span(step), self._batching.n
        epochs, places = np.divmod(span.start + places, n)
        if self._bounds is None:
            return shuffled(places, span.epoch + epochs, n, self._seed)
        bits = _mix(_mix(places.astype(np.uint64)) ^ _keys(span.epoch + epochs, self._seed))
        fractions = ((bits >> np.uint64(11)) + np.uint64(1)) * 2.0**-53  # Never 0, as a weight is.
        return np.asarray(np.searchsorted(self._bounds, fractions * self._bounds[-1]), np.int64)

    def _bucket(self, steps: range) -> dict[int, HostArray]:
        """The steps' samples, sorted by length and handed back to them in a random order."""
        assert self._lengths is not None
        sizes = np.array([self._batching.span(step).size for step in steps])
        drawn = np.concatenate([self._drawn(s, np.arange(sizes[s - steps[0]])) for s in steps])
        ordered = drawn[np.argsort(-self._lengths[drawn], kind="stable")]
        turns = shuffled(
            np.arange(len(steps)), np.full(len(steps), steps[0]), len(steps), ~self._seed
        )
        batches = np.split(ordered, np.cumsum(sizes[turns])[:-1])
        return {steps[turn]: batch for turn, batch in zip(turns, batches, strict=True)}


def shuffled(places: HostArray, epochs: HostArray, n: int, seed: int) -> HostArray:
    """The sample at each place of each epoch's permutation of range(n).

    The permutation is evaluated only where it is needed, so a data set of billions takes no memory.
    """
    half_bits = max(((n - 1).bit_length() + 1) // 2, _FEWEST_HALF_BITS)
    keys, values = _keys(epochs, seed), places.astype(np.uint64)
    # The network permutes a power of four. Applying it again until the value is below n
    # permutes range(n).
    pending = np.arange(values.size)
    while pending.size:
        values[pending] = _feistel(values[pending], keys[pending], half_bits)
        pending = pending[values[pending] >= np.uint64(n)]
    return values.astype(np.int64)


def _keys(epochs: HostArray, seed: int) -> HostArray:
    seed_key = np.uint64(xxhash.xxh64_intdigest(str(seed).encode()))
    return _mix(_mix(epochs.astype(np.uint64)) ^ seed_key)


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
