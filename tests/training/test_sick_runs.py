"""Nothing torn, non-finite or unequal is saved, and a run that only skips steps ends."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.checkpoint import folders
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.reader import problems_of
from hpcshard.core.dtypes import DTYPES
from support import problem
from support.checkpoints import error_of, names_in
from support.own_rules import Columns


def train(folder, steps, disturb=None, *, dtype="float32", scale=None, lr=1e-3, **options):
    """`disturb(step, opt)` may return a gradient in place of the usual one."""
    mesh, ones = hs.Mesh(), np.ones(1024, DTYPES[dtype])
    params = {"w": ones * ones.dtype.type(1.5), "mask": -ones * ones.dtype.type(np.inf), "f": ones}
    opt = hs.ShardedOptimizer(params, hs.SGD(lr), mesh, frozen="f", loss_scale=scale)
    with hs.Run(folder, opt, progress=False, **{"save_every": 2, **options}) as run:
        for step in run.steps(steps):
            value = disturb and disturb(step, opt)
            opt.accumulate({"w": ones * ones.dtype.type(value or 1)})
            opt.step()


@pytest.mark.parametrize(("dtype", "async_save"), [("float16", True), ("float32", False)])
def test_weights_that_became_infinite_are_not_saved(ranks, tmp_path, dtype, async_save):
    def diverge():
        options = {"dtype": dtype, "async_save": async_save, "keep": 1}
        options["lr"] = lambda step: 1e38 if step == 4 else 1e-3
        return error_of(train, tmp_path, 40, lambda *_: 8, **options)

    for message in ranks(3, diverge):
        assert "step 6 was not saved, since 'w' has become infinite or NaN" in message
    assert [name for name in names_in(tmp_path) if "step" in name] == ["step-00000004"]
    assert not problems_of(tmp_path / "step-00000004")  # The mask has been infinite all along.


def test_nor_are_those_that_an_edit_spoils_after_a_resume(ranks, tmp_path):
    def spoil(name, value):
        def disturb(step, opt):
            opt.params[name][-1] = value

        return error_of(train, tmp_path, 4, disturb)

    ranks(2, train, tmp_path, 2)
    for name, value in [("w", np.inf), ("mask", np.nan)]:
        assert f"{name!r} has become infinite or NaN" in ranks(2, spoil, name, value)[0]
    assert list(checkpoints_in(tmp_path)) == [2]


def test_verify_reports_weights_that_are_not_finite(ranks, tmp_path):
    def save():
        params = {"w": np.array([1, np.nan], DTYPES["bfloat16"]), "f": np.array(np.nan)}
        hs.save(tmp_path, hs.ShardedOptimizer(params, hs.SGD(), hs.Mesh(), frozen="f"))

    ranks(2, save)
    assert problems_of(tmp_path) == [f"{tmp_path} has weights that are infinite or NaN, in 'w'"]


@pytest.mark.parametrize("odd_rank", [0, 2])
def test_a_bit_that_differs_on_one_replica_is_named(ranks, tmp_path, odd_rank):
    def flip(step, opt):
        opt.params["f"].view(np.uint32)[1000] ^= step == 2 and hs.Mesh().rank == odd_rank

    host = os.uname().nodename
    for message in ranks(3, error_of, train, tmp_path, 9, flip):
        assert f"'f' is not the same on rank {odd_rank} on {host} as on rank" in message
    assert list(checkpoints_in(tmp_path)) == [2]


def test_a_long_series_of_skipped_steps_ends_the_run_even_across_resumes(ranks, tmp_path):
    def sicken(steps, **options):
        train(tmp_path, steps, lambda step, _: step >= 6 and np.nan, keep=2, **options)

    ranks(2, sicken, 16)
    for message in ranks(3, error_of, sicken, 99):
        assert "all 20 steps since step 6 were skipped" in message
    assert list(checkpoints_in(tmp_path)) == [4, 22, 24]  # Step 6 has the weights that fail.
    ranks(2, lambda: sicken(30, max_skipped=None))
    ranks(2, lambda: train(tmp_path, 32, keep=2))
    assert list(checkpoints_in(tmp_path)) == [30, 32]


def test_a_loss_scale_may_take_many_steps_to_come_down(ranks, tmp_path):
    def overflow():
        scale = hs.LossScale(init_scale=2.0**9)
        return error_of(train, tmp_path, 99, lambda *_: np.inf, scale=scale, max_skipped=3)

    assert "all 9 steps since step 0" in ranks(2, overflow)[0]


def test_a_failed_try_leaves_no_gradients_behind(ranks, tmp_path):
    def attempt(opt, sampler, step, fails):
        for microbatch in sampler.at(step):
            opt.accumulate(problem.gradients(opt.params, step, microbatch.number))
        if fails:
            raise MemoryError

    def train_with(fault):
        mesh, opt = problem.build()
        sampler = hs.Sampler(4, mesh, batch=4, microbatch=1)
        for is_retry in (False, True):
            try:
                with hs.Run(tmp_path / fault, opt, sampler=sampler, progress=False) as run:
                    for step in run.steps(2):
                        if fault == "in the loop" and not is_retry:
                            attempt(opt, sampler, step, fails=False)
                        attempt(opt, sampler, step, fails=fault == "out" and not is_retry)
                        opt.step()
            except (MemoryError, hs.HpcshardError) as error:
                assert opt.steps_taken == 0 and (fault == "out" or "took 8" in str(error))
        return opt.digest()

    assert len({*ranks(2, lambda: tuple(map(train_with, ("none", "out", "in the loop"))))[0]}) == 1


class PlantedError(Exception):
    pass


def raising_at(line, work):
    """Whether `work` came as far as so many lines of hpcshard."""
    package, seen = str(Path(hs.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal seen
        seen += event == "line"
        if event == "line" and seen == line:
            raise PlantedError
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        work()
    except (PlantedError, hs.HpcshardError):
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_exception_at_any_line_of_a_step_gives_whole_steps_or_a_refusal(ranks):
    def check():
        mesh, outcomes = hs.Mesh(presum=2), set()

        def build():
            params = {"w": np.ones(3, DTYPES["bfloat16"]), "v": np.ones(2, DTYPES["bfloat16"])}
            return hs.ShardedOptimizer(params, hs.AdamW(0.1), mesh, groups={"v": Columns()})

        def take_step(opt):
            for number in range(3):
                opt.accumulate(problem.gradients(opt.params, opt.steps_taken, number))
            opt.step()

        opt, digests = build(), []
        for _ in range(3):
            take_step(opt)
            digests.append(opt.digest())
        for line in range(1, 10**6, 7):
            take_step(opt := build())
            if not raising_at(line, lambda opt=opt: take_step(opt)):
                return outcomes
            try:
                opt._engine.leave_step()  # As a Run does.
                opt._engine.require_intact()
                assert opt.digest() == digests[opt.steps_taken - 1], line
                outcomes.add(opt.steps_taken)
                while opt.steps_taken < 3:
                    take_step(opt)
                assert opt.digest() == digests[2], line
            except hs.HpcshardError:
                outcomes.add("refused")

    assert ranks(1, check)[0] >= {1, "refused"}


def test_a_save_looks_into_no_checkpoint_that_it_has_seen(ranks, tmp_path):
    def listed(steps):
        with mock.patch.object(folders, "names_in", side_effect=folders.names_in) as names_in:
            train(tmp_path / str(steps), steps, save_every=1, keep=1000, async_save=False)
        return names_in.call_count

    ((few, more, most),) = ranks(1, lambda: tuple(map(listed, (4, 8, 12))))
    assert most - more == more - few
