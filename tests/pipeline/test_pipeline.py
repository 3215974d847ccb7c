"""hs.Pipeline on real ranks: against a serial reference, and against itself on other meshes."""

import gc
import time
import weakref
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core.errors import log
from hpcshard.pipeline import p2p
from hpcshard.pipeline.schedules import SCHEDULES
from support import layers
from support.layers import Dense, Dropout, Reference, load, model, pipeline, train


def trained(stages, options):
    return train(*pipeline(stages, **options))


def against_reference(stages, options):
    pipe, sampler = pipeline(stages, **options)
    reference, norms = Reference(), []
    for step in range(3):
        result = pipe.step(sampler.at(step), load)
        loss, norm = reference.step(sampler.at(step))
        assert (result.loss, result.grad_norm) == pytest.approx((loss, norm), rel=1e-12)
        norms.append(norm)
    assert max(norms) > 5, "the test must clip"
    for name, value in pipe.params.items():
        np.testing.assert_allclose(value, reference.params[name], rtol=1e-11, atol=1e-14)
    wanted = reference.evaluate(sampler.at(9))
    assert pipe.evaluate(sampler.at(9), load) == pytest.approx(wanted, rel=1e-12)
    return set(pipe.params)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("batch", "microbatch"), [(8, 3), (2, 2), (14, 2)], ids=["3+3+2", "one", "seven"]
)
def test_loss_norm_and_weights_match_a_serial_reference(ranks, schedule, batch, microbatch):
    options = {"schedule": schedule, "batch": batch, "microbatch": microbatch}
    assert set().union(*ranks(3, against_reference, 3, options)) == set(Reference().params)


@pytest.fixture(scope="module")
def on_one_rank(ranks):
    return ranks(1, trained, 1, {})[0]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("count", "stages"), [(1, 1), (2, 1), (4, 2), (4, 4)])
def test_every_rank_of_every_mesh_gets_the_same_bits(
    ranks, on_one_rank, count, stages, schedule, recompute
):
    options = {"schedule": schedule, "recompute": recompute}
    assert ranks(count, trained, stages, options) == [on_one_rank] * count


@pytest.mark.parametrize(
    "options",
    [
        {"cuts": ["drop", "c"]},  # The middle stage has no parameters.
        {"cuts": [1, 7], "schedule": "zero-bubble"},
        {"costs": [9, 1, 1, 0, 1, 1, 1, 9]},
        {"comm_buffer_mb": 1e-3},
        {"comm_buffer_mb": "auto"},
    ],
    ids=str,
)
def test_the_cut_changes_no_bit(ranks, on_one_rank, options):
    assert ranks(3, trained, 3, options) == [on_one_rank] * 3


def test_a_stage_may_hold_many_chunks(ranks, on_one_rank):
    assert ranks(2, trained, 2, {"schedule": "interleaved", "chunks": 4}) == [on_one_rank] * 2


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_replica_may_have_no_microbatch(ranks, schedule):
    options = {"batch": 3, "schedule": schedule}
    assert ranks(4, trained, 2, options) == ranks(1, trained, 1, options) * 4


@pytest.mark.parametrize("options", [{"stage": 1}, {"reduction": "native"}, {"loss_scale": 64.0}])
def test_the_optimizers_options_apply(ranks, on_one_rank, options):
    for _, results in ranks(4, trained, 2, options | {"schedule": "interleaved"}):
        for found, wanted in zip(results, on_one_rank[1], strict=True):
            assert (found.loss, found.grad_norm) == pytest.approx((wanted.loss, wanted.grad_norm))


def with_random_delays(schedule):
    from mpi4py import MPI

    rng = np.random.default_rng(MPI.COMM_WORLD.rank)

    class Erratic(Dense):
        def forward(self, x, context):
            time.sleep(rng.choice([0, 0, 0.004]))
            return super().forward(x, context)

    return trained(2, {"layers": model(a=Erratic, c=Erratic, e=Erratic), "schedule": schedule})


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_replicas_reduce_in_one_order_whatever_their_timing(ranks, on_one_rank, schedule):
    assert ranks(4, with_random_delays, schedule) == [on_one_rank] * 4


def who_builds_and_loads(options):
    built, loaded = [], []

    def watched(name, factory):
        return lambda rng: built.append(name) or factory(rng)

    pipe, sampler = pipeline(3, {name: watched(name, f) for name, f in model().items()}, **options)
    pipe.step(sampler.at(0), lambda microbatch: loaded.append(microbatch) or load(microbatch))
    assert list(pipe.layers) == built
    for name in set(built) & {"a", "d"}:
        assert pipe.layers[name].params["w"] is pipe.params[f"{name}.w"]
    return " ".join(built), len(loaded)


