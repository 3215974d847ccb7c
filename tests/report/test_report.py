"""The report of run folders that are written here, so that every figure is known."""

import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcshard.cli.main import main
from hpcshard.core.clock import PHASES
from support.reports import report_of

pytestmark = pytest.mark.filterwarnings("error")

SPLIT = dict(zip(PHASES, [1, 0.5, 0.25, 0.25, 0, 0], strict=True))
TAGS = {
    *("html", "head", "meta", "link", "title", "style", "body", "main", "header", "footer"),
    *("section", "h1", "h2", "p", "div", "span", "b", "i", "small", "bdi", "ul", "li"),
    *("table", "thead", "tbody", "tr", "th", "td", "details", "summary"),
    *("figure", "svg", "path", "rect"),
}


def line(step, **changes):
    standard = {"loss": 1 / step, "skipped": False, "ranks": 2, "seconds": 1.5, "time": 2.0 * step}
    return {"step": step, **standard, "time_split": SPLIT, **changes}


def seat(rank, **changes):
    plain = {"host": "n1", "stage": 0, "microbatches": 1, "time_split": SPLIT, "against_peers": 1}
    return {"rank": rank, **plain, **changes}


def launch(first, last, ranks=2, **changes):
    return {
        **{"ranks": ranks, "nodes": 1, "mesh": {"data": 1, "sharding": ranks, "pipeline": 1}},
        **{"first_step": first, "began": 2.0 * first, "step": last, "time": 2.0 * last},
        **{"resume_seconds": 0, "redone_steps": 0, "redone_seconds": 0, "state": "stopped"},
        **{"auto": None, "batch": None, "reason": None, "slowest": [seat(0)], **changes},
    }


def written(run, lines, launches=()):
    (run / "launches").mkdir(parents=True, exist_ok=True)
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    for number, record in enumerate(launches, 1):
        (run / f"launches/{number}.json").write_text(json.dumps(record))
    return run


def points_of(outline):
    return [tuple(map(float, point)) for point in re.findall(r"([\d.]+),([\d.]+)", outline)]


@pytest.fixture
def run(tmp_path):
    slow = [seat(3, host="n7", against_peers=2.5), seat(0)]
    launches = [
        launch(0, 7, state="killed"),
        launch(4, 10, 4, began=44, redone_steps=3, redone_seconds=6, slowest=slow, batch=8),
    ]
    return written(tmp_path, [line(step) for step in range(1, 11)], launches)


def test_the_figures(run):
    facts, page = report_of(run)
    assert facts["loss"] == {"first": 1, "last": 0.1, "lowest": 0.1}
    assert (facts["training_seconds"], facts["steps_per_second"]) == (20, 0.5)
    assert facts["samples_per_second"] == 4
    assert facts["time_split"] == {phase: 10 * part for phase, part in SPLIT.items()}
    assert facts["lost"] == {
        "seconds": 36,
        "share": 36 / 56,
        "down_seconds": 30,
        "redone_seconds": 6,
        "redone_steps": 3,
    }
    assert facts["slow_ranks"] == [
        {"launch": 2, "rank": 3, "host": "n7", "against_peers": 2.5, "extra_seconds": 4.5}
    ]
    for shown in (
        "Rank 3 on n7",
        "compute 50% 10 s",
        "36 s64% · 1 restart, 1 resize",
        "was 2 ranks",
    ):
        assert shown in page.text


def test_the_curve_and_its_labels_stand_where_the_numbers_say(run):
    _, page = report_of(run)
    labels = re.findall(r'bottom:([\d.]+)%">([\d.]+)<', page.source.partition("</figure>")[0])
    (low_at, low), *_, (high_at, high) = ((float(at), float(text)) for at, text in labels)
    points = points_of(page.paths("loss")[0])
    assert [x for x, _ in points] == [100 * step for step in range(1, 11)]
    read_off = [
        low + (100 - y / 10 - low_at) / (high_at - low_at) * (high - low) for _, y in points
    ]
    assert read_off == pytest.approx([1 / step for step in range(1, 11)], abs=0.002)
    assert page.paths("resize") == ["M400 1000v-1000"] * 3


@pytest.mark.parametrize(
    "resaved",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
        lambda text: text.rstrip(),
        lambda text: text + b'{"step": 11, "lo',
        lambda text: text + b"\0" * 99,
        lambda text: json.dumps(line(5, loss=99)).encode() + b"\n" + text,
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no last newline", "torn", "zeros", "a step twice"],
)
def test_resaved_and_torn_metrics_read_like_clean_ones(run, resaved):
    facts, page = report_of(run)
    (run / "metrics.jsonl").write_bytes(resaved((run / "metrics.jsonl").read_bytes()))
    again, same_page = report_of(run)
    assert (again, same_page.source) == (facts, page.source)


