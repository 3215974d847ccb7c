"""Audits of pipelines, which must also find the stage that is at fault."""

import numpy as np
import pytest

import hpcshard as hs
from support import layers
from support.audited import flipped


class Counting(layers.Dense):
    def __init__(self, rng):
        super().__init__(rng)
        self.buffers = {"rows": np.zeros(1)}

    def forward(self, x, context):
        self.buffers["rows"] += len(x[0]) * context.needs_backward
        return super().forward(x, context)


def noisy_load(microbatch):
    tokens, wanted = layers.load(microbatch)
    return microbatch.rng.permutation(tokens), wanted


def train(folder, every, model, presum=None, batch=14, **options):
    mesh = hs.Mesh(pipeline=2, presum=presum)
    sampler = hs.Sampler(layers.SAMPLES, mesh, batch=batch, microbatch=3)
    pipe = hs.Pipeline(model, layers.loss, mesh, rule=hs.Adam(0.01), ties=layers.TIES, **options)
    with hs.Run(folder, pipe, sampler=sampler, audit_every=every, progress=False) as run:
        results = [pipe.step(sampler.at(step), noisy_load) for step in run.steps(4)]
    buffers = [repr(getattr(layer, "buffers", None)) for layer in pipe.layers.values()]
    return pipe.digest(), results, buffers


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (4, {"schedule": "1f1b", "overlap": True}),
        (4, {"schedule": "gpipe", "recompute": True}),
        (4, {"schedule": "zero-bubble", "presum": 2}),
        (4, {"schedule": "interleaved", "stage": 1}),
        (6, {"schedule": "interleaved", "batch": 6}),  # The last replica is idle.
    ],
)
def test_an_audit_changes_nothing(ranks, tmp_path, count, options):
    def both():
        model = layers.model(b=Counting, d=Counting)
        return [train(tmp_path / str(every), every, model, **options) for every in (None, 2)]

    for plain, audited in ranks(count, both):
        assert audited == plain
    assert '"audits_passed": 2' in (tmp_path / "2/launches/1.json").read_text()


@pytest.mark.parametrize("where", ["output", "input gradient", "weight gradient"])
@pytest.mark.parametrize(("layer", "rank"), [("drop", 1), ("c", 5)])
def test_the_stage_at_fault_is_named(ranks, tmp_path, where, layer, rank):
    def run():
        from mpi4py import MPI

        def spoilt(place, array):
            return array * (1 + 1e-9) if (place, rank) == (where, MPI.COMM_WORLD.rank) else array

        class Faulty(layers.Dense):
            def forward(self, x, context):
                (y, tokens), saved = super().forward(x, context)
                return (spoilt("output", y), tokens), saved

            def backward(self, saved, dy):
                (dx, _), gradients = super().backward(saved, dy)
                gradients = dict(gradients)
                if (where, rank) == ("weight gradient", MPI.COMM_WORLD.rank):
                    gradients["w"] = flipped(gradients["w"])
                return (spoilt("input gradient", dx), None), gradients

        with pytest.raises(hs.HpcshardError, match=rf"replicas, rank {rank} on \S+ is at") as error:
            train(tmp_path, 2, layers.model(**{layer: Faulty}), schedule="zero-bubble")
        return str(error.value)

    wanted = f"of '{layer}.w' differs" if where == "weight gradient" else "the gradient of '"
    assert all(wanted in message for message in ranks(6, run))
