"""Finds the script's own variables, by which `hpcshard check` sees state that no checkpoint has."""

import contextlib
import functools
import itertools
import math
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from hpcshard.core.errors import HpcshardError
from hpcshard.core.trial import Hashes
from hpcshard.core.values import fingerprint, is_tensor

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 2_000  # For each variable, and for each container.
_SMALL_ELEMENTS = 4096
_TABLES_OF_MODULES = ("_modules", "_parameters", "_buffers")
_LINKS = (FunctionType, MethodType, ModuleType, functools.partial)
_HOLDS_CALLBACKS = "hpcshard.torch.transformers.trainer"


def script_variables(shapes: Sequence[tuple[int, ...]]) -> dict[str, Hashes]:
    """Hashes of what the script's frames on this thread's stack can reach, by its path from them.

    "copies" are arrays with the `shapes` of weights, "generators" random ones, and "variables"
    all else. "global generators" are those of the libraries.
    """
    # An average has the matrices too, while a tally by class may have the shape of a bias.
    of_weights = {shape for shape in shapes if len(shape) > 1} or set(shapes) - {()}
    of_weights.add((sum(map(math.prod, shapes)),))
    roots: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if _is_scripts(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            roots = {**frame.f_globals, **frame.f_locals} | roots
        frame = frame.f_back
    generators = {"random": random.getstate(), "numpy.random": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        generators["torch"] = torch.get_rng_state(), gpu
    found: dict[str, Hashes] = {"copies": {}, "generators": {}, "variables": {}}
    found["global generators"] = {n: fingerprint(n, it).hash for n, it in generators.items()}
    for name, value in roots.items():
        for kind, path, mark in () if name.startswith("__") else _walk(name, value, of_weights):
            found[kind][path] = xxhash.xxh3_64_hexdigest(ascii(mark).encode())
    return found


def is_scripts(kind: type) -> bool:
    """Whether a class is the script's own, and not a library's."""
    return _is_scripts(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", ""))


def _is_scripts(module: str, file: str | None) -> bool:
    is_installed = "-packages" in (file or "") and module != "__main__"
    package = module.partition(".")[0]
    return not (is_installed or package in sys.stdlib_module_names or package == "hpcshard")


def _walk(
    name: str, root: Any, of_weights: Collection[tuple[int, ...]]
) -> Iterator[tuple[str, str, object]]:
    """Nearest first. Of a library's objects, only copies of weights count."""
    pending, seen = deque([(name, root, True)]), set[int]()
    for _ in range(_MOST_OBJECTS):
        if not pending:
            return
        path, value, is_own = pending.popleft()
        kind = type(value)
        if hasattr(kind, "__dlpack__"):
            with contextlib.suppress(HpcshardError, RuntimeError, TypeError):  # It may lack data.
                if tuple(value.shape) in of_weights and "float" in str(value.dtype):
                    yield "copies", path, _sample_of(value)
                elif is_own and math.prod(value.shape) <= _SMALL_ELEMENTS:
                    yield "variables", path, _sample_of(value)
        elif issubclass(kind, int | float | np.number):
            yield from [("variables", path, repr(value))] * is_own
        elif (state := _generator_state(value)) is not None:
            yield from [("generators", path, state)] * is_own
        elif id(value) not in seen:
            seen.add(id(value))
            is_container = issubclass(kind, dict | list | tuple | deque)
            if is_container and is_own:
                yield "variables", path, len(value)
            is_own = is_own if is_container or kind in _LINKS else is_scripts(kind)
            for key, item in itertools.islice(_parts_of(value), _MOST_ITEMS):
                pending.append(
                    (path if key in _TABLES_OF_MODULES else f"{path}.{key}", item, is_own)
                )


def _generator_state(value: Any) -> object:
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        return value.bit_generator.state
    if kind is random.Random:
        return value.getstate()
    is_torchs = (torch := sys.modules.get("torch")) and kind is torch.Generator
    return (
        fingerprint("", value.get_state()) if is_torchs or kind is np.random.RandomState else None
    )


def _parts_of(value: Any) -> Iterable[tuple[object, Any]]:
    """It calls no code of the object's, which might be collective or slow."""
    kind = type(value)
    is_ours = str(kind.__module__).startswith("hpcshard.") and kind.__module__ != _HOLDS_CALLBACKS
    if is_ours or issubclass(kind, type):
        return ()
    if issubclass(kind, ModuleType):
        names = object.__getattribute__(value, "__dict__")
        is_own = names.get("__file__") and _is_scripts(names["__name__"], names["__file__"])
        return [item for item in names.items() if is_own and not item[0].startswith("__")]
    if kind is MethodType:
        return [("__self__", value.__self__)]
    if kind is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is FunctionType:
        is_own = _is_scripts(value.__module__ or "", value.__code__.co_filename)
        return _closure_of(value) if is_own else ()
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            return enumerate(sequence.__iter__(value))
    try:
        table = value if issubclass(kind, dict) else object.__getattribute__(value, "__dict__")
        items = list(itertools.islice(dict.items(table), _MOST_ITEMS))
    except (AttributeError, TypeError):
        return _slots_of(value) if is_scripts(kind) else ()
    return ((key if type(key) in (str, int) else at, item) for at, (key, item) in enumerate(items))


def _slots_of(value: object) -> Iterator[tuple[str, Any]]:
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            with contextlib.suppress(AttributeError):  # It has no value yet.
                if type(slot) is MemberDescriptorType:
                    yield name, slot.__get__(value)


def _closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def _sample_of(array: Any) -> str:
    """A hash of some thousands of its elements."""
    if math.prod(array.shape) > _SMALL_ELEMENTS:
        each = max(int(_SMALL_ELEMENTS ** (1 / array.ndim)), 1)
        array = array[tuple(slice(None, None, -(-length // each)) for length in array.shape)]
    is_known = is_tensor(array) or hasattr(array, "flags")
    return fingerprint("", array if is_known else np.asarray(array)).hash
