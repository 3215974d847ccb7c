"""What the adapter refuses or warns of: at `shard`, and in what a script does afterwards."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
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
from hpcshard.torch.tensor_parts import is_supported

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
    for name, parameter in state.parameters.items():
        _check_parameter(name, parameter)
        devices.setdefault(parameter.device, name)
    if len(devices) > 1:
        places = ", ".join(f"{name!r} is on {device}" for device, name in devices.items())
        raise HpcshardError(f"a rank's parameters must be on one device, but {places}")
    _check_own_memory(state.parameters)
    check_buffers(state.buffers.read())
    return state


def _check_own_memory(parameters: Mapping[str, nn.Parameter]) -> None:
    """Sharding gives each parameter memory of its own, which only frozen ones would not notice."""
    extents = sorted((*_extent(p), name) for name, p in parameters.items() if p.numel())
    earlier: list[tuple[int, int, str]] = []
    for start, end, name in extents:
        earlier = [other for other in earlier if other[1] > start]
        for other_start, _, twin in earlier:
            pair = parameters[twin], parameters[name]
            matters = other_start == start or any(p.requires_grad for p in pair)
            if matters and np.shares_memory(_addresses_of(pair[0]), _addresses_of(pair[1])):
                raise HpcshardError(
                    f"parameters {twin!r} and {name!r} are different objects with the same memory, "
                    "or a part of it. Tie them by assigning one Parameter to both modules, take "
                    "the view inside forward(), or clone one"
                )
        earlier.append((start, end, name))


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _addresses_of(tensor: Tensor) -> HostArray:
    """An array that lies where the tensor does, on any device. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_buffers(buffers: Mapping[str, Tensor | None]) -> None:
    for name, buffer in buffers.items():
        if buffer is not None and not is_supported(buffer):
            raise HpcshardError(
                f"buffer {name!r} is a lazy, meta, nested or bit-packed tensor, or a subclass that "
                "wraps others, so it can be neither sent nor saved. Make it a plain tensor, or "
                "register it with persistent=False"
            )


def warn_of_loose_state(module: ModuleState, prefix: str, warn: Callable[[str], None]) -> None:
    if unsaved := [prefix + name for name in module.unsaved]:
        warn(
            f"{listed(unsaved)} of the model's state_dict are neither parameters nor "
            "buffers, so they are not synchronized or saved. Keep them in run.extra"
        )
    if views := [prefix + name for name in module.views]:
        warn(
            f"{listed(views, 3)} shared memory with a parameter, which sharding moves, and "
            "will no longer follow it. Take such views inside forward()"
        )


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
    """Refuses what may not change after `shard`, and warns of what differs from a serial run."""

    def __init__(
        self, module: ModuleState, groups: ParamGroups, settings: Settings, comms: ProcessGroups
    ) -> None:
        self._module, self._settings, self._warn = module, settings, comms.world.warn
        self._members = _members(groups)
        held, frozen = {key for keys in self._members for key in keys}, set(settings.frozen)
        self._frozen = {n: p for n, p in module.parameters.items() if n in frozen and id(p) in held}
        """Those that a serial optimizer would start to train if they were unfrozen."""
        self._warned_of_zeros = False
        self.expects_zeros = False
        """Whether the script last cleared the gradients with set_to_none=False."""
        self.knows_scale = False
        """Whether the script has asked for the loss scale in this step."""

    def check_backward(self) -> None:
        self._module.check()
        if self._settings.loss_scale != 1 and not self.knows_scale:
            raise HpcshardError(
                "loss_scale is set, but this loss was not scaled. Call opt.backward(loss) in "
                "place of loss.backward(), or multiply the loss by opt.loss_scale"
            )

    def check_step(self, groups: ParamGroups, rules: Sequence[Rule]) -> None:
        self._module.check()
        if names := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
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

    def warn_of_missed_updates(self, before: HostArray, after: HostArray) -> None:
        """Takes each parameter's count of updates, around a step that was not skipped."""
        if self.expects_zeros and not self._warned_of_zeros and before[before == after].any():
            self._warned_of_zeros = True
            self._warn(
                "parameters without a gradient in a step are left alone, as after zero_grad(). "
                "With set_to_none=False, serial PyTorch would go on applying momentum and decay"
            )


def _members(groups: ParamGroups) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
