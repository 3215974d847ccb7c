"""LSF, through its environment variables and `bjobs`. With `bsub -Q 99`, that exit requeues."""

import math
import os
import re
import time

from hpcshard.launch.schedulers.base import SchedulerError, ask, number_in, say
from hpcshard.launch.schedulers.node_file import REQUEUE_STATUS, NodeFileScheduler


class Lsf(NodeFileScheduler):
    name, node_file_variable = "LSF", "LSB_DJOB_HOSTFILE"
    reserved_statuses = (REQUEUE_STATUS,)

    def __init__(self) -> None:
        number, index = os.environ.get("LSB_JOBID", ""), number_in("LSB_JOBINDEX")
        self.has_allocation = bool(number)
        self.job_id = f"{number}[{index}]" if number and index else number
        self.is_batch = os.environ.get("LSB_INTERACTIVE") != "Y"

    @property
    def is_first_run(self) -> bool:
        return False  # Nothing tells a job that it has been requeued.

    def deadline(self) -> float:
        left = ask("bjobs", "-noheader", "-o", "time_left", self.job_id).strip()
        if left == "-":
            return math.inf
        if not (match := re.fullmatch(r"([0-9]+):([0-9]+) +L", left)):  # Others mark an estimate.
            raise SchedulerError(f"bjobs gives {left[:80]!r} as the time left, and no run limit")
        return time.time() + 3600 * int(match[1]) + 60 * (int(match[2]) - 1)  # It may round up.

    def resubmit(self) -> int:
        if str(REQUEUE_STATUS) not in os.environ.get("LSB_EXIT_REQUEUE", "").split():
            say(f"LSF does so if it had `bsub -Q {REQUEUE_STATUS}`. If not, submit it again")
        return REQUEUE_STATUS
