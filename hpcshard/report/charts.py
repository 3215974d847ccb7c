"""The page's three charts: loss, throughput and the time split, over the same steps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hpcshard.core.clock import PHASES
from hpcshard.core.dtypes import HostArray
from hpcshard.report.facts import Report, stretches_of
from hpcshard.report.markup import (
    Content,
    Markup,
    duration,
    legible,
    mesh_of,
    number,
    phase_name,
    tag,
    unit_for,
)

SIDE = 1000
"""The drawing's width and height, in its own units."""
_SUFFIXES = (("M", 1e6), ("k", 1e3))
_POINTS, _COLUMNS = 500, 100
_LOGARITHMIC_FROM = 100  # The ratio of the highest loss to the lowest.
_FEW_MARKS = 30  # More would hide the curve, so they shrink to ticks.
_TICK = SIDE // 25
_NARROWEST_SHARE = 0.001


@dataclass(frozen=True)
class Scale:
    """An axis. On a logarithmic one, `low` and `high` are exponents."""

    low: float
    high: float
    is_logarithmic: bool = False
    is_whole: bool = False

    @classmethod
    def around(cls, low: float, high: float, *, is_logarithmic: bool = False) -> "Scale":
        if is_logarithmic:
            low, high = math.log10(low), math.log10(high)
        margin = (high - low) / 20 if high - low > max(abs(high) * 1e-9, 1e-290) else 0
        margin = margin or max(abs(high) / 10, 1e-9)
        return cls(low - margin, high + margin, is_logarithmic)

    def share(self, values: HostArray | float) -> HostArray:
        """How far along the axis the values lie, from 0 to 1."""
        places = np.log10(values) if self.is_logarithmic else np.asarray(values)
        return np.clip((places - self.low) / (self.high - self.low), 0, 1)

    def ticks(self) -> list[tuple[float, str]]:
        """About five round values, each with its label."""
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        gap = max(gap, 1) if self.is_whole or self.is_logarithmic else gap
        places = [n * gap for n in range(math.ceil(self.low / gap), int(self.high // gap) + 1)]
        if self.is_logarithmic:
            return [(10.0**place, f"{10.0**place:g}") for place in places]
        sizes = (pair for pair in _SUFFIXES if pair[1] <= gap < 1e3 * pair[1])
        suffix, size = next(sizes, ("", 1))
        return [(place, _label(place / size) + suffix * bool(place)) for place in places]


@dataclass(frozen=True)
class Bins:
    """Runs of steps, so that a page's size does not grow with its run. None is empty."""

    first_rows: HostArray
    after: HostArray
    """The step before each bin's first."""
    last: HostArray

    @classmethod
    def of(cls, steps: HostArray, most: int, breaks: Sequence[int] = ()) -> "Bins":
        """No bin spans one of the `breaks`, unless they are too many to see."""
        width = math.ceil((steps[-1] - steps[0] + 1) / most)
        edges = np.arange(steps[0] - 1, steps[-1], width)
        if len(breaks) <= most:
            edges = np.union1d(edges, breaks)
        rows = np.unique(np.searchsorted(steps, edges, side="right"))
        rows = rows[rows < steps.size]
        return cls(rows, steps[rows] - 1, steps[np.append(rows[1:], steps.size) - 1])

    def mean(self, values: HostArray) -> HostArray:
        """Of the finite values in each bin, or NaN if it has none."""
        is_finite = np.isfinite(values)
        sums = np.add.reduceat(np.where(is_finite, values, 0), self.first_rows)
        counts = np.add.reduceat(is_finite, self.first_rows, dtype=np.int64)
        return np.asarray(sums / np.where(counts, counts, np.nan))

    def extremes(self, values: HostArray) -> tuple[HostArray, HostArray]:
        return np.fmin.reduceat(values, self.first_rows), np.fmax.reduceat(values, self.first_rows)

    def names(self) -> list[str]:
        return [
            f"step {last:,.0f}" if last - after == 1 else f"steps {after + 1:,.0f} to {last:,.0f}"
            for after, last in zip(self.after, self.last, strict=True)
        ]


@dataclass(frozen=True)
class Plot:
    """An SVG that stretches to any width. Its labels are HTML around it, and keep their size."""

    x: Scale
    y: Scale

    def line(self, xs: HostArray, ys: HostArray, kind: str) -> Markup:
        """It breaks where a value is missing. A lone point shows as a dot."""
        parts = [self._points(xs[run], ys[run]) for run in _finite_runs(ys)]
        dots = "".join(f"M{points[0]}h0" for points in parts if len(points) == 1)
        lines = "".join(f"M{' '.join(points)}" for points in parts if len(points) > 1)
        return Markup(_path(lines, f"line {kind}") + _path(dots, f"line dot {kind}"))

    def band(self, xs: HostArray, lows: HostArray, highs: HostArray, kind: str) -> Markup:
        outlines = (
            self._points(xs[run], highs[run]) + self._points(xs[run], lows[run])[::-1]
            for run in _finite_runs(highs)
        )
        return _path("".join(f"M{' '.join(points)}z" for points in outlines), f"band {kind}")

    def marks(self, xs: Iterable[float], kind: str, foot: int = SIDE, height: int = SIDE) -> Markup:
        """Upright lines. `foot` counts from the top."""
        places = np.unique(np.round(self.x.share(np.array(list(xs), float)) * SIDE))
        return _path("".join(f"M{x:g} {foot}v-{height}" for x in places), f"line {kind}")

    def tips(self, bins: Bins, texts: Iterable[str]) -> list[Markup]:
        """Columns that tell their values to the pointer."""
        lefts, rights = (self.x.share(edge) * SIDE for edge in (bins.after, bins.last))
        return [
            tag(
                "rect",
                tag("title", f"{name}\n{text}"),
                x=f"{left:.1f}",
                width=f"{right - left:.1f}",
                height=SIDE,
            )
            for left, right, name, text in zip(lefts, rights, bins.names(), texts, strict=True)
        ]

    def figure(self, description: str, *drawing: Content, above: Content = None) -> Markup:
        rows = [(float(self.y.share(value)), label) for value, label in self.y.ticks()]
        columns = [(float(self.x.share(value)), label) for value, label in self.x.ticks()]
        grid = _path("".join(f"M0 {(1 - at) * SIDE:.1f}h{SIDE}" for at, _ in rows), "line grid")
        svg = tag(
            "svg",
            grid,
            drawing,
            viewBox=f"0 0 {SIDE} {SIDE}",
            preserveAspectRatio="none",
            role="img",
            aria_label=description,
        )
        return tag(
            "figure",
            above,
            tag("div", _labels(rows, "bottom"), class_="y"),
            svg,
            tag("div", _labels(columns, "left"), class_="x"),
        )

    def _points(self, xs: HostArray, ys: HostArray) -> list[str]:
        lefts, tops = self.x.share(xs) * SIDE, (1 - self.y.share(ys)) * SIDE
        return [f"{x:.4g},{y:.0f}" for x, y in zip(lefts.round(1), tops, strict=True)]


def _path(outline: str, kind: str) -> Markup:
    return tag("path", d=outline, class_=kind) if outline else Markup()


def _labels(places: list[tuple[float, str]], side: str) -> list[Markup]:
    return [tag("span", label, style=f"{side}:{at:.2%}") for at, label in places]


def _label(value: float) -> str:
    return f"{value:,.10g}" if abs(value) < 1e7 else f"{value:.4g}"


def _finite_runs(values: HostArray) -> list[slice]:
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2)]


class Charts:
    """The charts of a report that has at least one step."""

    def __init__(self, report: Report) -> None:
        self._report, self._steps = report, report.steps
        step = self._steps.step
        self._x = Scale(max(step[0] - 1, 0), max(step[-1], 1), is_whole=True)
        self._columns = Bins.of(step, _COLUMNS, [restart.step for restart in report.restarts])
        self._sides = np.stack([self._columns.after, self._columns.last], axis=1).ravel()
        self._resizes = [restart.step for restart in report.restarts if restart.is_resize]

    def loss(self) -> Content:
        step, loss = self._steps.step, self._steps.loss
        if not np.isfinite(loss).any():
            return note("No step has a finite loss. To record one, pass loss= to opt.accumulate.")
        bins = Bins.of(step, _POINTS)
        means = bins.mean(loss)
        # The first steps of a million must not flatten the rest. What lies beyond meets the edge.
        shown = np.append(means, np.nanpercentile(loss, [0.1, 99.9], method="nearest"))
        low, high = float(np.nanmin(shown)), float(np.nanmax(shown))
        is_logarithmic = 0 < low <= high / _LOGARITHMIC_FROM
        plot = Plot(self._x, Scale.around(low, high, is_logarithmic=is_logarithmic))
        middles = (bins.after + 1 + bins.last) / 2
        troubled = step[np.isnan(loss) | self._steps.skipped]
        restarts = [restart.step for restart in self._report.restarts if not restart.is_resize]
        is_binned = bins.last.size < step.size
        keys = {
            "loss": f"{'mean ' * is_binned}loss{', on a log scale' * is_logarithmic}",
            "range": "lowest to highest" * is_binned,
            "resize": "resize" * bool(self._resizes),
            "restart": "restart at the same size" * bool(restarts),
            "trouble": "skipped, or no finite loss" * bool(troubled.size),
        }
        figure = plot.figure(
            "The loss at each step",
            _marks(plot, restarts, "restart"),
            _marks(plot, self._resizes, "resize"),
            plot.band(middles, *bins.extremes(loss), "range") if is_binned else None,
            plot.line(middles, means, "loss"),
            plot.marks(troubled, "trouble", height=_TICK),
            plot.tips(self._columns, (f"loss {number(x, 5)}" for x in self._columns.mean(loss))),
            above=self._sizes(),
        )
        return figure, legend(keys)

    def curve(self, name: str) -> Markup:
        """One of the user's own metrics, through the steps that have it."""
        step, values = self._steps.curves[name]
        bins = Bins.of(step, _POINTS)
        means, middles = bins.mean(values), (bins.after + 1 + bins.last) / 2
        plot = Plot(self._x, Scale.around(float(values.min()), float(values.max())))
        columns = Bins.of(step, _COLUMNS)  # Widened to meet, or none could be pointed at.
        columns = replace(columns, after=np.append(self._x.low, columns.last[:-1]))
        return plot.figure(
            f"{legible(name)} at each step that has it",
            _marks(plot, self._resizes, "resize"),
            plot.band(middles, *bins.extremes(values), "range") if means.size < step.size else None,
            plot.line(middles, means, "loss"),
            plot.tips(columns, (number(mean, 5) for mean in columns.mean(values))),
        )

    def throughput(self) -> Content:
        seconds = self._columns.mean(self._steps.seconds)
        samples = self._report.samples()
        rates = (1 if samples is None else self._columns.mean(samples)) / np.where(
            seconds > 1e-9, seconds, np.nan
        )
        if not np.isfinite(rates).any():
            return note("The metrics give no durations.")
        unit = "steps" if samples is None else "samples"
        plot = Plot(self._x, Scale(0, 1.1 * float(np.nanmax(rates))))
        heights = rates.repeat(2)
        figure = plot.figure(
            f"The {unit} a second at each step",
            _marks(plot, self._resizes, "resize"),
            plot.band(self._sides, np.zeros_like(heights), heights, "range"),
            plot.line(self._sides, heights, "loss"),
            plot.tips(self._columns, (f"{number(rate)} {unit}/s" for rate in rates)),
            above=self._sizes(),
        )
        return note(f"{unit.capitalize()} a second while the job ran, saves included."), figure

    def split(self) -> Content:
        means = np.stack([self._columns.mean(column) for column in self._steps.split.T])
        tops = means.cumsum(axis=0)
        # A step that compiles, or one long save, must not flatten all the others.
        tallest = float(np.nanmax(tops[-1]))
        shown = min(tallest, 1.5 * float(np.nanpercentile(tops[-1], 90))) or tallest or 1.0
        unit, size = unit_for(shown)
        plot = Plot(self._x, Scale(0, max(1.05 * shown / size, 1e-3)))
        edges = np.vstack([np.zeros_like(tops[0]), tops]).repeat(2, axis=1) / size
        figure = plot.figure(
            "The time of each phase at each step",
            (
                plot.band(self._sides, low, high, phase)
                for phase, (low, high) in zip(PHASES, pairwise(edges), strict=True)
            ),
            _marks(plot, self._resizes, "resize"),
            plot.tips(self._columns, map(_split_tip, means.T)),
            above=self._sizes(),
        )
        cut = f" The tallest column reaches {duration(tallest)}." * (tallest > 1.05 * shown)
        return note(f"A step's time in {unit}, as a mean over all ranks.{cut}"), figure

    def _sizes(self) -> Markup:
        """A strip that says on how many ranks each stretch of steps was taken."""
        report = self._report
        stretches = stretches_of(self._steps, report.launches, report.restarts)
        edges = self._x.share(np.array([*(step for step, _ in stretches), self._x.high], float))
        cells = (
            tag(
                "div",
                tag("b", size.ranks),
                tag("span", name.removeprefix(str(size.ranks)).partition(" (")[0]),
                tag("i", "".join(name.partition(" (")[1:])),
                style=f"left:{left:.2%};width:{right - left:.2%}",
                title=f"{name} from step {step:,}",
            )
            for (step, size), (left, right) in zip(stretches, pairwise(edges), strict=True)
            if right - left >= _NARROWEST_SHARE and (name := mesh_of(size))
        )
        return tag("div", cells, class_="sizes")


def note(*text: Content) -> Markup:
    return tag("p", text, class_="note")


def legend(keys: Mapping[str, Content]) -> Markup:
    items = (tag("li", tag("i", class_=kind), text) for kind, text in keys.items() if text)
    return tag("ul", items, class_="legend")


def bar(parts: Mapping[str, float], whole: float) -> Markup:
    """Seconds side by side, coloured by their names. `whole` is the full width."""
    pieces = (
        tag(
            "i",
            class_=name,
            style=f"width:{part / whole:.2%}",
            title=f"{phase_name(name)} {duration(part)}",
        )
        for name, part in parts.items()
        if part
    )
    return tag("div", pieces, class_="bar")


def _marks(plot: Plot, steps: list[int], kind: str) -> Markup:
    if len(steps) <= _FEW_MARKS:
        return plot.marks(steps, kind)
    height = _TICK * (2 if kind == "resize" else 1)
    return plot.marks(steps, f"{kind} short", foot=height, height=height)


def _split_tip(means: HostArray) -> str:
    parts = zip(PHASES, means.tolist(), strict=True)
    return "\n".join(f"{phase_name(phase)} {duration(part)}" for phase, part in parts if part > 0)
