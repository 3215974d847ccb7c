"""The report as one HTML page, which loads nothing and runs no script."""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from hpcshard.core.clock import PHASES
from hpcshard.core.version import VERSION
from hpcshard.report.charts import Charts, bar, legend, note
from hpcshard.report.facts import SLOW, Report, Restart, Size, facts_of
from hpcshard.report.markup import (
    TIMES,
    UNKNOWN,
    Content,
    Markup,
    duration,
    legible,
    many,
    mesh_of,
    moment,
    number,
    percent,
    phase_name,
    quoted,
    table,
    tag,
)
from hpcshard.report.steps import MOST_VALUES
from hpcshard.training.metrics import FILE_NAME
from hpcshard.training.status import Launch
from hpcshard.training.timing import OWN_WORK

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    '<link rel="icon" href="data:,">'
)
_MOST_LAUNCHES = 6
_RESTARTS_SHOWN, _MOST_RESTARTS = 12, 1000


def page_of(report: Report) -> str:
    facts = facts_of(report)
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    title = tag("title", f"{legible(report.run.name)}: hpcshard report")
    body = tag(
        "main",
        _header(report, facts),
        _headlines(facts),
        (tag("section", tag("h2", name), part) for name, part in _sections(report, facts).items()),
        tag("footer", quoted(str(report.run)), f" · hpcshard {VERSION}"),
    )
    head = tag("head", _HEAD, title, tag("style", Markup(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _header(report: Report, facts: Mapping[str, Any]) -> Markup:
    state: Content = None
    if last := report.last_launch:
        state = tag(
            "p",
            tag("b", quoted(last.state.capitalize()), class_="state"),
            f" {mesh_of(Size(last.ranks, last.mesh))} on {many(last.nodes, 'node')}",
            f" · last step at {moment(last.time)}",
            None
            if (passed := facts["audits_passed"]) is None
            else f" · {many(passed, 'audit')} passed",
            (" · ", quoted(last.reason)) if last.reason else None,
        )
    unread = report.steps.unread_lines
    warning = tag("p", f"{many(unread, 'line')} of {FILE_NAME} could not be read.", class_="alarm")
    hosts = ", ".join(facts["hosts_set_aside"])
    aside = tag("p", "Set aside after a failed audit: ", quoted(hosts), class_="alarm")
    title = tag("h1", quoted(report.run.name))
    return tag("header", title, state, aside if hosts else None, warning if unread else None)


def _headlines(facts: Mapping[str, Any]) -> Markup:
    loss, lost, rate = facts["loss"], facts["lost"], facts["steps_per_second"]
    samples, skipped = facts["samples_per_second"], facts["skipped_steps"]
    tiles = [
        (
            "Steps",
            f"{facts['step']:,}",
            f"in {duration(facts['training_seconds'])}" + f", {skipped:,} skipped" * bool(skipped),
        ),
        (
            "Last loss",
            UNKNOWN if not loss else "none" if loss["last"] is None else number(loss["last"], 4),
            loss and f"from {number(loss['first'], 4)}, lowest {number(loss['lowest'], 4)}",
        ),
        (
            f"{'Samples' if samples else 'Steps'} a second",
            number(samples or rate),
            rate and f"{duration(1 / rate)} a step",
        ),
        (
            "Lost to restarts",
            duration(lost["seconds"]),
            f"{percent(lost['share'])} · {many(len(facts['restarts']), 'restart')}, "
            + many(len(facts["resizes"]), "resize"),
        ),
    ]
    cells = (
        tag("div", tag("span", name), tag("b", value), tag("small", more or None))
        for name, value, more in tiles
    )
    return tag("div", cells, class_="headlines")


def _sections(report: Report, facts: Mapping[str, Any]) -> dict[str, Content]:
    sections: dict[str, Content] = {"Loss": note("The run has not finished a step yet.")}
    if report.steps.step.size:
        charts, split = Charts(report), facts["time_split"]
        names = {phase: phase_name(phase) for phase in PHASES}
        sections = {
            "Loss": charts.loss(),
            "Throughput": charts.throughput(),
            "Time split": (_shares(split, names), charts.split())
            if split
            else note("These metrics have no time split."),
        }
        if curves := [name for name, (step, _) in report.steps.curves.items() if step.size > 1]:
            drawn = [(tag("p", tag("b", quoted(name))), charts.curve(name)) for name in curves]
            sections = {"Loss": sections["Loss"], "Your metrics": drawn} | sections
    sections["Slowest ranks"] = _slowest_ranks(report)
    sections["Time lost to restarts"] = _restarts(report, facts)
    if report.steps.values:
        sections["Other metrics"] = _other_values(report)
    return sections


def _slowest_ranks(report: Report) -> Content:
    measured = {n: launch for n, launch in report.launches.items() if launch.slowest}
    if not measured:
        return note("The run folder holds no times of single ranks.")
    newest_first = sorted(measured, key=lambda n: (measured[n].ranks > 1, n), reverse=True)
    by_interest = list(dict.fromkeys([*(slow.launch for slow in report.slow_ranks), *newest_first]))
    left_out = len(by_interest) - _MOST_LAUNCHES
    return (
        tag("p", _slowest_summary(report)),
        note(
            "A rank's own work is compute and update. The others wait for it in the other phases."
        ),
        (
            _ranks_of(n, measured[n], is_open=n == by_interest[0])
            for n in sorted(by_interest[:_MOST_LAUNCHES])
        ),
        legend({phase: phase_name(phase) for phase in PHASES}),
        note(f"The other {left_out:,} are in the output of --json.") if left_out > 0 else None,
    )


def _restarts(report: Report, facts: Mapping[str, Any]) -> Content:
    if not report.restarts:
        return note("The run has not restarted." if report.launches else "No restart is on record.")
    lost = facts["lost"]
    parts = {
        "training": facts["training_seconds"],
        "down": lost["down_seconds"],
        "redone": lost["redone_seconds"],
    }
    labels = {
        "training": "training",
        "down": "down: saving, queueing and starting",
        "redone": f"{many(lost['redone_steps'], 'step')} taken again",
    }
    every = report.restarts
    costliest = sorted(range(len(every)), key=lambda at: -every[at].lost_seconds)
    is_long = len(every) > _RESTARTS_SHOWN
    rest = "All" if len(every) <= _MOST_RESTARTS else "The last"
    return (
        _shares(parts, labels),
        note(f"The {_RESTARTS_SHOWN} that cost most:") if is_long else None,
        _restart_table([every[at] for at in sorted(costliest[:_RESTARTS_SHOWN])]),
        tag(
            "details",
            tag("summary", f"{rest} {many(min(len(every), _MOST_RESTARTS), 'restart')}"),
            _restart_table(every[-_MOST_RESTARTS:]),
        )
        if is_long
        else None,
        note(
            "Where no launch is on record, only resizes show, and steps taken again count as down."
        )
        if any(restart.redone_steps is None for restart in every)
        else None,
    )


def _shares(parts: Mapping[str, float], labels: Mapping[str, str]) -> Content:
    """A bar of seconds, with a legend that gives each part's share."""
    whole = sum(parts.values()) or 1.0
    keys = {
        name: (
            labels[name],
            " ",
            tag("b", percent(part / whole)),
            " ",
            tag("small", duration(part)),
        )
        for name, part in parts.items()
    }
    return bar(parts, whole), legend(keys)


def _other_values(report: Report) -> Content:
    values = report.steps.values
    rows = (
        (quoted(name), quoted(_shown(value)), f"{step:,}") for name, (step, value) in values.items()
    )
    return (
        table({"Name": "text", "Last value": "text", "At step": "number"}, rows),
        note(f"Only the first {MOST_VALUES} are listed.") if len(values) == MOST_VALUES else None,
    )


def _slowest_summary(report: Report) -> Content:
    if not report.slow_ranks:
        ranks = (rank for launch in report.launches.values() for rank in launch.slowest)
        if all(rank["against_peers"] is None for rank in ranks):
            return "No stage has two ranks to compare."
        return f"No rank worked {SLOW} {TIMES} as long as its peers."
    slow = report.slow_ranks[0]
    return (
        tag("b", f"Rank {slow.rank} on ", quoted(slow.host)),
        f" worked {slow.against_peers:.2f} {TIMES} as long as its peers in launch {slow.launch}, ",
        f"or {duration(slow.extra_seconds)} more.",
    )


def _ranks_of(launch_number: int, launch: Launch, *, is_open: bool) -> Markup:
    splits = [{phase: rank["time_split"][phase] for phase in PHASES} for rank in launch.slowest]
    longest = max(sum(split.values()) for split in splits) or 1.0
    rows = (
        (
            rank["rank"],
            quoted(rank["host"]),
            rank["stage"],
            UNKNOWN if rank["microbatches"] is None else rank["microbatches"],
            duration(sum(split[phase] for phase in OWN_WORK)),
            _ratio(rank["against_peers"]),
            bar(split, longest),
        )
        for rank, split in zip(launch.slowest, splits, strict=True)
    )
    columns = {
        "Rank": "number",
        "Host": "text",
        "Stage": "number minor",
        "Microbatches": "number minor",
        "Own work": "number",
        "To peers": "number",
        "A step": "wide",
    }
    summary = tag(
        "summary",
        tag("b", f"Launch {launch_number}"),
        f" {mesh_of(Size(launch.ranks, launch.mesh))} on {many(launch.nodes, 'node')}, ",
        f"from step {launch.first_step:,} to {launch.step:,}",
    )
    return tag("details", summary, table(columns, rows), open=is_open)


def _ratio(ratio: float | None) -> Content:
    if ratio is None:
        return UNKNOWN
    return tag("span", f"{ratio:.2f} {TIMES}", class_="alarm" if ratio >= SLOW else None)


def _restart_table(restarts: list[Restart]) -> Markup:
    columns = {
        "Launch": "number minor",
        "From step": "number",
        "After": "text",
        "On": "text",
        "Down": "number",
        "Taken again": "number",
    }
    return table(columns, map(_restart_row, restarts))


def _restart_row(restart: Restart) -> tuple[Content, ...]:
    size, redone = mesh_of(restart.size), restart.redone_steps
    return (
        restart.launch or UNKNOWN,
        f"{restart.step:,}",
        (
            quoted(restart.after or UNKNOWN),
            (" ", tag("small", quoted(restart.reason))) if restart.reason else None,
        ),
        (tag("b", size), " ", tag("small", f"was {mesh_of(restart.before)}"))
        if restart.is_resize
        else size,
        duration(restart.down_seconds),
        (many(redone, "step"), " ", tag("small", duration(restart.redone_seconds)))
        if redone
        else (UNKNOWN if redone is None else "none"),
    )


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return number(value, 6) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
