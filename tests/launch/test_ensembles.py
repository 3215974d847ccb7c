"""Several runs under one launch."""

import json
import os
import signal
import sys
from unittest import mock

from hpcshard.core.records import Mailbox, Status
from hpcshard.launch import attempt
from hpcshard.launch.attempt import Attempt, LauncherProcess
from hpcshard.launch.state import RestartState
from support import launcher
from support.waiting import wait_for

# Member 0 finishes and then waits for member 1, which trains for good.
ENSEMBLE = """
import os, pathlib, time, numpy as np, hpcshard as hs
from mpi4py import MPI
from hpcshard.comm import signals
member = MPI.COMM_WORLD.rank
opt = hs.ShardedOptimizer({"w": np.ones(4)}, hs.SGD(), hs.Mesh(comm=MPI.COMM_SELF))
try:
    with hs.Run(f"m{member}", opt, progress=False) as run:
        for step in run.steps(10**9 * member):
            opt.step()
            pathlib.Path("pid-1").exists() or pathlib.Path("pid-1").write_text(str(os.getpid()))
            time.sleep(0.02)
except SystemExit:
    MPI.COMM_WORLD.send(None, 0)
    raise
pathlib.Path("pid-0").write_text(str(os.getpid()))
MPI.COMM_WORLD.recv(source=1)
signals._LINGER_SECONDS = 0
MPI.COMM_WORLD.allgather(opt.digest())
"""


def pids_in(folder):
    def read():
        texts = [path.read_text() for path in folder.glob("pid-*")]
        return len(texts) == 2 and all(texts) and list(map(int, texts))

    return wait_for(read)


def states_in(folder):
    records = [json.loads((folder / f"m{member}/stop.json").read_text()) for member in (0, 1)]
    assert (folder / f"m1/step-{records[1]['step']:08d}").exists()
    return [record["state"] for record in records]


def test_term_to_the_supervisor_saves_the_member_that_still_trains(launch, tmp_path):
    quick = {"attempt._HELD_UP_SECONDS": 0, "attempt._TERMINATE_SECONDS": 0.5}
    job = launch("--np=2", "--", sys.executable, "-c", ENSEMBLE, constants=quick)
    pids_in(tmp_path)
    job.process.terminate()
    job.ends_with(128 + signal.SIGTERM)  # Well within --grace.
    assert states_in(tmp_path) == ["finished", "stopped"]


def test_term_to_every_rank_kills_no_finished_member_before_the_other_saves(mpiexec, tmp_path):
    job = launcher.start(2, "-c", ENSEMBLE, cwd=tmp_path)
    try:
        for pid in pids_in(tmp_path):
            os.kill(pid, signal.SIGTERM)
        assert job.wait(120) != 0
    finally:
        launcher.kill(job)
    assert states_in(tmp_path) == ["finished", "stopped"]


def test_a_member_that_stops_by_itself_takes_the_others_along(tmp_path, monkeypatch):
    def other_member():
        if mailbox.request():
            mailbox.post(Status("stopped", "b", 0, 9), member=1)
            mailbox.post(Status("finished", "c", 0, 2), member=2)

    monkeypatch.setattr(attempt, "_STATUS_SECONDS", 0)
    monkeypatch.setattr(attempt, "_HELD_UP_SECONDS", 0)
    mailbox = Mailbox(tmp_path)
    mailbox.create()
    mailbox.post(Status("stopped", "a", 0, 5, "why", resize=4))
    mailbox.post(Status("running", "b", 0, 0), member=1)
    process = LauncherProcess(["/bin/sleep", "200"], {})
    outcome = Attempt(process, mailbox, mock.Mock(received=[]), 600).watch(other_member, print)
    assert mailbox.request() == "a stopped: why"
    assert (outcome.exit_status, outcome.is_planned, outcome.status.resize) == (75, True, 4)


def test_any_runs_checkpoint_is_progress():
    state, done = RestartState(threads=1), Status("finished", "a", 5, 5)
    steps = (3, 3, 4)
    assert [state.note(Status("left", "b", 0, n), done) for n in steps] == [True, False, True]


def test_a_term_that_came_in_the_last_step_still_ends_the_script(tmp_path, monkeypatch):
    def finish():
        mailbox.post(Status("finished", "a", 0, 5))

    monkeypatch.setattr(attempt, "_STATUS_SECONDS", 0)
    mailbox = Mailbox(tmp_path)
    mailbox.post(Status("running", "a", 0, 0))
    monkeypatch.setattr(mailbox, "ask_to_stop", lambda _: finish())
    signals = mock.Mock(received=[signal.SIGTERM], final=signal.SIGTERM)
    process = LauncherProcess(["/bin/sleep", "200"], {})
    assert Attempt(process, mailbox, signals, 0.01).watch(lambda: None, print).exit_status == 143
