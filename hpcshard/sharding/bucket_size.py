"""Settles the size of a bucket, and with it the layout, alike on all replicas."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcshard.comm.mesh import Groups
from hpcshard.core.errors import log
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Layout, Tensor, plan_layout, wire_itemsize
from hpcshard.sharding.pool import sends_copies
from hpcshard.sharding.settings import MIB, Settings

_LARGEST_DEFAULT_BUCKET = 256 * MIB
_SAMPLE_BYTES = 64 * MIB  # Too much for most caches, as a model is.


def default_bucket_bytes(message_bytes: int, replicas: int) -> int:
    """A bucket is cut into one message for each replica, so it grows with them."""
    return min(message_bytes * max(replicas, 2), _LARGEST_DEFAULT_BUCKET)


def candidates(usual: int) -> tuple[list[int], int]:
    """The bucket sizes worth trying, and how many bytes of a model to try them on."""
    sizes = [
        s
        for s in (usual // 4, usual // 2, usual, 2 * usual, 4 * usual)
        if s <= _LARGEST_DEFAULT_BUCKET
    ]
    return sizes, max(_SAMPLE_BYTES, 2 * sizes[-1])


def agreed_layout(
    tensors: Sequence[Tensor], settings: Settings, device: Device, groups: Groups
) -> tuple[Layout, int]:
    """The stage's layout, and the bytes in its largest gradient bucket."""
    replicas, widened = groups.grid.replicas, settings.sends_sums
    cap = settings.bucket_bytes
    if settings.measures_buckets and replicas > 1:
        cap = _measured_bucket(tensors, settings, device, groups)
    elif cap is None:
        cap = default_bucket_bytes(device.message_bytes, replicas)
    full = sends_copies(device.kind, replicas)
    layout = plan_layout(tensors, replicas, cap, widened=widened, full=full)
    with groups.everyone.failing_together():  # Ranks could run different versions of hpcshard.
        groups.replicas.require_same("the layout", {"its hash": layout.fingerprint()})
    largest = max(
        (b.length * wire_itemsize(b.dtype, widened=widened) for b in layout.reduced_buckets),
        default=0,
    )
    if largest > cap:
        groups.everyone.warn(
            f"comm_buffer_mb={cap / MIB:g} is below the smallest possible bucket on {replicas} "
            f"replicas, so buckets take {largest / MIB:g} MiB"
        )
    return layout, largest


def _measured_bucket(
    tensors: Sequence[Tensor], settings: Settings, device: Device, groups: Groups
) -> int:
    from hpcshard.sharding import trials  # It builds engines, which import this module.

    usual = default_bucket_bytes(device.message_bytes, groups.grid.replicas)
    sizes, sample_bytes = candidates(usual)
    sample = trials.sample(tensors, sample_bytes)
    most = np.array([sum(t.size * wire_itemsize(t.dtype, widened=False) for t in sample)])
    groups.everyone.max_in_place(most)
    if most[0] <= sizes[0]:  # Every size would give one bucket.
        return usual
    fixed = replace(settings, measures_buckets=False)
    seconds = {
        size: trials.step_seconds(sample, replace(fixed, bucket_bytes=size), device, groups)
        for size in sizes
    }
    best = trials.quickest(seconds, usual)
    if groups.everyone.rank == 0:
        log.info('hpcshard: comm_buffer_mb="auto" chose %g', best / MIB)
    return best
