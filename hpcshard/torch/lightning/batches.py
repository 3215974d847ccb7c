"""What Lightning's loops get in place of a DataLoader, and of other ranks' batches and losses."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader

from hpcshard.core.microbatch import Microbatch
from hpcshard.torch.lightning.effects import replaced
from hpcshard.torch.seeding import seeded_for_loading

Refuse = Callable[[str], NoReturn]

_TRANSFER_STREAM = 1
_READS = (
    "a hook reads the {} of a batch that another rank computes. Do that in training_step, and "
    "pass the results on with self.log, a metric or a list"
)


class DealtLoader:
    """A loader whose passes `deal` makes. Its length and public attributes are the original's."""

    def __init__(self, original: Any, deal: Callable[[Any], Iterator[Any]]) -> None:
        self.original, self._deal = original, deal

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        return self._deal(self.original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)


def cut_short(loader: Any, batches: int) -> Any:
    """A loader whose sampler is asked for no more than Lightning's would be.

    A RandomSampler draws once more as it ends, which changes the next epoch's order.
    """
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return loader
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    short = copy.copy(loader)
    vars(short)["batch_sampler"] = _First(loader.batch_sampler, batches + ahead)
    return short


class _First:
    def __init__(self, order: Any, count: int) -> None:
        self._order, self._count = order, count

    def __len__(self) -> int:
        return min(len(self._order), self._count)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._order, self._count)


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
