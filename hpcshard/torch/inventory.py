"""A module's parameters and buffers under their `state_dict` names, and what may not change."""

from collections.abc import Mapping
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.torch.arrays import TRAINABLE, as_array, as_tensor

_COMPILED_PREFIX = "_orig_mod."
# By name, so that torch.distributed need not be imported. Subclasses count.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}
_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TABLES_OF, _VALUES_OF = attrgetter("_modules", "_parameters"), methodcaller("values")
_DTYPE_OF = attrgetter("dtype")


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        _check_modules(model)
        self._model = model
        self.parameters: dict[str, nn.Parameter] = {}
        self.aliases: dict[str, str] = {}
        """Each further name of a shared parameter or buffer, with its first."""
        self.unsaved: list[str] = []
        """Entries of the state_dict that are neither parameters nor buffers."""
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        """By owner and attribute, since a module may assign a buffer anew."""
        self._take_stock()
        self.device = _check_parameters(self.parameters)
        self._adopted: list[tuple[object, ...]] = []
        self._modules: list[nn.Module] = []
        self._members: list[Tensor] = []
        self._outline: list[object] | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: as_array(parameter) for name, parameter in self.parameters.items()}

    def adopt(self, views: Mapping[str, Array]) -> None:
        """Make each parameter a view of the flat buffers, which are in C order."""
        for module in self._model.modules():
            if _is_channels_last(module):
                module.register_forward_pre_hook(_channels_last_input)
        for name, parameter in self.parameters.items():
            parameter.data = as_tensor(views[name])
        self._members = list(self._model.parameters())
        self._adopted = [_placement(parameter) for parameter in self._members]
        self._take_outline()

    def check(self) -> None:
        """Raise unless the model still computes with the weights that are trained."""
        if self._outline == self._present_outline():
            return
        if self._adopted == [_placement(parameter) for parameter in self._model.parameters()]:
            self._take_outline()  # A module was wrapped, say, or one without weights replaced.
            return
        known, present = set(self._adopted), dict(self._model.named_parameters())
        changed = [name for name, found in present.items() if _placement(found) not in known]
        what = f"{listed(changed, 3)} moved or changed" if changed else "parameters were removed"
        raise HpcshardError(
            f"{what} after sharding, so the model no longer holds the weights that are trained. "
            "Call .to(), .half(), load_state_dict(assign=True) and the like, and add or share "
            "layers, before sharding. A weight belongs to the latest optimizer sharded with it"
        )

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.buffer(name) for name in self._buffers}

    def buffer(self, name: str) -> Tensor:
        buffer: Tensor = getattr(*self._buffers[name])
        return buffer

    def set_buffer(self, name: str, values: Tensor) -> None:
        buffer = self.buffer(name)
        if can_take(buffer, values):
            buffer.data.copy_(values)
        else:
            buffer.data = values.to(buffer.device, copy=True)

    def _take_outline(self) -> None:
        self._modules = list(self._model.modules())
        self._outline = self._present_outline()

    def _present_outline(self) -> list[object]:
        """Changes whenever a placement does. Walking the model takes ten times as long."""
        tables = chain.from_iterable(map(_TABLES_OF, self._modules))
        return [
            *map(id, chain.from_iterable(map(_VALUES_OF, tables))),
            *map(Tensor.data_ptr, self._members),
            *map(_DTYPE_OF, self._members),
            *chain.from_iterable(map(Tensor.size, self._members)),
        ]

    def _take_stock(self) -> None:
        parameters = {id(p): (name, p) for name, p in self._model.named_parameters()}
        owners = {
            id(buffer): (module, key)
            for module in self._model.modules()
            for key, buffer in module.named_buffers(recurse=False)
        }
        names: dict[int, str] = {}
        for key, value in self._model.state_dict(keep_vars=True).items():
            name = key.replace(_COMPILED_PREFIX, "")
            if id(value) not in parameters and id(value) not in owners:
                self.unsaved.append(name)
            elif names.setdefault(id(value), name) != name:
                self.aliases[name] = names[id(value)]
            elif id(value) in owners:
                self._buffers[name] = owners[id(value)]
        self.parameters = {names.get(key, name): p for key, (name, p) in parameters.items()}


def can_take(buffer: Tensor, values: Tensor) -> bool:
    """Whether the values can be copied into the buffer's own memory."""
    is_alike = buffer.shape == values.shape and buffer.dtype == values.dtype
    return is_alike and 0 not in buffer.stride()


def _placement(parameter: Tensor) -> tuple[object, ...]:
    return id(parameter), parameter.data_ptr(), parameter.dtype, parameter.shape


def _is_channels_last(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, _CONVOLUTIONS) else None
    return weight is not None and weight.stride(1) == 1 and max(weight.stride()[2:]) > 1


def _channels_last_input(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A convolution runs channels-last if its weight or its input is. The weight no longer is."""
    if arguments and arguments[0].ndim == len(module.kernel_size) + 2:
        first, *others = arguments
        return (first.to(memory_format=_CHANNELS_LAST[first.ndim]), *others)
    return arguments


def _check_modules(model: nn.Module) -> None:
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


def _check_parameters(parameters: Mapping[str, nn.Parameter]) -> torch.device:
    """The one device that all are on."""
    devices: dict[torch.device, str] = {}
    addresses: dict[int, str] = {}
    for name, parameter in parameters.items():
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
    return next(iter(devices), torch.device("cpu"))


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
