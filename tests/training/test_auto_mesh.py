"""The automatic mesh, and running on ranks that a placement has reordered."""

import contextlib
import io
import json
import os
import signal
from collections import Counter

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.comm.diagnostics import Speed, pairings
from hpcshard.comm.mesh import comms_of
from hpcshard.device.benchmark import Reading, host_memory
from hpcshard.planning.cluster import Link
from hpcshard.planning.cluster_file import cluster_json, parse_cluster
from hpcshard.planning.fabric import Fabric
from hpcshard.training.live_cluster import from_readings, seated
from support import jobs, problem, two_nodes


@pytest.fixture
def described(tmp_path):
    def write(**figures):
        (tmp_path / "cluster.json").write_text(two_nodes.cluster_file(**figures))
        return tmp_path / "cluster.json"

    return write


def chosen(params, **options):
    with two_nodes.cyclic(), contextlib.redirect_stderr(io.StringIO()) as printed:
        mesh = hs.auto_mesh(params, **{"microbatches": 8, **options})
    return repr(mesh), mesh.sharding.allgather(mesh.rank), printed.getvalue()


def refusal(params, **options):
    with pytest.raises(hs.HpcshardError) as caught:
        chosen(params, **options)
    return str(caught.value)


def test_a_measured_choice_is_the_same_on_all_ranks_and_printed_once(ranks):
    meshes, _, printed = zip(*ranks(3, chosen, [10**6] * 6), strict=True)
    assert len({*meshes}) == 1
    assert printed[0].count(f"chose {meshes[0]} for 3 ranks on 2 nodes") == 1
    assert printed[1:] == ("", "")


def test_only_a_list_of_layers_allows_stages_and_they_span_the_slow_network(ranks, described):
    path = described()
    within_nodes = [[0, 2], [1, 3], [0, 2], [1, 3]]
    for params, shape in [
        ("200M", "Mesh(data=2, sharding=2, pipeline=1)"),
        ([10**8] * 2, "Mesh(data=1, sharding=2, pipeline=2)"),
    ]:
        found = ranks(4, lambda p=params: chosen(p, tokens=16, microbatches=64, cluster=path)[:2])
        assert found == [(shape, group) for group in within_nodes]


def test_counts_may_be_floats_and_arrays(ranks, described):
    path = described()

    def choices(whole, *others):
        return {chosen(p, microbatches=16 / 2, cluster=path)[2] for p in (whole, *others)}

    assert len(ranks(1, choices, 10**6, 1e6, np.array(10**6))[0]) == 1
    assert len(ranks(1, choices, [10**6, 0], [1e6, 0.0], np.array([1e6, 0]))[0]) == 1


def test_a_model_that_fits_no_mesh_names_an_allocation_on_which_it_does(ranks, described):
    layers, options = [10**8] * 4, {"tokens": 16, "cluster": described(memory=3)}
    (message,) = {*ranks(2, lambda: refusal(layers, **options))}
    assert "fits on no mesh of 2 ranks" in message and "B short" in message
    assert "would do is 4 ranks" in message
    ranks(4, lambda: chosen(layers, **options))


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ("many", {}, "params must be a whole number"),
        ([], {}, "params must list at most 256 layers"),
        ([1] * 257, {}, "not 257 with 257"),
        ([5, -1], {}, "each layer's number of parameters must be"),
        (1e6, {"microbatches": 0}, "microbatches must be"),
        (1e6, {"dtype": np.int8}, "dtype must be one of"),
        (1e6, {"schedule": "best"}, "schedule must be one of"),
        (1e6, {"cluster": "/nowhere.json"}, "cannot read the cluster file /nowhere.json"),
        (1e6, {"cluster": {"nodes": 1}}, "the job has 2 nodes, but the cluster file has only 1"),
        (1e6, {"cluster": {"devices": 1}}, "has 2 ranks, but the cluster file gives node0 only 1"),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, described, params, options, message):
    if isinstance(options.get("cluster"), dict):
        options = {"cluster": described(**options["cluster"])}
    assert all(message in found for found in ranks(3, lambda: refusal(params, **options)))


def test_ranks_must_describe_the_same_model(ranks):
    def attempt():
        from mpi4py import MPI

        return refusal([1, 1 + MPI.COMM_WORLD.rank])

    assert all("ranks disagree on auto_mesh()" in found for found in ranks(2, attempt))


