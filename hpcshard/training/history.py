"""Takes a run back to an earlier checkpoint, in its own folder or in a new one. No MPI."""

import itertools
import os
import secrets
import shutil
from pathlib import Path

from hpcshard.checkpoint.files import explained, make_folder, names_in, sync_folder
from hpcshard.checkpoint.folders import SAVED_NAME, checkpoints_at, checkpoints_in, step_folder
from hpcshard.checkpoint.index import file_name, optimizers_in, read_index
from hpcshard.checkpoint.lease import RunLease
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.training.metrics import FILE_NAME, MetricsFile
from hpcshard.training.status import LAUNCHES, end_records_at


def roll_back(run: Path, step: int) -> Path:
    """Returns a folder inside `run` that has all that came later, and is a run itself."""
    _checkpoint_of(run, step)
    lease = RunLease(run)
    try:
        _checkpoint_of(run, step)  # A job that was just ending may have pruned it.
        with explained("roll back", run):
            aside = set_aside_after(run, step)
            _end_at(run, step, f"rolled back to step {step}")
    finally:
        lease.release()
    return aside


def set_aside_after(run: Path, step: int) -> Path:
    """Move later checkpoints into a new folder inside `run`, with a copy of its records."""
    names = (run / f"rolled-back-{number}" for number in itertools.count(1))
    (aside := next(path for path in names if not path.exists())).mkdir()
    _copy_records(run, aside)
    for saved, path in reversed(checkpoints_in(run).items()):
        if saved > step and path.is_symlink():  # A relative one would break if it moved.
            (aside / path.name).symlink_to(path.resolve())
            path.unlink()
        elif saved > step:
            path.rename(aside / path.name)
    sync_folder(aside)
    sync_folder(run)
    return aside


def fork(run: Path, new: Path, step: int | None) -> int:
    """Make `new` a run that stands at that step, or at the newest saved. Returns the step."""
    step, checkpoint = _checkpoint_of(run, step)
    with explained("fork into", new):
        if new.exists() and (not new.is_dir() or names_in(new)):
            raise HpcshardError(f"{new} exists. Name a new or empty folder")
        make_folder(new.parent)
        (draft := new.with_name(f".{new.name}.forking-{secrets.token_hex(4)}")).mkdir()
        try:
            _link_tree(checkpoint, draft / checkpoint.name)
            if not checkpoint.exists():
                raise HpcshardError(f"the run has just removed {checkpoint}. Fork a newer step")
            _require_whole(draft / checkpoint.name, checkpoint)
            (draft / SAVED_NAME).touch()
            _copy_records(run, draft)
            _end_at(draft, step, f"forked from {run}")
            sync_folder(draft)
            draft.rename(new)
            sync_folder(new.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return step


def _checkpoint_of(run: Path, step: int | None) -> tuple[int, Path]:
    checkpoints_at(run)  # It explains a path that has none.
    if not (found := checkpoints_in(run)):
        raise HpcshardError(f"{run} is a single checkpoint. Give the folder of its run")
    step = max(found) if step is None else step
    if step not in found:
        nearest = sorted(sorted(found, key=lambda saved: abs(saved - step))[:8])
        raise HpcshardError(f"{run} has no checkpoint of step {step}, but of {listed(nearest)}")
    _require_whole(found[step], found[step])
    return step, found[step]


def _require_whole(folder: Path, checkpoint: Path) -> None:
    """Raise unless `folder` has all the files that its index lists. It reads none of them."""
    index = read_index(folder)
    for name in (file_name(*file, index.suffix) for file in index.files()):
        if not (folder / name).is_file():
            raise HpcshardError(f"{checkpoint} lacks {name}. Choose another step")
    for inner in optimizers_in(folder, index).values():
        _require_whole(inner, checkpoint / inner.name)


def _link_tree(source: Path, target: Path) -> None:
    """A checkpoint's files never change, so two runs can share them."""
    target.mkdir()
    for path in source.iterdir():
        if path.is_dir():
            _link_tree(path, target / path.name)
            continue
        try:
            os.link(path, target / path.name)
        except OSError:  # Another file system, or one without links.
            with shutil.copyfile(path, target / path.name).open("r+b") as copy:
                os.fsync(copy.fileno())
    sync_folder(target)


def _copy_records(run: Path, target: Path) -> None:
    if (run / FILE_NAME).is_file():
        shutil.copyfile(run / FILE_NAME, target / FILE_NAME)
    (target / LAUNCHES).mkdir()
    for path in (run / LAUNCHES).glob("*.json"):
        shutil.copyfile(path, target / LAUNCHES / path.name)


def _end_at(run: Path, step: int, reason: str) -> None:
    MetricsFile(run, step).close()
    audits = (read_index(step_folder(run, step)).run or {}).get("audits", {})
    end_records_at(run, step, reason, audits.get("passed"))
