"""A new user's first job on a real Slurm cluster, with nothing but the installed wheel."""

import json
import os
import shutil
import sys

import pytest

from support import jobs, launcher, wheel


@pytest.mark.mpi
def test_template_submit_watch_save_stop_and_go_on_elsewhere(cluster, tmp_path, tmp_path_factory):
    site = wheel.install(tmp_path_factory.mktemp("installed")) / "site"
    shutil.copy(launcher.ROOT / "tests/support/toy_job.py", tmp_path / "train.py")
    path = os.pathsep.join([str(site / "bin"), launcher.environment()["PATH"]])
    job = jobs.RunWatcher(tmp_path, tmp_path / "log")

    def run(*command):
        return cluster.run(*command, cwd=tmp_path, env={"PYTHONPATH": str(site), "PATH": path})

    def submit(nodes, *arguments):
        options = ("--parsable", "--output=log", "--time=30", f"--nodes={len(nodes)}")
        script = ("job.sbatch", sys.executable, "train.py", *arguments)
        return run("sbatch", *options, f"--nodelist={','.join(nodes)}", *script).split()[-1]

    def status():
        return json.loads(run("hpcshard", "status", "run", "--json"))

    def wait():
        job.until(lambda: not run("squeue", "--noheader", "--states=PD,CF,R,CG"))

    assert str(site) in run(sys.executable, "-c", "import hpcshard; print(hpcshard.__file__)")
    (tmp_path / "job.sbatch").write_text(run("hpcshard", "template", "elastic"))
    first = submit(["n1", "n2"], "--pause=0.05")
    job.trains_on(2)
    facts = job.until(lambda: (now := status())["deadline"] and now)
    assert (facts["state"], facts["job"], facts["nodes"]) == ("running", first, 2)
    assert 0 < facts["deadline"] - facts["time"] <= 1801

    saved = int(run("hpcshard", "save", "run").strip()[-8:])
    job.until(lambda: job.metrics()[-1]["step"] > saved + 1)
    stopped = int(run("hpcshard", "stop", "run").strip()[-8:])
    wait()
    assert "Restarts=0" in run("scontrol", "show", "job", first) and stopped > saved
    assert status()["state"] == "stopped"

    submit(["n2", "n3", "n4"], f"--steps={stopped + 4}")
    expected = jobs.uninterrupted(tmp_path, stopped + 4, *jobs.TOY[1:])
    wait()
    assert (status()["state"], job.sizes(), job.digest()) == ("finished", [2, 3], expected)
