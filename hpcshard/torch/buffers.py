"""A model's buffers by name, and the message that gives every replica those of the first."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcshard.device.interface import Device, round_up
from hpcshard.sharding.engine import Engine
from hpcshard.torch.arrays import as_tensor
from hpcshard.torch.tensor_parts import Form, assembled, is_dense, is_supported, parts_of

COMPILED_PREFIX = "_orig_mod."
_MESSAGE_BYTES = 1 << 26  # Bounds the memory of the flat copy, and keeps MPI's counts small.
_ALIGNMENT = 16  # The size of the widest dtype.
_BUFFERS_OF, _CHILDREN_OF = attrgetter("_buffers"), attrgetter("_modules")

Buffers = Mapping[str, Tensor | None]
_Key = tuple[str, int]
"""A buffer's name, and the number of one of its parts."""


class BufferTable:
    """A model's buffers, which may come, go and change. A later wrapper changes no name.

    `saved_names` has each tensor's names in the model's state_dict, by its id.
    """

    def __init__(self, model: nn.Module, saved_names: Mapping[int, list[str]]) -> None:
        self._model = model
        self._prefixes: dict[nn.Module, list[str]] = {}
        self._owners: dict[str, nn.Module] = {}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._walk()
        self._renamed: dict[str, str | None] = {}
        """By path, where a state_dict hook gives a buffer another name, or drops it."""
        for path, _, _, buffer in self._slots(persistent=True):
            names = saved_names.get(id(buffer), [])
            if buffer is not None and path not in names:
                self._renamed[path] = names[0] if names else None
        self.aliases: dict[str, str] = {}
        """As of the last `read`: each further name of a shared buffer, with its first."""
        self.read()

    def read(self, *, persistent: bool = True) -> dict[str, Tensor | None]:
        """Each under its first name."""
        if self._children != self._current_children():
            self._walk()
        buffers: dict[str, Tensor | None] = {}
        names: dict[int, str] = {}
        aliases = {}
        for path, module, key, buffer in self._slots(persistent=persistent):
            if (name := self._renamed.get(path, path)) is None:
                continue
            self._places[name] = module, key
            if buffer is None or names.setdefault(id(buffer), name) == name:
                buffers[name] = buffer
            else:
                aliases[name] = names[id(buffer)]
        self.aliases = aliases if persistent else self.aliases
        return buffers

    def has_place_for(self, name: str) -> bool:
        return name in self._places or _prefix_of(name) in self._owners

    def get(self, name: str) -> Tensor | None:
        module, key = self._place_of(name)
        return module._buffers[key] if key in module._buffers else None  # noqa: SIM401 (scripts)

    def set(self, name: str, values: Tensor | None) -> None:
        """In place if they fit. Otherwise the buffer takes their memory, so give it a copy."""
        buffer = self.get(name)
        if buffer is not None and values is not None and is_dense(buffer) and is_dense(values):
            if can_take(buffer, values):
                buffer.data.copy_(values)
            else:
                buffer.data = values.to(buffer.device)
        elif buffer is not values:
            self.assign(name, values)

    def replace(self, name: str, values: Tensor | None) -> None:
        """As `set`, but the buffer's memory, which may be the script's data, is left alone."""
        buffer = self.get(name)
        if buffer is None or values is None or not (is_dense(buffer) and is_dense(values)):
            self.set(name, values)
        elif buffer.dtype != values.dtype or not buffer.equal(values := values.to(buffer.device)):
            self.assign(name, values)

    def assign(self, name: str, values: Tensor | None) -> None:
        """Make this very tensor the buffer."""
        for twin in (name, *(alias for alias, first in self.aliases.items() if first == name)):
            module, key = self._place_of(twin)
            vars(module).pop(key, None)  # It may have been a plain attribute so far.
            module._buffers[key] = values

    def device_for(self, name: str) -> torch.device:
        """That of the buffer or, if it is None now, that of the weights."""
        found = chain([self.get(name)], self._model.parameters())
        return next((tensor.device for tensor in found if tensor is not None), torch.device("cpu"))

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        prefix = _prefix_of(name)
        return self._places.get(name) or (self._owners[prefix], name.removeprefix(prefix))

    def _walk(self) -> None:
        known, self._prefixes = self._prefixes, {}
        self._paths: list[tuple[str, nn.Module]] = []
        for path, module in self._model.named_modules(remove_duplicate=False):
            prefixes = self._prefixes.setdefault(module, [])
            earlier = known.get(module, [])[len(prefixes) :]
            prefix = earlier[0] if earlier else f"{path}.".lstrip(".").replace(COMPILED_PREFIX, "")
            prefixes.append(prefix)
            self._paths.append((prefix, module))
        self._owners = dict(self._paths)  # A module comes after its wrapper.
        self._modules = [module for _, module in self._paths]
        self._children = self._current_children()

    def _current_children(self) -> list[int]:
        tables = filter(None, map(_CHILDREN_OF, self._prefixes))
        return [*map(id, chain.from_iterable(map(methodcaller("values"), tables)))]

    def _slots(self, *, persistent: bool) -> Iterator[tuple[str, nn.Module, str, Tensor | None]]:
        """Every step looks, so modules that have none cost no Python."""
        for prefix, module in compress(self._paths, map(_BUFFERS_OF, self._modules)):
            for key, buffer in module._buffers.items():
                if (key not in module._non_persistent_buffers_set) == persistent:
                    yield prefix + key, module, key, buffer


