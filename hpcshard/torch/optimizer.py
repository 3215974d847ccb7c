"""`shard`, and the optimizer that it turns a torch optimizer into."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any, NoReturn, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.runtime import require_calls_from_any_thread
from hpcshard.core.checks import listed, non_negative
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine, StepResult
from hpcshard.sharding.rules import Rule
from hpcshard.sharding.state import Stateful
from hpcshard.sharding.tuning import make_engine
from hpcshard.torch.arrays import on_current_stream, wait_for_torch
from hpcshard.torch.buffers import BufferSharer, attach_buffers
from hpcshard.torch.cautions import Cautions
from hpcshard.torch.groups import kind_of, rules_of, settings_of, take_state
from hpcshard.torch.handover import DISCARDED, Handover
from hpcshard.torch.heap import return_free_memory
from hpcshard.torch.inventory import Inventory
from hpcshard.torch.schedulers import ScheduleKeeper
from hpcshard.torch.terms import Terms


def shard(
    model: nn.Module, optimizer: Optimizer, mesh: Mesh | None = None, **options: Any
) -> "TorchOptimizer":
    """Split a torch AdamW, Adam or SGD, and the gradients of `model`, over the ranks. Collective.

    The optimizer is converted in place and returned, so that its schedulers and hooks go on
    working. Every rank starts from the first one's weights and buffers. `options` are those of
    ShardedOptimizer, except for `ties`, `groups` and `frozen`, which torch's objects already say.
    """
    mesh = default_mesh() if mesh is None else mesh
    comms = comms_of(mesh)
    comms.check_same_collective("hpcshard.torch.shard()")
    with comms.world.failing_together():
        if isinstance(optimizer, TorchOptimizer):
            raise HpcshardError("this optimizer is sharded already. Call shard once for each")
        inventory, kind = Inventory(model), kind_of(optimizer)
        settings = settings_of(kind, optimizer.param_groups, inventory.parameters, options)
        _check_mesh(comms, inventory.device)
        _check_threads(comms, inventory.device)
    kinds = {f"buffer {n!r}": (b.dtype, tuple(b.shape)) for n, b in inventory.buffers().items()}
    comms.world.require_same("the model's buffers", kinds)
    if inventory.unsaved:
        comms.world.warn(
            f"{listed(inventory.unsaved)} of the model's state_dict are neither parameters nor "
            "buffers, so they are not synchronized or saved. Keep them in run.extra"
        )

    cautions = Cautions(model, comms.world.warn)
    engine = make_engine(inventory.arrays(), settings, comms)
    with comms.world.failing_together():
        if any(optimizer.state.values()):
            take_state(optimizer.state, inventory.parameters, engine)
    updates = engine.counters.updates.tolist()
    comms.world.require_same("the optimizer's state", {"the list of step counts": updates})
    engine.device.synchronize()  # The old weights are about to be freed.
    Handover.release(inventory.parameters)
    inventory.adopt(engine.params)
    optimizer.state.clear()
    if inventory.device.type == "cuda":
        torch.cuda.empty_cache()  # CuPy cannot use the memory that the old weights leave there.
    return_free_memory()

    optimizer.__class__ = TorchOptimizer
    sharded = cast(TorchOptimizer, optimizer)
    sharded._set_up(mesh, engine, inventory, kind, cautions)
    return sharded


@functools.cache
def default_mesh() -> Mesh:
    """One for all optimizers: a rank that waits in a step serves only its own mesh's others."""
    return Mesh()


