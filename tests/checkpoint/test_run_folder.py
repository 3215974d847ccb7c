"""A run's checkpoints: retention, fallback, and saving in the background."""

import contextlib
import errno
import os
import shutil
import threading
from unittest import mock

import numpy as np
import psutil
import pytest

import hpcshard as hs
from hpcshard.checkpoint import saving
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.index import INDEX_NAME
from hpcshard.checkpoint.run_folder import SAVED_NAME
from support import problem
from support.checkpoints import (
    attach,
    error_of,
    everything_of,
    flip_bit,
    flip_data,
    names_in,
    run_folder,
    sharing_at_most,
    tree_of,
    warnings,
)
from support.waiting import wait_for

SAMPLER = {"n": 100, "batch": 8, "microbatch": 2, "seed": 0}


def launch(path, steps, **options):
    """Resume, and save after each of `steps` steps. Returns where it began, and the digest."""
    mesh, opt = problem.build("mixed")
    folder = run_folder(path, opt, **options)
    with warnings() as messages:
        extra = folder.open()
    first = opt.steps_taken
    assert (extra, folder.saved_step) == (({"at": first}, first) if first else (None, None))
    for _ in range(steps):
        problem.train(opt, mesh, 1)
        folder.poll()
        folder.save({"at": opt.steps_taken})
    folder.close()
    return first, opt.digest(), messages


def refused(path, **options):
    _, opt = problem.build("mixed")
    before = everything_of(opt)
    message = error_of(run_folder(path, opt, **options).open)
    assert everything_of(opt) == before
    return message


@pytest.fixture(scope="module")
def ranks(ranks):
    """Each writes a file, as with a large model, so that a fault can hit any of them."""
    return sharing_at_most(0, ranks)


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run"
    return path, ranks(3, lambda: launch(path, 3, sampler=SAMPLER))[0][1]


@pytest.fixture
def run(original, tmp_path):
    """Steps 1 to 3."""
    return shutil.copytree(original[0], tmp_path / "a run [1]")


@pytest.mark.parametrize("asynchronous", [True, False])
def test_retention_holds_over_ten_restarts(ranks, tmp_path, asynchronous):
    for restart in range(10):
        options = {"keep": 2, "keep_every": 4, "asynchronous": asynchronous}
        assert ranks(1 + restart % 2, lambda o=options: launch(tmp_path, 1, **o))[0][0] == restart
    assert names_in(tmp_path) == [SAVED_NAME, *(f"step-{step:08d}" for step in (4, 8, 9, 10))]


def test_pruning_and_cleaning_leave_all_other_files_alone(ranks, run, tmp_path):
    foreign = [
        "metrics.jsonl",
        "step-00000000",
        "step-7/stage0-00000.h5",
        "step-00000009/model.pt",
        "step-00000001/evaluation.json",
        "step-00000003/model.h5",
        "step-00000001.kept/hpcshard-index.json",
        ".step-00000004.saving-0123abcd/notes.txt",
    ]
    for name in foreign:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    elsewhere = shutil.move(run / "step-00000002", tmp_path / "elsewhere")
    (run / "step-00000002").symlink_to(elsewhere)
    linked = tree_of(elsewhere)
    (run / ".step-00000004.saving-0123abcd" / "stage0-00000.h5.partial").touch()

    ranks(2, lambda: launch(run, 2, keep=1))
    left = {str(path) for path, content in tree_of(run).items() if content is not False}
    assert {name for name in left if not name.startswith("step-00000005/")} == {
        SAVED_NAME,
        *foreign,
    }
    assert list(checkpoints_in(run)) == [2, 5]
    assert tree_of(elsewhere) == linked


def test_all_ranks_fall_back_together_and_the_damage_is_set_aside(ranks, run, original):
    damaged = flip_data(run / "step-00000003", 2)  # Only the last rank reads it.
    (run / "step-00000002" / INDEX_NAME).unlink()
    evidence = tree_of(run / "step-00000003")
    (run / "step-00000002.damaged").mkdir()

    outcomes = ranks(3, launch, run, 2)
    assert [outcome[:2] for outcome in outcomes] == [(1, original[1])] * 3
    newest, older = outcomes[0][2]
    assert str(damaged) in newest and "falls back to step 1" in newest
    assert "step-00000002.damaged-2" in older
    assert tree_of(run / "step-00000003.damaged") == evidence
    assert list(checkpoints_in(run)) == [1, 2, 3]


