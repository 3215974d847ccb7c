"""Undoes what a resumed script does a second time to schedulers and tracked objects.

A script starts from its top. Loops that were over have no steps left, but the code after each, such
as an epoch's `scheduler.step()`, runs again on state that has had it already.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import copied, fingerprint
from hpcshard.sharding.state import Stateful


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
        self._at_loop_end: dict[str, str] | None = None
        self._held: dict[str, Any] = {}
        self._has_warned = False

    def begin_loop(self, step: int, total: int) -> None:
        changed = self._changed_since_loop(step)
        if self._at_loop_end is None and total > step == self._step and self._usual - changed:
            self._world.warn(
                f"step {step} was saved as a loop ended, and the script now skips that loop. So "
                "what usually follows it, such as a scheduler's step, is missed. Use run.epochs"
            )
        self._usual |= changed

    def end_loop(self, step: int, total: int) -> None:
        """Of the code that follows, the checkpoint may lack what came after its own step's loop."""
        self._changed = self._changed_since_loop(step)
        self._step, self._at_loop_end = step if total == step else self._step, self._hashes()
        if step == self._resumed_step:
            self.hold(self._changed if total == step else None)

    def dump(self, step: int) -> dict[str, list[str]]:
        """The parts changed after any loop and, if one has ended at this step, after that."""
        changed = self._changed_since_loop(step)
        if not (usual := self._usual | changed):
            return {}
        since = {"changed_since_loop": sorted(changed)} if step == self._step else {}
        return {"changed_after_loops": sorted(usual), **since}

    def hold(self, names: Collection[str] | None = None) -> None:
        """Note the state of these parts, or of all, for `undo`."""
        parts = self._parts().items()
        self._held = {n: copied(n, p.dump()) for n, p in parts if names is None or n in names}

    def undo(self) -> None:
        held, self._held, parts = self._held, {}, self._parts()
        for name, state in held.items():
            if fingerprint(name, parts[name].dump()) == fingerprint(name, state):
                continue
            parts[name].restore(state)
            if not self._has_warned:
                self._has_warned = True
                self._world.warn(
                    "on its way back to the checkpoint's step, the script changed schedulers, "
                    "hyperparameters or tracked objects again. That is undone. With run.epochs, "
                    "code after an epoch's steps never runs twice"
                )

    def _changed_since_loop(self, step: int) -> set[str]:
        if step != self._step or self._at_loop_end is None:
            return self._changed if step == self._step else set()
        before = self._at_loop_end
        changed = {name for name, now in self._hashes().items() if before.get(name, now) != now}
        return self._changed.union(*self._world.allgather(changed))

    def _hashes(self) -> dict[str, str]:
        hashes = {}
        for name, part in self._parts().items():
            try:
                hashes[name] = fingerprint(name, part.dump()).hash
            except HpcshardError:  # A save raises it on all ranks.
                continue
        return hashes
