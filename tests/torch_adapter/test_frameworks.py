"""A framework that divides the loss for accumulation is refused by a plain sharded optimizer."""

import os
import threading
import warnings
from unittest import mock

import torch
from torch import nn

import hpcshard as hs
from support import torch_models as tm


def alone(function):
    """Or accelerate would wait for the shared job's other ranks, and keep its state for good."""
    from accelerate.state import AcceleratorState, GradientState

    sizes = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
    try:
        with mock.patch.dict(os.environ, dict.fromkeys(sizes, "1")):
            return function()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def linear():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))


class InAnotherThread(torch.autograd.Function):
    """Runs the pass that reaches the weights in a thread of its own, as CUDA does."""

    @staticmethod
    def forward(context, leaf, losses):
        context.losses = losses
        return leaf.clone()

    @staticmethod
    def backward(context, gradient):
        errors = []

        def run():
            try:
                context.losses[0].backward()
            except hs.HpcshardError as error:
                errors.append(error)

        (thread := threading.Thread(target=run)).start()
        thread.join()
        if errors:
            raise errors[0]
        return gradient, None


def test_accelerate(ranks):
    def check():
        from accelerate import Accelerator

        model, opt = linear()
        before, x = model.bias.item(), torch.ones(2)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        with tm.refused(r"With accelerate, leave the optimizer out of prepare"):
            accelerator.prepare(opt)
        leaf = torch.ones((), requires_grad=True)
        for loss in (model(x).sum(), InAnotherThread.apply(leaf, [model(x).sum()])):
            with tm.refused(r"gradient_accumulation_steps=4.* call opt.backward\(loss\)"):
                accelerator.backward(loss)
        with opt.microbatch():
            for _ in range(4):
                accelerator.backward(model(x).sum())
        opt.step()
        accelerator.gradient_accumulation_steps = 1
        accelerator.backward(model(x).sum())
        opt.step()
        return before - model.bias.item()

    assert abs(ranks(1, alone, check)[0] - 0.2) < 1e-6


def test_lightning(ranks, tmp_path):
    def check():
        import lightning
        from lightning.pytorch.plugins.environments import LightningEnvironment

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.sharded = linear()

            def training_step(self, batch, number):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return self.sharded

        def fit(**options):
            quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
            plugins, module = [LightningEnvironment()], Module()
            before = module.net.bias.item()
            options |= {"max_steps": 1, "default_root_dir": tmp_path, "plugins": plugins}
            lightning.Trainer(accelerator="cpu", **quiet, **options).fit(module, torch.ones(4, 2))
            return before - module.net.bias.item()

        plain = {"enable_checkpointing": False}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for options in ({"accumulate_grad_batches": 4}, {"gradient_clip_val": 1.0}):
                with tm.refused("hpcshard.torch.lightning.Strategy"):
                    fit(**plain, **options)
            with tm.refused("hpcshard.torch.lightning.Strategy"):
                fit()
            return fit(**plain)

    assert abs(ranks(1, alone, check)[0] - 0.1) < 1e-6


def test_the_stock_trainer(ranks, tmp_path):
    def check():
        import transformers

        model = tm.tiny_gpt2()
        opt = hs.torch.shard(model, torch.optim.SGD(model.parameters(), 0.1))
        options = {"use_cpu": True, "gradient_accumulation_steps": 2, "disable_tqdm": True}
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 16
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=(opt, None))
        with tm.refused("use hpcshard.torch.transformers.Trainer"):
            trainer.train()

    ranks(1, alone, check)
