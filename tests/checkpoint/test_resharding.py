"""A checkpoint gives the same training on whatever layout loads it."""

import os
import random
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import hpcshard as hs
from support import problem
from support.checkpoints import (
    TIES,
    attach,
    everything_of,
    forge_index,
    index_of,
    same_bits,
    saved,
    sharing_at_most,
    warnings,
)


def leg(path, steps, dtype, rule, mesh=None, order=None, **options):
    """Resume if there is a checkpoint, train, and save. Each stage takes its turn of the names."""
    mesh = hs.Mesh(**mesh or {})
    params = problem.initial(dtype)
    items = list((params | {"head": params["embed"].copy()}).items())
    if order:
        random.Random(order).shuffle(items)
    mine = dict(items[mesh.pipeline.rank :: mesh.pipeline.size])
    opt = hs.ShardedOptimizer(mine, rule, mesh, clip_norm=1.0, ties=TIES, **options)
    if path.exists():
        hs.load(path, opt)

    def gradients(params, step, number):
        """Leaves one parameter out now and then, so that update counts differ."""
        grads = problem.gradients(params, step, number)
        return {name: g for name, g in grads.items() if step % 3 or name != "layer.bias"}

    problem.train(opt, mesh, steps, gradients)
    hs.save(path, opt)
    return opt.steps_taken, opt.digest()


@pytest.mark.parametrize(
    ("dtype", "rule"),
    [
        ("float32", hs.AdamW(lr=0.01)),
        ("bfloat16", hs.AdamW(lr=0.01)),
        ("mixed", hs.SGD(lr=0.1, momentum=0.9, dampening=0.5)),
        ("mixed", hs.SGD(lr=0.1)),
    ],
)
def test_resumes_on_4_3_1_5_ranks_equal_one_run(ranks, tmp_path, dtype, rule):
    (expected,) = ranks(1, leg, tmp_path / "whole", 8, dtype, rule)
    for count in (4, 3, 1, 5):
        outcomes = ranks(count, leg, tmp_path / "legs", 2, dtype, rule)
    assert outcomes == [expected] * 5


@pytest.mark.parametrize("frozen", [None, ("embed", "out.*")])
def test_any_mesh_bucket_size_and_order_may_follow_any_other(ranks, tmp_path, frozen):
    def leg_with(path, steps, options):
        return leg(path, steps, "mixed", hs.AdamW(lr=0.01), frozen=frozen, **options)

    layouts = [
        (4, {"mesh": {"data": 2}, "comm_buffer_mb": 0.005}),
        (4, {"mesh": {"pipeline": 2}, "order": 1}),
        (5, {"comm_buffer_mb": 1e-9, "order": 2}),
        (3, {"mesh": {"pipeline": 3}, "comm_buffer_mb": 0.002, "order": 3}),
        (2, {"mesh": {"pipeline": 2}}),
        (4, {"mesh": {"data": 2}, "comm_buffer_mb": 1e6, "order": 4}),
    ]
    for count, options in layouts:
        outcomes = ranks(count, leg_with, tmp_path / "legs", 1, options)
    assert outcomes == ranks(1, leg_with, tmp_path / "whole", len(layouts), {}) * 4
    history = index_of(tmp_path / "legs")["history"]
    assert [(entry["step"], *entry["mesh"].values()) for entry in history] == [
        (0, 2, 2, 1),
        (1, 1, 2, 2),
        (2, 1, 5, 1),
        (3, 1, 1, 3),
        (4, 1, 1, 2),
        (5, 2, 2, 1),
    ]


def test_a_load_replaces_a_trained_state_and_drops_its_gradients(ranks, tmp_path):
    def roll_back():
        mesh, opt = problem.build("mixed", loss_scale=hs.LossScale(4.0, growth_interval=2))
        problem.train(opt, mesh, 3)
        assert opt.loss_scale == 8
        hs.save(tmp_path, opt)
        problem.train(opt, mesh, 3)
        expected = everything_of(opt)
        opt.accumulate(problem.gradients(opt.params, 0, 0))
        hs.load(tmp_path, opt)
        problem.train(opt, mesh, 3)
        assert everything_of(opt) == expected

        _, fixed = problem.build("mixed", loss_scale=2.0)
        hs.load(tmp_path, fixed)
        assert fixed.loss_scale == 2

    ranks(2, roll_back)


@pytest.mark.parametrize(
    ("before", "rule"),
    [
        ({"frozen": "layer.*"}, hs.AdamW(lr=0.01)),
        ({"rule": hs.SGD(lr=0.0)}, hs.SGD(lr=0.1, momentum=0.9, dampening=0.5)),
    ],
)
def test_moments_that_were_not_saved_start_as_in_a_new_optimizer(ranks, tmp_path, before, rule):
    def thaw():
        mesh, loaded = problem.build("bfloat16", rule, frozen=("embed", "out.*"))
        problem.train(loaded, mesh, 1)  # What it holds must not survive the load.
        hs.load(tmp_path, loaded)
        _, new = problem.build("bfloat16", rule, frozen=("embed", "out.*"))
        hs.load_weights(tmp_path, new)

        def gradients(params, _, number):
            return problem.gradients({n: params[n] for n in ("layer.w", "layer.bias")}, 0, number)

        for opt in (loaded, new):
            problem.train(opt, mesh, 3, gradients)
        assert not same_bits(loaded.params["layer.w"], hs.read_weights(tmp_path)["layer.w"])
        assert loaded.digest() == new.digest()

    ranks(3, lambda: saved(tmp_path, "bfloat16", **before))
    ranks(2, thaw)


