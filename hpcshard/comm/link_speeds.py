"""Measures the links within and between nodes, in at most four rounds whatever their number."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcshard.comm import routes
from hpcshard.comm.group import Group
from hpcshard.comm.links import link_rounds
from hpcshard.comm.transport import Transport
from hpcshard.device.gauge import filled, least_seconds
from hpcshard.device.interface import Device

_PINGS = 20


@dataclass(frozen=True)
class Speed:
    bandwidth: float
    """Bytes a second, each way at once."""
    latency: float


def pairings(nodes: Sequence[Sequence[int]]) -> list[dict[int, int]]:
    """Each round's partners, given each node's ranks. Pure.

    The first round pairs two ranks of each node. In the others a node meets its two neighbours in
    a ring, with as many ranks at once as both have, since those share the node's network.
    """
    rounds = [[(ranks[0], ranks[1]) for ranks in nodes if len(ranks) > 1]]
    for links in link_rounds((at, (at + 1) % len(nodes)) for at in range(len(nodes))):
        rounds.append([pair for a, b in links for pair in zip(nodes[a], nodes[b], strict=False)])
    return [dict(pairs) | {b: a for a, b in pairs} for pairs in rounds]


def measure_links(
    group: Group, nodes: Sequence[Sequence[int]], device: Device, transport: Transport
) -> list[Speed | None]:
    """This rank's speed to its partner in each round of `pairings`. Collective."""
    size = 2 * device.message_bytes
    outgoing, incoming = filled(device, size), filled(device, size)

    def speed_to(peer: int) -> Speed:
        whole = [routes.Message(peer, 0, size)]
        route = routes.exchange(group.rank, group.size, whole, whole)

        def swap() -> None:
            transport.start(group, route, outgoing, incoming).wait()

        return Speed(latency=_latency(group, peer), bandwidth=size / least_seconds(swap, device))

    speeds = []
    for partners in pairings(nodes):
        group.barrier()
        speeds.append(speed_to(partners[group.rank]) if group.rank in partners else None)
    group.barrier()
    return speeds


def _latency(group: Group, peer: int) -> float:
    """Half a round trip."""
    token, seconds = np.zeros(1), []
    turns = (group.comm.Send, group.comm.Recv)
    first, second = turns if group.rank < peer else reversed(turns)
    for _ in range(_PINGS):
        began = time.perf_counter()
        first(token, peer)
        second(token, peer)
        seconds.append(time.perf_counter() - began)
    # The rank that answers may find a message waiting, and so only the one that asks knows.
    least: float = group.comm.sendrecv(min(seconds), peer, source=peer)
    return (min(seconds) if group.rank < peer else least) / 2
