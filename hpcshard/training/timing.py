"""Combines the ranks' clocks: their mean at every step, and now and then the slowest ranks."""

import socket
from collections import defaultdict
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.clock import PHASES, Clock
from hpcshard.training.sampler import Sampler

MOST_RANKS_NAMED = 8
OWN_WORK = ("compute", "update")
"""The phases in which a rank waits for no other."""
_SHORTEST_PERIOD_SECONDS, _LONGEST_PERIOD_SECONDS = 0.5, 60.0


class Share(NamedTuple):
    """What a rank is dealt in each step."""

    microbatches: int
    samples: int


class Seat(NamedTuple):
    rank: int
    host: str
    stage: int
    share: Share | None


_Work = dict[Share | None, list[float]]
"""The seconds of a stage's ranks, by their share."""


class Timing:
    """Construction and every method are collective."""

    def __init__(self, comms: ProcessGroups, clock: Clock, sampler: Sampler | None) -> None:
        self._world, self._clock = comms.world, clock
        sizes = [len(microbatch.indices) for microbatch in sampler.at(0)] if sampler else []
        share = Share(len(sizes), sum(sizes)) if sampler else None
        seat = Seat(self._world.job_rank, socket.gethostname(), comms.pipeline.rank, share)
        self.seats = self._world.gather(seat)
        """On rank 0."""
        self._steps = 0
        self._totals = [0.0] * len(PHASES)
        self._elapsed = self._due_at = 0.0

    def end_step(self, seconds: list[float]) -> dict[str, float]:
        """The mean over all ranks of each phase's `seconds`."""
        self._steps += 1
        if self._steps <= 2:  # The first step warms up, so it counts only until there is a second.
            self._totals = seconds
        else:
            self._totals = [total + more for total, more in zip(self._totals, seconds, strict=True)]
        # In whole nanoseconds, all ranks get the same sums, and so agree on `is_due`.
        sums = np.array([int(part * 1e9) for part in seconds], np.int64)
        with self._clock.reduce:
            self._world.sum_in_place(sums)
        to_microseconds = 1000 * self._world.size
        means = [total // to_microseconds / 1e6 for total in sums.tolist()]
        self._elapsed += sum(means)
        return dict(zip(PHASES, means, strict=True))

    @property
    def is_due(self) -> bool:
        """Whether to ask for `slowest`: often at first, so that a short launch leaves some too."""
        return self._elapsed >= self._due_at

    def slowest(self) -> list[dict[str, Any]]:
        """On rank 0, the slowest ranks of the launch so far."""
        period = min(max(self._elapsed / 2, _SHORTEST_PERIOD_SECONDS), _LONGEST_PERIOD_SECONDS)
        self._due_at = self._elapsed + period
        counted_steps = max(self._steps - 1, 1)
        with self._clock.reduce:
            splits = self._world.gather([total / counted_steps for total in self._totals])
        return slowest_of(self.seats, splits) if self._steps else []


def slowest_of(seats: list[Seat], splits: list[list[float]]) -> list[dict[str, Any]]:
    """The ranks with the most work of their own, each beside the others of its stage.

    All ranks take equally long over a step, since the others wait for a slow one.
    """
    work = [sum(split[PHASES.index(phase)] for phase in OWN_WORK) for split in splits]
    stages: defaultdict[int, _Work] = defaultdict(lambda: defaultdict(list))
    for seat, seconds in zip(seats, work, strict=True):
        stages[seat.stage][seat.share].append(seconds)

    def described(place: int) -> dict[str, Any]:
        seat = seats[place]
        expected = _expected_seconds(seat.share, stages[seat.stage])
        return {
            "rank": seat.rank,
            "host": seat.host,
            "stage": seat.stage,
            "microbatches": seat.share.microbatches if seat.share else None,
            "time_split": {
                phase: round(part, 6) for phase, part in zip(PHASES, splits[place], strict=True)
            },
            "against_peers": round(work[place] / expected, 3) if expected else None,
        }

    slowest = sorted(range(len(seats)), key=work.__getitem__, reverse=True)
    return [described(place) for place in slowest[:MOST_RANKS_NAMED]]


def _expected_seconds(share: Share | None, stage: _Work) -> float | None:
    """The most that a rank with `share` needs, if it is as fast as the others of its stage.

    A larger share costs at most as much more as it has microbatches or samples, and a smaller
    one may cost no less. So an uneven deal accuses nobody.
    """
    bounds = []
    for other, times in stage.items():
        if other == share:
            bounds += [median_low(times)] * (len(times) > 1)
        elif share and other and other.samples:
            more = max(1, share.microbatches / other.microbatches, share.samples / other.samples)
            bounds.append(more * median_low(times))
    return min(bounds, default=None)
