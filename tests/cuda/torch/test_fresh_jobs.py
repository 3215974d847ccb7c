"""What depends on a process's first use of CUDA or MPI, and so needs a job of its own."""

import textwrap

import pytest

IMPORTS = """
import os
import numpy as np, torch
from torch import nn
import hpcshard as hs
from hpcshard.torch import Loader, layer, loss, seeded, shard
"""


@pytest.fixture
def job(mpiexec):
    def run(count, code, first=""):
        return mpiexec(count, "-c", "\n".join([first, IMPORTS, textwrap.dedent(code)]))

    return run


@pytest.mark.parametrize("device", ["cuda", None])
def test_a_layer_that_starts_cuda_is_seeded_like_any_other(job, device):
    code = f"""
        mesh = hs.Mesh(pipeline=2, device={device!r})
        assert not torch.cuda.is_initialized()
        layers, error = [layer(nn.Linear, 4, 4, device="cuda")] * 4, loss(nn.MSELoss())
        first, second = (hs.Pipeline(layers, error, mesh, rule=hs.SGD()) for _ in range(2))
        assert first.digest() == second.digest()
        assert torch.cuda.default_generators[torch.cuda.current_device()].get_offset() == 0
    """
    job(2, code)


@pytest.mark.parametrize("block", ["seeded", "loader"])
def test_the_first_draw_on_the_gpu_is_seeded(job, block):
    code = f"""
        torch.manual_seed(7)
        sampler = hs.Sampler(2, hs.Mesh(device="cuda"), batch=2, microbatch=2)
        assert not torch.cuda.is_initialized()

        def with_seeded():
            with seeded(sampler.at(0)[0]):
                return torch.rand(5, device="cuda")

        def with_loader():
            loader = Loader(torch.arange(2), sampler, num_workers=1)
            return [torch.rand(5, device="cuda") for _ in loader.at(0)][0]

        assert torch.equal(with_{block}(), with_{block}())
        assert torch.cuda.initial_seed() == 7
    """
    job(1, code)


def test_a_run_on_the_cpu_leaves_the_gpu_alone_and_a_late_start_is_warned_of(job):
    code = """
        import cupy
        from hpcshard.device.binding import current_gpu

        mesh, rows = hs.Mesh(), np.ones((2, 4), np.float32)
        sampler, model = hs.Sampler(2, mesh, batch=2, microbatch=2), nn.Linear(4, 4)
        opt = shard(model, torch.optim.SGD(model.parameters()), mesh)
        for x in Loader(rows, sampler).at(0):
            opt.backward(model(x).mean())
        opt.step()
        pipe = hs.Pipeline([layer(nn.Linear, 4, 4)], loss(nn.MSELoss()), mesh, rule=hs.SGD())
        pipe.step(sampler.at(0), lambda _: (rows, rows))
        assert not torch.cuda.is_initialized() and current_gpu() is None
        with seeded(sampler.at(0)[0]):
            torch.rand(5, device="cuda")
    """
    assert job(1, code).stderr.count("CUDA started inside a seeded block") == 1


def test_an_mpi_for_one_thread_is_refused_unless_autograd_keeps_to_that_thread(job):
    code = """
        import pytest

        mesh = hs.Mesh(device="cuda")
        model = nn.Linear(4, 4).cuda()
        opt = torch.optim.SGD(model.parameters())
        with pytest.raises(hs.HpcshardError, match="autograd's own thread.*'funneled'"):
            shard(model, opt, mesh)
        torch.autograd.set_multithreading_enabled(False)
        shard(model, opt, mesh).backward(model(torch.ones(4).cuda()).sum())
        assert opt.step().grad_norm == pytest.approx(20**0.5)
    """
    job(2, code, first="import os; os.environ['MPI4PY_RC_THREAD_LEVEL'] = 'funneled'")


def test_tensors_in_expandable_segments_can_be_sent(job):
    code = """
        def digest(**axes):
            mesh, rows = hs.Mesh(device="cuda", **axes), np.ones((512, 1024), np.float32)
            layers = [layer(nn.Linear, 1024, 1024)] * 2
            pipe = hs.Pipeline(layers, loss(nn.MSELoss()), mesh, rule=hs.SGD(0.1))
            sampler = hs.Sampler(1024, mesh, batch=1024, microbatch=512)
            for step in range(3):
                pipe.step(sampler.at(step), lambda _: (rows, rows))
                torch.cuda.empty_cache()
            return pipe.digest()

        assert digest(pipeline=2) == digest(sharding=2)
    """
    option = "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"
    job(2, code, first=f"import os; {option}")
