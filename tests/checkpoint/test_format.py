"""The format stays what docs/format.md says, and what the committed checkpoint has."""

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
from support.checkpoints import attach, flip_bit, index_of, same_bits

FORMAT_1 = Path(__file__).with_name("format1")
"""Written by `write_sample` on 4 ranks. Never replace it: every release must load it."""
FORMAT_1_DIGEST = "8aeae5f2d2176b3dcab8bb5f9fc7d49f"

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


@pytest.fixture(scope="module", params=["committed", "written now"])
def checkpoint(request, ranks, tmp_path_factory):
    if request.param == "committed":
        return FORMAT_1
    path = tmp_path_factory.mktemp("format") / "sample"
    ranks(4, write_sample, path)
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


def test_the_snippet_of_the_format_page(checkpoint):
    page = (launcher.ROOT / "docs" / "format.md").read_text(encoding="utf-8")
    (snippet,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "import hpcshard" not in snippet
    exec(snippet, names := {})
    read = names["read_tensor"]
    assert same_bits(read(checkpoint, "head"), WEIGHTS["embed"] - np.float32(0.25))
    assert same_bits(read(checkpoint, "embed", "exp_avg"), np.ones((30, 11), np.float32))
    for slot in ("weight", "master"):
        assert read(checkpoint, "block 1/größe", slot).tolist() == [-2.25, -1.25, -0.25, 0.75, 1.75]
    assert same_bits(read(checkpoint, "fixed"), WEIGHTS["fixed"])
    assert same_bits(read(checkpoint, "counts"), COUNTS)
    assert all(f"| `{key}` |" in page for key in index_of(checkpoint).keys() - {"format", "xxh3"})


def test_the_checksums_are_as_the_page_says(checkpoint):
    first, _, rest = (checkpoint / "hpcshard-index.json").read_bytes().partition(b"\n")
    assert json.loads(first[:-1] + b"}") == {"format": 1, "xxh3": xxhash.xxh3_128_hexdigest(rest)}
    index = index_of(checkpoint)
    part, path = index["parts"]["stage0"], checkpoint / "stage0-00001.h5"
    key = xxhash.xxh3_64_intdigest(f"{index['id']}/stage0/1".encode())
    data = path.read_bytes()
    with h5py.File(path, "r", locking=False) as file:
        dataset, expected = file["float32/exp_avg"], []
        at = dataset.id.get_offset()
        for width in part["stores"]["float32"]["widths"]:
            end = at + 4 * width
            for start in range(at, end, part["block"]):
                block = data[start : min(start + part["block"], end)]
                expected.append(xxhash.xxh3_64_intdigest(block, key ^ start))
            at = end
        assert file["float32/exp_avg.xxh3"][:].tolist() == expected
        in_frame = np.ones(len(data), bool)

        def leave_out(_, item):
            if isinstance(item, h5py.Dataset):
                in_frame[item.id.get_offset() :][: item.nbytes] = False

        file.visititems(leave_out)
        frame = np.frombuffer(data, np.uint8)[in_frame].tobytes()
        assert file["stamp"][:].tobytes() == struct.pack(
            "<QQ", key, xxhash.xxh3_64_intdigest(frame, key)
        )


def test_a_flipped_bit_is_found_wherever_it_is(tmp_path):
    checkpoint = shutil.copytree(FORMAT_1, tmp_path / "copy")
    for path in sorted(checkpoint.iterdir()):
        size = path.stat().st_size
        for at in {*range(0, size, 61), size - 1}:
            flip_bit(path, at, at % 8)
            (found,) = problems_of(checkpoint)
            assert str(path) in found
            flip_bit(path, at, at % 8)
    assert not problems_of(checkpoint)
