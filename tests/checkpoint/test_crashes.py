"""Kills at every phase of a save, real kills at random moments, and a real full disk."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.reader import problems_of
from hpcshard.checkpoint.run_folder import SAVED_NAME
from support import launcher, problem
from support.checkpoints import names_in, run_folder

CHANGES = ("mkdir", "pwritev", "fsync", "replace", "rename", "unlink", "rmdir")


@contextlib.contextmanager
def before_each(names, action):
    """Call `action(name, *arguments)` before each of these functions of os."""
    busy = []

    def spy(name, real):
        def call(*arguments, **options):
            if not busy:
                busy.append(name)
                action(name, *arguments)
                busy.clear()
            return real(*arguments, **options)

        return call

    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch(f"os.{name}", spy(name, getattr(os, name))))
            if hasattr(Path, "_accessor") and name in vars(type(Path._accessor)):  # Python 3.10.
                patches.enter_context(mock.patch.object(Path._accessor, name, getattr(os, name)))
        yield


def small_optimizer():
    mesh = hs.Mesh()
    return mesh, hs.ShardedOptimizer(problem.initial(shapes={"w": (300,)}), hs.SGD(0.1), mesh)


def test_a_kill_at_any_phase_leaves_the_old_state_or_the_new(ranks, tmp_path):
    """The folder, copied before each change to it, is what a kill at that moment would leave."""

    def check():
        mesh, opt = small_optimizer()
        folder = run_folder(tmp_path / "run", opt, keep=1, asynchronous=False)
        folder.open()
        folder.save({"save": 0})
        digests, wrecks = [opt.digest()], []

        def photograph(*_):
            wrecks.append(tmp_path / str(len(wrecks)))
            shutil.copytree(tmp_path / "run", wrecks[-1], ignore=shutil.ignore_patterns("*claim*"))

        for number, steps in ((1, 1), (2, 0)):  # A new step, then the same step again.
            problem.train(opt, mesh, steps)
            opt.params["w"][0] += 1
            digests.append(opt.digest())
            with before_each(CHANGES, photograph):
                folder.save({"save": number})
        folder.close()

        resumed = []
        for wreck in wrecks:
            folder = run_folder(wreck, opt)
            resumed.append(folder.open()["save"])
            folder.close()
            assert opt.digest() == digests[resumed[-1]]
            assert names_in(wreck) == [
                SAVED_NAME,
                *(p.name for p in checkpoints_in(wreck).values()),
            ]
            assert len(names_in(checkpoints_in(wreck)[opt.steps_taken])) == 2
        return resumed

    (resumed,) = ranks(1, check)
    assert resumed == sorted(resumed) and set(resumed) == {0, 1, 2}


def test_files_and_folders_are_synced_before_the_commit_and_pruning_comes_last(ranks, tmp_path):
    def trace():
        mesh, opt = small_optimizer()
        folder, events = run_folder(tmp_path, opt, keep=1, asynchronous=False), []
        folder.open()
        folder.save({})
        problem.train(opt, mesh, 1)

        def note(name, target, *_):
            path = Path(f"/proc/self/fd/{target}").readlink() if name == "fsync" else Path(target)
            events.append(f"{name} {'run' if path == tmp_path else path.name.split('ing-')[0]}")

        with before_each(("fsync", "rename"), note):
            folder.save({})
        folder.close()
        return events

    assert ranks(1, trace)[0] == [
        "fsync hpcshard-index.json.partial",
        "fsync stage0-00000.h5.partial",
        "fsync .step-00000001.sav",
        "rename .step-00000001.sav",
        "fsync run",
        "rename step-00000000",
    ]


def test_a_killed_plain_save_is_cleaned_up_by_the_next(ranks, tmp_path):
    def save_twice():
        _, opt = small_optimizer()
        with mock.patch("os.fsync", side_effect=SystemExit), pytest.raises(SystemExit):
            hs.save(tmp_path / "best (1)", opt)
        (leftover,) = names_in(tmp_path)
        assert leftover.startswith(".")
        hs.save(tmp_path / "best (1)", opt)

    ranks(1, save_twice)
    assert names_in(tmp_path) == ["best (1)"]


@pytest.mark.mpi
def test_the_soak(tmp_path):
    soak = launcher.ROOT / "benchmarks" / "soak.py"
    kinds = ["kill"] * 3 + ["ctrl_c", "pause", "caught", "term", "usr1", "freeze", "vanish"]
    options = f"--faults={len(kinds)}", "--ranks=3", "--seed=3", "--kinds", *kinds
    result = launcher.run(None, soak, *options, env={"TMPDIR": str(tmp_path)}, timeout=280)
    assert "10 faults" in result.stdout and result.stdout.count("same digest") == 2


ON_A_SMALL_DISK = """
import contextlib, json, shutil, subprocess, sys
from pathlib import Path
import numpy as np
import hpcshard as hs
from hpcshard.checkpoint.export import export, tensors_of
from hpcshard.checkpoint.reader import newest_at
from support.checkpoints import error_of

disk, rescue = map(Path, sys.argv[1:])
mesh = hs.Mesh()
opt = hs.ShardedOptimizer({"w": np.ones(100_000, np.float32)}, hs.AdamW(), mesh)

def train(**options):
    with hs.Run(disk / "run", opt, save_every=1, keep=2, progress=False, **options) as run:
        for _ in run.steps(9):
            opt.accumulate({"w": opt.params["w"].copy()})
            opt.step()

full = [error_of(train), error_of(train, async_save=False)]
full += [error_of(hs.save, disk / name, opt) for name in ("new", "run/step-00000002")]
if mesh.rank == 0:
    for suffix in ("h5", "npz", "safetensors"):
        reader = newest_at(disk / "run")
        tensors = tensors_of(reader, aliases=True, trained=False, masters=False)
        full.append(error_of(export, reader.index, tensors, disk / f"out.{suffix}"))
    subprocess.run(["mount", "-o", "remount,bind,ro", disk], check=True)
mesh.sharding.Barrier()
read_only = [error_of(train), error_of(hs.save, disk / "new", opt)]
hs.load(disk / "run", opt)
messages = mesh.sharding.gather([full, read_only])
if mesh.rank == 0:
    shutil.copytree(disk, rescue)
    print(json.dumps(messages))
"""


@pytest.mark.mpi
def test_a_full_and_then_read_only_disk(tmp_path):
    disk, rescue = tmp_path / "disk", tmp_path / "rescue"
    disk.mkdir()
    # Room for two checkpoints of 1.2 MB, and not for an export of 0.4 MB beside them.
    mount = 'mount -t tmpfs -o size=2700k tmpfs "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this machine allows no private mount")
    job = [launcher.mpiexec_path(), "-n", "2", sys.executable, "-c", ON_A_SMALL_DISK, disk, rescue]
    result = subprocess.run(
        [*private, *job], env=launcher.environment(), capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    for full, read_only in json.loads(result.stdout):
        assert all("No space left on device. Free some space" in message for message in full)
        assert all("Read-only file system" in message for message in read_only)
    assert names_in(rescue) == ["run"] and not list(rescue.glob("run/.step-*"))
    checkpoints = checkpoints_in(rescue / "run")
    assert list(checkpoints) == [1, 2]
    assert [(problems_of(p), len(names_in(p))) for p in checkpoints.values()] == [([], 2)] * 2
