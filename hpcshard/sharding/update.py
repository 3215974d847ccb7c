"""Applies the update rule to this rank's slices, and gathers each bucket while it is in cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import HostArray, is_half
from hpcshard.device.interface import BLOCK, Operands, Transfer, one_ahead
from hpcshard.sharding.layout import Bucket, Layout, owned_segments
from hpcshard.sharding.model import Model, first_matches
from hpcshard.sharding.overlap import OverlappedGather
from hpcshard.sharding.reduce_scatter import GradShard
from hpcshard.sharding.rules import Case, Rule, update_rule_of
from hpcshard.sharding.settings import Settings
from hpcshard.sharding.state import MASTER, WEIGHT, SlotShards

_Work = Iterable[tuple[Bucket, Operands]]


class Updater:
    """Turns the shard of gradient sums into new weights on every replica."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        settings: Settings,
        slots: SlotShards,
        shard: GradShard,
        clock: Clock,
        overlap: OverlappedGather | None,
    ) -> None:
        self._layout, self._slots, self._params, self._clock = layout, slots, slots.params, clock
        matches = first_matches("groups", settings.group_patterns, model.parameters)
        rule_indices = list(settings.group_patterns.values())
        names = (tensor.tie or tensor.name for tensor in layout.tensors)
        self._rule_of = np.array(
            [rule_indices[matches[name]] if name in matches else 0 for name in names], np.int64
        )
        self._work = [
            (bucket, np.array([s.tensor for s in bucket.segments]), self._operands(bucket, shard))
            for bucket in layout.updated_buckets
        ]
        self._overlap = overlap
        if overlap:  # As the forward pass needs them.
            self._work.sort(key=lambda item: (item[0].chunk, item[1].min()))

    def apply(
        self,
        rules: Sequence[Rule],
        rates: Sequence[float],
        updates: HostArray,
        scale: float,
        touched: HostArray,
    ) -> None:
        """Update the `touched` tensors with `scale` times their sums. Collective."""
        device = self._slots.device
        with self._clock.update:
            keys = (updates * len(rules) + self._rule_of)[touched]
            distinct, case_of_touched = np.unique(keys, return_inverse=True)
            pairs = (divmod(key, len(rules)) for key in distinct.tolist())
            cases = [Case(rules[index], rates[index], count) for count, index in pairs]
            case_of = np.full(touched.size + 1, -1, np.int32)  # The last stands for padding.
            case_of[:-1][touched] = case_of_touched
            kernel = update_rule_of(rules[0]).prepare(device, cases, case_of, scale)

        def update(operands: Operands) -> None:
            with self._clock.update:
                kernel(operands)

        everything = touched.all()
        work = ((b, ops) for b, held, ops in self._work if everything or touched[held].any())
        apply = self._in_place if device is self._params.device else self._on_host
        gather = self._overlap.start if self._overlap else self._params.all_gather
        with self._clock.gather:
            gather(apply(work, update))

    def _in_place(self, work: _Work, update: Callable[[Operands], None]) -> Iterator[Bucket]:
        for bucket, operands in work:
            update(operands)
            yield bucket

    def _on_host(self, work: _Work, update: Callable[[Operands], None]) -> Iterator[Bucket]:
        """One slice is fetched, and one sent back, while the one between them is updated."""

        def fetched(bucket: Bucket, operands: Operands) -> tuple[Bucket, Transfer, Operands]:
            # The weights come too: they may have been edited, and full ones are their own master.
            transfer = self._params.device.transfer(staged=True)
            weights, sums = transfer.expose(operands.weights), transfer.expose(operands.sums)
            return bucket, transfer, replace(operands, weights=weights, sums=sums)

        for bucket, transfer, operands in one_ahead(fetched(*item) for item in work):
            transfer.wait()
            update(operands)
            transfer.take_back([(self._params.owned(bucket), operands.weights)])
            yield bucket

    def _operands(self, bucket: Bucket, shard: GradShard) -> Operands:
        slots = self._slots
        block_tensors = np.full(bucket.slice_length // BLOCK, len(self._layout.tensors), np.int32)
        for segment in owned_segments(bucket, self._params.slice_index):
            end = segment.offset + segment.length + BLOCK - 1
            block_tensors[segment.offset // BLOCK : end // BLOCK] = segment.tensor
        return Operands(
            weights=slots.owned(bucket, WEIGHT),
            master=slots.owned(bucket, MASTER) if is_half(bucket.dtype) else None,
            sums=shard.sums(bucket),
            moments=tuple(slots.owned(bucket, slot) for slot in slots.moments),
            block_tensors=slots.device.upload(block_tensors),
        )
