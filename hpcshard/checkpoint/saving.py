"""One save: capture the state with all ranks, write its files, and commit on rank 0."""

import functools
import mmap
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import threadpoolctl

from hpcshard.checkpoint.aggregation import Aggregation, DataFile, templates_for
from hpcshard.checkpoint.files import created, write_at
from hpcshard.checkpoint.folders import Destination
from hpcshard.checkpoint.frozen import Links, frozen_files_of, frozen_hashes
from hpcshard.checkpoint.index import (
    WEIGHT,
    DynamicScale,
    Entry,
    Index,
    Piece,
    Resize,
    file_key,
    file_name,
    index_bytes,
)
from hpcshard.checkpoint.plan import (
    FROZEN,
    PartPlan,
    Source,
    entries_of,
    placed,
    plan_parts,
    shapes_of,
    stores_of,
)
from hpcshard.checkpoint.writer import Slices, StoreShape, write_file
from hpcshard.comm.consensus import Group
from hpcshard.core.dtypes import DTYPES, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import encode, host_copy, name_of
from hpcshard.core.version import VERSION
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket
from hpcshard.sharding.loss_scale import LossScale

_CACHE_BYTES = 32 << 20
_LIBRARIES = ("numpy", "torch", "cupy")


class Snapshot:
    """A copy of some of a rank's slices, in host memory."""

    def __init__(
        self, engine: Engine, slices: Iterable[tuple[Bucket, str]], *, reused: bool = False
    ) -> None:
        self._engine = engine
        typed = [(b, slot, DTYPES[engine.slots(b)[slot]]) for b, slot in slices]
        size = sum(bucket.slice_length * dtype.itemsize for bucket, _, dtype in typed)
        host = engine.device.host()
        try:  # Beside a GPU, `zeros` gives pinned memory, which is slow to get and quick to fill.
            memory = (host.zeros if reused else host.empty)(size, np.dtype(np.uint8))
        except MemoryError:
            raise HpcshardError(
                f"there is no memory for a copy of this rank's state ({size >> 20} MiB). "
                "Use more ranks, or save with async_save=False"
            ) from None
        if reused:  # Fresh pages cost as much again as the copy: pay before training starts.
            memory[:: mmap.PAGESIZE] = 0
        self._copies: dict[tuple[int, str], HostArray] = {}
        for bucket, slot, dtype in typed:
            length = bucket.slice_length * dtype.itemsize
            self._copies[bucket.index, slot], memory = memory[:length].view(dtype), memory[length:]
        self._streaming = reused and size > _CACHE_BYTES

    def take(self) -> None:
        for (index, slot), copy in self._copies.items():
            bucket = self._engine.layout.buckets[index]
            if self._streaming and isinstance(live := self._engine.owned(bucket, slot), np.ndarray):
                self._engine.optimizer_device.pack(copy, [(0, live)], streaming=True)
            else:
                self._engine.read(bucket, slot, copy)

    def restore(self) -> None:
        for (index, slot), copy in self._copies.items():
            self._engine.write(self._engine.layout.buckets[index], slot, copy)

    def read(self, bucket: Bucket, slot: str) -> HostArray:
        return self._copies[bucket.index, slot]


