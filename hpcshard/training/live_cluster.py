"""Describes the ranks of this job as a cluster, in which a device's global id is its rank."""

import itertools
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpcshard.comm.diagnostics import Speed, measure_links
from hpcshard.comm.mesh import Members
from hpcshard.comm.transport import transport_for
from hpcshard.core.checks import counted
from hpcshard.core.errors import HpcshardError
from hpcshard.device.benchmark import Reading, measure_device, release_cache
from hpcshard.device.select import bind_device
from hpcshard.planning.cluster import Cluster, DeviceSpec, Link, Machine

Nodes = Mapping[str, Sequence[int]]
"""The ranks on each host."""


def nodes_of(members: Members) -> Nodes:
    """Collective. A node is what shares memory, so two that have one name get a number each."""
    ranks = defaultdict(list)
    for rank, node in enumerate(members.group.allgather((members.node, socket.gethostname()))):
        ranks[node].append(rank)
    uses = Counter(name for _, name in ranks)
    return {f"{name}-{n}" if uses[name] > 1 else name: own for (n, name), own in ranks.items()}


def measured_cluster(members: Members, nodes: Nodes) -> Cluster | None:
    """Collective. Only rank 0 gets the result."""
    group = members.group
    device = members.device or bind_device("cpu", members.local_rank)
    with group.failing_together():  # All ranks at once, as they share a node in training.
        reading = measure_device(device)
    speeds = measure_links(group, list(nodes.values()), device, transport_for(device, group))
    release_cache(device)
    found = group.gather((reading, speeds))
    return from_readings(nodes, *zip(*found, strict=True)) if found else None


def from_readings(
    nodes: Nodes, readings: Sequence[Reading], speeds: Sequence[Sequence[Speed | None]]
) -> Cluster:
    """Both sequences are by rank. Pure."""
    machines = []
    for name, ranks in nodes.items():
        sharers = Counter(readings[rank].unit for rank in ranks)
        devices = tuple(
            DeviceSpec(
                global_id=rank,
                local_id=local,
                kind=own.kind,
                memory=own.memory // sharers[own.unit],
                flops=own.flops,
                half_flops=own.half_flops,
                memory_bandwidth=own.memory_bandwidth,
            )
            for local, (rank, own) in enumerate((rank, readings[rank]) for rank in ranks)
        )
        within, *between = zip(*(speeds[rank] for rank in ranks), strict=True)
        interconnect = within[0] and Link(within[0].bandwidth, within[0].latency)
        # A slow node slows its neighbours' rounds too, so the best round is the node's own.
        rounds = [_together(met) for found in between if (met := [s for s in found if s])]
        network = max(rounds, key=lambda link: link.bandwidth, default=None)
        machines.append(Machine(name, devices, interconnect, network))
    return Cluster(tuple(machines))


def seated(nodes: Nodes, described: Cluster) -> Cluster:
    """The part of a described cluster that the ranks occupy. Pure.

    A host takes the machine of its name, or else the first that no other host has.
    """
    by_name = {machine.hostname: machine for machine in described.machines}
    spare = (m for m in described.machines if m.devices and m.hostname not in nodes)
    hosts: dict[str, str] = {}
    rank_of: dict[int, int] = {}
    for name, ranks in nodes.items():
        if (machine := by_name.get(name) or next(spare, None)) is None:
            raise HpcshardError(
                f"the job has {counted(len(nodes), 'node')}, but the cluster file has only "
                f"{counted(len(by_name), 'machine')}. Describe them all, or leave the file out"
            )
        if len(machine.devices) < len(ranks):
            raise HpcshardError(
                f"{name} has {counted(len(ranks), 'rank')}, but the cluster file gives "
                f"{machine.hostname} only {counted(len(machine.devices), 'device')}"
            )
        every = sorted(machine.devices, key=lambda device: device.local_id)
        rank_of |= {device.global_id: rank for device, rank in zip(every, ranks, strict=False)}
        hosts[machine.hostname] = name
    # Links may pass through the devices and machines that no rank took. They get later ids.
    unused = [global_id for global_id in described.machine_of if global_id not in rank_of]
    ids = rank_of | dict(zip(unused, itertools.count(len(rank_of))))

    def occupied(machine: Machine) -> Machine:
        taken = [device for device in machine.devices if device.global_id in rank_of]
        others = (d.global_id for d in machine.devices if d.global_id not in rank_of)
        return replace(
            machine,
            hostname=hosts.get(machine.hostname, machine.hostname),
            devices=tuple(replace(device, global_id=ids[device.global_id]) for device in taken),
            relays=tuple(ids[other] for other in (*machine.relays, *others)),
        )

    links = {(ids[a], ids[b]): link for (a, b), link in described.links.items()}
    return Cluster(tuple(map(occupied, described.machines)), links)


def _together(speeds: Sequence[Speed]) -> Link:
    return Link(sum(speed.bandwidth for speed in speeds), min(speed.latency for speed in speeds))
