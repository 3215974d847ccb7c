"""One live job to a run folder, without file locks. Rank 0 holds the lease. No MPI.

The lease is a numbered claim file, created exclusively and rewritten by a heartbeat. A newcomer
takes the next number once it knows that the holder is dead, or has seen its heartbeat stand still.
A holder that was only stalled finds its file gone, and stops before it commits or prunes anything.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hpcshard.checkpoint import outage
from hpcshard.checkpoint.files import explained, names_in
from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import MAILBOX_VARIABLE, json_object

BEAT_SECONDS = 0.5
STALE_SECONDS = 5.0
_BEATS_OF_PROOF = 3  # A job that is being killed can manage one or two more.
_VISIBLE_SECONDS = 10.0
_RECORD_BYTES = 1024
_NAME = re.compile(r"\.hpcshard-claim-([0-9]+)")


class BatchJob(NamedTuple):
    """The scheduler's job that a process belongs to."""

    scheduler: str
    id: str
    restarts: int


NO_JOB = BatchJob("", "", 0)


class RunLease:
    """The right to write in a run folder. Making one raises if a live job holds it."""

    def __init__(self, run: Path, job: BatchJob = NO_JOB) -> None:
        self._run = run
        self._released = threading.Event()
        self.is_lost = False
        self.outages = 0
        """Counts up whenever the claim is found to be out of reach."""
        self._mount, self._has_given_up = outage.mount_of(run), False
        with explained("claim the run folder", run):
            self._identity = {"token": secrets.token_hex(8), **_this_process(job), **_marks_of(run)}
            while not self._try_to_take():
                time.sleep(secrets.randbelow(50) / 1000)
        self._thread = threading.Thread(target=self._beat, name="hpcshard-claim", daemon=True)
        self._thread.start()

    @property
    def proof(self) -> tuple[Path, str]:
        """The arguments of `require_shared`."""
        return self._path, self._identity["token"]

    def confirm(self) -> None:
        """Raise unless the lease is still this job's. Waits for a file system that is away."""
        with explained("check the claim on", self._run):
            while not self._has_given_up and self._look() is None:
                self._has_given_up = not outage.wait_out(self._run, lambda: self._look() is None)
        if self._has_given_up:
            raise HpcshardError(
                f"{self._run} has been out of reach for {outage.LONGEST_SECONDS:g} s. Start the "
                "job again once its file system is back"
            )
        if self.is_lost:
            raise HpcshardError(
                f"this job has lost its claim on {self._run}: the folder was removed, or another "
                "job took it over while this one stood still. Give each job a folder of its own"
            )

    def release(self) -> None:
        if os.getpid() == self._identity["pid"]:  # A forked child holds no lease.
            self._released.set()
            with contextlib.suppress(OSError):
                if self._is_mine():
                    self._path.unlink()

    def _try_to_take(self) -> bool:
        stale = claims_in(self._run)
        for path in stale.values():
            if (holder := _live_holder(path, self._identity, _BEATS_OF_PROOF)) is not None:
                scheduler = holder.get("scheduler", "batch")
                job = f", {scheduler} job {holder['job']}" if holder.get("job") else ""
                raise HpcshardError(
                    f"{self._run} is in use by a live job (process {holder.get('pid')} on "
                    f"{holder.get('host')}{job}). Stop that job, or give this one another folder"
                )
        self._path = self._run / f".hpcshard-claim-{max(stale, default=0) + 1}"
        try:
            file = self._path.open("xb")
        except FileExistsError:
            return False
        is_taken = False
        try:
            with file:
                file.write(self._record())
            if set(claims_in(self._run).values()) <= {self._path, *stale.values()}:
                for path in stale.values():
                    path.unlink(missing_ok=True)
                is_taken = True
        finally:
            if not is_taken:
                self._path.unlink(missing_ok=True)
        return is_taken

    def _beat(self) -> None:
        while not self.is_lost and not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):  # A hiccup is no loss: the next beat tells.
                if self._look():
                    with self._path.open("r+b") as file:  # NFS sends the bytes when it closes.
                        file.write(self._record())

    def _look(self) -> bool | None:
        """Whether the claim is still this job's. None while its file system is away."""
        try:
            if self.is_lost or self._is_mine():
                return not self.is_lost
        except OSError as error:
            if error.errno not in outage.SIGNS:
                raise
        else:
            # The last look is for a file system that came back between the first two.
            if not outage.is_cut_off(self._path, self._mount) and not self._is_mine():
                self.is_lost = True
                return False
        self.outages += 1
        return None

    def _is_mine(self) -> bool:
        return self._identity["token"].encode() in (_contents(self._path) or b"")

    def _record(self) -> bytes:
        """Of one length, with the changing field last, so that a rewrite cannot tear the rest."""
        return json.dumps({**self._identity, "time": time.time()}).encode().ljust(_RECORD_BYTES)


