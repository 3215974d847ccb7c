"""One launch of `hpcshard check`: what it asks of the script's ranks, and what they write down."""

import contextlib
import os
import socket
from pathlib import Path

import msgspec

from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import read_record

VARIABLE = "HPCSHARD_CHECK"
"""The path of a Trial's file. Scripts may look whether it is set."""

Hashes = dict[str, str]


class Observation(msgspec.Struct):
    """A run's state as a launch begins, or after a step. No layout changes it."""

    run: str
    """Empty for the first that the script trains, which decides when it stops. Else its folder."""
    step: int
    updates: int
    """The launch's steps so far that were not skipped."""
    state: dict[str, Hashes]
    """By kind, such as "gradients", and then by name."""
    ranks: int
    folder: str
    """The run's real one."""
    is_exact: bool
    """False if the optimizer's options trade the same bits for speed."""
    is_saved: bool = False
    """Set on a launch's last, which has no `state`."""


class Trial(msgspec.Struct):
    scratch: str
    """The folder that takes all that the script saves. A later launch may resume from it."""
    steps: int
    """How many this launch takes, besides skipped ones."""
    began: float
    """When the check did, by the clock of the scratch folder's file system."""
    observations: str
    """A file that gets a line for each Observation."""
    multiple: str
    """A file that gets `UnfitRanksError.multiple`, if the launch's ranks do not fit the mesh."""
    created: str
    """A file that lists what the script has made outside `scratch`. See core.write_guard."""

    def add(self, observation: Observation) -> None:
        with Path(self.observations).open("ab") as file:
            file.write(msgspec.json.encode(observation) + b"\n")

    def real(self, path: Path) -> Path:
        """Undoes `for_writing`."""
        is_diverted = path.is_relative_to(self.scratch)
        return Path("/", path.relative_to(self.scratch)) if is_diverted else path

    def note_multiple(self, ranks: int) -> None:
        with contextlib.suppress(OSError), Path(self.multiple).open("a", encoding="ascii") as file:
            file.write(f"{ranks}\n")


def current_trial() -> Trial | None:
    """None unless `hpcshard check` has started this process."""
    if not (path := os.environ.get(VARIABLE)):
        return None
    if (trial := read_record(Path(path), Trial)) is None:
        raise HpcshardError(
            f"{socket.gethostname()} cannot read {path}. Give `hpcshard check` a --scratch that "
            f"all nodes share, or outside it, unset {VARIABLE}"
        )
    return trial


def for_writing(path: Path) -> Path:
    """`path` or, under `hpcshard check`, what stands in for it."""
    if (trial := current_trial()) is None:
        return path
    real = Path(os.path.abspath(path))  # noqa: PTH100 (Nodes may resolve links differently.)
    return real if real.is_relative_to(trial.scratch) else Path(trial.scratch, *real.parts[1:])


def for_reading(path: Path) -> Path:
    """As `for_writing`, if the check has written there."""
    diverted = for_writing(path)
    if diverted is path or not diverted.exists():
        return path
    is_parent = diverted.is_dir() and all(inner.is_dir() for inner in diverted.iterdir())
    return path if is_parent else diverted
