"""An exact metric over a data set: each sample counts once, and no mesh changes a bit."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.core.checks import is_scalar, non_negative, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.core.values import host_copy

_Term = tuple[float, float] | np.ndarray[Any, Any]
"""A microbatch's mean and weight, or its rows."""


def evaluate(metric: Callable[[Microbatch], Any], n: int, mesh: Mesh, *, microbatch: int) -> Any:
    """A metric over all `n` samples, the same on every rank and on any mesh. Collective.

    Args:
        metric: Gets a microbatch, with `.indices` and `.rng`. It returns its mean over the samples,
            or `(mean, weight)`, such as over tokens: the result is then the weighted mean. Or it
            returns an array, and the result is all of them end to end. Or a dict of these.
        n: The number of samples in the data set.
        mesh: The ranks that share the work. Each must have the whole model.
        microbatch: The samples of one call. The last may have fewer.
    """
    comms = comms_of(mesh)
    own = own_microbatches(n, comms, microbatch)
    return combined(((one, metric(one)) for one in own), comms)


def own_microbatches(n: int, comms: ProcessGroups, microbatch: int) -> list[Microbatch]:
    """This rank's share of a pass over the samples in their order. Collective."""
    comms.check_same_collective("hpcshard.evaluate()")
    with comms.world.failing_together():
        n, size = whole_number("the number of samples", n), whole_number("microbatch", microbatch)
        if comms.grid.pipeline > 1:
            raise HpcshardError(
                "evaluate needs the whole model on every rank. For a pipeline, give pipe.evaluate "
                "the microbatches of Sampler(n, mesh, batch=n, microbatch=...).at(0)"
            )
    comms.world.require_same("evaluate", {"the number of samples": n, "microbatch": size})
    numbers = range(comms.world.rank, -(-n // size), comms.world.size)
    return [Microbatch(np.arange(k * size, min((k + 1) * size, n)), 0, 0, k) for k in numbers]


def combined(results: Iterable[tuple[Microbatch, Any]], comms: ProcessGroups) -> Any:
    """The metric of all ranks' microbatches. Collective."""
    own: dict[int, dict[Any, _Term]] = {}
    with comms.world.failing_together():
        for microbatch, result in results:
            named = result if isinstance(result, Mapping) else {None: result}
            own[microbatch.number] = {
                k: _term(v, len(microbatch.indices)) for k, v in named.items()
            }
    every = dict(item for some in comms.world.allgather(own) for item in some.items())
    rows = [every[number] for number in sorted(every)]
    forms = [{name: isinstance(term, tuple) for name, term in row.items()} for row in rows]
    if odd := [number for number, form in enumerate(forms) if form != forms[0]]:
        raise HpcshardError(
            f"the metric must give the same names and forms for every microbatch, but microbatch "
            f"{odd[0]} differs from the first. An array with no axis counts as a mean"
        )
    totals = {name: _total([row[name] for row in rows]) for name in rows[0]}
    return totals.get(None, totals)


def _term(value: Any, samples: int) -> _Term:
    if is_scalar(value):
        return float(value), samples
    if isinstance(value, tuple) and len(value) == 2 and is_scalar(value[0]):
        if not (weight := non_negative("the metric's weight", value[1])).is_integer():
            raise HpcshardError(
                f"in a metric's (mean, weight), the weight is a count, not {weight:g}. For two "
                "metrics, return a dict"
            )
        return float(value[0]), weight
    if not hasattr(value, "shape"):
        raise HpcshardError(
            f"the metric gave a {type(value).__name__}, but must give a mean, (mean, weight), an "
            "array, or a dict of these"
        )
    return host_copy("the metric's result", value)


def _total(terms: list[Any]) -> Any:
    if not isinstance(terms[0], tuple):
        if len({rows.shape[1:] for rows in terms}) > 1:
            raise HpcshardError("the metric's arrays may differ only in their first axis. Pad them")
        return np.concatenate(terms)
    # fsum rounds once, but refuses opposite infinities.
    products = [mean * weight for mean, weight in terms if weight]
    total = math.fsum(products) if all(map(math.isfinite, products)) else sum(products)
    return total / math.fsum(weight for _, weight in terms) if products else math.nan
