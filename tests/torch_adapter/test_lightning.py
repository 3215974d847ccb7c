"""The Lightning Strategy, against the same scripts with Lightning's own serial strategy."""

import io
import json
import logging
import os
import runpy
import signal
import warnings
from collections import defaultdict
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import lightning
import pytest
import safetensors.torch
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hpcshard as hs
from hpcshard.cli.main import main
from hpcshard.torch.lightning import Strategy
from support import launcher

schedulers = torch.optim.lr_scheduler
EXAMPLE = str(launcher.EXAMPLES / "lightning_convnet.py")


class Net(lightning.LightningModule):
    """It logs in all the usual ways."""

    def __init__(self, schedule="plateau", noise=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(noise), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = {"auroc": torchmetrics.AUROC, "f1": torchmetrics.F1Score}
        self.scores = torchmetrics.MetricCollection(
            {name: kind("multiclass", num_classes=3) for name, kind in scores.items()}
        )
        self.labels, self.seen = [], defaultdict(list)

    def forward(self, batch):
        return self.layers(batch[0])

    def on_before_batch_transfer(self, batch, _):
        x, y = batch
        return x + self.hparams.noise * torch.randn_like(x) if self.hparams.noise else x, y

    def training_step(self, batch, batch_idx):
        logits, y = self(batch), batch[1]
        loss = nn.functional.cross_entropy(logits, y)
        self.log("train_loss", loss, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=torch.max)
        self.log("batch_accuracy", self.accuracy(logits, y))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.labels.append(y)
        return None if batch_idx == 5 else loss

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch), batch[1])
        self.log("val_loss", loss, on_step=True, on_epoch=True)
        self.scores.update(self(batch), batch[1])
        self.log_dict(self.scores)
        self.seen["val"].append(batch_idx * batch[1].sum())

    def on_validation_epoch_end(self):
        self.log("label_sum", torch.stack(self.seen.pop("val")).cumsum(0).sum().float())

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", nn.functional.cross_entropy(self(batch), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)
        if self.hparams.schedule == "step":
            steps = self.trainer.estimated_stepping_batches
            config = {
                "scheduler": schedulers.CosineAnnealingLR(optimizer, steps),
                "interval": "step",
            }
        elif self.hparams.schedule == "epoch":
            config = {"scheduler": schedulers.ExponentialLR(optimizer, 0.5)}
        else:
            plateau = schedulers.ReduceLROnPlateau(optimizer, "min", 0.7, 0, threshold=0.2)
            config = {"scheduler": plateau, "monitor": "train_loss_epoch"}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Rows(CSVLogger):
    """Keeps what reaches a logger on this rank."""

    def __init__(self, folder):
        super().__init__(folder)
        self.rows = []

    @lightning.pytorch.utilities.rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})
        super().log_metrics(metrics, step)


class Decay(lightning.Callback):
    """An epoch's hook that must not take effect twice."""

    def on_train_epoch_start(self, trainer, module):
        with torch.no_grad():
            module.layers[0].weight.mul_(1 - 0.1 * torch.rand(()))


class Signal(lightning.Callback):
    """Signals the last rank during the given step. With no number, all ranks crash after it."""

    def __init__(self, step, number):
        self.step, self.number = step, number

    def on_before_optimizer_step(self, trainer, *_):
        mesh = trainer.strategy.mesh
        if self.number and trainer.global_step + 1 == self.step and mesh.rank == mesh.size - 1:
            os.kill(os.getpid(), self.number)

    def on_train_batch_end(self, trainer, *_):
        if not self.number and trainer.global_step == self.step:
            raise SystemExit(1)


def data(count, seed=0):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] * x[:, 2] > 0))


