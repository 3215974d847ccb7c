"""Restores an optimizer from a checkpoint of any layout: wholly, or not at all."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from hpcshard.checkpoint.frozen import frozen_files_of
from hpcshard.checkpoint.index import Entry, Index, parse_index, read_index_bytes
from hpcshard.checkpoint.plan import Copy, plan_reads
from hpcshard.checkpoint.reader import Reader
from hpcshard.checkpoint.saving import Snapshot, environment_of
from hpcshard.comm.consensus import Group
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import DTYPES, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import array_keys, bytes_of, decode, known_dtype, name_of
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket
from hpcshard.sharding.loss_scale import LossScale
from hpcshard.sharding.rules import title_of
from hpcshard.sharding.state import MASTER, MODEL, WEIGHT, ResumeHistory

T = TypeVar("T")
DtypeAndShape: TypeAlias = tuple[str, tuple[int, ...]]

_REMEDY = "To start from its weights alone, use hpcshard.load_weights"
_MESSAGE_BYTES = 1 << 30


def load_checkpoint(
    folder: Path, engine: Engine, sampler: Mapping[str, int] | None = None
) -> tuple[Index, Any]:
    """Restore `engine`, and return the index and `extra`. Collective. An error changes nothing."""
    world = engine.comms.world
    engine.wait_for_weights()
    index = parse_index(on_first_rank(world, lambda: read_index_bytes(folder)), folder)
    engine.mark_start()
    with world.failing_together():
        changed = _own_buffers(engine.stateful[MODEL].dump() if MODEL in engine.stateful else [])
    carried = _own_buffers(_model_records(index))
    _check_model(folder, index, engine, changed | carried)
    _check_sampler(folder, index, sampler)
    attachments = _attachments_for(index, engine)
    plan = plan_reads(index, engine.layout, engine.slice_index)

    with contextlib.closing(Reader(folder, index)) as reader:
        keys = array_keys([index.extra, *attachments.values()])
        arrays = shared_arrays(reader, {key: index.arrays[key] for key in keys}, engine)
        names = index.buffers.keys() & {*engine.buffers, *changed} - carried
        buffers = shared_arrays(reader, {name: index.buffers[name] for name in names}, engine)
        with world.failing_together():
            for _, copies in plan:
                for span, _ in copies:
                    reader.check(span.part, span.file)
            states = _whole_states(reader, engine)
            rollback = _Rollback(engine, attachments)
        try:
            with world.failing_together():
                for bucket, copies in plan:
                    _read_slices(reader, engine, bucket, copies)
            with world.failing_together():
                for name, value in attachments.items():
                    engine.stateful[name].restore(decode(value, arrays.__getitem__))
        except HpcshardError:
            rollback.apply()
            raise

    for name, array in buffers.items():
        engine.buffers[name].restore(array)
    for name in list(states):  # One at a time, since a rule may copy what it gets.
        engine.whole.optimizer_of[name].restore(name, states.pop(name))
    frozen_files_of(engine).remember(folder, index)
    _restore_counts(index, engine)
    engine.discard_step()
    engine.all_gather_params()
    engine.finite.begin()
    engine.mark_intact()
    _continue_history(index, engine)
    return index, decode(index.extra, arrays.__getitem__)


class _Rollback:
    """What a load overwrites, kept because data are verified only where they land.

    Before the first update, as on a resume, that is only the weights and masters.
    """

    def __init__(self, engine: Engine, attachments: Iterable[str]) -> None:
        self._engine, self._is_fresh = engine, not engine.counters.updates.any()
        self._snapshot = Snapshot(
            engine,
            (
                (bucket, slot)
                for bucket in engine.layout.stored_buckets
                for slot in engine.slots(bucket)
                if slot in (WEIGHT, MASTER) or not self._is_fresh
            ),
        )
        self._snapshot.take()
        self._attachments = {name: engine.stateful[name].dump() for name in attachments}

    def apply(self) -> None:
        engine = self._engine
        self._snapshot.restore()
        if self._is_fresh:
            for bucket in engine.layout.updated_buckets:
                for slot in engine.slots(bucket).keys() - {WEIGHT, MASTER}:
                    zeros = np.zeros(bucket.slice_length, engine.slots(bucket)[slot])
                    engine.write(bucket, slot, zeros)
        for name, value in self._attachments.items():
            engine.stateful[name].restore(value)


def _read_slices(reader: Reader, engine: Engine, bucket: Bucket, copies: list[Copy]) -> None:
    """Fill a bucket's slots. An unsaved moment starts from zero, a master from its weight."""
    slices: dict[str, HostArray] = {}
    for slot, dtype in engine.slots(bucket).items():
        live = engine.owned(bucket, slot)
        is_live = isinstance(live, np.ndarray)
        values = slices[slot] = live if is_live else np.zeros(bucket.slice_length, DTYPES[dtype])
        for span, offset in copies:
            where = slice(offset, offset + span.length)
            if slot in reader.index.parts[span.part].stores[span.store].slots:
                reader.read(span, slot, values[where])
            else:
                values[where] = slices[WEIGHT][where] if slot == MASTER else 0
        if not is_live:
            engine.write(bucket, slot, values)


