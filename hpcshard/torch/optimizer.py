"""`shard`, and the optimizer that it turns a torch optimizer into."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NoReturn, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import non_negative
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine, StepResult
from hpcshard.sharding.rules import Rule
from hpcshard.sharding.state import Stateful
from hpcshard.sharding.tuning import make_engine
from hpcshard.torch.arrays import on_current_stream, wait_for_torch
from hpcshard.torch.grad_hooks import DISCARDED, GradHooks
from hpcshard.torch.malloc import return_free_memory, tunes_malloc
from hpcshard.torch.module_state import BufferBroadcast, ModuleState
from hpcshard.torch.param_groups import kind_of, rules_of, settings_of, take_state
from hpcshard.torch.schedulers import SchedulerState
from hpcshard.torch.validation import UsageChecks, check_mesh, checked_module


def shard(
    model: nn.Module, optimizer: Optimizer, mesh: Mesh | None = None, **options: Any
) -> "TorchOptimizer":
    """Split a torch AdamW, Adam or SGD, and the gradients of `model`, over the ranks. Collective.

    The optimizer is converted in place and returned, so that its schedulers and hooks go on
    working. Every rank starts from the first one's weights and buffers.

    Args:
        model: The plain module, on its final device and in its final dtype.
        optimizer: One that holds parameters of `model`. Any state that it has is taken over.
        mesh: The ranks that share the work. By default, all of them.
        options: Those of ShardedOptimizer, such as `clip_norm`, except for `ties`, `groups` and
            `frozen`, which torch's objects already say. And `overlap=True`, with which the
            weights' allgather runs into the next forward pass.
    """
    mesh = default_mesh() if mesh is None else mesh
    comms = comms_of(mesh)
    comms.check_same_collective("hpcshard.torch.shard()")
    with comms.world.failing_together():
        if isinstance(optimizer, TorchOptimizer):
            raise HpcshardError("this optimizer is sharded already. Call shard once for each")
        module, kind = checked_module(model), kind_of(optimizer)
        settings = settings_of(kind, optimizer.param_groups, module.parameters, options)
        check_mesh(comms, module.device)
        tunes_malloc()  # A bad value is refused before anything changes.
    kinds = {f"buffer {n!r}": (b.dtype, tuple(b.shape)) for n, b in module.buffers().items()}
    comms.world.require_same("the model's buffers", kinds)

    checks = UsageChecks(module, optimizer.param_groups, settings, comms)
    engine = make_engine(module.arrays(), settings, comms)
    with comms.world.failing_together():
        if any(optimizer.state.values()):
            take_state(optimizer.state, module.parameters, engine)
    updates = engine.counters.updates.tolist()
    comms.world.require_same("the optimizer's state", {"the list of step counts": updates})
    engine.device.synchronize()  # The old weights are about to be freed.
    GradHooks.release(module.parameters)
    module.adopt(engine.views({name: name for name in module.parameters}))
    optimizer.state.clear()
    if module.device.type == "cuda":
        torch.cuda.empty_cache()  # CuPy cannot use the memory that the old weights leave there.
    return_free_memory()

    optimizer.__class__ = TorchOptimizer
    sharded = cast(TorchOptimizer, optimizer)
    sharded._set_up(mesh, engine, module, kind, checks)
    return sharded


@functools.cache
def default_mesh() -> Mesh:
    """One for all optimizers: a rank that waits in a step serves only its own mesh's others."""
    return Mesh()


