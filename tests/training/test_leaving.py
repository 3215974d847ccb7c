"""What a run saves when Ctrl-C, a stop or an exit takes the script out of it."""

import contextlib
import functools
import json
import signal
import sys
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.sharding.update import Updater
from support import problem
from support.checkpoints import attach, warnings
from support.own_rules import Columns


def opened(folder, **options):
    mesh, opt = problem.build()
    return mesh, opt, hs.Run(folder, opt, progress=False, **options)


def resumed(folder):
    _, opt, run = opened(folder)
    with run:
        return opt.steps_taken, opt.digest()


def after(steps):
    mesh, opt = problem.build()
    problem.train(opt, mesh, steps)
    return steps, opt.digest()


@contextlib.contextmanager
def handlers_kept():
    """As in a script that was started from a terminal. A stop leaves its own handlers behind."""
    numbers = signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM
    before = [signal.getsignal(number) for number in numbers]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        list(map(signal.signal, numbers, before))


def signalled_in(owner, method, when, number=signal.SIGINT):
    real = getattr(owner, method)

    def call(*arguments, **options):
        if when():
            signal.raise_signal(number)
        return real(*arguments, **options)

    return mock.patch.object(owner, method, call)


@pytest.mark.parametrize(
    ("owner", "method", "at", "saved"),
    [
        *((Updater, "apply", step, step + 1) for step in (0, 1, 2, 4)),
        (RunFolder, "save", 2, 2),
        (RunFolder, "save", 5, 5),
    ],
)
def test_ctrl_c_on_one_rank_saves_a_whole_step_and_is_raised_on_all(
    ranks, tmp_path, owner, method, at, saved
):
    def train():
        mesh, opt, run = opened(tmp_path, save_every=2)
        ctrl_c = signalled_in(owner, method, lambda: (mesh.rank, opt.steps_taken) == (1, at))
        with handlers_kept():
            with run:
                with ctrl_c, pytest.raises(KeyboardInterrupt):
                    for _ in run.steps(5):
                        problem.train(opt, mesh, 1)
                assert opt.steps_taken == saved and (tmp_path / f"step-{saved:08d}").exists()
                for _ in run.steps(6):
                    problem.train(opt, mesh, 1)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert resumed(tmp_path) == after(6)

    ranks(2, train)


def test_ctrl_c_between_loops_is_raised_at_once_and_reaches_ranks_that_wait(ranks, tmp_path):
    def train():
        mesh, opt, run = opened(tmp_path)
        with handlers_kept(), run, pytest.raises(KeyboardInterrupt):
            for _ in run.steps(2):
                problem.train(opt, mesh, 1)
            if mesh.rank == 0:
                signal.raise_signal(signal.SIGINT)
                pytest.fail("an evaluation could not be interrupted")
            with signalled_in(hs.Run, "_leave_loop", lambda: True):
                run.steps(4)
        assert resumed(tmp_path) == after(2)

    ranks(2, train)


def test_ctrl_c_before_a_break_is_raised_at_the_blocks_end(ranks, tmp_path):
    def train():
        mesh, opt, run = opened(tmp_path)
        with handlers_kept(), pytest.raises(KeyboardInterrupt), run:
            for _ in run.steps(5):
                if mesh.rank == 1:
                    signal.raise_signal(signal.SIGINT)
                problem.train(opt, mesh, 1)
                break
        assert resumed(tmp_path) == after(1)

    ranks(2, train)


def test_ctrl_c_leaves_two_open_runs_at_one_step(ranks, tmp_path):
    def train():
        (mesh, first, one), (other_mesh, second, other) = (opened(tmp_path / n) for n in "ab")
        with handlers_kept(), pytest.raises(KeyboardInterrupt), one, other:
            for step, _ in zip(one.steps(9), other.steps(9), strict=True):
                if step == 2:
                    signal.raise_signal(signal.SIGINT)
                problem.train(first, mesh, 1)
                problem.train(second, other_mesh, 1)
        assert resumed(tmp_path / "a") == resumed(tmp_path / "b") == after(3)

    ranks(2, train)


