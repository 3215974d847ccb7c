"""Graphs and the simulator, with no ranks."""

import pytest

from hpcshard import HpcshardError
from hpcshard.pipeline.graph import Edge, Graph, Task, replicated, simulate

A, B, C = Task("a", 0), Task("b", 1), Task("c", 2)


@pytest.mark.parametrize(
    ("tasks", "edges", "orders", "message"),
    [
        ([A, A], [], {}, "'a' came twice"),
        ([A], [Edge("a", "z", "x")], {}, "x edge from 'a' to 'z' names no task"),
        ([A, B], [Edge("a", "b", "x", 0)], {}, "capacity of the x edge from 'a' to 'b' must be"),
        ([A, B, C], [Edge("a", "c", "x"), Edge("b", "c", "x")], {}, "shares its label"),
        ([A], [Edge("a", "a", "x")], {}, "'a' -> 'a' form a cycle"),
        (
            [A, B, C],
            [Edge("a", "b", "x"), Edge("b", "c", "x"), Edge("c", "a", "x")],
            {},
            "'c' -> 'a'.* form a cycle",
        ),
        ([A], [], {0: ("a",)}, "lists 'a' 1 times, but it fires 2 times"),
        ([A, B], [], {0: ("a", "a", "b")}, "lists 'b' 1 times, but it fires 0 times"),
        ([Task("a", 0, collective="sum")], [], {}, "'a' is collective, so rank 0 needs an order"),
    ],
)
def test_an_invalid_graph_is_refused(tasks, edges, orders, message):
    with pytest.raises(HpcshardError, match=message):
        Graph(tuple(tasks), tuple(edges), 2, orders)


@pytest.mark.parametrize(("capacity", "time"), [(1, 8), (2, 5), (9, 5)])
def test_credits_set_the_pace(capacity, time):
    edge = Edge("a", "b", "x", capacity)
    found = simulate(Graph((A, B), (edge,), 4))
    assert (found.time, found.peaks[edge]) == (time, min(capacity, 2))


def test_a_step_task_needs_credit_for_every_microbatch():
    def graph(capacity):
        return Graph((A, Task("sum", 1, per_step=True)), (Edge("a", "sum", "x", capacity),), 4)

    assert simulate(graph(4)).time == 5
    waits = "task 'a' at microbatch 3 waits for credit on the x edge from 'a' to 'sum'"
    with pytest.raises(HpcshardError, match=f"deadlocks: on rank 0, {waits}"):
        simulate(graph(3))


def test_an_order_that_outruns_its_credits_deadlocks():
    tasks = A, Task("b", 0)
    with pytest.raises(HpcshardError, match=r"credit on the x edge .* whose capacity is 1"):
        simulate(Graph(tasks, (Edge("a", "b", "x"),), 2, {0: ("a", "a", "b", "b")}))


def test_collectives_in_different_orders_deadlock():
    tasks = tuple(Task(f"{c}{rank}", rank, collective=c) for rank in (0, 1) for c in "xy")
    assert simulate(Graph(tasks, (), 1, {0: ("x0", "y0"), 1: ("x1", "y1")})).time == 2
    with pytest.raises(HpcshardError, match="'x0' at microbatch 0 waits for the other ranks of x"):
        simulate(Graph(tasks, (), 1, {0: ("x0", "y0"), 1: ("y1", "x1")}))


def test_a_collective_waits_for_its_slowest_rank():
    tasks = Task("slow", 0, cost=5), Task("x0", 0, collective="x"), Task("x1", 1, collective="x")
    graph = Graph(
        (*tasks, Task("after", 1, cost=3)), (), 1, {0: ("slow", "x0"), 1: ("x1", "after")}
    )
    assert simulate(graph).time == simulate(replicated(graph, 3)).time == 9
    assert {task.rank for task in replicated(graph, 3).tasks} == set(range(6))
