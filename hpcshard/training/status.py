"""How a launch of a run is doing and how it ended, in the three files that tell of it.

`launches/N.json` is for the report, `stop.json` for scripts, and the mailbox for the supervisor.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import UNSET, UnsetType

from hpcshard.checkpoint import outage
from hpcshard.core.clock import PHASES
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import (
    EARLIER_RUNS_VARIABLE,
    MAILBOX_VARIABLE,
    Mailbox,
    RankOnHost,
    ResizeRequest,
    Status,
    read_record,
    write_record,
)
from hpcshard.launch.placement import AvailableHosts
from hpcshard.launch.requests import Requests
from hpcshard.training.metrics import WarnOnce

AXES = ("data", "sharding", "pipeline")
LAUNCHES, _STOP_RECORD = "launches", "stop.json"
_POLL_SECONDS = 0.2
_LONGEST_BEAT_SECONDS = 10.0

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Number = _Count | Annotated[float, msgspec.Meta(ge=0, lt=2**53)]


class Ending(NamedTuple):
    """How a launch ended. One that was killed has none."""

    state: Literal["finished", "stopped", "hung", "failed"]
    """`failed` means an exception on rank 0, which the script may yet catch."""
    step: int
    reason: str | None = None
    resize: ResizeRequest | None = None
    is_final: bool = False
    """Whether the user has stopped it, so that it must not be brought back."""
    faulty: Sequence[RankOnHost] = ()
    """The ranks that an audit has found to compute wrongly."""


class RankTimes(TypedDict):
    rank: _Count
    host: str
    stage: _Count
    microbatches: _Count | None
    time_split: dict[str, _Number]
    against_peers: _Number | None


class Launch(msgspec.Struct, kw_only=True):
    """The record of one launch: what it ran on, how it ended, and which ranks were slowest."""

    ranks: _Count
    nodes: _Count
    mesh: dict[str, _Count]
    auto: dict[str, Any] | None = None
    """Why the mesh was chosen, if it was chosen automatically."""
    batch: _Count | None = None
    """The samples of a step, if the run has a sampler."""
    scheduler: str | UnsetType | None = UNSET
    job: str | UnsetType | None = UNSET
    claim: str | UnsetType = UNSET
    """The token of its claim on the folder. It tells this launch from a later one that resumes."""
    deadline: _Number | UnsetType | None = UNSET
    """The Unix time at which its allocation ends."""
    total: _Count | UnsetType = UNSET
    """The step at which its latest loop ends."""
    first_step: _Count
    began: _Number
    """The Unix time at which it was ready for its first step."""
    resume_seconds: _Number
    redone_steps: _Count
    """Steps after `first_step` that earlier launches took in vain."""
    redone_seconds: _Number
    step: _Count
    time: _Number
    """When `step`, its last, ended. While it is running, both lag behind the metrics."""
    state: str
    """Running, then its Ending's state, or killed."""
    reason: str | None = None
    slowest: list[RankTimes]
    audits_passed: _Count | UnsetType = UNSET
    """In the steps that stand, over all launches."""
    trusted_step: _Count | UnsetType = UNSET
    """That of the last clean audit."""
    hosts_set_aside: list[str] | UnsetType = UNSET
    """Those that audits have told a supervisor to go on without, over all launches."""

    def __post_init__(self) -> None:
        if {*AXES} - {*self.mesh} or any({*PHASES} - {*r["time_split"]} for r in self.slowest):
            raise ValueError("an axis or a phase is missing")

    def catch_up(self, run: Path, last_line: dict[str, Any] | None) -> None:
        """Take from the run's other files what a launch that did not end in order left unsaid."""
        if self.state != "running":
            return
        if last_line and last_line["step"] > self.step:
            self.step, moment = last_line["step"], last_line.get("time", 0)
            if type(moment) in (int, float) and self.time < moment < 2**53:  # It may be a user's.
                self.time = moment
        stop = read_record(run / _STOP_RECORD, dict[str, Any]) or {}
        if stop.get("state") == "hung":
            self.state, self.reason = "hung", str(stop.get("reason"))


