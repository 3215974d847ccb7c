"""Buffers, extra state, pruning and freezing: alike on all ranks, and after a resume."""

import warnings

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import hpcshard as hs
from support import torch_models as tm


def odd_buffers(seed):
    values = torch.randn(4, 4, generator=tm.generator(seed)) * torch.eye(4).roll(seed, 0)
    scales, zeros = torch.rand(4, generator=tm.generator(seed)) + 0.1, torch.arange(4)
    return {
        "coo": values.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1]], [1.0, seed], (3,), check_invariants=True),
        "csr": values.to_sparse_csr(),
        "bsc": values.to_sparse_bsc((2, 2)),
        "quantized": torch.quantize_per_tensor(values, 0.1 + seed, 3, torch.qint8),
        "by_channel": torch.quantize_per_channel(values, scales, zeros, 0, torch.quint8),
        "float8": values.to(torch.float8_e5m2),
        "conjugate": torch.complex(values, values.T).conj(),
        "complex32": torch.complex(values.half(), values.half()),
        "unsigned": values.abs().mul(100).to(torch.uint16),
    }


def described(buffers):
    def values(tensor):
        if tensor.is_quantized:
            return tensor.dequantize().tolist()
        return tensor.to_dense().to(torch.complex128).tolist()

    return {
        name: None
        if b is None
        else (b.dtype, b.layout, b.shape, b.is_sparse and b.is_coalesced(), values(b))
        for name, b in buffers.items()
    }


def test_buffers_of_any_dtype_layout_and_size(ranks, tmp_path):
    def changed():
        return odd_buffers(7) | {"emptied": None, "filled": torch.ones(2), "grown": torch.arange(5)}

    def built(seed):
        model = tm.built(tm.Mlp)
        others = {"emptied": torch.ones(2), "filled": None, "grown": torch.zeros(1)}
        for name, buffer in (odd_buffers(seed) | others).items():
            model.register_buffer(name, buffer)
        model.net.register_buffer("projection", torch.full((2,), seed), persistent=False)
        model.net.register_buffer("cache", torch.zeros(seed), persistent=False)
        return model, hs.torch.shard(model, tm.adamw(model))

    def train():
        rank = hs.Mesh().rank
        model, opt = built(rank)
        assert described({n: model._buffers[n] for n in odd_buffers(0)}) == described(
            odd_buffers(0)
        )
        assert not model.uncoalesced.is_coalesced()
        assert model.net.projection.tolist() == [0, 0] and len(model.net.cache) == rank
        hs.save(tmp_path / "start", opt)
        if rank == 0:
            for name, buffer in changed().items():
                setattr(model, name, buffer)
            model.register_buffer("late", torch.tensor(True))
        tm.sharded_step(model, opt, 0)
        hs.save(tmp_path / "changed", opt)
        return described(model._buffers)

    def resume():
        model, opt = built(3)
        hs.load(tmp_path / "changed", opt)
        found = described(model._buffers)
        hs.load(tmp_path / "start", opt)
        assert model.filled is None and (len(model.emptied), len(model.grown)) == (2, 1)
        other = tm.built(tm.Mlp)
        other.register_buffer("grown", torch.zeros(2))
        with tm.refused("checkpoint of another model"):
            hs.load(tmp_path / "start", hs.torch.shard(other, tm.adamw(other)))
        other.register_buffer("absent", torch.zeros(2, device="meta"))
        with tm.refused("buffer 'absent' is a lazy, meta.*persistent=False"):
            hs.torch.shard(other, tm.adamw(other))
        return found

    def quietly(function):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch calls some of these types experimental.
            return function()

    expected = quietly(lambda: described(changed() | {"late": torch.tensor(True)}))
    assert ranks(3, quietly, train) + ranks(2, quietly, resume) == [expected] * 5
    assert hs.read_weights(tmp_path / "changed")["grown"].tolist() == [0, 1, 2, 3, 4]


