"""The state of a torch optimizer that belongs to no one parameter, such as a count of its steps.

Optimizers keep it in their groups, in attributes, or in another optimizer that they wrap. Their
`state_dict` often leaves it out, and a resume would then not give the same bits.
"""

import contextlib
import logging
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import with_arrays
from hpcshard.torch.plain_state import StateCodec, fingerprint, widened

_NOT_STATE = ("_optimizer_", "_TorchOptimizer_", "_zero_grad_profile", "_warned_", "_opt_called")

Values = dict[str, dict[str, Any]]
"""By the path of a dict, such as `param_groups.0`, and then by key."""


class SharedState:
    """Saves and restores what a run has changed. The rest comes from the script."""

    def __init__(
        self, optimizer: Optimizer, name: str, parameters: Mapping[str, nn.Parameter]
    ) -> None:
        self._optimizer, self._name, self._parameters = weakref.ref(optimizer), name, parameters
        self._package = type(optimizer).__module__.partition(".")[0]
        self.stepped_keys: set[str] = set()
        """Those of its parameter groups that it writes itself."""
        self._opaque: dict[tuple[str, str], object] = {}
        """What its constructor was given that cannot be stored. No step may change it."""
        self._initial = self._read(is_first=True)

    def start(self, replicas: Group) -> None:
        """Take the first replica's tensors, which may be copies of its weights. Collective."""
        first = replicas.broadcast(self._initial)
        for path, values in self._initial.items():
            wanted = {key: widened(value) for key, value in first[path].items() if key in values}
            differing = (k for k in wanted if fingerprint(wanted[k]) != fingerprint(values[k]))
            self._write({path: {key: wanted[key] for key in differing if self._is_own(path, key)}})
        self._initial = with_arrays(self._read(), np.copy)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """A block in which only the optimizer's step changes anything."""
        groups = [dict(group) for group in self.optimizer.param_groups]
        marks = {place: _marks(value) for place, value in self._opaque.items()}
        yield
        for group, old in zip(self.optimizer.param_groups, groups, strict=False):
            for key, value in group.items():
                # A rate that is a number stays with the schedulers, which may write it too.
                is_rate = key == "lr" and not isinstance(value, Tensor)
                if not is_rate and (key not in old or old[key] is not value):
                    self.stepped_keys.add(key)
        for (path, key), value in self._opaque.items():
            if _marks(value) != marks[path, key]:
                raise self._unstorable(f"state in {path}.{key}, a {type(value).__name__}")

    def tensors(self) -> list[tuple[str, Tensor]]:
        """All that it holds, each with its place."""
        codec = self._codec()
        codec.seen = found = list[tuple[str, Tensor]]()
        for path, table in self._tables().items():
            for key, value in table.items():
                is_state = isinstance(key, str) and _is_state(path, key) and not callable(value)
                if is_state and self._is_own(path, key) and (path, key) not in self._opaque:
                    codec.plain(f"{self._name}'s {path}[{key!r}]", value, key)
        return found

    def wrapped(self) -> list[Optimizer]:
        """The other optimizers that it holds."""
        return [found for found in self._objects().values() if isinstance(found, Optimizer)][1:]

    def dump(self) -> Values:
        changes: Values = {}
        for path, values in self._read().items():
            if (initial := self._initial.get(path)) is None:
                raise self._unstorable(f"{path}, an object that it made in a step")
            for key, value in values.items():
                is_new = key not in initial or fingerprint(value) != fingerprint(initial[key])
                if is_new and self._is_own(path, key):
                    changes.setdefault(path, {})[key] = with_arrays(value, np.copy)
        return changes

    def restore(self, saved: Values) -> None:
        tables = self._tables()
        if unknown := sorted(saved.keys() - tables.keys()):
            raise HpcshardError(
                f"the checkpoint has state for {unknown[0]} of {self._name}, which this one lacks. "
                "Make the optimizer as before, or use load_weights"
            )
        for path, changes in self.dump().items():  # The run may be past the checkpoint.
            for key in changes.keys() - self._initial[path].keys():
                del tables[path][key]
            self._write({path: {k: v for k, v in self._initial[path].items() if k in changes}})
        self._write(saved)
        for path in filter(_is_group, saved):
            self.stepped_keys.update(saved[path])

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def _is_own(self, path: str, key: str) -> bool:
        """False for a hyperparameter, which schedulers and scripts set."""
        if not _is_group(path) or key in self.stepped_keys:
            return True
        is_mutable = isinstance(self._tables()[path].get(key), list | dict | Tensor)
        return is_mutable and "lr" not in key.split("_")

    def _read(self, *, is_first: bool = False) -> Values:
        codec, found = self._codec(), Values()
        for path, table in self._tables().items():
            found[path] = {}
            for key, value in table.items():
                if isinstance(key, Tensor) or callable(value) or not _is_state(path, key):
                    continue
                if not isinstance(key, str):
                    raise self._unstorable(f"the key {key!r} in its {path}")
                try:
                    found[path][key] = codec.plain(f"{self._name}'s {path}[{key!r}]", value, key)
                except HpcshardError:
                    if is_first:
                        self._opaque[path, key] = value
                    if self._opaque.get((path, key)) is not value:
                        raise
        return found

    def _write(self, state: Values) -> None:
        tables, codec = self._tables(), self._codec()
        for path, values in state.items():
            tables[path].update({key: codec.revived(value, key) for key, value in values.items()})

    def _tables(self) -> dict[str, Any]:
        """The dicts that may hold state, by their paths."""
        optimizer = self.optimizer
        groups = {f"param_groups.{n}": group for n, group in enumerate(optimizer.param_groups)}
        objects = {path: vars(found) for path, found in self._objects().items()}
        return {"state": optimizer.state, **groups, **objects}

    def _objects(self) -> dict[str, object]:
        """The optimizer, and its helpers from its own package or from torch.optim."""
        found: list[tuple[str, object]] = [("self", self.optimizer)]
        for path, owner in found:
            for key, value in vars(owner).items():
                module = type(value).__module__
                is_helper = module.partition(".")[0] == self._package != "torch"
                is_helper |= isinstance(value, Optimizer | SimpleNamespace) or module.startswith(
                    "torch.optim"
                )
                is_new = _is_state(path, key) and all(value is not other for _, other in found)
                is_plain = hasattr(value, "__dict__") and not isinstance(value, nn.Module | Enum)
                if is_helper and is_new and is_plain:
                    found.append((f"{path}.{key}", value))
        return dict(found)

    def _codec(self) -> StateCodec:
        known = {"param_groups": self.optimizer.param_groups, **self._tables(), **self._objects()}
        references = {**self._parameters, **{f"<{path}>": value for path, value in known.items()}}
        return StateCodec(next(iter(self._parameters.values())).device, references)

    def _unstorable(self, what: str) -> HpcshardError:
        return HpcshardError(
            f"{self._name} has {what}, which a checkpoint cannot hold. An optimizer's state must "
            "be made of dense tensors, numbers, strings, lists and dicts"
        )


def _is_state(path: str, key: object) -> bool:
    if _is_group(path):
        return key not in ("params", "param_names")
    if path == "self" and key in ("state", "param_groups", "mesh", "_engine"):
        return False
    return path == "state" or not (key == "defaults" or str(key).startswith(_NOT_STATE))


def _marks(value: Any, depth: int = 3) -> object:
    """A summary of an object's contents, which changes in place show in."""
    if isinstance(value, Tensor):
        return id(value), value._version
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return str(value.get_state() if hasattr(value, "get_state") else value.bit_generator.state)
    if not depth or isinstance(value, nn.Module | logging.Logger) or callable(value):
        return id(value)
    items = value.values() if isinstance(value, dict) else value
    members = [*(items if isinstance(value, dict | list | tuple | deque) else ())]
    return [
        _marks(item, depth - 1) for item in (*members, *getattr(value, "__dict__", {}).values())
    ]


def _is_group(path: str) -> bool:
    return path.startswith("param_groups.")
