"""A job that asks its supervisor for other ranks."""

import json
import logging
import os
import re
import signal
import sys
from unittest import mock

import pytest

import hpcshard as hs
from hpcshard.core.records import Mailbox, Status, write_record
from hpcshard.launch.placement import AvailableHosts, Host, RankRange, place
from hpcshard.launch.state import RestartState
from support import jobs, toy_job

HOSTS = [Host("a", 2), Host("b", 4)]
RANKS = RankRange(least=2, most=4, multiple=2)

# Stands in for a script whose mesh does not fit the one rank that it asks for.
MISFIT = """
import os, pathlib, sys
from hpcshard.core.records import Mailbox, Status
folder = pathlib.Path(os.environ["HPCSHARD_MAILBOX"])
if folder.name == "1":
    Mailbox(folder).post(Status("stopped", "run", 0, 5, resize=1))
sys.exit({"1": 75, "2": 1, "3": 0}[folder.name])
"""


def resizing(folder, resizes, *, supervised=True, quick=0):
    """The exit status, the step reached and the warnings, of a run in which rank 1 asks."""
    mesh, opt = toy_job.build()
    mailbox = Mailbox(folder / "mailbox")
    if mesh.rank == 0:
        mailbox.create()
        write_record(mailbox.available_hosts, AvailableHosts(HOSTS, [Host("a", 2)], RANKS, quick))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    status = 0
    with (
        mock.patch.dict(os.environ, HPCSHARD_MAILBOX=str(mailbox.folder) if supervised else ""),
        mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning,
    ):
        try:
            with hs.Run(folder / "run", opt, progress=False) as run:
                if "start" in resizes:
                    run.relaunch(resizes["start"])
                for step in run.steps(4):
                    if mesh.rank == 1 and step in resizes:
                        run.relaunch(resizes[step])
                    toy_job.take_step(mesh, opt, step)
        except SystemExit as stop:
            status = stop.code
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status, opt.steps_taken, [call.args[1] for call in warning.call_args_list]


@pytest.mark.parametrize(
    ("resizes", "step"), [({1: 4}, 2), ({1: {"a": 0, "b": 2}}, 2), ({"start": 4}, 1)]
)
def test_a_request_saves_after_at_least_one_step_and_is_written_down(
    ranks, tmp_path, resizes, step
):
    assert ranks(2, resizing, tmp_path, resizes) == [(75, step, [])] * 2
    (resize,) = resizes.values()
    assert Mailbox(tmp_path / "mailbox").status().resize == resize
    assert json.loads((tmp_path / "run/stop.json").read_text())["relaunch"] == resize
    assert [int(path.name[5:]) for path in tmp_path.glob("run/step-*")] == [step]


@pytest.mark.parametrize("resizes", [{"start": 2, 0: 2, 1: {"a": 2}}, {3: 4}])
def test_asking_for_what_it_has_or_in_the_last_step_changes_nothing(ranks, tmp_path, resizes):
    assert ranks(2, resizing, tmp_path, resizes) == [(0, 4, [])] * 2


@pytest.mark.parametrize(
    ("resize", "options", "message"),
    [
        (8, {}, "the hosts have 6 slots, not 8"),
        (6, {}, "--np 2:4 rules out 6 ranks"),
        (3, {}, "--multiple-of 2 rules out 3 ranks"),
        ({"c": 2}, {}, "'c' is not among the job's hosts, 'a', 'b'"),
        ({"a": 4}, {}, "'a' has 2 slots, not 4"),
        ({}, {}, "rules out 0 ranks"),
        ("4", {}, "must be a whole number of at least 1, not '4'"),
        (4, {"supervised": False}, "only a job that `hpcshard launch` started"),
        (4, {"quick": 3}, "looks like a loop"),
    ],
)
def test_a_refusal_costs_one_warning(ranks, tmp_path, resize, options, message):
    first, second = ranks(2, lambda: resizing(tmp_path, dict.fromkeys(range(4), resize), **options))
    status, step, (warning,) = first
    assert (status, step) == (0, 4) and message in warning
    assert second == (0, 4, [])


def test_only_requests_in_a_row_after_one_step_are_quick():
    state, step, counts = RestartState(threads=1), 0, []
    for steps in (1, 1, 2, 1):
        state.note(Status("stopped", "run", step, step := step + steps, resize=2))
        counts.append(state.quick_resizes)
    assert counts == [1, 2, 0, 1]


def test_a_request_gives_way_while_the_hosts_cannot_meet_it():
    assert place({"b": 2}, RANKS, HOSTS) == [Host("b", 2)]
    assert place({"b": 2}, RANKS, HOSTS[:1]) == place(4, RANKS, HOSTS[:1]) == HOSTS[:1]


def test_a_script_that_alternates_at_every_step_finishes_with_its_bits(launch, ranks, tmp_path):
    def uninterrupted():
        mesh, opt = toy_job.build()
        for step in range(8):
            toy_job.take_step(mesh, opt, step)
        return f"weights {opt.digest()}"

    (tmp_path / "hosts").write_text("localhost:2\n")
    resizes = json.dumps({step: 1 + step % 2 for step in range(8)})
    command = (*jobs.TOY, "--steps=8", "--relaunch", resizes)
    job = launch("--hostfile=hosts", "--settle=0", "--max-restarts=0", "--", *command)
    expected = ranks(2, uninterrupted)[0]
    assert "looks like a loop" in job.ends_with(0)
    assert job.sizes() == [2, 1, 2, 1]
    assert job.digest() == expected


def test_a_request_under_which_the_job_fails_is_dropped(launch, tmp_path):
    (tmp_path / "hosts").write_text("localhost:2\n")
    job = launch("--hostfile=hosts", "--settle=0", "--", sys.executable, "-c", MISFIT)
    output = job.ends_with(0)
    assert re.findall(r"launch \d: (\d) rank", output) == ["2", "1", "2"]
    assert "dropping the request for 1 rank" in output


def test_a_status_nested_beyond_the_parser_counts_as_none(tmp_path):
    (tmp_path / "status.json").write_text("[" * 200_000)
    assert Mailbox(tmp_path).status() is None
