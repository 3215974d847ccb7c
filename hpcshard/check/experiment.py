"""The launches of a check, which change one thing at a time: the stop, and then the ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from hpcshard.check.findings import Cause, Finding, History, is_compared, lost_on_resume
from hpcshard.check.launches import Launches
from hpcshard.core.checks import counted, listed
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import UnfitRanksError
from hpcshard.core.trial import Observation

_USUAL_RANKS = (1, 2, 3)
_MOST_NAMED = 6
_HARMLESS = "That has not changed the training so far."


class _UnrepeatableError(Exception):
    """Its argument is the finding, after which no other comparison means anything."""


class Experiment:
    """Construction launches the script straight through, on the first of `ranks`.

    Counts of steps leave out those that are skipped, as the first in float16 are.
    """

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
            if not error.multiple:
                raise HpcshardError(
                    "the script's Mesh fits only one number of ranks, so it cannot be resized. "
                    "Leave data or sharding unset, to take the ranks that remain"
                ) from None
            if ranks:
                raise
            say(f"the script's mesh needs a multiple of {error.multiple} ranks")
            self.ranks = [error.multiple * count for count in _USUAL_RANKS]
            seen = self._launch("straight", self.ranks[0], steps, "straight through")
        self._straight, self._start, end = History(seen), seen[0], _last_of(seen)
        self.steps, self.folder = end.updates, end.folder
        self._resized_on = [*self.ranks[1:], self.ranks[0]][: max(len(self.ranks) - 1, 2)]
        if self.steps < (least := len(self._resized_on)):
            skipped = end.step - self._start.step - self.steps
            raise HpcshardError(
                f"the run took {counted(self.steps, 'step')}, but the check needs {least}"
                + f". It skipped {skipped} more, whose gradients were not finite" * bool(skipped)
            )
        self._base = counted(self.ranks[0], "rank")
        self.notes: list[str] = []
        """Of what was not checked, and of what differs but has changed no bit of the training."""
        if self.steps < steps:
            self.notes.append(
                f"The run ended after {self.steps} steps, and the script was ended with it."
            )

    def findings(self) -> list[Finding]:
        """The earliest first."""
        try:
            resumed, on_resume = self._stopped("resumed", [self.steps // 2, self.steps])
            # Once a resume is known to change the bits, only a launch without one can show more.
            resized = self._resized(self._resized_on[: 1 if on_resume else None])
        except _UnrepeatableError as error:
            return [error.args[0]]
        copies, generators, libraries, others = (
            lost_on_resume(self._straight, resumed, kind, diverged=bool(on_resume))
            for kind in ("copies", "generators", "global generators", "variables")
        )
        if on_resume and resized and (generators or libraries):  # No saving would mend that.
            if generators:
                resized.hints.append(f"The steps draw from {listed(generators, _MOST_NAMED)}.")
            return [resized]
        if on_resume:
            others += copies
        elif found := self._straight.first_difference(
            resumed, lambda kind, name: kind == "copies" and name in copies
        ):
            on_resume = Finding(Cause.RESUME, _between_resumed(resumed), *found)
        if names := listed(generators + others, _MOST_NAMED):
            lost = f"A resume does not bring back the script's {names}."
            if on_resume:
                on_resume.hints.append(lost)
            else:
                self.notes.append(f"{lost} {_HARMLESS}")
        return sorted(filter(None, [resized, on_resume]), key=lambda finding: finding.step)

    def _stopped(self, name: str, ends: Sequence[int]) -> tuple[History, Finding | None]:
        """On the ranks of the straight run."""
        legs = self._legs(name, [self.ranks[0]] * len(ends), ends)
        self._compared(Cause.UNREPEATABLE, f"two launches on {self._base}", next(legs))
        for history in legs:
            if finding := self._compared(Cause.RESUME, _between_resumed(history), history):
                return history, finding
        return history, None

    def _resized(self, counts: Sequence[int]) -> Finding | None:
        """It stops at other steps than the first resume, since lost state may come and go."""
        ends = [max(self.steps * at // (len(counts) + 1), at) for at in range(1, len(counts))]
        ends.append(self.steps)
        for at, history in enumerate(self._legs("resized", counts, ends)):
            how = f"one resumed on {counts[at]}" if at else f"one on {counts[at]}"
            if finding := self._compared(Cause.RANK, f"a run on {self._base} and {how}", history):
                if not self._start.is_exact:
                    finding.hints.append('stage=1 and reduction="native" give up the same bits.')
                return (self._stopped("control", ends[: at + 1])[1] if at else None) or finding
        if names := sorted(self._straight.ever_different(history, "run.extra")):
            self.notes.append(f"Launches differ in {listed(names, _MOST_NAMED)}. {_HARMLESS}")
        return None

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
            cause, between = Cause.UNREPEATABLE, f"two launches on {self._base}"
        if not (found := found or straight.first_difference(other, counts)):
            return None
        if cause is Cause.UNREPEATABLE:
            raise _UnrepeatableError(Finding(cause, between, *found, hints))
        return Finding(cause, between, *found, hints)

    @cached_property
    def _again(self) -> History:
        return History(self._launch("again", self.ranks[0], self.steps, "straight through again"))

    def _legs(self, name: str, counts: Sequence[int], ends: Sequence[int]) -> Iterator[History]:
        """One run in several launches. Yields all that it has shown, after each."""
        legs: list[list[Observation]] = []
        for ranks, done, end in zip(counts, [0, *ends], ends, strict=False):
            saved = _last_of(legs[-1]).step if legs else None
            how = "from the start" if saved is None else f"resumed from step {saved}"
            legs.append(seen := self._launch(name, ranks, end - done, how))
            if saved not in (None, seen[0].step):
                raise HpcshardError(
                    f"the script did not resume, but began at step {seen[0].step} in "
                    f"{seen[0].folder}. Give Run the same folder at every launch, with no time, "
                    "job id or number of ranks in its name"
                )
            yield History(*legs)
            if (last := _last_of(seen)).updates < end - done:  # And no difference explains it.
                raise HpcshardError(
                    f"on {counted(ranks, 'rank')}, the run ended early, after step {last.step}. "
                    "If the allocation's time is up, ask for more. --verbose shows the output"
                )

    def _launch(self, name: str, ranks: int, steps: int, how: str) -> list[Observation]:
        self._say(f"{counted(steps, 'step')} on {counted(ranks, 'rank')}, {how}")
        return self._launches.run(name, ranks, steps)


def _last_of(launch: Sequence[Observation]) -> Observation:
    """Of the run that decides when it stops."""
    return next(one for one in reversed(launch) if not one.run)


def _between_resumed(history: History) -> str:
    return f"a straight run and one that resumed from step {history.resumed[''].step}"
