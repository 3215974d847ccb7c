"""What Run's ranks exchange between two steps."""

import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.checkpoint.saving import Save
from hpcshard.comm.consensus import CollectiveCheck, Group
from hpcshard.comm.mesh import comms_of
from hpcshard.core import clock
from hpcshard.core.clock import PHASES
from hpcshard.training import run as run_module
from hpcshard.training.control import exchange_step
from support import problem

COLLECTIVES = {
    CollectiveCheck: ["exchange"],
    Group: [
        *("barrier", "broadcast", "gather", "allgather", "allgather_rows"),
        *("sum_in_place", "max_in_place", "first_rank_with"),
    ],
}


@contextmanager
def collectives():
    """Yields the list of the small collectives that this rank makes."""
    calls = []

    def counting(name, real):
        return lambda *arguments: (calls.append(name), real(*arguments))[1]

    with ExitStack() as patches:
        for owner, names in COLLECTIVES.items():
            for name in names:
                patch = mock.patch.object(owner, name, counting(name, getattr(owner, name)))
                patches.enter_context(patch)
        yield calls


def test_a_plain_step_takes_one_collective_even_while_a_save_is_written(ranks, tmp_path):
    def count():
        gate, write, before = threading.Event(), Save.write, {}
        with (
            mock.patch.object(clock, "perf_counter", return_value=0),  # So no periodic gather.
            mock.patch.object(Save, "write", lambda save: (gate.wait(100), write(save))),
            collectives() as calls,
        ):
            mesh, opt = problem.build()
            options = {"save_every": 4, "save_minutes": 600, "hang_timeout": 600}
            with hs.Run(tmp_path, opt, progress=False, **options) as run:
                for step in run.steps(7):
                    before[step] = list(calls)
                    problem.train(opt, mesh, 1)
                    calls.clear()
                    if step == 6:
                        gate.set()
        return [before[step] for step in (2, 3, 5, 6)]

    assert ranks(2, count) == [[["exchange"]] * 4] * 2


@pytest.mark.parametrize("pipeline", [1, 2, 4])
def test_means_and_flags_span_all_stages(ranks, pipeline):
    def exchange():
        mesh = hs.Mesh(pipeline=pipeline)
        seconds = [mesh.rank * n for n in range(6)]
        return exchange_step(comms_of(mesh), "a step", seconds, 1 << mesh.rank)

    means = {phase: 1.5 * n for n, phase in enumerate(PHASES)}
    assert ranks(4, exchange) == [(means, 0b1111)] * 4


def test_a_stop_that_reaches_a_rank_while_it_waits_for_another_costs_no_step(ranks, tmp_path):
    def train():
        def signalled_within(comms, call, *arguments):
            if (mesh.rank, opt.steps_taken, call) == (1, 4, run_module._NEXT_STEP):
                signal.raise_signal(signal.SIGUSR2)
                mesh.sharding.send(None, 0)
            return exchange_step(comms, call, *arguments)

        mesh, opt = problem.build()
        handler = signal.getsignal(signal.SIGUSR2)
        run = hs.Run(tmp_path, opt, stop_signals=["USR2"], progress=False)
        patch = mock.patch.object(run_module, "exchange_step", signalled_within)
        with patch, pytest.raises(SystemExit) as stop, run:
            for step in run.steps(8):
                problem.train(opt, mesh, 1)
                if (mesh.rank, step) == (0, 3):
                    mesh.sharding.recv(source=1)
                    time.sleep(2)
        signal.signal(signal.SIGUSR2, handler)
        return stop.value.code, opt.steps_taken

    assert ranks(2, train) == [(75, 4)] * 2
    assert (tmp_path / "step-00000004").exists()


def test_a_rank_that_leaves_after_a_plain_step_is_named_on_all(ranks, tmp_path):
    def leave():
        mesh, opt = problem.build()
        run = hs.Run(tmp_path, opt, progress=False)
        with pytest.raises(hs.HpcshardError, match="rank 1 has reached the way out"), run:
            for step in run.steps(9):
                problem.train(opt, mesh, 1)
                if (mesh.rank, step) == (1, 3):
                    break

    ranks(3, leave)


def test_a_signal_during_a_save_stops_the_run_before_the_next_step(ranks, tmp_path):
    def train():
        def save(*arguments, real=RunFolder.save, **options):
            real(*arguments, **options)
            if mesh.rank == 1:
                signal.raise_signal(signal.SIGUSR2)

        mesh, opt = problem.build()
        handler = signal.getsignal(signal.SIGUSR2)
        run = hs.Run(tmp_path, opt, save_every=3, stop_signals=["USR2"], progress=False)
        with mock.patch.object(RunFolder, "save", save), pytest.raises(SystemExit), run:
            for _ in run.steps(9):
                problem.train(opt, mesh, 1)
        signal.signal(signal.SIGUSR2, handler)
        return opt.steps_taken

    assert ranks(2, train) == [3, 3]
