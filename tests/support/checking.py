"""Runs `hpcshard check` as a user would, and sees that it leaves nothing behind."""

import subprocess
import uuid

import psutil

from support import forking, jobs, launcher


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start(folder, *arguments):
    env = launcher.environment(TEST_JOB=(mark := uuid.uuid4().hex))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [jobs.HPCSHARD, "check", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, **output), mark


def finish(process, mark):
    try:
        output = process.communicate(timeout=280)[0]
    finally:
        launcher.kill(process)
    others = psutil.process_iter(["environ"])
    assert not [one for one in others if (one.info["environ"] or {}).get("TEST_JOB") == mark]
    return output


def check(folder, *arguments, status=0):
    """Its output. No file in `folder` may have changed."""
    before = files_in(folder)
    process, mark = start(folder, *arguments)
    output = finish(process, mark)
    assert process.returncode == status, output
    assert files_in(folder) == before
    assert ("PASSED" in output) == (status == 0), output
    return output


def flawed(*flaws):
    """The command of support.flawed."""
    return "--", *forking.python(), "-m", "support.flawed", *flaws


def causes_in(output):
    causes = ("NOT REPEATABLE", "DEPENDS ON THE RANK", "STATE LOST ON RESUME")
    return [cause for line in output.splitlines() for cause in causes if line.startswith(cause)]
