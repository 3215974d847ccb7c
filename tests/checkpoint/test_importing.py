"""Starting from others' weights: their folders, their names, their bits and their step count."""

import json
import shutil
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import hpcshard as hs
from hpcshard.checkpoint.names import match_names
from hpcshard.core.dtypes import DTYPES
from hpcshard.sharding.layout import owned_segments
from support import problem
from support.checkpoints import error_of, everything_of, index_of, names_in, same_bits, saved

INDEX = "model.safetensors.index.json"
SHARDS = {"embed": "model-00001-of-00002.safetensors", "pair": "model-00002-of-00002.safetensors"}
WEIGHTS = {name: 2 * problem.initial()[name] for name in SHARDS}


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))


@pytest.fixture
def folder(tmp_path):
    """A sharded Hugging Face folder."""
    (folder := tmp_path / "model").mkdir()
    for name, shard in SHARDS.items():
        save_file({name: WEIGHTS[name]}, folder / shard)
    write_index(folder, SHARDS)
    return folder


def assert_reads(path, expected=WEIGHTS):
    np.testing.assert_equal(dict(hs.read_weights(path)), expected)


def test_a_sharded_folder_reads_however_it_was_copied(folder, tmp_path):
    assert_reads(folder)
    text = (folder / INDEX).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / INDEX).write_text(text, encoding, newline="\r\n")
        assert_reads(folder / INDEX)
    for number, name in enumerate(names_in(folder)):  # As in the hub's cache.
        (folder / name).rename(tmp_path / f"blob{number}")
        (folder / name.upper()).symlink_to(f"../blob{number}")
    assert_reads(folder)
    assert_reads(folder / INDEX.upper())


def test_a_folder_gives_the_file_that_transformers_takes(folder):
    (folder / "pytorch_model.bin").touch()
    assert_reads(folder)
    save_file(whole := {"w": np.ones(1)}, folder / "model.safetensors")
    assert_reads(folder, whole)
    save_file(adapter := {"a": np.ones(1)}, folder / "adapter_model.safetensors")
    assert "a model and an adapter" in error_of(hs.read_weights, folder)
    for name in ("model.safetensors", "pytorch_model.bin", INDEX):
        (folder / name).unlink()
    assert_reads(folder, adapter)
    (folder / "adapter_model.safetensors").unlink()
    assert "index of their shards" in error_of(hs.read_weights, folder)


def test_an_index_is_not_trusted(folder, tmp_path):
    outside = shutil.copy(folder / SHARDS["pair"], tmp_path / "outside.safetensors")
    (folder / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "cut.safetensors").write_bytes(outside.read_bytes()[:-1])
    (folder / "gone.safetensors").symlink_to("nothing")
    for shard, expected in (
        ("../outside.safetensors", "must be in its own folder"),
        (str(outside), "must be in its own folder"),
        ("..", "lacks '..'"),
        ("gone.safetensors", "lacks 'gone.safetensors'"),
        (INDEX, "holds no weights"),
        (SHARDS["embed"], "lacks 'pair'"),
        ("lfs.safetensors", "git lfs pull"),
        ("cut.safetensors", f"cannot read weights from {folder / 'cut.safetensors'}"),
        (None, "is not an index"),
    ):
        write_index(folder, SHARDS | {"pair": shard})
        assert expected in error_of(hs.read_weights, folder)
    for text in ("", "[]", '{"model_type": "gpt2"}'):
        (folder / INDEX).write_text(text)
        assert "is not an index" in error_of(hs.read_weights, folder)


def test_a_torch_file_needs_torch(tmp_path):
    (tmp_path / "model.pt").touch()
    with mock.patch.dict(sys.modules, torch=None):
        assert "needs PyTorch" in error_of(hs.read_weights, tmp_path / "model.pt")


def test_an_export_never_stands_in_for_a_checkpoint(ranks, tmp_path):
    checkpoint = tmp_path / "step-00000002"
    ranks(2, saved, checkpoint)
    expected = dict(hs.read_weights(checkpoint))
    for path in (checkpoint, tmp_path):
        save_file(WEIGHTS, path / "model.safetensors")
        assert_reads(path, expected)
    damaged = checkpoint.rename(f"{checkpoint}.damaged")
    assert "no step-* folder" in error_of(hs.read_weights, tmp_path)
    shutil.rmtree(damaged)
    (tmp_path / "hpcshard-has-saved").touch()
    assert "no step-* folder" in error_of(hs.read_weights, tmp_path)


def test_bad_input_changes_nothing_on_any_rank(ranks, folder):
    def attempts():
        mesh, opt = problem.build("bfloat16")
        before = everything_of(opt)
        quantized = {"pair": np.ones(2, ml_dtypes.float8_e4m3fn), "pair_scale_inv": np.ones(1)}
        for source, step, expected in (
            (folder, 5, f"lacks {SHARDS['pair']!r}"),
            ({"module.pair": np.ones(2), "module.module.pair": np.ones(2)}, 5, "cannot tell"),
            (WEIGHTS | quantized, 5, "is quantized"),
            (WEIGHTS, mesh.rank, "ranks disagree"),
            (WEIGHTS, None if mesh.rank else 0, "ranks disagree"),
            (WEIGHTS, -mesh.rank, "on rank 1: step must be a whole number"),
            *((WEIGHTS, step, "step must be") for step in (1.5, "3", True, 10**18)),
        ):
            assert expected in error_of(hs.load_weights, source, opt, step=step)
        assert everything_of(opt) == before

    (folder / SHARDS["pair"]).unlink()
    ranks(2, attempts)


