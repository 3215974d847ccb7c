"""The stored forms of a launch's ending, and of what the supervisor keeps."""

import json
import math

import msgspec
import pytest

from hpcshard.core.clock import PHASES
from hpcshard.core.records import Mailbox, Status, read_record, write_record
from hpcshard.launch.placement import AvailableHosts
from hpcshard.launch.state import RestartState
from hpcshard.training.status import Ending, Launch, RunStatus, read_launches

RANK = {
    **{"rank": 0, "host": "n1", "stage": 0, "microbatches": None},
    **{"time_split": dict.fromkeys(PHASES, 0.5), "against_peers": 1},
}
LAUNCH = {
    **{"ranks": 2, "nodes": 1, "mesh": {"data": 1, "sharding": 2, "pipeline": 1}, "auto": None},
    **{"batch": 8, "first_step": 3, "began": 10.5, "resume_seconds": 0, "redone_steps": 0},
    **{"redone_seconds": 0.0, "step": 3, "time": 10.5, "state": "running", "reason": None},
    "slowest": [RANK],
}
STATUS = {
    **{"state": "stopped", "folder": "/runs/caf\udce9", "first_step": 0, "saved_step": 5},
    **{"reason": None, "hang_timeout": 60.0, "beats": 2, "wish": {"a": 2}},
}
RESTARTS = {
    **{"threads": 4, "launches": 3, "restarts": 1, "stalls": 1, "saved": {"/runs/caf\udce9": 5}},
    **{"first_failure": [1, "KeyError"], "wish": 2, "hasty_wishes": 1, "startup_seconds": 1.5},
}
HOSTS = {
    **{"hosts": [{"name": "a", "slots": 2, "options": ["port=2222"]}], "running": []},
    **{"ranks": {"least": 1, "most": 4, "multiple": 1}, "hasty_wishes": 0},
}


@pytest.mark.parametrize(
    ("kind", "stored"),
    [(Launch, LAUNCH), (Status, STATUS), (RestartState, RESTARTS), (AvailableHosts, HOSTS)],
)
def test_released_records_are_read_and_written_alike(tmp_path, kind, stored):
    (tmp_path / "old").write_text(json.dumps(stored) + "\n")
    write_record(tmp_path / "new", read_record(tmp_path / "old", kind))
    assert (tmp_path / "new").read_text() == (tmp_path / "old").read_text()


@pytest.mark.parametrize(
    "damage",
    [
        *({"time": value} for value in (math.nan, math.inf, -1, 10**400, True, "1", None)),
        *({"step": value} for value in (1.0, 2**53)),
        {"mesh": {"data": 1}},
        {"slowest": [RANK | {"time_split": {}}]},
    ],
)
def test_a_damaged_launch_record_is_left_out(tmp_path, damage):
    (tmp_path / "launches").mkdir()
    for number, record in enumerate([LAUNCH | damage, LAUNCH | {"a later key": 1}], 1):
        (tmp_path / f"launches/{number}.json").write_text(json.dumps(record))
    assert list(read_launches(tmp_path)) == [2]


@pytest.mark.parametrize(
    ("ending", "stop", "posted"),
    [
        (Ending("finished", 9), {"state": "finished", "reason": None}, ("finished", 9)),
        (Ending("stopped", 9, "why", 4), {"state": "stopped", "relaunch": 4}, ("stopped", 9)),
        (Ending("hung", 9, "why"), {"state": "hung", "reason": "why"}, ("hung", 3)),
        (Ending("failed", 9), None, ("left", 3)),
    ],
)
def test_an_ending_reaches_each_file_in_its_own_form(tmp_path, monkeypatch, ending, stop, posted):
    monkeypatch.setenv("HPCSHARD_MAILBOX", str(tmp_path))
    status = RunStatus(tmp_path, 3, 2, None)
    status.begin(msgspec.convert(LAUNCH, Launch), None)
    status.end(ending)
    status.close()

    launch, told = read_launches(tmp_path)[1], Mailbox(tmp_path).status()
    assert (launch.state, launch.reason) == (ending.state, ending.reason)
    assert (told.state, told.saved_step, told.resize) == (*posted, ending.resize)
    if stop:
        found = json.loads((tmp_path / "stop.json").read_text())
        assert found.items() >= (stop | {"step": 9, "ranks": 2}).items()
    else:
        assert not (tmp_path / "stop.json").exists()