def test_an_exit_from_any_form_of_handler_saves_nothing(ranks, tmp_path):
    def resetting(number, _):
        signal.signal(number, signal.SIG_DFL)
        sys.exit(0)

    def train():
        for handler in (resetting, functools.partial(lambda *_: sys.exit(0), "text")):
            mesh, opt, run = opened(tmp_path)
            with handlers_kept(), warnings() as said, pytest.raises(SystemExit), run:
                signal.signal(signal.SIGUSR2, handler)
                for _ in run.steps(3):
                    problem.train(opt, mesh, 1)
                    signal.raise_signal(signal.SIGUSR2)
            assert "unsaved at step 1" in said[0] and resumed(tmp_path) == after(0)

    ranks(1, train)


def test_a_step_that_is_given_up_warns_of_its_buffers(ranks, tmp_path):
    def train():
        _, opt, run = opened(tmp_path)
        attach(opt._engine.buffers, {"mean": np.zeros(2)})
        with warnings() as said, run:
            for _ in run.steps(3):
                opt.accumulate({})
                break
        return said

    assert ["buffers such as" in message for message in ranks(2, train)[0]] == [True]


def test_a_scripts_own_handler_of_ctrl_c_is_left_alone(ranks, tmp_path):
    def train():
        mesh, opt, run = opened(tmp_path)
        with handlers_kept():
            signal.signal(signal.SIGINT, handler := mock.Mock())
            with run:
                for _ in run.steps(3):
                    signal.raise_signal(signal.SIGINT)
                    problem.train(opt, mesh, 1)
        return handler.call_count

    assert ranks(1, train) == [3]


def test_an_early_usr1_is_kept_and_a_second_ctrl_c_ends_a_rank_blocked_in_mpi(mpiexec, tmp_path):
    script = """
import os, signal, sys, threading, numpy as np, hpcshard as hs
signal.signal(signal.SIGINT, signal.default_int_handler)
mesh = hs.Mesh()
opt = hs.ShardedOptimizer({"w": np.ones(4)}, hs.SGD(), mesh)
from mpi4py import MPI
if MPI.get_vendor()[0] == "MPICH":  # Under others, USR1 is not swallowed: it kills.
    signal.raise_signal(signal.SIGUSR1)
    try:
        with hs.Run(sys.argv[1], opt) as run:
            next(run.steps(1))
            os._exit(9)
    except SystemExit:
        pass
with hs.Run(sys.argv[1], opt) as run:
    for _ in run.steps(1):
        for pause in (0.2, 0.3):
            threading.Timer(pause, signal.raise_signal, [signal.SIGINT]).start()
        MPI.COMM_WORLD.Recv(bytearray(1), 0)"""
    job = mpiexec(None, "-c", script, tmp_path, check=False)
    assert job.returncode == 130 and "a second Ctrl-C" in job.stderr, job.stderr


@pytest.mark.parametrize("way_out", ["stop", "ctrl_c", "end", "exit"])
def test_each_kind_of_edit_after_a_loop_is_saved(ranks, tmp_path, way_out):
    def launch(kind, edits):
        mesh, opt, run = opened(tmp_path / kind, save_every=1)
        state = attach(opt._engine.stateful, {"scheduler": 0.0})
        buffers = attach(opt._engine.buffers, {"buffer": np.zeros(1)})
        with handlers_kept(), contextlib.suppress(SystemExit, KeyboardInterrupt), run:
            for _ in run.steps(2):
                problem.train(opt, mesh, 1)
            weight = opt.params["layer.w"].reshape(-1)
            holder, key = {
                "weight": (weight, -1),
                "extra": (run.extra, "score"),
                "scheduler": (state, "scheduler"),
                "buffer": (buffers["buffer"], 0),
            }[kind]
            if not edits:
                return holder[key]
            holder[key] = 7.0
            if way_out == "exit":
                sys.exit(0)
            if way_out != "end":
                number = signal.SIGUSR1 if way_out == "stop" else signal.SIGINT
                with signalled_in(hs.Run, "_leave_loop", lambda: mesh.rank == 1, number):
                    steps = run.steps(4)
                next(steps)
                pytest.fail("the run went on")
        return launch(kind, edits=False)

    kinds = "weight", "extra", "scheduler", "buffer"
    assert ranks(2, lambda: [launch(kind, edits=True) for kind in kinds]) == [[7] * 4] * 2


