"""Makes the optimizer's microbatches and steps of the batches that Lightning's loop visits."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from hpcshard.comm.mesh import comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.sharding.engine import engine_of
from hpcshard.torch.dealing import ELSEWHERE
from hpcshard.torch.lightning.batches import OtherBatch, OtherLoss, Transfer
from hpcshard.torch.lightning.effects import Effect, Recorder, replaced, shared
from hpcshard.torch.lightning.options import refusal
from hpcshard.torch.optimizer import TorchOptimizer
from hpcshard.torch.seeding import seeded, seeded_for_loading

_BACKWARD_STREAM = 2


class Training:
    """Lightning's loop visits every position of an epoch on every rank, as in the serial run.

    So its counters, schedulers and callbacks need no change. Only one rank computes each batch.
    """

    def __init__(self, trainer: Trainer, opt: TorchOptimizer) -> None:
        self._trainer, self._opt, self._comms = trainer, opt, comms_of(opt.mesh)
        self.transfer = Transfer(trainer)
        self.is_in_step = False
        """Whether some rank may be waiting for the others' microbatches."""
        self._has_stepped = True
        self._position: int | None = None
        """The one that was fetched and has yet to go to the device."""
        self._own: Microbatch | None = None
        self._batch: Any = None
        self._effects: dict[int, list[Effect]] = {}

    def batches(
        self,
        dealt: Iterator[tuple[Microbatch, Any]],
        start: int,
        recorder: Recorder,
        begin_step: Callable[[], None],
    ) -> Iterator[Any]:
        """An epoch from its position `start` on."""
        self._recorder, trainer = recorder, self._trainer
        for position, (microbatch, batch) in enumerate(dealt, start):
            if microbatch.number == 0:
                begin_step()
                left = trainer.num_training_batches - position
                self._count, self._has_stepped = min(trainer.accumulate_grad_batches, left), False
            if batch is None:  # Lightning would skip the optimizer's step, on this rank alone.
                self.refuse(str(refusal("a batch that is None", "Return None from training_step")))
            self._position, self._own = position, None if batch is ELSEWHERE else microbatch
            self.transfer.begin(self._own)
            yield batch if self._own else OtherBatch(self.refuse)
        raise HpcshardError(
            f"the train_dataloader ended before its length of {trainer.num_training_batches} "
            "batches. Correct its __len__"
        )

    def note_fetch(self) -> None:
        """After a resume, Lightning's own count of fetched batches misses the epoch's end."""
        position, self._position = self._position, None
        if position is not None:
            is_last = position + 1 == self._trainer.num_training_batches
            self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last

    def forward(self, compute: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self.is_in_step = True
        if self._own is None:
            return OtherLoss.made(self.refuse)
        effects = self._effects[self._own.number] = []
        with seeded(self._own), self._recorder.recording(batch, effects):
            output = compute(batch, *args)
        self._batch = batch
        if output is None:  # It adds nothing, but keeps its place in the sum.
            return torch.zeros((), requires_grad=True, device=self._trainer.strategy.root_device)
        return output

    def backward(self, loss: Tensor) -> Tensor:
        """`loss` comes divided by accumulate_grad_batches, also in an epoch's short last step."""
        if self._own is None:
            return loss
        trainer, module = self._trainer, self._trainer.lightning_module
        batch, self._batch = self._batch, None
        with (
            seeded_for_loading(self._own, _BACKWARD_STREAM),
            self._recorder.recording(batch, self._effects[self._own.number]),
        ):
            loss = trainer.precision_plugin.pre_backward(loss, module)
            # Lightning adds gradients, and the engine takes their mean. It logs the plain loss.
            zero = self._count * (loss - loss.detach())
            self._opt.backward(zero + trainer.accumulate_grad_batches * loss.detach())
            return trainer.precision_plugin.post_backward(loss, module)

    def step(self, take: Callable[[], Any]) -> Any:
        """`take` runs the last microbatch and the optimizer."""
        with replaced(self._trainer, gradient_clip_val=None):  # The engine clips.
            result = take()
        self.is_in_step, self._has_stepped = False, True
        own, self._effects = self._effects, {}
        for effects in shared(self._comms.world, own, self._trainer.strategy.root_device).values():
            self._recorder.replay(effects)
        return result

    def require_between_steps(self, call: str) -> None:
        """A step that Lightning has cut short is dropped, as in the serial run."""
        if not self.is_in_step:
            return
        if not (self._trainer.should_stop or self._trainer.is_last_batch):
            self.refuse(
                f"{call} came inside a step, where ranks wait for each other's microbatches. "
                "Call it after the step's last batch, or at the end of an epoch"
            )
        self.drop_step()

    def drop_step(self) -> None:
        if self.is_in_step:
            engine_of(self._opt).leave_step()
        self.is_in_step, self._has_stepped, self._effects = False, True, {}

    def refuse(self, message: str) -> NoReturn:
        """Raise, also on the ranks that wait for this one's microbatch."""
        error = HpcshardError(message)
        if not self._has_stepped:
            engine_of(self._opt).refuse(error)
        raise error
