"""The sharded optimizer itself. Every other package trains, saves and loads through an Engine."""

import contextlib
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.routes import slices_by_team
from hpcshard.comm.transport import transport_for
from hpcshard.core.checks import is_scalar, non_negative
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import DTYPES, Array, Gradients
from hpcshard.core.errors import HpcshardError
from hpcshard.core.undo import Undo
from hpcshard.device.interface import Device
from hpcshard.device.select import device_for
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.bucketer import BufferPool, GradBucketer, ReduceContext, checked_index
from hpcshard.sharding.health import FiniteWeights, require_equal_replicas
from hpcshard.sharding.layout import (
    Layout,
    Tensor,
    buffers_hold_sums,
    default_bucket_bytes,
    plan_layout,
    sends_copies,
    wire_itemsize,
)
from hpcshard.sharding.loss_scale import LossScale, next_scale
from hpcshard.sharding.model import plan_model, rule_numbers, tensors_of
from hpcshard.sharding.overlap import OverlappedGather, WaitingViews, can_overlap
from hpcshard.sharding.params import FlatParams, Params
from hpcshard.sharding.reduce_scatter import (
    GradShard,
    NativeReduceScatter,
    OrderedReduceScatter,
    ReduceScatter,
)
from hpcshard.sharding.reducer import DroppedRounds, Reducer, Rounds, Stage1Reducer, Stage2Reducer
from hpcshard.sharding.rules import WHOLE, Rule, comparable, learning_rate, update_rule_of
from hpcshard.sharding.settings import MIB, Settings
from hpcshard.sharding.state import Counters, ResumeHistory, SlotShards, Stateful
from hpcshard.sharding.ties import Ties
from hpcshard.sharding.totals import total_up
from hpcshard.sharding.two_level import TwoLevelReduceScatter
from hpcshard.sharding.update import Updater
from hpcshard.sharding.whole import WholeTensors

_CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.

