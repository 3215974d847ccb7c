"""The promise: no mesh, buffer size or order of arrival changes a bit."""

import random
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES
from hpcshard.device import cpu, cpu_kernels
from support import problem, two_nodes

TIES = {"head": "embed", "again": "embed"}


def outcome(dtype, options, gradients=problem.gradients):
    mesh, opt = problem.build(dtype, ties=TIES, **options)
    return problem.train(opt, mesh, 4, gradients), opt.digest()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "mixed"])
def test_every_mesh_and_buffer_size_gives_one_result(ranks, dtype):
    (expected,) = ranks(1, outcome, dtype, {})
    assert all(result.grad_norm > 1 for result in expected[0])  # Clipping is at work.
    layouts = [(count, {}) for count in (2, 3, 4, 5)] + [
        (4, {"mesh": {"data": 2}}),
        (4, {"mesh": {"data": 2}, "comm_buffer_mb": 0.005}),
        (3, {"mesh": {"sharding": 1}, "comm_buffer_mb": 0.01}),
        (1, {"comm_buffer_mb": 0.001}),
        (5, {"comm_buffer_mb": 1e-9}),
        (2, {"comm_buffer_mb": 1e6}),
    ]
    for count, options in layouts:
        assert ranks(count, outcome, dtype, options) == [expected] * count, (count, options)


def some_absent(params, step, number):
    chance = random.Random(step * 100 + number)
    grads = problem.gradients(params, step, number)
    return {name: grads[name] for name in sorted(grads) if chance.random() < 0.4}


def shuffled_and_overwritten(params, step, number):
    """Yields in an order of this rank's own, and destroys each array once it may."""
    from mpi4py import MPI

    items = list(some_absent(params, step, number).items())
    random.Random(MPI.COMM_WORLD.rank + step).shuffle(items)
    for name, gradient in items:
        before = gradient.tobytes()
        yield name, gradient
        assert gradient.tobytes() == before
        gradient[...] = np.nan


def strided_and_read_only(params, step, number):
    for name, gradient in sorted(some_absent(params, step, number).items(), reverse=True):
        gradient = gradient.copy(order="F") if number % 2 else gradient
        gradient.flags.writeable = False
        yield name, gradient[()]


@pytest.mark.parametrize("gradients", [shuffled_and_overwritten, strided_and_read_only])
@pytest.mark.parametrize("buffer_mb", [0.004, 0.05, None])
def test_any_arrival_of_gradients_gives_one_result(ranks, gradients, buffer_mb):
    (expected,) = ranks(1, outcome, "mixed", {}, some_absent)
    assert ranks(3, outcome, "mixed", {"comm_buffer_mb": buffer_mb}, gradients) == [expected] * 3


def test_arrays_reused_in_backward_order(ranks):
    def overwritten(params, step, number):
        for name, gradient in problem.gradients(params, step, number).items():
            yield name, gradient
            gradient[...] = np.nan

    (expected,) = ranks(1, outcome, "float32", {})
    assert ranks(2, outcome, "float32", {"comm_buffer_mb": 0.004}, overwritten)[1] == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_middling_tensors_packed_for_other_ranks_give_one_result(ranks, dtype):
    def digest():
        mesh, rng = hs.Mesh(), np.random.default_rng(0)
        shapes = {f"t{i}": (100 + i, 401) for i in range(60)}
        drawn = [
            {
                name: rng.standard_normal(shape).astype(DTYPES[dtype])
                for name, shape in shapes.items()
            }
            for _ in range(4)
        ]
        opt = hs.ShardedOptimizer(drawn.pop(), hs.SGD(lr=0.1), mesh)
        assert all(bucket.packed for bucket in opt._engine.layout.buckets)
        with mock.patch.object(cpu, "compiled", wraps=cpu.compiled) as kernels:
            for grads in drawn[mesh.rank :: mesh.size]:
                opt.accumulate(reversed(grads.items()) if mesh.rank % 2 else grads)
            opt.step()
        assert (mock.call(cpu_kernels.copy, dtype) in kernels.call_args_list) == (mesh.size > 1)
        return opt.digest()

    (expected,) = ranks(1, digest)
    assert ranks(2, digest) + ranks(3, digest) == [expected] * 5