def trainer_in(folder, sharding, **options):
    """`sharding` has the Strategy's options, or is None for Lightning's own."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    lightning.seed_everything(3, verbose=False)
    if sharding is None:  # Lightning would find this job's other ranks.
        options["plugins"] = [LightningEnvironment(), *options.get("plugins", ())]
    else:
        options["strategy"] = Strategy(**{"dir": folder / "run", "progress": False} | sharding)
    usual = {"max_epochs": 3, "accumulate_grad_batches": 4, "log_every_n_steps": 1}
    usual |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": Rows(folder)}
    return lightning.Trainer(default_root_dir=folder, **usual | options)


def script(folder, sharding, net=(), loader=(), more=(), ckpt_path=None, **options):
    """An epoch has 9 batches, the last of them short, and so steps of 4, 4 and 1."""
    best = callbacks.ModelCheckpoint(monitor="val_loss")
    stopping = callbacks.EarlyStopping(
        "val_loss", min_delta=10, patience=options.pop("patience", 9)
    )
    usual = [best, stopping, callbacks.LearningRateMonitor("step")]
    trainer = trainer_in(folder, sharding, callbacks=[*usual, *more], **options)
    model, loader = Net(**dict(net)), dict(loader)
    if loader.get("generator"):
        loader["generator"] = torch.Generator().manual_seed(1)
    training = DataLoader(data(34), 4, shuffle=True, **loader)
    trainer.fit(model, training, DataLoader(data(13, 1), 3), ckpt_path=ckpt_path)
    results = {
        "weights": {name: value.clone() for name, value in model.state_dict().items()},
        "steps": trainer.global_step,
        "logged": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "labels": [labels.tolist() for labels in model.labels],
    }
    if best.best_model_path:
        loaders = [DataLoader(data(10, 2), 3), DataLoader(data(2, 3), 3)]
        results["test"] = trainer.test(model, loaders, ckpt_path="best", verbose=False)
        results["best"] = Net.load_from_checkpoint(best.best_model_path).state_dict()
        results["predictions"] = trainer.predict(model, DataLoader(data(10, 4), 3))
    return results | {"rows": trainer.logger.rows}


def assert_same(found, expected, tolerance=0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def without(results, *names):
    return {name: value for name, value in results.items() if name not in names}


CASES = {
    "plateau": lambda: {"gradient_clip_val": 0.3, "max_epochs": 9, "patience": 3},
    "steps": lambda: {
        "net": {"schedule": "step"},
        "loader": {"generator": True, "drop_last": True},
        "max_steps": 5,
        "val_check_interval": 4,
        "max_time": "01:00:00:00",
        "more": [callbacks.ModelCheckpoint(every_n_train_steps=2), callbacks.WeightAveraging()],
    },
    "epochs": lambda: {
        "net": {"schedule": "epoch"},
        "loader": {"num_workers": 1},
        "limit_train_batches": 7,
        "limit_val_batches": 4,
        "reload_dataloaders_every_n_epochs": 1,
        "more": [callbacks.GradientAccumulationScheduler({0: 2, 1: 5})],
        "accumulate_grad_batches": 1,
    },
    "bf16-mixed": lambda: {"precision": "bf16-mixed", "max_epochs": 1},
    "bf16-true": lambda: {"precision": "bf16-true", "max_epochs": 1},
    "16-mixed": lambda: {"plugins": [MixedPrecision("16-mixed", "cpu")], "max_epochs": 1},
}


def case(folder, sharding, name):
    return script(folder, sharding, **CASES[name]())


@pytest.mark.parametrize("name", CASES)
def test_a_script_gives_its_serial_results_on_every_rank(ranks, tmp_path, name):
    (serial,) = ranks(1, case, tmp_path / "serial", None, name)
    first, *others = ranks(2 if "16" in name else 3, case, tmp_path / "sharded", {}, name)
    if "16" in name:  # A prediction that flips would move a score by far more than rounding.
        kept = ("weights", "steps", "labels", "test", "predictions")
        assert_same({key: first[key] for key in kept}, {key: serial[key] for key in kept}, 2e-2)
    else:
        assert_same(first, serial, 1e-5)
    for other in others:
        assert_same(without(other, "rows"), without(first, "rows"))
        assert other["rows"] == []
    if name == "plateau":
        assert serial["steps"] == 12 and serial["logged"]["lr-SGD"] < 0.5


def noisy(folder, sharding, stop=None, **options):
    """Returns the exit status, if it stops on a signal."""
    more = [Decay(), callbacks.WeightAveraging(), *([Signal(*stop)] if stop else [])]
    try:
        return script(folder, sharding, {"noise": 0.2}, {"generator": True}, more, **options)
    except SystemExit as stopped:
        return stopped.code


def test_signals_and_resizes_change_no_bit(ranks, tmp_path):
    sharding = {"presum": 2, "overlap": True}  # The example's test resizes without them.
    options = {"max_epochs": 9, "patience": 2, "gradient_clip_val": 0.3}

    def launch(folder, stop=None):
        return noisy(folder, sharding, stop, **options)

    (whole,) = ranks(1, launch, tmp_path / "whole")
    assert ranks(2, launch, tmp_path, (2, signal.SIGUSR1)) == [75] * 2  # Inside an epoch.
    assert ranks(2, launch, tmp_path, (4, None)) == [1] * 2  # The epoch's end was saved.
    assert ranks(3, launch, tmp_path, (6, signal.SIGTERM)) == [75] * 3  # At the end of one.
    (resumed,) = ranks(1, launch, tmp_path)
    assert_same(without(resumed, "rows", "labels"), without(whole, "rows", "labels"))
    lines = [metrics_in(folder / "run") for folder in (tmp_path, tmp_path / "whole")]
    assert [line["ranks"] for line in lines[0]] == [2] * 3 + [3] * 3 + [1] * 3
    for name in ("loss", "train_loss_epoch", "worst", "accuracy", "val_loss", "auroc"):
        found, expected = ([line.get(name) for line in some] for some in lines)
        assert found == expected and found[2] is not None, name

    again = ranks(2, launch, tmp_path)[0]  # It has stopped early, and stays stopped.
    assert again["labels"] == []
    assert_same(without(again, "rows", "labels"), without(whole, "rows", "labels"))


def metrics_in(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def example(folder, steps, dropout):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    strategy = Strategy(folder, progress=False) if folder else "auto"
    trainer = runpy.run_path(EXAMPLE)["train"](strategy, steps, dropout)
    return folder and trainer.optimizers[0].digest(), trainer.lightning_module.state_dict()


def test_the_example_matches_its_serial_run_and_keeps_its_digest(ranks, tmp_path):
    _, serial = ranks(1, example, None, 13, 0.0)[0]
    assert_same(ranks(2, example, tmp_path / "plain", 13, 0.0)[0][1], serial, 1e-5)

    digest, weights = ranks(1, example, tmp_path / "whole", 13, 0.3)[0]
    assert not torch.allclose(weights["layers.6.weight"], serial["layers.6.weight"], atol=1e-4)
    for count, steps in ((2, 4), (3, 11), (1, 13)):  # An epoch has 11.
        found, found_weights = ranks(count, example, tmp_path / "run", steps, 0.3)[0]
    assert found == digest
    assert_same(found_weights, weights)

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "net.safetensors")]) == 0
    assert_same(safetensors.torch.load_file(tmp_path / "net.safetensors"), dict(weights))
    assert main(["report", str(tmp_path / "run")]) == 0


def test_lightnings_own_checkpoints_go_on_with_and_without_the_strategy(ranks, tmp_path):
    def go_on(folder, sharding, source, epochs):
        last = callbacks.ModelCheckpoint(folder, "end", enable_version_counter=False)
        trainer = trainer_in(folder, sharding, max_epochs=epochs, callbacks=[last])
        trainer.fit(Net("epoch"), DataLoader(data(34), 4), ckpt_path=source and source / "end.ckpt")
        return trainer.global_step, trainer.lightning_module.state_dict()

    (whole,) = ranks(1, go_on, tmp_path / "whole", None, None, 4)
    ranks(1, go_on, tmp_path / "a", None, None, 1)
    ranks(2, go_on, tmp_path / "b", {}, tmp_path / "a", 2)
    ranks(3, go_on, tmp_path / "b", {}, tmp_path / "a", 3)  # The run is further, so it counts.
    assert [line["ranks"] for line in metrics_in(tmp_path / "b/run")] == [2] * 3 + [3] * 3
    assert_same(ranks(1, go_on, tmp_path / "c", None, tmp_path / "b", 4)[0], whole, 1e-5)


def unusual_scripts(folder, sharding):
    class Counting(Net):
        count = 0

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.count += len(batch[1])

    class Hooked(Net):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.labels.append(batch[1])

        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.should_stop = (self.current_epoch, batch_idx) == (1, 1)
            return -1 if batch_idx == 6 else None

    trainer_in(folder, sharding, fast_dev_run=2).fit(Net("epoch"), DataLoader(data(34), 4))
    results = []
    for kind in (Counting, Hooked):
        options = sharding and sharding | {"split_evaluation": kind is Hooked}
        trainer = trainer_in(folder, options, max_epochs=2, enable_checkpointing=False)
        model = kind("epoch")
        trainer.fit(model, DataLoader(data(34), 4), DataLoader(data(13, 1), 3))
        results.append((model.state_dict(), trainer.callback_metrics["val_loss"]))
        results.append((getattr(model, "count", 0), model.labels[-5:]))
    return results


def test_hooks_that_need_every_batch_or_cut_a_step_short_and_later_fits(ranks, tmp_path):
    (serial,) = ranks(1, unusual_scripts, tmp_path / "serial", None)
    for found in ranks(2, unusual_scripts, tmp_path, {"dir": None}):
        assert_same(found, serial, 1e-5)
    runs = sorted(path.parent.name for path in tmp_path.glob("*/metrics.jsonl"))
    assert runs == ["hpcshard", "hpcshard-2"]


class Meter:
    def __init__(self):
        self.total, self.values = 0, []


class Reader(lightning.Callback):
    """Reads a batch's results, and where the run stands then."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        weight, logged = module.layers[0].weight.sum().item(), trainer.callback_metrics
        self.seen.append([outputs, batch_idx, trainer.global_step, weight])
        self.seen.append(logged["train_loss_step"].item())
        if outputs:
            self.log("read", outputs["loss"], on_step=True, on_epoch=True)