def test_damage_is_counted_and_never_taken_for_downtime(tmp_path):
    run = written(tmp_path, map(line, range(1, 10)), [launch(n, n + 3) for n in (0, 3, 6)])
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff\n[1]\n{"step": "x"}\n{"step": -1}\n' + b"[" * 100_000 + b"\n")
    (run / "launches/2.json").write_text('{"ranks": "two"}')
    facts, page = report_of(run)
    assert (facts["step"], facts["unread_lines"], facts["lost"]["seconds"]) == (9, 5, 0)
    assert [restart["down_seconds"] for restart in facts["restarts"]] == [None]
    assert "5 lines of metrics.jsonl could not be read" in page.text


def test_a_launch_record_nested_too_deeply_is_left_out_as_damaged(tmp_path):
    plain, deep = ({"why": json.loads("[" * levels + "]" * levels)} for levels in (5, 600))
    launches = [launch(0, 1, auto=plain), launch(1, 2, auto=deep)]
    facts, _ = report_of(written(tmp_path, [line(1), line(2)], launches))
    assert [record["auto"] for record in facts["launches"]] == [plain]


def test_losses_that_are_not_finite_break_the_curve_and_are_marked(tmp_path):
    losses = [3, 2, None, math.nan, 1, math.inf, 1, 1, 1, None]
    lines = [line(step, loss=loss, skipped=step == 8) for step, loss in enumerate(losses, 1)]
    facts, page = report_of(written(tmp_path, lines))
    assert facts["loss"] == {"first": 3, "last": None, "lowest": 1} and facts["skipped_steps"] == 1
    assert re.findall(r"M(\d+)", page.paths("trouble")[0]) == ["300", "400", "600", "800", "1000"]
    assert page.paths("loss")[0].count("M") == 2 and page.paths("dot")[0].startswith("M500,")


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        ([], "has not finished a step"),
        ([line(1)], "Steps1in 2 s"),
        ([{"step": 0, "accuracy": 0.5}], "accuracy0.5"),
        ([line(1, loss=None), line(2, loss=None)], "No step has a finite loss"),
        ([line(1, loss=1e3), line(2, loss=1e-3)], "on a log scale"),
        ([line(1, loss=-5), line(2, loss=-5)], "Last loss-5"),
    ],
)
def test_short_runs(tmp_path, lines, shown):
    assert shown in report_of(written(tmp_path, lines))[1].text


def test_metrics_from_before_the_split_still_show_their_resizes(tmp_path):
    lines = [line(n, ranks=2 if n < 4 else 5, time=2 * n + 60 * (n >= 4)) for n in range(1, 7)]
    for each in lines:
        del each["time_split"]
    facts, page = report_of(written(tmp_path, lines))
    assert facts["time_split"] is None and "no time split" in page.text
    assert (facts["training_seconds"], facts["lost"]["seconds"]) == (9, 60.5)
    assert page.paths("resize")[0] == "M500 1000v-1000"

    facts, _ = report_of(written(tmp_path, [*lines, line(7)], [launch(6, 7, 3, began=80)]))
    assert [(r["step"], r["down_seconds"]) for r in facts["restarts"]] == [(3, 60.5), (6, 8)]
    assert [resize["size"]["ranks"] for resize in facts["resizes"]] == [5, 3]