def test_exchanging_in_waves_gives_one_result(ranks):
    def in_waves():
        with mock.patch("hpcshard.comm.routes.PEERS_AT_ONCE", 2):
            return outcome("float32", {"comm_buffer_mb": 0.01}, shuffled_and_overwritten)

    assert ranks(5, in_waves)[4] == ranks(1, outcome, "float32", {}, some_absent)[0]


@pytest.mark.parametrize("options", [{}, {"mesh": {"sharding": 1}}, {"reduction": "native"}])
def test_nodes_of_unequal_sizes_relay_weights_and_save_their_slices(ranks, options, tmp_path):
    def on_one_node():
        return outcome("float32", {"comm_buffer_mb": 0.01, **options})

    def on_two_nodes():
        with two_nodes.cyclic():
            mesh, opt = problem.build(ties=TIES, comm_buffer_mb=0.01, **options)
        assert mesh._comms.teams == [[0, 2, 4], [1, 3]]
        results = problem.train(opt, mesh, 2)
        hs.save(tmp_path / "saved", opt)
        with mock.patch("hpcshard.comm.mesh.place_on_node", lambda g: divmod(g.rank, 3)[::-1]):
            mesh, opt = problem.build(ties=TIES, comm_buffer_mb=0.01, **options)
        hs.load(tmp_path / "saved", opt)
        return results + problem.train(opt, mesh, 2), opt.digest()

    assert ranks(5, on_two_nodes) == ranks(5, on_one_node)


def test_a_changing_number_of_microbatches_gives_one_result(ranks):
    def train():
        mesh, opt = problem.build(comm_buffer_mb=0.01)
        results = []
        for step, count in enumerate([1, 1, 4, 2, 7, 0, 7, 7, 3]):
            for number in problem.numbers_of(mesh, count):
                opt.accumulate(some_absent(opt.params, step, number))
            results.append(opt.step())
        return results, opt.digest()

    assert ranks(1, train)[0] == ranks(3, train)[0] == ranks(5, train)[4]


def test_two_optimizers_in_one_loop_give_one_result(ranks):
    def train():
        mesh, first = problem.build()
        both = first, hs.ShardedOptimizer(problem.initial("bfloat16"), hs.SGD(lr=0.1), mesh)
        for step in range(2):
            for number in problem.numbers_of(mesh):
                for opt in both:
                    opt.accumulate(problem.gradients(opt.params, step, number))
            for opt in both:
                opt.step()
        return [opt.digest() for opt in both]

    assert ranks(3, train) == ranks(1, train) * 3


@pytest.mark.parametrize(("count", "stages"), [(2, 2), (4, 2), (3, 3)])
@pytest.mark.parametrize("frozen", [None, "embed"])
def test_pipeline_stages_with_a_tie_across_them_give_one_result(ranks, count, stages, frozen):
    def staged():
        mesh = hs.Mesh(pipeline=stages)
        everything = problem.initial("bfloat16")
        junk = np.zeros_like(everything["embed"])
        everything |= {"again": junk, "head": junk}
        mine = dict(list(everything.items())[mesh.pipeline.rank :: stages])
        opt = hs.ShardedOptimizer(
            mine,
            hs.AdamW(lr=0.01),
            mesh,
            clip_norm=1.0,
            ties=TIES,
            frozen=frozen,
            comm_buffer_mb=0.002,
        )
        results = problem.train(opt, mesh, 4)
        return [result.grad_norm for result in results], opt.digest()

    results, digest = ranks(1, outcome, "bfloat16", {"frozen": frozen})[0]
    assert ranks(count, staged) == [([result.grad_norm for result in results], digest)] * count


def test_the_digest_sees_one_bit_a_name_and_a_shape(ranks):
    def digests():
        mesh, ones = hs.Mesh(), np.ones((2, 3), np.float32)
        nudged = ones.copy()
        nudged[1, 2] = np.nextafter(np.float32(1), np.float32(2))
        models = [{"a": ones}, {"a": nudged}, {"b": ones}, {"a": ones.reshape(3, 2)}]
        return {hs.ShardedOptimizer(params, hs.SGD(), mesh).digest() for params in models}

    assert len(ranks(2, digests)[0]) == 4
