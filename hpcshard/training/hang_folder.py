"""The folder through which stalled ranks show each other their stacks, without MPI."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from hpcshard.core.records import read_record, write_record
from hpcshard.training.stacks import StackDump

FRESH_ROUNDS = 3
"""For how many rounds a dump that is not rewritten still counts as an answer."""


class HangFolder:
    """One rank's view of a launch's `hangs/` folder.

    In each round every rank rewrites its dump. The lowest that answers is the *judge*, and only it
    reads them all, or the file system would serve ranks² files.
    """

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        self.path, self._rank, self._ranks = path, rank, ranks
        self._round, self._has_posted = 0, False
        self._seen: dict[int, tuple[int, StackDump]] = {}
        """By rank: the round in which its dump last changed, and that dump."""
        self._thread = threading.Thread()

    def exchange(self, own: StackDump) -> dict[int, StackDump]:
        """Begin a round. Returns the answers of the last ones, with this rank's if it got out.

        The files are left to a thread, since the file system may be what hangs.
        """
        self._round += 1
        self._in_background(lambda: self._post_and_read(own))
        return self._answers(own.beat)

    def withdraw(self) -> None:
        """The job has gone on, so that the dump is of no more use."""
        if self._has_posted:
            self._in_background(self._remove)

    def close(self, seconds: float) -> None:
        for _ in range(2):
            if self._thread.is_alive():
                self._thread.join(seconds)
            self.withdraw()

    def post(self, own: StackDump) -> None:
        self._has_posted = True
        with contextlib.suppress(OSError):
            for folder in (self.path.parent, self.path):  # No more, in an empty mount point.
                folder.mkdir(exist_ok=True)
            write_record(self._file(self._rank), own)

    def read(self, ranks: Iterable[int]) -> dict[int, StackDump]:
        with contextlib.suppress(OSError):  # This makes NFS drop what it has cached.
            os.close(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))
        found = ((rank, read_record(self._file(rank), StackDump)) for rank in ranks)
        return {rank: dump for rank, dump in found if dump}

    def _post_and_read(self, own: StackDump) -> None:
        self.post(own)
        self._note([self._rank])
        if self._round > 1:  # In the first, the lower ranks have yet to write.
            for lower in reversed(range(self._rank)):
                self._note([lower])
                if self._is_fresh(lower, own.beat):
                    return
            self._note(range(self._rank + 1, self._ranks))

    def _note(self, ranks: Iterable[int]) -> None:
        for rank, dump in self.read(ranks).items():
            if rank not in self._seen or self._seen[rank][1] != dump:
                self._seen[rank] = self._round, dump

    def _is_fresh(self, rank: int, beat: int) -> bool:
        if (seen := self._seen.get(rank)) is None:
            return False
        return self._round - seen[0] <= FRESH_ROUNDS and seen[1].beat == beat

    def _answers(self, beat: int) -> dict[int, StackDump]:
        return {r: seen[1] for r, seen in self._seen.copy().items() if self._is_fresh(r, beat)}

    def _remove(self) -> None:
        self._has_posted, self._round, self._seen = False, 0, {}
        with contextlib.suppress(OSError):
            self._file(self._rank).unlink()
            self.path.rmdir()
            self.path.parent.rmdir()

    def _in_background(self, work: Callable[[], None]) -> None:
        if not self._thread.is_alive():
            self._thread = threading.Thread(target=work, name="hpcshard-hangs", daemon=True)
            self._thread.start()

    def _file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"
