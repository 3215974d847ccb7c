"""`hpcshard check` on real ranks: the causes that it names, and what it makes of bad commands."""

import re
import shutil
import signal
import sys

import pytest

from hpcshard.cli.main import main
from support import checking, forking
from support.checking import causes_in, check, flawed
from support.waiting import wait_for

pytestmark = pytest.mark.mpi


TWO_RUNS = """
import hpcshard as hs
from support import problem
(mesh, maker), (_, critic) = problem.build(), problem.build()
with hs.Run("maker", maker) as run:
    for step in run.steps(10):
        with hs.Run("critic", critic) as inner:
            for _ in inner.steps(2 * step + 2):
                problem.train(critic, mesh, 1)
        problem.train(maker, mesh, 1)
"""


def test_a_sound_script_passes_and_its_own_run_and_checkpoints_stay(mpiexec, tmp_path):
    mpiexec(2, "-m", "support.flawed", "best", "short", cwd=tmp_path, python=forking.python())
    shutil.copytree(tmp_path / "best", tmp_path / "base", dirs_exist_ok=True)
    assert (tmp_path / "base/run/metrics.jsonl").exists()
    (tmp_path / "exported").write_text("a month's work")
    output = check(tmp_path, "--ranks=1, 3", *flawed("best", "short", "warm start"))
    assert f"PASSED: 4 steps of {tmp_path}/base/run have the same bits on 1 and 3 ranks" in output
    assert "on 1 rank, resumed from step 1" in output.partition("on 3 ranks")[2]
    assert "Note: The run ended after 4 steps" in output
    assert "Note: A resume does not bring back the script's 'seen', 'by_class'. " in output
    for flaw, path in {"clear": "best", "own files": "base/run/config.json"}.items():
        assert f"the script would change {path}, " in check(tmp_path, *flawed(flaw), status=1)


def test_only_the_first_of_several_runs_decides_when_to_stop(tmp_path):
    (tmp_path / "gan.py").write_text(TWO_RUNS)
    assert "PASSED: 6 steps" in check(tmp_path, *forking.python(), "gan.py")


def test_a_counter_outside_the_run_is_named(tmp_path):
    """tests/sites has the other causes, whose launches take a while."""
    output = check(tmp_path, *flawed("counter", "own files"), status=1)
    assert causes_in(output) == ["STATE LOST ON RESUME"]
    assert re.search(r"(?s)step 4, in\n  gradients: 'b'\n.*'seen'", output)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (lambda: ["true"], "ended with no step of an hpcshard.Run"),
        (lambda: ["--timeout=0.5", "sleep", "600"], "no progress for 0.5 s, before its first"),
        (lambda: flawed("crash"), r"(?s)on 2 ranks, the command failed.*the planted fault"),
        (lambda: flawed("early"), "on 2 ranks, the run ended early, after step 1"),
        (lambda: flawed("nan"), "took 0 steps, but the check needs 2. It skipped 50"),
        (lambda: flawed("fixed"), "fits only one number of ranks"),
        (lambda: flawed("new folder"), "did not resume, but began at step 0"),
    ],
)
def test_a_command_that_cannot_be_checked(tmp_path, command, expected):
    assert re.search(expected, check(tmp_path, *command(), status=1))


def test_a_signal_ends_the_ranks_and_removes_the_scratch_folder(tmp_path):
    process, mark = checking.start(tmp_path, sys.executable, "-m", "support.flawed", "hang")
    wait_for(lambda: any(p.read_text().count("\n") == 2 for p in tmp_path.glob(".*/1/seen")))
    process.send_signal(signal.SIGINT)
    checking.finish(process, mark)
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "no command to run. Try: hpcshard check --"),
        (["no-such-program"], "is not found"),
        (["mpiexec", "-n", "2", "true"], "Leave mpiexec out"),
        (["--steps=1", "true"], "--steps must be a whole number of at least 2"),
        (["--ranks=4", "true"], "two or more different counts"),
        (["--ranks=2,x", "true"], "two or more different counts"),
        (["--timeout=0", "true"], "--timeout must be"),
        (["--scratch=/no/such/folder", "true"], "cannot write in /no/such/folder"),
    ],
)
def test_bad_arguments(capsys, words, expected):
    assert main(["check", *words]) == 1
    assert expected in capsys.readouterr().err
