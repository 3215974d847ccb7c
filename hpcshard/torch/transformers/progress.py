"""Where a Hugging Face Trainer stands, as a run's checkpoints hold it."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from hpcshard.comm.mesh import comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.torch.adapting import dump_generators, restore_generators

_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
"""The rest of a TrainerState follows the script's arguments."""
_DECIDE_ORDER = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last"),
    *("train_sampling_strategy", "seed", "data_seed"),
)


class Progress(TrainerCallback):
    """A Trainer's place in its data, its state, its stateful callbacks and the random generators.

    A resume begins its epoch again, with the callbacks and generators as they were then, so that
    the epoch gets the same order. `catch_up` then brings them to the saved step.
    """

    def __init__(self, trainer: Trainer, loader: Any, batches: int | None) -> None:
        self._trainer, self._loader = trainer, loader
        self.settings = {name: getattr(trainer.args, name) for name in _DECIDE_ORDER}
        self.settings["the number of batches in an epoch"] = batches
        self.epoch = self.position = 0
        """The latter counts the epoch's batches that steps have used."""
        self.stopped_of: int | None = None
        """The steps that were planned, if a callback has ended the training before them."""
        self.has_resumed = False
        self._unlogged: tuple[int, float, float] | None = (0, 0.0, 0.0)
        """The last log's step, and the loss and operations since, until the Trainer counts them."""
        self._at_epoch_begin: dict[str, Any] | None = None
        self._ahead: dict[str, Any] | None = None
        """The snapshot of the saved step, until the resume has reached it."""
        self._first_args = {name: _state_of(one)["args"] for name, one in self._callbacks().items()}

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._at_epoch_begin is None:
            self._at_epoch_begin = self._snapshot()
        else:
            self._restore(self._at_epoch_begin)
        if self.position == 0:
            self._ahead = None

    def end_epoch(self) -> None:
        self.epoch, self.position, self._at_epoch_begin = self.epoch + 1, 0, self._snapshot()

    def catch_up(self) -> None:
        if self._ahead:
            self._restore(self._ahead)
        self._ahead = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """The next log covers the steps since the last, but `train_loss` only this launch's."""
        assert self._unlogged
        trainer, unlogged, self._unlogged = self._trainer, self._unlogged, None
        trainer._globalstep_last_logged, loss, trainer.current_flos = unlogged
        trainer._tr_loss += loss
        trainer._total_loss_scalar -= loss

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's, since the logs hold each rank's own timings. Collective."""
        world = comms_of(self._trainer.mesh).world
        return world.broadcast(self._state() if world.rank == 0 else None)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state, folder = self._trainer.state, self._trainer.args.output_dir
        for name, value in self.settings.items():
            if (then := saved["settings"][name]) != value:
                raise HpcshardError(
                    f"{name} is {value}, but the run in {folder} has {then}, so it would go on "
                    "with other samples. Keep that, or give a new output_dir"
                )
        self._unlogged, self._at_epoch_begin = saved["unlogged"], saved["at_epoch_begin"]
        self.has_resumed = True
        self.epoch, self.position, self.stopped_of = saved["place"]
        vars(state).update(json.loads(saved["state"]))
        if state.best_model_checkpoint:  # The folder may have moved.
            state.best_model_checkpoint = str(Path(folder, Path(state.best_model_checkpoint).name))
        self._restore(saved["now"])
        self._ahead = saved["now"]

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {name: getattr(trainer.state, name) for name in _STATE}
        return {
            "settings": self.settings,
            "place": (self.epoch, self.position, self.stopped_of),
            # As bytes, since the history of a long run would not fit into a checkpoint's index.
            "state": json.dumps(state, default=_plain).encode(),
            "unlogged": self._unlogged
            or (trainer._globalstep_last_logged, trainer._tr_loss.item(), trainer.current_flos),
            "at_epoch_begin": self._at_epoch_begin,
            "now": self._ahead or self._snapshot(),
        }

    def _snapshot(self) -> dict[str, Any]:
        callbacks = {name: _state_of(one) for name, one in self._callbacks().items()}
        for name, state in callbacks.items():
            # An argument that the run never changed is not saved, so that a new one takes effect.
            first = self._first_args.get(name, {})
            changed = {k: v for k, v in state["args"].items() if repr(v) != repr(first.get(k))}
            callbacks[name] = changed | state["attributes"]
        return {"callbacks": callbacks, "generators": dump_generators(self._loader)}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        for name, callback in self._callbacks().items():
            for attribute, value in snapshot["callbacks"].get(name, {}).items():
                setattr(callback, attribute, copy.deepcopy(value))
        restore_generators(snapshot["generators"], self._loader)

    def _callbacks(self) -> dict[str, Any]:
        """The stateful ones, by their class and their number among those of that class."""
        found: dict[str, list[Any]] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                found.setdefault(type(callback).__name__, []).append(callback)
        return {f"{kind} {n}": one for kind, some in found.items() for n, one in enumerate(some)}


def _state_of(callback: Any) -> dict[str, Any]:
    return {"args": {}, "attributes": {}} | copy.deepcopy(dict(callback.state()))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
