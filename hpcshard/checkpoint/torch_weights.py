"""Torch's tensors and files as NumPy arrays. Torch is imported only to read one of its files."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import host_copy, is_tensor

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
"""The keys under which trainers put the weights, beside the optimizer's state and the like."""

_BY_HAND = "load it with torch.load, and pass its dict of weights to hpcshard.load_weights"


def weight_copy(name: str, value: Any) -> HostArray:
    """A contiguous host copy of a torch tensor, or of a NumPy or CuPy array."""
    return host_copy(f"the weight {name!r}", value)


def tensors_in(path: Path) -> dict[str, Any]:
    """The state dict in a file of `torch.save`, mapped into memory if its format allows."""
    content = _load(path)
    while isinstance(content, Mapping):
        keys = [key for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
        if len(keys) != 1:
            break
        content = content[keys[0]]
    if not isinstance(content, Mapping):
        raise HpcshardError(f"{path} holds a {type(content).__name__}, and not a dict of weights")
    tensors = {k: value for k, value in content.items() if isinstance(k, str) and is_tensor(value)}
    has_others = any(
        isinstance(value, Mapping) and any(map(is_tensor, value.values()))
        for key, value in content.items()
        if not str(key).endswith("_extra_state")
    )
    if has_others or not tensors:
        raise HpcshardError(
            f"cannot tell where the weights are in {path}, whose keys are "
            f"{listed(content) or 'none'}. To choose, {_BY_HAND}"
        )
    return tensors


def _load(path: Path) -> object:
    try:
        import torch
    except ImportError:
        raise HpcshardError(
            f"reading {path} needs PyTorch. Install it, or convert the file to .safetensors"
        ) from None
    if torch.__version__ < "2.6":  # CVE-2025-32434
        raise HpcshardError(
            f"before PyTorch 2.6, a file such as {path} can run code even in the weights-only "
            f"loader. Upgrade PyTorch or, if you trust the file, {_BY_HAND}"
        )
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"it holds an object of {culprit[1]}"
            if culprit
            else "it is damaged, or holds other objects"
        )
        raise HpcshardError(
            f"torch's weights-only loader refuses {path}: {cause}. Only if you trust the file to "
            f"run code, {_BY_HAND}; torch.load will need weights_only=False"
        ) from error
