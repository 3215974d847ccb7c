"""`overlap=True`: however a script reads a weight, it sees what it would see without overlap."""

import contextlib
import copy
import ctypes
import gc
import io
import multiprocessing
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hpcshard as hs
from support import forking
from support import torch_models as tm
from support.late_messages import late_gathers

OPTIONS = {"comm_buffer_mb": 0.01}


@pytest.fixture(scope="module", autouse=True)
def nothing_compiled(ranks):
    """After another file's torch.compile on these ranks, every step would wait."""

    def forget():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()

    ranks(3, forget)


def raw_sum(tensor):
    """As a C++ extension reads, without any torch function."""
    with torch._C.DisableTorchFunctionSubclass():
        values = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    return float(np.sum(values))


class RawScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * raw_sum(weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy * weight.sum(), (dy * x).sum().expand(weight.shape)


class Extension(tm.Mlp):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(2000) / 1000)

    def predict(self, x, step, number):
        return RawScale.apply(self.net(x), self.scale)


class Functional(tm.Mlp):
    def predict(self, x, step, number):
        for linear in self.net[::2]:
            x = functional.linear(x, weight=linear.weight, bias=linear.bias).tanh()
        return x


class Attention(tm.Regression):
    """MultiheadAttention reads out_proj's weights without calling it, and an LSTM a list."""

    input_shape = (4, 32)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.net = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    def predict(self, x, step, number):
        return self.net(self.lstm(x)[0])


class Scripted(tm.Mlp):
    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(self.net)

    def predict(self, x, step, number):
        with torch.jit.optimized_execution(False):  # Or the bits change after a few calls.
            return self.net(x)


class Recomputed(tm.Mlp):
    def predict(self, x, step, number):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=step % 2 == 0)


class Alternating(tm.Mlp):
    def predict(self, x, step, number):
        return self.net(x) if step % 2 else self.net[0](x)


