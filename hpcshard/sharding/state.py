"""What outlives a step, and so what a checkpoint saves and restores."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hpcshard.core.dtypes import DTYPES, Array, HostArray, is_half, wide
from hpcshard.core.grid import Grid
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Bucket, Layout
from hpcshard.sharding.params import FlatParams

WEIGHT, MASTER = "weight", "master"
MODEL = "model"
"""Names the Stateful of a framework's model, which a checkpoint may lack.

It dumps a list of records, each with a `kind` and a `name`, and is restored with those of all
stages. A record of kind "buffer" says that the Stateful restores that buffer, in whatever form.
"""


@dataclass(frozen=True)
class Counters:
    """Where training stands. Each step makes a new one."""

    step: int
    """Steps taken, skipped ones included."""
    updates: HostArray
    """How often each stored tensor of this stage has been updated."""
    loss_scale: float
    good_steps: int = 0
    """Those since a dynamic loss scale last changed."""
    skipped: int = 0
    """How many of the last steps were skipped, in a row."""


@dataclass(frozen=True)
class ResumeHistory:
    """What a loaded checkpoint hands on to later ones."""

    meshes: tuple[tuple[int, Grid], ...]
    """Each with the step from which the run was on it."""
    sampler: dict[str, Any] | None = None


class Schedule(NamedTuple):
    """How often an optimizer's schedulers have been stepped, and its hyperparameters' values."""

    steps: int
    values: list[float]


@dataclass(frozen=True)
class Stateful:
    """State that an adapter keeps outside the optimizer, such as a scheduler's."""

    dump: Callable[[], Any]
    """Returns JSON values and NumPy arrays. Called on every rank; the first replica's is saved."""
    restore: Callable[[Any], None]
    schedule: Callable[[], Schedule] | None = None
    """Set if it holds an optimizer's schedulers and hyperparameters."""


class SlotShards:
    """This rank's slices of every slot.

    A slot is one value for each element of a parameter: its weight, its master or a moment.
    `device` holds all but the weights.
    """

    def __init__(
        self,
        layout: Layout,
        params: FlatParams,
        moments: Mapping[str, tuple[str, ...]],
        device: Device,
    ) -> None:
        self.params, self.device, self._layout, self._moments = params, device, layout, moments
        self._offsets: dict[int, int] = {}
        lengths: Counter[tuple[str, str]] = Counter()
        for bucket in layout.updated_buckets:
            self._offsets[bucket.index] = lengths[self._kind(bucket)]
            lengths[self._kind(bucket)] += bucket.slice_length
        self._shards = {
            (dtype, rule, slot): device.zeros(length, DTYPES[wide(dtype)])
            for (dtype, rule), length in lengths.items()
            for slot in self._trained_slots(dtype, rule)
        }

    def moments(self, bucket: Bucket) -> tuple[str, ...]:
        return self._moments[self._layout.first_tensor(bucket).rule]

    def slots(self, bucket: Bucket) -> dict[str, str]:
        """The name and dtype of each slot that a stored bucket has."""
        trained = () if bucket.shard_offset is None else self._trained_slots(*self._kind(bucket))
        return {WEIGHT: bucket.dtype} | dict.fromkeys(trained, wide(bucket.dtype))

    def owned(self, bucket: Bucket, slot: str) -> Array:
        """A view of this rank's slice, wherever that lives."""
        if slot == WEIGHT:
            return self.params.owned(bucket)
        start = self._offsets[bucket.index]
        return self._shards[(*self._kind(bucket), slot)][start : start + bucket.slice_length]

    def read(self, bucket: Bucket, slot: str, out: HostArray | None = None) -> HostArray:
        """This rank's slice on the host. Without `out`, possibly a view of the live state."""
        return self._device_of(slot).download(self.owned(bucket, slot), out)

    def write(self, bucket: Bucket, slot: str, values: HostArray) -> None:
        """Replace this rank's slice. Call `all_gather_params` once all weights are written."""
        self._device_of(slot).assign(self.owned(bucket, slot), values)

    def seed_master(self, bucket: Bucket) -> None:
        """Set a trained bucket's master, if it has one, from its weights."""
        if is_half(bucket.dtype):
            fetch = self.owned if self.device is self.params.device else self.read
            master, weights = self.owned(bucket, MASTER), fetch(bucket, WEIGHT)
            self.device.ordered_sum(master, [weights], [1.0], fresh=True)

    def _kind(self, bucket: Bucket) -> tuple[str, str]:
        return bucket.dtype, self._layout.first_tensor(bucket).rule

    def _trained_slots(self, dtype: str, rule: str) -> tuple[str, ...]:
        return (MASTER,) * is_half(dtype) + self._moments[rule]

    def _device_of(self, slot: str) -> Device:
        return self.params.device if slot == WEIGHT else self.device
