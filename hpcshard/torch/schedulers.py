"""Carries learning-rate schedulers, and the hyperparameters that they set, through checkpoints."""

import gc
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpcshard.core.errors import HpcshardError
from hpcshard.torch.param_groups import Member

_NOT_SETTINGS = ("params", "param_names")


class SchedulerState:
    """What a checkpoint holds of an optimizer's schedulers and hyperparameters.

    A value that the run never changed is not saved, so that a script's new one takes effect.
    `members` are those that the optimizer is made of, whose schedulers count too.
    """

    def __init__(
        self, optimizer: Optimizer, members: Sequence[Member], warn: Callable[[str], None]
    ) -> None:
        self._optimizer, self._members, self._warn = weakref.ref(optimizer), members, warn
        self._initial = self._group_values()
        self._unclaimed: dict[str, Any] | None = None
        """What was loaded, if it is for a scheduler that the script had not made by then."""
        self._has_looked = False

    def dump(self) -> dict[str, Any]:
        if self._unclaimed:
            return self._unclaimed
        changes = [
            {key: value for key, value in now.items() if key not in first or first[key] != value}
            for now, first in zip(self._group_values(), self._initial, strict=False)
        ]
        schedulers = {name: _stored(scheduler) for name, scheduler in self._schedulers().items()}
        return {"initial": self._initial, "groups": changes, "schedulers": schedulers}

    def restore(self, saved: dict[str, Any]) -> None:
        self._unclaimed = saved if self._apply(saved) else None
        for now, then, changes in zip(
            self._initial, saved["initial"], saved["groups"], strict=False
        ):
            for key in sorted(changes.keys() & now.keys() & then.keys()):
                if now[key] != then[key]:
                    self._warn(
                        f"the script's {key}={now[key]} is ignored: the run began with {then[key]} "
                        "and its schedule goes on from there. load_weights starts a new one"
                    )

    def before_step(self) -> None:
        """By the first step, the script has made its schedulers."""
        if self._unclaimed:
            saved, self._unclaimed = self._unclaimed, None
            for name in self._apply(saved):
                self._warn(f"the checkpoint has a {name} but the script none, so the rate stays")
        elif not self._has_looked:  # Now, rather than hours later at the first save.
            is_scheduled = any("initial_lr" in group for group in self._param_groups())
            if not self._schedulers() and is_scheduled:
                self._warn(
                    "checkpoints will not hold the scheduler: it is no torch LRScheduler, or "
                    "gc.freeze() hides it. Keep its state in run.extra"
                )
        self._has_looked = True

    def _apply(self, saved: dict[str, Any]) -> list[str]:
        """Returns the saved schedulers that the script lacks."""
        groups, schedulers = self._param_groups(), self._schedulers()
        if len(saved["groups"]) != len(groups) and any(saved["groups"]):
            raise HpcshardError(
                f"the checkpoint has learning rates for {len(saved['groups'])} parameter groups, "
                f"but the optimizer has {len(groups)}. Keep the groups, or use load_weights"
            )
        for name, scheduler in schedulers.items():
            if name in saved["schedulers"]:
                _revived(saved["schedulers"][name], scheduler)
            else:
                self._warn(f"the checkpoint has no {name}, so that scheduler starts afresh")
        if saved["schedulers"] or not schedulers:  # Or a new scheduler's first rate would be lost.
            rows = zip(groups, self._others_keys(), self._initial, saved["groups"], strict=False)
            for group, others, first, changes in rows:
                for key, value in (first | changes).items():
                    if key not in others:
                        group[key] = _revived(value, group.get(key))
        return [name for name in saved["schedulers"] if name not in schedulers]

    def _param_groups(self) -> list[dict[str, Any]]:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer.param_groups

    def _group_values(self) -> list[dict[str, Any]]:
        return [
            {key: _stored(value) for key, value in group.items() if key not in others}
            for group, others in zip(self._param_groups(), self._others_keys(), strict=False)
        ]

    def _others_keys(self) -> list[set[str]]:
        """For each group, the keys that are no settings."""
        return [
            {*_NOT_SETTINGS, *(member.whole.shared.stepped_keys if member.whole else ())}
            for member in self._members
            for _ in member.optimizer.param_groups
        ]

    def _schedulers(self) -> dict[str, LRScheduler]:
        """By the name of their class, and the number of a member that they drive."""
        optimizers = {"": self._optimizer()}
        for number, member in enumerate(self._members):
            if member.optimizer is not optimizers[""]:
                optimizers[f" of optimizer {number}"] = member.optimizer
            for depth, inner in enumerate(member.whole.shared.wrapped() if member.whole else ()):
                if inner.param_groups is member.optimizer.param_groups:
                    optimizers[f" of optimizer {number}.{depth}"] = inner
        for _ in range(2):
            found = [(of, s) for of, one in optimizers.items() for s in _schedulers_of(one)]
            named = {type(scheduler).__name__ + of: scheduler for of, scheduler in found}
            if len(named) == len(found):
                return named
            del found, named
            gc.collect()  # One of them may be garbage.
        raise HpcshardError(
            "two schedulers of one class drive this optimizer, and a checkpoint could not tell "
            "them apart. Join them in a ChainedScheduler or a SequentialLR"
        )


def _schedulers_of(optimizer: object) -> list[LRScheduler]:
    """Those that no other holds. Torch keeps no list of them, so the garbage collector is asked."""
    holders = gc.get_referrers(optimizer)
    if attributes := [h for h in holders if type(h) is dict and h.get("optimizer") is optimizer]:
        holders += gc.get_referrers(*attributes)
    found = {
        id(holder): holder
        for holder in holders
        if issubclass(type(holder), LRScheduler) and getattr(holder, "optimizer", None) is optimizer
    }
    inner = {
        id(item)
        for scheduler in found.values()
        for value in vars(scheduler).values()
        for item in (value if isinstance(value, list | tuple) else [value])
    }
    return [scheduler for key, scheduler in found.items() if key not in inner]


def _stored(value: Any) -> Any:
    """As values that a checkpoint holds. `{}` stands for code, which the script supplies again."""
    if isinstance(value, LRScheduler):
        return _stored(value.state_dict())
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):  # Keys need not be strings: MultiStepLR's are steps.
        return {"items": [(_stored(key), _stored(item)) for key, item in value.items()]}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(_stored, value))
    return value if type(value) in (type(None), bool, int, float, str) else {}


def _revived(stored: Any, live: Any) -> Any:
    """The inverse of `_stored`. `live` is the script's own value, which lends its type."""
    if isinstance(live, LRScheduler):
        live.load_state_dict(_revived(stored, live.state_dict()))
        return live
    if stored == {}:
        return live
    if isinstance(live, torch.Tensor):
        return live.new_tensor(stored)
    if isinstance(live, np.ndarray):
        return np.array(stored, live.dtype)
    if isinstance(live, deque):
        return deque(_revived(stored, list(live)), live.maxlen)
    if isinstance(stored, dict):
        known = live if isinstance(live, dict) else {}
        items = {key: _revived(item, known.get(key)) for key, item in stored["items"]}
        return Counter(items) if isinstance(live, Counter) else items
    if isinstance(stored, list | tuple):
        others = iter(live if isinstance(live, list | tuple) else ())
        return type(stored)(_revived(item, next(others, None)) for item in stored)
    return stored
