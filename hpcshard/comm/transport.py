"""Moves arrays between ranks. They travel as bytes, so MPI needs no half-precision type.

Data goes by Isend and Irecv alone: MPIs pass GPU arrays in collectives through the host, or crash
on them. MPI knows nothing of streams, so messages are posted once the event of their Transfer has
passed. The few words of control that ranks agree by do not come here: see Group.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat, starmap
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from hpcshard.comm import routes
from hpcshard.comm.consensus import Group
from hpcshard.comm.cuda_aware import agreed_awareness, late_start
from hpcshard.comm.routes import Batch, Route
from hpcshard.comm.runtime import before_finalize, mpi, traffic
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import log
from hpcshard.device.interface import Device, InPlace, Transfer

NOTHING = np.empty(0, np.uint8)
"""For the side of a route that has no bytes."""

_UNUSED_TAG = 32767  # A probe that finds a message makes no progress.
_POLL_SECONDS = 0.5e-3


class Transport(Protocol):
    """How arrays reach MPI. Each must be contiguous and smaller than 2 GiB.

    MPI reads what the work queued so far on the caller's stream leaves in an array, and work that
    is queued after completion sees what MPI wrote. Host arrays may take any path.
    """

    path: str
    """One of host, direct and staged."""

    def start(
        self, group: Group, route: Route, source: Array, target: Array, tag: int = 0
    ) -> Request:
        """Messages between two ranks with one tag match in the order of the calls.

        This never waits for the GPU. What is not ready is posted by later calls on this transport
        and its requests, so keep up `progress` while waiting for a peer that needs it.
        """

    def send(self, group: Group, peer: int, array: Array, tag: int = 0) -> Request: ...

    def receive(self, group: Group, peer: int, array: Array, tag: int = 0) -> Request: ...

    def progress(self) -> None:
        """Post what is ready, and let MPI work: on many networks nothing moves between calls."""

    def keep_moving(self, request: Request) -> None:
        """Have a thread call MPI until the request's messages are through. The caller still waits.

        This needs MPI_THREAD_MULTIPLE. The process does not exit before then.
        """

    def broadcast(self, group: Group, array: Array) -> None:
        """From the group's first rank. Blocks."""

    def reduce_scatter(self, group: Group, array: Array, out: Array) -> None:
        """Rank i gets the sum of the i-th equal parts, in an order that MPI chooses. Blocks."""


class Request:
    """The messages of a route, under way. Leave its arrays alone until it is done."""

    __slots__ = (
        *("_arrays", "_comm", "_incoming", "_is_done", "_outgoing", "_phases", "_receives"),
        *("_route", "_sends", "_statuses", "_tag", "_transfer", "_transport"),
    )

    def __init__(
        self,
        transport: HostTransport,
        group: Group,
        route: Route,
        source: Array,
        target: Array,
        tag: int,
    ) -> None:
        self._transport, self._comm, self._route, self._tag = transport, group.comm, route, tag
        self._transfer = transfer = transport.transfer()
        is_in_place, source = target is source, _as_bytes(source)
        outgoing = transfer.expose(source, route.reads)
        target = source if is_in_place else _as_bytes(target)
        incoming = outgoing if is_in_place else transfer.expose(target, None)
        self._arrays = target, incoming, source, outgoing  # MPI's buffers do not keep them alive.
        self._outgoing, self._incoming = _mpi_buffer(outgoing), _mpi_buffer(incoming)
        self._sends: list[Any] = []
        self._receives: list[Any] = []
        self._statuses: list[Any] = []
        self._phases, self._is_done = route.phases, False

    def test(self) -> bool:
        """Whether it is done. Never blocks."""
        if not self._is_done and self.is_through():
            self._deliver()
        return self._is_done

    def is_through(self) -> bool:
        """Whether MPI is done with it. Unlike `test`, any thread may ask."""
        with self._transport.lock:
            self._transport.post_ready()
            # Asking the transfer again raises after a device fault, which MPI might wait out.
            return not self._phases and self._transfer.is_ready() and self._phase_is_complete()

    def wait(self) -> None:
        with self._transport.lock:
            while not self.test():
                if self._transport.may_block_for(self):
                    self._complete(mpi().Request.Waitall)
                else:
                    self._transport.progress()
                    os.sched_yield()

    def filled(self) -> list[bool]:
        """Once done: for each receive, whether it had data or else an empty message."""
        return [status.Get_count() > 0 for status in self._statuses]

    def post(self) -> bool:
        """Post what can be posted without blocking. Returns whether that was all."""
        while self._phases:
            if not (self._transfer.is_ready() and self._phase_is_complete()):
                return False
            sends, receives = self._phases[0]
            if receives.peers:
                self._receives = self._posted(self._comm.Irecv, self._incoming, receives)
            if sends.peers:
                self._sends = self._posted(self._comm.Isend, self._outgoing, sends)
            self._phases = self._phases[1:]
        return True

    def _posted(self, post: Any, buffer: Any, batch: Batch) -> list[Any]:
        """No Python code runs for a single message, and no view is made of its bytes."""
        messages = zip(repeat(buffer), batch.extents, repeat(mpi().BYTE))
        return list(map(post, messages, batch.peers, repeat(self._tag)))

    def _phase_is_complete(self) -> bool:
        return not (self._sends or self._receives) or self._complete(mpi().Request.Testall)

    def _complete(self, finish: Any) -> bool:
        if self._sends:
            if not finish(self._sends):
                return False
            self._sends = []
        if self._receives:
            statuses = list(starmap(mpi().Status, repeat((), len(self._receives))))
            if not finish(self._receives, statuses):
                return False
            self._receives = []
            self._statuses += statuses
        return True

    def _deliver(self) -> None:
        target, incoming, *_ = self._arrays
        if incoming is not target and any(self.filled()):
            self._transfer.take_back([(target[run], incoming[run]) for run in self._route.writes])
        self._is_done = True
        traffic.count += 1


