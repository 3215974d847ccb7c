"""inspect, verify and export, and reading or starting from what they write."""

import json
import shutil
import tracemalloc
from unittest import mock

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hpcshard as hs
from hpcshard.checkpoint.reader import Reader
from hpcshard.cli.main import main
from support import launcher, problem
from support.checkpoints import (
    TIES,
    attach,
    error_of,
    everything_of,
    flip_data,
    names_in,
    run_folder,
    same_bits,
    warnings,
)

SUFFIXES = [".h5", ".safetensors", ".npz"]
BUFFERS = {"bn.count": np.array(7), "mask": np.eye(2, dtype=bool)}
ODD_NAMES = [
    "a",
    "a/b",
    "c/d e/größe 層",
    "/f",
    "g//h/",
    ".",
    "../i",
    ".escaped/%41",
    "a.npy",
    "[b]\n",
]


def with_buffers(buffers, **options):
    mesh, opt = problem.build("mixed", ties=TIES, **options)
    opt._engine.aliases["same mask"] = "mask"
    return mesh, opt, attach(opt._engine.buffers, dict(buffers))


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    """A run folder with steps 1 and 2, its digest, and all its arrays."""

    def launch():
        mesh, opt, _ = with_buffers(BUFFERS, comm_buffer_mb=0.01, frozen="pair")
        folder = run_folder(path, opt)
        folder.open()
        problem.train(opt, mesh, 1)
        folder.save({})
        folder.close()
        return opt.digest(), problem.copies(opt.params) | BUFFERS | {"same mask": BUFFERS["mask"]}

    path = tmp_path_factory.mktemp("commands") / "my run"
    ranks(2, launch)
    return path, *ranks(3, launch)[0]


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main([str(word) for word in words]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return run


def test_inspect(command, trained):
    run, digest, _ = trained
    facts = command("inspect", run, "--json")
    assert facts == command("inspect", run / "step-00000002", "--json")
    assert (facts["step"], facts["digest"], facts["ties"]["head"]) == (2, digest, "embed")
    assert facts["mesh"] == {"data": 1, "sharding": 3, "pipeline": 1}
    assert [(entry["step"], entry["ranks"]) for entry in facts["history"]] == [(0, 2), (1, 3)]
    assert facts["bytes"] == sum(path.stat().st_size for path in run.glob("step-00000002/*"))
    assert facts["parameters"] == sum(array.size for array in problem.initial().values())
    assert facts["tensors"]["pair"] == {"dtype": "float32", "shape": [2], "role": "frozen"}
    assert facts["tensors"]["mask"]["role"] == "buffer"
    text = " ".join(command("inspect", run).split())
    for fact in (f"digest {digest}", "from step 1 3 ranks", "layer.w float32 (131, 53) trained"):
        assert fact in text
    assert digest not in command("inspect", run, "--quick")


def test_the_commands_need_no_mpi(trained, tmp_path):
    script = """
import sys
sys.modules["mpi4py"] = sys.modules["numba"] = None
import hpcshard
from hpcshard.cli.main import main
run, out = sys.argv[1:]
assert [main(["inspect", run]), main(["verify", run]), main(["export", run, out])] == [0, 0, 0]
print(len(hpcshard.read_weights(out)))
"""
    result = launcher.run(None, "-c", script, trained[0], tmp_path / "out.h5")
    assert result.stdout.endswith(f"\n{len(trained[2])}\n")


def test_damage_fails_every_command_and_leaves_an_old_export(command, trained, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    out = tmp_path / "exports" / "model.safetensors"
    assert command("verify", run, "--json")["ok"]
    assert command("export", run, out, "--json")["step"] == 2
    before, damaged = out.read_bytes(), flip_data(run / "step-00000002", 0, "weight")

    old, new = command("verify", run, "--json", status=1)["checkpoints"]
    assert old["ok"] and not new["ok"]
    for words in (["verify", run], ["inspect", run], ["export", run, out]):
        assert str(damaged) in command(*words, status=1)
    assert (out.read_bytes(), names_in(out.parent)) == (before, [out.name])
    assert "must end in one of" in command("export", run, tmp_path / "model.pt", status=1)
    assert "checkpoint's file" in command("export", run, damaged, status=1)
    assert "holds no checkpoint" in command("verify", out.parent, status=1)


def test_two_exports_to_one_name_do_not_mix(command, trained, tmp_path):
    run, out, alone = trained[0], tmp_path / "both" / "model.h5", tmp_path / "alone.h5"
    real_pieces = Reader.pieces

    def overtaken(*arguments):
        patch.stop()
        command("export", run / "step-00000001", out, "--no-aliases")
        return real_pieces(*arguments)

    (patch := mock.patch.object(Reader, "pieces", overtaken)).start()
    command("export", run, out)
    command("export", run, alone)
    assert names_in(out.parent) == [out.name]
    assert out.read_bytes() == alone.read_bytes()


def read_without_hpcshard(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    with h5py.File(path) as file:
        return {n: d[...].view(d.attrs.get("dtype", d.dtype)) for n, d in file.items()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_export_opens_anywhere_and_starts_a_run(ranks, command, trained, tmp_path, suffix):
    def start():
        _, opt, buffers = with_buffers({n: np.zeros_like(b) for n, b in BUFFERS.items()})
        report = hs.load_weights(out, opt)
        assert all(same_bits(buffers[name], BUFFERS[name]) for name in BUFFERS)
        return report.missing, report.unexpected, opt.steps_taken, opt.digest()

    run, digest, arrays = trained
    out = tmp_path / f"my model{suffix}"
    command("export", run, out)
    for found in (read_without_hpcshard(out), hs.read_weights(out), hs.read_weights(run)):
        assert found.keys() == arrays.keys()
        for name, array in arrays.items():
            may_widen = (suffix, array.dtype) == (".npz", ml_dtypes.bfloat16)
            is_widened = may_widen and found[name].itemsize == 4
            assert same_bits(found[name], array.astype(np.float32) if is_widened else array), name
    assert ranks(2, start) == [([], [], 0, digest)] * 2
    command("export", run, out, "--no-aliases")
    assert arrays.keys() - hs.read_weights(out).keys() == {"head", "same mask"}


def test_odd_names_just_work(ranks, command, tmp_path):
    params = {name: np.full(3, float(i)) for i, name in enumerate(ODD_NAMES)}

    def save():
        opt = hs.ShardedOptimizer(params, hs.AdamW(), hs.Mesh(), ties={"x/y": "a/b", "z//": "a"})
        hs.save(tmp_path / "größe 1", opt)
        hs.load(tmp_path / "größe 1", opt)
        return problem.copies(opt.params)

    expected = ranks(2, save)[1]
    assert "'[b]\\n'" in command("inspect", tmp_path / "größe 1")
    for suffix in [*SUFFIXES, ".HDF5"]:
        command("export", tmp_path / "größe 1", out := tmp_path / f"out{suffix}")
        np.testing.assert_equal(dict(hs.read_weights(out)), expected)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["c"]["d e"]["größe 層"][0] == 2


def test_exports_stream(ranks, command, tmp_path):
    def save():
        weights = np.arange(12_000_000, dtype=np.float32)
        hs.save(tmp_path / "large", hs.ShardedOptimizer({"w": weights}, hs.SGD(), hs.Mesh()))

    ranks(2, save)
    for suffix in SUFFIXES:
        tracemalloc.start()
        command("export", tmp_path / "large", out := tmp_path / f"out{suffix}")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 24_000_000
        assert np.array_equal(hs.read_weights(out)["w"], np.arange(12_000_000, dtype=np.float32))


@pytest.mark.parametrize(("count", "stages"), [(3, 1), (4, 2)])
def test_starting_from_other_weights_equals_building_with_them(ranks, tmp_path, count, stages):
    def compare():
        mesh = hs.Mesh(pipeline=stages)

        def build(params):
            items = list((params | {"head": params["embed"].copy()}).items())
            mine = dict(items[::-1][mesh.pipeline.rank :: stages])
            return hs.ShardedOptimizer(mine, hs.AdamW(), mesh, ties=TIES, comm_buffer_mb=0.004)

        initial = problem.initial("bfloat16")
        loaded = build(initial)
        with warnings() as messages:
            report = hs.load_weights(tmp_path / "theirs.safetensors", loaded)
        assert (sorted(report.missing), report.unexpected) == (["gain", "pair"], ["stranger"])
        assert len(messages) == (2 if mesh.rank == 0 else 0)
        built = build(initial | {n: w.astype(ml_dtypes.bfloat16) for n, w in given.items()})
        assert everything_of(loaded) == everything_of(built)

    # Float32 values that bfloat16 holds: of any others, only the loaded masters would keep more.
    given = {n: 3 * w for n, w in problem.initial().items() if n not in ("gain", "pair")}
    given = {n: w.astype(ml_dtypes.bfloat16).astype(np.float32) for n, w in given.items()}
    renamed = {name.replace("embed", "head"): weight for name, weight in given.items()}
    save_file(renamed | {"stranger": np.ones(1)}, tmp_path / "theirs.safetensors")
    ranks(count, compare)


def test_weights_that_do_not_fit_change_nothing(ranks, tmp_path):
    def attempts():
        _, opt = problem.build("float16")
        before, good = everything_of(opt), {"embed": np.zeros((61, 37))}
        for source, expected in (
            (
                good | {"pair": np.zeros(3)},
                "'pair' is float64 (3,), but the model's is float16 (2,)",
            ),
            (good | {"pair": np.zeros(2, np.int8)}, "'pair' is int8"),
            (good | {"pair": np.full(2, 1e9)}, "too large for float16"),
            (good | {"pair": None}, "is a NoneType"),
            ({"other.embed": good["embed"]}, "none of the weights' names fit"),
            (tmp_path / "nothing.h5", "does not exist"),
        ):
            assert expected in error_of(hs.load_weights, source, opt)
        assert everything_of(opt) == before

    ranks(2, attempts)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_bad_file_is_named(command, trained, tmp_path, suffix):
    command("export", trained[0], out := tmp_path / f"out{suffix}")
    for content in (out.read_bytes()[:-999], b"", b"\xff" * 99):
        out.write_bytes(content)
        assert f"cannot read weights from {out}" in error_of(hs.read_weights, out)


def test_files_cannot_run_code_or_lead_elsewhere(trained, tmp_path):
    np.savez(tmp_path / "pickled.npz", w=np.array([None]))
    assert "allow_pickle" in error_of(hs.read_weights(tmp_path / "pickled.npz").get, "w")
    (tmp_path / "secret").write_bytes(b"12345678")
    with h5py.File(tmp_path / "sly.h5", "w") as file:
        file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["loop"] = file["/"]
        file.create_dataset("outside", (8,), "u1", external=[(tmp_path / "secret", 0, 8)])
        file.create_dataset("hollow", (1 << 40,), "u1")
    weights = hs.read_weights(tmp_path / "sly.h5")
    assert sorted(weights) == ["hollow", "outside"]
    assert "lie in other files" in error_of(weights.get, "outside")
    assert "never written" in error_of(weights.get, "hollow")
    assert "Give its folder" in error_of(hs.read_weights, next(trained[0].glob("*/stage0*")))
