"""Nested and complex parameters, as the named real arrays that an engine trains.

A leaf's name is its path, joined by dots. A complex array is a real one with a last axis of 2,
which is also how PyTorch's Adam and SGD treat it.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.interchange import (
    is_jax,
    is_native,
    jax_trees,
    to_jax,
    to_native,
    wait_for_jax,
)
from hpcshard.sharding.params import Params

Tree: TypeAlias = Any
"""Arrays in dicts, lists and tuples, or in any class that is registered with JAX."""

_PART_OF: dict[object, type] = {
    np.dtype(np.complex64): np.float32,
    np.dtype(np.complex128): np.float64,
}


class _Node(NamedTuple):
    children: Iterable[tuple[object, Tree]]
    """Each with its key."""
    rebuild: Callable[[list[Tree]], Tree]


def _node(tree: Tree) -> _Node | None:
    """None for a leaf."""
    if tree is None:
        return _Node((), lambda _: None)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return _Node(zip(tree._fields, tree, strict=True), lambda new: type(tree)(*new))
    if type(tree) in (list, tuple):
        return _Node(enumerate(tree), type(tree))
    if not isinstance(tree, dict | Params) and (found := _jax_node(tree)):
        return found
    if isinstance(tree, Mapping):
        return _Node(tree.items(), lambda new: dict(zip(tree, new, strict=True)))
    return None


def _jax_node(tree: Tree) -> _Node | None:
    trees = jax_trees()
    if not trees or trees.all_leaves([tree]):
        return None
    found, structure = trees.tree_flatten_with_path(tree)
    keys = (trees.keystr(path, simple=True, separator=".") for path, _ in found)
    return _Node(zip(keys, (leaf for _, leaf in found), strict=True), structure.unflatten)


def _joined(path: str, key: object) -> str:
    if not isinstance(key, str | int) or key == "":
        raise HpcshardError(f"keys must be non-empty strings or whole numbers, not {key!r}")
    return f"{path}.{key}" if path else str(key)


def named_leaves(tree: Tree, names: Container[str] = ()) -> dict[str, Any]:
    """Name -> leaf. Whatever has one of the `names` counts as a leaf."""
    leaves: dict[str, Any] = {}

    def visit(path: str, value: Tree) -> None:
        if path not in names and (node := _node(value)):
            for key, child in node.children:
                visit(_joined(path, key), child)
        elif path in leaves:
            raise HpcshardError(f"two arrays have the path {path!r}. Rename one")
        else:
            leaves[path] = value

    visit("", tree)
    if "" in leaves:
        raise HpcshardError(
            f"expected arrays in dicts, lists or tuples, but a {type(tree).__name__} came"
        )
    return leaves


def map_names(function: Callable[[str], Any], tree: Tree, path: str = "") -> Tree:
    """A tree of the same form, with `function(name)` for each leaf."""
    if node := _node(tree):
        return node.rebuild([map_names(function, t, _joined(path, k)) for k, t in node.children])
    return function(path)


class ParamTree:
    """The user's form of an engine's parameters and gradients.

    It is made in two steps: `flatten` gives what the engine starts from, and `attach` takes the
    engine. For `conjugate`, see ShardedOptimizer.
    """

    def __init__(self, conjugate: bool | None) -> None:
        self._conjugate = conjugate
        self._form: Tree = None
        """The tree without its arrays. None for a flat mapping of NumPy's or CuPy's."""
        self._complex: dict[str, np.dtype[Any]] = {}
        self._gives_jax = self._takes_jax = self._is_stale = False
        self._shown: tuple[Tree, dict[str, Any]] | None = None
        """The tree that the user was last given, and the leaves that it had then."""

    def flatten(self, params: Tree) -> Mapping[str, Array]:
        is_dict = isinstance(params, dict | Params)
        if isinstance(params, Mapping) and not is_dict and not _jax_node(params):
            return cast(Mapping[str, Array], params)  # It may make its arrays on demand.
        if is_dict and all(
            is_native(value) or hasattr(value, "__array_interface__") for value in params.values()
        ):
            arrays = dict(params)
        else:
            leaves = named_leaves(params)
            self._form = map_names(lambda _: 0, params)
            self._gives_jax = any(map(is_jax, leaves.values()))
            arrays = {name: _parameter(name, leaf) for name, leaf in leaves.items()}
            for name, array in arrays.items() if self._gives_jax else ():
                if is_native(array) and (shown := to_jax(array.ravel()[:0]).dtype) != array.dtype:
                    raise HpcshardError(
                        f"parameter {name!r} is {array.dtype}, but JAX would get it as {shown}. "
                        "Convert it, or enable jax_enable_x64"
                    )
        dtypes = {name: array.dtype for name, array in arrays.items() if is_native(array)}
        self._complex = {name: dtype for name, dtype in dtypes.items() if dtype in _PART_OF}
        return arrays | {name: _as_pairs(arrays[name]) for name in self._complex}

    def attach(self, engine: Engine) -> None:
        self._holds, self._views = engine.device.holds, engine.params
        self._names = frozenset(engine.params)
        if self._complex:
            ties, known = engine.settings.ties, self._complex
            known |= {alias: known[name] for alias, name in ties.items() if name in known}
            views = {
                name: view.view(known[name])[..., 0] if name in known else view
                for name, view in engine.params.items()
            }
            self._views = Params(views, engine.device)
        if unfit := [name for name in self._complex if name in engine.whole.optimizer_of]:
            raise HpcshardError(
                f"only Adam, AdamW and SGD update complex weights. Give {listed(unfit)} one of "
                f"them, as in groups={{{unfit[0]!r}: hpcshard.AdamW()}}"
            )
        engine.framework_waits.append(self.release)

    def get(self) -> Tree:
        """See `ShardedOptimizer.params`."""
        if self._form is None:
            jax_trees()  # So that JAX takes it.
            return self._views
        self._require_same_leaves()
        if self._shown is None or self._is_stale:
            views = self._views
            tree = map_names(
                lambda n: to_jax(views[n]) if self._gives_jax else views[n], self._form
            )
            self._shown, self._is_stale = (tree, named_leaves(tree)), False
        return self._shown[0]

    def set(self, tree: Tree) -> None:
        """Copy in the leaves of a tree, which may lack some."""
        if self._shown and self._shown[0] is tree:  # Its replaced leaves now count.
            self._shown = None
        self.release()
        leaves = named_leaves(tree)
        # Copies, since a leaf may be the view of another weight.
        arrays = {name: to_native(f"parameter {name!r}", leaf) for name, leaf in leaves.items()}
        arrays = {name: a.copy() if is_native(a) else a for name, a in arrays.items()}
        if lossy := [n for n, a in arrays.items() if np.iscomplexobj(a) and n not in self._complex]:
            raise HpcshardError(f"{listed(lossy)} is real, but a complex array came for it")
        for name, array in arrays.items():
            self._views[name] = array

    def release(self) -> None:
        """Call it before the weights are read or changed."""
        self._require_same_leaves()
        self._is_stale = self._gives_jax
        if self._takes_jax and not self._gives_jax:
            wait_for_jax()

    def end_step(self) -> None:
        if self._gives_jax:  # The last copy is now the user's own.
            self._shown = None

    def gradients(self, grads: Tree) -> Any:
        """As the engine takes them. What is neither a tree nor pairs is left for it to refuse."""
        is_flat = self._form is None
        is_usual = is_flat and not self._complex and isinstance(grads, dict)
        if is_usual and all(map(self._holds, grads.values())):
            return grads
        if isinstance(grads, Mapping) or (not is_flat and not _is_pairs(grads) and _node(grads)):
            leaves = named_leaves(grads, self._names).items()
            return {name: self._gradient(name, g) for name, g in leaves if is_flat or g is not None}
        is_iterable = isinstance(grads, Iterable) and not hasattr(grads, "shape")
        return self._each(grads) if is_iterable else grads

    def _each(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if _is_pair(item):
                try:
                    item = item[0], self._gradient(*item)
                except HpcshardError as error:
                    item = _RefusedPair((error, None))
            yield item
            del item  # Or it would live on while the next gradient is computed.

    def _gradient(self, name: str, given: Any) -> Array:
        self._takes_jax |= is_jax(given)
        array = to_native(f"gradient {name!r}", given)
        if name not in self._complex or not is_native(array):
            return array
        weight = self._views[name]
        if (array.dtype, array.shape) != (weight.dtype, weight.shape):
            raise HpcshardError(
                f"gradient {name!r} is {array.dtype} {array.shape}, but its parameter is "
                f"{weight.dtype} {weight.shape}"
            )
        if self._conjugate is None and jax_trees():  # It may have become NumPy's since.
            raise HpcshardError(
                f"gradient {name!r} is complex, and JAX's is the conjugate of the one that descent "
                "needs. Pass conjugate=True to ShardedOptimizer for gradients as jax.grad gives "
                "them, or conjugate=False if you conjugate them yourself"
            )
        return _as_pairs(array.conj() if self._conjugate else array)

    def _require_same_leaves(self) -> None:
        """The containers are plain, as JAX needs them, so an assignment to one would be lost."""
        if self._shown is None:
            return
        then, now = self._shown[1], named_leaves(self._shown[0])
        if changed := [name for name in then | now if then.get(name) is not now.get(name)]:
            self._shown = None
            raise HpcshardError(
                f"{listed(changed)} was replaced in opt.params, which changes no weight. Assign "
                "the changed tree with `opt.params = tree`"
            )


class _RefusedPair(tuple[HpcshardError, None]):
    """An iterator's item that raises when the engine reads it, so that all ranks hear of it."""

    def __getitem__(self, index: Any) -> Any:
        error, _ = self
        raise error


def _parameter(name: str, leaf: Any) -> Array:
    array = to_native(f"parameter {name!r}", leaf)
    return array.copy() if is_jax(leaf) else array  # JAX's equal leaves may share their memory.


def _as_pairs(array: Array) -> Array:
    return array[..., None].view(_PART_OF[array.dtype])


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _is_pairs(grads: object) -> bool:
    return isinstance(grads, tuple | list) and any(map(_is_pair, grads))
