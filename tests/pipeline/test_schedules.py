"""The schedules against theory, with no ranks."""

from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hpcshard import HpcshardError
from hpcshard.pipeline.graph import replicated, simulate
from hpcshard.pipeline.schedules import LIVE, SCHEDULES, evaluation_graph, training_graph

STAGES = st.integers(1, 64)


def live(simulation, stages):
    return [simulation.peak_items[stage, LIVE] for stage in range(stages)]


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=12)
@given(STAGES, st.integers(1, 20), st.integers(1, 3), st.randoms(use_true_random=False))
@example(stages=64, microbatches=65, depth=2, random=None)
def test_no_schedule_deadlocks_whatever_the_timing(schedule, stages, microbatches, depth, random):
    chunks = stages * depth if schedule == "interleaved" else stages
    graph = replicated(training_graph(schedule, stages, chunks, microbatches), 2)
    if random:
        random.seed(random.random())
        costs = [random.choice([0.1, 1, 7]) for _ in range(11)]
        tasks = [replace(task, cost=costs[i % 11]) for i, task in enumerate(graph.tasks)]
        graph = replace(graph, tasks=tuple(tasks))
    found = simulate(graph)
    assert all(1 <= found.peaks[edge] <= edge.capacity <= microbatches for edge in graph.edges)


@pytest.mark.parametrize("stages", range(1, 7))
def test_interleaving_ends_with_any_number_of_microbatches(stages):
    for depth in (2, 3):
        for microbatches in range(1, 2 * stages + 2):
            found = simulate(training_graph("interleaved", stages, stages * depth, microbatches))
            assert found.time <= 3 * depth * (microbatches + stages - 1)


@settings(max_examples=10)
@given(STAGES, st.integers(1, 32))
@example(64, 64)
def test_1f1b_has_the_bubble_of_gpipe_with_less_memory(stages, microbatches):
    gpipe, alternating = (
        simulate(training_graph(schedule, stages, stages, microbatches))
        for schedule in ("gpipe", "1f1b")
    )
    assert gpipe.bubble == alternating.bubble == pytest.approx((stages - 1) / microbatches)
    assert live(gpipe, stages) == [microbatches] * stages
    assert live(alternating, stages) == [min(stages - s, microbatches) for s in range(stages)]


@settings(max_examples=8)
@given(STAGES, st.integers(0, 9))
@example(64, 0)
def test_zero_bubble_has_a_third_of_it_with_the_same_peak_memory(stages, spare):
    found = simulate(training_graph("zero-bubble", stages, stages, stages + spare))
    assert found.bubble == pytest.approx((stages - 1) / (stages + spare) / 3)
    assert max(live(found, stages)) == stages


@settings(max_examples=10)
@given(st.integers(1, 16), st.integers(1, 3), st.integers(2, 4))
@example(64, 1, 2)
def test_interleaving_divides_it_by_the_chunks(stages, groups, depth):
    found = simulate(training_graph("interleaved", stages, stages * depth, stages * groups))
    assert found.bubble == pytest.approx((stages - 1) / (stages * groups) / depth)
    assert max(live(found, stages)) <= (depth + 1) * stages - 1


@settings(max_examples=10)
@given(STAGES, st.integers(1, 20))
def test_evaluation_fills_the_pipeline(stages, microbatches):
    assert (
        simulate(evaluation_graph(stages, stages, microbatches)).time == microbatches + stages - 1
    )


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_link_buffers_do_not_grow_with_the_microbatches(schedule):
    graph = training_graph(schedule, 8, 8, 64)
    assert max(e.capacity for e in graph.edges if e.label in ("activation", "gradient")) <= 4


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_credit_less_for_activations_is_a_deadlock(schedule):
    graph = training_graph(schedule, 4, 8 if schedule == "interleaved" else 4, 8)
    first = next(edge for edge in graph.edges if edge.label == LIVE)
    edges = [replace(e, capacity=e.capacity - 1) if e is first else e for e in graph.edges]
    with pytest.raises(HpcshardError, match="credit on the live edge from 'forward 0'"):
        simulate(replace(graph, edges=tuple(edges)))
