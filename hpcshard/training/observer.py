"""Writes down a run's state after each step, for `hpcshard check` to compare between launches."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hpcshard.comm.runtime import mpi
from hpcshard.core.dtypes import HostArray, non_finite
from hpcshard.core.errors import HpcshardError
from hpcshard.core.trial import Hashes, Observation, Trial
from hpcshard.core.values import fingerprint, host_copy, is_float, is_tensor
from hpcshard.core.write_guard import make_run_folder
from hpcshard.device.interface import BLOCK
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket, owned_segments
from hpcshard.sharding.state import MODEL, WEIGHT
from hpcshard.training.tracking import BY_RANK, BY_STAGE, Tracker
from hpcshard.training.variables import script_variables

_PIECE = 1 << 20  # Elements that are widened at a time.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MOST_SKIPPED = 50  # A dynamic loss scale takes up to 16 to come down.

Name = tuple[str, str]
"""A kind of state, and a name within it."""


class Observer:
    """For one launch of one run. All is collective. `resources` ends its watch of the steps."""

    _leader: ClassVar["Observer | None"] = None
    """That of the first run to begin a step."""

    def __init__(
        self,
        trial: Trial,
        folder: str,
        engine: Engine,
        tracker: Tracker,
        extra: Callable[[], Any],
        resources: ExitStack,
    ) -> None:
        self._trial, self._folder, self._engine, self._tracker = trial, folder, engine, tracker
        self._extra, self._resources = extra, resources
        self._world = engine.comms.world
        if self._world.rank == 0:
            make_run_folder(Path(folder), trial)
        self._world.barrier()
        self._watched: set[str] = set()
        self._gradients: Counter[Name] = Counter()
        self._first_step, self._updates = engine.steps_taken, 0
        self.has_begun = False

    @property
    def leads(self) -> bool:
        """Whether the launch ends with this run."""
        return Observer._leader is self

    def has_seen_enough(self) -> bool:
        skipped = self._engine.steps_taken - self._first_step - self._updates
        return self.leads and (self._updates >= self._trial.steps or skipped >= _MOST_SKIPPED)

    def observe(self) -> None:
        """Before a launch's first step, and after each."""
        self._engine.comms.check_same_collective("the end of a step")
        Observer._leader = Observer._leader or self
        self._updates += self.has_begun and not self._engine.counters.skipped
        sums, self._gradients, self.has_begun = self._gradients, Counter(), True
        hashes: dict[Name, str] = {}
        for name, engine in self._tracker.engines.items():
            prefix = f"{name}." * bool(name)
            if name not in self._watched:
                self._watched.add(name)
                engine.step_checks.append(note := functools.partial(self._note, prefix, engine))
                self._resources.callback(engine.step_checks.remove, note)
            engine.wait_for_weights()
            _add_slots(sums, prefix, engine)
            with self._world.failing_together():
                hashes.update(_whole_state(prefix, engine))
        tracked = self._tracker.dump()
        for name, (by, states) in tracked.items() if self._world.rank == 0 else ():
            is_ours = type(self._tracker.objects.get(name)).__module__.startswith("hpcshard.")
            kinds = "tracked objects", None if is_ours else "tracked values"
            hashes.update(_leaves(kinds, name, states if by == BY_STAGE else states[0]))
            if by == BY_RANK:
                why = "which differs from rank to rank, and so resumes on no other number"
                hashes["tracked objects", f"{name}, {why}"] = str(len(states))
        everyone = self._world.gather((sums, hashes))
        if not everyone:
            return
        state: defaultdict[str, Hashes] = defaultdict(dict)
        totals: Counter[Name] = Counter()
        for some_sums, some_hashes in reversed(everyone):
            totals.update(some_sums)
            hashes |= some_hashes
        hashes |= {name: f"{total % 2**64:x}" for name, total in totals.items()}
        hashes.update(_leaves(("tracked objects", "run.extra"), "run.extra", self._extra()))
        for (kind, name), found in sorted(hashes.items()):
            state[kind][_legible(name)] = found
        tensors = [t for e in self._tracker.engines.values() for t in e.model.parameters.values()]
        for kind, variables in script_variables([t.shape for t in tensors]).items():
            state[kind] = {_legible(name): found for name, found in variables.items()}
        self._write(dict(state))

    def note_saved(self) -> None:
        if self.has_begun:
            self._write({}, is_saved=True)

    def _note(self, prefix: str, engine: Engine, _: range) -> None:
        for bucket in engine.layout.updated_buckets:
            values = engine.device.download(engine.gradient_sums(bucket))
            if non_finite(values):  # Which NaN a sum gives is up to the processor.
                values = np.where(np.isnan(values), np.nan, values).astype(values.dtype)
            for name, checksum in _checksums(engine, bucket, values):
                self._gradients["gradients", prefix + name] += checksum

    def _write(self, state: dict[str, Hashes], *, is_saved: bool = False) -> None:
        """Of an ensemble, only the member that has the job's first rank is compared."""
        engine, job = self._engine, mpi().COMM_WORLD
        if self._world.rank == 0 and job.rank == 0:
            is_exact = not any(one.settings.sends_sums for one in self._tracker.engines.values())
            folder = _legible(self._folder)
            place = "" if self.leads else folder, engine.steps_taken, self._updates
            self._trial.add(Observation(*place, state, job.size, folder, is_exact, is_saved))


