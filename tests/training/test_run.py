import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest

import hpcshard as hs
from support import launcher, problem

SAMPLER = {"batch": 20, "microbatch": 3, "seed": 1}


def setup(folder, dtype="float32", mesh=None, sampler=None, **options):
    rule = hs.AdamW(lr=hs.cosine_schedule(0.05, 12, warmup=2))
    scale = hs.LossScale(init_scale=4, growth_interval=3)
    mesh, opt = problem.build(dtype, rule, mesh, ties={"head": "embed"}, loss_scale=scale)
    sampler = hs.Sampler(**{"n": 47, "mesh": mesh, **SAMPLER, **(sampler or {})})
    return mesh, opt, sampler, hs.Run(folder, opt, sampler=sampler, progress=False, **options)


def take_step(opt, sampler, step):
    for mb in sampler.at(step):
        grads = problem.gradients(opt.params, mb.indices.tolist(), mb.rng.random())
        if (step, mb.number) == (4, 2):
            grads["pair"][0] = np.inf
        opt.accumulate(grads, weight=len(mb.indices), loss=mb.indices.mean())
    return opt.step()


def train(folder, steps, dtype="float32", mesh=None, sampler=None):
    _, opt, sampler, run = setup(folder, dtype, mesh, sampler, save_every=2)
    with run:
        for step in run.steps(steps):
            take_step(opt, sampler, step)
            run.extra["seen"] = [*run.extra.get("seen", []), step]
            run.log(twice=2 * step)
    return opt.digest(), run.extra


def resumed(folder):
    _, opt, _, run = setup(folder)
    with run:
        return opt.steps_taken, run.extra


def metrics(folder, *names):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [tuple(json.loads(line).get(name) for name in names) for line in lines]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_on_4_3_1_and_5_ranks_equals_one_uninterrupted_rank(ranks, tmp_path, dtype):
    straight, elastic = tmp_path / "straight", tmp_path / "a folder" / "elastic"
    (expected,) = ranks(1, train, straight, 12, dtype)
    assert expected[1] == {"seen": list(range(12))}
    for count, steps, mesh in [(4, 3, {"data": 2}), (3, 5, {}), (1, 9, {})]:
        ranks(count, train, elastic, steps, dtype, mesh)
    assert ranks(5, train, elastic, 12, dtype) == [expected] * 5

    shared = ("step", "loss", "grad_norm", "lr", "skipped", "loss_scale", "twice")
    assert metrics(elastic, *shared) == metrics(straight, *shared)
    assert metrics(elastic, "step", "twice", "skipped") == [
        (step + 1, 2 * step, step == 4) for step in range(12)
    ]
    assert [count for (count,) in metrics(elastic, "ranks")] == [4] * 3 + [3] * 2 + [1] * 4 + [
        5
    ] * 3


def test_an_exception_never_saves_and_no_step_is_logged_twice(ranks, tmp_path):
    def crash():
        _, opt, sampler, run = setup(tmp_path, save_every=3, async_save=False)
        with pytest.raises(KeyError), run:
            for step in run.steps(10):
                take_step(opt, sampler, step)
                if step == 5:
                    raise KeyError

    ranks(2, crash)
    assert len(metrics(tmp_path, "step")) == 5
    assert ranks(1, resumed, tmp_path) == [(3, {})]
    ranks(3, train, tmp_path, 7)
    assert metrics(tmp_path, "step") == [(step,) for step in range(1, 8)]


@pytest.mark.parametrize("after_the_step", [True, False])
def test_a_break_saves(ranks, tmp_path, after_the_step):
    def stop_early():
        _, opt, sampler, run = setup(tmp_path)
        with run:
            for step in run.steps(10):
                if step == 3 and not after_the_step:
                    break
                if take_step(opt, sampler, step).step == 3 and after_the_step:
                    break
            run.log(accuracy=0.5)

    ranks(2, stop_early)
    assert ranks(1, resumed, tmp_path) == [(3, {})]
    assert metrics(tmp_path, "step", "accuracy") == [(1, None), (2, None), (3, 0.5)]


