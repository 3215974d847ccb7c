"""docs/planning.md shows what the model gives."""

import re
from dataclasses import replace

from hpcshard.cli.main import main
from hpcshard.core.grid import Grid
from hpcshard.planning.cluster import REFERENCE_NODE, repeated
from hpcshard.planning.cluster_file import cluster_json, parse_cluster
from hpcshard.planning.workload import Workload, transformer
from support.launcher import ROOT
from support.plans import plan_for

PAGE = (ROOT / "docs/planning.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def scale_row(ranks):
    job, cluster = Workload(transformer(7 * 10**9), ranks), repeated(REFERENCE_NODE, ranks // 8)
    native, flat = replace(job, reduction="native"), Grid(1, ranks, 1)
    columns = [
        (job, flat),
        (replace(job, bucket_bytes=1024 << 20), flat),
        (native, flat),
        (native, Grid(ranks // 8, 8, 1)),
    ]
    times = [plan_for(one, cluster, grid).time for one, grid in columns]
    assert f"computes for {1e3 * times[0].compute:.0f} ms" in PAGE
    cells = [ranks, *(1e3 * time.reduce for time in times)]
    return "| " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |"


def test_the_scale_table():
    rows = re.findall(r"^\| \d.*", PAGE.partition("## Scale")[2], re.M)
    assert rows == [scale_row(2**power) for power in range(3, 13)]


def test_the_example_s_output(capsys):
    assert main(blocks("sh")[0].split()[1:]) == 0
    shown = [line for line in blocks("text")[0].splitlines() if line != "..."]
    printed = iter(capsys.readouterr().out.splitlines())
    assert [line for line in shown if line not in printed] == []


def test_the_cluster_files_read():
    short, full = (parse_cluster(text.encode()) for text in blocks("json"))
    assert cluster_json(short) == cluster_json(repeated(REFERENCE_NODE, 8))
    assert len(full.devices) == 5 and len(full.links) == 1
