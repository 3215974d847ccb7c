"""Checks that weights are fit to be saved: alike on all replicas, and as finite as they began."""

import os
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.dtypes import HostArray, non_finite
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.layout import Bucket, Layout, owned_segments
from hpcshard.sharding.params import FlatParams


def require_equal_replicas(params: FlatParams, comms: ProcessGroups) -> None:
    """Raise on all ranks if a replica's weights differ from most others'. Collective."""
    replicas, world = comms.replicas, comms.world
    if replicas.size == 1:
        return
    checksums = [params.device.checksum(flat) for flat in params.flat.values()]
    rows = replicas.allgather_rows(np.array([0, *checksums], np.uint64))
    differs = bool((rows != rows[0]).any())
    if world.first_rank_with(differs) is None:
        return
    error = None
    if differs:  # Only now is each tensor hashed, to name it. Padding may differ harmlessly.
        kinds = [row.tobytes() for row in rows]
        usual = kinds.index(Counter(kinds).most_common(1)[0][0])
        mine = params.hashes()
        here = f"rank {world.job_rank} on {os.uname().nodename}"
        there, theirs = replicas.broadcast((here, mine), usual)
        if name := next((name for name in mine if mine[name] != theirs[name]), None):
            error = HpcshardError(
                f"nothing was saved, since {name!r} is not the same on {here} as on {there}. "
                "Either the script changed it on some ranks only, or memory or a link is faulty. "
                "Resume from the last checkpoint"
            )
    world.raise_if_any(error)


class FiniteWeights:
    """Tells whether a rank's slices have more infinities or NaNs than they began with, as masks.

    They begin at a load, or else at the first update.
    """

    def __init__(self, layout: Layout, params: FlatParams) -> None:
        self._layout, self._params = layout, params
        self._at_first: Counter[_Kind] | None = None

    def begin(self) -> None:
        self._at_first = Counter()
        for bucket in self._layout.updated_buckets:
            weights = self._params.device.download(self._params.owned(bucket))
            self._at_first += self._count(bucket, weights)

    def before_update(self) -> None:
        if self._at_first is None:
            self.begin()

    def checker(self, step: int) -> Callable[[Bucket, HostArray], None]:
        """For the slices of a save. It may be called later, by another thread."""
        at_first = self._at_first

        def check(bucket: Bucket, weights: HostArray) -> None:
            if at_first is None or bucket.shard_offset is None:
                return
            for kind in self._count(bucket, weights) - at_first:
                raise HpcshardError(
                    f"step {step} was not saved, since {self._layout.tensors[kind.tensor].name!r} "
                    "has become infinite or NaN. Resume from an earlier checkpoint, with a lower "
                    "learning rate or with clip_norm"
                )

        return check

    def _count(self, bucket: Bucket, weights: HostArray) -> "Counter[_Kind]":
        """Padding does not count."""
        counts: Counter[_Kind] = Counter()
        for part in owned_segments(bucket, self._params.slice_index) if non_finite(weights) else ():
            values = weights[part.offset :][: part.length]
            nans = int(np.count_nonzero(np.isnan(values)))
            counts[_Kind(bucket.index, part.tensor, is_nan=True)] = nans
            counts[_Kind(bucket.index, part.tensor, is_nan=False)] = non_finite(values) - nans
        return counts


class _Kind(NamedTuple):
    bucket: int
    tensor: int
    is_nan: bool
