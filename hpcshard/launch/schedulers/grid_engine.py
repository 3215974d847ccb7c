"""Grid Engine, through its environment variables and `qstat`. An exit with 99 requeues a job."""

import math
import os
import re
import socket
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from hpcshard.core.records import STOPPED_EARLY
from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers.base import SchedulerError, ask, number_in, say
from hpcshard.launch.schedulers.hostfile import slot_count
from hpcshard.launch.schedulers.node_file import (
    FIRST_JOB_VARIABLE,
    REQUEUE_STATUS,
    NodeFileScheduler,
    seconds_in,
)

_ERROR_STATUS = 100  # It leaves the job in the queue, in an error state.
_INTERACTIVE = ("INTERACTIVE", "QLOGIN", "QRLOGIN", "QRSH")


class GridEngine(NodeFileScheduler):
    name, node_file_variable = "Grid Engine", "PE_HOSTFILE"
    reserved_statuses = (REQUEUE_STATUS, _ERROR_STATUS)

    def __init__(self) -> None:
        self._spool = os.environ.get("SGE_JOB_SPOOL_DIR", "")
        self._number = os.environ.get("JOB_ID", "") if self._spool else ""  # Others set it too.
        self.has_allocation = bool(self._number)
        task = self.has_allocation and number_in("SGE_TASK_ID")
        self.job_id = f"{self._number}.{task}" if task else self._number
        self.restarts = min(number_in("RESTARTED") or 0, 1)  # Grid Engine does not count them.
        is_interactive = os.environ.get("JOB_SCRIPT") in _INTERACTIVE or "QRSH_PORT" in os.environ
        self.is_batch = not is_interactive

    @cached_property
    def first_job_id(self) -> str:
        """A copy has it in its context, since qresub can set no variable."""
        with suppress(SchedulerError):
            pattern = rf"^context:.*\b{FIRST_JOB_VARIABLE}=([0-9]+)"
            if first := re.search(pattern, ask("qstat", "-j", self._number), re.M):
                return first[1]
        return self.job_id

    def granted_hosts(self) -> list[Host]:
        if self.node_file_variable in os.environ or "PE" in os.environ:
            return super().granted_hosts()
        return [Host("localhost", number_in("NSLOTS") or 1)]  # It was submitted without -pe.

    def parse_entry(self, entry: str) -> Host:
        """`name slots queue cores`, once for each of a host's queues."""
        name, slots, *_ = *entry.split(), ""
        return Host(super().parse_entry(name).name, slot_count(slots))

    def deadline(self) -> float:
        """The earliest of the job's and its queue's limits, hard and soft."""
        asked = re.findall(r"^hard.resource_list:(.*)", ask("qstat", "-j", self._number), re.M)
        queue = f"{os.environ.get('QUEUE', '*')}@{os.environ.get('HOSTNAME', socket.gethostname())}"
        offered = ask("qstat", "-F", "h_rt,s_rt", "-q", queue, "-s", "z")
        limits = re.findall(r"\b[hs]_rt=([^,\s]+)", " ".join([*asked, offered]))
        try:  # No command prints the start in a way that all versions share.
            started = Path(self._spool, "config").stat().st_mtime
        except OSError as error:
            raise SchedulerError(f"cannot read {self._spool}: {error.strerror}") from None
        return started + min(map(seconds_in, limits), default=math.inf)

    def resubmit(self) -> int:
        # After an exit with 99, Grid Engine 8.1 may bar a job from all of its hosts but the first.
        if len(self.hosts()) > 1 and self.job_id == self._number:  # qresub cannot copy one task.
            try:
                return self._submit_copy()
            except SchedulerError as error:
                say(f"{error}. Exiting with {REQUEUE_STATUS} instead")
        with suppress(OSError):
            if b"\nforbid_reschedule=1" in Path(self._spool, "config").read_bytes():
                raise SchedulerError("the site has set FORBID_RESCHEDULE")
        return REQUEUE_STATUS

    def _submit_copy(self) -> int:
        answer = ask("qresub", "-h", "u", self._number)
        if not (copy := re.search(r"Your job ([0-9]+)", answer)):
            raise SchedulerError(f"qresub names no job in {answer.strip()!r}")
        ask("qalter", "-ac", f"{FIRST_JOB_VARIABLE}={self.first_job_id}", "-h", "U", copy[1])
        say(f"it goes on as job {copy[1]}")
        return STOPPED_EARLY
