"""Audits change no bit of a sound run, and stop a faulty one before it does harm."""

import contextlib
import json
import logging
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.cli.main import main
from support import audited, forking, problem

TIMES = ("seconds", "time", "time_split")


def train(folder, steps=6, *, fault=None, loop=iter, batch=13, mesh=None, build=None, **options):
    """What a run ends with. `fault(rank, step, is_extra)` says which gradients get a wrong bit."""
    mesh, opt = problem.build(mesh=mesh, **build or {})
    sampler = hs.Sampler(100, mesh, batch=batch, microbatch=2)
    found = {"extras": [], "error": None}
    with mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning:
        try:
            with hs.Run(folder, opt, sampler=sampler, progress=False, **options) as run:
                seen = run.extra.setdefault("seen", {"samples": np.zeros(1), "numbers": []})
                for step in run.steps(steps):
                    found["before"] = problem.copies(opt.params)
                    own = sum(len(mb.indices) for mb in sampler.at(step))
                    for mb in loop(sampler.at(step)):
                        is_faulty = fault and fault(mesh.rank, step, run.is_auditing)
                        grads = audited.gradients(opt, mb, is_faulty)
                        if mb.number % 3 == 1:
                            del grads["embed"]
                        loss = float(problem.noise((), step, mb.number))
                        opt.accumulate(iter(grads.items()), weight=len(mb.indices), loss=loss)
                        seen["samples"] += len(mb.indices)
                        seen["numbers"].append(mb.number)
                        run.log(last=mb.number, own=own)
                        found["extras"] += [(step, mb.number)] * run.is_auditing
                    opt.step()
        except hs.HpcshardError as error:
            found["error"] = str(error)
    before = found.pop("before", {})
    return found | {
        "digest": opt.digest(),
        "step": opt.steps_taken,
        "has_moved": any((before[name] != opt.params[name]).any() for name in before),
        "seen": repr(locals().get("seen")),
        "warnings": [call.args[0] % call.args[1:] for call in warning.call_args_list],
    }


