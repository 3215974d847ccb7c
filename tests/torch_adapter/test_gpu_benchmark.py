"""benchmarks/gpu_step.py, with a tiny model on the CPU."""

import importlib
import sys
from unittest import mock

import pytest
import torch

import hpcshard as hs
from support.launcher import ROOT

SHAPE = {"width": 16, "hidden": 24, "heads": 4, "key_heads": 2, "vocabulary": 11, "length": 12}


def benchmark():
    with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        return importlib.import_module("gpu_step")


def compare(gib):
    module = benchmark()
    streams = dict.fromkeys(module.STREAMS, lambda: None)
    memory = {"synchronize": lambda: None, "mem_get_info": lambda: (0, gib << 30)}
    with (
        mock.patch.multiple(module, DEVICE="cpu", WARMUPS=1, STREAMS=streams),
        mock.patch.object(module, "free_memory"),
        mock.patch.multiple(torch.cuda, **memory),
    ):
        return module.compare(hs.Mesh(device="cpu"), module.Shape(layers=3, **SHAPE), repeats=1)


@pytest.mark.parametrize(
    ("count", "gib", "layers", "rival", "figure"),
    [(1, 18, 3, "fused AdamW", "host_ms"), (2, 18, 2, "DDP (gloo)", "overlap")],
)
def test_it_reports_each_contender_on_a_model_that_fits(ranks, count, gib, layers, rival, figure):
    found, *others = ranks(count, compare, gib)
    assert all(other == found for other in others)
    assert (found["layers"], found["pytorch"]["name"]) == (layers, rival)
    assert found["pytorch"].keys() == {"name", "float32_state_ms", "bfloat16_state_ms"}
    for stream in ("default", "side"):
        assert {"step_ms", "reduce_ms", figure} <= found[f"hpcshard_{stream}_stream"].keys()


def test_its_model_has_a_billion_parameters(ranks):
    def count():
        module = benchmark()
        with torch.device("meta"):
            return sum(weight.numel() for weight in module.Llama(module.Shape()).parameters())

    assert ranks(1, count) == [1_100_048_384]
