"""Files that hold the slices of several ranks and stages, against those of a file for each."""

import contextlib
import threading
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.checkpoint import saving
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.frozen import Links
from hpcshard.checkpoint.index import read_index
from hpcshard.checkpoint.reader import Reader, problems_of
from support import problem, two_nodes
from support.checkpoints import (
    attach,
    error_of,
    everything_of,
    flip_bit,
    names_in,
    run_folder,
    sharing_at_most,
    warnings,
)
from support.waiting import wait_for

SHAPES = problem.SHAPES | {"left": (9, 7), "right": (8, 5), "base": (300,), "bed": (700,)}


def build(mesh):
    """Has every kind of part on each stage."""
    stage, stages = mesh.pipeline.rank, mesh.pipeline.size
    params = dict(list(problem.initial("mixed", SHAPES).items())[stage::stages])
    groups = dict.fromkeys(("embed", "layer.w", "out.w", "left", "right"), hs.Muon())
    opt = hs.ShardedOptimizer(
        params, hs.AdamW(), mesh, groups=groups, frozen=["base", "bed"], comm_buffer_mb=0.01
    )
    attach(opt._engine.buffers, {f"mean{stage}": np.arange(3.0) + stage, f"no{stage}": np.ones(0)})
    return opt


def step(mesh, opt):
    def gradients(params, *key):
        return problem.gradients({n: params[n] for n in params if n not in ("base", "bed")}, *key)

    problem.train(opt, mesh, 1, gradients)


def contents(path):
    index = read_index(path)
    with contextlib.closing(Reader(path, index)) as reader:
        return {
            (name, slot): b"".join(piece.tobytes() for piece in reader.pieces(entry, slot))
            for name, entry in (index.parameters | index.buffers | index.arrays).items()
            for slot in index.store_of(entry).slots
        }


@pytest.mark.parametrize(
    ("count", "stages", "limit", "files"),
    [(4, 2, 1 << 20, 1), (4, 1, 70_000, 2), (3, 1, 55_000, 2)],
)
def test_they_hold_what_each_rank_would_write(ranks, tmp_path, count, stages, limit, files):
    def save():
        with two_nodes.cyclic():  # So that slices are not in the order of the ranks.
            opt = build(mesh := hs.Mesh(pipeline=stages))
        step(mesh, opt)
        with mock.patch("hpcshard.checkpoint.plan._MOST_SHARED_BYTES", 0):
            hs.save(tmp_path / "own", opt, {"order": np.arange(5)})
        hs.save(tmp_path / "shared", opt, {"order": np.arange(5)})
        before = everything_of(opt)
        step(mesh, opt)
        hs.load(tmp_path / "shared", opt)
        assert everything_of(opt) == before

    sharing_at_most(limit, ranks)(count, save)
    shared, own = tmp_path / "shared", tmp_path / "own"
    assert contents(shared) == contents(own) and not problems_of(shared)
    assert len(list(own.glob("stage*"))) == count and len(list(shared.glob("stage*"))) == files
    assert len(list(shared.glob("state*"))) < len(list(own.glob("state*")))
    assert len(list(shared.glob("arrays*"))) == 1


def test_a_small_run_and_its_second_optimizer_take_one_file_of_each_kind(ranks, tmp_path):
    def train():
        mesh = hs.Mesh(pipeline=2)
        opt, other = build(mesh), build(mesh)
        with hs.Run(tmp_path, opt, save_every=1, progress=False) as run:
            run.track(other=other)
            for _ in run.steps(2):
                step(mesh, opt)
                step(mesh, other)

    ranks(4, train)
    first, second = checkpoints_in(tmp_path).values()
    for folder in (second, second / "hpcshard-optimizer-other"):
        kinds = [path.name.split("-")[0].rstrip("0123") for path in sorted(folder.glob("*.h5"))]
        assert kinds == ["arrays", "frozen", "stage", "state"]
    assert (first / "frozen0-00000.h5").samefile(second / "frozen0-00000.h5")
    assert not problems_of(second)


def test_a_background_save_needs_nothing_more_from_ranks_that_have_sent(ranks, tmp_path):
    def train_on():
        opt = build(mesh := hs.Mesh())
        folder, gate, write_file = run_folder(tmp_path, opt), threading.Event(), saving.write_file
        folder.open()
        step(mesh, opt)
        expected = everything_of(opt)
        with mock.patch.object(saving, "write_file", lambda *a: gate.wait(100) and write_file(*a)):
            folder.save({})
            step(mesh, opt)
            assert not checkpoints_in(tmp_path)
            mesh.world.Barrier()
            gate.set()
            wait_for(lambda: checkpoints_in(tmp_path))  # With no further call.
        folder.close()
        hs.load(tmp_path, opt)
        assert everything_of(opt) == expected

    ranks(3, train_on)


def test_a_rank_that_cannot_send_fails_the_save_on_all_and_leaves_nothing(ranks, tmp_path):
    def attempts():
        mesh = hs.Mesh()
        opt = hs.ShardedOptimizer({"w": np.ones(384)}, hs.AdamW(), mesh)
        folder = run_folder(tmp_path / "run", opt)
        folder.open()
        problem.train(opt, mesh, 1)
        empty = mock.Mock(wraps=np.empty, side_effect=MemoryError if mesh.rank == 1 else None)
        with mock.patch("hpcshard.checkpoint.aggregation.np", empty=empty, uint8=np.uint8):
            messages = [error_of(folder.save, {})]
        opt.params["w"][-1] = np.nan  # In the last rank's slice.
        messages.append(error_of(folder.save, {}))
        folder.close()
        return messages

    for short, sick in ranks(3, attempts):
        assert "on rank 1: there is no memory" in short
        assert "on rank 2" in sick and "'w' has become infinite or NaN" in sick
    assert names_in(tmp_path / "run") == []


def test_a_rank_that_writes_nothing_finds_damage_in_its_links_after_the_commit(ranks, tmp_path):
    def save(is_second):
        mesh = hs.Mesh()
        params = {"w": np.ones(10), "base": np.ones(4096)}
        opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, frozen="base")
        folder, verify = run_folder(tmp_path, opt), Links.verify

        def late(links):
            if mesh.rank == 1:
                wait_for(lambda: 1 in checkpoints_in(tmp_path))
            return verify(links)

        folder.open()
        if is_second:
            opt.accumulate({"w": np.ones(10)})
            opt.step()
            if mesh.rank == 0:
                flip_bit(tmp_path / "step-00000000" / "frozen0-00001.h5", 10_000)
        with mock.patch.object(Links, "verify", late), warnings() as said:
            folder.save({})
            folder.close()
        return said

    ranks = sharing_at_most(20_000, ranks)
    ranks(2, save, False)
    assert "will be written anew" in ranks(2, save, True)[1][0]
