"""The training loop's frame: it resumes, counts steps, saves, logs and stops when told to."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from hpcshard.checkpoint.api import agreed_path
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.core.checks import counted, positive, whole_number
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.core.records import STOPPED_EARLY
from hpcshard.sharding.engine import Trainable, engine_of
from hpcshard.training.changes import Changes
from hpcshard.training.control import JobControl
from hpcshard.training.journal import Journal
from hpcshard.training.sampler import Sampler, settings_of
from hpcshard.training.trace import traced_steps


class Run:
    """A folder of checkpoints and metrics, used in a `with` block on every rank.

    Entering it resumes from the newest good checkpoint. The end of the loop or a `break` saves. An
    exception never does. A stop signal or the allocation's deadline saves and exits with 75.

    Args:
        sampler: If given, a resume must keep its settings, and every step must use all its
            microbatches.
        save_every: Save after every so many steps.
        save_minutes: Save when so many minutes have passed since the last save.
        keep: How many of the newest checkpoints to keep.
        keep_every: Also keep those whose step is a multiple of this.
        async_save: Write in the background, from a copy of this rank's shard.
        stop_signals: The signals, to any one rank, that make the run save and exit.
        hang_timeout: End the job if a rank makes no progress for so many seconds.
        progress: Show progress on standard error.
        trace: Record this rank's timeline for Perfetto: of every step, or of a range of steps.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        opt: Trainable,
        *,
        sampler: Sampler | None = None,
        save_every: int | None = None,
        save_minutes: float | None = None,
        keep: int = 3,
        keep_every: int | None = None,
        async_save: bool = True,
        stop_signals: Sequence[int | str] = ("USR1", "TERM"),
        hang_timeout: float | None = None,
        progress: bool = True,
        trace: bool | range = False,
    ) -> None:
        self._opt, self._engine = opt, engine_of(opt)
        self._clock = self._engine.clock
        self._world = self._engine.comms.world
        self._engine.comms.check_same_collective("hpcshard.Run()")
        self._dir = agreed_path(self._world, "dir", dir)
        saving = {"keep": keep, "keep_every": keep_every, "save_every": save_every}
        with self._world.failing_together():
            if not isinstance(sampler, Sampler | None):
                raise HpcshardError(f"sampler must be an hpcshard.Sampler, not {sampler!r}")
            for name, value in saving.items():
                if value is not None or name == "keep":
                    whole_number(name, value)
            if save_minutes is not None:
                positive("save_minutes", save_minutes)
            traced = traced_steps(trace)
            self._control = JobControl(
                self._dir, self._engine.comms, stop_signals=stop_signals, hang_timeout=hang_timeout
            )
        others = {"save_minutes": save_minutes, "async_save": async_save}
        self._world.require_same("the run's settings", saving | others)
        self._folder = RunFolder(
            self._dir,
            self._engine,
            keep=keep,
            keep_every=keep_every,
            asynchronous=async_save and bool(save_every or save_minutes),
            sampler=settings_of(sampler) if sampler else None,
        )
        self._sampler, self._save_every, self._save_minutes = sampler, save_every, save_minutes
        self._changes = Changes(opt, self._folder, self._dir)
        self._journal = Journal(self._dir, self._engine, progress=progress, traced=traced)

        self.extra: dict[str, Any] = {}
        """JSON values and arrays that are saved and restored with the run. Rank 0's is saved."""
        self._resources: ExitStack | None = None
        self._begun: int | None = None
        """The step that the loop's body is taking."""

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise HpcshardError("this run is open already")
        with ExitStack() as resources:
            resources.callback(self._control.close)
            self._control.listen()
            self._clock.lap()  # The journal times the resume from here.
            restored = self._folder.open()
            resources.callback(self._folder.abandon)
            if restored is not None:
                self.extra.update(restored)
            resources.callback(self._journal.close)
            self._journal.open(self._sampler)
            self._control.start(self._engine.steps_taken)
            self._reached = self._entered_at = self._engine.steps_taken
            self._changes.note_saved(self._changes.checked_hash(self.extra), hash_weights=True)
            self._resources = resources.pop_all()
        verb = "starting" if restored is None else "resuming"
        ranks = counted(self._world.size, "rank")
        self._journal.say(f"{verb} {self._dir} at step {self._engine.steps_taken} on {ranks}")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._resources is not None
        with self._resources:
            self._resources = None
            if kind is None:
                self._end_step(leaving=True)
                self._finish(None)

    def steps(self, total: int) -> Iterator[int]:
        """Yield the steps from where the run stands up to `total`. Each needs one `opt.step()`."""
        self._require_open()
        self._end_step(leaving=True)  # An earlier loop may have ended in a break.
        self._engine.comms.check_same_collective("run.steps()")
        with self._world.failing_together():
            total = whole_number("the number of steps", total, minimum=0)
        self._world.require_same("run.steps()", {"the number of steps": total})
        return self._steps(total)

    def log(self, **values: Any) -> None:
        """Add values to the metrics of the current step, or else of the last. Rank 0's are kept."""
        self._require_open()
        self._journal.add(values)
        if self._begun is None:
            self._journal.flush(max(self._engine.steps_taken, self._reached))

    def relaunch(self, ranks: int | Mapping[str, int]) -> None:
        """Before the next step, save and come back on so many ranks, or on `{host: ranks}`.

        Any one rank may ask. It needs `hpcshard launch`. A request that cannot be met costs a
        warning, and the run goes on.
        """
        self._require_open()
        self._control.ask_for_relaunch(ranks)

    def _steps(self, total: int) -> Iterator[int]:
        self._require_no_rollback(self._reached)
        if self._engine.steps_taken == 0:
            self._engine.digest()  # Raises if only some ranks initialized the weights.
        self._journal.begin_loop(total)
        while self._engine.steps_taken < total:
            self._require_open()
            with self._clock.reduce:
                reason = self._control.stop_reason(
                    self._engine.steps_taken,
                    saved_step=self._folder.saved_step,
                    save_seconds=self._folder.save_seconds,
                )
            if reason is not None:
                self._finish(reason)
                raise PlannedExit(STOPPED_EARLY)
            self._begun = self._engine.steps_taken
            self._journal.begin_step()
            yield self._begun
            self._end_step(leaving=False)
            with self._clock.reduce:
                self._folder.poll()
                if self._engine.steps_taken == self._entered_at + 1:
                    # Now, and not first at a save that is hours away.
                    self._changes.checked_hash(self.extra)
                is_due = self._engine.steps_taken < total and self._save_is_due()
            if is_due:
                self._save(wait=False)
        self._journal.end_loop()
        self._save_changes()  # Now, since whatever follows the loop may take long, or fail.

    def _end_step(self, *, leaving: bool) -> None:
        """Check and log the step that the body took, if any."""
        begun, self._begun = self._begun, None
        taken = 0 if begun is None else self._engine.steps_taken - begun
        if begun is not None:
            if not leaving:
                self._require_no_rollback(begun)
            if taken == 1:
                self._reached = self._engine.steps_taken
                self._check_microbatches()
            elif taken <= 0 and leaving:
                self._engine.leave_step()
            else:
                raise HpcshardError(
                    f"the loop called opt.step() {taken} times in step {begun}, but must call it "
                    "once. Accumulate all of a step's microbatches, then step"
                )
        with self._clock.reduce:  # Here the others wait for a rank that is slow after its step.
            self._engine.comms.check_same_collective(
                "the way out of the run's loop" if leaving else "the run's next step"
            )
        if taken == 1:
            self._journal.end_step()
        if leaving:
            self._journal.flush(max(self._engine.steps_taken, self._reached))
            self._journal.end_loop()

    def _save_is_due(self) -> bool:
        if self._save_every and self._engine.steps_taken % self._save_every == 0:
            return True
        minutes = self._save_minutes
        return minutes is not None and self._changes.are_older_than(60 * minutes)

    def _check_microbatches(self) -> None:
        made = self._engine.last_microbatches
        if self._sampler and self._sampler._count not in made:
            raise HpcshardError(
                f"step {self._engine.steps_taken - 1} took {made[-1]} microbatches over all ranks, "
                f"but the sampler deals {self._sampler._count}. Accumulate once for each item of "
                "sampler.at(step); to skip one, give it a weight of 0"
            )

    def _save(self, *, wait: bool) -> None:
        with self._clock.checkpoint:
            self._journal.sync()
            extra_hash = self._changes.checked_hash(self.extra)
            self._folder.save(self.extra, wait=wait)
            # Hashing the weights would lengthen the pause that a background save is there to avoid.
            self._changes.note_saved(extra_hash, hash_weights=wait)

    def _save_changes(self, *, edits_possible: bool = True) -> None:
        if (
            self._engine.steps_taken < self._reached
        ):  # An older checkpoint was loaded, to evaluate it.
            return
        with self._clock.checkpoint:
            if self._changes.exist(self.extra, edits_possible=edits_possible):
                self._save(wait=True)

    def _finish(self, reason: str | None) -> None:
        self._journal.end_loop()
        self._save_changes(edits_possible=reason is None)
        with self._clock.checkpoint:
            self._folder.close()
        self._journal.finish(reason)
        if reason is not None:
            self._journal.say(f"saved step {self._engine.steps_taken} and stopped: {reason}")
        self._control.finish(self._engine.steps_taken, reason)

    def _require_no_rollback(self, reached: int) -> None:
        if self._engine.steps_taken < reached:
            raise HpcshardError(
                f"step {self._engine.steps_taken} was loaded into a run that has reached step "
                f"{reached}, but a run only goes forward. Branch off in a new run folder, or take "
                "only the weights with hpcshard.load_weights"
            )

    def _require_open(self) -> None:
        if self._resources is None:
            raise HpcshardError("use the run inside its block: `with hpcshard.Run(...) as run:`")
