"""Who audits whom, and who is blamed."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcshard.sharding.voting import Verdict, partners, vote


@given(st.lists(st.integers(0, 5), min_size=2, max_size=40))
def test_every_replica_audits_one_on_another_host(hosts):
    audited_by = partners(dict(enumerate(hosts)))
    assert sorted(audited_by) == list(range(len(hosts)))
    assert all(one != other for one, other in audited_by.items())
    sizes = Counter(hosts).values()
    if len(sizes) > 1:
        assert all(hosts[one] != hosts[other] for one, other in audited_by.items())
    if len(sizes) == 1 or 2 * max(sizes) <= len(hosts):
        assert sorted(audited_by.values()) == sorted(audited_by)


def audit(hosts, kinds):
    """Replicas are sound (.), wrong alike (=) or wrong at random (?). Returns those blamed."""
    hosts, noise = dict(enumerate(hosts)), iter(range(1000))
    sources = partners(hosts)

    def compute(replica):
        return next(noise) if kinds[replica] == "?" else kinds[replica]

    disputes = {r: s for r, s in sources.items() if compute(r) != compute(s)}
    source = min(disputes.values())
    results = {r: [compute(r) for _ in range(1 + (source in (r, sources[r])))] for r in hosts}
    winner, verdict = vote(results, hosts, source, disputes)
    return (
        [r for r in hosts if set(results[r]) != {winner}]
        if verdict is Verdict.OUTVOTED
        else verdict
    )


@pytest.mark.parametrize(
    ("hosts", "kinds", "expected"),
    [
        ("aa", ".?", [1]),
        ("ab", ".=", Verdict.TIED),
        ("aaa", ".=.", [1]),
        ("aab", "..=", [2]),
        ("aab", "??.", [0, 1]),
        ("aabb", "..=.", [2]),
        ("aabb", "??..", [0, 1]),
        ("aabb", "==..", Verdict.TIED),
        ("aaabb", "===..", Verdict.TIED),
        ("aaabc", "===..", [0, 1, 2]),
        ("abc", "???", Verdict.ALL_DISAGREE),
        ("abc", "123", Verdict.ALL_DISAGREE),
    ],
)
def test_votes(hosts, kinds, expected):
    assert audit(hosts, kinds) == expected


@given(st.lists(st.integers(0, 4), min_size=3, max_size=12), st.sampled_from("=?"), st.data())
def test_one_faulty_replica_of_three_or_more_is_always_named(hosts, kind, data):
    faulty = data.draw(st.integers(0, len(hosts) - 1))
    assert audit(hosts, [kind if r == faulty else "." for r in range(len(hosts))]) == [faulty]
