"""On which replica, and in which round, each microbatch of a step runs. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcshard.core.dtypes import HostArray
from hpcshard.core.grid import Grid

_LONGEST_PART = 1 << 40  # Beyond any step, and small enough for arithmetic in int64.


@dataclass(frozen=True)
class Assignment:
    """Deals microbatches to replicas. A round is one microbatch on each replica.

    A *part* is `presum` microbatches in a row. Groups of `sharding` replicas take the parts in
    turn. Each lays the microbatches of its own end to end, and deals them to its members in turn.
    With the defaults, that deals the microbatches to all replicas in turn.
    """

    replicas: int
    sharding: int = 1
    presum: int = 1

    @classmethod
    def on(cls, grid: Grid, presum: int | None) -> "Assignment":
        if presum is None:
            return cls(grid.replicas)
        return cls(grid.replicas, grid.sharding, min(presum, _LONGEST_PART))

    @property
    def groups(self) -> int:
        return self.replicas // self.sharding

    def number(self, replica: Any, round: int) -> Any:
        """The microbatch that a replica computes in a round."""
        group, member = divmod(replica, self.sharding)
        turn, place = divmod(round * self.sharding + member, self.presum)
        return (turn * self.groups + group) * self.presum + place

    def firsts(self) -> HostArray:
        """Each replica's first microbatch. It is idle in a step that has no more than that."""
        return np.asarray(self.number(np.arange(self.replicas), 0))

    def numbers(self, replica: int, microbatches: int) -> list[int]:
        """A replica's share of a step, round by round."""
        return [self.number(replica, round) for round in range(self.count(replica, microbatches))]

    def count(self, replica: int, microbatches: int) -> int:
        group, member = divmod(replica, self.sharding)
        turns, rest = divmod(microbatches, self.groups * self.presum)
        in_group = turns * self.presum + min(max(rest - group * self.presum, 0), self.presum)
        return len(range(member, in_group, self.sharding))

    def rounds(self, microbatches: int) -> int:
        return self.count(0, microbatches)  # No other replica has more.

    def parts_in(self, round: int) -> Iterator[tuple[int, range, bool]]:
        """For each of a group's parts in a round: its turn, its members, and whether it ends."""
        first = round * self.sharding
        for turn in range(first // self.presum, (first + self.sharding - 1) // self.presum + 1):
            start, stop = turn * self.presum - first, (turn + 1) * self.presum - first
            yield turn, range(max(start, 0), min(stop, self.sharding)), stop <= self.sharding
