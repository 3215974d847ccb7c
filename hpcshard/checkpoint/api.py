"""The public functions on single checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpcshard.checkpoint.files import PathLike
from hpcshard.checkpoint.folders import checkpoints_at
from hpcshard.checkpoint.loading import load_checkpoint
from hpcshard.checkpoint.saving import Save, Saver
from hpcshard.checkpoint.together import agreed_path, on_first_rank
from hpcshard.checkpoint.warm_start import WeightsReport, start_from
from hpcshard.checkpoint.weights import read_weights as read_weights
from hpcshard.sharding.engine import Engine, Trainable, engine_of


def save(dir: PathLike, opt: Trainable, extra: Any = None) -> None:
    """Write a checkpoint to the folder `dir`, atomically replacing any that is there. Collective.

    `extra` holds JSON values and NumPy arrays. Rank 0's is saved.
    """
    with _collective("save", opt) as engine:
        world = engine.comms.world
        path = agreed_path(world, "dir", dir)
        Saver(engine).capture(path, extra, snapshot=False).complete(world, Save.commit)


def load(dir: PathLike, opt: Trainable) -> Any:
    """Restore `opt` from a checkpoint, or a run folder's newest, and return `extra`. Collective.

    It may have been saved on any mesh. After an error, `opt` is as it was.
    """
    with _collective("load", opt) as engine:
        world = engine.comms.world
        path = agreed_path(world, "dir", dir)
        return load_checkpoint(on_first_rank(world, lambda: checkpoints_at(path)[-1]), engine)[1]


def load_weights(path: PathLike | Mapping[str, Any], opt: Trainable) -> WeightsReport:
    """Set the weights and buffers of `opt`, but not its step or moments. Collective.

    `path` is anything that `read_weights` takes, or a mapping of names to arrays. Floats are cast
    to the model's dtypes. Returns the `.missing` and `.unexpected` names.
    """
    with _collective("load_weights", opt) as engine:
        return start_from(path, engine)


@contextmanager
def _collective(call: str, opt: Trainable) -> Iterator[Engine]:
    engine = engine_of(opt)
    with engine.clock.checkpoint:
        engine.comms.check_same_collective(f"hpcshard.{call}()")
        yield engine
