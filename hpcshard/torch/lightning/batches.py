"""What Lightning's loops get in place of other ranks' batches and losses."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from hpcshard.core.microbatch import Microbatch
from hpcshard.torch.adapting import replaced
from hpcshard.torch.seeding import seeded_for_loading

Refuse = Callable[[str], NoReturn]

_TRANSFER_STREAM = 1
_READS = (
    "a callback reads the {} of a batch that another rank computes. Take it as an argument of "
    "on_train_batch_start or on_train_batch_end, and have those in place before fit"
)


class Transfer:
    """A batch's way from its fetch to the device: seeded, or else past the script's hooks."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._block, self._is_other = trainer, contextlib.ExitStack(), False

    def begin(self, own: Microbatch | None) -> None:
        self._is_other = own is None
        if own:
            self._block.enter_context(seeded_for_loading(own, _TRANSFER_STREAM))
            return
        for owner in (self._trainer.lightning_module, self._trainer.datamodule):
            if is_overridden("on_before_batch_transfer", owner):  # No strategy can pass it by.
                self._block.enter_context(replaced(owner, on_before_batch_transfer=lambda b, _: b))

    def finish(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        is_other, self._is_other = self._is_other, False
        with self._block:
            return batch if is_other else move(batch, *args, **kwargs)

    def close(self) -> None:
        self._block.close()


class OtherBatch:
    """Stands in for a batch that another rank computes, and refuses any use."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._read()

    def _read(self, *_: object) -> NoReturn:
        self._refuse(_READS.format("data"))

    __iter__ = __len__ = __getitem__ = _read


class OtherLoss(Tensor):
    """Stands in for that batch's loss. It allows only what Lightning's loop does to a loss."""

    _refuse: Refuse

    @classmethod
    def made(cls, refuse: Refuse) -> "OtherLoss":
        loss = torch.zeros(()).as_subclass(cls)
        loss._refuse = refuse
        return loss

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = (v for a in args for v in (a if isinstance(a, list | tuple) else [a]))
        loss = next(v for v in (*values, *(kwargs or {}).values()) if isinstance(v, cls))
        if func.__name__ not in ("div", "detach", "clone"):
            loss._refuse(_READS.format("outputs"))
        return loss
