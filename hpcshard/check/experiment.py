"""The launches of a check, which change one thing at a time: the stop, and then the ranks."""

from collections.abc import Callable, Sequence
from functools import cached_property

from hpcshard.check.findings import Cause, Finding, History, is_compared, lost_on_resume
from hpcshard.check.launches import Launches
from hpcshard.core.checks import counted, listed
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import UnfitRanksError
from hpcshard.core.trial import Observation

_USUAL_RANKS = (1, 2, 3)
_MOST_NAMED = 6


class _UnrepeatableError(Exception):
    """Its argument is the finding, after which no other comparison means anything."""


class Experiment:
    """Construction launches the script straight through, on the first of `ranks`."""

    def __init__(
        self,
        launches: Launches,
        steps: int,
        ranks: Sequence[int] | None,
        say: Callable[[str], None],
    ) -> None:
        self._launches, self._say = launches, say
        self.ranks = ranks or _USUAL_RANKS
        try:
            seen = self._launch("straight", self.ranks[0], steps, "straight through")
        except UnfitRanksError as error:
            if ranks:
                raise
            say(f"the script's mesh needs a multiple of {error.multiple} ranks")
            self.ranks = [error.multiple * count for count in _USUAL_RANKS]
            seen = self._launch("straight", self.ranks[0], steps, "straight through")
        self._straight, self._start = History(seen), seen[0]
        self.steps = max(it.step for it in seen if it.run == seen[0].run) - seen[0].step
        self._resized_on = [*self.ranks[1:], self.ranks[0]][: max(len(self.ranks) - 1, 2)]
        if self.steps < (least := len(self._resized_on)):
            raise HpcshardError(
                f"the run took {counted(self.steps, 'step')}, but the check needs {least}"
            )
        self._base = counted(self.ranks[0], "rank")
        self.notes: list[str] = []
        """Of what differs, but has changed no bit of the training so far."""

    def findings(self) -> list[Finding]:
        """The earliest first."""
        try:
            resumed = self._stopped_and_resumed()
            step = resumed.resumed[self._start.run].step
            between = f"a straight run and one that resumed from step {step}"
            on_resume = self._compared(Cause.RESUME, between, resumed)
            # Once a resume is known to change the bits, only a launch without one can show more.
            by_rank = self._rank_findings(self._resized_on[: 1 if on_resume else None])
        except _UnrepeatableError as error:
            return [error.args[0]]
        copies, generators, libraries, others = (
            lost_on_resume(self._straight, resumed, kind, diverged=bool(on_resume))
            for kind in ("copies", "generators", "global generators", "variables")
        )
        if on_resume and by_rank and (generators or libraries):  # No saving would mend that.
            if generators:
                by_rank[0].hints.append(f"The steps draw from {listed(generators, _MOST_NAMED)}.")
            return by_rank
        if on_resume:
            others += copies
        elif found := self._straight.first_difference(
            resumed, lambda kind, name: kind == "copies" and name in copies
        ):
            on_resume = Finding(Cause.RESUME, between, *found)
        if names := listed(generators + others, _MOST_NAMED):
            hints = on_resume.hints if on_resume else self.notes
            hints.append(f"A resume does not bring back the script's {names}.")
        return sorted(filter(None, [*by_rank, on_resume]), key=lambda finding: finding.step)

    def _stopped_and_resumed(self) -> History:
        stop, base = self.steps // 2, self.ranks[0]
        first = self._launch("resumed", base, stop, "again")
        self._compared(Cause.UNREPEATABLE, f"two launches on {self._base}", History(first))
        return History(first, self._resume("resumed", base, stop, self.steps))

    def _rank_findings(self, counts: Sequence[int]) -> list[Finding]:
        ends = [self.steps * (at + 1) // len(counts) for at in range(len(counts))]
        legs = [self._launch("resized", counts[0], ends[0], "from the start")]
        for at, ranks in enumerate(counts):
            if at:
                legs.append(self._resume("resized", ranks, ends[at - 1], ends[at]))
            how = f"one resumed on {ranks}" if at else f"one on {ranks}"
            if finding := self._compared(
                Cause.RANK, f"a run on {self._base} and {how}", History(*legs)
            ):
                if not self._start.is_exact:
                    finding.hints.append('stage=1 and reduction="native" give up the same bits.')
                return [finding]
        if names := sorted(self._straight.ever_different(History(*legs), "run.extra")):
            self.notes.append(f"Launches differ in {listed(names, _MOST_NAMED)}.")
        return []

    def _compared(self, cause: Cause, between: str, other: History) -> Finding | None:
        """A difference has that cause only if a plain repetition shows none."""
        straight = self._straight
        if not straight.first_difference(other):
            return None
        # Such as a tracked timer's. If one matters, the gradients or weights show it.
        ignored = straight.ever_different(self._again, "tracked values")

        def counts(kind: str, name: str) -> bool:
            return is_compared(kind, name) and not (kind == "tracked values" and name in ignored)

        generators = listed(straight.changing("global generators"))
        hints = [f"The steps draw from the global generator of {generators}."] * bool(generators)
        if found := straight.first_difference(self._again, counts):
            between = f"two launches on {self._base}"
            raise _UnrepeatableError(Finding(Cause.UNREPEATABLE, between, *found, hints))
        if (found := straight.first_difference(other, counts)) is None:
            return None
        if cause is Cause.UNREPEATABLE:
            raise _UnrepeatableError(Finding(cause, between, *found, hints))
        return Finding(cause, between, *found, hints)

    @cached_property
    def _again(self) -> History:
        return History(self._launch("again", self.ranks[0], self.steps, "straight through again"))

    def _launch(self, name: str, ranks: int, steps: int, how: str) -> list[Observation]:
        self._say(f"{counted(steps, 'step')} on {counted(ranks, 'rank')}, {how}")
        return self._launches.run(name, ranks, steps)

    def _resume(self, name: str, ranks: int, done: int, total: int) -> list[Observation]:
        step = self._start.step + done
        seen = self._launch(name, ranks, total - done, f"resumed from step {step}")
        if seen[0].step != step:
            raise HpcshardError(
                f"the script did not resume, but began at step {seen[0].step} in "
                f"{seen[0].folder}. Give Run the same folder at every launch, with no time, job "
                "id or number of ranks in its name"
            )
        return seen
