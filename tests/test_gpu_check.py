"""tests/gpu_check.py, on a small project of its own that needs no GPU."""

import json
import os
import subprocess
import sys
import textwrap

import gpu_check
import psutil
import pytest

from support.waiting import wait_for

BENCHMARK = """
    import json, sys
    _, _, part, _, path, *sizes = sys.argv
    if part == "ddp":
        sys.exit("RuntimeError: no gloo")
    figures = {"skipped": "no PyTorch"} if part == "step" else {"ms": 1 / 3, "sizes": sizes}
    if part != "offload":
        open(path, "a").write(json.dumps(figures))
"""


class Project:
    def __init__(self, root):
        self.root, self.report = root, root / "report.json"

    def write(self, name, code):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(code))

    def check(self, *words):
        return gpu_check.main(["--report", str(self.report), *words])

    def parts(self):
        return json.loads(self.report.read_text())["setups"][-1]["parts"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "find_gpu", lambda: "some card")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    made = Project(tmp_path)
    made.write("pytest.ini", "[pytest]")
    made.write("benchmarks/gpu.py", BENCHMARK)
    return made


def test_each_file_of_gpu_tests_is_in_one_part_and_no_part_is_empty():
    parts = [gpu_check.files_of(part) for part in gpu_check.TESTS]
    files = (gpu_check.ROOT / "tests" / "cuda").rglob("test_*.py")
    expected = sorted(path for path in files if path.parent.name != "without_gpu")
    assert all(parts) and sorted(path for paths in parts for path in paths) == expected


def test_it_counts_tests_and_keeps_the_cause_of_a_failure_but_no_secret(project, monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "not-for-the-report")
    code = """
        import os, pytest
        def test_good(): assert os.environ["HPCSHARD_TEST_GPU"] == "1"
        def test_left_out(): pytest.skip("one GPU")
        @pytest.mark.parametrize("n", range(12))
        def test_bad(n): raise ValueError("line\\n" * 999 + f"KeyError: in {__file__}" + "." * 999)
    """
    project.write("tests/cuda/test_kernels.py", code)
    assert project.check("kernels") == 1
    result, text = project.parts()["kernels"], project.report.read_text()
    assert result["outcome"] == "failed" and result["reasons_to_skip"] == ["one GPU"]
    assert result["counts"] == {"passed": 1, "skipped": 1, "failed": 12}
    assert len(result["failures"]) == gpu_check.MOST_FAILURES and len(text) < 12_000
    assert all("KeyError: in ./tests/cuda/" in cause for cause in result["failures"].values())
    assert "not-for-the-report" not in text and str(project.root) not in text

    assert project.check("kernels", "--", "-k", "good") == 0
    assert project.parts()["kernels"]["arguments"] == ["-k", "good"]
    assert project.check("kernels", "--", "-k", "nothing") == 1


def test_results_add_up_for_each_setup(project, monkeypatch):
    monkeypatch.setattr(gpu_check, "has_torch_for_cuda", lambda: False)
    assert project.check("bench-update", "bench-step", "--", "4096") == 0
    assert project.check("bench-offload", "bench-ddp", "torch") == 1
    parts = project.parts()
    assert {name: result["outcome"] for name, result in parts.items()} == {
        **{"bench-update": "passed", "bench-step": "skipped", "torch": "skipped"},
        **{"bench-offload": "failed", "bench-ddp": "failed"},
    }
    assert parts["bench-update"]["figures"] == {"ms": 0.333, "sizes": ["4096"]}
    assert parts["bench-ddp"]["error"] == "RuntimeError: no gloo"

    monkeypatch.setattr(gpu_check, "find_gpu", lambda: "another card")
    project.check("bench-update")
    first, second = json.loads(project.report.read_text())["setups"]
    assert first["parts"] == parts and [*second["parts"]] == ["bench-update"]
    assert second["setup"]["gpu"] == "another card" and "numpy" in second["setup"]["packages"]


def test_a_part_that_overruns_is_ended_with_all_that_it_started(project, monkeypatch):
    assert gpu_check.LIMIT_SECONDS + gpu_check.GRACE_SECONDS < 8 * 60
    code = """
        import pathlib, signal, subprocess, sys
        def test_quick(): pass
        def test_endless():
            command = [sys.executable, "-c", "import signal; signal.pause()"]
            rank = subprocess.Popen(command, start_new_session=True)
            pathlib.Path("pid").write_text(str(rank.pid))
            pathlib.Path("pid").rename("started")
            signal.pause()
    """
    project.write("tests/cuda/test_kernels.py", code)
    started, real_wait = project.root / "started", subprocess.Popen.wait

    def wait(process, timeout=None):
        """The limit passes as soon as the endless test has begun."""
        while timeout == gpu_check.LIMIT_SECONDS:
            try:
                return real_wait(process, 0.05)
            except subprocess.TimeoutExpired:
                if started.exists():
                    raise
        return real_wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    assert project.check("kernels") == 1
    result = project.parts()["kernels"]
    assert (result["outcome"], result["counts"]) == ("timed out", {"passed": 1})

    def has_ended():
        try:
            return psutil.Process(int(started.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)


@pytest.mark.mpi
def test_it_keeps_the_doctors_findings_when_there_is_an_error(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert project.check("doctor") == 1
    result = project.parts()["doctor"]
    errors = [one["message"] for one in result["findings"] if one["level"] == "error"]
    assert result["outcome"] == "failed" and 'device "cuda" needs' in errors[0]


def test_bad_input(project, capsys):
    for words, message in ((["kernel"], "no part 'kernel'"), (["--", "-x"], "Choose one kind")):
        with pytest.raises(SystemExit):
            project.check(*words)
        assert message in capsys.readouterr().err
    for text in ("my notes", "[1]", '{"setups": [1]}'):
        project.report.write_text(text)
        with pytest.raises(SystemExit, match="is not a report"):
            project.check("bench")
        assert project.report.read_text() == text
    with pytest.raises(SystemExit, match="cannot write"):
        project.check("bench", "--report", str(project.root / "none" / "report.json"))


def test_without_a_gpu_it_says_why_and_writes_nothing(tmp_path):
    options = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "capture_output": True}
    done = subprocess.run([sys.executable, gpu_check.__file__], cwd=tmp_path, text=True, **options)
    assert done.returncode == 1 and 'needs a GPU: device "cuda" needs' in done.stderr
    assert not [*tmp_path.iterdir()]