class TorchOptimizer(Optimizer):
    """What `shard` returns. Each `backward()` is one microbatch, and `step` applies their mean."""

    def _set_up(
        self, mesh: Mesh, engine: Engine, inventory: Inventory, kind: type[Rule], cautions: Cautions
    ) -> None:
        self.mesh, self._cautions = mesh, cautions
        self._engine, self._inventory, self._kind = engine, inventory, kind
        self._terms = Terms(inventory, self.param_groups, engine.settings)
        self._handover = Handover(self._terms.trained, engine, self._terms.check_backward)
        self._schedule = ScheduleKeeper(self, engine.comms.world.warn)
        engine.stateful["torch"] = _stateful(inventory, self._schedule, self._handover, cautions)
        engine.aliases.update(inventory.aliases)
        if engine.device.kind == "cuda":
            engine.framework_waits.append(functools.partial(wait_for_torch, engine.device))
        attach_buffers(inventory, engine)
        self._buffers = BufferSharer(inventory, engine)
        self._buffers.share()

        self._patch_step_function()  # Adds torch's profiling and step hooks.
        if vars(self).pop("step", None):  # A scheduler has wrapped the serial step.
            self.step = MethodType(_step_for_schedulers, self)  # type: ignore[method-assign]

    @property
    def loss_scale(self) -> float:
        """The factor that this step's losses must carry. `backward` applies it."""
        self._terms.knows_scale = True
        return self._engine.counters.loss_scale

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, skipped ones and those before a `load` included."""
        return self._engine.steps_taken

    def backward(
        self, loss: Tensor, *, weight: SupportsFloat | None = None, **options: Any
    ) -> None:
        """`loss.backward(**options)`, with the microbatch's weight, loss scaling and logging.

        `loss` is the microbatch's mean, and `weight` what it is a mean over: tokens, say.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise HpcshardError("opt.backward needs a tensor of one element, the microbatch's mean")
        handover = self._handover
        if handover.in_block and weight is not None:
            raise HpcshardError("inside `with opt.microbatch(weight=...)`, give the weight there")
        with contextlib.ExitStack() as stack:
            if not handover.in_block:
                checked = 1.0 if weight is None else non_negative("weight", weight)
                stack.enter_context(handover.microbatch(checked, several_passes=False))
            handover.add_loss(loss)
            scale = self.loss_scale
            scaled = loss if scale == 1 else loss * scale
            scaled.backward(**options)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def microbatch(self, *, weight: SupportsFloat = 1.0) -> Iterator[None]:
        """Count the sum of all backward passes in this block as one microbatch.

        Their gradients stay in `.grad` until it ends, which takes the memory of a full gradient.
        """
        if self._handover.in_block:
            raise HpcshardError("`with opt.microbatch()` blocks cannot be nested")
        with self._handover.microbatch(non_negative("weight", weight), several_passes=True):
            yield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the weighted mean over all microbatches of all ranks. Collective.

        Returns what ShardedOptimizer.step does or, given a closure, what that returns.
        """
        if closure is None:
            return self._step()
        with torch.enable_grad():
            loss = closure()
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """A step uses up its gradients, so this is harmless after one, and refused before."""
        if self._handover.has_microbatches and not self._handover.in_block:
            raise HpcshardError(DISCARDED)
        self._cautions.expects_zeros = not set_to_none
        super().zero_grad(set_to_none)

    def digest(self) -> str:
        """A hex digest of the parameters that does not depend on the rank count. Collective."""
        with on_current_stream(self._engine.device):
            digest = self._engine.digest()
        with self._engine.comms.world.failing_together():
            self._inventory.check()
        return digest

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a serial or DDP optimizer's state. Call it on every rank."""
        groups = self.param_groups
        try:
            if any(
                ("betas" in group) != ("betas" in groups[0]) for group in state_dict["param_groups"]
            ):
                raise HpcshardError("this state_dict belongs to another kind of optimizer")
            super().load_state_dict(state_dict)
            rules_of(self._kind, self.param_groups)
            with on_current_stream(self._engine.device):
                take_state(self.state, self._inventory.parameters, self._engine)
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
        engine, handover = self._engine, self._handover
        handover.prepare_step()
        try:
            self._schedule.before_step()
            rules = rules_of(self._kind, self.param_groups)
            self._terms.check_step(self.param_groups, rules)
        except HpcshardError as error:
            handover.refuse(error)
        updates = engine.counters.updates
        try:
            with on_current_stream(self._engine.device):
                result = engine.step(rules)
        except HpcshardError:
            engine.discard_step()
            raise
        finally:
            handover.forget_step()
            self._terms.knows_scale = False
        _mark_changed(self._terms.trained.values())
        self._buffers.share()
        if result.step == 1:  # Now, rather than hours later at the first save.
            self._cautions.check_buffers()
        if not result.skipped:
            self._cautions.check_updates(updates, engine.counters.updates)
        return result


def _mark_changed(parameters: Iterable[Tensor]) -> None:
    """So that autograd refuses stale graphs. Torch 2.4 takes only one tensor at a time."""
    for some in parameters if torch.__version__ < "2.5" else [parameters]:
        torch.autograd.graph.increment_version(some)


def _step_for_schedulers(optimizer: TorchOptimizer, *args: Any, **kwargs: Any) -> Any:
    """Leaves the marks by which a scheduler checks that the optimizer steps before it does."""
    vars(optimizer)["_opt_called"] = True
    return TorchOptimizer.step(optimizer, *args, **kwargs)


vars(_step_for_schedulers)["_wrapped_by_lr_sched"] = True


def _stateful(
    inventory: Inventory, schedule: ScheduleKeeper, handover: Handover, cautions: Cautions
) -> Stateful:
    def dump() -> dict[str, Any]:
        inventory.check()
        cautions.check_buffers()
        return schedule.dump()

    def restore(saved: dict[str, Any]) -> None:
        schedule.restore(saved)
        handover.forget_step()

    return Stateful(dump, restore)


def _check_mesh(comms: ProcessGroups, device: torch.device) -> None:
    if comms.grid.pipeline > 1:
        raise HpcshardError(
            f"shard keeps the whole model on every rank, but the mesh has {comms.grid.pipeline} "
            "pipeline stages. Use hpcshard.Pipeline with hpcshard.torch.layer"
        )
    if comms.device is not None and comms.device.name != str(device):
        raise HpcshardError(
            f"the model is on {device}, but this rank's device is {comms.device.name}. "
            "Make the mesh, then call model.to(device), then shard"
        )
    if device.type == "cuda" and device.index != (current := torch.cuda.current_device()):
        raise HpcshardError(
            f"the model is on {device}, but this thread's current GPU is cuda:{current}. "
            f"Call torch.cuda.set_device({device.index}) before shard"
        )


def _check_threads(comms: ProcessGroups, device: torch.device) -> None:
    has_own_thread = device.type == "cuda" and torch.autograd.is_multithreading_enabled()
    if has_own_thread and comms.replicas.size > 1:
        require_calls_from_any_thread(
            "gradients are sent from autograd's own thread, unless "
            "torch.autograd.set_multithreading_enabled(False) comes before shard"
        )
