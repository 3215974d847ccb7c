"""A batch system is one file and one registration."""

import os
import signal

import pytest

import hpcshard as hs
from hpcshard.checkpoint.lease import RunLease
from support import jobs, launcher

# As sitecustomize, it is in force in the supervisor and in the ranks.
REGISTRATION = """
from hpcshard.launch import schedulers
from support.toy_scheduler import Toy
schedulers.SCHEDULERS += (Toy,)
"""


def test_a_job_runs_under_a_new_scheduler(launch, tmp_path):
    def allocate(restarts, slots, **more):
        path = os.pathsep.join(map(str, [tmp_path, launcher.ROOT / "tests"]))
        env = {"TOY_JOB": "7", "TOY_RESTARTS": str(restarts), "TOY_SLOTS": str(slots)}
        return launch("--", *command, env={"PYTHONPATH": path, **env, **more})

    def is_requeued(job):
        job.until(lambda: job.process.poll() is not None)
        return job.process.returncode == 75 and "requeueing job 7" in job.output()

    (tmp_path / "sitecustomize.py").write_text(REGISTRATION)
    command = jobs.open_ended(tmp_path, *jobs.TOY, "--pause=0.02")
    first = allocate(restarts=0, slots=2)
    first.trains_on(2)
    with pytest.raises(hs.HpcshardError, match="Toy job 7"):
        RunLease(tmp_path / "run")
    first.process.send_signal(signal.SIGUSR1)
    assert is_requeued(first), first.output()

    late = allocate(restarts=1, slots=2, TOY_END="1")
    assert is_requeued(late) and "time limit is near" in late.output(), late.output()
    assert (tmp_path / "queue").read_text() == "7\n7\n"

    steps = late.metrics()[-1]["step"] + 3
    jobs.set_steps(tmp_path, steps)
    last = allocate(restarts=2, slots=1)
    assert "launch 3: 1 rank" in last.ends_with(0)
    assert last.sizes() == [2, 1]
    assert last.digest() == jobs.uninterrupted(tmp_path, steps, *jobs.TOY[1:])
