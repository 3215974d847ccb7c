"""Helpers for ranks that run PyTorch on a real GPU."""

import contextlib
import os
import warnings

import torch

import hpcshard as hs
import hpcshard.torch

DEVICE = "cuda"


def exact_mesh(**axes):
    """A mesh on the GPU, with torch's kernels deterministic and in full float32."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.allow_tf32 = False
    return hs.Mesh(device=DEVICE, **axes)


def delay():
    """Hold up torch's current stream for some milliseconds, so that a missing wait shows."""
    torch.cuda._sleep(5_000_000)


class Late(torch.autograd.Function):
    """The identity, whose result and gradient are ready long after the host has gone on."""

    @staticmethod
    def forward(_, x):
        delay()
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        delay()
        return gradient.clone()


@contextlib.contextmanager
def on_side_stream():
    """Only torch hears of it. Neither it nor the default stream waits for the other."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@contextlib.contextmanager
def counting_waits():
    """Gives a list that will have an item for each time that torch made the host wait."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [one for one in caught if "called a synchronizing" in str(one.message)]


def on_host(module):
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
