"""Takes back what a block does to containers and arrays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hpcshard.core.values import is_tensor

Undo = Callable[[], contextlib.AbstractContextManager[object]]
"""Makes a block after which some state is as it was before."""


@contextlib.contextmanager
def unchanged(value: object) -> Iterator[None]:
    """A block after which nested dicts, lists, arrays and tensors hold what they did before.

    They are restored in place, since the script may refer to any of them.
    """
    with contextlib.ExitStack() as stack:
        pending: list[Any] = [value]
        seen: set[int] = set()
        for item in pending:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, dict):
                stack.callback(item.update, dict(item))
                stack.callback(item.clear)
                pending += item.values()
            elif isinstance(item, list | tuple):
                if isinstance(item, list):
                    stack.callback(item.__setitem__, slice(None), item[:])
                pending += item
            elif is_tensor(item):
                if not item.is_inference():
                    stack.callback(_restore_tensor, item, item.data, item.data.clone())
            elif hasattr(item, "flags") and getattr(item.flags, "writeable", True):
                stack.callback(item.__setitem__, ..., item.copy())
        yield


def _restore_tensor(tensor: Any, memory: Any, values: Any) -> None:
    """Through `.data`, so that autograd sees no change."""
    is_plain = str(memory.layout) == "torch.strided" and 0 not in memory.stride()
    tensor.data = memory.copy_(values) if is_plain else values
