"""The two ends of an edge that joins two ranks.

An item's form travels once, ahead of the first item of its kind. After that both ends know what
comes, so receives are posted ahead and only the arrays travel. Empty messages in an item's place
mean STOP. So every receive is matched even in a step that fails, and none is ever cancelled.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcshard.comm.transport import Request
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline import forms
from hpcshard.pipeline.forms import Form
from hpcshard.pipeline.graph import Edge
from hpcshard.pipeline.p2p import Links

STOP: Any = object()
"""Stands in for an item that will not be made."""

_EMPTY, _FLAG = np.empty(0, np.uint8), np.ones(1, np.uint8)


class _End:
    """Items travel under `tag`, and credits under the next. A credit that cannot be spent in
    this step does not travel: each step starts with all of them.
    """

    def __init__(self, edge: Edge, links: Links, peer: int, tag: int) -> None:
        self.edge, self._links, self._peer, self._tag = edge, links, peer, tag
        self._forms: dict[int, Form] = {}
        self._kinds: Sequence[int] = ()
        self._sends: deque[Request] = deque()

    def has_sent_all(self) -> bool:
        while self._sends and self._sends[0].test():
            self._sends.popleft()
        return not self._sends


class Sender(_End):
    def begin(self, kinds: Sequence[int]) -> None:
        """`kinds` has one entry for each item of the step. Items of one kind have one form."""
        self._kinds, self._sent = kinds, 0
        self._credits_due = max(len(kinds) - self.edge.capacity, 0)
        self._credit = np.empty(1, np.uint8)
        self._await_credit()

    def send(self, item: Any) -> None:
        """If this raises, nothing was sent."""
        kind = self._kinds[self._sent]
        agreed = self._forms.get(kind)
        if item is STOP:
            messages = [_EMPTY] * (agreed.messages if agreed else 1)
        else:
            item = forms.normalized(item, self._links.device)
            form = forms.form_of(item)
            messages = forms.pieces_of(forms.arrays_of(item))
            if agreed is None:
                self._forms[kind] = form
                messages.insert(0, form.encoded())
            elif form != agreed:
                raise HpcshardError(
                    f"it has agreed on {agreed} for microbatches of this size, but got {form}. "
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
        self._asked: tuple[Request, Array] | None = None
        """The receive for a form. What follows it cannot be posted until it has come."""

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
        if not (self._asked and self._asked[0].test()):
            return False
        (request, message), self._asked = self._asked, None
        if request.filled()[0]:
            self._forms[self._kinds[self._next]] = forms.decoded(message)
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
        arrays = [self._copy_of(array) for array in buffer.arrays]
        return tuple(arrays) if self._forms[kind].is_tuple else arrays[0]

    def _copy_of(self, array: Array | None) -> Array | None:
        if array is None or isinstance(array, np.ndarray):
            return None if array is None else array.copy()
        return self._links.device.flattened(array, copy=True).reshape(array.shape)

    def _post_ahead(self) -> None:
        while self._next < min(self._window, len(self._kinds)) and not self._asked:
            kind = self._kinds[self._next]
            if kind not in self._forms:
                message = np.zeros(forms.FORM_BYTES, np.uint8)
                self._asked = self._links.receive(self._peer, message, self._tag), message
                return
            buffer = self._spare[kind].pop() if self._spare[kind] else self._new_buffer(kind)
            requests = [self._links.receive(self._peer, to, self._tag) for to in buffer.pieces]
            self._posted.append((requests, kind, buffer))
            self._next += 1

    def _new_buffer(self, kind: int) -> _Buffer:
        arrays = tuple(part and part.empty(self._links.device) for part in self._forms[kind].parts)
        return _Buffer(arrays, forms.pieces_of(arrays))
