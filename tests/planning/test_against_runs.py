"""Predicted bytes and memory, against those of real ranks."""

import ctypes
import gc
import re
from pathlib import Path

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES
from hpcshard.core.grid import Grid
from hpcshard.planning.memory import memory_of
from hpcshard.planning.stages import stages_of
from hpcshard.planning.step_cost import sent_by
from hpcshard.planning.workload import LayerCost, Workload
from hpcshard.sharding.layout import Tensor

MESHES = [(1, 1, 1), (1, 2, 1), (3, 1, 1), (1, 1, 3), (2, 2, 1), (1, 2, 2), (1, 1, 4)]
OPTIONS = [
    {"stage": 1},
    {"reduction": "native"},
    {"stage": 1, "reduction": "native"},
    {"schedule": "gpipe"},
    {"schedule": "zero-bubble"},
    {"schedule": "interleaved", "chunks": 2},
    {"recompute": True},
]
CASES = [
    *((mesh, dtype, {}) for mesh in MESHES for dtype in ("float32", "bfloat16")),
    *(((2, 2, 1), "float16", options) for options in OPTIONS[:3]),
    *(((1, 2, 2), "bfloat16", options) for options in OPTIONS[3:]),
    *((mesh, "bfloat16", {"presum": 2}) for mesh in [(3, 1, 1), (1, 2, 1), (2, 1, 2)]),
    *(((2, 2, 1), "bfloat16", {"presum": presum}) for presum in (1, 3, 9)),
    *(((2, 2, 1), "float32", {"presum": 3} | options) for options in OPTIONS[1:2]),
]
LAYERS, WIDTH = 8, 1000
M_MMAP_THRESHOLD = -3


def short(value):
    if isinstance(value, dict):
        return "-".join(f"{k}={v}" for k, v in value.items() if k not in TIED_AND_FROZEN)
    return str(value)


class Block:
    """Takes the memory and sends the bytes of a layer, with none of its arithmetic."""

    def __init__(self, shapes, dtype, saved):
        self.params = {name: filled(shape, dtype) for name, shape in shapes.items()}
        self.saved = saved

    def forward(self, x, context):
        return x.copy(), np.ones(self.saved, np.uint8)

    def backward(self, saved, dy):
        return dy.copy(), self.gradients(saved)

    def gradients(self, saved):
        for name, weight in self.params.items():
            yield name, filled(weight.shape, weight.dtype)


def filled(shape, dtype):
    return np.full(shape, np.dtype(dtype).type(0.5))


def job_of(shapes, dtype, saved, microbatches, options):
    options = {"zero_stage" if key == "stage" else key: value for key, value in options.items()}
    if megabytes := options.pop("comm_buffer_mb", None):
        options["bucket_bytes"] = int(megabytes * 2**20)
    layers = (
        LayerCost(
            tuple(Tensor(f"{number}.{name}", shape, dtype) for name, shape in shapes.items()),
            flops=1.0,
            saved=saved,
            output=WIDTH * DTYPES[dtype].itemsize,
        )
        for number in range(LAYERS)
    )
    return Workload(tuple(layers), microbatches, **options)


def trainer(mesh, shapes, dtype, saved, microbatches, options):
    """A function that takes one step."""
    options = {key: value for key, value in options.items() if key != "presum"}
    pipe = hs.Pipeline(
        [lambda _: Block(shapes, DTYPES[dtype], saved)] * LAYERS,
        lambda y, _, scale: (0.0, y.copy()),
        mesh,
        rule=hs.AdamW(),
        **options,
    )
    sampler = hs.Sampler(100, mesh, batch=microbatches, microbatch=1)
    return lambda: pipe.step(sampler.at(0), lambda _: (filled(WIDTH, DTYPES[dtype]), None))