def test_a_rank_builds_only_its_own_layers_and_only_the_ends_load(ranks):
    found = ranks(3, who_builds_and_loads, {"costs": [5, 1, 1, 1, 1, 1, 2, 3]})
    assert found == [("embed", 5), ("a b drop c d", 0), ("e head", 5)]
    found = ranks(3, who_builds_and_loads, {"schedule": "interleaved", "cuts": [1, 2, 3, 4, 7]})
    assert found == [("embed drop", 5), ("a c d e", 0), ("b head", 5)]


def test_a_list_of_layers_is_named_by_position_and_the_seed_sets_the_weights(ranks):
    def built(seed):
        pipe, _ = pipeline(1, [Dense, Dropout, Dense], ties=None, seed=seed)
        return list(pipe.params), pipe.digest()

    (names, first), (_, second) = (ranks(1, built, seed)[0] for seed in (0, 1))
    assert names == ["0.w", "0.b", "2.w", "2.b"]
    assert first != second


def peak_alive(schedule, recompute):
    """The most microbatches of which one of this stage's layers kept activations at once."""
    alive, peak = weakref.WeakSet(), 0

    class Saved:
        pass

    class Watched(Dense):
        def forward(self, x, context):
            nonlocal peak
            y, saved = super().forward(x, context)
            alive.add(token := Saved())
            peak = max(peak, len(alive))
            return y, (saved, token)

        def backward(self, saved, dy):
            dx, gradients = super().backward(saved[0], dy)
            return dx, (item for item in gradients if saved)

    watched = model(a=Watched, b=Watched, d=Watched, e=Watched)
    options = {"schedule": schedule, "recompute": recompute, "batch": 16, "microbatch": 2}
    gc.disable()  # Activations must go at once, not at the next collection.
    try:
        train(*pipeline(4, watched, cuts=["b", "c", "e"], **options), steps=2)
    finally:
        gc.enable()
    assert not alive
    return peak


@pytest.mark.parametrize(
    ("schedule", "recompute", "credits"),
    [
        ("gpipe", False, [8, 8, 8, 8]),
        ("1f1b", False, [4, 3, 2, 1]),
        ("zero-bubble", False, [4, 4, 4, 4]),
        ("gpipe", True, [1, 1, 1, 1]),
        ("zero-bubble", True, [1, 2, 3, 4]),
    ],
)
def test_live_activations_never_exceed_the_credits(ranks, schedule, recompute, credits):
    assert ranks(4, peak_alive, schedule, recompute) == credits


def test_the_simulation_is_logged_once(ranks):
    def logged():
        with mock.patch.object(log, "info") as info:
            train(*pipeline(2, schedule="1f1b"))
        return [call.args[0] % call.args[1:] for call in info.call_args_list]

    line = "hpcshard: 1f1b on 5 microbatches has a bubble of 20.0%; peak live activations: [2, 1]"
    assert ranks(2, logged) == [[line], []]


def steady_traffic():
    pipe, sampler = pipeline(2)
    train(pipe, sampler, 1)
    receive, kept, buffers = pipe._links.receive, [], set()

    def watched(peer, array, tag, **options):
        kept.append(array)  # So that no address is used again by chance.
        if array.size > 1:
            buffers.add(array.ctypes.data)
        return receive(peer, array, tag, **options)

    with (
        mock.patch.object(pipe._links, "receive", watched),
        mock.patch.object(p2p.ItemMeta, "encoded", side_effect=AssertionError("a form was sent")),
    ):
        train(pipe, sampler, 1)
        first = len(buffers)
        train(pipe, sampler, 4)
    return first, len(buffers)


def test_the_steady_path_reuses_its_buffers_and_sends_no_shapes(ranks):
    for first, in_the_end in ranks(2, steady_traffic):
        assert 0 < first == in_the_end


def evaluated(stages, schedule):
    pipe, sampler = pipeline(stages, schedule=schedule)
    mean = pipe.evaluate(sampler.at(0), load)
    right = pipe.evaluate(sampler.at(0), load, lambda y, t: (y.argmax(axis=1) == t).mean())
    fewer = pipe.evaluate(sampler.at(0)[:1], load)
    return mean, right, fewer, train(pipe, sampler)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_evaluation_is_alike_on_any_mesh_and_leaves_training_alone(ranks, on_one_rank, schedule):
    ((mean, right, fewer, _),) = ranks(1, evaluated, 1, schedule)
    assert 0 <= right < 1 < mean != fewer
    assert ranks(4, evaluated, 4, schedule) == [(mean, right, fewer, on_one_rank)] * 4
    assert {found[:2] for found in ranks(4, evaluated, 2, schedule)} == {(mean, right)}


