"""Runs the user's own torch optimizer on the whole tensors that a rank holds.

For the length of its step, those parameters hold full-precision weights and the mean gradients.
The others have no gradient, so it passes them over.
"""

import contextlib
import functools
import math
import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.comm.consensus import Group
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.muon import muon_cost
from hpcshard.sharding.rules import Delegated, plain_values
from hpcshard.sharding.state import Stateful
from hpcshard.torch.arrays import as_tensor
from hpcshard.torch.plain_state import StateCodec, fingerprint, require_own_memory, widened
from hpcshard.torch.seeding import seeded
from hpcshard.torch.shared_state import SharedState

_MUON = getattr(torch.optim, "Muon", None)
_PER_TENSOR = {
    getattr(torch.optim, name, None)
    for name in (
        *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax"),
        *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop"),
    )
}
"""These treat each tensor alone. A subclass might not."""
_NO_MICROBATCH = 1 << 62  # A number that none has, for a random stream of its own.


class TorchWholeOptimizer:
    """Implements WholeOptimizer. `parameters` are all of the model's."""

    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter], *, per_tensor: bool
    ) -> None:
        self._class = type(optimizer)
        self._parameters = parameters
        self._device = next(iter(parameters.values())).device
        package = self._class.__module__.partition(".")[0]
        self.name = "muon" if self._class is _MUON else f"{package}.{self._class.__name__}"
        self._is_known = self._class in _PER_TENSOR
        self.replicated = not (per_tensor or self._is_known)
        self._seed, self._stepped = torch.initial_seed(), set[str]()
        self._codec = StateCodec(self._device, parameters)
        self.shared = SharedState(optimizer, self.name, parameters)
        if wrapped := [type(inner).__name__ for inner in self.shared.wrapped()]:
            self.name += f"({', '.join(wrapped)})"
        if per_tensor and hasattr(optimizer, "eval"):
            raise HpcshardError(
                f"{self.name} has an eval(), which needs the state of all weights on every rank. "
                "Leave it out of per_tensor"
            )
        self._check_state(is_new=True)

    @property
    def optimizer(self) -> Optimizer:
        return self.shared.optimizer

    def rules(self) -> list[Delegated]:
        """Of its parameter groups, as they are now."""
        return [
            Delegated(
                self,
                math.nan if group.get("lr") is None else float(group["lr"]),
                plain_values({key: value for key, value in group.items() if key != "params"}),
            )
            for group in self.optimizer.param_groups
        ]

    def cost(self, name: str, shape: tuple[int, ...]) -> float:
        is_muon = self._class is _MUON
        return (
            muon_cost(shape, self.optimizer.defaults["ns_steps"]) if is_muon else math.prod(shape)
        )

    def step(self, weights: Mapping[str, Array], gradients: Mapping[str, Array], step: int) -> None:
        optimizer = self.optimizer
        held = {self._parameters[name]: as_tensor(array) for name, array in weights.items()}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        with standing_in(held), contextlib.nullcontext() if self._is_known else self._seeded(step):
            for name, gradient in gradients.items():
                self._parameters[name].grad = as_tensor(gradient)
            with self.shared.stepping():
                _unhooked_step(self._class)(optimizer)
            if gradients.keys() - self._stepped:  # Now, rather than hours later at a save.
                self._stepped.update(gradients)
                self._check_state(is_new=False)
            for parameter, tensor in held.items():
                if parameter.data_ptr() != tensor.data_ptr():  # It assigned to `.data`.
                    tensor.copy_(parameter.data)

    def _check_state(self, *, is_new: bool) -> None:
        """Raise unless a checkpoint can hold it, and bring it back as it is."""
        if self._is_known:
            return
        self.shared.dump()
        self._codec.seen = tensors = self.shared.tensors()
        try:
            for name in self._parameters:
                self.dump(name)
        finally:
            self._codec.seen = None
        require_own_memory(tensors, self._parameters, is_new=is_new)

    def require_fit(self, name: str, group: Mapping[str, Any]) -> None:
        """Raise if a parameter's loaded state is not what this class makes, where that is known."""
        state = self.optimizer.state.get(self._parameters[name])
        if not (self._is_known and state):
            return
        shape = self._parameters[name].shape
        trial = nn.Parameter(torch.ones((2,) * len(shape)))
        trial.grad = torch.ones_like(trial)
        kind: Any = self._class
        settings = {key: group[key] for key in self.optimizer.defaults.keys() & group.keys()}
        optimizer = kind(
            [settings | {"params": [trial], "capturable": False, "fused": None, "lr": 1.0}]
        )
        _unhooked_step(kind)(optimizer)
        expected = {
            slot: tuple(
                full if size == 2 else 1 for size, full in zip(made.shape, shape, strict=False)
            )
            for slot, made in optimizer.state[trial].items()
        }
        if (found := {slot: tuple(np.shape(value)) for slot, value in state.items()}) != expected:
            raise HpcshardError(
                f"the optimizer's state of {name!r} is {found}, but must be {expected}. It belongs "
                "to another model or optimizer"
            )

    def dump(self, name: str) -> dict[str, Any]:
        state = self.optimizer.state.get(self._parameters[name], {})
        plain: dict[str, Any] = self._codec.plain(f"the optimizer's state of {name!r}", dict(state))
        return plain

    def restore(self, name: str, state: dict[str, Any]) -> None:
        self.forget(name)
        if state:
            self.optimizer.state[self._parameters[name]] = self._codec.revived(state)

    def forget(self, name: str) -> None:
        self.optimizer.state.pop(self._parameters[name], None)

    def start(self, names: Collection[str], held: Collection[str], replicas: Group) -> None:
        """Go on from the first replica's state, of which a constructor may have made some.

        Of the trained parameters `names`, this rank keeps that of the `held`. Collective.
        """
        states = self.optimizer.state
        for name in replicas.broadcast([n for n in names if states.get(self._parameters[n])]):
            state = replicas.broadcast(None if replicas.rank else self.dump(name))
            self.restore(name, widened(state) if name in held else {})
        self._seed = replicas.broadcast(self._seed)
        self.shared.start(replicas)

    def register(self, engine: Engine, key: str) -> None:
        """Have checkpoints hold, under `key`, the state that belongs to no one parameter."""
        shared, world = self.shared, engine.comms.world

        def check() -> None:
            with world.failing_together():
                values = {
                    f"{path}[{k!r}]": v for path, t in shared.dump().items() for k, v in t.items()
                }
            world.require_same(
                f"the state of {self.name}, so leave it out of per_tensor",
                {name: fingerprint(value) for name, value in values.items()},
            )

        if not self._is_known:
            engine.stateful[key] = Stateful(shared.dump, shared.restore)
            restore_seed = functools.partial(setattr, self, "_seed")
            engine.stateful[f"the seed of {key}"] = Stateful(lambda: self._seed, restore_seed)
        if not self._is_known and not self.replicated:  # Only the first replica's is saved.
            engine.save_checks.append(check)

    @contextlib.contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Random draws, such as a noisy update's, must be the same on any ranks."""

        def generators() -> list[object]:
            if self.replicated:
                return []
            gpu = [torch.cuda.get_rng_state()] if self._device.type == "cuda" else []
            states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpu)]
            numpy: Any = np.random.get_state()
            return [*states, numpy[1].tobytes(), numpy[2], random.getstate()]

        with seeded(Microbatch(np.empty(0, np.int64), self._seed, step, _NO_MICROBATCH)):
            before = generators()
            yield
            if generators() != before:
                raise HpcshardError(
                    f"{self.name} draws random numbers, so a tensor's update depends on which "
                    "others its owner has. Leave it out of per_tensor"
                )


def _unhooked_step(kind: type[Optimizer]) -> Any:
    """Hooks are for the whole step, of which a rank's is only a part."""
    function: Any = kind.step
    return function.__wrapped__ if getattr(function, "hooked", False) else function


@contextlib.contextmanager
def standing_in(tensors: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
    """A block in which each parameter has another tensor's memory and dtype."""
    own = {parameter: parameter.data for parameter in tensors}
    try:
        for parameter, tensor in tensors.items():
            parameter.grad, parameter.data = None, tensor
        yield
    finally:
        for parameter, tensor in own.items():
            parameter.grad, parameter.data = None, tensor
