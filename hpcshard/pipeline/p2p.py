"""Point-to-point messages between stages: links, and the two ends of an edge that joins ranks.

An item's shapes and dtypes travel once, ahead of the first item of its kind. After that, receives
are posted ahead and only the arrays travel. Empty messages in an item's place mean STOP. So every
receive is matched even in a step that fails, and none is ever cancelled.
"""

import json
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpcshard.comm.consensus import Group
from hpcshard.comm.routes import Pair, link_rounds
from hpcshard.comm.transport import HostTransport, Request, Transport
from hpcshard.core.dtypes import NAME_OF, Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device
from hpcshard.pipeline.graph import Edge

STOP: Any = object()
"""Stands in for an item that will not be made."""

MAX_ARRAYS = 256
PIECE_BYTES = 1 << 30  # Keeps every MPI count below 2**31.
_META_BYTES = (MAX_ARRAYS + 1) * 320  # Enough for any: NumPy allows 64 axes and 2**63 elements.
_PROBE_BYTES = 1 << 17  # Above the usual eager limits, so that the path of large messages is tried.
_SPIN_SECONDS = 0.02
_SLEEP_SECONDS = 0.00005
_EMPTY, _FLAG = np.empty(0, np.uint8), np.ones(1, np.uint8)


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
            time.sleep(_SLEEP_SECONDS)
    return True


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


def normalized(value: Any, device: Device) -> Any:
    """The value as it would come out of a link. Strides can change a product's bits."""
    if type(value) is np.ndarray and value.dtype in NAME_OF and value.flags.c_contiguous:
        return value
    if not isinstance(value, tuple):
        return _normalized_array(value, device)
    if len(value) > MAX_ARRAYS:
        raise HpcshardError(f"a tuple may hold up to {MAX_ARRAYS} arrays, not {len(value)}")
    return tuple(_normalized_array(array, device) for array in value)


def _normalized_array(array: Any, device: Device) -> Array:
    if array is None:
        return None
    if isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
    elif not device.holds(array):
        raise HpcshardError(
            "only arrays, None and flat tuples of them can pass between layers, "
            f"not a {type(array).__module__}.{type(array).__name__}"
        )
    dtype = array.dtype
    if dtype not in NAME_OF and not (dtype.kind in "biufc" and dtype.isnative):
        raise HpcshardError(f"only numbers can pass between layers, not an array of dtype {dtype}")
    return array if array.flags.c_contiguous else array.copy(order="C")


@dataclass(frozen=True)
class Weighted:
    """A gradient, with the weight that the loss has given its microbatch."""

    gradient: Any
    weight: float


class TensorMeta(NamedTuple):
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + ("" if self.on_host else " on the GPU")

    def empty(self, device: Device) -> Array:
        if self.on_host:
            return np.empty(self.shape, self.dtype)
        return device.empty(math.prod(self.shape), self.dtype).reshape(self.shape)


