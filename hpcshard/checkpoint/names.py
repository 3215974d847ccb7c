"""Matches a model's names with those of given weights, through torch's wrappers and peft. Pure."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_PEFT_PREFIX = "base_model.model."
_ADAPTER_NAME = re.compile(
    r"\.(?:(?:lora_A|lora_embedding_A|ia3_l|modules_to_save)\.|(?=default\b))([^.]+)"
)


def match_names(wanted: Collection[str], offered: Collection[str]) -> dict[str, str]:
    """The offered name for each wanted one that has a match, the closest matches first.

    Each round pairs off what the rounds before it have left, so an exact name always wins.
    """
    matches = {name: name for name in wanted if name in offered}
    # `module` is also an ordinary name for a submodule. It is taken for DDP's only if no name
    # fits as it is, as when a whole model was wrapped.
    widest = _WRAPPERS if matches else _WRAPPERS | {"module"}
    adapters = {found for name in wanted for found in _ADAPTER_NAME.findall(name)}

    def pair_off(key: Callable[[str], str], their_key: Callable[[str], str] | None = None) -> None:
        used = set(matches.values())
        ours = _grouped((name for name in wanted if name not in matches), key)
        left = (name for name in offered if isinstance(name, str) and name not in used)
        theirs = _grouped(left, their_key or key)
        for shared, names in ours.items():
            if given := theirs.get(shared):
                if len(names) > 1 or len(given) > 1:
                    raise HpcshardError(
                        f"cannot tell how the given {listed(given)} and the model's "
                        f"{listed(names)} belong together. To rename or drop weights, pass a dict "
                        "made from read_weights"
                    )
                matches[names[0]] = given[0]

    pair_off(lambda name: _without(_WRAPPERS, name))
    pair_off(lambda name: _without(widest, name))
    if adapters:
        pair_off(
            lambda name: _as_peft_saves(_without(widest, name), adapters),
            lambda name: _without(widest, name),
        )
    return matches


def _as_peft_saves(name: str, adapters: set[str]) -> str:
    """Peft leaves the adapter's name out, and adds its prefix even if the model has none."""
    name = _without({*adapters, "modules_to_save"}, name)
    name = name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    return _PEFT_PREFIX + name.removeprefix(_PEFT_PREFIX)


def _without(parts: Collection[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups
