"""Whether a checkpoint belongs to this model, rule and sampler. All ranks reach one verdict."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from hpcshard.checkpoint.elements import name_of
from hpcshard.checkpoint.index import Index
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.rules import UPDATE_RULES

Kind: TypeAlias = tuple[str, tuple[int, ...]]
"""An array's dtype and shape."""

_REMEDY = "To start from its weights alone, use hpcshard.load_weights"


def kinds_of_buffers(engine: Engine) -> dict[str, Kind]:
    """Those of all stages, as their first replicas have them. Collective."""
    comms = engine.comms
    with comms.world.failing_together():
        arrays = ((name, buffer.dump()) for name, buffer in engine.buffers.items())
        mine = {name: (name_of(a.dtype) or str(a.dtype), tuple(a.shape)) for name, a in arrays}
    with comms.world.failing_together():
        comms.replicas.require_same("the buffers", dict(sorted(mine.items())))
    return {name: kind for stage in comms.pipeline.allgather(mine) for name, kind in stage.items()}


def check_fit(folder: Path, index: Index, engine: Engine, buffers: dict[str, Kind]) -> None:
    parameters = {name: (t.dtype, t.shape) for name, t in engine.model.parameters.items()}
    for noun, entries, here in (
        ("parameter", index.parameters, parameters),
        ("buffer", index.buffers, buffers),
    ):
        saved = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
        if saved != here:
            problems = "; ".join(_differences(noun, saved, here))
            raise HpcshardError(f"{folder} is a checkpoint of another model: {problems}. {_REMEDY}")
    if index.rule != engine.update_rule.name:
        titles = {rule.name: rule.title for rule in UPDATE_RULES.values()}
        raise HpcshardError(
            f"{folder} holds the state of {titles.get(index.rule, repr(index.rule))}, but this "
            f"optimizer's rule is {engine.update_rule.title}. {_REMEDY}"
        )


def check_sampler(folder: Path, index: Index, sampler: Mapping[str, int] | None) -> None:
    saved = index.sampler or {}
    changes = [
        f"{name}={saved[name]}, not {name}={value}"
        for name, value in (sampler or {}).items()
        if saved.get(name, value) != value
    ]
    if changes:
        raise HpcshardError(
            f"{folder} was trained with the sampler's {' and '.join(changes)}, so samples would be "
            "repeated or missed. Restore the settings, or start a new run folder from its weights "
            "with hpcshard.load_weights"
        )


def _differences(noun: str, saved: dict[str, Kind], here: dict[str, Kind]) -> list[str]:
    problems = []
    if lacking := [name for name in here if name not in saved]:
        problems.append(f"it lacks the {noun}s {listed(lacking)}")
    if surplus := [name for name in saved if name not in here]:
        problems.append(f"it has the {noun}s {listed(surplus)}, which this model lacks")
    if changed := [name for name in here if saved.get(name, here[name]) != here[name]]:
        name, others = changed[0], len(changed) - 1
        there, now = (f"{dtype} {shape}" for dtype, shape in (saved[name], here[name]))
        more = f", and {others} more differ" if others else ""
        problems.append(f"{noun} {name!r} is {there} there but {now} here{more}")
    return problems
