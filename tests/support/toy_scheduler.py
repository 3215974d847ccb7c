"""A batch system made of environment variables, whose queue is a file."""

import math
import os
from pathlib import Path

from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers.base import Scheduler


class Toy(Scheduler):
    name, is_batch = "Toy", True

    def __init__(self):
        self.job_id = os.environ.get("TOY_JOB", "")
        self.has_allocation = bool(self.job_id)
        self.restarts = int(os.environ.get("TOY_RESTARTS", "0"))
        self.end_time = float(os.environ.get("TOY_END", math.inf))

    def hosts(self):
        return [Host("localhost", int(os.environ["TOY_SLOTS"]))]

    def requeue(self):
        with Path("queue").open("a") as queue:
            print(self.job_id, file=queue)
