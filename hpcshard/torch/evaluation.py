"""`hpcshard.evaluate` for a module and a torch data set."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.torch import workers
from hpcshard.torch.data import Microbatches, check_options
from hpcshard.torch.optimizer import default_mesh
from hpcshard.torch.seeding import seeded
from hpcshard.training.evaluation import combined, own_microbatches


def evaluate(
    model: nn.Module,
    dataset: Any,
    metric: Callable[[Any], Any],
    mesh: Mesh | None = None,
    *,
    microbatch: int,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    **options: Any,
) -> Any:
    """A metric over a whole data set, the same on every rank and on any mesh. Collective.

    Args:
        model: It is in evaluation mode meanwhile, and autograd is off.
        dataset: A map-style data set. Each sample counts once.
        metric: Gets a collated microbatch, and returns what `hpcshard.evaluate` takes: a mean,
            `(mean, weight)`, a tensor with rows to keep, or a dict of these.
        mesh: The ranks that share the work. By default, all of them.
        microbatch: The samples of one call. The last may have fewer.
        collate_fn: Makes a microbatch of a list of samples. Torch's `default_collate` by default.
        options: Those of torch's DataLoader, such as `num_workers`.
    """
    comms = comms_of(default_mesh() if mesh is None else mesh)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise HpcshardError(
            f"a {type(dataset).__name__} cannot be dealt by index. Pass a map-style data set with "
            "a length, such as a list of its samples"
        )
    if not isinstance(model, nn.Module):
        raise HpcshardError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    check_options(options)
    microbatches = Microbatches(dataset, collate_fn or default_collate)
    own = own_microbatches(len(dataset), comms, microbatch)

    def results() -> Iterator[tuple[Microbatch, Any]]:
        loader = workers.loader_of(microbatches, sampler=own, **options)
        for one, batch in zip(own, workers.start(loader) if own else (), strict=True):
            with seeded(one):
                result = metric(batch)
            yield one, result

    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            return combined(results(), comms)
    finally:
        for module, training in modes:  # Parents first. A module's `train` may do more than mark.
            if module.training != training:
                module.train(training)
