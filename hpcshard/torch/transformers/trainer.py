"""`Trainer`, which runs a serial script of Hugging Face's Trainer as an elastic, sharded job.

Every rank runs the stock loops over all batches, and computes only its own. So callbacks, counters
and logs see the serial script's sequence on any number of ranks.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_utils import get_last_checkpoint, has_length

from hpcshard.comm.mesh import comms_of
from hpcshard.core.errors import HpcshardError, PlannedExit
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.trial import current_trial, for_writing
from hpcshard.sharding.engine import engine_of
from hpcshard.torch.adapting import announce_stop, replaced
from hpcshard.torch.dealing import ELSEWHERE, DealtLoader, dealt_batches, gathered
from hpcshard.torch.optimizer import shard
from hpcshard.torch.seeding import seeded
from hpcshard.torch.transformers.accelerator import ShardedAccelerator, mesh_for
from hpcshard.torch.transformers.evaluation import dealt_evaluation, plain_loader, share_weights
from hpcshard.torch.transformers.progress import Progress
from hpcshard.training.logger import announce
from hpcshard.training.run import Run, save_after_step

_REFUSED = {
    "deepspeed": "hpcshard shards the optimizer itself",
    "fsdp": "hpcshard shards the optimizer itself",
    "parallelism_config": "every rank holds the whole model",
    "auto_find_batch_size": "the steps would depend on a rank's memory",
    "ignore_data_skip": "a resume always goes on with the next sample",
    "save_on_each_node": "all nodes share output_dir",
    "enable_jit_checkpoint": "a stop signal saves without it",
}
_STOPS = ("should_training_stop", "should_epoch_stop")
_FLAGS = (*_STOPS, "should_save", "should_evaluate", "should_log")


class Trainer(transformers.Trainer):
    """Stands in for `transformers.Trainer`, and takes its serial steps on any number of ranks.

    `per_device_train_batch_size` is the microbatch, and `gradient_accumulation_steps` counts a
    step's microbatches over all ranks. `output_dir` is a run folder, from which `train` resumes.
    Construction, `train`, `evaluate`, `predict` and `save_model` are collective.

    Args:
        model: As for `transformers.Trainer`.
        args: Likewise. They get this rank's `process_index` and `device`.
        others: Its other positional arguments.
        presum: As for Mesh.
        overlap: As for `shard`.
        options: Its other named arguments.
    """

    optimizer: Any
    current_flos: float

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        presum: int | None = None,
        overlap: bool = False,
        **options: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        self.mesh = mesh_for(args, presum)
        self._comms, self._overlap = comms_of(self.mesh), overlap
        self._world = self._comms.world
        with self._world.failing_together():
            _check_options(args, type(self))
        if current_trial():
            args.output_dir = str(for_writing(Path(args.output_dir)))
            args.report_to, args.push_to_hub = [], False
        self._run: Run | None = None
        self._has_trained = False
        self._held: set[str] = set()
        """The stops that callbacks have asked for inside this step."""
        super().__init__(model, args, *others, **options)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        ShardedAccelerator.convert(self.accelerator, self.mesh)

    def is_local_process_zero(self) -> bool:
        return self.mesh.rank == 0  # All nodes' output goes to one log.

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any
    ) -> Any:
        """Train, from the newest checkpoint in `output_dir` if there is one."""
        self._comms.check_same_collective("trainer.train()")
        with self._world.failing_together():
            if trial is not None:
                raise HpcshardError("hyperparameter_search is not supported. Run a job a trial")
            if self._has_trained:
                raise HpcshardError(
                    "a Trainer trains once. To train the model again, make another with a new "
                    "output_dir. With the same one, it goes on from the newest checkpoint"
                )
            if not current_trial():  # Under a check, the script would name the real run's.
                _check_resume(resume_from_checkpoint, self.args.output_dir)
        self._has_trained = True
        kwargs = self.args.activation_checkpointing_kwargs or {}
        is_stock = type(self).training_step is transformers.Trainer.training_step
        self._keeps_gradients = not is_stock or bool(kwargs.get("use_reentrant"))
        with contextlib.ExitStack() as self._training:
            # Around the outermost methods, since a subclass's need not call ours.
            step = functools.partial(self._run_microbatch, self.training_step)
            flos = functools.partial(_if_own, self.floating_point_ops)
            self._training.enter_context(
                replaced(self, training_step=step, floating_point_ops=flos)
            )
            handler = self.callback_handler
            hold = functools.partial(self._hold_stops, handler.on_substep_end)
            self._training.enter_context(replaced(handler, on_substep_end=hold))
            return super().train(None, None, *others, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, *others: Any) -> tuple[int, int]:
        """Returns the epoch and the batch to go on with, which only the open run knows."""
        super()._init_training_state(max_steps, *others)
        super()._prepare_for_training(max_steps, self._loader, None)
        args, stack = self.args, self._training
        batches = len(self._loader) if has_length(self._loader) else None
        self._progress = progress = Progress(self, self._loader, batches)
        self._world.require_same("the Trainer's settings", progress.settings | {"steps": max_steps})
        self.optimizer = opt = shard(
            self.model,
            self.optimizer,
            self.mesh,
            clip_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            loss_scale=self.accelerator.loss_scale,
            overlap=self._overlap,
        )
        stack.enter_context(opt.register_step_post_hook(lambda *_: self._after_update()))
        engine_of(opt).step_checks.append(self._check_microbatches)
        stack.callback(engine_of(opt).step_checks.remove, self._check_microbatches)
        self.callback_handler.callbacks.insert(0, progress)
        stack.callback(self.remove_callback, progress)

        run = Run(args.output_dir, opt, keep=args.save_total_limit or 3, progress=False)
        stack.enter_context(replaced(self, _run=stack.enter_context(run)))
        run.track(trainer=progress)
        self._steps, self._is_in_step = run.steps(max(max_steps, opt.steps_taken)), False
        stack.callback(self._steps.close)  # type: ignore[attr-defined]
        if not progress.has_resumed:
            if opt.steps_taken:
                raise HpcshardError(f"the run in {args.output_dir} is no Trainer's. Give a new one")
            return 0, 0
        stack.enter_context(replaced(args, eval_on_start=False))
        if opt.steps_taken >= max_steps or max_steps <= (progress.stopped_of or 0):
            self._say(f"{args.output_dir} has finished at step {opt.steps_taken}")
            return self.state.num_train_epochs, 0
        progress.stopped_of = None
        self._say(f"resuming {args.output_dir} at step {opt.steps_taken}")
        return progress.epoch, progress.position

    def _prepare_for_training(self, *_: Any) -> tuple[Any, Any]:
        return self.model_wrapped, DealtLoader(self._loader, self._deal_epoch)

    def _deal_epoch(self, loader: Any) -> Iterator[tuple[Microbatch, Any]]:
        start, accumulation = self._progress.position, self.args.gradient_accumulation_steps
        plain = plain_loader(loader)
        return dealt_batches(
            plain,
            self.mesh,
            accumulation=accumulation,
            first_step=self.state.global_step - math.ceil(start / accumulation),
            seed=self.args.seed,
            start=start,
            # Accelerate's wrapper reads a batch ahead, and so to the end.
            asked=len(loader) if plain is loader and has_length(loader) else None,
        )

    def _run_epoch(self, **options: Any) -> None:
        progress, self._is_exhausted = self._progress, False
        resumed = self.args.output_dir if progress.position else None
        super()._run_epoch(**options | {"resume_from_checkpoint": resumed})
        control = self.control
        is_over = has_length(self._loader) and progress.position >= len(self._loader)
        if not control.should_training_stop:
            progress.end_epoch()
            self._begin_step()  # Now, so that a save holds nothing of the next epoch.
            return
        if control.should_epoch_stop or is_over:
            progress.end_epoch()
        if self.state.global_step < self.state.max_steps:
            progress.stopped_of = self.state.max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It starts at the run's position.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """A step's batches, with ELSEWHERE for other ranks', and the labels in all of them."""
        if self._is_exhausted:  # The stock loop asks on, until it has counted max_steps.
            return [], None
        dealt = list(itertools.islice(epoch_iterator, num_batches))
        stock = super().get_batch_samples

        def labels_in(batch: Any) -> float | None:
            count = stock(iter([batch]), 1, device)[1]
            return None if count is None else float(count)

        own = {one.number: labels_in(batch) for one, batch in dealt if batch is not ELSEWHERE}
        counts = gathered(self._world, own, len(dealt), device)
        self._progress.catch_up()
        if not dealt:
            self._is_exhausted = True
            return [], None
        self._begin_step()
        self._microbatches = iter([microbatch for microbatch, _ in dealt])
        self._losses: dict[int, float] = {}
        self._counted = self.current_flos, self.state.num_input_tokens_seen
        total = None if None in counts else torch.tensor(math.fsum(counts), device=device)
        return [batch for _, batch in dealt], total

    def _begin_step(self) -> None:
        """Ends the run's last step too, with its logs and evaluations: here it saves and stops."""
        if not self._is_in_step:
            self._is_in_step = True
            try:
                next(self._steps, None)
            except PlannedExit:
                if self.mesh.rank == 0:
                    announce_stop(self.args.output_dir)
                raise

    def _run_microbatch(
        self, training_step: Callable[..., Tensor], model: Any, batch: Any, *others: Any
    ) -> Tensor:
        """Returns no loss: all ranks' are added after the update."""
        microbatch, count = next(self._microbatches), self.current_gradient_accumulation_steps
        if batch is not ELSEWHERE:
            block = self.accelerator.microbatch(self.optimizer, count, whole=self._keeps_gradients)
            with seeded(microbatch), block:
                loss = training_step(model, batch, *others)
            self._losses[microbatch.number] = loss.item()
        elif callable(getattr(self.optimizer, "train", None)):  # A schedule-free one moves weights.
            self.optimizer.train()
        return torch.zeros_like(self._tr_loss)

    def _track_num_input_tokens(self, batch: Any) -> None:
        _if_own(super()._track_num_input_tokens, batch)

    def _hold_stops(self, on_substep_end: Callable[..., Any], *others: Any) -> Any:
        """Until the step's end, since other ranks wait for this one's microbatches."""
        control = on_substep_end(*others)
        self._held |= {name for name in _STOPS if getattr(control, name)}
        control.should_training_stop = control.should_epoch_stop = False
        return control

    def _check_microbatches(self, made: range) -> None:
        if (count := self.current_gradient_accumulation_steps) not in made:
            raise HpcshardError(
                f"a step of {count} batches made {made[-1]} backward passes. To make several for "
                "a batch, override training_step"
            )

    def _after_update(self) -> None:
        """Add up what each rank has counted of its own batches."""
        assert self._run is not None
        self.accelerator.note_step(self.optimizer)
        state, (flos, tokens) = self.state, self._counted
        own = self.current_flos - flos, state.num_input_tokens_seen - tokens
        all_flos, all_tokens = zip(*self._world.allgather(own), strict=True)
        self.current_flos = flos + math.fsum(all_flos)
        state.num_input_tokens_seen = tokens + sum(all_tokens)
        count = self.current_gradient_accumulation_steps
        ordered = gathered(self._world, self._losses, count, self.args.device)
        for loss in ordered:
            if self.args.logging_nan_inf_filter and not math.isfinite(loss):
                loss = self._tr_loss / (1 + state.global_step - self._globalstep_last_logged)
            self._tr_loss += loss
        self._run.log(loss=sum(ordered))
        self._progress.position += len(ordered)
        self._is_in_step = False

    def _maybe_log_save_evaluate(self, *others: Any, **options: Any) -> None:
        self._agree_on_control()
        super()._maybe_log_save_evaluate(*others, **options)
        self._agree_on_control()

    def _evaluate(self, *others: Any, **options: Any) -> Any:
        metrics = super()._evaluate(*others, **options)
        self._agree_on_control()
        return metrics

    def _agree_on_control(self) -> None:
        """A callback may set a flag on one rank only, or by its own clock."""
        held, self._held = self._held, set()
        rows = self._world.allgather([getattr(self.control, n) or n in held for n in _FLAGS])
        for name, *values in zip(_FLAGS, *rows, strict=True):
            setattr(self.control, name, any(values))

    def _save_checkpoint(self, *others: Any, **options: Any) -> None:
        """The stock folder gets the model, and the run's checkpoint all that a resume needs."""
        with replaced(self.args, save_only_model=True):
            super()._save_checkpoint(*others, **options)
        self.state.best_model_checkpoint = self._world.broadcast(self.state.best_model_checkpoint)
        if self._run:
            save_after_step(self._run)

    def _finalize_training(self, *others: Any, **options: Any) -> Any:
        self._training.close()  # The run saves the last weights, before the best are loaded.
        return super()._finalize_training(*others, **options)

    def save_model(self, output_dir: Any = None, *others: Any, **options: Any) -> None:
        """Rank 0 writes the model. All ranks call this, and can read it afterwards."""
        self._comms.check_same_collective("trainer.save_model()")
        if output_dir is not None and current_trial():
            output_dir = str(for_writing(Path(output_dir)))
        super().save_model(output_dir, *others, **options)
        self._world.barrier()

    def log(self, logs: dict[str, Any], *others: Any, **options: Any) -> None:
        """Numbers go into the run's metrics too, unless it has its own for every step."""
        if self._run:
            names = logs.keys() - {"step", "loss", "grad_norm", "learning_rate"}
            self._run.log(**{n: logs[n] for n in sorted(names) if isinstance(logs[n], int | float)})
        super().log(logs, *others, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The stock loop, over results that the ranks compute in turn and share."""
        self._comms.check_same_collective("trainer.evaluate() or trainer.predict()")
        if not self._has_trained:
            share_weights(self.model, self._world)
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        options = prediction_loss_only, ignore_keys, metric_key_prefix
        with dealt_evaluation(self, dataloader, *options) as dealt:
            output = super().evaluation_loop(dealt, description, *options)
        return output._replace(metrics=self._world.broadcast(output.metrics))

    def _say(self, text: str) -> None:
        if self.mesh.rank == 0:
            announce(text)


def _if_own(count: Callable[[Any], Any], batch: Any) -> Any:
    return 0 if batch is ELSEWHERE else count(batch)


def _check_options(args: Any, kind: type[Trainer]) -> None:
    for name, why in _REFUSED.items():
        if getattr(args, name):
            raise HpcshardError(f"remove {name} from the TrainingArguments: {why}")
    if not args.dataloader_in_order:
        raise HpcshardError("remove dataloader_in_order=False: the steps would depend on timing")
    if (optim := args.optim.value).endswith(("lomo", "layerwise")):
        raise HpcshardError(
            f"optim={optim!r} updates weights during backward, before the ranks' gradients are "
            "added. Choose another"
        )
    if kind.get_batch_samples is not Trainer.get_batch_samples:
        raise HpcshardError(
            f"{kind.__name__} overrides get_batch_samples, but no rank has all of a step's "
            "batches. Move that code into the data collator or compute_loss"
        )


def _check_resume(given: Any, folder: str) -> None:
    newest = get_last_checkpoint(folder) if Path(folder).is_dir() else None
    if not (path := newest if given is True else given):
        return
    is_newest = newest is not None and Path(path).resolve() == Path(newest).resolve()
    if not is_newest or Path(path, "optimizer.pt").exists():
        raise HpcshardError(
            f"resume_from_checkpoint cannot go on from {path}: train resumes only from the newest "
            "checkpoint that hpcshard saved in output_dir. To start from that model, load it with "
            "from_pretrained and give a new output_dir"
        )
