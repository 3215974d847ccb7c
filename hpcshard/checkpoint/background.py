"""A save that goes on in a thread while training continues.

The thread calls neither MPI nor HDF5. Rank 0's thread commits as soon as it knows that all files
are on disk: from the folder's listing, or from the ranks' next `poll`, whichever comes first.
So a long step or evaluation does not hold the commit up.
"""

import threading
import time
from collections.abc import Callable

import numpy as np

from hpcshard.checkpoint.saving import Save
from hpcshard.comm.consensus import Group
from hpcshard.core.errors import HpcshardError

_FIRST_LOOK_SECONDS, _SLOWEST_LOOK_SECONDS = 0.005, 1.0


class BackgroundSave:
    def __init__(self, save: Save, commit: Callable[[Save], None], world: Group) -> None:
        self._save, self._commit, self._world = save, commit, world
        self._error: HpcshardError | None = None
        self._written = threading.Event()
        self._decided = threading.Event()
        self.ended_at = 0.0
        """The `time.monotonic` at which this rank's work was done."""
        self._thread = threading.Thread(target=self._work, name="hpcshard-save", daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Whether it is committed or has failed, so that `finish` is quick. Collective."""
        flags = np.array([self._thread.is_alive(), not self._written.is_set(), 0], np.int64)
        flags[2] = self._error is not None  # Read last: an error is set before the others change.
        self._world.max_in_place(flags)
        running, writing, failed = flags
        if not writing and not failed:
            self._decided.set()
        return bool(failed or not running)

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
        while save.index and save.destination.missing(save.index):
            if self._decided.wait(pause):
                break
            pause = min(2 * pause, _SLOWEST_LOOK_SECONDS)
        return not save.cancelled.is_set()
