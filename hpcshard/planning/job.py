"""What is to be trained, as far as its cost goes. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hpcshard.core.dtypes import DTYPES, is_half, wide
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.layout import Tensor
from hpcshard.sharding.model import first_matches

MOST_LAYERS = 256

_WIDTH_PER_LAYER = 128  # As in GPT-3 and its kin.
_SAVED_PER_WIDTH = 17  # The values that a transformer block keeps of a token, over its width.


@dataclass(frozen=True)
class Layer:
    """Its gradients are taken to be held together, and handed over before the next layer's."""

    tensors: tuple[Tensor, ...]
    flops: float
    """Of the forward pass over one microbatch."""
    saved: int = 0
    """The bytes that it keeps of a microbatch for the backward pass."""
    output: int = 0
    """The bytes that it hands to the next layer. As many come back."""

    @cached_property
    def bytes(self) -> int:
        return _bytes(self.tensors)


class Sizes(NamedTuple):
    """The bytes of a layer before they are split over the replicas, without padding."""

    weights: int
    sums: int
    state: int


@dataclass(frozen=True)
class Job:
    """The options are those of `Pipeline` and `ShardedOptimizer`."""

    layers: tuple[Layer, ...]
    microbatches: int
    """Of one step, over all replicas."""
    ties: Mapping[str, str] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    moments: int = 2
    stage: int = 2
    reduction: str = "ordered"
    schedule: str = "1f1b"
    chunks: int = 1
    recompute: bool = False
    costs: Sequence[float] | None = None
    bucket_bytes: int | None = None

    @cached_property
    def elements(self) -> dict[str, int]:
        """The number of parameters of each dtype."""
        counts: dict[str, int] = {}
        for tensor in (tensor for layer in self.layers for tensor in layer.tensors):
            if tensor.name not in self.ties:
                counts[tensor.dtype] = counts.get(tensor.dtype, 0) + tensor.size
        return counts

    @cached_property
    def layer_sizes(self) -> list[Sizes]:
        """A tied weight counts in the layer that has it under its own name."""
        own = [[t for t in layer.tensors if t.name not in self.ties] for layer in self.layers]
        frozen = first_matches("frozen", self.frozen, [t.name for some in own for t in some])
        sizes = []
        for tensors in own:
            trained = [tensor for tensor in tensors if tensor.name not in frozen]
            sums = [(t.size * DTYPES[wide(t.dtype)].itemsize, is_half(t.dtype)) for t in trained]
            state = sum(size * (self.moments + has_master) for size, has_master in sums)
            sizes.append(Sizes(_bytes(tensors), sum(size for size, _ in sums), state))
        return sizes

    @property
    def parameters(self) -> int:
        return sum(self.elements.values())

    @property
    def dtype(self) -> str:
        """That of most parameters."""
        return max(self.elements, key=self.elements.__getitem__, default="float32")

    @property
    def longest_pipeline(self) -> int:
        return len(self.layers) // self.chunks

    @property
    def sends_sums(self) -> bool:
        return self.stage == 1 or self.reduction == "native"

    def rounds(self, replicas: int) -> int:
        """The microbatches of the replicas that have most."""
        return Assignment(replicas).rounds(self.microbatches)


def transformer(
    parameters: int, dtype: str = "bfloat16", *, layers: int | None = None, tokens: int = 2048
) -> tuple[Layer, ...]:
    """Equal blocks of 12 x width² parameters. `tokens` are those of a microbatch."""
    if layers is None:
        usual = (parameters / (12 * _WIDTH_PER_LAYER**2)) ** (1 / 3)
        layers = min(max(4 * round(usual / 4), 1), 128)
    each, rest = divmod(parameters, layers)
    return tuple(
        block(_matrices(number, each + (number < rest), dtype), tokens) for number in range(layers)
    )


def block(tensors: Sequence[Tensor], tokens: int, width: int | None = None) -> Layer:
    """A layer that costs what a transformer block with these tensors would."""
    size = sum(tensor.size for tensor in tensors)
    width = width or max(math.isqrt(size // 12), 1)
    output = tokens * width * DTYPES[max(tensors, key=lambda tensor: tensor.size).dtype].itemsize
    return Layer(tuple(tensors), 2.0 * size * tokens, _SAVED_PER_WIDTH * output, output)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.size * DTYPES[tensor.dtype].itemsize for tensor in tensors)


def _matrices(number: int, size: int, dtype: str) -> list[Tensor]:
    third, twelfth = size // 3, size // 12
    sizes = {"qkv": size - 2 * third - twelfth, "mix": twelfth, "up": third, "down": third}
    return [Tensor(f"{number}.{name}", (count,), dtype) for name, count in sizes.items() if count]
