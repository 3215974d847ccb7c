"""Checkpoints as folders: finding, committing and removing them. One rank does this. No MPI.

Only names that hpcshard gives are ever removed, one by one, so other files are safe anywhere.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from hpcshard.checkpoint.files import DamageError, explained, make_folder, names_in, sync_folder
from hpcshard.checkpoint.index import (
    INDEX_NAME,
    OPTIMIZER_NAME,
    PART_NAME,
    SUFFIX,
    Index,
    file_name,
    optimizer_folder,
    optimizers_in,
    read_index,
)
from hpcshard.checkpoint.lease import claims_in
from hpcshard.core.errors import HpcshardError

SAVED_NAME = "hpcshard-has-saved"
"""An empty file. It tells a run that lost its checkpoints from one killed before its first."""

_OWN_FILE = re.compile(
    rf"(hpcshard-index{SUFFIX}\.json|{PART_NAME}-[0-9]{{5,}}{SUFFIX}\.h5)(\.partial)?"
    rf"|{optimizer_folder(OPTIMIZER_NAME, SUFFIX)}"
)
STEP_NAME = r"step-([0-9]{8}|[1-9][0-9]{8,17})"
_STEP_LINE = re.compile(rf"/{STEP_NAME}(?=/)")
_PENDING_INDEX = re.compile(r"hpcshard-index\.[0-9a-f]{8}\.json")
_SET_ASIDE = re.compile(rf"{STEP_NAME}\.damaged(-[0-9]+)?")


@dataclass(frozen=True)
class Destination:
    """Where a save writes, and the one rename that commits it.

    A new checkpoint is written to a hidden folder, which is renamed. In a folder that exists, the
    files get a suffix, and the index is renamed: no portable call swaps two folders. A further
    optimizer's checkpoint lies `within` the folder of another, whose rename commits both.
    """

    path: Path
    id: str
    in_place: bool
    within: Path | None = None

    @classmethod
    def prepare(cls, path: Path, *, is_clean: bool = False) -> "Destination":
        """`is_clean` says that no killed save has left anything beside `path`."""
        with explained("save to", path):
            destination = cls(path, secrets.token_hex(16), path.exists())
            make_folder(path if destination.in_place else path.parent)
            if not destination.in_place:
                if not is_clean:
                    remove_leftovers(path.parent, re.escape(path.name))
                destination.folder.mkdir()
            elif claims_in(path) or checkpoints_in(path):
                raise HpcshardError(f"{path} is a run folder. Save to a folder of its own")
            else:
                remove_strays(path)
        return destination

    def for_optimizer(self, name: str) -> "Destination":
        path = self.path / optimizer_folder(name, self.suffix)
        inner = Destination(path, secrets.token_hex(16), False, self.folder)
        with explained("save to", path):
            inner.folder.mkdir()
        return inner

    @property
    def suffix(self) -> str:
        return f".{self.id[:8]}" if self.in_place else ""

    @property
    def folder(self) -> Path:
        if self.within:
            return self.within / self.path.name
        return self.path if self.in_place else _hidden(self.path, "saving", self.id[:8])

    @property
    def index_path(self) -> Path:
        return self.folder / f"hpcshard-index{self.suffix}.json"

    def missing(self, index: Index) -> list[str]:
        """The files still to come. Each takes its name only once it is complete and on disk."""
        with explained("list", self.folder):
            return sorted(_files_of(index) - set(names_in(self.folder)))

    def commit(self, index: Index, confirm: Callable[[], None]) -> None:
        """Sync and rename. `confirm` may refuse in between: a sync can stall for minutes."""
        with explained("commit", self.path):
            for name in self.missing(index):
                if not (self.folder / name).exists():  # An NFS client's listing can lag.
                    raise HpcshardError(
                        f"rank 0 cannot see {self.folder / name}, which another rank wrote. "
                        "Save to a file system that all ranks share"
                    )
            sync_folder(self.folder)
            confirm()
            if self.in_place:
                self.index_path.replace(self.path / INDEX_NAME)
                sync_folder(self.path)
                with contextlib.suppress(OSError, HpcshardError):
                    remove_strays(self.path)
            elif not self.within:
                self.folder.rename(self.path)
                sync_folder(self.path.parent)

    def discard(self) -> None:
        """Remove what a failed save wrote, unless it failed only after its rename."""
        with contextlib.suppress(OSError, HpcshardError):
            if not self.in_place:
                _remove(self.folder)
            elif not self._is_committed():
                _remove_files(self.path, lambda name: self.suffix in name)

    def _is_committed(self) -> bool:
        """Raises if it cannot tell, since the files may then be the checkpoint."""
        names = names_in(self.path)
        if self.index_path.name in names or INDEX_NAME not in names:
            return False
        return read_index(self.path).id == self.id


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08d}"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    found = {}
    for name in names_in(run):
        if (match := re.fullmatch(STEP_NAME, name)) and _counts_as_checkpoint(run / name):
            found[int(match[1])] = run / name
    return dict(sorted(found.items()))


def set_aside_in(run: Path) -> list[str]:
    return list(filter(_SET_ASIDE.fullmatch, names_in(run)))


def is_own_name(name: str) -> bool:
    return bool(_OWN_FILE.fullmatch(name))


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, sound or not."""
    return any(map(is_own_name, names_in(folder)))


