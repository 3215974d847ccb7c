"""Where a job's hosts come from. A batch system is one module here, and an entry below."""

import math

from hpcshard.launch.schedulers.base import FixedHosts, Scheduler
from hpcshard.launch.schedulers.slurm import Slurm

SCHEDULERS: tuple[type[Scheduler], ...] = (Slurm,)


def current_scheduler() -> Scheduler:
    """The batch system that the environment tells of, or else a stand-in with no job or hosts."""
    found = (kind() for kind in SCHEDULERS)
    return next((it for it in found if it.job_id or it.end_time < math.inf), FixedHosts([]))
