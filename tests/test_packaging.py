"""What users install: a built wheel, used from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import hpcshard as hs
from support import launcher, wheel


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return wheel.install(tmp_path_factory.mktemp("installed"))


def run_in(folder, *command):
    environment = launcher.environment(PYTHONPATH=str(folder / "site"))
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 240}
    return subprocess.check_output(command, text=True, **options)


def test_the_wheel_holds_every_file_and_the_command(installed):
    def files(package):
        tree = os.walk(package, followlinks=True)
        paths = (Path(folder, name) for folder, _, names in tree for name in names)
        return {path.relative_to(package) for path in paths if "__pycache__" not in path.parts}

    assert files(installed / "site" / "hpcshard") == files(launcher.ROOT / "hpcshard")
    assert (installed / "site" / "hpcshard" / "py.typed").exists()
    version = run_in(installed, installed / "site" / "bin" / "hpcshard", "--version")
    assert version == f"hpcshard {hs.__version__}\n"


def test_the_wheel_prints_the_batch_scripts(installed):
    script = run_in(installed, installed / "site" / "bin" / "hpcshard", "template", "elastic")
    assert script == (launcher.ROOT / "slurm" / "elastic.sbatch").read_text()


def test_importing_every_public_name_starts_neither_mpi_nor_cuda(installed):
    script = "from hpcshard import *; import hpcshard, sys; print(hpcshard.__file__, *sys.modules)"
    location, *modules = run_in(installed, sys.executable, "-c", script).split()
    assert location.startswith(f"{installed / 'site'}{os.sep}")
    assert not {"mpi4py", "cupy", "torch", "numba"} & set(modules)


def test_the_demo_runs_against_the_wheel(installed):
    output = run_in(installed, sys.executable, "examples/demo.py", "--steps", "20")
    *_, loss, resumed, uninterrupted, verdict = output.splitlines()
    first, last = map(float, loss.removeprefix("loss").split("->"))
    assert last < 0.8 * first
    assert resumed.split()[-1] == uninterrupted.split()[-1]
    assert verdict == "The weights are the same, bit for bit."
