"""Collectives as point-to-point messages: which bytes go to which rank, and when. Pure.

The ranks of a group must start the same routes in the same order. A phase then needs only the
same phase of its peers, so that none can wait for a message that comes later.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PEERS_AT_ONCE = 64
"""A phase talks to this many peers each way, whatever the number of ranks."""
_ROUTES_REMEMBERED = 256

Pair = tuple[int, int]
Teams = Sequence[Sequence[int]]
"""A group's ranks, divided into sets with quick links among them, such as nodes."""


class Message(NamedTuple):
    peer: int
    start: int
    stop: int


class Batch(NamedTuple):
    """Messages in one direction, in the columns that mpi4py takes."""

    peers: tuple[int, ...] = ()
    extents: tuple[tuple[int, int], ...] = ()
    """The count of bytes, and then the offset."""


class Phase(NamedTuple):
    """Messages that are posted together, once those of the phase before are complete."""

    sends: Batch
    receives: Batch


class Route(NamedTuple):
    """One rank's messages from a source array and into a target array, which may be the same."""

    phases: tuple[Phase, ...]
    reads: slice | None = None
    """The bytes of the source that must have their values at the start."""
    writes: tuple[slice, ...] = ()
    """The bytes of the target that the messages may change."""


@functools.lru_cache(_ROUTES_REMEMBERED)
def send(peer: int, size: int) -> Route:
    return Route((Phase(Batch((peer,), ((size, 0),)), Batch()),), reads=slice(0, size))


@functools.lru_cache(_ROUTES_REMEMBERED)
def receive(peer: int, size: int) -> Route:
    return Route((Phase(Batch(), Batch((peer,), ((size, 0),))),), writes=(slice(0, size),))


def exchange(me: int, ranks: int, sends: Sequence[Message], receives: Sequence[Message]) -> Route:
    """Any messages, none of which depends on another."""
    return Route(_waves(me, ranks, sends, receives), _hull(sends), _merged(receives))


def broadcast(me: int, ranks: int, size: int) -> Route:
    """In place, from rank 0 down a binary tree."""
    parents = [Message((me - 1) // 2, 0, size)] if me else []
    children = [Message(peer, 0, size) for peer in (2 * me + 1, 2 * me + 2) if peer < ranks]
    phases = Phase(Batch(), _batch(parents)), Phase(_batch(children), Batch())
    return Route(phases, None if me else slice(0, size), _merged(parents))


def slices_by_team(teams: Teams) -> tuple[int, ...]:
    """The slice that each rank should own, so that those which it relays lie side by side."""
    order = sorted(
        (place, number, rank)
        for number, team in enumerate(teams)
        for place, rank in enumerate(team)
    )
    index_of = {rank: index for index, (_, _, rank) in enumerate(order)}
    return tuple(index_of[rank] for rank in range(len(order)))


def all_gather(me: int, teams: Teams, slices: Sequence[int], width: int) -> Route:
    """In place, of an array in which rank r has the `width` bytes of slice `slices[r]`.

    A slice enters each other team once, through the member in its owner's place, which relays it.
    """
    mine = next(team for team in teams if me in team)
    others = [team for team in teams if team is not mine]

    def slice_of(owner: int, peer: int) -> Message:
        return Message(peer, slices[owner] * width, (slices[owner] + 1) * width)

    owners = {member: [member] for member in mine}  # Of the slices that each passes to its team.
    for team in others:
        for place, owner in enumerate(team):
            owners[mine[place % len(mine)]].append(owner)

    def held_by(member: int, peer: int) -> list[Message]:
        runs = _merged(slice_of(owner, peer) for owner in owners[member])
        return [Message(peer, run.start, run.stop) for run in runs]

    place, mates = mine.index(me), [member for member in mine if member != me]
    outward = [slice_of(me, team[place % len(team)]) for team in others]
    inward = [slice_of(owner, owner) for owner in owners[me][1:]]
    held = held_by(me, me)
    passed_on = [run._replace(peer=mate) for mate in mates for run in held]
    passed_in = [run for mate in mates for run in held_by(mate, mate)]
    ranks = len(slices)
    phases = _waves(me, ranks, outward, inward) + _waves(me, ranks, passed_on, passed_in)
    return Route(phases, _hull([slice_of(me, me)]), _merged([*inward, *passed_in]))


def link_rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Each link once, in rounds in which no rank has two partners.

    A chain or an even ring takes two rounds, and an odd ring three.
    """
    links = {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}
    rounds: list[tuple[set[int], list[Pair]]] = []
    for link in sorted(links, key=lambda link: (link[1] - link[0], link)):
        free = next((found for found in rounds if found[0].isdisjoint(link)), None)
        if free is None:
            rounds.append(free := (set(), []))
        free[0].update(link)
        free[1].append(link)
    return [links for _, links in rounds]


def _waves(
    me: int, ranks: int, sends: Sequence[Message], receives: Sequence[Message]
) -> tuple[Phase, ...]:
    """Both ends of a message reckon the same distance, and so the same wave.

    Each rank starts with its nearest peer, so that they do not all send to one at once.
    """
    waves: defaultdict[int, tuple[list[Message], list[Message]]] = defaultdict(lambda: ([], []))
    for side, (messages, sign) in enumerate(((sends, 1), (receives, -1))):
        for distance, message in sorted((sign * (m.peer - me) % ranks, m) for m in messages):
            waves[distance // PEERS_AT_ONCE][side].append(message)
    return tuple(Phase(*map(_batch, waves[number])) for number in sorted(waves))


def _batch(messages: Sequence[Message]) -> Batch:
    peers = tuple(message.peer for message in messages)
    return Batch(peers, tuple((stop - start, start) for _, start, stop in messages))


def _hull(messages: Sequence[Message]) -> slice | None:
    runs = _merged(messages)
    return slice(runs[0].start, runs[-1].stop) if runs else None


def _merged(messages: Iterable[Message]) -> tuple[slice, ...]:
    runs: list[slice] = []
    for start, stop in sorted((start, stop) for _, start, stop in messages if start < stop):
        if runs and runs[-1].stop >= start:
            runs[-1] = slice(runs[-1].start, max(stop, runs[-1].stop))
        else:
            runs.append(slice(start, stop))
    return tuple(runs)
