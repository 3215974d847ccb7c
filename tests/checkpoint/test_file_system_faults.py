"""File systems that stall or fail for a while, and jobs that wake up after a takeover."""

import contextlib
import errno
import os
import shutil
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.checkpoint import folders
from hpcshard.checkpoint import run_folder as run_folder_module
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.reader import problems_of
from hpcshard.checkpoint.run_folder import SAVED_NAME
from support import problem
from support.checkpoints import error_of, names_in, run_folder, sharing_at_most, tree_of, warnings

IO_ERROR = OSError(errno.EIO, "Input/output error")


def opened(path, **options):
    mesh, opt = problem.build()
    folder = run_folder(path, opt, asynchronous=False, **options)
    folder.open()
    return mesh, opt, folder


def resumed_step(path):
    _, opt, folder = opened(path)
    folder.close()
    return opt.steps_taken


@pytest.fixture(scope="module")
def ranks(ranks):
    """Each writes a file, as with a large model, so that a fault can hit any of them."""
    return sharing_at_most(0, ranks)


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    def train():
        mesh, opt, folder = opened(path)
        for _ in range(3):
            problem.train(opt, mesh, 1)
            folder.save({})
        folder.close()

    path = tmp_path_factory.mktemp("original") / "run"
    ranks(2, train)
    return path


@pytest.fixture
def run(original, tmp_path):
    """Steps 1 to 3."""
    return shutil.copytree(original, tmp_path / "run")


@contextlib.contextmanager
def failing(function, steps, times=1000):
    """`os.open` or `os.preadv` gives an I/O error for one file of each of these checkpoints."""
    real, failures = getattr(os, function), iter(range(times))
    endings = tuple(f"{step:08d}/stage0-00001.h5" for step in steps)

    def call(file, *arguments, **options):
        path = os.path.realpath(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
        if path.endswith(endings) and next(failures, None) is not None:
            raise IO_ERROR
        return real(file, *arguments, **options)

    pauses = mock.patch("hpcshard.checkpoint.files._RETRY_PAUSES", (0, 0))
    with pauses, mock.patch(f"os.{function}", call):
        yield


@pytest.mark.parametrize("function", ["open", "preadv"])
def test_only_a_lasting_read_error_in_one_checkpoint_is_damage(ranks, run, function):
    def resume(steps, times=1000):
        with failing(function, steps, times), warnings():
            return resumed_step(run)

    before = tree_of(run)
    assert ranks(2, resume, [3], 2) == [3, 3]
    assert all("file system is failing" in m for m in ranks(2, error_of, resume, [2, 3]))
    assert tree_of(run) == before
    assert ranks(2, resume, [3]) == [2, 2]


def test_checkpoints_behind_links_to_an_unmounted_disk_stop_the_run(ranks, run, tmp_path):
    for path in checkpoints_in(run).values():
        shutil.rmtree(path)
        path.symlink_to(tmp_path / "unmounted" / path.name)
    for message in ranks(2, error_of, resumed_step, run):
        assert "step-00000003" in message and "folder must exist" in message


def test_a_checkpoint_under_another_steps_name_is_refused(ranks, run):
    """Or it would stay the newest, and every relaunch would go back to it."""
    (run / "step-00000001").rename(run / "step-00000009")
    for message in ranks(2, error_of, resumed_step, run):
        assert "holds step 1" in message and "step-00000001" in message


def test_a_plain_save_cannot_take_a_run_folder_before_its_first_checkpoint(ranks, tmp_path):
    def save_into_the_run():
        _, opt, folder = opened(tmp_path)
        with contextlib.closing(folder):
            return error_of(hs.save, tmp_path, opt)

    assert "is a run folder" in ranks(1, save_into_the_run)[0]


def test_an_outage_just_after_a_replacement_does_not_remove_it(ranks, run):
    def replace():
        _, opt = problem.build()
        with contextlib.ExitStack() as outage:

            def replace_then_fail(source, target):
                real_replace(source, target)
                if os.fspath(target).endswith("index.json"):
                    for function in ("fsync", "preadv"):
                        outage.enter_context(mock.patch(f"os.{function}", side_effect=IO_ERROR))

            real_replace = type(run).replace
            outage.enter_context(mock.patch.object(type(run), "replace", replace_then_fail))
            outage.enter_context(failing("open", []))
            return error_of(hs.save, run / "step-00000003", opt)

    assert "Input/output error" in ranks(1, replace)[0]
    assert not problems_of(run / "step-00000003")


@pytest.mark.parametrize("stall", [1, 2])
def test_a_job_that_lost_its_claim_in_a_slow_sync_goes_no_further(ranks, run, stall):
    def stand_still():
        mesh, opt, folder = opened(run, keep=1)
        problem.train(opt, mesh, 1)

        def sync(_):
            if syncs.call_count == stall:
                next(run.glob(".hpcshard-claim-*")).unlink()

        with mock.patch.object(folders, "sync_folder", side_effect=sync) as syncs:
            message = error_of(folder.save, {})
        folder.abandon()
        return message

    assert "lost its claim" in ranks(1, stand_still)[0]
    assert list(checkpoints_in(run)) == [1, 2, 3, 4][: 2 + stall]


def test_a_leftover_cannot_be_committed_while_it_is_being_removed(run):
    leftover = (run / "step-00000003").rename(run / ".step-00000003.saving-0123abcd")
    remove_files = folders._remove_files

    def the_old_job_wakes_up(*arguments):
        remove_files(*arguments)
        with contextlib.suppress(FileNotFoundError):
            leftover.rename(run / "step-00000003")

    with mock.patch.object(folders, "_remove_files", the_old_job_wakes_up):
        folders.remove_leftovers(run, folders.STEP_NAME)
    assert names_in(run) == [SAVED_NAME, "step-00000001", "step-00000002"]


def test_a_checkpoint_that_was_replaced_during_the_resume_is_not_cleaned_away(ranks, run):
    def resume():
        def load_then_replace(path, engine, sampler):
            loaded = load(path, engine, sampler)
            hs.save(path, problem.build()[1])
            return loaded

        load = run_folder_module.load_checkpoint
        with mock.patch.object(run_folder_module, "load_checkpoint", load_then_replace):
            return resumed_step(run)

    assert ranks(1, resume) == [3]
    assert not problems_of(run / "step-00000003")
