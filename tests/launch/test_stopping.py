"""Why and when a Run stops by itself."""

import itertools
import json
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.comm.signals import StopSignals
from hpcshard.core.records import Mailbox
from hpcshard.launch.schedulers import current_scheduler
from hpcshard.training import control
from support import toy_job
from support.checkpoints import warnings

SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)


def train(folder, act, env=None, steps=5, **options):
    """The exit status, the step reached, and whether the signals' handlers were given back."""
    mesh, opt = toy_job.build()
    handlers = [signal.getsignal(number) for number in SIGNALS]
    status = 0
    try:
        with mock.patch.dict(os.environ, env or {}), hs.Run(folder, opt, **options) as run:
            for step in run.steps(steps):
                act(mesh.rank, step)
                toy_job.take_step(mesh, opt, step)
    except SystemExit as stop:
        status = stop.code
    are_back = handlers == list(map(signal.signal, SIGNALS, handlers))
    return status, opt.steps_taken, are_back


def record_in(folder):
    record = json.loads((folder / "stop.json").read_text())
    return record["state"], record["step"], record["reason"]


@pytest.mark.parametrize(
    ("number", "target", "options"),
    [
        (signal.SIGUSR1, 2, {}),
        (signal.SIGTERM, 0, {}),
        (signal.SIGUSR2, 1, {"stop_signals": ["sigusr2"]}),
    ],
)
def test_a_signal_to_one_rank_stops_all_at_one_step(ranks, tmp_path, number, target, options):
    def act(rank, step):
        for _ in range(3 * ((rank, step) == (target, 2))):
            signal.raise_signal(number)

    assert ranks(3, lambda: train(tmp_path, act, **options)[:2]) == [(75, 3)] * 3
    assert record_in(tmp_path) == ("stopped", 3, f"{number.name} on rank {target}")
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000003"]

    assert ranks(2, train, tmp_path, lambda *_: None) == [(0, 5, True)] * 2
    assert record_in(tmp_path) == ("finished", 5, None)


def test_a_signal_in_the_last_step_lets_the_run_finish_and_stops_the_next(ranks, tmp_path):
    def act(rank, step):
        if (rank, step) == (1, 4):
            signal.raise_signal(signal.SIGTERM)

    def two_runs():
        with warnings() as said:
            return train(tmp_path / "a", act), train(tmp_path / "b", act)[:2], said

    (*first, said), (*second, _) = ranks(2, two_runs)
    assert first == second == [(0, 5, True), (75, 0)]
    assert len(said) == 1 and "SIGTERM came when the run had no step left" in said[0]
    assert record_in(tmp_path / "b") == ("stopped", 0, "SIGTERM on rank 1")


def test_the_supervisors_request_stops_the_run(ranks, tmp_path):
    mailbox = Mailbox(tmp_path / "mailbox")
    mailbox.create()

    def act(rank, step):
        if (rank, step) == (0, 1):
            mailbox.ask_to_stop("a new plan")
            time.sleep(0.3)

    results = ranks(2, train, tmp_path / "run", act, {"HPCSHARD_MAILBOX": str(mailbox.folder)})
    assert [result[:2] for result in results] == [(75, 2)] * 2
    status = mailbox.status()
    assert (status.state, status.saved_step, status.reason) == ("stopped", 2, "a new plan")


def test_a_mailbox_out_of_reach_costs_one_warning(ranks, tmp_path):
    def attempt():
        env = {"HPCSHARD_MAILBOX": str(tmp_path / "on another node")}
        with mock.patch("hpcshard.training.metrics.log") as log:
            return train(tmp_path / "run", lambda *_: None, env)[:2], log.warning.call_count

    assert ranks(2, attempt) == [((0, 5), 1), ((0, 5), 0)]


def test_a_run_stops_when_its_allocation_is_about_to_end(ranks, tmp_path):
    env = {"SLURM_JOB_END_TIME": str(int(time.time()) + 2)}
    assert [result[0] for result in ranks(2, train, tmp_path, lambda *_: None, env)] == [75, 75]
    assert record_in(tmp_path)[2] == "the allocation's time limit is near"


@pytest.mark.parametrize(
    ("first_step", "step", "save", "least_left", "most_left"),
    [(1, 1, 20, 40, 50), (600, 1, 20, 40, 50), (100, 100, 1, 100, 210), (1, 1, None, 290, 310)],
)
def test_the_margin_follows_step_and_save_times(
    monkeypatch, first_step, step, save, least_left, most_left
):
    now, end = 0, 36_000
    monkeypatch.setattr(control, "time", mock.Mock(time=lambda: now, monotonic=lambda: now))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(end))
    limit = control.Deadline(current_scheduler())
    numbers = itertools.count()
    while now < end and not limit.is_near(next(numbers), save):
        now += step if now else first_step
    assert least_left <= end - now <= most_left


@pytest.mark.parametrize("names", ["USR1", 10, ["KILL"], ["USR3"], [0], [True], [None]])
def test_bad_signals_are_refused(names):
    with pytest.raises(hs.HpcshardError, match="stop_signals must"):
        StopSignals(names)


def test_a_bad_hang_timeout_is_refused_on_every_rank(ranks, tmp_path):
    def attempt():
        with pytest.raises(hs.HpcshardError, match="hang_timeout must be"):
            train(tmp_path, None, hang_timeout=0)
        with pytest.raises(hs.HpcshardError, match="HPCSHARD_HANG_TIMEOUT must be"):
            train(tmp_path, None, {"HPCSHARD_HANG_TIMEOUT": "soon"})

    ranks(2, attempt)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(60)))
    signals = StopSignals(["TERM"])
    signals.listen()
    try:
        worker.start()
        assert started.wait(60)
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == -signal.SIGTERM
    finally:
        signals.restore()
        worker.kill()
