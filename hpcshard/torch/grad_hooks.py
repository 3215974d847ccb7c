"""Autograd hooks that pass each gradient to the engine as backward makes it, and free it."""

import contextlib
import functools
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.engine import Engine
from hpcshard.torch.arrays import as_array, on_current_stream
from hpcshard.torch.frameworks import check_loss_is_undivided, framework_advice
from hpcshard.torch.grad_packer import GradPacker
from hpcshard.torch.running_stats import RunningStats, end_microbatch
from hpcshard.torch.weight_guard import WeightGuard

DISCARDED = (
    "gradients were cleared or replaced between backward() and step(), but they are already part "
    "of sums on other ranks. Call zero_grad() only after the step. To keep a loss away from these "
    "parameters, use backward(inputs=...) or requires_grad_(False)"
)

_GRADIENT_OF = operator.attrgetter("grad")
_FUNCTION_SOURCE = BackwardCFunction.apply.__code__.co_filename
_current_pass = torch._C._current_graph_task_id


class GradHooks:
    """Turns backward passes into an engine's microbatches.

    One microbatch is one pass, or all those inside a `microbatch` block. `check` raises if no
    microbatch may begin.
    """

    _instances: ClassVar["weakref.WeakSet[GradHooks]"] = weakref.WeakSet()
    """Those that are hooked. Optimizers on any meshes may meet in one pass or parameter."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        engine: Engine,
        check: Callable[[], None],
        guard: WeightGuard | None,
        stats: RunningStats | None,
    ) -> None:
        self._parameters, self._engine = list(parameters.values()), engine
        self._ids = set(map(id, self._parameters))
        self._device, self._check = engine.device, check
        self._comms, self._has_warned = engine.comms, False
        self._packer = GradPacker(parameters, engine, guard)
        self._placeholders = _placeholders_for(self._parameters)
        self._passes = PassTracker(self._begin_pass, self._end_pass)
        self._stats, self._rounds = stats, 0
        self._assignment = Assignment.on(engine.comms.grid, engine.comms.presum)
        self.has_microbatches = False
        """Whether this rank has sent any in this step."""
        self.in_block = False
        self._is_explicit = False
        """Whether `backward` or a block, and not the end of a pass, ends the microbatch."""
        self._reset_microbatch()

        before, after = _weak_hooks(weakref.ref(self))
        self._after = after
        first = [p.register_hook(before) for p in parameters.values()]  # type: ignore[no-untyped-call]
        last = {id(p): p.register_post_accumulate_grad_hook(after) for p in parameters.values()}  # type: ignore[no-untyped-call]
        self._last_hooks: dict[int, RemovableHandle] = last
        self._unhook = weakref.finalize(
            self, lambda: [h.remove() for h in (*first, *last.values())]
        )
        self._instances.add(self)

    def _reset_microbatch(self) -> None:
        self._weight = 1.0
        self._loss: Tensor | None = None
        self._has_arrivals = False
        self._is_open = False
        """Whether the round has begun, so that other ranks have heard of this microbatch."""
        self._packer.clear()

    @classmethod
    def has(cls, parameter: nn.Parameter) -> bool:
        """Whether any sharded optimizer trains it."""
        return any(id(parameter) in hooks._ids for hooks in cls._instances)

    @classmethod
    def release(cls, parameters: Mapping[str, nn.Parameter]) -> None:
        """Take these parameters from the optimizers that had them before."""
        taken = set(map(id, parameters.values()))
        for earlier in list(cls._instances):
            if not taken.isdisjoint(earlier._ids):
                earlier.forget_step()
                earlier._unhook()
                cls._instances.remove(earlier)

    @contextlib.contextmanager
    def microbatch(self, weight: float, *, several_passes: bool) -> Iterator[None]:
        """With `several_passes`, gradients add up in `.grad` and are sent at the end."""
        self._begin_microbatch()
        self._weight, self._is_explicit, self.in_block = weight, True, several_passes
        try:
            yield
            self._refuse_if_interrupted()
        except BaseException:
            if not self._is_open:  # Then it can be dropped.
                self._passes.reset()
                self._reset_microbatch()
                self._set_grads(placeholders=self.has_microbatches)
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
        elif any(parameter.grad is not None for parameter in self._parameters):
            with self.microbatch(1.0, several_passes=True):
                pass

    def forget_step(self) -> None:
        self._passes.reset()
        self._reset_microbatch()
        if self.has_microbatches:
            self._set_grads(placeholders=False)
        self.has_microbatches, self._rounds = False, 0

    def drop_gradients(self) -> None:
        """As `forget_step`, for a step that is given up: what is in `.grad` goes too."""
        self.has_microbatches = True
        self.forget_step()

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
        if self.in_block or self._passes.has_nested:
            return
        if len(parameter._post_accumulate_grad_hooks) == 1 or self._runs_last(parameter):
            if not self._is_open:
                self._open_round()
            self._packer.take(parameter, gradient)

    def _runs_last(self, parameter: nn.Parameter) -> bool:
        """If the script has added a hook, that one needs `.grad` yet. Next time, it runs first."""
        hooks, handle = parameter._post_accumulate_grad_hooks, self._last_hooks[id(parameter)]
        if next(reversed(hooks)) == handle.id:
            return True
        handle.remove()
        self._last_hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._after)  # type: ignore[no-untyped-call]
        return False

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
            self._set_grads(placeholders=True)

    def _begin_microbatch(self) -> None:
        self._refuse_if_interrupted()
        if self.has_microbatches:
            self._require(self._check_placeholders)
            self._set_grads(placeholders=False)

    def _end_microbatch(self) -> None:
        if not self._is_open:
            self._open_round()
        with on_current_stream(self._device):
            for parameter in reversed(self._parameters):
                if parameter.grad is not None:
                    self._packer.take(parameter, parameter.grad)
            self._packer.flush()
            # First, since the round stays open, and refuses all else, if an exception comes here.
            loss = None if self._loss is None else as_array(self._loss)
            self._engine.record_microbatch(self._weight, loss)
            self._engine.end_round()
        number = self._assignment.number(self._comms.replicas.rank, self._rounds)
        end_microbatch(self._stats, self._engine, number)
        self._rounds += not self._engine.is_auditing
        failure = self._packer.failure
        self._reset_microbatch()
        self.has_microbatches = True
        self._set_grads(placeholders=True)
        if failure:
            self.refuse(failure)

    def _open_round(self) -> None:
        with on_current_stream(self._device):
            if not self.has_microbatches:
                self._require(self._check)
                if not self._is_explicit:
                    self._require(check_loss_is_undivided)
                self._warn_if_meshes_alternate()
            with self._dropping_step_on_error():
                self._packer.open(self._engine.begin_round(self._weight))
        self._is_open = True

    def _set_grads(self, *, placeholders: bool) -> None:
        values = self._placeholders if placeholders else itertools.repeat(None)
        for parameter, value in zip(self._parameters, values, strict=False):
            parameter.grad = value

    def _check_placeholders(self) -> None:
        if not all(map(operator.is_, map(_GRADIENT_OF, self._parameters), self._placeholders)):
            raise HpcshardError(DISCARDED)

    def _require(self, check: Callable[[], None]) -> None:
        try:
            check()
        except HpcshardError as error:
            self.refuse(error)

    def _refuse_if_interrupted(self) -> None:
        if self._passes.running:
            raise HpcshardError(
                "an earlier backward pass ended in an exception, and other ranks may have part of "
                "its gradients. Let such exceptions end the job and resume from a checkpoint, or "
                "run the pass inside `with opt.microbatch():`, which can be tried again"
            )

    def _refuse_if_shared_pass(self) -> None:
        others = (hooks for hooks in self._instances if hooks is not self)
        if any(hooks._has_arrivals and hooks._passes.is_in_this_pass() for hooks in others):
            raise HpcshardError(
                "one backward pass reached the parameters of two sharded optimizers, whose "
                "messages would cross. Shard both in one call, as shard(model, [a, b]), or keep "
                "the pass to one of them with backward(inputs=...) or requires_grad_(False)"
            )

    def _warn_if_meshes_alternate(self) -> None:
        others = (h._comms for h in self._instances if h.has_microbatches)
        is_risky = self._comms.replicas.size > 1 and any(
            other is not self._comms and other.replicas.size > 1 for other in others
        )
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
            raise


def _weak_hooks(reference: "weakref.ref[GradHooks]") -> tuple[Any, Any]:
    """Weak, so that the model does not keep a discarded optimizer's state alive."""

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def before(_: Tensor | None) -> None:
        if hooks := reference():
            hooks._passes.notice()

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def after(parameter: nn.Parameter) -> None:
        if hooks := reference():
            if not hooks._passes.running:
                hooks._passes.notice()
            hooks._after_gradient(parameter)

    return before, after


