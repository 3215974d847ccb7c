"""Under `hpcshard check`, keeps the script's own code from changing or leaving real checkpoints.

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
from hpcshard.core.trial import VARIABLE, Trial, current_trial, for_reading, for_writing

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy", ".h5", ".pkl")
_SIGNS_OF_OURS = ("hpcshard-index.json", "hpcshard-has-saved", "launches/1.json")
_PATHS_OF = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}
"""By audit event, how many of its first arguments are paths."""
_NEW, _RUN = b"n", b"r"


class WriteGuard:
    """An audit hook, which lasts as long as the process."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._has_seen_torch = trial, False
        self._watch_torch()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import":
            self._watch_torch()
        elif event == "os.mkdir" and arguments[2] == -1:
            self._note_if_new(Path(os.fsdecode(arguments[0])))
        elif event in _PATHS_OF and _is_change(event, arguments):
            for path in arguments[: _PATHS_OF[event]]:
                if not isinstance(path, int):
                    self._allow(Path(os.fsdecode(path)))

    def _allow(self, path: Path) -> None:
        if self._is_real_checkpoint(path):
            raise HpcshardError(
                f"the script would change {path}, which a check must leave as it is. Run the "
                f"check with other paths, or skip this while {VARIABLE} is set"
            )
        if path.name.endswith(_SUFFIXES):
            self._note_if_new(path)

    def _note_if_new(self, path: Path) -> None:
        if not os.path.lexists(path):
            _note(self._trial, _NEW, path)

    def _is_real_checkpoint(self, path: Path) -> bool:
        """Whether it is, holds or lies in a checkpoint or run folder from before the check."""
        real = Path(os.path.realpath(path))
        if real.is_relative_to(Path(self._trial.scratch).parent) or "__pycache__" in real.parts:
            return False
        with contextlib.suppress(OSError):
            return any(map(_is_ours, real.parents)) or any(
                file.name.endswith(_SUFFIXES) and file.stat().st_mtime < self._trial.began
                for file in (real.rglob("*") if real.is_dir() else [path, real])
            )
        return False

    def _watch_torch(self) -> None:
        """`torch.save` opens its file where Python does not see it, so it has to be wrapped."""
        torch = vars(sys.modules["torch"]) if "torch" in sys.modules else {}
        if "save" in torch and "load" in torch and not self._has_seen_torch:
            self._has_seen_torch = True
            torch["save"] = _with_path(torch["save"], 1, self._saved_to)
            torch["load"] = _with_path(torch["load"], 0, for_reading)

    def _saved_to(self, path: Path) -> Path:
        if not self._is_real_checkpoint(path):
            self._note_if_new(path)
            return path
        (diverted := for_writing(path)).parent.mkdir(parents=True, exist_ok=True)
        return diverted


def guard_checkpoints() -> None:
    if trial := current_trial():
        sys.addaudithook(WriteGuard(trial))


def make_run_folder(path: Path, trial: Trial) -> None:
    """A script may count on its Run to make the folder, for files of its own."""
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    _note(trial, _RUN, path)


def remove_created(listing: Path, began: float) -> None:
    """Remove the checkpoint files in a Trial's `created`, and the run folders that are new."""
    entries = [(it[:1], Path(os.fsdecode(it[1:]))) for it in listing.read_bytes().split(b"\0")]
    listing.write_bytes(b"")
    runs = [path for kind, path in entries if kind == _RUN]
    for path in reversed([path for kind, path in entries if kind == _NEW]):
        is_run = path in runs and not _is_ours(path)  # A real job may have started there.
        if is_run or not path.is_dir() or any(path in run.parents for run in runs):
            for inner in [*sorted(path.rglob("*") if is_run else (), reverse=True), path]:
                with contextlib.suppress(OSError):
                    if inner.is_dir() and not inner.is_symlink():
                        inner.rmdir()
                    elif inner.lstat().st_mtime >= began:  # Or an older file was moved there.
                        inner.unlink()


def _note(trial: Trial, kind: bytes, path: Path) -> None:
    with Path(trial.created).open("ab") as file:
        file.write(kind + os.fsencode(os.path.realpath(path)) + b"\0")


def _is_change(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open":
        return bool(arguments[2] & os.O_ACCMODE)
    return event != "os.remove" or arguments[1] == -1  # Or it is within an rmtree, which passed.


def _is_ours(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in _SIGNS_OF_OURS)


def _with_path(
    function: Callable[..., Any], place: int, change: Callable[[Path], Path]
) -> Callable[..., Any]:
    """`function`, with `change` made to its argument `f`, which may be given in that `place`."""

    def changed(file: Any) -> Any:
        return change(Path(file)) if isinstance(file, str | os.PathLike) else file

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        options |= {"f": changed(options["f"])} if "f" in options else {}
        return function(*(changed(a) if at == place else a for at, a in enumerate(args)), **options)

    return wrapped
