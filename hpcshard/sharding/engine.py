"""Puts the optimizer's parts together, and takes a step. Every adapter drives one of these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from hpcshard.comm.mesh import Groups
from hpcshard.comm.routes import slices_by_team
from hpcshard.comm.transport import transport_for
from hpcshard.core import exact
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device
from hpcshard.device.select import device_for
from hpcshard.sharding.accumulator import Accumulator
from hpcshard.sharding.bucket_size import agreed_layout
from hpcshard.sharding.gradients import GradientShard
from hpcshard.sharding.layout import Tensor
from hpcshard.sharding.model import plan_model, tensors_of
from hpcshard.sharding.pool import BufferPool
from hpcshard.sharding.reduction import Wiring
from hpcshard.sharding.rules import Rule, comparable, learning_rate
from hpcshard.sharding.settings import Settings
from hpcshard.sharding.state import TrainingState
from hpcshard.sharding.ties import Ties
from hpcshard.sharding.totals import total_up
from hpcshard.sharding.update import Updater
from hpcshard.sharding.weights import FlatWeights

_CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@dataclass(frozen=True)
class StepResult:
    """What a step did. Equal on every rank."""

    step: int
    """The number of steps taken, this one included."""
    loss: float | None
    """The weighted mean of the losses given, if any were."""
    grad_norm: float
    """The norm of the mean gradient before clipping. NaN if the step was skipped."""
    lr: float
    """The rule's learning rate, without any group's override."""
    skipped: bool
    """Whether a gradient was not finite, so that nothing was updated."""


class Engine:
    """Construction and `step` are collective. `chunks` gives the chunk of tensors not in 0."""

    def __init__(
        self,
        params: Mapping[str, Array],
        settings: Settings,
        groups: Groups,
        chunks: Mapping[str, int] | None = None,
    ) -> None:
        with groups.everyone.failing_together():
            tensors = tensors_of(params, settings.ties)
            device = device_for(params, groups.device)
        if chunks:
            tensors = [replace(tensor, chunk=chunks.get(tensor.name, 0)) for tensor in tensors]
        _confirm(tensors, settings, device, groups)
        model = plan_model(groups.pipeline.allgather(tensors), settings.ties, settings.frozen)
        layout, bucket_bytes = agreed_layout(
            model.stages[groups.pipeline.rank], settings, device, groups
        )

        self.clock = Clock()
        self.link = link = transport_for(device, groups.everyone)
        native, grid = settings.reduction == "native", groups.grid
        # MPI's reduce-scatter decides by itself who gets which slice.
        by_grid = [grid.slice_of(replica) for replica in range(grid.replicas)]
        slices = by_grid if native else slices_by_team(groups.teams)
        with groups.everyone.failing_together():  # One rank's device may be short of memory.
            weights = FlatWeights(layout, groups, device, link, slices)
            self._ties = Ties(model, layout, groups.pipeline, device, link)
            self._shard = GradientShard(layout, device)
            self.state = TrainingState(settings, model, layout, groups, device, weights, self._ties)
            self._updater = Updater(self.state, self._shard, self.clock)
            pool = BufferPool(device, layout, bucket_bytes, native=native)
        wiring = Wiring(groups, device, link, pool, self._shard, self.clock, slices)
        self.accumulator = Accumulator(layout, settings, wiring)
        self.last_result: StepResult | None = None
        self.last_microbatches = range(1)

        weights.start_from(params)
        self._ties.share(weights.whole)
        self.state.seed_masters()
        device.synchronize()

    def step(self, rules: Sequence[Rule] | None = None) -> StepResult:
        """`rules` stands in for the settings' rules, for adapters whose users change them."""
        with self.clock.reduce:  # The updater charges its own time.
            return self._step(rules or self.state.settings.rules)

    def _step(self, rules: Sequence[Rule]) -> StepResult:
        state, groups, accumulator = self.state, self.state.groups, self.accumulator
        accumulator.complete()
        try:
            with groups.everyone.failing_together():
                rates = [learning_rate(rule, state.step) for rule in rules]
            groups.replicas.max_in_place(accumulator.touched)
            touched = accumulator.touched.astype(bool)
            self._ties.combine(self._shard)
            in_force = f"step {state.step} at lr {rates} of {', '.join(map(comparable, rules))}"
            squares, microbatches = self._read_back()
            totals = total_up(groups, squares, microbatches, self._ties.touched(touched), in_force)
            self._ties.mark(touched, totals.ties_touched)

            to_mean = 1 / (totals.weight * state.scaler.value) if totals.weight else 0.0
            norm = math.sqrt(totals.squares) * to_mean
            skipped = not math.isfinite(norm)
            if not skipped:
                clip = min(1.0, (state.settings.clip_norm or math.inf) / (norm + _CLIP_EPS))
                self._updater.apply(rules, rates, to_mean * clip, touched)
        finally:
            accumulator.clear()
        with self.clock.gather:
            state.device.synchronize()  # The weights are now complete, for any stream.

        state.step += 1
        state.scaler.advance(skipped=skipped)
        if skipped:
            now = f"; the loss scale is now {state.scaler.value:g}" if state.scaler.settings else ""
            groups.everyone.warn(f"step {state.step} skipped: a gradient is not finite{now}")
        self.last_microbatches = totals.microbatches
        self.last_result = StepResult(state.step, totals.loss, norm, rates[0], skipped)
        return self.last_result

    def _read_back(self) -> tuple[HostArray, list[tuple[float, Any]]]:
        """The step's one download: the norm's bins, and the losses that are on the device."""
        device, microbatches = self.state.device, self.accumulator.microbatches
        pending = [loss for _, loss in microbatches if device.holds(loss)]
        bins, *losses = device.download_together([self._shard.squares(), *pending])
        values = (loss[0] for loss in losses)
        return exact.carried(bins), [
            (weight, next(values) if device.holds(loss) else loss) for weight, loss in microbatches
        ]


class Trainable(Protocol):
    """What Run, save and load accept: a ShardedOptimizer, or an adapter around an engine."""

    _engine: Engine


def engine_of(opt: Trainable) -> Engine:
    engine = getattr(opt, "_engine", None)
    if not isinstance(engine, Engine):
        raise HpcshardError(f"opt must be an optimizer made by hpcshard, not {type(opt).__name__}")
    return engine


def _confirm(tensors: Sequence[Tensor], settings: Settings, device: Device, groups: Groups) -> None:
    facts = {**settings.facts(), "the device": device.kind}
    groups.everyone.require_same("the optimizer's settings", facts)
    with groups.everyone.failing_together():  # One stage's error must reach the other stages.
        shapes = {f"parameter {t.name!r}": f"{t.dtype} {t.shape}" for t in tensors}
        groups.replicas.require_same("the parameters", shapes)
