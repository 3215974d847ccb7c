"""One call of `trainer.fit`, as a Run: it resumes, saves, logs and stops between steps."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback, Checkpoint, ModelCheckpoint, Timer

from hpcshard.checkpoint.api import load
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.core.values import fingerprint
from hpcshard.sharding.engine import engine_of
from hpcshard.sharding.state import Stateful
from hpcshard.torch.adapting import announce_stop, dump_generators, replaced, restore_generators
from hpcshard.torch.dealing import DealtLoader, dealt_batches
from hpcshard.torch.lightning import options, state
from hpcshard.torch.lightning.effects import Recorder
from hpcshard.torch.lightning.training import Training
from hpcshard.torch.optimizer import TorchOptimizer
from hpcshard.training.logger import announce
from hpcshard.training.run import Run, save_after_step

_RUNS_OWN = {"step", "loss", "grad_norm", "lr", "skipped", "loss_scale", "ranks", "seconds", "time"}


class Fit(Callback):
    """The Run's step ends when Lightning fetches the next step's first batch.

    So it includes the validation and the epoch's end that follow it, and a checkpoint has one place
    in Lightning's loops: before a fetch. Only the last may lie before an epoch's start instead.
    """

    def __init__(self, trainer: Any, opt: TorchOptimizer, unplaced: list[ModelCheckpoint]) -> None:
        self._trainer, self._opt, self._engine = trainer, opt, engine_of(opt)
        self._unplaced = unplaced
        self.training = Training(trainer, opt)
        self.seed: int = self._engine.comms.world.broadcast(torch.initial_seed())
        self.evaluations = 0
        self._resources = contextlib.ExitStack()
        self._steps: Iterator[int] = iter(())
        self._step: int | None = None
        self._epoch: dict[str, Any] | None = None
        """How the epoch that is under way began."""
        self._cut: dict[str, Any] | None = None
        """The progress of an epoch that max_steps has cut short, before its hooks ended it."""
        self._loaded: dict[str, Any] | None = None
        """A checkpoint's state, until the loops have reached its place."""
        self._loader: Any = None
        self._recorder: Recorder | None = None
        self._logged: dict[str, float] = {}
        self._announces = False
        """Whether to say what the run does not, since Lightning shows the progress."""

    def open(self, dir: Path, run_options: Mapping[str, Any]) -> None:
        trainer, engine, resources = self._trainer, self._engine, self._resources
        self.training.open(resources)
        resources.enter_context(replaced(trainer, callbacks=[self, *trainer.callbacks]))
        for callback in trainer.callbacks:
            if isinstance(callback, Checkpoint | Timer):  # Their decisions are collective.
                hook = self._between_steps(callback.on_train_batch_end)
                resources.enter_context(replaced(callback, on_train_batch_end=hook))
        engine.restore(replace(engine.counters, step=trainer.global_step))  # That of a ckpt_path.
        # Not run.track, which keeps every rank's state: a Timer's would tie a resume to the ranks.
        engine.stateful["lightning"] = Stateful(self._dump, self._note_loaded)
        resources.callback(engine.stateful.pop, "lightning")
        self._dir, has_bar = dir, trainer.progress_bar_callback is not None
        self._saves_epochs = not run_options.keys() & {"save_every", "save_minutes"}
        run_options = {"progress": not has_bar, **run_options}
        self._announces = has_bar and not run_options["progress"] and trainer.is_global_zero
        self._run = resources.enter_context(Run(dir, self._opt, **run_options))
        if (count := trainer.accumulate_grad_batches) < (ranks := self._opt.mesh.size):
            engine.comms.world.warn(
                f"accumulate_grad_batches={count} is a step's microbatches over all ranks, so "
                f"{ranks - count} of the {ranks} have no work. Raise it, and lower the batch size"
            )
        if self._loaded:
            resources.enter_context(replaced(trainer, num_sanity_val_steps=0))
            self._restore(self._loaded)
            if self._announces:
                announce(f"resuming {dir} at step {trainer.global_step}")
        elif engine.steps_taken != trainer.global_step:
            raise HpcshardError(f"{dir} is not the run of a Lightning script. Use another folder")

    def close(self, error: BaseException | None) -> None:
        if error is None and self._step is not None:
            self._log()
        if isinstance(error, PlannedExit) and self._announces:
            announce_stop(self._dir)
        kind, trace = (None, None) if error is None else (type(error), error.__traceback__)
        self._resources.__exit__(kind, error, trace)
        self._steps, self._step = iter(()), None

    def batches(self, loader: Any) -> Iterator[Any]:
        """An epoch, or the rest of the one that was saved."""
        trainer, self._loader = self._trainer, loader
        if not isinstance(trainer.train_dataloader, DealtLoader):
            raise options.refusal("several training loaders", "Join their data sets in one")
        options.check_epoch(trainer)
        loaded, recorder = self._finish_resume(), Recorder(trainer.lightning_module)
        start = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        accumulation, count = trainer.accumulate_grad_batches, trainer.num_training_batches
        shape = f"{count} batches and accumulate_grad_batches={accumulation}"
        if loaded and loaded["epoch"]["shape"] != shape:
            raise HpcshardError(
                f"the epoch that {self._dir} is in has {loaded['epoch']['shape']}, not {shape}, so "
                "samples would be repeated or missed. Restore the settings, or use another folder"
            )
        if start % accumulation:
            raise options.refusal("a ckpt_path that was saved inside a step", "Use another")
        if loaded:
            restore_generators(loaded["epoch"]["generators"], loader)
            recorder.resume(loaded["totals"])
            self._warn_of_lost_lists(loaded["lists"], recorder.list_lengths(extended=False))
        self._recorder, self._cut = recorder, None
        self._epoch = {
            "shape": shape,
            "generators": dump_generators(loader),
            "progress": trainer.fit_loop.epoch_progress.state_dict(),
        }
        if trainer.reload_dataloaders_every_n_epochs and trainer.current_epoch:
            iter(loader)  # Lightning starts a new loader twice, and each start draws.
        dealt = dealt_batches(
            loader,
            self._opt.mesh,
            accumulation=accumulation,
            first_step=trainer.global_step - start // accumulation,
            seed=self.seed,
            start=start,
            asked=count,
            load_all=bool(self.training.hooks.batch_readers),
        )
        if loaded:
            restore_generators(loaded["progress"]["generators"], loader)
        yield from self.training.batches(dealt, start, recorder, self._begin_step)

    def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
        if self._loaded and not self._loaded["epoch"]:
            self._loader = getattr(trainer.train_dataloader, "original", None)
            begun = trainer.fit_loop.epoch_progress.state_dict()
            self._finish_resume()
            trainer.fit_loop.epoch_progress.load_state_dict(begun)

    def on_validation_start(self, *_: Any) -> None:
        self.training.require_between_steps("validation")
        self.evaluations += 1

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self.training.drop_step()
        if self._epoch and not trainer.is_last_batch:
            self._cut = copy.deepcopy(state.dump_progress(trainer, self._loader))
            self._cut["loops"]["epoch_progress"] = self._epoch["progress"]
        else:
            self._epoch = None
        if self._saves_epochs:
            save_after_step(self._run)

    def _between_steps(self, hook: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: None if self.training.is_in_step else hook(*args)

    def _begin_step(self) -> None:
        """Ends the step before. This is where the run saves, and where it exits on a signal."""
        step = self._engine.steps_taken
        if step == self._step:  # Lightning dropped it.
            return
        if self._step is not None:
            self._log()
        if self._step == 0:  # Or the first save would fail, which may be hours away.
            with self._engine.comms.world.failing_together():
                fingerprint("the state of Lightning", self._dump())
        self._step = next(self._steps, None)
        if self._step is None:
            estimate = self._trainer.estimated_stepping_batches
            total = max(estimate, step + 1) if math.isfinite(estimate) else sys.maxsize
            self._steps = self._run.steps(total)
            self._step = next(self._steps)

    def _log(self) -> None:
        """Lightning keeps each name's last value, so only those that changed are this step's."""
        logged = self._trainer.callback_metrics.items()
        now = {name: float(v) for name, v in logged if name not in _RUNS_OWN and v.numel() == 1}
        self._run.log(**{name: v for name, v in now.items() if v != self._logged.get(name)})
        self._logged = now

    def _dump(self) -> dict[str, Any]:
        return self._loaded or {
            "trainer": state.dump_trainer(self._trainer),
            "progress": self._cut or state.dump_progress(self._trainer, self._loader),
            "epoch": self._epoch,
            "totals": self._recorder.totals if self._recorder else {},
            "lists": self._recorder.list_lengths(extended=True) if self._recorder else {},
            "seed": self.seed,
            "evaluations": self.evaluations,
            "logged": self._logged,
        }

    def _warn_of_lost_lists(self, saved: dict[str, int], now: dict[str, int]) -> None:
        for name, length in saved.items():
            if now.get(name, 0) < length:
                self._engine.comms.world.warn(
                    f"{name} had {length} items when the run was saved, but has lost them, so what "
                    "is computed from it will differ. Save it in on_save_checkpoint"
                )

    def _note_loaded(self, saved: dict[str, Any]) -> None:
        self._loaded = saved

    def _restore(self, saved: dict[str, Any]) -> None:
        saved = copy.deepcopy(saved)  # Callbacks keep parts of it.
        state.restore_trainer(self._trainer, saved["trainer"], self._unplaced)
        state.restore_progress(self._trainer, saved["progress"], self._loader)
        self.seed, self.evaluations = saved["seed"], saved["evaluations"]
        self._logged = saved["logged"]

    def _finish_resume(self) -> dict[str, Any] | None:
        """The hooks that lead here have run a second time. What the run holds of that is undone."""
        if self._loaded:
            if options.own_hooks(self._trainer, "on_train_start", "on_train_epoch_start"):
                load(self._dir, self._opt)
            self._restore(self._loaded)
        loaded, self._loaded = self._loaded, None
        return loaded
