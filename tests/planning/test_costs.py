"""The cost model's parts, against the engine's own and against published accounting."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from hpcshard.core.grid import Grid
from hpcshard.device.cpu import CpuDevice
from hpcshard.pipeline.graph import simulate
from hpcshard.pipeline.schedules import LIVE, partition, training_graph
from hpcshard.planning.cluster import REFERENCE_NODE, Cluster, DeviceSpec, Link, Machine, repeated
from hpcshard.planning.memory import USABLE, memory_of, passes_in_flight, smallest_allocation
from hpcshard.planning.plans import best_plan, rank_meshes
from hpcshard.planning.stages import MESSAGE_BYTES, cut, stages_of
from hpcshard.planning.step_cost import bubble_length, sent_by
from hpcshard.planning.workload import Workload, transformer
from support.plans import plan_for

PSI = 7_500_000_000
PADDING = 3e-3  # Each bucket is padded to 128 elements a replica.


def model_states(replicas, dtype="float16", **options):
    """Bytes a parameter: weights, gradient sums, and masters with moments."""
    job = Workload(transformer(PSI, dtype), 64, **options)
    (memory,) = memory_of(
        job, stages_of(job, Grid(1, replicas, 1), "cuda"), Grid(1, replicas, 1), "cuda"
    )
    return np.array([memory.weights, memory.gradient_sums, memory.optimizer]) / PSI


@pytest.mark.parametrize("replicas", [1, 4, 64, 1024])
def test_half_precision_adam_has_the_accounting_of_zero_but_for_float32_sums(replicas):
    zero = np.array([2, 2 / replicas, 12 / replicas])
    wider_sums = np.array([0, 2 / replicas, 0])
    assert model_states(replicas) == pytest.approx(zero + wider_sums, rel=PADDING)
    assert model_states(replicas, "float32").sum() == pytest.approx(4 + 12 / replicas, rel=PADDING)
    assert model_states(replicas, zero_stage=1).sum() == pytest.approx(
        6 + 16 / replicas, rel=PADDING
    )


def test_the_example_of_the_zero_paper():
    assert round((model_states(64).sum() - 2 / 64) * PSI / 1e9, 1) == 16.6
    assert round(model_states(64).sum() * PSI / 1e9, 1) == 16.9


@pytest.mark.parametrize("grid", [Grid(1, 64, 1), Grid(8, 8, 1)])
def test_one_microbatch_a_replica_moves_two_models_as_in_zero(grid):
    job = Workload(transformer(PSI, "float16"), 64)
    sizes, _ = sent_by(job, grid, stages_of(job, Grid(1, 64, 1), "cuda"), 9)
    assert sizes.sum() == pytest.approx(2 * (2 * PSI) * 63 / 64, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "chunks"),
    [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("interleaved", 3)],
)
def test_closed_forms_agree_with_the_simulated_schedules(schedule, chunks):
    for stages, rounds in product((1, 2, 3, 5), (1, 2, 3, 6, 10)):
        job = Workload((), rounds, schedule=schedule, chunks=chunks)
        found = simulate(training_graph(schedule, stages, stages * chunks, rounds))
        simulated = [found.bubble * rounds, *(found.peak_items[s, LIVE] for s in range(stages))]
        live = (passes_in_flight(job, stage, stages, rounds) for stage in range(stages))
        ours = np.array([bubble_length(job, stages, rounds), *live])
        if chunks == 1 or rounds % stages == 0:
            assert ours == pytest.approx(simulated, abs=1e-9)
        else:
            assert (ours > np.array(simulated) - 1e-9).all()
            assert (ours - simulated < stages).all()


def test_layers_are_cut_where_a_pipeline_cuts_them():
    for layers in (*range(1, 14), 37):
        for stages in range(1, layers + 1):
            expected = partition(list(map(str, range(layers))), stages, 1, None, None)
            assert cut(Workload(transformer(999, layers=layers), 1), stages) == expected


def test_the_size_of_a_message_is_the_device_s():
    assert MESSAGE_BYTES["cpu"] == CpuDevice.message_bytes
    cuda = pytest.importorskip("hpcshard.device.cuda")
    assert MESSAGE_BYTES["cuda"] == cuda.CudaDevice.message_bytes


def test_data_and_sharding_differ_only_in_the_path_of_the_gather():
    job, cluster = Workload(transformer(10**9), 32), repeated(REFERENCE_NODE, 4)
    flat, nested = (plan_for(job, cluster, grid) for grid in (Grid(1, 32, 1), Grid(4, 8, 1)))
    assert flat.memory == nested.memory and flat.traffic.bytes == nested.traffic.bytes
    assert replace(flat.time, gather=0) == replace(nested.time, gather=0)
    saved = flat.traffic.network_bytes - nested.traffic.network_bytes
    assert saved == pytest.approx(2e9 * (24 - 3) / 32, rel=1e-2)
    assert best_plan(job, cluster, pipeline=1).grid == nested.grid


def nodes_of(count, each, memory=8e9):
    devices = tuple(DeviceSpec(i, i, "cpu", memory, 1e11) for i in range(each))
    return repeated(Machine("n", devices, Link(5e9, 1e-6), Link(1e9, 3e-5)), count)


@pytest.mark.parametrize(
    ("nodes", "each", "grid"), [(1, 8, Grid(1, 8, 1)), (4, 1, Grid(1, 4, 1)), (3, 2, Grid(3, 2, 1))]
)
def test_a_tie_goes_to_the_plainest_mesh(nodes, each, grid):
    job = Workload(transformer(10**7, "float32", layers=1), 240)
    assert best_plan(job, nodes_of(nodes, each)).grid == grid


def test_replicas_beyond_the_microbatches_save_no_compute():
    job, cluster = Workload(transformer(10**8, layers=8), 4), nodes_of(1, 16)
    flat, busy = (plan_for(job, cluster, Grid(1, replicas, 1)) for replicas in (16, 4))
    assert flat.time.compute == busy.time.compute
    assert plan_for(job, cluster, Grid(1, 3, 1)).time.compute == 2 * busy.time.compute


def test_every_mesh_is_ranked_with_those_that_fit_first():
    plans = rank_meshes(Workload(transformer(2 * 10**9, layers=6), 48), nodes_of(3, 4))
    axes = product(range(1, 13), repeat=3)
    expected = {Grid(d, s, p) for d, s, p in axes if d * s * p == 12 and p <= 6}
    assert {plan.grid for plan in plans} == expected and len(plans) == len(expected)
    seconds = [plan.time.total for plan in plans if plan.fits]
    assert 0 < len(seconds) < len(plans) and all(plan.fits for plan in plans[: len(seconds)])
    assert all(one <= 1.01 * min(seconds[at:]) for at, one in enumerate(seconds))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("parameters", [10**8, 9 * 10**8, 2 * 10**9, 4 * 10**9])
def test_the_smallest_allocation_is_the_first_that_a_scan_finds(parameters, kind):
    job = Workload(transformer(parameters, layers=6, tokens=512), 64)
    cluster = Cluster((Machine("n", (DeviceSpec(0, 0, kind, 8e9, 1e11),)),))

    def fits(replicas, pipeline):
        grid = Grid(1, replicas, pipeline)
        memories = memory_of(job, stages_of(job, grid, kind), grid, kind)
        return all(memory.total <= USABLE * 8e9 for memory in memories)

    scan = ((n, p) for n in range(1, 99) for p in range(1, 7) if n % p == 0 and fits(n // p, p))
    least = smallest_allocation(job, cluster)
    assert (least.ranks, least.pipeline) == next(scan)