def test_quantization_aware_training(ranks, tmp_path):
    def train(steps, is_sharded, load=None, save=None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = tm.built(tm.Mlp, torch.float32)
            model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
            torch.ao.quantization.prepare_qat(model, inplace=True)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        if is_sharded:
            opt = hs.torch.shard(model, opt)
            hs.load(load, opt) if load else hs.save(tmp_path / "unrun", opt)
        for step in steps:
            if not is_sharded or opt.mesh.rank == 0:
                model(step, 0).backward()
            opt.step()
            opt.zero_grad()
        if save:
            hs.save(save, opt)
        return dict(model.state_dict())

    (expected,) = ranks(1, train, range(4), False)
    ranks(2, train, range(2), True, None, tmp_path / "half")
    for found in ranks(3, train, range(2, 4), True, tmp_path / "half"):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


class Annealed(tm.Mlp):
    def __init__(self):
        super().__init__()
        self.heat = {"value": torch.ones((), dtype=torch.float64), 3: "steps"}

    def get_extra_state(self):
        return self.heat

    def set_extra_state(self, heat):
        self.heat = heat

    def predict(self, x, step, number):
        return self.net(x) * self.heat["value"]


def edit(model, step):
    """What a script does on every rank, and does not do again after a resume."""
    model.heat["value"] *= 0.9
    if step == 1:
        model.net[4].bias.requires_grad_(False)
        model.net[0].requires_grad_(True)
        prune.l1_unstructured(model.net[2], "weight", 0.5)
    if step == 3:
        prune.l1_unstructured(model.net[2], "weight", 0.5, model.net[2].weight_orig)


def test_extra_state_pruning_and_freezing_survive_a_resume(ranks, tmp_path):
    def train(folder, stop, also_frozen=()):
        model, opt = tm.sharded(Annealed)
        for name in ("net.0.weight", "net.0.bias", *also_frozen):
            model.get_parameter(name).requires_grad_(False)
        with hs.Run(tmp_path / folder, opt, progress=False) as run:
            for step in run.steps(stop):
                edit(model, step)
                tm.sharded_step(model, opt, step)
        frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
        return opt.digest(), frozen, dict(model.named_parameters())

    reference = tm.built(Annealed)
    serial = tm.adamw(reference)
    reference.net[0].requires_grad_(False)
    for step in range(5):
        edit(reference, step)
        tm.serial_step(reference, serial, step)
    ((digest, frozen, weights),) = ranks(1, train, "whole", 5)
    torch.testing.assert_close(weights, dict(reference.named_parameters()), rtol=0, atol=1e-9)
    assert frozen == ["net.4.bias"]
    ranks(2, train, "resumed", 2), ranks(1, train, "resumed", 3)
    assert [found[:2] for found in ranks(3, train, "resumed", 5)] == [(digest, frozen)] * 3
    assert ranks(1, train, "resumed", 6, ["net.2.bias"])[0][1] == ["net.2.bias", "net.4.bias"]
    assert {"net.2.weight_orig", "net.2.weight_mask"} <= set(hs.read_weights(tmp_path / "whole"))


def test_a_flag_that_changes_ahead_of_the_first_step_is_the_runs(ranks, tmp_path):
    def check():
        model, opt = tm.sharded()
        opt._engine.mark_start()
        model.net[0].requires_grad_(False)
        tm.train_until(model, opt, 1, save=tmp_path / "saved")
        model, opt = tm.sharded()
        hs.load(tmp_path / "saved", opt)
        return [parameter.requires_grad for parameter in model.parameters()]

    assert ranks(1, check) == [[False] * 2 + [True] * 4]


def test_extra_state_follows_the_first_rank(ranks):
    def check():
        model, opt = tm.sharded(Annealed)
        model.heat["value"] += 1 + opt.mesh.rank
        tm.sharded_step(model, opt, 0)
        return model.heat

    assert ranks(2, check) == [{"value": 2, 3: "steps"}] * 2


def test_a_parametrization_after_shard(ranks, tmp_path):
    def check():
        (model, opt), reference = tm.sharded(), tm.built(tm.Mlp)
        serial = tm.adamw(reference)
        for net in (model, reference):
            parametrize.register_parametrization(net.net[2], "weight", nn.Tanh())
        for step in range(2):
            tm.sharded_step(model, opt, step), tm.serial_step(reference, serial, step)
        tm.assert_close(model, reference)
        hs.save(tmp_path / "saved", opt)
        model, opt = tm.sharded()
        with tm.refused("parametrized 'net.2.weight'.* between shard and the load"):
            hs.load(tmp_path / "saved", opt)
        parametrize.register_parametrization(model.net[2], "weight", nn.Tanh())
        hs.load(tmp_path / "saved", opt)
        tm.assert_close(model, reference)
        prune.remove(prune.identity(model.net[0], "weight"), "weight")
        with tm.refused("Call prune.remove after the last save"):
            opt.digest()

    ranks(2, check)


def test_parameters_that_overlap_in_memory(ranks):
    def check():
        def sharded(*views, trained=True):
            model = nn.ParameterList(nn.Parameter(view, trained) for view in views)
            model.append(nn.Parameter(torch.ones(1)))
            return hs.torch.shard(model, torch.optim.SGD(model.parameters()))

        flat = torch.zeros(4, 6)
        for views in ((flat, flat[1:]), (flat[:, :4], flat[:, 3:]), (flat, flat[1, :1], flat[2])):
            with tm.refused("'0' and '1' are different objects with the same memory, or a part"):
                sharded(*views)
        sharded(flat[:, :3], flat[:, 3:])
        sharded(flat[:2], flat[2:])
        sharded(flat, flat[1:], trained=False)

    ranks(1, check)


def test_gradient_hooks_that_come_after_shard(ranks):
    def mask(parameter):
        parameter.grad[:2] = 0

    def replace(parameter):
        parameter.grad = parameter.grad * torch.arange(len(parameter)).sign()

    def check():
        (model, opt), reference = tm.sharded(), tm.built(tm.Mlp)
        serial = tm.adamw(reference)
        for step in range(3):
            for net in (model.net, reference.net) if step else ():
                net[0].weight.register_post_accumulate_grad_hook(mask)
                net[2].bias.register_post_accumulate_grad_hook(replace)
                net[4].weight.register_hook(lambda gradient: gradient.flip(0) * 2)
            tm.sharded_step(model, opt, step), tm.serial_step(reference, serial, step)
        tm.assert_close(model, reference)

    ranks(2, check)


def test_data_that_a_model_keeps_as_a_buffer_is_not_overwritten(ranks):
    def check():
        model, data = nn.Linear(3, 3), torch.arange(12.0).view(4, 3)
        model.register_buffer("last", torch.zeros(3))
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in range(2):
            model.last = data[2 * step + opt.mesh.rank]
            opt.backward(model(model.last).sum())
            opt.step()
            assert model.last.equal(data[2 * step])
        assert data.flatten().tolist() == list(range(12))

    ranks(2, check)