class Counting(Dense):
    def __init__(self, rng):
        super().__init__(rng)
        self.buffers = {"seen": np.zeros((), np.int64)}

    def forward(self, x, context):
        self.buffers["seen"] += len(x[0]) * context.needs_backward
        return super().forward(x, context)


def with_buffers(stages, folder, resume):
    pipe, sampler = pipeline(stages, model(b=Counting, e=Counting), recompute=True)
    if resume:
        hs.load(folder, pipe)
    digest, _ = train(pipe, sampler, 1 if resume else 2)
    pipe.evaluate(sampler.at(0), load)
    if not resume:
        hs.save(folder, pipe)
    counting = {name: layer for name, layer in pipe.layers.items() if hasattr(layer, "buffers")}
    return digest, {name: int(layer.buffers["seen"]) for name, layer in counting.items()}


def test_buffers_change_once_a_microbatch_and_move_between_stages(ranks, on_one_rank, tmp_path):
    ranks(3, with_buffers, 3, tmp_path / "saved", False)
    found = ranks(2, with_buffers, 2, tmp_path / "saved", True)
    assert found == [(on_one_rank[0], {"b": 3 * 14}), (on_one_rank[0], {"e": 3 * 14})]


def below_a_cut_gradient(stages):
    class Detached(Dense):
        def backward(self, saved, dy):
            return None, super().backward(saved, dy)[1]

    pipe, sampler = pipeline(stages, model(d=Detached))
    before = {name: value.copy() for name, value in pipe.params.items()}
    digest, _ = train(pipe, sampler)
    return digest, {name for name in before if (before[name] != pipe.params[name]).any()}


def test_layers_below_one_that_returns_no_gradient_are_left_alone(ranks):
    ((digest, changed),) = ranks(1, below_a_cut_gradient, 1)
    assert changed == {"d.w", "d.b", "e.w", "e.b", "head.table", "embed.table"}
    assert [found for found, _ in ranks(4, below_a_cut_gradient, 4)] == [digest] * 4


def test_a_layer_sees_the_same_strides_wherever_its_input_was_made(ranks):
    class Transposing(Dense):
        def forward(self, x, context):
            assert x[0].flags.c_contiguous
            (y, tokens), saved = super().forward(x, context)
            return (np.asfortranarray(y), tokens), saved

    options = {"layers": model(a=Transposing, b=Transposing, c=Transposing, d=Transposing)}
    assert ranks(3, trained, 3, options) == ranks(1, trained, 1, options) * 3


def test_an_overflow_on_one_stage_skips_the_step_on_all(ranks):
    def overflowing():
        class Overflowing(layers.Embed):
            def backward(self, tokens, dy):
                return None, {"table": np.full_like(self.params["table"], np.inf)}

        pipe, sampler = pipeline(2, model(embed=Overflowing), loss_scale="dynamic")
        before = pipe.digest(), pipe.loss_scale
        digest, (result,) = train(pipe, sampler, 1)
        return result.skipped, digest == before[0], pipe.loss_scale / before[1]

    assert ranks(4, overflowing) == [(True, True, 0.5)] * 4


def test_a_loss_may_weight_its_microbatches(ranks):
    class Gain:
        def __init__(self, rng):
            self.params = {"gain": np.ones(1)}

        def forward(self, x, context):
            return (x[0] * self.params["gain"], x[1]), x[0]

        def backward(self, x, dy):
            return (dy[0] * self.params["gain"], None), {"gain": dy[0] * x}

    def loss(y, weight, scale):
        return (y[0][0] if weight else np.nan, weight), (
            np.full(1, 1.0 if weight else np.nan),
            None,
        )

    def train(stages):
        mesh = hs.Mesh(pipeline=stages)
        pipe = hs.Pipeline([Gain] * 2, loss, mesh, rule=hs.SGD(1.0))
        microbatches = hs.Sampler(5, mesh, batch=5, microbatch=1).at(0)

        def load(mb, offset=0):
            return (mb.indices * 1.0, mb.indices), int(mb.indices[0]) - offset

        with pytest.raises(hs.HpcshardError, match="the microbatch's weight must be"):
            pipe.step(microbatches, lambda mb: load(mb, 1))
        found = pipe.evaluate(microbatches, load), pipe.step(microbatches, load).loss
        return *found, {float(gain[0]) for gain in pipe.params.values()}

    mean = (1 + 4 + 9 + 16) / 10
    for count, stages in ((1, 1), (2, 1), (4, 2)):
        assert ranks(count, train, stages) == [(mean, mean, {1 - mean})] * count
