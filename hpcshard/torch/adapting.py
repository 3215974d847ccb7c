"""What the Trainer and the Lightning Strategy both need to run a framework's loop as a Run."""

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpcshard.training.logger import announce
from hpcshard.training.status import read_launches


@contextlib.contextmanager
def replaced(owner: object, **values: Any) -> Iterator[None]:
    """A block in which an object has other attributes."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def dump_generators(loader: Any = None) -> dict[str, Any]:
    """The states of the global random generators, and of those that order `loader`."""
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words), gauss),
        "numpy": np.random.get_state(),
        "torch": {name: one.get_state() for name, one in _generators(loader).items()},
    }


def restore_generators(saved: dict[str, Any], loader: Any = None) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(saved["numpy"])
    for name, generator in _generators(loader).items():
        if name in saved["torch"]:
            generator.set_state(saved["torch"][name])


def announce_stop(dir: str | Path) -> None:
    """What a Run with `progress=False` keeps to itself. Call it on rank 0."""
    launches = read_launches(Path(dir))
    last = launches[max(launches)]
    announce(f"saved step {last.step} and stopped: {last.reason}")


def _generators(loader: Any) -> dict[str, torch.Generator]:
    batching = getattr(loader, "batch_sampler", None)
    owners = {"loader": loader, "batch_sampler": batching}
    owners["sampler"] = getattr(batching, "sampler", getattr(loader, "sampler", None))
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    found["cpu"] = torch.default_generator
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        found["gpu"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: one for name, one in found.items() if isinstance(one, torch.Generator)}
