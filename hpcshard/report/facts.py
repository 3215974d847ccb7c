"""A run folder summed up: its steps, the resizes, what restarts cost, and who was slow."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins

from hpcshard.core.clock import PHASES
from hpcshard.core.dtypes import HostArray
from hpcshard.report.status import audits_of, launch_now
from hpcshard.report.steps import Steps, read_steps
from hpcshard.training.metrics import LONGEST_SECONDS, as_json
from hpcshard.training.status import Launch, read_launches
from hpcshard.training.timing import OWN_WORK

SLOW = 1.2
"""A rank counts as slow from this many times its peers' work."""


@dataclass(frozen=True)
class Size:
    ranks: int
    mesh: dict[str, int] | None = None
    """None for steps that no launch's record covers."""

    def differs_from(self, other: "Size") -> bool:
        return self.ranks != other.ranks or bool(self.mesh and other.mesh and self != other)


@dataclass(frozen=True)
class Restart:
    """None stands for what the run folder does not tell."""

    launch: int | None
    step: int
    after: str | None
    """How the launch before it ended."""
    reason: str | None
    before: Size
    size: Size
    down_seconds: float | None
    """From the end of the last step before it until it was ready for its first."""
    redone_steps: int | None
    redone_seconds: float | None

    @property
    def is_resize(self) -> bool:
        return self.size.differs_from(self.before)

    @property
    def lost_seconds(self) -> float:
        return (self.down_seconds or 0.0) + (self.redone_seconds or 0.0)


@dataclass(frozen=True)
class SlowRank:
    launch: int
    rank: int
    host: str
    against_peers: float
    extra_seconds: float
    """How much longer it worked than its peers, over the whole launch."""


def restarts_of(steps: Steps, launches: dict[int, Launch]) -> list[Restart]:
    restarts = _unrecorded_restarts(steps, launches)
    before: Launch | None = None
    for number, launch in launches.items():
        is_next = number - 1 in launches
        if before and before.state == launch.state == "finished" and _was_idle(launch):
            continue  # A finished run was started again, and had nothing left to do.
        if before:
            between = [] if is_next else _resizes_in(steps, before.first_step, launch.first_step)
            down = max(launch.began - before.time, 0.0) if is_next else None
            restarts += between
            restarts.append(
                Restart(
                    launch=number,
                    step=launch.first_step,
                    after=before.state if is_next else None,
                    reason=before.reason if is_next else None,
                    before=between[-1].size if between else Size(before.ranks, before.mesh),
                    size=Size(launch.ranks, launch.mesh),
                    # A finished run waits for nobody, however much later it is extended.
                    down_seconds=0.0 if before.state == "finished" else down,
                    redone_steps=launch.redone_steps,
                    redone_seconds=launch.redone_seconds,
                )
            )
        before = launch
    if before and before.state == "killed":  # The records of later launches may be lost.
        restarts += _resizes_in(steps, before.first_step, math.inf)
    return restarts


def stretches_of(
    steps: Steps, launches: dict[int, Launch], restarts: list[Restart]
) -> list[tuple[int, Size]]:
    """From which step on each size took the steps that stand."""
    if restarts:
        first = restarts[0].before
    elif launch := next(iter(launches.values()), None):
        first = Size(launch.ranks, launch.mesh)
    elif (counts := steps.ranks[_are_counts(steps)]).size:
        first = Size(int(counts[0]))
    else:
        return []
    stretches = [(0, first)]
    for restart in restarts:
        while stretches and stretches[-1][0] >= restart.step:
            stretches.pop()
        if not stretches or restart.size.differs_from(stretches[-1][1]):
            stretches.append((restart.step, restart.size))
    return stretches


def slow_ranks_of(launches: dict[int, Launch]) -> list[SlowRank]:
    """The costliest first."""
    found = [
        SlowRank(
            number,
            rank["rank"],
            rank["host"],
            ratio,
            sum(rank["time_split"][phase] for phase in OWN_WORK) * (1 - 1 / ratio) * taken,
        )
        for number, launch in launches.items()
        if (taken := launch.step - launch.first_step) > 1  # A first step is mostly warm-up.
        for rank in launch.slowest
        if (ratio := rank["against_peers"] or 0) >= SLOW
    ]
    return sorted(found, key=lambda slow: -slow.extra_seconds)


def _was_idle(launch: Launch) -> bool:
    return launch.step == launch.first_step and not launch.redone_steps


def _are_counts(steps: Steps) -> HostArray:
    return np.asarray((steps.ranks >= 1) & (steps.ranks < 2**31) & (steps.ranks % 1 == 0))