def counted_step(axes, *model):
    """The bytes and messages that this rank hands to MPI for each rank, in its second step."""
    from mpi4py import MPI

    sent = np.zeros((2, MPI.COMM_WORLD.size), int)

    class Counting(MPI.Intracomm):
        def Dup(self):
            return Counting(super().Dup())

        def Split(self, *arguments):
            return Counting(super().Split(*arguments))

        def count(self, peers, size):
            for rank in self.group.Translate_ranks(peers, MPI.COMM_WORLD.group):
                if size and rank != MPI.COMM_WORLD.rank:
                    sent[:, rank] += size, 1

        def Isend(self, message, peer, tag=0):
            _, (size, _), _ = message
            self.count([peer], size)
            return super().Isend(message, peer, tag)

        def Reduce_scatter_block(self, terms, total, op):
            self.count(range(self.size), total.nbytes)
            return super().Reduce_scatter_block(terms, total, op)

    step = trainer(
        hs.Mesh(**axes, presum=model[-1].get("presum"), comm=Counting(MPI.COMM_WORLD)), *model
    )
    step()  # In the first, stages also agree on the shapes of their messages.
    sent[:] = 0
    step()
    return sent.tolist()


ODD_SHAPES = {"w": (331, 67), "bias": (67,), "gain": (), "v": (4099,)}
TIED_AND_FROZEN = {"ties": {"7.w": "0.w", "1.w": "0.w"}, "frozen": ("3.*",), "comm_buffer_mb": 0.02}


@pytest.mark.parametrize(
    ("mesh", "dtype", "options", "microbatches"),
    [
        *((mesh, dtype, TIED_AND_FROZEN | options, 5) for mesh, dtype, options in CASES),
        ((2, 2, 1), "float64", {}, 3),
        ((2, 2, 1), "float32", {"stage": 1}, 3),
        ((2, 1, 2), "float32", {"costs": [9, 1, 1, 1, 1, 1, 1, 1]}, 1),
    ],
    ids=short,
)
def test_predicted_bytes_and_messages_equal_counted_ones(ranks, mesh, dtype, options, microbatches):
    grid, model = Grid(*mesh), (ODD_SHAPES, dtype, 0, microbatches, options)
    counted = ranks(grid.size, counted_step, vars(grid), *model)
    job = job_of(*model)
    stages = stages_of(job, grid, "cpu")
    assert [sent_by(job, grid, stages, rank).tolist() for rank in range(grid.size)] == counted
    assert np.any(counted) == (grid.size > 1)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(axes, shapes, *model):
    """By how much the kernel saw this process grow, from before the model was built."""
    mesh, libc = hs.Mesh(**axes, presum=model[-1].get("presum")), ctypes.CDLL(None)
    trainer(mesh, {"w": (400_000,)}, *model)()  # Loads the kernels, and warms MPI's buffers.
    gc.collect()
    # glibc keeps freed blocks of up to 32 MiB for later, which would be much of so small a model.
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 18)
    libc.malloc_trim(0)
    # It would still fill the holes that earlier tests have left in the heap.
    libc.sbrk.restype, plugs = ctypes.c_void_p, []
    while (plug := np.empty(1 << 18, np.uint8)).ctypes.data < libc.sbrk(ctypes.c_ssize_t(0)):
        plugs.append(plug)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step = trainer(mesh, shapes, *model)
    step()
    step()
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    return resident("VmHWM") - before


@pytest.mark.parametrize(
    ("mesh", "dtype", "options"),
    [
        ((1, 1, 1), "float32", {}),
        ((1, 2, 1), "bfloat16", {}),
        ((2, 1, 1), "bfloat16", {"stage": 1, "reduction": "native"}),
        ((1, 1, 3), "float32", {}),
        ((2, 2, 1), "float32", {}),  # Here the peak is at start-up.
        ((1, 2, 2), "bfloat16", {}),
        ((2, 1, 1), "bfloat16", {"presum": 2}),
        ((2, 2, 1), "bfloat16", {"presum": 2}),
        *(((1, 1, 2), "bfloat16", options) for options in OPTIONS[3:]),
    ],
    ids=short,
)
def test_predicted_memory_is_within_a_tenth_of_measured(ranks, mesh, dtype, options):
    grid = Grid(*mesh)
    model = ({"w": (1500, 2000), "bias": (2000,)}, dtype, 2_000_000, 4, options)
    measured = ranks(grid.size, peak_memory, vars(grid), *model)
    job = job_of(*model)
    stages = stages_of(job, grid, "cpu")
    predicted = [memory.total for memory in memory_of(job, stages, grid, "cpu")]
    print("predicted over measured:", np.repeat(predicted, grid.replicas) / measured)
    assert np.repeat(predicted, grid.replicas) == pytest.approx(np.array(measured), rel=0.1)
