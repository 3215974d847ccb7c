"""Torch's cache and CuPy's pool on a full GPU. These fill it, so run nothing beside them."""

import contextlib
import gc

import torch
from torch import nn

import hpcshard as hs
from support import torch_gpu as tg

MIB = 1 << 20
SPARE = 128 * MIB  # For the driver, which loads kernels as they are first used.


@contextlib.contextmanager
def filled_by_torch():
    """Gives a list with the one tensor that takes all the free memory."""
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    filling = [torch.empty(torch.cuda.mem_get_info()[0] - SPARE, dtype=torch.uint8, device="cuda")]
    try:
        yield filling
    finally:
        filling.clear()
        torch.cuda.empty_cache()


def wide_model():
    """One bucket holds its 256 MiB of weights."""
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(64))).cuda()


def test_the_first_backward_pass_needs_no_memory_for_buckets(ranks):
    def check():
        mesh, model, x = tg.exact_mesh(), wide_model(), torch.ones(2, 1024, device="cuda")
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters()), mesh, comm_buffer_mb=256)
        # This leaves the room for activations and gradients in torch's cache.
        torch.autograd.grad(model(x).sum(), [*model.parameters()])
        with filled_by_torch():
            opt.backward(model(x).sum())
            return opt.step().step

    assert ranks(1, check) == [1]


def test_memory_in_torchs_cache_is_taken_when_there_is_no_other(ranks):
    def check():
        mesh, model = tg.exact_mesh(), wide_model()
        with filled_by_torch() as filling:
            filling.clear()
            assert torch.cuda.mem_get_info()[0] < 256 * MIB
            opt = hs.torch.shard(model, torch.optim.AdamW(model.parameters()), mesh)
            opt.backward(model(torch.ones(2, 1024, device="cuda")).sum())
            return opt.step().step

    assert ranks(1, check) == [1]
