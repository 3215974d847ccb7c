"""Reducers: each takes a step's microbatches in rounds and leaves this rank's shard of the sum."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from hpcshard.core.dtypes import DTYPES, Array, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.bucketer import Buffer, GradBucketer, ReduceContext
from hpcshard.sharding.layout import Bucket
from hpcshard.sharding.reduce_scatter import GradShard, ReduceScatter


class Rounds(Protocol):
    """Takes microbatches, one at a time."""

    meets_every_round: bool
    """Whether `begin` and `end` wait for other replicas."""

    def begin(self, weight: float, chunk: int, *, checked: bool) -> GradBucketer:
        """Open this rank's next round. Unless `checked`, a gradient may yet turn out not to fit."""

    def end(self, failure: HpcshardError | None = None) -> None:
        """Close the round. A `failure` discards the step, and is raised on all who are in it."""

    def refuse(self, error: HpcshardError) -> None:
        """In place of a round: raise `error` on all who would be in it, and lose nothing."""


class Reducer(Rounds, Protocol):
    """Replicas may bring different numbers of microbatches to a step."""

    def complete(self) -> None:
        """Wait until all replicas are at the step. The shard then has the sums. Collective."""

    def leave(self) -> None:
        """Wait until all replicas have given the step up. Collective."""

    def meet_for_audit(self) -> None:
        """Wait until no replica has a round left. Those that are at the step then stand by."""

    def has_gradients(self) -> bool:
        """Whether a round has begun since the last `clear`."""

    def clear(self) -> None:
        """Forget this step's gradients."""


class Intent(IntEnum):
    """What a replica says as a round opens."""

    AT_STEP = 0
    LEAVING = 1  # It gives the step up.
    AT_AUDIT = 2
    CHECKED = 3  # It has a microbatch whose gradients are known to fit.
    STREAMING = 4  # It has one whose gradients are checked as they come.
    REFUSED = 5


class MicrobatchHeader(NamedTuple):
    """What all replicas have agreed on about a round."""

    reducer: int
    chunk: int
    weights: list[float]
    """Each replica's microbatch weight: 0 for those that have none."""
    streaming: bool
    """Whether some replica's gradients could not be checked beforehand."""


class Stage2Reducer:
    """Implements Reducer with a reduce-scatter in every round, in which all replicas take part.

    A replica that has reached the step goes on serving rounds, those of the mesh's other
    optimizers too, until all have.
    """

    def __init__(self, context: ReduceContext, shard: GradShard, scatter: ReduceScatter) -> None:
        self._context, self._shard, self._scatter = context, shard, scatter
        self._replicas, self._check = context.comms.replicas, context.comms.replicas_check
        self.meets_every_round = self._replicas.size > 1
        self._serial = next(context.comms.serials)
        context.comms.reducers[self._serial] = self
        self._open: GradBucketer | None = None
        self._needs_verdict = self._has_begun = False

    def begin(self, weight: float, chunk: int, *, checked: bool) -> GradBucketer:
        with self._context.clock.reduce:
            header = self._agree(Intent.CHECKED if checked else Intent.STREAMING, weight, chunk)
        assert header is not None
        return self._enter(header)

    def end(self, failure: HpcshardError | None = None) -> None:
        bucketer = self._open
        assert bucketer is not None
        bucketer.finish()
        with self._context.clock.reduce:
            self._scatter.end_round()
        if bucketer.counts:
            self._shard.touched[list(bucketer.arrived)] = 1
        self._open = None
        self._check.resume()
        try:
            if self._needs_verdict:
                with self._context.clock.reduce:
                    self._replicas.raise_if_any(failure)
            elif failure:
                raise failure
        except HpcshardError:
            self.clear()
            raise

    def refuse(self, error: HpcshardError) -> None:
        with self._context.clock.reduce:
            self._agree(Intent.REFUSED, refusal=error)

    def complete(self) -> None:
        self._serve(Intent.AT_STEP)
        self._scatter.end_step()

    def leave(self) -> None:
        self._serve(Intent.LEAVING)

    def meet_for_audit(self) -> None:
        with self._context.clock.reduce:
            self._serve(Intent.AT_AUDIT)

    def has_gradients(self) -> bool:
        return self._has_begun

    def clear(self) -> None:
        self._shard.clear()
        self._scatter.clear()
        self._has_begun = False

    def _serve(self, intent: Intent) -> None:
        while header := self._agree(intent):
            reducer = self._context.comms.reducers[header.reducer]
            reducer._enter(header)
            reducer.end()

    def _enter(self, header: MicrobatchHeader) -> GradBucketer:
        self._has_begun = True
        self._scatter.begin_round(header.chunk, header.weights)
        self._check.suspend()
        self._needs_verdict = header.streaming
        self._open = GradBucketer(self._context, header.chunk, header.weights, self._scatter)
        return self._open

    def _agree(
        self,
        intent: Intent,
        weight: float = 0.0,
        chunk: int = 0,
        refusal: HpcshardError | None = None,
    ) -> MicrobatchHeader | None:
        """Every replica says what it has, and all draw one conclusion: None if no round is left."""
        self._require_no_round()
        if self._replicas.size == 1:  # Common in pipelines, whose rounds are many and short.
            if refusal:
                raise refusal
            header = MicrobatchHeader(self._serial, chunk, [weight], intent == Intent.STREAMING)
            return header if intent >= Intent.CHECKED else None
        rows = self._check.exchange("a training step", (intent, self._serial, weight, chunk))
        intents, reducers, weights, chunks = rows.T
        if (intents == Intent.REFUSED).any():
            self._replicas.raise_if_any(refusal)
        active = np.flatnonzero(intents >= Intent.CHECKED)
        if not active.size and (intents == Intent.AT_AUDIT).any():
            if intent == Intent.AT_AUDIT:
                return None
            self._context.comms.audits[0].stand_by()
            return self._agree(intent)
        deciding = active if active.size else slice(None)
        if np.ptp(reducers[deciding]) or np.ptp(chunks[deciding]):
            raise HpcshardError(
                "ranks are calling different optimizers at the same time. With several optimizers, "
                "every rank must accumulate and step them in the same order"
            )
        if active.size:
            reducer, chunk = int(reducers[active[0]]), int(chunks[active[0]])
            streaming = bool((intents == Intent.STREAMING).any())
            return MicrobatchHeader(reducer, chunk, weights.tolist(), streaming)
        if np.ptp(intents):
            raise HpcshardError(
                "some ranks left the loop while the others called opt.step(). Break on all ranks "
                "together, for example on a value that opt.step() returned"
            )
        return None

    def _require_no_round(self) -> None:
        if self._open is not None:
            raise HpcshardError(
                "an earlier microbatch was interrupted by an exception while other ranks were "
                "receiving its gradients, so this optimizer cannot go on. Let such exceptions end "
                "the job, and resume from a checkpoint"
            )


