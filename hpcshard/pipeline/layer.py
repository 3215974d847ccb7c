"""What a pipeline needs of a user's layers. Any object of the right shape will do."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np

from hpcshard.core.dtypes import Gradients
from hpcshard.sharding.assignment import Microbatch, stream_of

Activation: TypeAlias = Any
"""An array, or a tuple of arrays. Its gradient has the same form, with None for any it lacks."""


class Context:
    """The circumstances of one call to one layer's `forward`."""

    def __init__(
        self,
        microbatch: Microbatch,
        layer: int,
        x: Activation,
        training: bool,
        backward: bool,
        device: str,
    ) -> None:
        self._microbatch, self._layer = microbatch, layer
        self._device = device
        self._model_input = x if layer == 0 else None
        self.training = training
        """False during evaluation."""
        self.needs_backward = backward
        """True for exactly one call for each training microbatch, even with recomputation."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """The layer's child of `microbatch.rng.spawn`: alike on any stage, and when recomputed."""
        return stream_of(self._microbatch, self._layer)


def device_of(context: Context) -> str:
    """The pipeline's, such as "cuda:1". The layer's input may be elsewhere."""
    return context._device


def is_model_input(context: Context, x: Activation) -> bool:
    """Whether `x` is what `load` gave, whose gradient nothing needs."""
    return x is context._model_input


class Layer(Protocol):
    """Several microbatches are under way at once, so a layer keeps nothing of one in itself.

    It must not change an array that it is given, nor one that it has returned.

    Both attributes are optional. `params` maps names to initial values; the pipeline then assigns
    it a dict of views into the flat buffers. `buffers` maps names to untrained arrays, which
    checkpoints save, and restore in place.
    """

    def forward(self, x: Activation, context: Context) -> tuple[Activation, Any]:
        """The output, and whatever `backward` will need."""

    def backward(self, saved: Any, dy: Activation) -> tuple[Activation, Gradients]:
        """The gradients of the input and of `params`.

        To split the pass, return a generator for the latter: a zero-bubble schedule runs it later.
        """


Factory: TypeAlias = Callable[[np.random.Generator], Layer]
"""Builds a layer, drawing initial values from the generator, which no placement changes."""

Loss: TypeAlias = Callable[[Activation, Any, float], tuple[Any, Activation]]
"""(output, target, scale) -> the microbatch's mean loss, and the gradient of scale x that."""
