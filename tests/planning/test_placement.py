"""Placement, against a search of all orders under a cost that is written out here."""

import math
from itertools import permutations

import numpy as np
import pytest

from hpcshard.core.grid import Grid
from hpcshard.planning import placement
from hpcshard.planning.cluster import REFERENCE_NODE, Cluster, DeviceSpec, Link, Machine, repeated
from hpcshard.planning.step_cost import EFFICIENCY, POSTING_SECONDS
from hpcshard.planning.workload import LayerCost, Workload, transformer
from hpcshard.sharding.layout import Tensor
from support.plans import plan_for

SIZE = 128 * 840 * 16  # Any number of replicas up to 8 divides it, and it is one bucket.


def device(global_id, local_id=0, flops=1e13, memory=80e9):
    return DeviceSpec(global_id, local_id, "cuda", memory, flops, memory_bandwidth=math.inf)


def on_nodes(node_of, inside, network, flops=None):
    nodes = sorted(set(node_of))
    machines = tuple(
        Machine(
            f"n{node}",
            tuple(device(i, flops=flops[i] if flops else 1e13) for i in members),
            inside[node],
            network[node],
        )
        for node in nodes
        for members in [[i for i, at in enumerate(node_of) if at == node]]
    )
    return Cluster(machines)


def pairs_of(node_of, inside, network):
    """Each pair's bandwidth and latency."""

    def pair(a, b):
        if a == b:
            return inside[a].bandwidth, inside[a].latency
        shares = [network[end].bandwidth / node_of.count(end) for end in (a, b)]
        return min(shares), max(network[a].latency, network[b].latency)

    return np.array([[pair(a, b) for b in node_of] for a in node_of])


def seeded_cluster(rng, count):
    """Uneven nodes with their ranks shuffled, or else a link of its own for each pair."""

    def link(slowest, fastest):
        return Link(1e9 * math.exp(rng.uniform(*np.log([slowest, fastest]))), rng.uniform(0, 2e-5))

    flops = rng.choice([1e13, 1e13, 4e12] if rng.random() < 0.4 else [1e13], count).tolist()
    if rng.random() < 0.5:
        inside, network = ([link(*span) for _ in range(4)] for span in ((20, 300), (1, 50)))
        wiring = rng.integers(0, 4, count).tolist(), inside, network
        return on_nodes(*wiring, flops), pairs_of(*wiring), flops
    links = {(a, b): link(1, 300) for a in range(count) for b in range(a + 1, count)}
    pairs = np.ones((count, count, 2))
    for (a, b), one in links.items():
        pairs[a, b] = pairs[b, a] = one.bandwidth, one.latency
    machine = Machine("n", tuple(device(i, i, flops[i]) for i in range(count)))
    return Cluster((machine,), links), pairs, flops


