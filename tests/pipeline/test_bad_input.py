"""A mistake is named on every rank and loses nothing. Uncaught, it ends the job."""

import re
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.pipeline import executor
from support import layers
from support.layers import Dense, load, model, pipeline, train


def refused(options, message):
    with pytest.raises(hs.HpcshardError, match=message):
        pipeline(2, **options)


class WithoutBackward:
    def forward(self, x, context):
        return x, None


def with_params(params):
    def factory(rng):
        layer = Dense(rng)
        layer.params = params
        return layer

    return factory


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [Dense]}, "2 stages need at least 2 layers, but there are 1"),
        ({"layers": []}, "there are 0"),
        ({"layers": Dense}, "layers must be a list or a dict"),
        ({"layers": {1: Dense, 2: Dense}}, "layer names must be non-empty strings"),
        (
            {"layers": model(e=WithoutBackward())},
            "layer 'e' is a WithoutBackward, but must be a fac",
        ),
        ({"layers": model(e=lambda rng: WithoutBackward())}, "layer 'e': it must return an object"),
        ({"layers": model(e=lambda: None)}, "factory of layer 'e' raised TypeError"),
        ({"layers": model(e=with_params([1]))}, "layer 'e': a layer's params must be a dict"),
        ({"layers": model(e=with_params({"w": [1.0]}))}, "'e.w' must be a NumPy or CuPy array"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"schedule": "1F1B"}, "schedule must be one of 'gpipe', '1f1b'"),
        ({"chunks": 2}, 'needs schedule="interleaved"'),
        ({"schedule": "interleaved", "chunks": 5}, "2 stages of 5 chunks each need at least 10"),
        ({"clip": 1.0}, "has the option 'clip'"),
        ({"rule": "adam"}, "rule must be"),
        ({"seed": -1}, "seed must be"),
        ({"recompute": "no"}, "recompute must be"),
        ({"stall_seconds": 0}, "stall_seconds must be"),
        ({"ties": {"head.tabel": "embed.table"}}, "no layer has the parameter 'head.tabel'"),
        ({"ties": {"e.w": "embed.table"}}, "'e.w' is float64 .6, 6., but the weight"),
    ],
)
def test_bad_arguments(ranks, options, message):
    ranks(2, refused, options, message)


def test_ranks_that_disagree(ranks):
    def disagreeing():
        first = hs.Mesh().rank == 0
        refused({"schedule": "gpipe" if first else "1f1b"}, "schedule is 'gpipe' on rank 0")
        refused({"cuts": [2 if first else 3]}, "ranks disagree on the pipeline: the cut")
        pipe, sampler = pipeline(2)
        good = sampler.at(0)
        for call, arguments, message in [
            (pipe.step, (sampler.at(first * 1), load), "the same ones on all stages"),
            (pipe.step, ([], load), "at least one microbatch"),
            (pipe.step, (good if first else 0, load), "rank 1: step takes the microbatches of sam"),
            (pipe.evaluate, (good, good), "load must be a function"),
            (pipe.step if first else pipe.evaluate, (good, load), r"1 has reached pipeline.evalu"),
        ]:
            with pytest.raises(hs.HpcshardError, match=message):
                call(*arguments)
        return train(pipe, sampler) == train(*pipeline(2))

    assert ranks(2, disagreeing) == [True, True]


def fail(*_):
    raise ValueError("no good")


def late_failure():
    yield "b", np.zeros(6)
    fail()


# The method to break, what becomes of its result, and the message. Layer d ends the first stage.
FAULTS = {
    "forward raises": ("forward", fail, "forward pass of layer 'd' raised ValueError: no good"),
    "backward raises": ("backward", fail, "backward pass of layer 'd' raised ValueError: no good"),
    "generator raises": (
        "backward",
        lambda dx, _: (dx, late_failure()),
        "weight gradients of layer 'd' raised ValueError",
    ),
    "no pair": (
        "forward",
        lambda y, _: y[0],
        r"layer 'd': it must return the pair \(output, saved",
    ),
    "a list": (
        "forward",
        lambda y, s: (list(y), s),
        "layer 'd': only arrays.* not a builtins.list",
    ),
    "text": ("forward", lambda y, s: (np.array(["a"]), s), "layer 'd': only numbers"),
    "shape": (
        "forward",
        lambda y, s: ((y[0][:, :5], y[1]), s),
        "layer 'd' does not fit the activation edge from 'forward 0' to 'forward 1': it has agreed "
        r"on a tuple of float64 \(3, 6\), int64 \(3,\) .* but got a tuple of float64 \(3, 5\)",
    ),
    "dtype": (
        "forward",
        lambda y, s: ((y[0].astype("f4"), y[1]), s),
        "layer 'd' does not fit the activation edge .* but got a tuple of float32",
    ),
    "no gradients": ("backward", lambda dx, _: (dx, None), "layer 'd': weight gradients must be"),
    "unknown key": ("backward", lambda dx, _: (dx, {"v": dx[0]}), "'v' is not among its params"),
    "gradient shape": ("backward", lambda dx, _: (dx, {"w": dx[0]}), "gradient 'd.w' has shape"),
}


