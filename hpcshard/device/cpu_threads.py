"""Spreads a kernel over a rank's cores. Parts end on block edges, so that no bit changes."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hpcshard.device.interface import BLOCK

LEAST_PART = 1 << 18
"""Elements. A smaller part is done before another thread has woken up."""
_FloatMode = ctypes.c_uint64 * 16  # Room for any platform's fenv_t.


@functools.cache
def thread_count() -> int:
    """OMP_NUM_THREADS, as far as there are cores. Without it, those may be other ranks' too."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(int(asked), cores or 1)) if asked.isdecimal() else 1


def parts_of(length: int) -> list[slice]:
    """One for each thread worth waking. The last has no end."""
    count = max(1, min(thread_count(), length // LEAST_PART))
    starts = [length // BLOCK * index // count * BLOCK for index in range(count)]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def side_by_side(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each number below `count`. It must release the GIL.

    All calls run in the caller's floating-point mode. A thread would otherwise keep the one that it
    started with, and `torch.set_flush_denormal` would reach some parts of a slice but not others.
    """
    if count == 1:
        work(0)
        return
    _libm().fegetenv(mode := _FloatMode())

    def work_in_mode(index: int) -> None:
        _libm().fesetenv(mode)
        work(index)

    others = [_workers().submit(work_in_mode, index) for index in range(1, count)]
    try:
        work(0)
    finally:
        for other in others:
            other.result()


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count() - 1, "hpcshard-kernel")


@functools.cache
def _libm() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # Python links it. These calls are too short to release the GIL for.
