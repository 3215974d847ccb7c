"""What a run saves beside its optimizer: tracked objects, further optimizers, and tensors."""

import contextlib
import json
import os

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hpcshard as hs
from hpcshard.cli.main import main as command
from support import torch_models as tm
from support.checkpoints import warnings


class CrashError(Exception):
    pass


def gan(folder, steps, crash=None, tracked=("critic", "ema")):
    """The critic steps twice as often, with another rule, and has a frozen layer."""
    torch.manual_seed(0)
    maker, critic = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    critic[0].requires_grad_(False)
    ema = AveragedModel(maker, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    opt = hs.torch.shard(maker, torch.optim.Adam(maker.parameters(), 0.1))
    other = hs.torch.shard(critic, torch.optim.RMSprop(critic.parameters(), 0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(other, 1, 0.9)
    sampler = hs.Sampler(9, opt.mesh, batch=3, microbatch=1)
    run = hs.Run(folder, opt, sampler=sampler, save_every=2, keep=2, progress=False)
    with warnings() as said, contextlib.suppress(CrashError), run:
        run.track(**{name: {"critic": other, "ema": ema}[name] for name in tracked})
        for step in run.steps(steps):
            for one, module, sign in ((other, critic, 1), (other, critic, 1), (opt, maker, -1)):
                for microbatch in sampler.at(step):
                    with hs.torch.seeded(microbatch):
                        loss = sign * critic(maker(torch.randn(3))).tanh().sum()
                    one.backward(loss, inputs=[p for p in module.parameters() if p.requires_grad])
                one.step()
            scheduler.step()
            ema.update_parameters(maker)
            if step == crash:
                run._folder.finish_pending()
                raise CrashError
        run.extra["ended"] = steps  # So the last checkpoint is replaced in its place.
    return (opt.digest(), other.digest(), other.steps_taken, ema.module.bias.tolist()), said


def test_a_gan_and_its_ema_keep_their_bits_across_resizes(ranks, tmp_path):
    ((expected, said),) = ranks(1, gan, tmp_path / "whole", 9)
    assert not said
    folder = tmp_path / "resized"
    ranks(2, gan, folder, 9, 4)
    ranks(3, gan, folder, 7)
    assert ranks(2, gan, folder, 9) == [(expected, [])] * 2
    assert sorted(path.name for path in folder.glob("*step-*")) == [
        f"step-0000000{n}" for n in (8, 9)
    ]
    (inner,) = (folder / "step-00000009").glob("hpcshard-optimizer-*")
    assert hs.read_weights(inner)["2.bias"].shape == (1,)
    assert min(file.stat().st_nlink for file in inner.glob("frozen*")) > 1

    before = {path: path.stat().st_mtime_ns for path in folder.glob("step-*/**/*")}
    assert ranks(1, gan, folder, 9) == [(expected, [])]
    assert {path: path.stat().st_mtime_ns for path in folder.glob("step-*/**/*")} == before

    assert command(["verify", str(folder)]) == 0
    os.truncate(next(inner.glob("stage*")), 100)
    assert command(["verify", str(folder)]) == 1
    ((found, said),) = ranks(1, gan, folder, 9)
    assert found == expected and "falls back to step 8" in said[0]


def test_what_is_left_out_is_warned_of(ranks, tmp_path):
    def said(steps, tracked):
        return " ".join(ranks(1, gan, tmp_path, steps, None, tracked)[0][1])

    assert "will not hold the script's AveragedModel" in said(1, [])
    assert said(2, ["critic", "ema"]).count("so it starts as the script made it") == 2
    text = said(3, [])
    assert "has 'ema', which run.track was not given" in text and "not given 'critic'" in text
    text = said(4, ["ema", "critic"])
    assert "has no critic" in text and "ema" not in text


class Cursor:
    def __init__(self, at):
        self.at = at

    def state_dict(self):
        return {0: self.at}

    def load_state_dict(self, state):
        self.at = state[0]


def test_state_that_differs_between_ranks(ranks, tmp_path):
    def train(steps):
        model, opt = tm.sharded()
        cursor, twin = Cursor(100 * opt.mesh.rank), tm.built(tm.Mlp, seed=opt.mesh.rank)
        with warnings() as said, hs.Run(tmp_path, opt, progress=False) as run:
            run.track(cursor=cursor, twin=twin)
            tm.assert_close(twin, tm.built(tm.Mlp), 0)
            for step in run.steps(steps):
                cursor.at += 1
                run.extra["offset"] = cursor.at
                if opt.mesh.rank == 0:
                    run.extra["best"] = step
                tm.sharded_step(model, opt, step)
        return cursor.at, " ".join(said)

    for steps in (2, 4):
        (first, said), (second, _) = ranks(2, train, steps)
        assert (first, second) == (steps, 100 + steps)
        assert said.count("cursor differs from rank to rank, so a resume will need 2") == 1
        assert said.count("'offset' in run.extra is not the same on rank 1") == 1
        assert "best" not in said

    def refused():
        with tm.refused("needs 2 ranks again, not 3"):
            train(5)

    ranks(3, refused)


def test_tensors_in_extra_come_back_as_tensors(ranks, tmp_path):
    def check(is_first):
        tensors = {
            "bfloat16": torch.tensor([[1.5, 2]], dtype=torch.bfloat16).T,
            "float8": torch.tensor(0.5).to(torch.float8_e4m3fn),
            "generator": torch.Generator().get_state(),
            "graph": torch.ones(2, requires_grad=True),
            "empty": torch.zeros(0, 2, dtype=torch.bool),
        }
        with hs.Run(tmp_path, tm.sharded()[1], progress=False) as run:
            run.extra |= tensors if is_first else {}
        torch.testing.assert_close(run.extra, tensors, rtol=0, atol=0)

    ranks(1, check, True)
    ranks(2, check, False)
    assert command(["inspect", str(tmp_path)]) == 0


def test_bad_input(ranks, tmp_path):
    def check():
        (_, opt), (_, apart) = tm.sharded(), tm.sharded(mesh=hs.Mesh())
        run = hs.Run(tmp_path, opt, progress=False)
        with tm.refused("inside its block"):
            run.track(cursor=Cursor(0))
        with run:
            run.track(cursor=Cursor(0), itself=opt)
            for objects, message in (
                ({"count": 3}, "needs state_dict and load_state_dict"),
                ({"cursor": Cursor(0)}, "another cursor already"),
                ({"odd": Cursor(print if opt.mesh.rank else 0)}, "on rank 1: the state of odd"),
                ({"apart": apart}, "on another mesh"),
                ({"../up": tm.sharded()[1]}, "names a folder"),
                ({f"rank{opt.mesh.rank}": Cursor(0)}, "ranks disagree"),
            ):
                with tm.refused(message):
                    run.track(**objects)
        with tm.refused("on_metrics must be a function"):
            hs.Run(tmp_path, opt, on_metrics=[])

    ranks(2, check)


def test_the_hook_gets_what_the_metrics_file_has(ranks, tmp_path):
    def train():
        model, opt = tm.sharded()
        heard = []
        with hs.Run(tmp_path, opt, progress=False, on_metrics=heard.append) as run:
            for step in run.steps(2):
                tm.sharded_step(model, opt, step)
                run.log(own=torch.tensor(step))
            run.log(validation=0.5)
        return heard

    (*steps, late), none = ranks(2, train)
    lines = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [steps[0], steps[1] | late] == lines and not none
    assert late == {"step": 2, "validation": 0.5} and steps[1]["own"] == 1


def test_evaluation_is_the_serial_one_on_any_ranks(ranks):
    def score(is_serial):
        model = tm.built(tm.ConvNet).net.append(nn.Dropout())
        model[1].eval()
        x = torch.randn(11, 3, 8, 8, dtype=torch.float64)
        if is_serial:
            y = model.eval()(x).detach()
            return {"loss": y.square().mean().item(), "classes": y.argmax(1).tolist()}

        def metric(batch):
            y = model(batch)
            assert not y.requires_grad
            return {"loss": y.square().mean(), "classes": y.argmax(1)}

        found = hs.torch.evaluate(model, x, metric, microbatch=4)
        assert [module.training for module in model] == [True, False] + [True] * 6
        with tm.refused("cannot be dealt by index"):
            hs.torch.evaluate(model, iter(x), metric, microbatch=4)
        return found | {"classes": found["classes"].tolist()}

    (serial,), (alone,) = ranks(1, score, True), ranks(1, score, False)
    assert alone == {"loss": pytest.approx(serial["loss"], rel=1e-12), "classes": serial["classes"]}
    assert ranks(4, score, False) == [alone] * 4
