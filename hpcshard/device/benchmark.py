"""Measures a device: its memory, and its speed at matrix products and at copying."""

import contextlib
import importlib
import operator
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcshard.core.dtypes import HostArray
from hpcshard.device.interface import Device

_REPEATS = 3
_SIDES = (512, 1024, 2048, 4096)
_LONG_ENOUGH_SECONDS = 0.005
_COPY_BYTES = 32 << 20


@dataclass(frozen=True)
class Reading:
    """In bytes and seconds."""

    kind: str
    unit: str
    """Ranks of one node that name the same unit share its memory."""
    memory: int
    flops: float
    half_flops: float | None
    memory_bandwidth: float


def measure_device(device: Device) -> Reading:
    bandwidth = 2 * copy_bandwidth(device)  # Each byte is read and written.
    if device.kind == "cpu":
        return Reading("cpu", "host", host_memory(), _flops(np, "f4", device), None, bandwidth)
    cupy = importlib.import_module("cupy")
    runtime = cupy.cuda.runtime
    card, (_, memory) = runtime.deviceGetPCIBusId(runtime.getDevice()), runtime.memGetInfo()
    single, half = (_flops(cupy, dtype, device) for dtype in ("f4", "f2"))
    return Reading("cuda", card, memory, single, half, bandwidth)


def copy_bandwidth(device: Device) -> float:
    """The bytes that it copies in a second."""
    source, target = (filled(device, _COPY_BYTES) for _ in range(2))
    return _COPY_BYTES / least_seconds(lambda: device.assign(target, source), device)


def release_cache(device: Device) -> None:
    """After measuring. CuPy would keep the freed memory, and PyTorch could not have it."""
    if device.kind == "cuda":
        device.synchronize()
        importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()


def filled(device: Device, count: int) -> Any:
    """So many bytes that have been written to. Untouched pages would all be one page of zeros."""
    array = device.empty(count, np.dtype(np.uint8))
    array[...] = 1
    return array


def timings(
    work: Callable[[], object], repeats: int, before: Callable[[], object] = lambda: None
) -> HostArray:
    """The seconds of each call, after one that compiles kernels and makes connections."""
    seconds = np.empty(1 + repeats)
    for repeat in range(seconds.size):
        before()
        began = time.perf_counter()
        work()
        seconds[repeat] = time.perf_counter() - began
    return seconds[1:]


def least_seconds(work: Callable[[], object], device: Device) -> float:
    """Other processes can only slow it down, so the quickest of a few calls counts."""

    def finished() -> None:
        work()
        device.synchronize()

    return float(timings(finished, _REPEATS).min())


def host_memory(root: Path = Path("/")) -> int:
    """The machine's, or less where a control group limits it, as Slurm's --mem does."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max", or no file.
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # Versions 2 and 1.
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(group.lstrip("/"))
                for level in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / level / name


def _flops(xp: Any, dtype: str, device: Device) -> float:
    """The best of growing products, up to the first that is long enough to trust."""
    rates = []
    for side in _SIDES:
        matrix = xp.ones((side, side), dtype)
        seconds = least_seconds(partial(operator.matmul, matrix, matrix), device)
        rates.append(2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return max(rates)