class Stage1Reducer(Stage2Reducer):
    """Implements Reducer with a whole sum on every rank, and one reduce-scatter at the step."""

    def __init__(self, context: ReduceContext, shard: GradShard, scatter: ReduceScatter) -> None:
        super().__init__(context, shard, scatter)
        self.meets_every_round = False
        self._local = LocalSum(context)

    def begin(self, weight: float, chunk: int, *, checked: bool) -> GradBucketer:
        self._require_no_round()
        self._has_begun = True
        self._open = GradBucketer(self._context, chunk, [weight] * self._replicas.size, self._local)
        return self._open

    def refuse(self, error: HpcshardError) -> None:
        self._require_no_round()
        raise error

    def complete(self) -> None:
        super().complete()
        layout, ones = self._context.layout, [1.0] * self._replicas.size
        for chunk, buckets in layout.buckets_by_chunk.items():
            self._scatter.begin_round(chunk, ones)
            for bucket in buckets:
                self._scatter.submit(bucket, self._local.filled.get(bucket.index), ones, None)
            self._scatter.drain()
            self._scatter.end_round()

    def clear(self) -> None:
        self._local.filled.clear()
        super().clear()


class DroppedRounds:
    """Implements Rounds and BucketSink for an audit's extra microbatch, which no sum gets."""

    meets_every_round = sends_data = False

    def __init__(self, context: ReduceContext) -> None:
        self._context = context
        self._open: list[GradBucketer] = []

    def begin(self, weight: float, chunk: int, *, checked: bool) -> GradBucketer:
        weights = [weight] * self._context.comms.replicas.size
        self._open = [GradBucketer(self._context, chunk, weights, self)]
        return self._open[0]

    def end(self, failure: HpcshardError | None = None) -> None:
        self._open.pop().finish()
        if failure:
            raise failure

    def refuse(self, error: HpcshardError) -> None:
        raise error

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        self._context.pool.give_back(buffer)

    def drain(self) -> None:
        """Nothing is left under way."""


class LocalSum:
    """Implements BucketSink by adding up this rank's own microbatches."""

    sends_data = False

    def __init__(self, context: ReduceContext) -> None:
        self._context, layout = context, context.layout
        flat = {
            dtype: context.device.empty(length * layout.replicas, DTYPES[wide(dtype)])
            for dtype, length in layout.shard_lengths(layout.reduced_buckets).items()
        }
        self._sums = {
            b.index: flat[b.dtype][b.shard_offset * layout.replicas :][: b.travelling]
            for b in layout.buckets
            if b.shard_offset is not None
        }
        self.filled: dict[int, Array] = {}
        """By bucket: the sums that have a term in this step."""

    def submit(
        self, bucket: Bucket, data: Array | None, weights: Sequence[float], buffer: Buffer | None
    ) -> None:
        if data is not None:
            weight = weights[self._context.comms.replicas.rank]
            sums, fresh = self._sums[bucket.index], bucket.index not in self.filled
            self._context.device.ordered_sum(sums, [data], [weight], fresh=fresh)
            self.filled[bucket.index] = sums
        self._context.pool.give_back(buffer)

    def drain(self) -> None:
        """Nothing is left under way."""