class Heads(tm.Mlp):
    """Each microbatch runs other modules, which read their weights without a torch function."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(Scale() for _ in range(3))

    def predict(self, x, step, number):
        return self.heads[number % 3](self.net(x))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(2000) / 1000)

    def forward(self, x):
        return RawScale.apply(x, self.scale)


def trained(kind, overlap, look=lambda model: None, **options):
    """What `look` gave after each step, and the digest."""
    with late_gathers() if overlap else contextlib.nullcontext():
        model, opt = tm.sharded(kind, overlap=overlap, **OPTIONS | options)
        seen = []
        for step in range(4):
            tm.sharded_step(model, opt, step)
            seen.append(look(model))
        return seen, opt.digest()


@pytest.mark.parametrize(
    "kind", [tm.Mlp, tm.Gpt2, Functional, Attention, Extension, Scripted, Recomputed, Alternating]
)
def test_models_keep_their_bits(ranks, kind):
    assert ranks(3, trained, kind, True) == ranks(1, trained, kind, False) * 3


def test_a_module_may_first_run_in_a_later_microbatch(ranks):
    assert ranks(2, trained, Heads, True) == ranks(1, trained, Heads, False) * 2


def bits(tensors):
    return [tensor.detach().numpy().tobytes() for tensor in tensors]


def average(model):
    averages = [torch.zeros(p.shape, dtype=p.dtype) for p in model.parameters()]
    with torch.no_grad():
        torch._foreach_lerp_(averages, list(model.parameters()), 0.5)
    return bits(averages)


def reloaded(model):
    torch.save(model.net, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def evaluated(model):
    with torch.no_grad():
        losses = [model.eval()(9, 0)]
    model.train()
    return bits(losses)


def clamped(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.1, 0.1)


def in_a_child(model):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()
    child = context.Process(target=lambda: writer.send([*map(raw_sum, model.parameters())]))
    child.start()
    child.join()
    return reader.recv()


LOOKS = {
    "state_dict": lambda model: bits(model.state_dict().values()),
    "average": average,
    "deepcopy": lambda model: bits(copy.deepcopy(model).parameters()),
    "pickle": lambda model: bits(reloaded(model).parameters()),
    "list": lambda model: [p.tolist() for p in model.parameters()],
    "functional_call": lambda model: bits(
        [torch.func.functional_call(model, dict(model.named_parameters()), (9, 0))]
    ),
    "evaluation": evaluated,
    "edit": clamped,
    "fork": in_a_child,
}


@pytest.mark.parametrize("look", LOOKS)
def test_reads_between_steps_wait(ranks, look):
    found = ranks(2, trained, Attention, True, LOOKS[look])
    assert found == ranks(1, trained, Attention, False, LOOKS[look]) * 2


def test_a_module_waits_only_for_its_own_weights(ranks):
    def check():
        with late_gathers():
            hooks = torch.nn.modules.module._global_forward_pre_hooks
            earlier = set(hooks)  # Another test's model may have running statistics.
            model, opt = tm.sharded(overlap=True, **OPTIONS)
            tm.sharded_step(model, opt, 0)
            assert hooks.keys() - earlier
            middle = model.net[2].weight
            assert (middle.shape, middle.device.type, middle.grad) == ((67, 67), "cpu", None)
            model.net[0](torch.ones(5, dtype=torch.float64))
            early = raw_sum(middle)
            model.net[2](torch.ones(67, dtype=torch.float64))
            assert early != raw_sum(middle) == pytest.approx(middle.sum().item())
            model.state_dict()
            assert {type(p) for p in model.parameters()} == {nn.Parameter}
            assert not hooks.keys() - earlier

    ranks(2, check)


@pytest.mark.parametrize("view", [lambda p: p.data, lambda p: p.detach().numpy()[1:]])
def test_a_view_from_before_the_step_is_complete_after_it(ranks, view):
    def watched(overlap):
        views = []

        def look(model):
            views.append(views[0] if views else view(model.net[2].weight))
            return np.asarray(views[0]).tobytes()

        with mock.patch("hpcshard.comm.consensus.log") as log:
            found = trained(tm.Mlp, overlap, look)
        return found, [call.args[1] for call in log.warning.call_args_list]

    ((expected, _),) = ranks(1, watched, False)
    (first, (warning,)), (second, _) = ranks(2, watched, True)
    assert first == second == expected
    assert "steps wait for 'net.2.weight': a tensor views it" in warning


def test_a_raw_read_outside_the_weights_module_is_refused_on_every_rank(ranks):
    class Outside(tm.Mlp):
        def predict(self, x, step, number):
            return RawScale.apply(self.net[0](x), self.net[2].weight)

    def check():
        model, opt = tm.sharded(Outside, overlap=True, **OPTIONS)
        tm.sharded_step(model, opt, 0)
        with tm.refused(r"'net.2.weight' has a gradient, but neither .*weight.contiguous\(\)"):
            tm.sharded_step(model, opt, 1)
        assert opt.steps_taken == 1

    ranks(2, check)


def test_a_read_that_nothing_can_intercept_finds_nan_and_never_old_values(ranks):
    def check():
        with late_gathers():
            model, opt = tm.sharded(overlap=True, **OPTIONS)
            tm.sharded_step(model, opt, 0)
            weight = model.net[2].weight
            early = [torch.tensor(weight), torch.vmap(torch.clone)(weight)]
            whole = torch.vmap(torch.clone)(weight.contiguous())
            assert whole.isfinite().all()
            for values in early:
                assert values.isnan().any() and (values.isnan() | (values == whole)).all()

    ranks(2, check)


def test_training_on_such_reads_ends_with_the_cause(ranks):
    class Hidden(tm.Mlp):
        def predict(self, x, step, number):
            return torch.vmap(torch.sum)(self.net[2].weight).mean() * self.net(x)

    def check():
        with late_gathers(), mock.patch("hpcshard.comm.consensus.log") as log:
            model, opt = tm.sharded(Hidden, overlap=True, **OPTIONS)
            for step in range(9):
                tm.sharded_step(model, opt, step)
            with tm.refused(r"every step that began while .*weight.contiguous\(\)"):
                tm.sharded_step(model, opt, 9)
        assert all(p.isfinite().all() for p in model.parameters())
        return [call.args[1] for call in log.warning.call_args_list]

    warnings, _ = ranks(2, check)
    assert len(warnings) == 5 and all("read too early is NaN" in text for text in warnings)


def test_a_traced_copy_of_the_model_waits(ranks):
    def check():
        with late_gathers():
            model, opt = tm.sharded(overlap=True, **OPTIONS)
            traced = torch.jit.trace(model.net, x := torch.ones(5, dtype=torch.float64))
            tm.sharded_step(model, opt, 0)
            assert torch.equal(traced(x), model.net(x))

    ranks(2, check)


@pytest.mark.parametrize(("first", "target"), [(0, "model"), (2, "lambda x: model(x)")])
def test_a_compiled_model_waits_in_the_step_and_keeps_its_graphs(mpiexec, first, target, tmp_path):
    code = f"""
