"""Checks of users' arguments, with errors that name the argument."""

import math
import numbers
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from hpcshard.core.errors import HpcshardError


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise HpcshardError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def non_negative(name: str, value: object) -> float:
    number = _finite(value)
    if number is None or number < 0:
        raise HpcshardError(f"{name} must be a finite number of at least 0, not {value!r}")
    return number


def positive(name: str, value: object) -> float:
    number = _finite(value)
    if number is None or number <= 0:
        raise HpcshardError(f"{name} must be a finite number above 0, not {value!r}")
    return number


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise HpcshardError(f"{name} must be one of {listed(choices)}, not {value!r}")


def is_scalar(value: object) -> bool:
    """Wider than numbers.Real: bfloat16 scalars and zero-dimensional arrays count too."""
    shape: object = getattr(value, "shape", ())
    return hasattr(value, "__float__") and shape == ()


def is_too_dense(json: bytes, end: int = -1) -> bool:
    """Whether JSON, up to any `end`, has far more values than real files of its size.

    Parsed, junk such as `[{},{},...]` would take 30 times its size in memory.
    """
    end = len(json) if end < 0 else end
    containers = json.count(b"{", 0, end) + json.count(b"[", 0, end)
    return containers > 100_000 + end // 32 or json.count(b",", 0, end) > 500_000 + end // 12


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items for an error message, with a count of the rest."""
    remaining = iter(items)
    shown = ", ".join(repr(item) for item in islice(remaining, most))
    rest = sum(1 for _ in remaining)
    return f"{shown} and {rest} more" if rest else shown


def _finite(value: Any) -> float | None:
    if isinstance(value, bool) or not is_scalar(value):
        return None
    number = float(value)
    return number if math.isfinite(number) else None
