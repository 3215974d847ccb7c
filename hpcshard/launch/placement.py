"""How many ranks a launch has, and on which hosts: by default, and on a job's request. Pure."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from hpcshard.core.checks import counted, listed, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import RankOnHost, ResizeRequest

MOST_RANKS = 1_000_000
_MOST_QUICK_RESIZES = 3


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    options: tuple[str, ...] = ()
    """Words from a hostfile that are for the launcher, such as port=2222."""


def total_slots(hosts: Sequence[Host]) -> int:
    return sum(host.slots for host in hosts)


@dataclass(frozen=True)
class RankRange:
    """Both ends are multiples of `multiple`."""

    least: int
    most: int
    multiple: int

    @classmethod
    def parse(cls, text: str | None, multiple: int) -> "RankRange":
        text = f"1:{MOST_RANKS}" if text is None else text
        match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())
        low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= low <= high <= MOST_RANKS:
            raise HpcshardError(
                f"--np must be N or MIN:MAX with 1 <= MIN <= MAX <= {MOST_RANKS}, such as 4 or "
                f"2:8, not {text!r}"
            )
        least, most = low + -low % multiple, high - high % multiple
        if least > most:
            raise HpcshardError(
                f"--np {text} allows no multiple of {multiple}. Change it, or --multiple-of"
            )
        return cls(least, most, multiple)

    def place(self, hosts: Sequence[Host]) -> list[Host]:
        """The largest launch that fits, filling hosts in order. Empty if there are too few."""
        left = min(total_slots(hosts), self.most)
        left -= left % self.multiple
        if left < self.least:
            return []
        used = []
        for host in hosts:
            if taken := min(host.slots, left):
                used.append(replace(host, slots=taken))
                left -= taken
        return used


def survivors_first(before: Sequence[Host], now: Sequence[Host]) -> list[Host]:
    """The hosts of `now`: those of `before` in their old order, and then the new ones."""
    order = {host.name: index for index, host in enumerate(before)}
    return sorted(now, key=lambda host: order.get(host.name, len(order)))


def host_of(rank: RankOnHost, hosts: Sequence[Host]) -> str:
    """The name of a rank's host in its launch, which need not be what the host calls itself."""

    def short(name: str) -> str:
        return name.rpartition("@")[2].partition(".")[0].lower()

    by_task = [host.name for host in hosts for _ in range(host.slots)]
    likeliest = [*by_task[rank.task : rank.task + 1], *by_task]  # A launcher may deal otherwise.
    return next((name for name in likeliest if short(name) == short(rank.host)), likeliest[0])


def checked_request(ranks: object) -> ResizeRequest:
    if not isinstance(ranks, Mapping):
        return whole_number("ranks, unless it maps host names to numbers,", ranks)
    return {
        str(host): whole_number(f"the ranks on {host!r}", count, minimum=0)
        for host, count in ranks.items()
    }


def describe_request(request: ResizeRequest) -> str:
    if isinstance(request, int):
        return counted(request, "rank")
    return f"{counted(sum(request.values()), 'rank')} on {listed(h for h in request if request[h])}"


def place(request: ResizeRequest | None, ranks: RankRange, hosts: Sequence[Host]) -> list[Host]:
    """As requested while the hosts allow it, and otherwise as if there were no request."""
    if request is not None:
        with suppress(HpcshardError):
            return _as_requested(request, ranks, hosts)
    return ranks.place(hosts)


def _as_requested(request: ResizeRequest, ranks: RankRange, hosts: Sequence[Host]) -> list[Host]:
    total = request if isinstance(request, int) else sum(request.values())
    if not isinstance(request, int):
        slots = {host.name: host.slots for host in hosts}
        for name, count in request.items():
            if name not in slots:
                raise HpcshardError(f"{name!r} is not among the job's hosts, {listed(slots)}")
            if count > slots[name]:
                raise HpcshardError(f"{name!r} has {counted(slots[name], 'slot')}, not {count}")
        hosts = [replace(host, slots=request.get(host.name, 0)) for host in hosts]
    if total > total_slots(hosts):
        raise HpcshardError(f"the hosts have {counted(total_slots(hosts), 'slot')}, not {total}")
    if total % ranks.multiple:
        raise HpcshardError(f"--multiple-of {ranks.multiple} rules out {counted(total, 'rank')}")
    if not ranks.least <= total <= ranks.most:
        raise HpcshardError(f"--np {ranks.least}:{ranks.most} rules out {counted(total, 'rank')}")
    return replace(ranks, most=total).place(hosts)


class AvailableHosts(msgspec.Struct, frozen=True, rename={"quick_resizes": "hasty_wishes"}):
    """What the supervisor could relaunch a job on.

    The job checks its request against this before it stops, so a refusal costs nothing.
    """

    hosts: list[Host]
    running: list[Host]
    ranks: RankRange
    quick_resizes: int

    def is_change(self, request: ResizeRequest) -> bool:
        """False if the job has what it asks for. Raises if the request cannot be granted."""
        if request == total_slots(self.running):
            return False
        if _as_requested(request, self.ranks, self.hosts) == self.running:
            return False
        if self.quick_resizes >= _MOST_QUICK_RESIZES:
            raise HpcshardError(
                f"the last {_MOST_QUICK_RESIZES} launches each asked for another after one step, "
                "which looks like a loop"
            )
        return True
