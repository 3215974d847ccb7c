"""The suite at a tiny size, on real ranks. Its times mean nothing, but its checks hold."""

from dataclasses import replace
from unittest import mock

import pytest

from support import forking, launcher

# Untuned, so that they can share their ranks with the other parts.
CASES = ["mlp-float32-1-untuned", "small-bfloat16-2-untuned"]
# Each job costs time.
WITHOUT = {"training": ["deepspeed", "floor"], "network": ["ddp", "zero"]}
WITHOUT["nodes"] = ["hpcshard", "presum", "ddp", "deepspeed", "hybrid"]


@pytest.fixture(scope="module")
def suite():
    from pool import Pool
    from run import Suite

    with mock.patch("jobs.PYTHON", forking.python(torch=True)), Pool(thrifty=True) as pool:
        yield Suite(pool, tiny=True, cases=CASES, without=[], most_rounds=1)


@pytest.fixture(scope="module")
def results(suite, tmp_path_factory):
    from results import PARTS, Results
    from run import measure

    path = tmp_path_factory.mktemp("bench") / "results.json"
    for name in PARTS:
        if name != "restarts":  # tests/launch does the same, and more.
            measure(replace(suite, without=WITHOUT.get(name, [])), name, Results(path))
    return Results(path)


def test_the_parts_run_and_all_contenders_agree(results):
    from results import PARTS
    from targets import verdicts

    # Namespaces need root, and each MPI wheel is there only once `make` has been asked for it.
    assert [what for _, what in results.problems() if not what.startswith("missing")] == []
    assert set(results.figures) == set(PARTS) - {"restarts"}
    found = verdicts(results.figures)
    assert found["All contenders compute the same update"][1] is True
    assert found["No fast path changes a bit"][1] is True
    assert results.figures["scaling"]["huge"]["wrong"] == 0
    for heats in results.figures["training"].values():
        assert heats["whole"]["DDP + fused AdamW"]["agrees"]
        assert heats["sharded"]["FSDP2"]["agrees"]
    assert found["Muon: a rank's state is within its share plus the largest tensor's"][1] is True


def test_a_step_between_namespaces_crosses_their_link(results):
    from targets import verdicts

    if not results.figures["network"]:
        pytest.skip(results.data["problems"]["network"]["Unlimited"])
    assert verdicts(results.figures)["Between namespaces, a step's bytes cross the link"][1] is True


def test_publishing_rewrites_the_figures_and_nothing_else(results, tmp_path):
    from results import BLOCK
    from run import publish
    from tables import rows_of

    page, before = tmp_path / "benchmarks.md", (launcher.ROOT / "docs/benchmarks.md").read_text()
    page.write_text(before)
    with pytest.raises(SystemExit, match="no full-size figures"):
        publish(results, tmp_path)
    assert page.read_text() == before

    results.data["tiny"] = False
    publish(results, tmp_path, ["muon"])
    old, new = ({m[2]: m[3] for m in BLOCK.finditer(text)} for text in (before, page.read_text()))
    assert {key for key in old if old[key] != new[key]} - {"losses"} == {
        "muon.times",
        "muon.memory",
    }
    kept = [
        [row for row in rows_of(b["losses"].strip()) if "GPT" not in row[0]] for b in (old, new)
    ]
    assert kept[0] == kept[1] != [] and not (tmp_path / "benchmarks.png").exists()

    publish(results, tmp_path)
    assert "| Small tensors, bfloat16, 2," in page.read_text()
    assert BLOCK.sub("", page.read_text()) == BLOCK.sub("", before)
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


def heat_against(suite, case, **changes):
    from contest.cases import Case
    from contest.contenders import contenders_for
    from contest.heats import run_heat

    case = Case.parse(case).tiny()
    contenders = contenders_for(case)
    ddp, other = contenders["ddp"], replace(contenders["hpcshard"], name="other", **changes)
    results = run_heat(suite.pool, case, [ddp, other], rounds=1)
    assert results[ddp.name]["agrees"] and len(results[ddp.name]["seconds"]) == 1
    return results["other"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fault", ["unreduced", "summed"])
def test_a_contender_that_trains_wrongly_is_caught(suite, case, fault):
    assert heat_against(suite, case, system=f"support.faulty_systems:{fault}")["agrees"] is False


def test_a_heat_outlives_a_contender_that_dies_or_is_missing(suite):
    assert "died" in heat_against(suite, CASES[0], system="support.faulty_systems:dying")["problem"]
    assert heat_against(suite, CASES[0], needs="no_such_peer")["problem"].startswith("missing")


def test_the_language_model_has_distilgpt2s_size():
    import torch
    from contest.cases import SHAPES
    from contest.workloads import GPT2

    with torch.device("meta"):
        model = GPT2(**SHAPES["distilgpt2"])
    assert sum(parameter.numel() for parameter in model.parameters()) == 81_912_576
