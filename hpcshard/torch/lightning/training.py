"""Makes the optimizer's microbatches and steps of the batches that Lightning's loop visits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from hpcshard.comm.mesh import comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.sharding.engine import engine_of
from hpcshard.torch.adapting import replaced
from hpcshard.torch.dealing import ELSEWHERE, gathered, ownership
from hpcshard.torch.lightning.batches import OtherBatch, OtherLoss, Transfer
from hpcshard.torch.lightning.effects import Effect, Recorder
from hpcshard.torch.lightning.hooks import BatchHooks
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
        self._results: dict[int, tuple[list[Effect], Any]] = {}
        """The effects of this rank's batches of the step, and what hooks read of their outputs."""
        self._visited: list[tuple[Any, int]] = []
        """The step's batches, if hooks read them, and their positions."""

    def open(self, resources: contextlib.ExitStack) -> None:
        self.hooks = hooks = BatchHooks(self._trainer)
        hooks.install(resources, lambda: self.is_in_step)
        if hooks.batch_readers and self._comms.world.size > 1:
            reader = hooks.batch_readers[0]
            self._comms.world.warn(f"every rank loads every batch, for a hook of {reader}")
        engine_of(self._opt).step_checks.append(self._replay)
        resources.callback(engine_of(self._opt).step_checks.remove, self._replay)

    def batches(
        self,
        dealt: Iterator[tuple[Microbatch, Any]],
        start: int,
        recorder: Recorder,
        begin_step: Callable[[], None],
    ) -> Iterator[Any]:
        """An epoch from its position `start` on."""
        self._recorder, trainer, is_own = recorder, self._trainer, ownership(self._opt.mesh)
        for position, (microbatch, batch) in enumerate(dealt, start):
            if microbatch.number == 0:
                begin_step()
                left = trainer.num_training_batches - position
                self._count, self._has_stepped = min(trainer.accumulate_grad_batches, left), False
            if batch is None:  # Lightning would skip the optimizer's step, on this rank alone.
                self.refuse(str(refusal("a batch that is None", "Return None from training_step")))
            self._position, self._own = position, microbatch if is_own(microbatch) else None
            self.transfer.begin(None if batch is ELSEWHERE else microbatch)
            yield OtherBatch(self.refuse) if batch is ELSEWHERE else batch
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
        self.is_in_step, index = True, self._trainer.fit_loop.epoch_loop.batch_idx
        self._visited.append((batch if self.hooks.batch_readers else None, index))
        if self._own is None:
            return OtherLoss.made(self.refuse)
        effects: list[Effect] = []
        with seeded(self._own), self._recorder.recording(batch, effects):
            output = compute(batch, *args)
        self._batch = batch
        self._results[self._own.number] = effects, self.hooks.result_of(output, batch)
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
            self._recorder.recording(batch, self._results[self._own.number][0]),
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
        self.is_in_step = False
        return result

    def _replay(self, _: range) -> None:
        """What the step's batches did on their ranks, between the last of them and the update."""
        world, device = self._comms.world, self._trainer.strategy.root_device
        own, visited, self._results, self._visited = self._results, self._visited, {}, []
        self._has_stepped = True  # No rank waits for a microbatch any more.
        results = gathered(world, own, len(visited), device)
        for (effects, result), (batch, index) in zip(results, visited, strict=True):
            self._recorder.replay(effects)
            if result:
                is_last = index == visited[-1][1]
                self.hooks.end_batch(self._recorder, result, batch, index, is_last=is_last)

    def require_between_steps(self, call: str) -> None:
        """A step that Lightning has cut short is dropped, as in the serial run."""
        if not self.is_in_step:
            return
        if self._has_stepped or not (self._trainer.should_stop or self._trainer.is_last_batch):
            self.refuse(
                f"{call} came inside a step, where ranks wait for each other's microbatches. "
                "Call it after the step's last batch, or at the end of an epoch"
            )
        self.drop_step()

    def drop_step(self) -> None:
        if self.is_in_step:
            engine_of(self._opt).leave_step()
        self.is_in_step, self._has_stepped, self._results, self._visited = False, True, {}, []

    def refuse(self, message: str) -> NoReturn:
        """Raise, also on the ranks that wait for this one's microbatch."""
        error = HpcshardError(message)
        if not self._has_stepped:
            engine_of(self._opt).refuse(error)
        raise error