import torch, hpcshard as hs, hpcshard.torch
from support.late_messages import late_gathers

def train(overlap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    opt = hs.torch.shard(model, torch.optim.SGD(model.parameters()), overlap=overlap)
    backend = lambda graph, _: graphs.append(graph) or graph
    compiled = torch.compile({target}, backend=backend, fullgraph=True)
    for step in range(4):
        (compiled if step >= {first} else model)(torch.ones(64)).sum().backward()
        opt.step()
    return opt.digest()

graphs = []
with late_gathers():
    found = train(True)
assert len(graphs) == 1
assert found == train(False)
"""
    (tmp_path / "train.py").write_text(code)
    job = mpiexec(2, tmp_path / "train.py", python=forking.python(torch=True))
    assert job.stderr.count("code from torch.compile cannot wait") == 1


def test_a_model_that_is_dropped_after_a_step_is_freed(ranks):
    def check():
        hooks = torch.nn.modules.module._global_forward_pre_hooks
        others = set(hooks)  # Of models that earlier tests have left alive.
        model, opt = tm.sharded(overlap=True, **OPTIONS)
        tm.sharded_step(model, opt, 0)
        assert hooks.keys() - others
        reference = weakref.ref(model)
        del model, opt
        gc.collect()
        assert reference() is None and not hooks.keys() - others

    ranks(2, check)


def test_saves_and_loads_wait(ranks, tmp_path):
    def resumed():
        with late_gathers():
            model, opt = tm.sharded(overlap=True, **OPTIONS)
            for step in range(3):
                tm.sharded_step(model, opt, step)
                if step == 1:
                    hs.save(tmp_path, opt)
            hs.load(tmp_path, opt)
            for step in range(2, 4):
                tm.sharded_step(model, opt, step)
            return opt.digest()

    assert ranks(2, resumed) == [ranks(1, trained, tm.Mlp, False)[0][1]] * 2


def test_two_optimizers_gather_side_by_side(ranks):
    def both(overlap):
        pairs = [tm.sharded(kind, overlap=overlap, **OPTIONS) for kind in (tm.Mlp, Attention)]
        for step in range(3):
            for model, opt in pairs:
                for number in tm.mine(opt):
                    opt.backward(model(step, number))
            for _, opt in pairs:
                opt.step()
        return [opt.digest() for _, opt in pairs]

    assert ranks(3, both, True) == ranks(1, both, False) * 3


def test_a_pipeline_of_modules(ranks):
    def pipelined(overlap):
        mesh, rows = hs.Mesh(), np.linspace(0, 1, 8 * 64, dtype="f").reshape(8, 64)
        layers, loss = [hs.torch.layer(nn.Linear, 64, 64)] * 4, hs.torch.loss(nn.MSELoss())
        sampler = hs.Sampler(8, mesh, batch=8, microbatch=2)
        with late_gathers(), mock.patch("hpcshard.comm.consensus.log") as log:
            pipe = hs.Pipeline(layers, loss, mesh, rule=hs.AdamW(), overlap=overlap, **OPTIONS)
            for step in range(3):
                pipe.step(sampler.at(step), lambda one: (rows[one.indices], rows[one.indices]))
            return pipe.digest(), log.warning.call_count

    assert ranks(3, pipelined, True) == ranks(1, pipelined, False) * 3