class PassTracker:
    """Tells where each outermost backward pass begins and ends. Call `notice` from every hook."""

    def __init__(self, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_begin, self._on_end = on_begin, on_end
        self._prehooks: list[RemovableHandle] = []
        self.reset()

    def reset(self) -> None:
        self.running = False
        """Stays true if an exception ends the pass, since autograd then tells nobody."""
        self.has_nested = False
        self._outermost: int | None = None
        while self._prehooks:
            self._prehooks.pop().remove()

    def is_in_this_pass(self) -> bool:
        return self._outermost == _current_pass()

    def notice(self, *_: object) -> None:
        if self._outermost == _current_pass():
            return
        host = _hosting_node()
        if not self.running or (host is None and self._outermost is not None):
            self._on_begin()
            self.running = True
        if host is None:
            self._outermost = _current_pass()
            torch.autograd.Variable._execution_engine.queue_callback(self._end)
            return
        self.has_nested = True
        if self._outermost is None and not self._prehooks:
            # A callback queued now would run at the end of the inner pass. The nodes that follow
            # its host run in the outermost one.
            following = (node for node, _ in host.next_functions if node is not None)
            self._prehooks = [node.register_prehook(self.notice) for node in following]

    def _end(self) -> None:
        self.reset()
        self._on_end()


def _hosting_node() -> Any:
    """The outermost custom Function whose `backward` is on this thread's stack, or None.

    Autograd itself shows that a pass is nested only as it ends. Waiting for that would keep a whole
    gradient after every pass that the hooks did not see, such as a gradient penalty's.
    """
    host = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == _FUNCTION_SOURCE:
            candidate = frame.f_locals.get("self")
            host = candidate if isinstance(candidate, BackwardCFunction) else host
        frame = frame.f_back
    return host


class ShardedGradient(Tensor):
    """What `.grad` holds between a backward pass and the step. It refuses any use of its values.

    With None there, clip_grad_norm_ and GradScaler would find nothing to do, and say nothing.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise HpcshardError(
            "this gradient was sent to the other ranks and freed during backward, so "
            "clip_grad_norm_, GradScaler and other code cannot use .grad. To clip, pass "
            "clip_norm= to shard; opt.step() returns .grad_norm. To scale a float16 loss, pass "
            "loss_scale='dynamic' and call opt.backward(loss). Clear gradients only after the step"
            f"{framework_advice()}"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of shape {tuple(self.shape)}>"


def _placeholders_for(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each takes one element of memory: a NaN, for code that goes around the dispatcher."""

    @functools.cache  # Thousands of parameters may have one shape.
    def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        nan = torch.full((), math.nan, dtype=dtype, device=device).expand(shape)
        return Tensor._make_subclass(ShardedGradient, nan)

    return [placeholder(p.shape, p.dtype, p.device) for p in parameters]
