"""The work behind the schedules' tasks, for one step of training or of evaluation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from hpcshard.core.checks import is_scalar
from hpcshard.core.dtypes import Gradients
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.blame import blamed
from hpcshard.pipeline.carrier import Work
from hpcshard.pipeline.chunk import Chunk, Placed, Take, pair
from hpcshard.pipeline.layer import Activation, Loss
from hpcshard.pipeline.schedules import BACKWARD, FORWARD, REPORT, WEIGHTS, task_name
from hpcshard.sharding.assignment import Microbatch
from hpcshard.sharding.engine import Engine

Load = Callable[[Microbatch], tuple[Any, Any]]
Outputs = dict[str, Any]
Deferred = list[tuple[Placed, Gradients]]


class _Pass:
    """Firings beyond this replica's microbatches are padding, and their items are None."""

    def __init__(
        self,
        chunks: Mapping[int, Chunk],
        count: int,
        microbatches: Sequence[Microbatch],
        load: Load,
    ) -> None:
        self._chunks, self._last = chunks, count - 1
        self._microbatches, self._load = microbatches, load
        self._targets: dict[int, Any] = {}
        self.losses: list[Any] = [None] * len(microbatches)
        """Stays None on all stages but the last."""

    def _work(self, kinds: Mapping[str, Callable[..., Outputs]]) -> dict[str, Work]:
        work: dict[str, Work] = {
            task_name(kind, chunk): partial(function, chunk)
            for kind, function in kinds.items()
            for chunk in self._chunks
        }
        return work | {REPORT: self._report}

    def _report(self, _: int, /, loss: list[Any]) -> Outputs:
        self.losses = loss[: len(self._microbatches)]
        return {}

    def _input(self, chunk: int, k: int, activation: Activation) -> Activation:
        if chunk:
            return activation
        inputs, target = self._loaded(k)
        if self._last in self._chunks:
            self._targets[k] = target
        return inputs

    def _target(self, k: int) -> Any:
        return self._targets.pop(k) if 0 in self._chunks else self._loaded(k)[1]

    def _loaded(self, k: int) -> tuple[Any, Any]:
        try:
            return pair(self._load(self._microbatches[k]), "(inputs, target)")
        except Exception as error:
            raise blamed("the load function", error) from error


class Training(_Pass):
    def work(self, engine: Engine, loss: Loss, *, split: bool, recompute: bool) -> dict[str, Work]:
        self._engine, self._device = engine, engine.device
        self._loss, self._scale, self._recompute = loss, engine.counters.loss_scale, recompute
        backward: Callable[..., Outputs] = self._input_gradient if split else self._both_gradients
        return self._work({FORWARD: self._forward, BACKWARD: backward, WEIGHTS: self._weights})

    def _forward(self, chunk: int, k: int, activation: Activation = None) -> Outputs:
        if k >= len(self._microbatches):
            return {}
        x, is_last = self._input(chunk, k, activation), chunk == self._last
        if self._recompute and is_last:  # Nothing needs this output before the backward pass.
            return {"saved": [x]}
        keep = not self._recompute
        y, kept = self._chunks[chunk].forward(x, self._microbatches[k], training=True, keep=keep)
        if self._recompute:
            return {"activation": y, "saved": [x]}
        return {"saved": [*kept, y]} if is_last else {"activation": y, "saved": kept}

    def _backward(
        self,
        chunk: int,
        k: int,
        take: Take,
        saved: list[Any],
        gradient: Activation = None,
        live: None = None,
    ) -> Outputs:
        """Empties `saved` as it goes, so that each layer's activations are freed in turn."""
        if k >= len(self._microbatches):
            return {}
        layers, loss = self._chunks[chunk], None
        if self._recompute:
            y, saved = layers.forward(saved.pop(), self._microbatches[k], training=True, keep=True)
            saved += [y] if chunk == self._last else []
            del y
        if chunk == self._last:
            loss, gradient = _scored(self._loss, saved.pop(), self._target(k), self._scale)
        return {"gradient": layers.backward(saved, gradient, take), "loss": loss}

    def _both_gradients(self, chunk: int, k: int, **inputs: Any) -> Outputs:
        return self._in_round(chunk, k, lambda: self._backward(chunk, k, self._reduce, **inputs))

    def _input_gradient(self, chunk: int, k: int, **inputs: Any) -> Outputs:
        deferred: Deferred = []
        outputs = self._backward(chunk, k, lambda *given: deferred.append(given), **inputs)
        return outputs | {"deferred": deferred}

    def _weights(self, chunk: int, k: int, deferred: Deferred, live: None) -> Outputs:
        def reduce_all() -> Outputs:
            while deferred:
                self._reduce(*deferred.pop(0))
            return {}

        return self._in_round(chunk, k, reduce_all)

    def _in_round(self, chunk: int, k: int, work: Callable[[], Outputs]) -> Outputs:
        is_real = k < len(self._microbatches)
        weight = len(self._microbatches[k].indices) if is_real else 0.0
        self._bucketer = self._engine.begin_round(weight, chunk)
        try:
            outputs = work()
        except Exception:
            self._engine.end_round()  # The other replicas are in this round too.
            raise
        self._engine.end_round()
        return outputs

    def _reduce(self, placed: Placed, gradients: Gradients) -> None:
        placed.put(gradients, self._bucketer, self._device)


class Evaluation(_Pass):
    def work(self, loss: Loss, metric: Callable[[Any, Any], Any] | None) -> dict[str, Work]:
        self._loss, self._metric = loss, metric
        return self._work({FORWARD: self._forward})

    def _forward(self, chunk: int, k: int, activation: Activation = None) -> Outputs:
        if k >= len(self._microbatches):
            return {}
        x = self._input(chunk, k, activation)
        y, _ = self._chunks[chunk].forward(x, self._microbatches[k], training=False, keep=False)
        if chunk < self._last:
            return {"activation": y}
        target = self._target(k)
        if self._metric is None:
            return {"loss": _scored(self._loss, y, target, 1.0)[0]}
        try:
            return {"loss": _number(self._metric(y, target))}
        except Exception as error:
            raise blamed("the metric", error) from error


def _scored(loss: Loss, output: Activation, target: Any, scale: float) -> tuple[Any, Activation]:
    try:
        value, gradient = pair(loss(output, target, scale), "(mean loss, gradient)")
        return _number(value), gradient
    except Exception as error:
        raise blamed("the loss function", error) from error


def _number(value: Any) -> Any:
    if not is_scalar(value):
        found = getattr(value, "shape", type(value).__name__)
        raise HpcshardError(f"it must give one number, the microbatch's mean, but gave: {found}")
    return value
