"""The Lightning example on a real Slurm cluster, which Lightning would otherwise take over."""

import sys

import pytest

from support import jobs, launcher

EXAMPLE = launcher.EXAMPLES / "lightning_convnet.py"


@pytest.mark.mpi
def test_a_signalled_job_goes_on_on_other_nodes_with_the_same_digest(cluster, tmp_path):
    run = jobs.RunWatcher(tmp_path, tmp_path / "log")

    def submit(nodes, steps, *options):
        sbatch = ("sbatch", "--parsable", "--output=log", "--no-requeue", f"--nodes={nodes}")
        command = (sys.executable, EXAMPLE, "--run-dir=run", f"--steps={steps}")
        template = launcher.ROOT / "slurm/elastic.sbatch"
        return cluster.run(*sbatch, *options, template, *command, cwd=tmp_path).split()[-1]

    first = submit(2, 1_000_000)
    run.trains_on(2)
    cluster.run("scancel", "--signal=USR1", first)
    run.says("stopped: SIGUSR1")
    steps = run.metrics()[-1]["step"] + 10
    second = submit(3, steps - 5, f"--dependency=afterany:{first}")
    submit(1, steps, f"--dependency=afterok:{second}")
    expected = jobs.uninterrupted(tmp_path, steps, EXAMPLE)
    run.until(lambda: run.output().count("\nweights ") == 2)
    assert run.sizes() == [2, 3, 1]
    assert run.digest() == expected
