"""Notices training frameworks that drive a plain sharded optimizer as if it were a serial one.

They divide each loss by the number of microbatches, and a sharded step takes the mean again.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from hpcshard.core.errors import HpcshardError


class _Framework(NamedTuple):
    name: str
    modules: tuple[str, ...]
    """Those whose classes run the backward pass."""
    setting: str
    """The path from such an object to its number of microbatches."""
    remedy: str


_FRAMEWORKS = (
    _Framework(
        "transformers' Trainer",
        ("transformers.trainer",),
        "args.gradient_accumulation_steps",
        "use hpcshard.torch.transformers.Trainer in its place, and do not call shard",
    ),
    _Framework(
        "Lightning",
        tuple(
            f"{package}.{module}"
            for package in ("lightning.pytorch", "pytorch_lightning")
            for module in ("loops.optimization.automatic", "loops.fit_loop")
        ),
        "trainer.accumulate_grad_batches",
        "pass strategy=hpcshard.torch.lightning.Strategy(), and do not call shard",
    ),
    _Framework(
        "accelerate",
        ("accelerate.accelerator",),
        "gradient_accumulation_steps",
        "leave the optimizer out of prepare(), call opt.backward(loss) in place of "
        "accelerator.backward(loss), and call opt.step() once for all of a step's microbatches",
    ),
)


def check_loss_is_undivided() -> None:
    """Call it during a backward pass. On a GPU, that runs in another thread than its caller."""
    loaded = [f for f in _FRAMEWORKS if not sys.modules.keys().isdisjoint(f.modules)]
    for top in sys._current_frames().values() if loaded else ():
        stack = list(_stack(top))
        if not any(frame.f_globals.get("__name__") == "torch.autograd" for frame in stack):
            continue
        for framework, caller in _callers(stack):
            value = caller
            for attribute in framework.setting.split("."):
                value = getattr(value, attribute, None)
            if isinstance(value, int) and value > 1:
                raise HpcshardError(
                    f"{framework.name} has divided this loss for {attribute}={value}, but a "
                    f"sharded step takes the mean itself, so the gradient would be {value} times "
                    f"too small. Instead, {framework.remedy}"
                )


def framework_advice() -> str:
    """The end of an error's message, if a framework made the call that failed."""
    for framework, _ in _callers(list(_stack(sys._getframe()))):
        return f". With {framework.name}, {framework.remedy}"
    return ""


def _callers(stack: list[FrameType]) -> Iterator[tuple[_Framework, object]]:
    for framework in _FRAMEWORKS:
        for frame in stack:
            if frame.f_globals.get("__name__") in framework.modules:
                yield framework, frame.f_locals.get("self")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