def test_an_edit_of_a_whole_tensors_state_is_saved(ranks, tmp_path):
    def launch(edits):
        mesh, opt = problem.build(groups={"embed": Columns()})
        whole = opt._engine.whole
        with hs.Run(tmp_path, opt, progress=False) as run:
            for _ in run.steps(2):
                problem.train(opt, mesh, 1)
            if "embed" in whole.held:
                signs = whole.optimizer_of["embed"].dump("embed")["signs"]
                signs += 7 * edits
                return signs.min() >= 7
        return None

    ranks(2, launch, True)
    assert ranks(1, launch, False) == [True]


def test_an_exit_in_the_loop_saves_or_says_why_not(ranks, tmp_path):
    def exit_from_a_generator(opt):
        opt.accumulate(sys.exit(0) for _ in range(1))

    def exit_from_a_handler(_):
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
        signal.raise_signal(signal.SIGUSR2)

    def train(name, leave):
        mesh, opt, run = opened(tmp_path / name)
        with handlers_kept(), warnings() as said, pytest.raises(SystemExit), run:
            for step in run.steps(5):
                problem.train(opt, mesh, 1)
                if step == 2:
                    leave(opt)
        return resumed(tmp_path / name)[0], ["unsaved at step 3" in text for text in said]

    assert ranks(2, train, "a", lambda _: sys.exit()) == [(3, [])] * 2
    assert ranks(2, train, "b", lambda _: sys.exit(3)) == [(0, [True])] * 2
    assert ranks(2, train, "c", exit_from_a_handler) == [(0, [True])] * 2
    assert ranks(1, train, "d", exit_from_a_generator) == [(0, [True])]


def test_a_stop_saves_both_runs_of_a_script(ranks, tmp_path):
    def train():
        (mesh, one, outer), (other_mesh, other, inner) = (opened(tmp_path / n) for n in "ab")
        with handlers_kept(), pytest.raises(SystemExit), outer, inner:
            for step, _ in zip(outer.steps(5), inner.steps(5), strict=True):
                problem.train(one, mesh, 1), problem.train(other, other_mesh, 1)
                if (mesh.rank, step) == (1, 1):
                    signal.raise_signal(signal.SIGTERM)

    ranks(2, train)
    records = [json.loads((tmp_path / name / "stop.json").read_text()) for name in "ab"]
    assert [(record["state"], record["step"]) for record in records] == [("stopped", 2)] * 2


@pytest.mark.parametrize(("spoiled_at", "size", "noticed_at"), [(0, 2, 1), (0, 0.99, 1), (2, 2, 4)])
def test_extra_too_large_for_the_index_loses_no_training(
    ranks, tmp_path, spoiled_at, size, noticed_at
):
    def train():
        mesh, opt, run = opened(tmp_path, save_every=4)
        limit = mock.patch("hpcshard.checkpoint.index.MAX_INDEX_BYTES", 50_000)
        with limit, pytest.raises(hs.HpcshardError, match=r"limit is.*was saved in"), run:
            for step in run.steps(9):
                problem.train(opt, mesh, 1)
                run.extra["text"] = "x" * int(50_000 * (size if step >= spoiled_at else 0.6))
        _, rescued = problem.build()
        hs.load(tmp_path / f"without-extra-{noticed_at}", rescued)
        assert (rescued.steps_taken, rescued.digest()) == after(noticed_at)

    ranks(2, train)
