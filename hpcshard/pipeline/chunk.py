"""A run of layers on one stage: building them, and passing one microbatch through them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array, Gradients
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device
from hpcshard.pipeline.blame import blamed
from hpcshard.pipeline.forms import normalized
from hpcshard.pipeline.layer import Activation, Context, Factory, Layer
from hpcshard.sharding.assignment import Microbatch, random_stream
from hpcshard.sharding.bucketer import GradBucketer
from hpcshard.sharding.state import Stateful


@dataclass(frozen=True)
class Placed:
    """A layer, with its place in the model."""

    name: str
    index: int
    layer: Layer
    parameters: dict[str, str]
    """The layer's own keys, each with its name in the model."""

    def bind(self, views: Mapping[str, Array]) -> None:
        if self.parameters:
            own = {key: views[name] for key, name in self.parameters.items()}
            setattr(self.layer, "params", own)  # noqa: B010 (The protocol leaves it optional.)

    def buffers(self, device: Device) -> Iterator[tuple[str, Stateful]]:
        def dump(key: str) -> Array:
            return _arrays(self.layer, "buffers")[key]

        def restore(key: str, values: Array) -> None:
            if device.holds(target := dump(key)):
                device.assign(target, values)
            else:
                target[...] = values

        for key in _arrays(self.layer, "buffers"):
            yield f"{self.name}.{key}", Stateful(partial(dump, key), partial(restore, key))

    def put(self, gradients: Gradients, bucketer: GradBucketer, device: Device) -> None:
        # A CPU takes each gradient while it is in cache, and frees it. A GPU packs many at once.
        borrowed = not device.asynchronous
        if isinstance(gradients, Mapping):
            gradients, borrowed = gradients.items(), False
        try:
            for key, gradient in gradients:
                if key not in self.parameters:
                    known = listed(self.parameters) or "none"
                    raise HpcshardError(f"{key!r} is not among its params, which are {known}")
                bucketer.put(self.parameters[key], gradient, borrowed=borrowed)
                del gradient  # Or it would live on while the next is computed.
        except Exception as error:
            raise blamed(f"the weight gradients of layer {self.name!r}", error) from error


def build(name: str, index: int, factory: Factory, seed: int) -> tuple[Placed, dict[str, Array]]:
    """The layer, and its initial values under their names in the model."""
    try:
        layer = factory(random_stream(seed, index))
        if not all(callable(getattr(layer, method, None)) for method in ("forward", "backward")):
            raise HpcshardError(
                f"it must return an object with forward and backward, not a {type(layer).__name__}"
            )
        _arrays(layer, "buffers")
        initial = _arrays(layer, "params")
    except Exception as error:
        raise blamed(f"the factory of layer {name!r}", error) from error
    names = {key: f"{name}.{key}" for key in initial}
    return Placed(name, index, layer, names), {names[key]: initial[key] for key in names}


Take = Callable[[Placed, Gradients], None]


class Chunk:
    """`nudge` is called between layers. The model's own input and output may be anything."""

    def __init__(
        self, layers: list[Placed], total: int, device: Device, nudge: Callable[[], object]
    ) -> None:
        self.layers, self._last, self._device, self._nudge = layers, total - 1, device, nudge

    def forward(
        self, x: Activation, microbatch: Microbatch, *, training: bool, keep: bool
    ) -> tuple[Activation, list[Any]]:
        """The output and, with `keep`, what each layer saved."""
        kept = []
        for placed in self.layers:
            try:
                context = Context(microbatch, placed.index, x, training, keep, self._device.name)
                x, saved = pair(placed.layer.forward(x, context), "(output, saved)")
                if placed.index < self._last:
                    x = normalized(x, self._device)
            except Exception as error:
                raise blamed(f"the forward pass of layer {placed.name!r}", error) from error
            if keep:
                kept.append(saved)
            del saved
            self._nudge()
        return x, kept

    def backward(self, kept: list[Any], dy: Activation, take: Take) -> Activation:
        """The input's gradient. `take` gets each layer's weight gradients, not yet computed."""
        for placed in reversed(self.layers):
            if dy is None or (isinstance(dy, tuple) and all(array is None for array in dy)):
                return None
            try:
                result = placed.layer.backward(kept.pop(), dy)
                dy, gradients = pair(result, "(input gradient, weight gradients)")
                dy = normalized(dy, self._device) if placed.index else None
                if not hasattr(gradients, "__iter__") or hasattr(gradients, "shape"):
                    raise HpcshardError(
                        "weight gradients must be a dict, empty if there are none, or a generator "
                        f"of (key, array) pairs, not a {type(gradients).__name__}"
                    )
            except Exception as error:
                raise blamed(f"the backward pass of layer {placed.name!r}", error) from error
            take(placed, gradients)
            del result, gradients
            self._nudge()
        return dy


def pair(result: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        found = f"a tuple of {len(result)}" if isinstance(result, tuple) else type(result).__name__
        raise HpcshardError(f"it must return the pair {form}, but returned: {found}")
    return result


def _arrays(layer: Layer, attribute: str) -> Mapping[str, Array]:
    arrays = getattr(layer, attribute, {})
    if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
        raise HpcshardError(f"a layer's {attribute} must be a dict from strings to arrays")
    return arrays
