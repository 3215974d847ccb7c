"""The optimizer's options, checked, in one immutable record."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from hpcshard.core.checks import is_scalar, one_of, positive
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.loss_scale import LossScale
from hpcshard.sharding.rules import Rule, comparable, moments_of, overridden, update_rule_of

MIB = 1 << 20


@dataclass(frozen=True)
class Settings:
    """The options of ShardedOptimizer, whose docstring describes them, and `overlap`."""

    rules: tuple[Rule, ...]
    """The default rule, then each parameter group's."""
    group_patterns: dict[str, int]
    """In order of precedence, each with its index into `rules`."""
    clip_norm: float | None
    bucket_bytes: int | None
    measures_buckets: bool
    stage: int
    reduction: str
    ties: dict[str, str]
    frozen: tuple[str, ...]
    loss_scale: LossScale | float
    offload: bool
    overlap: bool

    @classmethod
    def checked(
        cls,
        rule: Rule,
        *,
        clip_norm: float | None = None,
        comm_buffer_mb: float | str | None = None,
        stage: int = 2,
        reduction: str = "ordered",
        ties: Mapping[str, str] | None = None,
        groups: Mapping[str, Mapping[str, Any] | Rule] | None = None,
        frozen: str | Collection[str] | None = None,
        loss_scale: LossScale | float | str | None = None,
        offload: bool = False,
        overlap: bool = False,
    ) -> "Settings":
        update_rule_of(rule)
        one_of("stage", stage, (1, 2))
        one_of("reduction", reduction, ("ordered", "native"))
        one_of("offload", offload, (False, True))
        one_of("overlap", overlap, (False, True))
        ties, groups = _by_name("ties", ties), _by_name("groups", groups)
        _names("ties", ties.values())
        is_unclipped = clip_norm is None or (is_scalar(clip_norm) and clip_norm == math.inf)
        if isinstance(frozen, str):
            frozen = [frozen]
        scaling = _scaling(loss_scale)
        is_auto = isinstance(comm_buffer_mb, str)
        if is_auto and comm_buffer_mb != "auto":
            raise HpcshardError(
                f"comm_buffer_mb must be a number or 'auto', not {comm_buffer_mb!r}"
            )
        is_given = not is_auto and comm_buffer_mb is not None
        megabytes = positive("comm_buffer_mb", comm_buffer_mb) if is_given else None
        return cls(
            rules=(rule, *(overridden(rule, *group) for group in groups.items())),
            group_patterns={pattern: index for index, pattern in enumerate(groups, 1)},
            clip_norm=None if is_unclipped else positive("clip_norm", clip_norm),
            bucket_bytes=None if megabytes is None else int(min(megabytes, MIB) * MIB),
            measures_buckets=is_auto,
            stage=int(stage),
            reduction=reduction,
            ties=ties,
            frozen=_names("frozen", () if frozen is None else frozen),
            loss_scale=scaling,
            offload=bool(offload),
            overlap=bool(overlap),
        )

    @property
    def sends_sums(self) -> bool:
        """Whether half-precision gradients are widened before they travel."""
        return self.stage == 1 or self.reduction == "native"

    @property
    def moments(self) -> dict[str, tuple[str, ...]]:
        return moments_of(self.rules)

    def facts(self) -> dict[str, object]:
        """What all ranks must agree on, under the names that users know."""
        facts = dict(vars(self))
        facts["rule"] = [comparable(rule) for rule in facts.pop("rules")]
        facts["groups"] = facts.pop("group_patterns")
        facts["comm_buffer_mb"] = facts.pop("bucket_bytes") and (self.bucket_bytes or 0) / MIB
        if facts.pop("measures_buckets"):
            facts["comm_buffer_mb"] = "auto"
        return facts


def _scaling(option: LossScale | float | str | None) -> LossScale | float:
    if isinstance(option, str):
        if option != "dynamic":
            raise HpcshardError(
                f"loss_scale must be 'dynamic', a LossScale or a number, not {option!r}"
            )
        return LossScale()
    if isinstance(option, LossScale):
        return option
    return 1.0 if option is None else positive("loss_scale", option)


def _names(option: str, names: Collection[str]) -> tuple[str, ...]:
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise HpcshardError(f"{option} must hold parameter names as strings, not {names!r}")
    return tuple(sorted(map(str, names)))


def _by_name(option: str, mapping: Mapping[str, Any] | None) -> dict[str, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise HpcshardError(f"{option} must be a dict keyed by parameter name, not {mapping!r}")
    _names(option, list(mapping or ()))
    return dict(mapping or {})