class RunStatus:
    """The writer of the three files. A file that is out of reach costs a warning, never the run.

    Every rank has one, since any may report a hang. All else happens only after rank 0's `begin`.
    """

    def __init__(
        self,
        run: Path,
        step: int,
        ranks: int,
        hang_timeout: float | None,
        member: int = 0,
        checkpoint: int | None = None,
    ) -> None:
        self.run, self.first_step, self.hang_timeout = run, step, hang_timeout
        self._ranks, self._member = ranks, member
        given = os.environ.get(MAILBOX_VARIABLE)
        self._mailbox = Mailbox(Path(given)) if given else None
        self._status = Status(
            "running", str(run), step, step, hang_timeout=hang_timeout, checkpoint=checkpoint or 0
        )
        self._lock = threading.Lock()  # The watchdog posts from its own thread.
        self._next_poll = self._next_beat = 0.0
        self._request: str | None = None
        self.launch: Launch | None = None
        self.trusted_before = 0
        """The `trusted_step` of the launch before, after `begin`."""
        self.requests: Requests | None = None
        self._warn_once = WarnOnce(
            lambda error: (
                f"the run cannot report its state: {error}. Its folder and the "
                "--state-dir of `hpcshard launch` must be writable from every node"
            )
        )
        self._warn_of_record = WarnOnce(
            lambda e: f"the report will lack {self._path}: {e.strerror}"
        )

    def begin(self, launch: Launch, last_line: dict[str, Any] | None) -> None:
        """Complete the record of the launch before, whose metrics ended in `last_line`."""
        number, path = max(_launch_files(self.run).items(), default=(0, None))
        self.launch, self._path = launch, self.run / LAUNCHES / f"{number + 1}.json"
        before = read_record(path, Launch) if path else None
        if before:
            launch.hosts_set_aside = before.hosts_set_aside
            self.trusted_before = before.trusted_step or 0
        if path and before and before.state == "running":
            before.catch_up(self.run, last_line)
            before.time = min(before.time, time.time())
            if before.state == "running":
                before.state = "killed"
            with self._warn_of_record:
                write_record(path, before)
        self.requests = Requests(self.run)  # First, since the record says that it listens.
        self.write_launch()
        with self._warn_once:
            (self.run / _STOP_RECORD).unlink(missing_ok=True)
        self._post(mount=outage.mount_of(self.run))

    def write_launch(self) -> None:
        with self._warn_of_record:
            self._path.parent.mkdir(exist_ok=True)
            write_record(self._path, self.launch)

    def update_launch(self, **facts: float | None) -> None:
        if self.launch and any(getattr(self.launch, key) != new for key, new in facts.items()):
            for key, new in facts.items():
                setattr(self.launch, key, new)
            self.write_launch()

    def note_saves(self, saved_step: int | None, committed_step: int | None) -> None:
        """Tell the supervisor of a new checkpoint, begun or committed."""
        now = self.first_step if saved_step is None else saved_step, committed_step or 0
        if self.launch and now != (self._status.saved_step, self._status.checkpoint):
            self._post(saved_step=now[0], checkpoint=now[1])

    def stop_request(self) -> str | None:
        """Why the supervisor wants a stop, if it does."""
        if self._mailbox and self._request is None and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            with self._warn_once:
                self._request = self._mailbox.request()
        return self._request

    def forbid_relaunch(self, reason: str) -> None:
        if self._mailbox and self.launch:
            self._mailbox.forbid_relaunch(reason)

    def available_hosts(self) -> AvailableHosts:
        if self._mailbox is None:
            raise HpcshardError("only a job that `hpcshard launch` started can be brought back")
        if (found := read_record(self._mailbox.available_hosts, AvailableHosts)) is None:
            raise HpcshardError(
                f"{self._mailbox.available_hosts} cannot be read. Give `hpcshard launch` a "
                "--state-dir that all nodes share"
            )
        return found

    def heartbeat(self) -> None:
        if self.launch and self.hang_timeout and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + min(self.hang_timeout / 4, _LONGEST_BEAT_SECONDS)
            self._post(beats=self._status.beats + 1)

    def end(self, ending: Ending) -> None:
        """Write the ending down, in each file's own form."""
        state, step, reason, resize, is_final, faulty = ending
        if self.requests:
            self.requests.close(keeps_stop=not is_final and state != "finished")
        if self.launch:
            self.launch.state, self.launch.reason = state, reason
            if faulty and self._mailbox:
                hosts = [*(self.launch.hosts_set_aside or ()), *(rank.host for rank in faulty)]
                self.launch.hosts_set_aside = list(dict.fromkeys(hosts))
            self.write_launch()
        elif state != "hung":  # Rank 0 speaks for all, but it may be the frozen one.
            return
        if state == "failed":  # The script goes on, so silence is no hang, and exiting no crash.
            self._post(state="left", faulty=list(faulty) or UNSET)
            return
        stop: dict[str, Any] = {
            "state": state,
            "step": step,
            "reason": reason,
            "ranks": self._ranks,
        }
        if resize is not None:
            stop["relaunch"] = resize
        with self._warn_once:
            write_record(self.run / _STOP_RECORD, stop | {"time": round(time.time(), 3)})
        saved_step = self._status.saved_step if state == "hung" else step
        self._post(
            state=state,
            saved_step=saved_step,
            reason=reason,
            resize=resize,
            is_final=is_final or UNSET,
        )

    def close(self) -> None:
        if self.launch and self.launch.state == "running":
            self.end(Ending("failed", self.launch.step))

    def _post(self, **changes: Any) -> None:
        with self._lock, self._warn_once:
            self._status = msgspec.structs.replace(self._status, **changes)
            if self._mailbox:
                self._mailbox.post(self._status, self._member)


