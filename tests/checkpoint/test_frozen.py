"""Checkpoints share the files of frozen weights, and each still stands alone."""

import errno
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import hpcshard as hs
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.reader import problems_of
from hpcshard.cli.main import main
from support import problem
from support.checkpoints import flip_bit, same_bits, sharing_at_most, warnings

BASE = problem.noise((1024, 1024), "base").astype(np.float32)


def adapter(mesh, base=BASE):
    params = {"base": base, "a": np.ones(300, np.float32), "scale": np.ones(3)}
    own = dict(list(params.items())[mesh.pipeline.rank :: mesh.pipeline.size])
    return hs.ShardedOptimizer(own, hs.AdamW(), mesh, frozen=["base", "scale"])


def train(folder, steps, stages=1, before_step=lambda step, opt: None, **options):
    mesh = hs.Mesh(pipeline=stages)
    opt = adapter(mesh, BASE * 0 if checkpoints_in(folder) else BASE)
    with hs.Run(folder, opt, save_every=1, progress=False, **options) as run:
        for step in run.steps(steps):
            before_step(step, opt)
            opt.accumulate({name: opt.params[name] for name in opt.params})
            opt.step()
    return opt.digest()


def disk_bytes(folder):
    return sum({p.stat().st_ino: p.stat().st_size for p in folder.rglob("*.h5")}.values())


def assert_sound(folder):
    assert not [found for path in checkpoints_in(folder).values() for found in problems_of(path)]


@pytest.mark.parametrize("async_save", [True, False])
def test_three_checkpoints_take_one_base_across_resizes_and_pruning(ranks, tmp_path, async_save):
    run = tmp_path / "run"
    run.mkdir()
    for count, stages, steps in [(3, 1, 2), (4, 2, 4), (2, 1, 6)]:
        digest, *_ = ranks(count, lambda s=steps, p=stages: train(run, s, p, async_save=async_save))
    assert list(checkpoints_in(run)) == [4, 5, 6]
    assert BASE.nbytes < disk_bytes(run) < 1.1 * BASE.nbytes
    assert_sound(run)

    copy = shutil.copytree(run / "step-00000006", tmp_path / "copy")
    shutil.rmtree(run)

    def load():
        hs.load(copy, opt := adapter(hs.Mesh(), BASE * 0))
        return opt.digest()

    assert ranks(3, load) == [digest] * 3
    assert main(["export", str(copy), str(tmp_path / "a.safetensors"), "--trained"]) == 0
    assert list(load_file(tmp_path / "a.safetensors")) == ["a"]


def test_an_edit_of_a_frozen_weight_is_saved(ranks, tmp_path):
    def edit(step, opt):
        opt.params["base"][-1, -1] += step == 1

    ranks(3, train, tmp_path, 3, 1, edit)
    found = [hs.read_weights(path)["base"][-1, -1] for path in checkpoints_in(tmp_path).values()]
    assert found == [BASE[-1, -1], BASE[-1, -1] + 1, BASE[-1, -1] + 1]
    assert 2 * BASE.nbytes < disk_bytes(tmp_path) < 2.1 * BASE.nbytes


@pytest.mark.parametrize(("async_save", "first_sound"), [(True, 3), (False, 2)])
def test_damage_to_a_shared_file_is_not_handed_on(ranks, tmp_path, async_save, first_sound):
    def damage(step, opt):
        if step == 1 and hs.Mesh().rank == 0:
            flip_bit(tmp_path / "step-00000001" / "frozen0-00001.h5", BASE.nbytes // 4)

    def resume():
        with warnings() as said:
            train(tmp_path, 4, 1, damage, async_save=async_save, keep=4)
        return said

    sharing_at_most(0, ranks)(2, train, tmp_path, 1)
    assert "will be written anew" in ranks(2, resume)[1][0]
    sound = [step for step, path in checkpoints_in(tmp_path).items() if not problems_of(path)]
    assert sound == list(range(first_sound, 5))
    assert same_bits(hs.read_weights(tmp_path)["base"], BASE)


def test_without_hard_links_on_some_rank_each_has_a_copy(ranks, tmp_path):
    def without():
        refusal = OSError(errno.EPERM, "Operation not permitted") if hs.Mesh().rank else None
        with mock.patch("hpcshard.checkpoint.frozen.os.utime", side_effect=refusal):
            train(tmp_path, 2)

    sharing_at_most(0, ranks)(2, without)
    assert disk_bytes(tmp_path) > 2 * BASE.nbytes
    assert_sound(tmp_path)


def test_a_save_onto_the_same_folder(ranks, tmp_path):
    def save_twice():
        opt, inodes = adapter(hs.Mesh()), []
        for _ in range(2):
            hs.save(tmp_path, opt)
            inodes.append(sorted(path.stat().st_ino for path in tmp_path.glob("frozen*")))
        return inodes

    first, second = sharing_at_most(0, ranks)(2, save_twice)[0]
    assert first == second and len(first) == 2 and not problems_of(tmp_path)