def test_buffers_and_attachments_follow_their_names_to_other_stages(ranks, tmp_path):
    buffers = {
        "bn/mean": np.linspace(0, 1, 300_000, dtype=np.float32).reshape(1000, 300),
        "bn/count": np.array(7),
        "mask": np.eye(3, dtype=bool),
        "half": problem.initial("bfloat16")["pair"],
    }

    def staged(stages, is_saving):
        mesh = hs.Mesh(pipeline=stages)
        stage, is_source = mesh.pipeline.rank, is_saving and mesh.sharding.rank == 0
        opt = hs.ShardedOptimizer(
            dict(list(problem.initial().items())[stage::stages]), hs.SGD(), mesh
        )
        names = list(buffers)[stage::stages]
        mine = {n: buffers[n] if is_source else np.zeros_like(buffers[n]) for n in names}
        attach(opt._engine.buffers, mine)
        notes = {"clock": {"stage": stage, "rates": np.ones(2)} if is_source else None}
        attach(opt._engine.stateful, notes)
        (hs.save if is_saving else hs.load)(tmp_path, opt)
        return all(same_bits(mine[name], buffers[name]) for name in names), notes["clock"]

    ranks(4, staged, 2, True)
    for count, stages, sources in ((4, 2, [0, 0, 1, 1]), (2, 1, [0, 0]), (3, 3, [0, 1, 0])):
        restored, clocks = zip(*ranks(count, staged, stages, False), strict=True)
        assert all(restored)
        assert [(c["stage"], *c["rates"]) for c in clocks] == [(s, 1, 1) for s in sources]


def test_a_resume_warns_of_what_may_change_the_bits(ranks, tmp_path):
    def resume(attachments, stage=2):
        _, opt = problem.build("mixed", stage=stage)
        attach(opt._engine.stateful, attachments)
        with warnings() as messages:
            hs.load(tmp_path, opt)
        return messages

    ranks(2, saved, tmp_path)
    assert ranks(2, resume, {}) == [[], []]
    assert "no state for 'scheduler'" in ranks(2, resume, {"scheduler": 1})[0][0]
    assert "(stage 2) and is now ordered (stage 1)" in ranks(2, resume, {}, 1)[0][0]
    old = {"hardware": "Cray-1", "numpy": "0.9", "BLAS threads": "64"}
    forge_index(tmp_path, lambda index: index["environment"].update(old))
    (message,), others = ranks(2, resume, {})
    assert not others
    assert all(f"{name} was {value} and is now" in message for name, value in old.items())


def large_optimizer(**options):
    sizes = [700_001, 33, 400_009, *[5003] * 100]
    params = {f"t{i}": np.full(size, i, np.float32) for i, size in enumerate(sizes)}
    return hs.ShardedOptimizer(params, hs.AdamW(), hs.Mesh(), **options)


@pytest.mark.parametrize("buffer_mb", [None, 0.5])
def test_a_rank_reads_its_share_and_streams_in_little_memory(ranks, tmp_path, buffer_mb):
    def measured(action):
        opt = large_optimizer(comm_buffer_mb=buffer_mb)
        action(tmp_path, opt)  # Imports read files too.
        before = psutil.Process().io_counters().read_chars
        tracemalloc.start()
        action(tmp_path, opt)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        share = 3 * opt._engine._flat.flat["float32"].nbytes / opt._engine.layout.replicas
        return (psutil.Process().io_counters().read_chars - before) / share, peak / share

    assert all(peak < 0.15 for _, peak in ranks(3, measured, hs.save))
    reads, peaks = zip(*ranks(2, measured, hs.load), strict=True)
    assert 0.9 < min(reads) <= max(reads) < 1.1
    assert max(peaks) < 0.45  # A third of the share is the copy of the weights.


def test_a_rank_opens_only_the_files_it_needs(ranks, tmp_path):
    def opened(action):
        opt = hs.ShardedOptimizer({"w": np.ones(128 * 60)}, hs.AdamW(), hs.Mesh())
        with mock.patch("os.open", wraps=os.open) as spy:
            action(tmp_path / "one", opt)
        return [Path(call.args[0]).name for call in spy.call_args_list]

    sharing_at_most(0, ranks)(4, opened, hs.save)
    assert ranks(3, opened, hs.load) == [
        ["hpcshard-index.json", "stage0-00000.h5", "stage0-00001.h5"],
        ["stage0-00001.h5", "stage0-00002.h5"],
        ["stage0-00002.h5", "stage0-00003.h5"],
    ]
