"""Runs of small gradients, which are packed together, and the heap under large ones."""

import ctypes
import os
import platform
import random
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpcshard as hs
from hpcshard.sharding.bucketer import GradBucketer
from hpcshard.torch import malloc
from support import torch_models as tm
from support.pool import Ranks

GLIBC = tuple(map(int, platform.libc_ver()[1].split(".")[:2])) if platform.libc_ver()[1] else ()


class Crumbs(tm.Mlp):
    """Each microbatch uses other crumbs, in another order."""

    def __init__(self):
        super().__init__()
        shapes = [(), (1,), (3, 5), (128,), (2, 65)] * 70
        shapes.insert(40, (5000,))
        self.crumbs = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.crumbs[100].requires_grad_(False)

    def predict(self, x, step, number):
        used = list(self.crumbs)
        if number:
            used = random.Random(step + number).sample(used, 300)
        return self.net(x) + sum(crumb.t().sin().mean() for crumb in used) / 10


def test_small_tensors_give_the_same_bits_together_as_one_by_one(ranks):
    def train(**options):
        model, opt = tm.assert_trains_like_serial(Crumbs, steps=3, clip_norm=0.5, **options)
        digest = opt.digest()
        with mock.patch.object(
            GradBucketer, "put", autospec=True, side_effect=GradBucketer.put
        ) as put:
            model(0, 0).backward()
        opt.step()
        return digest, put.call_count

    ((digest, alone),) = ranks(1, lambda: train(comm_buffer_mb=0.01))
    assert alone == 356
    for count in (2, 3):
        # Two are large, and the first layer's two make too short a run.
        assert ranks(count, train) == [(digest, 4)] * count


def test_small_bfloat16_tensors_too(ranks):
    def train(size):
        model, opt = tm.sharded(Crumbs, dtype=torch.bfloat16, comm_buffer_mb=size)
        return [tm.sharded_step(model, opt, step) for step in range(2)], opt.digest()

    assert ranks(2, train, 1) == ranks(1, train, 0.002) * 2


def test_a_bad_gradient_among_small_ones_is_named(ranks):
    def check():
        model, opt = tm.sharded(Crumbs)
        crumb = model.crumbs[7]

        def sparse():
            return nn.functional.embedding(torch.tensor([1]), crumb, sparse=True).sum()

        def reentrant():
            inner = checkpoint(lambda x: x * crumb, model.crumbs[2], use_reentrant=True)
            return (inner * crumb).sum()

        for loss, message in ((sparse, "is sparse"), (reentrant, "is used both inside")):
            with tm.refused(f"'crumbs.7' {message}"):
                (loss() + model.crumbs[6].sum() + model.crumbs[8].sum()).backward()
                opt.step()

    ranks(2, check)


@pytest.fixture
def fresh_ranks():
    """Their heaps have no holes from other tests, which a gradient would try one by one."""
    job = Ranks(torch=True)
    yield job
    job.finish()


@pytest.mark.skipif(GLIBC < (2, 35), reason="older C libraries map every large block afresh")
def test_a_large_tied_gradient_takes_no_fresh_pages(fresh_ranks):
    def check():
        table = nn.Embedding(40_000, 256)
        opt, faults = hs.torch.shard(table, torch.optim.SGD(table.parameters(), 0.1)), []
        for _ in range(8):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            nn.functional.linear(table(torch.tensor([3])), table.weight).mean().backward()
            faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
            opt.step()
        assert min(faults) < table.weight.nbytes / resource.getpagesize() / 10

    fresh_ranks(1, check)


@pytest.mark.skipif(not GLIBC, reason="it is about glibc's heap")
def test_the_switch_leaves_the_allocator_alone_and_changes_no_bit(ranks):
    def train(value):
        torch.manual_seed(0)
        model, rows = nn.Linear(1024, 1024), torch.ones(2, 1024)
        with (
            mock.patch.dict(os.environ, HPCSHARD_TUNE_MALLOC=value),
            mock.patch.object(malloc, "_libc", wraps=malloc._libc) as libc,
        ):
            opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))
            opt.backward(model(rows).mean())
            opt.step()
            layers, loss = [hs.torch.layer(nn.Linear, 1024, 1024)], hs.torch.loss(nn.MSELoss())
            pipe = hs.Pipeline(layers, loss, opt.mesh, rule=hs.SGD(0.1))
            sampler = hs.Sampler(2, opt.mesh, batch=2, microbatch=2)
            pipe.step(sampler.at(0), lambda _: (rows.numpy(), rows.numpy()))
        return bool(libc.mock_calls), (opt.digest(), pipe.digest())

    (found,) = ranks(1, lambda: [train(value) for value in ("", "1", "0")])
    called, digests = zip(*found, strict=True)
    assert called == (True, True, False) and len(set(digests)) == 1


def test_a_bad_switch_on_one_rank_is_refused_on_all(ranks):
    def check():
        mesh, message = hs.Mesh(), "HPCSHARD_TUNE_MALLOC must be 0 or 1, not 'maybe'"
        layers, loss = [hs.torch.layer(nn.Linear, 2, 2)], hs.torch.loss(nn.MSELoss())
        with mock.patch.dict(os.environ, HPCSHARD_TUNE_MALLOC=["1", "maybe"][mesh.rank]):
            with tm.refused(message):
                tm.sharded(mesh=mesh)
            with tm.refused(message):
                hs.Pipeline(layers, loss, mesh, rule=hs.SGD())

    ranks(2, check)


@pytest.mark.skipif(not GLIBC, reason="it is about glibc's heap")
@pytest.mark.parametrize("freed_blocks", [0, 3000], ids=["as found", "after a hole is freed"])
def test_the_old_weights_do_not_stay_resident(ranks, freed_blocks):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def blocks(count):
        return [torch.ones(25_000) for _ in range(count)]  # Too small to be mapped.

    def check():
        heap = blocks(freed_blocks + 1)
        del heap[:-1]
        tm.sharded(optimizer=lambda m: torch.optim.SGD(m.parameters()), dtype=torch.float32)
        model = nn.ParameterList(blocks(640))
        ctypes.CDLL(None).malloc_trim(0)  # Or free pages that are resident would hide the growth.
        before = resident()
        engine = hs.torch.shard(model, torch.optim.SGD(model.parameters()))._engine
        # The gradient shard is resident at once if it fell in a hole, and else when first written.
        buckets = engine.layout.reduced_buckets
        shard = sum(engine._shard.settled_sums(bucket).nbytes for bucket in buckets)
        weights = sum(p.nbytes for p in model)
        assert shard == pytest.approx(weights, rel=0.01)
        assert resident() - before - shard < weights / 2

    ranks(1, check)
