"""One step's audit: each replica also computes another's first microbatch, to compare checksums.

The script's own loop computes the extra microbatch, as one more item of `sampler.at(step)`. If two
replicas disagree, all compute that microbatch once more, and vote.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.dtypes import Array, HostArray
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.records import RankOnHost
from hpcshard.core.undo import Undo
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.voting import Verdict, partners, vote

_MOST_NAMES = 64  # That a rank sends of what differs.


class Result(NamedTuple):
    """What a checksum is of. These sort in the order in which a pipeline computes them."""

    is_backward: bool
    position: int
    parameter: str = ""
    """Empty for what a chunk of a pipeline hands on to its neighbour."""


Checksums = dict[Result, int]


class Mismatch(NamedTuple):
    """The outcome of a failed audit. Equal on all ranks."""

    source: int
    """The replica whose first microbatch it was."""
    parameters: list[str]
    """Some of those whose gradients differ."""
    pair: tuple[RankOnHost, RankOnHost]
    """Two ranks that disagree."""
    verdict: Verdict
    faulty: list[RankOnHost]
    replicas: int


class AuditedRun(Protocol):
    undo: Sequence[Undo]
    """For what an extra microbatch may change, besides the models."""

    def fail(self, mismatch: Mismatch) -> str:
        """Collective. Returns the error's message."""


