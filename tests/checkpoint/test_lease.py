"""One live job to a folder, and no waiting on a dead one."""

import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hpcshard as hs
from hpcshard.checkpoint import lease
from hpcshard.checkpoint.lease import BatchJob, RunLease
from hpcshard.launch.schedulers import current_scheduler
from support import launcher, problem
from support.checkpoints import error_of, names_in, run_folder
from support.waiting import wait_for

HOLDER = """
import pathlib, sys, time
from hpcshard.checkpoint import lease
lease.BEAT_SECONDS = 0.01
held = lease.RunLease(pathlib.Path(sys.argv[1]), lease.BatchJob("Slurm", "7", 0))
print("held", flush=True)
while not held.is_lost:
    time.sleep(0.01)
held.release()
"""


def take(run):
    scheduler = current_scheduler()
    return RunLease(run, BatchJob(scheduler.name, scheduler.job_id, scheduler.restarts))


@pytest.fixture(autouse=True)
def quick_beats_and_endless_patience(monkeypatch):
    """So a claim is taken only on proof, unless a test shortens STALE_SECONDS."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lease, "STALE_SECONDS", 1e6)


@pytest.fixture
def holder(tmp_path):
    place = {"HPCSHARD_MAILBOX": "/jobs/7/1"}
    with launcher.start(None, "-c", HOLDER, tmp_path, env=place, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "held\n"
        yield process
        process.kill()


@pytest.fixture
def on_another_node(monkeypatch):
    here = lease._this_process
    monkeypatch.setattr(lease, "_this_process", lambda job: here(job) | {"machine": "another"})


def test_a_live_holder_is_named_and_a_killed_one_is_replaced_at_once(tmp_path, holder, monkeypatch):
    assert f"live job (process {holder.pid} on " in error_of(take, tmp_path)
    holder.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "STALE_SECONDS", 0.05)
        assert "Slurm job 7" in error_of(take, tmp_path)
    holder.kill()  # And not reaped: a zombie is dead too.
    take(tmp_path).release()
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_a_copy_of_a_live_folder_is_free_but_a_link_to_it_is_not(
    tmp_path, tmp_path_factory, holder, copy
):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    take(shutil.copytree(tmp_path, elsewhere / "copy", copy_function=copy)).release()
    (elsewhere / "link").symlink_to(tmp_path)
    assert "in use by a live job" in error_of(take, elsewhere / "link")


def test_from_another_node_the_heartbeat_decides(tmp_path, holder, on_another_node, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")  # As for two sruns in one allocation.
    monkeypatch.setenv("SLURM_RESTART_COUNT", "0")
    monkeypatch.setenv("HPCSHARD_MAILBOX", "/jobs/8/2")
    assert "in use by a live job" in error_of(take, tmp_path)
    holder.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.2)
    mine = take(tmp_path)
    holder.send_signal(signal.SIGCONT)
    assert holder.wait(100) == 0  # It has noticed, and has left the new claim alone.
    mine.confirm()
    mine.release()


@pytest.mark.parametrize(
    "relaunch",
    [{"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, {"HPCSHARD_MAILBOX": "/jobs/7/2"}],
)
def test_a_relaunch_on_another_node_need_not_wait(
    tmp_path, holder, on_another_node, monkeypatch, relaunch
):
    holder.kill()
    for name, value in relaunch.items():
        monkeypatch.setenv(name, value)
    take(tmp_path).release()
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    "record", ["", "\0" * 99, "[1]", json.dumps({"time": 1e10, "pid": "../1"})]
)
def test_a_torn_claim_or_one_from_the_future_goes_stale(tmp_path, monkeypatch, record):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.05)
    (tmp_path / ".hpcshard-claim-4").write_text(record)
    take(tmp_path).release()
    assert names_in(tmp_path) == []


def test_of_many_that_find_a_dead_claim_one_wins(tmp_path, holder):
    def attempt(_):
        start.wait()
        try:
            return take(tmp_path)
        except hs.HpcshardError:
            return None

    holder.kill()
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(attempt, range(8)))
    winner.confirm()
    Path(tmp_path, *names_in(tmp_path)).unlink()
    wait_for(lambda: winner.is_lost)


def test_a_second_job_is_refused_on_all_ranks_and_touches_nothing(ranks, tmp_path, holder):
    def second():
        return error_of(run_folder(tmp_path, problem.build()[1]).open)

    (tmp_path / ".step-00000001.saving-0123abcd").mkdir()
    before = names_in(tmp_path)
    assert all("in use by a live job" in message for message in ranks(2, second))
    assert names_in(tmp_path) == before
