"""Measuring GPUs."""

import json
from unittest import mock

import hpcshard as hs
from hpcshard.cli.main import main
from support import gpu, problem


def test_tune_describes_gpus_and_auto_mesh_binds_them(ranks, path, tmp_path):
    output = tmp_path / "cluster.json"

    def measure():
        import cupy

        with (
            gpu.using(path),
            mock.patch("hpcshard.device.benchmark._SIDES", (32,)),  # The mock is slow.
            mock.patch("hpcshard.device.benchmark._COPY_BYTES", 2 << 20),
            mock.patch("hpcshard.device.cuda.CudaDevice.message_bytes", 4096),
            mock.patch("hpcshard.sharding.tuning._SAMPLE_BYTES", 0),
        ):
            assert main(["tune", "--device=cuda", f"--output={output}"]) == 0
            assert cupy.get_default_memory_pool().free_bytes() < 1 << 20
            mesh = hs.auto_mesh(1e6, microbatches=4, device="cuda", cluster=output)
            opt = hs.ShardedOptimizer(problem.initial(), hs.AdamW(), mesh, comm_buffer_mb="auto")
        assert isinstance(opt.params["embed"], cupy.ndarray)
        return cupy.cuda.runtime.memGetInfo()[1], cupy.cuda.runtime.getDeviceCount()

    memory, cards = ranks(2, measure)[0]
    (machine,) = json.loads(output.read_text())["machines"]
    assert [device["type"] for device in machine["devices"]] == ["GPU", "GPU"]
    share = memory / 1e9 / (2 if cards == 1 else 1)
    assert all(abs(device["memory"] - share) < 0.01 for device in machine["devices"])
    assert machine["devices"][0]["hp_gflops"] > 0 and machine["interconnect"]["bandwidth"] > 0
