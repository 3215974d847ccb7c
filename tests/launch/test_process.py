"""The copying of a launcher's standard error."""

import fcntl
import os
import resource
import signal
import sys
import threading
from unittest import mock

import pytest

from hpcshard.core.records import Mailbox
from hpcshard.launch.attempt import Attempt, LauncherProcess
from support.waiting import wait_for


@pytest.fixture
def shell(tmp_path, monkeypatch):
    def start(script):
        started.append(LauncherProcess(["sh", "-c", script], dict(os.environ)))
        return started[-1]

    started = []
    monkeypatch.chdir(tmp_path)
    yield start
    for process in started:
        process._pipe.close()
        process.end()


def test_ranks_may_write_while_slurm_is_slow_to_answer(shell, tmp_path, capfd):
    def ask_slurm(_status):
        (tmp_path / "asked").touch()
        wait_for((tmp_path / "saved").exists, timeout=30)

    threads = threading.active_count()
    process = shell(
        "until [ -e asked ]; do sleep 0.01; done; seq 100000 >&2; touch saved; exec sleep 600"
    )
    signals = mock.Mock(received=[signal.SIGTERM])
    Attempt(process, Mailbox(tmp_path), signals, grace=600).watch(lambda: None, ask_slurm)
    assert process.error_text().endswith("\n100000")
    assert [int(line) for line in capfd.readouterr().err.splitlines() if line.isdecimal()] == [
        *range(1, 100_001)
    ]
    assert threading.active_count() == threads


def test_a_talkative_orphan_does_not_hide_the_exit(shell):
    process = shell("yes >&2 & exit 3")  # It ends when the pipe is closed.
    with mock.patch.object(sys, "stderr", None):
        assert process.wait(3600) == 3
        process.end()


def test_a_slow_filter_is_heard_out_before_the_sweep(shell, capfd):
    slowly = 'while read line; do sleep 0.01; echo "$line"; done'
    process = shell(f"{{ seq 30; echo the reason; }} | {slowly} >&2 & exit 3")
    assert process.wait(60) == 3
    with mock.patch.multiple("hpcshard.launch.attempt", _QUIET_SECONDS=60, _BACKLOG_SECONDS=60):
        process.end()
    assert capfd.readouterr().err.endswith("\n30\nthe reason\n")


def test_a_closed_standard_error_still_leaves_the_reason(shell):
    process = shell("echo the reason >&2; exit 3")
    with mock.patch.object(sys, "stderr", None):
        assert (process.wait(60), process.error_text()) == (3, "the reason")


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048, reason="ulimit -n")
def test_a_pipe_with_a_number_too_high_for_select(shell):
    process = shell("echo the reason >&2")
    with process._pipe as low:
        process._pipe = os.fdopen(fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, 1024), "rb")
    assert (process.wait(60), process.error_text()) == (0, "the reason")
