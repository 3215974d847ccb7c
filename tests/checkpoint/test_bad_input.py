"""Wrong and damaged checkpoints raise on every rank, name the cause, and change nothing."""

import os
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.checkpoint import saving
from hpcshard.checkpoint.files import DamageError
from hpcshard.checkpoint.index import INDEX_NAME, sealed
from hpcshard.checkpoint.reader import problems_of
from support import problem
from support.checkpoints import (
    attach,
    error_of,
    everything_of,
    flip_bit,
    flip_data,
    forge_index,
    saved,
    sharing_at_most,
    tree_of,
)

FILE = "stage0-00002.h5"


@pytest.fixture(scope="module")
def ranks(ranks):
    """Each writes a file, as with a large model, so that a fault can hit any of them."""
    return sharing_at_most(0, ranks)


@pytest.fixture(scope="module")
def originals(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for name in ("one", "twin"):
        ranks(3, lambda name=name: saved(folder / name, extra={"a": np.arange(5)}))
    return folder


@pytest.fixture
def checkpoint(originals, tmp_path):
    return shutil.copytree(originals / "one", tmp_path / "a checkpoint")


def refusal(path, steps=0, params=None, rule=None, buffers=None):
    """The error of a load, after which the optimizer must be as it was."""
    mesh = hs.Mesh()
    opt = hs.ShardedOptimizer(params or problem.initial("mixed"), rule or hs.AdamW(), mesh)
    attach(opt._engine.buffers, buffers or {})
    problem.train(opt, mesh, steps)
    before = everything_of(opt)
    message = error_of(hs.load, path, opt)
    assert everything_of(opt) == before
    return message


def test_another_model_or_rule(ranks, checkpoint):
    params = problem.initial("mixed")
    renamed = {name.replace("pair", "duo"): value for name, value in params.items()}
    cases = {
        "lacks the parameters 'duo'; it has the parameters 'pair'": {"params": renamed},
        "'embed' is float64 (61, 37) there but float64 (37, 61) here": {
            "params": params | {"embed": params["embed"].T}
        },
        "there but float32 (61, 37) here, and 5 more differ": {"params": problem.initial()},
        "lacks the buffers 'mean'": {"buffers": {"mean": np.ones(2)}},
        "state of Adam or AdamW, but this optimizer's rule is SGD": {"rule": hs.SGD(momentum=0.9)},
    }
    before = tree_of(checkpoint)
    for messages in ranks(2, lambda: [refusal(checkpoint, 1, **case) for case in cases.values()]):
        for message, expected in zip(messages, cases, strict=True):
            assert expected in message and str(checkpoint) in message
    assert tree_of(checkpoint) == before


def test_a_newer_format_is_neither_loaded_nor_replaced(ranks, checkpoint):
    (checkpoint / INDEX_NAME).write_text('{"format": 3, "all else": "has changed"}')
    before = tree_of(checkpoint)
    for messages in ranks(2, lambda: (refusal(checkpoint), error_of(saved, checkpoint))):
        assert all("format 3, which is newer" in m and "Upgrade" in m for m in messages)
    assert tree_of(checkpoint) == before


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        (FILE, lambda path, _: path.unlink(), "is missing"),
        (FILE, lambda path, _: os.truncate(path, 5000), "has 5000 bytes instead of"),
        (FILE, lambda path, _: os.truncate(path, 1 << 40), "has 1099511627776 bytes"),
        (FILE, lambda path, _: flip_bit(path, 9), "HDF5 metadata"),
        (FILE, lambda path, _: flip_data(path.parent, 2), "fails its checksum"),
        (FILE, lambda path, twin: shutil.copy(twin / FILE, path), "from another checkpoint"),
        (FILE, lambda path, _: shutil.copy(path.with_stem("stage0-00001"), path), "or rank"),
        (FILE, lambda path, _: replace_with_pipe(path), "is not a regular file"),
        (
            "arrays0-00000.h5",
            lambda path, _: flip_bit(path, path.stat().st_size - 1),
            "fails its checksum",
        ),
        (INDEX_NAME, lambda path, _: path.unlink(), "is missing"),
        (INDEX_NAME, lambda path, _: os.truncate(path, 0), "does not match its checksum"),
        (INDEX_NAME, lambda path, _: os.truncate(path, 1 << 40), "more than any index"),
        (INDEX_NAME, lambda path, _: flip_bit(path, 500), "does not match its checksum"),
    ],
)
def test_a_damaged_file_is_named(ranks, originals, checkpoint, name, harm, message):
    harm(checkpoint / name, originals / "twin")
    fresh, trained = zip(
        *ranks(2, lambda: (refusal(checkpoint), refusal(checkpoint, 1))), strict=True
    )
    for found in (*fresh, *trained, *problems_of(checkpoint)):
        assert str(checkpoint / name) in found and message in found
    assert len(problems_of(checkpoint)) == 1


