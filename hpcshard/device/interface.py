"""What the optimizer needs of a device. Every implementation gives the same bits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from hpcshard.core.dtypes import Array, HostArray

ALIGNMENT = 256
"""Every allocation starts on a multiple of this many bytes."""

BLOCK = 128
"""Elements in a norm block. Tensors and slices start on block edges."""

WHOLE = slice(None)

Formula = Literal["adam", "amsgrad", "sgd", "load", "store"]
"""The last two serve rules that run elsewhere: they copy the weights, at full precision, into the
sums and back."""
T = TypeVar("T")


class Column(IntEnum):
    """The coefficients in a row of the update table. A formula ignores those it has no use for."""

    SCALE = 0  # Takes a gradient sum to the clipped, unscaled mean.
    L2_DECAY = 1
    STEP_SIZE = 2
    FIRST_RATE = 3  # Adam: 1 - beta1. SGD: 1 - dampening.
    MOMENTUM = 4  # Adam: beta2.
    SECOND_RATE = 5  # 1 - beta2.
    SECOND_CORRECTION = 6  # 1 / sqrt(1 - beta2 ** updates).
    EPS = 7
    SHRINK = 8  # 1 - lr * decoupled weight decay.
    NESTEROV = 9
    IS_FIRST_UPDATE = 10


@dataclass(frozen=True)
class Operands:
    """One rank's slice of one bucket: flat arrays of one length, a multiple of BLOCK."""

    weights: Array
    master: Array | None
    """Present for half precision. Otherwise the weights are their own master."""
    sums: Array
    moments: tuple[Array, ...]
    block_tensors: Array
    """int32: for each block, the index into `rows` of the tensor that it belongs to."""


class Transfer(Protocol):
    """Lends flat arrays to code that knows nothing of streams: MPI, or the CPU kernels.

    Expose arrays right after making it: it comes after all work that was queued by then.
    """

    def expose(self, array: Array, valid: slice | None = WHOLE) -> Array:
        """The array or a stand-by of its size, whose `valid` part has its values once ready."""

    def is_ready(self) -> bool:
        """Whether the exposed arrays may now be read and written. Raises after a device fault."""

    def wait(self) -> None:
        """Block until ready."""

    def take_back(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Let later work find in each array what was written to its exposed form."""


class InPlace:
    """Implements Transfer for host arrays, which are always ready and written where they lie."""

    def expose(self, array: HostArray, valid: slice | None = WHOLE) -> HostArray:
        return array

    def is_ready(self) -> bool:
        return True

    def wait(self) -> None:
        """Nothing is queued."""

    def take_back(self, pairs: Sequence[tuple[HostArray, HostArray]]) -> None:
        """Nothing was copied."""


class Device(Protocol):
    """Arrays are flat and contiguous unless a method says otherwise."""

    kind: str

    name: str
    """For messages, such as 'cuda:1'."""

    asynchronous: bool
    """Whether methods only queue their work, in order, on the caller's current stream."""

    message_bytes: int
    """The size of one message at which a transfer runs at nearly full speed."""

    def describe(self) -> str:
        """The kind of hardware, as far as it can change the bits of a user's gradients."""

    def holds(self, value: object) -> bool:
        """Whether `value` is an array that lives on this device."""

    def host(self) -> "Device":
        """The CPU, where offloaded state lives. A CPU device returns itself."""

    def load_kernels(self, dtype: str) -> None:
        """Do now what the first use on parameters of `dtype` would do: compile, or read a cache."""

    def bind_thread(self) -> None:
        """Make this the calling thread's device, as MPI needs."""

    def follow_stream(self) -> None:
        """Order later work after what the caller has queued, even if it then changes streams."""

    def synchronize(self) -> None:
        """Wait for the work queued so far, but not for the rest of the device."""

    def transfer(self, *, staged: bool) -> Transfer:
        """A `staged` transfer exposes host memory, and any other the arrays themselves."""

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array: ...

    def zeros(self, count: int, dtype: np.dtype[Any]) -> Array: ...

    def flattened(self, array: Array, *, copy: bool) -> Array:
        """The elements of any array in C order. Without `copy`, a view where that is possible."""

    def new_base(self, array: Array) -> Array:
        """An array on the same memory, which every view that is made from it keeps alive."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy from an array of the same shape and any strides, on this device or the host."""

    def upload(self, array: HostArray) -> Array: ...

    def download(self, array: Array, out: HostArray | None = None) -> HostArray:
        """The values on the host, complete on return. Without `out`, possibly a view."""

    def download_together(self, arrays: Sequence[Array]) -> list[HostArray]:
        """Small arrays or scalars, flattened, at the cost of one download."""

    def fill_absent(self, array: Array) -> None:
        """Fill with -0.0, the one term that leaves the bits of every sum as they are."""

    def fill_nan(self, array: Array) -> None:
        """Set every bit, which is a NaN in every float type."""

    def pack(
        self,
        buffer: Array,
        pieces: Sequence[tuple[int, Array]],
        gaps: Sequence[tuple[int, int]] = (),
        *,
        streaming: bool = False,
    ) -> None:
        """Copy arrays of any shape and strides into `buffer`, each at its offset.

        The rest of each one's last block is filled as absent, and so is each gap (start, stop).
        `streaming` says that this core will not read most of the buffer soon, so that the copy may
        go past its cache.
        """

    def ordered_sum(
        self,
        out: Array,
        terms: Sequence[Array],
        weights: Sequence[float],
        *,
        fresh: bool,
        bins: Array | None = None,
        spans: Sequence[slice] | None = None,
    ) -> None:
        """`out += weight * widen(term)` for each term in turn, rounding after every operation.

        With `fresh`, the first product replaces what `out` held. Terms may stop short of `out`.
        With `bins`, this also does `add_squares(bins, out)`. With `spans`, the i-th term is
        `terms[i][spans[i]]`, of which a GPU need make no view.
        """

    def add_squares(self, bins: Array, values: Array) -> None:
        """Add each block's sum of squares to the exact sum in `bins` (see core.exact).

        A block is squared in float64, then folded in half until one element is left.
        """

    def checksum(self, array: Array) -> int:
        """64 bits of a flat array of any dtype, which only devices of one kind agree on."""

    def update(self, formula: Formula, operands: Operands, rows: Array, table: Array) -> None:
        """Scale, clip, update and cast in one pass.

        `rows` (int32) gives each tensor's row of `table` (float64, see Column), or -1 to leave the
        tensor alone. Coefficients are rounded to the type of the sums before use.
        """


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been made, so that its copies and kernels are under way."""
    waiting: list[T] = []
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
