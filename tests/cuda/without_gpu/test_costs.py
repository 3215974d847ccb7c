"""What a step asks of the GPU, as counted by the mock driver."""

from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.comm.transport import Request
from hpcshard.sharding.layout import MAX_IN_FLIGHT
from support import gpu, mock_cuda


def ones(sizes):
    return {f"t{index}": np.ones(size, np.float32) for index, size in enumerate(sizes)}


def counts_of_a_step(path, sizes):
    import cupy

    with gpu.using(path):
        opt = hs.ShardedOptimizer(ones(sizes), hs.AdamW(), hs.Mesh(device="cuda"), clip_norm=1.0)
        grads = {name: gpu.to_gpu(array) for name, array in list(ones(sizes).items())[::2]}
        loss = cupy.ones(())
        for _ in range(2):
            with mock_cuda.counting() as counts:
                for _ in range(3):
                    opt.accumulate(grads, loss=loss)
                assert opt.step().loss == 1
        return counts.launches, counts.cupy.read_backs, counts.cupy.waits


def test_launches_grow_with_buckets_and_a_step_reads_back_once(ranks, path):
    few, many = (ranks(2, counts_of_a_step, path, [200] * count)[0] for count in (4, 400))
    launches = {
        "ordered_sum": 3,
        "add_squares": 1,
        "adam_update": 1,
        "cupy_copy__float64_float64": 3,
    }
    assert few[:2] == ({"pack_few": 3, **launches}, 1)  # CuPy's copies keep the losses.
    assert many == ({"pack_many": 3, **launches}, *few[1:])


def test_a_bucket_travels_while_the_next_ones_are_computed(ranks, path):
    def check():
        import cupy

        happened, wait = [], Request.wait

        def noting(request):
            request._transfer.wait()
            wait(request)
            happened.append("landed")

        def backward():
            for name in reversed(params):
                happened.append("queued")
                # Work that is queued behind the gradient: it runs only if something waits for it.
                stream.launch_host_func(happened.append, "computed")
                yield name, cupy.ones(4096, np.float32)

        # Open MPI's copies would wait for all that is queued on the default stream.
        with cupy.cuda.Stream(non_blocking=True) as stream, gpu.using(path):
            params, mesh = ones([4096] * (window + 2)), hs.Mesh(device="cuda")
            opt = hs.ShardedOptimizer(params, hs.SGD(), mesh, comm_buffer_mb=1 / 64)
            # Polls are the mock's time, so a late peer would let the next gradients finish.
            with mock_cuda.polls_until_done(1 << 62), mock.patch.object(Request, "wait", noting):
                opt.accumulate(backward())
        stream.synchronize()
        return happened

    # Each bucket lands after the next gradients' work was queued, and without waiting for it.
    window = MAX_IN_FLIGHT["cuda"]
    expected = ["queued"] * (window - 1) + ["queued", "computed", "landed"] * 3
    for happened in ranks(2, check):
        assert happened[: len(expected)] == expected


def test_a_pipeline_queues_its_next_task_before_a_send_has_left(ranks, path):
    def check():
        import cupy

        happened = []

        class Layer:
            def __init__(self):
                self.params = ones([3])

            def forward(self, x, context):
                happened.append("queued")
                stream.launch_host_func(happened.append, "computed")
                return cupy.ones(4096, np.float32), None

            def backward(self, saved, dy):
                return dy, {}

        with cupy.cuda.Stream(non_blocking=True) as stream, gpu.using(path):
            mesh = hs.Mesh(device="cuda", pipeline=2)
            model = [lambda _: Layer()] * 2, lambda y, *_: (0.0, y)
            pipe = hs.Pipeline(*model, mesh, rule=hs.SGD(), schedule="gpipe")
            microbatches = hs.Sampler(8, mesh, batch=2, microbatch=1).at(0)
            with mock_cuda.polls_until_done(100):
                pipe.step(microbatches, lambda _: (None, None))
        return happened

    assert ranks(2, check)[0] == ["queued", "queued", "computed", "computed"]


def test_a_gpu_with_peers_fills_its_buckets(ranks):
    def buckets(device):
        mesh = hs.Mesh(device=device)
        opt = hs.ShardedOptimizer(ones([1024] * 12), hs.SGD(), mesh, comm_buffer_mb=1 / 64)
        return len(opt._engine.layout.buckets)

    assert ranks(2, buckets, "cuda") == [3, 3]
    assert ranks(2, buckets, "cpu") + ranks(1, buckets, "cuda") == [12] * 3


def test_a_step_needs_no_large_allocation_and_asks_other_caches_for_the_rest(ranks, path):
    def check():
        params = ones([1 << 16] * 8)
        with gpu.using(path):
            opt = hs.ShardedOptimizer(params, hs.SGD(), hs.Mesh(device="cuda"), comm_buffer_mb=0.5)
        grads = {name: gpu.to_gpu(array) for name, array in params.items()}
        with mock_cuda.leave_free(1 << 16):
            opt.accumulate(grads)
            opt.step()
        with mock_cuda.leave_free(0) as limit:
            release = mock.Mock(side_effect=limit.close)
            with mock.patch.dict("sys.modules", torch=mock.Mock(**{"cuda.empty_cache": release})):
                size = opt._engine.device.empty(1 << 26, np.dtype(np.uint8)).size
        return size, release.call_count

    assert ranks(2, check) == [(1 << 26, 1)] * 2


@pytest.mark.parametrize(("offload", "bytes_each"), [(False, 2 + 16 / 2), (True, 2 + 4 / 2)])
def test_device_memory_holds_weights_shards_and_buffers_only(ranks, offload, bytes_each):
    def peak():
        params = {f"t{index}": np.ones(1 << 14, np.float16) for index in range(32)}
        mesh, options = hs.Mesh(device="cuda"), {"offload": offload, "comm_buffer_mb": 1 / 32}
        with mock_cuda.counting() as counts:
            opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, **options)
            opt.accumulate((name, gpu.to_gpu(params[name])) for name in reversed(params))
            opt.step()
        return counts.peak_bytes / (32 << 14)

    # Each bucket in flight has two buffers, of a sixteenth of a byte for each parameter.
    least = bytes_each + 2 * MAX_IN_FLIGHT["cuda"] / 16
    for found in ranks(2, peak):
        assert least < found < least + 0.25
