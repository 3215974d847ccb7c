import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import hpcshard as hs
from support import launcher, problem
from support.jobs import HPCSHARD, RunWatcher
from support.reports import report_of

SCRIPT = """
import os, sys, time
import hpcshard as hs
from support import problem

mesh, opt = problem.build()
with hs.Run("run", opt, save_every=4, async_save=False, trace=True) as run:
    for step in run.steps(100):
        time.sleep({5: 1.1, 6: 600}.get(step, 0))
        problem.train(opt, mesh, 1)
"""


def train(folder, steps, *, stop_at=None, fail_at=None, mesh=None, sampled=False, logged=None):
    mesh, opt = problem.build(mesh=mesh)
    sampler = hs.Sampler(99, mesh, batch=7, microbatch=1) if sampled else None
    run = hs.Run(folder, opt, sampler=sampler, save_every=4, async_save=False, progress=False)
    with suppress(SystemExit, KeyError), run:
        for step in run.steps(steps):
            problem.train(opt, mesh, 1)
            run.log(**logged or {})
            if step == fail_at:
                raise KeyError
            if step + 1 == stop_at and mesh.rank == 0:
                signal.raise_signal(signal.SIGUSR1)


def test_a_run_that_is_killed_stopped_and_resized(ranks, tmp_path):
    run, watcher = tmp_path / "run", RunWatcher(tmp_path, tmp_path / "log")
    with watcher.log.open("w") as log:
        job = launcher.start(2, "-c", SCRIPT, cwd=tmp_path, stdout=log, stderr=log)
    try:
        watcher.until(lambda: len(watcher.metrics()) == 6 and len(list(run.glob("trace/*"))) == 2)
        watcher.until(lambda: all('"step 5"' in path.read_text() for path in run.glob("trace/*")))
        live, _ = report_of(run)
    finally:
        launcher.kill(job)
    assert (live["state"], live["step"], live["restarts"]) == ("running", 6, [])
    for path in run.glob("trace/*"):
        assert "step 5" in [event["name"] for event in json.loads(path.read_text())]
    in_vain = watcher.metrics()[4:]

    before_resume = time.time()
    ranks(3, lambda: train(run, 12, stop_at=7))
    after_resume = time.time()
    ranks(3, lambda: train(run, 12, fail_at=10))
    ranks(1, lambda: train(run, 12))
    ranks(2, lambda: train(run, 12))  # It has nothing left to do, so it is no restart.
    facts, page = report_of(run)

    assert (facts["state"], facts["step"]) == ("finished", 12)
    assert [
        (each["after"], each["reason"], each["step"], each["size"]["ranks"], each["redone_steps"])
        for each in facts["restarts"]
    ] == [
        ("killed", None, 4, 3, 2),
        ("stopped", "SIGUSR1 on rank 0", 7, 3, 0),
        ("failed", None, 8, 1, 2),
    ]
    assert [(r["step"], r["before"]["ranks"], r["size"]["ranks"]) for r in facts["resizes"]] == [
        (4, 2, 3),
        (8, 3, 1),
    ]
    assert page.paths("resize")[0] == "M333 1000v-1000M667 1000v-1000"
    assert page.paths("restart") == ["M583 1000v-1000"]

    after_kill, killed_at = facts["restarts"][0], in_vain[-1]["time"]
    assert before_resume < killed_at + after_kill["down_seconds"] < after_resume
    wasted = sum(sum(line["time_split"].values()) for line in in_vain)
    assert after_kill["redone_seconds"] == pytest.approx(wasted, abs=0.002) and wasted > 1.1
    # Every second between the first step and the last is accounted for.
    elapsed = watcher.metrics()[-1]["time"] - facts["launches"][0]["began"]
    assert facts["training_seconds"] + facts["lost"]["seconds"] == pytest.approx(elapsed, abs=0.5)


def test_users_values_under_the_runs_own_names_spoil_nothing_else(ranks, tmp_path):
    logged = {"time": "noon", "ranks": [1], "seconds": -1, "accuracy": 0.75}
    ranks(2, lambda: train(tmp_path, 3, sampled=True, logged=logged))
    ranks(2, lambda: train(tmp_path, 5, sampled=True, mesh={"data": 2}, logged=logged))
    facts, page = report_of(tmp_path)
    assert [(r["step"], r["size"]["mesh"]["data"]) for r in facts["resizes"]] == [(3, 2)]
    assert facts["lost"]["seconds"] == 0  # The run had finished, and was extended.
    assert facts["samples_per_second"] == pytest.approx(7 * 5 / sum(facts["time_split"].values()))
    assert "accuracy0.75" in page.text


def test_the_command_needs_no_mpi(ranks, tmp_path):
    ranks(1, train, tmp_path, 1)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", HPCSHARD, "report", "."],
        cwd=tmp_path,
        env=os.environ | {"MPI4PY_LIBMPI": "/nowhere"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'report.html'}\n")
    assert "mpi4py" not in done.stderr and "numba" not in done.stderr
    assert (tmp_path / "report.html").read_text().startswith("<!doctype html>")
