import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from hpcshard.core.grid import Grid
from hpcshard.sharding.assignment import Assignment

SHAPES = st.sampled_from([(1, 1), (3, 1), (1, 5), (3, 2), (7, 8), (512, 8), (4096, 1), (1, 4096)])


def shares_of(assignment, microbatches):
    return [assignment.numbers(replica, microbatches) for replica in range(assignment.replicas)]


@settings(max_examples=40)
@given(SHAPES, st.integers(1, 9000))
def test_without_presum_microbatches_go_to_all_replicas_in_turn(shape, count):
    assignment = Assignment.on(Grid(*shape, 1), None)
    size = assignment.replicas
    assert shares_of(assignment, count) == [list(range(r, count, size)) for r in range(size)]


@settings(max_examples=60)
@given(SHAPES, st.integers(1, 9000), st.integers(1, 40) | st.integers(1, 10_000))
def test_groups_take_parts_in_turn_and_deal_them_end_to_end(shape, count, presum):
    (groups, members), assignment = shape, Assignment.on(Grid(*shape, 1), presum)
    parts = [range(count)[at : at + presum] for at in range(0, count, presum)]
    own = [list(itertools.chain(*parts[group::groups])) for group in range(groups)]
    shares = shares_of(assignment, count)
    assert shares == [numbers[member::members] for numbers in own for member in range(members)]
    assert assignment.rounds(count) == max(map(len, shares))


@settings(max_examples=60)
@given(SHAPES, st.integers(0, 50), st.integers(1, 40))
def test_a_rounds_parts_are_those_of_its_microbatches(shape, round, presum):
    (groups, members), assignment = shape, Assignment.on(Grid(*shape, 1), presum)
    parts = list(assignment.parts_in(round))
    assert [member for _, ranks, _ in parts for member in ranks] == list(range(members))
    for turn, ranks, ends in parts:
        numbers = [assignment.number(member, round) for member in ranks]
        assert {number // presum for number in numbers} == {turn * groups}
        assert ends == (numbers[-1] % presum == presum - 1)