def _add_slots(sums: "Counter[Name]", prefix: str, engine: Engine) -> None:
    for bucket in engine.layout.stored_buckets:
        for slot in engine.slots(bucket):
            kind, suffix = ("weights", "") if slot == WEIGHT else ("optimizer state", f": {slot}")
            for name, checksum in _checksums(engine, bucket, engine.read(bucket, slot)):
                sums[kind, prefix + name + suffix] += checksum


def _checksums(engine: Engine, bucket: Bucket, values: HostArray) -> Iterator[tuple[str, int]]:
    """Of each tensor's part in this rank's slice. All parts add up to the same on any layout."""
    for part in owned_segments(bucket, engine.slice_index):
        tensor = engine.layout.tensors[part.tensor]
        words = values[part.offset :][: part.length].view(f"u{values.itemsize}")
        for at in () if tensor.is_alias else range(0, words.size, _PIECE):
            yield tensor.name, checksum_at(part.start + at, words[at : at + _PIECE])


def checksum_at(start: int, words: HostArray) -> int:
    """Of words from `start` on, a block's edge. Pieces' add up to the whole's, modulo 2**64."""
    blocks = np.zeros((-(-words.size // BLOCK), BLOCK), np.uint64)
    blocks.reshape(-1)[: words.size] = words
    blocks ^= blocks >> np.uint64(32)  # Or the changed signs of two float64s would cancel.
    places = np.arange(len(blocks), dtype=np.uint64) + np.uint64(start // BLOCK)
    return int(_mixed(blocks @ _factors() + _mixed(places)).sum())


@functools.cache
def _factors() -> HostArray:
    """An odd one for each place in a block."""
    return _mixed(np.arange(1, BLOCK + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(words: HostArray) -> HostArray:
    """One to one, and every bit depends on all."""
    for _ in range(2):
        words = words * _GOLDEN
        words ^= words >> np.uint64(29)
    return words


def _whole_state(prefix: str, engine: Engine) -> Iterator[tuple[Name, str]]:
    """What a checkpoint would get from this rank, but for the slots."""
    whole, me = engine.whole, engine.comms.replicas.rank
    for name in (name for name in whole.held if whole.owners[name] == me):
        state = whole.optimizer_of[name].dump(name)
        yield ("optimizer state", prefix + name), fingerprint(name, state).hash
    for name, buffer in engine.buffers.items() if me == 0 else ():
        yield ("buffers", prefix + name), fingerprint(name, buffer.dump()).hash
    for name, part in engine.stateful.items():
        state = part.dump()
        if me == 0 and name == MODEL:
            for record in state:
                yield ("buffers", prefix + record["name"]), fingerprint(name, record).hash
        elif me == 0:  # A framework's counters may differ harmlessly, but its averages may not.
            yield from _leaves(("tracked objects", None), prefix + name, state)


def _leaves(kinds: tuple[str, str | None], path: str, value: Any) -> Iterator[tuple[Name, str]]:
    """`kinds` are that of arrays of floats, and that of other values, if they count."""
    if isinstance(value, Mapping | list | tuple):
        items: Iterable[Any] = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _leaves(kinds, f"{path}.{key}", item)
        return
    try:
        array = host_copy(path, value) if is_tensor(value) or hasattr(value, "flags") else None
        has_floats = array is not None and array.ndim > 0 and is_float(array.dtype.name)
        if kind := kinds[not has_floats]:
            yield (kind, path), fingerprint(path, value if array is None else array).hash
    except HpcshardError:  # A save says what is wrong with it, on all ranks.
        return


def _legible(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode()