def _whole_states(reader: Reader, engine: Engine) -> dict[str, dict[str, Any]]:
    """Of the whole tensors that this rank updates. One that was frozen starts afresh."""
    index, held = reader.index, engine.whole.held
    return {
        name: decode(index.state.get(name, {}), lambda key: reader.array(index.arrays[key]))
        for name in held
        if name in index.state or engine.counters.updates[held[name]]
    }


def _restore_counts(index: Index, engine: Engine) -> None:
    moments, updates = engine.settings.moments, np.zeros_like(engine.counters.updates)
    for number, tensor in enumerate(engine.layout.tensors):
        name = tensor.tie or tensor.name
        saved_slots = index.store_of(index.parameters[name]).slots
        has_moments = saved_slots.keys() >= set(moments.get(tensor.rule, ()))
        goes_on = has_moments and tensor.stored and not tensor.frozen
        updates[number] = index.updates.get(name, 0) if goes_on else 0
    counters = replace(engine.counters, step=index.step, updates=updates, skipped=index.skipped)
    if isinstance(engine.settings.loss_scale, LossScale) and (saved := index.loss_scale):
        counters = replace(counters, loss_scale=saved.value, good_steps=saved.good_steps)
    engine.restore(counters)


def _attachments_for(index: Index, engine: Engine) -> dict[str, Any]:
    """The adapters' saved state: from the same stage, or else from the first that has it."""
    pipeline = engine.comms.pipeline
    saved: dict[str, Any] = {}
    for stage in (*reversed(index.attachments), *index.attachments[pipeline.rank :][:1]):
        saved |= stage
    attached = {name for names in pipeline.allgather(list(engine.stateful)) for name in names}
    if records := _model_records(index):
        saved[MODEL] = records
    elif MODEL not in attached:
        saved.pop(MODEL, None)
    if unused := sorted(saved.keys() - attached):
        engine.comms.world.warn(f"nothing here takes the checkpoint's state of {listed(unused)}")
    if unsaved := sorted(attached - saved.keys() - {MODEL}):
        engine.comms.world.warn(f"the checkpoint has no state for {listed(unsaved)}")
    # The model goes last, since a rollback would not undo its pruning.
    names = sorted(engine.stateful, key=lambda name: name == MODEL)
    return {name: saved[name] for name in names if name in saved}


def _model_records(index: Index) -> list[Any]:
    found = (stage.get(MODEL) for stage in index.attachments)
    return [record for records in found if isinstance(records, list) for record in records]


def _own_buffers(records: list[Any]) -> set[str]:
    """Those whose form the run has changed, or that are no arrays."""
    return {r["name"] for r in records if isinstance(r, dict) and r.get("kind") == "buffer"}


def shared_arrays(
    reader: Reader, entries: Mapping[str, Entry], engine: Engine
) -> dict[str, HostArray]:
    """Arrays that all replicas of this stage need. The first reads them. Collective."""
    replicas, arrays = engine.comms.replicas, {}
    with engine.comms.world.failing_together():
        if replicas.rank == 0:
            arrays = {name: reader.array(entry) for name, entry in entries.items()}
    for name, entry in sorted(entries.items()):
        if name not in arrays:
            arrays[name] = np.empty(entry.shape, known_dtype(entry.dtype))
        broadcast_into(replicas, bytes_of(arrays[name]))
    return arrays