def wait_for_earlier_run(run: Path, is_stopping: Callable[[], bool]) -> None:
    """Raise unless the folder holds what the supervisor's earlier launches left in it, in time."""
    if not (given := os.environ.get(EARLIER_RUNS_VARIABLE)):
        return

    def is_gone() -> bool:
        runs = read_record(Path(given), dict[str, Status])
        return runs is None or (str(run) in runs and outage.is_away(runs[str(run)]))

    if not outage.wait_out(run, is_gone, is_stopping):
        raise HpcshardError(
            f"{run} lacks what this job saved there before or is read-only, or else {given} cannot "
            f"be read. Check that their file systems are mounted on {socket.gethostname()}. To "
            "start over on purpose, start `hpcshard launch` anew"
        )


def read_launches(run: Path) -> dict[int, Launch]:
    """By number, in order. Damaged records are left out."""
    found = ((n, read_record(path, Launch)) for n, path in sorted(_launch_files(run).items()))
    return {number: launch for number, launch in found if launch}


def last_launch_number(run: Path) -> int:
    return max(_launch_files(run), default=0)


def last_launch(run: Path) -> Launch | None:
    """The last whose record is sound."""
    newest_first = sorted(_launch_files(run).items(), reverse=True)
    return next(filter(None, (read_record(path, Launch) for _, path in newest_first)), None)


def end_records_at(run: Path, step: int, reason: str, audits_passed: int | None) -> None:
    """Make a run's records those of one that has stopped at an earlier step."""
    (run / _STOP_RECORD).unlink(missing_ok=True)
    for _, path in sorted(_launch_files(run).items(), reverse=True):
        launch = read_record(path, Launch)
        if launch and (launch.first_step < step or launch.first_step == step == launch.step):
            launch.step, launch.state, launch.reason = step, "stopped", reason
            launch.audits_passed = UNSET if audits_passed is None else audits_passed
            write_record(path, launch)
            return
        path.unlink()


def _launch_files(run: Path) -> dict[int, Path]:
    paths = (run / LAUNCHES).glob("*.json")
    return {int(path.stem): path for path in paths if path.stem.isdecimal()}