PEFT = "base_model.model."


@pytest.mark.parametrize(
    "pairs",
    [
        {"w": "module._orig_mod.w", "b": "module._orig_mod.b"},
        {"module.w": "w", "net._fsdp_wrapped_module.b": "net.b"},
        {"w": "w", "0._checkpoint_wrapped_module.w": "0._orig_mod.w"},
        {"w": "_orig_mod.w", "module.w": "_orig_mod.module.w"},
        {"w": None, "module.w": "module.w"},
        {"w": "w", None: "module.w"},
        {"w": "w", "b": None, None: "module.b"},
        {"w": None, None: "my_module.w"},
        {"w": None, None: f"{PEFT}w"},
        {
            f"{PEFT}q.lora_A.mine.weight": f"{PEFT}q.lora_A.weight",
            f"{PEFT}q.lora_magnitude_vector.mine.weight": f"{PEFT}q.lora_magnitude_vector",
            f"{PEFT}q.base_layer.bias": f"{PEFT}q.base_layer.bias",
            f"{PEFT}head.modules_to_save.mine.weight": f"{PEFT}head.weight",
            f"{PEFT}head.original_module.weight": None,
        },
        {"q.hada_w1_a.default": f"{PEFT}q.hada_w1_a"},
    ],
)
def test_names_match_through_wrappers(pairs):
    """Each pair is the model's name and the given one."""
    wanted, offered = (list(filter(None, names)) for names in (pairs, pairs.values()))
    assert match_names(wanted, offered) == {n: m for n, m in pairs.items() if n and m}


def test_one_name_for_two_weights_is_an_error():
    assert "cannot tell" in error_of(match_names, ["module.w", "module.module.w"], ["w"])
    adapters = [f"{PEFT}q.lora_A.{name}.weight" for name in ("one", "other")]
    assert "cannot tell" in error_of(match_names, adapters, [f"{PEFT}q.lora_A.weight"])


def test_a_tied_weight_takes_an_exact_name_before_a_wrapped_one(ranks):
    def load():
        opt = hs.ShardedOptimizer({"w": np.zeros(2)}, hs.SGD(), hs.Mesh(), ties={"head": "w"})
        report = hs.load_weights({"_orig_mod.w": np.ones(2), "head": np.full(2, 2.0)}, opt)
        assert (opt.params["w"] == 2).all()
        assert hs.load_weights({"module.head": np.ones(2)}, opt) == report
        assert (opt.params["w"] == 1).all() and not report.missing and not report.unexpected

    ranks(2, load)


def test_masters_keep_the_bits_of_float32(ranks):
    def assert_masters(opt, expected):
        engine = opt._engine
        for bucket in engine.layout.updated_buckets:
            for part in owned_segments(bucket, engine.slice_index):
                whole = expected[engine.layout.tensors[part.tensor].name].reshape(-1)
                found = engine.read(bucket, "master")[part.offset :][: part.length]
                assert same_bits(found, whole[part.start :][: part.length].astype(np.float32))

    def check():
        for half in ("bfloat16", "float16"):
            _, opt = problem.build(half, frozen="out.*", comm_buffer_mb=0.004)
            for dtype in DTYPES:
                given = {name: w.astype(DTYPES[dtype]) for name, w in problem.initial().items()}
                hs.load_weights(given, opt)
                rounded = {name: weight.astype(DTYPES[half]) for name, weight in given.items()}
                assert all(same_bits(opt.params[name], rounded[name]) for name in given)
                assert_masters(opt, given if DTYPES[dtype].itemsize > 2 else rounded)

        # Just above a tie of float16, and in float32 right on it.
        opt = hs.ShardedOptimizer({"w": np.zeros(1, np.float16)}, hs.SGD(), hs.Mesh())
        hs.load_weights({"w": np.array([1 + 2**-11 + 2**-40])}, opt)
        assert opt.params["w"] == 1 + 2**-10
        assert_masters(opt, {"w": np.array([1 + 2**-11 + 2**-23])})

    ranks(3, check)


def test_a_run_goes_on_from_a_foreign_step(ranks, folder, tmp_path):
    def script(run_folder, total):
        mesh, opt = problem.build("bfloat16", hs.AdamW(lr=lambda step: 1 / step))
        hs.load_weights(folder, opt, step=1000)
        with hs.Run(run_folder, opt, progress=False) as run:
            rates = {step: problem.train(opt, mesh, 1)[0].lr for step in run.steps(total)}
        hs.load_weights({"nothing": np.zeros((0, 3))}, opt)
        assert opt.steps_taken == total
        return rates, opt.digest()

    run = tmp_path / "run"
    assert ranks(2, script, run, 1002)[0][0] == {1000: 1 / 1000, 1001: 1 / 1001}
    rates, digest = ranks(3, script, run, 1003)[0]
    assert rates == {1002: 1 / 1002}
    assert ranks(2, script, tmp_path / "whole", 1003)[0][1] == digest
    assert [each["step"] for each in index_of(run / "step-00001003")["history"]] == [1000, 1002]
