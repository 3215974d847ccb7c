"""Examines a live job for `doctor`, `tune` and `auto_mesh`: its ranks, links and folders."""

import os
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import threadpoolctl

from hpcshard.comm import routes
from hpcshard.comm.consensus import Group
from hpcshard.comm.cuda_aware import Awareness, agreed_awareness, cuda_awareness
from hpcshard.comm.mesh import place_on_node
from hpcshard.comm.runtime import library_name
from hpcshard.comm.transport import CudaAwareTransport, StagedTransport, Transport
from hpcshard.core.errors import HpcshardError
from hpcshard.device.benchmark import copy_bandwidth, filled, least_seconds, timings
from hpcshard.device.binding import Binding, bind_gpu
from hpcshard.device.interface import Device
from hpcshard.device.select import bind_device

TRIAL_BYTES = 8 << 20
_REPEATS, _PINGS = 5, 20


@dataclass(frozen=True)
class RankFacts:
    host: str
    library: str
    cpus: frozenset[int]
    threads: int
    awareness: Awareness
    gpu: Binding | str
    """Why there is none, if so."""


@dataclass(frozen=True)
class Trial:
    is_correct: bool
    seconds: float
    """For a sum of TRIAL_BYTES."""
    latency: float


@dataclass(frozen=True)
class Speed:
    bandwidth: float
    """Bytes a second, each way at once."""
    latency: float


@dataclass(frozen=True)
class GpuTrial:
    """In bytes a second, on the slowest rank."""

    is_correct: bool
    copying: float
    within: dict[str, float]
    """By path: between two ranks of a node, each way at once. Empty if no node has two."""
    between: dict[str, float]
    """Likewise between nodes, with all their ranks sending."""


def describe_ranks(world: Group) -> list[RankFacts]:
    local_rank, _ = place_on_node(world)
    gpu: Binding | str
    try:
        gpu = bind_gpu(local_rank)
    except HpcshardError as error:
        gpu = str(error)
    with world.failing_together():
        awareness = cuda_awareness()
    threads = max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
    cpus = frozenset(os.sched_getaffinity(0))
    mine = RankFacts(socket.gethostname(), library_name(), cpus, threads, awareness, gpu)
    return world.allgather(mine)


def try_collective(world: Group) -> Trial:
    verdicts = []

    def median_seconds(count: int) -> float:
        pattern = np.arange(count, dtype=np.float64)
        values = np.empty_like(pattern)

        def line_up() -> None:
            np.add(pattern, world.rank, out=values)
            world.barrier()

        seconds = timings(lambda: world.sum_in_place(values), _REPEATS, line_up)
        verdicts.append(np.array_equal(values, pattern * world.size + sum(range(world.size))))
        world.max_in_place(seconds)
        return float(np.median(seconds))

    medians = median_seconds(TRIAL_BYTES // 8), median_seconds(1)
    return Trial(world.first_rank_with(not all(verdicts)) is None, *medians)


def pairings(nodes: Sequence[Sequence[int]]) -> list[dict[int, int]]:
    """Each round's partners, given each node's ranks. Pure.

    The first round pairs two ranks of each node. In the others a node meets its two neighbours in
    a ring, with as many ranks at once as both have, since those share the node's network.
    """
    rounds = [[(ranks[0], ranks[1]) for ranks in nodes if len(ranks) > 1]]
    for links in routes.link_rounds((at, (at + 1) % len(nodes)) for at in range(len(nodes))):
        rounds.append([pair for a, b in links for pair in zip(nodes[a], nodes[b], strict=False)])
    return [dict(pairs) | {b: a for a, b in pairs} for pairs in rounds]


def measure_links(
    group: Group, nodes: Sequence[Sequence[int]], device: Device, transport: Transport
) -> list[Speed | None]:
    """This rank's speed to its partner in each round of `pairings`: at most four. Collective."""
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
    token, turns = np.zeros(1), (group.comm.Send, group.comm.Recv)
    first, second = turns if group.rank < peer else reversed(turns)
    mine = float(timings(lambda: (first(token, peer), second(token, peer)), _PINGS).min())
    # The rank that answers may find a message waiting, and so only the one that asks knows.
    theirs: float = group.comm.sendrecv(mine, peer, source=peer)
    return (mine if group.rank < peer else theirs) / 2


def try_gpu_messages(world: Group, ranks: Sequence[RankFacts]) -> GpuTrial:
    """Every rank must have a GPU. The staged path is the yardstick for the direct one."""
    nodes = defaultdict(list)
    for rank, facts in enumerate(ranks):
        nodes[facts.host].append(rank)
    mine = ranks[world.rank].gpu
    assert isinstance(mine, Binding)
    with world.failing_together():
        device = bind_device("cuda", mine.index)
    transports: list[Transport] = [StagedTransport(world, device)]
    if agreed_awareness(world).aware:
        transports.append(CudaAwareTransport(world, device))
    is_correct = [_arrives_intact(world, device, transport) for transport in transports]
    within: dict[str, float] = {}
    between: dict[str, float] = {}
    for transport in transports:
        speeds = world.allgather(measure_links(world, [*nodes.values()], device, transport))
        for found, rounds in ((within, slice(1)), (between, slice(1, None))):
            if rates := [speed.bandwidth for own in speeds for speed in own[rounds] if speed]:
                found[transport.path] = min(rates)
    copying = min(world.allgather(copy_bandwidth(device)))
    return GpuTrial(world.first_rank_with(not all(is_correct)) is None, copying, within, between)


def _arrives_intact(world: Group, device: Device, transport: Transport) -> bool:
    """Each rank sends to the next."""
    if world.size == 1:
        return True
    pattern = np.arange(TRIAL_BYTES // 8)
    before, after = ((world.rank + step) % world.size for step in (-1, 1))
    inbox = device.zeros(pattern.size, pattern.dtype)
    receiving = transport.receive(world, before, inbox)
    transport.send(world, after, device.upload(pattern + world.rank)).wait()
    receiving.wait()
    return np.array_equal(device.download(inbox), pattern + before)


def try_folder(world: Group, folder: Path) -> list[str | None]:
    """Each rank's trouble with writing where rank 0 can read it. Leaves nothing behind."""
    scratch = trouble = None
    if world.rank == 0:
        try:  # A run creates its folder, so the nearest one that exists decides.
            nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
            scratch = Path(tempfile.mkdtemp(prefix=".hpcshard-doctor-", dir=nearest))
        except OSError as error:
            trouble = f"not writable ({error.strerror})"
    scratch = world.broadcast(scratch)
    if scratch is None:
        return world.allgather(trouble)
    try:
        try:
            (scratch / str(world.rank)).write_text("written")
        except FileNotFoundError:
            trouble = "not shared with rank 0"
        except OSError as error:
            trouble = f"not writable ({error.strerror})"
        troubles = world.allgather(trouble)
        if world.rank == 0:
            for rank, known in enumerate(troubles):
                if known is None and not (scratch / str(rank)).exists():
                    troubles[rank] = "written to, but rank 0 does not see the file"
        return world.broadcast(troubles)
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
