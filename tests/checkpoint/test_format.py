"""The format stays what docs/format.md says, and what the committed checkpoints have."""

import json
import re
import shutil
import struct
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import xxhash

import hpcshard as hs
from hpcshard.checkpoint.reader import problems_of
from support import launcher
from support.checkpoints import attach, flip_bit, index_of, same_bits, sharing_at_most

FORMAT_1 = Path(__file__).with_name("format1")
"""Written by `write_sample` on 4 ranks. Never replace it: every release must load it."""
FORMAT_1_DIGEST = "8aeae5f2d2176b3dcab8bb5f9fc7d49f"
FORMAT_2 = Path(__file__).with_name("format2")
"""Written by `write_second_sample` on 3 ranks, and likewise never to be replaced."""

WEIGHTS = {
    "embed": np.arange(330, dtype=np.float32).reshape(30, 11) / 64,
    "block 1/größe": (np.arange(5) - 2).astype(ml_dtypes.bfloat16),
    "fixed": np.array(0.1),
}
COUNTS = np.array([[1, 2, 3]], np.int16)


def sample(stages, counts):
    mesh = hs.Mesh(pipeline=stages)
    params = WEIGHTS | {"head": WEIGHTS["embed"].copy()}
    opt = hs.ShardedOptimizer(
        dict(list(params.items())[mesh.pipeline.rank :: stages]),
        hs.Adam(lr=0.25, betas=(0.5, 0.75), eps=0),
        mesh,
        ties={"head": "embed"},
        frozen="fixed",
        loss_scale=hs.LossScale(init_scale=1, growth_interval=5),
        comm_buffer_mb=0.001,
    )
    engine = opt._engine
    buffers = attach(engine.buffers, {"counts": counts} if mesh.pipeline.rank == 0 else {})
    return opt, buffers, attach(engine.stateful, {"schedule": {"sum": int(counts.sum())}})


def step(opt):
    """With a constant gradient, Adam lowers each weight by the learning rate."""
    opt.accumulate({n: np.full_like(w, 2) for n, w in opt.params.items() if n != "head"})
    opt.step()


def write_sample(path):
    opt, _, _ = sample(2, COUNTS)
    step(opt)
    hs.save(path, opt, {"best": (float("inf"), np.float32(3)), "order": np.arange(3)})


@pytest.fixture(scope="module", params=["committed", "written now", "in shared files"])
def checkpoint(request, ranks, tmp_path_factory):
    if request.param == "committed":
        return FORMAT_1
    path = tmp_path_factory.mktemp("format") / "sample"
    (ranks if "shared" in request.param else sharing_at_most(0, ranks))(4, write_sample, path)
    return path


def test_it_loads_and_trains_on(ranks, checkpoint):
    def resume():
        opt, buffers, attachments = sample(1, np.zeros_like(COUNTS))
        extra = hs.load(checkpoint, opt)
        assert (opt.steps_taken, opt.digest()) == (1, FORMAT_1_DIGEST)
        assert extra["best"] == (np.inf, 3) and extra["order"].tolist() == [0, 1, 2]
        assert same_bits(buffers["counts"], COUNTS) and attachments == {"schedule": {"sum": 6}}
        for _ in range(4):
            step(opt)
        assert opt.loss_scale == 2
        return {name: np.array(weight, np.float64) for name, weight in opt.params.items()}

    weights = ranks(3, resume)[2]
    assert weights["fixed"] == 0.1
    for name in ("embed", "block 1/größe"):
        np.testing.assert_allclose(weights[name], WEIGHTS[name].astype(float) - 1.25, atol=1e-5)


PAGE = (launcher.ROOT / "docs" / "format.md").read_text(encoding="utf-8")


def snippet():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert "import hpcshard" not in code
    exec(code, names := {})
    return names["read_tensor"]


class Rows:
    """Lowers each weight by its column's sum of gradients, times the rate over the step count."""

    lr = 0.25

    def update(self, weight, gradient, state, lr):
        state["count"] = state.get("count", 0) + 1
        state["sums"] = state.get("sums", 0) + gradient.sum(axis=0).astype(np.int16)
        state["notes"] = [None, "text", np.float32(state["count"])]
        weight -= state["sums"] * (lr / state["count"])


def second_sample():
    params = WEIGHTS | {"rows": np.zeros((3, 5), ml_dtypes.bfloat16), "last": np.zeros((2, 2))}
    groups = {"rows": Rows(), "last": Rows(), "block*": hs.SGD(0.125)}
    rule = hs.Adam(lr=0.25, betas=(0.5, 0.75), eps=0, amsgrad=True)
    return hs.ShardedOptimizer(params, rule, hs.Mesh(), groups=groups, frozen="fixed")


