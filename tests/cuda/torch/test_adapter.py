"""`hpcshard.torch.shard` on CUDA tensors."""

import copy
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hpcshard as hs
from support import gpu
from support import torch_gpu as tg
from support import torch_models as tm
from support.torch_gpu import DEVICE

ROWS = torch.randint(50, (40, 9), generator=tm.generator(0))


class Recurrent(tm.Regression):
    input_shape = (4, 5)

    def __init__(self):
        super().__init__()
        self.net = nn.LSTM(5, 7, num_layers=2, batch_first=True)

    def predict(self, x, step, number):
        return self.net(x)[0]


class Checkpointed(tm.Mlp):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def predict(self, x, step, number):
        middle = checkpoint(self.net[1:4], self.net[0](x), use_reentrant=self.reentrant)
        return self.net[4](middle)


def channels_last():
    return tm.ConvNet().to(memory_format=torch.channels_last)


class Language(nn.Module):
    """Has a tied weight, a frozen one, dropout, BatchNorm, and matrices of several buckets."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 96), nn.Linear(96, 50)
        self.up, self.down = nn.Linear(96, 512), nn.Linear(512, 96)
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(dropout)
        self.head.weight = self.embed.weight
        self.down.bias.requires_grad_(False)

    def forward(self, rows):
        rows = rows.to(DEVICE)
        x = self.embed(rows[:, :-1])
        x = x + self.down(tg.Late.apply(self.dropout(self.norm(self.up(x)).relu())))
        logits = tg.Late.apply(self.head(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def language(dtype, dropout=0.2, **options):
    """The model, its optimizer, and a function that takes a step."""
    mesh = tg.exact_mesh()
    model = tm.built(lambda: Language(dropout), dtype).to(DEVICE)
    opt = hs.torch.shard(model, tm.adamw(model), mesh, clip_norm=1.0, comm_buffer_mb=0.1, **options)
    loader = hs.torch.Loader(ROWS, hs.Sampler(len(ROWS), mesh, batch=10, microbatch=3))

    def step():
        for rows in loader.at(opt.steps_taken):
            opt.backward(model(rows), weight=len(rows))
        return opt.step()

    return model, opt, step


def trained(dtype, steps=4, load=None, save=None, **options):
    _, opt, step = language(dtype, **options)
    if load:
        hs.load(load, opt)
    results = [step() for _ in range(opt.steps_taken, steps)]
    if save:
        hs.save(save, opt)
    return opt.digest(), results[-1]


@pytest.mark.parametrize("count", [1, 2])
def test_it_takes_the_steps_of_serial_pytorch(ranks, count):
    def check():
        mesh = tg.exact_mesh()
        kinds = [tm.Mlp, tm.ConvNet, channels_last, Recurrent]
        kinds += [functools.partial(Checkpointed, reentrant) for reentrant in (False, True)]
        for kind in kinds:
            model, _ = tm.assert_trains_like_serial(
                lambda kind=kind: kind().to(DEVICE), steps=4, clip_norm=0.5, mesh=mesh
            )
            assert all(parameter.device.type == DEVICE for parameter in model.parameters())

    ranks(count, check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_follows_serial_pytorch_with_float32_masters(ranks, dtype):
    def check():
        mesh, model = tg.exact_mesh(), tm.built(tm.Mlp, dtype).to(DEVICE)
        reference, masters = copy.deepcopy(model), copy.deepcopy(model).float()
        start = copy.deepcopy(masters)
        serial, opt = tm.adamw(masters), hs.torch.shard(model, tm.adamw(model), mesh)
        for step in range(3):
            for number, size in enumerate(tm.MICROBATCH_SIZES):
                gradients = torch.autograd.grad(reference(step, number), [*reference.parameters()])
                for master, gradient in zip(masters.parameters(), gradients, strict=True):
                    share = gradient.float() * size / sum(tm.MICROBATCH_SIZES)
                    master.grad = share if master.grad is None else master.grad + share
            serial.step()
            serial.zero_grad()
            reference.load_state_dict(masters.state_dict())
            tm.sharded_step(model, opt, step)
        found, expected, before = (
            nn.utils.parameters_to_vector(one.parameters()).double()
            for one in (model, reference, start)
        )
        return ((found - expected).norm() / (expected - before).norm()).item()

    assert max(ranks(2, check)) < (1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_rank_count_or_resume_changes_a_bit_with_dropout(ranks, tmp_path, path, dtype):
    def train(options):
        with gpu.using(path):
            return trained(dtype, **options)

    (expected,) = ranks(1, train, {})
    assert ranks(1, train, {"dropout": 0.0})[0][0] != expected[0]
    for count in (2, 3):
        assert ranks(count, train, {}) == [expected] * count
    ranks(2, train, {"steps": 2, "save": tmp_path / "half"})
    assert ranks(3, train, {"load": tmp_path / "half"}) == [expected] * 3
    assert ranks(2, train, {"offload": True}) == [expected] * 2


def test_no_stream_or_thread_changes_a_bit(ranks, path):
    def on_a_side_stream():
        with tg.on_side_stream():
            return trained(torch.bfloat16)

    def on_a_new_stream_in_each_step():
        _, opt, step = language(torch.bfloat16)
        for _ in range(4):
            with torch.cuda.stream(torch.cuda.Stream()):
                result = step()
        return opt.digest(), result

    def in_another_thread():
        _, opt, step = language(torch.bfloat16)
        current = torch.cuda.current_device()
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=[current]) as pool:
            results = [pool.submit(step).result() for _ in range(4)]
        return opt.digest(), results[-1]

    def without_autograds_thread():
        with torch.autograd.set_multithreading_enabled(False):
            return trained(torch.bfloat16)

    def check():
        ways = on_a_new_stream_in_each_step, in_another_thread, without_autograds_thread
        with gpu.using(path):
            expected = trained(torch.bfloat16)
            for way in (on_a_side_stream, *ways):
                assert way() == expected, way.__name__

    for count in (1, 2):
        ranks(count, check)


def test_a_layer_may_run_on_a_stream_of_its_own(ranks):
    class Forked(tm.Mlp):
        def __init__(self):
            super().__init__()
            self.to(DEVICE)
            self.stream = torch.cuda.Stream()

        def predict(self, x, step, number):
            x, main = self.net[:2](x), torch.cuda.current_stream()
            self.stream.wait_stream(main)
            x.record_stream(self.stream)
            with torch.cuda.stream(self.stream):
                x = tg.Late.apply(self.net[2:4](x))
            main.wait_stream(self.stream)
            x.record_stream(main)
            return tg.Late.apply(self.net[4](x))

    def check():
        mesh = tg.exact_mesh()
        for options in ({}, {"comm_buffer_mb": 0.01}):
            tm.assert_trains_like_serial(Forked, steps=4, mesh=mesh, **options)

    for count in (1, 2):
        ranks(count, check)


def test_hooks_run_on_the_models_gpu_and_weights_are_views(ranks):
    def check():
        import cupy

        model, opt, step = language(torch.bfloat16)
        seen = set()
        model.up.weight.register_hook(
            lambda _: seen.add((torch.cuda.current_device(), cupy.cuda.runtime.getDevice()))
        )
        step()
        index = model.up.weight.device.index
        assert seen == {(index, index)} and opt._engine.device.name == f"cuda:{index}"
        views = opt._engine.params
        assert all(p.data_ptr() == views[name].data.ptr for name, p in model.named_parameters())

    ranks(2, check)


def test_an_array_shares_its_tensors_memory_and_keeps_it(ranks):
    def check():
        from hpcshard.torch.arrays import TRAINABLE, as_array, as_array_on_same_stream, as_tensor

        tg.exact_mesh()
        views = lambda t: t, lambda t: t[1:], lambda t: t.T, lambda t: t[2, 3], lambda t: t[:0]
        for convert in (as_array, as_array_on_same_stream):
            for dtype in (*TRAINABLE, torch.int64, torch.bool):
                for view in views:
                    values = torch.arange(35).reshape(5, 7).to(dtype)
                    tensor = view(values.to(DEVICE))
                    address, array = tensor.data_ptr(), convert(tensor)
                    del tensor
                    overwriting = torch.zeros_like(values, device=DEVICE)
                    back = as_tensor(array)
                    assert not back.numel() or back.data_ptr() == address != overwriting.data_ptr()
                    tg.assert_equal(back.cpu(), view(values))

    ranks(1, check)


def test_a_step_leaves_no_gradient_in_torchs_memory(ranks):
    def check():
        _, _, step = language(torch.float32)
        used = []
        for _ in range(3):
            step()
            gc.collect()
            used.append(torch.cuda.memory_allocated())
        assert used[1] == used[2]

    ranks(2, check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_running_statistics_take_in_every_microbatch_and_are_saved(ranks, tmp_path, path, dtype):
    def train():
        with gpu.using(path), tg.on_side_stream():
            model, opt, step = language(dtype)
            step(), step()
            hs.save(tmp_path / "saved", opt)
            return tg.on_host(model)

    def load():
        model, opt, _ = language(dtype)
        hs.load(tmp_path / "saved", opt)
        return tg.on_host(model)

    first, *others = ranks(3, train)
    assert first["norm.num_batches_tracked"] == 8 and first["norm.running_mean"].any()
    for found in (*others, *ranks(2, load)):
        tg.assert_equal(found, first)


def test_buffers_may_change_their_form_or_stay_on_the_host(ranks):
    def check():
        mesh, model = tg.exact_mesh(), tm.built(tm.Mlp).to(DEVICE)
        model.register_buffer("decay", torch.tensor(1, device=DEVICE))
        model.register_buffer("on_host", torch.zeros(3))
        opt = hs.torch.shard(model, tm.adamw(model), mesh)
        if mesh.rank == 0:
            model.decay = model.decay.repeat(2) * 0.5
            model.on_host += 2
        tm.sharded_step(model, opt, 0)
        return [(buffer.device.type, buffer.tolist()) for buffer in model.buffers()]

    assert ranks(2, check) == [[(DEVICE, [0.5, 0.5]), ("cpu", [2, 2, 2])]] * 2


def test_the_host_does_not_wait_for_each_buffer(ranks):
    def waits(norms):
        mesh = tg.exact_mesh()
        model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(norms))).to(DEVICE)
        opt = hs.torch.shard(model, tm.adamw(model), mesh)
        opt.backward(model(torch.randn(4, 3, device=DEVICE)).square().mean())
        with tg.counting_waits() as found:
            opt.step()
        return len(found)

    assert ranks(2, waits, 20) == ranks(2, waits, 2)


def test_autocast_with_a_dynamic_loss_scale(ranks):
    def train():
        mesh, model = tg.exact_mesh(), tm.built(Language, torch.float32).to(DEVICE)
        opt = hs.torch.shard(model, tm.adamw(model), mesh, loss_scale="dynamic")
        sampler, results = hs.Sampler(len(ROWS), mesh, batch=10, microbatch=3), []
        for step in range(8):
            for microbatch in sampler.at(step):
                with hs.torch.seeded(microbatch), torch.autocast(DEVICE, torch.float16):
                    loss = model(ROWS[microbatch.indices])
                opt.backward(loss, weight=len(microbatch.indices))
            results.append(opt.step())
        assert not results[-1].skipped and results[-1].loss < results[0].loss
        return opt.digest(), opt.loss_scale

    assert ranks(2, train) == ranks(1, train) * 2


def test_overlap_changes_no_bit(ranks, path):
    def train(overlap):
        with gpu.using(path), tg.on_side_stream():
            return trained(torch.bfloat16, overlap=overlap)

    assert ranks(3, train, True) == ranks(1, train, False) * 3
