"""What cannot work is refused on every rank, with its cause."""

import copy
import subprocess
import sys

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import hpcshard as hs
from support import torch_models as tm


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, **options)


def sharing_memory():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    return model


BAD_MODELS = [
    (lambda: nn.DataParallel(nn.Linear(2, 2)), "the model is a DataParallel"),
    (lambda: nn.Sequential(nn.SyncBatchNorm(2)), "module '0' is a SyncBatchNorm"),
    (lambda: nn.Embedding(3, 2, sparse=True), "makes sparse gradients"),
    (lambda: nn.Embedding(3, 2, max_norm=1.0), "has a max_norm"),
    (lambda: nn.LazyLinear(2), "'weight' is lazy"),
    (lambda: nn.Linear(2, 2, device="meta"), "'weight' is on meta"),
    (lambda: nn.Linear(2, 2, dtype=torch.complex64), "has dtype torch.complex64"),
    (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), "must be a plain dense tensor"),
    (lambda: nn.Linear(2, 2).requires_grad_(False), "none of the optimizer's parameters"),
    (sharing_memory, "'0.weight' and '1.weight' are different objects with the same memory"),
]
BAD_OPTIMIZERS = [
    (lambda m: torch.optim.LBFGS(m.parameters()), "LBFGS needs a closure"),
    (lambda m: hs.AdamW(), "Pass a torch.optim.Optimizer"),
    (lambda m: sgd(m, differentiable=True), "differentiable=True"),
    (lambda m: sgd(nn.Linear(7, 2)), r"shape \(2, 7\) that is not a parameter of the model"),
    (lambda m: hs.torch.shard(m, sgd(m)), "sharded already"),
]
BAD_OPTIONS = [
    ({"clipnorm": 1.0}, "no option 'clipnorm'. It has 'clip_norm'"),
    ({"frozen": "weight"}, "takes no frozen="),
    ({"clip_norm": -1}, "clip_norm must be a finite number above 0"),
]


def test_bad_arguments_to_shard(ranks):
    def check():
        mesh = hs.Mesh()
        for make, message in BAD_MODELS:
            model = make() if mesh.rank == 1 else nn.Linear(2, 2)
            with tm.refused(f"on rank 1: .*{message}"):
                hs.torch.shard(model, sgd(model), mesh)
        for make, message in BAD_OPTIMIZERS:
            model = nn.Linear(2, 2)
            optimizer = make(model)
            with tm.refused(message):
                hs.torch.shard(model, optimizer, mesh)
        model = nn.BatchNorm1d(2, track_running_stats=mesh.rank == 0)
        optimizer = sgd(model)
        for options, message in BAD_OPTIONS:
            with tm.refused(message):
                hs.torch.shard(model, optimizer, mesh, **options)
        with tm.refused("must be a torch.nn.Module"):
            hs.torch.shard(optimizer, model, mesh)
        with tm.refused("Use hpcshard.Pipeline"):
            hs.torch.shard(model, optimizer, hs.Mesh(pipeline=2))
        with tm.refused("ranks disagree on the model's buffers"):
            hs.torch.shard(model, optimizer, mesh)
        assert type(optimizer) is torch.optim.SGD

    ranks(2, check)


def test_models_in_ddp_or_fsdp(ranks):
    def check():
        from torch import distributed
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        try:
            wrapped = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
            with tm.refused("the model is a DistributedDataParallel"):
                hs.torch.shard(wrapped, sgd(wrapped))
            model = nn.Sequential(nn.Linear(2, 2))
            fully_shard(model[0])
            with tm.refused("module '0' is a FSDPModule"):
                hs.torch.shard(model, sgd(model))
        finally:
            distributed.destroy_process_group()

    ranks(1, check)


def test_code_that_needs_grad_fails_loudly(ranks):
    def check():
        model, opt = tm.sharded(dtype=torch.float32)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(0, 0)).backward()
        for use in (
            lambda: clip_grad_norm_(model.parameters(), 1.0),
            lambda: clip_grad_norm_(model.net[2].parameters(), 1.0, foreach=True),
            lambda: clip_grad_value_(model.parameters(), 1.0),
            lambda: scaler.unscale_(opt),
            lambda: scaler.step(opt),
            lambda: model.net[0].weight.grad.data.mul_(2),
            lambda: model.zero_grad(set_to_none=False),
        ):
            with tm.refused("pass clip_norm= to shard.* loss_scale='dynamic'"):
                use()
        with tm.refused("Call zero_grad.. only after the step"):
            opt.zero_grad()
        assert repr(model.net[0].weight.grad) == "<sharded gradient of shape (67, 5)>"
        assert opt.step().grad_norm > 0

    ranks(2, check)