def write_second_sample(path):
    """The second of two saves, so that its frozen weights are in the first one's files."""
    opt = second_sample()
    for _ in range(2):
        step(opt)
        hs.save(path, opt)


@pytest.mark.parametrize("is_committed", [True, False])
def test_format_2_has_a_rule_and_state_for_each_parameter(ranks, tmp_path, is_committed):
    def resume():
        hs.load(path, opt := second_sample())
        step(opt)
        return dict(opt.params)

    path = FORMAT_2 if is_committed else tmp_path
    if not is_committed:
        ranks(3, write_second_sample, path)
    index, read = index_of(path), snippet()
    rules = {"embed": "amsgrad", "block 1/größe": "sgd", "rows": "Rows", "last": "Rows"}
    assert (index["format"], index["rules"]) == (2, rules) and not problems_of(path)
    assert index["parts"]["frozen0"]["id"] not in (None, index["id"])
    assert index["state"]["rows"]["count"] == 2
    assert same_bits(read(path, "rows", "sums"), np.full(5, 12, np.int16))
    assert same_bits(read(path, "rows", "master"), np.full((3, 5), -3, np.float32))
    for weights in ranks(2, resume):
        assert (weights["rows"] == -4.5).all() and (weights["last"] == -3).all()
        assert weights["fixed"] == 0.1
        assert weights["block 1/größe"].tolist() == [-2.75, -1.75, -0.75, 0.25, 1.25]
        np.testing.assert_allclose(weights["embed"], WEIGHTS["embed"] - 0.75, atol=1e-5)


def test_the_snippet_of_the_format_page(checkpoint):
    read = snippet()
    assert same_bits(read(checkpoint, "head"), WEIGHTS["embed"] - np.float32(0.25))
    assert same_bits(read(checkpoint, "embed", "exp_avg"), np.ones((30, 11), np.float32))
    for slot in ("weight", "master"):
        assert read(checkpoint, "block 1/größe", slot).tolist() == [-2.25, -1.25, -0.25, 0.75, 1.75]
    assert same_bits(read(checkpoint, "fixed"), WEIGHTS["fixed"])
    assert same_bits(read(checkpoint, "counts"), COUNTS)
    keys = index_of(checkpoint).keys() - {"format", "xxh3", "rule"}  # The last is format 1's.
    assert all(f"| `{key}` |" in PAGE for key in keys)


def test_the_checksums_are_as_the_page_says(checkpoint):
    first, _, rest = (checkpoint / "hpcshard-index.json").read_bytes().partition(b"\n")
    index, number = index_of(checkpoint), 1 if checkpoint == FORMAT_1 else 2
    checksum = xxhash.xxh3_128_hexdigest(rest, seed=number - 1)
    assert json.loads(first[:-1] + b"}") == {"format": number, "xxh3": checksum}
    store = index["parameters"]["embed"]["store"]
    part = index["parts"]["stage0"]
    last = part["files"] - 1
    path = checkpoint / f"stage0-{last:05d}.h5"
    key = xxhash.xxh3_64_intdigest(f"{index['id']}/stage0/{last}".encode())
    data = path.read_bytes()
    with h5py.File(path, "r", locking=False) as file:
        dataset, expected = file[f"{store}/exp_avg"], []
        at = dataset.id.get_offset()
        for width in part["stores"][store]["widths"]:
            end = at + 4 * width
            for start in range(at, end, part["block"]):
                block = data[start : min(start + part["block"], end)]
                expected.append(xxhash.xxh3_64_intdigest(block, key ^ start))
            at = end
        assert file[f"{store}/exp_avg.xxh3"][:].tolist() == expected
        in_frame = np.ones(len(data), bool)

        def leave_out(_, item):
            if isinstance(item, h5py.Dataset):
                in_frame[item.id.get_offset() :][: item.nbytes] = False

        file.visititems(leave_out)
        frame = np.frombuffer(data, np.uint8)[in_frame].tobytes()
        assert file["stamp"][:].tobytes() == struct.pack(
            "<QQ", key, xxhash.xxh3_64_intdigest(frame, key)
        )


@pytest.mark.parametrize("committed", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_a_flipped_bit_is_found_wherever_it_is(tmp_path, committed):
    checkpoint = shutil.copytree(committed, tmp_path / "copy")
    for path in sorted(checkpoint.iterdir()):
        size = path.stat().st_size
        for at in {*range(0, size, 61), size - 1}:
            flip_bit(path, at, at % 8)
            (found,) = problems_of(checkpoint)
            assert str(path) in found
            flip_bit(path, at, at % 8)
    assert not problems_of(checkpoint)
