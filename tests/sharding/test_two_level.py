"""`presum`: the bits of a serial two-level sum, on every mesh."""

import functools
import itertools
import math
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.comm.transport import HostTransport
from support import layers, problem, two_nodes
from support.late_messages import late_gathers

TIES = {"head": "embed"}
COUNT, STEPS = 11, 3
WEIGHTS = (3, 0.3, 2, 7, 1, 0, 5, 1.7, 4, 0.9, 2)


def weight_of(step, number):
    """The last step skips a stretch that covers whole rounds and parts."""
    return 0 if step == 2 and 2 <= number < 8 else WEIGHTS[number]


def used(names, step, number):
    chance = random.Random(step * 100 + number)
    return {name for name in reversed(list(names)) if chance.random() < 0.7}


def gradients(params, step, number):
    names = used(params, step, number)
    return problem.gradients({n: w for n, w in params.items() if n in names}, step, number)


def train(opt, mesh, steps=STEPS):
    """Odd ranks stream their gradients and destroy them, and so wait at other times."""

    def streamed(grads):
        for name, gradient in grads.items():
            yield name, gradient
            gradient[...] = np.nan

    sampler, norms = hs.Sampler(COUNT, mesh, batch=COUNT, microbatch=1), []
    for step in range(opt.steps_taken, steps):
        for microbatch in sampler.at(step):
            grads = gradients(opt.params, step, microbatch.number)
            given = streamed(grads) if mesh.rank % 2 else grads
            opt.accumulate(given, weight=weight_of(step, microbatch.number))
        norms.append(opt.step().grad_norm)
    return opt.digest(), norms


def trained(dtype, mesh, options=()):
    mesh, opt = problem.build(dtype, mesh=mesh, ties=TIES, **dict(options))
    return train(opt, mesh)


def serial(presum, weight_of=weight_of):
    """Momentum SGD in NumPy alone. Its rate and momentum are powers of two."""
    params, velocity = problem.initial("float32"), {}
    for step in range(STEPS):
        total = {}
        for first in range(0, COUNT, presum):
            part = {}
            for number in range(COUNT)[first : first + presum]:
                weight = np.float32(weight_of(step, number))
                for name, gradient in gradients(params, step, number).items() if weight else ():
                    term = weight * gradient
                    part[name] = part[name] + term if name in part else term
            total |= {n: total[n] + sums if n in total else sums for n, sums in part.items()}
        scale = np.float32(1 / math.fsum(weight_of(step, number) for number in range(COUNT)))
        for name, sums in total.items():
            mean = sums * scale
            velocity[name] = velocity[name] / 2 + mean if name in velocity else mean
            params[name] = params[name] - velocity[name] / 4
    return {name: np.asarray(values).tobytes() for name, values in params.items()}


def on_every_shape(presum, first):
    """The `first` ranks and the others, each as every data x sharding."""
    from mpi4py import MPI

    comm, found = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank < first), {}
    for data in (n for n in range(1, comm.size + 1) if comm.size % n == 0):
        mesh = hs.Mesh(data=data, comm=comm, presum=presum)
        rule, megabytes = hs.SGD(lr=0.25, momentum=0.5), [None, 0.016][(presum + data) % 2]
        opt = hs.ShardedOptimizer(problem.initial(), rule, mesh, comm_buffer_mb=megabytes)
        train(opt, mesh)
        found[data, comm.size // data] = {name: w.tobytes() for name, w in opt.params.items()}
    comm.Free()
    return found


@pytest.mark.parametrize("first", [8, 7, 6, 5, 4])
@pytest.mark.parametrize("presum", [2, 3, 20])
def test_every_shape_gives_the_bits_of_a_serial_two_level_sum(ranks, presum, first):
    expected = serial(presum)
    assert (expected == serial(1)) == (presum >= COUNT)  # One part is one sum in order.
    for found in ranks(8, on_every_shape, presum, first, timeout=280):
        assert found and [shape for shape, bits in found.items() if bits != expected] == []


class OneTensor:
    """A layer with one of the problem's tensors. Its activation is the step and the number."""

    def __init__(self, name, rng):
        self.name, self.params = name, {"w": problem.initial()[name]}

    def forward(self, x, context):
        return x, (self.params["w"].copy(), *map(int, x))  # A copy, so that a stale weight shows.

    def backward(self, saved, dy):
        weight, step, number = saved
        if self.name not in used(problem.SHAPES, step, number):
            return dy, {}
        return dy, {"w": problem.gradients({self.name: weight}, step, number)[self.name]}


def pipelined_weights(mesh, overlap):
    """This stage's, after steps of microbatches of 3 samples and a last one of 2."""
    model = [functools.partial(OneTensor, name) for name in problem.SHAPES]
    rule, batch = hs.SGD(lr=0.25, momentum=0.5), 3 * COUNT - 1
    pipe = hs.Pipeline(model, lambda y, *_: (0.0, y), mesh, rule=rule, overlap=overlap)
    sampler = hs.Sampler(batch, mesh, batch=batch, microbatch=3)
    for step in range(STEPS):
        pipe.step(sampler.at(step), lambda mb, step=step: (np.float32([step, mb.number]), None))
    return {layer.name: layer.params["w"].tobytes() for layer in pipe.layers.values()}


def on_every_pipeline_shape(presum, first):
    """As `on_every_shape`, with every number of stages too, and with and without overlap."""
    from mpi4py import MPI

    comm, found = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank < first), {}
    for stages, data in itertools.product(range(1, comm.size + 1), repeat=2):
        if comm.size % (stages * data) == 0:
            mesh = hs.Mesh(pipeline=stages, data=data, comm=comm, presum=presum)
            for overlap in (False, True):
                with late_gathers():
                    shares = comm.allgather(pipelined_weights(mesh, overlap))
                found[stages, data, overlap] = {item for one in shares for item in one.items()}
    comm.Free()
    return found


