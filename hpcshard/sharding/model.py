"""Turns a user's parameters, ties and name patterns into the tensors of each stage. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import filter as glob_filter
from functools import cached_property

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import DTYPES, NAME_OF, Array
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.layout import Tensor


@dataclass(frozen=True)
class Use:
    name: str
    stage: int


@dataclass(frozen=True)
class Model:
    stages: tuple[tuple[Tensor, ...], ...]
    ties: dict[str, tuple[Use, ...]]
    """Each tied weight's uses, in the order their sums are added: its own, then aliases by name."""

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """Every weight of every stage, once."""
        return {t.name: t for stage in self.stages for t in stage if not t.is_alias}


def tensors_of(params: Mapping[str, Array], ties: Mapping[str, str]) -> list[Tensor]:
    if not isinstance(params, Mapping):
        raise HpcshardError(f"params must map names to arrays, but is a {type(params).__name__}")
    tensors = []
    seen: dict[int, str] = {}
    for name, array in params.items():
        if not isinstance(name, str) or not name:
            raise HpcshardError(f"parameter names must be non-empty strings, not {name!r}")
        if not (
            hasattr(array, "__array_interface__") or hasattr(array, "__cuda_array_interface__")
        ):
            raise HpcshardError(
                f"parameter {name!r} must be a NumPy or CuPy array, not a {type(array).__name__}"
            )
        if array.dtype not in NAME_OF:
            raise HpcshardError(
                f"parameter {name!r} has dtype {array.dtype}; convert it to one of {listed(DTYPES)}"
            )
        # A mapping may make its arrays on demand, and then an address can be used again.
        address = _address(array)
        twin = seen.setdefault(address, name) if array.size else name
        if ties.get(twin, twin) != ties.get(name, name) and _address(params[twin]) == address:
            raise HpcshardError(
                f"parameters {twin!r} and {name!r} share their memory. For one shared weight, pass "
                f"ties={{{name!r}: {twin!r}}}; for two separate weights, pass a copy"
            )
        tensors.append(Tensor(name, tuple(array.shape), NAME_OF[array.dtype]))
    return tensors


def plan_model(
    given: Sequence[Sequence[Tensor]], ties: Mapping[str, str], frozen: Collection[str]
) -> Model:
    """`given` holds each stage's tensors. An alias that no stage lists follows its weight's."""
    stages = [list(tensors) for tensors in given]
    stage_of = _stage_of_each(stages)
    by_name = {tensor.name: tensor for tensors in stages for tensor in tensors}
    if not by_name:
        raise HpcshardError("params is empty: there is nothing to train")
    for alias, name in ties.items():
        _check_tie(alias, name, ties, by_name)
        if alias not in by_name:
            stage_of[alias] = stage_of[name]
            stages[stage_of[name]].append(replace(by_name[name], name=alias))

    uses = {name: [Use(name, stage_of[name])] for name in sorted(set(ties.values()))}
    for alias in sorted(ties):
        uses[ties[alias]].append(Use(alias, stage_of[alias]))
    is_frozen = first_matches("frozen", frozen, [name for name in by_name if name not in ties])

    def completed(tensor: Tensor, stage: int) -> Tensor:
        name = ties.get(tensor.name, tensor.name)
        if name in uses:
            holder = next(use.name for use in uses[name] if use.stage == stage)
            tensor = replace(tensor, tie=name, stored=tensor.name == holder)
        return replace(tensor, frozen=True) if name in is_frozen else tensor

    return Model(
        tuple(tuple(completed(t, stage) for t in tensors) for stage, tensors in enumerate(stages)),
        {name: tuple(found) for name, found in uses.items()},
    )


def rule_numbers(model: Model, patterns: Mapping[str, int]) -> dict[str, int]:
    """For each parameter, the number that goes with its first pattern, or else 0."""
    numbers, matches = list(patterns.values()), first_matches("groups", patterns, model.parameters)
    return {name: numbers[matches[name]] if name in matches else 0 for name in model.parameters}


def first_matches(option: str, patterns: Iterable[str], names: Collection[str]) -> dict[str, int]:
    """For each name that matches, the index of its first pattern. A pattern is a name or a glob."""
    known = set(names)
    matches: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        found = [pattern] if pattern in known else glob_filter(names, pattern)
        if not found:
            raise HpcshardError(
                f"{option}: {pattern!r} matches no parameter. The names are {listed(names)}"
            )
        for name in found:
            matches.setdefault(name, index)
    return matches


def _address(array: Array) -> int:
    if hasattr(array, "ctypes"):
        return int(array.ctypes.data)
    return int(array.data.ptr) if hasattr(array, "get") else id(array)


def _stage_of_each(stages: Sequence[Sequence[Tensor]]) -> dict[str, int]:
    stage_of: dict[str, int] = {}
    for stage, tensors in enumerate(stages):
        for tensor in tensors:
            if stage_of.setdefault(tensor.name, stage) != stage:
                raise HpcshardError(
                    f"parameter {tensor.name!r} is on pipeline stages {stage_of[tensor.name]} and "
                    f"{stage}. Each stage passes only its own parameters; to share a weight, give "
                    "each use its own name and declare it in `ties`"
                )
    return stage_of


def _check_tie(alias: str, name: str, ties: Mapping[str, str], known: Mapping[str, Tensor]) -> None:
    if name in ties:
        raise HpcshardError(
            f"ties: {alias!r} is tied to {name!r}, which is itself an alias. "
            "Tie every alias directly to the parameter"
        )
    if name not in known:
        raise HpcshardError(
            f"ties: {alias!r} is tied to {name!r}, which is not a parameter. "
            f"The form is {{alias: name}}, and the names are {listed(known)}"
        )
    weight, use = known[name], known.get(alias, known[name])
    if (use.shape, use.dtype) != (weight.shape, weight.dtype):
        raise HpcshardError(
            f"ties: {alias!r} is {use.dtype} {use.shape}, but the weight it is tied to, {name!r}, "
            f"is {weight.dtype} {weight.shape}"
        )
