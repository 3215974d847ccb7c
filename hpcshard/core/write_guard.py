"""Under `hpcshard check`, keeps the script's own code from destroying real checkpoints.

Python reports each operation on a file before it happens. It can be refused, but not diverted.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcshard.core.errors import HpcshardError
from hpcshard.core.trial import VARIABLE, Trial, current_trial, for_writing

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy", ".h5", ".pkl")
_SIGNS_OF_OURS = ("hpcshard-index.json", "hpcshard-has-saved")
_PATHS_OF = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}
"""By audit event, how many of its first arguments are paths."""


def guard_checkpoints() -> None:
    """From now on, this process raises where it would change one."""
    trial = current_trial()
    assert trial is not None

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_OF or (event == "open" and not arguments[2] & os.O_ACCMODE):
            return
        if event == "os.remove" and arguments[1] != -1:  # Within an rmtree, which has passed.
            return
        for path in arguments[: _PATHS_OF[event]]:
            if not isinstance(path, int) and _is_real_checkpoint(Path(os.fsdecode(path)), trial):
                raise HpcshardError(
                    f"the script would change {os.fsdecode(path)}, which a check must leave as it "
                    f"is. Run the check with other paths, or skip this while {VARIABLE} is set"
                )

    sys.addaudithook(refuse)


def diverting(save: Callable[..., None], trial: Trial) -> Callable[..., None]:
    """For `torch.save`, which opens its file where Python does not see it."""

    @functools.wraps(save)
    def diverted(obj: object, f: Any, *args: Any, **options: Any) -> None:
        if isinstance(f, str | os.PathLike) and (
            _is_real_checkpoint(Path(f), trial) or not Path(f).parent.exists()
        ):
            (f := for_writing(Path(f))).parent.mkdir(parents=True, exist_ok=True)
        save(obj, f, *args, **options)

    return diverted


def _is_real_checkpoint(path: Path, trial: Trial) -> bool:
    """Whether it is, holds or lies in a checkpoint or run folder from before the check."""
    path = Path(os.path.realpath(path))
    if path.is_relative_to(Path(trial.scratch).parent) or "__pycache__" in path.parts:
        return False
    with contextlib.suppress(OSError):
        if any((folder / sign).exists() for folder in path.parents for sign in _SIGNS_OF_OURS):
            return True
        return any(
            file.name.endswith(_SUFFIXES) and file.lstat().st_mtime < trial.began
            for file in (path.rglob("*") if path.is_dir() else [path])
        )
    return False