def checkpoints_at(path: Path) -> list[Path]:
    """The checkpoints of a run folder, oldest first, or else the one that `path` is."""
    with explained("read", path):
        if not path.is_dir():
            state = "is a file" if path.exists() else "does not exist"
            raise HpcshardError(f"{path} {state}. Give the folder of a checkpoint or of a run")
        found = [path] if is_checkpoint(path) else list(checkpoints_in(path).values())
    if not found:
        raise HpcshardError(f"{path} holds no checkpoint: no {INDEX_NAME}, and no step-* folder")
    return found


def set_aside(checkpoint: Path) -> Path:
    names = (f"{checkpoint.name}.damaged{f'-{n}' if n > 1 else ''}" for n in count(1))
    with explained("set aside", checkpoint):
        free = next(path for path in map(checkpoint.with_name, names) if not path.exists())
        return checkpoint.rename(free)


class Pruner:
    """Removes a run's old checkpoints. It looks into each folder once, however many are kept."""

    def __init__(self, run: Path, keep: int, keep_every: int | None) -> None:
        self._run, self._keep, self._keep_every = run, keep, keep_every
        self._known: set[int] = set()

    def prune(self, saved: int, skipped: int, trusted: int | None = None) -> None:
        """Step `saved` must be committed, and is the first of the `keep`.

        If its last steps were `skipped`, the update before them may be the cause. So one
        checkpoint from before that update stays too, or else the oldest. So does the newest
        that is no later than step `trusted`.
        """
        present = set(map(int, _STEP_LINE.findall("/".join(["", *os.listdir(self._run), ""]))))  # noqa: PTH208
        new = present - self._known
        self._known &= present
        self._known.update(s for s in new if _counts_as_checkpoint(step_folder(self._run, s)))
        older = sorted((step for step in self._known if step < saved), reverse=True)
        sound = next((step for step in older if step < saved - skipped), min(older, default=None))
        spared = [sound] if skipped else []
        if trusted is not None and trusted < saved:
            spared.append(next((step for step in older if step <= trusted), None))
        for step in older[self._keep - 1 :]:
            if (self._keep_every and step % self._keep_every == 0) or step in spared:
                continue
            if not (path := step_folder(self._run, step)).is_symlink():
                _retire(path, path)


def remove_leftovers(parent: Path, name_pattern: str) -> None:
    """Remove the hidden folders of killed saves and prunings."""
    leftover = re.compile(rf"\.({name_pattern})\.(saving|pruning)-[0-9a-f]{{8}}")
    for match in filter(None, map(leftover.fullmatch, names_in(parent))):
        path = parent / match[0]
        if path.is_dir() and not path.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # Its job had only stalled.
                _retire(path, parent / match[1])


def remove_strays(checkpoint: Path) -> None:
    """Remove the files of a replaced checkpoint, or of a killed attempt to replace this one.

    An attempt that only stalled loses its index first, so that it cannot commit meanwhile.
    """
    names = set(names_in(checkpoint))
    _remove_files(checkpoint, lambda name: bool(_PENDING_INDEX.fullmatch(name)))
    with contextlib.suppress(DamageError):
        index = read_index(checkpoint)
        inner = (path.name for path in optimizers_in(checkpoint, index).values())
        needed = {INDEX_NAME, *_files_of(index), *inner}
        if needed <= names:
            _remove_files(checkpoint, (names - needed).__contains__)


def _counts_as_checkpoint(path: Path) -> bool:
    """An emptied folder counts, as damaged. One with only others' files does not."""
    try:
        inside = names_in(path)
    except NotADirectoryError:
        return False
    except FileNotFoundError:  # A live run has just pruned it, or its disk is not mounted.
        return path.is_symlink()
    return not inside or any(map(is_own_name, inside))


def _files_of(index: Index) -> set[str]:
    return {file_name(part, number, index.suffix) for part, number in index.files()}


def _hidden(path: Path, purpose: str, tag: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{tag}")


def _retire(folder: Path, checkpoint: Path) -> None:
    """Remove a folder. Renamed first, a half-removed one can be neither loaded nor committed."""
    if all(map(is_own_name, names_in(folder))):
        folder = folder.rename(_hidden(checkpoint, "pruning", secrets.token_hex(4)))
    _remove(folder)


def _remove(folder: Path) -> None:
    _remove_files(folder, lambda _: True)
    with contextlib.suppress(OSError):  # It stays if someone else's files are in it.
        folder.rmdir()


def _remove_files(folder: Path, condition: Callable[[str], bool]) -> None:
    for name in names_in(folder):
        if not (is_own_name(name) and condition(name)):
            continue
        path = folder / name
        if name.startswith(optimizer_folder("", "")) and not path.is_symlink():
            _remove(path)
        else:
            path.unlink(missing_ok=True)