class TorchOptimizer(Optimizer):
    """What `shard` returns. Each `backward()` is one microbatch, and `step` applies their mean."""

    def _set_up(
        self, mesh: Mesh, engine: Engine, module: ModuleState, kind: type[Rule], checks: UsageChecks
    ) -> None:
        self.mesh, self._engine, self._module, self._kind = mesh, engine, module, kind
        frozen = set(engine.settings.frozen)
        self._trained = {name: p for name, p in module.parameters.items() if name not in frozen}
        self._checks = checks
        self._hooks = hooks = GradHooks(self._trained, engine, checks.check_backward, module.guard)
        self._schedulers = schedulers = SchedulerState(self, engine.comms.world.warn)

        def dump() -> dict[str, Any]:
            module.check()
            checks.warn_of_new_buffers()
            return schedulers.dump()

        def restore(saved: dict[str, Any]) -> None:
            schedulers.restore(saved)
            hooks.forget_step()

        engine.stateful["torch"] = Stateful(dump, restore)
        engine.aliases.update(module.aliases)
        if engine.device.kind == "cuda":
            engine.framework_waits.append(functools.partial(wait_for_torch, engine.device))
        if module.guard:
            engine.framework_waits.append(module.guard.release_all)
        engine.buffers.update(module.stateful_buffers())
        self._buffers = BufferBroadcast(module, engine)
        self._buffers.share()

        self._patch_step_function()  # Adds torch's profiling and step hooks.
        if vars(self).pop("step", None):  # A scheduler has wrapped the serial step.
            self.step = MethodType(_step_for_schedulers, self)  # type: ignore[method-assign]

    @property
    def loss_scale(self) -> float:
        """The factor that this step's losses must carry. `backward` applies it."""
        self._checks.knows_scale = True
        return self._engine.counters.loss_scale

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, skipped ones and those before a `load` included."""
        return self._engine.steps_taken

    def backward(
        self, loss: Tensor, *, weight: SupportsFloat | None = None, **options: Any
    ) -> None:
        """`loss.backward(**options)`, with the microbatch's weight, loss scaling and logging.

        Args:
            loss: The microbatch's mean loss.
            weight: What it is a mean over, such as the number of tokens. 1 by default.
            options: Those of `Tensor.backward`, such as `inputs`.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise HpcshardError("opt.backward needs a tensor of one element, the microbatch's mean")
        hooks = self._hooks
        if hooks.in_block and weight is not None:
            raise HpcshardError("inside `with opt.microbatch(weight=...)`, give the weight there")
        checked = 1.0 if weight is None else non_negative("weight", weight)
        own = hooks.microbatch(checked, several_passes=False)
        with contextlib.nullcontext() if hooks.in_block else own:
            hooks.add_loss(loss)
            scale = self.loss_scale
            scaled = loss if scale == 1 else loss * scale
            scaled.backward(**options)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def microbatch(self, *, weight: SupportsFloat = 1.0) -> Iterator[None]:
        """Count the sum of all backward passes in this block as one microbatch.

        Their gradients stay in `.grad` until it ends, which takes the memory of a full gradient.

        Args:
            weight: What that sum is a mean over. With 0, the microbatch adds nothing.
        """
        if self._hooks.in_block:
            raise HpcshardError("`with opt.microbatch()` blocks cannot be nested")
        with self._hooks.microbatch(non_negative("weight", weight), several_passes=True):
            yield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the weighted mean over all microbatches of all ranks. Collective.

        Args:
            closure: Called first. Its result is returned, in place of the step's usual one.
        """
        if closure is None:
            return self._step()
        with torch.enable_grad():
            loss = closure()
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`: needless after a step, and refused between a microbatch and its step.

        Args:
            set_to_none: As in torch, but a parameter with no gradient is left alone either way.
        """
        if self._hooks.has_microbatches and not self._hooks.in_block:
            raise HpcshardError(DISCARDED)
        self._checks.expects_zeros = not set_to_none
        super().zero_grad(set_to_none)

    def digest(self) -> str:
        """A hex digest of the parameters that does not depend on the rank count. Collective."""
        with on_current_stream(self._engine.device):
            digest = self._engine.digest()
        with self._engine.comms.world.failing_together():
            self._module.check()
        return digest

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a serial or DDP optimizer's state. Call it on every rank.

        Args:
            state_dict: From a torch optimizer of the same kind, with the same groups.
        """
        groups = self.param_groups
        try:
            if any(
                ("betas" in group) != ("betas" in groups[0]) for group in state_dict["param_groups"]
            ):
                raise HpcshardError("this state_dict belongs to another kind of optimizer")
            super().load_state_dict(state_dict)
            rules_of(self._kind, self.param_groups)
            with on_current_stream(self._engine.device):
                take_state(self.state, self._module.parameters, self._engine)
        except HpcshardError:
            self.param_groups = groups
            raise
        finally:
            self.state.clear()

    def state_dict(self) -> NoReturn:
        raise HpcshardError(
            "each rank holds only a part of this optimizer's state, so it has no state_dict and "
            "cannot be copied or pickled. Save with hpcshard.Run or hpcshard.save(dir, opt), which "
            "include the model and the schedulers"
        )

    __getstate__ = state_dict

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise HpcshardError(
            "a sharded optimizer's parameters are fixed. Add the group before shard, or shard a "
            "new optimizer for the same model"
        )

    def _step(self) -> StepResult:
        engine, hooks = self._engine, self._hooks
        hooks.prepare_step()
        try:
            self._schedulers.before_step()
            rules = rules_of(self._kind, self.param_groups)
            self._checks.check_step(self.param_groups, rules)
        except HpcshardError as error:
            hooks.refuse(error)
        updates = engine.counters.updates
        try:
            with on_current_stream(self._engine.device):
                result = engine.step(rules)
        except HpcshardError:
            engine.discard_step()
            raise
        finally:
            hooks.forget_step()
            self._checks.knows_scale = False
        # So that autograd refuses stale graphs. Torch 2.4 takes only one tensor at a time.
        trained = self._trained.values()
        for some in trained if torch.__version__ < "2.5" else [trained]:
            torch.autograd.graph.increment_version(some)
        self._buffers.share()
        if self._module.guard:
            self._module.guard.check_step(skipped=result.skipped)
        if result.step == 1:  # Now, rather than hours later at the first save.
            self._checks.warn_of_new_buffers()
        if not result.skipped:
            self._checks.warn_of_missed_updates(updates, engine.counters.updates)
        return result


def _step_for_schedulers(optimizer: TorchOptimizer, *args: Any, **kwargs: Any) -> Any:
    """Leaves the marks by which a scheduler checks that the optimizer steps before it does."""
    vars(optimizer)["_opt_called"] = True
    return TorchOptimizer.step(optimizer, *args, **kwargs)


vars(_step_for_schedulers)["_wrapped_by_lr_sched"] = True
