"""What a run's bits depend on besides its state, and the meshes that it has had."""

import sys

import threadpoolctl

from hpcshard.checkpoint.index import Index
from hpcshard.core.version import VERSION
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.state import ResumeHistory

_LIBRARIES = ("numpy", "torch", "cupy")


def environment_of(engine: Engine) -> dict[str, str]:
    facts = {
        "reduction": f"{engine.settings.reduction} (stage {engine.settings.stage})",
        "hardware": engine.device.describe(),
        "hpcshard": VERSION,
    }
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    if pools:
        facts["BLAS threads"] = str(max(pool["num_threads"] for pool in pools))
    if "torch" in facts:
        facts["torch threads"] = str(sys.modules["torch"].get_num_threads())
    return facts


def continue_from(index: Index, engine: Engine) -> None:
    """Carry the history on, and warn of what may change the bits. Collective."""
    world, grid = engine.comms.world, engine.comms.grid
    meshes = [(resize.step, resize.mesh) for resize in index.history]
    resized = () if meshes[-1][1] == grid else ((index.step, grid),)
    engine.restore(engine.counters, ResumeHistory((*meshes, *resized), index.sampler))

    changes = [
        f"{name} was {index.environment[name]} and is now {now}"
        for name, now in environment_of(engine).items()
        if index.environment.get(name, now) != now
    ]
    witness = world.first_rank_with(bool(changes))
    if witness is not None:
        rank, changes = world.broadcast((world.job_rank, changes), witness)
        world.warn(
            f"on rank {rank}, {'; '.join(changes)}. Training goes on from step {index.step}, but "
            "its bits may differ from those of an uninterrupted run"
        )
