"""What the supervisor and the ranks need from a scheduler: hosts, job id, deadline and requeue."""

import math
import sys
import time
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host


class SchedulerError(HpcshardError):
    """A scheduler did not answer, or refused."""


class JobState(Enum):
    RUNNING = auto()
    PREEMPTED = auto()
    OUT_OF_TIME = auto()
    REQUEUED = auto()
    CANCELLED = auto()


class Scheduler(Protocol):
    """The source of a job's hosts. Subclass it to inherit the defaults: those of no batch system.

    A batch system's constructor takes no arguments and reads only the environment, since every
    rank calls it. Ranks use the first five attributes and `deadline`; the rest is the supervisor's.
    """

    name: str = ""
    job_id: str = ""
    restarts: int = 0
    """How often the job has been requeued."""
    end_time: float = math.inf
    """The Unix time at which the job will be ended, as far as the environment says."""
    has_allocation: bool = False
    """Whether the job was granted hosts. It then cannot grow, and comes back by `requeue`."""
    is_batch: bool = False
    """Whether the job is a script, which a requeue runs again under the same id."""
    launcher: str = "mpiexec"
    cpus_per_rank: int = 1

    def connect(self, ranks_per_node: int | None) -> None:
        """Look up the allocation, once, before the first launch. Raises if it cannot be used."""
        return

    def hosts(self) -> list[Host]:
        """Those that the job has now."""

    def has_changed(self) -> bool:
        """Whether the user has changed `hosts()` since the last call. Cheap enough to poll."""
        return False

    def state(self) -> JobState:
        return JobState.RUNNING

    def deadline(self) -> float:
        """`end_time` as it stands now. It may take long, or raise SchedulerError."""
        return self.end_time

    def requeue(self) -> None:
        """Put the job back in the queue, or raise SchedulerError."""
        raise SchedulerError(f"{self.name} cannot do that")


class FixedHosts(Scheduler):
    """Hosts with no batch system, such as this machine."""

    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts

    def hosts(self) -> list[Host]:
        return self._hosts


def say(text: str) -> None:
    with suppress(OSError):  # A closed terminal is no reason to end the job.
        print(f"hpcshard launch [{time.strftime('%F %T')}]: {text}", file=sys.stderr, flush=True)
