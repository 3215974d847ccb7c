"""Reads and writes cluster files. The full form extends PaddlePaddle's; see docs/planning.md."""

import json
import math
import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from hpcshard.core.checks import is_too_dense
from hpcshard.core.errors import HpcshardError
from hpcshard.planning.cluster import (
    MOST_DEVICES,
    MOST_LINKED_DEVICES,
    Cluster,
    DeviceSpec,
    Link,
    Machine,
    repeated,
)
from hpcshard.planning.fabric import require_connected

MOST_BYTES = 64_000_000

_GIGA, _SMALLEST = 1e9, 1e-9
_KINDS = {"GPU": "cuda", "XPU": "cuda", "DCU": "cuda", "NPU": "cuda", "CPU": "cpu"}
_RELAYS = ("NIC", "UNKNOWN")
_SHARED_LINKS = ("interconnect", "network")
_TYPES = '"GPU", "CPU" or "NIC"'

T = TypeVar("T", bound=Struct)

# The file's objects. Each field's annotation ends with what an error says that it must be.
_Positive: TypeAlias = Annotated[float, Meta(ge=_SMALLEST, le=1e12)]
_OrZero: TypeAlias = Annotated[float, Meta(ge=0, le=1e12)]
_Id: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31), f"a whole number from 0 to {2**31 - 1}"]
_Count: TypeAlias = Annotated[
    int, Meta(ge=1, le=MOST_DEVICES), f"a whole number from 1 to {MOST_DEVICES}"
]
_Object: TypeAlias = Annotated[dict[str, Any], "an object"]
_Objects: TypeAlias = Annotated[list[Any], Meta(min_length=1), "a list of at least one object"]


class _ShortForm(Struct):
    machine: _Object
    nodes: _Count


class _FullForm(Struct):
    machines: _Objects
    links: Annotated[tuple[Any, ...], "a list"] = ()


class _MachineEntry(Struct):
    devices: _Objects
    hostname: Annotated[str, Meta(pattern=r"\S"), "a name"] = ""
    links: Annotated[tuple[Any, ...], "a list"] = ()
    interconnect: _Object | None = None
    network: _Object | None = None


class _DeviceEntry(Struct):
    type: Annotated[str, _TYPES]
    count: _Count | None = None
    global_id: _Id | None = None


class _DeviceFigures(Struct):
    """The further fields of a device that takes a rank. Those of a relay are never read."""

    memory: Annotated[_Positive, "a number of GB from 1e-09 to 1e+12"]
    sp_gflops: Annotated[_Positive, "a number of GFLOP/s from 1e-09 to 1e+12"]
    hp_gflops: Annotated[_OrZero, "a number of GFLOP/s from 0 to 1e+12"] = 0
    memory_bandwidth: Annotated[_OrZero, "a number of GB/s from 0 to 1e+12"] = 0
    local_id: _Id | None = None


class _LinkEnds(Struct):
    source_global_id: _Id
    target_global_id: _Id


class _LinkFigures(Struct):
    bandwidth: Annotated[_Positive, "a number of GB/s from 1e-09 to 1e+12"]
    latency_us: Annotated[_OrZero, "a number of microseconds from 0 to 1e+12"] | None = None
    latency: Annotated[_OrZero, "a number of milliseconds from 0 to 1e+12"] | None = None
    """PaddlePaddle's."""


def read_cluster(path: str | os.PathLike[str]) -> Cluster:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise HpcshardError(f"cannot read the cluster file {path}: {reason}") from None
    try:
        return parse_cluster(content)
    except HpcshardError as error:
        raise HpcshardError(f"in the cluster file {path}: {error}") from None


def parse_cluster(content: bytes) -> Cluster:
    if len(content) > MOST_BYTES:
        raise HpcshardError(f'it is over {MOST_BYTES // 10**6} MB. Use "network", not "links"')
    if is_too_dense(content):
        raise HpcshardError("it is not JSON of a cluster: it has too many values for its size")
    try:  # Unlike msgspec's parser, this one reads UTF-16 and shows repeated keys.
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise HpcshardError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise HpcshardError(f"it must be an object, not {reprlib.repr(document)}")
    given = {key for key, value in document.items() if value is not None}
    is_short = "nodes" in given or "machine" in given
    if is_short == ("machines" in given):
        raise HpcshardError('it must have either "machines", or "nodes" and "machine"')
    if is_short:
        cluster = _from_short_form(_checked(_ShortForm, document, ""))
    else:
        form = _checked(_FullForm, document, "")
        _require_size(0, len(form.machines), has_links=False)
        cluster = _cluster(_by_path("machines", form.machines), _by_path("links", form.links))
    require_connected(cluster)
    return cluster


