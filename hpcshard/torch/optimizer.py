"""`shard`, and the optimizer that it turns a torch optimizer into."""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import non_negative
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine, StepResult
from hpcshard.sharding.state import Stateful
from hpcshard.sharding.tuning import make_engine
from hpcshard.torch.arrays import on_current_stream, wait_for_torch
from hpcshard.torch.buffers import buffer_facts
from hpcshard.torch.frameworks import framework_advice
from hpcshard.torch.grad_hooks import DISCARDED, GradHooks
from hpcshard.torch.local_training import LocalTrainingCheck
from hpcshard.torch.malloc import return_free_memory, tunes_malloc
from hpcshard.torch.model_state import ModelState
from hpcshard.torch.module_state import ModuleState
from hpcshard.torch.optimizer_state import OptimizerState
from hpcshard.torch.param_groups import (
    Member,
    checked_optimizers,
    groups_of,
    members_of,
    rules_of,
    settings_of,
)
from hpcshard.torch.schedulers import SchedulerState
from hpcshard.torch.state_dicts import StateDicts
from hpcshard.torch.validation import UsageChecks, check_mesh, checked_module


def shard(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    mesh: Mesh | None = None,
    *,
    per_tensor: type | Collection[type] = (),
    **options: Any,
) -> "TorchOptimizer":
    """Split a torch optimizer's state, and the gradients of `model`, over the ranks. Collective.

    The optimizer is converted in place and returned, so that its schedulers and hooks go on
    working. Every rank starts from the first one's weights and buffers.

    Args:
        model: The plain module, on its final device and in its final dtype.
        optimizer: One that holds parameters of `model` and needs no closure, or a list of such,
            for which one new optimizer is returned. Any state that they have is taken over.
        mesh: The ranks that share the work. By default, all of them.
        per_tensor: Classes of optimizers from outside torch.optim that update each tensor
            without regard to the others. The state of any other such is kept whole on every rank.
        options: Those of ShardedOptimizer, such as `clip_norm`, except for `ties`, `groups` and
            `frozen`, which torch's objects already say. And `overlap=True`, with which the
            weights' allgather runs into the next forward pass.
    """
    mesh = default_mesh() if mesh is None else mesh
    comms = comms_of(mesh)
    comms.check_same_collective("hpcshard.torch.shard()")
    with comms.world.failing_together():
        module, optimizers = checked_module(model), checked_optimizers(optimizer)
        members = members_of(optimizers, module.parameters, per_tensor)
        if isinstance(optimizer, Optimizer) and members[0].whole:
            _require_free_names(optimizer)
        settings = settings_of(members, module.parameters, options)
        check_mesh(comms, module.device)
        tunes_malloc()  # A bad value is refused before anything changes.
    comms.world.require_same("the model's buffers", buffer_facts(module.buffers.read()))
    replicated = [m.kind.__name__ for m in members if m.whole and m.whole.replicated]
    comms.world.require_same("per_tensor", {"the list of other optimizers": replicated})

    checks = UsageChecks(module, groups_of(members), settings, comms)
    engine = make_engine(module.arrays(), settings, comms)
    state = StateDicts(members, module.parameters, engine)
    state.take_over()
    engine.device.synchronize()  # The old weights are about to be freed.
    GradHooks.release(module.parameters)
    module.adopt(engine.views({name: name for name in module.parameters}))
    if module.device.type == "cuda":
        torch.cuda.empty_cache()  # CuPy cannot use the memory that the old weights leave there.
    return_free_memory()
    for name in dict.fromkeys(replicated) if comms.replicas.size > 1 else ():
        comms.world.warn(
            f"{name} may couple its tensors, as a global norm does, so every rank runs it whole "
            f"and keeps all its state. If it treats each tensor alone, pass per_tensor={name}"
        )

    sharded = _converted(members[0]) if isinstance(optimizer, Optimizer) else _joined(members)
    sharded._set_up_sharding(mesh, engine, module, members, checks, state)
    return sharded


def _require_free_names(optimizer: Optimizer) -> None:
    added = {"mesh", "_engine", *dir(TorchOptimizer)} - {*dir(Optimizer), "__annotations__"}
    if taken := sorted(added.intersection(dir(optimizer))):
        raise HpcshardError(
            f"{type(optimizer).__name__} has a {taken[0]!r} of its own, which a sharded optimizer "
            "has too. Pass it in a list, as shard(model, [optimizer]), to get a separate object"
        )


