"""Saves a run when it holds anything new, and rescues the rest if `run.extra` cannot be saved."""

import json
import time
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import xxhash

from hpcshard.checkpoint import index
from hpcshard.checkpoint.api import save
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import encode
from hpcshard.sharding.engine import Trainable, engine_of
from hpcshard.training.logger import RunLogger

_ENTRY_BYTES = 256  # More than the index takes to describe an array.


class RunSaver:
    """A launch's saves, and what the last one held. All is collective, construction included.

    A script can edit weights, `extra`, buffers and schedulers without a step, so hashes tell.
    """

    def __init__(
        self, path: Path, opt: Trainable, folder: RunFolder, logger: RunLogger, extra: Any
    ) -> None:
        self._path, self._opt, self._folder, self._logger = path, opt, folder, logger
        self._engine = engine_of(opt)
        self._world = self._engine.comms.world
        with self._world.failing_together():
            extra_hash, _ = self._hash_of_extra(extra)
        self._note_saved(extra_hash, hash_state=folder.saved_step is not None)

    def check(self, extra: Any) -> None:
        """Raise now if `extra` cannot be saved, and not first at a save that is hours away."""
        if self._checked(extra)[1]:
            self.save(extra, wait=True)

    def save(self, extra: Any, *, wait: bool) -> None:
        with self._engine.clock.checkpoint:
            self._logger.sync()
            extra_hash, is_large = self._checked(extra)
            try:  # Only a save can tell whether a large one fits, while a rescue is still possible.
                self._folder.save(extra, wait=wait or is_large)
            except HpcshardError as error:
                if is_large:
                    self._rescue(error)
                raise
            # Hashing the state would lengthen the pause that a background save is there to avoid.
            self._note_saved(extra_hash, hash_state=wait)

    def save_changes(self, extra: Any, *, edits_possible: bool = True) -> None:
        """Commit whatever the last save lacks: steps, or a script's edits."""
        with self._engine.clock.checkpoint:
            self._folder.finish_pending()
            is_saved = self._folder.saved_step == self._engine.steps_taken
            if not is_saved or (edits_possible and self._was_edited(self._checked(extra)[0])):
                self.save(extra, wait=True)

    def _note_saved(self, extra_hash: bytes, *, hash_state: bool) -> None:
        """A state that was not hashed counts as edited."""
        self._extra_hash, self._state_hash = extra_hash, self._hash_state() if hash_state else None
        self.saved_at = time.monotonic()

    def _was_edited(self, extra_hash: bytes) -> bool:
        is_same = self._state_hash is not None and self._hash_state() == self._state_hash
        return (
            self._world.first_rank_with(not is_same or extra_hash != self._extra_hash) is not None
        )

    def _checked(self, extra: Any) -> tuple[bytes, bool]:
        """The hash of `extra`, and whether it may be too large for the index."""
        try:
            with self._world.failing_together():
                extra_hash, size = self._hash_of_extra(extra)
        except HpcshardError as error:
            self._rescue(error)
        return extra_hash, self._world.broadcast(size > index.MAX_INDEX_BYTES // 2)

    def _rescue(self, error: HpcshardError) -> NoReturn:
        """Save all but `extra`, unless nothing else is new, and raise."""
        step = self._engine.steps_taken
        if step == 0 or (
            step == self._folder.saved_step and not self._was_edited(self._extra_hash)
        ):
            raise error
        self._folder.confirm_lease()
        save(rescue := self._path / f"without-extra-{step}", self._opt)
        raise HpcshardError(f"{error}. All but run.extra was saved in {rescue}") from None

    def _hash_of_extra(self, extra: Any) -> tuple[bytes, int]:
        if self._world.rank == 0 and not isinstance(extra, dict):
            raise HpcshardError(f"run.extra must stay a dict, but is a {type(extra).__name__}")
        return _hashed("run.extra", extra if self._world.rank == 0 else {})

    def _hash_state(self) -> bytes:
        """Of all that this rank would write, but for `extra`."""
        engine, hasher = self._engine, xxhash.xxh3_128()
        engine.wait_for_weights()
        with self._world.failing_together():
            for bucket in engine.layout.stored_buckets:
                for slot in engine.slots(bucket):
                    hasher.update(engine.read(bucket, slot).view(np.uint8).data)
            for name in engine.whole.held:
                hasher.update(_hashed(name, engine.whole.optimizer_of[name].dump(name))[0])
            for name, attached in (*engine.stateful.items(), *engine.buffers.items()):
                value = attached.dump()
                if engine.comms.replicas.rank == 0:
                    hasher.update(_hashed(name, value)[0])
        return hasher.digest()


def _hashed(name: str, value: Any) -> tuple[bytes, int]:
    """A hash of `value`, and the most bytes it takes in an index. Raises if it cannot be saved."""

    def describe(array: HostArray) -> str:
        contents = xxhash.xxh3_128_hexdigest(array.tobytes())
        return f"{array.dtype} {array.shape} {contents}".ljust(_ENTRY_BYTES)

    text = json.dumps(encode(name, value, describe)).encode()
    return xxhash.xxh3_128_digest(text), len(text)