def test_the_loops_end_saves_at_once_and_later_extra_is_saved_too(ranks, tmp_path):
    def finish(fail):
        _, opt, sampler, run = setup(tmp_path, save_every=2)
        with run:
            for total in (1, 2):
                for step in run.steps(total):
                    take_step(opt, sampler, step)
            if fail:
                raise KeyError
            run.extra["score"] = 7
            run.log(score=7)

    def fail_after_the_loop():
        with pytest.raises(KeyError):
            finish(True)

    ranks(2, fail_after_the_loop)
    assert ranks(1, resumed, tmp_path) == [(2, {})]
    ranks(2, finish, False)
    assert ranks(1, resumed, tmp_path) == [(2, {"score": 7})]
    assert metrics(tmp_path, "step", "score") == [(1, None), (2, 7)]


@pytest.mark.parametrize(("minutes", "saved"), [(1e-9, 3), (60, 0)])
def test_saving_by_the_clock(ranks, tmp_path, minutes, saved):
    def crash():
        _, opt, sampler, run = setup(tmp_path, save_minutes=minutes, async_save=False)
        with pytest.raises(KeyError), run:
            for step in run.steps(10):
                if step == 3:
                    raise KeyError
                take_step(opt, sampler, step)

    ranks(2, crash)
    assert ranks(1, resumed, tmp_path) == [(saved, {})]


def test_a_break_before_the_step_forgets_its_gradients(ranks, tmp_path):
    def train_twice():
        _, opt, sampler, run = setup(tmp_path / "broken")
        with run:
            for step in run.steps(2):
                for mb in sampler.at(step):
                    opt.accumulate(problem.gradients(opt.params, 0, mb.number))
                break
            for step in run.steps(2):
                take_step(opt, sampler, step)
        return opt.digest()

    assert ranks(3, train_twice)[0] == ranks(1, train, tmp_path / "straight", 2)[0][0]


@pytest.mark.parametrize("break_at", [None, 2])
def test_a_last_edit_of_the_weights_is_saved(ranks, tmp_path, break_at):
    def edit():
        _, opt, sampler, run = setup(tmp_path, save_every=2)
        with run:
            for step in run.steps(3):
                if step == break_at:
                    break
                take_step(opt, sampler, step)
            opt.params["layer.w"][-1, -1] = 7

    ranks(3, edit)
    assert hs.read_weights(tmp_path)["layer.w"][-1, -1] == 7


@pytest.mark.parametrize(("spoiled_at", "noticed_at"), [(0, 1), (2, 4)])
def test_extra_that_cannot_be_saved_loses_no_training(ranks, tmp_path, spoiled_at, noticed_at):
    def attempt():
        _, opt, sampler, run = setup(tmp_path)
        with pytest.raises(hs.HpcshardError, match=r"Use strings or integers.*was saved in"), run:
            for step in run.steps(4):
                take_step(opt, sampler, step)
                if step == spoiled_at:
                    run.extra["losses"] = {0.5: 1.5}
        _, rescued, *_ = setup(tmp_path)
        hs.load(tmp_path / f"without-extra-{noticed_at}", rescued)
        return rescued.steps_taken, rescued.digest() == opt.digest()

    assert ranks(2, attempt) == [(noticed_at, True)] * 2


def test_an_older_checkpoint_can_be_evaluated_but_not_trained_on(ranks, tmp_path):
    def roll_back():
        _, opt, _, run = setup(tmp_path)
        with run:
            hs.load(tmp_path / "step-00000002", opt)
            run.log(score=1)
            with pytest.raises(hs.HpcshardError, match=r"step 2 was loaded .* reached step 4"):
                list(run.steps(9))

    ranks(2, train, tmp_path, 4)
    before = contents(tmp_path / "step-00000002")
    ranks(2, roll_back)
    assert contents(tmp_path / "step-00000002") == before
    assert metrics(tmp_path, "step", "score") == [(1, None), (2, None), (3, None), (4, 1)]


def test_weights_initialized_on_one_rank_only_are_refused(ranks, tmp_path):
    def attempt():
        mesh, opt, _, run = setup(tmp_path)
        opt.params["pair"][0] = mesh.rank
        with pytest.raises(hs.HpcshardError, match="edit was not made alike"), run:
            list(run.steps(1))

    ranks(2, attempt)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_hard_linked_copy_is_a_run_of_its_own(ranks, tmp_path):
    def traced(folder, steps):
        _, opt, sampler, run = setup(folder, save_every=2, trace=True)
        with run:
            for step in run.steps(steps):
                take_step(opt, sampler, step)

    original, copy = tmp_path / "original", tmp_path / "copy"
    ranks(2, traced, original, 4)
    before = contents(original)
    shutil.rmtree(shutil.copytree(original, copy, copy_function=os.link) / "step-00000004")
    ranks(2, traced, copy, 3)
    assert contents(original) == before
    assert metrics(copy, "step") == [(1,), (2,), (3,)]


