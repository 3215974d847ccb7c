"""Who takes part, and with which settings."""

from dataclasses import dataclass, field, replace

FLOOR = "Passes alone"
NAMES = {
    "hpcshard": "hpcshard",
    "stage1": "hpcshard, stage=1",
    "presum": "hpcshard, presum",
    "overlap": "hpcshard, presum and overlap",
    "floor": FLOOR,
    "ddp": "DDP + fused AdamW",
    "zero": "ZeroRedundancyOptimizer",
    "fsdp2": "FSDP2",
    "hybrid": "FSDP2, hybrid sharding",
    "deepspeed": "DeepSpeed ZeRO-2",
}
WITH_ANY_OPTIMIZER = {"hpcshard": "hpcshard", "ddp": "DDP", "zero": NAMES["zero"]}
TUNABLES = {
    "hugetlb": 1,
    "arena_max": 1,
    "mmap_max": 0,
    "trim_threshold": 1 << 36,
    "tcache_count": 0,
}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in TUNABLES.items())}
"""For all alike. Freed memory is kept and merged, which spares the peers many page faults."""


@dataclass(frozen=True)
class Contender:
    name: str
    system: str
    """'module:function', as in contest.systems."""
    settings: dict = field(default_factory=dict)
    needs: str = "torch"
    env: dict = field(default_factory=dict)

    @property
    def is_ours(self):
        return self.needs == "hpcshard"

    def but(self, name=None, **settings):
        """The same with other settings. Names in capitals are environment variables."""
        env = {key: str(settings.pop(key)) for key in list(settings) if key.isupper()}
        return replace(
            self, name=name or self.name, settings=self.settings | settings, env=self.env | env
        )


def contenders_for(case, ranks_a_node=1):
    """Each with the best settings that trials with duel.py have found."""
    replicated = {"gradient_as_bucket_view": True}
    blocks_per_group = 0 if case.workload == "small" else 2  # 0 leaves all in the root's group.
    fsdp2 = {"reshard_after_forward": False, "blocks_per_group": blocks_per_group}
    deepspeed = {"reduce_bucket_size": 5_000_000}
    presum = {"presum": case.microbatches * ranks_a_node}  # One part for each node.
    env = ALLOCATOR if case.is_tuned else {}
    systems = {
        "hpcshard": ("hpcshard", {}, "hpcshard"),
        "stage1": ("hpcshard", {"stage": 1}, "hpcshard"),
        "presum": ("hpcshard", presum, "hpcshard"),
        "overlap": ("hpcshard", presum | {"overlap": True}, "hpcshard"),
        "floor": ("passes_alone", {}, "torch"),
        "ddp": ("ddp", replicated, "torch"),
        "zero": ("zero", replicated | {"parameters_as_bucket_view": True}, "torch"),
        "fsdp2": ("fsdp2", fsdp2, "torch"),
        "hybrid": ("fsdp2", fsdp2 | {"nodes": 2}, "torch"),
        "deepspeed": ("deepspeed", deepspeed, "deepspeed"),
    }
    contenders = {
        key: Contender(NAMES[key], f"contest.systems:{function}", settings, needs, env)
        for key, (function, settings, needs) in systems.items()
    }
    if case.optimizer == "adamw":
        return contenders
    return {
        key: contenders[key].but(name, optimizer=case.optimizer)
        for key, name in WITH_ANY_OPTIMIZER.items()
    }