class HostTransport:
    """Implements Transport for host arrays. The GPU's transports lend theirs in other ways."""

    path = "host"

    def __init__(self, world: Group) -> None:
        self._probe = functools.partial(world.comm.Iprobe, mpi().ANY_SOURCE, _UNUSED_TAG)
        self._unposted: dict[Group, deque[Request]] = {}
        """A queue for each group, since ranks interleave their groups' requests differently."""
        self.lock = threading.RLock()
        """Held while a request is posted or tested."""
        self._thread = ThreadPoolExecutor(1, "hpcshard-progress")
        self._failure: Exception | None = None

    def transfer(self) -> Transfer:
        return InPlace()

    def start(
        self, group: Group, route: Route, source: Array, target: Array, tag: int = 0
    ) -> Request:
        request = Request(self, group, route, source, target, tag)
        with self.lock:
            if self._unposted or self._failure or not request.post():
                self._unposted.setdefault(group, deque()).append(request)
                self.post_ready()
        return request

    def send(self, group: Group, peer: int, array: Array, tag: int = 0) -> Request:
        return self.start(group, routes.send(peer, array.nbytes), array, NOTHING, tag)

    def receive(self, group: Group, peer: int, array: Array, tag: int = 0) -> Request:
        return self.start(group, routes.receive(peer, array.nbytes), NOTHING, array, tag)

    def post_ready(self) -> None:
        """The caller holds the lock."""
        if self._failure:
            raise self._failure
        for group, queue in list(self._unposted.items()) if self._unposted else ():
            while queue and queue[0].post():
                queue.popleft()
            if not queue:
                del self._unposted[group]

    def may_block_for(self, request: Request) -> bool:
        """Not while another is unposted: the peer may answer only once it has that one."""
        return all(queue[0] is request for queue in self._unposted.values())

    def progress(self) -> None:
        if self._unposted or self._failure:
            with self.lock:
                self.post_ready()
        self._probe()

    def keep_moving(self, request: Request) -> None:
        _threads().add(self._thread)
        self._thread.submit(self._poll, request)

    def _poll(self, request: Request) -> None:
        try:
            while not request.is_through():
                time.sleep(_POLL_SECONDS)
        except Exception as error:  # For the thread that waits.
            self._failure = error

    def broadcast(self, group: Group, array: Array) -> None:
        if group.size > 1:
            route = routes.broadcast(group.rank, group.size, array.nbytes)
            self.start(group, route, array, array).wait()

    def reduce_scatter(self, group: Group, array: Array, out: Array) -> None:
        transfer = self.transfer()
        terms, total = transfer.expose(array), transfer.expose(out, None)
        while self._unposted or not transfer.is_ready():
            self.progress()
        group.comm.Reduce_scatter_block(terms, total, mpi().SUM)
        transfer.take_back([(out, total)])


class CudaAwareTransport(HostTransport):
    """Implements Transport by handing MPI the GPU's own memory."""

    path = "direct"

    def __init__(self, world: Group, device: Device) -> None:
        super().__init__(world)
        self._device = device

    def transfer(self) -> Transfer:
        return self._device.transfer(staged=False)

    def may_block_for(self, request: Request) -> bool:
        """Never, since only polling notices a device fault."""
        return False

    def _poll(self, request: Request) -> None:
        self._device.bind_thread()
        super()._poll(request)


class StagedTransport(CudaAwareTransport):
    """Implements Transport through pinned host memory, for any MPI."""

    path = "staged"

    def transfer(self) -> Transfer:
        return self._device.transfer(staged=True)


def transport_for(device: Device, world: Group) -> Transport:
    """Collective."""
    if device.kind == "cpu":
        return HostTransport(world)
    awareness = agreed_awareness(world)
    if awareness.aware:
        late = late_start()
        culprit = world.first_rank_with(late is not None)
        warning = None if culprit is None else world.broadcast(late, culprit)
    else:
        warning = (
            f"GPU messages are staged through host memory, since {awareness.reason}. The results "
            f"are the same, but the direct path is faster. {awareness.remedy}"
        )
    if warning and world.size > 1 and world.rank == 0:
        _warn_once(warning)
    return (CudaAwareTransport if awareness.aware else StagedTransport)(world, device)


@functools.cache
def _threads() -> WeakSet[ThreadPoolExecutor]:
    """The progress threads, which must be done before MPI is finalized."""
    threads: WeakSet[ThreadPoolExecutor] = WeakSet()

    def join() -> None:
        for thread in list(threads):
            thread.shutdown()

    before_finalize(join)
    return threads


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("hpcshard: %s", message)


def _as_bytes(array: Array) -> Array:
    if not array.size:
        return NOTHING
    assert array.flags.c_contiguous
    flat = array if array.ndim == 1 else array.reshape(-1)
    return flat if flat.dtype == NOTHING.dtype else flat.view(NOTHING.dtype)


def _mpi_buffer(data: Array) -> Any:
    """mpi4py would ask a GPU array for its memory again in every message, which is slow."""
    if isinstance(data, np.ndarray):
        return data
    return mpi().buffer.fromaddress(data.data.ptr, data.nbytes)
