"""A torch optimizer's state as values that a checkpoint can hold, and back, exactly.

Tensors become NumPy arrays. Where that would lose something, a value becomes a dict with the key
`VALUE`, and hints beside it.
"""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcshard.core import values
from hpcshard.core.dtypes import DTYPES
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import VALUE, with_arrays
from hpcshard.torch.arrays import as_array, as_tensor

_COUNTERS = ("step", "mu_product")  # Torch keeps these on the CPU.
_FACTORIES = {kind.__name__: kind for kind in (dict, list, int, float)}
_SEQUENCES = {"set": set, "size": torch.Size}


class StateCodec:
    """For state on `device`. Each of `references`, such as a parameter, is stored as its name."""

    def __init__(self, device: torch.device, references: Mapping[str, object]) -> None:
        self._device, self._references = device, references
        self._names = {id(value): name for name, value in references.items()}
        self.seen: list[tuple[str, Tensor]] | None = None
        """If a list, `plain` adds each tensor that it meets, and where."""

    def plain(self, where: str, value: Any, key: object = None) -> Any:
        """Arrays may be views of the tensors. `key` is that of `value` in its dict."""
        kind = type(value)
        if id(value) in self._names:
            return _hinted("reference", self._names[id(value)])
        if kind is int and value in self._names:  # As in a dict that is keyed by id(parameter).
            return _hinted("address", self._names[value])
        if value is None or kind in (bool, int, float, str) or isinstance(value, np.generic):
            return value
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            if self.seen is not None:
                self.seen.append((where, value))
            return self._plain_tensor(value.detach(), key)
        if kind in (dict, OrderedDict, defaultdict):
            return self._plain_dict(where, value)
        if kind in (list, tuple, deque, *_SEQUENCES.values()):
            items = [self.plain(f"{where}[{at}]", item) for at, item in enumerate(value)]
            if kind is deque:
                return _hinted("deque", items, maxlen=value.maxlen)
            return kind(items) if kind in (list, tuple) else _hinted(kind.__name__.lower(), items)
        if kind is np.ndarray:
            return _hinted("numpy", value)
        if kind in (torch.dtype, torch.device):
            return _hinted(kind.__name__, str(value).removeprefix("torch."))
        if kind is torch.Generator:
            return _hinted("generator", as_array(value.get_state()), cpu=value.device.type == "cpu")
        if kind is random.Random:
            return _hinted("random", value.getstate())
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return _hinted("pcg64", value.bit_generator.state)
        raise HpcshardError(
            f"{where} is a {kind.__name__}, which a checkpoint cannot hold. An optimizer's state "
            "must be made of dense tensors, numbers, strings, lists and dicts"
        )

    def revived(self, value: Any, key: object = None) -> Any:
        """The inverse of `plain`, in memory of its own."""
        if isinstance(value, np.ndarray):
            return as_tensor(value).to(self._device_for(value, key), copy=True)
        if isinstance(value, list | tuple):
            return type(value)(map(self.revived, value))
        if not isinstance(value, dict):
            return value
        if VALUE not in value:
            return {key: self.revived(item, key) for key, item in value.items()}
        inner, device = value[VALUE], torch.device("cpu") if value.get("cpu") else self._device
        match value["kind"]:
            case "reference" if inner in self._references:
                return self._references[inner]
            case "address" if inner in self._references:
                return id(self._references[inner])
            case "tensor":
                ordered = as_tensor(inner).permute(value["order"])
                tensor = ordered.to(device, copy=True, memory_format=torch.contiguous_format)
                return tensor.permute(np.argsort(value["order"]).tolist())
            case "dict" | "OrderedDict" | "defaultdict" as kind:
                items = {self.revived(k): self.revived(item, k) for k, item in inner}
                if kind == "defaultdict":
                    return defaultdict(_FACTORIES.get(value["factory"]), items)
                return items if kind == "dict" else OrderedDict(items)
            case "deque":
                return deque(self.revived(inner), value["maxlen"])
            case "set" | "size" as kind:
                return _SEQUENCES[kind](self.revived(inner))
            case "numpy":
                return inner.copy()
            case "dtype":
                return getattr(torch, inner)
            case "device":
                return torch.device("cpu") if inner == "cpu" else self._device
            case "generator":
                return torch.Generator(device).set_state(as_tensor(inner))
            case "random":
                (generator := random.Random()).setstate(inner)
                return generator
            case "pcg64":
                (bits := np.random.PCG64()).state = inner
                return np.random.Generator(bits)
        raise HpcshardError(f"the optimizer's saved state has a {value['kind']} that fits nothing")

    def _plain_tensor(self, tensor: Tensor, key: object) -> Any:
        """Strides and device are kept, since a product's bits can depend on them."""
        array = as_array(tensor.cpu())
        is_usual = tensor.device == self._device_for(array, key)
        if is_usual and tensor.is_contiguous():
            return array
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        return _hinted("tensor", array, order=order, cpu=tensor.device != self._device)

    def _plain_dict(self, where: str, value: dict[Any, Any]) -> Any:
        def inside(key: object) -> str:
            return f"{where}[{self._names.get(id(key), key)!r}]"

        if type(value) is dict and all(type(key) is str and key != VALUE for key in value):
            return {key: self.plain(inside(key), item, key) for key, item in value.items()}
        factory = getattr(value, "default_factory", None)
        if factory not in (None, *_FACTORIES.values()):
            self.plain(f"the default of {where}", factory)
        items = [
            (self.plain(f"a key of {where}", key), self.plain(inside(key), item, key))
            for key, item in value.items()
        ]
        return _hinted(type(value).__name__, items, factory=factory and factory.__name__)

    def _device_for(self, array: Any, key: object) -> torch.device:
        is_counter = isinstance(key, str) and key in _COUNTERS and not array.ndim
        return torch.device("cpu") if is_counter else self._device


def require_own_memory(
    state: Iterable[tuple[str, Tensor]], weights: Mapping[str, Tensor], *, is_new: bool
) -> None:
    """Raise if a tensor of the state views a weight or other state, as no copy of it would.

    Unless the state `is_new`, views of what has never been changed in place are harmless.
    """
    named = [(f"the weight {name!r}", weight) for name, weight in weights.items()]
    storages = {weight.untyped_storage().data_ptr() for weight in weights.values()}
    named += [
        (where, tensor)
        for where, tensor in state
        if is_new or tensor._version or tensor.untyped_storage().data_ptr() in storages
    ]
    extents = sorted((*_extent(t), where) for where, t in named if t.numel())
    for (device, _, end, where), (other_device, start, _, other) in pairwise(extents):
        if device == other_device and start < end:
            raise HpcshardError(
                f"{where} and {other} share their memory, which sharding and checkpoints would "
                "part. Have the optimizer take such views inside its step, or keep clones"
            )


def _extent(tensor: Tensor) -> tuple[str, int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return str(tensor.device), start, start + (last + 1) * tensor.element_size()


def widened(plain: Any) -> Any:
    """State that was made beside half-precision weights, for use with their float32 masters."""
    halves = DTYPES["bfloat16"], DTYPES["float16"]
    return with_arrays(plain, lambda a: a.astype(np.float32) if a.dtype in halves else a)


def fingerprint(plain: Any) -> str:
    """Equal for equal values."""
    return values.fingerprint("the optimizer's state", plain).hash


def _hinted(kind: str, value: Any, **hints: Any) -> dict[str, Any]:
    return {VALUE: value, "kind": kind, **hints}
