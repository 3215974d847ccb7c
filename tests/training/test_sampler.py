from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.training.batching import BUCKET_STEPS, Batching, shuffled


def dealt(steps, n=23, **options):
    sampler = hs.Sampler(n, hs.Mesh(), **{"batch": 8, "microbatch": 3, "seed": 5, **options})
    return [
        (step, mb.number, mb.indices.tolist(), mb.rng.random())
        for step in steps
        for mb in sampler.at(step)
    ]


def merged(per_rank):
    return sorted(item for items in per_rank for item in items)


def test_resizing_changes_no_microbatch_and_each_sample_comes_once_per_epoch(ranks):
    (serial,) = ranks(1, dealt, range(23))
    resized = [*ranks(4, dealt, range(7)), *ranks(2, dealt, range(7, 9))]
    assert merged([*resized, *ranks(5, dealt, range(9, 23))]) == serial
    assert [len(indices) for _, _, indices, _ in serial[:6]] == [3, 3, 2] * 2
    epochs = np.concatenate([indices for _, _, indices, _ in serial]).reshape(8, 23)
    assert (np.sort(epochs) == np.arange(23)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 8
    assert len({draw for *_, draw in serial}) == len(serial)


def test_replicas_take_microbatches_in_turn_and_stages_take_the_same(ranks):
    def numbers():
        sampler = hs.Sampler(100, hs.Mesh(pipeline=2), batch=5, microbatch=1)
        return [mb.number for mb in sampler.at(3)]

    assert ranks(4, numbers) == [[0, 2, 4], [1, 3]] * 2


def test_a_batch_larger_than_the_data_and_data_too_large_to_list(ranks):
    def extremes():
        return dealt([0], n=2), dealt([10**12], n=10**15)

    small, large = ranks(1, extremes)[0]
    assert sorted(index for item in small for index in item[2]) == [0] * 4 + [1] * 4
    assert len({index for item in large for index in item[2] if 0 <= index < 10**15}) == 8


def test_idle_replicas_are_warned_of_once(ranks):
    def warnings():
        with mock.patch("hpcshard.comm.consensus.log") as log:
            dealt([])
        return str(log.warning.call_args_list)

    first, *others = ranks(5, warnings)
    assert "2 of 5 replicas will compute nothing" in first
    assert others == ["[]"] * 4


def test_bad_settings_raise_on_every_rank(ranks):
    def attempt():
        mesh = hs.Mesh()
        for changes, message in [
            ({"n": 0}, "number of samples, must be a whole number of at least 1"),
            ({"n": 2**63}, r"at most 2\*\*62"),
            ({"batch": 2.5}, "batch must be a whole number"),
            ({"microbatch": 9}, "microbatch=9 is larger than batch=8"),
            ({"seed": -1}, "seed must be a whole number of at least 0"),
            ({"seed": mesh.rank}, "seed is 0 on rank 0 but 1 on rank 1"),
            ({"batch": {3: 8}}, "must give the size from step 0 on"),
            ({"batch": {0: 8, 3: 1}}, "microbatch=2 is larger than batch=1"),
            ({"batch": 11, "drop_last": True}, "would drop all 10 samples"),
            ({"n": None, "drop_last": False}, "has no epochs"),
            ({"weights": [1] * 9}, "a number for each of n=10 samples"),
            ({"weights": [0] * 10}, "not all 0"),
            ({"lengths": [np.nan] * 10}, "must be finite"),
            ({"lengths": ["long"] * 10}, "an array of numbers"),
            ({"weights": [1 + mesh.rank] * 10}, "weights is .* on rank 0 but"),
        ]:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.Sampler(**{"n": 10, "mesh": mesh, "batch": 8, "microbatch": 2, **changes})

    ranks(2, attempt)


@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers(0, 2**80))
def test_the_shuffle_is_a_permutation(n, epoch, seed):
    assert sorted(shuffled(np.arange(n), np.full(n, epoch), n, seed)) == list(range(n))


@pytest.mark.parametrize("n", [5, 70])
def test_every_sample_is_equally_likely_at_every_place(n):
    epochs, places = np.divmod(np.arange(n * n * 40), n)
    counts = np.bincount(places * n + shuffled(places, epochs, n, 0), minlength=n * n)
    chi_square, freedom = ((counts - 40) ** 2 / 40).sum() * (n - 1) / n, (n - 1) ** 2
    assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5


def test_the_order_that_stored_runs_rely_on():
    assert shuffled(np.arange(6), np.full(6, 2), 1000, 7).tolist() == [76, 385, 714, 229, 749, 278]


@given(
    st.integers(9, 30),
    st.dictionaries(st.integers(1, 20), st.integers(1, 9), max_size=3),
    st.integers(1, 9),
    st.sampled_from([None, False, True]),
)
def test_steps_lie_where_a_loop_that_counts_puts_them(n, later, size, drop_last):
    batching, firsts = Batching(n, {0: size} | later, drop_last), {}
    epoch = start = 0
    for step in range(40):
        size = later.get(step, size)
        if drop_last and start + size > n:
            epoch, start = epoch + 1, 0
        taken = min(size, n - start) if drop_last is False else size
        assert batching.span(step) == (epoch, start, taken)
        assert batching.first_step(epoch) == firsts.setdefault(epoch, step)
        epoch, start = epoch + (start + taken) // n, (start + taken) % n


def batches_of(steps, n, **options):
    found = dealt(range(steps), n, **options)
    return [[i for at, _, some, _ in found if at == step for i in some] for step in range(steps)]


def test_weights_lengths_and_schedules_deal_alike_on_any_ranks(ranks):
    def deal(steps):
        options = {"weights": np.arange(23), "lengths": np.arange(23) % 5, "drop_last": False}
        return dealt(steps, batch={0: 8, 4: 13}, **options)

    (serial,) = ranks(1, deal, range(9))
    assert merged([*ranks(3, deal, range(5)), *ranks(2, deal, range(5, 9))]) == serial
    sizes = [sum(len(some) for at, _, some, _ in serial if at == step) for step in range(9)]
    assert sizes == [8, 8, 7, 8, 13, 2, 13, 10, 13]
    assert serial[0][2] == [14, 14, 14]  # Stored runs depend on this order.


def test_weighted_draws_follow_the_weights(ranks):
    weights = np.array([0, 1, 2, 0, 5, 0])
    (batches,) = ranks(1, lambda: batches_of(8, 6, batch=2000, microbatch=2000, weights=weights))
    shares = np.bincount(np.concatenate(batches), minlength=6) / 16000
    assert shares == pytest.approx(weights / 8, abs=0.015)
    assert not shares[weights == 0].any()


def test_buckets_save_padding_and_keep_each_sample_once_an_epoch(ranks):
    n, steps = 8 * (BUCKET_STEPS + 8) - 3, BUCKET_STEPS + 8
    lengths = np.random.default_rng(0).integers(1, 1000, n)

    def deal():
        return [batches_of(2 * steps, n, drop_last=False, lengths=by) for by in (None, lengths)]

    plain, bucketed = ranks(1, deal)[0]
    for epoch in (bucketed[:steps], bucketed[steps:]):
        assert sorted(np.concatenate(epoch)) == list(range(n))
    padding = [
        sum((lengths[b].max() - lengths[b]).sum() for b in each) for each in (plain, bucketed)
    ]
    assert padding[1] < padding[0] / 8
    longest = [lengths[batch].max() for batch in bucketed]
    assert abs(np.corrcoef(longest[:BUCKET_STEPS], range(BUCKET_STEPS))[0, 1]) < 0.5
    assert longest[:steps] != longest[steps:]
