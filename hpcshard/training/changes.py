"""Tells whether a run holds anything that its last save does not: steps, or a user's edits."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcshard.checkpoint.api import save
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.checkpoint.values import encode
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine, Trainable, engine_of
from hpcshard.sharding.state import WEIGHT


class Changes:
    """Every method but `note_saved` is collective."""

    def __init__(self, opt: Trainable, folder: RunFolder, path: Path) -> None:
        self._opt, self._folder, self._path = opt, folder, path
        self._engine = engine_of(opt)
        self._world = self._engine.comms.world

    def note_saved(self, extra_hash: bytes, *, hash_weights: bool) -> None:
        """Weights that were not hashed count as edited."""
        self._extra = extra_hash
        self._weights = _weights_hash(self._engine) if hash_weights else None
        self._saved_at = time.monotonic()

    def are_older_than(self, seconds: float) -> bool:
        """Whether the last save is. One clock decides, so that all ranks agree."""
        return self._world.broadcast(time.monotonic() - self._saved_at >= seconds)

    def exist(self, extra: Any, *, edits_possible: bool) -> bool:
        if self._folder.saved_step != self._engine.steps_taken:
            return True
        if not edits_possible:
            return False
        differs = self.checked_hash(extra) != self._extra
        differs |= _weights_hash(self._engine) != self._weights
        return self._world.first_rank_with(differs) is not None

    def checked_hash(self, extra: Any) -> bytes:
        """If `extra` cannot be saved, this saves the training so far without it, and raises."""
        try:
            with self._world.failing_together():
                return _extra_hash(extra if self._world.rank == 0 else {})
        except HpcshardError as error:
            if self._engine.steps_taken in (0, self._folder.saved_step):
                raise
            rescue = self._path / f"without-extra-{self._engine.steps_taken}"
            save(rescue, self._opt)
            raise HpcshardError(f"{error}. All but run.extra was saved in {rescue}") from None


def _extra_hash(extra: Any) -> bytes:
    """Raises if a run could not save and restore `extra`."""

    def describe(array: HostArray) -> str:
        return f"{array.dtype} {array.shape} {xxhash.xxh3_128_hexdigest(array.tobytes())}"

    if not isinstance(extra, dict):
        raise HpcshardError(f"run.extra must stay a dict, but is a {type(extra).__name__}")
    return xxhash.xxh3_128_digest(json.dumps(encode("run.extra", extra, describe)).encode())


def _weights_hash(engine: Engine) -> bytes:
    """Of the slices that this rank would write."""
    hasher = xxhash.xxh3_128()
    for bucket in engine.layout.stored_buckets:
        hasher.update(engine.read(bucket, WEIGHT).view(np.uint8).data)
    return hasher.digest()
