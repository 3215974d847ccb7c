"""What the supervisor does after a failed audit. tests/sites has it on several nodes."""

import json
import socket

import pytest

from hpcshard.cli.main import main
from hpcshard.core.records import RankOnHost
from hpcshard.launch.placement import Host, host_of
from support import forking

# Its last rank is the faulty one, since all have the same host.
ONE_BAD_RANK = """
import runpy, socket
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 2:
    socket.gethostname = lambda: "<bad>"
runpy.run_module("support.audited", run_name="__main__")
"""


def test_with_no_other_host_the_job_ends_and_its_records_name_the_host(launch, tmp_path, capsys):
    (tmp_path / "train.py").write_text(ONE_BAD_RANK)
    job = launch("--np=3", "--", *forking.python(), "train.py", "--faulty=<bad>")
    output = job.ends_with(1)
    assert "rank 2 on <bad> is at fault" in output and "no other host is left" in output
    assert job.launches() == 1
    for command in ("status", "report"):
        assert main([command, str(tmp_path / "run"), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert (facts["state"], facts["reason"]) == ("failed", "step 14 failed its audit")
        assert (facts["audits_passed"], facts["hosts_set_aside"]) == (1, ["<bad>"])
        assert main([command, str(tmp_path / "run")]) == 0
        assert command == "report" or "1 passed\nset aside" in capsys.readouterr().out
    page = (tmp_path / "run/report.html").read_text()
    assert "1 audit passed" in page and "&lt;bad&gt;" in page


def test_a_script_that_is_not_deterministic_is_not_relaunched(launch):
    job = launch("--np=2", "--", *forking.python(), "-m", "support.audited", "--unseeded")
    output = job.ends_with(1)
    assert "giving up: the script is not deterministic" in output and "aside" not in output
    assert job.launches() == 1 and socket.gethostname() in output


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("N2.cluster.example", 2, "ann@n2"),
        ("n1", 3, "n1.fast"),  # The launcher has dealt the ranks in turn.
        ("other-name", 3, "10.0.0.3"),
        ("other-name", 1, "n1.fast"),
    ],
)
def test_a_ranks_host_is_found_by_its_name_or_else_by_its_place(name, task, expected):
    hosts = [Host("n1.fast", 2), Host("ann@n2", 1), Host("10.0.0.3", 1)]
    assert host_of(RankOnHost(0, name, task), hosts) == expected
