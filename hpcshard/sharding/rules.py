"""Update rules, with PyTorch's argument names, defaults and formulas, and learning-rate schedules.

An elementwise rule is a frozen dataclass of hyperparameters. Its arithmetic is an UpdateRule, which
UPDATE_RULES names for it. Any other needs whole tensors, and a WholeOptimizer runs it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from hpcshard.core.checks import listed, non_negative, one_of, whole_number
from hpcshard.core.dtypes import Array, HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Column, Device, Formula, Operands

LearningRate: TypeAlias = float | Callable[[int], float]
"""A number, or a function of the number of steps taken so far."""


@dataclass(frozen=True)
class Adam:
    """Adam, as in torch.optim.Adam.

    Args:
        lr: The learning rate, or a function from the number of steps taken to it.
        betas: The decay rates of the gradient's running mean, and of its square's.
        eps: Added to the root of the latter.
        weight_decay: So many times the weight is added to the gradient.
        amsgrad: Divide by the root of the largest mean square so far, which takes a third moment.
        maximize: Go up the gradient.
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    amsgrad: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        _normalize(self, "eps", "weight_decay")
        one_of("amsgrad", self.amsgrad, (False, True))
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise HpcshardError(f"betas must be a pair of numbers, not {self.betas!r}")
        betas = tuple(non_negative("each of betas", beta) for beta in self.betas)
        if max(betas) >= 1:
            raise HpcshardError(f"betas must each be below 1, not {self.betas!r}")
        object.__setattr__(self, "betas", betas)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, as in torch.optim.AdamW.

    Args:
        lr: The learning rate, or a function from the number of steps taken to it.
        betas: The decay rates of the gradient's running mean, and of its square's.
        eps: Added to the root of the latter.
        weight_decay: Each update shrinks the weight by `lr` times this share.
        amsgrad: Divide by the root of the largest mean square so far, which takes a third moment.
        maximize: Go up the gradient.
    """

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as in torch.optim.SGD.

    Args:
        lr: The learning rate, or a function from the number of steps taken to it.
        momentum: The share of the last velocity that is kept. With 0 the rule has no state.
        dampening: The share of the gradient that is left out of the velocity.
        weight_decay: So many times the weight is added to the gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Go up the gradient.
    """

    lr: LearningRate = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        _normalize(self, "momentum", "dampening", "weight_decay")
        one_of("nesterov", self.nesterov, (False, True))
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise HpcshardError("nesterov=True needs a momentum above 0 and a dampening of 0")


class TensorRule(Protocol):
    """A rule of the user's own, which updates one whole tensor at a time."""

    @property
    def lr(self) -> LearningRate: ...

    def update(self, weight: Array, gradient: Array, state: dict[str, Any], lr: float) -> None:
        """Change `weight` and `state` in place. See Muon.update."""


