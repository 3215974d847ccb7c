"""A module's parameters and buffers under their `state_dict` names, kept alike on all ranks."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device, round_up
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.overlap import WaitingViews
from hpcshard.sharding.state import Stateful
from hpcshard.torch.arrays import as_array, as_tensor, on_current_stream
from hpcshard.torch.weight_guard import WeightGuard

_COMPILED_PREFIX = "_orig_mod."
_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TABLES_OF, _VALUES_OF = attrgetter("_modules", "_parameters"), methodcaller("values")
_DTYPE_OF = attrgetter("dtype")
_MESSAGE_BYTES = 1 << 26  # Bounds the memory of the flat copy, and keeps MPI's counts small.
_ALIGNMENT = 16  # The size of the widest dtype.


class ModuleState:
    """A module's parameters and buffers by name. It notices if parameters move after `adopt`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.aliases: dict[str, str] = {}
        """Each further name of a shared parameter or buffer, with its first."""
        self.unsaved: list[str] = []
        """Entries of the state_dict that are neither parameters nor buffers."""
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        """By owner and attribute, since a module may assign a buffer anew."""
        self.parameters = self._read_state_dict()
        self.device = next((p.device for p in self.parameters.values()), torch.device("cpu"))
        self._adopted: list[tuple[object, ...]] = []
        self._modules: list[nn.Module] = []
        self._members: list[Tensor] = []
        self._fingerprint: list[object] | None = None
        self.guard: WeightGuard | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: as_array(parameter) for name, parameter in self.parameters.items()}

    def adopt(self, views: Mapping[str, Array], *, is_layer: bool = False) -> None:
        """Make each parameter a view of the flat buffers, which are in C order."""
        if isinstance(views, WaitingViews):
            self.guard = WeightGuard(self.parameters, views, None if is_layer else self.model)
            views = self.guard.views
        for module in self.model.modules():
            if _is_channels_last(module):
                module.register_forward_pre_hook(_channels_last_input)
        for name, parameter in self.parameters.items():
            parameter.data = as_tensor(views[name])
        self._members = list(self.model.parameters())
        self._adopted = [_placement(parameter) for parameter in self._members]
        self._store_fingerprint()

    def check(self) -> None:
        """Raise unless the model still computes with the weights that are trained."""
        if self._fingerprint == self._current_fingerprint():
            return
        if self._adopted == [_placement(parameter) for parameter in self.model.parameters()]:
            self._store_fingerprint()  # A module was wrapped, say, or one without weights replaced.
            return
        known, present = set(self._adopted), dict(self.model.named_parameters())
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
        if _can_take(buffer, values):
            buffer.data.copy_(values)
        else:
            buffer.data = values.to(buffer.device, copy=True)

    def stateful_buffers(self) -> dict[str, Stateful]:
        def dump(name: str) -> Array:
            return as_array(self.buffer(name).cpu())

        def restore(name: str, array: Array) -> None:
            self.set_buffer(name, as_tensor(array))

        return {n: Stateful(partial(dump, n), partial(restore, n)) for n in self._buffers}

    def _store_fingerprint(self) -> None:
        self._modules = list(self.model.modules())
        self._fingerprint = self._current_fingerprint()

    def _current_fingerprint(self) -> list[object]:
        """Changes whenever a placement does. Walking the model takes ten times as long."""
        tables = chain.from_iterable(map(_TABLES_OF, self._modules))
        with torch._C.DisableTorchFunctionSubclass():  # This is no use of a guarded weight.
            return [
                *map(id, chain.from_iterable(map(_VALUES_OF, tables))),
                *map(Tensor.data_ptr, self._members),
                *map(_DTYPE_OF, self._members),
                *chain.from_iterable(map(Tensor.size, self._members)),
            ]

    def _read_state_dict(self) -> dict[str, nn.Parameter]:
        """Fills the tables of names, and returns the parameters."""
        parameters = {id(p): (name, p) for name, p in self.model.named_parameters()}
        owners = {
            id(buffer): (module, key)
            for module in self.model.modules()
            for key, buffer in module.named_buffers(recurse=False)
        }
        names: dict[int, str] = {}
        for key, value in self.model.state_dict(keep_vars=True).items():
            name = key.replace(_COMPILED_PREFIX, "")
            if id(value) not in parameters and id(value) not in owners:
                self.unsaved.append(name)
            elif names.setdefault(id(value), name) != name:
                self.aliases[name] = names[id(value)]
            elif id(value) in owners:
                self._buffers[name] = owners[id(value)]
        return {names.get(key, name): p for key, (name, p) in parameters.items()}


def _can_take(buffer: Tensor, values: Tensor) -> bool:
    """Whether the values can be copied into the buffer's own memory."""
    is_alike = buffer.shape == values.shape and buffer.dtype == values.dtype
    return is_alike and 0 not in buffer.stride()


