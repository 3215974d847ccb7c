"""A supervisor whose NFS client shows it an old view of the mailbox."""

import time
from pathlib import Path
from unittest import mock

import pytest

from hpcshard.core import records
from hpcshard.core.records import Mailbox, Status
from hpcshard.launch import attempt, state
from hpcshard.launch.attempt import Attempt, LauncherProcess
from hpcshard.launch.schedulers.base import FixedHosts

RUNNING = Status("running", "run", 0, 0, hang_timeout=0.01)


def lag_on(mount, folder):
    with mock.patch.object(state, "mount_of", lambda _: mount):
        return state.StateFolder(folder, FixedHosts([]), [], threads=1).lag


def watch(mailbox, lag=0, script="true", meanwhile=lambda: None):
    process = LauncherProcess(["/bin/sh", "-c", script], {})
    signals = mock.Mock(received=[], final=None)
    try:
        return Attempt(process, mailbox, signals, 600, lag=lag).watch(meanwhile, print)
    finally:
        process.end()
        process.error_text()


def test_the_view_is_renewed_by_a_change_to_the_folder(tmp_path, monkeypatch):
    """As in Linux's client, a name keeps its old file until this host changes the folder."""
    cache, read, touch = {}, records.read_record, Path.touch
    monkeypatch.setattr(
        records, "read_record", lambda at, kind: cache.setdefault(at, read(at, kind))
    )
    monkeypatch.setattr(
        Path, "touch", lambda at: (touch(at), at.parent == tmp_path and cache.clear())
    )
    mailbox = Mailbox(tmp_path)
    mailbox.post(RUNNING)
    assert mailbox.status() == RUNNING
    mailbox.post(Status("finished", "run", 0, 5))
    assert watch(mailbox).is_finished
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("mount", "status"), [("nfs4 server:/home / /home", 0), ("ext4 x", 1)])
def test_an_ending_that_shows_late_is_waited_for_on_nfs(tmp_path, monkeypatch, mount, status):
    mailbox = Mailbox(tmp_path)
    mailbox.post(Status("running", "run", 0, 0))
    finish = mock.Mock(wraps=time, sleep=lambda _: mailbox.post(Status("finished", "run", 0, 5)))
    monkeypatch.setattr(attempt, "time", finish)
    assert watch(mailbox, lag_on(mount, tmp_path)).exit_status == status


def test_a_heartbeat_that_stands_still_within_the_cache_time_ends_no_job(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(attempt, "_STATUS_SECONDS", 0)
    mailbox, looks = Mailbox(tmp_path), iter(range(5))

    def finish_later():
        if next(looks, None) is None:
            mailbox.post(Status("finished", "run", 0, 5))
            (tmp_path / "over").touch()

    mailbox.post(RUNNING)
    script = f"until [ -e {tmp_path}/over ]; do /bin/sleep 0.02; done"
    assert watch(
        mailbox, lag_on("nfs server:/home / /home", tmp_path), script, finish_later
    ).is_finished
