from pathlib import Path

import pytest

from hpcshard import HpcshardError
from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers import hostfile as module
from hpcshard.launch.schedulers.hostfile import MOST_BYTES, Hostfile, parse_hostfile, read_hostfile

CLEAN = "b slots=2\na\n"


def parsed(content):
    return parse_hostfile(content if isinstance(content, bytes) else content.encode(), Path("h"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "b:2\na:1",
        "b\na\nb\n",
        "# rack 1\n\n  B\tSlots = 2  # two\n\nA \nc slots=0\n",
        "b slots=2 max_slots=8\na max-slots=1\n",
        "b\u00a0cpu=2\ra\r",
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# caf\xe9\n{CLEAN}".encode("latin-1"),
    ],
)
def test_spellings_of_one_hostfile(content):
    assert parsed(content) == [Host("b", 2), Host("a", 1)]


def test_logins_and_launchers_settings_are_kept():
    assert parsed("Ann@10.0.0.1:2 port=2222") == [Host("Ann@10.0.0.1", 2, ("port=2222",))]


@pytest.mark.parametrize(
    "line",
    ["a slo", "a slots=", "a:", "a:x", "a:-1", "a:2 slots=2", "a b", "a,b", "-oX", "$(a)", "a\0\0"],
)
def test_a_malformed_line_is_named(line):
    with pytest.raises(HpcshardError, match=r"h, line 2: .* one host a line"):
        parsed(f"fine\n{line}\n")


def test_what_is_no_hostfile_is_refused(tmp_path):
    (tmp_path / "large").write_bytes(bytes(MOST_BYTES + 1))
    for name, message in {"large": "over 4 MiB", "none": "No such file", ".": "regular"}.items():
        with pytest.raises(HpcshardError, match=message):
            read_hostfile(tmp_path / name)


class Clock:
    """Stands in for the time module. It advances only when slept on."""

    def __init__(self):
        self.now = 0.0
        self.time = module.time.time

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", Clock())
    return module.time


def changes_within(seconds, hostfile, clock):
    changes = 0
    for _ in range(seconds):
        changes += hostfile.has_changed()
        clock.sleep(1)
    return changes


def test_an_edit_counts_once_it_has_settled(tmp_path, clock):
    path = tmp_path / "hosts"
    path.write_text("a\nb\n")
    hostfile = Hostfile(path, 1, settle=100)
    for draft in ("", "c", "c\nb:", "c\nb:1", "c\nb:12\n"):
        path.write_text(draft)
        assert changes_within(90, hostfile, clock) == 0
        assert hostfile.hosts() == [Host("a", 1), Host("b", 1)]
    assert changes_within(200, hostfile, clock) == 1
    assert hostfile.hosts() == [Host("b", 12), Host("c", 1)]


def test_a_file_that_is_being_written_at_the_start_is_waited_for(tmp_path, clock):
    path = tmp_path / "hosts"
    path.write_text("a slo")
    sleep = clock.sleep
    clock.sleep = lambda seconds: (sleep(seconds), path.write_text("a slots=2"))
    assert Hostfile(path, 1, settle=100).hosts() == [Host("a", 2)]


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("a slo")])
def test_a_spoilt_file_is_reported_once_and_changes_nothing(tmp_path, clock, capsys, spoil):
    path = tmp_path / "hosts"
    path.write_text("a\n")
    hostfile = Hostfile(path, 1, settle=3)
    spoil(path)
    assert changes_within(20, hostfile, clock) == 0
    assert hostfile.hosts() == [Host("a", 1)]
    assert capsys.readouterr().err.count("Keeping the hosts as they were") == 1
