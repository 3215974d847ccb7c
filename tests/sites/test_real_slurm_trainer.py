"""examples/trainer_lora.py on a real Slurm cluster."""

import sys

import pytest

from support import forking, jobs, launcher

TRAINER = launcher.EXAMPLES / "trainer_lora.py"


@pytest.mark.mpi
def test_a_trainer_keeps_its_digest_from_two_nodes_to_three_to_one(cluster, tmp_path):
    job = jobs.RunWatcher(tmp_path, tmp_path / "log")
    forks = forking.python(torch=True)  # Only the job that gets a signal needs fresh processes.

    def submit(nodes, steps, python=forks):
        options = ("--parsable", "--output=log", "--no-requeue", f"--nodes={nodes}")
        script = launcher.ROOT / "slurm" / "elastic.sbatch"
        command = (*python, TRAINER, "--run-dir=run", f"--steps={steps}")
        return cluster.run("sbatch", *options, script, *command, cwd=tmp_path).split()[-1]

    def wait():
        job.until(lambda: not cluster.run("squeue", "--noheader", "--states=PD,CF,R"))
        return job.metrics()[-1]["step"]

    first = submit(2, 1_000_000, [sys.executable])
    job.trains_on(2)
    cluster.run("scancel", "--batch", "--signal=USR1", first)
    stopped = wait()
    assert f"saved step {stopped} and stopped: SIGUSR1" in job.output()
    submit(3, stopped + 3)
    wait()
    submit(1, stopped + 6)
    whole = launcher.run(None, TRAINER, f"--steps={stopped + 6}", python=forks, cwd=tmp_path)
    wait()
    assert job.sizes() == [2, 3, 1] and job.digest() == whole.stdout.splitlines()[-1]