def test_a_resume_with_other_sampler_settings_is_refused_and_damages_nothing(ranks, tmp_path):
    def attempt():
        for name, value in {"batch": 21, "microbatch": 4, "seed": 2, "n": 48}.items():
            with pytest.raises(hs.HpcshardError, match=rf"\b{name}\b.*{value}"):
                train(tmp_path, 4, sampler={name: value})

    ranks(2, train, tmp_path, 2)
    before = contents(tmp_path)
    ranks(3, attempt)
    assert contents(tmp_path) == before


def test_mistakes_in_the_loop_raise_on_every_rank(ranks, tmp_path):
    def attempt():
        def expect(message, body):
            mesh, opt, sampler, run = setup(tmp_path)
            with pytest.raises(hs.HpcshardError, match=message), run:
                for step in run.steps(3):
                    if body(mesh, opt, sampler, step) == "break":
                        break

        def one_microbatch(mesh, opt, sampler, step):
            opt.accumulate({})
            opt.step()

        def one_rank_breaks(mesh, opt, sampler, step):
            take_step(opt, sampler, step)
            return "break" if mesh.rank == 1 else None

        def one_rank_breaks_early(mesh, opt, sampler, step):
            return "break" if mesh.rank == 1 else opt.step()

        expect("some ranks left the loop while the others", one_rank_breaks_early)
        expect(r"opt.step\(\) 0 times in step 0", lambda *_: None)
        expect(r"opt.step\(\) 2 times", lambda _, *on: [take_step(*on), on[0].step()])
        expect("took 3 microbatches over all ranks, but the sampler deals 7", one_microbatch)
        expect("rank 1 has reached the way out of the run's loop", one_rank_breaks)

    ranks(3, attempt)
    assert ranks(1, resumed, tmp_path) == [(0, {})]


def test_bad_arguments_raise_on_every_rank_before_anything_is_written(ranks, tmp_path):
    def attempt():
        mesh, opt = problem.build()
        for changes, message in [
            ({"save_every": 0}, "save_every must be a whole number of at least 1"),
            ({"keep": None}, "keep must be a whole number"),
            ({"save_minutes": -1}, "save_minutes must be a finite number above 0"),
            ({"dir": None}, "dir must be a path, not None"),
            ({"sampler": range(3)}, "sampler must be an hpcshard.Sampler"),
            ({"opt": hs.AdamW()}, "opt must be an optimizer made by hpcshard"),
            ({"save_every": 1 + mesh.rank}, "save_every is 1 on rank 0 but 2 on rank 1"),
            ({"dir": tmp_path / str(mesh.rank)}, "disagree on the path: dir"),
        ]:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.Run(**{"dir": tmp_path / "run", "opt": opt, **changes})
        with pytest.raises(hs.HpcshardError, match="inside its block"):
            hs.Run(tmp_path / "run", opt).steps(3)

    ranks(2, attempt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("on_terminal", [True, False])
def test_the_minimal_example_shows_a_bar_on_a_terminal_and_lines_in_a_log(
    mpiexec, tmp_path, on_terminal
):
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    options = {"cwd": tmp_path, "env": {"TERM": "xterm"}, "stdout": subprocess.PIPE}
    job = launcher.start(2, launcher.EXAMPLES / "minimal.py", stderr=writer, **options)
    os.close(writer)
    try:
        # cat ends when the job does: with an error status on a terminal, by design.
        shown = subprocess.run(["cat"], stdin=reader, capture_output=True, timeout=120).stdout
        assert job.communicate(timeout=30)[0].startswith("weights ")
    finally:
        launcher.kill(job)
        os.close(reader)
    assert b"1000/1000" in shown
    assert (b"\x1b[" in shown) == on_terminal
    assert (b"step 50/1000  loss " in shown) != on_terminal
    losses = metrics(tmp_path / "runs" / "minimal", "loss")
    assert losses[-1][0] < losses[0][0] / 1000
