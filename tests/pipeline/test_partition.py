from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcshard import HpcshardError
from hpcshard.pipeline.schedules import partition

NAMES = list("abcdef")


@given(st.lists(st.integers(0, 20), min_size=4, max_size=9), st.integers(1, 4))
def test_no_cut_has_a_cheaper_slowest_stage(costs, stages):
    parts = partition([str(i) for i in range(len(costs))], stages, 1, costs, None)
    assert [index for part in parts for index in part] == list(range(len(costs)))
    assert len(parts) == stages and all(parts)
    best = min(
        max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)]))
        for cuts in combinations(range(1, len(costs)), stages - 1)
    )
    assert max(sum(costs[index] for index in part) for part in parts) == best


def test_equal_layers_are_spread_evenly():
    parts = partition([str(i) for i in range(650)], 64, 1, None, None)
    assert {len(part) for part in parts} == {10, 11}


def test_cuts_are_names_or_positions():
    assert partition(NAMES, 3, 1, None, ["b", 5]) == [range(1), range(1, 5), range(5, 6)]


@pytest.mark.parametrize(
    ("stages", "depth", "costs", "cuts", "message"),
    [
        (7, 1, None, None, "7 stages need at least 7 layers, but there are 6: 'a'"),
        (4, 2, None, None, "4 stages of 2 chunks each need at least 8 layers"),
        (2, 1, [1] * 6, [3], "costs or cuts, not both"),
        (2, 1, [1] * 5, None, "costs has 5 numbers, but there are 6 layers"),
        (2, 1, [1, -1, 1, 1, 1, 1], None, "the cost of layer 'b' must be"),
        (2, 1, None, 3, "cuts must be a list"),
        (2, 1, None, [1, 2], "need 1 cuts, but cuts has 2"),
        (2, 1, None, ["z"], "'z' is not a layer"),
        (2, 1, None, [2.5], "whole number"),
        (2, 1, None, ["a"], "between 1 and 5"),
        (2, 1, None, [6], "between 1 and 5"),
        (3, 1, None, [4, 2], "cuts must rise"),
    ],
)
def test_a_bad_cut_is_refused(stages, depth, costs, cuts, message):
    with pytest.raises(HpcshardError, match=message):
        partition(NAMES, stages, depth, costs, cuts)
