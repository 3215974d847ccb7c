"""Audits compare checksums that are made on the GPU."""

import pytest

import hpcshard as hs
from support import audited, problem


def train(folder, every, faulty=None):
    import cupy

    mesh = hs.Mesh(device="cuda")
    host = problem.initial("mixed")
    params = {name: cupy.asarray(array) for name, array in host.items()}
    opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, comm_buffer_mb=0.01)
    sampler = hs.Sampler(100, mesh, batch=4, microbatch=1)
    with hs.Run(folder, opt, sampler=sampler, audit_every=every, progress=False) as run:
        for step in run.steps(2):
            for mb in sampler.at(step):
                grads = problem.gradients(host, step, mb.number)
                if faulty and mesh.rank == 1:
                    grads[faulty] = audited.flipped(grads[faulty])
                opt.accumulate({name: cupy.asarray(array) for name, array in grads.items()})
            opt.step()
    return opt.digest()


def test_a_sound_run_keeps_its_bits_and_a_wrong_last_bit_is_found(ranks, tmp_path):
    def runs():
        for name in ("layer.w", "layer.bias", "gain"):  # None is a whole number of vectors.
            with pytest.raises(hs.HpcshardError, match=rf"of '{name}' differs.*rank 1 on \S+ is"):
                train(tmp_path / name, 1, name)
        return train(tmp_path / "plain", None), train(tmp_path / "audited", 1)

    assert all(plain == checked for plain, checked in ranks(3, runs))
