"""Applies the update rule to this rank's slices, and gathers each bucket while it is in cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import HostArray, is_half
from hpcshard.device.interface import BLOCK, Column, Operands, Transfer, one_ahead
from hpcshard.sharding.layout import Bucket, Layout, owned_segments
from hpcshard.sharding.overlap import OverlappedGather
from hpcshard.sharding.reduce_scatter import GradShard
from hpcshard.sharding.rules import WHOLE, Case, Rule, update_rule_of
from hpcshard.sharding.state import MASTER, WEIGHT, Counters, SlotShards
from hpcshard.sharding.whole import WholeTensors

_Work = Iterable[tuple[Bucket, Operands]]
_Update = Callable[[Bucket, Operands], None]


class Updater:
    """Turns the shard of gradient sums into new weights on every replica."""

    def __init__(
        self,
        layout: Layout,
        rule_of: Sequence[int],
        slots: SlotShards,
        shard: GradShard,
        whole: WholeTensors,
        clock: Clock,
        overlap: OverlappedGather | None,
    ) -> None:
        self._layout, self._slots, self._params, self._clock = layout, slots, slots.params, clock
        self._rule_of, self._whole = np.array(rule_of, np.int64), whole
        kinds = np.array([tensor.rule for tensor in layout.tensors], str)
        self._tensors_of = {str(kind): kinds == kind for kind in np.unique(kinds) if kind}
        """By the name of an UpdateRule, whether each tensor has it."""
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
        counters: Counters,
        scale: float,
        touched: HostArray,
    ) -> None:
        """Update the `touched` tensors with `scale` times their sums. Collective."""
        self._whole.update(counters, scale, touched, self._load_masters)
        if WHOLE.name in self._tensors_of:  # Their rule may have changed those without gradients.
            touched = touched | self._tensors_of[WHOLE.name]
        with self._clock.update:
            kernels = {
                kind: self._kernel(rules, rates, counters.updates, scale, touched & has_it)
                for kind, has_it in self._tensors_of.items()
                if (touched & has_it).any()
            }

        def update(bucket: Bucket, operands: Operands) -> None:
            with self._clock.update:
                kernels[self._layout.first_tensor(bucket).rule](operands)

        everything = touched.all()
        work = ((b, ops) for b, held, ops in self._work if everything or touched[held].any())
        apply = self._in_place if self._slots.device is self._params.device else self._on_host
        gather = self._overlap.start if self._overlap else self._params.all_gather
        with self._clock.gather:
            gather(apply(work, update))

    def _kernel(
        self,
        rules: Sequence[Rule],
        rates: Sequence[float],
        updates: HostArray,
        scale: float,
        chosen: HostArray,
    ) -> Callable[[Operands], None]:
        """This step's update of the `chosen` tensors, which share an UpdateRule."""
        keys = (updates * len(rules) + self._rule_of)[chosen]
        distinct, case_of_chosen = np.unique(keys, return_inverse=True)
        pairs = (divmod(key, len(rules)) for key in distinct.tolist())
        cases = [Case(rules[index], rates[index], count) for count, index in pairs]
        case_of = np.full(chosen.size + 1, -1, np.int32)  # The last stands for padding.
        case_of[:-1][chosen] = case_of_chosen
        return update_rule_of(cases[0].rule).prepare(self._slots.device, cases, case_of, scale)

    def _load_masters(self) -> None:
        """Replace the sums of whole tensors in half precision by their masters."""
        device, layout = self._slots.device, self._layout
        rows = device.upload(np.zeros(len(layout.tensors) + 1, np.int32))
        table = device.upload(np.zeros((1, len(Column))))
        for bucket, _, operands in self._work:
            if is_half(bucket.dtype) and layout.first_tensor(bucket).rule == WHOLE.name:
                device.update("load", operands, rows, table)

    def _in_place(self, work: _Work, update: _Update) -> Iterator[Bucket]:
        for bucket, operands in work:
            update(bucket, operands)
            yield bucket

    def _on_host(self, work: _Work, update: _Update) -> Iterator[Bucket]:
        """One slice is fetched, and one sent back, while the one between them is updated."""

        def fetched(bucket: Bucket, operands: Operands) -> tuple[Bucket, Transfer, Operands]:
            # The weights come too: they may have been edited, and full ones are their own master.
            transfer = self._params.device.transfer(staged=True)
            weights, sums = transfer.expose(operands.weights), transfer.expose(operands.sums)
            return bucket, transfer, replace(operands, weights=weights, sums=sums)

        for bucket, transfer, operands in one_ahead(fetched(*item) for item in work):
            transfer.wait()
            update(bucket, operands)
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
            moments=tuple(slots.owned(bucket, slot) for slot in slots.moments(bucket)),
            block_tensors=slots.device.upload(block_tensors),
        )
