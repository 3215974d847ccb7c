"""Carries learning-rate schedulers, and the hyperparameters that they set, through checkpoints."""

import gc
import math
import numbers
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from inspect import isfunction, signature
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils._pytree import tree_leaves

from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import name_of
from hpcshard.sharding.state import Schedule
from hpcshard.torch.param_groups import Member

_NOT_SETTINGS = ("params", "param_names")
_PROGRESS = ("last_epoch", "_last_lr", "_step_count")
_SCHEDULE_KEYS = ("_lr", "_momentum")
"""The endings of the keys under which schedulers keep their settings in the groups."""


class SchedulerState:
    """What a checkpoint holds of an optimizer's schedulers and hyperparameters.

    A value that the run never changed is not restored, so that a script's new one takes effect.
    `members` are those that the optimizer is made of, whose schedulers count too.
    """

    def __init__(
        self, optimizer: Optimizer, members: Sequence[Member], warn: Callable[[str], None]
    ) -> None:
        self._optimizer, self._members, self._warn = weakref.ref(optimizer), members, warn
        self._initial = self._group_values()
        self._own = [{key: group[key] for key in keys} for group, keys in self._rows(self._initial)]
        """The script's own objects, such as a tensor, which it may change in place."""
        self._starts: weakref.WeakKeyDictionary[LRScheduler, Any] = weakref.WeakKeyDictionary()
        """Each scheduler's state and groups before its first step, if it was seen by then."""
        self._unclaimed: dict[str, Any] | None = None
        """What was loaded, if it is for a scheduler that the script had not made by then."""
        self._has_looked = self._was_restored = False

    def dump(self) -> dict[str, Any]:
        if self._unclaimed:
            return self._unclaimed
        changes = [
            {key: value for key, value in now.items() if not _same(value, first.get(key, ...))}
            for now, first in zip(self._group_values(), self._initial, strict=False)
        ]
        in_place = [
            [key for key in changed if _is_mutable(group[key]) and group[key] is own.get(key)]
            for (group, changed), own in zip(self._rows(changes), self._own, strict=False)
        ]
        schedulers = self._schedulers()
        return {
            "initial": self._initial,
            "groups": changes,
            "in_place": in_place,
            "schedulers": {name: _stored(scheduler) for name, scheduler in schedulers.items()},
            "starts": {n: self._starts[s] for n, s in schedulers.items() if s in self._starts},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        lacking, is_replayed = self._apply(saved)
        self._unclaimed, self._was_restored = saved if lacking else None, True
        for now, then, changes in zip(
            self._initial, saved["initial"], saved["groups"], strict=False
        ):
            for key in sorted(changes.keys() & now.keys() & then.keys()):
                if not _same(now[key], then[key]) and not (is_replayed and key.endswith("lr")):
                    self._warn(
                        f"the script's {key}={now[key]} is ignored: the run began with {then[key]} "
                        "and its schedule goes on from there. load_weights starts a new one"
                    )

    def schedule(self) -> Schedule:
        leaves = tree_leaves(_comparable([list(group.values()) for group in self._group_values()]))
        values = [float(leaf) for leaf in leaves if isinstance(leaf, int | float)]
        return Schedule(sum(map(_position, self._schedulers().values())), values)

    def before_step(self) -> None:
        """By the first step, the script has made its schedulers."""
        if self._unclaimed:
            saved, self._unclaimed = self._unclaimed, None
            for name in self._apply(saved, is_late=True)[0]:
                self._warn(f"the checkpoint has a {name} but the script none, so the rate stays")
        elif not self._has_looked:  # Now, rather than hours later at the first save.
            is_scheduled = any("initial_lr" in group for group in self._param_groups())
            if not self._schedulers() and is_scheduled:
                self._warn(
                    "checkpoints will not hold the scheduler: it is no torch LRScheduler, or "
                    "gc.freeze() hides it. Pass it to run.track"
                )
        if self._was_restored:  # Only now, since a function may read what the script restores.
            schedulers = self._schedulers()
            changed = [name for name, one in schedulers.items() if _has_other_function(one)]
            if changed and self._can_replay(schedulers):
                self._replay(schedulers, f"the function of {changed[0]}")
        self._has_looked, self._was_restored = True, False

    def _apply(self, saved: dict[str, Any], *, is_late: bool = False) -> tuple[list[str], bool]:
        """Returns the saved schedulers that the script lacks, and whether its own were replayed."""
        groups, schedulers = self._param_groups(), self._schedulers()
        if len(saved["groups"]) != len(groups) and any(saved["groups"]):
            raise HpcshardError(
                f"the checkpoint has learning rates for {len(saved['groups'])} parameter groups, "
                f"but the optimizer has {len(groups)}. Keep the groups, or use load_weights"
            )
        changes = []
        for name, scheduler in schedulers.items():
            if name in saved["schedulers"]:
                changes += self._restore_scheduler(name, scheduler, saved, is_late=is_late)
            else:
                self._warn(f"the checkpoint has no {name}, so that scheduler starts afresh")
        if saved["schedulers"] or not schedulers:  # Or a new scheduler's first rate would be lost.
            self._restore_groups(saved)
        if is_replayed := bool(changes) and self._can_replay(schedulers):
            self._replay(schedulers, changes[0])
        elif changes:
            self._warn(f"the script has changed {changes[0]}. The rate goes on from where it was")
        return [name for name in saved["schedulers"] if name not in schedulers], is_replayed

    def _restore_scheduler(
        self, name: str, scheduler: LRScheduler, saved: Mapping[str, Any], *, is_late: bool
    ) -> list[str]:
        """All but the settings that the script has changed, which are returned."""
        state, own = saved["schedulers"][name], self._starts.get(scheduler)
        then = saved.get("starts", {}).get(name)
        if own and then:
            if is_late:  # It was made on rates that had been restored already.
                for mine, first in zip(own["groups"], then["groups"], strict=False):
                    mine["lr"] = first["lr"]
            now, before = _settings_in(own), _settings_in(then)
            changed = [key for key in now if now[key] != before.get(key, now[key])]
            state = _merged(state, then["state"], own["state"])
        else:
            changed = []
            for key, value in _stored(scheduler)["items"] if _position(scheduler) == 0 else ():
                is_argument = key in signature(type(scheduler)).parameters and key not in _PROGRESS
                if is_argument and not _same(value, dict(state["items"]).get(key, value)):
                    self._warn(
                        f"the script's {key} for {name} is ignored, since the checkpoint does not "
                        "tell whether the run changed it. load_weights starts a new schedule"
                    )
            self._starts.pop(scheduler, None)  # The run's may have begun otherwise.
        _revived(state, scheduler)
        return [f"the {key.strip('_')} of {name}" for key in changed]

    def _restore_groups(self, saved: Mapping[str, Any]) -> None:
        rows = zip(self._rows(saved["groups"]), self._others_keys(), strict=False)
        for number, ((group, changes), others) in enumerate(rows):
            in_place = saved["in_place"][number] if "in_place" in saved else ()
            for key, value in (self._initial[number] | changes).items():
                own: Any = self._own[number].get(key)
                if key in others:
                    continue
                if _is_mutable(own) and (key in in_place or key not in changes):
                    group[key] = _filled(own, value)
                else:
                    group[key] = _revived(value, group.get(key))

    def _can_replay(self, schedulers: Mapping[str, LRScheduler]) -> bool:
        """Not if one needs a metric at each step."""
        return all(
            one in self._starts
            and all(p.default is not p.empty for p in signature(one.step).parameters.values())
            for one in schedulers.values()
        )

    def _replay(self, schedulers: Mapping[str, LRScheduler], change: str) -> None:
        """Step the script's schedulers from their start to where the run's stand."""
        positions = {scheduler: _position(scheduler) for scheduler in schedulers.values()}
        for scheduler in positions:
            start = self._starts[scheduler]
            _revived(start["state"], scheduler)
            for group, first in zip(
                scheduler.optimizer.param_groups, start["groups"], strict=False
            ):
                for key, value in first.items():
                    is_tensor = isinstance(group.get(key), torch.Tensor)
                    group[key] = _filled(group[key], value) if is_tensor else _revived(value, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch's, of steps before the optimizer's first.
            for scheduler, position in positions.items():
                for _ in range(position):
                    scheduler.step()
        rate = float(self._param_groups()[0]["lr"])
        self._warn(
            f"the script has changed {change}. The rate is now {rate:g}, as if the run had "
            "followed the new schedule from its start"
        )

    def _rows(self, values: Sequence[Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        return zip(self._param_groups(), values, strict=False)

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
                self._note_starts(named)
                return named
            del found, named
            gc.collect()  # One of them may be garbage.
        raise HpcshardError(
            "two schedulers of one class drive this optimizer, and a checkpoint could not tell "
            "them apart. Join them in a ChainedScheduler or a SequentialLR"
        )

    def _note_starts(self, schedulers: Mapping[str, LRScheduler]) -> None:
        for scheduler in schedulers.values():
            if scheduler not in self._starts and _position(scheduler) == 0:
                groups = [
                    {k: _stored(v) for k, v in group.items() if f"_{k}".endswith(_SCHEDULE_KEYS)}
                    for group in scheduler.optimizer.param_groups
                ]
                self._starts[scheduler] = {"state": _stored(scheduler), "groups": groups}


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
    inner = {id(one) for scheduler in found.values() for one in _inner(scheduler)}
    return [scheduler for key, scheduler in found.items() if key not in inner]


def _inner(scheduler: LRScheduler) -> list[LRScheduler]:
    """Those that it holds, as a SequentialLR does."""
    lists = (v if isinstance(v, list | tuple) else [v] for v in vars(scheduler).values())
    return [item for items in lists for item in items if isinstance(item, LRScheduler)]


def _position(scheduler: LRScheduler) -> int:
    """How often it has been stepped. A ChainedScheduler does not count."""
    if hasattr(scheduler, "last_epoch"):
        return math.ceil(scheduler.last_epoch)
    return max(map(_position, _inner(scheduler)), default=-1)


def _has_other_function(scheduler: LRScheduler) -> bool:
    """Whether a restored LambdaLR's plain function no longer gives its last rate."""
    if type(scheduler) is not LambdaLR or scheduler.last_epoch < 0:
        return any(map(_has_other_function, _inner(scheduler)))
    rows = zip(scheduler.lr_lambdas, scheduler.base_lrs, scheduler.get_last_lr(), strict=True)
    return any(
        not math.isclose(base * function(scheduler.last_epoch), last, rel_tol=1e-6)
        for function, base, last in rows
        if isfunction(function) or isinstance(function, partial)
    )


def _settings_in(start: Mapping[str, Any]) -> dict[str, Any]:
    """What a scheduler was made with, by name."""
    groups = start["groups"]
    keys = sorted({key for group in groups for key in group if key.endswith(_SCHEDULE_KEYS)})
    in_groups = {key: [_comparable(group.get(key)) for group in groups] for key in keys}
    return dict(_comparable(start["state"])["items"]) | in_groups


def _merged(saved: Any, then: Any, now: Any) -> Any:
    """`saved`, but for the settings that differ between the run's start and the script's."""
    if _same(then, now):
        return saved
    if all(isinstance(one, list) and len(one) == len(now) for one in (now, then, saved)):
        return list(map(_merged, saved, then, now))
    if not all(isinstance(one, dict) and one for one in (saved, then, now)):
        return now
    old, new = dict(then["items"]), dict(now["items"])
    if old.keys() != new.keys():
        return now
    settings = new.keys() - _PROGRESS
    items = ((k, _merged(v, old[k], new[k]) if k in settings else v) for k, v in saved["items"])
    return {"items": list(items)}


def _same(stored: Any, other: Any) -> bool:
    return bool(_comparable(stored) == _comparable(other))


def _comparable(stored: Any) -> Any:
    """In plain Python, and without any scheduler's progress."""
    if isinstance(stored, dict) and stored:
        return {"items": [(k, _comparable(v)) for k, v in stored["items"] if k not in _PROGRESS]}
    if isinstance(stored, list | tuple):
        return list(map(_comparable, stored))
    return stored.tolist() if hasattr(stored, "tolist") else stored


def _is_mutable(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | list)


def _filled(live: Any, stored: Any) -> Any:
    """The script's own tensor, array or list, now with the stored values."""
    with torch.no_grad():
        live[slice(None) if isinstance(live, list) else ...] = _revived(stored, live)
    return live


def _stored(value: Any) -> Any:
    """As values that a checkpoint holds. `{}` stands for code, which the script supplies again."""
    if isinstance(value, LRScheduler):
        return _stored(value.state_dict())
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic):
        return value.copy() if name_of(value.dtype) else {}
    if isinstance(value, dict):  # Keys need not be strings: MultiStepLR's are steps.
        return {"items": [(_stored(key), _stored(item)) for key, item in value.items()]}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(_stored, value))
    if type(value) in (type(None), bool, int, float, str):
        return value
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else {}


def _revived(stored: Any, live: Any) -> Any:
    """The inverse of `_stored`. `live` is the script's own value, which lends its type."""
    if isinstance(live, LRScheduler):
        live.load_state_dict(_revived(stored, live.state_dict()))
        return live
    if isinstance(stored, torch.Tensor | np.ndarray | np.generic):
        return _stored(stored)
    if stored == {}:
        return live
    if isinstance(live, torch.Tensor):  # Format 1 has lists for tensors and arrays.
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
