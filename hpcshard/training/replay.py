"""Undoes what a resumed script does a second time to schedules and tracked objects.

A script starts from its top. Loops that were over have no steps left, but the code after each, such
as an epoch's `scheduler.step()`, runs again on state that has had it already.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import copied, fingerprint
from hpcshard.sharding.state import Schedule, Stateful


class _Edit(NamedTuple):
    """What the script did by hand to hyperparameters, after the loop that ends at `total`."""

    total: int
    before: list[float]
    after: list[float]

    def repeats(self, first: "_Edit") -> bool:
        """Whether it sets the same values, or applies the same factors."""
        rows = zip(self.before, self.after, first.before, first.after, strict=False)
        return all(b == d or math.isclose(b * c, a * d, rel_tol=1e-6) for a, b, c, d in rows)


class Replay:
    """For a launch that resumed at `step`, or else None. Its methods are collective.

    `parts` gives the state by name, and `saved` has what `dump` gave for that checkpoint.
    """

    def __init__(
        self,
        parts: Callable[[], Mapping[str, Stateful]],
        world: Group,
        step: int | None,
        saved: Mapping[str, Any],
    ) -> None:
        self._parts, self._world, self._resumed_step = parts, world, step
        self._step = step if "changed_since_loop" in saved else None
        """That at which a loop last ended."""
        self._changed = set(saved.get("changed_since_loop", ()))
        self._usual = set(saved.get("changed_after_loops", ()))
        """The parts that the script has changed after any loop."""
        self._edits = {name: _Edit(*edit) for name, edit in saved.get("edits", {}).items()}
        self._total: int | None = None
        """Of the latest loop that this launch has ended."""
        self._hashes: dict[str, str] = {}
        self._schedules: dict[str, Schedule] = {}
        self._restored: dict[str, Any] = {}
        """The checkpoint's schedules, which code ahead of the first loop may overwrite."""
        self._held: dict[str, Any] = {}
        self._warned: set[str] = set()

    def note_restored(self) -> None:
        """Call it whenever an optimizer has been."""
        for name, part in self._parts().items():
            if part.schedule and self._resumed_step is not None and name not in self._restored:
                self._restored[name] = part.dump()

    def begin_loop(self, step: int, total: int) -> None:
        changed = self._note_changes(step)
        if self._total is None and total > step == self._step and self._usual - changed:
            self._world.warn(
                f"step {step} was saved as a loop ended, and the script now skips that loop. So "
                "what usually follows it, such as a scheduler's step, is missed. Use run.epochs"
            )

    def end_loop(self, step: int, total: int) -> None:
        """Of the code that follows, the checkpoint may lack what came after its own step's loop."""
        self._changed = self._note_changes(step)
        self._step, self._total = step if total == step else self._step, total
        self._hashes, self._schedules = self._current_hashes(), self._current_schedules()
        if step == self._resumed_step:
            self.hold(self._changed if total == step else None)

    def dump(self, step: int) -> dict[str, Any]:
        """What the script has changed between loops, and since one that ended at this step."""
        changed = self._note_changes(step)
        if not self._usual:
            return {}
        since = {"changed_since_loop": sorted(changed)} if step == self._step else {}
        return {"changed_after_loops": sorted(self._usual), "edits": dict(self._edits), **since}

    def hold(self, names: Collection[str] | None = None) -> None:
        """Note the state of these parts, or of all, for `undo`."""
        parts = self._parts().items()
        self._held = {n: copied(n, p.dump()) for n, p in parts if names is None or n in names}

    def undo(self, *, after_loop: bool = True) -> None:
        """Keeps hyperparameters that the script now sets otherwise than the run did."""
        held, self._held, parts = self._held, {}, self._parts()
        edits = self._edits_since_loop() if held and after_loop else {}
        for name, before in held.items():
            now, wanted = parts[name].dump(), self._restored.get(name, before)
            if fingerprint(name, now) in (fingerprint(name, before), fingerprint(name, wanted)):
                continue
            if name in edits and self._is_new(edits[name], self._edits.get(name)):
                self._restored[name], self._edits[name] = now, edits[name]
                self._warn_once(
                    f"after its loop to step {self._total}, the script sets other hyperparameters "
                    "than the run had, and these now hold. For code that must not run again on a "
                    "resume, use run.epochs"
                )
                continue
            parts[name].restore(wanted)
            self._warn_once(
                "on its way back to the checkpoint's step, the script changed schedulers, "
                "hyperparameters or tracked objects again. That is undone"
            )

    def _is_new(self, edit: _Edit, last: _Edit | None) -> bool:
        return (
            last is None
            or edit.total > last.total
            or (edit.total == last.total and not edit.repeats(last))
        )

    def _note_changes(self, step: int) -> set[str]:
        """Returns the parts that have changed since a loop ended at this step, if one did."""
        if step != self._step:
            return set()
        if self._total != step:
            return self._changed
        now = self._current_hashes()
        own = {name for name in now if self._hashes.get(name, now[name]) != now[name]}
        changed = self._changed.union(*self._world.allgather(own))
        self._usual |= changed
        edits = self._edits_since_loop()
        self._edits |= {name: edits[name] for name in edits.keys() - self._changed}
        return changed

    def _edits_since_loop(self) -> dict[str, _Edit]:
        pairs = ((n, self._schedules.get(n), now) for n, now in self._current_schedules().items())
        return {
            name: _Edit(self._total or 0, before.values, now.values)
            for name, before, now in pairs
            if before and before.steps == now.steps and before.values != now.values
        }

    def _current_schedules(self) -> dict[str, Schedule]:
        return {name: part.schedule() for name, part in self._parts().items() if part.schedule}

    def _current_hashes(self) -> dict[str, str]:
        hashes = {}
        for name, part in self._parts().items():
            with contextlib.suppress(HpcshardError):  # A save raises it on all ranks.
                hashes[name] = fingerprint(name, part.dump()).hash
        return hashes

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._world.warn(message)
