"""The GPT example, with tied embeddings, dropout and clipping, has one digest on every mesh."""

import contextlib
import importlib
import io
import json
import sys
from unittest import mock

import pytest

from hpcshard.pipeline.schedules import SCHEDULES
from support import forking
from support.launcher import EXAMPLES

SCRIPT = EXAMPLES / "train_gpt.py"
STEPS = 3


def example(*arguments):
    """The script's own main(), on ranks that are already running."""
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        script = importlib.import_module("train_gpt")
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            return script.main(script.parse([str(argument) for argument in arguments]))
        except SystemExit as refusal:
            return refusal.code


@pytest.fixture(scope="module")
def digest(ranks, tmp_path_factory):
    def run(count, *arguments, steps=STEPS, folder=None):
        folder = folder or tmp_path_factory.mktemp("gpt")
        return ranks(count, example, "--steps", steps, "--run-dir", folder, *arguments)[0]

    return run


@pytest.fixture(scope="module")
def plain(digest):
    return digest(1)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_stages_and_schedules(digest, plain, stages, schedule):
    assert digest(stages, "--pipeline", stages, "--schedule", schedule) == plain


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_pipeline_2_by_sharding_2(digest, plain, schedule):
    assert digest(4, "--pipeline", 2, "--schedule", schedule) == plain


def test_data_2_by_sharding_2_by_pipeline_2(mpiexec, plain, tmp_path):
    arguments = "--steps", STEPS, "--data", 2, "--pipeline", 2, "--schedule", "zero-bubble"
    job = mpiexec(8, SCRIPT, *arguments, cwd=tmp_path, timeout=240, python=forking.python())
    assert job.stdout.splitlines()[-1] == f"weights {plain}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resume_from_4_stages_to_3_shards_to_2_by_2(digest, tmp_path, dtype):
    typed = "--dtype", dtype
    first = digest(
        4, *typed, "--pipeline", 4, "--schedule", "interleaved", steps=1, folder=tmp_path
    )
    digest(3, *typed, steps=2, folder=tmp_path)
    last = digest(4, *typed, "--pipeline", 2, "--schedule", "zero-bubble", folder=tmp_path)
    assert first != last == digest(1, *typed)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]


def test_muon_learns_and_has_one_digest_across_a_resize(digest, plain, tmp_path):
    first = digest(2, "--muon", folder=tmp_path)
    digest(4, "--muon", "--pipeline", 2, steps=5, folder=tmp_path)
    last = digest(3, "--muon", steps=8, folder=tmp_path)
    assert plain != first != last == digest(1, "--muon", steps=8)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"] - 0.3


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_other_dtypes(digest, plain, dtype):
    assert digest(2, "--dtype", dtype, "--pipeline", 2) == digest(1, "--dtype", dtype) != plain


def test_a_text_reads_alike_with_a_byte_order_mark_and_crlf(digest, plain, tmp_path):
    text = "Shall I compare thee\n\nto a naïve stage?\n" * 9
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        digest(1, "--text", tmp_path / "clean") == digest(1, "--text", tmp_path / "saved") != plain
    )


def test_a_missing_or_short_text_is_refused(digest, tmp_path):
    path = tmp_path / "text"
    assert digest(1, "--text", path) == f"cannot read --text {path}: No such file or directory"
    path.write_text("x" * 32)
    assert "has 32 bytes, but this size needs at least 33" in digest(1, "--text", path)
