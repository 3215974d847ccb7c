"""Sharded training over MPI that resumes on any rank count with the same bits.

The names below are public, and so are those of `hpcshard.torch`. Every other module is internal.
"""

import importlib
import os
from typing import TYPE_CHECKING

from hpcshard.comm import abort as _abort
from hpcshard.comm import runtime as _runtime
from hpcshard.core.version import VERSION

__version__ = VERSION

if _runtime.launched_tasks(os.environ):  # A rank can fail before it reaches Mesh().
    _abort.abort_job_on_failure()

if os.environ.get("HPCSHARD_CHECK"):  # A script may clear its folder before it opens a Run.
    importlib.import_module("hpcshard.core.write_guard").guard_checkpoints()

# Each name is imported on first use, so that the command starts without NumPy or HDF5.
_HOMES = {
    "SGD": "sharding.rules",
    "Adam": "sharding.rules",
    "AdamW": "sharding.rules",
    "HpcshardError": "core.errors",
    "LossScale": "sharding.loss_scale",
    "Mesh": "comm.mesh",
    "Muon": "sharding.muon",
    "Pipeline": "pipeline.pipeline",
    "Run": "training.run",
    "Sampler": "training.sampler",
    "ShardedOptimizer": "sharding.optimizer",
    "auto_mesh": "training.auto_mesh",
    "cosine_schedule": "sharding.rules",
    "evaluate": "training.evaluation",
    "linear_schedule": "sharding.rules",
    "load": "checkpoint.api",
    "load_weights": "checkpoint.api",
    "read_weights": "checkpoint.api",
    "save": "checkpoint.api",
}

if TYPE_CHECKING:
    from hpcshard.checkpoint.api import load as load
    from hpcshard.checkpoint.api import load_weights as load_weights
    from hpcshard.checkpoint.api import read_weights as read_weights
    from hpcshard.checkpoint.api import save as save
    from hpcshard.comm.mesh import Mesh as Mesh
    from hpcshard.core.errors import HpcshardError as HpcshardError
    from hpcshard.pipeline.pipeline import Pipeline as Pipeline
    from hpcshard.sharding.loss_scale import LossScale as LossScale
    from hpcshard.sharding.muon import Muon as Muon
    from hpcshard.sharding.optimizer import ShardedOptimizer as ShardedOptimizer
    from hpcshard.sharding.rules import SGD as SGD
    from hpcshard.sharding.rules import Adam as Adam
    from hpcshard.sharding.rules import AdamW as AdamW
    from hpcshard.sharding.rules import cosine_schedule as cosine_schedule
    from hpcshard.sharding.rules import linear_schedule as linear_schedule
    from hpcshard.training.auto_mesh import auto_mesh as auto_mesh
    from hpcshard.training.evaluation import evaluate as evaluate
    from hpcshard.training.run import Run as Run
    from hpcshard.training.sampler import Sampler as Sampler
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module("hpcshard.torch")
        if name not in _HOMES:
            raise AttributeError(f"module 'hpcshard' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"hpcshard.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*_HOMES, "torch", "__version__"})
