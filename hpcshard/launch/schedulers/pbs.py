"""PBS Professional and OpenPBS, through `qstat` and `qsub`. Only operators may requeue a job."""

import math
import os
import re
import time
from pathlib import Path

from hpcshard.core.records import STOPPED_EARLY
from hpcshard.launch.schedulers.base import SchedulerError, ask, say
from hpcshard.launch.schedulers.node_file import FIRST_JOB_VARIABLE, NodeFileScheduler, seconds_in

# They describe this allocation, and qsub -V would carry them into the next.
_STALE = re.compile(r"PBS_(O_\w+|JOB\w+|NODE\w+)|CUDA_VISIBLE_DEVICES|NCPUS|TMPDIR")


class Pbs(NodeFileScheduler):
    name, node_file_variable = "PBS", "PBS_NODEFILE"

    def __init__(self) -> None:
        self.job_id = os.environ.get("PBS_JOBID", "")
        self.has_allocation = bool(self.job_id)
        self.is_batch = os.environ.get("PBS_ENVIRONMENT") == "PBS_BATCH"

    def deadline(self) -> float:
        job = self._describe()
        if not (limit := job.get("Resource_List.walltime")):
            return math.inf
        try:
            started = time.mktime(time.strptime(job.get("stime", "")))
        except ValueError:
            raise SchedulerError("qstat does not say when the job started") from None
        return started + seconds_in(limit)

    def resubmit(self) -> int:
        """With the first qsub's words, since sites demand resources that only the user knows."""
        if "[" in self.job_id:
            raise SchedulerError("that would submit its whole array again")
        arguments = self._describe().get("Submit_arguments", "")
        # What the job waited for is over, and PBS refuses a job that it has forgotten.
        words = re.sub(r"(?<!\S)(-W ?depend=\S+|-[hV](?!\S))", "", arguments).split()
        folder = os.environ.get("PBS_O_WORKDIR", os.curdir)
        # qstat drops quotes, so a program's arguments after -- could come back as others.
        if not words or "--" in words or not Path(folder, words[-1]).is_file():
            raise SchedulerError(f"`qsub {arguments}` does not end with a script in {folder}")
        env = {k: v for k, v in os.environ.items() if not _STALE.fullmatch(k)}
        env |= {"PWD": folder, FIRST_JOB_VARIABLE: self.first_job_id}
        say(f"it goes on as job {ask('qsub', '-V', *words, env=env, cwd=folder).strip()}")
        return STOPPED_EARLY

    def _describe(self) -> dict[str, str]:
        unfolded = ask("qstat", "-f", self.job_id).replace("\n\t", "")
        return dict(re.findall(r"^ +(\S+) = (.*)", unfolded, re.M))
