"""Routes, played out for all ranks without MPI: every message matches, and every byte arrives."""

from collections import Counter, defaultdict, deque
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcshard.comm import routes
from hpcshard.comm.routes import Message
from hpcshard.core.grid import Grid

WIDTH = 3


def messages(batch):
    return [(peer, slice(at, at + size)) for peer, (size, at) in zip(*batch, strict=True)]


def play(all_routes, arrays):
    """In place, with sends that complete only once received. Returns the bytes on each link."""
    phases = [deque(route.phases) for route in all_routes]
    sends, receives, carried = defaultdict(deque), defaultdict(deque), Counter()
    waiting = [0] * len(arrays)
    while any(phases) or any(waiting):
        starting = [rank for rank, own in enumerate(phases) if own and not waiting[rank]]
        assert starting, "deadlock"
        for rank in starting:
            phase = phases[rank].popleft()
            for peer, part in messages(phase.sends):
                sends[rank, peer].append(arrays[rank][part].copy())
            for peer, part in messages(phase.receives):
                receives[peer, rank].append(part)
            waiting[rank] = len(phase.sends.peers) + len(phase.receives.peers)
        for (source, target), queue in sends.items():
            while queue and receives[source, target]:
                data = queue.popleft()
                arrays[target][receives[source, target].popleft()] = data
                carried[source, target] += data.size
                waiting[source] -= 1
                waiting[target] -= 1
    return carried


def as_staged(all_routes, arrays):
    """Like `play`, on copies that hold only what a route reads and give back what it writes."""
    copies = [np.full_like(array, -2) for array in arrays]
    for route, array, copy in zip(all_routes, arrays, copies, strict=True):
        if route.reads:
            copy[route.reads] = array[route.reads]
    carried = play(all_routes, copies)
    for route, array, copy in zip(all_routes, arrays, copies, strict=True):
        for run in route.writes:
            array[run] = copy[run]
    return carried


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=12), st.booleans(), st.sampled_from([2, 64])
)
def test_an_all_gather_enters_each_team_once_whatever_the_teams(nodes, by_team, at_once):
    ranks = range(len(nodes))
    teams = [[rank for rank in ranks if nodes[rank] == node] for node in dict.fromkeys(nodes)]
    slices = routes.slices_by_team(teams) if by_team else ranks
    whole = np.arange(WIDTH * len(ranks))
    arrays = [np.where(whole // WIDTH == slices[rank], whole, -1) for rank in ranks]
    with mock.patch.object(routes, "PEERS_AT_ONCE", at_once):
        carried = as_staged([routes.all_gather(r, teams, slices, WIDTH) for r in ranks], arrays)
    assert all((array == whole).all() for array in arrays)
    assert sum(carried.values()) == whole.size * (len(ranks) - 1)
    for team in teams:
        entering = sum(size for (a, b), size in carried.items() if b in team and a not in team)
        assert entering == WIDTH * (len(ranks) - len(team))


def test_even_teams_own_the_slices_of_the_grid_and_take_one_message_a_peer():
    teams = [range(start, start + 8) for start in range(0, 32, 8)]
    slices = routes.slices_by_team(teams)
    assert list(slices) == [Grid(4, 8, 1).slice_of(rank) for rank in range(32)]
    phases = routes.all_gather(9, teams, slices, WIDTH).phases
    assert [sorted(phase.sends.peers) for phase in phases] == [[1, 17, 25], [8, *range(10, 16)]]


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 21])
def test_a_broadcast_reaches_all(ranks):
    arrays = [np.full(WIDTH, rank) for rank in range(ranks)]
    carried = as_staged([routes.broadcast(rank, ranks, WIDTH) for rank in range(ranks)], arrays)
    assert not np.any(arrays)
    assert len(carried) == ranks - 1


def test_4096_ranks_exchange_in_bounded_waves_on_which_both_ends_agree():
    def waves_of(rank):
        everyone = [Message(peer, 0, 1) for peer in range(4096) if peer != rank]
        phases = routes.exchange(rank, 4096, everyone, everyone).phases
        return [[set(batch.peers) for batch in phase] for phase in phases]

    waves = {rank: waves_of(rank) for rank in (0, 1, 63, 64, 2048, 4095)}
    for rank, own in waves.items():
        assert max(len(peers) for wave in own for peers in wave) <= routes.PEERS_AT_ONCE == 64
        assert sum(len(targets) for targets, _ in own) == 4095
        for number, (targets, _) in enumerate(own):
            assert all(rank in waves[peer][number][1] for peer in targets & waves.keys())
