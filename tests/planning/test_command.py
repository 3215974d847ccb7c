"""hpcshard plan."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.cli.main import main
from hpcshard.core.dtypes import DTYPES


@pytest.fixture
def plan(capsys):
    def facts(*words):
        capsys.readouterr()
        assert main(["plan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return facts


@pytest.fixture
def refusal(capsys):
    def message(*words):
        assert main(["plan", *map(str, words)]) == 1
        out, err = capsys.readouterr()
        assert not out
        return err

    return message


@pytest.fixture
def cluster(tmp_path):
    machine = {
        "hostname": "[b]gpu\x1b",
        "devices": [{"type": "GPU", "count": 4, "memory": 16, "sp_gflops": 1e5}],
        "interconnect": {"bandwidth": 100},
        "network": {"bandwidth": 10},
    }
    (tmp_path / "c.json").write_text(json.dumps({"nodes": 3, "machine": machine}))
    return tmp_path / "c.json"


def axes(mesh):
    return mesh["data"], mesh["sharding"], mesh["pipeline"]


def test_it_plans_with_no_mpi_and_states_its_assumptions(plan):
    script = (
        "import sys; sys.modules.update(mpi4py=None, cupy=None, numba=None)\n"
        "from hpcshard.cli.main import main; sys.exit(main('plan --params 7e9 --ranks 64'.split()))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=99
    )
    facts = plan("--params", "7e9", "--ranks", 64)
    assert done.returncode == 0, done.stderr
    assert "Mesh(data={}, sharding={}, pipeline={})".format(*axes(facts["best"])) in done.stdout
    assert re.search(
        "bfloat16.*microbatches.*A100.*node7:0-7.*as few as 3 ranks", done.stdout, re.S
    )
    assert facts["best"] == facts["meshes"][0] and np.prod(axes(facts["best"])) == 64


def test_the_mapping_of_4096_ranks_uses_each_device_once(plan):
    facts = plan("--params", "70B", "--ranks", 4096)
    assert len({(place["hostname"], place["local_id"]) for place in facts["mapping"]}) == 4096
    assert [axes(place)[::-1] for place in facts["mapping"][:2]] == [(0, 0, 0), (0, 1, 0)]
    assert facts["nodes"] == 512


def test_counts_read_as_people_write_them(plan):
    spellings = ["7B", "7b", "7e9", "7_000_000_000", "7,000,000,000", "7000M", " 7.0E+9 ", "7 B"]
    assert {plan("--params", text, "--ranks", 3)["parameters"] for text in spellings} == {7 * 10**9}


@pytest.mark.parametrize("text", ["", "0", "1.5", "7,5B", "1,500B", "nan", "inf", "1e99", "7GB"])
def test_other_counts_are_refused(refusal, text):
    assert "--params must be a whole number" in refusal("--params", text)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks 4", "either --params or a checkpoint"),
        ("--params 1B runs", "either --params or a checkpoint"),
        ("--params 1B --ranks 0", "--ranks must"),
        ("--params 1B --ranks 1e9", "--ranks must"),
        ("--params 1B --ranks 6 --pipeline 4", "no mesh with pipeline=4 has 6 ranks"),
        ("--params 1B --layers 4 --pipeline 5", "need 5 layers"),
        ("--params 9 --schedule interleaved", "need 2 layers"),
        ("--params 7B --ranks 2 --tokens 1e9 --microbatches 1e9", "fits on no mesh"),
        ("--params 3 --layers 4", "more than --params"),
        ("--params 1B --comm-buffer-mb nan", "--comm-buffer-mb must"),
        ("--params 1B --cluster none.json", "cannot read the cluster file none.json"),
        ("--params 1e15", "No allocation of up to"),
        ("none --dtype float32", "--dtype goes with --params"),
        ("none", "none"),
    ],
)
def test_bad_arguments_are_named(refusal, words, message):
    assert message in refusal(*words.split())


def test_a_shortfall_names_an_allocation_that_does(plan, refusal):
    message = refusal("--params", "70B", "--ranks", 8)
    ranks, nodes = map(
        int, re.search(r"GB short.* is (\d+) ranks on (\d+) nodes", message).groups()
    )
    assert plan("--params", "70B", "--ranks", ranks)["nodes"] == nodes
    assert plan("--params", "70B")["ranks"] == ranks
    assert "fits on no mesh" in refusal("--params", "70B", "--ranks", ranks - 1)


def test_a_cluster_file_gives_the_devices(plan, refusal, cluster, capsys):
    assert plan("--params", "1B", "--cluster", cluster)["ranks"] == 12
    assert plan("--params", "1B", "--cluster", cluster, "--ranks", 4)["nodes"] == 1
    message = refusal("--params", "1B", "--cluster", cluster, "--ranks", 17)
    assert "5 short. Add 2 nodes of 4 devices" in message
    assert "can use 14.4 GB" in refusal("--params", "30B", "--cluster", cluster)
    assert main(["plan", "--params", "1B", "--cluster", str(cluster)]) == 0
    assert r"'[b]gpu\x1b0':0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "part", "factor"),
    [
        ("--dtype float32", "weights", 2),
        ("--rule sgd", "optimizer", 2 / 3),
        ("--stage 1", "gradient_sums", 5),
        ("--tokens 1024", "activations", 1 / 2),
        ("--layers 8", "gradients", 2),
        ("--microbatches 4", "activations", 1 / 2),
        ("--schedule gpipe --microbatches 40", "activations", 5),
        ("--recompute", "activations", (8 * 17 + 2) / (2 * 8 * 17)),
    ],
)
def test_options_reach_the_model(plan, words, part, factor):
    usual = ["--params", "1B", "--ranks", 8, "--pipeline", 2]
    before, after = (plan(*usual, *more)["best"]["memory_split"] for more in ([], words.split()))
    assert after[part] / before[part] == pytest.approx(factor, rel=1e-2)


def saved_run(folder, presum=None):
    shapes = {"embed.w": (96, 64), **{f"h.{i}.{k}": (64, 64) for i in range(4) for k in "ab"}}
    params = {name: np.ones(shape, DTYPES["bfloat16"]) for name, shape in shapes.items()}
    mesh, rule = hs.Mesh(presum=presum), hs.SGD(0.1, momentum=0.9)
    opt = hs.ShardedOptimizer(params, rule, mesh, ties={"head.w": "embed.w"}, frozen="h.0.*")
    sampler = hs.Sampler(100, mesh, batch=50, microbatch=8)
    with hs.Run(folder, opt, sampler=sampler) as run:
        for step in run.steps(1):
            for _ in sampler.at(step):
                opt.accumulate(params)
            opt.step()


def test_a_run_folder_gives_the_model_and_its_batch(ranks, plan, tmp_path):
    ranks(2, saved_run, tmp_path)
    facts = plan(tmp_path, "--pipeline", 1)
    size, frozen, tied = 96 * 64 + 8 * 64 * 64, 2 * 64 * 64, 96 * 64
    assert (facts["parameters"], facts["dtype"], facts["layers"]) == (size, "bfloat16", 6)
    assert (facts["ranks"], facts["microbatches"]) == (2, 7)
    memory = facts["best"]["memory_split"]
    assert (memory["weights"], memory["optimizer"]) == (2 * size, 8 * (size - frozen) / 2)
    assert memory["gradient_sums"] == 4 * (size - frozen + tied) / 2
    assert plan(tmp_path, "--ranks", 16, "--pipeline", 2)["best"]["idle_ranks"] == 2


def test_a_run_folder_gives_its_presum(ranks, plan, tmp_path):
    ranks(2, saved_run, tmp_path, 2)
    assert plan(tmp_path)["presum"] == 2
    assert plan(tmp_path, "--presum", 3)["presum"] == 3


def test_presum_is_recommended_across_nodes_and_makes_each_node_a_group(capsys):
    def planned(nodes, *more):
        words = ["--params", "7e9", "--ranks", str(8 * nodes), "--microbatches", "512"]
        assert main(["plan", *words, "--pipeline", "1", "--json", *more]) == 0
        return json.loads(capsys.readouterr().out)

    assert planned(1)["recommended_presum"] is None
    plain, summed = planned(8), planned(8, "--presum", "64")
    assert plain["recommended_presum"] == 64
    assert (summed["best"]["data"], summed["best"]["sharding"]) == (8, 8)
    # A node sends 7/8 of one float32 sum and of the bfloat16 weights.
    assert 8 * summed["best"]["network_bytes"] == pytest.approx(7e9 * 6 * 7 / 8, rel=0.01)
    assert summed["best"]["step_seconds"] < plain["best"]["step_seconds"]
    assert planned(7)["recommended_presum"] == 74  # 73 would leave an eighth part.
    assert planned(7, "--presum", "64")["best"]["idle_ranks"] == 0
