"""Adds up each rank's time split over a launch, and now and then finds the slowest ranks."""

import socket
from collections import defaultdict
from statistics import median_low
from typing import NamedTuple

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.clock import PHASES, Clock
from hpcshard.training.sampler import Sampler
from hpcshard.training.status import RankTimes

MOST_RANKS_NAMED = 8
OWN_WORK = ("compute", "update")
"""The phases in which a rank waits for no other."""
_SHORTEST_PERIOD_SECONDS, _LONGEST_PERIOD_SECONDS = 0.5, 60.0


class RankLoad(NamedTuple):
    """What a rank is dealt in each step."""

    microbatches: int
    samples: int


class RankInfo(NamedTuple):
    rank: int
    host: str
    stage: int
    workload: RankLoad | None


_Work = dict[RankLoad | None, list[float]]
"""The seconds of a stage's ranks, by their workloads."""


class TimeSplit:
    """The phases' times over a launch, on this rank and on average. Construction is collective."""

    def __init__(self, comms: ProcessGroups, clock: Clock, sampler: Sampler | None) -> None:
        self._world, self._clock = comms.world, clock
        sizes = [len(microbatch.indices) for microbatch in sampler.at(0)] if sampler else []
        workload = RankLoad(len(sizes), sum(sizes)) if sampler else None
        info = RankInfo(self._world.job_rank, socket.gethostname(), comms.pipeline.rank, workload)
        self.ranks = self._world.gather(info)
        """On rank 0."""
        self._steps = 0
        self._totals = [0.0] * len(PHASES)
        self._elapsed = self._due_at = 0.0

    def add_step(self, seconds: list[float], means: dict[str, float]) -> None:
        """`seconds` are this rank's. All ranks give the same `means`, and so agree on `is_due`."""
        self._steps += 1
        if self._steps <= 2:  # The first step warms up, so it counts only until there is a second.
            self._totals = seconds
        else:
            self._totals = [total + more for total, more in zip(self._totals, seconds, strict=True)]
        self._elapsed += sum(means.values())

    @property
    def is_due(self) -> bool:
        """Whether to ask for `slowest`: often at first, so that a short launch leaves some too."""
        return self._elapsed >= self._due_at

    def slowest(self) -> list[RankTimes]:
        """On rank 0, the slowest ranks of the launch so far. Collective."""
        period = min(max(self._elapsed / 2, _SHORTEST_PERIOD_SECONDS), _LONGEST_PERIOD_SECONDS)
        self._due_at = self._elapsed + period
        counted_steps = max(self._steps - 1, 1)
        with self._clock.reduce:
            splits = self._world.gather([total / counted_steps for total in self._totals])
        return slowest_of(self.ranks, splits) if self._steps else []


def slowest_of(ranks: list[RankInfo], splits: list[list[float]]) -> list[RankTimes]:
    """The ranks with the most work of their own, each beside the others of its stage.

    All ranks take equally long over a step, since the others wait for a slow one.
    """
    work = [sum(split[PHASES.index(phase)] for phase in OWN_WORK) for split in splits]
    stages: defaultdict[int, _Work] = defaultdict(lambda: defaultdict(list))
    for info, seconds in zip(ranks, work, strict=True):
        stages[info.stage][info.workload].append(seconds)

    def described(place: int) -> RankTimes:
        info = ranks[place]
        expected = _expected_seconds(info.workload, stages[info.stage])
        return {
            "rank": info.rank,
            "host": info.host,
            "stage": info.stage,
            "microbatches": info.workload.microbatches if info.workload else None,
            "time_split": {
                phase: round(part, 6) for phase, part in zip(PHASES, splits[place], strict=True)
            },
            "against_peers": round(work[place] / expected, 3) if expected else None,
        }

    slowest = sorted(range(len(ranks)), key=work.__getitem__, reverse=True)
    return [described(place) for place in slowest[:MOST_RANKS_NAMED]]


def _expected_seconds(own: RankLoad | None, stage: _Work) -> float | None:
    """The most that the workload `own` takes a rank that is as fast as the others of its stage.

    A larger workload costs at most as much more as it has microbatches or samples, and a smaller
    one may cost no less. So an uneven deal accuses nobody.
    """
    bounds = []
    for other, times in stage.items():
        if other == own:
            bounds += [median_low(times)] * (len(times) > 1)
        elif own and other and other.samples:
            more = max(1, own.microbatches / other.microbatches, own.samples / other.samples)
            bounds.append(more * median_low(times))
    return min(bounds, default=None)
