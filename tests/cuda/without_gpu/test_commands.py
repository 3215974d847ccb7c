"""The commands for a machine with a GPU: they run as code, and fail on one without."""

import contextlib
import importlib
import io
import subprocess
import sys
from unittest import mock

import pytest

import hpcshard as hs
from support import gpu, launcher

BENCHMARKS = launcher.ROOT / "benchmarks"


def benchmark_named(name):
    with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
        return importlib.import_module(name)


@pytest.mark.parametrize(("count", "part", "lines"), [(1, "update", 5), (2, "offload", 3)])
def test_the_benchmark_runs_on_the_mock(ranks, count, part, lines):
    def run():
        benchmark = benchmark_named("gpu")
        with (
            mock.patch.object(benchmark, "torch_update", return_value=None),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            benchmark.PARTS[part](hs.Mesh(device="cuda"), 4096)
        return printed.getvalue().count("\n")

    assert ranks(count, run)[0] == lines


def test_the_benchmark_of_host_time_steps_as_one_of_many_replicas(ranks):
    def run():
        benchmark = benchmark_named("host_time")
        small = {"MODELS": {"small": (1, 256, 64, 512, 1024)}, "MESHES": [(2, 4)], "STEPS": 1}
        with mock.patch.multiple(benchmark, **small), gpu.using("direct"):
            return benchmark.measure()

    ((seconds, buckets),) = ranks(1, run)[0]
    assert seconds > 0
    assert buckets == 1


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_they_fail_and_say_why(target):
    command = ["make", "-C", launcher.ROOT, target, f"PYTHON={sys.executable}", "ARGS="]
    environment = launcher.environment(CUDA_VISIBLE_DEVICES="")
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert job.returncode != 0
    assert 'device "cuda" needs' in job.stdout + job.stderr
    assert "Traceback" not in job.stderr
