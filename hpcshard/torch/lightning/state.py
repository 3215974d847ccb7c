"""What a run saves of a Trainer, beside the weights, the optimizer and torch's schedulers.

Lightning's own restart skips hooks and schedulers' steps, so a resume does not use it.
"""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from hpcshard.torch.adapting import dump_generators, restore_generators
from hpcshard.torch.lightning.effects import metrics_of


def dump_trainer(trainer: Any) -> dict[str, Any]:
    """The state of the callbacks, the data module and the script's checkpoint hooks."""
    module, weights = trainer.lightning_module, trainer.lightning_module.state_dict()
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": dict(weights),
        "callbacks": {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
    }
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    edited = checkpoint["state_dict"].items()  # By weight averaging, say.
    checkpoint["state_dict"] = {k: value for k, value in edited if value is not weights.get(k)}
    return {
        "checkpoint": checkpoint,
        "datamodule": trainer.datamodule and trainer.datamodule.state_dict(),
        "schedulers": [scheduler.state_dict() for scheduler in _other_schedulers(trainer)],
        "should_stop": trainer.should_stop and not _is_out_of_time(trainer),
    }


def restore_trainer(trainer: Any, saved: dict[str, Any], unplaced: list[ModelCheckpoint]) -> None:
    """`unplaced` were given no folder. A logger would give them a new one at each launch."""
    module, checkpoint = trainer.lightning_module, dict(saved["checkpoint"])
    checkpoint["state_dict"] = module.state_dict() | checkpoint["state_dict"]
    module.on_load_checkpoint(checkpoint)
    if saved["datamodule"] and trainer.datamodule:
        trainer.datamodule.load_state_dict(saved["datamodule"])
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
        if state := checkpoint["callbacks"].get(callback.state_key):
            if callback in unplaced:
                callback.dirpath = state["dirpath"]
            callback.load_state_dict(state)
    for scheduler, state in zip(_other_schedulers(trainer), saved["schedulers"], strict=False):
        scheduler.load_state_dict(state)
    trainer.should_stop = saved["should_stop"] or _is_out_of_time(trainer)


def dump_progress(trainer: Any, loader: Any) -> dict[str, Any]:
    """Where the loops stand, and what they have gathered."""
    metrics = metrics_of(trainer.lightning_module).items()
    return {
        "loops": trainer.fit_loop.state_dict(),
        "generators": dump_generators(loader),
        "logged": dict(trainer.callback_metrics),
        "metrics": {name: one.metric_state for name, one in metrics if isinstance(one, Metric)},
    }


def restore_progress(trainer: Any, saved: dict[str, Any], loader: Any) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit.load_state_dict(saved["loops"])
    for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization):
        loop.on_iteration_done()  # Or it would restart in its own way.
    restore_generators(saved["generators"], loader)
    trainer.callback_metrics.update(saved["logged"])
    for name, metric in metrics_of(trainer.lightning_module).items():
        for key, value in saved["metrics"].get(name, {}).items():
            setattr(metric, key, value)


def _other_schedulers(trainer: Any) -> list[Any]:
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return [scheduler for scheduler in schedulers if not isinstance(scheduler, LRScheduler)]


def _is_out_of_time(trainer: Any) -> bool:
    left = (one.time_remaining() for one in trainer.callbacks if isinstance(one, Timer))
    return any(seconds is not None and seconds <= 0 for seconds in left)
