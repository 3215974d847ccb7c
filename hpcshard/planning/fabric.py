"""A cluster as arrays: what each device can do, and what it costs to reach the others. Pure.

Devices go by their index in `cluster.devices`. A cost has two rows: seconds a byte, and latency.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.planning.cluster import Cluster, Link

_USUAL_MEMORY_BANDWIDTH = {"cpu": 10e9, "cuda": 1000e9}
_SMALL = 64
"""Up to this many devices, a table of all pairs is the quickest."""

Edge = tuple[Hashable, Hashable, Link]
"""Its ends are global ids, or the switches that an interconnect and the network stand for."""


class Fabric:
    """A cluster's costs. They take memory for each pair of devices only if it lists links."""

    def __init__(self, cluster: Cluster) -> None:
        require_connected(cluster)
        devices = cluster.devices
        self.size, self.kind = len(devices), devices[0].kind
        self.node = np.array([cluster.machine_of[device.global_id] for device in devices])
        self.memory = np.array([device.memory for device in devices], float)
        self.flops = np.array([device.flops for device in devices], float)
        self.half_flops = np.array([device.half_flops or device.flops for device in devices], float)
        self.memory_bandwidth = np.array(
            [d.memory_bandwidth or _USUAL_MEMORY_BANDWIDTH[d.kind] for d in devices], float
        )
        machines = cluster.machines
        inside = np.array([_cost(m.interconnect, 1) for m in machines]).T
        outside = np.array([_cost(m.network, len(m.devices)) for m in machines]).T
        if not cluster.links:  # With no other way stated, neighbours use the network.
            inside = np.where(np.isnan(inside), outside, inside)
        self._inside, self._outside = inside[:, self.node], outside[:, self.node]
        _, firsts, nodes, sizes = np.unique(
            self.node, return_index=True, return_inverse=True, return_counts=True
        )
        self.node_size = sizes[nodes]
        self.by_node = np.argsort(firsts[nodes], kind="stable")
        """Node after node, in the order of their first devices."""
        self.by_links = self.by_node
        """Those that are well connected side by side."""
        self._pairs: HostArray | None = None
        self._by_split: dict[bytes, HostArray] = {}
        if cluster.links or self.size <= _SMALL:
            self._pairs = self._all_pairs(cluster)

        figures = [self.memory, self.flops, self.half_flops, self.memory_bandwidth]
        self.symmetry_class = (
            np.arange(self.size)
            if cluster.links
            else np.unique([self.node, *figures], axis=1, return_inverse=True)[1].reshape(-1)
        )
        """Devices with the same number here can trade places at no cost."""
        traits = np.nan_to_num([self.node_size, *figures, *self._inside, *self._outside])
        self.is_regular = not cluster.links and not np.ptp(traits, axis=1).any()

    def between(self, a: HostArray, b: HostArray) -> HostArray:
        """The cost from each of `a` to its counterpart in `b`."""
        if self._pairs is not None:
            costs: HostArray = self._pairs.reshape(2, -1).take(np.add(a * self.size, b), axis=1)
            return costs
        outside = np.maximum(self._outside.take(a, axis=1), self._outside.take(b, axis=1))
        return np.where(self.node[a] == self.node[b], self._inside.take(a, axis=1), outside)

    def to_all(self, groups: HostArray) -> HostArray:
        """Each device's costs to the others of its group, added up.

        The first axis counts orders, in which no device comes twice. Groups are the last axis.
        """
        members = groups.shape[-1]
        if members == 1:
            return np.zeros((2, *groups.shape))
        if self.size <= _SMALL:
            costs = self._to_all_by_pairs(groups.reshape(-1, members))
        else:
            splits = groups.reshape(len(groups), -1, members)
            costs = np.stack([self._to_all_once(rows) for rows in splits], axis=1)
        return costs.reshape(2, *groups.shape)

    def _to_all_once(self, rows: HostArray) -> HostArray:
        """`to_all` for one order, cached: many meshes split the devices into the same groups."""
        leaders = np.full(self.size, -1, np.int32)
        leaders[rows] = rows.min(axis=1, keepdims=True)
        if (key := leaders.tobytes()) not in self._by_split:
            add_up = self._to_all_by_node if self._pairs is None else self._to_all_by_pairs
            self._by_split[key] = np.zeros((2, self.size))
            self._by_split[key][:, rows] = add_up(rows)
        return self._by_split[key].take(rows, axis=1)

    def _to_all_by_pairs(self, rows: HostArray) -> HostArray:
        costs = np.zeros((2, *rows.shape))
        for peers in rows.T:
            costs += self.between(peers[:, None], rows)
        return costs

    def _to_all_by_node(self, rows: HostArray) -> HostArray:
        keys = np.arange(len(rows))[:, None] * (self.node.max() + 1) + self.node[rows]
        _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
        neighbours = counts[kinds].reshape(rows.shape)
        inside, own = (np.nan_to_num(c.take(rows, axis=1)) for c in (self._inside, self._outside))
        remote = own * rows.shape[1] if self.is_regular else _sums_of_maxima(own)
        costs: HostArray = remote - neighbours * own + (neighbours - 1) * inside
        return costs

    def _all_pairs(self, cluster: Cluster) -> HostArray:
        """Each pair's cost: by its own link, or else its machines, or else its widest route."""
        every = np.arange(self.size)
        if not cluster.links:
            pairs = self.between(every[:, None], every[None, :])
        else:
            pairs, self.by_links = _widest_routes(cluster)
            if any(machine.interconnect or machine.network for machine in cluster.machines):
                for device in every:
                    stated = self.between(every[device : device + 1], every)
                    np.copyto(pairs[:, device], stated, where=~np.isnan(stated))
            index = {device.global_id: i for i, device in enumerate(cluster.devices)}
            for (a, b), link in cluster.two_way_links.items():
                if a in index and b in index:
                    pairs[:, index[a], index[b]] = pairs[:, index[b], index[a]] = _cost(link, 1)
        pairs[:, every, every] = 0.0
        return pairs


