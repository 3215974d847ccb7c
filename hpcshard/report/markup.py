"""Text for the page: HTML in which every string is escaped, and numbers as people read them."""

import html
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import TypeAlias

from hpcshard.core.checks import counted
from hpcshard.report.facts import Size

_LONGEST_TEXT = 300
UNKNOWN = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"
_UNITS = (("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("h", 3600.0), ("days", 86400.0))
_LAST_MOMENT = 2.5e11  # Python's dates end in the year 9999.


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | int | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: str | int | bool | None) -> Markup:
    """`class_` and `aria_label` stand for `class` and `aria-label`."""
    given = "".join(
        f" {key.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{_html(value)}"')
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{name}{given}>{_html(content)}</{name}>")


def legible(text: str) -> str:
    """A user's text, cut to length, with what would be invisible or turn the line spelled out."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_TEXT])
    return shown + "…" * (len(text) > _LONGEST_TEXT)


def quoted(text: str) -> Markup:
    return tag("bdi", legible(text))


def table(columns: dict[str, str], rows: Iterable[Sequence[Content]]) -> Markup:
    """`columns` maps each heading to its cells' class."""
    kinds = columns.values()
    head = tag("tr", (tag("th", name, class_=kind) for name, kind in columns.items()))
    body = (
        tag("tr", (tag("td", cell, class_=kind) for cell, kind in zip(row, kinds, strict=True)))
        for row in rows
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", body)), class_="scroll")


def _html(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str | int):
        return html.escape(str(content))
    return "".join(map(_html, content or ()))


def number(value: float | None, digits: int = 3) -> str:
    if value is None or value != value:
        return UNKNOWN
    rounded = float(f"{value:.{digits}g}")
    return f"{value:,.0f}" if 10**digits <= abs(rounded) < 1e12 else f"{value:,.{digits}g}"


def unit_for(seconds: float) -> tuple[str, float]:
    """The largest unit that there is one of, or two above a second."""
    fitting = (unit for unit in reversed(_UNITS) if seconds >= unit[1] * (1 + (unit[1] > 1)))
    return next(fitting, _UNITS[0])


def duration(seconds: float | None) -> str:
    if not seconds:
        return UNKNOWN if seconds is None else "0 s"
    name, size = unit_for(seconds)
    return f"{number(seconds / size)} {name}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.{int(0 < share < 0.0995)}%}"


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def moment(unix_time: float) -> str:
    return (
        f"{datetime.fromtimestamp(min(unix_time, _LAST_MOMENT), timezone.utc):%Y-%m-%d %H:%M} UTC"
    )


def mesh_of(size: Size) -> str:
    """Such as '8 ranks (pipeline 2)'. The rest is sharding."""
    mesh = size.mesh or {}
    axes = [f"{axis} {mesh[axis]}" for axis in ("data", "pipeline") if mesh.get(axis, 1) > 1]
    return counted(size.ranks, "rank") + (f" ({', '.join(axes)})" if axes else "")


def phase_name(phase: str) -> str:
    return phase.replace("_", " ")
