"""Lets a Trainer's evaluation loop pass over all batches, while a rank computes its own."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

from hpcshard.comm.consensus import Group
from hpcshard.comm.mesh import comms_of
from hpcshard.core.microbatch import Microbatch
from hpcshard.torch.adapting import replaced
from hpcshard.torch.dealing import ELSEWHERE, DealtLoader, dealt_batches, gathered
from hpcshard.torch.seeding import seeded


def plain_loader(loader: Any) -> Any:
    """The DataLoader inside one that accelerate has prepared."""
    return getattr(loader, "base_dataloader", loader)


@contextlib.contextmanager
def dealt_evaluation(
    trainer: Any, dataloader: Any, loss_only: bool, ignore_keys: list[str] | None, prefix: str
) -> Iterator[Any]:
    """Yields a loader for the stock evaluation loop, whose steps then only look up their results.

    The ranks compute a batch each, and share the results, as the loader is read.
    """
    args, mesh, loader = trainer.args, trainer.mesh, plain_loader(dataloader)
    predict, preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
    results: collections.deque[Any] = collections.deque()

    def evaluated(microbatch: Microbatch, batch: Any) -> Any:
        batch, size = send_to_device(batch, args.device), find_batch_size(batch)
        with seeded(microbatch):
            loss, logits, labels = predict(trainer.model, batch, loss_only, ignore_keys=ignore_keys)
            if preprocess is not None and logits is not None:
                logits = preprocess(logits, labels)
        if "inputs" not in args.include_for_metrics:  # Then the loop only counts them.
            batch = {} if size is None else {"samples": torch.empty(size, 0)}
        return batch, (loss, logits, labels)

    def batches(_: Any) -> Iterator[Any]:
        step, world = trainer.state.global_step, comms_of(mesh).world
        is_first = all(f"{prefix}_runtime" not in log for log in trainer.state.log_history)
        dealt = dealt_batches(
            loader, mesh, accumulation=None, first_step=step, seed=args.seed, is_first=is_first
        )
        while some := list(itertools.islice(dealt, mesh.size)):
            own = {one.number: evaluated(one, x) for one, x in some if x is not ELSEWHERE}
            for batch, result in gathered(world, own, len(some), args.device):
                results.append(result)
                yield batch
        gathered(world, {}, 0, args.device)  # Raises if another rank has more.

    def next_result(*_: Any, **__: Any) -> Any:
        return results.popleft()

    with replaced(trainer, prediction_step=next_result, preprocess_logits_for_metrics=None):
        if loader is dataloader:
            yield DealtLoader(loader, batches)
        else:  # Accelerate's wrapper tells the loop of a short last batch.
            with replaced(dataloader, base_dataloader=DealtLoader(loader, batches)):
                yield dataloader


def share_weights(model: torch.nn.Module, world: Group) -> None:
    """Take rank 0's, as `shard` will: a new head is random, and may be unseeded. Collective."""
    tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
    contents = (t.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for t in tensors)
    hashes = [xxhash.xxh3_128_digest(array.data) for array in contents]
    for tensor, *seen in zip(tensors, *world.allgather(hashes), strict=True):
        if len(set(seen)) > 1:
            tensor.copy_(world.broadcast(tensor.cpu()))
