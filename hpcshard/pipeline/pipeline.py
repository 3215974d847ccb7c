"""The public pipeline: a model as a list of layers, together with its sharded optimizer."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from hpcshard.comm import communicators
from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import listed, one_of, positive, whole_number
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.microbatch import Microbatch
from hpcshard.pipeline.executor import Executor, Work
from hpcshard.pipeline.graph import Edge
from hpcshard.pipeline.p2p import Links
from hpcshard.pipeline.schedules import (
    BACKWARD,
    FORWARD,
    LIVE,
    SCHEDULES,
    evaluation_graph,
    partition,
    task_name,
    training_graph,
)
from hpcshard.pipeline.stage import (
    AdapterLayer,
    AdapterLoss,
    Chunk,
    Evaluation,
    Factory,
    Layer,
    Load,
    Loss,
    Objective,
    StageLayer,
    Training,
)
from hpcshard.sharding.audit import Audit
from hpcshard.sharding.engine import StepResult
from hpcshard.sharding.optimizer import EngineOwner
from hpcshard.sharding.rules import Rule
from hpcshard.sharding.settings import Settings
from hpcshard.sharding.tuning import make_engine

_LOSS = "loss"  # The name of the layer that a loss's own parameters make.


class Pipeline(EngineOwner):
    """A model cut along the mesh's pipeline axis, and sharded along the others. Collective.

    Args:
        layers: Factories, in a list or by name. Each takes a NumPy generator and returns a layer.
            A rank calls only its own. Parameters are named `<layer>.<key>`.
        loss: `(output, target, scale)` -> the mean loss, and the gradient of `scale` times it.
            With `(mean, weight)` in the mean's place, that weight replaces the number of samples.
        mesh: The ranks that share the work. Its pipeline axis gives the number of stages.
        rule: As for ShardedOptimizer.
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble". All give the same bits.
        chunks: How many parts of the model a stage holds when interleaved. 2 by default.
        costs: A number for each layer, by which the stages are balanced. Equal by default.
        cuts: Instead of `costs`: the first layer, by name or position, of each part but the first.
        recompute: Keep only a stage's input, and run its forward pass again for the backward.
        seed: Of the generators that the factories get.
        stall_seconds: How long a rank may wait for another before it ends the job. None: for ever.
        options: Those of ShardedOptimizer, such as `clip_norm` and `ties`. And `overlap=True`,
            with which the weights' allgather runs into the next forward pass.
    """

    def __init__(
        self,
        layers: Sequence[Factory] | Mapping[str, Factory],
        loss: Loss,
        mesh: Mesh,
        *,
        rule: Rule,
        schedule: str = "1f1b",
        chunks: int | None = None,
        costs: Iterable[float] | None = None,
        cuts: Iterable[int | str] | None = None,
        recompute: bool = False,
        seed: int = 0,
        stall_seconds: float | None = 600.0,
        **options: Any,
    ) -> None:
        self._comms = comms = comms_of(mesh)
        comms.check_same_collective("hpcshard.Pipeline()")
        stages = comms.pipeline.size
        with comms.world.failing_together():
            settings = _settings(rule, options)
            factories = _named(layers)
            parts = partition(list(factories), stages, _depth(schedule, chunks), costs, cuts)
            seed = whole_number("seed", seed, minimum=0)
            one_of("recompute", recompute, (False, True))
            self._stall_seconds = (
                None if stall_seconds is None else positive("stall_seconds", stall_seconds)
            )
            if not callable(loss):
                raise HpcshardError(f"loss must be a function, not {loss!r}")
        names = list(factories)
        facts = {"layers": names, "schedule": schedule, "the cut": parts, "seed": seed}
        comms.world.require_same("the pipeline", facts)
        self._schedule, self._recompute = schedule, recompute
        self._last_chunk = len(parts) - 1

        mine = {chunk: parts[chunk] for chunk in range(comms.pipeline.rank, len(parts), stages)}
        built = self._build(factories, loss, mine, seed, settings)
        engine = self._engine
        communicators.free_dropped(comms.world.comm)
        self._links = Links(comms.pipeline.split(0, 0), engine.transport, engine.device)
        self._chunks = {
            chunk: Chunk(members, len(names) - 1, engine.device, self._links.progress)
            for chunk, members in built.items()
        }
        self._executors: dict[str, Executor] = {}

    @property
    def layers(self) -> dict[str, Layer]:
        """This stage's layers, by name."""
        return {one.name: one.layer for chunk in self._chunks.values() for one in chunk.layers}

    def step(self, microbatches: Iterable[Microbatch], load: Load) -> StepResult:
        """Train on `sampler.at(step)`, and update the weights. Collective.

        Args:
            microbatches: This replica's share of the step, the same on all of its stages.
            load: Microbatch -> `(inputs, target)`. Only the first and last stages call it.
        """
        microbatches, executor = self._prepare("step", microbatches, load)
        # Before `load` draws from its rng.
        first = copy.deepcopy(microbatches[:1]) if self._comms.audits else []
        try:
            training = self._train(executor, microbatches, load)
            for audit in self._comms.audits:
                self._audit(audit, first, load)
        except HpcshardError:
            self._engine.discard_step()
            raise
        for weight, score in zip(training.weights, training.scores, strict=True):
            self._engine.record_microbatch(weight, score and score.mean)
        return self._engine.step()

    def evaluate(
        self,
        microbatches: Iterable[Microbatch],
        load: Load,
        metric: Callable[[Any, Any], Any] | None = None,
    ) -> float:
        """The mean loss, or the mean metric, of a forward pass over all replicas. Collective.

        Args:
            microbatches: As for `step`.
            load: As for `step`.
            metric: `(output, target)` -> the microbatch's mean, or `(mean, weight)`, in place of
                the loss.
        """
        microbatches, executor = self._prepare("evaluate", microbatches, load)
        evaluation = Evaluation(
            self._chunks, self._last_chunk, microbatches, load, self._objective, metric
        )
        self._run(executor, evaluation.work(), microbatches)
        scores = zip(microbatches, evaluation.scores, strict=True)
        mine = [(score.weight_of(one), float(score.mean)) for one, score in scores if score]
        weighted = [entry for entries in self._comms.world.allgather(mine) for entry in entries]
        terms = [size * loss for size, loss in weighted if size]
        # fsum is exact, so the layout cannot matter, but it refuses opposite infinities.
        total = math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)
        return total / math.fsum(size for size, _ in weighted) if terms else math.nan

    def _train(self, executor: Executor, microbatches: list[Microbatch], load: Load) -> Training:
        shared = self._chunks, self._last_chunk, microbatches, load, self._objective
        training = Training(*shared, self._engine, self._schedule == "zero-bubble", self._recompute)
        self._run(executor, training.work(), microbatches)
        return training

    def _audit(self, audit: Audit, first: list[Microbatch], load: Load) -> None:
        """Each extra microbatch goes through the stages by itself, after the step's own."""
        audit.attach(first)
        for has_one in audit.extras(takes_part=bool(first)):
            if "audit" not in self._executors:
                self._executors["audit"] = self._new_executor("audit", 1)
            self._train(self._executors["audit"], audit.attachment(-1) if has_one else [], load)

    def _build(
        self,
        factories: Mapping[str, Factory],
        loss: Loss,
        parts: Mapping[int, range],
        seed: int,
        settings: Settings,
    ) -> dict[int, list[StageLayer]]:
        """Make this stage's layers and their engine."""
        comms, names = self._comms, list(factories)
        built: dict[int, list[StageLayer]] = {chunk: [] for chunk in parts}
        params: dict[str, Array] = {}
        chunk_of: dict[str, int] = {}
        holder = None
        loss = copy.copy(loss) if isinstance(loss, AdapterLoss) else loss  # Others may use it too.
        with comms.world.failing_together():
            for chunk, part in parts.items():
                for index in part:
                    one = StageLayer(names[index], index, factories[names[index]], seed)
                    if twice := params.keys() & one.initial.keys():
                        raise HpcshardError(f"two layers have the parameter {listed(twice)}")
                    built[chunk].append(one)
                    params |= one.initial
                    chunk_of |= dict.fromkeys(one.initial, chunk)
            if isinstance(loss, AdapterLoss) and self._last_chunk in parts:
                holder = _holder_of(loss, names, comms.replicas.warn)
                params |= holder.initial if holder else {}
                chunk_of |= dict.fromkeys(holder.initial if holder else (), self._last_chunk)
        layers = [*chain.from_iterable(built.values()), *([holder] if holder else [])]
        known = [name for stage in comms.pipeline.allgather(list(params)) for name in stage]
        with comms.world.failing_together():
            if unknown := sorted(settings.ties.keys() - known):
                raise HpcshardError(
                    f"ties: no layer has the parameter {listed(unknown)}. Each use of a weight is "
                    f"in its own layer's params, and the names are {listed(known)}"
                )
        self._engine = engine = make_engine(params, settings, comms, chunk_of)
        self._objective = Objective(loss, len(names), engine.device, holder)
        for one in layers:
            one.bind(engine)
        adapted = {one.name: one.layer for one in layers if isinstance(one.layer, AdapterLayer)}
        with comms.world.failing_together():  # A stage's replicas fail as one.
            for kind in dict.fromkeys(type(one) for one in adapted.values()):
                kind.attach({n: one for n, one in adapted.items() if type(one) is kind}, engine)
        return built

    def _prepare(
        self, mode: str, given: Iterable[Microbatch], load: Load
    ) -> tuple[list[Microbatch], Executor]:
        """Check that all ranks ask for the same. Each replica takes as many turns as any."""
        if any(executor.interrupted for executor in self._executors.values()):
            raise HpcshardError(
                "an earlier step was interrupted with messages under way, so this pipeline cannot "
                "go on. Let such exceptions end the job, and resume from a checkpoint"
            )
        comms = self._comms
        with self._engine.clock.reduce:  # Here the others wait for a rank that is late.
            comms.check_same_collective(f"pipeline.{mode}()")
        microbatches = list(given) if isinstance(given, Iterable) else [given]
        refusal = _refusal(mode, microbatches, load)
        dealt = [] if refusal else [(m.step, m.number, len(m.indices)) for m in microbatches]
        row = [bool(refusal), len(dealt), xxhash.xxh32_intdigest(repr(dealt).encode())]
        with self._engine.clock.reduce:
            rows = comms.world.allgather_rows(np.array(row, np.int64))
        refused, counts, _ = rows.T.tolist()
        if any(refused):
            comms.world.raise_if_any(refusal)
        by_stage = rows.reshape(comms.pipeline.size, -1)
        if (by_stage != by_stage[0]).any() or not any(counts):
            raise HpcshardError(
                f"{mode} needs at least one microbatch, and the same ones on all stages of a "
                "replica. Pass sampler.at(step) on every rank, from a Sampler on the same mesh"
            )
        executor = self._executors.get(mode)
        if executor is None or executor.graph.microbatches != max(counts):
            executor = self._executors[mode] = self._new_executor(mode, max(counts))
        return microbatches, executor

    def _new_executor(self, mode: str, microbatches: int) -> Executor:
        comms = self._comms
        make = evaluation_graph if mode == "evaluate" else partial(training_graph, self._schedule)
        graph = make(comms.pipeline.size, self._last_chunk + 1, microbatches)
        replicas = comms.replicas if self._engine.meets_every_round and mode == "step" else None
        executor = Executor(
            graph, self._links, comms.world, replicas, self._stall_seconds, self._engine.clock
        )
        if mode == "step" and comms.world.rank == 0:
            found = executor.simulation
            log.info(
                "hpcshard: %s on %d microbatches has a bubble of %.1f%%; peak live activations: %s",
                self._schedule,
                microbatches,
                100 * found.bubble,
                [found.peak_items[stage, LIVE] for stage in range(comms.pipeline.size)],
            )
        return executor

    def _run(self, executor: Executor, work: Mapping[str, Work], real: list[Microbatch]) -> None:
        sizes = [len(microbatch.indices) for microbatch in real]
        try:
            executor.run(
                work, sizes + [0] * (executor.graph.microbatches - len(sizes)), self._origin
            )
        finally:
            if executor.interrupted:  # Then the job must end, even if the exception is caught.
                self._comms.mark_interrupted()

    def _origin(self, edge: Edge) -> str:
        ends = {
            task_name(kind, number): chunk.layers[end]
            for number, chunk in self._chunks.items()
            for kind, end in ((FORWARD, -1), (BACKWARD, 0))
        }
        return f"layer {ends[edge.source].name!r}"