def require_shared(claim: Path, token: str) -> None:
    """Raise unless this process can use the very folder in which another has made `claim`."""
    run, give_up = claim.parent, time.monotonic() + _VISIBLE_SECONDS
    with explained("use the run folder", run):
        while token.encode() not in (_contents(claim) or b""):
            if time.monotonic() > give_up:
                raise HpcshardError(
                    f"{socket.gethostname()} cannot see the run folder {run} that rank 0 has. Put "
                    "it on a file system that all nodes share, and check that it is mounted"
                )
            for folder in reversed(claim.parents):  # Opening one makes NFS drop what it has cached.
                with contextlib.suppress(OSError):
                    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            time.sleep(BEAT_SECONDS / 5)
    if not os.access(run, os.W_OK):
        raise HpcshardError(
            f"{socket.gethostname()} cannot write in the run folder {run}. Check its permissions, "
            "and how it is mounted there"
        )


def claims_in(run: Path) -> dict[int, Path]:
    matches = filter(None, map(_NAME.fullmatch, names_in(run)))
    return {int(match[1]): run / match[0] for match in matches}


def live_token(run: Path) -> str | None:
    """That of the live job's claim, if any. On another node, it takes a look at the heartbeat."""
    me = _this_process(NO_JOB) | _marks_of(run) | {"supervisor": ""}
    holders = (_live_holder(path, me, 1) for path in claims_in(run).values())
    return next((str(holder.get("token")) for holder in holders if holder is not None), None)


def _live_holder(path: Path, me: dict[str, Any], proof: int) -> dict[str, Any] | None:
    """None once the holder is surely or apparently dead. So many heartbeats are `proof` of life."""
    seen, seen_at, beats = _contents(path), time.monotonic(), 0
    while seen is not None:
        holder = json_object(seen) or {}
        is_alive = _is_alive(holder, me)
        still = time.monotonic() - seen_at
        # Another node's clock may be wrong, so it can shorten the watch but not replace it.
        age = time.time() - holder["time"] if isinstance(holder.get("time"), float) else 0.0
        is_silent = still > _BEATS_OF_PROOF * BEAT_SECONDS and max(still, age) > STALE_SECONDS
        if is_alive is False or (is_silent and not is_alive):
            return None
        if is_silent or beats >= proof:
            return holder
        time.sleep(BEAT_SECONDS / 5)
        if (now := _contents(path)) != seen:
            seen, seen_at, beats = now, time.monotonic(), beats + 1
    return None


def _is_alive(holder: dict[str, Any], me: dict[str, Any]) -> bool | None:
    """None where only the heartbeat can tell."""
    if all(holder.get(mark, me[mark]) != me[mark] for mark in ("path", "inode")):
        return False  # The claim was copied with its folder.
    if me["machine"] and holder.get("machine") == me["machine"]:
        return _start_of(holder.get("pid")) == holder.get("started")
    # A scheduler and `hpcshard launch` start a job again only after ending its last launch.
    for series, attempt in (("job", "restarts"), ("supervisor", "launch")):
        if me[series] and holder.get(series) == me[series] and holder.get(attempt) != me[attempt]:
            return False
    return None


def _marks_of(run: Path) -> dict[str, Any]:
    """Both differ in a copy. Either alone may differ for one folder, from node to node."""
    return {"path": xxhash.xxh3_64_hexdigest(bytes(run.resolve())), "inode": run.stat().st_ino}


def _this_process(job: BatchJob) -> dict[str, Any]:
    started, machine = _start_of(os.getpid()), None
    with contextlib.suppress(OSError):
        # Process ids mean the same within one boot and namespace. /proc may hide other users'.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if started and Path("/proc/self").readlink().name == str(os.getpid()):
            machine = f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    supervisor, launch = os.path.split(os.environ.get(MAILBOX_VARIABLE, ""))
    return {
        "host": socket.gethostname(),
        "machine": machine,
        "pid": os.getpid(),
        "started": started,
        "scheduler": job.scheduler,
        "job": job.id[:64],
        "restarts": str(job.restarts)[:20],
        "supervisor": supervisor and xxhash.xxh3_64_hexdigest(os.fsencode(supervisor)),
        "launch": launch[:20],
    }


def _start_of(pid: object) -> str | None:
    """When a live process started, which tells it from a later one with its id."""
    if not isinstance(pid, int):
        return None
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()


def _contents(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(_RECORD_BYTES)
    except FileNotFoundError:
        return None
