"""Reads the user's torch optimizers: how each is run, and its parameter groups as rules."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.rules import SGD, Adam, AdamW, Rule
from hpcshard.sharding.settings import Settings
from hpcshard.torch.whole import TorchWholeOptimizer

ParamGroups = Sequence[Mapping[str, Any]]
Parameters = Mapping[str, nn.Parameter]

_FUSED: dict[type, type[Adam | SGD]] = {
    torch.optim.AdamW: AdamW,
    torch.optim.Adam: Adam,
    torch.optim.SGD: SGD,
}
"""A subclass may have a formula of its own, so only these classes themselves get the kernels."""
_TAKEN_FROM_TORCH = {"ties", "groups", "frozen"}
_OPTIONS = sorted(signature(Settings.checked).parameters.keys() - {"rule", *_TAKEN_FROM_TORCH})


class Member:
    """One of the optimizers that `shard` was given, which the caller must keep alive."""

    def __init__(
        self, optimizer: Optimizer, parameters: Parameters, per_tensor: Collection[type]
    ) -> None:
        self._optimizer, self.kind = weakref.ref(optimizer), type(optimizer)
        self.whole = (
            None
            if self.kind in _FUSED
            else TorchWholeOptimizer(optimizer, parameters, per_tensor=self.kind in per_tensor)
        )
        """What runs it, unless a fused kernel does."""

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def rules(self) -> Sequence[Rule]:
        """The hyperparameters in force. `foreach`, `fused` and `capturable` change no formula."""
        groups = self.optimizer.param_groups
        for number, group in enumerate(groups):
            if group.get("differentiable"):
                raise HpcshardError(
                    f"differentiable=True, in parameter group {number}, is not supported. "
                    "Turn it off"
                )
        return self.whole.rules() if self.whole else [self._fused_rule(group) for group in groups]

    def _fused_rule(self, group: Mapping[str, Any]) -> Rule:
        kind = _FUSED[self.kind]
        names = (
            ("momentum", "dampening", "nesterov") if kind is SGD else ("betas", "eps", "amsgrad")
        )
        arguments = {name: group[name] for name in ("lr", "weight_decay", "maximize", *names)}
        if isinstance(arguments["lr"], torch.Tensor):
            arguments["lr"] = arguments["lr"].item()
        return (AdamW if group.get("decoupled_weight_decay") else kind)(**arguments)


def checked_optimizers(given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers:
        raise HpcshardError("the list of optimizers is empty")
    for optimizer in optimizers:
        name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        if not isinstance(optimizer, Optimizer):
            raise HpcshardError(
                f"the optimizer is a {name}. Pass a torch.optim.Optimizer, or a list of them"
            )
        if hasattr(optimizer, "_engine") or vars(optimizer).get("state_dict"):
            raise HpcshardError("this optimizer is sharded already. Call shard once for each")
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise HpcshardError(
                "SparseAdam needs sparse gradients, which cannot be sharded. Use dense ones, "
                "with Adam"
            )
        _, *arguments = signature(type(optimizer).step).parameters.values()
        is_named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if needed := [a.name for a in arguments if a.default is a.empty and a.kind in is_named]:
            raise HpcshardError(
                f"the step of {name} needs a {needed[0]}, but a sharded step has one gradient and "
                "cannot evaluate the model again. Use an optimizer whose step needs no argument"
            )
    return optimizers


def members_of(
    optimizers: Sequence[Optimizer], parameters: Parameters, per_tensor: Any
) -> list[Member]:
    kinds = [type(optimizer) for optimizer in optimizers]
    declared = list(per_tensor) if isinstance(per_tensor, list | tuple | set) else [per_tensor]
    if strangers := [kind for kind in declared if kind not in kinds]:
        raise HpcshardError(
            f"per_tensor takes classes among those of the optimizers, {listed(kinds)}, not "
            f"{strangers[0]!r}"
        )
    _group_numbers([group for one in optimizers for group in one.param_groups], parameters)
    return [Member(optimizer, parameters, declared) for optimizer in optimizers]


def rules_of(members: Sequence[Member]) -> tuple[Rule, ...]:
    return tuple(rule for member in members for rule in member.rules())


def groups_of(members: Sequence[Member]) -> list[dict[str, Any]]:
    return [group for member in members for group in member.optimizer.param_groups]


def settings_of(
    members: Sequence[Member], parameters: Parameters, options: Mapping[str, Any]
) -> Settings:
    """Parameters that need no gradient, or that no optimizer holds, are frozen."""
    for option in options:
        if option in _TAKEN_FROM_TORCH:
            raise HpcshardError(
                f"shard takes no {option}=: ties, groups and frozen weights are read from the "
                "model's shared parameters, the optimizer's groups and requires_grad"
            )
        if option not in _OPTIONS:
            raise HpcshardError(f"shard has no option {option!r}. It has {listed(_OPTIONS)}")
    trained = {
        name: number
        for name, number in _group_numbers(groups_of(members), parameters).items()
        if parameters[name].requires_grad
    }
    if not trained:
        raise HpcshardError("none of the optimizer's parameters requires a gradient")
    rules = rules_of(members)
    frozen = [name for name in parameters if name not in trained]
    settings = Settings.checked(rules[0], frozen=frozen, **options)
    return replace(settings, rules=rules, group_patterns={n: g for n, g in trained.items() if g})


def _group_numbers(groups: ParamGroups, parameters: Parameters) -> dict[str, int]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    numbers: dict[str, int] = {}
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise HpcshardError(
                    f"parameter group {number} holds a tensor of shape {tuple(parameter.shape)} "
                    "that is not a parameter of the model. Make the optimizer from this model, "
                    "and pass several modules as one nn.ModuleDict"
                )
            if names[id(parameter)] in numbers:
                raise HpcshardError(
                    f"the optimizer holds {names[id(parameter)]!r} twice. Give each parameter to "
                    "one optimizer only, and list a shared weight once"
                )
            numbers[names[id(parameter)]] = number
    return numbers
