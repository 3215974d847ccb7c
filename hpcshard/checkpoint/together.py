"""File work that one rank does for all. Every function is collective."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hpcshard.checkpoint.files import PathLike, path_of
from hpcshard.comm.consensus import Group

T = TypeVar("T")

_MESSAGE_BYTES = 1 << 30


def on_first_rank(group: Group, action: Callable[[], T]) -> T:
    """Its result, or its HpcshardError, on every rank."""
    with group.failing_together():
        result = action() if group.rank == 0 else None
    return group.broadcast(result)


def agreed_path(group: Group, argument: str, value: PathLike) -> Path:
    """Rank 0's absolute path, once all ranks are known to have given the same."""
    with group.failing_together():
        path = path_of(argument, value)
    # As given: nodes may know one working directory by different names.
    group.require_same("the path", {argument: os.fspath(value)})
    return group.broadcast(path)


def broadcast_into(group: Group, data: memoryview) -> None:
    for start in range(0, len(data), _MESSAGE_BYTES):
        group.comm.Bcast(data[start : start + _MESSAGE_BYTES])