class WholeOptimizer(Protocol):
    """Updates whole tensors, and keeps the state of those that this rank holds."""

    name: str
    """As checkpoints store it."""
    replicated: bool
    """Whether one tensor's update may depend on another, so that every replica holds them all."""

    def cost(self, name: str, shape: tuple[int, ...]) -> float:
        """The time of a tensor's update, in that of one element's under an elementwise rule."""

    def step(self, weights: Mapping[str, Array], gradients: Mapping[str, Array], step: int) -> None:
        """Update, in place, those of this rank's `weights` that have `gradients`."""

    def dump(self, name: str) -> dict[str, Any]:
        """A tensor's state, as values that a checkpoint can hold. Arrays may be the live ones."""

    def restore(self, name: str, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Delegated:
    """The rule of a parameter group that another library's optimizer updates."""

    optimizer: WholeOptimizer
    lr: float
    settings: str
    """The group's hyperparameters, for ranks to compare."""


Rule: TypeAlias = Adam | SGD | TensorRule | Delegated


class Case(NamedTuple):
    """What the tensors that are updated alike in a step have in common."""

    rule: Any
    lr: float
    updates: int
    """How many they have had."""


class UpdateRule(Protocol):
    """The arithmetic and the state of one kind of rule."""

    @property
    def name(self) -> str:
        """As checkpoints store it. Rules of one name can go on from each other's state."""

    @property
    def title(self) -> str:
        """For messages."""

    def moments(self, rule: Any) -> tuple[str, ...]:
        """The names of the state that it keeps for each element. All start at zero."""

    def prepare(
        self, device: Device, cases: Sequence[Case], case_of: HostArray, scale: float
    ) -> Callable[[Operands], None]:
        """This step's update of any one slice, whose gradient is `scale` times its sums.

        `case_of` gives each tensor's index into `cases`, or -1 if it must be left alone.
        """


@dataclass(frozen=True)
class FusedRule:
    """Implements UpdateRule by one of the devices' kernels, which take a row for each case."""

    name: str
    title: str
    formula: Formula
    moments: Callable[[Any], tuple[str, ...]]
    coefficients: Callable[[Any, float, int], dict[Column, float]]

    def prepare(
        self, device: Device, cases: Sequence[Case], case_of: HostArray, scale: float
    ) -> Callable[[Operands], None]:
        values = np.zeros((len(cases), len(Column)))
        for row, case in zip(values, cases, strict=True):
            coefficients = self.coefficients(*case)
            row[list(coefficients)] = list(coefficients.values())
            row[Column.SCALE] = -scale if getattr(case.rule, "maximize", False) else scale
        rows, table = device.upload(case_of), device.upload(values)
        return lambda operands: device.update(self.formula, operands, rows, table)


def _adam_coefficients(rule: Adam, lr: float, updates: int) -> dict[Column, float]:
    (beta1, beta2), is_decoupled = rule.betas, isinstance(rule, AdamW)
    return {
        Column.L2_DECAY: 0.0 if is_decoupled else rule.weight_decay,
        Column.SHRINK: 1 - lr * rule.weight_decay if is_decoupled else 1.0,
        Column.STEP_SIZE: lr / (1 - beta1 ** (updates + 1)),
        Column.FIRST_RATE: 1 - beta1,
        Column.MOMENTUM: beta2,
        Column.SECOND_RATE: 1 - beta2,
        Column.SECOND_CORRECTION: 1 / math.sqrt(1 - beta2 ** (updates + 1)),
        Column.EPS: rule.eps,
    }


def _sgd_coefficients(rule: SGD, lr: float, updates: int) -> dict[Column, float]:
    return {
        Column.L2_DECAY: rule.weight_decay,
        Column.STEP_SIZE: lr,
        Column.FIRST_RATE: 1 - rule.dampening,
        Column.MOMENTUM: rule.momentum,
        Column.NESTEROV: bool(rule.nesterov),
        Column.IS_FIRST_UPDATE: updates == 0,
    }


def _sgd_moments(rule: SGD) -> tuple[str, ...]:
    return ("momentum_buffer",) if rule.momentum else ()


_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
UPDATE_RULES: dict[type, UpdateRule] = {
    Adam: FusedRule("adam", "Adam or AdamW", "adam", lambda _: _ADAM_MOMENTS, _adam_coefficients),
    SGD: FusedRule("sgd", "SGD", "sgd", _sgd_moments, _sgd_coefficients),
}
_AMSGRAD = FusedRule(
    "amsgrad",
    "Adam or AdamW with amsgrad",
    "amsgrad",
    lambda _: (*_ADAM_MOMENTS, "max_exp_avg_sq"),
    _adam_coefficients,
)
WHOLE = FusedRule("whole", "", "store", lambda _: (), lambda *_: {})
"""For the slices of whole tensors, whose sums have been replaced by their new weights."""


def update_rule_of(rule: object) -> UpdateRule:
    has_update = callable(getattr(rule, "update", None)) and hasattr(rule, "lr")
    if isinstance(rule, Delegated) or (has_update and not isinstance(rule, type)):
        return WHOLE
    if isinstance(rule, Adam) and rule.amsgrad:
        return _AMSGRAD
    for kind in type(rule).__mro__:
        if kind in UPDATE_RULES:
            return UPDATE_RULES[kind]
    raise HpcshardError(
        f"rule must be an hpcshard.AdamW, Adam or SGD object, or a Muon, or one of your own with "
        f"`lr` and `update(weight, gradient, state, lr)`, not {rule!r}"
    )


def title_of(name: str) -> str:
    """For messages: the rule that a checkpoint knows by `name`."""
    titles = {rule.name: rule.title for rule in (*UPDATE_RULES.values(), _AMSGRAD)}
    return titles.get(name, "Muon" if name == "muon" else name)


def count_slot(name: str, updates: int) -> dict[str, HostArray]:
    """What torch keeps beside the moments of the fused rule that has this `name`."""
    return {} if name == "sgd" else {"step": np.array(updates, np.float32)}


def moments_of(rules: Sequence[Rule]) -> dict[str, tuple[str, ...]]:
    """By the name of an UpdateRule: the state that serves all of its parameter groups."""
    found = [(update_rule_of(rule).name, update_rule_of(rule).moments(rule)) for rule in rules]
    return dict(sorted(found, key=lambda item: len(item[1])))


def learning_rate(rule: Rule, step: int) -> float:
    if isinstance(rule, Delegated):
        return rule.lr
    lr = rule.lr
    return non_negative(f"lr({step})", lr(step)) if callable(lr) else non_negative("lr", lr)


def overridden(rule: Any, pattern: str, settings: Any) -> Rule:
    """The rule of the parameter group that `pattern` names: its own, or `rule` with changes."""
    known = [field.name for field in fields(rule)] if is_dataclass(rule) else []
    if isinstance(settings, Mapping) and set(settings) <= set(known):
        return cast(Rule, replace(rule, **settings) if settings else rule)
    try:
        update_rule_of(settings)
    except HpcshardError:
        changes = f"a dict with keys among {listed(known)}, or " if known else ""
        raise HpcshardError(
            f"groups[{pattern!r}] must be {changes}a rule, not {settings!r}"
        ) from None
    return cast(Rule, settings)


def comparable(rule: Rule) -> str:
    """The rule as text that is equal on ranks that agree. Schedules are compared at each step."""
    if isinstance(rule, Delegated):
        return f"{rule.optimizer.name}({rule.settings})"
    return f"{type(rule).__name__}({plain_values(getattr(rule, '__dict__', {}))})"


def plain_values(values: Mapping[str, Any]) -> str:
    """As text, in which anything but numbers, strings and tuples of them has only its kind."""

    def shown(value: Any) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(shown, value))
        if value is None or isinstance(value, int | float | str):
            return value
        return "a function" if callable(value) else f"a {type(value).__name__}"

    return ", ".join(f"{name}={shown(value)}" for name, value in values.items())


