"""A file system that goes away under a job or its supervisor, or that some rank never had."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.checkpoint import lease, outage
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.saving import Save
from hpcshard.core.records import Mailbox, Status, write_record
from support import problem
from support.checkpoints import error_of, warnings

# The first launch reports a checkpoint, and fails once its folder is gone.
UNLUCKY = """
import os, pathlib, sys, time
from hpcshard.core.records import Mailbox, Status
mailbox, run = pathlib.Path(os.environ["HPCSHARD_MAILBOX"]), pathlib.Path("run").absolute()
if mailbox.name != "1":
    sys.exit(str(run) not in pathlib.Path(os.environ["HPCSHARD_EARLIER_RUNS"]).read_text())
Mailbox(mailbox).post(Status("running", str(run), 0, 5, checkpoint=5, mount="nfs"))
while run.exists():
    time.sleep(0.02)
sys.exit(1)
"""


class Disk:
    """A folder that stands in for a mount point. It comes back after a few looks of a waiter."""

    def __init__(self, folder):
        self.point, self._aside, self.waits = folder / "mnt", folder / "aside", 0

    def unmount(self):
        self.point.rename(self._aside)
        self.point.mkdir()

    @contextlib.contextmanager
    def watched(self, *, returns=True):
        def sleep(_):
            self.waits += 1
            if returns and self.waits == 3:
                self._aside.replace(self.point)  # Which fails if the mount point was written to.

        ticks = iter(range(10**6))
        with (
            mock.patch.object(outage, "time", mock.Mock(sleep=sleep, monotonic=ticks.__next__)),
            mock.patch.object(outage, "mount_of", lambda _: str(self._aside.exists())),
            warnings(),
        ):
            yield


def train(folder, steps, act=lambda step: None, **options):
    mesh, opt = problem.build()
    with hs.Run(folder, opt, progress=False, **options) as run:
        first = opt.steps_taken
        for step in run.steps(steps):
            act(step) if mesh.rank == 0 else None
            problem.train(opt, mesh, 1)
    return first, opt.digest()


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("in_save", [False, True])
def test_a_run_waits_for_its_file_system_and_loses_no_step(ranks, tmp_path, in_save, async_save):
    def attempt():
        def act(step):
            if step == 1 and not in_save:
                disk.unmount()

        def write(save, real=Save.write):
            if in_save and save.index and save.index.step == 2 and not disk.waits:
                disk.unmount()
            real(save)

        disk = Disk(tmp_path)
        with disk.watched(), mock.patch.object(Save, "write", write):
            return train(
                disk.point / "run", 5, act, save_every=2, async_save=async_save
            ), disk.waits

    (expected, _) = ranks(2, train, tmp_path / "straight", 5)
    assert ranks(2, attempt) == [(expected, 3), (expected, 0)]
    assert list(checkpoints_in(tmp_path / "mnt/run")) == [2, 4, 5][in_save and async_save :]


def test_a_file_system_that_stays_away_is_an_error_on_every_rank(ranks, tmp_path):
    def attempt():
        disk = Disk(tmp_path)
        with disk.watched(returns=False):
            return error_of(train, disk.point / "run", 1, lambda _: disk.unmount())

    assert all("out of reach for 600 s" in message for message in ranks(2, attempt))
    assert not list((tmp_path / "mnt").iterdir())


def test_a_relaunch_never_starts_over_in_an_empty_mount_point(ranks, tmp_path):
    disk, mailbox = Disk(tmp_path), Mailbox(tmp_path)

    def launch(steps, returns=True, **variables):
        with mock.patch.dict(os.environ, variables), disk.watched(returns=returns):
            return train(disk.point / "run", steps)[0]

    ranks(2, lambda: launch(2, HPCSHARD_MAILBOX=str(tmp_path)))
    assert mailbox.status().checkpoint == 2
    write_record(mailbox.earlier_runs, {str(disk.point / "run"): mailbox.status()})
    earlier = {"HPCSHARD_EARLIER_RUNS": str(mailbox.earlier_runs)}
    disk.unmount()
    for message in ranks(2, lambda: error_of(launch, 3, returns=False, **earlier)):
        assert "lacks what this job saved" in message
    assert ranks(2, lambda: launch(3, **earlier)) == [2, 2]


@pytest.mark.parametrize(
    ("state", "saved", "found", "is_same_mount", "is_away"),
    [
        ("running", 5, ["step-00000005"], False, False),
        ("running", 5, ["step-00000009"], False, False),
        ("running", 5, ["step-00000005.damaged"], False, False),
        ("running", 5, ["step-00000002"], False, True),
        ("running", 5, ["step-00000002"], True, False),
        ("left", 5, [], True, True),
        ("left", 5, None, True, False),
        ("left", 5, None, False, True),
        ("stopped", 5, None, True, True),
        ("finished", 5, None, True, False),
        ("finished", 5, None, False, True),
        ("running", 0, None, True, False),
        ("running", 0, None, False, True),
        ("running", 0, [], False, False),
    ],
)
def test_what_counts_as_away(tmp_path, state, saved, found, is_same_mount, is_away):
    run = tmp_path / "run"
    for name in () if found is None else ("", *found):
        (run / name).mkdir()
    mount = outage.mount_of(run) if is_same_mount else "another"
    assert outage.is_away(Status(state, str(run), 0, 0, checkpoint=saved, mount=mount)) == is_away


def test_mounts_are_told_apart():
    assert outage.mount_of(Path("/proc/self/none")) == outage.mount_of(Path("/proc"))
    assert outage.mount_of(Path("/proc")) != outage.mount_of(Path("/procession"))


@pytest.mark.parametrize("returns", [True, False])
def test_the_supervisor_holds_at_no_cost_in_restarts(tmp_path, mpiexec, returns):
    supervisor = f"""
import os, sys
from hpcshard.cli.main import main
from hpcshard.launch import attempt, supervisor
attempt._STATUS_SECONDS = supervisor.outage.LOOK_SECONDS = 0
seen, say = attempt.mount_of, supervisor.say
attempt.mount_of = lambda path: (seen(path), os.rename("run", "aside"))[0]
is_time = lambda text: {returns} and "Holding" in text
supervisor.say = lambda text: (say(text), is_time(text) and os.rename("aside", "run"))
sys.exit(main())"""
    (tmp_path / "run/step-00000005").mkdir(parents=True)
    options = "--max-restarts=0", f"--hold={100 if returns else 0.1}"
    command = "launch", *options, "--", sys.executable, "-c", UNLUCKY
    job = mpiexec(None, "-c", supervisor, *command, cwd=tmp_path, check=False)
    assert job.returncode == (0 if returns else 75), job.stderr
    assert job.stderr.count("]: launch ") == 1 + returns


@pytest.mark.parametrize("has_own_folder", [False, True])
def test_a_folder_that_one_rank_cannot_see_is_refused_on_entering(ranks, tmp_path, has_own_folder):
    def enter():
        mesh, opt = problem.build()
        node = tmp_path / f"node-{mesh.rank}"
        (node / ("run" * has_own_folder)).mkdir(parents=True)
        before = Path.cwd()
        os.chdir(node)  # So that one path leads each rank to a folder of its own.
        try:
            with mock.patch.object(lease, "_VISIBLE_SECONDS", 0):
                return error_of(hs.Run("/proc/self/cwd/run", opt).__enter__)
        finally:
            os.chdir(before)

    for message in ranks(2, enter):
        assert "on rank 1: " in message and "cannot see the run folder" in message
    assert not list(tmp_path.glob("*/run/*"))
