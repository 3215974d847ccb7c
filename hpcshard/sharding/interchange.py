"""Other libraries' arrays as NumPy's or CuPy's, and the few things that JAX needs besides.

JAX and PyTorch are never imported here. If one of their arrays comes, they are loaded already.
"""

import functools
import sys
from typing import Any

import numpy as np

from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.params import Params

_ON_A_GPU = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged.


def is_native(value: object) -> bool:
    """Whether it is NumPy's or CuPy's."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    return isinstance(value, (np.ndarray, np.generic, cupy_array))


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def to_native(what: str, value: Any) -> Array:
    """A finished array with the values of one that has DLPack. All else is returned as it is."""
    if is_native(value) or not hasattr(value, "__dlpack__"):
        return value
    try:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            value = value.detach().resolve_conj().resolve_neg()  # DLPack has no such flags.
            if value.dtype == torch.bfloat16:
                return _from_dlpack(value.view(torch.int16)).view(DTYPES["bfloat16"])
        return _from_dlpack(value)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise HpcshardError(
            f"{what} cannot be read through DLPack: {error}. Convert it to a NumPy or CuPy array"
        ) from error


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] not in _ON_A_GPU:
        # Both wait for JAX's result, but NumPy's DLPack lacks bfloat16.
        return np.asarray(value) if is_jax(value) else np.from_dlpack(value)
    import cupy

    # Once the caller drops the array, its library reuses the memory, on a stream of its own.
    array = cupy.from_dlpack(value).copy()
    cupy.cuda.get_current_stream().synchronize()
    return array


def to_jax(view: Array) -> Any:
    """A copy. JAX would take the memory as it is, and count on it never changing."""
    jnp = sys.modules["jax"].numpy
    return (jnp.asarray if isinstance(view, np.ndarray) else jnp.from_dlpack)(view.copy())


def wait_for_jax() -> None:
    """Finish the calls that JAX has only queued, which may read NumPy's memory where it lies."""
    jax = sys.modules["jax"]
    jax.block_until_ready(jax.live_arrays())


def jax_trees() -> Any:
    """`jax.tree_util`, which then takes a Params as a dict. None if JAX is not loaded."""
    trees = getattr(sys.modules.get("jax"), "tree_util", None)
    return trees and _knowing_params(trees)


@functools.cache
def _knowing_params(trees: Any) -> Any:
    trees.register_pytree_with_keys(
        Params,
        lambda params: ([(trees.DictKey(name), params[name]) for name in params], tuple(params)),
        lambda names, leaves: dict(zip(names, leaves, strict=True)),
    )
    return trees
