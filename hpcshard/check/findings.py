"""Compares what launches have observed, and puts the differences into words. Pure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from hpcshard.core.checks import listed
from hpcshard.core.trial import Hashes, Observation

_TITLES = {kind: kind for kind in ("gradients", "weights", "optimizer state", "buffers")} | {
    "tracked objects": "tracked objects",
    "tracked values": "tracked objects",
    "copies": "untracked copies of weights",
}
"""By kind of state, in the order in which a step makes them."""
_MOST_NAMED = 4

Differences = dict[str, list[str]]
"""Names by kind."""


class Cause(Enum):
    """Each with its usual fixes."""

    UNREPEATABLE = (
        "not repeatable",
        "Seed every generator before the model is built. In a step, draw from mb.rng, or inside "
        "`with hpcshard.torch.seeded(mb):`, as dropout must. Use no clock, and no order of a set. "
        "On a GPU, call torch.use_deterministic_algorithms(True).",
    )
    RANK = (
        "depends on the rank",
        "Take no seed, sample or factor from the rank or the number of ranks, and carry nothing "
        "over from one microbatch to the next. Draw from mb.rng, or inside "
        "`with hpcshard.torch.seeded(mb):`, as dropout must.",
    )
    RESUME = (
        "state lost on resume",
        "Keep counters in run.extra, or compute them from the step. Give an EMA, or anything else "
        "with a state_dict, to run.track before the loop.",
    )


@dataclass
class Finding:
    cause: Cause
    between: str
    """The two launches that differ."""
    step: int
    differences: Differences
    hints: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        title, fix = self.cause.value
        when = f"step {self.step}" if self.step else "the start, before any step"
        return [
            f"{title.upper()}: {self.between} first differ at {when}, in",
            *(f"  {kind}: {listed(n, _MOST_NAMED)}" for kind, n in self.differences.items()),
            *self.hints,
            f"Usual fix: {fix}",
        ]


def is_compared(kind: str, name: str) -> bool:
    """Whether it must keep its bits. Copies of weights may be temporaries, which need not."""
    return kind != "copies"


class History:
    """What one launch, or several that resumed each other, have observed of a script's runs."""

    def __init__(self, *launches: Sequence[Observation]) -> None:
        self.states: dict[tuple[int, str], Mapping[str, Hashes]] = {}
        """By step and run. A launch's first counts only where none has ended."""
        self.resumed: dict[str, Observation] = {}
        """By run, the first of the last launch."""
        for launch in launches:
            for one in launch:
                self.states.setdefault((one.step, one.run), one.state)
            self.resumed = {one.run: one for one in reversed(launch)}

    def first_difference(
        self, other: "History", counts: Callable[[str, str], bool] = is_compared
    ) -> tuple[int, Differences] | None:
        """In the steps that both have, and among the kinds and names for which `counts` is true."""
        for key in sorted(self.states.keys() & other.states.keys()):
            found: Differences = {}
            for kind in _TITLES:
                for name in _differing(self.states[key], other.states[key], kind):
                    if counts(kind, name):
                        found.setdefault(_TITLES[kind], []).append(name)
            if found:
                return key[0], found
        return None

    def ever_different(self, other: "History", kind: str) -> set[str]:
        pairs = (
            (self.states[k], other.states[k]) for k in self.states.keys() & other.states.keys()
        )
        return {name for pair in pairs for name in _differing(*pair, kind)}

    def changing(self, kind: str) -> list[str]:
        """Those that are not the same after every step."""
        values: dict[tuple[str, str], set[str]] = {}
        for (_, run), state in self.states.items():
            for name, value in state.get(kind, {}).items():
                values.setdefault((run, name), set()).add(value)
        return list(dict.fromkeys(name for (_, name), seen in values.items() if len(seen) > 1))


def lost_on_resume(straight: History, resumed: History, kind: str, *, diverged: bool) -> list[str]:
    """Those of the script's variables that steps change, alike each time, and a resume does not
    bring back. If the training has `diverged`, so have all its temporaries, which do not count."""
    lost: list[str] = []
    for run, entry in resumed.resumed.items():
        stop, end = (entry.step, run), max(key for key in resumed.states if key[1] == run)
        if not {stop, end} <= straight.states.keys():
            continue
        before, again = (one.states[stop].get(kind, {}) for one in (straight, resumed))
        restored = entry.state.get(kind, {})
        for name in _differing(straight.states[end], resumed.states[end], kind):
            is_repeatable = name in before and before[name] == again.get(name)
            was_reset = restored[name] != before.get(name) if name in restored else not diverged
            lost += [name] * (is_repeatable and was_reset)
    changing = set(straight.changing(kind))
    return [name for name in dict.fromkeys(lost) if name in changing]


def _differing(one: Mapping[str, Hashes], other: Mapping[str, Hashes], kind: str) -> list[str]:
    a, b = one.get(kind, {}), other.get(kind, {})
    return [name for name in a | b if a.get(name) != b.get(name)]
