"""What the adapter refuses or warns of: at `shard`, and in what a script does afterwards."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.runtime import require_calls_from_any_thread
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.rules import Rule, moments_of, update_rule_of
from hpcshard.sharding.settings import Settings
from hpcshard.torch.arrays import TRAINABLE
from hpcshard.torch.module_state import ModuleState
from hpcshard.torch.param_groups import ParamGroups

# By name, so that torch.distributed need not be imported. Subclasses count.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def checked_module(model: nn.Module) -> ModuleState:
    """The model's state, if hpcshard can train it."""
    if not isinstance(model, nn.Module):
        raise HpcshardError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        where = f"module {name!r}" if name else "the model"
        if wrappers := _WRAPPERS.intersection(kind.__name__ for kind in type(module).__mro__):
            raise HpcshardError(
                f"{where} is a {wrappers.pop()}. hpcshard takes the place of DDP and FSDP, and "
                "both would reduce the gradients. Pass the plain module"
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise HpcshardError(
                f"{where} is a SyncBatchNorm, which needs all ranks in every forward pass. "
                "Use BatchNorm, whose statistics are synchronized at each step, or GroupNorm"
            )
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and module.sparse and module.weight.requires_grad:
            raise HpcshardError(f"{where} makes sparse gradients. Build it with sparse=False")
        if is_embedding and module.max_norm is not None:
            raise HpcshardError(
                f"{where} has a max_norm, so its forward pass would change the weights "
                "differently on each rank. Normalize its output instead"
            )
    state = ModuleState(model)
    devices: dict[torch.device, str] = {}
    addresses: dict[int, str] = {}
    for name, parameter in state.parameters.items():
        _check_parameter(name, parameter)
        devices.setdefault(parameter.device, name)
        if parameter.numel() and (twin := addresses.setdefault(parameter.data_ptr(), name)) != name:
            raise HpcshardError(
                f"parameters {twin!r} and {name!r} are different objects with the same memory. "
                "Tie them by assigning one Parameter to both modules, or clone one"
            )
    if len(devices) > 1:
        places = ", ".join(f"{name!r} is on {device}" for device, name in devices.items())
        raise HpcshardError(f"a rank's parameters must be on one device, but {places}")
    return state


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter):
        raise HpcshardError(f"parameter {name!r} is lazy. Run one forward pass before sharding")
    if type(parameter.data) is not Tensor or parameter.layout != torch.strided:
        raise HpcshardError(
            f"parameter {name!r} is a {type(parameter).__name__} with layout {parameter.layout}, "
            "but must be a plain dense tensor. Do not distribute, quantize or sparsify the model"
        )
    if parameter.device.type not in ("cpu", "cuda"):
        raise HpcshardError(
            f"parameter {name!r} is on {parameter.device}. Move the model to the CPU or to CUDA"
        )
    if parameter.dtype not in TRAINABLE:
        raise HpcshardError(
            f"parameter {name!r} has dtype {parameter.dtype}. Convert it to one of "
            f"{listed(TRAINABLE)}, or make it a buffer"
        )


def check_mesh(comms: ProcessGroups, device: torch.device) -> None:
    """Raise unless `shard` can train a model that is on `device` over these ranks."""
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
    has_own_thread = device.type == "cuda" and torch.autograd.is_multithreading_enabled()
    if has_own_thread and comms.replicas.size > 1:
        require_calls_from_any_thread(
            "gradients are sent from autograd's own thread, unless "
            "torch.autograd.set_multithreading_enabled(False) comes before shard"
        )