def test_a_run_with_no_good_checkpoint_stops_every_time(ranks, run):
    flip_data(run / "step-00000003")
    (run / "step-00000002" / "stage0-00001.h5").unlink()
    for path in (run / "step-00000001").iterdir():  # As a purge of old scratch files does.
        path.unlink()
    before = tree_of(run)
    for message in ranks(2, refused, run) + ranks(1, refused, run):
        assert "no checkpoint in" in message and message.count("is damaged") == 3
    assert tree_of(run) == before

    for path in checkpoints_in(run).values():
        path.rename(f"{path}.damaged")
    assert "was set aside earlier" in ranks(1, refused, run)[0]


@pytest.mark.parametrize("bit", [0, 2])
def test_a_bit_flip_that_raises_the_format_is_damage(ranks, run, bit):
    flip_bit(run / "step-00000003" / INDEX_NAME, len('{"format": '), bit)
    first, _, (warning,) = ranks(2, launch, run, 0)[0]
    assert first == 2 and "does not match its checksum" in warning


@pytest.mark.parametrize(("number", "rest"), [(b"4", b""), (b"11", b""), (b"3", b"\n")])
def test_a_newer_format_that_looks_like_this_one_stops_the_run(ranks, run, number, rest):
    index = run / "step-00000003" / INDEX_NAME
    index.write_bytes(index.read_bytes().replace(b"2", number, 1) + rest)
    before = tree_of(run)
    assert f"format {int(number)}, which is newer" in ranks(1, refused, run)[0]
    assert tree_of(run) == before


def test_a_run_whose_checkpoints_were_deleted_stops_and_keeps_its_metrics(ranks, tmp_path):
    def train(crash_at=None):
        mesh, opt = problem.build()
        with hs.Run(tmp_path, opt, save_every=3, progress=False) as run:
            first = opt.steps_taken
            for step in run.steps(4):
                if step == crash_at:
                    raise hs.HpcshardError("a crash")
                problem.train(opt, mesh, 1)
        return first

    assert ranks(2, lambda: error_of(train, 2)) == ["a crash"] * 2
    assert ranks(2, train) == [0, 0]  # It has lost nothing that it saved.

    for path in checkpoints_in(tmp_path).values():
        shutil.rmtree(path)
    before = tree_of(tmp_path)
    for message in ranks(2, lambda: error_of(train)) + ranks(1, lambda: error_of(train)):
        assert "all its checkpoints are gone" in message and message.endswith(SAVED_NAME)
    assert tree_of(tmp_path) == before and (tmp_path / "metrics.jsonl").stat().st_size

    (tmp_path / SAVED_NAME).unlink()
    assert ranks(2, train) == [0, 0]


def test_a_resume_notes_that_the_run_has_saved(ranks, run):
    (run / SAVED_NAME).unlink()
    ranks(1, launch, run, 0)
    for path in checkpoints_in(run).values():
        shutil.rmtree(path)
    assert "all its checkpoints are gone" in ranks(1, refused, run)[0]


