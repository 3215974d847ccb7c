"""What a stage computes: the user's layers, chunks of them, and the work of each task."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcshard.core.checks import is_scalar, listed, non_negative
from hpcshard.core.dtypes import Array, Gradients
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch, random_stream, stream_of
from hpcshard.core.undo import unchanged
from hpcshard.device.interface import Device
from hpcshard.pipeline.executor import Work, error_in
from hpcshard.pipeline.p2p import Weighted, as_tuple, normalized
from hpcshard.pipeline.schedules import BACKWARD, FORWARD, REPORT, WEIGHTS, task_name
from hpcshard.sharding.audit import Result
from hpcshard.sharding.bucketer import GradBucketer
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.state import Stateful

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
        self._microbatch, self._layer, self._device = microbatch, layer, device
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
    """The pipeline's device, such as "cuda:1". The layer's input may be elsewhere."""
    return context._device


def microbatch_of(context: Context) -> Microbatch:
    return context._microbatch


def is_model_input(context: Context, x: Activation) -> bool:
    """Whether `x` is what `load` gave, whose gradient nothing needs."""
    return x is context._model_input


class Layer(Protocol):
    """What a pipeline needs of a user's layer.

    Several microbatches are under way at once, so a layer keeps nothing of one in itself. It must
    not change an array that it is given, nor one that it has returned.

    Both attributes are optional. `params` maps names to initial values; the pipeline then assigns
    it a mapping of views into the flat buffers. `buffers` maps names to untrained arrays, which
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
"""(output, target, scale) -> the microbatch's mean loss, and the gradient of scale x that.

In place of the mean, it may give `(mean, weight)`.
"""

Load: TypeAlias = Callable[[Microbatch], tuple[Any, Any]]
Outputs: TypeAlias = dict[str, Any]
TakeGradients: TypeAlias = Callable[["StageLayer", Gradients], None]


class AdapterLayer(ABC):
    """A layer whose framework keeps more state than `buffers` can say."""

    @classmethod
    @abstractmethod
    def in_a_row(cls) -> contextlib.AbstractContextManager[object]:
        """A block in which only layers of this kind run, so that they can share a set-up."""

    @classmethod
    @abstractmethod
    def attach(cls, layers: Mapping[str, Any], engine: Engine) -> None:
        """Register the state of a stage's layers of this kind. Collective over its replicas."""


class AdapterLoss(ABC):
    """A loss that may draw from a framework's generators, and have parameters."""

    @abstractmethod
    def layer(self, warn: Callable[[str], None]) -> Layer | None:
        """What holds its parameters, if it has any to train. Only the last stage asks."""

    @abstractmethod
    def score(
        self, output: Activation, target: Any, scale: float, context: Context
    ) -> tuple[Any, Activation, Gradients]:
        """What a Loss returns, and the gradients of its parameters."""