class Mixup(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].lerp_(batch[0].flip(0), torch.rand(()))


class Annealed(Net):
    """Its hook reads no results, and so runs between the batches."""

    def __init__(self):
        super().__init__("epoch")
        self.scale, self._sizes, self.meter = 1.0, [], Meter()

    def training_step(self, batch, batch_idx):
        self._sizes.append(len(batch[1]))
        self.meter.values.append(batch_idx)
        loss = super().training_step(batch, batch_idx)
        return None if loss is None else {"loss": self.scale * loss, "labels": batch[1]}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.scale *= 0.9


def batch_hooks(folder, sharding):
    results = []
    for more in ([], [Mixup()]):
        reader = Reader()
        options = {"callbacks": [reader, *more], "max_epochs": 2, "enable_checkpointing": False}
        trainer = trainer_in(folder / str(len(more)), sharding, **options)
        trainer.fit(model := Annealed(), DataLoader(data(34), 4))
        results += [model.state_dict(), reader.seen, model._sizes, model.meter.values]
        results.append(dict(trainer.callback_metrics))
    return results


def test_a_batchs_hooks_read_its_data_outputs_and_logs(ranks, tmp_path):
    (serial,) = ranks(1, batch_hooks, tmp_path / "serial", None)
    for found in ranks(3, batch_hooks, tmp_path, {}):
        assert_same(found, serial, 1e-5)


