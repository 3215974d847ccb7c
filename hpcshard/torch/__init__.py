"""PyTorch models on hpcshard. The names below are public; the modules are internal."""

import sys
from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "hpcshard.torch needs PyTorch. In a clone of hpcshard, run: pip install '.[torch]'",
        name="torch",
    )

from hpcshard.torch import module_state
from hpcshard.torch.data import Loader
from hpcshard.torch.distributed import init_process_group
from hpcshard.torch.evaluation import evaluate
from hpcshard.torch.layers import layer, loss
from hpcshard.torch.optimizer import shard
from hpcshard.torch.seeding import seeded

__all__ = ["Loader", "evaluate", "init_process_group", "layer", "loss", "seeded", "shard"]

# A channels-last model that version 0.1.0 pickled whole names its forward hook by this module.
sys.modules[f"{__name__}.inventory"] = module_state