def lines_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line.keys() - TIMES} for line in lines]


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def facts(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {}),
        (3, {"build": {"dtype": "mixed", "comm_buffer_mb": 0.01}}),
        (3, {"build": {"stage": 1}}),
        (2, {"build": {"reduction": "native"}}),
        (4, {"mesh": {"data": 2, "presum": 3}}),
        (3, {"mesh": {"data": 3, "presum": 2}}),
        (4, {"batch": 5}),  # The last replica is idle.
        (3, {"batch": 4, "build": {"stage": 1}}),
    ],
)
def test_an_audit_changes_nothing(ranks, tmp_path, capsys, count, options):
    def both():
        return [train(tmp_path / str(n), audit_every=n, **options) for n in (None, 2)]

    plain, checked = zip(*ranks(count, both), strict=True)
    extras = [one.pop("extras") for one in checked]
    assert [one | {"extras": []} for one in checked] == list(plain)
    assert plain[0]["error"] is None
    assert lines_of(tmp_path / "2") == lines_of(tmp_path / "None")

    working = [own for own in extras if own]
    assert len(working) == min(count, -(-options.get("batch", 13) // 2))
    assert all([step for step, _ in own] == [0, 1, 3, 5] for own in working)
    assert len({own[0] for own in working}) == len(working)
    capsys.readouterr()
    for command in ("status", "report"):
        assert facts(capsys, command, tmp_path / "2")["audits_passed"] == 3
        assert facts(capsys, command, tmp_path / "None")["audits_passed"] is None


@pytest.mark.parametrize(
    ("count", "fault", "verdict"),
    [
        (3, lambda rank, *_: rank == 0, r"of 3 replicas, rank 0 on \S+ is at fault"),
        (3, lambda rank, *_: rank == 2, r"of 3 replicas, rank 2 on \S+ is at fault"),
        (5, lambda rank, *_: rank in (1, 3), r"rank 1 on \S+, rank 3 on \S+ are at fault"),
        (3, lambda rank, _, is_extra: rank == 1 and not is_extra, r"rank 1 on \S+ is at fault"),
        (3, lambda rank, _, is_extra: rank == 1 and is_extra, r"rank 1 on \S+ is at fault"),
        (2, lambda rank, _, is_extra: rank == 1 and not is_extra, r"rank 1 on \S+ is at fault"),
        (
            2,
            lambda rank, *_: rank == 1,
            r"of 2 replicas is tied.*not deterministic.*hpcshard check",
        ),
        (4, lambda rank, *_: rank < 2, "of 4 replicas is tied"),
    ],
)
def test_one_wrong_bit_is_found_and_the_step_is_not_applied(ranks, tmp_path, count, fault, verdict):
    def late(rank, step, is_extra):
        return step >= 3 and fault(rank, step, is_extra)

    found = ranks(count, lambda: train(tmp_path, fault=late, audit_every=2))
    assert len({one["error"] for one in found}) == 1
    what = r"step 4 failed its audit.* 'layer.w' differs between rank \d on \S+ and rank \d on"
    assert re.search(what, found[0]["error"]) and re.search(verdict, found[0]["error"])
    assert [(one["step"], one["has_moved"]) for one in found] == [(3, False)] * count


def test_an_idle_replica_hears_of_it(ranks, tmp_path):
    found = ranks(4, lambda: train(tmp_path, fault=lambda r, *_: r == 1, batch=6, audit_every=1))
    assert all("vote of 3 replicas, rank 1 on" in one["error"] for one in found)


@pytest.mark.parametrize(("count", "seed"), [(2, "none"), (3, "none"), (3, "rank"), (3, "passes")])
def test_if_all_disagree_the_script_is_blamed(ranks, tmp_path, count, seed):
    def run():
        mesh, opt = problem.build()
        sampler, passes = hs.Sampler(100, mesh, batch=7, microbatch=1), 0
        with (
            pytest.raises(hs.HpcshardError, match=r"All . replicas disagree.*hpcshard check"),
            hs.Run(tmp_path, opt, sampler=sampler, save_every=1, audit_every=3) as run,
        ):
            for step in run.steps(3):
                for _ in sampler.at(step):
                    rng = np.random.default_rng({"rank": mesh.rank, "passes": passes}.get(seed))
                    passes += not run.is_auditing  # As spectral norm's buffers go.
                    opt.accumulate({"pair": rng.random(2, np.float32)})
                opt.step()

    ranks(count, run)
    assert checkpoints(tmp_path) == []


@pytest.mark.parametrize(("first_fault", "trusted"), [(2, []), (8, [6]), (15, [12])])
def test_the_run_goes_back_to_before_the_last_clean_audit(ranks, tmp_path, first_fault, trusted):
    options = {"audit_every": 7, "save_every": 3, "keep": 1}

    def launch(folder, steps, is_faulty=False):
        def fault(rank, step, _):
            return is_faulty and rank == 1 and step >= first_fault

        return train(folder, steps, fault=fault, **options)

    failing = first_fault // 7 * 7 + 7
    ranks(3, launch, tmp_path / "run", failing - 2, True)  # A resume must know what to trust.
    error = ranks(3, launch, tmp_path / "run", 22, True)[0]["error"]
    assert f"will resume from step {max(trusted, default=0)}." in error
    assert checkpoints(tmp_path / "run") == trusted
    assert checkpoints(tmp_path / "run/rolled-back-1")
    resumed, straight = (ranks(n, launch, tmp_path / f, 22)[0] for n, f in ((2, "run"), (1, "one")))
    assert (resumed["error"], resumed["digest"]) == (None, straight["digest"])


def test_a_checkpoint_that_an_audit_has_followed_stays_trusted(ranks, tmp_path, capsys):
    def launch(first_fault):
        def fault(rank, step, _):
            return rank == 1 and step >= first_fault

        return train(tmp_path, 30, fault=fault, audit_every=7, save_every=3, keep=1)["error"]

    assert "step 21 failed" in ranks(3, launch, 15)[0]
    assert "step 14 failed" in ranks(3, launch, 0)[0]
    assert checkpoints(tmp_path) == [12]
    assert ranks(3, launch, 30)[0] is None
    capsys.readouterr()
    assert facts(capsys, "status", tmp_path)["audits_passed"] == 4
    assert main(["fork", str(tmp_path), str(tmp_path / "fork"), "--step=27"]) == 0
    capsys.readouterr()
    assert facts(capsys, "status", tmp_path / "fork")["audits_passed"] == 3


def test_an_audit_waits_for_a_step_that_has_two_microbatches(ranks, tmp_path):
    found = ranks(2, lambda: train(tmp_path, batch={0: 4, 2: 2, 4: 4}, audit_every=3))
    assert [step for step, _ in found[0]["extras"]] == [0, 4, 5]


@pytest.mark.parametrize("has_two_runs", [False, True])
def test_each_loop_of_a_gan_is_audited(ranks, tmp_path, has_two_runs):
    def run(name, every, faulty=None):
        mesh, critic = problem.build()
        maker = hs.ShardedOptimizer(problem.initial(), hs.SGD(0.1), mesh)
        options = {"sampler": hs.Sampler(50, mesh, batch=8, microbatch=2), "audit_every": every}
        with contextlib.ExitStack() as stack:
            runs = [
                stack.enter_context(hs.Run(tmp_path / name / str(n), opt, save_every=1, **options))
                for n, opt in enumerate([critic, maker][: 1 + has_two_runs])
            ]
            runs[0].track(**{} if has_two_runs else {"maker": maker})
            for step, *_ in zip(*(run.steps(5) for run in runs), strict=True):
                own = options["sampler"].at(step)
                for opt in (critic, maker):  # The second goes on drawing from each `rng`.
                    for mb in own:
                        is_faulty = opt is maker and mesh.rank == faulty and step >= 2
                        opt.accumulate(audited.gradients(opt, mb, is_faulty))
                    opt.step()
        return critic.digest(), maker.digest()

    def launches():
        with pytest.raises(hs.HpcshardError, match=r"step 4 failed.*rank 2 on \S+ is at fault"):
            run("audited", 2, faulty=2)
        newest = [checkpoints(folder)[-1] for folder in (tmp_path / "audited").iterdir()]
        hs.Mesh().world.barrier()
        return newest, run("plain", None) == run("audited", 2)

    assert ranks(3, launches) == [([2] * (1 + has_two_runs), True)] * 3


def test_a_run_goes_back_after_the_failed_audit_of_another(ranks, tmp_path):
    def run():
        mesh, first = problem.build()
        second = hs.ShardedOptimizer(problem.initial(), hs.SGD(0.1), mesh)
        options = {"sampler": hs.Sampler(50, mesh, batch=8, microbatch=2), "save_every": 1}
        with (
            pytest.raises(hs.HpcshardError, match="step 4 failed"),
            hs.Run(tmp_path / "2", first, audit_every=2, **options) as one,
            hs.Run(tmp_path / "5", second, audit_every=5, **options) as other,
        ):
            for step, _ in zip(one.steps(5), other.steps(5), strict=True):
                for opt in (first, second):
                    for mb in options["sampler"].at(step):
                        opt.accumulate(audited.gradients(opt, mb, mesh.rank == 1 < step))
                    opt.step()

    ranks(3, run)
    assert [checkpoints(tmp_path / name) for name in "25"] == [[1, 2], []]


def test_a_loop_over_data_that_was_loaded_beforehand_is_told_why_it_fails(mpiexec, tmp_path):
    script = (
        Path(audited.__file__)
        .read_text()
        .replace(
            "for mb in sampler.at(step):",
            "for mb, _ in zip(sampler.at(step), sampler.at(step)[:]):",
        )
    )
    (tmp_path / "train.py").write_text(script)
    done = mpiexec(2, "train.py", cwd=tmp_path, check=False, python=forking.python())
    assert done.returncode and "With audit_every, load each one's data as it comes" in done.stderr
    assert "step 1/" not in done.stderr


def test_a_script_that_catches_the_error_saves_nothing_and_cannot_go_on(ranks, tmp_path):
    def run():
        mesh, opt = problem.build()
        sampler = hs.Sampler(100, mesh, batch=6, microbatch=1)
        with hs.Run(tmp_path, opt, sampler=sampler, audit_every=2) as run:
            for _ in range(2):
                with pytest.raises(hs.HpcshardError, match="step 2 failed its audit"):
                    for step in run.steps(3):
                        for mb in sampler.at(step):
                            opt.accumulate(audited.gradients(opt, mb, mesh.rank == 1 == step))
                        opt.step()

    ranks(3, run)
    assert checkpoints(tmp_path) == []
    assert json.loads((tmp_path / "launches/1.json").read_text())["state"] == "failed"


def test_all_optimizers_and_samplers_of_a_loop_take_part(ranks, tmp_path):
    def run(name, every, faulty=None):
        mesh, opt = problem.build()
        other = hs.ShardedOptimizer(problem.initial(), hs.SGD(0.1), mesh)
        first, second = (hs.Sampler(50, mesh, batch=8, microbatch=2, seed=s) for s in (0, 1))
        with hs.Run(tmp_path / name, opt, sampler=first, audit_every=every) as run:
            run.track(other=other)
            for step in run.steps(2):
                for a, b in zip(first.at(step), second.at(step), strict=True):
                    other.accumulate(audited.gradients(other, b, mesh.rank == faulty, "gain"))
                    opt.accumulate(audited.gradients(opt, a), weight=1 + b.indices[0])
                other.step()
                opt.step()
        return opt.digest(), other.digest()

    def runs():
        with pytest.raises(hs.HpcshardError, match=r"'gain' differs.*rank 2 on \S+ is at fault"):
            run("faulty", 1, faulty=2)
        return run("plain", None), run("audited", 1)

    assert all(plain == checked for plain, checked in ranks(5, runs))


def read_ahead(microbatches):
    waiting = []
    for mb in microbatches:
        yield from waiting
        waiting = [mb]
    yield from waiting


@pytest.mark.parametrize(
    "loop", [list, read_ahead, lambda own: map(own.__getitem__, range(len(own)))]
)
def test_a_loop_that_cannot_be_audited_is_refused_at_once(ranks, tmp_path, loop):
    for one in ranks(2, lambda: train(tmp_path, loop=loop, audit_every=1000)):
        assert "step 1 had no loop that trains on each item" in one["error"]
    assert checkpoints(tmp_path) == []


@pytest.mark.parametrize(("count", "batch"), [(1, 13), (2, 2)])
def test_one_replica_trains_on_with_a_warning(ranks, tmp_path, count, batch):
    found = ranks(count, lambda: train(tmp_path, batch=batch, audit_every=1))[0]
    assert (found["error"], found["step"], found["extras"]) == (None, 6, [])
    assert sum("audit_every needs two replicas" in text for text in found["warnings"]) == 1


def test_bad_arguments(ranks, tmp_path):
    def run():
        mesh, opt = problem.build()
        sampler = hs.Sampler(100, mesh, batch=6, microbatch=1)
        cases = [
            ("Pass sampler=", {"audit_every": 5}),
            ("audit_every must be a whole number", {"audit_every": 0, "sampler": sampler}),
            ("ranks disagree.*audit_every", {"audit_every": mesh.rank + 1, "sampler": sampler}),
        ]
        for message, options in cases:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.Run(tmp_path / "run", opt, **options)
        mesh = hs.Mesh(pipeline=2)
        stage = hs.ShardedOptimizer({f"w{mesh.rank}": np.ones(2)}, hs.SGD(0.1), mesh)
        sampler = hs.Sampler(100, mesh, batch=6, microbatch=1)
        with pytest.raises(hs.HpcshardError, match=r"hpcshard\.Pipeline"):
            hs.Run(tmp_path / "run", stage, sampler=sampler, audit_every=1)

    ranks(2, run)
    assert not (tmp_path / "run").exists()
