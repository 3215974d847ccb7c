"""Loss scaling. Users' pickles name this module."""

from dataclasses import dataclass

from hpcshard.core.checks import positive, whole_number
from hpcshard.core.errors import HpcshardError

# A long run of skipped or of tiny gradients must not take the scale to zero or infinity.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**64


@dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale, which keeps small float16 gradients from rounding to zero.

    Args:
        init_scale: The scale of the first step.
        growth_factor: What it is multiplied by after `growth_interval` good steps in a row.
        backoff_factor: What it is multiplied by after a step that overflowed, and was skipped.
        growth_interval: See `growth_factor`. All four are as in PyTorch's GradScaler.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        for name in ("init_scale", "growth_factor", "backoff_factor"):
            object.__setattr__(self, name, positive(name, getattr(self, name)))
        whole_number("growth_interval", self.growth_interval)
        if self.growth_factor < 1 or self.backoff_factor >= 1:
            raise HpcshardError(
                "growth_factor must be at least 1 and backoff_factor below 1, "
                f"not {self.growth_factor} and {self.backoff_factor}"
            )


def next_scale(
    scaling: LossScale, scale: float, good_steps: int, *, skipped: bool
) -> tuple[float, int]:
    """The scale after a step, and the good steps since it last changed."""
    if skipped:
        return max(scale * scaling.backoff_factor, _SMALLEST), 0
    if good_steps + 1 >= scaling.growth_interval:
        return min(scale * scaling.growth_factor, _LARGEST), 0
    return scale, good_steps + 1