def _placement(parameter: Tensor) -> tuple[object, ...]:
    return id(parameter), parameter.data_ptr(), parameter.dtype, parameter.shape


def _is_channels_last(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, _CONVOLUTIONS) else None
    return weight is not None and weight.stride(1) == 1 and max(weight.stride()[2:]) > 1


def _channels_last_input(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A convolution runs channels-last if its weight or its input is. The weight no longer is.

    Pickled models refer to this hook by name.
    """
    if arguments and arguments[0].ndim == len(module.kernel_size) + 2:
        first, *others = arguments
        return (first.to(memory_format=_CHANNELS_LAST[first.ndim]), *others)
    return arguments


class _TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Message:
    """Some buffers in one flat array. Its first byte says whether they no longer fit it."""

    def __init__(self, metas: Mapping[str, _TensorMeta], device: Device) -> None:
        sizes = [round_up(meta.nbytes, _ALIGNMENT) for meta in metas.values()]
        self.flat = device.zeros(_ALIGNMENT + sum(sizes), np.dtype(np.uint8))
        data, start = as_tensor(self.flat), _ALIGNMENT
        self.is_outdated = data[0]
        # Torch copies a list of tensors in one launch only if they have one dtype.
        self._places: dict[torch.dtype, dict[str, Tensor]] = {}
        for (name, meta), size in zip(metas.items(), sizes, strict=True):
            place = data[start : start + meta.nbytes].view(meta.dtype).view(meta.shape)
            self._places.setdefault(meta.dtype, {})[name] = place
            start += size

    def pack(self, buffers: Mapping[str, Tensor]) -> None:
        for places in self._places.values():
            torch._foreach_copy_([*places.values()], [buffers[name].data for name in places])

    def unpack(self, buffers: Mapping[str, Tensor], module: ModuleState) -> None:
        for places in self._places.values():
            targets, sources = [], []
            for name, place in places.items():
                if _can_take(buffers[name], place):
                    targets.append(buffers[name].data)
                    sources.append(place)
                else:
                    module.set_buffer(name, place)
            if targets:
                torch._foreach_copy_(targets, sources)


class BufferBroadcast:
    """Gives every replica the buffers of the first, which has a microbatch in every step.

    All replicas must start with the same shapes and dtypes. These travel only when they change.
    """

    def __init__(self, module: ModuleState, engine: Engine) -> None:
        self._module, self._transport = module, engine.transport
        self._replicas, self._device = engine.comms.replicas, engine.device
        self._expect(_metas_of(module.buffers()))

    def share(self) -> None:
        """Collective."""
        if self._replicas.size == 1 or not self._expected:
            return
        buffers = self._module.buffers()
        with on_current_stream(self._device):
            if not self._send(buffers):
                self._expect(self._replicas.broadcast(_metas_of(buffers)))
                self._send(buffers)
            self._device.synchronize()  # As the weights are, they are complete for any stream.

    def _expect(self, metas: dict[str, _TensorMeta]) -> None:
        self._expected, self._batches = list(metas.values()), list(_batches(metas))
        self._kept: _Message | None = None

    def _send(self, buffers: Mapping[str, Tensor]) -> bool:
        """Returns False, on every replica, if the first one's buffers changed shape or dtype."""
        is_first = self._replicas.rank == 0
        has_changed = is_first and self._expected != [(b.shape, b.dtype) for b in buffers.values()]
        for batch in self._batches:
            message = self._kept or _Message(batch, self._device)
            if len(self._batches) == 1 and message.flat.size <= _MESSAGE_BYTES:
                self._kept = message
            if has_changed:
                message.is_outdated.fill_(1)
            elif is_first:
                message.pack(buffers)
            for start in range(0, message.flat.size, _MESSAGE_BYTES):
                self._transport.broadcast(
                    self._replicas, message.flat[start : start + _MESSAGE_BYTES]
                )
            if has_changed or (not is_first and message.is_outdated.item()):
                return False
            if not is_first:
                message.unpack(buffers, self._module)
        return True


def _metas_of(buffers: Mapping[str, Tensor]) -> dict[str, _TensorMeta]:
    return {
        name: _TensorMeta(tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()
    }


def _batches(metas: Mapping[str, _TensorMeta]) -> Iterator[dict[str, _TensorMeta]]:
    """Each fits one message, or else is one buffer."""
    batch: dict[str, _TensorMeta] = {}
    size = _ALIGNMENT
    for name, meta in metas.items():
        room = round_up(meta.nbytes, _ALIGNMENT)
        if batch and size + room > _MESSAGE_BYTES:
            yield batch
            batch, size = {}, _ALIGNMENT
        batch[name] = meta
        size += room
    yield batch
