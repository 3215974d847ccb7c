"""A mock CUDA driver, on which the real CuPy and a real CUDA-aware Open MPI run without a GPU.

- Device memory faults when the host touches it, and ranks share it through CUDA IPC.
- Work on a stream runs only when something waits for it, so a missing wait gives wrong numbers.
- New and freed memory is filled with NaN.
- Kernels are their real CUDA source, compiled for the host. One that cannot be is an error.

`job.environment()` puts ranks on it. The functions here are for code that runs on those ranks.
"""

import contextlib
import ctypes
import functools
from collections import Counter
from dataclasses import dataclass, field

from support.mock_cuda import build

ASSERT, ECC_UNCORRECTABLE = 710, 214
"""Two of the faults that a card can have."""


@dataclass
class Requests:
    """What CuPy or MPI asked of the driver."""

    on_device: int = 0
    """Bytes copied from device memory to device memory, another rank's included."""
    to_host: int = 0
    from_host: int = 0
    copies: int = 0
    read_backs: int = 0
    """Copies to pageable memory."""
    waits: int = 0
    """Calls that block the host until a stream, an event or the GPU is done."""

    @property
    def through_host(self):
        return self.to_host + self.from_host


@dataclass
class Counts:
    cupy: Requests = field(default_factory=Requests)
    mpi: Requests = field(default_factory=Requests)
    launches: Counter = field(default_factory=Counter)
    """By kernel name. Those of CuPy's own kernels start with "cupy_"."""
    peak_bytes: int = 0
    """The most device memory in use beyond that at the start, not counting CuPy's cached blocks."""


@contextlib.contextmanager
def counting():
    """Yields the Counts of what this rank queues in the block, filled in when the block ends."""
    from support.mock_cuda import strict_cupy

    counts, before = Counts(), _totals()
    with strict_cupy.PeakMemory() as peak:
        yield counts
    counts.peak_bytes = peak.most
    for (group, name), value in (_totals() - before).items():
        if group == "launches":
            counts.launches[name] = value
        else:
            setattr(getattr(counts, group), name, value)


def inject_fault(status):
    """Queue a fault in the current stream. Once that gets there, every call fails with `status`.

    As on a card, nothing mends it, so use a job of its own. Queries about the GPUs still answer.
    """
    import cupy

    if earlier := library().mock_inject_fault(status, cupy.cuda.get_current_stream().ptr):
        raise cupy.cuda.runtime.CUDARuntimeError(earlier)


def leave_free(size):
    """Shrink the GPU so that `size` more bytes fit. In a `with`, only until the block ends."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    return _setting("capacity", _variable("in_use").value + size)


def polls_until_done(count):
    """In this block, CuPy's events and streams finish only when polled that often, not 3 times."""
    return _setting("polls_until_done", count)


def queued_on(stream):
    """How many copies, launches, records and waits that CuPy stream has ever been given."""
    return library().mock_queued(ctypes.c_void_p(stream.ptr))


def host_view(array):
    """A NumPy view of a contiguous CuPy array's memory as it is, with nothing waited for."""
    import numpy as np

    assert array.flags.c_contiguous
    memory = (ctypes.c_char * array.nbytes).from_address(library().mock_readable(array.data.ptr))
    memory.owner = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


@functools.cache
def library():
    """The mock libcuda, loaded."""
    mock, address = ctypes.CDLL(build.driver()), ctypes.c_void_p
    mock.mock_counts.restype = ctypes.c_char_p
    mock.mock_variable.restype = ctypes.POINTER(ctypes.c_int64)
    mock.mock_readable.restype, mock.mock_readable.argtypes = ctypes.c_size_t, [address]
    mock.mock_inject_fault.argtypes = [ctypes.c_int, address]
    mock.mock_poison.argtypes = [address, ctypes.c_size_t, address]
    return mock


def _totals():
    rows = map(str.split, library().mock_counts().decode().splitlines())
    return Counter({(group, name): int(value) for group, name, value in rows})


def _variable(name):
    return library().mock_variable(name.encode()).contents


def _setting(name, value):
    variable, undo = _variable(name), contextlib.ExitStack()
    undo.callback(setattr, variable, "value", variable.value)
    variable.value = value
    return undo
