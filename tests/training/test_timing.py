"""The time split, and the slowest ranks, when one rank is held up in one phase."""

import json
import socket
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core import clock
from hpcshard.core.clock import PHASES
from hpcshard.device import cpu
from hpcshard.training.timing import MOST_RANKS_NAMED, RankInfo, RankLoad, slowest_of
from support import problem
from support.shared_time import SharedTime

DELAY = 10
STEPS = 3


@pytest.fixture
def shared_time(tmp_path_factory):
    return SharedTime(tmp_path_factory.mktemp("time") / "cells")


def lines_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def slowest(run):
    return json.loads((run / "launches/1.json").read_text())["slowest"]


def delayed(owner, name):
    """Once in a step, however often it is called."""
    real, due = getattr(owner, name), []

    def call(*arguments, **options):
        if due:
            due.pop()()
        return real(*arguments, **options)

    return mock.patch.object(owner, name, call), due


def train_with_delay(folder, shared_time, place, others_wait_in):
    mesh, opt = problem.build()
    run = hs.Run(folder, opt, save_every=1, async_save=False, progress=False)
    engine = opt._engine
    patch, due = delayed(
        *{
            "before the step": (opt, "accumulate"),
            "after the step": (run, "log"),
            "reduce": (engine._reducer, "complete"),
            "update": (engine.optimizer_device, "update"),
            "gather": (engine._flat, "all_gather"),
            "checkpoint": (run._folder, "save"),
        }[place]
    )
    with shared_time.attach(engine, mesh.rank), patch if mesh.rank == 1 else nullcontext(), run:
        for _ in run.steps(STEPS):
            due[:] = [lambda: shared_time.hold_up(DELAY, others_wait_in)]
            problem.train(opt, mesh, 1)
            run.log()


@pytest.mark.parametrize(
    ("place", "phase", "others_wait_in"),
    [
        ("before the step", "compute", ["reduce"]),
        ("after the step", "compute", ["reduce"]),
        ("reduce", "reduce", ["reduce"]),
        ("update", "update", ["gather", "reduce"]),
        ("gather", "gather", ["gather", "reduce"]),
        ("checkpoint", "checkpoint", ["checkpoint"]),
    ],
)
def test_a_delay_shows_in_its_phase_and_as_waiting_elsewhere(
    ranks, tmp_path, shared_time, place, phase, others_wait_in
):
    ranks(2, train_with_delay, tmp_path, shared_time, place, others_wait_in)
    seats = slowest(tmp_path)
    waiter, culprit = (s["time_split"] for s in sorted(seats, key=lambda seat: seat["rank"]))
    assert culprit[phase] == pytest.approx(DELAY, rel=0.001)
    assert sum(waiter[name] for name in others_wait_in) == pytest.approx(DELAY, rel=0.001)
    assert waiter["pipeline_wait"] == culprit["pipeline_wait"] == 0
    if phase in ("compute", "update"):
        assert (seats[0]["rank"], seats[0]["host"]) == (1, socket.gethostname())
        assert seats[0]["against_peers"] > 1 == seats[1]["against_peers"]

    splits = [line["time_split"] for line in lines_of(tmp_path)[1:]]
    for name in PHASES:
        mean = np.mean([split[name] for split in splits])
        assert mean == pytest.approx((waiter[name] + culprit[name]) / 2, abs=5e-6)


def test_the_wait_for_a_slow_or_late_stage_is_not_compute(ranks, tmp_path, shared_time):
    def train():
        class Layer:
            def __init__(self, rng):
                self.params = {"w": np.ones(2)}

            def forward(self, x, context):
                if mesh.pipeline.rank:
                    shared_time.hold_up(DELAY, ["pipeline_wait"])
                return x * self.params["w"], x

            def backward(self, x, dy):
                return dy * self.params["w"], {"w": (x * dy).sum(axis=0)}

        mesh = hs.Mesh(pipeline=2)
        pipe = hs.Pipeline([Layer] * 2, lambda y, *_: (y.sum(), y), mesh, rule=hs.SGD(0.1))
        sampler = hs.Sampler(8, mesh, batch=2, microbatch=1)
        run = hs.Run(tmp_path, pipe, sampler=sampler, progress=False)
        with shared_time.attach(pipe._engine, mesh.rank), run:
            for step in run.steps(STEPS):
                if mesh.pipeline.rank:
                    shared_time.hold_up(DELAY, ["reduce"])
                pipe.step(sampler.at(step), lambda mb: (np.ones((1, 2)), np.ones(1)))

    ranks(2, train)
    heavy, light = slowest(tmp_path)
    assert (heavy["stage"], heavy["microbatches"], heavy["against_peers"]) == (1, 2, None)
    idle = dict.fromkeys(PHASES, 0)
    assert heavy["time_split"] == pytest.approx(idle | {"compute": 3 * DELAY}, abs=0.01)
    waits = {"reduce": DELAY, "pipeline_wait": 2 * DELAY}
    assert light["time_split"] == pytest.approx(idle | waits, abs=0.01)


