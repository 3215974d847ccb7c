"""What `run.track` saves with a run: objects that have a state_dict, and further optimizers."""

import gc
import re
import sys
from collections.abc import Mapping
from typing import Any

from hpcshard.checkpoint.index import OPTIMIZER_NAME
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import copied, fingerprint
from hpcshard.sharding.engine import Engine, engine_of
from hpcshard.sharding.state import Stateful

_MOST_DIFFERING_BYTES = 1 << 28  # They all pass through rank 0.
ALIKE, BY_STAGE, BY_RANK = "alike", "stage", "rank"


class Tracker:
    """A launch's tracked objects. `saved` is an earlier `dump`. All but `parts` is collective."""

    def __init__(self, engine: Engine, folder: RunFolder, saved: Mapping[str, Any]) -> None:
        self._engine, self._folder, self._comms = engine, folder, engine.comms
        self._unclaimed = dict(saved)
        """Saved states that the script has yet to ask for. They stay in later checkpoints."""
        self._tracked: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.engines = {"": engine}
        """The run's own, and the tracked optimizers' by name."""
        self._warned_of: set[str] = set()

    def add(self, name: str, tracked: Any) -> None:
        """Restores it, if the run has its state."""
        world, is_optimizer = self._comms.world, hasattr(tracked, "_engine")
        with world.failing_together():
            if self._tracked.get(name, tracked) is not tracked:
                raise HpcshardError(f"run.track has another {name} already. Give each its own name")
            if is_optimizer:
                self._check_optimizer(name, engine_of(tracked))
            elif not (hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict")):
                raise HpcshardError(
                    f"{name} is a {type(tracked).__name__}, but run.track needs state_dict and "
                    "load_state_dict, or a sharded optimizer. Keep plain values in run.extra"
                )
        if name in self._tracked or _is_saved_anyway(tracked, self._engine):
            return
        if is_optimizer:
            is_new = not self._folder.add_optimizer(name, engine_of(tracked))
            self.engines[name] = engine_of(tracked)
        else:
            is_new = name not in self._unclaimed
            (self._start if is_new else self._restore)(name, tracked)
            self.objects[name] = tracked
        self._tracked[name] = tracked
        if is_new and self._folder.resumed_step == self._engine.steps_taken:
            world.warn(f"the checkpoint has no {name}, so it starts as the script made it")

    def dump(self) -> dict[str, Any]:
        """Complete on rank 0 only."""
        return self._unclaimed | {name: self._gathered(name) for name in self.objects}

    def parts(self) -> dict[str, Stateful]:
        """The objects, and the schedules of all optimizers, the run's own too, by lasting names."""
        parts = {
            name: Stateful(tracked.state_dict, tracked.load_state_dict)
            for name, tracked in self.objects.items()
        }
        for name, engine in self.engines.items():
            parts |= {
                f"{name}.{key}": part for key, part in engine.stateful.items() if part.schedule
            }
        return parts

    def warn_of_untracked(self) -> None:
        """Once the script has taken a step, and so made all that it has."""
        warn = self._comms.world.warn
        if self._unclaimed:
            warn(f"the checkpoint has {listed(self._unclaimed)}, which run.track was not given")
        if names := self._folder.unclaimed_optimizers():
            warn(f"run.track was not given {listed(names)}, so later checkpoints will lack it")
        if self._comms.world.rank == 0 and self._has_unsaved_average():
            warn(
                "checkpoints will not hold the script's AveragedModel, so a resume would start it "
                "afresh. Call run.track(ema=...) before the loop"
            )

    def _check_optimizer(self, name: str, engine: Engine) -> None:
        if not re.fullmatch(OPTIMIZER_NAME, name):
            raise HpcshardError(f"{name!r} names a folder, so use up to 64 of a-z, 0-9 and _")
        if engine.comms is not self._comms:
            raise HpcshardError(f"{name} is on another mesh than the run. Give both the same")

    def _start(self, name: str, tracked: Any) -> None:
        """A copy of a model starts from the first replica's, as the model does."""
        state, replicas = tracked.state_dict(), self._comms.replicas
        with self._comms.world.failing_together():
            own = fingerprint(f"the state of {name}", state).hash
        if _is_module(tracked) and len(set(replicas.allgather(own))) > 1:
            first = {key: replicas.broadcast(copied(name, state[key])) for key in state}
            tracked.load_state_dict(first)

    def _restore(self, name: str, tracked: Any) -> None:
        by, states = self._unclaimed[name]
        group = self._comms.pipeline if by == BY_STAGE else self._comms.world
        if by != ALIKE and len(states) != group.size:
            raise HpcshardError(
                f"the state of {name} differs from {by} to {by}, so it needs {len(states)} {by}s "
                f"again, not {group.size}. For data on any ranks, use hpcshard.torch.Loader"
            )
        tracked.load_state_dict(states[0 if by == ALIKE else group.rank])
        del self._unclaimed[name]

    def _gathered(self, name: str) -> tuple[str, list[Any]]:
        """How the ranks' states differ, and one of each."""
        comms, where = self._comms, f"the state of {name}"
        state = self.objects[name].state_dict()
        with comms.world.failing_together():
            own = fingerprint(where, state)
        found = comms.world.allgather(own)
        if len(set(found)) == 1:
            return ALIKE, [state]
        by_stage = found[:: comms.replicas.size]
        is_by_stage = all(
            one == by_stage[at // comms.replicas.size] for at, one in enumerate(found)
        )
        by, kept = (BY_STAGE, by_stage) if is_by_stage else (BY_RANK, found)
        if (size := sum(one.index_bytes + one.array_bytes for one in kept)) > _MOST_DIFFERING_BYTES:
            raise HpcshardError(
                f"{where} differs from {by} to {by}, and takes {size >> 20} MiB in all, but the "
                f"limit is {_MOST_DIFFERING_BYTES >> 20}. Make it alike, or a part of the model"
            )
        if name not in self._warned_of:
            self._warned_of.add(name)
            comms.world.warn(
                f"{where} differs from {by} to {by}, so a resume will need {len(kept)} {by}s"
            )
        sends = by == BY_RANK or comms.replicas.rank == 0
        states = comms.world.gather([copied(where, state)] if sends else [])
        return by, [one for some in states for one in some]

    def _has_unsaved_average(self) -> bool:
        """Torch keeps no list of its AveragedModels, so the garbage collector is asked."""
        if (swa := sys.modules.get("torch.optim.swa_utils")) is None:
            return False
        kinds = (swa.AveragedModel, *swa.AveragedModel.__subclasses__())
        states = (tracked.state_dict() for tracked in self.objects.values() if _is_module(tracked))
        buffers = (engine.buffers for engine in self.engines.values())
        saved = sum(key.endswith("n_averaged") for keys in (*states, *buffers) for key in keys)

        def count() -> int:
            return sum(type(holder) in kinds for holder in gc.get_referrers(*kinds))

        if count() <= saved:
            return False
        gc.collect()
        return count() > saved


def _is_module(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def _is_saved_anyway(tracked: Any, engine: Engine) -> bool:
    """The run's own optimizer, or a torch scheduler of a sharded one."""
    schedulers = sys.modules.get("torch.optim.lr_scheduler")
    if schedulers and isinstance(tracked, schedulers.LRScheduler):
        return hasattr(tracked.optimizer, "_engine")
    return getattr(tracked, "_engine", None) is engine