def test_a_damaged_checkpoint_can_be_saved_over(ranks, checkpoint):
    flip_bit(checkpoint / INDEX_NAME, 500)
    ranks(2, saved, checkpoint)
    assert not problems_of(checkpoint)
    assert len(tree_of(checkpoint)) == 3


def test_an_attachment_that_refuses_undoes_the_load(ranks, tmp_path):
    def attempt():
        mesh, opt = problem.build("mixed")
        attachments = opt._engine.stateful
        notes = attach(attachments, {"first": 1, "picky": "old"})
        hs.save(tmp_path, opt)
        problem.train(opt, mesh, 1)
        notes["first"], before = 2, everything_of(opt)

        def restore(value):
            if value == "old" and mesh.rank == 1:
                raise hs.HpcshardError("another scheduler")

        attachments["picky"] = type(attachments["picky"])(lambda: "new", restore)
        assert "another scheduler" in error_of(hs.load, tmp_path, opt)
        assert (everything_of(opt), notes["first"]) == (before, 2)

    ranks(2, attempt)


def put(*keys, value):
    def change(index):
        for key in keys[:-1]:
            index = index[key]
        index[keys[-1]] = value

    return change


def a_terabyte_that_adds_up(index):
    index["parts"]["stage0"]["files"] = 1 << 20
    entry = index["parameters"]["embed"]
    width = index["parts"]["stage0"]["stores"]["float64-adam"]["widths"][0]
    entry.update(shape=[width << 19], pieces=[{"bucket": 0, "offset": 0, "length": width << 19}])


PART, EMBED = ("parts", "stage0"), ("parameters", "embed")
FORGERIES = [
    put("suffix", value="/../../twin/stage0-00000"),
    put(
        "parts",
        "../twin/stage0",
        value={"files": 1, "size": 99, "block": 1, "stamp_at": 9, "stores": {}},
    ),
    put(*EMBED, "part", value="/etc/stage0"),
    put(*EMBED, "shape", value=[1 << 40, 1 << 19]),
    put(*EMBED, "shape", value=[-61, -37]),
    put("parameters", "nothing", "shape", value=[0, 1 << 59, 1 << 59]),
    put(*EMBED, "dtype", value="object"),
    put(*EMBED, "pieces", 0, "offset", value=1 << 50),
    put(*EMBED, "pieces", 0, "bucket", value=99),
    put(*PART, "files", value=1 << 50),
    put(*PART, "files", value=0),
    put(*PART, "size", value=1 << 50),
    put(*PART, "block", value=0),
    put(*PART, "block", value=1 << 40),
    put(*PART, "stores", "float64-adam", "widths", 0, value=1 << 50),
    put(*PART, "stores", "float64-adam", "slots", "weight", "at", value=1 << 50),
    put(*PART, "stores", "float64-adam", "slots", "exp_avg", "dtype", value="int64"),
    put("step", value=10**30),
    put("step", value="2"),
    put("history", value=[]),
    put("ties", value={"head": "nobody"}),
    put("loss_scale", value={"value": 0.0, "good_steps": 0}),
    put("extra", value={"$array": "9.9"}),
    put("extra", value={"$pickle": "cos"}),
    put("parameters", value=None),
    a_terabyte_that_adds_up,
]


