"""`hpcshard status`, `save`, `stop`, `rollback` and `fork`, as from a login node."""

import contextlib
import io
import json
import os
import shutil
import signal
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.checkpoint import lease
from hpcshard.cli import save
from hpcshard.cli.main import main
from hpcshard.launch import requests
from support import jobs, launcher, toy_job
from support.checkpoints import tree_of
from support.reports import report_of


def command(*words, status=0):
    with (
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
    ):
        assert main(list(map(str, words))) == status, printed.getvalue()
    return printed.getvalue()


def status_of(run):
    return json.loads(command("status", run, "--json"))


@pytest.fixture
def from_another_node():
    """Where process ids mean nothing, so that only the heartbeat tells."""
    real = lease._this_process
    with mock.patch.object(lease, "_this_process", lambda job: real(job) | {"machine": "login"}):
        yield


def test_a_live_job_is_watched_saved_and_stopped(launch, tmp_path, from_another_node):
    run = tmp_path / "run"
    words = "--max-restarts=0", "--", *jobs.open_ended(tmp_path, *jobs.TOY, "--pause=0.05")
    job = launch("--np=2", *words)
    step = job.trains_on(2)
    with mock.patch.object(lease, "STALE_SECONDS", 100):  # The machine may stall.
        facts = status_of(run)
        assert (facts["state"], facts["ranks"], facts["total"]) == ("running", 2, 1_000_000)
        assert facts["step"] >= step and facts["checkpoint"] is None
        assert facts["seconds_left"] > 0.05 * (1_000_000 - facts["step"])
        assert "of 1,000,000" in command("status", run)

        saved = hs.read_weights(path := command("save", run).strip())
        assert "w" in saved and int(path.rpartition("-")[2]) >= step
        assert "in use by a live job" in command("rollback", run, int(path[-8:]), status=1)
        command("fork", run, tmp_path / "fork")
        assert status_of(tmp_path / "fork")["state"] == "stopped"
        job.until(lambda: job.metrics()[-1]["step"] > int(path[-8:]) + 1)

        last = command("stop", run).strip()
    facts = status_of(run)
    assert (facts["state"], facts["reason"]) == ("stopped", "hpcshard stop")
    assert facts["step"] == facts["checkpoint"] == int(last[-8:])
    assert "stopped by `hpcshard stop`" in job.ends_with(75) and job.launches() == 1
    assert "has no live job: its state is stopped" in command("stop", run, status=1)

    job = launch("--np=1", *words[1:])
    job.trains_on(1)
    assert command("save", run, "--no-wait") == ""
    job.until(lambda: status_of(run)["checkpoint"] > facts["step"])
    job.rank(0).suspend()  # So that it dies with the stop unserved.
    assert requests.send(run, requests.STOP)
    job.rank(0).send_signal(signal.SIGKILL)
    job.until(lambda: job.process.poll() is not None)
    assert "while it was asked to stop" in job.output() and job.launches() == 1
    with mock.patch.object(lease, "STALE_SECONDS", 1):
        assert status_of(run)["state"] == report_of(run)[0]["state"] == "killed"
        assert "its state is killed" in command("save", run, status=1)


def train(run, steps, fails=False):
    mesh, opt = toy_job.build()
    with contextlib.suppress(KeyError), hs.Run(run, opt, save_every=2, progress=False) as it:
        first = opt.steps_taken
        for step in it.steps(steps):
            toy_job.take_step(mesh, opt, step)
        if fails:
            raise KeyError
    return first, opt.digest()


