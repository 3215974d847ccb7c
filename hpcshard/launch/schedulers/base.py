"""What the supervisor and the ranks need from a scheduler: hosts, job id, deadline and requeue."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host

STOP_BY_VARIABLE = "HPCSHARD_STOP_BY"
_PATIENCE_SECONDS = 60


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
    rank calls it. Ranks use the first six attributes and `deadline`; the rest is the supervisor's.
    """

    name: str = ""
    job_id: str = ""
    restarts: int = 0
    """How often the job has been requeued."""
    end_time: float = math.inf
    """The Unix time at which the job will be ended, as far as the environment says."""
    stop_by: float = math.inf
    """A Unix time that the supervisor sets and hands to the ranks. No `deadline` extends it."""
    has_allocation: bool = False
    """Whether the job was granted hosts. It then cannot grow, and comes back by `requeue`."""
    is_batch: bool = False
    """Whether the job is a script, which a requeue runs again."""
    launcher: str = "mpiexec"
    cpus_per_rank: int = 1

    @property
    def first_job_id(self) -> str:
        """The id that the job had at first, where it comes back under another."""
        return self.job_id

    @property
    def is_first_run(self) -> bool:
        """False unless it is certain that the job has not been requeued."""
        return self.restarts == 0

    def connect(self, ranks_per_node: int | None) -> None:
        """Look up the allocation, once, before the first launch. Raises if it cannot be used."""
        return

    def use_gpus(self) -> None:
        """After `connect`: give each host one slot for each GPU that the job has there."""
        raise HpcshardError("--ranks-per-node gpu needs a Slurm allocation. Give a number instead")

    def rank_variables(self) -> dict[str, str]:
        """What the next launch's ranks need in their environment, and could not find out."""
        return {}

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

    def exclude(self, hosts: Sequence[str]) -> None:
        """After a requeue: keep the job off these hosts, or raise SchedulerError."""
        raise SchedulerError(f"{self.name} is not asked to exclude hosts")

    def exit_status(self, status: int) -> int:
        """What the supervisor exits with in place of `status`, where that decides a requeue."""
        return status


class FixedHosts(Scheduler):
    """Hosts with no batch system, such as this machine."""

    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts

    def hosts(self) -> list[Host]:
        return self._hosts


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def ask(
    *command: str, env: Mapping[str, str] | None = None, cwd: str | None = None, stdin: str = ""
) -> str:
    """What a scheduler's command prints. Raises SchedulerError if it fails."""
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SchedulerError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout or done.stderr


def say(text: str) -> None:
    with suppress(OSError):  # A closed terminal is no reason to end the job.
        print(f"hpcshard launch [{time.strftime('%F %T')}]: {text}", file=sys.stderr, flush=True)