def test_what_is_not_damage_stops_the_run_without_a_fallback(ranks, run):
    def forbidden():
        real_open = os.open

        def picky_open(path, *arguments):
            if str(path).endswith("00000003/stage0-00002.h5"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real_open(path, *arguments)

        with mock.patch("os.open", picky_open):
            return refused(run)

    before = tree_of(run)
    assert all("Check the permissions" in message for message in ranks(2, forbidden))
    for message in ranks(2, lambda: refused(run, sampler=SAMPLER | {"batch": 16, "seed": 1})):
        assert "batch=8, not batch=16 and seed=0, not seed=1" in message
    assert "single checkpoint" in ranks(1, refused, run / "step-00000003")[0]
    assert tree_of(run) == before

    (run / "step-00000003" / INDEX_NAME).write_text('{"format": 3,')
    assert "Upgrade hpcshard" in ranks(1, refused, run)[0]
    assert list(checkpoints_in(run)) == [1, 2, 3]


def test_a_launch_without_the_sampler_does_not_erase_its_settings(ranks, run):
    ranks(1, launch, run, 1)
    assert "seed=0, not seed=1" in ranks(1, lambda: refused(run, sampler=SAMPLER | {"seed": 1}))[0]


@contextlib.contextmanager
def held_back(failure=None):
    """This rank's files are written, or fail, only once the event is set."""
    gate, write_file = threading.Event(), saving.write_file

    def slow_write(*arguments):
        assert gate.wait(100)
        if failure:
            raise failure
        write_file(*arguments)

    with mock.patch.object(saving, "write_file", slow_write):
        yield gate


@pytest.mark.parametrize("size", [1000, 6_000_000])  # The larger is copied past the cache.
def test_later_changes_do_not_leak_into_a_background_save(ranks, tmp_path, size):
    def train_on():
        mesh = hs.Mesh()
        weights = np.arange(size, dtype=np.float32)
        opt = hs.ShardedOptimizer({"w": weights}, hs.AdamW(), mesh)
        buffers = attach(opt._engine.buffers, {"mean": np.ones(3)})
        extra = {"seen": np.ones(2), "list": [1]}
        folder = run_folder(tmp_path, opt)
        folder.open()
        opt.accumulate({"w": weights})
        opt.step()
        expected = everything_of(opt)
        with held_back() as gate:
            folder.save(extra)
            opt.accumulate({"w": -weights})
            opt.step()
            buffers["mean"][:] = extra["seen"][:] = extra["list"][0] = 9
            folder.poll()
            assert not checkpoints_in(tmp_path) and folder.saved_step == 1
            mesh.sharding.Barrier()
            gate.set()
            wait_for(lambda: checkpoints_in(tmp_path))  # With no further call.
        folder.close()
        assert folder.save_seconds > 0
        extra = hs.load(tmp_path, opt)
        assert everything_of(opt) == expected
        assert [*buffers["mean"], *extra["seen"], *extra["list"]] == [1] * 6

    ranks(2, train_on)


def test_the_first_background_save_touches_no_fresh_pages(ranks, tmp_path):
    def growth():
        weights = np.ones(6_000_000, np.float32)
        opt = hs.ShardedOptimizer({"w": weights}, hs.AdamW(), hs.Mesh())
        opt.accumulate({"w": weights})
        opt.step()
        folder = run_folder(tmp_path, opt)
        folder.open()
        before = psutil.Process().memory_info().rss
        with held_back() as gate:
            folder.save({})
            after = psutil.Process().memory_info().rss
            gate.set()
            folder.close()
        return (after - before) / (3 * weights.nbytes)

    assert ranks(1, growth)[0] < 0.2


def test_saves_never_pile_up(ranks, tmp_path):
    def save_twice():
        mesh, opt = problem.build()
        folder = run_folder(tmp_path, opt)
        folder.open()
        with held_back() as gate:
            folder.save({})
            problem.train(opt, mesh, 1)
            threading.Timer(0.1 * mesh.rank, gate.set).start()
            folder.save({})
            assert 0 in checkpoints_in(tmp_path)
            folder.close()

    ranks(2, save_twice)
    assert names_in(tmp_path) == [SAVED_NAME, "step-00000000", "step-00000001"]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_background_failure_surfaces_on_all_ranks_at_the_next_step(ranks, run, culprit):
    def fail():
        mesh, opt = problem.build("mixed")
        folder = run_folder(run, opt, keep=1)
        folder.open()
        problem.train(opt, mesh, 1)
        with held_back(ValueError("a surprise") if mesh.rank == culprit else None) as gate:
            folder.save({})
            gate.set()
            if mesh.rank == culprit:
                wait_for(lambda: "hpcshard-save" not in [t.name for t in threading.enumerate()])
            assert "a surprise" in error_of(folder.poll)
        assert folder.saved_step == 3
        folder.close()

    before = tree_of(run)
    ranks(2, fail)
    assert tree_of(run) == before


def test_a_save_in_progress_still_lands_after_an_exception(ranks, tmp_path):
    def crash():
        mesh, opt = problem.build("mixed")
        patience = mock.patch("hpcshard.checkpoint.run_folder._LAST_CHANCE_SECONDS", 100)
        with patience, pytest.raises(KeyError), hs.Run(tmp_path, opt, save_every=2) as run:
            for step in run.steps(9):
                problem.train(opt, mesh, {0: 1, 1: 1}[step])

    ranks(2, crash)
    assert list(checkpoints_in(tmp_path)) == [2]


def test_a_job_that_lost_its_claim_neither_commits_nor_prunes(ranks, run):
    def lose():
        mesh, opt = problem.build("mixed")
        folder = run_folder(run, opt, keep=1)
        folder.open()
        problem.train(opt, mesh, 1)
        with held_back() as gate:
            folder.save({})
            if mesh.rank == 0:
                next(run.glob(".hpcshard-claim-*")).unlink()
            gate.set()
            assert "lost its claim" in error_of(folder.save, {})
        assert "lost its claim" in error_of(folder.poll)
        folder.abandon()

    before = tree_of(run)
    ranks(2, lose)
    assert tree_of(run) == before
