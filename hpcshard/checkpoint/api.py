"""The public functions on single checkpoints."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpcshard.checkpoint.files import PathLike, path_of
from hpcshard.checkpoint.folders import checkpoints_at
from hpcshard.checkpoint.loading import load_checkpoint, on_first_rank
from hpcshard.checkpoint.saving import Save, Saver
from hpcshard.checkpoint.warm_start import WeightsReport, start_from
from hpcshard.checkpoint.weights import read_weights as read_weights
from hpcshard.comm.consensus import Group
from hpcshard.core.trial import for_reading, for_writing
from hpcshard.sharding.engine import Engine, Trainable, engine_of


def save(dir: PathLike, opt: Trainable, extra: Any = None) -> None:
    """Write a checkpoint of `opt`, atomically replacing any in the same folder. Collective.

    Args:
        dir: The checkpoint's folder, on a file system that all ranks share.
        opt: A ShardedOptimizer, a Pipeline, or the optimizer that `hpcshard.torch.shard` returns.
        extra: JSON values and NumPy arrays, which `load` returns. Rank 0's is saved.
    """
    with _collective("save", opt) as engine:
        world = engine.comms.world
        path = for_writing(agreed_path(world, "dir", dir))
        Saver(engine).capture(path, extra, snapshot=False).complete(world, Save.commit)


def load(dir: PathLike, opt: Trainable) -> Any:
    """Restore `opt` from a checkpoint, and return the `extra` saved with it. Collective.

    Args:
        dir: A checkpoint that was saved on any mesh, or a run folder for its newest.
        opt: An optimizer with the same model and rule. After an error, it is as it was.
    """
    with _collective("load", opt) as engine:
        world = engine.comms.world
        path = agreed_path(world, "dir", dir)
        newest = on_first_rank(world, lambda: checkpoints_at(for_reading(path))[-1])
        return load_checkpoint(newest, engine)[1]


def load_weights(
    path: PathLike | Mapping[str, Any], opt: Trainable, *, step: int | None = None
) -> WeightsReport:
    """Set the weights and buffers of `opt`, but not its moments. Collective.

    Returns the `.missing` and `.unexpected` names.

    Args:
        path: Anything that `read_weights` takes, or a mapping of names to arrays or tensors.
        opt: As for `save`. Floats are cast to its model's dtypes, and masters keep float32's bits.
        step: If given, the new `opt.steps_taken`, from which a Run in a new folder goes on.
    """
    with _collective("load_weights", opt) as engine:
        return start_from(path, engine, step)


def agreed_path(group: Group, argument: str, value: PathLike) -> Path:
    """Rank 0's absolute path, once all ranks are known to have given the same. Collective."""
    with group.failing_together():
        path = path_of(argument, value)
    # As given: nodes may know one working directory by different names.
    group.require_same("the path", {argument: os.fspath(value)})
    return group.broadcast(path)


@contextmanager
def _collective(call: str, opt: Trainable) -> Iterator[Engine]:
    engine = engine_of(opt)
    with engine.clock.checkpoint:
        engine.comms.check_same_collective(f"hpcshard.{call}()")
        yield engine
