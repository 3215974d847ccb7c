"""Training on the GPU gives the bits of one CPU rank, whatever the path, mesh or streams."""

import numpy as np
import pytest

import hpcshard as hs
from support import gpu, problem
from support.gpu_runs import (
    TIES,
    as_mapping,
    from_late_side_streams,
    on_cpu,
    on_gpu,
    overwritten,
    pushed_from_two_streams,
    shuffled_and_strided,
    some_absent,
)


@pytest.fixture(scope="module")
def expected(ranks):
    return ranks(1, on_cpu)[0]


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(("count", "data"), [(1, 1), (2, 1), (3, 1), (4, 2)])
def test_every_mesh(ranks, expected, path, offload, count, data):
    options = {"mesh": {"data": data}, "offload": offload}
    assert ranks(count, on_gpu, path, options) == [expected] * count


DTYPES = ("float64", "float32", "bfloat16", "float16")
MOMENTUM = hs.SGD(0.1, momentum=0.9)


@pytest.fixture(scope="module")
def expected_by_dtype(ranks):
    return ranks(1, lambda: {dtype: on_cpu(dtype, rule=MOMENTUM) for dtype in DTYPES})[0]


@pytest.mark.parametrize("offload", [False, True])
def test_every_dtype_with_default_buffers_and_momentum(ranks, expected_by_dtype, path, offload):
    def train():
        options = {"rule": MOMENTUM, "offload": offload, "comm_buffer_mb": None}
        return {dtype: on_gpu(path, options, as_mapping, dtype) for dtype in DTYPES}

    assert ranks(2, train) == [expected_by_dtype] * 2


def test_offload_changes_nothing_on_the_cpu(ranks, expected):
    assert ranks(2, lambda: on_cpu(offload=True)) == [expected] * 2


@pytest.mark.parametrize("options", [{"stage": 1}, {"reduction": "native"}])
def test_other_reductions_match_the_cpu_on_as_many_ranks(ranks, path, options):
    # Two terms have one sum, whatever the order in which MPI adds them.
    for found, wanted in ranks(2, lambda: (on_gpu(path, options, overwritten), on_cpu(**options))):
        assert found == wanted


@pytest.mark.parametrize("gradients", [overwritten, shuffled_and_strided, from_late_side_streams])
@pytest.mark.parametrize("count", [1, 3])
def test_any_arrival_of_gradients(ranks, expected, path, gradients, count):
    assert ranks(count, on_gpu, path, {}, gradients) == [expected] * count


@pytest.mark.parametrize("count", [1, 2])
def test_gradients_pushed_from_two_streams(ranks, expected, path, count):
    assert ranks(count, pushed_from_two_streams, path) == [expected[1]] * count


def test_a_tie_across_pipeline_stages(ranks, path):
    def staged(device):
        with gpu.using(path):
            mesh = hs.Mesh(pipeline=2, device=device)
            everything = problem.initial("bfloat16")
            everything |= {"again": everything["embed"] * 0, "head": everything["embed"] * 0}
            mine = dict(list(everything.items())[mesh.pipeline.rank :: 2])
            opt = hs.ShardedOptimizer(mine, hs.AdamW(), mesh, ties=TIES, offload=True)
            gradients = gpu.gradients if device == "cuda" else problem.gradients
            return problem.train(opt, mesh, 2, gradients), opt.digest()

    assert ranks(4, staged, "cuda") == ranks(4, staged, "cpu")


@pytest.mark.parametrize("offload", [False, True])
def test_cupy_parameters_with_edits_device_losses_and_an_overflow(ranks, path, offload):
    def train(put):
        with gpu.using(path):
            params = {name: put(array) for name, array in problem.initial("float16").items()}
            mesh = hs.Mesh()
            opt = hs.ShardedOptimizer(
                params, hs.AdamW(), mesh, loss_scale=hs.LossScale(8), offload=offload
            )
            assert all(type(view) is type(params["gain"]) for view in opt.params.values())
            results, loss = [], put(np.zeros((), np.float32))
            for step in range(4):
                opt.params["pair"] = np.array([step, 0.1])
                for number in problem.numbers_of(mesh):
                    grads = problem.gradients(problem.initial("float16"), step, number)
                    grads["pair"][0] = np.inf if (step, number) == (1, 3) else 1
                    loss[...] = number
                    opt.accumulate({name: put(g) for name, g in grads.items()}, loss=loss)
                results.append(opt.step())
            return [(r.skipped, r.loss) for r in results], opt.loss_scale, opt.digest()

    for found, wanted in ranks(2, lambda: (train(gpu.to_gpu), train(np.array))):
        assert found == wanted
        assert found[:2] == ([(False, 3.0), (True, 3.0), (False, 3.0), (False, 3.0)], 4)


def test_a_checkpoint_moves_between_cpu_gpu_and_offload(ranks, path, tmp_path):
    def leg(number, device, offload):
        with gpu.using(path):
            mesh, opt = problem.build("mixed", mesh={"device": device}, ties=TIES, offload=offload)
            if number:
                assert hs.load(tmp_path / str(number - 1), opt)["seen"].tolist() == [number - 1]
            problem.train(opt, mesh, 1, as_mapping if device == "cuda" else some_absent)
            seen = (gpu.to_gpu if device == "cuda" else np.array)(np.array([number]))
            hs.save(tmp_path / str(number), opt, {"seen": seen})
            return opt.digest()

    def uninterrupted():
        mesh, opt = problem.build("mixed", ties=TIES)
        problem.train(opt, mesh, len(legs), some_absent)
        return opt.digest()

    legs = [(1, "cpu", False), (3, "cuda", False), (2, "cuda", True), (4, "cuda", False)]
    legs += [(2, "cpu", False), (1, "cuda", True), (1, "cpu", False)]
    for number, (count, device, offload) in enumerate(legs):
        digests = ranks(count, leg, number, device, offload)
    assert digests == ranks(1, uninterrupted)


@pytest.mark.parametrize(("count", "data", "offload"), [(4, 2, False), (3, 3, True)])
def test_the_two_level_sum(ranks, path, count, data, offload):
    def on(device, data=1, **options):
        with gpu.using(path):
            mesh = {"device": device, "data": data, "presum": 3}
            mesh, opt = problem.build("mixed", mesh=mesh, ties=TIES, comm_buffer_mb=0.02, **options)
        sampler = hs.Sampler(9, mesh, batch=problem.MICROBATCHES, microbatch=1)
        for step in range(2):
            for number in (microbatch.number for microbatch in sampler.at(step)):
                grads = (overwritten if device == "cuda" else some_absent)(opt.params, step, number)
                opt.accumulate(grads, weight=problem.MICROBATCH_WEIGHTS[number])
            opt.step()
        return opt.digest()

    assert ranks(count, lambda: on("cuda", data, offload=offload)) == ranks(1, on, "cpu") * count
