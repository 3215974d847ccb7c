"""Collects a step's microbatches. In stage 2 each is a round that all replicas take part in."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hpcshard.comm.roll_call import RollCall
from hpcshard.core.checks import is_scalar, listed, non_negative
from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.core.errors import HpcshardError
from hpcshard.core.layer import Gradients
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.opening import Intent, Opening, agree_on_round
from hpcshard.sharding.reduction import (
    LocalSums,
    NativeReduction,
    OrderedReduction,
    Reduction,
    Wiring,
)
from hpcshard.sharding.round import Round
from hpcshard.sharding.settings import Settings

_PROGRESS_SECONDS = 50e-6  # Small gradients come far more often than messages finish.

_serial_numbers = itertools.count()
_by_serial: WeakValueDictionary[tuple[RollCall, int], "Accumulator"] = WeakValueDictionary()
"""A rank that waits in one optimizer's step serves the rounds of the mesh's others too."""


@dataclass
class _Open:
    round: Round
    chunk: int
    counts: bool
    """False if this rank has no microbatch, or one of weight 0."""
    needs_verdict: bool
    """Whether some replica's gradients could not be checked before the round began."""
    seen: set[int]


class Accumulator:
    """`accumulate` takes a whole microbatch. Adapters push one with `begin`, `put` and `end`."""

    def __init__(self, layout: Layout, settings: Settings, wiring: Wiring) -> None:
        self._layout, self._wiring, self._replicas = layout, wiring, wiring.groups.replicas
        self._reduction: Reduction = (
            NativeReduction(wiring)
            if settings.reduction == "native"
            else OrderedReduction(wiring, widened=settings.sends_sums)
        )
        self._local = LocalSums(layout, wiring) if settings.stage == 1 else None
        self._buckets: dict[int, list[Bucket]] = {}
        for bucket in layout.reduced_buckets:
            self._buckets.setdefault(bucket.chunk, []).append(bucket)
        self._serial = self._replicas.broadcast(next(_serial_numbers))
        self._roll = wiring.groups.replicas_roll
        _by_serial[self._roll, self._serial] = self
        self._open: _Open | None = None
        self._next_progress = 0.0
        self.touched = np.zeros(len(layout.tensors), np.uint8)
        """Which tensors had a gradient on this rank in this step."""
        self.microbatches: list[tuple[float, Any]] = []
        """This rank's weights and losses. A loss may be None, or still on the device."""

    def accumulate(self, grads: Gradients, weight: float, loss: Any, chunk: int = 0) -> None:
        """Only chunk 0 records the microbatch, since every chunk sees each of them."""
        checked: dict[int, Array] | None = None
        try:
            weight = non_negative("weight", weight)
            _check_loss(loss)
            if isinstance(grads, Mapping):
                checked = {self._index(name, grad, chunk): grad for name, grad in grads.items()}
            elif not isinstance(grads, Iterable) or self._wiring.device.holds(grads):
                raise _not_named(grads)
        except HpcshardError as error:
            self.refuse(error)
        self._start(Intent.STREAMING if checked is None else Intent.CHECKED, weight, chunk)

        failure = None
        if checked is not None:
            with self._wiring.clock.reduce:
                for index in sorted(checked, reverse=True):
                    self._put(index, checked[index], borrowed=False)
        else:
            failure = self._put_stream(grads)
        self.end(failure)
        if chunk == 0:
            self.record(weight, loss)

    def begin(self, weight: float, chunk: int = 0) -> None:
        """Collective. `record` the microbatch too, once, whatever the number of chunks."""
        self._start(Intent.CHECKED, weight, chunk)

    def refuse(self, error: HpcshardError) -> None:
        """In place of a microbatch: raise `error` on every replica, and lose nothing."""
        self._start(Intent.REFUSED, 0.0, 0, error)

    def put(self, name: str, gradient: Array, *, borrowed: bool) -> None:
        """A `borrowed` gradient may change once this returns; any other, once `end` does."""
        assert self._open is not None
        self._put(self._index(name, gradient, self._open.chunk), gradient, borrowed=borrowed)
        # A GPU may have packed earlier buckets by now, which leave only when MPI is called.
        if self._wiring.device.asynchronous and perf_counter() > self._next_progress:
            self._wiring.link.progress()
            self._next_progress = perf_counter() + _PROGRESS_SECONDS

    def put_packed(self, tensors: Sequence[int], packed: Array) -> None:
        """Neighbours in a packed bucket, in its order and with its padding. Unchecked, borrowed."""
        current = self._open
        assert current is not None and current.seen.isdisjoint(tensors)
        current.seen.update(tensors)
        if current.counts:
            current.round.put_packed(tensors, packed)

    def end(self, failure: HpcshardError | None = None) -> None:
        current = self._open
        assert current is not None
        current.round.finish()
        self._open, self._roll.owes_messages = None, False
        if current.counts:
            self.touched[list(current.seen)] = 1
        try:
            if current.needs_verdict:
                with self._wiring.clock.reduce:
                    self._replicas.raise_if_any(failure)
            elif failure:
                raise failure
        except HpcshardError:
            self.clear()
            raise

    def record(self, weight: float, loss: Any) -> None:
        # An array may be reused by the caller. Copying one on the device costs no wait.
        self.microbatches.append((weight, loss.copy() if hasattr(loss, "copy") else loss))

    def complete(self) -> None:
        """Serve other replicas' rounds until all are at the step. Collective."""
        self._serve(Intent.AT_STEP)
        if self._local:
            self._local.send_through(self._reduction)

    def give_up_step(self) -> None:
        """Serve other replicas' rounds until all have left the step, and forget it. Collective."""
        self._serve(Intent.LEAVING)
        self.clear()

    def clear(self) -> None:
        """Forget this step's gradients."""
        self._wiring.shard.clear()
        self.touched[:] = 0
        self.microbatches.clear()
        if self._local:
            self._local.clear()

    def _start(
        self, intent: Intent, weight: float, chunk: int, refusal: HpcshardError | None = None
    ) -> None:
        self._require_no_round()
        if not self._local:
            groups = self._wiring.groups
            with self._wiring.clock.reduce:
                opening = agree_on_round(groups, intent, self._serial, weight, chunk, refusal)
        elif refusal:
            raise refusal
        else:
            opening = Opening(self._serial, chunk, [weight] * self._replicas.size, streaming=False)
        assert opening is not None
        self._enter(opening)

    def _serve(self, intent: Intent) -> None:
        self._require_no_round()
        while opening := agree_on_round(self._wiring.groups, intent, self._serial):
            accumulator = _by_serial[self._roll, opening.optimizer]
            accumulator._enter(opening)
            accumulator.end()

    def _enter(self, opening: Opening) -> None:
        if not self._local:
            self._wiring.shard.begin_round(opening.chunk)
            self._roll.owes_messages = True
        weights, reduction = opening.weights, self._local or self._reduction
        buckets = self._buckets.get(opening.chunk, []) if any(weights) else []
        started = Round(self._layout, buckets, weights, reduction, self._wiring)
        counts = weights[self._replicas.rank] > 0
        self._open = _Open(started, opening.chunk, counts, opening.streaming, set())

    def _require_no_round(self) -> None:
        if self._open is not None:
            raise HpcshardError(
                "an earlier microbatch was interrupted by an exception while other ranks were "
                "receiving its gradients, so this optimizer cannot go on. Let such exceptions end "
                "the job, and resume from a checkpoint"
            )

    def _put_stream(self, grads: Iterable[Any]) -> HpcshardError | None:
        """Returns the error of a bad item, for all ranks to raise once the round is over."""
        try:
            for item in grads:
                try:
                    if not isinstance(item, (tuple, list)) or len(item) != 2:
                        raise _not_named(item)
                    self.put(item[0], item[1], borrowed=True)
                except HpcshardError as error:
                    return HpcshardError(f"{error}. This step's gradients so far are discarded")
                del item  # Or it would live on while the next gradient is computed.
        except BaseException:
            if self._local or self._replicas.size == 1:  # No other rank is left waiting.
                self.end()
                self.clear()
            raise
        return None

    def _put(self, index: int, gradient: Array, *, borrowed: bool) -> None:
        current, tensor = self._open, self._layout.tensors[index]
        assert current is not None
        if tensor.frozen:
            return
        if index in current.seen:
            raise HpcshardError(
                f"gradient {tensor.name!r} came twice in one microbatch. Add the two yourself, "
                "or give each use of a shared weight its own name with `ties`"
            )
        current.seen.add(index)
        if current.counts:
            current.round.put(index, gradient, borrowed=borrowed)

    def _index(self, name: str, gradient: Array, chunk: int) -> int:
        """The tensor that a gradient belongs to, if it fits."""
        index = self._layout.index_of.get(name) if isinstance(name, str) else None
        if index is None or self._layout.tensors[index].chunk != chunk:
            names = listed(t.name for t in self._layout.tensors if t.chunk == chunk)
            raise HpcshardError(f"gradient {name!r} belongs to no parameter. The names are {names}")
        tensor, device = self._layout.tensors[index], self._wiring.device
        if not device.holds(gradient):
            kind = type(gradient)
            place = f" on {gradient.device}" if hasattr(gradient, "device") else ""
            raise HpcshardError(
                f"gradient {name!r} is a {kind.__module__}.{kind.__name__}{place}, but must be an "
                f"array on its parameter's device ({device.name}). Move it there, or leave it out "
                "if it is absent"
            )
        if gradient.shape != tensor.shape:
            raise HpcshardError(
                f"gradient {name!r} has shape {gradient.shape}, "
                f"but its parameter has shape {tensor.shape}"
            )
        if gradient.dtype != DTYPES[tensor.dtype]:
            raise HpcshardError(
                f"gradient {name!r} has dtype {gradient.dtype}, but its parameter has dtype "
                f"{tensor.dtype}. Convert it with .astype(opt.params[{name!r}].dtype)"
            )
        return index


def _check_loss(loss: Any) -> None:
    if loss is not None and not is_scalar(loss):
        raise HpcshardError(f"loss must be one number, the microbatch's mean, not {loss!r}")


def _not_named(value: object) -> HpcshardError:
    return HpcshardError(
        "gradients must be a mapping from names to arrays or an iterator of (name, array) pairs, "
        f"but a {type(value).__name__} came"
    )
