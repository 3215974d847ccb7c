"""Links and the executor on real ranks, with graphs that are not training schedules.

Every send here is synchronous, so that nothing can lean on MPI's buffering.
"""

import random
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.comm.consensus import Group
from hpcshard.comm.routes import link_rounds
from hpcshard.comm.transport import transport_for
from hpcshard.device.select import bind_device
from hpcshard.pipeline import executor, p2p
from hpcshard.pipeline.executor import Executor
from hpcshard.pipeline.graph import Edge, Graph, Task
from hpcshard.pipeline.p2p import Links


def ring(size):
    return [(rank, (rank + 1) % size) for rank in range(size)]


@given(st.lists(st.tuples(st.integers(0, 63), st.integers(0, 63)), max_size=200))
def test_rounds_have_each_link_once_and_no_rank_twice(pairs):
    rounds = link_rounds(pairs)
    wanted = {frozenset(pair) for pair in pairs if len({*pair}) == 2}
    found = [frozenset(link) for links in rounds for link in links]
    assert len(found) == len(wanted) and set(found) == wanted
    assert all(len({rank for link in links for rank in link}) == 2 * len(links) for links in rounds)


def test_chains_and_rings_take_the_fewest_rounds():
    for size in range(3, 65):
        assert len(link_rounds(ring(size)[:-1])) == 2
        assert len(link_rounds(ring(size))) == 2 + size % 2


def synchronous_links():
    from mpi4py import MPI

    class Synchronous(MPI.Intracomm):
        Isend = MPI.Intracomm.Issend

    everyone = Group(MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.rank)
    device = bind_device("cpu", 0)
    group = Group(Synchronous(MPI.COMM_WORLD.Dup()), everyone.rank)
    return Links(group, transport_for(device, everyone), device), everyone


def partners(pairs):
    links, _ = synchronous_links()
    with mock.patch.object(links, "send", wraps=links.send) as send:
        links.open(pairs, 60)
        links.open(pairs, 60)
    return sorted(call.args[0] for call in send.call_args_list)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("skips", [False, True])
def test_links_open_once_with_wrap_around_and_skips(ranks, size, skips):
    pairs = ring(size) + [(rank, (rank + 2) % size) for rank in range(size) if skips]
    for rank, found in enumerate(ranks(size, partners, pairs)):
        assert found == sorted({sum(pair) - rank for pair in pairs if rank in pair} - {rank})


def test_a_link_that_garbles_is_named(ranks):
    def garbled():
        links, _ = synchronous_links()
        with (
            mock.patch.object(links.device, "upload", np.zeros_like),
            pytest.raises(hs.HpcshardError, match="link between ranks 0 and 1 garbled"),
        ):
            links.open([(0, 1)], 60)

    ranks(2, garbled)


def random_graph(seed, size):
    """Forks, joins, skips and step tasks, at random, with edges in both directions of rank."""
    rng = random.Random(seed)
    count = rng.randint(1, 6)
    tasks = [Task(f"t{i}", rng.randrange(size), per_step=rng.random() < 0.25) for i in range(9)]
    edges, before_step = [], False
    for index, target in reversed(list(enumerate(tasks))):
        before_step |= target.per_step
        for source in rng.sample(tasks[:index], min(index, rng.randint(1, 3))):
            capacity = count if before_step or seed % 2 else rng.randint(1, 2)
            edges.append(Edge(source.name, target.name, source.name, capacity))
    # An edge that passes a step task has to hold the whole step.
    places = {task.name: index for index, task in enumerate(tasks)}
    last_step = max((places[task.name] for task in tasks if task.per_step), default=-1)
    edges = [
        Edge(e.source, e.target, e.label, count) if places[e.source] <= last_step else e
        for e in edges
    ]
    return Graph(tuple(tasks), tuple(edges), count)


def mixed(name, firing, inputs):
    """A number that depends on every input and on the order of a list."""
    total = int(name[1:]) + 7 * firing
    for label in sorted(inputs):
        for item in inputs[label] if isinstance(inputs[label], list) else [inputs[label]]:
            total = (31 * total + int(item[0])) % 1_000_003
    return np.full(3, total)


def serially(graph):
    made = {}
    for task in graph.tasks:
        sources = [graph.task[edge.source] for edge in graph.edges if edge.target == task.name]
        made[task.name] = []
        for k in range(graph.firings(task.name)):
            inputs = {
                s.name: made[s.name] if task.per_step else made[s.name][0 if s.per_step else k]
                for s in sources
            }
            made[task.name].append(mixed(task.name, k, inputs))
    return {name: [int(item[0]) for item in items] for name, items in made.items()}


