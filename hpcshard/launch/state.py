"""What the supervisor remembers across relaunches and requeues, and where it keeps that."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hpcshard.checkpoint.outage import is_cut_off, mount_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import (
    Mailbox,
    ResizeRequest,
    Status,
    decisive,
    read_record,
    write_record,
)
from hpcshard.launch.schedulers.base import Scheduler

MOST_STALLS = 3
_USEFUL_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 60.0
_COLD_START_SECONDS = 120.0  # New nodes have nothing in their caches.
_NFS_CACHE_SECONDS = 60.0  # Linux's default for acregmax and acdirmax.


class RestartState(msgspec.Struct, forbid_unknown_fields=True):
    """The counts that decide when to relaunch, and when to give up."""

    threads: int
    launches: int = 0
    restarts: int = 0
    """Relaunches after a failure. Planned stops are free."""
    stalls: int = 0
    """Launches that ended, since the last progress, through a fault of the job's own."""
    saved: dict[str, int] = msgspec.field(default_factory=dict)
    """The newest checkpoint's step in each run folder."""
    first_failure: tuple[int, str] | None = None
    """The exit status and error of the first failure since the last progress."""
    resize: ResizeRequest | None = msgspec.field(default=None, name="wish")
    """What the job last asked to be relaunched on."""
    quick_resizes: int = msgspec.field(default=0, name="hasty_wishes")
    """Requests in a row that each ended a launch after a single step."""
    startup_seconds: float | None = None
    """The longest that a launch has taken to open its Run. None until one has."""
    set_aside: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The hosts that an audit has found to compute wrongly."""

    def note(self, *statuses: Status, planned_after: float = 0.0) -> bool:
        """Whether the launch made progress: a checkpoint newer than any before it.

        `planned_after` is for how many seconds it ran, if it then stopped as planned.
        """
        # With no Run to tell, take the command's word for it, unless it was too quick.
        has_advanced = not statuses and planned_after > _USEFUL_SECONDS
        for status in statuses:
            has_advanced |= status.saved_step > self.saved.get(status.folder, status.first_step)
            self.saved[status.folder] = status.saved_step
        if last := decisive(statuses):
            if last.saved_step > last.first_step + 1:
                self.quick_resizes = 0
            elif last.resize is not None:
                self.quick_resizes += 1
            self.resize = last.resize or self.resize
        if has_advanced:
            self.stalls, self.first_failure = 0, None
        return has_advanced

    def note_startup(self, seconds: float) -> None:
        self.startup_seconds = max(self.startup_seconds or 0.0, seconds)

    def startup_limit(self, hang_timeout: float | None) -> float | None:
        """Only an earlier launch can show that the command opens a Run, and how soon."""
        if hang_timeout is None or self.startup_seconds is None:
            return None
        return 3 * self.startup_seconds + hang_timeout + _COLD_START_SECONDS

    @property
    def is_stuck(self) -> bool:
        return self.stalls >= MOST_STALLS

    @property
    def pause(self) -> float:
        """Seconds before a relaunch: none after progress, else doubling with each restart."""
        doubled: float = min(2 ** (self.restarts - 1), _LONGEST_PAUSE_SECONDS)
        return doubled if self.stalls > 1 else 0.0


class StateFolder:
    """The supervisor's folder. A batch job finds its own again after a requeue."""

    def __init__(
        self, parent: Path, scheduler: Scheduler, command: Sequence[str], threads: int
    ) -> None:
        parent = parent.absolute()
        try:
            if scheduler.is_batch:
                tag = zlib.crc32(os.fsencode("\0".join(command)))  # A job may launch several.
                self.path = parent / f".hpcshard-launch-{scheduler.first_job_id}-{tag:08x}"
                if scheduler.is_first_run:
                    self.remove()  # Job numbers come round again.
                self.path.mkdir(parents=True, exist_ok=True)
            else:
                parent.mkdir(parents=True, exist_ok=True)
                self.path = Path(tempfile.mkdtemp(prefix=".hpcshard-launch-", dir=parent))
        except OSError as error:
            raise HpcshardError(
                f"cannot write in {parent}: {error.strerror}. Name a folder that all nodes share "
                "with --state-dir"
            ) from None
        self._file, self._mount = self.path / "ledger.json", mount_of(self.path)
        self.state = read_record(self._file, RestartState) or RestartState(threads)

    def next_mailbox(self) -> Mailbox:
        """A new one for each launch, so that a rank that outlived its own cannot confuse it."""
        last = Mailbox(self.path / str(self.state.launches))
        runs = read_record(last.earlier_runs, dict[str, Status]) or {}
        runs |= {status.folder: status for status in last.statuses().values()}
        self.state.launches += 1
        mailbox = Mailbox(self.path / str(self.state.launches))
        mailbox.create()
        if runs:
            write_record(mailbox.earlier_runs, runs)
        self.save()
        shutil.rmtree(last.folder, ignore_errors=True)
        return mailbox

    @property
    def lag(self) -> float:
        """For how many seconds this host may miss what another has written here."""
        return _NFS_CACHE_SECONDS * self._mount.startswith("nfs")

    def is_away(self) -> bool:
        is_read_only = os.access(self.path, os.F_OK) and not os.access(self.path, os.W_OK)
        return is_read_only or is_cut_off(self._file, self._mount)

    def save(self) -> None:
        write_record(self._file, self.state)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
