"""Finds the weights' files in a Hugging Face folder, and the shards that its index names."""

import json
from pathlib import Path

import msgspec

from hpcshard.checkpoint.files import names_in
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError

_MODELS = [
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
]
"""In the order in which transformers' `from_pretrained` looks for them."""
_ADAPTERS = ["adapter_model.safetensors", "adapter_model.bin"]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weights_file_in(folder: Path) -> Path:
    """The one file of a model's or an adapter's weights, or the index of its shards."""
    names = names_in(folder)
    model, adapter = (
        next(filter(None, (_spelled(name, names) for name in wanted)), None)
        for wanted in (_MODELS, _ADAPTERS)
    )
    if model and adapter:
        raise HpcshardError(f"{folder} holds a model and an adapter. Give {model} or {adapter}")
    if not (name := model or adapter):
        raise HpcshardError(
            f"{folder} holds no checkpoint, and no model.safetensors, pytorch_model.bin, index of "
            f"their shards or adapter, but {listed(names) or 'nothing'}. Give the weights' file"
        )
    return folder / name


def shards_of(index: Path) -> dict[str, Path]:
    """Each weight's file. All are there, and in the index's folder, perhaps as links."""
    try:  # Unlike msgspec's parser, this one takes a byte order mark and UTF-16.
        places = msgspec.convert(json.loads(index.read_bytes()), _Index).weight_map
    except (ValueError, msgspec.ValidationError) as error:
        raise HpcshardError(f"{index} is not an index of a model's shards: {error}") from None
    folder, shards = index.parent, {}
    names = [name for name in names_in(folder) if (folder / name).is_file()]
    for shard in sorted(set(places.values())):
        if "/" in shard or "\\" in shard:
            raise HpcshardError(f"{index} names {shard!r}, but shards must be in its own folder")
        if name := _spelled(shard, names):
            shards[shard] = folder / name
    if missing := sorted(set(places.values()) - shards.keys()):
        raise HpcshardError(
            f"{folder} lacks {listed(missing)}, which {index.name} names. Download or copy the "
            "whole folder again, along with what its links lead to"
        )
    return {name: shards[shard] for name, shard in places.items()}


def _spelled(name: str, names: list[str]) -> str | None:
    """`name`, or else the only one that differs in case, as Windows and macOS would find it."""
    alike = [other for other in names if other.casefold() == name.casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None