class ItemMeta(NamedTuple):
    """An array, None or a tuple of them, without the values. Both ends of an edge know it."""

    is_tuple: bool
    parts: tuple[TensorMeta | None, ...]
    is_weighted: bool = False
    """Then the last part is the weight."""

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts[: len(self.parts) - self.is_weighted]))
        return "a tuple of " * self.is_tuple + parts + " with a weight" * self.is_weighted

    @property
    def messages(self) -> int:
        """How many `_pieces_of` gives."""
        sizes = (math.prod(part.shape) * part.dtype.itemsize for part in self.parts if part)
        return sum(-(-size // PIECE_BYTES) for size in sizes) or 1

    def encoded(self) -> HostArray:
        parts = [part and (part.shape, part.dtype.name, part.on_host) for part in self.parts]
        text = json.dumps([self.is_tuple, parts, self.is_weighted])
        return np.frombuffer(bytearray(text.encode()), np.uint8)

    @classmethod
    def decoded(cls, message: HostArray) -> "ItemMeta":
        is_tuple, parts, is_weighted = json.loads(message.tobytes().rstrip(b"\0"))
        metas = (p and TensorMeta(tuple(p[0]), np.dtype(p[1]), p[2]) for p in parts)
        return cls(is_tuple, tuple(metas), is_weighted)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _taken_apart(item: Any, device: Device) -> tuple[ItemMeta, tuple[Array | None, ...]]:
    weight = (np.array(item.weight, np.float64),) if isinstance(item, Weighted) else ()
    value = normalized(item.gradient if weight else item, device)
    arrays = (*as_tuple(value), *weight)
    parts = [
        None if a is None else TensorMeta(a.shape, a.dtype, isinstance(a, np.ndarray))
        for a in arrays
    ]
    return ItemMeta(isinstance(value, tuple), tuple(parts), bool(weight)), arrays


def _pieces_of(arrays: tuple[Array | None, ...]) -> list[Array]:
    """The messages that carry the arrays. There is at least one, and none is empty."""
    pieces = []
    for array in arrays:
        if array is not None:
            flat, most = array.reshape(-1), PIECE_BYTES // array.itemsize
            for start in range(0, flat.size, most):
                pieces.append(flat[start : start + most])
    return pieces or [np.zeros(1, np.uint8)]


class _End:
    """One rank's end of an edge. Items travel under `tag`, and credits under the next.

    A credit that cannot be spent in this step does not travel: each step starts with all of them.
    """

    def __init__(self, edge: Edge, links: Links, peer: int, tag: int) -> None:
        self.edge, self._links, self._peer, self._tag = edge, links, peer, tag
        self._metas: dict[int, ItemMeta] = {}
        self._kinds: Sequence[int] = ()
        self._sends: deque[Request] = deque()

    def has_sent_all(self) -> bool:
        while self._sends and self._sends[0].test():
            self._sends.popleft()
        return not self._sends


class Sender(_End):
    def begin(self, kinds: Sequence[int]) -> None:
        """`kinds` has one entry for each item of the step. Those of one kind have one ItemMeta."""
        self._kinds, self._sent = kinds, 0
        self._credits_due = max(len(kinds) - self.edge.capacity, 0)
        self._credit = np.empty(1, np.uint8)
        self._await_credit()

    def send(self, item: Any) -> None:
        """If this raises, nothing was sent."""
        kind = self._kinds[self._sent]
        agreed = self._metas.get(kind)
        if item is STOP:
            messages = [_EMPTY] * (agreed.messages if agreed else 1)
        else:
            meta, arrays = _taken_apart(item, self._links.device)
            messages = _pieces_of(arrays)
            if agreed is None:
                self._metas[kind] = meta
                messages.insert(0, meta.encoded())
            elif meta != agreed:
                raise HpcshardError(
                    f"it has agreed on {agreed} for microbatches of this size, but got {meta}. "
                    "Shapes and dtypes may depend only on the number of samples, so pad the inputs"
                )
        self._sends += [self._links.send(self._peer, array, self._tag) for array in messages]
        self._sent += 1
        self.has_sent_all()  # Lets go of earlier arrays.

    def take_credit(self) -> bool | None:
        """None if no credit has come. Otherwise, whether the target has stopped."""
        if not (self._credits_due and self._next_credit.test()):
            return None
        (has_stopped,) = self._next_credit.filled()
        self._credits_due -= 1
        self._await_credit()
        return has_stopped

    def _await_credit(self) -> None:
        if self._credits_due:
            credit, tag = self._credit, self._tag + 1
            self._next_credit = self._links.receive(self._peer, credit, tag, control=True)


class _Buffer(NamedTuple):
    arrays: tuple[Array | None, ...]
    pieces: list[Array]


class Receiver(_End):
    def __init__(self, edge: Edge, links: Links, peer: int, tag: int) -> None:
        super().__init__(edge, links, peer, tag)
        self._spare: defaultdict[int, list[_Buffer]] = defaultdict(list)
        self._posted: deque[tuple[list[Request], int, _Buffer]] = deque()
        self._meta_receive: tuple[Request, Array] | None = None
        """The receive for an ItemMeta. What follows it cannot be posted until it has come."""

    def begin(self, kinds: Sequence[int]) -> None:
        self._kinds, self._next, self._window = kinds, 0, self.edge.capacity
        self._post_ahead()

    def deliver(self, mailbox: deque[Any]) -> bool:
        """Hand over the next item if it has come. Returns whether anything moved."""
        if self._posted:
            if not all(map(Request.test, self._posted[0][0])):
                return False
            requests, kind, buffer = self._posted.popleft()
            mailbox.append(self._copy(kind, buffer) if requests[0].filled()[0] else STOP)
            self._spare[kind].append(buffer)
            return True
        if not (self._meta_receive and self._meta_receive[0].test()):
            return False
        (request, message), self._meta_receive = self._meta_receive, None
        if request.filled()[0]:
            self._metas[self._kinds[self._next]] = ItemMeta.decoded(message)
        else:
            mailbox.append(STOP)
            self._next += 1
        self._post_ahead()
        return True

    def return_credit(self, *, stopped: bool) -> None:
        if self._window >= len(self._kinds):
            return
        self._window += 1
        self._post_ahead()  # First, so that the item which the credit allows finds its receive.
        credit = _FLAG if stopped else _EMPTY
        self._sends.append(self._links.send(self._peer, credit, self._tag + 1, control=True))

    def _copy(self, kind: int, buffer: _Buffer) -> Any:
        """A layer may keep its input, or pass it on, for longer than the edge's credit lasts."""
        arrays = [None if array is None else self._copy_of(array) for array in buffer.arrays]
        meta = self._metas[kind]
        weight = arrays.pop() if meta.is_weighted else None
        item = tuple(arrays) if meta.is_tuple else arrays[0]
        return item if weight is None else Weighted(item, float(weight))

    def _copy_of(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array.copy()
        return self._links.device.flattened(array, copy=True).reshape(array.shape)

    def _post_ahead(self) -> None:
        while self._next < min(self._window, len(self._kinds)) and not self._meta_receive:
            kind = self._kinds[self._next]
            if kind not in self._metas:
                message = np.zeros(_META_BYTES, np.uint8)
                self._meta_receive = self._links.receive(self._peer, message, self._tag), message
                return
            buffer = self._spare[kind].pop() if self._spare[kind] else self._new_buffer(kind)
            requests = [self._links.receive(self._peer, to, self._tag) for to in buffer.pieces]
            self._posted.append((requests, kind, buffer))
            self._next += 1

    def _new_buffer(self, kind: int) -> _Buffer:
        arrays = tuple(part and part.empty(self._links.device) for part in self._metas[kind].parts)
        return _Buffer(arrays, _pieces_of(arrays))
