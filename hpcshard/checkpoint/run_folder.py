"""The checkpoints of a run: lease the folder, resume from the newest good one, save and prune."""

import contextlib
import functools
import operator
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcshard.checkpoint import folders
from hpcshard.checkpoint.files import DamageError, UnreadableError, explained, make_folder
from hpcshard.checkpoint.folders import SAVED_NAME
from hpcshard.checkpoint.index import Index, optimizers_in, read_index
from hpcshard.checkpoint.lease import NO_JOB, BatchJob, RunLease, require_shared
from hpcshard.checkpoint.loading import load_checkpoint, on_first_rank, shared_arrays
from hpcshard.checkpoint.reader import Reader
from hpcshard.checkpoint.saving import Save, Saver
from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.values import array_keys, decode
from hpcshard.sharding.engine import Engine

_LAST_CHANCE_SECONDS = 2.0
_FIRST_LOOK_SECONDS, _SLOWEST_LOOK_SECONDS = 0.005, 1.0
FLAG_BITS = 4
"""How many of the low bits `RunFolder.flags` uses."""
_RUNNING, _WRITING, _FAILED, _LEASE_LOST = (1 << bit for bit in range(FLAG_BITS))


class RunFolder:
    """A run's checkpoints in `path`. Every method but `flags` and `abandon` is collective."""

    def __init__(
        self,
        path: Path,
        engine: Engine,
        *,
        keep: int,
        keep_every: int | None,
        asynchronous: bool,
        sampler: Mapping[str, int] | None,
        job: BatchJob = NO_JOB,
    ) -> None:
        self._path, self._engine, self._sampler, self._job = path, engine, sampler, job
        self._pruner, self._asynchronous = folders.Pruner(path, keep, keep_every), asynchronous
        self._world = engine.comms.world
        self._lease: RunLease | None = None
        self._saver: Saver | None = None
        self._others: dict[str, Saver] = {}
        self._saved_optimizers: dict[str, Path] = {}
        """The further optimizers' folders in the checkpoint resumed from, until they are loaded."""
        self._run_state: dict[str, Any] = {}
        self._pending: BackgroundSave | None = None
        self.token = ""
        """That of the claim on the folder, once it is open."""
        self.resumed_step: int | None = None
        self.committed_step: int | None = None
        self.trusted_step: int | None = None
        """That of the last clean audit, if the run has audits. One checkpoint up to it is kept."""
        self._trusted_at_save: int | None = None
        self._started_at, self._outages = 0.0, 0
        self.saved_step: int | None = None
        """The newest step saved, being saved or resumed from."""
        self.save_seconds: float | None = None
        """How long this rank's latest save took. Rank 0's includes the commit."""

    def open(self) -> dict[str, Any] | None:
        """Returns the `extra` of the checkpoint resumed from, or None for a fresh run."""
        try:
            checkpoints = on_first_rank(self._world, self._take_over)
            claim, self.token = self._world.broadcast(self._lease.proof if self._lease else None)
            with self._world.failing_together():
                require_shared(claim, self.token)
            extra = self._resume(checkpoints)
            self._saver = Saver(self._engine, self._sampler, snapshots=self._asynchronous)
        except BaseException:
            self.abandon()
            raise
        return extra

    def take_run_state(self) -> dict[str, Any]:
        """The `run` of the checkpoint resumed from. It may be large, so it is not kept."""
        state, self._run_state = self._run_state, {}
        return state

    def add_optimizer(self, name: str, engine: Engine) -> bool:
        """Save a further one from now on. Returns whether it was restored."""
        engine.mark_start()
        if saved := self._saved_optimizers.get(name):
            load_checkpoint(saved, engine)
            del self._saved_optimizers[name]
        self._others[name] = Saver(engine, snapshots=self._asynchronous)
        return saved is not None

    def unclaimed_optimizers(self) -> list[str]:
        return list(self._saved_optimizers)

    def save(self, extra: Mapping[str, Any], run: object = None, *, wait: bool = False) -> None:
        """Waits for the save before it, so that saves never pile up, and for an outage."""
        self.finish_pending()
        while True:
            self.confirm_lease()
            try:
                return self._save(extra, run, wait=wait)
            except HpcshardError as error:
                if not self._was_outage(error):
                    raise

    def flags(self) -> int:
        """The state of this rank's background save and lease, as bits."""
        is_lost = self._lease is not None and self._lease.is_lost
        return (self._pending.flags() if self._pending else 0) | _LEASE_LOST * is_lost

    def poll(self, flags: int | None = None) -> None:
        """Raises a background save's failure, or the loss of the lease.

        Given all ranks' `flags()`, ORed, it communicates only if there is something to act on.
        """
        if flags is None:
            flags = functools.reduce(operator.or_, self._world.allgather(self.flags()))
        if self._pending and self._pending.is_over(flags):
            self.finish_pending()
        if flags & _LEASE_LOST:
            self.confirm_lease()

    def confirm_lease(self) -> None:
        with self._world.failing_together():
            self._confirm_lease()

    def finish_pending(self) -> None:
        """Wait for the commit of a background save, if one is under way."""
        pending, self._pending = self._pending, None
        if pending:
            step, self.saved_step = self.saved_step, self.committed_step
            try:
                pending.finish()
            except HpcshardError as error:
                if self._was_outage(error):
                    return
                raise
            self.saved_step = self.committed_step = step
            self.save_seconds = pending.ended_at - self._started_at

    def close(self) -> None:
        try:
            self.finish_pending()
        finally:
            self.abandon()
        self._world.barrier()  # No rank returns while the folder is still leased.

    def abandon(self) -> None:
        pending, self._pending, self._saver = self._pending, None, None
        self._others, self._saved_optimizers = {}, {}
        if pending:
            pending.give_up_after(_LAST_CHANCE_SECONDS)
        if self._lease:
            self._lease.release()

    def _take_over(self) -> list[Path]:
        """Take the lease, clean the folder, and list its checkpoints, newest first."""
        run = self._path
        with explained("use the run folder", run):
            make_folder(run)
            if folders.is_checkpoint(run):
                raise HpcshardError(
                    f"{run} is a single checkpoint, not a run folder. To go on from it, call "
                    "hpcshard.load first, and give Run a new folder"
                )
            self._lease = RunLease(run, self._job)
            folders.remove_leftovers(run, folders.STEP_NAME)
            checkpoints = list(reversed(folders.checkpoints_in(run).values()))
            if not checkpoints:
                _require_never_saved(run)
        return checkpoints

    def _resume(self, checkpoints: list[Path]) -> dict[str, Any] | None:
        damaged: dict[Path, DamageError] = {}
        self.resumed_step = None
        for path in checkpoints:
            try:
                index, extra = load_checkpoint(path, self._engine, self._sampler)
                run = read_run_state(path, index, self._engine)
                inner = optimizers_in(path, index)
                for folder in inner.values():  # Now, while an older checkpoint can stand in.
                    self._verify(folder)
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
                if self._lease:
                    self._tidy_up(path, index, damaged)
            if not isinstance(extra, dict | None):
                raise HpcshardError(f"the `extra` of {path} must be a dict for a run to resume")
            self.saved_step = self.committed_step = self.resumed_step = index.step
            self._saved_optimizers, self._run_state = inner, run or {}
            return extra or {}
        if damaged:  # They stay where they are, so that a relaunch stops here too.
            raise _nothing_good(self._path, list(map(str, damaged.values())))
        return None

    def _verify(self, checkpoint: Path) -> None:
        world = self._world
        index = on_first_rank(world, lambda: read_index(checkpoint))
        with world.failing_together(), contextlib.closing(Reader(checkpoint, index)) as reader:
            for file in list(index.files())[world.rank :: world.size]:
                reader.verify(*file)

    def _tidy_up(self, resumed: Path, index: Index, damaged: dict[Path, DamageError]) -> None:
        self._confirm_lease()
        for path, problem in damaged.items():
            self._world.warn(
                f"WARNING: {problem}. It is set aside as {folders.set_aside(path).name}, and the "
                f"run falls back to step {index.step}"
            )
        _note_saved(self._path)
        if not resumed.is_symlink():
            with explained("clean", resumed):
                folders.remove_strays(resumed)

    def _save(self, extra: Mapping[str, Any], run: object, *, wait: bool) -> None:
        assert self._saver is not None, "the run folder is not open"
        self._started_at, step = time.monotonic(), self._engine.steps_taken
        self._outages = self._lease.outages if self._lease else 0
        self._trusted_at_save = self.trusted_step  # This save records no later audit.
        in_background = self._asynchronous and not wait
        path = folders.step_folder(self._path, step)
        save = self._saver.capture(
            path,
            extra,
            snapshot=in_background,
            is_clean=not self._outages,
            run=run,
            others=self._others,
        )
        if in_background:
            self._pending = BackgroundSave(save, self._commit, self._world)
        else:
            save.complete(self._world, self._commit)
            self.committed_step, self.save_seconds = step, time.monotonic() - self._started_at
        self.saved_step = step

    def _was_outage(self, error: HpcshardError) -> bool:
        """Whether a save failed because the file system went away. Waits until it is back."""
        is_back = False
        if self._lease:
            with contextlib.suppress(HpcshardError):  # The save's own error is raised instead.
                self._lease.confirm()
                is_back = self._lease.outages > self._outages
        if is_back:
            self._world.warn(f"a save was lost to an outage, and the run goes on: {error}")
        return self._world.broadcast(is_back)

    def _commit(self, save: Save) -> None:
        """Runs in the background too, so it uses no MPI."""
        if save.index:
            self._confirm_lease()
            save.commit(self._confirm_lease)
            self._confirm_lease()
            _note_saved(self._path)
            try:
                self._pruner.prune(save.index.step, save.index.skipped, self._trusted_at_save)
            except OSError as error:
                log.warning("hpcshard: cannot remove an old checkpoint: %s", error)

    def _confirm_lease(self) -> None:
        if self._lease:
            self._lease.confirm()