BucketChooser = Callable[[Sequence[Tensor], Settings, Device, ProcessGroups], int]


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
    """One rank's part of a sharded optimizer. Construction is collective.

    Only its own methods assign to its attributes. `chunks` gives the chunk of each tensor that is
    not in chunk 0, and `choose_bucket` a bucket size in place of that of the settings.
    """

    def __init__(
        self,
        params: Mapping[str, Array],
        settings: Settings,
        comms: ProcessGroups,
        chunks: Mapping[str, int] | None = None,
        choose_bucket: BucketChooser | None = None,
    ) -> None:
        with comms.world.failing_together():
            tensors = tensors_of(params, settings.ties)
            device = device_for(params, comms.device)
        if chunks:
            tensors = [replace(tensor, chunk=chunks.get(tensor.name, 0)) for tensor in tensors]
        _require_same_model(tensors, settings, device, comms)
        self.settings, self.comms, self.device, self.clock = settings, comms, device, Clock()
        self.optimizer_device = device.host() if settings.offload else device
        """Where masters and moments live, and the update runs."""
        self.model = plan_model(comms.pipeline.allgather(tensors), settings.ties, settings.frozen)
        numbers = rule_numbers(self.model, settings.group_patterns)
        own = list(self.model.stages[comms.pipeline.rank])
        rule_of = [numbers[tensor.tie or tensor.name] for tensor in own]
        kinds = [update_rule_of(rule).name for rule in settings.rules]
        own = [
            t if t.frozen else replace(t, rule=kinds[n]) for t, n in zip(own, rule_of, strict=True)
        ]
        if WHOLE.name in kinds and self.optimizer_device is not device:
            raise HpcshardError(
                "offload=True is for Adam, AdamW and SGD, whose bits are the same on the CPU. "
                "Do without it, or without the other rules"
            )
        cap = choose_bucket(own, settings, device, comms) if choose_bucket else None
        layout, bucket_bytes = _agreed_layout(own, settings, device, comms, cap)
        self.layout, self.transport = layout, transport_for(device, comms.world)

        native, grid = settings.reduction == "native", comms.grid
        two_levels = comms.presum is not None and not native
        # A reduce-scatter along each axis in turn decides who gets which slice.
        by_grid = [grid.slice_of(replica) for replica in range(grid.replicas)]
        slices = by_grid if native or two_levels else slices_by_team(comms.teams)
        with comms.world.failing_together():  # One rank's device may be short of memory.
            self._flat = flat = FlatParams(layout, comms, device, self.transport, slices)
        self._overlap = overlap = (
            OverlappedGather(layout, flat, comms, self.transport, self.clock)
            if settings.overlap and can_overlap(comms)
            else None
        )
        with comms.world.failing_together():
            self._ties = Ties(self.model, layout, comms.pipeline, device, self.transport)
            self._shard = shard = GradShard(layout, device)
            self._slots = slots = SlotShards(layout, flat, settings.moments, self.optimizer_device)
            self.whole = whole = WholeTensors(
                layout, settings.rules, rule_of, comms, flat, shard, self.transport, self.clock
            )
            self._updater = Updater(layout, rule_of, slots, shard, whole, self.clock, overlap)
            pool = BufferPool(
                device, layout, bucket_bytes, grid, native=native, two_levels=two_levels
            )
            moving = overlap is not None and comms.nodes > 1
            context = ReduceContext(layout, comms, device, self.transport, pool, self.clock, moving)
            scatter = _reduce_scatter(context, shard, settings, slices)
        reducer = Stage1Reducer if settings.stage == 1 else Stage2Reducer
        self._reducer: Reducer = reducer(context, shard, scatter)
        self._dropped = DroppedRounds(context)

        self.params = Params(self.views({name: name for name in flat.params}), device)
        self.slice_index, self.hash_of = flat.slice_index, flat.hash_of
        self.slots, self.owned = slots.slots, slots.owned
        self.read, self.write = slots.read, slots.write
        """These four give checkpoints this rank's slices. See SlotShards."""
        self.gradient_sums = shard.settled_sums
        """This rank's slice of a bucket's, for `step_checks`."""
        scaling = settings.loss_scale
        scale = scaling.init_scale if isinstance(scaling, LossScale) else scaling
        self.counters = Counters(0, np.zeros(len(layout.tensors), np.int64), scale)
        self.history = ResumeHistory(((0, grid),))
        self._is_torn = self._has_part_of_a_round = False
        self.finite = FiniteWeights(layout, flat)
        self.last_result: StepResult | None = None
        self.last_microbatches = range(1)
        """The counts that the last step could mean: from those with a weight up to all."""

        # What adapters register.
        self.stateful: dict[str, Stateful] = {}
        self.buffers: ChainMap[str, Stateful] = ChainMap()
        """Untrained arrays of this stage that belong with the weights in an export. An adapter
        whose buffers come and go adds a mapping of its own."""
        self.aliases: dict[str, str] = {}
        """Further names of parameters or buffers, which an adapter ties by itself. For exports."""
        self.framework_waits: list[Callable[[], None]] = []
        """Each finishes the work on the weights that a framework has queued on its own streams."""
        self.step_checks: list[Callable[[range], None]] = []
        """Each gets a step's `last_microbatches` before the update, and may raise on all ranks."""
        self.on_start: list[Callable[[], None]] = []
        """Each is called once, when the script has set the model up. See `mark_start`."""
        self.after_step: list[Callable[[], None]] = []
        """Each is collective over the replicas, and ends a step."""
        self.on_discard: list[Callable[[], None]] = []
        """Each drops the gradients that a framework still has of a step that is given up."""
        self.undo: list[Undo] = []
        """Each takes back what an audit's extra microbatch does to a model, as to its buffers."""
        self.save_checks: list[Callable[[], None]] = [
            functools.partial(require_equal_replicas, flat, comms)
        ]
        """Each is collective, and raises on all ranks if the state is not fit to be saved."""

        flat.start_from(params)
        self._ties.share(flat.whole)
        for bucket in layout.updated_buckets:
            slots.seed_master(bucket)
        device.synchronize()
        comms.engines.add(self)

    @property
    def is_auditing(self) -> bool:
        """Whether microbatches are now an audit's extra ones, which count for nothing."""
        return bool(self.comms.audits) and self.comms.audits[0].is_extra

    @property
    def meets_every_round(self) -> bool:
        return self._rounds.meets_every_round

    @property
    def _rounds(self) -> Rounds:
        return self._dropped if self.comms.audits and self.is_auditing else self._reducer

    def views(self, names: Mapping[str, str]) -> Mapping[str, Array]:
        """The weights that have these `names`, by their keys. With overlap, a WaitingViews."""
        if self._overlap:
            return WaitingViews(self._overlap, names)
        return {key: self._flat.params[name] for key, name in names.items()}

    def accumulate(self, grads: Gradients, weight: float, loss: Any) -> None:
        """Add a whole microbatch. See ShardedOptimizer.accumulate."""
        checked: dict[int, Array] | None = None
        try:
            weight = non_negative("weight", weight)
            if loss is not None and not is_scalar(loss):
                raise HpcshardError(f"loss must be one number, the microbatch's mean, not {loss!r}")
            if isinstance(grads, Mapping):
                layout, device = self.layout, self.device
                checked = {checked_index(layout, device, 0, n, g): g for n, g in grads.items()}
            elif not isinstance(grads, Iterable) or self.device.holds(grads):
                raise _not_named(grads)
        except HpcshardError as error:
            self.refuse(error)
        with self._all_or_nothing(collective=self.meets_every_round):
            bucketer = self.begin_round(weight, checked=checked is not None)
            if checked is None:
                self._rounds.end(self._put_each(grads, bucketer))
            else:
                bucketer.put_checked(checked)
                self._rounds.end()
            self.record_microbatch(weight, loss)

    def begin_round(self, weight: float, chunk: int = 0, *, checked: bool = True) -> GradBucketer:
        """For adapters, which `put` a microbatch's gradients into the result as they are made."""
        bucketer = self._rounds.begin(weight, chunk, checked=checked)
        for audit in self.comms.audits:
            bucketer.observer = audit.observer(self.layout, self.device)
        return bucketer

    def end_round(self) -> None:
        self._rounds.end()

    def record_microbatch(self, weight: float, loss: Any) -> None:
        """Once for each, whatever the number of chunks and so of rounds."""
        if self.is_auditing:
            return
        # An array may be reused by the caller. Copying one on the device costs no wait.
        self._shard.microbatches.append((weight, loss.copy() if hasattr(loss, "copy") else loss))

    def refuse(self, error: HpcshardError) -> None:
        """In place of a microbatch: raise `error` on every replica, and lose nothing."""
        self._rounds.refuse(error)

    def step(self, rules: Sequence[Rule] | None = None) -> StepResult:
        """Collective. `rules` stands in for the settings', for adapters whose users change them."""
        if self.is_auditing:
            raise HpcshardError(
                "opt.step() came during an audit's extra microbatch. Let the loop over the step's "
                "microbatches run to its end, and step after it"
            )
        self.mark_start()
        with self._all_or_nothing(collective=True):
            if self._overlap:
                self._overlap.wait_for_all()
            with self.clock.reduce:  # The updater charges its own time.
                self._reducer.complete()
                try:
                    result = self._step(rules or self.settings.rules)
                finally:
                    self._reducer.clear()
                    self._has_part_of_a_round = False
                for finish in self.after_step:
                    finish()
        return result

    def _step(self, rules: Sequence[Rule]) -> StepResult:
        before, scaling = self.counters, self.settings.loss_scale
        with self.comms.world.failing_together():
            self.require_intact()
            if self._has_part_of_a_round:
                raise HpcshardError(
                    "an exception interrupted a microbatch of this step, so its gradients are "
                    "discarded. Take the step again from its first microbatch"
                )
            rates = [learning_rate(rule, before.step) for rule in rules]
        self.comms.replicas.max_in_place(self._shard.touched)
        touched = self._shard.touched.astype(bool)
        self._ties.combine(self._shard)
        names = ", ".join(map(comparable, rules))
        in_force = f"step {before.step} at lr {rates} of {names}"
        totals = total_up(self._shard, self._ties.touched(touched), self.comms, in_force)
        self._ties.mark(touched, totals.ties_touched)
        for audit in self.comms.audits:
            audit.raise_if_failed()
        for check in self.step_checks:
            check(totals.microbatches)

        to_mean = 1 / (totals.weight * before.loss_scale) if totals.weight else 0.0
        norm = math.sqrt(totals.squares) * to_mean
        skipped = not math.isfinite(norm)
        self.finite.before_update()
        self._is_torn = True
        if not skipped:
            clip = min(1.0, (self.settings.clip_norm or math.inf) / (norm + _CLIP_EPS))
            self._updater.apply(rules, rates, before, to_mean * clip, touched)
        with self.clock.gather:
            self.device.synchronize()  # What has been gathered is now complete, for any stream.
        if self._overlap:
            self._overlap.end_step()

        scale, good_steps, now = before.loss_scale, before.good_steps, ""
        if isinstance(scaling, LossScale):
            scale, good_steps = next_scale(scaling, scale, good_steps, skipped=skipped)
            now = f"; the loss scale is now {scale:g}"
        updates = before.updates if skipped else before.updates + touched
        in_a_row = (before.skipped + 1) * skipped
        self.counters = Counters(before.step + 1, updates, scale, good_steps, in_a_row)
        is_first, self.last_microbatches = self.last_result is None, totals.microbatches
        self.last_result = StepResult(self.steps_taken, totals.loss, norm, rates[0], skipped)
        self._is_torn = False
        if skipped:
            if self._overlap and self._overlap.guards and not is_first:
                now += ". With overlap=True, a weight that is read too early is NaN"
            self.comms.world.warn(f"step {self.steps_taken} skipped: a gradient is not finite{now}")
        if is_first:
            self._advise_presum(totals.microbatches[-1])
        return self.last_result

    @contextlib.contextmanager
    def _all_or_nothing(self, *, collective: bool) -> Iterator[None]:
        """An HpcshardError comes on all ranks at once, but any other may come on this one alone."""
        try:
            yield
        except HpcshardError:
            raise
        except BaseException:
            self._has_part_of_a_round = self._reducer.has_gradients()
            if collective and self.comms.world.size > 1:
                self.comms.mark_interrupted()
            raise

    def require_intact(self) -> None:
        """Raise if an exception has left this rank's state between two steps."""
        if self._is_torn:
            raise HpcshardError(
                f"an exception came in the middle of an update, so the optimizer's state is that "
                f"of neither step {self.steps_taken} nor the next. It cannot be saved or trained "
                "on: resume from a checkpoint"
            )

    def discard_step(self) -> None:
        """Forget this step's gradients, on this rank."""
        self._reducer.clear()
        self._has_part_of_a_round = False
        for forget in self.on_discard:
            forget()

    def leave_step(self) -> None:
        """Serve other replicas' rounds until all have left the step, and forget it. Collective."""
        self._reducer.leave()
        self.abandon_step()

    def abandon_step(self) -> None:
        """As `discard_step`, for a step that the script has given up and may take again."""
        if self._reducer.has_gradients() and list(self.buffers):
            self.comms.world.warn(
                f"step {self.steps_taken} was given up, but buffers such as counters keep what "
                "its forward passes did. For the bits of a clean run, resume from before it"
            )
        self.discard_step()

    @property
    def steps_taken(self) -> int:
        return self.counters.step

    def rule_names(self) -> dict[str, str]:
        """For each trained parameter that this stage holds, its rule as checkpoints name it."""
        names = {t.tie or t.name: t.rule for t in self.layout.tensors if not t.frozen}
        return names | {name: found.name for name, found in self.whole.optimizer_of.items()}

    def digest(self) -> str:
        """Collective."""
        self.comms.check_same_collective("opt.digest()")
        self.wait_for_weights()
        return self._flat.digest()

    def wait_for_weights(self) -> None:
        """Finish all work on them. Call it before `read`, `write` or `owned`."""
        if self._overlap:
            self._overlap.wait_for_all()
        for wait in self.framework_waits:
            wait()

    def restore(self, counters: Counters, history: ResumeHistory | None = None) -> None:
        self.counters, self.history = counters, history or self.history

    def mark_start(self) -> None:
        """Note that what changes from now on is the run's doing. A step and a load say so too."""
        while self.on_start:
            self.on_start.pop()()

    def mark_intact(self) -> None:
        """Note that a whole checkpoint has replaced all state, moments too."""
        self._is_torn = False

    def all_gather_params(self) -> None:
        """Copy the owners' weights to every rank that holds them. Collective."""
        self._ties.share(self._flat.owned)
        self._flat.all_gather(self.layout.stored_buckets)
        self.device.synchronize()

    def _advise_presum(self, microbatches: int) -> None:
        nodes = self.comms.nodes
        if self.comms.presum or self.settings.sends_sums or not 1 < nodes <= microbatches // 2:
            return
        size = sum(b.travelling * DTYPES[b.dtype].itemsize for b in self.layout.reduced_buckets)
        sent, presum = microbatches * size * (nodes - 1) / nodes**2, -(-microbatches // nodes)
        self.comms.world.warn(
            f"all {microbatches} microbatches of a step cross the network, so each of {nodes} "
            f"nodes sends {sent / MIB:,.1f} MiB of gradients. With Mesh(presum={presum}) from the "
            "start of a run, it sends only their sum"
        )

    def _put_each(self, grads: Iterable[Any], bucketer: GradBucketer) -> HpcshardError | None:
        """Returns the error of a bad item, for all ranks to raise once the round is over."""
        try:
            for item in grads:
                try:
                    if not isinstance(item, (tuple, list)) or len(item) != 2:
                        raise _not_named(item)
                    bucketer.put(item[0], item[1], borrowed=True)
                except HpcshardError as error:
                    return HpcshardError(f"{error}. This step's gradients so far are discarded")
                del item  # Or it would live on while the next gradient is computed.
        except BaseException:
            if not self.meets_every_round:  # No other rank is left waiting.
                self._rounds.end()
                self._reducer.clear()
            raise
        return None


class Trainable(Protocol):
    """What Run, save and load accept: a ShardedOptimizer, or an adapter around an engine."""

    _engine: Engine


def engine_of(opt: Trainable) -> Engine:
    engine = getattr(opt, "_engine", None)
    if not isinstance(engine, Engine):
        raise HpcshardError(f"opt must be an optimizer made by hpcshard, not {type(opt).__name__}")
    return engine


def _require_same_model(
    tensors: Sequence[Tensor], settings: Settings, device: Device, comms: ProcessGroups
) -> None:
    facts = {**settings.facts(), "the device": device.kind}
    comms.world.require_same("the optimizer's settings", facts)
    with comms.world.failing_together():  # One stage's error must reach the other stages.
        shapes = {f"parameter {t.name!r}": f"{t.dtype} {t.shape}" for t in tensors}
        comms.replicas.require_same("the parameters", shapes)


def _reduce_scatter(
    context: ReduceContext, shard: GradShard, settings: Settings, slices: Sequence[int]
) -> ReduceScatter:
    grid, presum, widened = context.comms.grid, context.comms.presum, settings.sends_sums
    if settings.reduction == "native":
        return NativeReduceScatter(context, shard)
    if presum is None:
        return OrderedReduceScatter(context, shard, slices, widened=widened)
    # Stage 1 has one round, of the ranks' own sums.
    assignment = Assignment.on(grid, grid.sharding if settings.stage == 1 else presum)
    return TwoLevelReduceScatter(context, shard, assignment, widened=widened)


def _agreed_layout(
    tensors: Sequence[Tensor],
    settings: Settings,
    device: Device,
    comms: ProcessGroups,
    cap: int | None,
) -> tuple[Layout, int]:
    """The stage's layout, and the bytes in its largest gradient bucket."""
    widened = buffers_hold_sums(settings.sends_sums, comms.presum, comms.grid.sharding)
    replicas = comms.grid.replicas
    cap = cap or settings.bucket_bytes
    if cap is None:
        cap = default_bucket_bytes(device.message_bytes, replicas)
    full = sends_copies(device.kind, replicas)
    layout = plan_layout(tensors, replicas, cap, widened=widened, full=full)
    with comms.world.failing_together():  # Ranks could run different versions of hpcshard.
        comms.replicas.require_same("the layout", {"its hash": layout.fingerprint()})
    sizes = (b.length * wire_itemsize(b.dtype, widened=widened) for b in layout.reduced_buckets)
    if (largest := max(sizes, default=0)) > cap:
        comms.world.warn(
            f"comm_buffer_mb={cap / MIB:g} is below the smallest possible bucket on {replicas} "
            f"replicas, so buckets take {largest / MIB:g} MiB"
        )
    return layout, largest


def _not_named(value: object) -> HpcshardError:
    return HpcshardError(
        "gradients must be a mapping from names to arrays or an iterator of (name, array) pairs, "
        f"but a {type(value).__name__} came"
    )
