"""Brings the slices of a shared file to the one rank that writes it.

That happens while a save is captured, so that writing needs neither MPI nor another rank.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpcshard.checkpoint.plan import PartPlan, Source
from hpcshard.checkpoint.writer import FileTemplate, Slices, template_of
from hpcshard.comm import routes
from hpcshard.comm.consensus import Group
from hpcshard.comm.routes import Message
from hpcshard.comm.transport import HostTransport
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import bytes_of, known_dtype

_TAG = 19


@dataclass(frozen=True)
class DataFile:
    """A file that this rank writes."""

    part: str
    number: int
    template: FileTemplate
    slices: Slices


def templates_for(plans: Sequence[PartPlan], rank: int) -> dict[str, FileTemplate]:
    """Of the parts in which `rank` writes a file."""
    return {p.name: template_of(len(p.writers), p.stores) for p in plans if rank in p.writers}


class Aggregation:
    """One rank's messages for a save. Its `files` can be written once all ranks have `run`.

    Args:
        own: This rank's slices of each source. Those that it sends are read at once.
    """

    def __init__(
        self,
        world: Group,
        plans: Sequence[PartPlan],
        templates: Mapping[str, FileTemplate],
        own: Mapping[str, Slices],
    ) -> None:
        self._world, me = world, world.rank
        sent: list[tuple[Source, int]] = []
        received: list[tuple[Source, int]] = []
        for plan in plans:
            for source in plan.sources:
                for number, writer in enumerate(plan.writers):
                    holders = source.ranks_in(number, len(plan.writers))
                    if writer == me:
                        received += ((source, rank) for rank in holders if rank != me)
                    elif me in holders:
                        sent.append((source, writer))
        self._outgoing, self._sends = _messages(sent)
        self._incoming, self._receives = _messages(received)

        for (source, _), (_, start, _) in zip(sent, self._sends, strict=True):
            for store in source.stores:
                for slot, _ in store.slots:
                    places = _packed(source, self._outgoing[start:], store.name, slot)
                    slices = own[source.name](store.name, slot)
                    for place, values in zip(places, slices, strict=True):
                        place.data[:] = bytes_of(values)
        held = {(name, me): slices for name, slices in own.items()}
        for (source, _), (rank, start, _) in zip(received, self._receives, strict=True):
            held[source.name, rank] = functools.partial(_packed, source, self._incoming[start:])
        self.files = [
            DataFile(p.name, n, templates[p.name], functools.partial(_joined, p, n, held))
            for p in plans
            for n, writer in enumerate(p.writers)
            if writer == me
        ]

    def run(self) -> None:
        """Collective."""
        if self._sends or self._receives:
            world = self._world
            route = routes.exchange(world.rank, world.size, self._sends, self._receives)
            HostTransport(world).start(world, route, self._outgoing, self._incoming, _TAG).wait()


def _messages(slices: Sequence[tuple[Source, int]]) -> tuple[HostArray, list[Message]]:
    """A buffer, with a message in it for each source and peer."""
    messages, size = [], 0
    for source, peer in slices:
        messages.append(Message(peer, size, size := size + source.slice_bytes))
    try:
        return np.empty(size, np.uint8), messages
    except MemoryError:
        raise HpcshardError(
            f"there is no memory for the {size >> 20} MiB that this rank exchanges with others "
            "to save. Leave that much free, or use fewer ranks on each node"
        ) from None


def _packed(source: Source, message: HostArray, store: str, slot: str) -> Iterator[HostArray]:
    """The bytes of each bucket's slice in one rank's message."""
    at = 0
    for shape in source.stores:
        for name, dtype in shape.slots:
            itemsize = known_dtype(dtype).itemsize
            if (shape.name, name) != (store, slot):
                at += sum(shape.widths) * itemsize
                continue
            for width in shape.widths:
                yield message[at : (at := at + width * itemsize)]
            return


def _joined(
    plan: PartPlan, number: int, held: Mapping[tuple[str, int], Slices], store: str, slot: str
) -> Iterator[HostArray]:
    """A file's slice of each bucket: those of its ranks, and zeros if the last has too few."""
    files = len(plan.writers)
    for source, shape in plan.members[store]:
        count = source.slices_per_file(files)
        rows = [held[source.name, r](shape.name, slot) for r in source.ranks_in(number, files)]
        if count == 1:
            yield from rows[0]
            continue
        for pieces in zip(*rows, strict=True):
            data = [bytes_of(piece) for piece in pieces]
            padding = bytes(len(data[0]) * (count - len(data)))
            yield np.frombuffer(b"".join([*data, padding]), np.uint8)
