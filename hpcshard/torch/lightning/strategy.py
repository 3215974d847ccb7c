"""`Strategy`, which turns a serial Lightning script into a sharded one."""

import contextlib
import functools
import inspect
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from hpcshard.checkpoint.files import path_of
from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.records import STOPPED_EARLY
from hpcshard.core.trial import current_trial, for_writing
from hpcshard.torch.adapting import dump_generators, replaced, restore_generators
from hpcshard.torch.dealing import DealtLoader
from hpcshard.torch.lightning import options
from hpcshard.torch.lightning.effects import metrics_of
from hpcshard.torch.lightning.evaluation import Evaluation, needs_every_batch
from hpcshard.torch.lightning.fit import Fit
from hpcshard.torch.optimizer import shard
from hpcshard.training.run import Run

_RUN_OPTIONS = inspect.signature(Run).parameters.keys() - {"dir", "opt", "sampler", "audit_every"}
_SHARD_OPTIONS = {"per_tensor", "comm_buffer_mb", "offload"}
_default_folders: Counter[Path] = Counter()
"""How many fits of this process have had each."""


class Strategy(SingleDeviceStrategy):
    """For `lightning.Trainer(strategy=...)`: the serial script's steps, on any number of ranks.

    The loader's batch is the microbatch, and `accumulate_grad_batches` is a step's microbatches
    over all ranks. `fit` resumes from the run's folder by itself. Making the Trainer is collective.

    Args:
        dir: The run's folder. If unset, `hpcshard` in the Trainer's `default_root_dir`.
        presum: As for Mesh.
        overlap: As for `hpcshard.torch.shard`.
        split_evaluation: If False, every rank evaluates every batch.
        options: Those of Run, such as `save_every`. With neither that nor `save_minutes`, each
            epoch is saved. Also `shard`'s `per_tensor`, `comm_buffer_mb` and `offload`.
    """

    strategy_name = "hpcshard"

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        presum: int | None = None,
        overlap: bool = False,
        split_evaluation: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self._dir = None if dir is None else path_of("dir", dir)
        self._folders = _default_folders if dir is None else Counter()
        self._presum, self._splits_evaluation = presum, split_evaluation
        self._run_options, self._shard_options = _sorted_options(options)
        self._shard_options["overlap"] = overlap
        self._fit: Fit | None = None
        self._evaluation: Evaluation | None = None
        self._resources = contextlib.ExitStack()
        self._unplaced: list[ModelCheckpoint] = []
        # With an environment, Lightning looks for neither Slurm nor MPI, and leaves USR1 alone.
        self.cluster_environment = LightningEnvironment()
        # The Trainer fills these in.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes, self._layer_sync = 1, None

    def set_world_ranks(self) -> None:
        """Makes the mesh. `world_size` stays 1, so that no script's arithmetic follows it."""
        accelerator = self.accelerator
        if not isinstance(accelerator, CPUAccelerator | CUDAAccelerator):
            raise options.refusal(type(accelerator).__name__, 'Pass accelerator="cpu" or "cuda"')
        on_gpu = isinstance(accelerator, CUDAAccelerator)
        self.mesh = Mesh(presum=self._presum, device="cuda" if on_gpu else "cpu")
        self._comms = comms = comms_of(self.mesh)
        devices = len(self.parallel_devices)
        if self.num_nodes > 1 or devices not in (1, accelerator.auto_device_count()):
            raise options.refusal(
                f"devices={devices} and num_nodes={self.num_nodes}",
                "Drop both: mpiexec or srun starts the ranks, and each takes one device",
            )
        if self._layer_sync is not None:
            raise options.refusal("sync_batchnorm=True", "BatchNorm sees one microbatch. Drop it")
        assert comms.device is not None
        self._device = torch.device(comms.device.name)
        hosts = comms.world.allgather(socket.gethostname())
        self.node_rank = list(dict.fromkeys(hosts)).index(socket.gethostname())
        self.global_rank, self.local_rank = self.mesh.rank, self.mesh.local_rank
        self.cluster_environment.set_global_rank(self.global_rank)  # For rank_zero_only.
        if on_gpu:
            torch.cuda.set_device(self._device)

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        self._trainer = trainer = self.lightning_module.trainer
        options.check_steps(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            options.check_fit(trainer)
        savers = [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]
        if current_trial():
            trainer.loggers = [_ScratchLogger() for _ in trainer.loggers]
            for saver in savers:
                saver.dirpath = str(for_writing(Path(saver.dirpath or "checkpoints")))
        self._unplaced += [saver for saver in savers if saver.dirpath is None]
        # Hooks run on every rank, and must draw alike.
        restore_generators(self.broadcast(dump_generators()))

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        module = trainer.lightning_module
        for metric in metrics_of(module).values():  # Each rank's holds all batches already.
            self._resources.enter_context(replaced(metric, distributed_available_fn=bool))
        self._evaluation = Evaluation(trainer, self.mesh)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        settings: dict[str, Any] = {"clip_norm": trainer.gradient_clip_val or None}
        if getattr(self.precision_plugin, "scaler", None) is not None:
            self._resources.enter_context(replaced(self.precision_plugin, scaler=None))
            settings["loss_scale"] = "dynamic"
        name = type(self.optimizers[0]).__name__
        opt = shard(module, self.optimizers[0], self.mesh, **settings | self._shard_options)
        opt.__class__ = type(name, (type(opt),), {})  # LearningRateMonitor's keys have that name.
        self.optimizers = [opt]
        self._fit = Fit(trainer, opt, self._unplaced)

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Outside fit. It would exit with 0.
            exception.code = STOPPED_EARLY
        self._close(exception)

    def teardown(self) -> None:
        """The model stays on its device, since its weights are the optimizer's."""
        self._close(None)
        assert self.accelerator is not None
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        loader = dataloader.original if isinstance(dataloader, DealtLoader) else dataloader
        if self._trainer.training:
            options.check_loader(loader)
            return DealtLoader(loader, self._training_batches)
        if not self._splits_evaluation or not options.has_length(loader):
            return loader
        if hooks := needs_every_batch(self._trainer):
            if self.mesh.size > 1:
                self._comms.world.warn(f"every rank evaluates every batch, for {hooks[0]}")
            return loader
        return DealtLoader(loader, self._evaluation_batches)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        training = self._fit.training if self._fit and self._trainer.training else None
        if training:
            training.note_fetch()
        stage = training or self._evaluation
        if stage is None:
            return super().batch_to_device(batch, *args, **kwargs)
        return stage.transfer.finish(super().batch_to_device, batch, *args, **kwargs)

    def training_step(self, *args: Any) -> Any:
        assert self._fit is not None
        return self._fit.training.forward(super().training_step, *args)

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        assert self._fit is not None
        return self._fit.training.backward(closure_loss)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._fit is not None
        return self._fit.training.step(functools.partial(super().optimizer_step, *args, **kwargs))

    def validation_step(self, *args: Any) -> Any:
        return self._evaluated(super().validation_step, *args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluated(super().test_step, *args)

    def predict_step(self, *args: Any) -> Any:
        return self._evaluated(super().predict_step, *args)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """For Lightning's own files, which then open without hpcshard."""
        self._begin_collective("trainer.save_checkpoint()")
        sharded: Any = optimizer
        return sharded.full_state_dict()

    def save_checkpoint(self, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        filepath = for_writing(Path(filepath)) if current_trial() else filepath
        super().save_checkpoint(checkpoint, filepath, *args, **kwargs)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(for_writing(Path(filepath)) if current_trial() else filepath)

    def barrier(self, name: str | None = None) -> None:
        self._begin_collective("a barrier")
        # Only here has Lightning set its signal handlers, and not yet asked for the data.
        if name == "run-stage" and self._fit:
            self._fit.open(self._next_folder(), self._run_options)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._begin_collective("a broadcast, such as trainer.log_dir's,")
        return self.mesh.world.bcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        self._begin_collective("a callback's decision")
        votes = sum(self._comms.world.allgather(bool(decision)))
        return votes == self.mesh.size if all else votes > 0

    def _begin_collective(self, call: str) -> None:
        if self._fit:
            self._fit.training.require_between_steps(call)
        self._comms.check_same_collective(call)

    def _training_batches(self, loader: Any) -> Iterator[Any]:
        """A generator, since Lightning may start a pass before the optimizer exists."""
        assert self._fit is not None
        yield from self._fit.batches(loader)

    def _evaluation_batches(self, loader: Any) -> Iterator[Any]:
        assert self._evaluation is not None
        if self._fit:
            yield from self._evaluation.batches(loader, self._fit.evaluations - 1, self._fit.seed)
        else:
            yield from self._evaluation.batches(loader, 0, self.broadcast(torch.initial_seed()))

    def _evaluated(self, compute: Callable[..., Any], *args: Any) -> Any:
        assert self._evaluation is not None
        return self._evaluation.step(compute, *args)

    def _next_folder(self) -> Path:
        """A script's later fits are runs of their own, and a fast_dev_run leaves none."""
        dir = self._dir or Path(self._trainer.default_root_dir, "hpcshard").absolute()
        dir = for_writing(dir)
        if self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            scratch = None
            if self.is_global_zero:
                dir.parent.mkdir(parents=True, exist_ok=True)
                scratch = self._resources.enter_context(TemporaryDirectory(dir=dir.parent))
            return Path(self.broadcast(scratch))
        self._folders[dir] += 1
        count = self._folders[dir]
        return dir if count == 1 else dir.with_name(f"{dir.name}-{count}")

    def _close(self, error: BaseException | None) -> None:
        fit, evaluation, self._fit, self._evaluation = self._fit, self._evaluation, None, None
        with self._resources:
            if evaluation:
                evaluation.transfer.close()
            if fit:
                fit.training.transfer.close()
                fit.close(error)


class _ScratchLogger(DummyLogger):
    """Takes a logger's place under `hpcshard check`. It drops all, but scripts use its folder."""

    @property
    def save_dir(self) -> str:
        (folder := for_writing(Path("logs"))).mkdir(parents=True, exist_ok=True)
        return str(folder)

    root_dir = log_dir = save_dir


def _sorted_options(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of Run, and those of shard."""
    if "audit_every" in given:
        raise options.refusal("audit_every, which needs a Sampler", "Write the loop with Run")
    if unknown := sorted(given.keys() - _RUN_OPTIONS - _SHARD_OPTIONS):
        known = ", ".join(sorted(_RUN_OPTIONS | _SHARD_OPTIONS))
        raise options.refusal(f"the option {unknown[0]}", f"Its further options are {known}")
    for_run = {name: value for name, value in given.items() if name in _RUN_OPTIONS}
    return for_run, {name: value for name, value in given.items() if name not in for_run}
