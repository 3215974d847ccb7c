"""The Lightning example on a real Slurm cluster, which Lightning would otherwise take over."""

import sys

import pytest

from support import forking, jobs, launcher

EXAMPLE = launcher.EXAMPLES / "lightning_convnet.py"


@pytest.mark.mpi
def test_a_signalled_job_goes_on_on_other_nodes_with_the_same_digest(cluster, tmp_path):
    run = jobs.RunWatcher(tmp_path, tmp_path / "log")
    forks = forking.python(torch=True)  # Only the job that gets a signal needs fresh processes.

    def submit(nodes, steps, *options, python=forks):
        sbatch = ("sbatch", "--parsable", "--output=log", "--no-requeue", f"--nodes={nodes}")
        command = (*python, EXAMPLE, "--run-dir=run", f"--steps={steps}")
        template = launcher.ROOT / "slurm/elastic.sbatch"
        return cluster.run(*sbatch, *options, template, *command, cwd=tmp_path).split()[-1]

    first = submit(2, 1_000_000, python=[sys.executable])
    run.trains_on(2)
    cluster.run("scancel", "--signal=USR1", first)
    run.says("stopped: SIGUSR1")
    steps = run.metrics()[-1]["step"] + 10
    second = submit(3, steps - 5, f"--dependency=afterany:{first}")
    submit(1, steps, f"--dependency=afterok:{second}")
    whole = launcher.run(None, EXAMPLE, f"--steps={steps}", python=forks, cwd=tmp_path)
    run.until(lambda: run.output().count("\nweights ") == 2)
    assert run.sizes() == [2, 3, 1]
    assert run.digest() == whole.stdout.splitlines()[-1]