@pytest.mark.parametrize("first", [8, 7, 6, 5, 4])
def test_every_pipeline_shape_gives_those_bits_with_and_without_overlap(ranks, first):
    expected = set(serial(3, lambda _, number: 3 if number < COUNT - 1 else 2).items())
    for found in ranks(8, on_every_pipeline_shape, 3, first, timeout=280):
        assert found and [shape for shape, bits in found.items() if bits != expected] == []


@pytest.mark.parametrize("presum", [1, 3])
def test_all_dtypes_with_ties_clipping_and_loss_scaling(ranks, presum):
    options = {"loss_scale": 4.0}
    (plain,) = ranks(1, trained, "mixed", {}, options)
    (expected,) = ranks(1, trained, "mixed", {"presum": presum}, options)
    assert (expected == plain) == (presum == 1)
    for count, data, megabytes in [(4, 2, 0.004), (4, 2, None), (3, 3, 0.01), (3, 1, 1e-9)]:
        mesh, more = {"data": data, "presum": presum}, {"comm_buffer_mb": megabytes}
        assert ranks(count, trained, "mixed", mesh, options | more) == [expected] * count


def test_routes_of_several_phases_on_both_levels(ranks):
    def in_small_waves():
        with mock.patch("hpcshard.comm.routes.PEERS_AT_ONCE", 2):
            return trained("mixed", {"data": 2, "presum": 3}, {"comm_buffer_mb": 0.01})

    assert ranks(8, in_small_waves) == ranks(1, trained, "mixed", {"presum": 3}) * 8


@pytest.mark.parametrize("options", [{"stage": 1}, {"reduction": "native"}])
def test_the_other_reductions_agree_to_rounding(ranks, options):
    ((_, expected),) = ranks(1, trained, "float64", {})
    for _, norms in ranks(4, trained, "float64", {"data": 2, "presum": 3}, options):
        assert norms == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_pipelines(ranks, schedule):
    def pipelined(stages, data, presum):
        mesh = hs.Mesh(pipeline=stages, data=data, presum=presum)
        with mock.patch.object(hs, "Mesh", lambda **_: mesh):
            return layers.train(*layers.pipeline(stages, schedule=schedule, batch=14, microbatch=2))

    (expected,) = ranks(1, pipelined, 1, 1, 3)
    assert ranks(1, pipelined, 1, 1, None) != [expected]
    for count, stages, data in [(8, 2, 2), (4, 2, 2), (4, 2, 1), (8, 4, 2)]:
        assert ranks(count, pipelined, stages, data, 3) == [expected] * count


def test_a_resize_keeps_the_bits_and_another_presum_is_warned_of(ranks, tmp_path):
    def resumed(mesh, steps):
        mesh, opt = problem.build("mixed", mesh=mesh, ties=TIES)
        with mock.patch("hpcshard.comm.consensus.log") as log:
            if steps > 1:
                hs.load(tmp_path, opt)
        digest, _ = train(opt, mesh, steps)
        hs.save(tmp_path, opt)
        return digest, [call.args[1] for call in log.warning.call_args_list]

    ((expected, _),) = ranks(1, trained, "mixed", {"presum": 3})
    ranks(4, resumed, {"data": 2, "presum": 3}, 1)
    assert ranks(3, resumed, {"data": 3, "presum": 3}, STEPS) == [(expected, [])] * 3
    ((_, (warning,)),) = ranks(1, resumed, {}, STEPS)
    assert "was ordered (stage 2, presum=3) and is now ordered (stage 2)" in warning


