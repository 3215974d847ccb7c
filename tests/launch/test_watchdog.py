import json
import sys
import threading
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.core import clock
from hpcshard.core.records import HUNG, Mailbox, Status
from hpcshard.launch import attempt
from hpcshard.launch.attempt import LauncherProcess
from hpcshard.training.watchdog import StackDump, stacks, who_is_behind
from support import jobs, launcher, toy_job

HOSTS = ["a", "a", "b", "b", "c"]
WAITING = StackDump("", 7, True, "  in step\n", "")
LOADING = StackDump("", 7, False, "  in load_data\n", "")
IN_BARRIER = StackDump("", 7, False, "  in barrier\n", "")


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([WAITING, None, None, LOADING, None], "ranks 1-2, 4 on a, b, c are behind: no answer"),
        ([WAITING, LOADING, LOADING, LOADING, WAITING], "ranks 1-3 on a, b are behind: busy"),
        ([IN_BARRIER] * 4 + [LOADING], "rank 4 on c is behind: not where the others are"),
        ([LOADING] * 5, "ranks 0-4 on a, b, c are behind: busy"),
        ([WAITING] * 5, "every rank waits at the same place"),
    ],
)
def test_the_ranks_that_are_behind_are_named(seen, expected):
    assert who_is_behind({rank: it for rank, it in enumerate(seen) if it}, HOSTS).startswith(
        expected
    )


def test_equal_stacks_are_shown_once():
    dumps = dict.fromkeys(range(4096), WAITING) | {9: LOADING}
    expected = "rank 9, in step 7:\n  in load_data\nranks 0-8, 10-4095, in step 7:\n  in step\n"
    assert stacks(dumps) == expected


@pytest.mark.parametrize(
    ("fault", "cause"), [("wait_for_data", "busy outside hpcshard"), ("hold_the_gil", "no answer")]
)
def test_a_stuck_rank_ends_the_job_and_shows_its_stack(tmp_path, fault, cause):
    env = {"HPCSHARD_HANG_TIMEOUT": "4"}
    planted = (*jobs.TOY[1:], "--fault", fault, 1, 3)
    done = launcher.run(2, *planted, cwd=tmp_path, env=env, check=False)
    assert done.returncode != 0
    assert f"is behind: {cause}" in done.stderr and f"in {fault}" in done.stderr
    record = json.loads((tmp_path / "run/stop.json").read_text())
    assert (record["state"], record["step"]) == ("hung", 3)
    assert "rank 1 on" in record["reason"]


def test_the_watchdog_ends_with_its_run(ranks, tmp_path):
    def train():
        mesh, opt = toy_job.build()
        with hs.Run(tmp_path, opt, hang_timeout=600) as run:
            for step in run.steps(2):
                toy_job.take_step(mesh, opt, step)
            during = watchdogs()
        return during, watchdogs()

    assert ranks(2, train) == [(1, 0)] * 2


def watchdogs():
    return sum(thread.name == "hpcshard watchdog" for thread in threading.enumerate())


def test_the_supervisor_ends_a_job_in_which_no_watchdog_is_alive(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(attempt, "_REPORT_SECONDS", 0)
    mailbox = Mailbox(tmp_path)
    mailbox.post(Status("running", "run", 0, 0, hang_timeout=0.5))
    process = LauncherProcess(["/bin/sleep", "100"], {})
    watcher = attempt.Attempt(process, mailbox, mock.Mock(received=[]), grace=600)
    assert watcher.watch(lambda: None, print).exit_status == HUNG
    assert "rank 0 is behind" in capsys.readouterr().err


def test_a_relaunch_that_never_resumes_is_ended(mpiexec, tmp_path):
    script = """
import os, pathlib, sys, time
from hpcshard.core.records import Mailbox, Status
folder = pathlib.Path(os.environ["HPCSHARD_MAILBOX"])
if folder.name == "1":
    time.sleep(1.2)  # Longer than the timeout, since a first start-up is not watched.
    Mailbox(folder).post(Status("stopped", "run", 0, 5))
time.sleep(600 * (folder.name == "2"))
sys.exit(75 * (folder.name == "1"))
"""
    supervisor = (
        "import sys; from hpcshard.cli.main import main; from hpcshard.launch import state;"
        "state._COLD_START_SECONDS = 0; sys.exit(main())"
    )
    command = ("launch", "--hang-timeout=0.1", "--", sys.executable, "-c", script)
    log = mpiexec(None, "-c", supervisor, *command, cwd=tmp_path).stderr
    assert log.count("has not resumed") == 1
    assert log.index("launch 2") < log.index("has not resumed") < log.index("launch 3")


def test_time_spent_suspended_is_no_silence(monkeypatch):
    monkeypatch.setattr(clock, "monotonic", iter([0, 1, 2, 9000, 9001]).__next__)
    watch = clock.Stopwatch()
    assert [watch.unchanged_for(beat) for beat in "aaab"] == [0, 1, 4, 0]
