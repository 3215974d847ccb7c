"""The file through which `hpcshard save` and `hpcshard stop` reach a live job's rank 0."""

import contextlib
import os
import time
from pathlib import Path

from hpcshard.checkpoint.files import explained

SAVE, STOP = "save", "stop"
REASON = "hpcshard stop"
"""Why a launch that was asked to stop has ended."""
_NAME = ".hpcshard-requests"
_POLL_SECONDS = 0.5


class Requests:
    """A launch's end of the file, which has a line for each request. Errors cost only those."""

    def __init__(self, run: Path) -> None:
        self._path, self._taken, self._next_poll = run / _NAME, 0, 0.0
        self._pending: set[str] = set()
        self.close(keeps_stop=False)
        # NFS may go on denying a new file for a minute, but shows new content at the next open.
        with contextlib.suppress(OSError):
            self._path.touch()

    def has(self, request: str) -> bool:
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            with contextlib.suppress(OSError):
                lines = _lines(self._path)
                self._pending.update(lines[self._taken :])
                self._taken = len(lines)
        return request in self._pending

    def take(self, request: str) -> bool:
        """Whether it has come since it was last taken."""
        has_come = self.has(request)
        self._pending.discard(request)
        return has_come

    def close(self, *, keeps_stop: bool) -> None:
        """A stop that the launch has not served can be kept, for the supervisor to find."""
        if not (keeps_stop and has_unserved_stop(self._path.parent)):
            with contextlib.suppress(OSError):
                self._path.unlink()


def has_unserved_stop(run: Path) -> bool:
    """Whether the run's last launch was asked to stop, but then ended for another reason."""
    try:
        return STOP in _lines(run / _NAME)
    except OSError:
        return False


def _lines(path: Path) -> list[str]:
    return path.read_text("ascii", "replace").split("\n")[:-1]


def send(run: Path, request: str) -> bool:
    """False if no job is listening yet."""
    with explained("write", run / _NAME):
        try:
            descriptor = os.open(run / _NAME, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            return False
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            file.write(f"{request}\n")
    return True
