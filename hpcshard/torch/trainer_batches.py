"""Lets a Hugging Face Trainer's loops pass over all batches, while a rank computes its own."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

from hpcshard.comm.consensus import Group
from hpcshard.comm.mesh import comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.torch.dealing import ELSEWHERE, dealt_batches
from hpcshard.torch.seeding import seeded


class LoaderProxy:
    """A loader in all but its batches, which `batches` makes for each pass."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def plain_loader(loader: Iterable[Any]) -> Iterable[Any]:
    """The DataLoader inside one that accelerate has prepared."""
    return getattr(loader, "base_dataloader", loader)


def gathered(
    compute: Callable[[Microbatch, Any], Any], dealt: Sequence[tuple[Microbatch, Any]], world: Group
) -> list[Any]:
    """The result for each dealt batch, from the rank that has it. Collective."""
    own = {at: compute(*pair) for at, pair in enumerate(dealt) if pair[1] is not ELSEWHERE}
    counts, shares = zip(*world.allgather((len(dealt), own)), strict=True)
    if len(set(counts)) > 1:
        raise HpcshardError(
            "the data set ends sooner on some ranks than on others. Give every rank all of it"
        )
    results = {at: result for share in shares for at, result in share.items()}
    return [results[at] for at in range(len(dealt))]


@contextlib.contextmanager
def dealt_evaluation(
    trainer: Any, dataloader: Any, loss_only: bool, ignore_keys: list[str] | None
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
        return send_to_device((batch, (loss, logits, labels)), "cpu")

    def batches() -> Iterator[Any]:
        step, world = trainer.state.global_step, comms_of(mesh).world
        dealt = dealt_batches(loader, mesh, accumulation=None, first_step=step, seed=args.seed)
        while some := gathered(evaluated, list(itertools.islice(dealt, mesh.size)), world):
            for batch, result in some:
                results.append(result)
                yield batch

    def next_result(*_: Any, **__: Any) -> Any:
        return send_to_device(results.popleft(), args.device)

    with replaced(trainer, prediction_step=next_result, preprocess_logits_for_metrics=None):
        if loader is dataloader:
            yield LoaderProxy(loader, batches)
        else:  # Accelerate's wrapper tells the loop of a short last batch.
            with replaced(dataloader, base_dataloader=LoaderProxy(loader, batches)):
                yield dataloader


def share_weights(model: torch.nn.Module, world: Group) -> None:
    """Take rank 0's, as `shard` will: a new head is random, and may be unseeded. Collective."""
    tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
    contents = (t.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for t in tensors)
    hashes = [xxhash.xxh3_128_digest(array.data) for array in contents]
    for tensor, *seen in zip(tensors, *world.allgather(hashes), strict=True):
        if len(set(seen)) > 1:
            tensor.copy_(world.broadcast(tensor.cpu()))


@contextlib.contextmanager
def replaced(owner: object, **values: Any) -> Iterator[None]:
    """A block in which an object has other attributes."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
