"""Which replica audits which, and whom their results put at fault. Pure."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


class Verdict(Enum):
    OUTVOTED = auto()  # One result is right, and those who gave another are at fault.
    TIED = auto()
    ALL_DISAGREE = auto()


def partners(hosts: Mapping[int, Hashable]) -> dict[int, int]:
    """For each of two or more replicas, the one that it audits: on another host, if any is."""
    sizes = Counter(hosts.values())
    places = {host: place for place, (host, _) in enumerate(sizes.most_common())}
    order, largest = sorted(hosts, key=lambda r: places[hosts[r]]), max(sizes.values())
    if not (others := order[largest:]):
        return dict(zip(order, order[1:] + order[:1], strict=True))
    # Where one host has most replicas, those of the others are audited more than once.
    audited = [others[at % len(others)] for at in range(max(largest, len(others)))] + order
    return dict(zip(order, audited, strict=False))


def vote(
    results: Mapping[int, Sequence[T]],
    hosts: Mapping[int, Hashable],
    source: int,
    disputes: Mapping[int, int],
) -> tuple[T, Verdict]:
    """The likeliest result of the first microbatch of `source`, and what to make of the others.

    `results` has each replica's, in the order in which it computed them. `disputes` has those
    `partners` that disagreed, each about its own microbatch.
    """
    voters: defaultdict[T, list[int]] = defaultdict(list)
    for replica, own in results.items():
        for result in own:
            voters[result].append(replica)
    ranked = sorted(voters, key=lambda r: _support(voters[r], hosts), reverse=True)
    winner, best, second = ranked[0], *(_support(voters[r], hosts) for r in ranked[:2])
    outvoted = {replica for result in ranked[1:] for replica in voters[result]}
    is_reproduced, _, replicas = best
    if not is_reproduced or (replicas == 1 < len(results) - 1 and second[0]):
        return winner, Verdict.ALL_DISAGREE
    # A whole host can be wrong alike, so mere numbers prevail only over a single replica.
    is_close = best[:2] == second[:2] and len(set(hosts.values())) > 1 and second[2] > 1
    if best == second or is_close:
        return winner, Verdict.TIED
    # A gradient that depends on the microbatches before it sets every pair at odds.
    wrong_later = {r for r in outvoted if set(results[r][r == source :]) != {winner}}
    is_explained = all(r in wrong_later or s in outvoted for r, s in disputes.items())
    is_general = len(disputes) == len(results) and not is_explained
    return winner, Verdict.ALL_DISAGREE if is_general else Verdict.OUTVOTED


def _support(voters: Sequence[int], hosts: Mapping[int, Hashable]) -> tuple[bool, int, int]:
    """Whether a result came more than once, and from how many hosts and replicas."""
    return len(voters) > 1, len({hosts[replica] for replica in voters}), len(set(voters))
