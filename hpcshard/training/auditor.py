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
from hpcshard.training.history import set_aside_after
from hpcshard.training.sampler import Dealer
from hpcshard.training.status import Ending, RunStatus

_CHECK = "`hpcshard check -- COMMAND`"
_MOST_NAMED = 4


class Auditor:
    """Audits every so many steps of one launch. Construction and `check` are collective.

    `record` is the part of the run's checkpoints that it keeps: how many audits have `passed`, and
    the `step` after the last. `undo` is for what the run itself holds.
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
        self._folder, self._status, self._record, self._undo = folder, status, record, undo
        world = self._comms.world
        here = RankOnHost(world.job_rank, socket.gethostname(), mpi().COMM_WORLD.rank)
        self._ranks = world.allgather(here)
        self._audit: Audit | None = None
        self._has_seen_loop = False
        self.failure: str | None = None
        """Once it is set, the run's state is not to be trusted."""
        record.setdefault("passed", 0)
        record.setdefault("step", engine.steps_taken)  # What came before any audit is trusted.
        self._note_record()
        most = -(-dealer.batching.largest // dealer.settings["microbatch"])
        self._firsts = dealer.assignment.firsts()
        if not self._has_two_replicas(most):
            world.warn(
                "audit_every needs two replicas that each have a microbatch, but there is one. "
                "No step is audited until the run is on more"
            )

    def begin_step(self, step: int) -> None:
        """A launch's first step shows whether the loop can be audited, which may be hours away."""
        self.end_step()
        is_due, audits = (step + 1) % self._every == 0, self._comms.audits
        if (is_due or not self._has_seen_loop) and self._has_two_replicas(self._dealer.count(step)):
            if not audits:  # Or another run on this mesh has begun one.
                audits.append(Audit(self._comms, self._ranks, is_due=is_due))
            self._audit = audit = audits[0]
            audit.is_due |= is_due
            audit.undo += self._undo

    def end_step(self) -> None:
        if self._audit:
            self._audit = None
            self._comms.audits.clear()

    def check(self) -> None:
        """Before the update. It raises on all ranks unless the step may be applied."""
        if self.failure:
            raise HpcshardError(self.failure)
        if not (audit := self._audit):
            return
        step = self._engine.steps_taken + 1
        if audit.mismatch:
            raise self._fail(step, audit.mismatch)
        if self._comms.world.first_rank_with(audit.has_seen_loop) is None:
            self._status.forbid_relaunch("the script's loop cannot be audited")
            raise HpcshardError(
                "audit_every adds a microbatch to a loop over sampler.at(step) or loader.at(step), "
                f"but step {step} had no loop that trains on each item as it comes. Do not copy or "
                "index the items or read ahead, and call opt.step() after that loop"
            )
        self._has_seen_loop = True
        if audit.has_passed:
            self._record.update(passed=self._record["passed"] + 1, step=step)
            self._note_record()

    def _has_two_replicas(self, microbatches: int) -> bool:
        return int((self._firsts < microbatches).sum()) > 1

    def _note_record(self) -> None:
        self._folder.trusted_step = self._record["step"]
        self._status.update_launch(audits_passed=self._record["passed"])

    def _fail(self, step: int, mismatch: Mismatch) -> HpcshardError:
        """Record the failure and, unless the script is to blame, give up what was not audited."""
        one, other = map(str, mismatch.pair)
        what = f"the gradient of {listed(mismatch.parameters, _MOST_NAMED)}"
        self.failure = text = (
            f"step {step} failed its audit, and was not applied: in microbatch "
            f"{self._firsts[mismatch.source]}, "
            f"{what if mismatch.parameters else 'what a stage hands on'} differs between "
            f"{'two tries on ' + one if one == other else one + ' and ' + other}. "
            f"{_verdict(mismatch)}"
        )
        folder, world = self._folder, self._comms.world
        folder.finish_pending()
        folder.confirm_lease()
        remedy = ""
        with world.failing_together():
            if world.rank == 0 and mismatch.all_disagree:
                self._status.forbid_relaunch("the script is not deterministic")
            elif world.rank == 0:
                remedy = self._go_back(self._status.run)
            reason = f"step {step} failed its audit"
            self._status.end(Ending("failed", step - 1, reason, faulty=mismatch.faulty))
        self.failure = text + world.broadcast(remedy)
        return HpcshardError(self.failure)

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
        return f"{text}. The checkpoints that no audit has followed are now in {aside}"


def _verdict(mismatch: Mismatch) -> str:
    voters = counted(mismatch.replicas, "replica")
    if faulty := mismatch.faulty:
        rest = len(faulty) - _MOST_NAMED
        names = ", ".join(map(str, faulty[:_MOST_NAMED])) + f" and {rest} more" * (rest > 0)
        return (
            f"By a vote of {voters}, {names} {'is' if len(faulty) == 1 else 'are'} at fault. If "
            f"{_CHECK} passes the script, have that hardware tested"
        )
    if mismatch.all_disagree:
        return (
            f"All {voters} disagree, so the script is not deterministic. {_CHECK} finds the cause"
        )
    return (
        f"A vote of {voters} is tied. Either some hardware is faulty, or the script is not "
        f"deterministic across ranks, which {_CHECK} shows"
    )