@pytest.mark.parametrize("change", FORGERIES)
def test_absurd_metadata_with_a_right_checksum(checkpoint, change):
    forge_index(checkpoint, change)
    read_weights = hs.read_weights
    tracemalloc.start()
    try:
        with pytest.raises(DamageError, match=r"not a valid index|00003\.h5 is missing"):
            read_weights(checkpoint)["embed"]
        assert 1 <= len(problems_of(checkpoint)) <= 21
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (put(*EMBED, "pieces", 0, "offset", value=-1), "pieces[0].offset"),
        (put("history", 0, "mesh", "data", value="3"), "history[0].mesh.data"),
        (put("history", 0, "mesh", "data", value=-3), "history has a bad mesh"),
        (put("id", value="0" * 32 + "\n"), "$.id"),
    ],
)
def test_an_invalid_index_has_its_place_named(checkpoint, change, place):
    forge_index(checkpoint, change)
    assert place in error_of(hs.read_weights, checkpoint)


@pytest.mark.parametrize("body", [b'"a": ' + b"[" * 100_000, b"\xff\xfe", b'"step": 1}'])
def test_an_index_that_is_no_index(checkpoint, body):
    (checkpoint / INDEX_NAME).write_bytes(sealed(body))
    assert "is not a valid index" in error_of(hs.read_weights, checkpoint)


def test_keys_from_a_later_release_are_ignored(checkpoint):
    forge_index(checkpoint, put(*EMBED, "new", value=1))
    assert hs.read_weights(checkpoint)["embed"].shape == (61, 37)


def test_bad_paths(ranks, tmp_path):
    def attempts():
        mesh, opt = problem.build()
        return [
            error_of(hs.load, tmp_path / "nowhere", opt),
            error_of(hs.load, tmp_path / "empty", opt),
            error_of(hs.load, tmp_path / "file", opt),
            error_of(hs.save, tmp_path / "file", opt),
            error_of(hs.save, tmp_path / "file" / "below", opt),
            error_of(hs.save, tmp_path / "run", opt),
            error_of(hs.save, tmp_path / ("long" * 99), opt),
            error_of(hs.save, tmp_path / f"rank{mesh.rank}", opt),
            error_of(hs.save, None, opt),
            error_of(hs.save, "", opt),
            error_of(hs.save, opt, tmp_path),
        ]

    (tmp_path / "empty").mkdir()
    (tmp_path / "run" / "step-00000001").mkdir(parents=True)
    (tmp_path / "file").write_text("mine")
    before = tree_of(tmp_path)
    expected = [
        "does not exist",
        "holds no checkpoint",
        "is a file",
        "is a file",
        "is a file",
        "is a run folder",
        "File name too long",
        "ranks disagree on the path",
        "dir must be a path",
        "dir must be a path",
        "opt must be an optimizer",
    ]
    for messages in ranks(2, attempts):
        assert [e for e, message in zip(expected, messages, strict=True) if e not in message] == []
    assert tree_of(tmp_path) == before


def test_a_folder_that_ranks_do_not_share(ranks, tmp_path):
    def save_at_home(name):
        mesh, opt = problem.build()
        write_file = saving.write_file

        def on_own_disk(path, *arguments):
            write_file(tmp_path / str(mesh.rank) / path.parent.name / path.name, *arguments)

        with mock.patch.object(saving, "write_file", on_own_disk):
            return error_of(hs.save, tmp_path / "0" / name, opt)

    for rank in "01":
        (tmp_path / rank / "there").mkdir(parents=True)
    for name in ("new", "there"):
        assert all("that all ranks share" in message for message in ranks(2, save_at_home, name))
    assert list(tree_of(tmp_path / "0")) == [Path("there")]


def test_a_state_that_could_not_be_loaded_is_not_saved(ranks, tmp_path):
    def clash():
        _, opt = problem.build()
        attach(opt._engine.buffers, {"embed": np.ones(1)})
        return error_of(hs.save, tmp_path / "one", opt)

    assert all("'embed' names more than one" in message for message in ranks(2, clash))
    assert not tree_of(tmp_path)


def test_saving_on_one_rank_only_is_an_error_and_no_hang(ranks, tmp_path):
    def lopsided():
        mesh, opt = problem.build()
        return error_of(hs.save, tmp_path, opt) if mesh.rank == 0 else error_of(opt.digest)

    assert all("hpcshard.save()" in message for message in ranks(2, lopsided))
