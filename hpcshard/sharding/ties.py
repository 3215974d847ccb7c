"""Tied weights. Each use has sums of its own, which are added in one fixed order at the step.

Every stage with a use keeps the weight and its state, and all of them make the same update.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hpcshard.comm.consensus import Group
from hpcshard.comm.transport import Transport
from hpcshard.core.dtypes import Array, HostArray
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.model import Model, Use
from hpcshard.sharding.reduce_scatter import GradShard


class Ties:
    """The tied weights that have a use on this stage."""

    def __init__(
        self, model: Model, layout: Layout, pipeline: Group, device: Device, transport: Transport
    ) -> None:
        self._model, self._layout, self._pipeline = model, layout, pipeline
        self._device, self._transport = device, transport
        self._local = {
            name: [layout.index_of[use.name] for use in uses if use.stage == pipeline.rank]
            for name, uses in model.ties.items()
        }
        """Each tied weight's tensors on this stage. The first is the stored one."""

    def touched(self, tensors_touched: HostArray) -> HostArray:
        """For each tied weight of the model, whether a use on this stage had a gradient."""
        return np.array([tensors_touched[uses].any() for uses in self._local.values()], np.int64)

    def mark(self, tensors_touched: HostArray, ties_touched: HostArray) -> None:
        """Credit the gradient of any use, on any stage, to the stored tensor."""
        for uses, touched in zip(self._local.values(), ties_touched, strict=True):
            tensors_touched[uses] = False
            tensors_touched[uses[:1]] = touched > 0

    def combine(self, shard: GradShard) -> None:
        """Leave the total of all uses in the stored tensor's sums. Collective."""
        for name, uses, peers, buckets in self._pieces():
            if self._model.parameters[name].frozen:
                continue
            mine = [shard.settled_sums(bucket) for bucket in buckets]
            total, local = mine[0], iter(mine)
            terms = [
                self._device.empty(total.size, total.dtype) if use.stage in peers else next(local)
                for use in uses
            ]
            sends = [(peer, sums) for peer in peers for sums in mine]
            receives = [(u.stage, t) for u, t in zip(uses, terms, strict=True) if u.stage in peers]
            self._exchange(sends, receives)
            # The first term is either the total's own array or a scratch one.
            ones = [1.0] * (len(terms) - 1)
            self._device.ordered_sum(terms[0], terms[1:], ones, fresh=False)
            if terms[0] is not total:
                self._device.assign(total, terms[0])

    def share(self, view: Callable[[Bucket], Array]) -> None:
        """Copy each tied weight from its own stage to the others that use it. Collective."""
        for _, uses, peers, (bucket, *_) in self._pieces():
            source, values = uses[0].stage, view(bucket)
            if source in peers:
                self._exchange([], [(source, values)])
            else:
                self._exchange([(peer, values) for peer in peers], [])

    def _exchange(
        self, sends: Sequence[tuple[int, Array]], receives: Sequence[tuple[int, Array]]
    ) -> None:
        requests = [self._transport.receive(self._pipeline, *message) for message in receives]
        requests += [self._transport.send(self._pipeline, *message) for message in sends]
        for request in requests:
            request.wait()

    def _pieces(self) -> Iterator[tuple[str, Sequence[Use], list[int], list[Bucket]]]:
        """Each piece of each tied weight here, with the other stages and the local uses' buckets.

        All stages go through the pieces in one order, so their exchanges cannot deadlock.
        """
        for name, uses in self._model.ties.items():
            peers = sorted({use.stage for use in uses} - {self._pipeline.rank})
            places = [self._layout.places[index] for index in self._local[name]]
            for piece in zip(*filter(None, places), strict=True):
                yield name, uses, peers, [bucket for bucket, _ in piece]
