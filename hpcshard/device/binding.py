"""Finds CuPy, this rank's GPU and the CPUs near it, and explains what is missing."""

import contextlib
import ctypes
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpcshard.core.errors import HpcshardError

_INSUFFICIENT_DRIVER, _NO_DEVICE, NOT_READY = 35, 100, 600  # cudaError_t
_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Binding:
    index: int
    visible: int
    """How many GPUs this rank sees."""
    name: str
    bus_id: str
    """Unlike the index, the same for all ranks of a node that share the GPU."""
    cpus: frozenset[int] = frozenset()
    """The node's CPUs that are nearest to it. Empty if Linux does not say."""


def bind_gpu(local_rank: int) -> Binding:
    """Select a GPU. A node's ranks take the visible ones in turn, and share them if they must."""
    visible = _count_gpus()
    from cupy.cuda import runtime

    index = local_rank % visible
    try:
        bus_ids = [runtime.deviceGetPCIBusId(other) for other in range(visible)]
        near = [_cpus_near(bus_id) for bus_id in bus_ids]
        _bind_cpus(near, index)  # First, so that the context's memory is near as well.
        runtime.setDevice(index)
        runtime.free(0)  # Creates the context, which MPI needs before its first device transfer.
    except runtime.CUDARuntimeError as error:
        raise HpcshardError(
            f"GPU {index} of {visible} cannot be used ({error}). Check with nvidia-smi that it has "
            "free memory, and start one rank for each GPU if they are in exclusive mode"
        ) from None
    name = runtime.getDeviceProperties(index)["name"].decode()
    return Binding(index, visible, name, bus_ids[index], near[index])


def _cpus_near(bus_id: str) -> frozenset[int]:
    try:
        text = (_PCI_DEVICES / bus_id.lower() / "local_cpulist").read_text()  # Such as 0-7,16-23.
    except OSError:
        return frozenset()
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for low, high in runs for cpu in range(int(low), int(high or low) + 1))


def _bind_cpus(near: list[frozenset[int]], index: int) -> None:
    """Keep to those of this rank's CPUs that are near GPU `index`, unless that leaves it too few.

    The ranks of all GPUs in one place share its CPUs. Each must keep an even share of the job's,
    and one for each thread: a BLAS starts no more threads than it has CPUs, and bits would change.
    """
    if not near[index]:
        return
    given, now = _given_cpus(), frozenset(os.sched_getaffinity(0))
    if now not in [given, *(given & cpus for cpus in near)]:  # Someone else has chosen.
        return
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    least = max(len(given) // len(near), int(asked) if asked.isdecimal() else 0, 1)
    cpus = given & near[index]
    if len(cpus) < least * near.count(near[index]):
        cpus = given
    if cpus != now:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It may have ended.
                os.sched_setaffinity(int(thread.name), cpus)


@functools.cache
def _given_cpus() -> frozenset[int]:
    """Those from before any binding, since a rank may take another GPU once MPI has started."""
    return frozenset(os.sched_getaffinity(0))


def current_gpu() -> int | None:
    """The GPU on which this thread has a context, whichever library made it. Starts nothing."""
    driver, index = _loaded_driver(), ctypes.c_int()
    return index.value if driver and driver.cuCtxGetDevice(ctypes.byref(index)) == 0 else None


def gpu_fault() -> str | None:
    """The name of the error that has left this thread's GPU unusable, if one has."""
    driver, context, name = _loaded_driver(), ctypes.c_void_p(), ctypes.c_char_p()
    if not driver or driver.cuCtxGetCurrent(ctypes.byref(context)) != 0 or not context:
        return None
    status = driver.cuStreamQuery(None)
    if status in (0, NOT_READY):
        return None
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {status}"


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _count_gpus() -> int:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise HpcshardError(
            'device "cuda" needs CuPy, which could not be imported. Run `pip install cupy-cuda12x` '
            "or `pip install cupy-cuda13x`, for the CUDA version that nvidia-smi shows. "
            f"Python said: {error}"
        ) from None
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            trouble = _driver_trouble(error.status, runtime.driverGetVersion(), str(error))
            raise HpcshardError(trouble) from None
        count = 0
    if count == 0:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise HpcshardError(
            'device "cuda" needs a GPU, but none is visible (CUDA_VISIBLE_DEVICES is '
            f"{'not set' if mask is None else repr(mask)}). Ask the scheduler for GPUs, for "
            'example with --gpus-per-node, or use device "cpu"'
        )
    return count


def _driver_trouble(status: int, driver_version: int, message: str) -> str:
    if driver_version == 0:
        return (
            'device "cuda" needs an NVIDIA driver, but this machine has none. Run on a GPU node '
            '(start a container with --nv or --gpus), or use device "cpu"'
        )
    if status == _INSUFFICIENT_DRIVER:
        major, minor = divmod(driver_version // 10, 100)
        return (
            f"the NVIDIA driver supports CUDA {major}.{minor}, which is too old for the installed "
            f"CuPy. Install the CuPy for CUDA {major} instead, or update the driver"
        )
    return f"CUDA could not start ({message}). Check this node with nvidia-smi, or exclude it"
