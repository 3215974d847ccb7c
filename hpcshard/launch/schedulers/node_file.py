"""What the schedulers share that list a job's hosts once, and have no word for why it ends."""

import math
import os
import re
import time
from dataclasses import replace
from pathlib import Path

from hpcshard.core.checks import counted
from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers.base import JobState, Scheduler, SchedulerError, say
from hpcshard.launch.schedulers.hostfile import parse_hosts, read_hostfile

REQUEUE_STATUS = 99
FIRST_JOB_VARIABLE = "HPCSHARD_FIRST_JOB"
_REMEDY = "Give the job's hosts with --hostfile"


class NodeFileScheduler(Scheduler):
    """A subclass reads its job from the environment, and gives `deadline` and `resubmit`."""

    node_file_variable = ""
    reserved_statuses: tuple[int, ...] = ()
    """Those that the scheduler acts on, so that a failure must not end with one."""
    given_hosts: list[Host] | None = None
    """The user's, which stand in for the node file."""
    least_ranks = 1
    _requeued_with: int | None = None

    @property
    def first_job_id(self) -> str:
        return os.environ.get(FIRST_JOB_VARIABLE) or self.job_id

    @property
    def is_first_run(self) -> bool:
        return self.restarts == 0 and self.first_job_id == self.job_id

    def connect(self, ranks_per_node: int | None) -> None:
        if self.given_hosts is None:
            self._hosts = self._share(self.granted_hosts(), ranks_per_node)
        else:
            self._hosts = self.given_hosts
        try:
            self.stop_by = min(self.stop_by, self.deadline())
        except SchedulerError as error:
            say(f"the job's time limit is unknown: {error}. Only --time-limit can stop it in time")

    def granted_hosts(self) -> list[Host]:
        variable = self.node_file_variable
        if not (name := os.environ.get(variable)):
            raise HpcshardError(f"{self.name} job {self.job_id} has no {variable}. {_REMEDY}")
        content = read_hostfile(Path(name), variable)
        if not (hosts := parse_hosts(content, Path(name), self.parse_entry, _REMEDY)):
            raise HpcshardError(f"{name}, line 1: {variable} lists no slot. {_REMEDY}")
        return hosts

    def parse_entry(self, entry: str) -> Host:
        """One line of the node file. By default it is a host's name, and stands for one slot."""
        if not re.fullmatch(r"\w[\w.-]*", entry, re.ASCII):
            raise ValueError("something other than a host name")
        return Host(entry, 1)

    def hosts(self) -> list[Host]:
        return self._hosts

    def state(self) -> JobState:
        if self._requeued_with is not None:
            return JobState.REQUEUED
        return JobState.OUT_OF_TIME if time.time() >= self.stop_by else JobState.RUNNING

    def requeue(self) -> None:
        if not self.is_batch:
            raise SchedulerError("only a batch script can be")
        self._requeued_with = self.resubmit()

    def resubmit(self) -> int:
        """See that the job runs again, or raise SchedulerError. Returns the status to exit with.

        A new job must be told `first_job_id`.
        """
        raise SchedulerError(f"{self.name} cannot do that")

    def exit_status(self, status: int) -> int:
        return self._requeued_with or (1 if status in self.reserved_statuses else status)

    def _share(self, granted: list[Host], ranks_per_node: int | None) -> list[Host]:
        """The ranks that each host takes. Where slots outnumber them, the rest become threads."""
        most = max(host.slots for host in granted)
        if len(granted) == 1 and self.least_ranks > most:
            ranks_per_node = ranks_per_node or self.least_ranks
        if ranks_per_node is None:
            return granted
        if ranks_per_node > most:  # Under PBS, one slot may stand for a whole node.
            say(f"{self.name} gave at most {counted(most, 'slot')} a host. Using {ranks_per_node}")
            return [replace(host, slots=ranks_per_node) for host in granted]
        self.cpus_per_rank = max(min(host.slots for host in granted) // ranks_per_node, 1)
        return [replace(host, slots=min(host.slots, ranks_per_node)) for host in granted]


def seconds_in(duration: str) -> float:
    """[[H:]M:]S or INFINITY, as PBS and Grid Engine print a limit. A part may be empty."""
    if duration.upper() == "INFINITY":
        return math.inf
    if not re.fullmatch(r"([0-9]*:){0,3}[0-9]*(\.[0-9]+)?", duration):
        raise SchedulerError(f"{duration!r} is not a duration")
    parts = reversed(duration.split(":"))
    return sum(float(it or 0) * unit for it, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
