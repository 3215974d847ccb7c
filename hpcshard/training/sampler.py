"""Deals samples to microbatches, and microbatches to ranks, with no state but the step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.checks import one_of, whole_number
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.values import host_copy, is_tensor
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.audit import Audit
from hpcshard.training.batching import Batching, SampleOrder

MAX_SAMPLES = 1 << 62


class Sampler:
    """Shuffles `n` samples afresh for each epoch, and takes `batch` of them a step. Collective.

    A step's last microbatch is short if `microbatch` does not divide its batch.

    Args:
        n: The number of samples in the data set. None for a stream, which has no epochs.
        mesh: The mesh over whose replicas the microbatches are dealt.
        batch: The samples of one step, over all ranks. Or `{step: batch}`, from step 0 on.
        microbatch: The samples of one forward and backward pass.
        seed: Decides the order of the samples, and each microbatch's `rng`.
        drop_last: What becomes of an epoch's last samples if they fill no batch. True drops them,
            and False makes a short step. With None, the next epoch's first fill the batch.
        weights: A number for each sample. An epoch is then `n` draws with replacement.
        lengths: A number for each sample. A step's samples are then alike in length.
    """

    def __init__(
        self,
        n: int | None,
        mesh: Mesh,
        *,
        batch: int | Mapping[int, int],
        microbatch: int,
        seed: int = 0,
        drop_last: bool | None = None,
        weights: Any = None,
        lengths: Any = None,
    ) -> None:
        comms = comms_of(mesh)
        comms.check_same_collective("hpcshard.Sampler()")
        with comms.world.failing_together():
            n = None if n is None else whole_number("n, the number of samples,", n)
            batches = _checked_batches(batch)
            microbatch = whole_number("microbatch", microbatch)
            seed = whole_number("seed", seed, minimum=0)
            one_of("drop_last", drop_last, (None, False, True))
            drop_last = None if drop_last is None else bool(drop_last)
            weights, lengths = (
                _per_sample("weights", weights, n),
                _per_sample("lengths", lengths, n),
            )
            _check_sizes(n, batches, microbatch, drop_last)
        optional = {
            "batches": batches if len(batches) > 1 else None,
            "drop_last": drop_last,
            "weights": None if weights is None else xxhash.xxh3_64_hexdigest(weights.data),
            "lengths": None if lengths is None else xxhash.xxh3_64_hexdigest(lengths.data),
        }
        settings: dict[str, Any] = {
            "n": n,
            "batch": batches[0],
            "microbatch": microbatch,
            "seed": seed,
        }
        settings |= {name: str(value) for name, value in optional.items() if value is not None}
        comms.world.require_same("the sampler", settings)
        batching = Batching(n or MAX_SAMPLES, batches, drop_last)
        order = None if n is None else SampleOrder(batching, seed, weights, lengths)
        self._dealer = dealer = Dealer(settings, batching, order, comms)
        if advice := _idleness(dealer.assignment, dealer.largest_count):
            comms.world.warn(advice)

    def at(self, step: int) -> list[Microbatch]:
        """This rank's microbatches of a step, each with `.indices` and `.rng`. Possibly none.

        In a step that a Run audits, the loop that trains on them gets one more.

        Args:
            step: The step's number, counted from 0.
        """
        own = self._dealer.own(whole_number("step", step, minimum=0))
        return _Audited(own, audits) if (audits := self._dealer.comms.audits) else own

    def steps_in(self, epochs: int) -> int:
        """The number of steps that begin in the first so many epochs.

        Args:
            epochs: How many, as for `run.epochs`.
        """
        if self._dealer.settings["n"] is None:
            raise HpcshardError("a stream has no epochs. Count its steps, with run.steps")
        return self._dealer.batching.first_step(whole_number("epochs", epochs, minimum=0))


class _Audited(list[Microbatch]):
    """A rank's microbatches in a step that has an audit. Only iterating shows the extra one."""

    def __init__(self, own: list[Microbatch], audits: list[Audit]) -> None:
        super().__init__(own)
        self._audits = audits

    def __iter__(self) -> Iterator[Microbatch]:
        return self._audits[0].dealt(self[:]) if self._audits else super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class Dealer:
    """The library's side of a Sampler. `order` is None for a stream, whose samples are counted."""

    def __init__(
        self,
        settings: dict[str, Any],
        batching: Batching,
        order: SampleOrder | None,
        comms: ProcessGroups,
    ) -> None:
        self.settings = settings
        """What the samples of a step depend on, and so what a resume must keep."""
        self.batching, self.comms, self._order = batching, comms, order
        self.assignment = Assignment.on(comms.grid, comms.presum)
        self.largest_count: int = -(-batching.largest // settings["microbatch"])
        """The most microbatches that a step has."""

    def count(self, step: int) -> int:
        """A step's microbatches, over all ranks."""
        return int(-(-self.batching.span(step).size // self.settings["microbatch"]))

    def own(self, step: int) -> list[Microbatch]:
        numbers = self.assignment.numbers(self.comms.replicas.rank, self.count(step))
        if not numbers:
            return []
        span, size = self.batching.span(step), self.settings["microbatch"]
        places = (np.array(numbers)[:, None] * size + np.arange(size)).reshape(-1)
        places = places[places < span.size]
        indices = self._order.samples(step, places) if self._order else span.start + places
        return [
            Microbatch(indices[k * size : (k + 1) * size], self.settings["seed"], step, number)
            for k, number in enumerate(numbers)
        ]


def dealer_of(sampler: Sampler) -> Dealer:
    if not isinstance(sampler, Sampler):
        raise HpcshardError(f"sampler must be an hpcshard.Sampler, not {type(sampler).__name__}")
    return sampler._dealer


def _checked_batches(batch: Any) -> dict[int, int]:
    given = batch if isinstance(batch, Mapping) else {0: batch}
    batches = {
        whole_number("a step in batch", step, minimum=0): whole_number("batch", size)
        for step, size in given.items()
    }
    if 0 not in batches:
        raise HpcshardError(f"batch={batch} must give the size from step 0 on")
    return dict(sorted(batches.items()))


def _check_sizes(
    n: int | None, batches: Mapping[int, int], microbatch: int, drop_last: bool | None
) -> None:
    if n and n > MAX_SAMPLES:
        raise HpcshardError(f"n, the number of samples, must be at most 2**62, not {n}")
    if microbatch > (smallest := min(batches.values())):
        raise HpcshardError(
            f"microbatch={microbatch} is larger than batch={smallest}. "
            "batch counts the samples of a step over all ranks together"
        )
    if n is None and drop_last is not None:
        raise HpcshardError("a stream, with n=None, has no epochs. Leave drop_last out")
    if n and drop_last and max(batches.values()) > n:
        raise HpcshardError(f"drop_last=True would drop all {n} samples, which fill no batch")


def _per_sample(name: str, values: Any, n: int | None) -> HostArray | None:
    if values is None:
        return None
    try:
        array = np.array(host_copy(name, values) if is_tensor(values) else values, np.float64)
    except (TypeError, ValueError):
        raise HpcshardError(f"{name} must be a list or an array of numbers") from None
    if array.shape != (n,):
        raise HpcshardError(f"{name} needs a number for each of n={n} samples, not {array.shape}")
    if not (np.isfinite(array).all() and array.min() >= 0 and array.max() > 0):
        raise HpcshardError(f"{name} must be finite and at least 0, and not all 0")
    return array


def _idleness(assignment: Assignment, count: int) -> str | None:
    """A warning if some replicas get none of a step's `count` microbatches."""
    replicas = assignment.replicas
    if not (idle := int((assignment.firsts() >= count).sum())):
        return None
    remedy = "a smaller microbatch" if count < replicas else f"presum={count // assignment.groups}"
    parts = "" if count < replicas else f" in parts of {assignment.presum}"
    return (
        f"a step has {count} microbatches{parts}, so {idle} of {replicas} replicas will compute "
        f"nothing. Use fewer ranks, or start the run with {remedy}"
    )
