"""examples/finetune_hf.py, on a tiny model in a folder."""

import codecs
import re

from support import torch_models as tm
from support.finetuning import TEXT, finetune, generate, make_model


def test_it_learns_across_a_resize_and_its_export_generates(ranks, tmp_path):
    ranks(1, make_model, tmp_path / "base")
    (tmp_path / "text").write_text(TEXT, "utf-8")
    first = ranks(2, finetune, tmp_path, "--steps", 5)[0]
    second, *silent = ranks(3, finetune, tmp_path, "--steps", 25)
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", first + second)]
    assert losses[0] > losses[1] == losses[2] > 2 * losses[3] and silent == ["", ""]
    assert ranks(1, generate, tmp_path / "run" / "model") == ["the quick brown fox jumps över"]

    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "text").write_text(TEXT, encoding, newline="\r\n")
        (whole,) = ranks(1, finetune, tmp_path, "--steps", 25, "--run-dir", tmp_path / encoding)
        assert whole.splitlines()[-1] == second.splitlines()[-1]
        assert whole.splitlines()[-1].startswith("weights ")


def test_muon_learns_and_has_one_digest_across_a_resize(ranks, tmp_path):
    ranks(1, make_model, tmp_path / "base")
    (tmp_path / "text").write_text(TEXT, "utf-8")
    ranks(2, finetune, tmp_path, "--muon", "--steps", 3)
    resized = ranks(3, finetune, tmp_path, "--muon", "--steps", 8)[0]
    (whole,) = ranks(1, finetune, tmp_path, "--muon", "--steps", 8, "--run-dir", tmp_path / "whole")
    (adamw,) = ranks(1, finetune, tmp_path, "--steps", 8, "--run-dir", tmp_path / "adamw")
    assert resized.split()[-1] == whole.split()[-1] != adamw.split()[-1]
    before, after = map(float, re.findall(r"held-out loss (\S+)", whole))
    assert after < 0.8 * before


def test_bad_input(ranks, tmp_path):
    def check():
        make_model(tmp_path / "base")
        (tmp_path / "text").write_text(TEXT, "utf-8")
        (tmp_path / "latin").write_bytes(codecs.encode(TEXT, "latin-1"))
        (tmp_path / "empty").mkdir()
        for arguments, message in (
            (["--text", tmp_path / "none"], "cannot read --text .*No such file"),
            (["--text", tmp_path / "latin"], "as UTF-8"),
            (["--held-out", 100], "has 180 tokens, too few"),
            (["--length", 17], "takes at most 16"),
            (["--model", tmp_path / "empty"], "cannot load --model"),
            (["--export", tmp_path / "text"], "must name a folder"),
        ):
            with tm.refused(message):
                finetune(tmp_path, *arguments)

    ranks(1, check)