def test_the_split_covers_the_time_between_lines_and_leaves_users_names_alone(ranks, tmp_path):
    mine = dict.fromkeys([*PHASES, "split"], "mine")

    def train():
        mesh, opt = problem.build()
        with hs.Run(tmp_path, opt, save_every=2, progress=False) as run:
            for _ in run.steps(5):
                problem.train(opt, mesh, 1)
                run.log(**mine)

    ranks(1, train)
    lines = lines_of(tmp_path)
    assert all(
        line.items() >= mine.items() and list(line["time_split"]) == [*PHASES] for line in lines
    )
    saved_before = [line["step"] for line in lines if line["time_split"]["checkpoint"]]
    assert saved_before == [3, 5]
    # Both ends of a line's `seconds` lie inside the laps, so this holds on any machine.
    whole = sum(sum(line["time_split"].values()) for line in lines)
    assert sum(line["seconds"] for line in lines[:-1]) <= whole + 1e-4
    began = json.loads((tmp_path / "launches/1.json").read_text())["began"]
    assert whole == pytest.approx(lines[-1]["time"] - began, abs=0.25)


def test_of_4096_ranks_a_few_are_named_each_against_those_with_its_task():
    shares = [RankLoad(3, 24)] * 8 + [RankLoad(2, 16)] * 4088
    seats = [RankInfo(rank, f"node{rank // 4}", rank // 2048, shares[rank]) for rank in range(4096)]
    splits = [[seat.workload.microbatches * (1 + seat.stage), 9, 0, 0, 0, 0] for seat in seats]
    splits[5][0], splits[3000][2] = 9, 1
    named = slowest_of(seats, splits)
    assert len(named) == MOST_RANKS_NAMED
    assert [(seat["rank"], seat["host"], seat["against_peers"]) for seat in named[:3]] == [
        (5, "node1", 3),
        (3000, "node750", 1.25),
        (2048, "node512", 1),
    ]


@pytest.mark.parametrize(
    ("shares", "work", "ratios"),
    [
        ([(2, 8), (1, 4), (1, 4)], [6, 1, 1], [3, 1, 1]),
        ([(2, 8), (1, 4)], [2, 3], [0.333, 1.5]),
        ([(2, 8), (2, 8), (1, 4)], [6, 6, 1], [3, 3, 0.167]),
        ([(1, 16), (1, 1)], [16, 1], [1, 0.062]),
        ([(1, 16), (1, 1)], [1, 1], [0.062, 1]),
        ([(1, 4), (0, 0)], [9, 1], [None, 0.111]),
    ],
    ids=["slow with more", "slow with less", "slow node", "short", "fixed costs", "idle"],
)
def test_an_uneven_deal_neither_hides_a_slow_rank_nor_accuses_another(shares, work, ratios):
    seats = [RankInfo(rank, "node", 0, RankLoad(*share)) for rank, share in enumerate(shares)]
    named = slowest_of(seats, [[seconds, 0, 0, 0, 0, 0] for seconds in work])
    assert {seat["rank"]: seat["against_peers"] for seat in named} == dict(enumerate(ratios))


def test_a_short_last_microbatch_does_not_make_the_other_rank_slow(ranks, tmp_path):
    def train():
        with mock.patch.object(clock, "perf_counter", return_value=0) as now:
            mesh = hs.Mesh()
            opt = hs.ShardedOptimizer({"w": np.ones(2)}, hs.SGD(0.1), mesh)
            sampler = hs.Sampler(99, mesh, batch=9, microbatch=8)
            with hs.Run(tmp_path, opt, sampler=sampler, progress=False) as run:
                for step in run.steps(2):
                    for mb in sampler.at(step):
                        now.return_value += 1 + len(mb.indices)
                        opt.accumulate({"w": np.ones(2)})
                    opt.step()

    ranks(2, train)
    ratios = [seat["against_peers"] for seat in slowest(tmp_path)]
    assert ratios == pytest.approx([9 / (8 * 2), 2 / 9], abs=0.001)


@pytest.mark.parametrize("stage", [1, 2])
def test_no_step_is_charged_for_loading_the_kernels(ranks, tmp_path, stage):
    def train():
        params = {"half": np.ones(2, np.float16), "w": np.ones(2)}
        opt = hs.ShardedOptimizer(params, hs.SGD(0.1), hs.Mesh(), stage=stage)
        watch = mock.patch.object(cpu, "compiled", wraps=cpu.compiled)
        with watch as compiled, hs.Run(tmp_path, opt, progress=False) as run:
            loaded = {call.args for call in compiled.mock_calls}
            compiled.reset_mock()
            for _ in run.steps(1):
                opt.accumulate(params)
                opt.step()
        assert set() < {call.args for call in compiled.mock_calls} <= loaded

    ranks(1, train)
