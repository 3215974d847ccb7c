"""Keeps a model's buffers, such as BatchNorm's statistics, alike on all ranks, and saved."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcshard.core.dtypes import HostArray
from hpcshard.device.interface import Device
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import round_up
from hpcshard.sharding.state import Stateful
from hpcshard.torch.arrays import as_array, as_tensor, on_current_stream
from hpcshard.torch.inventory import Inventory, can_take

_MESSAGE_BYTES = 1 << 26  # Bounds the memory of the flat copy, and keeps MPI's counts small.
_ALIGNMENT = 16  # The size of the widest dtype.


def attach_buffers(inventory: Inventory, engine: Engine) -> None:
    def dump(name: str) -> HostArray:
        array: HostArray = as_array(inventory.buffer(name).cpu())
        return array

    def restore(name: str, array: HostArray) -> None:
        inventory.set_buffer(name, as_tensor(array))

    for name in inventory.buffers():
        engine.buffers[name] = Stateful(partial(dump, name), partial(restore, name))


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Message:
    """Some buffers in one flat array. Its first byte says whether they no longer fit it."""

    def __init__(self, forms: Mapping[str, _Form], device: Device) -> None:
        sizes = [round_up(form.nbytes, _ALIGNMENT) for form in forms.values()]
        self.flat = device.zeros(_ALIGNMENT + sum(sizes), np.dtype(np.uint8))
        data, start = as_tensor(self.flat), _ALIGNMENT
        self.is_outdated = data[0]
        # Torch copies a list of tensors in one launch only if they have one dtype.
        self._places: dict[torch.dtype, dict[str, Tensor]] = {}
        for (name, form), size in zip(forms.items(), sizes, strict=True):
            place = data[start : start + form.nbytes].view(form.dtype).view(form.shape)
            self._places.setdefault(form.dtype, {})[name] = place
            start += size

    def pack(self, buffers: Mapping[str, Tensor]) -> None:
        for places in self._places.values():
            torch._foreach_copy_([*places.values()], [buffers[name].data for name in places])

    def unpack(self, buffers: Mapping[str, Tensor], inventory: Inventory) -> None:
        for places in self._places.values():
            targets, sources = [], []
            for name, place in places.items():
                if can_take(buffers[name], place):
                    targets.append(buffers[name].data)
                    sources.append(place)
                else:
                    inventory.set_buffer(name, place)
            if targets:
                torch._foreach_copy_(targets, sources)


class BufferSharer:
    """Gives every replica the buffers of the first, which has a microbatch in every step.

    All replicas must start with the same shapes and dtypes. These travel only when they change.
    """

    def __init__(self, inventory: Inventory, engine: Engine) -> None:
        self._inventory, self._transport = inventory, engine.transport
        self._replicas, self._device = engine.comms.replicas, engine.device
        self._expect(_forms_of(inventory.buffers()))

    def share(self) -> None:
        """Collective."""
        if self._replicas.size == 1 or not self._forms:
            return
        buffers = self._inventory.buffers()
        with on_current_stream(self._device):
            if not self._send(buffers):
                self._expect(self._replicas.broadcast(_forms_of(buffers)))
                self._send(buffers)
            self._device.synchronize()  # As the weights are, they are complete for any stream.

    def _expect(self, forms: dict[str, _Form]) -> None:
        self._forms, self._batches = forms, list(_batches(forms))
        self._outline = list(forms.values())
        self._kept: _Message | None = None

    def _send(self, buffers: Mapping[str, Tensor]) -> bool:
        """Returns False, on every replica, if the first one's buffers have changed their forms."""
        is_first = self._replicas.rank == 0
        has_changed = is_first and self._outline != [(b.shape, b.dtype) for b in buffers.values()]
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
                message.unpack(buffers, self._inventory)
        return True


def _forms_of(buffers: Mapping[str, Tensor]) -> dict[str, _Form]:
    return {name: _Form(tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()}


def _batches(forms: Mapping[str, _Form]) -> Iterator[dict[str, _Form]]:
    """Each fits one message, or else is one buffer."""
    batch: dict[str, _Form] = {}
    size = _ALIGNMENT
    for name, form in forms.items():
        room = round_up(form.nbytes, _ALIGNMENT)
        if batch and size + room > _MESSAGE_BYTES:
            yield batch
            batch, size = {}, _ALIGNMENT
        batch[name] = form
        size += room
    yield batch
