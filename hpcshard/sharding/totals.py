"""A step's norm, weight and loss, as exact sums that no layout changes."""

from typing import NamedTuple

import numpy as np
import xxhash

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core import exact
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.reduce_scatter import GradShard


class Totals(NamedTuple):
    """The few numbers that all ranks agree on at each step."""

    squares: float
    """Of all gradient sums. NaN if one of them is not finite."""
    weight: float
    loss: float | None
    microbatches: range
    ties_touched: HostArray


def total_up(
    shard: GradShard, ties_touched: HostArray, comms: ProcessGroups, in_force: str
) -> Totals:
    """Collective. All ranks must give the same text `in_force`."""
    squares, microbatches = shard.read_back()
    weights = [weight for weight, _ in microbatches if weight]
    losses = [(w, float(loss)) for w, loss in microbatches if w and loss is not None]
    fingerprint = xxhash.xxh32_intdigest(in_force.encode())
    parts = {
        "squares": squares,
        "weight": exact.bins_of(weights),
        "loss": exact.bins_of(weight * loss for weight, loss in losses),
        "loss_weight": exact.bins_of(weight for weight, _ in losses),
        "counts": np.array([len(weights), len(microbatches), fingerprint]),
        "ties": ties_touched,
    }
    row = np.concatenate(list(parts.values()))
    comms.replicas.sum_in_place(row)
    edges = np.cumsum([part.size for part in parts.values()])[:-1]
    stages = dict(zip(parts, np.hsplit(comms.pipeline.allgather_rows(row), edges), strict=True))

    if (stages["counts"][:, 2] != fingerprint * comms.replicas.size).any():
        comms.world.require_same("this step's settings", {"the setting": in_force})
    stage_weights = [exact.rounded(bins) for bins in stages["weight"]]
    if any(weight != stage_weights[0] for weight in stage_weights[1:]):
        raise HpcshardError(
            f"the pipeline stages' microbatch weights add up to {stage_weights}. "
            "Every stage must accumulate every microbatch, with the same weight"
        )
    loss_weight = exact.rounded(stages["loss_weight"].sum(axis=0))
    weighted, calls, _ = stages["counts"][0].tolist()
    return Totals(
        squares=exact.rounded(stages["squares"].sum(axis=0)),
        weight=stage_weights[0],
        loss=exact.rounded(stages["loss"].sum(axis=0)) / loss_weight if loss_weight else None,
        microbatches=range(weighted, calls + 1),
        ties_touched=stages["ties"].sum(axis=0),
    )
