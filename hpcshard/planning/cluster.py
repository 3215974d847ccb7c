"""Machines, devices and links, in bytes and seconds. Pure."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

MOST_DEVICES = 16_384
MOST_LINKED_DEVICES = 6_144
"""With links between single devices, every pair has a route of its own to keep."""


@dataclass(frozen=True, slots=True)
class Link:
    bandwidth: float
    """Each way."""
    latency: float


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """What one rank has to itself: a GPU, or its share of a node's cores and memory."""

    global_id: int
    local_id: int
    kind: str
    """Either "cpu" or "cuda"."""
    memory: float
    flops: float
    """In float32."""
    half_flops: float | None = None
    memory_bandwidth: float | None = None


@dataclass(frozen=True)
class Machine:
    hostname: str
    devices: tuple[DeviceSpec, ...]
    interconnect: Link | None = None
    """What one device has to the others of this machine."""
    network: Link | None = None
    """What the whole machine has to the others. Its devices share it equally."""
    relays: tuple[int, ...] = ()
    """The global ids of NICs and host processors, which links may pass through."""


@dataclass(frozen=True)
class Cluster:
    """Machines and their links. Ranks are handed out in the order of the devices' global ids."""

    machines: tuple[Machine, ...]
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)
    """By the global ids of their ends. One overrides what the machines say of that pair."""

    @cached_property
    def devices(self) -> tuple[DeviceSpec, ...]:
        every = (device for machine in self.machines for device in machine.devices)
        return tuple(sorted(every, key=lambda device: device.global_id))

    @cached_property
    def machine_of(self) -> dict[int, int]:
        """The index of the machine that has a global id."""
        return {
            global_id: index
            for index, machine in enumerate(self.machines)
            for global_id in (*(device.global_id for device in machine.devices), *machine.relays)
        }

    @cached_property
    def two_way_links(self) -> dict[tuple[int, int], Link]:
        """The slower direction of each link, since every exchange goes both ways at once."""
        links: dict[tuple[int, int], Link] = {}
        for (a, b), link in self.links.items():
            ends = (a, b) if a < b else (b, a)
            if (other := links.setdefault(ends, link)) != link:
                bandwidth = min(other.bandwidth, link.bandwidth)
                links[ends] = Link(bandwidth, max(other.latency, link.latency))
        return links


def repeated(
    machine: Machine, count: int, links: Mapping[tuple[int, int], Link] | None = None
) -> Cluster:
    """`count` numbered copies of a machine and its links. Each one's ids follow the last one's."""
    stride = max(Cluster((machine,)).machine_of) + 1
    shifts = range(0, count * stride, stride)
    devices = [(d.global_id, astuple(d)[1:]) for d in machine.devices]  # `replace` is slow.
    machines = (
        replace(
            machine,
            hostname=f"{machine.hostname}{number}",
            devices=tuple(DeviceSpec(global_id + shift, *rest) for global_id, rest in devices),
            relays=tuple(relay + shift for relay in machine.relays),
        )
        for number, shift in enumerate(shifts)
    )
    shifted = {(a + n, b + n): link for n in shifts for (a, b), link in (links or {}).items()}
    return Cluster(tuple(machines), shifted)


REFERENCE_NODE = Machine(
    "node",
    tuple(DeviceSpec(i, i, "cuda", 80e9, 19.5e12, 312e12, 2039e9) for i in range(8)),
    interconnect=Link(300e9, 3.4e-6),
    network=Link(8 * 25e9, 9.6e-6),
)
"""Eight A100 GPUs on NVLink, with 200 Gb/s of InfiniBand each. docs/planning.md has the sources."""