class Audit:
    """It is in its mesh's `audits` for one step. `ranks` has all of the mesh's, in its order."""

    def __init__(self, comms: ProcessGroups, ranks: Sequence[RankOnHost]) -> None:
        self._comms, self._ranks = comms, ranks
        self._runs: list[AuditedRun] = comms.auditors[:]
        self.is_extra = False
        """Whether this rank is computing another's microbatch."""
        self.has_seen_loop = self.has_compared = False
        self._mismatch: Mismatch | None = None
        self._message = ""
        self._attached: list[bytes] = []
        self._received: list[bytes] = []
        self._own: Checksums = {}
        self._recorded: Checksums | None = None
        self._rounds = self._extras = 0
        self._is_dealing = False

    def attach(self, value: object) -> int:
        """Keep a part of this replica's first microbatch for those that will compute it too."""
        self._attached.append(pickle.dumps(value))
        return len(self._attached) - 1

    def attachment(self, number: int) -> Any:
        """That part of the extra microbatch."""
        return pickle.loads(self._received[number])

    def dealt(self, own: Sequence[Microbatch]) -> Iterator[Microbatch]:
        """Yield `own` and then, if the loop trains on each item as it comes, the extra ones.

        So a loop that only counts samples or tokens sees none, and gets its usual total.
        """
        if self.is_extra or not own:
            yield from own
            return
        leads = not self._is_dealing  # Another may run in step with this one, as in a zip.
        if leads:
            self._attached = []
        number = self.attach(own[0])  # An earlier loop may have drawn from its rng.
        for _ in (yield from self._lead(own) if leads else self._follow(own)):
            yield self.attachment(number)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """For a pipeline: a block whose results belong to the first of a pass's microbatches."""
        return self._recording(self._recorded if self.is_extra else self._own)

    def observer(self, layout: Layout, device: Device) -> Callable[[Bucket, Array], None] | None:
        """For a round that begins now: what takes its buckets, if they are to be compared."""
        self._rounds += 1
        is_compared = self._recorded is not None
        return functools.partial(self._note_bucket, layout, device) if is_compared else None

    def note(self, result: Result, device: Device, arrays: Iterable[Array | None]) -> None:
        """Add arrays to the checksum that is being recorded."""
        assert self._recorded is not None
        for array in (array for array in arrays if array is not None):
            holder = device if device.holds(array) else device.host()
            checksum = holder.checksum(holder.flattened(array, copy=False))
            self._recorded[result] = _hash_of((self._recorded.get(result), checksum))

    def stand_by(self) -> None:
        """Take part in the messages, for a replica that has no microbatch."""
        for _ in self.extras(takes_part=False):
            pass

    def extras(self, *, takes_part: bool) -> Iterator[bool]:
        """Yield once for each extra microbatch, with whether this replica has one. Collective."""
        me, own, self._own = self._comms.replicas.rank, self._own, {}
        working = self._table([takes_part]).min(axis=0).nonzero()[0].tolist()
        hosts = {replica: tuple(one.host for one in self._stages(replica)) for replica in working}
        self.has_seen_loop = True
        if len(hosts) < 2 or self._mismatch:
            return
        sources, self.has_compared = partners(hosts), True
        extra = yield from self._computed(sources)
        table = self._table([_total(own), _total(extra)])
        disputes = {r: s for r, s in sources.items() if (table[:, r, 1] != table[:, s, 0]).any()}
        if disputes:
            source = min(disputes.values())
            again = yield from self._computed(dict.fromkeys(hosts, source))
            results = [own] * (me == source) + [extra] * (sources.get(me) == source)
            results += [again] * (me in hosts)
            self._mismatch = self._judged(source, results, hosts, disputes)

    def raise_if_failed(self) -> None:
        """Collective. Before any optimizer's update, and at the step's end."""
        if self._mismatch:
            while self._runs:
                self._message = self._runs.pop().fail(self._mismatch)
            raise HpcshardError(self._message)

    def _lead(self, own: Sequence[Microbatch]) -> Generator[Microbatch, None, Iterable[object]]:
        """Yields `own`, and returns what has an item for each extra microbatch."""
        steps, rounds, first = self._steps_taken(), self._rounds, Checksums()
        self._is_dealing = True
        try:
            with self._recording(first):
                yield own[0]
            trains = self._rounds > rounds
            yield from own[1:]
        finally:
            self._is_dealing = False
        if not trains or steps != self._steps_taken():
            return ()
        self._own = first
        next(iter(self._comms.reducers.values())).meet_for_audit()
        return self.extras(takes_part=True)

    def _follow(self, own: Sequence[Microbatch]) -> Generator[Microbatch, None, Iterable[object]]:
        seen = self._extras
        yield from own
        return itertools.takewhile(
            lambda count: self.is_extra and self._extras == count, itertools.count(seen + 1)
        )

    @contextlib.contextmanager
    def _recording(self, checksums: Checksums | None) -> Iterator[None]:
        outer, self._recorded = self._recorded, checksums
        try:
            yield
        finally:
            self._recorded = outer

    def _computed(self, sources: Mapping[int, int]) -> Generator[bool, None, Checksums]:
        """Has each replica in `sources` compute the first microbatch of the one that it names."""
        replicas, checksums = self._comms.replicas, Checksums()
        wanted = (sources.get(other) == replicas.rank for other in range(replicas.size))
        sent = replicas.all_to_all([self._attached * is_wanted for is_wanted in wanted])
        self._received = sent[sources.get(replicas.rank, replicas.rank)]
        with contextlib.ExitStack() as stack:
            for undo in (u for owner in (*self._runs, *self._comms.engines) for u in owner.undo):
                stack.enter_context(undo())
            stack.enter_context(self._recording(checksums))
            self.is_extra, self._extras = True, self._extras + 1
            try:
                yield replicas.rank in sources
            except GeneratorExit:
                log.error(
                    "hpcshard: rank %d left the loop at an audit's extra microbatch, which is "
                    "another rank's. With audit_every, load each one's data as it comes",
                    replicas.job_rank,
                )
                self._comms.mark_interrupted()  # The others wait for this one's checksums.
                raise
            finally:
                self.is_extra = False
        return checksums

    def _judged(
        self,
        source: int,
        results: list[Checksums],
        hosts: Mapping[int, tuple[str, ...]],
        disputes: Mapping[int, int],
    ) -> Mismatch:
        """`results` are this rank's of the disputed microbatch. Collective."""
        world, replicas = self._comms.world, self._comms.replicas
        totals = world.allgather(list(map(_total, results)))
        votes = {r: list(zip(*totals[r :: replicas.size], strict=True)) for r in hosts}
        winner, verdict = vote(votes, hosts, source, disputes)
        speaker = min(replica for replica in votes if winner in votes[replica])
        right = replicas.broadcast(
            results[votes[speaker].index(winner)] if replicas.rank == speaker else None, speaker
        )
        wrong = {key for one in results for key in one | right if one.get(key) != right.get(key)}
        found = world.allgather(sorted(wrong)[:_MOST_NAMES])
        # An error spreads along a pipeline, so the stage at fault is the one that differs first.
        firsts: dict[int, int] = {}
        for _, rank in sorted((keys[0], rank) for rank, keys in enumerate(found) if keys):
            firsts.setdefault(rank % replicas.size, rank)
        first = next((rank for r, rank in firsts.items() if r != speaker), firsts.get(speaker, 0))
        stage, replica = divmod(first, replicas.size)
        keys = [*found[first], *(key for some in found[replica :: replicas.size] for key in some)]
        return Mismatch(
            source,
            list(dict.fromkeys(key.parameter for key in keys if key.parameter)),
            (self._ranks[first], self._stages(speaker)[stage]),
            verdict,
            sorted(self._ranks[rank] for rank in firsts.values() if verdict is Verdict.OUTVOTED),
            len(hosts),
        )

    def _note_bucket(self, layout: Layout, device: Device, bucket: Bucket, data: Array) -> None:
        for part in bucket.segments:
            result = Result(True, -bucket.chunk, layout.tensors[part.tensor].name)
            self.note(result, device, [data[part.offset : part.offset + part.length]])

    def _table(self, row: Sequence[int]) -> HostArray:
        """All ranks' rows, by stage and replica."""
        rows = self._comms.world.allgather_rows(np.array(row, np.uint64))
        return rows.reshape(self._comms.pipeline.size, -1, len(row))

    def _stages(self, replica: int) -> Sequence[RankOnHost]:
        return self._ranks[replica :: self._comms.replicas.size]

    def _steps_taken(self) -> int:
        return sum(engine.steps_taken for engine in self._comms.engines)


def _total(checksums: Checksums) -> int:
    return _hash_of(sorted(checksums.items()))


def _hash_of(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
