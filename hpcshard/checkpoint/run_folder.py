"""The checkpoints of a run: claim the folder, resume from the newest good one, save and prune."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcshard.checkpoint import folders
from hpcshard.checkpoint.background import BackgroundSave
from hpcshard.checkpoint.claim import Claim
from hpcshard.checkpoint.files import DamageError, UnreadableError, explained, make_folder
from hpcshard.checkpoint.index import Index
from hpcshard.checkpoint.loading import load_checkpoint, on_first_rank
from hpcshard.checkpoint.saving import Save, Saver
from hpcshard.core.errors import HpcshardError, log
from hpcshard.sharding.engine import Engine

SAVED_NAME = "hpcshard-has-saved"
"""An empty file. It tells a run that lost its checkpoints from one killed before its first."""

_LAST_CHANCE_SECONDS = 2.0


class RunFolder:
    """Every method but `abandon` is collective. `path` must be the same on all ranks."""

    def __init__(
        self,
        path: Path,
        engine: Engine,
        *,
        keep: int,
        keep_every: int | None,
        asynchronous: bool,
        sampler: Mapping[str, int] | None,
    ) -> None:
        self._path, self._engine, self._sampler = path, engine, sampler
        self._keep, self._keep_every, self._asynchronous = keep, keep_every, asynchronous
        self._world = engine.comms.world
        self._claim: Claim | None = None
        self._saver: Saver | None = None
        self._pending: BackgroundSave | None = None
        self._committed_step: int | None = None
        self._started_at = 0.0
        self.saved_step: int | None = None
        """The newest step saved, being saved or resumed from."""
        self.save_seconds: float | None = None
        """How long this rank's latest save took. Rank 0's includes the commit."""

    def open(self) -> dict[str, Any] | None:
        """Returns the `extra` of the checkpoint resumed from, or None for a fresh run."""
        try:
            extra = self._resume(on_first_rank(self._world, self._take_over))
            self._saver = Saver(self._engine, self._sampler, snapshots=self._asynchronous)
        except BaseException:
            self.abandon()
            raise
        return extra

    def save(self, extra: Mapping[str, Any], *, wait: bool = False) -> None:
        """Waits for the save before it, so that saves never pile up."""
        assert self._saver is not None, "the run folder is not open"
        self._finish_pending()
        self._started_at, step = time.monotonic(), self._engine.steps_taken
        with self._world.failing_together():
            self._confirm_claim()
        in_background = self._asynchronous and not wait
        path = folders.step_folder(self._path, step)
        save = self._saver.capture(path, extra, snapshot=in_background)
        if in_background:
            self._pending = BackgroundSave(save, self._commit, self._world)
        else:
            save.complete(self._world, self._commit)
            self._committed_step, self.save_seconds = step, time.monotonic() - self._started_at
        self.saved_step = step

    def poll(self) -> None:
        """Raises a background save's failure, or the loss of the claim."""
        if self._pending and self._pending.is_over():
            self._finish_pending()
        with self._world.failing_together():
            if self._claim and self._claim.is_lost:
                self._claim.confirm()

    def close(self) -> None:
        try:
            self._finish_pending()
        finally:
            self.abandon()
        self._world.barrier()  # No rank returns while the folder is still claimed.

    def abandon(self) -> None:
        pending, self._pending, self._saver = self._pending, None, None
        if pending:
            pending.give_up_after(_LAST_CHANCE_SECONDS)
        if self._claim:
            self._claim.release()

    def _take_over(self) -> list[Path]:
        """Claim and clean the folder, and list its checkpoints, newest first."""
        run = self._path
        with explained("use the run folder", run):
            make_folder(run)
            if folders.is_checkpoint(run):
                raise HpcshardError(
                    f"{run} is a single checkpoint, not a run folder. To go on from it, call "
                    "hpcshard.load first, and give Run a new folder"
                )
            self._claim = Claim(run)
            folders.remove_leftovers(run, folders.STEP_NAME)
            checkpoints = list(reversed(folders.checkpoints_in(run).values()))
            if not checkpoints:
                _require_never_saved(run)
        return checkpoints

    def _resume(self, checkpoints: list[Path]) -> dict[str, Any] | None:
        damaged: dict[Path, DamageError] = {}
        for path in checkpoints:
            try:
                index, extra = load_checkpoint(path, self._engine, self._sampler)
            except DamageError as error:
                damaged[path] = error
                if sum(isinstance(each, UnreadableError) for each in damaged.values()) > 1:
                    raise HpcshardError(
                        f"{error}, and a newer checkpoint cannot be read either, so the file "
                        "system is failing. Start the job again once it has recovered"
                    ) from None
                continue
            if path != (proper := folders.step_folder(self._path, index.step)):
                raise HpcshardError(
                    f"{path} holds step {index.step}. Rename it to {proper.name}, or move it out "
                    "of the run folder"
                )
            with self._world.failing_together():
                if self._claim:
                    self._tidy_up(path, index, damaged)
            if not isinstance(extra, dict | None):
                raise HpcshardError(f"the `extra` of {path} must be a dict for a run to resume")
            self.saved_step = self._committed_step = index.step
            return extra or {}
        if damaged:  # They stay where they are, so that a relaunch stops here too.
            raise _nothing_good(self._path, list(map(str, damaged.values())))
        return None

    def _tidy_up(self, resumed: Path, index: Index, damaged: dict[Path, DamageError]) -> None:
        self._confirm_claim()
        for path, problem in damaged.items():
            self._world.warn(
                f"WARNING: {problem}. It is set aside as {folders.set_aside(path).name}, and the "
                f"run falls back to step {index.step}"
            )
        _note_saved(self._path)
        if not resumed.is_symlink():
            with explained("clean", resumed):
                folders.remove_strays(resumed)

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            step, self.saved_step = self.saved_step, self._committed_step
            pending.finish()
            self.saved_step = self._committed_step = step
            self.save_seconds = pending.ended_at - self._started_at

    def _commit(self, save: Save) -> None:
        """Runs in the background too, so it uses no MPI."""
        if save.index:
            self._confirm_claim()
            save.commit(self._confirm_claim)
            self._confirm_claim()
            _note_saved(self._path)
            try:
                folders.prune(self._path, save.index.step, self._keep, self._keep_every)
            except OSError as error:
                log.warning("hpcshard: cannot remove an old checkpoint: %s", error)

    def _confirm_claim(self) -> None:
        if self._claim:
            self._claim.confirm()


def _note_saved(run: Path) -> None:
    with contextlib.suppress(OSError):  # The checkpoint is sound without it.
        (run / SAVED_NAME).touch()


def _require_never_saved(run: Path) -> None:
    if aside := folders.set_aside_in(run):
        raise _nothing_good(run, [f"{name} was set aside earlier" for name in aside])
    if (run / SAVED_NAME).exists():
        raise HpcshardError(
            f"the run in {run} has saved before, but all its checkpoints are gone. Restore one "
            "from a backup or, to start again from step 0 and drop the metrics, remove "
            f"{run / SAVED_NAME}"
        )


def _nothing_good(run: Path, problems: list[str]) -> DamageError:
    return DamageError(
        f"no checkpoint in {run} can be loaded. Restore one from a backup or, to start again from "
        "step 0, use another folder.\n  " + "\n  ".join(problems[:8])
    )
