"""`hpcshard tune`."""

import contextlib
import io
import json
from unittest import mock

import pytest

from hpcshard.cli.main import main
from hpcshard.sharding import tuning
from support import jobs, two_nodes


def tune(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["tune", *map(str, arguments)]) == 0
    return printed.getvalue()


def test_it_writes_a_file_that_plan_reads_and_reports_its_quickest_trial(ranks, tmp_path, capsys):
    def on_two_nodes():
        small = mock.patch.object(tuning, "candidates", lambda usual: ([8192, usual], 1 << 20))
        with two_nodes.cyclic(), small:
            return tune("--json", "--output", tmp_path / "cluster.json")

    printed, *silent = ranks(3, on_two_nodes)
    assert silent == ["", ""]
    facts = json.loads(printed)
    assert facts["cluster"] == json.loads((tmp_path / "cluster.json").read_text())
    pair, single = facts["cluster"]["machines"]
    assert [device["global_id"] for device in pair["devices"]] == [0, 2]
    assert 2 * pair["devices"][0]["memory"] == pytest.approx(single["devices"][0]["memory"], 1e-3)
    assert "interconnect" in pair and "interconnect" not in single
    seconds = {(t["reduction"], t["comm_buffer_mb"]): t["seconds"] for t in facts["trials"]}
    assert len(seconds) == 4
    least = min(time for (reduction, _), time in seconds.items() if reduction == "ordered")
    assert 0.95 * seconds["ordered", facts["comm_buffer_mb"]] <= least

    assert main(["plan", "--params=1M", "--json", f"--cluster={tmp_path}/cluster.json"]) == 0
    best = json.loads(capsys.readouterr().out)["best"]
    assert best["data"] * best["sharding"] * best["pipeline"] == 3


def test_a_quicker_native_reduction_is_reported_with_its_price(ranks, tmp_path):
    def seconds(sample, settings, *_):
        return (1 if settings.reduction == "native" else 3) - (settings.bucket_bytes == 1 << 20) / 2

    def with_a_tuned_fabric():
        with mock.patch("hpcshard.sharding.tuning.step_seconds", seconds):
            return tune("-o", tmp_path / "cluster.json")

    printed = ranks(2, with_a_tuned_fabric)[0]
    assert 'Best: comm_buffer_mb=1, reduction="ordered". "native" is quicker here' in printed
    assert "the bits depend on the number of ranks" in printed


def test_one_rank_has_a_device_but_no_links(ranks, tmp_path):
    assert "One rank sends nothing" in ranks(1, tune, "-o", tmp_path / "cluster.json")[0]
    (machine,) = json.loads((tmp_path / "cluster.json").read_text())["machines"]
    assert machine.keys() == {"hostname", "devices"}


@pytest.mark.parametrize("output", ["missing/cluster.json", "."])
def test_a_bad_output_fails_before_measuring(ranks, tmp_path, output):
    def attempt():
        with (
            mock.patch("hpcshard.cli.tune.measured_cluster", side_effect=AssertionError),
            pytest.raises(SystemExit) as caught,
        ):
            tune("-o", tmp_path / output)
        return caught.value.code

    assert ranks(2, attempt) == [1, 1]
    assert not list(tmp_path.iterdir())


def test_the_error_is_printed_once(mpiexec, tmp_path):
    job = mpiexec(2, jobs.HPCSHARD, "tune", "-o", tmp_path / "missing/x", check=False)
    assert job.returncode == 1
    assert job.stderr.count("cannot write --output") == 1 and "Traceback" not in job.stderr