def _cost(link: Link | None, sharers: int) -> tuple[float, float]:
    return (sharers / link.bandwidth, link.latency) if link else (np.nan, np.nan)


def _sums_of_maxima(values: HostArray) -> HostArray:
    """For each value, the sum over its row of the larger of it and the other."""
    order = np.argsort(values, axis=-1)
    rising = np.take_along_axis(values, order, axis=-1)
    from_here = np.cumsum(rising[..., ::-1], axis=-1)[..., ::-1]
    sums = np.empty_like(values)
    np.put_along_axis(sums, order, from_here + rising * np.arange(values.shape[-1]), axis=-1)
    return sums


def require_connected(cluster: Cluster) -> None:
    parts = _DisjointSets()
    for a, b, _ in _edges(cluster):
        parts.join(a, b)
    first = cluster.devices[0].global_id
    for other in (device.global_id for device in cluster.devices):
        if parts.of(other) is not parts.of(first):
            here, there = (cluster.machines[cluster.machine_of[end]] for end in (first, other))
            remedy = '"interconnect"' if here is there else '"network"'
            raise HpcshardError(
                f"the cluster is disconnected: no links lead from device {first} on "
                f"{here.hostname!r} to device {other} on {there.hostname!r}. Add them to "
                f'"links", or give {"that machine" if here is there else "both machines"} {remedy}'
            )


def _widest_routes(cluster: Cluster) -> tuple[HostArray, HostArray]:
    """Seconds a byte and latency for each pair of `cluster.devices`, and an order of them in which
    those that are well connected are neighbours.

    Widest routes all lie on a maximum spanning tree, which Kruskal's algorithm grows.
    """
    parts, joins = _DisjointSets(), []
    for a, b, link in sorted(_edges(cluster), key=lambda e: (-e[2].bandwidth, e[2].latency)):
        if (left := parts.of(a)) is not (right := parts.of(b)):
            joins.append((a, b, link, [(part[0], len(part)) for part in (left, right)]))
            parts.join(a, b)
    # In the final order every part is a range, so a join fills two blocks of the table.
    index = {end: i for i, end in enumerate(parts.of(cluster.devices[0].global_id))}
    per_byte, latency = costs = np.zeros((2, len(index), len(index)), np.float32)
    for a, b, link, sides in joins:
        if a in index:
            here, there = (slice(index[first], index[first] + count) for first, count in sides)
            across = latency[index[a], here, None] + link.latency + latency[index[b], there]
            latency[here, there], latency[there, here] = across, across.T
            per_byte[here, there] = per_byte[there, here] = 1 / link.bandwidth
    places = np.array([index[device.global_id] for device in cluster.devices])
    pairs = np.empty((2, places.size, places.size), np.float32)
    for device, place in enumerate(places):
        pairs[:, device] = costs[:, place].take(places, axis=1)
    return pairs, np.argsort(places)


def _edges(cluster: Cluster) -> Iterator[Edge]:
    sharers: dict[int, float] = defaultdict(lambda: 1.0)
    links, machine_of = cluster.two_way_links, cluster.machine_of
    outward = {end for a, b in links if machine_of[a] != machine_of[b] for end in (a, b)}
    for number, machine in enumerate(cluster.machines):
        gateways = outward.intersection(machine.relays)
        sharers.update(
            dict.fromkeys(gateways, max(len(machine.devices) / max(len(gateways), 1), 1.0))
        )
        for device in machine.devices:
            if link := machine.interconnect:
                yield device.global_id, ("switch", number), Link(link.bandwidth, link.latency / 2)
            if link := machine.network:
                share = link.bandwidth / len(machine.devices)
                yield device.global_id, "network", Link(share, link.latency / 2)
    for (a, b), link in links.items():
        users = max(sharers[a], sharers[b]) if machine_of[a] != machine_of[b] else 1.0
        yield a, b, Link(link.bandwidth / users, link.latency)


class _DisjointSets:
    """Union-find, in which each set keeps its members in the order in which they were joined."""

    def __init__(self) -> None:
        self._part_of: dict[Hashable, list[Hashable]] = {}

    def of(self, member: Hashable) -> list[Hashable]:
        return self._part_of.setdefault(member, [member])

    def join(self, a: Hashable, b: Hashable) -> None:
        large, small = self.of(a), self.of(b)
        if large is not small:
            if len(large) < len(small):
                large, small = small, large
            large += small
            self._part_of.update(dict.fromkeys(small, large))