CHANGES = [
    (lambda model, opt: model.float(), "'net.0.weight', .* moved or changed after sharding"),
    (lambda model, opt: model.float().double(), "moved or changed"),
    (lambda m, opt: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True), "moved"),
    (lambda m, opt: m.net.append(nn.Linear(3, 3).double()), "'net.5.weight', 'net.5.bias' moved"),
    (lambda model, opt: model.net.pop(4), "parameters were removed"),
    (lambda model, opt: model.requires_grad_(), "'net.2.bias' had requires_grad=False"),
    (lambda model, opt: opt.param_groups[0]["params"].pop(), "hold other parameters"),
    (lambda model, opt: opt.param_groups[0].update(lr=-1.0), "lr must be a finite number"),
    (lambda model, opt: opt.param_groups[0].update(lr=0.5), "ranks disagree on this step's"),
    (lambda model, opt: opt.param_groups[0].update(momentum=0.9), "SGD had momentum=0"),
    (lambda model, opt: [lr_scheduler.StepLR(opt, n) for n in (2, 3)], "two schedulers of one"),
]


def test_changes_after_sharding_on_one_rank(ranks):
    def check():
        mesh = hs.Mesh()
        for change, message in CHANGES:
            model = tm.built(tm.Mlp)
            model.net[2].bias.requires_grad_(False)
            opt = hs.torch.shard(model, sgd(model), mesh)
            model.to("cpu", torch.float64)  # Moves nothing.
            kept = change(model, opt) if mesh.rank == 1 else None
            with tm.refused(message):
                tm.sharded_step(model, opt, 0)
            del kept

    ranks(2, check)


def test_a_moved_model_is_not_saved(ranks, tmp_path):
    def check():
        model, opt = tm.sharded()
        model.float()
        for call in (lambda: hs.save(tmp_path / "saved", opt), opt.digest):
            with tm.refused("moved or changed after sharding"):
                call()

    ranks(2, check)


def test_a_refused_step_is_dropped_on_all_ranks(ranks):
    def check():
        model, opt = tm.sharded()
        for mistake, message in (
            (lambda: model.zero_grad(), "cleared or replaced between backward.. and step"),
            (lambda: (model.zero_grad(), model(0, 0).backward()), "cleared or replaced"),
        ):
            with tm.refused(message):
                model(5, 0).backward()
                if opt.mesh.rank == 0:
                    mistake()
                opt.step()
        with tm.refused("the gradient of 'net.0.weight' is sparse"):
            if opt.mesh.rank == 1:
                rows = nn.functional.embedding(torch.tensor([1]), model.net[0].weight, sparse=True)
                rows.sum().backward()
            opt.step()

        reference = tm.built(tm.Mlp)
        tm.serial_step(reference, tm.adamw(reference), 0)
        tm.sharded_step(model, opt, 0)
        tm.assert_close(model, reference)

    ranks(2, check)


def test_misuse_of_the_optimizer(ranks):
    def check():
        model, opt = tm.sharded()
        for call, message in (
            (opt.state_dict, "Save with hpcshard.Run or hpcshard.save"),
            (lambda: copy.deepcopy(opt), "cannot be copied or pickled"),
            (lambda: opt.add_param_group({"params": [torch.ones(1)]}), "parameters are fixed"),
            (lambda: opt.load_state_dict(sgd(model).state_dict()), "another kind of optimizer"),
            (lambda: opt.backward(torch.ones(2)), "a tensor of one element"),
            (lambda: opt.backward(model(0, 0), weight=-1), "weight must be a finite number"),
        ):
            with tm.refused(message):
                call()
        for call, message in (
            (opt.step, "after the `with opt.microbatch..` block"),
            (lambda: opt.backward(model(0, 0), weight=2), "give the weight there"),
            (lambda: opt.microbatch().__enter__(), "cannot be nested"),
        ):
            with tm.refused(message), opt.microbatch():
                call()

        other, other_opt = tm.sharded(mesh=opt.mesh)
        with tm.refused("two sharded optimizers"):
            (model(0, 0) + other(0, 0)).backward()
        for interrupted in (opt, other_opt):
            with tm.refused("an earlier backward pass ended in an exception"):
                interrupted.step()

    ranks(1, check)


def test_torch_is_optional():
    script = (
        "import sys; sys.modules['torch'] = None; import hpcshard; hpcshard.Run, hpcshard.torch"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[torch]'" in result.stderr
