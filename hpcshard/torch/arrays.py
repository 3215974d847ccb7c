"""Tensors as NumPy or CuPy arrays and back, without copies, and CuPy on torch's stream."""

import contextlib
import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils import dlpack

from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.device.interface import Device

TRAINABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SMALL_FLOATS = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if name.startswith(("bfloat16", "float8_")) and hasattr(torch, name)
}
"""These cross as integers of their size, since NumPy has no such types of its own."""
_TORCH_SMALL_FLOATS = {dtype: torch_dtype for torch_dtype, dtype in _SMALL_FLOATS.items()}
_ARRAY_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}

device_named = functools.cache(torch.device)


def as_array(tensor: Tensor) -> Array:
    """A view with the same strides. DLPack orders CuPy's current stream after torch's."""
    if (small := _SMALL_FLOATS.get(tensor.dtype)) is not None:
        bits = tensor.detach().view(torch.int16 if small.itemsize == 2 else torch.uint8)
        return as_array(bits).view(small)
    if not tensor.is_cuda:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    import cupy

    return cupy.from_dlpack(tensor.detach())


def as_array_on_same_stream(tensor: Tensor) -> Array:
    """`as_array` where CuPy's current stream is torch's, so that DLPack has nothing to order."""
    gpu, dtype = tensor.get_device(), _ARRAY_DTYPES.get(tensor.dtype)
    is_plain = gpu >= 0 and dtype is not None and type(tensor) is Tensor and tensor.is_contiguous()
    if not is_plain or not (address := tensor.data_ptr()):
        return as_array(tensor)
    import cupy

    memory = cupy.cuda.UnownedMemory(address, tensor.nbytes, tensor, gpu)
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def as_tensor(array: Array) -> Tensor:
    """A view, unless the array is read-only or runs backwards, which a tensor cannot."""
    if (small := _TORCH_SMALL_FLOATS.get(array.dtype)) is not None:
        return as_tensor(array.view(np.int16 if small.itemsize == 2 else np.uint8)).view(small)
    if type(array) is np.ndarray and array.flags.carray:
        return torch.from_numpy(array)
    if not array.flags.c_contiguous and min(array.strides) < 0:
        array = array.copy()
    if isinstance(array, np.ndarray | np.generic):
        return torch.from_numpy(np.require(np.asarray(array), requirements="W"))
    return dlpack.from_dlpack(array)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without its wait for all that is queued on the GPU."""
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
        return tensor.to(device)
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # The source may be reused.
    return staged.to(device, non_blocking=True)


def on_current_stream(device: Device) -> contextlib.AbstractContextManager[object]:
    """Queue the device's work where torch queues its own, in whichever thread this runs."""
    if device.kind != "cuda":
        return contextlib.nullcontext()
    import cupy

    gpu = device_named(device.name)
    cupy.cuda.runtime.setDevice(gpu.index)  # CuPy keeps a current stream for each thread and GPU.
    return _cupy_stream(gpu.index, torch.cuda.current_stream(gpu).cuda_stream)


def wait_for_torch(device: Device) -> None:
    """On all of the GPU's streams."""
    torch.cuda.synchronize(device.name)


@functools.cache
def _cupy_stream(gpu: int, handle: int) -> contextlib.AbstractContextManager[object]:
    """Kept for good, since some versions of CuPy destroy a stream along with its wrapper."""
    from cupy.cuda import Stream

    owner = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # Older torch lacks the method.
    stream: contextlib.AbstractContextManager[object] = Stream.from_external(owner)
    return stream