def test_a_reordered_run_keeps_its_bits_and_names_ranks_as_the_launcher_does(
    ranks, described, tmp_path
):
    def train(path):
        from mpi4py import MPI

        with two_nodes.cyclic():
            mesh = hs.auto_mesh(1e8, microbatches=8, cluster=path)
        assert (mesh.rank, mesh.local_rank) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.rank // 2)
        opt = hs.ShardedOptimizer(problem.initial(), hs.AdamW(), mesh)
        with pytest.raises(hs.HpcshardError, match="on rank 2: batch must be"):
            hs.Sampler(9, mesh, batch=0 if mesh.rank == 2 else 1, microbatch=1)
        handlers = {n: signal.getsignal(n) for n in (signal.SIGUSR1, signal.SIGTERM)}
        with contextlib.suppress(SystemExit), hs.Run(tmp_path / "run", opt) as run:
            run.extra["saver"] = mesh.rank
            for step in run.steps(9):
                problem.train(opt, mesh, 1)
                if (step, mesh.rank) == (1, 1):
                    signal.raise_signal(signal.SIGUSR1)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        extra = hs.load(tmp_path / "run/step-00000002", opt)
        return comms_of(mesh).world.rank, extra, opt.digest()

    def reference():
        mesh = hs.Mesh()
        opt = hs.ShardedOptimizer(problem.initial(), hs.AdamW(), mesh)
        problem.train(opt, mesh, 2)
        return opt.digest()

    (digest,) = ranks(1, reference)
    assert ranks(4, train, described()) == [(at, {"saver": 0}, digest) for at in (0, 2, 1, 3)]
    launch = json.loads((tmp_path / "run/launches/1.json").read_text())
    assert launch["reason"] == "SIGUSR1 on rank 1"
    assert launch["auto"]["order"] == [0, 2, 1, 3]


def test_hosts_take_the_machines_of_their_names_and_links_follow():
    def machine(name, first, memory):
        device = {"type": "GPU", "memory": memory, "sp_gflops": 1}
        return {"hostname": name, "devices": [device | {"global_id": first + i} for i in (0, 1)]}

    chain = [
        {"source_global_id": a, "target_global_id": a + 1, "bandwidth": a + 1} for a in range(3)
    ]
    file = {"machines": [machine("a", 0, 1), machine("b", 2, 2)], "links": chain}
    cluster = seated({"b": [0, 2], "other": [1]}, parse_cluster(json.dumps(file).encode()))
    assert [device.memory for device in cluster.devices] == [2e9, 1e9, 2e9]
    (unused,) = cluster.machines[0].relays
    bandwidths = {ends: link.bandwidth for ends, link in cluster.links.items()}
    assert bandwidths == {(1, unused): 1e9, (unused, 0): 2e9, (0, 2): 3e9}


def test_routes_pass_through_machines_that_have_no_ranks():
    gpu = {"type": "GPU", "memory": 1, "sp_gflops": 1}
    machines = [{"hostname": name, "devices": [gpu]} for name in "abc"]
    machines.append({"hostname": "switch", "devices": [{"type": "NIC"}]})
    links = [
        {"source_global_id": a, "target_global_id": b, "bandwidth": bandwidth}
        for a, b, bandwidth in [(0, 3, 8), (3, 1, 4), (1, 2, 6)]
    ]
    file = json.dumps({"machines": machines, "links": links}).encode()
    fabric = Fabric(seated({"c": [0], "a": [1]}, parse_cluster(file)))
    assert fabric.size == 2 and 1 / fabric.between(0, 1)[0] == pytest.approx(4e9)


@pytest.mark.parametrize("count", [1, 2, 3, 511, 512])
def test_measuring_4096_ranks_takes_four_rounds_and_singles_out_a_slow_node(count):
    nodes = {f"n{node}": range(node, 8 * count, count) for node in range(count)}
    rounds = pairings(list(nodes.values()))
    assert len(rounds) <= 4
    assert all(partners[partners[rank]] == rank for partners in rounds for rank in partners)

    def speed(rank, peer):
        ends = {rank % count, peer % count}
        return Speed(100e9 if len(ends) == 1 else 1e9 if 1 in ends else 10e9, 1e-6)

    speeds = [[speed(r, p[r]) if r in p else None for p in rounds] for r in range(8 * count)]
    readings = [Reading("cpu", "host", 80 * 10**9, 1e9, None, 1e9)] * (8 * count)
    text = cluster_json(from_readings(nodes, readings, speeds))
    assert len(text) < 400 * len(readings)
    cluster = parse_cluster(text.encode())
    assert {device.memory for device in cluster.devices} == {10e9}
    assert {machine.interconnect for machine in cluster.machines} == {Link(100e9, 1e-6)}
    networks = Counter(m.network and m.network.bandwidth for m in cluster.machines)
    assert networks == {1: {None: 1}, 2: {8e9: 2}}.get(count, {8e9: 1, 80e9: count - 1})


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("4:cpu:/x\n3:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_control_group_limits_the_memory(tmp_path, listing, files):
    assert host_memory(tmp_path) == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    tree = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory(tmp_path) == 1000


def test_the_example_refuses_a_mesh_beside_auto(mpiexec):
    job = mpiexec(None, jobs.GPT, "--auto", "--pipeline=1", check=False)
    assert job.returncode == 2 and "--auto chooses --data and --pipeline" in job.stderr
