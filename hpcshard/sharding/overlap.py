"""`overlap=True`: the weights' allgather goes on after the step, and each reader waits for its own.

A weight stays in flight only if every way to read it waits. One that can be reached through a view
from before the step is complete when the step returns.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from weakref import WeakSet, WeakValueDictionary

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.runtime import allows_concurrent_calls, library_name
from hpcshard.comm.transport import Request, Transport
from hpcshard.core.checks import listed
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import Array
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.params import FlatParams


def can_overlap(comms: ProcessGroups) -> bool:
    """Collective. A thread must relay slices, or one rank would wait for another's user code."""
    if comms.world.first_rank_with(not allows_concurrent_calls()) is not None:
        comms.world.warn(
            f"overlap=True has no effect, since {library_name()} does not run at the thread level "
            "'multiple'. Unset MPI4PY_RC_THREAD_LEVEL, or load an MPI that was built with threads"
        )
        return False
    return comms.replicas.size > 1


class OverlappedGather:
    """The allgathers that a step has left under way. Construction is collective."""

    def __init__(
        self,
        layout: Layout,
        flat: FlatParams,
        comms: ProcessGroups,
        transport: Transport,
        clock: Clock,
    ) -> None:
        self.flat, self._transport, self._clock = flat, transport, clock
        # Its own, since the thread posts messages while other optimizers post theirs.
        self._group = comms.replicas.split(0, comms.replicas.rank)
        stored = {
            tensor.tie or tensor.name: [bucket.index for bucket, _ in places]
            for tensor, places in zip(layout.tensors, layout.places, strict=True)
            if tensor.stored
        }
        self._buckets = {
            t.name: [] if t.frozen else stored[t.tie or t.name] for t in layout.tensors
        }
        self._requests: dict[int, Request] = {}
        self._lock = threading.RLock()
        self._lent: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._has_warned = False
        self.guards: list[Callable[[], None]] = []
        """Called at the end of each step, for adapters that make their own reads wait."""
        _instances.add(self)

    def start(self, buckets: Iterable[Bucket]) -> None:
        """As `FlatParams.all_gather`, without the wait."""
        for bucket in buckets:
            if self.guards:  # A read that gets past them must not find plausible old values.
                self.flat.invalidate(bucket)
            self._requests[bucket.index] = self.flat.start_all_gather(bucket, self._group)
            self._transport.keep_moving(self._requests[bucket.index])

    def end_step(self) -> None:
        self.wait_in_step(list(self._lent), "an array that views it is kept between steps")
        for guard in self.guards:
            guard()

    def wait_in_step(self, names: Sequence[str], reason: str) -> None:
        """For weights whose reads cannot be made to wait."""
        names = [name for name in names if self.moves(name)]
        if names and not self._has_warned:
            self._has_warned = True
            self._group.warn(f"despite overlap=True, steps wait for {listed(names, 3)}: {reason}")
        for name in names:
            self.wait_for(name)

    def moves(self, name: str) -> bool:
        """False for a frozen weight."""
        return bool(self._buckets[name])

    def wait_for(self, name: str) -> None:
        """After this the weight is complete for any stream, and may be written."""
        self._wait(self._buckets[name])

    def wait_for_all(self) -> None:
        self._wait(list(self._requests))

    def lend(self, name: str) -> Array:
        """A complete weight. For as long as any view of the result lives, steps wait for it."""
        self.wait_for(name)
        view = self.flat.params[name]
        if (base := self._lent.get(name)) is None:
            base = self._lent[name] = self.flat.device.new_base(view.reshape(-1))
        return base.reshape(view.shape)

    def _wait(self, buckets: Sequence[int]) -> None:
        with self._lock:
            for index in filter(self._requests.__contains__, buckets):
                with self._clock.gather:
                    self._requests[index].wait()
                    if self._transport.path == "staged":  # The copy to the GPU is only queued.
                        self.flat.device.synchronize()
                del self._requests[index]


class WaitingViews(Mapping[str, Array]):
    """Key -> weight, which a look-up waits for. `names` has each key's name in the model."""

    def __init__(self, gather: OverlappedGather, names: Mapping[str, str]) -> None:
        self.gather, self.names = gather, names

    def __getitem__(self, key: str) -> Array:
        return self.gather.lend(self.names[key])

    def __setitem__(self, key: str, value: Array) -> None:
        self.gather.wait_for(self.names[key])
        self.gather.flat.params[self.names[key]] = value

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, Array]:
        return {key: weight.copy() for key, weight in self.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _finish_before_fork() -> None:
    """A child, such as a data loader's worker, could not finish them."""
    for gather in list(_instances):
        gather.wait_for_all()


_instances: WeakSet[OverlappedGather] = WeakSet()
os.register_at_fork(before=_finish_before_fork)
