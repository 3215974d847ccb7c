import json
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.core.clock import PHASES
from hpcshard.training.metrics import MetricsFile, Tail, as_json, lines_backwards

CLEAN = b'{"step": 1, "a": 1}\n{"step": 2, "a": 2}\n{"step": 3, "a": 3}\n'


def records(folder):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines if line.strip()]


@pytest.mark.parametrize(
    "stored",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\n\n"),
        CLEAN[:-8],
        CLEAN[:39],
        CLEAN[:40] + b"\0" * 50,
    ],
    ids=["clean", "bom", "crlf", "blank lines", "torn", "no last newline", "zeros after a crash"],
)
def test_a_resume_drops_later_steps_and_appends(tmp_path, stored):
    (tmp_path / "metrics.jsonl").write_bytes(stored)
    metrics = MetricsFile(tmp_path, 2)
    metrics.write(3, {"a": 30})
    metrics.close()
    assert records(tmp_path) == [{"step": 1, "a": 1}, {"step": 2, "a": 2}, {"step": 3, "a": 30}]


def test_more_values_for_the_last_step_join_its_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(CLEAN)
    metrics = MetricsFile(tmp_path, 3)
    metrics.write(3, {"note": "a long text"})
    metrics.write(3, {"note": 0})
    metrics.close()
    assert records(tmp_path)[2:] == [{"step": 3, "a": 3, "note": 0}]


def test_a_fresh_run_replaces_its_own_lines_but_sets_others_aside(tmp_path):
    for stored in (b'{"epoch": 1}\n', CLEAN, b'{"step": 1, "ranks": 2}\n'):
        (tmp_path / "metrics.jsonl").write_bytes(stored)
        MetricsFile(tmp_path, 0).close()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "metrics.jsonl": b"",
        "metrics.jsonl.1": b'{"epoch": 1}\n',
        "metrics.jsonl.2": CLEAN,
    }


def test_values_become_strict_json():
    values = {"n": np.int64(3), "x": np.float32(0.5), "bad": [np.nan, -np.inf], "v": np.arange(2)}
    assert as_json("all", values) == {"n": 3, "x": 0.5, "bad": [None, None], "v": [0, 1]}
    with pytest.raises(hs.HpcshardError, match="when holds a set"):
        as_json("when", {1})


def test_a_resume_notes_what_it_drops(tmp_path):
    split = dict.fromkeys(PHASES, 0.5)
    lines = [
        {"step": 1, "seconds": 100},
        {"step": 2, "seconds": 1, "time_split": split},
        {"step": 3, "seconds": 20, "time_split": "the user's", "long": "x" * 200_000},
        {"step": 4, "seconds": "the user's", "loss": 0.5},
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines) + '{"step": 5, "sec'
    (tmp_path / "metrics.jsonl").write_text(text)
    metrics = MetricsFile(tmp_path, 1)
    metrics.close()
    assert metrics.tail == Tail(
        lines[-1], dropped_steps=3, dropped_seconds=3 + 20, results={2: {}, 3: {}, 4: {"loss": 0.5}}
    )
    assert records(tmp_path) == lines[:1]


@given(st.lists(st.sampled_from([b"\n", b"a", b"bcdefghij"])).map(b"".join))
def test_lines_are_read_backwards_across_blocks(text):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(text)
        with mock.patch("hpcshard.training.metrics._BLOCK_BYTES", 4):
            found = [pair for pair in lines_backwards(file.fileno()) if pair[1]]
    assert [line for _, line in reversed(found)] == text.splitlines(keepends=True)
    assert all(text.startswith(line, start) for start, line in found)
