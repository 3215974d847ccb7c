"""The adapter on the mock GPU, with CPU tensors that pose as CUDA ones.

This covers the calls into the device and their streams, but not DLPack or torch's kernels.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils import dlpack

import hpcshard as hs
from support import mock_cuda
from support import torch_models as tm


@contextlib.contextmanager
def posing_as_cuda(stream):
    import cupy

    def from_dlpack(tensor):
        return cupy.asarray(tensor.numpy())

    def to_tensor(array):
        return torch.from_numpy(mock_cuda.host_view(array))

    def current_stream(device):
        assert device == torch.device("cuda:0")
        return SimpleNamespace(cuda_stream=stream.ptr)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(cupy, "from_dlpack", from_dlpack),
        mock.patch.object(dlpack, "from_dlpack", to_tensor),
        mock.patch.object(torch.cuda, "current_stream", current_stream),
        mock.patch.object(torch.cuda, "synchronize", lambda device: stream.synchronize()),
    ):
        yield


def check():
    import cupy

    mesh, stream = hs.Mesh(), cupy.cuda.Stream(non_blocking=True)
    for dtype, options in ((torch.float32, {}), (torch.bfloat16, {"offload": True})):
        reference, on_cpu = tm.sharded(dtype=dtype, mesh=mesh, clip_norm=0.5)
        expected = [tm.sharded_step(reference, on_cpu, step) for step in range(3)]
        with posing_as_cuda(stream), ThreadPoolExecutor(1) as autograd_thread:
            model, opt = tm.sharded(dtype=dtype, mesh=mesh, clip_norm=0.5, **options)
            assert opt._engine.device.kind == "cuda"
            queued_elsewhere = mock_cuda.queued_on(cupy.cuda.Stream.null)
            for step in range(3):
                for number in tm.mine(opt):
                    loss, weight = model(step, number), tm.MICROBATCH_SIZES[number]
                    autograd_thread.submit(opt.backward, loss, weight=weight).result()
                assert opt.step() == expected[step]
                stream.synchronize()  # Stands for torch's next kernel, which queues behind it.
            assert mock_cuda.queued_on(cupy.cuda.Stream.null) - queued_elsewhere < 10
            assert opt.digest() == on_cpu.digest()
        tm.assert_close(model, reference, 0)


def test_the_cuda_path_gives_the_cpus_bits_on_torchs_stream(ranks):
    ranks(2, check)


def test_saves_and_loads_wait_for_torchs_streams(ranks, tmp_path):
    def check():
        import cupy

        stream, ones = cupy.cuda.Stream(non_blocking=True), np.ones(67)
        with posing_as_cuda(stream):
            _, opt = tm.sharded()
            bias = opt._engine.params["net.0.bias"]

            def queue_edit(values):
                on_gpu = cupy.asarray(values)
                cupy.cuda.get_current_stream().synchronize()
                with stream:
                    bias[...] = on_gpu

            queue_edit(ones)
            hs.save(tmp_path / "saved", opt)
            assert (hs.read_weights(tmp_path / "saved")["net.0.bias"] == ones).all()
            for load in (hs.load, hs.load_weights):
                queue_edit(2 * ones)
                load(tmp_path / "saved", opt)
                stream.synchronize()
                assert (bias.get() == ones).all()

    ranks(1, check)