def _unrecorded_restarts(steps: Steps, launches: dict[int, Launch]) -> list[Restart]:
    """Those up to the first launch on record."""
    if not launches:
        return _resizes_in(steps, -1, math.inf)
    number, first = next(iter(launches.items()))
    restarts = _resizes_in(steps, -1, first.first_step)
    if (rows := np.flatnonzero(_are_counts(steps) & (steps.step <= first.first_step))).size:
        size = Size(first.ranks, first.mesh)
        restarts.append(_restart_after(steps, rows[-1], size, first.began, number))
    return restarts


def _resizes_in(steps: Steps, after: float, last: float) -> list[Restart]:
    """Where a launch's record is missing, only a change of `ranks` gives a restart away."""
    rows = np.flatnonzero(_are_counts(steps) & (steps.step > after) & (steps.step <= last))
    return [
        _restart_after(
            steps,
            row,
            Size(int(steps.ranks[following])),
            steps.time[following] - steps.seconds[following],
        )
        for change in np.flatnonzero(np.diff(steps.ranks[rows]))
        for row, following in pairwise(rows[change : change + 2])
    ]


def _restart_after(
    steps: Steps, row: int, size: Size, began: float, launch: int | None = None
) -> Restart:
    """The gap in the metrics holds the steps that were lost too."""
    gap = float(began - steps.time[row])
    down = gap if 0 <= gap < LONGEST_SECONDS else None
    before = Size(int(steps.ranks[row]))
    return Restart(launch, int(steps.step[row]), None, None, before, size, down, None, None)


@dataclass(frozen=True)
class Report:
    run: Path
    steps: Steps
    launches: dict[int, Launch]
    restarts: list[Restart]
    slow_ranks: list[SlowRank]

    @property
    def last_launch(self) -> Launch | None:
        return next(reversed(self.launches.values()), None)

    def samples(self) -> HostArray | None:
        """Each step's, if the run has a sampler."""
        last, unusual = self.last_launch, self.steps.batch
        is_count = (unusual >= 1) & (unusual < 2**53)
        return np.where(is_count, unusual, last.batch) if last and last.batch else None


def read_report(run: Path) -> Report:
    steps = read_steps(run)
    last, _ = launch_now(run, steps.last_line)
    launches = read_launches(run)
    if last and launches:
        launches[max(launches)] = last
    return Report(run, steps, launches, restarts_of(steps, launches), slow_ranks_of(launches))


def facts_of(report: Report) -> dict[str, Any]:
    """What `--json` prints."""
    steps, restarts, last = report.steps, report.restarts, report.last_launch
    losses = steps.loss[np.isfinite(steps.loss)]
    seconds = float(np.nansum(steps.seconds))
    rate = int(np.isfinite(steps.seconds).sum()) / seconds if seconds else None
    samples = report.samples()
    lost = sum(restart.lost_seconds for restart in restarts)
    split = dict(zip(PHASES, np.nansum(steps.split, axis=0).tolist(), strict=True))
    facts = {
        "run": str(report.run),
        "state": last and last.state,
        "reason": last and last.reason,
        "step": int(steps.step[-1]) if steps.step.size else last.step if last else 0,
        "skipped_steps": int(steps.skipped.sum()),
        "loss": _losses(losses, steps.loss),
        "training_seconds": seconds,
        "steps_per_second": rate,
        "samples_per_second": rate * samples.mean() if rate and samples is not None else None,
        "time_split": split if np.isfinite(steps.split).any() else None,
        "lost": {
            "seconds": lost,
            "share": lost / (lost + seconds) if lost else 0.0,
            "down_seconds": sum(restart.down_seconds or 0.0 for restart in restarts),
            "redone_seconds": sum(restart.redone_seconds or 0.0 for restart in restarts),
            "redone_steps": sum(restart.redone_steps or 0 for restart in restarts),
        },
        "resizes": [
            {"step": restart.step, "before": asdict(restart.before), "size": asdict(restart.size)}
            for restart in restarts
            if restart.is_resize
        ],
        "restarts": [asdict(restart) for restart in restarts],
        "slow_ranks": [asdict(slow) for slow in report.slow_ranks],
        **audits_of(last),
        "launches": [{"launch": n, **to_builtins(launch)} for n, launch in report.launches.items()],
        "unread_lines": steps.unread_lines,
    }
    return dict(as_json("the report", facts))


def _losses(finite: HostArray, every: HostArray) -> dict[str, Any] | None:
    if not finite.size:
        return None
    return {"first": finite[0], "last": every[-1], "lowest": finite.min()}
