"""What would differ from a serial run gets one warning, and what would not gets none."""

import contextlib
import logging
from unittest import mock

import torch
from torch import nn

import hpcshard as hs
from support import torch_models as tm


@contextlib.contextmanager
def warned(*messages):
    with mock.patch.object(logging.getLogger("hpcshard"), "warning") as warning:
        yield
    for call, message in zip(warning.call_args_list, messages, strict=True):
        assert message in call.args[1]


def test_views_of_weights(ranks):
    def check():
        model = nn.Sequential(nn.Linear(2, 2), nn.utils.spectral_norm(nn.Linear(2, 2)))
        model.tied, model.copied = model[0].weight.t(), model[0].weight.clone()
        model[0].register_buffer("last", model[0].bias.data[1:])
        model.rows = [model[0].weight.data[0]]
        with warned("'tied', 'rows', '0.last' shared memory with a parameter"):
            hs.torch.shard(model, tm.adamw(model))

    ranks(1, check)


def test_a_buffer_that_changes_dtype_reaches_idle_ranks_whole(ranks):
    def check():
        model = tm.built(tm.Mlp)
        model.register_buffer("decay", torch.tensor(1))
        opt = hs.torch.shard(model, tm.adamw(model))
        if opt.mesh.rank == 0:
            model.decay = model.decay * 0.5
            model(0, 0).backward()
        opt.step()
        return model.decay.item()

    assert ranks(2, check) == [0.5, 0.5]


def test_buffers_travel_in_one_message_and_are_pickled_only_when_they_change(ranks):
    def values(seed, length):
        numbers = torch.randint(9, (length, 3), generator=tm.generator(seed))
        dtypes = torch.bool, torch.int8, torch.bfloat16, torch.float64, torch.complex64
        odd = numbers.clone().T, numbers[0, 0].clone(), numbers[:0], numbers[0].expand(2, 3)
        return [*(numbers.to(dtype) for dtype in dtypes), *odd]

    def check():
        mesh, model = hs.Mesh(), tm.built(tm.Mlp)
        for number, buffer in enumerate(values(mesh.rank, 5)):
            model.register_buffer(f"b{number}", buffer)
        opt = hs.torch.shard(model, tm.adamw(model), mesh)
        link, replicas = opt._engine.transport, opt._engine.comms.replicas

        def messages_and_pickles(seed, length_on_first, length_elsewhere):
            mine = values(seed + mesh.rank, length_elsewhere if mesh.rank else length_on_first)
            for number, buffer in enumerate(mine):
                setattr(model, f"b{number}", buffer)
            with (
                mock.patch.object(link, "broadcast", wraps=link.broadcast) as flat,
                mock.patch.object(replicas, "broadcast", wraps=replicas.broadcast) as pickled,
            ):
                opt.step()
            expected = values(seed, length_on_first)
            torch.testing.assert_close(list(model.buffers()), expected, rtol=0, atol=0)
            return flat.call_count, pickled.call_count

        assert messages_and_pickles(10, 5, 5) == (1, 0)
        assert messages_and_pickles(20, 5, 4) == (1, 0)
        assert messages_and_pickles(30, 7, 5) == (1, 1)
        assert messages_and_pickles(40, 7, 7) == (1, 0)
        with mock.patch("hpcshard.torch.buffers._MESSAGE_BYTES", 64):
            for seed, length, pickles in ((50, 9, 1), (60, 9, 0), (70, 2, 1)):
                messages, pickled = messages_and_pickles(seed, length, 9)
                assert messages > 2 and pickled == pickles

    ranks(3, check)


def test_unused_parameters_after_zeroing_in_place(ranks):
    def check():
        model, opt = tm.sharded()

        def step(layers, set_to_none):
            opt.zero_grad(set_to_none)
            model.net[:layers](torch.ones(5).double()).sum().backward()
            opt.step()

        with warned():
            step(1, False), step(5, False), step(1, True)
        with warned("With set_to_none=False, serial PyTorch would go on"):
            step(1, False), step(1, False)

    ranks(1, check)


def test_optimizers_that_are_in_a_step_on_two_meshes(ranks):
    def check():
        first, same, other = tm.sharded(), tm.sharded(), tm.sharded(mesh=hs.Mesh())

        def interleaved(*pairs):
            for model, _ in pairs:
                model(0, 0).backward()
            for _, opt in pairs:
                opt.step()

        with warned():
            interleaved(first, same), interleaved(first), interleaved(other)
        with warned(*["Pass one mesh to shard for both"] * (first[1].mesh.rank == 0)):
            interleaved(first, other), interleaved(first, other)

    ranks(2, check)
