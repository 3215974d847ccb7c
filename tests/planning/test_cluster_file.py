import copy
import json
import re

import pytest

from hpcshard import HpcshardError
from hpcshard.planning import cluster_file
from hpcshard.planning.cluster import REFERENCE_NODE, Link, repeated
from hpcshard.planning.cluster_file import cluster_json, parse_cluster, read_cluster
from hpcshard.planning.fabric import Fabric

GPUS = {"type": "GPU", "count": 8, "memory": 80, "sp_gflops": 19500, "hp_gflops": 312000}
SHORT = {
    "nodes": 3,
    "machine": {
        "devices": [GPUS | {"memory_bandwidth": 2039}],
        "interconnect": {"bandwidth": 300, "latency_us": 3.4},
        "network": {"bandwidth": 200, "latency_us": 9.6},
    },
}


def paddle_machine(name, first, peer_nic):
    """Two GPUs, a host processor and a NIC, with some numbers in quotes as Paddle has them."""
    gpu = {"type": "GPU", "model": "V100", "memory": "32", "sp_gflops": "15700", "dp_gflops": 7800}
    nic = first + 3

    def link(source, target, kind, bandwidth, **more):
        ends = {"source_global_id": source, "target_global_id": target}
        return ends | {"type": kind, "bandwidth": bandwidth, **more}

    return {
        "hostname": name,
        "addr": "127.0.0.1",
        "port": "768",
        "devices": [
            {"global_id": first, "local_id": 0, **gpu},
            {"global_id": first + 1, "local_id": 1, **gpu},
            {"global_id": first + 2, "local_id": 0, "type": "CPU", "memory": 503, "sp_gflops": 150},
            {"global_id": nic, "local_id": "NIC", "type": "NIC", "width": 12.5},
        ],
        "links": [
            link(first, first + 1, "NVL", 42),
            link(first + 1, first, "NVL", 42),
            *(link(first + local, nic, "PHB", 12) for local in range(3)),
            link(nic, peer_nic, "NET", 10, latency=0.005),
        ],
    }


PADDLE = {"alpha_latency": {}, "machines": [paddle_machine("a", 0, 7), paddle_machine("b", 4, 3)]}


def parsed(document):
    return parse_cluster(json.dumps(document).encode())


def changed(document, path, value):
    """With the field at a path such as machines[0].links replaced."""
    document = place = copy.deepcopy(document)
    *steps, last = (int(part) if part.isdigit() else part for part in re.findall(r"\w+", path))
    for step in steps:
        place = place[step]
    place[last] = value
    return document


def test_the_short_form_stands_for_nodes_like_one():
    assert cluster_json(parsed(SHORT)) == cluster_json(repeated(REFERENCE_NODE, 3))
    assert parsed(SHORT).devices[-1].memory == 80e9


def test_paddle_s_form_gives_ranks_to_the_gpus_alone():
    cluster = parsed(PADDLE)
    assert [device.global_id for device in cluster.devices] == [0, 1, 4, 5]
    assert (cluster.devices[3].memory, cluster.devices[3].flops) == (32e9, 15.7e12)
    assert cluster.links[3, 7] == Link(10e9, 5e-6)
    per_byte, _ = Fabric(cluster).between(0, [1, 2, 3])
    assert 1 / per_byte == pytest.approx([42e9, 5e9, 5e9])


def test_the_links_of_a_short_form_are_repeated_in_each_node():
    machine = paddle_machine("gpu", 0, 3) | {"network": {"bandwidth": 8}}
    cluster = parsed({"nodes": 2, "machine": machine})
    assert [machine.hostname for machine in cluster.machines] == ["gpu0", "gpu1"]
    per_byte, _ = Fabric(cluster).between(3, [0, 2])
    assert 1 / per_byte == pytest.approx([4e9, 42e9])


def test_with_no_interconnect_neighbours_use_the_network():
    per_byte, _ = Fabric(parsed(changed(SHORT, "machine.interconnect", None))).between(0, 1)
    assert 1 / per_byte == pytest.approx(25e9)


@pytest.mark.parametrize("document", [SHORT, PADDLE])
def test_what_is_written_reads_back(document):
    cluster = parsed(document)
    assert parse_cluster(cluster_json(cluster).encode()) == cluster


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = json.dumps(PADDLE, indent=1).replace("GPU", "gpu").replace("memory", "Memory")
    (tmp_path / "c.json").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read_cluster(tmp_path / "c.json") == parsed(PADDLE)