def test_a_discarded_step_leaves_nothing_in_a_part(ranks):
    def with_a_bad_start():
        mesh, opt = problem.build("mixed", mesh={"data": 2, "presum": 3}, ties=TIES)
        grads = problem.gradients(opt.params, 9, 9)
        with pytest.raises(hs.HpcshardError, match="discarded"):
            opt.accumulate([*grads.items(), *[("nonsense", grads["pair"])] * (mesh.rank == 3)])
        return train(opt, mesh)

    assert ranks(4, with_a_bad_start) == ranks(1, trained, "mixed", {"presum": 3}) * 4


@pytest.mark.parametrize(("data", "each"), [(2, 1), (2, 5), (4, 3)])
def test_with_a_part_for_each_group_one_gradient_and_one_gather_cross(ranks, data, each):
    size, members = 8 * 128 * 100, 8 // data

    def bytes_to_other_groups():
        mesh, ones = hs.Mesh(data=data, presum=members * each), {"w": np.ones(size, np.float32)}
        opt, sent, start = hs.ShardedOptimizer(ones, hs.SGD(), mesh), Counter(), HostTransport.start

        def counting(transport, group, route, *arguments):
            job_ranks = group.comm.Get_group().Translate_ranks(None, mesh._comms.world.comm.group)
            for sends, _ in route.phases:
                for peer, (count, _) in zip(*sends, strict=True):
                    sent[job_ranks[peer] // members] += count
            return start(transport, group, route, *arguments)

        with mock.patch.object(HostTransport, "start", counting):
            for _ in range(each):
                opt.accumulate(ones)
            opt.step()
        return sent.total() - sent[mesh.data.rank]

    assert sum(ranks(8, bytes_to_other_groups)) == 2 * 4 * size * (data - 1)


@pytest.mark.parametrize(
    ("count", "stages", "shape"),
    [(4, 1, "data=2, sharding=2"), (8, 4, "data=1, sharding=2"), (3, 1, "data=3, sharding=1")],
)
def test_each_node_becomes_a_group_as_far_as_nodes_and_stages_allow(ranks, count, stages, shape):
    def grouped():
        with two_nodes.cyclic():
            mesh = hs.Mesh(pipeline=stages, presum=4)
        return repr(mesh), len({rank % 2 for rank in mesh.sharding.allgather(mesh.rank)})

    assert ranks(count, grouped) == [(f"Mesh({shape}, pipeline={stages}, presum=4)", 1)] * count


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0, 0], "presum must be a whole number of at least 1, not 0"),
        ([2, 2.5], "on rank 1: presum must be a whole number of at least 1, not 2.5"),
        ([True, True], "not True"),
        ([2, None], "presum is 2 on rank 0 but None on rank 1"),
    ],
)
def test_bad_values(ranks, given, message):
    def attempt():
        rank = hs.Mesh().rank
        with pytest.raises(hs.HpcshardError, match=message):
            hs.Mesh(presum=given[rank])

    ranks(2, attempt)


def test_a_part_may_be_longer_than_any_step(ranks):
    def digest(presum):
        return trained("float32", {"data": 2, "presum": presum})

    assert ranks(2, digest, 10**30) == ranks(2, digest, COUNT)


def test_fewer_parts_than_groups_are_warned_of_with_the_value_to_use(ranks):
    def warnings(presum):
        mesh = hs.Mesh(data=2, presum=presum)
        with mock.patch("hpcshard.comm.consensus.log") as log:
            hs.Sampler(100, mesh, batch=12, microbatch=1)
        return [call.args[1] for call in log.warning.call_args_list]

    (warning,), *others = ranks(4, warnings, 12)
    assert "2 of 4 replicas will compute nothing" in warning and warning.endswith("presum=6")
    assert others == [[]] * 3 and ranks(4, warnings, 6) == [[]] * 4


def test_a_job_on_several_nodes_is_told_once_which_presum_to_use(ranks):
    def warnings(presum):
        with two_nodes.cyclic(), mock.patch("hpcshard.comm.consensus.log") as log:
            mesh, ones = hs.Mesh(presum=presum), {"w": np.ones(1 << 18, np.float32)}
            opt = hs.ShardedOptimizer(ones, hs.SGD(), mesh)
            for _ in range(2):
                for _ in range(3):
                    opt.accumulate(ones)
                opt.step()
        return [call.args[1] for call in log.warning.call_args_list]

    (warning,), *others = ranks(4, warnings, None)
    assert "each of 2 nodes sends 3.0 MiB" in warning and "Mesh(presum=6)" in warning
    assert others == [[]] * 3 and ranks(4, warnings, 6) == [[]] * 4


def test_auto_mesh_plans_for_it(ranks, tmp_path):
    def chosen():
        with two_nodes.cyclic():
            return repr(hs.auto_mesh(1e7, microbatches=8, cluster=tmp_path / "c.json", presum=4))

    (tmp_path / "c.json").write_text(two_nodes.cluster_file())
    assert ranks(4, chosen) == ["Mesh(data=2, sharding=2, pipeline=1, presum=4)"] * 4