def _normalize(rule: Adam | SGD, *names: str) -> None:
    one_of("maximize", rule.maximize, (False, True))
    # As Python floats: a NumPy float32 would drag the coefficients down to its precision.
    for name in names if callable(rule.lr) else ("lr", *names):
        object.__setattr__(rule, name, non_negative(name, getattr(rule, name)))


def cosine_schedule(
    peak: float, steps: int, *, warmup: int = 0, final: float = 0.0
) -> Callable[[int], float]:
    """A learning rate that rises linearly, and then falls along a cosine.

    Args:
        peak: The highest rate.
        steps: The step from which on the rate is `final`.
        warmup: For how many steps it rises.
        final: The rate at the end.
    """
    return _schedule(peak, steps, warmup, final, lambda done: (1 + math.cos(math.pi * done)) / 2)


def linear_schedule(
    peak: float, steps: int, *, warmup: int = 0, final: float = 0.0
) -> Callable[[int], float]:
    """A learning rate that rises linearly, and then falls linearly.

    Args:
        peak: The highest rate.
        steps: The step from which on the rate is `final`.
        warmup: For how many steps it rises.
        final: The rate at the end.
    """
    return _schedule(peak, steps, warmup, final, lambda done: 1 - done)


def _schedule(
    peak: float, steps: int, warmup: int, final: float, remaining: Callable[[float], float]
) -> Callable[[int], float]:
    peak, final = non_negative("peak", peak), non_negative("final", final)
    steps, warmup = whole_number("steps", steps), whole_number("warmup", warmup, minimum=0)

    def lr(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        if step >= steps:
            return final
        return final + (peak - final) * remaining((step - warmup) / (steps - warmup))

    return lr