def survives(fault, options):
    """Only one replica fails, in the middle of a step."""
    method, spoil, message = FAULTS[fault]
    pipe, sampler = pipeline(2, cuts=["e"], **options)
    train(pipe, sampler, 1)
    layer, calls = pipe.layers.get("d", Dense(np.random.default_rng())), iter(range(99))
    sound = getattr(layer, method)

    def spoiled(*arguments):
        result = sound(*arguments)
        return spoil(*result) if sampler.at(0)[0].number == 0 and next(calls) == 1 else result

    with (
        mock.patch.object(executor, "GRACE_SECONDS", 60),
        mock.patch.object(layer, method, spoiled),
        pytest.raises(hs.HpcshardError, match=f"at microbatch 1, .*{message}"),
    ):
        train(pipe, sampler, 1)
    return train(pipe, sampler, 2)[0] == train(*pipeline(2, **options))[0]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_layer_is_named_on_every_rank_and_the_step_can_be_repeated(ranks, fault):
    assert all(ranks(4, survives, fault, {}))


@pytest.mark.parametrize("options", [{"schedule": "zero-bubble"}, {"stage": 1}], ids=str)
def test_so_too_where_gradients_come_late_or_stay_local(ranks, options):
    assert all(ranks(4, survives, "generator raises", options))


def test_a_faulty_loss_load_or_metric_is_named(ranks):
    def faulty():
        def expect(message, call, *arguments):
            with pytest.raises(hs.HpcshardError, match=message):
                call(sampler.at(0), *arguments)

        pipe, sampler = pipeline(2)
        with mock.patch.object(executor, "GRACE_SECONDS", 60):
            expect("the load function raised ValueError", pipe.step, fail)
            expect(r"load function: it must return the pair \(inputs", pipe.step, lambda _: None)
            expect("the metric raised ValueError", pipe.evaluate, load, fail)
            expect("the metric: it must give one number", pipe.evaluate, load, lambda y, _: y)
            pipe, _ = pipeline(2, loss=lambda *given: layers.loss(*given)[::-1])
            expect(r"the loss function: it must give one number.*\(3, 11\)", pipe.step, load)

    ranks(2, faulty)


SCRIPT = """
import time
from mpi4py import MPI
from support.layers import Dense, model, pipeline, train

class Hanging(Dense):
    def forward(self, x, context):
        time.sleep(600)

class FailingLater(Dense):
    def forward(self, x, context):
        self.forward = lambda *_: 1 / 0
        return super().forward(x, context)

train(*pipeline(2, {}))
"""


def job_output(mpiexec, arguments):
    job = mpiexec(2, "-c", SCRIPT.format(arguments), check=False, timeout=90)
    assert job.returncode
    return job.stderr


def test_a_layer_that_raises_ends_the_job_with_its_traceback(mpiexec):
    output = job_output(mpiexec, "model(e=FailingLater)")
    assert "the forward pass of layer 'e' raised ZeroDivisionError" in output
    assert re.search(r'File "<string>", line \d+, in <lambda>', output)


def test_it_does_so_even_while_another_stage_hangs(mpiexec):
    output = job_output(mpiexec, "model(a=FailingLater, e=Hanging)")
    assert "the forward pass of layer 'a' raised ZeroDivisionError" in output


def test_a_stall_names_the_task_and_the_edge(mpiexec):
    assert (
        "rank 0 has stalled for 2 s: task 'backward 0' at microbatch 0 waits for input on the "
        "gradient edge from 'backward 1' to 'backward 0' (its other end is on rank 1)"
    ) in job_output(mpiexec, "model(e=Hanging), stall_seconds=[2, 600][MPI.COMM_WORLD.rank]")


CAUGHT = """
import hpcshard as hs
from hpcshard.pipeline import executor
from mpi4py import MPI
from support.layers import Dense, model, pipeline, train

world, executor.GRACE_SECONDS = MPI.COMM_WORLD, 0.01

class FailingOrLate(Dense):
    def forward(self, x, context):
        if world.rank:
            raise ValueError
        world.recv(source=1)
        return super().forward(x, context)

try:
    train(*pipeline(1, model(a=FailingOrLate), batch=6, stage=1, stall_seconds=1))
except hs.HpcshardError:
    if world.rank:
        world.send("I have left the step", 0)
world.Barrier()
"""


def test_a_rank_that_raises_alone_and_catches_it_cannot_hang_the_job(mpiexec):
    job = mpiexec(2, "-c", CAUGHT, check=False, timeout=90)
    assert job.returncode
    assert "rank 0 has stalled for 1 s: another rank has failed" in job.stderr
    assert "an exception interrupted a microbatch" in job.stderr
