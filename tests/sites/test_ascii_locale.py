"""The minimal example and the commands, with accented names where Python's text is ASCII."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import hpcshard as hs
from support import launcher

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


def command_in(folder, *words):
    script = "import sys; from hpcshard.cli.main import main; sys.exit(main())"
    options = {"cwd": folder, "env": launcher.environment(**ASCII), "stdin": subprocess.DEVNULL}
    line = [sys.executable, "-c", script, *words]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=240, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def command(tmp_path):
    (tmp_path / "größe").mkdir()
    return functools.partial(command_in, tmp_path / "größe")


def test_plan_escapes_a_host_name(command, tmp_path):
    devices = [{"type": "GPU", "count": 4, "memory": 16, "sp_gflops": 1e5}]
    links = {"interconnect": {"bandwidth": 100}, "network": {"bandwidth": 10}}
    cluster = {"nodes": 1, "machine": {"hostname": "nœud-é", "devices": devices, **links}}
    (tmp_path / "c.json").write_text(json.dumps(cluster, ensure_ascii=False), encoding="utf-8")
    assert r"n\u0153ud-\xe9" in command("plan", "--params=1M", "--cluster=../c.json")


@pytest.mark.mpi
def test_a_run_in_an_accented_folder(command, tmp_path):
    example = launcher.EXAMPLES / "minimal.py"
    (tmp_path / "hosts").write_text("localhost:2  # Büro\n", encoding="utf-8")
    digest = command("launch", "--hostfile=../hosts", "--", sys.executable, example).split()[-1]
    assert digest in command("inspect", "runs/minimal")
    assert "finished" in command("status", "runs/minimal")
    assert command("report", "runs/minimal") == f"{tmp_path}/größe/runs/minimal/report.html\n"


def test_a_checkpoint_with_an_accented_parameter(ranks, command, tmp_path):
    def save():
        hs.save(tmp_path / "é", hs.ShardedOptimizer({"θ": np.ones(2)}, hs.SGD(), hs.Mesh()))

    ranks(1, save)
    assert r"\u03b8" in command("inspect", "../é")
    command("verify", "../é")
    for name in ("é.h5", "é.npz", "é.safetensors"):
        assert name in command("export", "../é", f"../{name}")
        assert list(hs.read_weights(tmp_path / name)) == ["θ"]
