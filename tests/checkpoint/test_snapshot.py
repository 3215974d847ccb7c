"""The copy that a background save writes from."""

from unittest import mock

import hpcshard as hs
from hpcshard.checkpoint.saving import Snapshot
from hpcshard.device import cpu, cpu_kernels
from support import problem


def test_a_snapshot_streamed_past_the_cache_keeps_every_bit(ranks):
    def check():
        mesh, params = hs.Mesh(), problem.initial("mixed", {f"t{i}": (301, 307) for i in range(4)})
        opt = hs.ShardedOptimizer(params, hs.AdamW(lr=0.01), mesh)
        problem.train(opt, mesh, 1)
        engine = opt._engine
        slices = [(b, slot) for b in engine.layout.stored_buckets for slot in engine.slots(b)]
        expected = [engine.read(*where).tobytes() for where in slices]
        with mock.patch("hpcshard.checkpoint.saving._CACHE_BYTES", 0):
            snapshot = Snapshot(engine, slices, reused=True)
        with mock.patch.object(cpu, "compiled", wraps=cpu.compiled) as kernels:
            snapshot.take()
        assert [call.args[0] for call in kernels.call_args_list] == [cpu_kernels.copy] * len(slices)
        problem.train(opt, mesh, 1)
        assert [snapshot.read(*where).tobytes() for where in slices] == expected

    ranks(2, check)
