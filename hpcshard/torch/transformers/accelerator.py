"""Keeps accelerate serial on every rank, and sends its backward passes to a sharded optimizer."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainingArguments

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.comm.runtime import library_name, mpi, refuse_worlds_of_one
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import engine_of
from hpcshard.torch.optimizer import TorchOptimizer

_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_hidden: dict[str, str] = {}


def hide_job_size() -> None:
    """Or TrainingArguments(use_cpu=True) would start torch.distributed, on a fixed port.

    The variables leave only `os.environ`. MPI reads the process's own environment.
    """
    for name in _JOB_SIZES:
        if os.environ.get(name, "1") != "1":
            _hidden[name] = os.environ.pop(name)
            os.putenv(name, _hidden[name])


def mesh_for(args: TrainingArguments, presum: int | None) -> Mesh:
    """A mesh of all ranks. `args` gets this rank's number and device, in a world of one."""
    if args.world_size > 1:
        raise HpcshardError(
            "TrainingArguments has started torch.distributed. Import hpcshard.torch.transformers "
            "before you make it, launch with mpiexec or srun, and unset LOCAL_RANK and WORLD_SIZE"
        )
    if (kind := args.device.type) not in ("cpu", "cuda"):
        raise HpcshardError(f"hpcshard trains on CPUs and NVIDIA GPUs, not {kind}. Set use_cpu")
    mesh = Mesh(device=kind, presum=presum)
    if mpi().COMM_WORLD.size == 1:
        refuse_worlds_of_one({**os.environ, **_hidden}, library_name())
    # A copy, since accelerate's loaders give batches only to the first process of its own state.
    args.distributed_state = place = copy.copy(args.distributed_state)
    place.process_index, place.local_process_index = mesh.rank, mesh.local_rank
    if kind == "cuda":  # A serial script takes the first GPU, and runs DataParallel on all.
        place.device = torch.device(kind, mesh.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(place.device)
        args._setup_devices, args._n_gpu = place.device, 1
    return mesh


class ShardedAccelerator(Accelerator):
    """A Trainer's accelerator, whose backward passes add up over all ranks."""

    @classmethod
    def convert(cls, accelerator: Any, mesh: Mesh) -> None:
        accelerator.__class__ = cls
        accelerator._set_up(mesh)

    def _set_up(self, mesh: Mesh) -> None:
        self._mesh, self._norm = mesh, torch.zeros((), dtype=torch.float64)
        self.loss_scale = "dynamic" if getattr(self, "scaler", None) else None
        """The option of `shard` that takes the place of accelerate's GradScaler."""
        self.scaler, self._was_skipped = None, False
        self._microbatch: tuple[TorchOptimizer, int, bool] | None = None

    @contextlib.contextmanager
    def microbatch(self, opt: TorchOptimizer, count: int, *, whole: bool) -> Iterator[None]:
        """One of a step's `count`. A Trainer wants their sum, and `opt` takes their mean.

        With `whole`, gradients stay in `.grad` until the end, so any passes may make them.
        """
        self._microbatch = opt, count, whole
        try:
            with opt.microbatch() if whole else contextlib.nullcontext():
                yield
                for group in opt.param_groups if whole else ():
                    for parameter in group["params"]:
                        if parameter.grad is not None:
                            parameter.grad.mul_(count)
        finally:
            self._microbatch = None

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._microbatch is None:
            raise HpcshardError("accelerator.backward works only inside the training_step of train")
        opt, count, whole = self._microbatch
        opt.backward(loss if whole else loss * count, **options)

    def clip_grad_norm_(self, *_: Any, **__: Any) -> Tensor:
        """The step clips. The tensor gets the norm then, before the Trainer logs it."""
        if self._microbatch is not None:
            raise HpcshardError("training_step cannot clip a step's gradient. Set max_grad_norm")
        self._norm = torch.zeros_like(self._norm)
        return self._norm

    def note_step(self, opt: TorchOptimizer) -> None:
        result = engine_of(opt).last_result
        assert result is not None
        self._norm.fill_(result.grad_norm)
        # Accelerate never hears that a fused optimizer has skipped, so its schedule goes on.
        is_told = self.loss_scale is not None and not opt.defaults.get("fused")
        self._was_skipped = result.skipped and is_told

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return optimizer

    def wait_for_everyone(self) -> None:
        comms_of(self._mesh).check_same_collective("accelerator.wait_for_everyone()")

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._was_skipped

    @property
    def is_main_process(self) -> bool:
        return self._mesh.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        return self._mesh.local_rank == 0
