"""An update rule is one file, like this one's top half, and one entry in UPDATE_RULES."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.device.interface import BLOCK
from hpcshard.sharding import rules


@dataclass(frozen=True)
class Adagrad:
    lr: float = 0.5


class AdagradUpdate:
    name, title = "adagrad", "Adagrad"

    def moments(self, rule):
        return ("sum",)

    def prepare(self, device, cases, case_of, scale):
        rates = np.array([*(case.lr for case in cases), np.nan])[case_of]

        def update(operands):
            rate = rates[operands.block_tensors].repeat(BLOCK)
            live, (squares,) = ~np.isnan(rate), operands.moments
            gradient = operands.sums[live] * scale
            squares[live] += gradient**2
            operands.weights[live] -= rate[live] * gradient / (np.sqrt(squares[live]) + 1e-10)

        return update


INITIAL = {"w": np.linspace(1, 2, 700), "b": np.linspace(-1, 1, 5), "unused": np.ones(3)}
RATES = {"w": 0.5, "b": 0.25}


def trained(folder, steps):
    with mock.patch.dict(rules.UPDATE_RULES, {Adagrad: AdagradUpdate()}):
        mesh = hs.Mesh()
        opt = hs.ShardedOptimizer(INITIAL, Adagrad(), mesh, groups={"b": {"lr": RATES["b"]}})
        with hs.Run(folder, opt, progress=False) as run:
            for _ in run.steps(steps):
                if mesh.rank == 0:
                    opt.accumulate({name: opt.params[name] * 2 for name in RATES})
                opt.step()
        with pytest.raises(hs.HpcshardError, match=r"state of Adagrad, but .* rule is SGD"):
            hs.load(folder, hs.ShardedOptimizer(INITIAL, hs.SGD(), mesh))
    return dict(opt.params)


def test_a_registered_rule_trains_and_resumes_on_other_ranks(ranks, tmp_path):
    expected = {name: values.copy() for name, values in INITIAL.items()}
    for name, rate in RATES.items():
        squares = 0
        for _ in range(4):
            gradient = 2 * expected[name]
            squares += gradient**2
            expected[name] -= rate * gradient / (np.sqrt(squares) + 1e-10)
    ranks(3, trained, tmp_path, 2)
    for found in ranks(2, trained, tmp_path, 4):
        np.testing.assert_equal(found, expected)