class StageLayer:
    """A layer that this stage has built, with its name and position in the model."""

    def __init__(self, name: str, index: int, factory: Factory, seed: int) -> None:
        self.name, self.index = name, index
        try:
            self.layer = layer = factory(random_stream(seed, index))
            if not all(callable(getattr(layer, m, None)) for m in ("forward", "backward")):
                kind = type(layer).__name__
                raise HpcshardError(
                    f"it must return an object with forward and backward, not a {kind}"
                )
            _buffers_of(layer)
            initial = _arrays(layer, "params")
        except Exception as error:
            raise error_in(f"the factory of layer {name!r}", error) from error
        self._names = {key: f"{name}.{key}" for key in initial}
        self.initial = {self._names[key]: values for key, values in initial.items()}
        """The parameters' first values, by their names in the model, until `bind`."""

    def bind(self, engine: Engine) -> None:
        """Give the layer views of the engine's weights, and the engine the layer's buffers."""
        self.initial = {}
        if self._names:
            views = engine.views(self._names)
            setattr(self.layer, "params", views)  # noqa: B010 (The protocol leaves it optional.)
        for key in _buffers_of(self.layer):
            dump, restore = partial(self._buffer, key), partial(self._restore, engine.device, key)
            engine.buffers[f"{self.name}.{key}"] = Stateful(dump, restore)
        if _buffers_of(self.layer):
            engine.undo.append(lambda: unchanged(_buffers_of(self.layer)))

    def put(self, gradients: Gradients, bucketer: GradBucketer, device: Device) -> None:
        # A CPU takes each gradient while it is in cache, and frees it. A GPU packs many at once.
        borrowed = not device.asynchronous
        if isinstance(gradients, Mapping):
            gradients, borrowed = gradients.items(), False
        try:
            for key, gradient in gradients:
                if key not in self._names:
                    known = listed(self._names) or "none"
                    raise HpcshardError(f"{key!r} is not among its params, which are {known}")
                bucketer.put(self._names[key], gradient, borrowed=borrowed)
                del gradient  # Or it would live on while the next is computed.
        except Exception as error:
            raise error_in(f"the weight gradients of layer {self.name!r}", error) from error

    def _buffer(self, key: str) -> Array:
        return _arrays(self.layer, "buffers")[key]

    def _restore(self, device: Device, key: str, values: Array) -> None:
        if device.holds(target := self._buffer(key)):
            device.assign(target, values)
        else:
            target[...] = values


@dataclass
class Chunk:
    """Consecutive layers on one stage. The model's own input and output may be anything."""

    layers: list[StageLayer]
    last_in_model: int
    device: Device
    progress: Callable[[], object]
    """Called between layers, since MPI moves messages only while it is called."""

    def __post_init__(self) -> None:
        kind, *others = {type(one.layer) for one in self.layers}
        if issubclass(kind, AdapterLayer) and not others:
            self._in_a_row = kind.in_a_row
        else:
            self._in_a_row = contextlib.nullcontext

    def forward(
        self, x: Activation, microbatch: Microbatch, *, training: bool, keep: bool
    ) -> tuple[Activation, list[Any]]:
        """The output and, with `keep`, what each layer saved."""
        kept = []
        with self._in_a_row():
            for one in self.layers:
                try:
                    context = Context(microbatch, one.index, x, training, keep, self.device.name)
                    x, saved = _pair(one.layer.forward(x, context), "(output, saved)")
                    if one.index < self.last_in_model:
                        x = normalized(x, self.device)
                except Exception as error:
                    raise error_in(f"the forward pass of layer {one.name!r}", error) from error
                if keep:
                    kept.append(saved)
                del saved
                self.progress()
        return x, kept

    def backward(self, kept: list[Any], dy: Activation, take: TakeGradients) -> Activation:
        """The input's gradient. `take` gets each layer's weight gradients, not yet computed."""
        with self._in_a_row():
            for one in reversed(self.layers):
                if dy is None or (isinstance(dy, tuple) and all(array is None for array in dy)):
                    return None
                try:
                    result = one.layer.backward(kept.pop(), dy)
                    dy, gradients = _pair(result, "(input gradient, weight gradients)")
                    dy = normalized(dy, self.device) if one.index else None
                    if not hasattr(gradients, "__iter__") or hasattr(gradients, "shape"):
                        raise HpcshardError(
                            "weight gradients must be a dict, empty if there are none, or a "
                            f"generator of (key, array) pairs, not a {type(gradients).__name__}"
                        )
                except Exception as error:
                    raise error_in(f"the backward pass of layer {one.name!r}", error) from error
                take(one, gradients)
                del result, gradients
                self.progress()
        return dy


class Score(NamedTuple):
    """A microbatch's mean loss or metric."""

    mean: Any
    weight: float | None
    """What that is a mean over, unless it is the samples."""

    def weight_of(self, microbatch: Microbatch) -> float:
        return len(microbatch.indices) if self.weight is None else self.weight


