"""The costs between devices, against routes and sums that are worked out pair by pair."""

import tracemalloc

import numpy as np
import pytest

from hpcshard.planning.cluster import REFERENCE_NODE, Cluster, DeviceSpec, Link, Machine, repeated
from hpcshard.planning.fabric import Fabric


def devices(ids):
    return tuple(DeviceSpec(int(i), 0, "cuda", 1e9, 1e12) for i in ids)


def table(fabric):
    every = np.arange(fabric.size)
    return fabric.between(every[:, None], every[None, :])


@pytest.mark.parametrize("seed", range(5))
def test_a_pair_with_no_link_takes_its_widest_route(seed):
    rng, count = np.random.default_rng(seed), 12
    ends = [(int(rng.integers(b)), b) for b in range(1, count)]
    ends += [tuple(sorted(rng.choice(count, 2, replace=False).tolist())) for _ in range(6)]
    links = {pair: Link(rng.uniform(1e9, 9e9), 1e-6) for pair in ends}
    widest = np.zeros((count, count))
    for (a, b), link in links.items():
        widest[a, b] = widest[b, a] = link.bandwidth
    direct = widest.copy()
    for via in range(count):  # Floyd and Warshall.
        widest = np.maximum(widest, np.minimum(widest[:, via, None], widest[via]))
    per_byte, _ = table(Fabric(Cluster((Machine("n", devices(range(count))),), links)))
    apart = ~np.eye(count, dtype=bool)
    assert 1 / per_byte[apart] == pytest.approx(np.where(direct, direct, widest)[apart], rel=1e-6)


def test_devices_share_the_nic_that_they_route_through():
    machines = (
        Machine("a", devices([0, 1]), Link(100e9, 1e-6), relays=(2,)),
        Machine("b", devices([3, 4]), Link(100e9, 1e-6), relays=(5,)),
    )
    links = dict.fromkeys([(0, 2), (1, 2), (3, 5), (4, 5)], Link(12e9, 1e-6))
    links |= {(2, 5): Link(10e9, 5e-6), (5, 2): Link(8e9, 4e-6)}
    per_byte, latency = table(Fabric(Cluster(machines, links)))
    assert 1 / per_byte[0, 1:] == pytest.approx([100e9, 4e9, 4e9])
    assert latency[0, 1:3] == pytest.approx([1e-6, 7e-6])


@pytest.mark.parametrize("links", [{}, {(0, 1): Link(3e9, 0)}])
@pytest.mark.parametrize("members", [1, 4, 100])
def test_sums_over_groups_equal_those_of_their_pairs(members, links):
    rng = np.random.default_rng(members)
    parts = np.split(rng.permutation(200), np.unique(rng.integers(1, 200, 40)))
    wiring = [[Link(*rng.uniform((1e9, 0), (9e9, 1e-5))) for _ in range(2)] for _ in parts]
    machines = (Machine(f"n{n}", devices(ids), *wiring[n]) for n, ids in enumerate(parts))
    fabric = Fabric(Cluster(tuple(machines), links))
    first, other = (rng.permutation(200).reshape(-1, members) for _ in range(2))
    groups = np.array([first, other, first[::-1, ::-1]])  # The last is a known split, reordered.
    pairs = table(fabric) * ~np.eye(200, dtype=bool)
    expected = pairs[:, groups[..., :, None], groups[..., None, :]].sum(axis=-1)
    assert fabric.to_all(groups) == pytest.approx(expected, rel=1e-5, abs=1e-20)


def test_nothing_grows_with_the_pairs_of_4096_devices():
    cluster = repeated(REFERENCE_NODE, 512)
    tracemalloc.start()
    per_byte, _ = Fabric(cluster).to_all(np.arange(4096)[None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert per_byte == pytest.approx(7 / 300e9 + 4088 / 25e9, rel=1e-9)
    assert peak < 4096**2 / 4
