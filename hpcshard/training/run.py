"""The training loop's frame: it resumes, counts steps, saves, logs and stops when told to."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from hpcshard.checkpoint.api import agreed_path
from hpcshard.checkpoint.lease import BatchJob
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.comm.runtime import mpi
from hpcshard.comm.signals import StopSignals
from hpcshard.core.checks import counted, whole_number
from hpcshard.core.clock import PHASES
from hpcshard.core.errors import HpcshardError, PlannedExit, log
from hpcshard.core.exit_hook import is_orderly
from hpcshard.core.records import STOPPED_EARLY
from hpcshard.core.trial import current_trial, for_writing
from hpcshard.core.undo import unchanged
from hpcshard.launch.schedulers import current_scheduler
from hpcshard.sharding.engine import Trainable, engine_of
from hpcshard.sharding.loss_scale import LossScale
from hpcshard.training.auditor import Auditor
from hpcshard.training.control import (
    CLOSES_RUN,
    IS_INTERRUPTED,
    OPENS_LOOP,
    WANTS_SAVE,
    WANTS_VOTE,
    JobControl,
    checked_hang_timeout,
    exchange_step,
)
from hpcshard.training.epochs import by_epoch, require_whole_epochs
from hpcshard.training.logger import RunLogger
from hpcshard.training.observer import Observer
from hpcshard.training.sampler import Sampler, dealer_of
from hpcshard.training.saves import RunSaver
from hpcshard.training.settings import RunSettings
from hpcshard.training.status import Ending, RunStatus, wait_for_earlier_run
from hpcshard.training.trace import traced_steps

_NEXT_STEP, _WAY_OUT = "the run's next step", "the way out of the run's loop"
_AGREED_BY = "_hpcshard_run"  # A subclass of KeyboardInterrupt would change the exit status.


class Run:
    """A folder of checkpoints and metrics, used in a `with` block on every rank.

    Entering it resumes from the newest good checkpoint. The end of the loop, a `break` or
    `sys.exit(0)` saves. An exception never does. A stop signal or the allocation's deadline saves
    and exits with 75. Ctrl-C waits for the step's end, saves, and raises KeyboardInterrupt.

    Args:
        dir: The run's folder, on a file system that all ranks share. It is made if need be.
        opt: The optimizer or Pipeline whose state is saved and restored.
        sampler: If given, a resume must keep its settings, and every step must use all its
            microbatches.
        save_every: Save after every so many steps.
        save_minutes: Save when so many minutes have passed since the last save.
        keep: How many of the newest checkpoints to keep.
        keep_every: Also keep those whose step is a multiple of this.
        async_save: Write in the background, from a copy of this rank's shard.
        stop_signals: The signals, to any one rank, that make the run save and exit.
        hang_timeout: End the job if a rank makes no progress for so many seconds. If unset, only
            a job in which no rank can go on is ended.
        max_skipped: Raise once so many steps in a row were skipped. None: never.
        progress: Show progress on standard error.
        trace: Record this rank's timeline for Perfetto: of every step, or of a range of steps.
        on_metrics: Called on rank 0 with each step's metrics, as a dict, and with any that are
            logged later. Each has its "step".
        audit_every: Once in so many steps, each replica also computes a microbatch of another.
            If their gradients differ, `opt.step()` raises. It needs `sampler`.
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
        max_skipped: int | None = 20,
        progress: bool = True,
        trace: bool | range = False,
        on_metrics: Callable[[dict[str, Any]], object] | None = None,
        audit_every: int | None = None,
    ) -> None:
        self._opt, self._engine = opt, engine_of(opt)
        self._clock = self._engine.clock
        self._world = self._engine.comms.world
        self._engine.comms.check_same_collective("hpcshard.Run()")
        given = agreed_path(self._world, "dir", dir)
        self._settings = settings = RunSettings(
            keep, keep_every, save_every, max_skipped, audit_every, save_minutes, async_save
        )
        with self._world.failing_together():
            self._trial, self._dir = current_trial(), for_writing(given)
            self._dealer = None if sampler is None else dealer_of(sampler)
            if on_metrics is not None and not callable(on_metrics):
                raise HpcshardError(f"on_metrics must be a function of a dict, not {on_metrics!r}")
            settings.check(opt, has_sampler=sampler is not None)
            self._traced, self._signals = traced_steps(trace), StopSignals(stop_signals)
            self._hang_timeout = checked_hang_timeout(hang_timeout)
        self._world.require_same("the run's settings", vars(settings))
        self._scheduler = scheduler = current_scheduler()
        self._folder = RunFolder(
            self._dir,
            self._engine,
            keep=keep,
            keep_every=keep_every,
            asynchronous=settings.saves_in_background,
            sampler=self._dealer.settings if self._dealer else None,
            job=BatchJob(scheduler.name, scheduler.job_id, scheduler.restarts),
        )
        self._sampler = sampler
        self._progress, self._on_metrics, self._must_save = progress, on_metrics, False

        self.extra: dict[str, Any] = {}
        """JSON values, arrays and tensors that are saved with the run, as rank 0 has them."""
        self._resources: ExitStack | None = None
        self._begun: int | None = None
        """The step that the loop's body is taking."""
        self._loops = 0
        self._auditor: Auditor | None = None
        self._observer: Observer | None = None

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise HpcshardError("this run is open already")
        engine, world = self._engine, self._world
        with ExitStack() as resources:
            resources.callback(self._signals.restore)
            self._signals.listen(speaks=world.rank == 0, lingers=not world.spans_job)
            threads = resources.enter_context(ExitStack())  # The watchdog outlasts the files.
            with world.failing_together():
                if world.rank == 0:
                    wait_for_earlier_run(self._dir, lambda: bool(self._signals.received))
            self._clock.lap()  # The logger times the resume from here.
            engine.mark_start()
            restored = self._folder.open()
            resources.callback(self._folder.abandon)
            self.extra.update(restored or {})
            self._reached = self._entered_at = step = engine.steps_taken
            timeout, member = world.broadcast((self._hang_timeout, mpi().COMM_WORLD.rank))
            self._status = status = RunStatus(
                self._dir, step, world.size, timeout, member, self._folder.committed_step
            )
            self._logger = RunLogger(
                engine,
                self._sampler,
                status,
                resources,
                progress=self._progress,
                traced=self._traced,
                on_metrics=self._on_metrics,
                scheduler=self._scheduler,
                claim=self._folder.token,
            )
            self._control = JobControl(
                world,
                status,
                self._signals,
                self._scheduler,
                lambda: bool(self._observer and self._observer.has_seen_enough()),
            )
            threads.callback(self._control.close)
            self._saver = RunSaver(
                self._dir,
                self._opt,
                self._folder,
                self._logger,
                self.extra,
                has_audits=bool(self._settings.audit_every),
            )
            self._start_comparing(resources)
            self._has_stopped = False
            engine.step_checks.append(self._check_before_update)
            resources.callback(engine.step_checks.remove, self._check_before_update)
            self._resources = resources.pop_all()
        verb = "starting" if restored is None else "resuming"
        self._logger.say(f"{verb} {self._dir} at step {step} on {counted(world.size, 'rank')}")
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        assert self._resources is not None
        with self._resources:
            self._resources, self._signals.is_holding = None, True
            if self._auditor and self._auditor.failure:  # Nothing more may be saved.
                self._begun = None
            elif error is None or (isinstance(error, SystemExit) and self._saves_on(error)):
                self._close(is_stop=isinstance(error, PlannedExit))
            elif getattr(error, _AGREED_BY, self) is not self:
                self._leave_loop(CLOSES_RUN)  # As for a GAN's other half: both stay at one step.
                self._save_changes()
            else:  # The script may catch it, and train on.
                self._begun = None
                for engine in self._saver.tracker.engines.values():
                    engine.abandon_step()

    @property
    def is_auditing(self) -> bool:
        """Whether the loop's body has an audit's extra microbatch, which nothing should count."""
        return self._engine.is_auditing

    def steps(self, total: int) -> Iterator[int]:
        """Yield the steps from where the run stands. Each needs one `opt.step()`. Collective.

        Args:
            total: The number of steps that the run has taken, over all launches, at the loop's end.
        """
        self._require_open()
        self._loops += 1
        self._signals.is_holding = True
        try:
            flags = self._leave_loop(OPENS_LOOP)  # An earlier loop may have ended in a break.
            if flags & IS_INTERRUPTED and flags & CLOSES_RUN:
                self._signals.interrupt()  # Ranks that were between loops have taken it already.
            self._engine.comms.check_same_collective("run.steps()")
            with self._world.failing_together():
                total = whole_number("the number of steps", total, minimum=0)
            self._world.require_same("run.steps()", {"the number of steps": total})
        except BaseException:
            self._signals.is_holding = False
            raise
        return self._holding_ctrl_c(self._steps(total), self._loops)

    def epochs(self, total: int) -> Iterator[tuple[int, Iterator[int]]]:
        """Yield each epoch from where the run stands, with its remaining steps. Collective.

        Code after an epoch's steps belongs to the last of them: no save comes in between, so it
        runs once for each epoch, however the run is stopped.

        Args:
            total: The number of epochs that the run has finished, over all launches, at the end.
        """
        if self._sampler is None or self._dealer is None:
            raise HpcshardError("run.epochs needs to know the data. Pass sampler= to Run")
        last = self._sampler.steps_in(total)
        require_whole_epochs(self._dealer)
        steps, batching = self.steps(last), self._dealer.batching
        return by_epoch(
            steps, batching, self._engine, self._saver.replay, self._folder.resumed_step
        )

    def track(self, **objects: Any) -> None:
        """Save these with the run from now on, and restore them at once if it resumed. Collective.

        Args:
            **objects: By lasting names: anything with `state_dict` and `load_state_dict`, such as
                an EMA or a Loader, and further sharded optimizers on the run's mesh.
        """
        self._require_open()
        self._engine.comms.check_same_collective("run.track()")
        self._world.require_same("run.track()", {"the list of names": list(objects)})
        for name, tracked in objects.items():
            self._saver.track(name, tracked)

    def log(self, **values: Any) -> None:
        """Add values to the metrics of the current step, or else of the last. Rank 0's are kept.

        Args:
            **values: Numbers, strings, arrays, and lists or dicts of them, by any name but `step`.
        """
        self._require_open()
        self._logger.add(values)
        if self._begun is None:
            self._logger.flush(max(self._engine.steps_taken, self._reached))

    def relaunch(self, ranks: int | Mapping[str, int]) -> None:
        """Before the next step, save and come back on other ranks. It needs `hpcshard launch`.

        Any one rank may ask. A request that cannot be met costs a warning, and the run goes on.

        Args:
            ranks: How many to come back on: in all, or as `{host: ranks}`.
        """
        self._require_open()
        self._control.request_resize(ranks)

    def _start_comparing(self, resources: ExitStack) -> None:
        """Under a check there are no audits, since it tells more than one that fails."""
        engine, saver, every = self._engine, self._saver, self._settings.audit_every
        if trial := self._trial:
            folder, tracker = str(trial.real(self._dir)), saver.tracker
            self._observer = Observer(trial, folder, engine, tracker, lambda: self.extra, resources)
        elif every and self._dealer:
            undo = self._logger.undone, lambda: unchanged(self.extra)
            self._auditor = Auditor(
                every, engine, self._dealer, self._folder, self._status, saver.audits, undo
            )
            resources.callback(self._auditor.close)

    def _holding_ctrl_c(self, steps: Iterator[int], loop: int) -> Iterator[int]:
        try:
            yield from steps
            self._signals.release()
        finally:
            if loop == self._loops:  # An abandoned loop may be collected during a later one.
                self._signals.is_holding = False

    def _steps(self, total: int) -> Iterator[int]:
        engine, must_vote = self._engine, True
        self._require_no_rollback(self._reached)
        if (first := engine.steps_taken) == 0:
            engine.digest()  # Raises if only some ranks initialized the weights.
        self._saver.replay.begin_loop(first, total)
        self._status.update_launch(total=min(total, 2**53 - 1))
        self._logger.begin_loop(total)
        self._met_at = self._clock.now()
        while (step := engine.steps_taken) < total:
            self._require_open()
            with self._clock.reduce:
                ending = self._control.vote(step, self._folder) if must_vote else None
            self._control.note_progress(step)
            # Later in the loop, a save of this step was made after the script's last line.
            edits_possible = step == first
            if ending:
                self._finish(ending, edits_possible=edits_possible)
                raise PlannedExit(STOPPED_EARLY)
            if must_vote:
                self._serve_ctrl_c(edits_possible=edits_possible)
            if self._observer and not self._observer.has_begun:
                self._observer.observe()
            self._begun = step
            self._logger.begin_step()
            if self._auditor:
                self._auditor.begin_step(step)
            yield step
            must_vote = self._after_step(total)
        self._logger.end_loop()
        self._saver.replay.end_loop(engine.steps_taken, total)
        if engine.steps_taken != self._folder.resumed_step:  # Or the script is still catching up.
            self._save_changes()  # Now, since whatever follows the loop may take long, or fail.
        self._serve_ctrl_c(edits_possible=False)

    def _serve_ctrl_c(self, *, edits_possible: bool) -> None:
        """If any rank holds one: save, and raise it on all."""
        if self._has_ctrl_c():
            self._logger.end_loop()
            self._save_changes(edits_possible=edits_possible)
            self._logger.say(f"saved step {self._engine.steps_taken} on Ctrl-C")
            self._interrupt_all()

    def _interrupt_all(self) -> None:
        """Raise the Ctrl-C that all ranks have agreed on, so that other open runs save too."""
        try:
            self._signals.interrupt()
        except KeyboardInterrupt as error:
            setattr(error, _AGREED_BY, self)
            raise

    def _has_ctrl_c(self) -> bool:
        with self._clock.reduce:
            return self._world.first_rank_with(self._signals.is_interrupted) is not None

    def _after_step(self, total: int) -> bool:
        """Log the step and save if that is due. Returns whether the ranks must vote on a stop.

        A step with no save and no reason to stop takes one collective, that of `_log_step`.
        """
        has_stepped, step = self._check_step(leaving=False), self._engine.steps_taken
        is_first = step == self._entered_at + 1
        if is_first or step >= total or not has_stepped:
            # The wait in `_log_step` counts in the next step. The last has none, and the first's
            # is warm-up, so these two wait here.
            with self._clock.reduce:
                self._engine.comms.check_same_collective(_NEXT_STEP)
        if not has_stepped:  # A later `run.steps()` has logged it.
            return True
        with self._clock.reduce:
            flags = self._folder.flags()
            if self._control.wants_vote(step, self._folder) or self._signals.is_interrupted:
                flags |= WANTS_VOTE
        every, minutes = self._settings.save_every, self._settings.save_minutes
        minutes = minutes if self._world.rank == 0 else None  # One clock decides.
        is_old = minutes and time.monotonic() - self._saver.saved_at >= 60 * minutes
        if self._control.wants_save() or self._must_save or is_old:
            flags, self._must_save = flags | WANTS_SAVE, False
        flags = self._log_step(_NEXT_STEP, flags)
        with self._clock.reduce:
            self._folder.poll(flags)
            if is_first:
                self._saver.check(self.extra)
            self._check_skipped()
        is_due = flags & WANTS_SAVE or (every and step % every == 0)
        if is_due and step < total and self._folder.saved_step != step:
            self._saver.save(self.extra, wait=False)
        return bool(flags & WANTS_VOTE or is_due or is_first)  # A stop may have come meanwhile.

    def _leave_loop(self, purpose: int) -> int:
        """Returns the OR of all ranks' `purpose`, with IS_INTERRUPTED if one holds a Ctrl-C."""
        has_stepped = self._check_step(leaving=True)
        with self._clock.reduce:
            self._engine.comms.check_same_collective(_WAY_OUT)
            # Only now, since a Ctrl-C may come during that wait.
            flags = purpose | IS_INTERRUPTED * self._signals.is_interrupted
            _, flags = exchange_step(self._engine.comms, _WAY_OUT, [0] * len(PHASES), flags)
        self._saver.replay.undo()
        if has_stepped:
            self._log_step(_WAY_OUT, 0)
        self._logger.flush(max(self._engine.steps_taken, self._reached))
        self._logger.end_loop()
        return flags

    def _log_step(self, call: str, flags: int) -> int:
        """Returns the OR of all ranks' `flags`."""
        seconds = self._logger.lap()
        with self._clock.reduce:  # Here the others wait for a rank that is slow after its step.
            arrival = self._clock.now() - self._met_at
            means, flags = exchange_step(self._engine.comms, call, seconds, flags, arrival)
            self._met_at = self._clock.now()
        self._logger.end_step(seconds, means)
        return flags

    def _check_step(self, *, leaving: bool) -> bool:
        """Whether the loop's body has taken a step. Raises unless it was one whole step."""
        begun, self._begun = self._begun, None
        if self._auditor and self._auditor.failure:  # The script has caught it.
            raise HpcshardError(self._auditor.failure)
        if begun is None:
            return False
        if not leaving:
            self._require_no_rollback(begun)
        taken = self._engine.steps_taken - begun
        if taken <= 0 and leaving:
            self._engine.leave_step()
        if self._auditor:
            self._auditor.end_step()
        if taken <= 0 and leaving:
            return False
        if taken != 1:
            raise HpcshardError(
                f"the loop called opt.step() {taken} times in step {begun}, but must call it "
                "once. Accumulate all of a step's microbatches, then step"
            )
        self._reached = self._engine.steps_taken
        if self._observer:
            self._observer.observe()
        return True

    def _check_before_update(self, made: range) -> None:
        """Before the update, so that a step with too few, or with a failed try's, is not taken."""
        step = self._engine.steps_taken
        if self._begun == step and self._dealer and (dealt := self._dealer.count(step)) not in made:
            raise HpcshardError(
                f"step {self._begun} took {made[-1]} microbatches over all ranks, "
                f"but the sampler deals {dealt}. Accumulate once for each item of "
                "sampler.at(step); to skip one, give it a weight of 0"
            )
        if self._auditor and self._auditor.failure:  # The script has caught it.
            raise HpcshardError(self._auditor.failure)

    def _check_skipped(self) -> None:
        """Above 1, a dynamic loss scale may be the cause, and is still on its way down."""
        counters, scaling = self._engine.counters, self._engine.settings.loss_scale
        is_adapting = isinstance(scaling, LossScale) and counters.loss_scale > 1
        most = self._settings.max_skipped
        if most and counters.skipped >= most and not is_adapting:
            self._folder.finish_pending()
            raise HpcshardError(
                f"all {counters.skipped} steps since step {counters.step - counters.skipped} were "
                "skipped, since their gradients were not finite. Find the cause, and remove the "
                "later checkpoints to resume from before it. To allow more, set max_skipped"
            )

    def _save_changes(self, *, edits_possible: bool = True) -> None:
        if self._engine.steps_taken >= self._reached:  # Or an older one was loaded, to evaluate it.
            self._saver.save_changes(self.extra, edits_possible=edits_possible)
            self._status.note_saves(self._folder.saved_step, self._folder.committed_step)

    def _saves_on(self, exit: SystemExit) -> bool:
        """Whether an exit from the block counts as its end. If not, and work is lost, say so."""
        if self._has_stopped:
            return False
        if isinstance(exit, PlannedExit) or is_orderly(exit):  # The former is another run's stop.
            return True
        log.warning(
            "hpcshard: rank %d leaves %s unsaved at step %d, by sys.exit(%r). Only an exit with 0 "
            "saves, and none from a signal handler or a callback: use stop_signals, or break",
            *(self._world.job_rank, self._dir, self._engine.steps_taken, exit.code),
        )
        return False

    def _close(self, *, is_stop: bool) -> None:
        late_ctrl_c = IS_INTERRUPTED | OPENS_LOOP
        while self._leave_loop(CLOSES_RUN) & late_ctrl_c == late_ctrl_c:
            pass  # Ranks that were waiting for the next loop raise it now, and then come here.
        step = self._engine.steps_taken
        if is_stop:
            self._finish(Ending("stopped", step, "another run of the script stopped"))
            return
        self._finish(Ending("finished", step))
        self._control.pass_stop_on()
        if self._has_ctrl_c():
            self._interrupt_all()
        if self._observer and self._observer.leads:  # What follows may export the model.
            raise PlannedExit(STOPPED_EARLY)

    def _finish(self, ending: Ending, *, edits_possible: bool = True) -> None:
        self._logger.end_loop()
        self._save_changes(edits_possible=edits_possible)
        with self._clock.checkpoint:
            self._folder.finish_pending()
        self._control.note_progress(ending.step)
        self._logger.note_slowest()
        self._status.end(ending)  # While the folder is leased, or the job would look killed.
        self._folder.close()
        if self._observer:
            self._observer.note_saved()
        if ending.state == "stopped":
            self._logger.say(f"saved step {ending.step} and stopped: {ending.reason}")
            self._signals.note_served()
            self._has_stopped = True
        self._world.barrier()  # Once a rank has exited, the launcher may kill rank 0.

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


def save_after_step(run: Run) -> None:
    """Have the run save once the loop's body has ended this step. Any one rank may ask."""
    run._must_save = True
