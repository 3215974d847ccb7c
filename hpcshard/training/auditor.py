"""A run's audits: when they are, what a failed one says, and where the run goes back to."""

import socket
from collections.abc import Sequence
from pathlib import Path

from hpcshard.checkpoint.files import explained
from hpcshard.checkpoint.folders import SAVED_NAME, checkpoints_in
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.comm.runtime import mpi
from hpcshard.core.checks import counted, listed
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import RankOnHost
from hpcshard.core.undo import Undo
from hpcshard.sharding.audit import Audit, Mismatch
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.voting import Verdict
from hpcshard.training.history import set_aside_after
from hpcshard.training.sampler import Dealer
from hpcshard.training.status import Ending, RunStatus

_CHECK = "`hpcshard check -- COMMAND`"
_MOST_NAMED = 4


class Auditor:
    """Audits every so many steps of one launch. All but `close` is collective.

    `record` is its part of the run's checkpoints: how many audits have `passed`, and the `step` up
    to which the run is trusted. `undo` is for what the run itself holds.
    """

    def __init__(
        self,
        every: int,
        engine: Engine,
        dealer: Dealer,
        folder: RunFolder,
        status: RunStatus,
        record: dict[str, int],
        undo: Sequence[Undo],
    ) -> None:
        self._every, self._engine, self._dealer, self._comms = every, engine, dealer, engine.comms
        self._folder, self._status, self._record, self.undo = folder, status, record, undo
        world, step = self._comms.world, engine.steps_taken
        here = RankOnHost(world.job_rank, socket.gethostname(), mpi().COMM_WORLD.rank)
        self._ranks = world.allgather(here)
        self._audit: Audit | None = None
        self._step, self._has_tried = step, bool(record)
        self.failure: str | None = None
        """Once it is set, the run's state is not to be trusted."""
        # What came before any audit is trusted. The checkpoint knows of none that followed it.
        later = min(world.broadcast(status.trusted_before), step)
        record.update(passed=record.get("passed", 0), step=max(record.get("step", step), later))
        self._note_record()
        self._firsts = dealer.assignment.firsts()
        if not self._has_two_replicas(dealer.largest_count):
            world.warn(
                "audit_every needs two replicas that each have a microbatch, but there is one. "
                "No step is audited until the run is on more"
            )
        self._comms.auditors.append(self)

    def begin_step(self, step: int) -> None:
        """A run's first step has a trial audit, or a loop that is unfit would fail hours later."""
        self._step, audits = step + 1, self._comms.audits
        if (self._is_due or not self._has_tried) and self._has_two_replicas(
            self._dealer.count(step)
        ):
            if not audits:  # Or another run on this mesh has begun one.
                audits.append(Audit(self._comms, self._ranks))
            self._audit, self._has_tried = audits[0], True

    def end_step(self) -> None:
        """Raises if the step's audit has failed since the last update, or found no loop."""
        audit = self._end_audit()
        if audit is None or self._engine.steps_taken != self._step:
            return
        audit.raise_if_failed()
        if not audit.has_seen_loop:
            self._status.forbid_relaunch("the script's loop cannot be audited")
            raise HpcshardError(
                "audit_every adds a microbatch to a loop over sampler.at(step) or loader.at(step), "
                f"but step {self._step} had no loop that trains on each item as it comes. Do not "
                "copy or index the items or read ahead, and call opt.step() after that loop"
            )
        if audit.has_compared and self._is_due:
            self._record.update(passed=self._record["passed"] + 1, step=self._step)
            self._note_record()

    def close(self) -> None:
        self._end_audit()
        self._comms.auditors.remove(self)

    def _end_audit(self) -> Audit | None:
        audit, self._audit = self._audit, None
        self._comms.audits[:] = [other for other in self._comms.audits if other is not audit]
        return audit

    @property
    def _is_due(self) -> bool:
        """One that a step had too few microbatches for stays so."""
        return self._step // self._every > self._record["step"] // self._every

    def _has_two_replicas(self, microbatches: int) -> bool:
        return int((self._firsts < microbatches).sum()) > 1

    def _note_record(self) -> None:
        self._folder.trusted_step = step = self._record["step"]
        self._status.update_launch(audits_passed=self._record["passed"], trusted_step=step)

    def fail(self, mismatch: Mismatch) -> str:
        """Record the failure, and give up the checkpoints that no clean audit has followed."""
        one, other = map(str, mismatch.pair)
        what = f"the gradient of {listed(mismatch.parameters, _MOST_NAMED)}"
        reason = f"step {self._step} failed its audit"
        self.failure = (
            f"{reason}, and was not applied: in microbatch {self._firsts[mismatch.source]}, "
            f"{what if mismatch.parameters else 'what a stage hands on'} differs between "
            f"{'two tries on ' + one if one == other else one + ' and ' + other}. "
            f"{_verdict(mismatch)}"
        )
        world, remedy = self._comms.world, ""
        self._folder.finish_pending()
        self._folder.confirm_lease()
        with world.failing_together():
            if world.rank == 0:
                remedy = self._go_back(self._status.run)
            if mismatch.verdict is Verdict.ALL_DISAGREE:
                self._status.forbid_relaunch("the script is not deterministic")
            step = self._engine.steps_taken
            self._status.end(Ending("failed", step, reason, faulty=mismatch.faulty))
        self.failure += world.broadcast(remedy)
        return self.failure

    def _go_back(self, run: Path) -> str:
        trusted, saved = self._record["step"], checkpoints_in(run)
        step = max((step for step in saved if step <= trusted), default=None)
        text = f". The run will resume from step {step or 0}"
        self._status.note_saves(step or 0, step)  # First, or the folder would look cut off.
        if max(saved, default=trusted) <= trusted:
            return text
        with explained("roll back", run):
            if step is None:
                (run / SAVED_NAME).unlink(missing_ok=True)
            aside = set_aside_after(run, trusted)
        return f"{text}. The checkpoints that no clean audit has followed are now in {aside}"


def _verdict(mismatch: Mismatch) -> str:
    voters = counted(mismatch.replicas, "replica")
    if faulty := mismatch.faulty:
        names = listed(faulty, _MOST_NAMED)
        return (
            f"By a vote of {voters}, {names} {'is' if len(faulty) == 1 else 'are'} at fault. If "
            f"{_CHECK} passes the script, have that hardware tested"
        )
    if mismatch.verdict is Verdict.ALL_DISAGREE:
        return f"All {voters} disagree, so the script is not deterministic. {_CHECK} finds why"
    return (
        f"A vote of {voters} is tied. Either some hardware is faulty, or the script is not "
        f"deterministic across ranks, which {_CHECK} shows"
    )