def _prefix_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def can_take(buffer: Tensor, values: Tensor) -> bool:
    """Whether dense values can be copied into a dense buffer's own memory."""
    is_alike = buffer.shape == values.shape and buffer.dtype == values.dtype
    return is_alike and 0 not in buffer.stride() and not (buffer.is_conj() or buffer.is_neg())


class _TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Forms = dict[str, tuple[Form, tuple[_TensorMeta, ...]]]
"""Buffers without their values."""


def split(buffers: Buffers) -> tuple[Forms, dict[_Key, Tensor]]:
    """The forms and dense parts of those that are supported."""
    forms: Forms = {}
    dense: dict[_Key, Tensor] = {}
    for name, buffer in buffers.items():
        if buffer is None or is_supported(buffer):
            form, parts = parts_of(buffer)
            forms[name] = form, tuple(_TensorMeta(tuple(p.shape), p.dtype) for p in parts)
            dense |= {(name, number): part for number, part in enumerate(parts)}
    return forms, dense


def buffer_facts(buffers: Buffers) -> dict[str, object]:
    """What all replicas must start with."""
    present = {name: buffer for name, buffer in buffers.items() if buffer is not None}
    return {f"buffer {name!r}": (b.dtype, tuple(b.shape)) for name, b in present.items()}


class _Message:
    """Some dense tensors in one flat array."""

    def __init__(self, metas: Mapping[_Key, _TensorMeta], device: Device) -> None:
        sizes = [round_up(meta.nbytes, _ALIGNMENT) for meta in metas.values()]
        self.flat = device.zeros(sum(sizes) or _ALIGNMENT, np.dtype(np.uint8))
        data, start = as_tensor(self.flat), 0
        self.places: dict[_Key, Tensor] = {}
        for (key, meta), size in zip(metas.items(), sizes, strict=True):
            self.places[key] = data[start : start + meta.nbytes].view(meta.dtype).view(meta.shape)
            start += size


class BufferBroadcast:
    """Sends the first replica's buffers, whose `forms` all replicas know, to the others."""

    def __init__(self, forms: Forms, engine: Engine) -> None:
        self.forms, self._transport = forms, engine.transport
        self._replicas, self._device = engine.comms.replicas, engine.device
        self._batches = list(_batches(forms))
        self._kept: _Message | None = None

    def share(self, buffers: Buffers, parts: Mapping[_Key, Tensor]) -> Buffers:
        """Fills those that fit in place, and returns the others' new values. Collective.

        `parts` are those of this rank's `buffers`.
        """
        is_first, loose = self._replicas.rank == 0, dict[_Key, Tensor]()
        for batch in self._batches:
            message = self._kept or _Message(batch, self._device)
            if len(self._batches) == 1 and message.flat.size <= _MESSAGE_BYTES:
                self._kept = message
            if is_first:
                _copy_all([(place, parts[key]) for key, place in message.places.items()])
            for start in range(0, message.flat.size, _MESSAGE_BYTES):
                piece = message.flat[start : start + _MESSAGE_BYTES]
                self._transport.broadcast(self._replicas, piece)
            if not is_first:
                loose |= self._unpack(message, buffers)
        device = torch.device(self._device.name)
        return {
            name: assembled(form, [loose[name, n] for n in range(len(metas))], device)
            for name, (form, metas) in self.forms.items()
            if not is_first and (not metas or (name, 0) in loose)
        }

    def _unpack(self, message: _Message, buffers: Buffers) -> dict[_Key, Tensor]:
        pairs, loose = [], {}
        for key, place in message.places.items():
            buffer, is_whole = buffers.get(key[0]), self.forms[key[0]][0]["kind"] == "dense"
            if is_whole and buffer is not None and is_dense(buffer) and can_take(buffer, place):
                pairs.append((buffer.data, place))
            else:
                loose[key] = place
        _copy_all(pairs)
        return loose


def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Torch copies a list of tensors in one launch only if they have one dtype."""
    for dtype in {target.dtype for target, _ in pairs}:
        targets, sources = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
        torch._foreach_copy_(targets, sources)


def _batches(forms: Forms) -> Iterator[dict[_Key, _TensorMeta]]:
    """Each fits one message, or else is one tensor."""
    batch: dict[_Key, _TensorMeta] = {}
    size = 0
    for name, (_, metas) in forms.items():
        for number, meta in enumerate(metas):
            room = round_up(meta.nbytes, _ALIGNMENT)
            if batch and size + room > _MESSAGE_BYTES:
                yield batch
                batch, size = {}, 0
            batch[name, number] = meta
            size += room
    if batch:
        yield batch