def seeded_case(seed, counts=(4, 6, 6, 7, 8, 8)):
    rng = np.random.default_rng(seed)
    count = int(rng.choice(counts))
    ranks = count - (rng.random() < 0.25)
    grids = [
        Grid(d, s, ranks // (d * s))
        for d in range(1, ranks + 1)
        for s in range(1, ranks + 1)
        if ranks % (d * s) == 0 and s != ranks != d
    ]
    grid = grids[rng.integers(len(grids))]
    layers = tuple(
        LayerCost((Tensor(f"w{i}", (SIZE,), "float32"),), rng.uniform(1e8, 1e9), 0, 10 ** int(size))
        for i, size in enumerate(rng.integers(4, 8, grid.pipeline))
    )
    return Workload(layers, 3 * grid.replicas), grid, *seeded_cluster(rng, count)


def step_seconds(job, grid, pairs, flops, orders):
    """The formulas of docs/planning.md, for one layer and one bucket a stage, and three rounds."""
    replicas, part = grid.replicas, 4 * SIZE / grid.replicas
    places = list(np.ndindex(grid.pipeline, grid.data, grid.sharding))
    each_round, gather = np.zeros((2, grid.size, len(orders)))
    for i, (stage, row, column) in enumerate(places):
        each_round[i] = 3 * job.layers[stage].flops / EFFICIENCY / np.array(flops)[orders[:, i]]
        gather[i] = POSTING_SECONDS * ((grid.data > 1) + (grid.sharding > 1))
        for j, (other, other_row, other_column) in enumerate(places):
            bandwidth, latency = pairs[orders[:, i], orders[:, j]].T
            if other == stage and i != j:
                waited = latency * (1 + math.log2(replicas)) / (replicas - 1)
                each_round[i] += part / bandwidth + waited + POSTING_SECONDS
                if other_row == row or other_column == column:
                    gather[i] += part * (grid.data if other_row == row else 1) / bandwidth + latency
            elif abs(other - stage) == 1 and (other_row, other_column) == (row, column):
                sent = job.layers[min(stage, other)].output
                each_round[i] += sent / bandwidth + latency + POSTING_SECONDS
    paces = each_round.reshape(grid.pipeline, replicas, -1).max(axis=1)
    return paces.sum(axis=0) + 2 * paces.max(axis=0) + gather.max(axis=0)


def outcome(seed):
    """The step times of the order found, of the best of all orders, and of the given one."""
    job, grid, cluster, pairs, flops = seeded_case(seed)
    plan = plan_for(job, cluster, grid)
    assert len(set(plan.order)) == grid.size
    orders = np.array([plan.order, *permutations(range(len(flops)), grid.size)])
    found, given, *_ = seconds = step_seconds(job, grid, pairs, flops, orders)
    assert plan.time.total == pytest.approx(found, rel=1e-6)
    return found, seconds.min(), given


def test_placement_is_the_optimum_of_small_clusters():
    found, best, given = np.array([outcome(seed) for seed in range(40)]).T
    assert found == pytest.approx(best, rel=1e-6)
    assert np.mean(given > 1.01 * best) > 0.7  # So the cases are no pushovers.


def test_the_search_for_larger_clusters_comes_close_and_never_does_harm(monkeypatch):
    monkeypatch.setattr(placement, "_MOST_TO_TRY_ALL", 0)
    found, best, given = np.array([outcome(seed) for seed in range(100, 120)]).T
    assert (found <= given * (1 + 1e-6)).all()
    assert np.median(found / best) < 1.01


@pytest.mark.parametrize("keep_first", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_middling_cluster_is_no_worse_than_in_the_given_order(seed, keep_first):
    job, grid, cluster, pairs, flops = seeded_case(seed, counts=(12, 16))
    plan = plan_for(job, cluster, grid, keep_first=keep_first)
    given = step_seconds(job, grid, pairs, flops, np.arange(grid.size)[None])
    found = step_seconds(job, grid, pairs, flops, np.array([plan.order]))
    assert found <= given and len(set(plan.order)) == grid.size
    assert plan.order[0] == 0 or not keep_first


def test_keeping_the_first_device_gives_the_best_order_that_starts_with_it():
    for seed in range(200, 215):
        job, grid, cluster, pairs, flops = seeded_case(seed, counts=(4, 6))
        plan = plan_for(job, cluster, grid, keep_first=True)
        rests = permutations(range(1, len(flops)), grid.size - 1)
        best = step_seconds(job, grid, pairs, flops, np.array([(0, *rest) for rest in rests])).min()
        assert plan.order[0] == 0 and plan.time.total == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("distribution", ["block", "cyclic", "shuffled"])
@pytest.mark.parametrize("grid", [Grid(2, 2, 1), Grid(2, 4, 1), Grid(2, 4, 4), Grid(32, 8, 2)])
def test_sharding_groups_land_within_nodes(grid, distribution):
    nodes, ranks = grid.size // grid.sharding, np.arange(grid.size)
    node_of = {
        "block": ranks // grid.sharding,
        "cyclic": ranks % nodes,
        "shuffled": np.random.default_rng(0).permutation(ranks) % nodes,
    }[distribution]
    wiring = [REFERENCE_NODE.interconnect] * nodes, [REFERENCE_NODE.network] * nodes
    cluster = on_nodes(node_of.tolist(), *wiring)
    plan = plan_for(Workload(transformer(10**9), 256), cluster, grid, keep_first=True)
    assert sorted(plan.order) == ranks.tolist() and plan.order[0] == 0
    assert not np.ptp(node_of[list(plan.order)].reshape(-1, grid.sharding), axis=1).any()


def test_activations_take_the_fast_links_where_they_outweigh_gradients():
    layers = tuple(
        LayerCost((Tensor(f"w{i}", (999,), "float32"),), 1.0, 0, 10**9) for i in range(8)
    )
    plan = plan_for(Workload(layers, 64), repeated(REFERENCE_NODE, 16), Grid(1, 16, 8))
    assert not np.ptp(np.reshape(plan.order, (8, 16)) // 8, axis=0).any()


def test_the_stage_that_needs_most_memory_gets_the_device_that_has_it():
    sizes = (10**6, 10**9, 10**6)
    layers = tuple(LayerCost((Tensor(f"w{i}", (n,), "float32"),), 1.0) for i, n in enumerate(sizes))
    devices = (device(0, memory=1e9), device(1, memory=1e9), device(2, memory=40e9))
    cluster = Cluster((Machine("n", devices, Link(1e10, 0)),))
    plan = plan_for(Workload(layers, 4), cluster, Grid(1, 1, 3))
    assert plan.fits and plan.order[1] == 2
