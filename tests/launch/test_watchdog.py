import dataclasses
import json
import re
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core import clock
from hpcshard.core.records import HUNG, Mailbox, Status
from hpcshard.launch import attempt
from hpcshard.launch.attempt import LauncherProcess
from hpcshard.training import watchdog
from hpcshard.training.stacks import Place, StackDump, place_of, stacks, who_is_behind
from hpcshard.training.watchdog import Limits, why_hopeless
from support import jobs, launcher, toy_job
from support.checkpoints import warnings
from support.waiting import wait_for

HOSTS = ["a", "a", "b", "b", "c"]
WAITING = StackDump("", 7, True, "  in step\n", "", Place(is_waiting=True, is_in_step=True))
BETWEEN = StackDump("", 7, True, "  in steps\n", "", Place(is_waiting=True))
SUMMING = StackDump("", 7, False, "  in main\n", "", Place(collective="allreduce"))
SAVING = StackDump("", 7, True, "  in write\n", "")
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
        ([WAITING] * 4 + [BETWEEN], "every rank waits for another"),
        ([SUMMING] * 4 + [LOADING], "rank 4 on c is behind: busy"),
        ([BETWEEN] * 4 + [SAVING], "rank 4 on c is behind: at work in hpcshard"),
        ([SUMMING] + [BETWEEN] * 4, "rank 0 on a is behind: in the script's own allreduce()"),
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


def lasting(dump, waited=0, idle=0, stop=0):
    times = {"waited_seconds": waited, "idle_seconds": max(waited, idle), "stop_seconds": stop}
    return dataclasses.replace(dump, **times)


@pytest.mark.parametrize(
    ("first", "second", "spans_job", "why"),
    [
        (lasting(WAITING, 300), lasting(BETWEEN, 300), False, "no rank can go on"),
        (lasting(WAITING, 9000), lasting(WAITING, 299), True, None),
        (lasting(WAITING, 9000), lasting(LOADING, idle=9000), True, None),
        (lasting(BETWEEN, 9000), lasting(SAVING, idle=9000), True, None),
        (lasting(WAITING, 9000), None, True, None),
        (lasting(WAITING, 300), lasting(SUMMING, 300), True, "no rank can go on"),
        (lasting(WAITING, 9000), lasting(SUMMING, 9000), False, None),
        (lasting(SUMMING, 9000), lasting(SUMMING, 9000), True, None),
        (lasting(WAITING, 15), lasting(WAITING, 15, stop=1), True, "cannot be served"),
        (lasting(WAITING, 9000, stop=9000), LOADING, True, None),
        (lasting(WAITING, 9000, stop=299), lasting(LOADING, idle=9000), True, None),
        (lasting(WAITING, 300, stop=300), lasting(LOADING, idle=300), True, "cannot be served"),
        (lasting(WAITING, 300, stop=300), None, True, "cannot be served"),
    ],
)
def test_only_a_job_that_cannot_go_on_is_ended(first, second, spans_job, why):
    dumps = {rank: dump for rank, dump in enumerate([first, second]) if dump}
    found = why_hopeless(dumps, 2, Limits.after(1, 1, None), spans_job=spans_job)
    assert found is None if why is None else why in found


def test_a_member_that_may_wait_for_others_on_a_second_mesh_is_not_ended():
    dumps, limits = {0: lasting(WAITING, 9000)}, Limits.after(1, 1, None)
    assert why_hopeless(dumps, 1, limits, spans_job=False, meshes=2) is None
    assert why_hopeless(dumps, 1, limits, spans_job=True, meshes=2)


