"""Refuses what a Lightning script may ask for and the Strategy cannot do."""

import inspect
from collections.abc import Sized
from typing import Any

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden

from hpcshard.core.errors import HpcshardError

_TUNE = "Tune without this strategy"
_SAVES = "A failing rank cannot save. Pass save_every or save_minutes to the Strategy"
_CALLBACKS = {
    callbacks.BaseFinetuning: "It adds parameter groups. Call fit once for each stage",
    callbacks.BatchSizeFinder: _TUNE,
    callbacks.LearningRateFinder: _TUNE,
    callbacks.ModelPruning: "It replaces parameters. Prune before or after fit",
    callbacks.OnExceptionCheckpoint: _SAVES,
    callbacks.StochasticWeightAveraging: "Use WeightAveraging",
}
_HOOKS = {
    "backward": "The Strategy runs the backward pass",
    "configure_gradient_clipping": "Set gradient_clip_val",
}
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def refusal(what: str, remedy: str) -> HpcshardError:
    return HpcshardError(f"hpcshard's Strategy cannot run with {what}. {remedy}")


def check_steps(trainer: Trainer) -> None:
    for name in _STEPS:
        parameters = inspect.signature(getattr(trainer.lightning_module, name)).parameters
        if "dataloader_iter" in parameters:
            raise refusal(f"{name}(dataloader_iter)", "Take one batch")


def check_fit(trainer: Any) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise refusal("automatic_optimization=False", "Write the loop with hpcshard.torch.shard")
    for name, remedy in _HOOKS.items():
        if is_overridden(name, module):
            raise refusal(f"the module's own {name}", remedy)
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise refusal('gradient_clip_algorithm="value"', "Clip by the norm")
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise refusal("reload_dataloaders_every_n_epochs above 1", "A resume reloads, so use 1")
    for callback in trainer.callbacks:
        for kind, remedy in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise refusal(type(callback).__name__, remedy)
        if getattr(callback, "save_on_exception", False):
            raise refusal("save_on_exception=True", _SAVES)


def check_loader(loader: Any) -> None:
    if not has_length(loader):
        raise refusal(
            "a train_dataloader that has no length",
            "Give its data set a __len__, or write the loop with hpcshard.torch.Loader",
        )


def check_epoch(trainer: Trainer) -> None:
    """Ranks are at different microbatches in a step, so they cannot evaluate there."""
    if not trainer.enable_validation:
        return
    interval, batches = trainer.val_check_batch, trainer.num_training_batches
    accumulation = trainer.accumulate_grad_batches
    if interval is None:
        raise refusal("a val_check_interval in time", "Ranks' clocks differ. Count batches")
    if trainer.check_val_every_n_epoch is None:  # It counts over all epochs.
        fits = not interval % batches or not (interval % accumulation or batches % accumulation)
    else:
        fits = interval == batches or not interval % accumulation
    if not fits:
        raise refusal(
            f"a val_check_interval of {interval} batches, which ends inside a step",
            f"Use a multiple of accumulate_grad_batches={accumulation}, counted within each epoch",
        )


def has_length(loader: Any) -> bool:
    try:
        return isinstance(loader, Sized) and len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def own_hooks(trainer: Any, *names: str) -> list[str]:
    """Those of the hooks that the script defines, in its module or a callback."""
    return [
        f"{type(owner).__name__}.{name}"
        for owner in (trainer.lightning_module, *trainer.callbacks)
        for name in names
        if not str(getattr(getattr(owner, name), "__module__", "")).startswith(
            ("lightning.pytorch.", __package__)
        )
    ]
