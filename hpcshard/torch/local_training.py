"""Finds parameters that are trained beside the sharded ones, on each rank's own gradients."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError
from hpcshard.torch.grad_hooks import GradHooks

_RAREST_CHECK = 128  # Steps.


class LocalTrainingCheck:
    """Compares such parameters' values, so one whose gradient the script averages itself passes.

    `untrained` has the model's parameters that are not sharded. Those outside the model are known
    by the plain optimizers that step them.
    """

    def __init__(self, untrained: Mapping[str, nn.Parameter], replicas: Group) -> None:
        self._untrained, self._replicas, self._steps = untrained, replicas, 0
        self._with_gradients = {name for name, p in untrained.items() if p.requires_grad}
        self._outside: Any = WeakIdKeyDictionary()
        """Parameter -> its description, and the first and last steps at which it was stepped."""
        if replicas.size > 1:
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
        known = {id(parameter): name for name, parameter in self._untrained.items()}
        held = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(held):
            if id(parameter) in known:
                self._with_gradients.add(known[id(parameter)])
            elif type(parameter) is nn.Parameter and parameter.grad is not None:
                if GradHooks.has(parameter):  # A sharded optimizer has called one that it wraps.
                    return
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

    def after_step(optimizer: Optimizer, *_: object) -> None:
        for check in [] if hasattr(optimizer, "_engine") else list(checks):
            check.note_step(optimizer)

    register_optimizer_step_post_hook(after_step)
    return checks


def _hash_of(parameter: nn.Parameter) -> int:
    data = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(data.numpy().data)
