"""`hpcshard template`."""

import os
import subprocess

import pytest

from hpcshard.cli.main import main
from support import launcher

HOME = launcher.ROOT / "slurm"
NAMES = ["elastic", "elastic-gpu", "fixed", "flux", "grid-engine", "lsf", "pbs"]
WORDS = [
    *("--multiple-of", "2", "--", "python", "a b", "", "it's", '"$@"', "$(touch x)", "`touch x`"),
    *("*", "a;b", "\\n", "é\\'", "\udcff", "one\n#$ -N two\n#PBS -N two\r", "--", "-h"),
]


@pytest.mark.parametrize("name", NAMES)
def test_it_prints_the_file_in_slurm(name, capsys):
    assert main(["template", name]) == 0
    (path,) = HOME.glob(f"{name}.*")
    assert capsys.readouterr().out == path.read_text()


@pytest.mark.parametrize("name", NAMES)
def test_the_users_words_stay_text(name, capsys, tmp_path):
    assert main(["template", name, *WORDS]) == 0
    script = capsys.readouterr().out
    assert len(script.splitlines()) == len(next(HOME.glob(f"{name}.*")).read_text().splitlines())
    (tmp_path / "hpcshard").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" > words\n")
    (tmp_path / "hpcshard").chmod(0o755)
    path = f"{tmp_path}:{os.defpath}"
    env = {"PATH": path, "PBS_O_PATH": path, "SGE_O_PATH": path, "PBS_O_WORKDIR": str(tmp_path)}
    env["SLURM_NTASKS"] = "1"
    subprocess.run(["bash"], input=script.encode(), cwd=tmp_path, env=env, check=True, timeout=60)
    words = os.fsdecode((tmp_path / "words").read_bytes()).split("\0")[:-1]
    assert words[0] == "launch" and words[-len(WORDS) :] == WORDS
    assert not (tmp_path / "x").exists()


def test_an_unknown_name_lists_the_known(capsys):
    with pytest.raises(SystemExit):
        main(["template", "../setup"])
    error = capsys.readouterr().err
    assert all(name in error for name in NAMES)