def read_run_state(folder: Path, index: Index, engine: Engine) -> Any:
    """A checkpoint's `run`, on every rank. Collective."""
    with contextlib.closing(Reader(folder, index)) as reader:
        arrays = shared_arrays(reader, {k: index.arrays[k] for k in array_keys(index.run)}, engine)
    return decode(index.run, arrays.__getitem__)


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


class BackgroundSave:
    """A save that goes on in a thread, which calls neither MPI nor HDF5.

    Rank 0's thread commits as soon as it knows that all files are on disk: from the folder's
    listing, or from the next `poll`. So a long step or evaluation does not hold the commit up.
    """

    def __init__(self, save: Save, commit: Callable[[Save], None], world: Group) -> None:
        self._save, self._commit, self._world = save, commit, world
        self._error: HpcshardError | None = None
        self._written = threading.Event()
        self._decided = threading.Event()
        self.ended_at = 0.0
        """The `time.monotonic` at which this rank's work was done."""
        self._thread = threading.Thread(target=self._work, name="hpcshard-save", daemon=True)
        self._thread.start()

    def flags(self) -> int:
        """How far this rank is."""
        flags = _RUNNING * self._thread.is_alive() | _WRITING * (not self._written.is_set())
        return flags | _FAILED * (self._error is not None)  # Last: it is set before the others.

    def is_over(self, flags: int) -> bool:
        """Whether it is committed or has failed, by all ranks' `flags`. Then `finish` is quick."""
        if not flags & (_WRITING | _FAILED):
            self._decided.set()
        return bool(flags & _FAILED or not flags & _RUNNING)

    def finish(self) -> None:
        """Wait for the commit, or raise any rank's failure on all. Collective."""
        try:
            self._world.raise_if_any(self._error)
            self._written.wait()
            self._world.raise_if_any(self._error)
            self._decided.set()
            self._thread.join()
            self._world.raise_if_any(self._error)
        except HpcshardError:
            self._cancel()
            self._thread.join()
            self._world.barrier()
            self._save.discard()
            self._world.barrier()
            raise

    def give_up_after(self, seconds: float) -> None:
        """The snapshot predates whatever went wrong, so it gets a moment to land. No MPI."""
        self._thread.join(seconds)
        if self._save.index:  # Other ranks write on: rank 0 may still be waiting for their files.
            self._cancel()

    def _cancel(self) -> None:
        self._save.cancelled.set()
        self._decided.set()

    def _work(self) -> None:
        try:
            self._save.write()
            self._written.set()
            if self._all_have_written():
                self._commit(self._save)
        except HpcshardError as error:
            self._error = error
        except Exception as error:
            self._error = HpcshardError(f"the save to {self._save.destination.path}: {error!r}")
            self._error.__cause__ = error
        finally:
            self.ended_at = time.monotonic()
            self._written.set()

    def _all_have_written(self) -> bool:
        save, pause = self._save, _FIRST_LOOK_SECONDS
        while not save.is_written():
            if self._decided.wait(pause):
                break
            pause = min(2 * pause, _SLOWEST_LOOK_SECONDS)
        return not save.cancelled.is_set()
