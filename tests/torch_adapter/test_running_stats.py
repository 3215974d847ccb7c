"""Running statistics are those of serial PyTorch, with the same bits on any ranks."""

import copy
import io
import logging
import warnings
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpcshard as hs
from support import torch_models as tm

X = torch.randn(40, 3, 4, generator=tm.generator(0), dtype=torch.float64) * 2 + 1


class Uncounted(nn.BatchNorm1d):
    """As a ghost BatchNorm is."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, self.training)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.twice = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, momentum=0.3)
        self.mean, self.seldom = nn.BatchNorm1d(3, momentum=None), nn.BatchNorm1d(3)
        self.instance = nn.InstanceNorm1d(3, momentum=0.2, track_running_stats=True)
        self.recomputed, self.fixed = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval()
        self.own = Uncounted(3)

    def forward(self, x):
        y = self.twice(self.twice(self.conv(x)).tanh() + x)
        y = self.instance(self.instance(self.mean(y).tanh()) + x)
        y = self.own(self.own(y).tanh() + x)
        y = self.seldom(y) if x[0, 0, 0] > 1 else y
        if torch.is_grad_enabled():
            y = checkpoint(self.recomputed, y, use_reentrant=False)
        return self.fixed(y).tanh()


def sampler_on(mesh):
    return hs.Sampler(len(X), mesh, batch=9, microbatch=2)


def steps_of_one_rank(count):
    sampler = sampler_on(hs.Mesh())
    return [sampler.at(step) for step in range(count)]


def between_steps(model, step):
    """What a script does on every rank."""
    if step == 1:
        model(X[:5])
    if step == 2:
        model.twice.reset_running_stats()
        model.fixed.running_mean += 0.5
        with torch.no_grad():
            model(X[5:9])


def microbatch(model, x, backward):
    with torch.no_grad():
        teacher = model(x + 1)
    backward((model(x) - teacher).square().mean(), weight=len(x))
    with torch.no_grad():
        model(x - 1)


def serial(steps):
    model = tm.built(Norms)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for step, microbatches in enumerate(steps):
        between_steps(model, step)
        for mb in microbatches:
            microbatch(model, X[mb.indices], lambda loss, weight: (loss * weight / 9).backward())
        opt.step()
        opt.zero_grad()
    return model.state_dict()


def sharded(stop, mesh_options, load=None, save=None):
    mesh, model = hs.Mesh(**mesh_options), tm.built(Norms)
    opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1), mesh)
    if load:
        hs.load(load, opt)
    for step in range(opt.steps_taken, stop):
        between_steps(model, step)
        for mb in sampler_on(mesh).at(step):
            with hs.torch.seeded(mb):
                microbatch(model, X[mb.indices], opt.backward)
        opt.step()
    if save:
        hs.save(save, opt)
    return model.state_dict()


def assert_equal(found, expected, tolerance=0):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=tolerance)


def test_they_match_serial_and_keep_their_bits_on_any_ranks(ranks, tmp_path):
    expected = serial(ranks(1, steps_of_one_rank, 4)[0])
    (alone,) = ranks(1, sharded, 4, {})
    assert_equal(alone, expected, 1e-12)
    ranks(2, sharded, 2, {}, None, tmp_path / "half")
    for found in ranks(3, sharded, 4, {}, tmp_path / "half"):
        assert_equal(found, alone)
    (in_parts,) = ranks(1, sharded, 4, {"presum": 3})
    assert_equal(in_parts, expected, 1e-12)
    for found in ranks(3, sharded, 4, {"presum": 3, "data": 3}):  # The third is idle.
        assert_equal(found, in_parts)


def test_evaluation_in_mid_step_sees_the_steps_first_statistics(ranks):
    def check():
        model, opt = tm.sharded(Norms, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        before, seen = model.twice.eval()(X), []
        for mb in sampler_on(opt.mesh).at(0):
            seen.append(model.twice.eval()(X))
            model.twice.train()
            opt.backward(model(X[mb.indices]).square().mean())
        opt.step()
        assert all(found.equal(before) for found in seen)
        assert model.twice.num_batches_tracked == 10

    ranks(2, check)


def test_passes_that_only_rank_0_can_count_are_warned_of(ranks):
    def warned(how, is_compiled):
        model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)).double()
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))
        call = torch.compile(lambda x: model(x), backend="eager") if is_compiled else model
        x = X[:8].chunk(2)[opt.mesh.rank]
        with mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning:
            for _ in range(2):
                with torch.no_grad():
                    if how == "edit":
                        model[1].running_mean += 1
                    elif how:
                        model(x if how == "own" else X)
                opt.backward(call(x).tanh().mean())
                opt.step()
        return sum("only rank 0's reach" in one.args[1] for one in warning.call_args_list)

    def check():
        return [[warned(how, c) for how in (None, "edit", "alike", "own")] for c in (False, True)]

    assert ranks(2, check)[0] == [[0, 0, 0, 1], [0, 1, 1, 1]]


def test_an_edit_after_a_validation_that_autograd_records(ranks):
    def check():
        model = tm.built(lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)))
        reference = copy.deepcopy(model)
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.0))
        for _ in range(2):
            for net in (model, reference):
                net.eval()(X)
                net.train()[1].running_var *= 0.5
            for number, x in enumerate(X[:6].chunk(3)):
                reference(x)
                if number % opt.mesh.size == opt.mesh.rank:
                    opt.backward(model(x).tanh().mean())
            opt.step()
        assert_equal(model.state_dict(), reference.state_dict(), 1e-12)

    ranks(2, check)


def test_a_model_that_runs_in_another_optimizers_step(ranks):
    def train(is_sharded):
        torch.manual_seed(0)
        nets = [nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)).double() for _ in range(2)]
        opts, mesh = [torch.optim.SGD(net.parameters(), 0.1) for net in nets], hs.Mesh()
        if is_sharded:
            opts = [hs.torch.shard(net, opt, mesh) for net, opt in zip(nets, opts, strict=True)]
        for step in range(4):
            own, opt = nets[step % 2], opts[step % 2]
            for mb in sampler_on(mesh).at(step):
                loss = nets[1](nets[0](X[mb.indices]).tanh()).tanh().mean()
                (loss if is_sharded else loss / 5).backward(inputs=list(own.parameters()))
            opt.step()
            opt.zero_grad()
        return nn.ModuleList(nets).state_dict()

    (alone,) = ranks(1, train, True)
    assert_equal(alone, ranks(1, train, False)[0], 1e-12)
    for found in ranks(3, train, True):
        assert_equal(found, alone)


def test_pipelines(ranks):
    def train(stages, options):
        mesh = hs.Mesh(pipeline=stages)
        layers = [hs.torch.layer(lambda: Norms().double())] * 3
        loss = hs.torch.loss(lambda y, target: (y - target).square().mean())
        pipe = hs.Pipeline(layers, loss, mesh, rule=hs.SGD(0.1), **options)

        def state():
            return {
                f"{name}.{key}": value.clone()
                for name, layer in pipe.layers.items()
                for key, value in layer._module.state_dict().items()
            }

        first = state()
        for step in range(2):
            pipe.step(sampler_on(mesh).at(step), lambda mb: (X[mb.indices], X[mb.indices]))
            pipe.evaluate(sampler_on(mesh).at(0), lambda mb: (X[mb.indices], X[mb.indices]))
        return first, state()

    ((first, alone),) = ranks(1, train, 1, {})
    model = nn.Sequential(Norms(), Norms(), Norms()).double()
    model.load_state_dict(first)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for microbatches in ranks(1, steps_of_one_rank, 2)[0]:
        for x in (X[mb.indices] for mb in microbatches):
            ((model(x) - x).square().mean() * len(x) / 9).backward()
        opt.step()
        opt.zero_grad()
    assert_equal(alone, model.state_dict(), 1e-11)
    for stages, options in ((1, {"recompute": True}), (3, {"schedule": "zero-bubble"})):
        for _, found in ranks(3, train, stages, options):
            assert_equal(found, {name: alone[name] for name in found})


def test_copies_pickles_and_scripts_of_the_model_stay_plain(ranks):
    def check():
        model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)).double()
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))
        twin = copy.deepcopy(model)
        torch.save(model, file := io.BytesIO())
        assert b"hpcshard" not in file.getvalue()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.jit.script(model)
        twin(X), twin(X)
        torch.func.functional_call(model, twin.state_dict(), X)
        for _ in range(2):
            opt.backward(model(X).square().mean())
        opt.step()
        return [int(found[1].num_batches_tracked) for found in (model, twin)]

    assert ranks(1, check) == [[2, 3]]


def test_compiled_models(ranks):
    ranks(2, compiled)


def compiled():
    mesh = hs.Mesh()
    for how in ("module", "function"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.BatchNorm1d(3)).double()
        model[2].eval()
        reference = copy.deepcopy(model)
        plain, opt = (torch.optim.SGD(m.parameters(), 0.1) for m in (reference, model))
        opt = hs.torch.shard(model, opt, mesh)
        target = model if how == "module" else lambda x, model=model: model(x)
        call = torch.compile(target, backend="eager", fullgraph=True)
        for step in range(3):
            for net in (model, reference) if step == 2 else ():
                net[2].running_mean += 1
            for number, x in enumerate(X[:8].chunk(4)):
                (reference(x).tanh().mean() / 4).backward()
                if number % mesh.size == mesh.rank:
                    opt.backward(call(x).tanh().mean())
            plain.step(), plain.zero_grad(), opt.step()
            tm.assert_close(model, reference)
            if how == "module" or step < 2:
                assert_equal(model.state_dict(), reference.state_dict(), 1e-12)
        np.testing.assert_array_equal(model[2].running_mean, 1)
