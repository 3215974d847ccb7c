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

    `parts` gives the state by name, and `changed` is the checkpoint's `changed_since_loop`.
    """

    def __init__(
        self,
        parts: Callable[[], Mapping[str, Stateful]],
        world: Group,
        step: int | None,
        changed: Collection[str],
    ) -> None:
        self._parts, self._world, self._resumed_step = parts, world, step
        self._step, self._changed = step, set(changed)
        self._at_loop_end: dict[str, str] = {}
        self._held: dict[str, Any] = {}
        self._has_warned = False

    def end_loop(self, step: int, total: int) -> None:
        """Of the code that follows, the checkpoint may lack what came after its own step's loop."""
        self._step, self._changed = step, set(self.changed_since_loop(step))
        self._at_loop_end = self._hashes()
        if step == self._resumed_step:
            self.hold(self._changed if total == step else None)

    def changed_since_loop(self, step: int) -> list[str]:
        """The parts that the script has changed since a loop ended at this step, if one did."""
        if step != self._step:
            return []
        now = self._hashes() if self._at_loop_end else {}
        changed = {name for name in now if self._at_loop_end.get(name, now[name]) != now[name]}
        return sorted(self._changed.union(*self._world.allgather(changed)))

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

    def _hashes(self) -> dict[str, str]:
        hashes = {}
        for name, part in self._parts().items():
            try:
                hashes[name] = fingerprint(name, part.dump()).hash
            except HpcshardError:  # A save raises it on all ranks.
                continue
        return hashes