def test_lightnings_own_callbacks_may_read_every_batch(ranks, tmp_path):
    def go():
        monitor = callbacks.ThroughputMonitor(lambda batch: len(batch[1]))
        trainer = trainer_in(tmp_path, {}, callbacks=monitor, max_epochs=1)
        trainer.fit(Net("epoch"), DataLoader(data(32), 4), DataLoader(data(6, 1), 3))
        names = ("train/samples", "validate/samples")
        return [max(row.get(name, 0) for row in trainer.logger.rows or [{}]) for name in names]

    assert ranks(2, go)[0] == [32, 6]


def test_a_stop_says_why_beside_lightnings_progress_bar(ranks, tmp_path):
    def go():
        options = {"enable_progress_bar": True, "callbacks": [Signal(1, signal.SIGUSR1)]}
        with redirect_stderr(said := io.StringIO()), pytest.raises(SystemExit):
            trainer_in(tmp_path, {}, **options).fit(Net("epoch"), DataLoader(data(34), 4))
        return said.getvalue()

    assert "saved step 1 and stopped: SIGUSR1" in ranks(1, go)[0]


def test_a_resume_warns_of_a_list_that_it_has_lost(ranks, tmp_path):
    def go(steps):
        with mock.patch("hpcshard.comm.consensus.Group.warn") as warn:
            trainer_in(tmp_path, {}, max_steps=steps).fit(Net("epoch"), DataLoader(data(34), 4))
        return str(warn.call_args_list)

    assert "self.labels" not in ranks(1, go, 1)[0]
    assert "self.labels had 4 items" in ranks(1, go, 2)[0]


