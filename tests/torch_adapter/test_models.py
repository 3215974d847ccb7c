"""Sharded training against serial PyTorch, for the things that real models do."""

import functools
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpcshard as hs
from support import torch_models as tm

OPTIMIZERS = [
    lambda m: torch.optim.Adam(m.parameters(), 1e-2, (0.8, 0.9), 1e-6, weight_decay=0.1),
    lambda m: torch.optim.Adam(m.parameters(), 1e-2, weight_decay=0.1, decoupled_weight_decay=True),
    lambda m: torch.optim.AdamW(m.parameters(), torch.tensor(2**-7).double(), maximize=True),
    lambda m: torch.optim.AdamW(m.named_parameters(), 1e-2, fused=True),
    lambda m: torch.optim.SGD(m.parameters(), 0.05),
    lambda m: torch.optim.SGD(m.parameters(), 0.05, 0.9, weight_decay=0.01, nesterov=True),
    lambda m: torch.optim.SGD(
        [{"params": m.net[0].parameters()}, {"params": m.net[4].parameters(), "momentum": 0.8}],
        lr=0.05,
        dampening=0.2,
    ),
]


class Irregular(tm.Regression):
    """Tied, frozen and unused weights, a scalar, and a module that is called twice."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.frozen = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.rare, self.never, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.frozen.requires_grad_(False)
        self.last.weight = self.first.weight

    def predict(self, x, step, number):
        x = self.frozen(self.twice(self.twice(self.first(x)).tanh()))
        if number == 1 and step % 3 == 1:
            x = self.rare(x)
        return self.last(x) * self.gain


class Checkpointed(tm.Regression):
    """One block in two checkpoints and before them, and a checkpoint within a checkpoint."""

    def __init__(self, reentrant, head):
        super().__init__()
        self.first, self.block = nn.Linear(5, 5), nn.Linear(5, 5)
        self.head = nn.Linear(5, 3) if head else nn.Identity()
        self.run = functools.partial(checkpoint, use_reentrant=reentrant)

    def predict(self, x, step, number):
        x = self.run(self.block, self.block(self.first(x)).tanh()).tanh()
        return self.head(self.run(lambda x: self.run(self.block, x.sin()), x))


@pytest.mark.parametrize("kind", [tm.Mlp, tm.ConvNet, tm.Gpt2, Irregular])
def test_matches_serial_pytorch_with_the_same_bits_on_any_ranks(ranks, kind):
    def train():
        return tm.assert_trains_like_serial(kind, clip_norm=0.5)[1].digest()

    assert len({*ranks(1, train), *ranks(2, train), *ranks(3, train)}) == 1


def test_optimizers_and_their_options(ranks):
    def check():
        mesh = hs.Mesh()
        for optimizer in OPTIMIZERS:
            tm.assert_trains_like_serial(tm.Mlp, optimizer, mesh=mesh)
        buffers = ({"comm_buffer_mb": size} for size in (0.01, "auto"))
        for options in ({"stage": 1}, {"reduction": "native"}, *buffers):
            tm.assert_trains_like_serial(Irregular, mesh=mesh, **options)

    ranks(2, check)


def test_activation_checkpointing(ranks):
    def check():
        mesh = hs.Mesh()
        for reentrant in (False, True):
            for head in (False, True):
                kind = functools.partial(Checkpointed, reentrant, head)
                tm.assert_trains_like_serial(kind, steps=3, mesh=mesh)
                model, opt = tm.sharded(kind, mesh=mesh)
                model(0, mesh.rank).backward()
                opt.step()
                assert opt._engine.last_microbatches == range(2, 3)

    ranks(2, check)


def test_a_pass_on_the_inputs_changes_no_bit_and_delays_no_gradient(ranks):
    def train(on_inputs, plain):
        model, opt = tm.sharded()
        head, held = model.net[4].weight, []
        model.net[0].weight.register_hook(lambda _: held.append(head.grad is not None))
        for number in range(2):
            if on_inputs:
                x = torch.ones(1, 5, dtype=head.dtype, requires_grad=True)
                torch.autograd.grad(model.net(x).sum(), x)
            (torch.Tensor.backward if plain else opt.backward)(model(0, number))
        opt.step()
        assert held == [False] * 2
        return opt.digest()

    def check():
        assert len({train(a, b) for a in (False, True) for b in (False, True)}) == 1

    ranks(2, check)


def test_a_pass_after_an_interrupted_one_is_refused(ranks):
    def check():
        for kind in (tm.Mlp, functools.partial(Checkpointed, True, False)):
            model, _opt = tm.sharded(kind)
            first = next(model.parameters())
            with first.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                model(0, 0).backward()
            with tm.refused("an earlier backward pass ended in an exception"):
                model(0, 0).backward()

    ranks(1, check)


def test_a_weight_used_after_its_reentrant_checkpoint(ranks):
    class Late(tm.Mlp):
        def predict(self, x, step, number):
            middle = self.net[2]
            return middle(checkpoint(middle, self.net[0](x), use_reentrant=True))

    def check():
        model, opt = tm.sharded(Late)
        with tm.refused(r"net\.2\..* is used both inside a reentrant checkpoint and after it"):
            tm.sharded_step(model, opt, 0)
        for number in tm.mine(opt):
            with opt.microbatch(weight=tm.MICROBATCH_SIZES[number]):
                model(0, number).backward()
        opt.step()
        reference = tm.built(Late)
        tm.serial_step(reference, tm.adamw(reference), 0)
        tm.assert_close(model, reference)

    ranks(2, check)


def test_a_pickled_model_finds_the_hook_under_its_released_name():
    hook = pickle.loads(b"chpcshard.torch.inventory\n_channels_last_input\n.")
    (x,) = hook(nn.Conv2d(3, 3, 2), (torch.ones(2, 3, 4, 4),))
    assert x.is_contiguous(memory_format=torch.channels_last)


def test_channels_last_weights_keep_their_activations_so(ranks):
    def check():
        def kind():
            return tm.ConvNet().to(memory_format=torch.channels_last)

        model, _ = tm.assert_trains_like_serial(kind, steps=5)
        x = torch.ones(2, 3, 8, 8).double()
        assert model.net[0](x).stride() == tm.built(kind).net[0](x).stride()
        assert model.net[0](x).is_contiguous(memory_format=torch.channels_last)
        assert tm.sharded(tm.ConvNet)[0].net[0](x).is_contiguous()

    ranks(2, check)


def test_bfloat16_weights_have_float32_masters(ranks):
    def train():
        model, opt = tm.sharded(dtype=torch.bfloat16)
        working, master = tm.built(tm.Mlp, torch.bfloat16), tm.built(tm.Mlp, torch.bfloat16).float()
        serial = tm.adamw(master)
        for step in range(3):
            tm.sharded_step(model, opt, step)
            for number, size in enumerate(tm.MICROBATCH_SIZES):
                grads = torch.autograd.grad(working(step, number), list(working.parameters()))
                for p, grad in zip(master.parameters(), grads, strict=True):
                    p.grad = grad.float() * size / 8 + (0 if p.grad is None else p.grad)
            serial.step()
            serial.zero_grad()
            working.load_state_dict(master.state_dict())
        assert all(p.dtype == torch.bfloat16 for p in model.parameters())
        pairs = zip(model.parameters(), working.parameters(), strict=True)
        assert torch.cat([(a != b).flatten() for a, b in pairs]).float().mean() < 0.01
        return opt.digest()

    assert len({*ranks(2, train), *ranks(3, train)}) == 1


def test_autocast(ranks):
    class Mixed(tm.Mlp):
        def predict(self, x, step, number):
            with torch.autocast("cpu", torch.bfloat16):
                return self.net(x).float()

    def check():
        def sgd(model):
            return torch.optim.SGD(model.parameters(), 0.1)

        model, opt = tm.sharded(Mixed, sgd, torch.float32)
        reference = tm.built(Mixed, torch.float32)
        model(0, opt.mesh.rank).backward()
        opt.step()
        (reference(0, 0) / 2).backward()
        (reference(0, 1) / 2).backward()
        sgd(reference).step()
        tm.assert_close(model, reference, 1e-7)

    ranks(2, check)


def test_every_rank_gets_the_first_ones_weights_and_buffers(ranks):
    def check():
        mesh = hs.Mesh()
        model, reference = tm.built(tm.ConvNet, seed=mesh.rank), tm.built(tm.ConvNet)
        model.net[1].running_mean += mesh.rank
        opt = hs.torch.shard(model, tm.adamw(model), mesh)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        tm.sharded_step(model, opt, 0)
        reference(0, 0), reference(0, 1), reference(0, 2)
        torch.testing.assert_close(
            list(model.buffers()), list(reference.buffers()), rtol=0, atol=1e-14
        )
        assert model.net[1].num_batches_tracked == 3

    ranks(2, check)


def test_weights_are_views_and_gradients_are_freed_during_backward(ranks):
    class Deep(tm.Regression):
        input_shape = (64,)

        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))

    def check():
        model, storages, alive = tm.built(Deep), [], []

        def note(parameter):
            storages.append(weakref.ref(parameter.grad.untyped_storage()))
            alive.append(sum(storage() is not None for storage in storages))

        for layer in model.net:
            layer.weight.register_post_accumulate_grad_hook(note)
        opt = hs.torch.shard(model, tm.adamw(model), comm_buffer_mb=1 / 16)
        model(0, 0).backward()
        assert alive == [1] * 12
        assert not any(storage() for storage in storages)
        opt.step()
        views = opt._engine.params
        assert all(p.data_ptr() == views[name].ctypes.data for name, p in model.named_parameters())

    ranks(2, check)


def test_a_compiled_model(ranks):
    def check():
        model, reference = tm.built(tm.Mlp), tm.built(tm.Mlp)
        model.net = torch.compile(model.net, backend="aot_eager", dynamic=False)
        opt, serial = hs.torch.shard(model, tm.adamw(model)), tm.adamw(reference)
        for step in range(2):  # The short last microbatch is compiled after a backward pass.
            tm.sharded_step(model, opt, step)
            tm.serial_step(reference, serial, step)
        tm.assert_close(model, reference)
        assert list(opt._engine.params) == list(reference.state_dict())

    ranks(1, check)
