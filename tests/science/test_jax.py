"""JAX's arrays, trees and gradients, and its example. Only the ranks import JAX."""

import contextlib
import dataclasses
import io
import itertools
import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from support import launcher, spectral
from support.pool import Ranks
from support.shared_job import on_first


@pytest.fixture(scope="module")
def ranks():
    """A job of its own, since a process with JAX's threads must not fork."""
    job = Ranks()
    yield job
    job.finish()


def test_the_example_keeps_its_digest_across_a_resize(ranks, tmp_path):
    def example(folder, steps):
        script = str(launcher.EXAMPLES / "jax_spectral.py")
        words = [f"--data={tmp_path}/data.h5", f"--run-dir={tmp_path / folder}", f"--steps={steps}"]
        with mock.patch.object(sys, "argv", [script, *words]):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                runpy.run_path(script, run_name="__main__")
            return output.getvalue()

    ranks(2, example, "resized", 15)
    resized = ranks(2, lambda: on_first(1, example, "resized", 30))[0]
    assert resized.startswith("weights ") and resized == ranks(2, example, "whole", 30)[0]
    rows = list(map(json.loads, (tmp_path / "resized/metrics.jsonl").read_text().splitlines()))
    assert [row["ranks"] for row in rows] == [2] * 15 + [1] * 15
    assert rows[-1]["loss"] < rows[0]["loss"] / 10


def test_complex_gradients_need_their_convention_and_then_train_as_in_torch(ranks):
    kind, arguments = spectral.RULES[0]

    def train():
        import jax

        mesh, gradient = hs.Mesh(), jax.jit(jax.grad(spectral.loss))

        def run(convert, conjugate, change=lambda g: g):
            params, rule = jax.tree.map(convert, spectral.initial()), getattr(hs, kind)(**arguments)
            opt = hs.ShardedOptimizer(params, rule, mesh, conjugate=conjugate, **spectral.OPTIONS)
            for _ in range(spectral.STEPS):
                for x in spectral.MICROBATCHES[mesh.rank :: mesh.size]:
                    opt.accumulate(jax.tree.map(change, gradient(opt.params, x)), weight=len(x))
                opt.step()
            assert jax.tree.structure(opt.params) == jax.tree.structure(params)
            return [np.array(leaf) for leaf in spectral.leaves(opt.params)]

        with jax.enable_x64(True):
            for convert, change in itertools.product([np.array, jax.numpy.array], repeat=2):
                with pytest.raises(hs.HpcshardError, match="Pass conjugate=True"):
                    run(convert, None, change)
            return run(jax.numpy.array, True), run(np.array, False, np.conj)

    for weights in ranks(2, train)[1]:
        spectral.assert_as_in_torch(weights, kind, arguments)


def test_jaxs_arrays_come_back_as_copies_in_their_own_classes(ranks, tmp_path):
    def attempt():
        import jax
        import jax.numpy as jnp

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Net:
            pair: list
            half: jax.Array

        ones = jnp.ones(4096)
        net = Net([ones, ones], jnp.ones((), jnp.bfloat16))
        opt = hs.ShardedOptimizer(net, hs.SGD(0.25), hs.Mesh(), frozen="pair.1")
        first = opt.params
        assert opt.params is first and isinstance(first.half, jax.Array)
        hs.save(tmp_path / "saved", opt)
        opt.accumulate(first, weight=jnp.int32(2), loss=jnp.float32(3))
        assert opt.step().loss == 3

        def values(net):
            return [float(leaf.mean()) for leaf in (*net.pair, net.half)]

        assert (values(first), values(opt.params)) == ([1, 1, 1], [0.75, 1, 0.75])
        opt.params = jax.tree.map(lambda leaf: leaf * 2, opt.params)
        assert values(opt.params) == [1.5, 2, 1.5]
        hs.load(tmp_path / "saved", opt)
        assert values(opt.params) == [1, 1, 1]

    ranks(2, attempt)


def test_a_step_waits_for_calls_that_read_numpys_views(ranks):
    def attempt():
        import jax

        @jax.jit
        def late_sum(params, x):
            x = jax.lax.fori_loop(0, 200, lambda _, x: jax.numpy.tanh(x @ x + 9), x)
            return (params["w"] * x[0, 0]).sum()

        opt = hs.ShardedOptimizer({"w": np.ones(4096, np.float32)}, hs.SGD(1.0), hs.Mesh())
        x = jax.numpy.ones((256, 256))
        for weight in (1, 0, -1):
            opt.accumulate(jax.grad(lambda params: params["w"].sum())(opt.params))
            queued = late_sum(opt.params, x)
            opt.step()
            assert queued == weight * 4096

    ranks(2, attempt)
