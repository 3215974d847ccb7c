"""The arguments of a Run that all ranks must give alike, checked."""

from dataclasses import dataclass

from hpcshard.core.checks import positive, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.pipeline import Pipeline
from hpcshard.sharding.engine import Trainable, engine_of


@dataclass(frozen=True)
class RunSettings:
    """See Run."""

    keep: int
    keep_every: int | None
    save_every: int | None
    max_skipped: int | None
    audit_every: int | None
    save_minutes: float | None
    async_save: bool

    def check(self, opt: Trainable, *, has_sampler: bool) -> None:
        whole_number("keep", self.keep)
        for name in ("keep_every", "save_every", "max_skipped", "audit_every"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value)
        if self.save_minutes is not None:
            positive("save_minutes", self.save_minutes)
        if self.audit_every and not has_sampler:
            raise HpcshardError("audit_every needs to know the microbatches. Pass sampler= to Run")
        has_own_stages = engine_of(opt).comms.grid.pipeline > 1 and not isinstance(opt, Pipeline)
        if self.audit_every and has_own_stages:
            raise HpcshardError("audit_every needs stages that an hpcshard.Pipeline runs")

    @property
    def saves_in_background(self) -> bool:
        return self.async_save and bool(self.save_every or self.save_minutes)
