"""What serial training loops do, on a sharded optimizer."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

import hpcshard as hs
from support import torch_models as tm
from support.pages import PAGES


def with_reference(**options):
    reference = tm.built(tm.Mlp)
    return *tm.sharded(**options), reference, tm.adamw(reference)


def test_the_plain_loop_takes_the_mean_of_all_backward_calls(ranks):
    def check():
        model, opt, reference, serial = with_reference()
        assert isinstance(opt, torch.optim.Optimizer)
        for step in range(6):
            count = step % 3 + 1  # Some ranks have no microbatch.
            [model.zero_grad, opt.zero_grad, lambda: model.zero_grad(set_to_none=False)][
                step // 2
            ]()
            for number in range(opt.mesh.rank, count, opt.mesh.size):
                model(step, number).backward()
            result = opt.step()
            assert (result.step, result.loss, opt.steps_taken) == (step + 1, None, step + 1)
            assert all(p.grad is None for p in model.parameters())
            serial.zero_grad()
            (sum(reference(step, number) for number in range(count)) / count).backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()])
            assert result.grad_norm == pytest.approx(norm.item(), rel=1e-12)
            serial.step()
        tm.assert_close(model, reference)

    ranks(2, check)


def test_several_passes_as_one_weighted_microbatch(ranks):
    def check():
        model, opt, reference, serial = with_reference()
        for number in tm.mine(opt):
            with opt.microbatch(weight=torch.tensor(tm.MICROBATCH_SIZES[number])):
                opt.backward(model(0, number))
                opt.backward(model(1, number))
                assert model.net[0].weight.grad.abs().sum() > 0
        with opt.microbatch(weight=0):
            model(2, 0).backward()
        with pytest.raises(MemoryError), opt.microbatch():  # Leaves no trace.
            loss = model(3, 0)
            handle = model.net[0].weight.register_hook(lambda _: bytearray(1 << 62))
            loss.backward()
        handle.remove()
        result = opt.step()

        sizes = enumerate(tm.MICROBATCH_SIZES)
        loss = sum((reference(0, n) + reference(1, n)) * size for n, size in sizes) / 8
        loss.backward()
        serial.step()
        assert result.loss == pytest.approx(loss.item(), rel=1e-12)
        tm.assert_close(model, reference)

    ranks(2, check)


def test_closures_step_hooks_and_gradients_set_by_hand(ranks):
    def check():
        model, reference = tm.built(tm.Mlp), tm.built(tm.Mlp)
        opt, serial, calls = tm.adamw(model), tm.adamw(reference), []
        opt.register_step_post_hook(lambda *_: calls.append(opt.steps_taken))
        assert hs.torch.shard(model, opt) is opt

        def closure(model, opt):
            opt.zero_grad()
            loss = model(0, 0)
            loss.backward()
            return loss

        for net, optimizer in ((model, opt), (reference, serial)):
            with torch.no_grad():
                loss = optimizer.step(lambda: closure(net, optimizer))  # noqa: B023
            assert loss == tm.built(tm.Mlp)(0, 0)
            parameters = list(net.parameters())
            for p, grad in zip(parameters, torch.autograd.grad(net(1, 0), parameters), strict=True):
                p.grad = grad
            optimizer.step()
        assert calls == [1, 2]
        tm.assert_close(model, reference)

    ranks(2, check)


def test_autograd_grad_is_no_microbatch(ranks):
    class Penalized(tm.Mlp):
        def forward(self, step, number):
            loss = super().forward(step, number)
            grads = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
            return loss + sum(grad.square().sum() for grad in grads)

    def check():
        model, opt = tm.assert_trains_like_serial(Penalized, steps=3)
        model(0, 0).backward()
        model(0, 1)
        with tm.refused("cannot use .grad"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        assert opt._engine.last_microbatches == range(2, 3)

    ranks(2, check)


def test_schedulers_made_before_or_after_sharding(ranks):
    def check():
        for before in (False, True):
            model, reference = tm.built(tm.Mlp), tm.built(tm.Mlp)
            opt, serial = tm.adamw(model), tm.adamw(reference)
            if not before:
                hs.torch.shard(model, opt)
            # It changes betas as well as the learning rate.
            schedulers = [lr_scheduler.OneCycleLR(o, [0.02, 0.01], 8) for o in (opt, serial)]
            if before:
                hs.torch.shard(model, opt)
            for step in range(8):
                assert tm.sharded_step(model, opt, step).lr == serial.param_groups[0]["lr"]
                tm.serial_step(reference, serial, step)
                with warnings.catch_warnings():
                    warnings.simplefilter("error")  # Of a step that the scheduler did not see.
                    for scheduler in schedulers:
                        scheduler.step()
            tm.assert_close(model, reference)

    ranks(2, check)


def test_a_serial_optimizers_state_is_taken_over(ranks):
    def check():
        mesh = hs.Mesh()
        for make in (tm.adamw, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.3)):
            reference = tm.built(tm.Mlp)
            serial = make(reference)
            for step in range(3):
                tm.serial_step(reference, serial, step)
            used, used_opt = copy.deepcopy((reference, serial))
            hs.torch.shard(used, used_opt, mesh, comm_buffer_mb=0.01)
            loaded, loaded_opt = tm.sharded(optimizer=make, mesh=mesh)
            tm.sharded_step(loaded, loaded_opt, 9)
            loaded.load_state_dict(reference.state_dict())
            loaded_opt.load_state_dict(serial.state_dict())
            for step in range(3, 6):
                tm.serial_step(reference, serial, step)
                for model, opt in ((used, used_opt), (loaded, loaded_opt)):
                    tm.sharded_step(model, opt, step)
                    tm.assert_close(model, reference)
                    moments = [t for entry in opt.state.values() for t in entry.values() if t.ndim]
                    assert moments and all("sharded" in repr(tensor) for tensor in moments)

    ranks(3, check)


def test_loss_scaling(ranks):
    def check():
        tm.assert_trains_like_serial(tm.Mlp, steps=3, clip_norm=0.5, loss_scale="dynamic")
        model, opt = tm.sharded(dtype=torch.float16, loss_scale=hs.LossScale(2.0**19))
        results = [tm.sharded_step(model, opt, 0) for _ in range(12)]
        assert results[0].skipped and not results[-1].skipped and opt.loss_scale < 2.0**19
        assert results[-1].loss < results[0].loss
        tm.sharded_step(model, opt, 0)
        with tm.refused("this loss was not scaled"):
            model(0, 0).backward()
        (model(0, 0) * opt.loss_scale).backward()
        assert opt.step().grad_norm < 100

    ranks(2, check)


def test_freezing_after_sharding_and_sharding_again(ranks):
    def check():
        model, opt, reference, serial = with_reference()
        for step in range(6):
            if step == 4:
                old, opt = opt, hs.torch.shard(model, tm.adamw(model), opt.mesh)
                serial = tm.adamw(reference)
            for net in (model, reference):
                net.net[2].requires_grad_(step >= 2)
            tm.sharded_step(model, opt, step)
            tm.serial_step(reference, serial, step)
        tm.assert_close(model, reference)
        with tm.refused("belongs to the latest optimizer"):
            old.step()

    ranks(2, check)


def test_a_discarded_optimizer_frees_its_state_and_the_model(ranks):
    def check():
        model, opt = tm.sharded()
        tm.sharded_step(model, opt, 0)
        engine = weakref.ref(opt._engine)
        clone = copy.deepcopy(model)
        del opt
        gc.collect()
        assert engine() is None
        for net in (model, clone):
            net(1, 0).backward()
        assert torch.equal(model.net[0].weight.grad, clone.net[0].weight.grad)

    ranks(1, check)


def test_a_graph_from_before_the_step_is_refused(ranks):
    def check():
        model, opt = tm.sharded()
        stale = model(0, 0)
        tm.sharded_step(model, opt, 0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()

    ranks(1, check)


def test_two_optimizers_that_take_turns(ranks):
    def train(model, optimizers, numbers, divisor):
        for step in range(3):
            for opt in optimizers:
                for number in numbers:
                    (model(step, number) / divisor).backward(inputs=opt.param_groups[0]["params"])
                opt.step()
                opt.zero_grad()

    def check():
        mesh, model, reference = hs.Mesh(), tm.built(tm.Mlp), tm.built(tm.Mlp)
        parts = model.net[:2], model.net[2:]
        optimizers = [hs.torch.shard(p, torch.optim.SGD(p.parameters(), 0.1), mesh) for p in parts]
        train(model, optimizers, tm.mine(optimizers[0]), 1)
        parts = reference.net[:2], reference.net[2:]
        train(reference, [torch.optim.SGD(p.parameters(), 0.1) for p in parts], range(3), 3)
        tm.assert_close(model, reference)

    ranks(2, check)


def test_optimizers_without_a_mesh_serve_each_others_microbatches(ranks):
    def check():
        pairs = [with_reference(), with_reference()]
        for number in tm.mine(pairs[0][1]):  # Rank 0 has one more than rank 1.
            for model, opt, _, _ in pairs:
                opt.backward(model(0, number), weight=tm.MICROBATCH_SIZES[number])
        for model, opt, reference, serial in pairs:
            opt.step()
            tm.serial_step(reference, serial, 0)
            tm.assert_close(model, reference)

    ranks(2, check)


def test_batches_that_do_not_divide_evenly(ranks):
    def check():
        model, opt, reference, serial = with_reference()
        for rows in (7, 2):  # The second leaves a rank with none, and so with a loss of NaN.
            x = torch.randn(rows, 5, generator=tm.generator(rows)).double()
            share = x[opt.mesh.rank :: opt.mesh.size]
            opt.backward(model.net(share).square().mean(), weight=len(share))
            loss = reference.net(x).square().mean()
            loss.backward()
            assert opt.step().loss == pytest.approx(loss.item(), rel=1e-12)
            serial.step()
            serial.zero_grad()
        tm.assert_close(model, reference)

    ranks(3, check)


def test_presum_gives_one_digest_on_any_groups_and_the_serial_weights(ranks):
    def train(data):
        mesh, count = hs.Mesh(data=data, presum=2), len(tm.MICROBATCH_SIZES)
        model, opt, reference, serial = with_reference(mesh=mesh, comm_buffer_mb=0.01)
        sampler = hs.Sampler(count, mesh, batch=count, microbatch=1)
        for step in range(3):
            for number in (microbatch.number for microbatch in sampler.at(step)):
                opt.backward(model(step, number), weight=tm.MICROBATCH_SIZES[number])
            opt.step()
            tm.serial_step(reference, serial, step)
        tm.assert_close(model, reference)
        return opt.digest()

    assert len({*ranks(1, train, 1), *ranks(2, train, 2), *ranks(3, train, 1)}) == 1


def test_the_manuals_contrastive_loss_has_the_whole_batchs_gradient(ranks):
    (recipe,) = (b for b in PAGES["pytorch.md"].blocks if b.heading == "Contrastive losses")

    def train(code):
        model, x = tm.built(tm.Mlp).net, torch.randn(7, 5, dtype=torch.float64)
        opt = torch.optim.SGD(model.parameters(), 1.0)
        if code is None:
            torch.nn.functional.cross_entropy(
                model(x) @ model(x.tanh()).T, torch.arange(7)
            ).backward()
            opt.step()
            return model
        sampler = hs.Sampler(7, hs.torch.shard(model, opt).mesh, batch=7, microbatch=2)
        names = {"torch": torch, "hs": hs, "F": torch.nn.functional, "X": x, "augment": torch.tanh}
        exec(code, names | {"model": model, "opt": opt, "sampler": sampler, "step": 0})
        return model

    (serial,), (alone,) = ranks(1, train, None), ranks(1, train, recipe.code)
    tm.assert_close(alone, serial)
    tm.assert_close(ranks(3, train, recipe.code)[-1], alone, 0)