def _holder_of(
    loss: AdapterLoss, names: Sequence[str], warn: Callable[[str], None]
) -> StageLayer | None:
    if (layer := loss.layer(warn)) is None:
        return None
    if _LOSS in names:
        raise HpcshardError(f"the loss's parameters are named {_LOSS}.*, so rename layer {_LOSS!r}")
    return StageLayer(_LOSS, len(names), lambda _: layer, 0)


def _settings(rule: Rule, options: Mapping[str, Any]) -> Settings:
    if unknown := sorted(options.keys() - inspect.signature(Settings.checked).parameters):
        raise HpcshardError(
            f"neither Pipeline nor ShardedOptimizer has the option {listed(unknown)}"
        )
    return Settings.checked(rule, **options)


def _named(layers: Sequence[Factory] | Mapping[str, Factory]) -> dict[str, Factory]:
    if not isinstance(layers, Mapping | list | tuple):
        raise HpcshardError(f"layers must be a list or a dict, not a {type(layers).__name__}")
    named = (
        dict(layers) if isinstance(layers, Mapping) else {str(i): f for i, f in enumerate(layers)}
    )
    for name, factory in named.items():
        if not isinstance(name, str) or not name:
            raise HpcshardError(f"layer names must be non-empty strings, not {name!r}")
        if not callable(factory) or (hasattr(factory, "forward") and not inspect.isclass(factory)):
            raise HpcshardError(
                f"layer {name!r} is a {type(factory).__name__}, but must be a factory, so that "
                "only its own stage builds it. Pass `lambda rng: MyLayer(...)`"
            )
    return named


def _depth(schedule: str, chunks: int | None) -> int:
    one_of("schedule", schedule, SCHEDULES)
    if schedule == "interleaved":
        return 2 if chunks is None else whole_number("chunks", chunks)
    if chunks not in (None, 1):
        raise HpcshardError(f'chunks={chunks!r} needs schedule="interleaved", not {schedule!r}')
    return 1


def _refusal(mode: str, microbatches: Sequence[object], load: object) -> HpcshardError | None:
    for microbatch in microbatches:
        if not isinstance(microbatch, Microbatch):
            found = type(microbatch).__name__
            return HpcshardError(
                f"{mode} takes the microbatches of sampler.at(step), not a {found}"
            )
    if not callable(load):
        return HpcshardError(
            f"load must be a function of a microbatch, not a {type(load).__name__}"
        )
    return None