def cluster_json(cluster: Cluster) -> str:
    """A cluster as a file in the full form."""
    machines = [
        {
            "hostname": machine.hostname,
            "devices": [
                *map(_device_fields, machine.devices),
                *({"global_id": relay, "type": "NIC"} for relay in machine.relays),
            ],
            **{key: _link_fields(link) for key in _SHARED_LINKS if (link := getattr(machine, key))},
        }
        for machine in cluster.machines
    ]
    for (source, target), link in cluster.links.items():
        ends = {"source_global_id": source, "target_global_id": target}
        links: Any = machines[cluster.machine_of[source]].setdefault("links", [])
        links.append(ends | _link_fields(link))
    return json.dumps({"machines": machines}, indent=2) + "\n"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object whose keys' case is ignored, and in which none may come twice."""
    values = {key.strip().lower(): value for key, value in pairs}
    if len(values) < len(pairs):
        [(key, _)] = Counter(key.strip().lower() for key, _ in pairs).most_common(1)
        raise HpcshardError(f"one object has the field {reprlib.repr(key)} twice")
    return values


def _checked(kind: type[T], given: object, path: str) -> T:
    """The object at `path`, or an error that names its wrong field. A null counts as absent."""
    if not isinstance(given, dict):
        raise HpcshardError(f"{path} must be an object, not {reprlib.repr(given)}")
    fields = {key: given[key] for key in kind.__struct_fields__ if given.get(key) is not None}
    for key, value in fields.items():  # PaddlePaddle's files put some numbers in quotes.
        if type(value) in (str, float) and key not in ("hostname", "type"):
            fields[key] = _number(value)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        key = re.findall(r"\w+", str(error))[-1]  # Its message ends with the field.
        arguments = get_args(kind.__annotations__[key])
        expected = (get_args(arguments[0]) if NoneType in arguments else arguments)[-1]
        raise _wrong(f"{path}.{key}".lstrip("."), expected, given.get(key)) from None


def _number(value: str | float) -> float:
    """An int if it is whole, and NaN, which no field takes, if it is no number."""
    try:
        number = float(value)
    except ValueError:
        return math.nan
    return int(number) if number.is_integer() else number


def _wrong(path: str, expected: str, value: object) -> HpcshardError:
    if value is None:
        return HpcshardError(f"{path} is missing. It must be {expected}")
    return HpcshardError(f"{path} must be {expected}, not {reprlib.repr(value)}")