def model_of(engine: Engine) -> tuple[dict[str, DtypeAndShape], dict[str, DtypeAndShape]]:
    """The parameters and the buffers of all stages. Collective."""
    comms = engine.comms
    with comms.world.failing_together():
        arrays = ((name, buffer.dump()) for name, buffer in engine.buffers.items())
        mine = {name: (name_of(a.dtype) or str(a.dtype), tuple(a.shape)) for name, a in arrays}
    with comms.world.failing_together():
        comms.replicas.require_same("the buffers", dict(sorted(mine.items())))
    buffers = dict(item for stage in comms.pipeline.allgather(mine) for item in stage.items())
    return {name: (t.dtype, t.shape) for name, t in engine.model.parameters.items()}, buffers


def _check_model(folder: Path, index: Index, engine: Engine, any_form: set[str]) -> None:
    """Refuse a checkpoint of another model or rule. Collective.

    The buffers that any stage names in `any_form` may differ, or be missing on either side.
    """
    parameters, buffers = model_of(engine)
    any_form = any_form.union(*engine.comms.pipeline.allgather(any_form))
    for noun, entries, here in (
        ("parameter", index.parameters, parameters),
        ("buffer", index.buffers, buffers),
    ):
        saved = {name: (e.dtype, e.shape) for name, e in entries.items() if name not in any_form}
        here = {name: meta for name, meta in here.items() if name not in any_form}
        if saved != here:
            problems = "; ".join(_differences(noun, saved, here))
            raise HpcshardError(f"{folder} is a checkpoint of another model: {problems}. {_REMEDY}")
    with engine.comms.world.failing_together():  # Each stage knows only its own rules.
        for name, rule in engine.rule_names().items():
            if (saved_rule := index.rules.get(name, rule)) != rule:
                raise HpcshardError(
                    f"{folder} holds the state of {title_of(saved_rule)}, but this optimizer's "
                    f"rule is {title_of(rule)}, for {name!r}. {_REMEDY}"
                )


def _check_sampler(folder: Path, index: Index, sampler: Mapping[str, int] | None) -> None:
    saved = index.sampler or {}
    changes = [
        f"{name}={saved[name]}, not {name}={value}"
        for name, value in (sampler or {}).items()
        if saved.get(name, value) != value
    ]
    if changes:
        raise HpcshardError(
            f"{folder} was trained with the sampler's {' and '.join(changes)}, so samples would be "
            "repeated or missed. Restore the settings, or start a new run folder from its weights "
            "with hpcshard.load_weights"
        )


def _differences(
    noun: str, saved: dict[str, DtypeAndShape], here: dict[str, DtypeAndShape]
) -> list[str]:
    problems = []
    if lacking := [name for name in here if name not in saved]:
        problems.append(f"it lacks the {noun}s {listed(lacking)}")
    if surplus := [name for name in saved if name not in here]:
        problems.append(f"it has the {noun}s {listed(surplus)}, which this model lacks")
    if changed := [name for name in here if saved.get(name, here[name]) != here[name]]:
        name, others = changed[0], len(changed) - 1
        there, now = (f"{dtype} {shape}" for dtype, shape in (saved[name], here[name]))
        more = f", and {others} more differ" if others else ""
        problems.append(f"{noun} {name!r} is {there} there but {now} here{more}")
    return problems


def _continue_history(index: Index, engine: Engine) -> None:
    """Carry the history on, and warn of what may change the bits. Collective."""
    world, grid = engine.comms.world, engine.comms.grid
    meshes = [(resize.step, resize.mesh) for resize in index.history]
    resized = () if meshes[-1][1] == grid else ((index.step, grid),)
    engine.restore(engine.counters, ResumeHistory((*meshes, *resized), index.sampler))

    changes = [
        f"{name} was {index.environment[name]} and is now {now}"
        for name, now in environment_of(engine).items()
        if index.environment.get(name, now) != now
    ]
    first = world.first_rank_with(bool(changes))
    if first is not None:
        rank, changes = world.broadcast((world.job_rank, changes), first)
        world.warn(
            f"on rank {rank}, {'; '.join(changes)}. Training goes on from step {index.step}, but "
            "its bits may differ from those of an uninterrupted run"
        )


def on_first_rank(group: Group, action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give all ranks its result or its HpcshardError. Collective."""
    with group.failing_together():
        result = action() if group.rank == 0 else None
    return group.broadcast(result)


def broadcast_into(group: Group, data: memoryview) -> None:
    for start in range(0, len(data), _MESSAGE_BYTES):
        group.comm.Bcast(data[start : start + _MESSAGE_BYTES])