@pytest.mark.parametrize("lost", [1, 2, 3, 4])
def test_a_lost_record_hides_no_resize(tmp_path, lost):
    sizes = [2, 3, 2, 1]
    lines = [line(step, ranks=sizes[(step - 1) // 3]) for step in range(1, 13)]
    launches = [launch(3 * n, 3 * n + 3, ranks, state="killed") for n, ranks in enumerate(sizes)]
    (written(tmp_path, lines, launches) / f"launches/{lost}.json").write_bytes(b"")
    resizes = report_of(tmp_path)[0]["resizes"]
    found = [(each["step"], each["before"]["ranks"], each["size"]["ranks"]) for each in resizes]
    assert found == [(3, 2, 3), (6, 3, 2), (9, 2, 1)]


def test_a_hang_is_told_from_a_kill(tmp_path):
    run = written(tmp_path, [line(1), line(2)], [launch(0, 1, state="running")])
    assert report_of(run)[0]["launches"][0]["time"] == 4
    (run / "stop.json").write_text(json.dumps({"state": "hung", "reason": "rank 1 is behind"}))
    facts, page = report_of(run)
    assert facts["state"] == "hung" and "rank 1 is behind" in page.text


def test_a_long_run_with_many_restarts_gives_a_small_page_that_hides_no_spike(tmp_path):
    lines = (line(step, loss=9 if step == 31_337 else 1) for step in range(1, 50_001))
    launches = [launch(n * 100, n * 100 + 100, 2 + n % 2) for n in range(500)]
    facts, page = report_of(written(tmp_path, lines, launches))
    assert len(facts["resizes"]) == page.paths("resize")[0].count("M") == 499
    assert len(page.source) < 400_000
    x, y = min(points_of(page.paths("range")[0]), key=lambda point: point[1])
    assert x == pytest.approx(31_337 / 50, abs=2) and y < 50


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    text = "</title></style><script>alert(1)</script><img src=x onerror=f()>\"'&amp;"
    seats = [seat(0, host=text, against_peers=2)]
    launches = [launch(n, n + 2, state=text, reason=text, slowest=seats) for n in (0, 2)]
    lines = [line(1, **{text: text, "odd": "\ud800\u202e\0", "nested": {"<b>": ["<i>"]}})]
    name = "<img src=x onerror=f()>\udcff"
    _, page = report_of(written(tmp_path / name, lines, launches))
    assert {name for name, _ in page.elements} <= TAGS
    assert page.text.count(text) >= 7 and page.text.count("<img src=x onerror=f()>\\udcff") == 3
    assert r"\ud800\u202e\x00" in page.text and '{"<b>": ["<i>"]}' in page.text
    attributes = [pair for _, found in page.elements for pair in found.items()]
    assert [value for key, value in attributes if key in ("src", "href")] == ["data:,"]
    assert not re.search(r"url\(|@import", page.source)


NUMBERS = st.floats() | st.integers(0, 9) | st.sampled_from([10**400, 1e289, -1e289, 5e-324])
VALUES = NUMBERS | st.sampled_from([None, True, "1", [1], {}])
SPLITS = st.fixed_dictionaries(dict.fromkeys(PHASES, st.floats(0, 1e10))) | VALUES
NAMES = ("loss", "ranks", "seconds", "time", "skipped", "other")
LINES = st.fixed_dictionaries(
    {"step": st.integers(0, 5) | st.integers(0, 2**54)},
    optional=dict.fromkeys(NAMES, VALUES) | {"time_split": SPLITS},
)


@settings(max_examples=150)
@given(lines=st.lists(LINES, max_size=6), firsts=st.lists(st.integers(0, 6), max_size=3))
def test_any_values_give_a_page(tmp_path_factory, lines, firsts):
    launches = [launch(first, first + 2, 1 + first) for first in firsts]
    run = written(tmp_path_factory.mktemp("any"), [{"step": 0}, *lines], launches)
    assert report_of(run)[0]["step"] == max(
        [0, *(each["step"] for each in lines if each["step"] < 2**53)]
    )


def test_bad_arguments_name_their_cause_and_write_nothing(run, capsys):
    (run / "other").mkdir()
    (run / "other/metrics.jsonl").write_text('{"epoch": 1}\n')
    before = {path: path.stat().st_size for path in run.rglob("*")}
    for arguments, message in [
        ([run / "launches"], "is not a run folder"),
        ([run / "missing"], "is not a run folder"),
        ([run / "other"], "holds no metrics"),
        ([run, "--out", run / "metrics.jsonl"], "ends in .html"),
        ([run, "--out", run / "metrics.jsonl/page.html"], "--out puts the page elsewhere"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert main(["report", str(run), "--json"]) == 0
    assert {path: path.stat().st_size for path in run.rglob("*")} == before


def test_the_users_own_numbers_get_curves(tmp_path):
    lines = [line(step, lr=0.1, note="text") for step in range(1, 10)]
    for step, loss in ((3, 4.0), (6, 2.0), (9, 3.0)):
        lines[step - 1] |= {"<val>": {"loss": loss, "rows": [1]}}
    lines[0]["once"] = 1
    _, page = report_of(written(tmp_path, lines))
    assert "Your metrics<val>.loss" in page.text
    _, own, *_ = (points_of(outline) for outline in page.paths("loss"))
    assert len(page.paths("loss")) == 3  # With the loss and the throughput.
    (x1, y1), (x2, y2), (x3, y3) = own
    assert (x2 / x1, x3 / x1, (y3 - y1) / (y2 - y1)) == pytest.approx((2, 3, 0.5), abs=0.01)


def test_throughput_counts_each_steps_own_batch(tmp_path):
    lines = [line(1), line(2, batch_samples=24)]
    facts, _ = report_of(written(tmp_path, lines, [launch(0, 2, batch=8)]))
    assert facts["samples_per_second"] == (8 + 24) / 4