def test_a_run_goes_on_from_an_earlier_step_in_its_folder_or_a_new_one(ranks, tmp_path):
    run, fork = tmp_path / "run", tmp_path / "new/fork"
    ranks(2, train, run, 5)
    _, digest = ranks(1, train, run, 8)[0]
    assert status_of(run)["state"] == "finished"
    before = tree_of(run)
    assert "of step 3, but of 5, 6, 8" in command("fork", run, fork, "--step=3", status=1)
    command("fork", run, fork, "--step=6")
    assert "exists" in command("fork", run, fork, status=1)
    assert (fork / "hpcshard-has-saved").exists()
    assert status_of(fork)["step"] == report_of(fork)[0]["step"] == 6
    assert ranks(2, train, fork, 8)[0] == (6, digest)
    assert tree_of(run) == before

    assert "rolled-back-1" in command("rollback", run, 5)
    facts = status_of(run)
    assert (facts["state"], facts["step"], facts["checkpoint"]) == ("stopped", 5, 5)
    assert ranks(2, train, run, 8, True)[0] == (5, digest)
    assert status_of(run)["state"] == "failed"
    lines = (run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 9))
    command("fork", run / "rolled-back-1", tmp_path / "undone")
    assert ranks(1, train, tmp_path / "undone", 8)[0] == (8, digest)


@contextlib.contextmanager
def resuming(run, **last_launch):
    """A job that has the folder, and has yet to replace what a killed launch left."""
    path = run / "launches/1.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | last_launch))
    (run / ".hpcshard-requests").touch()
    claim = lease.RunLease(run)
    try:
        with mock.patch.object(lease, "_BEATS_OF_PROOF", 1000):  # The machine may stall.
            yield claim
    finally:
        claim.release()


@pytest.mark.parametrize("state", ["running", "hung"])
def test_a_job_that_is_resuming_is_not_taken_for_the_one_before(ranks, tmp_path, state):
    ranks(1, train, tmp_path, 2)
    with resuming(tmp_path, state=state, job="7"):
        facts = status_of(tmp_path)
    assert (facts["state"], facts["job"], facts["ranks"]) == ("running", None, None)


def test_a_save_that_is_asked_during_a_resume_waits_for_no_lost_steps(tmp_path):
    def facts(step, checkpoint, ranks):
        return {"state": "running", "step": step, "checkpoint": checkpoint, "ranks": ranks}

    (tmp_path / "launches").mkdir()
    for name in (".hpcshard-requests", "launches/2.json"):
        (tmp_path / name).touch()
    looks = [facts(150, 100, None), facts(100, 100, 2), facts(101, 101, 2)]
    with mock.patch.object(save, "status_of", side_effect=looks):
        assert command("save", tmp_path).endswith("step-00000101\n")


def test_a_released_run_is_read_and_its_live_job_is_not_waited_for(tmp_path):
    run = shutil.copytree(launcher.ROOT / "tests/released/774fe5f/numpy", tmp_path / "run")
    command("fork", run, tmp_path / "fork")
    assert status_of(tmp_path / "fork")["checkpoint"] == status_of(run)["step"] == 3
    with resuming(run, state="running"), mock.patch.object(save, "_VISIBLE_SECONDS", 0):
        (run / ".hpcshard-requests").unlink()
        assert "takes no requests" in command("stop", run, status=1)

    (run / "step-00000003/stage0-00001.h5").unlink()
    for words in (("fork", run, tmp_path / "other"), ("rollback", run, 3)):
        assert "lacks stage0-00001.h5" in command(*words, status=1)


def test_a_fork_onto_another_file_system_copies(ranks, tmp_path):
    ranks(1, train, tmp_path / "run", 2)
    with mock.patch.object(os, "link", side_effect=OSError):
        command("fork", tmp_path / "run", tmp_path / "fork")
    command("verify", tmp_path / "fork")


@pytest.mark.parametrize("words", [["status"], ["save"], ["stop"], ["rollback", 1], ["fork", "x"]])
def test_a_folder_that_is_no_run_is_refused(tmp_path, words):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        assert str(path) in command(words[0], path, *words[1:], status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_status_starts_no_mpi_and_loads_no_kernels(ranks, tmp_path):
    ranks(1, train, tmp_path, 2)
    code = (
        "import sys; from hpcshard.cli.main import main; main(['status', sys.argv[1]]); "
        "print({'mpi4py.MPI', 'numba', 'h5py'} & {*sys.modules})"
    )
    assert launcher.run(None, "-c", code, tmp_path).stdout.endswith("step 2\nset()\n")
