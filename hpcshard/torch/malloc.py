"""Lets each large CPU gradient reuse the memory of the one before it, on huge pages.

Left alone, glibc makes every backward pass fault its gradients' pages in again, for these reasons:

- It maps each block above 32 MiB afresh, as for an embedding's gradient.
- It shrinks the heap as soon as two gradients at its end are free.
- Torch allocates with posix_memalign. glibc serves that by asking for a little more and trimming
  both ends, and parks the trimmings in a per-thread cache, where they cannot merge with their
  neighbours. A freed gradient's place is then a few bytes too small for the next of its size.

Within a node, MPI pins every page that it reads from a peer, so large pages halve a reduction.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, strided

from hpcshard.core.errors import HpcshardError

_SWITCH = "HPCSHARD_TUNE_MALLOC"
_HUGE_PAGE = 2 << 20
_TRIMMING_SIZES = range(24, 121, 16)
_CACHED_OF_EACH_SIZE = 7
_GLIBC_LIMIT = 32 << 20
_INT_MAX = 2**31 - 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_libc = ctypes.CDLL(None)
if _IS_GLIBC:
    _libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    _libc.free.argtypes, _libc.free.restype = [ctypes.c_void_p], None
    _libc.sbrk.argtypes, _libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_void_p
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def tunes_malloc() -> bool:
    """Whether hpcshard may tune the allocator. Raises if the switch has a bad value."""
    if (value := os.environ.get(_SWITCH, "").strip()) not in ("", "0", "1"):
        raise HpcshardError(f"{_SWITCH} must be 0 or 1, not {os.environ[_SWITCH]!r}")
    return _IS_GLIBC and value != "0"


class GradientHeap:
    """Tunes malloc for the large CPU gradients of some parameters."""

    _largest = 0
    """The largest gradient provided for. The whole process shares the limits, so it only rises."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        on_heap = (p for p in parameters if p.is_cpu and p.requires_grad) if tunes_malloc() else ()
        sizes = {id(p): p.nbytes for p in on_heap if p.nbytes >= _HUGE_PAGE}
        self._large, self._arrivals = set(sizes), 0
        self._advised: set[int] = set()
        self._has_huge_pages = _has_huge_pages()
        if sizes:
            self._raise_thresholds(max(sizes.values()) + _HUGE_PAGE)

    def before_send(self, parameter: Tensor, gradient: Tensor) -> None:
        """Keep a large gradient's place reusable, which takes a tenth of a millisecond."""
        if id(parameter) not in self._large:
            return
        self._arrivals += 1
        # The heap may have shrunk and lost its huge pages. Trying again copies them, so do it
        # ever more rarely.
        if self._arrivals.bit_count() == 1:
            self._advised.clear()
        if self._has_huge_pages and gradient.layout == strided:
            self._use_huge_pages(gradient.data_ptr(), gradient.nbytes)
        _merge_trimmings()

    def _use_huge_pages(self, address: int, size: int) -> None:
        """Only advice, so a failure is no error. Before Linux 6.1, the change comes gradually."""
        heap_end = _libc.sbrk(0)
        if address + size > heap_end:  # A mapped block's pages would leave with it.
            return
        end = min(address + size, heap_end - _HUGE_PAGE + 1)
        pages = set(range(address - address % _HUGE_PAGE, end, _HUGE_PAGE)) - self._advised
        self._advised |= pages
        for page in pages:
            _libc.madvise(page, _HUGE_PAGE, _MADV_HUGEPAGE)
            _libc.madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)

    @classmethod
    def _raise_thresholds(cls, size: int) -> None:
        """This ends glibc's own raising of its limits, so go at least as far as that would."""
        is_users_choice = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
            name in os.environ for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
        )
        if is_users_choice or not cls._largest < size <= _INT_MAX:
            return
        if _libc.mallopt(_M_MMAP_THRESHOLD, max(size, _GLIBC_LIMIT)):  # Refused before glibc 2.35.
            # A tied weight has three at once: one for each use, and their sum.
            _libc.mallopt(_M_TRIM_THRESHOLD, min(max(4 * size, 2 * _GLIBC_LIMIT), _INT_MAX))
            cls._largest = size


def return_free_memory() -> None:
    """A model's old weights may lie in the middle of the heap, where they would stay resident."""
    if tunes_malloc():
        _libc.malloc_trim(0)


def _has_huge_pages() -> bool:
    with contextlib.suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def _merge_trimmings() -> None:
    """Take out what the cache holds, fill it with other blocks, and free the former past it."""
    for size in _TRIMMING_SIZES:
        blocks = [_libc.malloc(size) for _ in range(2 * _CACHED_OF_EACH_SIZE)]
        for block in reversed(blocks):
            _libc.free(block)
