"""Moves one microbatch's gradients out of `.grad` and into an open round."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import BLOCK
from hpcshard.sharding.bucketer import GradBucketer
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Layout
from hpcshard.torch.arrays import as_array, as_array_on_same_stream, on_current_stream
from hpcshard.torch.malloc import GradientHeap
from hpcshard.torch.weight_guard import WeightGuard

_SMALL_ELEMENTS = 1 << 12
_SHORTEST_RUN = 16
_MOST_HELD = 256


class GradPacker:
    """Passes gradients to a GradBucketer, and packs runs of small ones in one call to torch.

    On the CPU, any other gradient is gone before the next is made. Even a small one that stayed
    would pin the heap next to a large one's place, and keep that from being reused.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], engine: Engine, guard: WeightGuard | None
    ) -> None:
        self._device, self._guard = engine.device, guard
        self._heap = None if self._device.asynchronous else GradientHeap(parameters.values())
        self._layout = layout = engine.layout
        self._indices = {id(p): layout.index_of[name] for name, p in parameters.items()}
        self._slots: dict[int, int] = {}
        """By tensor, for those in runs. Neighbours in a bucket have consecutive slots."""
        self._tensors: list[int] = []
        self._paddings: list[Tensor] = []
        for run in _runs_of_small_tensors(layout) if self._heap else ():
            for index in run:
                parameter = parameters[layout.tensors[index].name]
                self._slots[index] = len(self._tensors)
                self._tensors.append(index)
                self._paddings.append(_padding(-parameter.numel() % BLOCK, parameter.dtype))
            self._tensors.append(-1)  # An unused slot keeps runs apart.
            self._paddings.append(self._paddings[-1])
        self.clear()

    def open(self, bucketer: GradBucketer) -> None:
        self._bucketer = bucketer

    def clear(self) -> None:
        self._held: dict[int, Tensor] = {}
        """By slot: gradients that the bucketer has yet to get."""
        self.failure: HpcshardError | None = None
        """To be raised once the round is over, since other ranks are waiting for the rest of it."""

    def take(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        parameter.grad = None
        if self._guard:
            self.failure = self.failure or self._guard.failure(parameter)
        index = self._indices[id(parameter)]
        slot = self._slots.get(index)
        if index in self._bucketer.arrived or slot in self._held:
            self.failure = self.failure or _sent_too_early(self._layout.tensors[index].name)
        elif slot is not None:
            self._held[slot] = gradient
            if len(self._held) >= _MOST_HELD:
                self.flush()
        elif self._heap is None:
            with on_current_stream(self._device):
                self._put(index, gradient)
        else:
            self.flush()
            self._heap.before_send(parameter, gradient)
            self._put(index, gradient)

    def flush(self) -> None:
        if not self._held:
            return
        held, self._held = self._held, {}
        slots = sorted(held)
        breaks = (np.flatnonzero(np.diff(slots) > 1) + 1).tolist()
        for start, stop in itertools.pairwise([0, *breaks, len(slots)]):
            self._put_neighbours(slots[start], [held[slot] for slot in slots[start:stop]])

    def _put_neighbours(self, first: int, gradients: list[Tensor]) -> None:
        span = slice(first, first + len(gradients))
        pieces = gradients * 2
        pieces[1::2] = self._paddings[span]
        try:
            pieces[::2] = [g if g.ndim == 1 else g.reshape(-1) for g in gradients]
            packed = torch.cat(pieces)
        except RuntimeError:
            packed = None
        if packed is not None and packed.dtype == pieces[-1].dtype:
            self._bucketer.put_packed(self._tensors[span], as_array(packed))
        else:  # One of them is sparse or of another dtype. This finds out which.
            for index, gradient in zip(self._tensors[span], gradients, strict=True):
                self._put(index, gradient)

    def _put(self, index: int, gradient: Tensor) -> None:
        name = self._layout.tensors[index].name
        try:
            if gradient.layout != torch.strided:
                raise HpcshardError(
                    f"the gradient of {name!r} is sparse. Compute it with sparse=False"
                )
            if self._device.asynchronous:
                self._bucketer.put(name, as_array_on_same_stream(gradient), borrowed=False)
            else:
                self._bucketer.put(name, as_array(gradient), borrowed=True)
        except HpcshardError as error:
            self.failure = self.failure or error


def _runs_of_small_tensors(layout: Layout) -> Iterator[list[int]]:
    """Each holds neighbours both in the model and in a bucket, in the bucket's order."""
    for bucket in layout.reduced_buckets:
        runs: list[list[int]] = []
        for segment in bucket.segments if bucket.packed else ():
            if segment.length <= _SMALL_ELEMENTS:
                if not runs or runs[-1][-1] != segment.tensor + 1:
                    runs.append([])
                runs[-1].append(segment.tensor)
        yield from (run for run in runs if len(run) >= _SHORTEST_RUN)


@functools.cache
def _padding(count: int, dtype: torch.dtype) -> Tensor:
    return torch.full((count,), -0.0, dtype=dtype, device="cpu")


def _sent_too_early(name: str) -> HpcshardError:
    return HpcshardError(
        f"{name!r} is used both inside a reentrant checkpoint and after it, so its gradient "
        "was sent before it was complete. Pass use_reentrant=False to checkpoint, or run the "
        "pass inside `with opt.microbatch():`"
    )