def test_numbers_may_be_typed_loosely_and_unused_fields_may_hold_anything():
    machine = SHORT["machine"] | {"\ud800": 1}
    machine["devices"] = [machine["devices"][0] | {"count": 8.0, "memory": " +80.", "local_id": ""}]
    assert parsed({"nodes": "03", "machine": machine}) == parsed(SHORT)
    assert parsed(changed(PADDLE, "machines[0].devices[2].memory", "?")) == parsed(PADDLE)


NO_AMOUNTS = [None, -1, 0, "NaN", float("nan"), float("inf"), 10**400, "lots", True, [1], 1e-300]


@pytest.mark.parametrize(
    ("document", "path", "values"),
    [
        (SHORT, "nodes", [*NO_AMOUNTS, 2.5, 10**9, "null", "\ud800"]),
        (SHORT, "machine", [None, [], 3]),
        (SHORT, "machine.devices", [None, [], {}, 8]),
        (SHORT, "machine.devices[0]", [None, 8]),
        (SHORT, "machine.devices[0].count", [0, -1, 10**12, "x"]),
        (SHORT, "machine.devices[0].type", [None, "abacus", 2]),
        (SHORT, "machine.devices[0].memory", NO_AMOUNTS),
        (SHORT, "machine.devices[0].sp_gflops", NO_AMOUNTS),
        (SHORT, "machine.devices[0].hp_gflops", [-1, "fast", 1e-300]),
        (SHORT, "machine.network", [25, {"bandwith": 25}]),
        (SHORT, "machine.network.bandwidth", NO_AMOUNTS),
        (SHORT, "machine.interconnect.latency_us", [-1, float("nan")]),
        (PADDLE, "machines", [[], {}, "a"]),
        (PADDLE, "machines[1].hostname", ["a", "", 5]),
        (PADDLE, "machines[1].devices[1].global_id", [0, 4, -1, 0.5]),
        (PADDLE, "machines[1].devices[1].local_id", [-1, "x", 0]),
        (PADDLE, "machines[0].links", [{}, 1]),
        (PADDLE, "machines[0].links[2].target_global_id", [None, 99]),
        (PADDLE, "machines[0].links[2].bandwidth", NO_AMOUNTS),
        (PADDLE, "machines[1].links[5].latency", [-1, "slow"]),
        (PADDLE, "machines[0].links[1]", [PADDLE["machines"][0]["links"][0] | {"bandwidth": 1}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field(document, path, values):
    for value in values:
        with pytest.raises(HpcshardError, match=f"^{re.escape(path)} ") as caught:
            parsed(changed(document, path, value))
        assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (changed(SHORT, "machine.network", None), "'node0' to device 8 on 'node1'.*\"network\""),
        ({"machines": [{"devices": [GPUS]}]}, 'device 0 .* to device 1 .*"interconnect"'),
        ({"machines": [m | {"links": m["links"][:5]} for m in PADDLE["machines"]]}, "'a'.*'b'"),
    ],
)
def test_a_disconnected_cluster_is_refused(document, message):
    with pytest.raises(HpcshardError, match=f"disconnected.*{message}"):
        parsed(document)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not JSON"),
        (b'{"nodes": 2,\n}', "not JSON.*line"),
        (b"\x89HDF\xff\xfe", "not JSON"),
        (b"[" * 200_000, "not JSON"),
        (b"[]", "must be an object"),
        (b"{}", '"machines", or "nodes"'),
        (b'{"nodes": 1, "Nodes": 2}', "'nodes' twice"),
        (b'{"machines": [{"devices": [{"type": "NIC"}]}]}', "no entry"),
        (json.dumps(SHORT | {"nodes": 16_000}).encode(), "more than 16384 devices"),
        (json.dumps({"machines": [{"devices": [GPUS | {"count": 9999}] * 999}]}).encode(), "more"),
        (json.dumps({"nodes": 2000, "machine": paddle_machine("a", 0, 3)}).encode(), "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_cluster_is_refused(tmp_path, content, message):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(HpcshardError, match=f"c.json: .*{message}"):
        read_cluster(tmp_path / "c.json")


def test_a_missing_or_endless_file_is_refused(tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "none.json"):
        with pytest.raises(HpcshardError, match="cannot read the cluster file"):
            read_cluster(path)
    monkeypatch.setattr(cluster_file, "MOST_BYTES", 10**6)
    with pytest.raises(HpcshardError, match="over 1 MB"):
        read_cluster("/dev/zero")
