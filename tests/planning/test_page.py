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


def ring_pass(local_hops, remote_hops, size=14e9):
    """The seconds of a ring's reduce-scatter or allgather, in calls of 256 MiB."""
    hops = local_hops + remote_hops
    latency = size / (256 << 20) * (local_hops * 3.4e-6 + remote_hops * 9.6e-6)
    return latency + size * hops / (hops + 1) / (200e9 if remote_hops else 300e9)


def scale_row(ranks):
    nodes = ranks // 8
    job, cluster = Workload(transformer(7 * 10**9), 8 * ranks), repeated(REFERENCE_NODE, nodes)
    jobs = job, replace(job, presum=64)
    times = [plan_for(one, cluster, Grid(nodes, 8, 1)).time for one in jobs]
    assert f"computes for {1e3 * times[0].compute:,.0f} ms" in PAGE
    ring = 2 * ring_pass(ranks - nodes, nodes - 1)
    hybrid = (8 + 1) * ring_pass(7, 0) + 2 * ring_pass(0, nodes - 1)
    seconds = [*(time.reduce + time.gather for time in times), ring, hybrid]
    return "| " + " | ".join(f"{cell:,.0f}" for cell in [ranks, *(1e3 * s for s in seconds)]) + " |"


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
