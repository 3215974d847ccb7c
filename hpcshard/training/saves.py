"""Saves a run when it holds anything new, and rescues the rest if `run.extra` cannot be saved."""

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import xxhash

from hpcshard.checkpoint import index
from hpcshard.checkpoint.api import save
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import fingerprint
from hpcshard.sharding.engine import Engine, Trainable, engine_of
from hpcshard.training.logger import RunLogger
from hpcshard.training.replay import Replay
from hpcshard.training.tracking import Tracker


class _Values(NamedTuple):
    """What a save holds beside the optimizers."""

    run: dict[str, Any] | None
    hash: str
    """Of that, and of `extra`."""
    is_large: bool
    """Whether they may be too large for the index."""


class RunSaver:
    """A launch's saves, and what the last one held. All is collective, construction included.

    A script can edit weights, `extra`, buffers and schedulers without a step, so hashes tell.
    """

    def __init__(
        self,
        path: Path,
        opt: Trainable,
        folder: RunFolder,
        logger: RunLogger,
        extra: Any,
        *,
        has_audits: bool,
    ) -> None:
        self._path, self._opt, self._folder, self._logger = path, opt, folder, logger
        self._engine = engine = engine_of(opt)
        self._world = world = engine.comms.world
        restored = folder.take_run_state()
        self.tracker = Tracker(engine, folder, restored.get("tracked", {}))
        self.replay = Replay(self.tracker.parts, world, folder.resumed_step, restored)
        self.replay.note_restored()
        self.audits: dict[str, int] = restored.get("audits", {}) if has_audits else {}
        """The Auditor's record."""
        self._first_entries: dict[str, str] | None = (
            {} if folder.resumed_step is None else _entries_of(extra)
        )
        """The hashes of `extra` as it was restored. None once ranks were found to differ."""
        self._note_saved(self._values(extra).hash, hash_state=folder.saved_step is not None)

    def track(self, name: str, tracked: Any) -> None:
        was_saved = name in self._folder.unclaimed_optimizers()
        self.tracker.add(name, tracked)
        self.replay.note_restored()
        if was_saved and name in self.tracker.engines and self._state_hashes:
            self._state_hashes[name] = _hash_of(self.tracker.engines[name])

    def check(self, extra: Any) -> None:
        """Raise now if `extra` cannot be saved, and not first at a save that is hours away."""
        self.tracker.warn_of_untracked()
        if self._checked(extra).is_large:
            self.save(extra, wait=True)

    def save(self, extra: Any, *, wait: bool) -> None:
        with self._engine.clock.checkpoint:
            self._logger.sync()
            values = self._checked(extra)
            try:  # Only a save can tell whether a large one fits, while a rescue is still possible.
                self._folder.save(extra, values.run, wait=wait or values.is_large)
            except HpcshardError as error:
                if values.is_large:
                    self._rescue(error)
                raise
            # Hashing the state would lengthen the pause that a background save is there to avoid.
            self._note_saved(values.hash, hash_state=wait)

    def save_changes(self, extra: Any, *, edits_possible: bool = True) -> None:
        """Commit whatever the last save lacks: steps, or a script's edits."""
        with self._engine.clock.checkpoint:
            self._folder.finish_pending()
            is_saved = self._folder.saved_step == self._engine.steps_taken
            if not is_saved or (edits_possible and self._was_edited(self._checked(extra).hash)):
                self.save(extra, wait=True)

    def _note_saved(self, values_hash: str, *, hash_state: bool) -> None:
        """A state that was not hashed counts as edited."""
        self._values_hash = values_hash
        self._state_hashes = self._hash_states() if hash_state else None
        self.saved_at = time.monotonic()

    def _was_edited(self, values_hash: str) -> bool:
        is_same = self._state_hashes is not None and self._hash_states() == self._state_hashes
        is_same &= values_hash == self._values_hash
        return self._world.first_rank_with(not is_same) is not None

    def _checked(self, extra: Any) -> _Values:
        try:
            values = self._values(extra)
        except HpcshardError as error:
            self._rescue(error)
        self._warn_if_ranks_differ(extra)
        return values

    def _rescue(self, error: HpcshardError) -> NoReturn:
        """Save all but `extra`, unless nothing else is new, and raise."""
        step = self._engine.steps_taken
        if step == 0 or (
            step == self._folder.saved_step and not self._was_edited(self._values_hash)
        ):
            raise error
        self._folder.confirm_lease()
        save(rescue := self._path / f"without-extra-{step}", self._opt)
        raise HpcshardError(
            f"{error}. All but run.extra and what the run tracks was saved in {rescue}"
        ) from None

    def _values(self, extra: Any) -> _Values:
        tracked = self.tracker.dump()
        run: dict[str, Any] = self.replay.dump(self._engine.steps_taken)
        with self._world.failing_together():
            if self._world.rank == 0 and not isinstance(extra, dict):
                raise HpcshardError(f"run.extra must stay a dict, but is a {type(extra).__name__}")
            named = {"run.extra": extra, "run.track": dict(sorted(tracked.items()))}
            found = [fingerprint(*item) for item in named.items() if self._world.rank == 0]
        size = self._world.broadcast(sum(one.index_bytes for one in found))
        run |= {"tracked": tracked} if tracked else {}
        run |= {"audits": dict(self.audits)} if self.audits else {}
        return _Values(
            run or None, "".join(one.hash for one in found), size > index.MAX_INDEX_BYTES // 2
        )

    def _warn_if_ranks_differ(self, extra: Any) -> None:
        """Values that only rank 0 sets are no loss."""
        world, at_first = self._world, self._first_entries
        if at_first is None or world.size == 1:
            return
        own = _entries_of(extra)
        kept = world.broadcast(own)
        lost = [key for key in own if own[key] not in (kept.get(key), at_first.get(key))]
        if (first := world.first_rank_with(bool(lost))) is not None:
            rank, keys = world.broadcast((world.job_rank, lost), first)
            self._first_entries = None
            world.warn(
                f"{listed(keys)} in run.extra is not the same on rank {rank} as on rank 0, but a "
                "resume gives rank 0's to all. For a place in the data, use hpcshard.torch.Loader"
            )

    def _hash_states(self) -> dict[str, bytes]:
        return {name: _hash_of(engine) for name, engine in self.tracker.engines.items()}


def _hash_of(engine: Engine) -> bytes:
    """Of all that this rank would write for it. Collective."""
    hasher = xxhash.xxh3_128(str(engine.steps_taken).encode())
    engine.wait_for_weights()
    with engine.comms.world.failing_together():
        for bucket in engine.layout.stored_buckets:
            for slot in engine.slots(bucket):
                hasher.update(engine.read(bucket, slot).view(np.uint8).data)
        for name in engine.whole.held:
            hasher.update(
                fingerprint(name, engine.whole.optimizer_of[name].dump(name)).hash.encode()
            )
        for name, attached in (*engine.stateful.items(), *engine.buffers.items()):
            value = attached.dump()
            if engine.comms.replicas.rank == 0:
                hasher.update(fingerprint(name, value).hash.encode())
    return hasher.digest()


def _entries_of(extra: Any) -> dict[str, str]:
    """A hash for each entry that can be saved. Only rank 0's all have to be."""
    hashes = {}
    for key, value in extra.items() if isinstance(extra, dict) else ():
        with contextlib.suppress(HpcshardError):
            hashes[str(key)] = fingerprint("run.extra", value).hash
    return hashes
