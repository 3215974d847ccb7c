"""What a check refuses, removes and leaves of a script's own files."""

import os
import time

from hpcshard.core.records import write_record
from hpcshard.core.trial import VARIABLE, Trial
from hpcshard.core.write_guard import remove_created

SCRIPT = """
import os, pathlib, shutil, sys
import hpcshard as hs
from hpcshard.core import trial, write_guard

for change in (
    lambda: open("old.npz", "w"),
    lambda: open("link.pt", "a"),
    lambda: os.replace("notes", "old.npz"),
    lambda: os.remove("old.npz"),
    lambda: shutil.rmtree("models"),
    lambda: open("real/log", "w"),
):
    try:
        change()
        sys.exit(f"line {change.__code__.co_firstlineno} was allowed")
    except hs.HpcshardError:
        pass
assert pathlib.Path("old.npz").read_text() == "old"
write_guard.make_run_folder(pathlib.Path("runs/new"), trial.current_trial())
os.mkdir("runs/new/plots")
for name in ("new.npy", "new.npy", "draft", "log", "runs/new/plots/loss.png"):
    pathlib.Path(name).write_text("new")
os.replace("draft", "new.pt")
os.replace("notes", "moved.pt")
"""


def test_only_what_the_check_has_made_is_removed(mpiexec, tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in ("old.npz", "notes", "blob", "models/a/b.ckpt", "real/hpcshard-has-saved"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("old")
        os.utime(work / name, (0, 0))
    (work / "link.pt").symlink_to("blob")
    before, created = set(work.rglob("*")), tmp_path / "created"
    trial = Trial(str(tmp_path / "check/scratch"), 1, time.time() - 3600, "", "", str(created))
    write_record(tmp_path / "trial", trial)
    mpiexec(None, "-c", SCRIPT, cwd=work, env={VARIABLE: str(tmp_path / "trial")})
    remove_created(created, trial.began)
    assert {path.name for path in set(work.rglob("*")) ^ before} == {"log", "notes", "moved.pt"}
