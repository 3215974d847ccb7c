"""Each wait in the GPU code is needed, and the mock driver notices when it is taken out."""

import functools
import sys
from unittest import mock

import pytest

from hpcshard import HpcshardError
from support import gpu_runs


def overwriting(path, **options):
    def run():
        import cupy

        # On the default stream, Open MPI's own copies would do some of the waiting.
        with cupy.cuda.Stream(non_blocking=True):
            return gpu_runs.on_gpu(path, options, gpu_runs.overwritten)[1]

    return run


def on_side_streams():
    return gpu_runs.on_gpu("direct", {}, gpu_runs.from_late_side_streams)[1]


def pushed():
    return gpu_runs.pushed_from_two_streams("direct")


# What is taken out, from which function, and a run that needs it.
REMOVALS = [
    ("has_passed", "DirectTransfer.is_ready", overwriting("direct")),
    ("has_passed", "DirectTransfer.is_ready", overwriting("staged")),
    ("synchronize", "DirectTransfer.wait", overwriting("direct", offload=True)),
    ("wait_event", "StagedTransfer.expose", overwriting("staged")),
    ("wait_event", "StagedTransfer.take_back", overwriting("staged")),
    ("has_passed", "Streams.scratch", overwriting("staged")),
    ("wait_event", "Streams.current", on_side_streams),
    ("wait_event", "Streams.hold_back_earlier", pushed),
    ("synchronize", "Streams.synchronize", lambda: gpu_runs.pushed_from_two_streams("staged")),
]


@pytest.fixture(scope="module")
def expected(ranks):
    return ranks(1, gpu_runs.on_cpu)[0][1]


@pytest.mark.parametrize(("wait", "caller", "run"), REMOVALS)
def test_a_removed_wait_gives_wrong_numbers(ranks, expected, wait, caller, run):
    def without_the_wait():
        import cupy

        from hpcshard.device import streams

        stream = cupy.cuda.stream._BaseStream
        owner = {"has_passed": streams, "synchronize": cupy.cuda.Event, "wait_event": stream}[wait]
        code = functools.reduce(getattr, caller.split("."), streams).__code__
        real = vars(owner)[wait]

        def skipped(*arguments):
            return sys._getframe(1).f_code is code or real(*arguments)

        try:
            with mock.patch.object(owner, wait, skipped):
                return run()
        except HpcshardError as error:
            assert "disagree on the weights" in str(error)
            return None
        finally:
            cupy.cuda.runtime.deviceSynchronize()

    # With a peer, the wait for the last messages holds back the earlier streams as well.
    count = 1 if caller == "Streams.hold_back_earlier" else 2
    for without_it, with_it in ranks(count, lambda: (without_the_wait(), run())):
        assert without_it != expected
        assert with_it == expected
