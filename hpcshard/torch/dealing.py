"""Deals the batches of a serial script's DataLoader to the ranks, in that script's order."""

import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hpcshard.comm.consensus import Group
from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.sharding.assignment import Assignment
from hpcshard.torch import workers
from hpcshard.torch.data import fetched
from hpcshard.torch.seeding import seeded_for_loading

ELSEWHERE: Any = ...
"""Stands in for a batch that another rank computes."""

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_NO_INDICES = np.empty(0, np.int64)


class DealtLoader:
    """A loader whose passes `deal` makes. Its length and public attributes are the original's."""

    def __init__(self, original: Any, deal: Callable[[Any], Iterator[Any]]) -> None:
        self.original, self._deal = original, deal

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        return self._deal(self.original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)


def dealt_batches(
    loader: Iterable[Any],
    mesh: Mesh,
    *,
    accumulation: int | None = 1,
    first_step: int = 0,
    seed: int = 0,
    start: int = 0,
    asked: int | None = None,
    load_all: bool = False,
    is_first: bool | None = None,
) -> Iterator[tuple[Microbatch, Any]]:
    """One pass over `loader`, from its batch `start` on. The call is collective, the pass is not.

    Each `accumulation` batches are the microbatches of a step; with None, all are. A rank loads
    only its own, unless the loader can only be read in order: then all ranks read all of it.
    With `load_all`, no batch is ELSEWHERE.

    `asked` is how many batches the serial loop fetches, if it stops short of the loader's end. A
    RandomSampler draws once more as it ends, which changes the next epoch's order. `is_first` says
    whether the serial script starts the loader here, if `first_step` does not tell.
    """
    comms = comms_of(mesh)
    comms.check_same_collective("the start of a pass over a DataLoader")
    is_own = (lambda _: True) if load_all else ownership(mesh, has_steps=bool(accumulation))

    def microbatch(position: int, indices: Any = _NO_INDICES) -> Microbatch:
        step, number = divmod(position, accumulation) if accumulation else (0, position)
        return Microbatch(indices, seed, first_step + step, number)

    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return _read_by_all(lambda: iter(loader), microbatch, is_own, start)
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    # A DataLoader draws its workers' seed before its order, and keeps it if they persist.
    if not loader.persistent_workers or (not first_step if is_first is None else is_first):
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    if isinstance(loader.dataset, IterableDataset):
        batching = {n: getattr(loader, n) for n in ("batch_size", "drop_last", "collate_fn")}
        copy = workers.loader_of(loader.dataset, **options | batching | {"generator": None})
        return _read_by_all(lambda: workers.start(copy), microbatch, is_own, start)

    order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    try:
        len(order)  # type: ignore[arg-type]
    except TypeError:
        raise HpcshardError(
            "the DataLoader's sampler has no length, so its order cannot be shared between ranks. "
            "Give it a __len__, and let epochs repeat it"
        ) from None
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    drawn = itertools.islice(order, None if asked is None else asked + ahead)
    keys = comms.world.broadcast(list(drawn))  # All draw, so that their generators stay alike.
    pairs = [(microbatch(at, _indices_in(keys[at])), keys[at]) for at in range(start, len(keys))]
    own = [pair for pair in pairs if is_own(pair[0])]
    batches = _Batches(loader.dataset, loader.collate_fn, is_batched=order is not loader.sampler)
    loaded = workers.start(workers.loader_of(batches, sampler=own, **options)) if own else iter(())
    return ((one, next(loaded) if is_own(one) else ELSEWHERE) for one, _ in pairs)


def ownership(mesh: Mesh, *, has_steps: bool = True) -> Callable[[Microbatch], bool]:
    """The test of whether this rank computes a batch."""
    comms = comms_of(mesh)
    assignment = Assignment.on(comms.grid, comms.presum if has_steps else None)
    count = functools.partial(assignment.count, comms.replicas.rank)
    return lambda one: count(one.number + 1) > count(one.number)


def gathered(world: Group, own: dict[int, Any], count: int, device: torch.device) -> list[Any]:
    """The results of `count` dealt batches in their order, given this rank's by place. Collective.

    Tensors that were on a rank's GPU arrive on `device`.
    """
    if world.size > 1:
        sent: Any = own
        if device.type == "cuda":
            torch.save(own, file := io.BytesIO())
            sent = file.getvalue()
        everyone, own = world.allgather((count, str(device), sent)), {}
        for found, source, share in everyone:
            if found != count:
                raise HpcshardError(
                    "the data set ends sooner on some ranks than on others. "
                    "Give every rank all of it"
                )
            if isinstance(share, bytes):
                share = torch.load(io.BytesIO(share), {source: str(device)}, weights_only=False)
            own |= share
    return [own[place] for place in sorted(own)]


class _Batches(Dataset[Any]):
    """What a DataLoader makes of each item of its sampler, with seeded draws."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], *, is_batched: bool) -> None:
        self._dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def __getitem__(self, pair: tuple[Microbatch, Any]) -> Any:
        microbatch, key = pair
        with seeded_for_loading(microbatch):
            data = self._dataset
            return self._collate(fetched(data, key) if self._is_batched else data[key])


def _indices_in(key: Any) -> Any:
    return np.array(key, ndmin=1) if isinstance(key, Sized | int) else _NO_INDICES


def _read_by_all(
    begin: Callable[[], Iterator[Any]],
    microbatch: Callable[[int], Microbatch],
    is_own: Callable[[Microbatch], bool],
    start: int,
) -> Iterator[tuple[Microbatch, Any]]:
    with seeded_for_loading(microbatch(0), 0):
        batches = begin()
    for position in itertools.count():
        with seeded_for_loading(one := microbatch(position)):
            batch = next(batches, ELSEWHERE)
        if batch is ELSEWHERE:
            return
        if position >= start:
            yield one, batch if is_own(one) else ELSEWHERE
