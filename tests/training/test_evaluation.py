"""`hs.evaluate`, and the communicators over which users add things up themselves."""

import math

import numpy as np
import pytest

import hpcshard as hs

VALUES = np.random.default_rng(0).normal(size=23) * 10.0 ** np.arange(23)
TOKENS = np.arange(23) // 8


def metric(mb):
    values, tokens = VALUES[mb.indices], TOKENS[mb.indices]
    by_token = (values * tokens).sum() / tokens.sum() if tokens.any() else math.nan
    drawn = mb.rng.random(len(values))
    return {"mean": values.mean(), "by token": (by_token, tokens.sum()), "rows": values, "r": drawn}


def test_a_metric_counts_each_sample_once_on_any_mesh(ranks):
    def score(options):
        return hs.evaluate(metric, 23, hs.Mesh(**options), microbatch=8)

    (alone,) = ranks(1, score, {})
    assert alone["mean"] == pytest.approx(VALUES.mean())
    assert alone["by token"] == pytest.approx(np.average(VALUES, weights=TOKENS))
    assert alone["rows"].tolist() == VALUES.tolist()
    for found in ranks(2, score, {}) + ranks(4, score, {"data": 2, "presum": 2}):  # One is idle.
        np.testing.assert_equal(found, alone)
    assert ranks(2, lambda: hs.evaluate(lambda mb: 2, 3, hs.Mesh(), microbatch=2)) == [2, 2]


def test_bad_input_raises_on_every_rank(ranks):
    def attempt():
        mesh = hs.Mesh()
        for function, n, message in [
            (metric, 0, "number of samples must be a whole number"),
            (metric, 9 + mesh.rank, "ranks disagree"),
            (lambda mb: [1.0] if mb.number else 1.0, 9, "on rank 1: the metric gave a list"),
            (lambda mb: (1.0, -1), 9, "weight must be a finite number"),
            (lambda mb: (1.0, 0.5), 9, "For two metrics, return a dict"),
            (lambda mb: {mb.number: 1.0}, 9, "same names and forms"),
            (lambda mb: np.ones((1, 1 + mb.number)), 9, "differ only in their first axis"),
        ]:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.evaluate(function, n, mesh, microbatch=8)
        with pytest.raises(hs.HpcshardError, match=r"For a pipeline, give pipe\.evaluate"):
            hs.evaluate(metric, 9, hs.Mesh(pipeline=2), microbatch=8)

    ranks(2, attempt)


def test_world_and_replicas_span_all_axes(ranks):
    def members():
        grouped, staged = hs.Mesh(data=2), hs.Mesh(pipeline=2)
        assert grouped.world.rank == staged.world.rank == staged.rank
        comms = grouped.world, grouped.replicas, staged.world, staged.replicas
        return [comm.allgather(staged.rank) for comm in comms]

    every = [0, 1, 2, 3]
    assert ranks(4, members) == [[every] * 3 + [stage] for stage in ([0, 1],) * 2 + ([2, 3],) * 2]