@dataclass
class Objective:
    """The loss, which follows the model's `layers` layers."""

    loss: Loss
    layers: int
    device: Device
    holder: StageLayer | None
    """Of its parameters."""

    def score(
        self, output: Activation, target: Any, scale: float, mb: Microbatch, *, training: bool
    ) -> tuple[Score, Activation, Gradients]:
        """With the gradients of the output, and of its own parameters."""
        try:
            if isinstance(self.loss, AdapterLoss):
                context = Context(mb, self.layers, None, training, training, self.device.name)
                value, gradient, own = self.loss.score(output, target, scale, context)
                return _score(value), gradient, own
            value, gradient = _pair(self.loss(output, target, scale), "(mean loss, gradient)")
            return _score(value), gradient, {}
        except Exception as error:
            raise error_in("the loss function", error) from error


@dataclass
class _StageWork:
    """One step's work. Firings beyond this replica's microbatches are padding, and give None."""

    chunks: Mapping[int, Chunk]
    last: int
    """The number of the model's last chunk."""
    microbatches: Sequence[Microbatch]
    load: Load
    objective: Objective

    def __post_init__(self) -> None:
        self._targets: dict[int, Any] = {}
        self.scores: list[Score | None] = [None] * len(self.microbatches)
        """Stays None on all stages but the last."""

    def _work(self, kinds: Mapping[str, Any]) -> dict[str, Work]:
        work: dict[str, Work] = {
            task_name(kind, chunk): partial(function, chunk)
            for kind, function in kinds.items()
            for chunk in self.chunks
        }
        return work | {REPORT: self._report}

    def _report(self, _: int, /, loss: list[Any]) -> Outputs:
        self.scores = loss[: len(self.microbatches)]
        return {}

    def _input(self, chunk: int, k: int, activation: Activation) -> Activation:
        if chunk:
            return activation
        inputs, target = self._loaded(k)
        if self.last in self.chunks:
            self._targets[k] = target
        return inputs

    def _target(self, k: int) -> Any:
        return self._targets.pop(k) if 0 in self.chunks else self._loaded(k)[1]

    def _loaded(self, k: int) -> tuple[Any, Any]:
        try:
            return _pair(self.load(self.microbatches[k]), "(inputs, target)")
        except Exception as error:
            raise error_in("the load function", error) from error


