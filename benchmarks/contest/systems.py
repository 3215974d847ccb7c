"""How each system trains. All take the mean gradient, and keep float32 masters and moments.

A system gets a float32 model, the dtype to compute in, AdamW's arguments, the number of
microbatches in a step, and its own settings. It returns the function that takes a step.
That may have `state_bytes`, which lists the sizes of the optimizer's state on this rank.
"""

import contextlib
import functools
import os
import weakref

import torch
from harness import join_gloo
from torch import distributed


def passes_alone(model, dtype, adamw, count):
    """The floor: no messages and no update, and each gradient is dropped as soon as it exists."""
    for parameter in model.to(dtype).parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    def step(microbatches):
        for x in microbatches:
            model(x).backward()

    return step


def recipe(model, optimizer, adamw):
    """Each torch optimizer's class, parameters and arguments."""
    rest = list(model.parameters())
    if optimizer == "rmsprop":
        return [(torch.optim.RMSprop, rest, adamw)]
    if optimizer == "adamw":
        return [(torch.optim.AdamW, rest, adamw | {"fused": True})]
    matrices = dict.fromkeys(p for p in model.blocks.parameters() if p.ndim == 2)
    return [
        (torch.optim.Muon, list(matrices), {"lr": adamw["lr"], "adjust_lr_fn": "match_rms_adamw"}),
        (torch.optim.AdamW, [p for p in rest if p not in matrices], adamw | {"fused": True}),
    ]


def _state_bytes(optimizers):
    """Of each parameter that has state here."""
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    # A subclass only stands in for the slices of a fused rule.
    held = (state for state in states if all(type(v) is torch.Tensor for v in state.values()))
    return [sum(value.nbytes for value in state.values()) for state in held]


def hpcshard(model, dtype, adamw, count, optimizer="adamw", presum=None, **options):
    from hpcshard import Mesh
    from hpcshard.torch import shard

    if presum:
        options["mesh"] = Mesh(presum=presum)
    opts = [kind(some, **given) for kind, some, given in recipe(model.to(dtype), optimizer, adamw)]
    opt = shard(model, opts if len(opts) > 1 else opts[0], **options)

    def step(microbatches):
        for x in microbatches:
            model(x).backward()
        opt.step()
        opt.zero_grad()

    slices = opt._engine._slots._shards.values()  # The fused rules' state is no torch tensor.
    step.state_bytes = lambda: _state_bytes(opts) + [values.nbytes for values in slices]
    return step


def ddp(model, dtype, adamw, count, optimizer="adamw", **options):
    opts = [kind(some, **given) for kind, some, given in recipe(model, optimizer, adamw)]
    return _replicated(model, opts, dtype, **options)


def zero(model, dtype, adamw, count, optimizer="adamw", parameters_as_bucket_view=False, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    join_gloo()
    view = {"parameters_as_bucket_view": parameters_as_bucket_view}
    opts = [
        ZeroRedundancyOptimizer(some, kind, **view, **given)
        for kind, some, given in recipe(model, optimizer, adamw)
    ]
    return _replicated(model, opts, dtype, **options)


def _replicated(model, opts, dtype, set_to_none=True, compress=False, **options):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    join_gloo()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, **options)
    if compress:
        wrapped.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))

    def step(microbatches):
        # One block for the step, so that autocast converts each weight once.
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            for x in microbatches:
                with contextlib.nullcontext() if x is microbatches[-1] else wrapped.no_sync():
                    (wrapped(x) / len(microbatches)).backward()
        for opt in opts:
            opt.step()
            opt.zero_grad(set_to_none)

    step.state_bytes = lambda: _state_bytes(getattr(opt, "optim", opt) for opt in opts)
    return step


def fsdp2(
    model, dtype, adamw, count, blocks_per_group=1, sync_every_microbatch=True, nodes=0, **options
):
    """With `nodes`, hybrid sharding: within each node, and one all-reduce a step between them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    join_gloo()
    ranks = distributed.get_world_size()
    axes = {"replicate": nodes, "shard": ranks // nodes} if nodes else {"shard": ranks}
    options["mesh"] = init_device_mesh("cpu", (*axes.values(),), mesh_dim_names=(*axes,))
    options["mp_policy"] = MixedPrecisionPolicy(param_dtype=dtype)
    blocks = list(model.blocks)
    for first in range(0, len(blocks), blocks_per_group) if blocks_per_group else ():
        fully_shard(blocks[first : first + blocks_per_group], **options)
    fully_shard(model, **options)
    # DTensor's first dispatch of a fused update takes time quadratic in the tensors of a group.
    tensors, size = list(model.parameters()), 100
    groups = [{"params": tensors[i : i + size]} for i in range(0, len(tensors), size)]
    opt = torch.optim.AdamW(groups, fused=True, **adamw)

    def step(microbatches):
        for x in microbatches:
            is_last = x is microbatches[-1]
            model.set_reshard_after_backward(is_last)  # So that weights are gathered once a step.
            model.set_requires_gradient_sync(sync_every_microbatch or is_last)
            model.set_requires_all_reduce(is_last)
            (model(x) / len(microbatches)).backward()
        opt.step()
        opt.zero_grad()

    return step


def deepspeed(model, dtype, adamw, count, cpu_adam=False, **zero_options):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    join_gloo()
    adam = DeepSpeedCPUAdam if cpu_adam else functools.partial(torch.optim.AdamW, fused=True)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": count,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": 2, **zero_options},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adam(model.parameters(), **adamw), config=config
    )

    def step(microbatches):
        for x in microbatches:
            engine.backward(engine(x))
            engine.step()

    weakref.finalize(step, engine.destroy)  # Its hooks would keep the model alive.
    return step
