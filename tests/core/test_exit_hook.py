"""The hook has one means up to Python 3.11 and another after it, so both kinds of Python run it."""

import os
import subprocess
import sys

import pytest

from support.launcher import ROOT

NEW_PYTHON = ROOT / ".venv" / "new-python" / "bin" / "python"
SCRIPT = """
import atexit, sys, threading, traceback
from sys import exit as imported_early
before = sys.exit, vars(SystemExit)["code"]
from hpcshard.core.exit_hook import on_uncaught_exit

def hook(error, code):
    print(code, traceback.extract_tb(error.__traceback__)[-1].line)

on_uncaught_exit(hook)
assert sys.version_info < (3, 12) or before == (sys.exit, vars(SystemExit)["code"])
def fail():
    {statement}
fail()
"""


@pytest.fixture(params=["this Python", "3.12"])
def python(request):
    if request.param == "this Python":
        return sys.executable
    if not NEW_PYTHON.exists() and not os.getenv("REQUIRE_NEW_PYTHON"):
        pytest.skip("Python 3.12 is not installed: run `make new-python`")
    return NEW_PYTHON


@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"]])
@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("imported_early(4)", "4"),
        ("raise SystemExit('no data')", "no data"),
        ("try: sys.exit(3)\n    except SystemExit as error: error.code", None),
        (
            "thread = threading.Thread(target=sys.exit, args=[3]); thread.start(); thread.join()",
            None,
        ),
        ("atexit.register(lambda: sys.exit(3))", None),
    ],
)
def test_only_an_exit_that_ends_the_process_is_seen(python, tmp_path, how, statement, code):
    (tmp_path / "job.py").write_text(SCRIPT.format(statement=statement))
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": ROOT}, "timeout": 120, "text": True}
    job = subprocess.run([python, *how], capture_output=True, **options)
    assert "AssertionError" not in job.stderr
    assert job.stdout.startswith(f"{code} ") if code else (job.returncode, job.stdout) == (0, "")
