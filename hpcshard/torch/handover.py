"""Hands each gradient to the engine as the backward pass makes it, and frees it."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.torch.arrays import as_array, on_current_stream
from hpcshard.torch.outbox import Outbox
from hpcshard.torch.passes import PassWatch
from hpcshard.torch.placeholder import placeholders_for

DISCARDED = (
    "gradients were cleared or replaced between backward() and step(), but they are already part "
    "of sums on other ranks. Call zero_grad() only after the step. To keep a loss away from these "
    "parameters, use backward(inputs=...) or requires_grad_(False)"
)

_GRADIENT_OF = operator.attrgetter("grad")
_hooked: "weakref.WeakSet[Handover]" = weakref.WeakSet()


class Handover:
    """One microbatch is one backward pass, or all those inside a `microbatch` block.

    `check` raises if no microbatch may begin.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], engine: Engine, check: Callable[[], None]
    ) -> None:
        self._parameters, self._engine = list(parameters.values()), engine
        self._device, self._check = engine.device, check
        self._comms, self._has_warned = engine.comms, False
        self._outbox = Outbox(parameters, engine)
        self._placeholders = placeholders_for(self._parameters)
        self._watch = PassWatch(self._begin_pass, self._end_pass)
        self.has_microbatches = False
        """Whether this rank has handed any over in this step."""
        self.in_block = False
        self._is_explicit = False
        """Whether `backward` or a block, and not the end of a pass, ends the microbatch."""
        self._loss: Tensor | None
        self._has_arrivals: bool
        self._is_open: bool
        """Whether the round has begun, so that other ranks have heard of this microbatch."""
        self._reset_microbatch()

        before, after = _hooks(weakref.ref(self))
        handles = [p.register_hook(before) for p in parameters.values()]  # type: ignore[no-untyped-call]
        handles += [p.register_post_accumulate_grad_hook(after) for p in parameters.values()]  # type: ignore[no-untyped-call]
        self._unhook = weakref.finalize(self, lambda: [handle.remove() for handle in handles])
        _hooked.add(self)

    @staticmethod
    def release(parameters: Mapping[str, nn.Parameter]) -> None:
        """Take these parameters from the optimizers that had them before."""
        taken = set(map(id, parameters.values()))
        for earlier in list(_hooked):
            if not taken.isdisjoint(map(id, earlier._parameters)):
                earlier.forget_step()
                earlier._unhook()
                _hooked.remove(earlier)

    @contextlib.contextmanager
    def microbatch(self, weight: float, *, several_passes: bool) -> Iterator[None]:
        """With `several_passes`, gradients add up in `.grad` and are handed over at the end."""
        self._begin_microbatch()
        self._weight, self._is_explicit, self.in_block = weight, True, several_passes
        try:
            yield
            self._refuse_if_interrupted()
        except BaseException:
            if not self._is_open:  # Then it can be dropped.
                self._watch.reset()
                self._reset_microbatch()
                self._cover(self.has_microbatches)
            raise
        finally:
            self._is_explicit = self.in_block = False
        self._end_microbatch()

    def add_loss(self, loss: Tensor) -> None:
        value = loss.detach().to(torch.float64, copy=True).reshape(())
        self._loss = value if self._loss is None else self._loss + value

    def prepare_step(self) -> None:
        """Gradients that were assigned to `.grad` by hand make the step's one microbatch."""
        if self._is_explicit:
            raise HpcshardError(
                "call opt.step() after the `with opt.microbatch()` block, not in it"
            )
        self._refuse_if_interrupted()
        if self.has_microbatches:
            self._require(self._check_placeholders)
        elif self._has_gradients():
            with self.microbatch(1.0, several_passes=True):
                pass

    def forget_step(self) -> None:
        self._watch.reset()
        self._reset_microbatch()
        if self.has_microbatches:
            self._cover(False)
        self.has_microbatches = False

    def refuse(self, error: HpcshardError) -> None:
        """Raise on all replicas, also on those that have gone on to the step."""
        with self._dropping_step_on_error():
            self._engine.refuse(error)

    def _after_gradient(self, parameter: nn.Parameter) -> None:
        if (gradient := parameter.grad) is None:
            return
        if not self._has_arrivals:
            self._has_arrivals = True
            self._refuse_if_shared_pass()
        # An inner pass may be followed by another that adds to the same gradient.
        if not self.in_block and not self._watch.has_nested:
            if not self._is_open:
                self._open_round()
            self._outbox.take(parameter, gradient)

    def _begin_pass(self) -> None:
        self._refuse_if_interrupted()
        if not self._is_explicit:
            self._begin_microbatch()

    def _end_pass(self) -> None:
        if self._is_explicit:
            return
        if self._has_arrivals:
            self._end_microbatch()
        elif self.has_microbatches:  # It was torch.autograd.grad.
            self._cover(True)

    def _begin_microbatch(self) -> None:
        self._refuse_if_interrupted()
        if self.has_microbatches:
            self._require(self._check_placeholders)
            self._cover(False)

    def _end_microbatch(self) -> None:
        if not self._is_open:
            self._open_round()
        with on_current_stream(self._device):
            for parameter in reversed(self._parameters):
                if parameter.grad is not None:
                    self._outbox.take(parameter, parameter.grad)
            self._outbox.flush()
            self._engine.end_round()
            loss = None if self._loss is None else as_array(self._loss)
            self._engine.record_microbatch(self._weight, loss)
        failure = self._outbox.failure
        self._reset_microbatch()
        self.has_microbatches = True
        self._cover(True)
        if failure:
            self.refuse(failure)

    def _reset_microbatch(self) -> None:
        self._weight = 1.0
        self._loss = None
        self._has_arrivals = self._is_open = False
        self._outbox.clear()

    def _open_round(self) -> None:
        with on_current_stream(self._device):
            if not self.has_microbatches:
                self._require(self._check)
                self._warn_if_meshes_alternate()
            with self._dropping_step_on_error():
                self._outbox.open(self._engine.begin_round(self._weight))
        self._is_open = True

    def _cover(self, with_placeholders: bool) -> None:
        covers = self._placeholders if with_placeholders else itertools.repeat(None)
        for parameter, cover in zip(self._parameters, covers, strict=False):
            parameter.grad = cover

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def _check_placeholders(self) -> None:
        if not all(map(operator.is_, map(_GRADIENT_OF, self._parameters), self._placeholders)):
            raise HpcshardError(DISCARDED)

    def _require(self, check: Callable[[], None]) -> None:
        try:
            check()
        except HpcshardError as error:
            self.refuse(error)

    def _refuse_if_interrupted(self) -> None:
        if self._watch.running:
            raise HpcshardError(
                "an earlier backward pass ended in an exception, and other ranks may have part of "
                "its gradients. Let such exceptions end the job and resume from a checkpoint, or "
                "run the pass inside `with opt.microbatch():`, which can be tried again"
            )

    def _refuse_if_shared_pass(self) -> None:
        if any(h is not self and h._has_arrivals and h._watch.is_in_this_pass() for h in _hooked):
            raise HpcshardError(
                "one backward pass reached the parameters of two sharded optimizers, whose "
                "messages would cross. Use one optimizer with two parameter groups, or keep the "
                "pass to one of them with backward(inputs=...) or requires_grad_(False)"
            )

    def _warn_if_meshes_alternate(self) -> None:
        others = (h._comms for h in _hooked if h.has_microbatches and h._comms.replicas.size > 1)
        is_risky = self._comms.replicas.size > 1 and any(o is not self._comms for o in others)
        if is_risky and not self._has_warned:
            self._has_warned = True
            self._comms.world.warn(
                "two optimizers on different meshes are both in a step, which hangs as soon as "
                "ranks have different numbers of microbatches. Pass one mesh to shard for both"
            )

    @contextlib.contextmanager
    def _dropping_step_on_error(self) -> Iterator[None]:
        try:
            yield
        except HpcshardError:
            self._engine.discard_step()
            self.has_microbatches = True  # So that what is in `.grad` goes too.
            self.forget_step()
            raise


def _hooks(reference: "weakref.ref[Handover]") -> tuple[Any, Any]:
    """Weak, so that the model does not keep a discarded optimizer's state alive."""

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def before(_: Tensor | None) -> None:
        if handover := reference():
            handover._watch.notice()

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def after(parameter: nn.Parameter) -> None:
        if handover := reference():
            if not handover._watch.running:
                handover._watch.notice()
            handover._after_gradient(parameter)

    return before, after
