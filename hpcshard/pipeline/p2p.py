"""Point-to-point links between the ranks of a group, and the waiting that goes with them."""

import math
import os
import time
from collections.abc import Callable, Iterable

import numpy as np

from hpcshard.comm.consensus import Group
from hpcshard.comm.routes import Pair, link_rounds
from hpcshard.comm.transport import HostTransport, Request, Transport
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device

_PROBE_BYTES = 1 << 17  # Above the usual eager limits, so that the path of large messages is tried.
_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.00005


def wait_until(is_done: Callable[[], bool], seconds: float | None) -> bool:
    """False if time ran out. Spins at first, for the sake of latency, and then spares the core."""
    if is_done():
        return True
    start, limit = time.monotonic(), math.inf if seconds is None else seconds
    while not is_done():
        waited = time.monotonic() - start
        if waited > limit:
            return is_done()  # This process may have been suspended since it last looked.
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)
    return True


class Vote:
    """Finds out, without blocking, whether any rank of a group says yes. Collective."""

    def __init__(self, group: Group, yes: bool) -> None:
        self._mine, self._total = np.array([yes], np.int32), np.zeros(1, np.int32)
        self.test: Callable[[], bool] = group.comm.Iallreduce(self._mine, self._total).Test

    @property
    def any(self) -> bool:
        return bool(self._total[0])


class Links:
    """Sends and receives flat arrays on a group that nothing else uses.

    A `control` message is a host array that may overtake data which still waits for the GPU.
    """

    def __init__(self, group: Group, transport: Transport, device: Device) -> None:
        self.rank, self.device = group.rank, device
        self.job_ranks = group.allgather(group.job_rank)
        self._group, self._data, self._control = group, transport, HostTransport(group)
        self._opened: set[Pair] = set()
        self.progress = transport.progress

    def send(self, peer: int, array: Array, tag: int, *, control: bool = False) -> Request:
        return (self._control if control else self._data).send(self._group, peer, array, tag)

    def receive(self, peer: int, array: Array, tag: int, *, control: bool = False) -> Request:
        return (self._control if control else self._data).receive(self._group, peer, array, tag)

    def open(self, pairs: Iterable[Pair], seconds: float | None) -> None:
        """Try each new link both ways. Every rank passes the same pairs.

        Partners meet in the same round, and the lower one speaks first, so this ends even if
        every send blocks until it is received.
        """
        for links in link_rounds(pairs):
            for link in links:
                if self.rank in link and link not in self._opened:
                    self._try(link, seconds)
                    self._opened.add(link)

    def _try(self, link: Pair, seconds: float | None) -> None:
        peer = sum(link) - self.rank
        pattern = (np.arange(_PROBE_BYTES) % 251).astype(np.uint8)
        probe, echo = self.device.upload(pattern), self.device.zeros(_PROBE_BYTES, pattern.dtype)
        turns = [(self.send, probe), (self.receive, echo)]
        name = f"the link between ranks {self.job_ranks[link[0]]} and {self.job_ranks[link[1]]}"
        for start, array in turns if self.rank < peer else reversed(turns):
            if not wait_until(start(peer, array, 0).test, seconds):
                raise HpcshardError(
                    f"{name} carried no test message in {seconds:g} s. "
                    "Check the network and MPI with `hpcshard doctor`"
                )
        if not np.array_equal(self.device.download(echo), pattern):
            raise HpcshardError(
                f"{name} garbled a test message. Check the network and MPI with `hpcshard doctor`"
            )