def _converted(member: Member) -> "TorchOptimizer":
    """One that runs its own step keeps its own methods too, such as `train` and `eval`."""
    kind: Any = member.kind
    member.optimizer.__class__ = _sharded_class(kind) if member.whole else TorchOptimizer
    return cast(TorchOptimizer, member.optimizer)


@functools.cache
def _sharded_class(kind: type[Optimizer]) -> type[Optimizer]:
    """A subclass with TorchOptimizer's methods. As a second base, that would change the layout of
    some classes' objects, or come between them and their `super()`."""
    methods = {key: value for key, value in vars(TorchOptimizer).items() if key != "__doc__"}
    return types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(methods))


def _joined(members: Sequence[Member]) -> "TorchOptimizer":
    """A new optimizer with all their groups, and the defaults that all have."""
    first, *others = optimizers = [member.optimizer for member in members]
    joined = Optimizer([{"params": []}], {})
    joined.param_groups = groups_of(members)
    joined.defaults = {
        key: value
        for key, value in first.defaults.items()
        if all(key in o.defaults for o in others)
    }
    joined.__class__ = TorchOptimizer
    for optimizer in optimizers:
        methods = ("step", "state_dict", "load_state_dict", "add_param_group")
        vars(optimizer).update(dict.fromkeys(methods, _refuse_member))
    return cast(TorchOptimizer, joined)


@functools.cache
def default_mesh() -> Mesh:
    """One for all optimizers: a rank that waits in a step serves only its own mesh's others."""
    return Mesh()