class UsageChecks:
    """Refuses what may not change after `shard`, and warns of what differs from a serial run.

    Make it while the parameters still have their own memory.
    """

    def __init__(
        self, module: ModuleState, groups: ParamGroups, settings: Settings, comms: ProcessGroups
    ) -> None:
        self._module, self._settings, self._warn = module, settings, comms.world.warn
        self._members = _members(groups)
        held, frozen = {key for keys in self._members for key in keys}, set(settings.frozen)
        self._frozen = {n: p for n, p in module.parameters.items() if n in frozen and id(p) in held}
        """Those that a serial optimizer would start to train if they were unfrozen."""
        self._buffers = set(_saved_buffers(module.model))
        self._warned_of_buffers: set[str] = set()
        self._warned_of_zeros = False
        self.expects_zeros = False
        """Whether the script last cleared the gradients with set_to_none=False."""
        self.knows_scale = False
        """Whether the script has asked for the loss scale in this step."""
        if module.unsaved:
            self._warn(
                f"{listed(module.unsaved)} of the model's state_dict are neither parameters nor "
                "buffers, so they are not synchronized or saved. Keep them in run.extra"
            )
        if views := list(_views_of_parameters(module.model)):
            self._warn(
                f"{listed(views, 3)} shared memory with a parameter, which sharding moves, and "
                "will no longer follow it. Take such views inside forward()"
            )

    def check_backward(self) -> None:
        self._module.check()
        if self._settings.loss_scale != 1 and not self.knows_scale:
            raise HpcshardError(
                "loss_scale is set, but this loss was not scaled. Call opt.backward(loss) in "
                "place of loss.backward(), or multiply the loss by opt.loss_scale"
            )

    def check_step(self, groups: ParamGroups, rules: Sequence[Rule]) -> None:
        self._module.check()
        if names := [name for name, p in self._frozen.items() if p.requires_grad]:
            raise HpcshardError(
                f"{listed(names, 3)} had requires_grad=False at sharding, and so got no optimizer "
                "state. To unfreeze weights later, freeze them after shard instead of before"
            )
        if _members(groups) != self._members:
            raise HpcshardError(
                "the optimizer's groups hold other parameters than at sharding. "
                "Shard a new optimizer for the same model instead"
            )
        for rule, first in zip(rules, self._settings.rules, strict=True):
            if update_rule_of(rule) is not update_rule_of(first):
                raise HpcshardError(
                    "amsgrad was switched after sharding, but decides which state there is. "
                    "Shard a new optimizer for the same model instead"
                )
        if moments_of(rules).get("sgd") and not self._settings.moments["sgd"]:
            raise HpcshardError(
                "SGD had momentum=0 at sharding, and so got no momentum buffer. Give it a "
                "momentum, or make the scheduler that sets one before shard"
            )

    def warn_of_new_buffers(self) -> None:
        now = _saved_buffers(self._module.model)
        changed = [name for kind, name in now.items() if kind not in self._buffers]
        if changed := [name for name in changed if name not in self._warned_of_buffers]:
            self._warned_of_buffers.update(changed)
            self._warn(
                f"buffers {listed(changed, 3)} appeared or changed shape or dtype after sharding, "
                "so a resume cannot restore them. Give them their final form before shard, "
                "or register them with persistent=False"
            )

    def warn_of_missed_updates(self, before: HostArray, after: HostArray) -> None:
        """Takes each parameter's count of updates, around a step that was not skipped."""
        if self.expects_zeros and not self._warned_of_zeros and before[before == after].any():
            self._warned_of_zeros = True
            self._warn(
                "parameters without a gradient in a step are left alone, as after zero_grad(). "
                "With set_to_none=False, serial PyTorch would go on applying momentum and decay"
            )


def _saved_buffers(model: nn.Module) -> dict[tuple[object, ...], str]:
    """The name of each, by its place, shape and dtype. A later wrapper changes only names."""
    return {
        (id(module), key, buffer.shape, buffer.dtype): f"{prefix}.{key}".lstrip(".")
        for prefix, module in model.named_modules()
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set
    }


def _views_of_parameters(model: nn.Module) -> Iterator[str]:
    taken = {p.untyped_storage().data_ptr() for p in model.parameters() if p.numel()}
    for prefix, module in model.named_modules():
        # Such a hook, spectral_norm's for one, sets the module's attributes anew.
        attributes = {} if module._forward_pre_hooks else vars(module)
        for key, value in (*attributes.items(), *module._buffers.items()):
            is_plain = type(value) is Tensor and value.layout == torch.strided
            if is_plain and value.untyped_storage().data_ptr() in taken:
                yield f"{prefix}.{key}".lstrip(".")


def _members(groups: ParamGroups) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