def test_limits_grow_with_the_step_and_with_what_the_run_has_come_through():
    assert Limits.after(0, 0, None) == (60, 60, 300, 15, 300)
    assert Limits.after(100, 100, None) == (1000,) * 5
    assert Limits.after(1, 3600, 9000) == (60, 7200, 9000, 15, 7200)


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("mesh.data.allreduce(1)", "allreduce"),
        ("x.Allgatherv(\n1,\n2,\n)", "Allgatherv"),
        ("comm.gather(1)", "gather"),
        ("x.gather(1)", None),
        ("comm.Barrier\nx.evaluate('barrier')", None),
    ],
)
def test_a_scripts_collective_is_told_from_its_other_calls(line, found):
    class Anything:
        def __getattr__(self, _):
            return self

        def __call__(self, *_):
            places.append(place_of(sys._getframe(1)))

    places = []
    exec(line, dict.fromkeys(("mesh", "comm", "x"), Anything()))
    assert places == [Place(collective=found)]


def test_a_long_muon_update_is_not_taken_for_waiting():
    places, rule = [], hs.Muon()
    sys.setprofile(lambda frame, event, _: event == "c_call" and places.append(place_of(frame)))
    try:
        rule.update(np.ones((2, 2)), np.ones((2, 2)), {}, 0.1)
    finally:
        sys.setprofile(None)
    assert places and not any(place.is_waiting for place in places)


QUICK = {
    **{"_QUIET_SECONDS": 0.05, "_STANDSTILL_SECONDS": 0.1, "_STOPPING_SECONDS": 0.1},
    **{"_USUAL_STEPS": 0, "_ROUND_SECONDS": 0.02, "_TICK_SECONDS": 0.01},
}


def test_a_long_evaluation_on_one_rank_is_reported_once_and_goes_on(ranks, tmp_path):
    def train():
        def reports():
            return [text for text in said if "in step 2" in text]

        def judge(dumps, *arguments, **options):
            if (
                1 in dumps
                and dumps[1].step == 2
                and mesh.rank == 0
                and dumps[0].waited_seconds > 0.1
            ):
                verdicts.append(why_hopeless(dumps, *arguments, **options))
                if reports() and len(verdicts) > 10:
                    enough.touch()

        mesh, opt = toy_job.build()
        verdicts, enough = [], tmp_path / "enough"
        with (
            mock.patch.multiple(watchdog, **QUICK, why_hopeless=judge),
            warnings() as said,
            hs.Run(tmp_path / "run", opt, progress=False) as run,
        ):
            for step in run.steps(4):
                if (mesh.rank, step) == (1, 2):
                    wait_for(enough.exists)
                toy_job.take_step(mesh, opt, step)
        return set(verdicts[:10]), reports()

    (verdicts, (report,)), _ = ranks(2, train)
    assert verdicts == {None} and "rank 1 on" in report and "goes on waiting" in report
    assert not list(tmp_path.glob("run/hangs/*/*"))


HANGING = f"""
import signal, sys, time, hpcshard as hs
from hpcshard.training import watchdog
from support import toy_job
toy_job.take_step(*toy_job.build(), 0)  # Loads the kernels, or the limits would allow for that.
mesh, opt = toy_job.build()
watchdog._ROUND_SECONDS = 0.1
with hs.Run("run", opt, progress=False) as run:
    for step in run.steps(4):
        if step == 2:
            vars(watchdog).update({QUICK})
            exec(sys.argv[1])
        toy_job.take_step(mesh, opt, step)
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (
            "for _ in range(mesh.rank):\n opt.accumulate({})\n mesh.sharding.allreduce(1)",
            r"no rank can go on; rank 1 on .* own allreduce\(\).* first accumulate",
        ),
        (
            "if mesh.rank == 0:\n signal.raise_signal(signal.SIGTERM)\n time.sleep(600)",
            "cannot be served; rank . on",
        ),
    ],
    ids=["a collective among the microbatches", "a stop for a stuck rank"],
)
def test_with_no_setting_a_hopeless_job_ends_and_says_why(mpiexec, tmp_path, fault, reason):
    job = mpiexec(2, "-c", HANGING, fault, cwd=tmp_path, check=False)
    record = json.loads((tmp_path / "run/stop.json").read_text())
    assert (record["state"], record["step"]) == ("hung", 2) and re.search(reason, record["reason"])
    assert job.returncode != 0 and record["reason"] in job.stderr and "in step 2:" in job.stderr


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