def test_a_term_signal_in_an_evaluation_is_no_success(ranks, tmp_path):
    class Signalled(Net):
        def on_test_start(self):
            os.kill(os.getpid(), signal.SIGTERM)

    def evaluate():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Or it would also stop the next test's run.
        with pytest.raises(SystemExit) as caught:
            trainer_in(tmp_path, {}).test(Signalled(), DataLoader(data(9), 3))
        return caught.value.code

    assert ranks(2, evaluate) == [75, 75]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data(8))


def refusals(folder):
    """By the words that the error must have."""

    def counts(self, batch, batch_idx):
        self.count = batch_idx + 0.5
        return self(batch).sum()

    def computes(self, batch, batch_idx):
        self.accuracy.compute()

    def meters(self, batch, batch_idx):
        self.meter.total += 1
        return self(batch).sum()

    def start(self):
        self.meter, self._count = Meter(), 0

    def backward_counts(self):
        self._count += 1

    def reads_and_decays(self, outputs, *_):
        self.layers[0].weight.data.mul_(1 - outputs["loss"])

    batches = DataLoader(data(34), 4)

    def fit(*, sharding=(), loader=batches, validation=batches, hooks=(), **options):
        trainer = trainer_in(place, dict(sharding), **{"max_epochs": 1} | options)
        model = type("Changed", (Net,), dict(hooks))("epoch")
        trainer.fit(model, loader, validation)

    cases = {
        "the option stage": lambda: fit(sharding={"stage": 1}),
        "devices=2": lambda: fit(devices=2),
        "sync_batchnorm": lambda: fit(sync_batchnorm=True),
        "gradient_clip_algorithm": lambda: fit(
            gradient_clip_val=1, gradient_clip_algorithm="value"
        ),
        "automatic_optimization": lambda: fit(
            hooks={"automatic_optimization": False}, accumulate_grad_batches=1
        ),
        "own backward": lambda: fit(hooks={"backward": lambda self, loss: loss.backward()}),
        "dataloader_iter": lambda: fit(hooks={"test_step": lambda self, dataloader_iter: None}),
        "StochasticWeightAveraging": lambda: fit(
            callbacks=callbacks.StochasticWeightAveraging(0.1)
        ),
        "save_on_exception": lambda: fit(
            callbacks=callbacks.ModelCheckpoint(save_on_exception=True)
        ),
        "val_check_interval of 3": lambda: fit(val_check_interval=3),
        "val_check_interval in time": lambda: fit(val_check_interval="00:00:01:00"),
        "has no length": lambda: fit(loader=DataLoader(Stream())),
        "several training loaders": lambda: fit(loader=[batches, batches]),
        "CombinedLoader": lambda: fit(validation=CombinedLoader([batches, batches])),
        "training_step changes self.count": lambda: fit(hooks={"training_step": counts}),
        "split_evaluation=False": lambda: fit(hooks={"validation_step": counts}),
        "self.accuracy.compute()": lambda: fit(hooks={"training_step": computes}),
        "changes self.meter.total": lambda: fit(
            hooks={"on_fit_start": start, "training_step": meters}
        ),
        "changes self._count": lambda: fit(
            hooks={"on_fit_start": start, "on_after_backward": backward_counts}
        ),
        "is a PosixPath": lambda: fit(
            hooks={"on_save_checkpoint": lambda self, saved: saved.update(place=folder)},
            callbacks=Signal(2, None),  # Before any save.
        ),
        "too late to change": lambda: fit(hooks={"on_train_batch_end": reads_and_decays}),
        "reads the data": lambda: fit(
            hooks={"on_train_batch_start": lambda s, b, i: len(locals()["b"])}
        ),
        "reads the outputs": lambda: fit(
            hooks={"on_train_batch_end": lambda s, out, *_: float(locals()["out"]["loss"])}
        ),
        "log_dir's, came inside a step": lambda: fit(
            hooks={"on_train_batch_end": lambda self, *_: self.trainer.log_dir}
        ),
        "9 batches and accumulate_grad_batches=4, not": lambda: [
            fit(max_steps=1),
            fit(accumulate_grad_batches=2),
        ],
    }
    errors = {}
    for number, (words, run) in enumerate(cases.items()):
        place = Path(folder, str(number))
        with pytest.raises(hs.HpcshardError) as caught:
            run()
        errors[words] = str(caught.value)
    return errors


def test_what_cannot_work_is_refused_by_name_on_every_rank(ranks, tmp_path):
    for errors in ranks(2, refusals, tmp_path):
        assert {words: error for words, error in errors.items() if words not in error} == {}
