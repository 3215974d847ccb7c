"""Sets an optimizer's weights from named arrays: all that match, or after an error none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcshard.checkpoint.files import PathLike
from hpcshard.checkpoint.loading import DtypeAndShape, broadcast_into, model_of
from hpcshard.checkpoint.saving import Snapshot
from hpcshard.checkpoint.values import bytes_of, host_copy, is_float, known_dtype, name_of
from hpcshard.checkpoint.weights import read_weights
from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket, Segment, owned_segments
from hpcshard.sharding.state import MASTER, WEIGHT


@dataclass(frozen=True)
class WeightsReport:
    """The names that `load_weights` could not match. Equal on every rank."""

    missing: list[str]
    """The model's parameters and buffers that the source lacks. They keep their values."""
    unexpected: list[str]
    """The source's names that the model lacks."""


def start_from(source: PathLike | Mapping[str, Any], engine: Engine) -> WeightsReport:
    """Set the weights, which each stage's first replica reads and broadcasts. Collective."""
    comms = engine.comms
    engine.wait_for_weights()
    arrays: Mapping[str, Any] = {}
    with comms.world.failing_together():
        if comms.replicas.rank == 0:
            arrays = source if isinstance(source, Mapping) else read_weights(source)
    by_stage = comms.replicas.broadcast(comms.pipeline.allgather(list(arrays)))
    offered = dict.fromkeys(name for names in by_stage for name in names)
    parameters, buffer_metas = model_of(engine)
    metas = parameters | buffer_metas

    ties = dict(engine.settings.ties)
    for aliases in comms.pipeline.allgather(engine.aliases):
        ties |= aliases
    # A file may have a tied weight under any one of its names.
    found = {name: alias for alias, name in ties.items() if alias in offered}
    found |= {name: name for name in metas if name in offered}
    report = WeightsReport(
        missing=[name for name in metas if name not in found],
        unexpected=[name for name in offered if name not in metas and name not in ties],
    )
    if not found:
        raise HpcshardError(
            f"none of the weights' names fit the model: they are {listed(offered) or 'none'}, and "
            f"the model's are {listed(metas)}. To rename them, pass a dict made from read_weights"
        )

    def shared(name: str) -> HostArray:
        dtype, shape = metas[name]
        with comms.replicas.failing_together():
            is_reader = comms.replicas.rank == 0
            array = _converted(found[name], arrays, metas[name]) if is_reader else None
        array = np.empty(shape, known_dtype(dtype)) if array is None else array
        broadcast_into(comms.replicas, bytes_of(array))
        return array

    with comms.world.failing_together():
        staged = Snapshot(engine, _weights_and_masters(engine))
        staged.take()
    with comms.world.failing_together():  # A stage's replicas fail as one, so none is left.
        for tensor, places in zip(engine.layout.tensors, _own_places(engine), strict=True):
            if tensor.stored and (tensor.tie or tensor.name) in found:
                values = shared(tensor.tie or tensor.name).reshape(-1)
                for bucket, slot, segment in places:
                    target = staged.read(bucket, slot)[segment.offset :]
                    target[: segment.length] = values[segment.start :][: segment.length]
        buffers = {name: shared(name) for name in sorted(engine.buffers) if name in found}

    staged.restore()
    for name, array in buffers.items():
        engine.buffers[name].restore(array)
    engine.discard_step()
    engine.all_gather_params()
    if report.missing:
        comms.world.warn(f"no weights were given for {listed(report.missing)}")
    if report.unexpected:
        comms.world.warn(f"the model has no use for the weights {listed(report.unexpected)}")
    return report


def _own_places(engine: Engine) -> list[list[tuple[Bucket, str, Segment]]]:
    """For each tensor, where this rank keeps parts of its weight and master."""
    places: list[list[tuple[Bucket, str, Segment]]] = [[] for _ in engine.layout.tensors]
    for bucket, slot in _weights_and_masters(engine):
        for segment in owned_segments(bucket, engine.slice_index):
            places[segment.tensor].append((bucket, slot, segment))
    return places


def _weights_and_masters(engine: Engine) -> list[tuple[Bucket, str]]:
    return [
        (bucket, slot)
        for bucket in engine.layout.stored_buckets
        for slot in engine.slots(bucket)
        if slot in (WEIGHT, MASTER)
    ]


def _converted(name: str, arrays: Mapping[str, Any], meta: DtypeAndShape) -> HostArray:
    """One given weight, in the model's dtype."""
    dtype, shape = meta
    if name not in arrays:
        raise HpcshardError(f"the weights lack {name!r}, which another pipeline stage's have")
    array = host_copy(f"the weight {name!r}", arrays[name])
    given = str(name_of(array.dtype))
    converts = is_float(given) if is_float(dtype) else np.can_cast(array.dtype, dtype, "same_kind")
    if array.shape != shape or not converts:
        raise HpcshardError(
            f"the weight {name!r} is {given} {array.shape}, but the model's is {dtype} {shape}. "
            "To leave it out, pass a dict made from read_weights"
        )
    try:
        with np.errstate(over="raise"):
            return array.astype(known_dtype(dtype), copy=False)
    except FloatingPointError:
        raise HpcshardError(f"the weight {name!r} has values too large for {dtype}") from None
