"""Reads a torch optimizer: its parameter groups as rules, and the state that it already has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import nn

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import DTYPES, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import owned_segments
from hpcshard.sharding.rules import SGD, Adam, AdamW, Rule
from hpcshard.sharding.settings import Settings
from hpcshard.torch.arrays import as_array

ParamGroups = Sequence[Mapping[str, Any]]
Parameters = Mapping[str, nn.Parameter]

_RULES: dict[type, type[Rule]] = {
    torch.optim.AdamW: AdamW,
    torch.optim.Adam: Adam,
    torch.optim.SGD: SGD,
}
_TAKEN_FROM_TORCH = {"ties", "groups", "frozen"}
_OPTIONS = sorted(signature(Settings.checked).parameters.keys() - {"rule", *_TAKEN_FROM_TORCH})


def kind_of(optimizer: object) -> type[Rule]:
    """A subclass may have a formula of its own, so only the three classes themselves pass."""
    kind = type(optimizer)
    if kind not in _RULES:
        raise HpcshardError(
            f"the optimizer is a {kind.__module__}.{kind.__name__}, which is not supported. "
            "Pass a torch.optim.AdamW, Adam or SGD object"
        )
    return _RULES[kind]


def rules_of(kind: type[Rule], groups: ParamGroups) -> tuple[Rule, ...]:
    """The hyperparameters in force. `foreach`, `fused` and `capturable` change no formula."""
    rules: list[Rule] = []
    for number, group in enumerate(groups):
        for option in ("amsgrad", "differentiable"):
            if group.get(option):
                raise HpcshardError(
                    f"{option}=True, in parameter group {number}, is not supported. Turn it off"
                )
        names = ("momentum", "dampening", "nesterov") if kind is SGD else ("betas", "eps")
        arguments = {name: group[name] for name in ("lr", "weight_decay", "maximize", *names)}
        if isinstance(arguments["lr"], torch.Tensor):
            arguments["lr"] = arguments["lr"].item()
        rules.append((AdamW if group.get("decoupled_weight_decay") else kind)(**arguments))
    return tuple(rules)


def settings_of(
    kind: type[Rule], groups: ParamGroups, parameters: Parameters, options: Mapping[str, Any]
) -> Settings:
    """Parameters that need no gradient, or that the optimizer does not hold, are frozen."""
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
        for name, number in _group_numbers(groups, parameters).items()
        if parameters[name].requires_grad
    }
    if not trained:
        raise HpcshardError("none of the optimizer's parameters requires a gradient")
    rules = rules_of(kind, groups)
    frozen = [name for name in parameters if name not in trained]
    settings = Settings.checked(rules[0], frozen=frozen, **options)
    return replace(settings, rules=rules, group_patterns={n: g for n, g in trained.items() if g})


def take_state(
    torch_state: Mapping[Any, Mapping[str, Any]], parameters: Parameters, engine: Engine
) -> None:
    """Replace this rank's slices of the moments, and the counts, with a serial optimizer's."""
    tensors, slots = engine.layout.tensors, engine.settings.moments
    found = [{} if t.frozen else torch_state.get(parameters[t.name], {}) for t in tensors]
    found = [{key: value for key, value in f.items() if value is not None} for f in found]
    for tensor, entry in zip(tensors, found, strict=True):
        shapes = {key: tuple(value.shape) for key, value in entry.items() if key != "step"}
        if entry and shapes != dict.fromkeys(slots, tensor.shape):
            raise HpcshardError(
                f"the optimizer's state of {tensor.name!r} is {shapes}, but must be "
                f"{dict.fromkeys(slots, tensor.shape)}. It belongs to another model or optimizer"
            )
    for bucket in engine.layout.updated_buckets:
        for slot in slots:
            values = np.zeros(bucket.slice_length, DTYPES[wide(bucket.dtype)])
            for part in owned_segments(bucket, engine.slice_index):
                if found[part.tensor]:
                    piece = found[part.tensor][slot].reshape(-1).narrow(0, part.start, part.length)
                    values[part.offset : part.offset + part.length] = as_array(piece.cpu())
            engine.write(bucket, slot, values)
    # SGD keeps no count. All that its formula asks is whether there was an update before.
    updates = [int(entry.get("step", 1)) if entry else 0 for entry in found]
    engine.restore(replace(engine.counters, updates=np.array(updates, np.int64)))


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
                    f"the optimizer holds {names[id(parameter)]!r} twice. List a shared weight once"
                )
            numbers[names[id(parameter)]] = number
    return numbers