def _by_path(path: str, items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{path}[{index}]", item) for index, item in enumerate(items))


def _from_short_form(form: _ShortForm) -> Cluster:
    one, count = _cluster([("machine", form.machine)], []), form.nodes
    _require_size(count * len(one.devices), count * len(one.machine_of), bool(one.links))
    hostname = (form.machine.get("hostname") or "node").strip()
    return repeated(replace(one.machines[0], hostname=hostname), count, one.links)


def _cluster(given: Iterable[tuple[str, Any]], more_links: Iterable[tuple[str, Any]]) -> Cluster:
    """From machines and links, each with its path in the file."""
    entries = {path: _checked(_MachineEntry, item, path) for path, item in given}
    devices = chain(*(_by_path(f"{path}.devices", e.devices) for path, e in entries.items()))
    kinds = {_kind(_checked(_DeviceEntry, device, path), path) for path, device in devices}
    kind = "cuda" if "cuda" in kinds else "cpu"
    if kind not in kinds:
        raise HpcshardError('no entry of "devices" has the type "GPU" or "CPU"')
    owners: dict[int | str, str] = {}
    machines = (_machine(*item, n, kind, owners) for n, item in enumerate(entries.items()))
    cluster = Cluster(tuple(machines))
    links: dict[tuple[int, int], Link] = {}
    own_links = (_by_path(f"{path}.links", entry.links) for path, entry in entries.items())
    for path, fields in chain(*own_links, more_links):
        ends = msgspec.structs.asdict(_checked(_LinkEnds, fields, path))
        for key, global_id in ends.items():
            if global_id not in cluster.machine_of:
                raise _wrong(f"{path}.{key}", "the global_id of a device", global_id)
        source, target = ends.values()
        if source != target:
            link = _link(fields, path)
            if links.setdefault((source, target), link) != link:
                raise HpcshardError(
                    f"{path} repeats the link from {source} to {target} with other figures"
                )
    _require_size(len(cluster.devices), len(cluster.machine_of), bool(links))
    return Cluster(cluster.machines, links)


def _machine(
    path: str, entry: _MachineEntry, number: int, kind: str, owners: dict[int | str, str]
) -> Machine:
    """`owners` has the field that gave each hostname and global id so far."""

    def require_unique(value: int | str, field: str) -> None:
        if value in owners:
            shown = reprlib.repr(value)
            raise HpcshardError(f"{field} is {shown}, but so is {owners[value]}. Each must differ")
        owners[value] = field

    devices: dict[int, DeviceSpec] = {}  # By local id.
    relays: list[int] = []
    for at, fields in _by_path(f"{path}.devices", entry.devices):
        alike = _checked(_DeviceEntry, fields, at)
        first = len(owners) - number if alike.global_id is None else alike.global_id
        ids = range(first, first + (alike.count or 1))
        for global_id in ids:
            require_unique(global_id, f"{at}.global_id")
        _require_size(0, len(owners), has_links=False)
        if _kind(alike, at) != kind:
            relays += ids
            continue
        # An entry with a count stands for several devices, so its local id is ignored.
        ignored = {"local_id": None} if alike.count else {}
        figures = _checked(_DeviceFigures, fields | ignored, at)
        amounts = _amounts(figures, at)
        for global_id in ids:
            local_id = len(devices) if figures.local_id is None else figures.local_id
            if local_id in devices:
                expected = "unlike those of the machine's other devices"
                raise _wrong(f"{at}.local_id", expected, figures.local_id)
            devices[local_id] = DeviceSpec(global_id, local_id, kind, *amounts)
    hostname = entry.hostname.strip() or f"node{number}"
    require_unique(hostname, f"{path}.hostname")
    interconnect, network = (_shared_link(getattr(entry, k), f"{path}.{k}") for k in _SHARED_LINKS)
    return Machine(hostname, tuple(devices.values()), interconnect, network, tuple(relays))


def _kind(entry: _DeviceEntry, path: str) -> str | None:
    name = entry.type.strip().upper()
    if name not in _KINDS and name not in _RELAYS:
        raise _wrong(f"{path}.type", _TYPES, entry.type)
    return _KINDS.get(name)


def _amounts(figures: _DeviceFigures, path: str) -> tuple[float, float, float | None, float | None]:
    """A device's memory and speeds. A zero stands for an unknown speed."""
    for key in ("hp_gflops", "memory_bandwidth"):
        if 0 < (amount := getattr(figures, key)) < _SMALLEST:
            raise _wrong(f"{path}.{key}", f"0, or at least {_SMALLEST}", amount)
    half_flops, bandwidth = figures.hp_gflops * _GIGA, figures.memory_bandwidth * _GIGA
    return figures.memory * _GIGA, figures.sp_gflops * _GIGA, half_flops or None, bandwidth or None


def _shared_link(fields: dict[str, Any] | None, path: str) -> Link | None:
    for name in fields or ():
        if name not in (*_LinkFigures.__struct_fields__, "type"):
            raise HpcshardError(
                f"{path} has the unknown field {reprlib.repr(name)}. "
                'It takes "bandwidth" and "latency_us"'
            )
    return None if fields is None else _link(fields, path)


def _link(fields: Any, path: str) -> Link:
    link = _checked(_LinkFigures, fields, path)
    if link.latency is not None and link.latency_us is not None:
        raise HpcshardError(f'{path} has both "latency" and "latency_us". Keep one')
    return Link(link.bandwidth * _GIGA, (link.latency_us or 0) / 1e6 + (link.latency or 0) / 1e3)


def _require_size(devices: int, with_relays: int, has_links: bool) -> None:
    if devices > MOST_DEVICES or with_relays > 4 * MOST_DEVICES:
        raise HpcshardError(f"it has more than {MOST_DEVICES} devices, the most for a plan")
    if has_links and with_relays > MOST_LINKED_DEVICES:
        raise HpcshardError(
            f'it has {with_relays} devices, but at most {MOST_LINKED_DEVICES} go with "links". '
            'Use "interconnect" and "network" instead'
        )


def _device_fields(device: DeviceSpec) -> dict[str, Any]:
    amounts = {
        "memory": device.memory,
        "sp_gflops": device.flops,
        "hp_gflops": device.half_flops,
        "memory_bandwidth": device.memory_bandwidth,
    }
    return {
        "global_id": device.global_id,
        "local_id": device.local_id,
        "type": "CPU" if device.kind == "cpu" else "GPU",
        **{key: _tidy(amount / _GIGA) for key, amount in amounts.items() if amount},
    }


def _link_fields(link: Link) -> dict[str, Any]:
    return {"bandwidth": _tidy(link.bandwidth / _GIGA), "latency_us": _tidy(link.latency * 1e6)}


def _tidy(number: float) -> float:
    return float(f"{number:.6g}")