@dataclass
class _Report:
    """What a rank tells rank 0 at each save. Most of it comes from each stage's first replica."""

    sources: list[Source] = field(default_factory=list)
    updates: dict[str, int] = field(default_factory=dict)
    rules: dict[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    buffers: dict[str, Entry] = field(default_factory=dict)
    arrays: dict[str, Entry] = field(default_factory=dict)
    attachments: dict[str, Any] = field(default_factory=dict)


class Save:
    """A captured state on its way to disk. Only rank 0 has the index."""

    def __init__(
        self,
        destination: Destination,
        files: list[DataFile],
        index: Index | None,
        unverified: Links | None,
    ) -> None:
        self.destination, self.index = destination, index
        self._files, self._unverified = files, unverified
        self.cancelled = threading.Event()
        self._inner: list[Save] = []

    def include(self, inner: "Save") -> None:
        """Write and commit a further optimizer's save with this one."""
        inner.cancelled = self.cancelled
        self._inner.append(inner)

    def is_written(self) -> bool:
        """On rank 0: whether all ranks' files are on disk."""
        return not any(s.index and s.destination.missing(s.index) for s in (*self._inner, self))

    def write(self) -> None:
        to = self.destination
        for inner in self._inner:
            inner.write()
        if self._unverified:
            self._unverified.verify()
        if self.index:
            data = index_bytes(self.index)
            with created(to.index_path) as descriptor:
                write_at(descriptor, [memoryview(data)], 0)
        for file in self._files:
            path = to.folder / file_name(file.part, file.number, to.suffix)
            slices = functools.partial(self._until_cancelled, file.slices)
            write_file(path, file.template, file_key(to.id, file.part, file.number), slices)

    def commit(self, confirm: Callable[[], None] = lambda: None) -> None:
        for inner in self._inner:
            inner.commit()
        if self.index:
            self.destination.commit(self.index, confirm)

    def discard(self) -> None:
        if self.index:
            self.destination.discard()

    def complete(self, world: Group, commit: Callable[["Save"], None]) -> None:
        """Write, agree and commit, here and now. Collective, unlike the other methods."""
        try:
            with world.failing_together():
                self.write()
            with world.failing_together():
                commit(self)
        except HpcshardError:
            self.discard()
            world.barrier()  # Or a rank that ends the job could cut the cleaning short.
            raise

    def _until_cancelled(self, slices: Slices, store: str, slot: str) -> Iterator[HostArray]:
        for values in slices(store, slot):
            if self.cancelled.is_set():
                raise HpcshardError(f"the save to {self.destination.path} was cancelled")
            yield values


class Saver:
    """Holds what all saves of one optimizer share. Construction and `capture` are collective."""

    def __init__(
        self,
        engine: Engine,
        sampler: Mapping[str, int] | None = None,
        *,
        snapshots: bool = False,
    ) -> None:
        self._engine, self._sampler = engine, None if sampler is None else dict(sampler)
        comms, world = engine.comms, engine.comms.world
        self._stores = stores_of(engine.layout)
        self._shapes = shapes_of(engine.layout, comms.pipeline.rank, engine.slots)
        with world.failing_together():
            slices = self._slices(name for name in self._shapes if not name.startswith(FROZEN))
            self._snapshot = Snapshot(engine, slices, reused=True) if snapshots else None
        is_first = comms.replicas.rank == 0
        stage = (self._shapes, entries_of(engine.layout, comms.pipeline.rank)) if is_first else None
        ranks = world.gather((socket.gethostname(), engine.slice_index, stage))
        self._nodes = [node for node, _, _ in ranks]
        """Only rank 0 has them, so only its plans hold anything."""
        sources: list[Source] = []
        entries: dict[str, Entry] = {}
        for first, (_, _, stage) in enumerate(ranks):
            if stage:
                replicas = range(first, first + comms.replicas.size)
                holders = sorted(replicas, key=lambda rank: ranks[rank][1])
                sources += [Source(name, (*holders,), stores) for name, stores in stage[0].items()]
                entries |= stage[1]
        self._plans = world.broadcast(plan_parts(sources, self._nodes))
        """Of the sliced parts. Those of arrays can change, so each save plans them."""
        self._templates = templates_for(self._plans, world.rank)
        self._parameters = placed(entries, self._plans)
        self._environment = environment_of(engine) if comms.world.rank == 0 else {}

    def capture(
        self,
        path: Path,
        extra: object,
        *,
        snapshot: bool,
        is_clean: bool = False,
        run: object = None,
        others: "Mapping[str, Saver] | None" = None,
    ) -> Save:
        """A save of the present state. Without `snapshot`, that must stay until it is written.

        `is_clean` is as in `Destination.prepare`. `others` are those of further optimizers.
        """
        prepare = functools.partial(Destination.prepare, path, is_clean=is_clean)
        save = self._capture(prepare, {"extra": extra, "run": run}, snapshot)
        try:
            for name, other in (others or {}).items():
                prepare = functools.partial(save.destination.for_optimizer, name)
                save.include(other._capture(prepare, {}, snapshot))
        except HpcshardError:
            save.discard()
            self._engine.comms.world.barrier()
            raise
        if save.index and others:
            save.index = msgspec.structs.replace(save.index, optimizers=tuple(others))
        return save

    def _capture(
        self, prepare: Callable[[], Destination], values: Mapping[str, object], snapshot: bool
    ) -> Save:
        """Rank 0's `values` go into the index, under their keys."""
        engine, world = self._engine, self._engine.comms.world
        engine.wait_for_weights()
        for check in engine.save_checks:
            check()
        with world.failing_together():
            engine.require_intact()
            report, encoded, own = self._report(values)
        reports = world.gather(report)
        with world.failing_together():
            destination = prepare() if world.rank == 0 else None
        whole = plan_parts([source for each in reports for source in each.sources], self._nodes)
        to, whole = world.broadcast((destination, whole))
        assert to is not None
        index = self._index(to, reports, whole, encoded) if world.rank == 0 else None
        has_frozen = any(tensor.frozen for tensor in engine.model.parameters.values())
        shared, hashes = frozen_files_of(engine), index.frozen if index else {}
        links = shared.link(engine, hashes, to, verify=not snapshot) if has_frozen else None
        plans = [plan for plan in self._plans if not (links and plan.sources[0].kind == FROZEN)]
        try:
            with world.failing_together():
                for plan in plans:
                    for name in self._shapes.keys() & {source.name for source in plan.sources}:
                        # What a rank sends is copied anyway.
                        own[name] = self._reader(name, snapshot and world.rank in plan.writers)
                templates = self._templates | templates_for(whole, world.rank)
                aggregation = Aggregation(world, [*plans, *whole], templates, own)
        except HpcshardError:
            Save(to, [], index, None).discard()
            world.barrier()  # As in `Save.complete`.
            raise
        aggregation.run()
        written = world.gather({f.part: f.template.part for f in aggregation.files if not f.number})
        if index:
            parts = {name: part for each in written for name, part in each.items()}
            index = msgspec.structs.replace(index, parts=parts)
            index = _with_links(index, links.index) if links else index
            if has_frozen:
                shared.remember(to.path, index)
        return Save(to, aggregation.files, index, links if snapshot else None)

    def _slices(self, sources: Iterable[str]) -> list[tuple[Bucket, str]]:
        stores = (self._stores[store.name] for name in sources for store in self._shapes[name])
        return [(b, slot) for b in chain.from_iterable(stores) for slot in self._engine.slots(b)]

    def _reader(self, name: str, copied: bool) -> Slices:
        """This rank's slices of a source: the live ones, or a copy that is taken now."""
        snapshot = self._snapshot if copied else None
        if copied and name.startswith(FROZEN):
            snapshot = Snapshot(self._engine, self._slices([name]))
        if snapshot:
            snapshot.take()
        source = snapshot or self._engine
        check = self._engine.finite.checker(self._engine.steps_taken)

        def slices(store: str, slot: str) -> Iterator[HostArray]:
            for bucket in self._stores[store]:
                values = source.read(bucket, slot)
                if slot == WEIGHT:  # As they are written, which costs a background save no pause.
                    check(bucket, values)
                yield values

        return slices

    def _report(self, values: Mapping[str, object]) -> tuple[_Report, Any, dict[str, Slices]]:
        """With the encoded `values`, and the arrays that this rank has whole, by their source."""
        engine, comms, whole = self._engine, self._engine.comms, self._engine.whole
        report = _Report(frozen=frozen_hashes(engine))
        arrays, state = _Arrays(f"arrays{comms.pipeline.rank}"), _Arrays(f"state{comms.world.rank}")
        for name, index in whole.held.items():
            is_own = whole.owners[name] == comms.replicas.rank
            if is_own and not engine.layout.tensors[index].is_alias:
                slots = whole.optimizer_of[name].dump(name)
                report.state[name] = encode(f"the optimizer's state of {name!r}", slots, state.keep)
        dumps = {name: attachment.dump() for name, attachment in engine.stateful.items()}
        buffers = {name: buffer.dump() for name, buffer in engine.buffers.items()}
        own = values if comms.world.rank == 0 else {}
        encoded = {key: encode(key, value, arrays.keep) for key, value in own.items()}
        if comms.replicas.rank == 0:
            report.attachments = {n: encode(n, v, arrays.keep) for n, v in dumps.items()}
            for name, value in buffers.items():
                report.buffers[name] = arrays.add(host_copy(f"buffer {name!r}", value))
            counts = zip(engine.layout.tensors, engine.counters.updates.tolist(), strict=True)
            report.updates = {t.name: n for t, n in counts if not (t.frozen or t.is_alias)}
            report.rules, report.ties = engine.rule_names(), engine.settings.ties | engine.aliases
        filled = [each for each in (arrays, state) if each.stores]
        report.sources = [Source(each.name, (comms.world.rank,), each.shapes()) for each in filled]
        report.arrays = arrays.kept | state.kept
        return report, encoded, {each.name: each.slices for each in filled}

    def _index(
        self, destination: Destination, reports: list[_Report], whole: list[PartPlan], values: Any
    ) -> Index:
        """All but its parts, which their writers lay out."""
        engine, counters = self._engine, self._engine.counters
        scale = DynamicScale(counters.loss_scale, counters.good_steps)
        merged: dict[str, Any] = {
            key: {name: value for report in reports for name, value in vars(report)[key].items()}
            for key in vars(reports[0]).keys() - {"attachments", "sources"}
        }
        merged |= {key: placed(merged[key], whole) for key in ("buffers", "arrays")}
        return Index(
            id=destination.id,
            suffix=destination.suffix,
            step=engine.steps_taken,
            skipped=counters.skipped,
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            loss_scale=scale if isinstance(engine.settings.loss_scale, LossScale) else None,
            sampler=self._sampler or engine.history.sampler,
            environment=self._environment,
            history=tuple(Resize(*entry) for entry in engine.history.meshes),
            parts={},
            parameters=self._parameters,
            attachments=tuple(r.attachments for r in reports[:: engine.layout.replicas]),
            **merged,
            **values,
        )


def _with_links(index: Index, linked: Index) -> Index:
    """`index`, with its frozen weights where `linked` has them."""
    parts, parameters = index.parts | linked.parts, index.parameters | linked.parameters
    return msgspec.structs.replace(index, parts=parts, parameters=parameters)


class _Arrays:
    """Unsliced arrays of one rank: a source with a store for each dtype and a bucket for each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stores: defaultdict[str, list[HostArray]] = defaultdict(list)
        self.kept: dict[str, Entry] = {}

    def add(self, array: HostArray) -> Entry:
        dtype = name_of(array.dtype)
        assert dtype is not None
        piece = Piece(len(self.stores[dtype]), 0, array.size)
        self.stores[dtype].append(array)
        return Entry(dtype, array.shape, self.name, dtype, (piece,))

    def keep(self, array: HostArray) -> str:
        key = f"{self.name}.{len(self.kept)}"
        self.kept[key] = self.add(array)
        return key

    def shapes(self) -> tuple[StoreShape, ...]:
        return tuple(
            StoreShape(dtype, tuple(array.size for array in arrays), ((WEIGHT, dtype),))
            for dtype, arrays in self.stores.items()
        )

    def slices(self, store: str, _slot: str) -> list[HostArray]:
        return self.stores[store]


def environment_of(engine: Engine) -> dict[str, str]:
    """What a run's bits depend on besides its state."""
    # A part of one microbatch gives the bits of none, unless ranks send sums.
    neutral = (None,) if engine.settings.sends_sums else (None, 1)
    presum = "" if engine.comms.presum in neutral else f", presum={engine.comms.presum}"
    facts = {
        "reduction": f"{engine.settings.reduction} (stage {engine.settings.stage}{presum})",
        "hardware": engine.device.describe(),
        "hpcshard": VERSION,
    }
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    if pools:
        facts["BLAS threads"] = str(max(pool["num_threads"] for pool in pools))
    if "torch" in facts:
        facts["torch threads"] = str(sys.modules["torch"].get_num_threads())
    return facts
