"""One step's audit: each replica also computes another's first microbatch, to compare checksums.

The script's own loop computes the extra microbatch, as one more item of `sampler.at(step)`. If two
replicas disagree, all compute that microbatch once more, and vote.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.dtypes import Array, HostArray
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.records import RankOnHost
from hpcshard.core.undo import Undo
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Bucket, Layout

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
    faulty: list[RankOnHost]
    """Those that were outvoted. Empty if no result had more replicas behind it than all others."""
    replicas: int
    all_disagree: bool


class Audit:
    """It is in its mesh's `audits` for one step. One that is not `is_due` only watches the loop.

    `ranks` has all of the mesh's, in its order.
    """

    def __init__(self, comms: ProcessGroups, ranks: Sequence[RankOnHost], *, is_due: bool) -> None:
        self._comms, self._ranks, self.is_due = comms, ranks, is_due
        self.undo: list[Undo] = []
        """For what an extra microbatch may change, besides the models."""
        self.is_extra = False
        """Whether this rank is computing another's microbatch."""
        self.attached: list[bytes] = []
        """What another rank needs to compute this one's first microbatch, and cannot load."""
        self.received: list[bytes] = []
        """The same for the extra microbatch."""
        self.has_seen_loop = self.has_passed = False
        self.mismatch: Mismatch | None = None
        self._own: Checksums = {}
        self._recorded: Checksums | None = None
        self._rounds = self._extras = 0
        self._source: int | None = None
        self._is_dealing = False

    def dealt(
        self, own: Iterable[Microbatch], first_of: Callable[[int], list[Microbatch]]
    ) -> Iterator[Microbatch]:
        """Yield `own` and then, if the loop trains on each item as it comes, the extra ones.

        So a loop that only counts samples or tokens sees none, and gets its usual total.
        """
        if self._is_dealing or self.is_extra:  # In step with another, as in a zip. That one leads.
            seen = self._extras
            yield from own
            while self._source is not None and self._extras > seen:
                seen = self._extras
                yield from first_of(self._source)
            return
        steps, rounds, trains = self._steps_taken(), self._rounds, False
        self._is_dealing, self.attached, first = True, [], Checksums()
        try:
            for place, item in enumerate(own):
                with contextlib.nullcontext() if place else self._recording(first):
                    yield item
                trains |= not place and self._rounds > rounds
            if not trains or steps != self._steps_taken():
                return
            self._own = first
            if self.is_due:
                next(iter(self._comms.reducers.values())).meet_for_audit()
            for source in self.extras(takes_part=True):
                yield from () if source is None else first_of(source)
        finally:
            self._is_dealing = False

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """For a pipeline: a block whose results belong to the first of a pass's microbatches."""
        return self._recording(self._recorded if self.is_extra else self._own)

    def observer(self, layout: Layout, device: Device) -> Callable[[Bucket, Array], None] | None:
        """For a round that begins now: what takes its buckets, if they are to be compared."""
        self._rounds += 1
        is_compared = self.is_due and self._recorded is not None
        return functools.partial(self._note_bucket, layout, device) if is_compared else None

    def note(self, result: Result, device: Device, arrays: Iterable[Array | None]) -> None:
        """Add arrays to a checksum, if one is being recorded."""
        if self.is_due and (recorded := self._recorded) is not None:
            for array in (array for array in arrays if array is not None):
                holder = device if device.holds(array) else device.host()
                checksum = holder.checksum(holder.flattened(array, copy=False))
                recorded[result] = _hash_of((recorded.get(result), checksum))

    def stand_by(self) -> None:
        """Take part in the messages, for a replica that has no microbatch."""
        for _ in self.extras(takes_part=False):
            pass

    def extras(self, *, takes_part: bool) -> Iterator[int | None]:
        """Yield each replica whose first microbatch this one must now compute. Collective.

        All replicas get as many items. One that has nothing to compute gets None.
        """
        self.has_seen_loop |= takes_part
        if not self.is_due:
            return
        me, own, self._own = self._comms.replicas.rank, self._own, {}
        parts, attachments = self._table([takes_part, bool(self.attached)]).min(axis=0).T
        hosts = {r: tuple(one.host for one in self._stages(r)) for r in parts.nonzero()[0].tolist()}
        if len(hosts) < 2:
            return
        sources = partners(hosts)
        extra = yield from self._computed(sources, has_attachments=attachments.any())
        table = self._table([_total(own), _total(extra)])
        disputed = [s for r, s in sources.items() if (table[:, r, 1] != table[:, s, 0]).any()]
        if not disputed:
            self.has_passed = True
            return
        source = min(disputed)
        again = yield from self._computed(
            dict.fromkeys(hosts, source), has_attachments=attachments.any()
        )
        results = [own] * (me == source) + [extra] * (sources.get(me) == source)
        self.mismatch = self._judged(source, results + [again] * (me in hosts))

    @contextlib.contextmanager
    def _recording(self, checksums: Checksums | None) -> Iterator[None]:
        outer, self._recorded = self._recorded, checksums
        try:
            yield
        finally:
            self._recorded = outer

    def _computed(
        self, sources: Mapping[int, int], *, has_attachments: bool
    ) -> Generator[int | None, None, Checksums]:
        replicas = self._comms.replicas
        source, recorded = sources.get(replicas.rank), Checksums()
        if has_attachments:
            wanted = (sources.get(other) == replicas.rank for other in range(replicas.size))
            sent = replicas.all_to_all([self.attached * is_wanted for is_wanted in wanted])
            self.received = [] if source is None else sent[source]
        with contextlib.ExitStack() as stack:
            for undo in (*self.undo, *(u for engine in self._comms.engines for u in engine.undo)):
                stack.enter_context(undo())
            self.is_extra, self._source, self._recorded = True, source, recorded
            self._extras += 1
            try:
                yield source
            except GeneratorExit:
                self._comms.mark_interrupted()  # The others wait for this one's checksums.
                raise
            finally:
                self.is_extra, self._source, self._recorded = False, None, None
        return recorded

    def _judged(self, source: int, results: list[Checksums]) -> Mismatch:
        """`results` are this rank's of the disputed microbatch. Collective."""
        world, replicas = self._comms.world, self._comms.replicas
        totals = world.allgather(list(map(_total, results)))
        votes = {
            r: list(zip(*totals[r :: replicas.size], strict=True)) for r in range(replicas.size)
        }
        voters: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for replica, own in votes.items():
            for vote in own:
                voters[vote].add(replica)
        winner, second = sorted(voters, key=lambda vote: -len(voters[vote]))[:2]
        speaker = min(voters[winner])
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
        is_decided = len(voters[winner]) > len(voters[second])
        count = sum(map(bool, votes.values()))
        return Mismatch(
            source,
            list(dict.fromkeys(key.parameter for key in keys if key.parameter)),
            (self._ranks[first], self._stages(speaker)[stage]),
            sorted(self._ranks[rank] for rank in firsts.values()) if is_decided else [],
            count,
            # Two replicas that each repeat their own result may be a sound one and a faulty one.
            all_disagree=len(voters[winner]) == 1 and (count > 2 or len(voters) > 3),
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


def partners(hosts: Mapping[int, Hashable]) -> dict[int, int]:
    """For each of two or more replicas, the one that it audits: on another host, if any is."""
    sizes = Counter(hosts.values())
    places = {host: place for place, (host, _) in enumerate(sizes.most_common())}
    order, largest = sorted(hosts, key=lambda r: places[hosts[r]]), max(sizes.values())
    if not (others := order[largest:]):
        return dict(zip(order, order[1:] + order[:1], strict=True))
    # Where one host has most replicas, those of the others are audited more than once.
    audited = [others[at % len(others)] for at in range(max(largest, len(others)))] + order
    return dict(zip(order, audited, strict=False))


def _total(checksums: Checksums) -> int:
    return _hash_of(sorted(checksums.items()))


def _hash_of(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
