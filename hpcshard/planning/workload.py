"""What is to be trained, as far as its cost goes: from a size, or from a checkpoint. Pure."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from hpcshard.checkpoint.index import WEIGHT, Index
from hpcshard.core.dtypes import DTYPES, is_half, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import Grid
from hpcshard.core.values import array_keys
from hpcshard.sharding.assignment import Assignment
from hpcshard.sharding.layout import Tensor
from hpcshard.sharding.model import first_matches

MOST_LAYERS = 256

_WIDTH_PER_LAYER = 128  # As in GPT-3 and its kin.
_SAVED_PER_WIDTH = 17  # The values that a transformer block keeps of a token, over its width.

# Up to the first part with a number, as in h.11.mlp.weight, or else the first part alone.
_LAYER_NAME = re.compile(r"(?:[^.]*\.)*?[^.]*\d[^.]*(?=\.)|[^.]*")

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_COUNT = re.compile(
    r"\+?((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(?:e([-+]?\d{1,3}))? ?([kmbgt]?)"
)


@dataclass(frozen=True)
class LayerCost:
    """One layer, whose gradients are taken to be reduced together, before the next layer's."""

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
class Workload:
    """A model and how it is trained. The options are `Pipeline`'s and `ShardedOptimizer`'s."""

    layers: tuple[LayerCost, ...]
    microbatches: int
    """Of one step, over all replicas."""
    ties: Mapping[str, str] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    moments: int = 2
    zero_stage: int = 2
    reduction: str = "ordered"
    schedule: str = "1f1b"
    chunks: int = 1
    recompute: bool = False
    costs: Sequence[float] | None = None
    bucket_bytes: int | None = None
    presum: int | None = None
    """The mesh's."""

    @cached_property
    def elements(self) -> Counter[str]:
        """The number of parameters of each dtype."""
        counts: Counter[str] = Counter()
        for tensor in (tensor for layer in self.layers for tensor in layer.tensors):
            if tensor.name not in self.ties:
                counts[tensor.dtype] += tensor.size
        return counts

    @cached_property
    def layer_sizes(self) -> list[Sizes]:
        """Each layer's bytes. A tied weight counts in the layer that has it under its own name."""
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
        """The dtype of most parameters."""
        return max(self.elements, key=self.elements.__getitem__, default="float32")

    @property
    def longest_pipeline(self) -> int:
        return len(self.layers) // self.chunks

    @property
    def sends_sums(self) -> bool:
        return self.zero_stage == 1 or self.reduction == "native"

    @property
    def has_two_levels(self) -> bool:
        return self.presum is not None and self.reduction == "ordered"

    def assignment(self, grid: Grid) -> Assignment:
        return Assignment.on(grid, self.presum)

    def rounds(self, grid: Grid) -> int:
        """The microbatches of the replicas that have most."""
        return self.assignment(grid).rounds(self.microbatches)

    def parts(self, grid: Grid, group: int = 0) -> int:
        """How many sums a sharding group sends to the others. None sends more than the first."""
        count = len(range(group, -(-self.microbatches // (self.presum or 1)), grid.data))
        return count if self.zero_stage == 2 else min(count, 1)


def transformer(
    parameters: int, dtype: str = "bfloat16", *, layers: int | None = None, tokens: int = 2048
) -> tuple[LayerCost, ...]:
    """Equal blocks of 12 x width² parameters. `tokens` are those of a microbatch."""
    if layers is None:
        usual = (parameters / (12 * _WIDTH_PER_LAYER**2)) ** (1 / 3)
        layers = min(max(4 * round(usual / 4), 1), 128)
    each, rest = divmod(parameters, layers)
    return tuple(
        block(_matrices(number, each + (number < rest), dtype), tokens) for number in range(layers)
    )


def block(tensors: Sequence[Tensor], tokens: int, width: int | None = None) -> LayerCost:
    """A layer that costs what a transformer block with these tensors would."""
    size = sum(tensor.size for tensor in tensors)
    width = width or max(math.isqrt(size // 12), 1)
    output = tokens * width * DTYPES[max(tensors, key=lambda tensor: tensor.size).dtype].itemsize
    return LayerCost(tuple(tensors), 2.0 * size * tokens, _SAVED_PER_WIDTH * output, output)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.size * DTYPES[tensor.dtype].itemsize for tensor in tensors)


def _matrices(number: int, size: int, dtype: str) -> list[Tensor]:
    third, twelfth = size // 3, size // 12
    sizes = {"qkv": size - 2 * third - twelfth, "mix": twelfth, "up": third, "down": third}
    return [Tensor(f"{number}.{name}", (count,), dtype) for name, count in sizes.items() if count]


def stored_workload(index: Index, tokens: int, usual_microbatches: int) -> Workload:
    """A checkpoint's model. Layers are told by the tensors' names, and cost what blocks do."""
    groups: dict[str, list[Tensor]] = {}
    ties = {alias: name for alias, name in index.ties.items() if name in index.parameters}
    for name in (*index.parameters, *ties):
        entry, match = index.parameters[ties.get(name, name)], _LAYER_NAME.match(name)
        assert match is not None
        groups.setdefault(match[0], []).append(Tensor(name, tuple(entry.shape), entry.dtype))
    parts, each = list(groups.values()), math.ceil(len(groups) / MOST_LAYERS)
    merged = (
        [t for part in parts[at : at + each] for t in part] for at in range(0, len(parts), each)
    )
    return Workload(
        layers=tuple(_layer(tensors, tokens) for tensors in merged),
        microbatches=_microbatches(index) or usual_microbatches,
        ties=ties,
        frozen=tuple(name for name in index.parameters if name not in index.updates),
        moments=_moments(index),
        presum=_presum(index),
    )


def _layer(tensors: list[Tensor], tokens: int) -> LayerCost:
    largest = max(tensors, key=lambda tensor: tensor.size)
    return block(tensors, tokens, min(largest.shape) if len(largest.shape) == 2 else None)


def _microbatches(index: Index) -> int | None:
    batch, size = ((index.sampler or {}).get(key) for key in ("batch", "microbatch"))
    if isinstance(batch, int) and isinstance(size, int) and 0 < size <= batch:
        return -(-batch // size)
    return None


def _presum(index: Index) -> int | None:
    found = re.search(r"presum=([1-9]\d{0,17})", index.environment.get("reduction", ""))
    return int(found[1]) if found else None


def _moments(index: Index) -> int:
    trained = (index.parameters[name] for name in index.updates)
    counts = (len(index.store_of(e).slots.keys() - {WEIGHT}) - is_half(e.dtype) for e in trained)
    whole = sum(index.arrays[key].size for key in array_keys(list(index.state.values())))
    per_element = round(whole / max(sum(index.parameters[name].size for name in index.state), 1))
    # A whole tensor's owner also has a copy of its weights and its gradient.
    return max(*counts, per_element + 2 if index.state else 0, 0)


def parse_count(name: str, text: str, most: int, least: int = 1) -> int:
    """A count as people write it: 7B, 7e9, 7_000_000_000 and 7,000,000,000 are the same."""
    words = text.strip().lower()
    match = _COUNT.fullmatch(words) if len(words) < 40 else None
    # In 1,500B the comma could as well be a decimal mark.
    if match and not ("," in words and (match[2] or match[3])):
        count = Decimal(match[1].replace(",", "")).scaleb(int(match[2] or 0) + _POWERS[match[3]])
        if least <= count <= most and count == int(count):
            return int(count)
    raise HpcshardError(
        f"{name} must be a whole number from {least} to {most:,}, written like 4096, 125M, 1.5B, "
        f"7e9 or 7_000_000_000, not {text[:40]!r}"
    )
