"""The small files through which a job and its supervisor talk, and their names.

Files, because a signal cannot say why it was sent, and kills a rank that is still starting.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

MAILBOX_VARIABLE = "HPCSHARD_MAILBOX"
EARLIER_RUNS_VARIABLE = "HPCSHARD_EARLIER_RUNS"
"""Set to the mailbox's `earlier_runs` if there are any: a job cannot tell missing from away."""
HANG_TIMEOUT_VARIABLE = "HPCSHARD_HANG_TIMEOUT"

STOPPED_EARLY = 75
"""The exit status of a run that saved and wants to be relaunched: EX_TEMPFAIL."""
HUNG = 124
"""The exit status of a job that made no progress, as from timeout(1)."""

ResizeRequest = int | dict[str, int]
"""What a job wants to be relaunched on: a number of ranks, or the number on each host."""

_STATUS = re.compile(r"status(?:-([0-9]+)-[0-9a-f]+)?\.json")
_URGENCY = {"left": 1, "stopped": 2, "running": 3, "hung": 4}
_MOST_LEVELS = 32  # No record comes near it, and readers may then recurse freely.


def write_record(path: Path, record: object) -> None:
    """Write JSON, and replace the file in one move, so that no reader sees half of it."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(msgspec.to_builtins(record)) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_record(path: Path, kind: type[T]) -> T | None:
    """A JSON file as a `kind`. None if it is missing or damaged."""
    try:
        content = json_object(path.read_bytes())
        return msgspec.convert(content, kind) if _is_shallow(content, _MOST_LEVELS) else None
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def json_object(text: bytes) -> dict[str, Any] | None:
    """None unless `text` is one whole JSON object."""
    try:
        # msgspec's own parser refuses NaN, and the escapes of a file name that is not UTF-8.
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


class RankOnHost(NamedTuple):
    """A process, as messages name it."""

    rank: int
    host: str
    task: int
    """Its number in the whole job, of which a mesh may be a part."""

    def __repr__(self) -> str:
        return f"rank {self.rank} on {self.host}"


class Status(msgspec.Struct, frozen=True, rename={"resize": "wish"}):
    """What a run last told its supervisor."""

    state: str
    """One of running, finished, stopped, hung, and left: by an exception."""
    folder: str
    first_step: int
    saved_step: int
    reason: str | None = None
    hang_timeout: float | None = None
    beats: int = 0
    """Counts up for as long as rank 0's watchdog is alive."""
    resize: ResizeRequest | None = None
    """Set if it stopped in order to be relaunched."""
    checkpoint: int | msgspec.UnsetType = msgspec.UNSET
    """The step of the newest committed checkpoint, or 0. `saved_step` may be ahead of it."""
    mount: str | msgspec.UnsetType = msgspec.UNSET
    """The file system that held the folder."""
    is_final: bool | msgspec.UnsetType = msgspec.UNSET
    """Set if the user stopped it, with `hpcshard stop`."""
    faulty: list[RankOnHost] | msgspec.UnsetType = msgspec.UNSET
    """Set if an audit has found that these compute wrongly."""


class Mailbox:
    """One launch's folder: each run's rank 0 writes a status, and the supervisor the other files.

    A job may hold several runs, one after another or side by side. Those whose rank 0 is the same
    process belong to one *member*, which has that process's number in the job.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._request = folder / "request"
        self._no_relaunch = folder / "no-relaunch"
        self.available_hosts = folder / "offer.json"
        self.earlier_runs = folder / "earlier.json"
        """The last status of each run folder in the launches before."""

    def create(self) -> None:
        # NFS may go on denying a new file for a minute, but shows new content at the next open.
        self.folder.mkdir(parents=True, exist_ok=True)
        self._request.write_bytes(b"")
        self._no_relaunch.write_bytes(b"")

    def ask_to_stop(self, reason: str) -> None:
        self._request.write_bytes(os.fsencode(reason) + b"\n")

    def request(self) -> str | None:
        """Why the supervisor wants the job to save and stop, if it does."""
        text = self._request.read_text(encoding="utf-8", errors="replace")
        return text[:-1] if text.endswith("\n") else None

    def forbid_relaunch(self, reason: str) -> None:
        """Tell the supervisor that a failure from now on would only repeat. "" takes it back."""
        with contextlib.suppress(OSError):
            self._no_relaunch.write_text(reason, encoding="utf-8")

    def no_relaunch(self) -> str:
        """Why a failure of this launch is final, if it is."""
        try:
            return self._no_relaunch.read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def post(self, status: Status, member: int = 0) -> None:
        run = hashlib.sha256(os.fsencode(status.folder)).hexdigest()[:16]
        write_record(self.folder / f"status-{member}-{run}.json", status)

    def statuses(self) -> dict[tuple[int, str], Status]:
        """By member and run folder."""
        found = {}
        # For up to a minute, NFS may miss a new file, or open the one that it replaced. It looks
        # again once this host has changed the folder.
        with contextlib.suppress(OSError):
            (self.folder / ".refresh").touch()
            (self.folder / ".refresh").unlink()
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.iterdir()):
                if (match := _STATUS.fullmatch(path.name)) and (it := read_record(path, Status)):
                    found[int(match[1] or 0), it.folder] = it
        return found

    def status(self) -> Status | None:
        return decisive(self.statuses().values())


def decisive(statuses: Iterable[Status]) -> Status | None:
    """The one that speaks for a job: that of the run which is furthest from being finished."""
    return max(statuses, key=lambda it: (_URGENCY.get(it.state, 0), bool(it.resize)), default=None)