def run_random_graphs(seeds):
    links, everyone = synchronous_links()
    for seed in seeds:
        graph, made = random_graph(seed, everyone.size), {}

        def work(name, made=made):
            def fire(k, **inputs):
                item = mixed(name, k, inputs)
                made.setdefault(name, []).append(int(item[0]))
                return {name: item}

            return fire

        runner = Executor(graph, links, everyone, stall_seconds=60)
        for _ in range(2):
            runner.run({name: work(name) for name in graph.task}, [0] * graph.microbatches)
        mine = {n: 2 * v for n, v in serially(graph).items() if graph.task[n].rank == links.rank}
        assert made == mine, seed


@pytest.mark.parametrize("size", [1, 3, 4])
def test_any_valid_graph_gives_the_serial_result(ranks, size):
    ranks(size, run_random_graphs, range(16))


def pair_graph(count, capacity):
    return Graph((Task("make", 0), Task("use", 1)), (Edge("make", "use", "x", capacity),), count)


def test_a_fast_source_never_runs_ahead_of_its_credits(ranks):
    def times():
        links, everyone = synchronous_links()
        stamps = []

        def make(k):
            stamps.append(time.monotonic())
            return {"x": np.zeros(2)}

        def use(k, x):
            time.sleep(0.002)
            stamps.append(time.monotonic())
            return {}

        Executor(pair_graph(12, 3), links, everyone).run({"make": make, "use": use}, [0] * 12)
        return stamps

    starts, ends = ranks(2, times)
    assert len(starts) == len(ends) == 12
    assert all(start > end for start, end in zip(starts[3:], ends, strict=False))


ITEMS = [
    None,
    (),
    np.float32(3),
    np.zeros((0, 4)),
    np.arange(6).reshape(2, 3).T,
    (np.arange(5, dtype=ml_dtypes.bfloat16), None, np.array([True, False]), np.zeros(0, np.int8)),
    (np.arange(3) * 1j,),
    np.arange(100_000.0),
    tuple(np.full(2, i) for i in range(p2p.MAX_ARRAYS)),
]


def test_items_of_every_form_arrive_whole(ranks):
    def passed():
        links, everyone = synchronous_links()
        got = []
        work = {"make": lambda k: {"x": ITEMS[k]}, "use": lambda k, x: got.append(x) or {}}
        runner = Executor(pair_graph(len(ITEMS), 2), links, everyone)
        with mock.patch.object(p2p, "PIECE_BYTES", 1 << 16):
            for _ in range(2):
                runner.run(work, range(len(ITEMS)))
        return got

    for found, wanted in zip(ranks(2, passed)[1], ITEMS * 2, strict=True):
        assert isinstance(found, tuple) == isinstance(wanted, tuple)
        for a, b in zip(p2p.as_tuple(found), p2p.as_tuple(wanted), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def stopped_by(culprit, at):
    links, everyone = synchronous_links()
    names, fired, failing = "abc", [], True
    tasks = tuple(Task(name, rank) for rank, name in enumerate(names))
    runner = Executor(Graph(tasks, (Edge("a", "b", "x"), Edge("b", "c", "x")), 50), links, everyone)

    def fire(k, x=None):
        if failing and (names[links.rank], k) == (culprit, at):
            raise KeyError("lost")
        fired.append(k)
        return {"x": (np.zeros(2), np.zeros(3))}

    message = f"in task '{culprit}' at microbatch {at}, its work raised KeyError: 'lost'"
    with mock.patch.object(executor, "GRACE_SECONDS", 60):
        for _ in range(2):  # Before the forms are agreed, and after.
            fired.clear()
            failing = True
            with pytest.raises(hs.HpcshardError, match=message):
                runner.run(dict.fromkeys(names, fire), [0] * 50)
            assert len(fired) <= at + 2
            fired.clear()
            failing = False
            runner.run(dict.fromkeys(names, fire), [0] * 50)
            assert fired == list(range(50))


@pytest.mark.parametrize(("culprit", "at"), [("a", 0), ("b", 0), ("b", 5), ("c", 5)])
def test_an_error_stops_ranks_up_and_down_stream_and_leaves_the_links_clean(ranks, culprit, at):
    ranks(3, stopped_by, culprit, at)


def test_a_graph_that_would_deadlock_never_starts(ranks):
    def refused():
        graph = Graph((Task("a", 0), Task("b", 1, per_step=True)), (Edge("a", "b", "x"),), 2)
        with pytest.raises(hs.HpcshardError, match="credit on the x edge from 'a' to 'b'"):
            Executor(graph, *synchronous_links())

    ranks(2, refused)
