"""Sets an optimizer's weights from named arrays: all that match, or after an error none."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcshard.checkpoint.files import PathLike
from hpcshard.checkpoint.loading import DtypeAndShape, broadcast_into, model_of
from hpcshard.checkpoint.names import match_names
from hpcshard.checkpoint.saving import Snapshot
from hpcshard.checkpoint.torch_weights import weight_copy
from hpcshard.checkpoint.weights import read_weights
from hpcshard.core.checks import listed, whole_number
from hpcshard.core.dtypes import HostArray, is_half
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import bytes_of, is_float, known_dtype, name_of
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket, Segment, owned_segments
from hpcshard.sharding.state import MASTER, WEIGHT

_STEP_LIMIT = 10**17  # Leaves room in the 18 digits of a checkpoint's name.
_SCALES = ("_scale", "_scale_inv")


@dataclass(frozen=True)
class WeightsReport:
    """The names that `load_weights` could not match. Equal on every rank."""

    missing: list[str]
    """The model's parameters and buffers that the source lacks. They keep their values."""
    unexpected: list[str]
    """The source's names that the model lacks."""


def start_from(
    source: PathLike | Mapping[str, Any], engine: Engine, step: int | None = None
) -> WeightsReport:
    """Set the weights, which each stage's first replica reads and broadcasts. Collective."""
    comms = engine.comms
    engine.wait_for_weights()
    with comms.world.failing_together():
        step = None if step is None else whole_number("step", step, minimum=0)
        if step is not None and step >= _STEP_LIMIT:
            raise HpcshardError(f"step must be below {_STEP_LIMIT:.0e}, not {step}")
    comms.world.require_same("load_weights()", {"step": step})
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
    matches = match_names([*metas, *reversed(ties)], offered)
    found: dict[str, str] = {}
    for name, given in matches.items():
        found.setdefault(ties.get(name, name), given)
    used = set(matches.values())
    report = WeightsReport(
        missing=[name for name in metas if name not in found],
        unexpected=[name for name in offered if name not in used],
    )
    if not found:
        raise HpcshardError(
            f"none of the weights' names fit the model: they are {listed(offered) or 'none'}, and "
            f"the model's are {listed(metas)}. To rename them, pass a dict made from read_weights"
        )

    unused = set(report.unexpected)

    def shared(name: str) -> HostArray:
        array, (dtype, shape) = None, metas[name]
        with comms.replicas.failing_together():
            if comms.replicas.rank == 0:
                given = _checked(found[name], arrays, metas[name], unused)
                array = _cast(found[name], given, dtype)
                if name in parameters and is_half(dtype) and given.itemsize > 2:
                    array, dtype = _master(given, array), "float32"
        dtype = comms.replicas.broadcast(dtype)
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
                    # Values that came as a master are rounded here, for the weight.
                    target = staged.read(bucket, slot)[segment.offset :]
                    target[: segment.length] = values[segment.start :][: segment.length]
        buffers = {name: shared(name) for name in sorted(engine.buffers) if name in found}

    staged.restore()
    for name, array in buffers.items():
        engine.buffers[name].restore(array)
    engine.discard_step()
    engine.all_gather_params()
    if step is not None:
        history = replace(engine.history, meshes=((step, comms.grid),))
        engine.restore(replace(engine.counters, step=step), history)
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


def _checked(
    name: str, arrays: Mapping[str, Any], meta: DtypeAndShape, unused: set[str]
) -> HostArray:
    """One given weight, if it fits the model's."""
    dtype, shape = meta
    if name not in arrays:
        raise HpcshardError(f"the weights lack {name!r}, which another pipeline stage's have")
    array = weight_copy(name, arrays[name])
    given = str(name_of(array.dtype))
    converts = is_float(given) if is_float(dtype) else np.can_cast(array.dtype, dtype, "same_kind")
    if array.shape != shape or not converts:
        raise HpcshardError(
            f"the weight {name!r} is {given} {array.shape}, but the model's is {dtype} {shape}. "
            "To leave it out, pass a dict made from read_weights"
        )
    if given.startswith("float8") and (scales := unused & {name + end for end in _SCALES}):
        raise HpcshardError(
            f"the weight {name!r} is quantized, and the model has no use for its scale "
            f"{min(scales)!r}. Apply the scales, and pass a dict of the results"
        )
    return array


def _cast(name: str, array: HostArray, dtype: str) -> HostArray:
    if array.dtype == known_dtype(dtype):
        return array
    if is_float(dtype) and array.itemsize == 1:  # Not all float8 types cast to each other.
        array = array.astype(np.float32)
    with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
        cast = array.astype(known_dtype(dtype))
        # An overflow of float8 raises nothing.
        if not dtype.startswith("float8") or (np.isfinite(cast) == np.isfinite(array)).all():
            return cast
    raise HpcshardError(f"the weight {name!r} has values too large for {dtype}")


def _master(given: HostArray, weight: HostArray) -> HostArray:
    """The given values in float32, such that they round to the half-precision `weight`."""
    master = given.astype(np.float32, copy=False)
    if given.itemsize > 4:
        # Rounding twice can end on the other side of a tie. The update would take that weight for
        # one that the user has edited, and drop its master.
        with np.errstate(over="ignore", invalid="ignore"):
            astray = master.astype(weight.dtype) != weight
            master[astray] = np.nextafter(master[astray], weight[astray].astype(np.float32))
    return master
