"""Verdicts and tables follow from the figures, and hide neither a miss nor a loss."""

import pytest

FASTEST = "MLP: 1.60 \N{MULTIPLICATION SIGN} as fast as the fastest peer"


def figures_with(**ddp):
    def result(seconds, peak_bytes):
        return {
            "seconds": [seconds] * 3,
            "peak_bytes": peak_bytes,
            "parameters": 10,
            "agrees": True,
        }

    whole = {"hpcshard": result(1, 100), "ZeroRedundancyOptimizer": result(3, 140)}
    whole["DDP + fused AdamW"] = ddp if "problem" in ddp else result(2, 180) | ddp
    # The machine was ten times as slow in this heat, which must not change a ratio.
    sharded = {"hpcshard": result(10, 100), "FSDP2": result(25, 220)}
    sharded["DeepSpeed ZeRO-2"] = result(40, 170)
    return {"training": {"mlp-float32-1": {"whole": whole, "sharded": sharded}}}


@pytest.mark.parametrize(
    ("ddp", "target", "is_met"),
    [
        ({}, FASTEST, True),
        ({"seconds": [1.5, 1.59, 9]}, FASTEST, False),
        ({"problem": "failed: a rank died"}, FASTEST, None),
        ({}, "MLP: 2.80 \N{MULTIPLICATION SIGN} as fast as FSDP2", False),
        ({}, "MLP: the lowest peak memory", True),
        ({"peak_bytes": 99}, "MLP: the lowest peak memory", False),
        ({"agrees": False}, "All contenders compute the same update", False),
        ({"problem": "failed: a rank died"}, "All contenders compute the same update", None),
        ({}, "distilgpt2: faster than every peer", None),
    ],
)
def test_verdicts(ddp, target, is_met):
    from targets import verdicts

    assert verdicts(figures_with(**ddp))[target][1] is is_met


def test_a_lost_case_is_listed():
    from losses import as_table

    assert as_table(figures_with()) == "None."
    assert "80.0% of hpcshard's time" in as_table(figures_with(seconds=[0.8]))


def test_wrong_weights_are_a_failure(tmp_path):
    from results import Results

    results = Results(tmp_path / "results.json")
    results.figures.update(figures_with(agrees=False))
    assert "failed: the weights are wrong" in results.blocks()["losses"]
    assert "WRONG WEIGHTS" in results.blocks()["training.whole"]