@dataclass
class Training(_StageWork):
    """The forward and backward passes of a step. With `split`, weight gradients are deferred."""

    engine: Engine
    split: bool
    recompute: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weights: list[float] = [len(microbatch.indices) for microbatch in self.microbatches]
        """Those that the loss gives come back to each stage with the gradients."""

    def work(self) -> dict[str, Work]:
        kinds = {FORWARD: self._forward, BACKWARD: self._backward, WEIGHTS: self._weights}
        return self._work(kinds)

    def _forward(self, chunk: int, k: int, activation: Activation = None) -> Outputs:
        if k >= len(self.microbatches):
            return {}
        x, is_last = self._input(chunk, k, activation), chunk == self.last
        if self.recompute and is_last:  # Nothing needs this output before the backward pass.
            return {"saved": [x]}
        keep = not self.recompute
        y, kept = self.chunks[chunk].forward(x, self.microbatches[k], training=True, keep=keep)
        if not is_last:
            self._note(k, Result(False, chunk), y)
        if self.recompute:
            return {"activation": y, "saved": [x]}
        return {"saved": [*kept, y]} if is_last else {"activation": y, "saved": kept}

    def _backward(
        self, chunk: int, k: int, saved: list[Any], gradient: Activation = None, live: None = None
    ) -> Outputs:
        """Empties `saved` as it goes, so that each layer's activations are freed in turn."""
        deferred: list[Any] = []
        defer = contextlib.nullcontext(lambda *given: deferred.append(given))
        taking = defer if self.split else self._round(chunk, k)
        if k >= len(self.microbatches):
            with taking:
                return {"deferred": deferred}
        layers, microbatch, score = self.chunks[chunk], self.microbatches[k], None
        own: Gradients = {}
        try:  # Ahead of the round, which opens with the weight that the loss gives.
            if self.recompute:
                y, saved = layers.forward(saved.pop(), microbatch, training=True, keep=True)
                saved += [y] if chunk == self.last else []
                del y
            if chunk == self.last:
                scale = self.engine.counters.loss_scale
                score, gradient, own = self.objective.score(
                    saved.pop(), self._target(k), scale, microbatch, training=True
                )
                gradient = gradient if score.weight is None else Weighted(gradient, score.weight)
        except Exception:
            with taking:  # The other replicas are in this round too.
                raise
        if is_weighted := isinstance(gradient, Weighted):
            gradient, self.weights[k] = gradient.gradient, gradient.weight
        with taking as take:
            if score and self.objective.holder:
                take(self.objective.holder, own)
            gradient = layers.backward(saved, gradient, take)
        self._note(k, Result(True, -chunk), gradient)
        gradient = Weighted(gradient, self.weights[k]) if is_weighted else gradient
        return {"gradient": gradient, "loss": score, "deferred": deferred}

    def _weights(self, chunk: int, k: int, deferred: list[Any], live: None) -> Outputs:
        with self._round(chunk, k) as reduce:
            while deferred:
                reduce(*deferred.pop(0))
        return {}

    def _note(self, k: int, result: Result, value: Activation) -> None:
        """What a chunk hands on, by which an audit tells the stage that is at fault."""
        for audit in self.engine.comms.audits if k == 0 else ():
            with audit.recording():
                audit.note(result, self.engine.device, as_tuple(value))

    @contextlib.contextmanager
    def _round(self, chunk: int, k: int) -> Iterator[TakeGradients]:
        weight = self.weights[k] if k < len(self.weights) else 0.0
        audits = self.engine.comms.audits
        with audits[0].recording() if audits and k == 0 else contextlib.nullcontext():
            bucketer, device = self.engine.begin_round(weight, chunk), self.engine.device
            try:
                yield lambda layer, gradients: layer.put(gradients, bucketer, device)
            except Exception:
                self.engine.end_round()  # The other replicas are in this round too.
                raise
            self.engine.end_round()


@dataclass
class Evaluation(_StageWork):
    """Forward passes alone, scored by `metric` or else by the loss."""

    metric: Callable[[Any, Any], Any] | None

    def work(self) -> dict[str, Work]:
        return self._work({FORWARD: self._forward})

    def _forward(self, chunk: int, k: int, activation: Activation = None) -> Outputs:
        if k >= len(self.microbatches):
            return {}
        x = self._input(chunk, k, activation)
        y, _ = self.chunks[chunk].forward(x, self.microbatches[k], training=False, keep=False)
        if chunk < self.last:
            return {"activation": y}
        target = self._target(k)
        if self.metric is None:
            microbatch = self.microbatches[k]
            return {"loss": self.objective.score(y, target, 1.0, microbatch, training=False)[0]}
        try:
            return {"loss": _score(self.metric(y, target))}
        except Exception as error:
            raise error_in("the metric", error) from error


def _score(value: Any) -> Score:
    weight = None
    if isinstance(value, tuple) and len(value) == 2:
        value, weight = value[0], non_negative("the microbatch's weight", value[1])
    if not is_scalar(value):
        found = getattr(value, "shape", type(value).__name__)
        raise HpcshardError(f"it must give one number, the microbatch's mean, but gave: {found}")
    return Score(value, weight)


def _pair(result: Any, expected: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        found = f"a tuple of {len(result)}" if isinstance(result, tuple) else type(result).__name__
        raise HpcshardError(f"it must return the pair {expected}, but returned: {found}")
    return result


def _buffers_of(layer: Layer) -> Mapping[str, Array]:
    return {} if isinstance(layer, AdapterLayer) else _arrays(layer, "buffers")


def _arrays(layer: Layer, attribute: str) -> Mapping[str, Array]:
    arrays = getattr(layer, attribute, {})
    if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
        raise HpcshardError(f"a layer's {attribute} must be a dict from strings to arrays")
    return arrays
