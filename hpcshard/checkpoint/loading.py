"""Restores an optimizer from a checkpoint of any layout: wholly, or not at all."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcshard.checkpoint.elements import bytes_of, known_dtype
from hpcshard.checkpoint.fit import check_fit, check_sampler, kinds_of_buffers
from hpcshard.checkpoint.index import Entry, Index
from hpcshard.checkpoint.index_file import parse_index, read_index_bytes
from hpcshard.checkpoint.plan import Copy, plan_reads
from hpcshard.checkpoint.provenance import continue_from
from hpcshard.checkpoint.reader import Reader
from hpcshard.checkpoint.snapshot import Snapshot
from hpcshard.checkpoint.together import broadcast_into, on_first_rank
from hpcshard.checkpoint.values import array_keys, decode
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import DTYPES, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket
from hpcshard.sharding.settings import LossScale
from hpcshard.sharding.state import MASTER, WEIGHT


def load_checkpoint(
    folder: Path, engine: Engine, sampler: Mapping[str, int] | None = None
) -> tuple[Index, Any]:
    """Returns the index and `extra`. Collective. After an error, the state is as it was."""
    world = engine.comms.world
    engine.wait_for_framework()
    index = parse_index(on_first_rank(world, lambda: read_index_bytes(folder)), folder)
    check_fit(folder, index, engine, kinds_of_buffers(engine))
    check_sampler(folder, index, sampler)
    attachments = _attachments_for(index, engine)
    plan = plan_reads(index, engine.layout, engine.slice_index)

    with contextlib.closing(Reader(folder, index)) as reader:
        keys = array_keys([index.extra, *attachments.values()])
        arrays = _shared_arrays(reader, {key: index.arrays[key] for key in keys}, engine)
        buffers = _shared_arrays(reader, {n: index.buffers[n] for n in engine.buffers}, engine)
        with world.failing_together():
            for _, copies in plan:
                for span, _ in copies:
                    reader.check(span.part, span.file)
            undo = _Undo(engine, attachments)
        try:
            with world.failing_together():
                for bucket, copies in plan:
                    _read_slices(reader, engine, bucket, copies)
            with world.failing_together():
                for name, value in attachments.items():
                    engine.stateful[name].restore(decode(value, arrays.__getitem__))
        except HpcshardError:
            undo.apply()
            raise

    for name, array in buffers.items():
        engine.buffers[name].restore(array)
    _restore_counts(index, engine)
    engine.discard_step()
    engine.all_gather_params()
    continue_from(index, engine)
    return index, decode(index.extra, arrays.__getitem__)


class _Undo:
    """Data are verified where they land, so this keeps what they overwrite.

    Before the first update, as on a resume, that is only the weights.
    """

    def __init__(self, engine: Engine, attachments: Iterable[str]) -> None:
        self._engine, self._is_fresh = engine, not engine.counters.updates.any()
        self._snapshot = Snapshot(
            engine,
            (
                (bucket, slot)
                for bucket in engine.layout.stored_buckets
                for slot in ([WEIGHT] if self._is_fresh else engine.slots(bucket))
            ),
        )
        self._snapshot.take()
        self._attachments = {name: engine.stateful[name].dump() for name in attachments}

    def apply(self) -> None:
        engine = self._engine
        self._snapshot.put_back()
        if self._is_fresh:
            for bucket in engine.layout.updated_buckets:
                engine.seed_master(bucket)
                for slot in engine.settings.moments:
                    zeros = np.zeros(bucket.slice_length, engine.slots(bucket)[slot])
                    engine.write(bucket, slot, zeros)
        for name, value in self._attachments.items():
            engine.stateful[name].restore(value)


def _read_slices(reader: Reader, engine: Engine, bucket: Bucket, copies: list[Copy]) -> None:
    """A slot that was not saved starts afresh: a moment from zero, a master from its weight."""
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


def _restore_counts(index: Index, engine: Engine) -> None:
    moments, updates = set(engine.settings.moments), np.zeros_like(engine.counters.updates)
    for number, tensor in enumerate(engine.layout.tensors):
        name = tensor.tie or tensor.name
        has_moments = index.store_of(index.parameters[name]).slots.keys() >= moments
        goes_on = has_moments and tensor.stored and not tensor.frozen
        updates[number] = index.updates.get(name, 0) if goes_on else 0
    counters = replace(engine.counters, step=index.step, updates=updates)
    if isinstance(engine.settings.loss_scale, LossScale) and (saved := index.loss_scale):
        counters = replace(counters, loss_scale=saved.value, good_steps=saved.good_steps)
    engine.restore(counters)


def _attachments_for(index: Index, engine: Engine) -> dict[str, Any]:
    """Each comes from the same stage if that has it, or else from the first that does."""
    pipeline = engine.comms.pipeline
    saved: dict[str, Any] = {}
    for stage in (*reversed(index.attachments), *index.attachments[pipeline.rank :][:1]):
        saved |= stage
    attached = {name for names in pipeline.allgather(list(engine.stateful)) for name in names}
    if unused := sorted(saved.keys() - attached):
        engine.comms.world.warn(f"nothing here takes the checkpoint's state of {listed(unused)}")
    if unsaved := sorted(attached - saved.keys()):
        engine.comms.world.warn(f"the checkpoint has no state for {listed(unsaved)}")
    return {name: saved[name] for name in engine.stateful if name in saved}


def _shared_arrays(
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
