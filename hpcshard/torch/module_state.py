"""A module's parameters, buffers and extra state under their `state_dict` names."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import encode, with_arrays
from hpcshard.sharding.overlap import WaitingViews
from hpcshard.torch.arrays import as_array, as_tensor
from hpcshard.torch.buffers import COMPILED_PREFIX, BufferTable
from hpcshard.torch.plain_state import StateCodec
from hpcshard.torch.tensor_parts import is_dense
from hpcshard.torch.weight_guard import WeightGuard

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TABLES_OF, _VALUES_OF = attrgetter("_modules", "_parameters"), methodcaller("values")
_DTYPE_OF = attrgetter("dtype")
_EXTRA_STATE = "_extra_state"


class ModuleState:
    """A module's parameters and buffers by name. It notices if parameters move after `adopt`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        names: defaultdict[int, list[str]] = defaultdict(list)
        entries = model.state_dict(keep_vars=True)
        for key, value in entries.items():
            names[id(value)].append(key.replace(COMPILED_PREFIX, ""))
        self.parameters = {names.get(id(p), [path])[0]: p for path, p in model.named_parameters()}
        self.aliases = {
            alias: name for name, p in self.parameters.items() for alias in names[id(p)][1:]
        }
        """Each further name of a shared parameter, with its first."""
        places = {id(p): (m, key) for m in model.modules() for key, p in m._parameters.items()}
        self.places = {name: places[id(p)] for name, p in self.parameters.items()}
        """Each parameter's module, and its attribute there."""
        self.buffers = BufferTable(model, names)
        self.with_extra_state = {
            f"{path}.{_EXTRA_STATE}".lstrip(".").replace(COMPILED_PREFIX, ""): module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        for tensor in chain(model.parameters(), model.buffers()):
            names.pop(id(tensor), None)
        self.unsaved = [n for n in chain(*names.values()) if not n.endswith(_EXTRA_STATE)]
        """The other entries of the state_dict."""
        self.views = list(_views_of_parameters(model))
        """The attributes that share a parameter's memory, until `adopt`."""
        self.device = next((p.device for p in self.parameters.values()), torch.device("cpu"))
        self._adopted: set[tuple[object, ...]] = set()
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
        self.device = next((p.device for p in self._members), self.device)
        self._adopted = {_placement(parameter) for parameter in self._members}
        self._store_fingerprint()

    def check(self) -> None:
        """Raise unless the model still computes with the weights that are trained."""
        if self._fingerprint == self._current_fingerprint():
            return
        if self._adopted == {_placement(parameter) for parameter in self.model.parameters()}:
            self._store_fingerprint()  # A module was wrapped, say, or a weight pruned.
            return
        known, present = self._adopted, dict(self.model.named_parameters())
        changed = [name for name, found in present.items() if _placement(found) not in known]
        what = f"{listed(changed, 3)} moved or changed" if changed else "parameters were removed"
        raise HpcshardError(
            f"{what} after sharding, so the model no longer holds the weights that are trained. "
            "Call .to(), .half(), weight_norm, load_state_dict(assign=True) and the like, and add "
            "or share layers, before sharding. Call prune.remove after the last save. A weight "
            "belongs to the latest optimizer sharded with it"
        )

    def reparametrized(self) -> dict[str, tuple[str, str]]:
        """The parameters that have left their attribute: how, and the name that they have now."""
        found: dict[str, tuple[str, str]] = {}
        for name, (owner, key) in self.places.items():
            parameter = self.parameters[name]
            if key not in owner._parameters:
                how = "pruned" if f"{key}_mask" in owner._buffers else "parametrized"
                for path, other in owner.named_parameters():
                    if other is parameter:
                        found[name] = how, name[: name.rfind(".") + 1] + path
        return found

    def extra_states(self) -> dict[str, Any]:
        """Copies, as plain values, of those that a checkpoint can hold and bring back."""
        states = {}
        for name, module in self.with_extra_state.items():
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                with contextlib.suppress(HpcshardError):
                    plain = StateCodec(self.device, {}).plain(name, module.get_extra_state())
                    encode(name, plain, lambda _: "")
                    states[name] = with_arrays(plain, np.copy)
        return states

    def set_extra_state(self, name: str, plain: Any) -> None:
        self.with_extra_state[name].set_extra_state(StateCodec(self.device, {}).revived(plain))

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


def _views_of_parameters(model: nn.Module) -> Iterator[str]:
    taken = {_storage_of(parameter) for parameter in model.parameters()} - {None}
    for prefix, module in model.named_modules():
        # Such a hook, spectral_norm's for one, sets the module's attributes anew.
        attributes = {} if module._forward_pre_hooks else vars(module)
        for key, value in (*attributes.items(), *module._buffers.items()):
            held = value.values() if type(value) is dict else value
            items = held if type(value) in (dict, list, tuple) and key[:1] != "_" else [value]
            if any(type(item) is Tensor and _storage_of(item) in taken for item in items):
                yield f"{prefix}.{key}".lstrip(".")


def _storage_of(tensor: Tensor) -> int | None:
    has_one = is_dense(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_one else None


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
