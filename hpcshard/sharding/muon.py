"""Muon for NumPy and CuPy arrays."""

import math
from dataclasses import dataclass
from typing import Any

from hpcshard.core.checks import is_scalar, non_negative, one_of, positive, whole_number
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.rules import LearningRate

_FLOPS_AN_ELEMENT = 1000  # As many as a matrix product does while an elementwise update does one.


@dataclass(frozen=True)
class Muon:
    """Momentum that is orthogonalized by Newton-Schulz, as in torch.optim.Muon. For matrices only.

    It iterates in float32, or in float64 for such weights, where torch does in bfloat16.

    Args:
        lr: The learning rate, or a function from the number of steps taken to it.
        weight_decay: Each update shrinks the weight by `lr` times this share.
        momentum: The decay rate of the gradient's running mean.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: Of the first, third and fifth power in an iteration.
        eps: The least norm that an update is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: "original", the default, multiplies the rate by the root of rows / columns if
            that is above 1. "match_rms_adamw" multiplies it by 0.2 times the longer side's root.
    """

    lr: LearningRate = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def __post_init__(self) -> None:
        one_of("nesterov", self.nesterov, (False, True))
        one_of("adjust_lr_fn", self.adjust_lr_fn, (None, "original", "match_rms_adamw"))
        given = self.ns_coefficients
        if not isinstance(given, tuple | list) or list(map(is_scalar, given)) != [True] * 3:
            raise HpcshardError(f"ns_coefficients must be three numbers, not {given!r}")
        checked = {
            "lr": self.lr if callable(self.lr) else non_negative("lr", self.lr),
            "weight_decay": non_negative("weight_decay", self.weight_decay),
            "momentum": non_negative("momentum", self.momentum),
            "ns_coefficients": tuple(map(float, given)),
            "eps": positive("eps", self.eps),
            "ns_steps": whole_number("ns_steps", self.ns_steps, minimum=0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def update(self, weight: Array, gradient: Array, state: dict[str, Any], lr: float) -> None:
        """Take one step of one matrix, as any rule of your own does.

        Args:
            weight: Changed in place.
            gradient: The step's mean, which may be overwritten.
            state: This matrix's own. Empty at first.
            lr: This step's learning rate.
        """
        if not state:
            state["momentum_buffer"] = gradient * 0
        mean = state["momentum_buffer"]
        mean += (gradient - mean) * (1 - self.momentum)
        direction = gradient + (mean - gradient) * self.momentum if self.nesterov else mean
        rows, columns = weight.shape
        if self.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / max(columns, 1)))
        weight *= 1 - lr * self.weight_decay
        weight -= (lr * factor) * self._orthogonalized(direction)

    def _orthogonalized(self, matrix: Array) -> Array:
        is_tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.T if is_tall else matrix
        x = x / ((x * x).sum() ** 0.5).clip(self.eps, None).astype(x.dtype)
        a, b, c = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x.T if is_tall else x


def muon_cost(shape: tuple[int, ...], iterations: int) -> float:
    """The time of a matrix's update, in that of one element's under an elementwise rule."""
    short, long = sorted(shape)
    return short * long + iterations * short**2 * (4 * long + 2 * short) / _FLOPS_AN_ELEMENT
