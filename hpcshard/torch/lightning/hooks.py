"""Serves the hooks of a training batch that read the batch, or what its step has made."""

import contextlib
import dis
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities import apply_to_collection
from torch import Tensor

from hpcshard.core.errors import HpcshardError
from hpcshard.torch.adapting import replaced
from hpcshard.torch.lightning.effects import Recorder

_LOGS = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


class BatchHooks:
    """Runs an `on_train_batch_end` that reads results once the ranks have exchanged them.

    That is before the update, so it sees the serial run's weights and counters.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self.batch_readers: list[str] = []
        """The hooks for which every rank loads every batch."""
        self._late: list[tuple[Any, Callable[..., None], tuple[Any, ...]]] = []
        self._last: tuple[Any, ...] = ()
        for owner in (*trainer.callbacks, self._module):
            first = () if owner is self._module else (trainer, self._module)
            end = owner.on_train_batch_end
            for hook, place in ((owner.on_train_batch_start, 0), (end, 1)):
                if _uses(hook, len(first) + place):
                    self.batch_readers.append(type(owner).__name__)
            if _uses(end, len(first), _LOGS) and not isinstance(owner, Checkpoint):
                self._late.append((owner, end, first))

    def install(self, resources: contextlib.ExitStack, is_in_step: Callable[[], bool]) -> None:
        for owner, hook, first in self._late:

            def after_step(*_: Any, hook: Any = hook, first: Any = first) -> None:
                if not is_in_step():
                    self._call(hook, first, *self._last)

            resources.enter_context(replaced(owner, on_train_batch_end=after_step))

    def result_of(self, output: Any, batch: Any) -> tuple[dict[str, Any], int] | None:
        """The `outputs` that Lightning makes of a step's, and the batch's size, if they matter."""
        if not self._late:
            return None
        size = 1
        with contextlib.suppress(Exception), warnings.catch_warnings():  # Only a log needs it.
            warnings.simplefilter("ignore")
            size = extract_batch_size(batch)
        if output is None:
            return {}, size
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        outputs["loss"] = outputs["loss"] / self._trainer.accumulate_grad_batches
        return apply_to_collection(outputs, Tensor, Tensor.detach, allow_frozen=True), size

    def end_batch(
        self, recorder: Recorder, result: Any, batch: Any, index: int, *, is_last: bool
    ) -> None:
        """The hooks of a step's last batch are left for Lightning to call, after the update."""
        self._last = recorder, result, batch, index
        for owner, hook, first in () if is_last else self._late:
            before = self._inputs(recorder)
            self._call(hook, first, *self._last)
            if self._inputs(recorder) != before:
                raise HpcshardError(
                    f"{type(owner).__name__}.on_train_batch_end reads a batch's results, so it "
                    "runs after the step's last batch, too late to change the module or the "
                    "learning rate. Do the reading and the changing in a callback each"
                )

    @staticmethod
    def _call(hook: Any, first: Any, recorder: Recorder, result: Any, *others: Any) -> None:
        outputs, size = result
        with recorder.logging(torch.empty(size, 0)):
            hook(*first, outputs, *others)

    def _inputs(self, recorder: Recorder) -> list[Any]:
        """What shows a change in anything that the step's later batches would have used."""
        tensors = (*self._module.parameters(), *self._module.buffers())
        rates = [group["lr"] for group in self._trainer.optimizers[0].param_groups]
        sums = [tensor.detach().sum() for tensor in tensors]
        return [recorder.module_marks(), [repr(float(abs(x))) for x in (*rates, *sums)]]


def _uses(hook: Any, place: int, attributes: set[str] | None = None) -> bool:
    """Whether a method's code mentions its argument at `place`, or one of the attributes."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    if code is None or not inspect.ismethod(hook) or set(code.co_names) & (attributes or set()):
        return True
    names = code.co_varnames[: code.co_argcount]
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
    name = (*names[1 + place :], *rest)[0]
    loads = (op.argval for op in dis.get_instructions(code) if "LOAD_FAST" in op.opname)
    return name in code.co_cellvars or any(
        name in (one if isinstance(one, tuple) else [one]) for one in loads
    )
