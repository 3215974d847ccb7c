"""This rank's shard of the gradient sums of one step, and their exact sum of squares."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hpcshard.core import exact
from hpcshard.core.dtypes import DTYPES, Array, wide
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Bucket, Layout


class GradientShard:
    """Sums are never zeroed: a step's first term overwrites them.

    A bucket is squared in the pass that makes its last sum. Which sum is the last is guessed from
    the step before. A wrong guess costs one more pass, and changes no bit.
    """

    def __init__(self, layout: Layout, device: Device) -> None:
        self._layout, self._device = layout, device
        flat = {
            dtype: device.zeros(length, DTYPES[wide(dtype)])
            for dtype, length in layout.shard_lengths(layout.reduced_buckets).items()
        }
        self._sums = {
            bucket.index: flat[bucket.dtype][bucket.shard_offset :][: bucket.slice_length]
            for bucket in layout.reduced_buckets
        }
        self._rounds: Counter[int] = Counter()
        self.clear()

    def clear(self) -> None:
        self._expected_rounds, self._rounds = self._rounds, Counter()
        self._filled: set[int] = set()
        self._forget_squares()

    def begin_round(self, chunk: int) -> None:
        self._rounds[chunk] += 1
        if self._squared and self._rounds[chunk] > self._expected_rounds[chunk]:
            self._forget_squares()

    def sums(self, bucket: Bucket) -> Array:
        return self._sums[bucket.index]

    def settled_sums(self, bucket: Bucket) -> Array:
        """The sums, marked absent if nothing was added in this step."""
        if bucket.index not in self._filled:
            self._device.fill_absent(self.sums(bucket))
            self._filled.add(bucket.index)
        return self.sums(bucket)

    def add(
        self,
        bucket: Bucket,
        terms: Sequence[Array],
        weights: Sequence[float],
        spans: Sequence[slice] | None = None,
    ) -> None:
        """As in `Device.ordered_sum`. Terms may stop short of the slice's padding."""
        fresh = bucket.index not in self._filled
        is_last = self._rounds[bucket.chunk] == self._expected_rounds[bucket.chunk]
        squaring = is_last and self._layout.first_tensor(bucket).tie is None
        bins = self._bins if squaring else None
        sums = self.sums(bucket)
        self._device.ordered_sum(sums, terms, weights, fresh=fresh, bins=bins, spans=spans)
        self._filled.add(bucket.index)
        if squaring:
            self._squared.add(bucket.index)

    def squares(self) -> Array:
        """Exact bins of this rank's part of the norm, on the device. Combine tied sums first."""
        for bucket in self._layout.updated_buckets:
            pending = bucket.index in self._filled and bucket.index not in self._squared
            if pending and not self._layout.first_tensor(bucket).is_alias:
                self._device.add_squares(self._bins, self.sums(bucket))
                self._squared.add(bucket.index)
        return self._bins

    def _forget_squares(self) -> None:
        self._bins = self._device.zeros(exact.BINS, np.dtype(np.int64))
        self._squared: set[int] = set()
