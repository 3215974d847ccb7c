import pytest

from hpcshard.sharding.assignment import Assignment


@pytest.mark.parametrize("replicas", [1, 2, 3, 7, 64, 4096])
@pytest.mark.parametrize("microbatches", [1, 5, 64, 4097])
def test_the_reducers_order_of_addition_is_that_of_the_numbers(replicas, microbatches):
    assignment = Assignment(replicas)
    shares = [assignment.numbers(replica, microbatches) for replica in range(replicas)]
    rounds, order = assignment.rounds(microbatches), assignment.summation_order()
    added = [shares[r][k] for k in range(rounds) for r in order if k < len(shares[r])]
    assert added == list(range(microbatches))
    assert rounds == max(map(len, shares))
