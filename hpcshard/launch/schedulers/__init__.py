"""Where a job's hosts come from. A batch system is one module here, and an entry below."""

import math
import os

from hpcshard.launch.schedulers.base import STOP_BY_VARIABLE, FixedHosts, Scheduler, number_in
from hpcshard.launch.schedulers.flux import Flux
from hpcshard.launch.schedulers.grid_engine import GridEngine
from hpcshard.launch.schedulers.lsf import Lsf
from hpcshard.launch.schedulers.pbs import Pbs
from hpcshard.launch.schedulers.slurm import Slurm

# Slurm can set PBS's variables too. Flux may run inside any other, and then unsets Slurm's.
SCHEDULERS: tuple[type[Scheduler], ...] = (Slurm, Flux, Pbs, Lsf, GridEngine)
_OTHERS = ("OAR_NODEFILE", "COBALT_NODEFILE", "LOADL_STEP_ID", "PJM_JOBID", "_CONDOR_NPROCS")


def current_scheduler() -> Scheduler:
    """The batch system that the environment tells of, or else a stand-in with no job or hosts."""
    every = (kind() for kind in SCHEDULERS)
    found = (it for it in every if it.has_allocation or it.job_id or it.end_time < math.inf)
    scheduler = max(found, key=lambda it: it.has_allocation, default=FixedHosts([]))
    scheduler.stop_by = number_in(STOP_BY_VARIABLE) or math.inf
    return scheduler


def unknown_allocation() -> str | None:
    """A variable that tells of a job under a batch system with no module here."""
    return next(filter(os.environ.get, _OTHERS), None)
