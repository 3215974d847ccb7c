"""The two promises: a release's programs keep their digests, and what they stored keeps opening.

Each release's folder is what `program.py FOLDER 3` left on 2 ranks of it. Never replace one.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from hpcshard.cli.main import main

HERE = Path(__file__).parent
DIGESTS = {
    "numpy": "f212ca1b2299b25d582ce75a392149a4",
    "pipeline": "42159b8490894075605752cd3e2836be",
    "torch": "5ccc7a80fb8f79f174afef6857ca189d",
}
"""Printed by 774fe5f after 7 steps on one rank."""


def digests(mpiexec, count, folder):
    return json.loads(mpiexec(count, HERE / "program.py", folder, 7, timeout=240).stdout)


def test_the_program_trains_to_the_releases_digests(mpiexec, tmp_path):
    assert digests(mpiexec, 2, tmp_path) == DIGESTS


@pytest.mark.parametrize("release", ["774fe5f"])
def test_its_stored_runs_go_on_to_them_on_other_ranks(mpiexec, tmp_path, capsys, release):
    runs = shutil.copytree(HERE / release, tmp_path / "runs")
    for name in DIGESTS:
        assert main(["verify", str(runs / name)]) == 0
    assert digests(mpiexec, 3, runs) == DIGESTS
    for name in DIGESTS:
        rows = map(json.loads, (runs / name / "metrics.jsonl").read_text().splitlines())
        assert [row["ranks"] for row in rows] == [2] * 3 + [3] * 4  # It did not start afresh.
        capsys.readouterr()
        assert main(["report", str(runs / name), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert [launch["ranks"] for launch in facts["launches"]] == [2, 3]


@pytest.mark.parametrize(
    "path",
    [
        *(f"sharding.rules.{name}" for name in ("Adam", "AdamW", "SGD")),
        "sharding.loss_scale.LossScale",
        "sharding.engine.StepResult",
        "core.microbatch.Microbatch",
        "core.errors.HpcshardError",
        "checkpoint.warm_start.WeightsReport",
    ],
)
def test_classes_stay_where_users_pickles_look_for_them(path):
    module, _, name = f"hpcshard.{path}".rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