class TorchOptimizer(Optimizer):
    """What `shard` returns. Each `backward()` is one microbatch, and `step` applies their mean."""

    # Private names are mangled, since these methods also go into subclasses of the user's own.

    def _set_up_sharding(
        self,
        mesh: Mesh,
        engine: Engine,
        module: ModuleState,
        members: Sequence[Member],
        checks: UsageChecks,
        state: StateDicts,
    ) -> None:
        self.mesh, self._engine, self.__module, self.__members = mesh, engine, module, members
        self.__joined = [member.optimizer for member in members if member.optimizer is not self]
        """Those that `shard` was given in a list."""
        frozen = set(engine.settings.frozen)
        self.__trained = {name: p for name, p in module.parameters.items() if name not in frozen}
        self.__checks, self.__state = checks, state
        on_stream = functools.partial(on_current_stream, engine.device)
        stats = ModelState({"": module}, engine, on_stream, watch=True).stats.get("")
        self.__hooks = hooks = GradHooks(
            self.__trained, engine, checks.check_backward, module.guard, stats
        )
        self.__entries = OptimizerState(self, members, module.parameters, engine)
        self.__schedulers = schedulers = SchedulerState(self, members, engine.comms.world.warn)
        self.__local_training = LocalTrainingCheck(module.parameters, frozen, engine.comms.replicas)
        engine.save_checks.insert(0, self.__local_training.check)  # It knows the cause best.

        def dump() -> dict[str, Any]:
            module.check()
            return schedulers.dump()

        engine.stateful["torch"] = Stateful(dump, schedulers.restore, schedulers.schedule)
        engine.on_discard.append(hooks.drop_gradients)
        for number, member in enumerate(members):
            if member.whole:
                member.whole.register(engine, f"optimizer{number}")
        if engine.device.kind == "cuda":
            engine.framework_waits.append(functools.partial(wait_for_torch, engine.device))
        if module.guard:
            engine.framework_waits.append(module.guard.release_all)

        self._patch_step_function()  # Adds torch's profiling and step hooks.
        if vars(self).pop("step", None):  # A scheduler has wrapped the serial step.
            self.step = types.MethodType(_step_for_schedulers, self)  # type: ignore[method-assign]

    @property
    def loss_scale(self) -> float:
        """The factor that this step's losses must carry. `backward` applies it."""
        self.__checks.knows_scale = True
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
        hooks = self.__hooks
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
        if self.__hooks.in_block:
            raise HpcshardError("`with opt.microbatch()` blocks cannot be nested")
        with self.__hooks.microbatch(non_negative("weight", weight), several_passes=True):
            yield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the weighted mean over all microbatches of all ranks. Collective.

        Args:
            closure: Called first. Its result is returned, in place of the step's usual one.
        """
        step: Callable[..., Any] = self.__step
        for optimizer in self.__joined:  # Their own hooks and schedulers see this step as theirs.
            vars(optimizer)["_opt_called"] = True
            step = functools.partial(Optimizer.profile_hook_step(step), optimizer)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.__local_training.is_in_step = True
        try:
            result = step()
        finally:
            self.__local_training.is_in_step = False
        return result if closure is None else loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`: needless after a step, and refused between a microbatch and its step.

        Args:
            set_to_none: As in torch, but a parameter with no gradient is left alone either way.
        """
        if self.__hooks.has_microbatches and not self.__hooks.in_block:
            raise HpcshardError(DISCARDED)
        self.__checks.expects_zeros = not set_to_none
        Optimizer.zero_grad(self, set_to_none)

    def digest(self) -> str:
        """A hex digest of the parameters that does not depend on the rank count. Collective."""
        with on_current_stream(self._engine.device):
            digest = self._engine.digest()
        with self._engine.comms.world.failing_together():
            self.__module.check()
        return digest

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Take this rank's share of a serial or DDP optimizer's state. Call it on every rank.

        Args:
            state_dict: From a torch optimizer of the same kind, with the same groups, or from
                `full_state_dict`. If `shard` was given a list, a list of them.
        """
        given = [state_dict] if isinstance(state_dict, Mapping) else list(state_dict)
        if len(given) != len(self.__members) or not all(isinstance(g, Mapping) for g in given):
            raise HpcshardError(
                f"pass one state_dict for each of the {len(self.__members)} optimizers that shard "
                "was given, in a list if there are several"
            )
        with on_current_stream(self._engine.device), self.__entries.withdrawn():
            self.__state.load(given)
        if self.__joined:
            self.param_groups = groups_of(self.__members)

    def full_state_dict(self) -> Any:
        """What the plain optimizer's `load_state_dict` takes, on every rank's CPU. Collective.

        If `shard` was given a list, so is this one. With half-precision weights, the key "masters"
        has their float32 values by name.
        """
        self._engine.comms.check_same_collective("opt.full_state_dict()")
        with on_current_stream(self._engine.device), self.__entries.withdrawn():
            state_dicts = self.__state.gather()
        return state_dicts if self.__joined else state_dicts[0]

    def state_dict(self) -> NoReturn:
        raise HpcshardError(
            "each rank holds only a part of this optimizer's state, so it has no state_dict and "
            "cannot be copied or pickled. Save with hpcshard.Run or hpcshard.save(dir, opt), which "
            "include the model and the schedulers. opt.full_state_dict() gathers it for plain "
            f"PyTorch{framework_advice()}"
        )

    __getstate__ = state_dict

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise HpcshardError(
            "a sharded optimizer's parameters are fixed. Add the group before shard, or shard a "
            "new optimizer for the same model"
        )

    def __step(self, *_: Optimizer) -> StepResult:
        engine, hooks = self._engine, self.__hooks
        hooks.prepare_step()
        try:
            self.__entries.apply_edits()
            self.__schedulers.before_step()
            rules = rules_of(self.__members)
            self.__checks.check_step(groups_of(self.__members), rules)
        except HpcshardError as error:
            hooks.refuse(error)
        updates = engine.counters.updates
        try:
            with on_current_stream(self._engine.device), self.__entries.stepping():
                result = engine.step(rules)
        except HpcshardError:
            engine.discard_step()
            raise
        finally:
            hooks.forget_step()
            self.__checks.knows_scale = False
        # So that autograd refuses stale graphs.
        torch.autograd.graph.increment_version(self.__trained.values())
        if self.__module.guard:
            self.__module.guard.check_step(skipped=result.skipped)
        if not result.skipped:
            self.__checks.warn_of_missed_updates(updates, engine.counters.updates)
        self.__local_training.after_step()
        return result


def _step_for_schedulers(optimizer: TorchOptimizer, *args: Any, **kwargs: Any) -> Any:
    """Leaves the marks by which a scheduler checks that the optimizer steps before it does."""
    vars(optimizer)["_opt_called"] = True
    return type(optimizer).step(optimizer, *args, **kwargs)


def _refuse_member(*_: Any, **__: Any) -> NoReturn:
    raise HpcshardError(
        "this optimizer is now a part of the one that shard returned. Call that one in its place"
    )


vars(_step_for_schedulers)["_wrapped_by_lr_sched"] = True
vars(_refuse_member)["_wrapped_by_lr_sched"] = True
