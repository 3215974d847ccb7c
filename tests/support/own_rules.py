"""Rules that need whole tensors, a mix of rules for the test problem, and its serial reference."""

from dataclasses import dataclass

import numpy as np

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES
from support import problem


@dataclass(frozen=True)
class Columns:
    """Mixes each row with the one before it, so a slice would not do. Its state has every form.

    It takes one rounded operation at a time, so its bits are the same on any device.
    """

    lr: float = 0.05

    def update(self, weight, gradient, state, lr):
        rows = gradient.reshape(-1)[::-1].reshape(gradient.shape)
        state["count"] = state.get("count", 0) + 1
        state["signs"] = (rows.reshape(-1)[:7] > 0).astype(np.int8)
        kept = state.setdefault("transposed", (gradient * 0).reshape(1, -1).repeat(2, 0).T)
        assert kept.flags.f_contiguous
        earlier = state.get("earlier", [rows * 0, "text"])[0]
        weight -= (rows + earlier) * (lr / state["count"])
        state["earlier"] = [gradient, "text"]  # Not copied.


GROUPS = {
    "embed": Columns(),
    "layer.w": Columns(0.02),
    "gain": Columns(),
    "nothing": Columns(),
    "pair": hs.SGD(0.1, momentum=0.5),
    "out.w": Columns(),
    "out.bias": hs.Adam(0.01, amsgrad=True),
}
"""For `problem.SHAPES`. Mixed dtypes give `Columns` a tensor of each."""


def serial(rule, names, dtype, steps):
    """The weights `names` after `problem.train` without clipping, in plain NumPy."""
    weights = {name: problem.initial(dtype)[name] for name in names}
    kinds = {
        n: np.float64 if w.dtype == DTYPES["float64"] else np.float32 for n, w in weights.items()
    }
    masters = {name: weight.astype(kinds[name]) for name, weight in weights.items()}
    states = {name: {} for name in names}
    for step in range(steps):
        terms = [problem.gradients(weights, step, n) for n in range(problem.MICROBATCHES)]
        for name, kind in kinds.items():
            pairs = zip(problem.MICROBATCH_WEIGHTS, terms, strict=True)
            total = sum(kind(weight) * term[name].astype(kind) for weight, term in pairs)
            mean = np.asarray(total * kind(1 / sum(problem.MICROBATCH_WEIGHTS)))
            rule(name).update(masters[name], mean, states[name], rule(name).lr)
            weights[name] = masters[name].astype(weights[name].dtype)
    return weights
