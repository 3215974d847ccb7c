"""Finds parameters that are trained beside the sharded ones, on each rank's own gradients."""

import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError
from hpcshard.torch.grad_hooks import GradHooks

_RAREST_CHECK = 128  # Steps.


class LocalTrainingCheck:
    """Compares such parameters' values, so one whose gradient the script averages itself passes.

    `frozen` names those of the model's `parameters` that are not sharded. Those outside the model
    are known by the plain optimizers that step them.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], frozen: Collection[str], replicas: Group
    ) -> None:
        self._untrained = untrained = {name: parameters[name] for name in sorted(frozen)}
        self._trained = {id(p): name for name, p in parameters.items() if name not in untrained}
        self._replicas, self._steps = replicas, 0
        self.is_in_step = False
        """Then any optimizer that steps is a part of the sharded one."""
        self._with_gradients = {name for name, p in untrained.items() if p.requires_grad}
        self._outside: Any = WeakIdKeyDictionary()
        """Parameter -> its description, and the first and last steps at which it was stepped."""
        _checks().add(self)

    def after_step(self) -> None:
        """Collective. Checks early and then seldom, since it reads the parameters."""
        self._steps += 1
        if self._steps.bit_count() == 1 or self._steps % _RAREST_CHECK == 0:
            self.check()

    def check(self) -> None:
        """Collective."""
        if self._replicas.size == 1:
            return
        self._with_gradients.update(n for n, p in self._untrained.items() if p.requires_grad)
        suspects = {repr(n): p for n, p in self._untrained.items() if n in self._with_gradients}
        # One that is made anew in each step, such as an adversarial input, is meant to be local.
        suspects |= {name: p for p, (name, first, last) in self._outside.items() if first < last}
        if self._replicas.first_rank_with(bool(suspects)) != 0:
            return
        hashes = {name: _hash_of(parameter) for name, parameter in suspects.items()}
        first = self._replicas.broadcast(hashes)
        with self._replicas.failing_together():
            if differing := [
                name for name in hashes if first.get(name, hashes[name]) != hashes[name]
            ]:
                raise HpcshardError(
                    f"{differing[0]}{f' (and {len(differing) - 1} more)' * (len(differing) > 1)} "
                    "belongs to no sharded optimizer, but is trained: each rank changes it by its "
                    "own gradients, and it now differs from rank 0's. Pass all optimizers to "
                    "shard(model, [a, b]), with a model that holds all their parameters"
                )

    def note_step(self, optimizer: Optimizer) -> None:
        """Of one that is not sharded."""
        known = {id(parameter): name for name, parameter in self._untrained.items()}
        held = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(held):
            if id(parameter) in known:
                self._with_gradients.add(known[id(parameter)])
            elif (name := self._trained.get(id(parameter))) and GradHooks.has(parameter):
                if type(parameter.grad) is not Tensor:  # Or else the script has given it one.
                    raise HpcshardError(
                        f"{name!r} is in two optimizers: a {type(optimizer).__name__}, and a "
                        "sharded one that takes all its gradients. Give it to one only, and pass "
                        "both to shard(model, [a, b])"
                    )
            elif parameter.grad is not None and not GradHooks.has(parameter):
                name = (
                    f"parameter {number} of a {type(optimizer).__name__}, of shape "
                    f"{tuple(parameter.shape)},"
                )
                _, first, _ = self._outside.get(parameter, (name, self._steps, None))
                self._outside[parameter] = name, first, self._steps


@functools.cache
def _checks() -> "weakref.WeakSet[LocalTrainingCheck]":
    """Those that hear of plain optimizers' steps. Torch cannot drop a hook while it calls them."""
    checks: weakref.WeakSet[LocalTrainingCheck] = weakref.WeakSet()

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if not hasattr(optimizer, "_engine") and not any(check.is_in_step for check in checks):
            for check in list(checks):
                check.note_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
    return checks


def _hash_of(parameter: Tensor) -> int:
    data = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(data.numpy().data)
