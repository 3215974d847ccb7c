"""Rules that need whole tensors, on the GPU."""

import numpy as np

import hpcshard as hs
from support import gpu, problem
from support.checkpoints import error_of
from support.gpu_runs import TIES, as_mapping, on_cpu, on_gpu, some_absent
from support.own_rules import GROUPS


def test_a_mix_of_rules_gives_the_cpus_bits_and_resumes_on_either(ranks, path, tmp_path):
    def part(device, gradients, steps):
        with gpu.using(path):
            mesh, opt = problem.build("mixed", mesh={"device": device}, ties=TIES, groups=GROUPS)
            with hs.Run(tmp_path, opt, progress=False) as run:
                for _ in run.steps(steps):
                    problem.train(opt, mesh, 1, gradients)
            return opt.digest()

    (expected,) = ranks(1, lambda: on_cpu(groups=GROUPS))
    assert ranks(3, on_gpu, path, {"groups": GROUPS}) == [expected] * 3
    ranks(2, part, "cuda", as_mapping, 1)
    ranks(1, part, "cpu", some_absent, 2)
    assert ranks(3, part, "cuda", as_mapping, 3) == [expected[1]] * 3


def test_muon_agrees_with_the_cpu_and_has_one_digest(ranks):
    def trained(device):
        mesh = hs.Mesh(device=device)
        params = problem.initial(shapes={"tall": (61, 37), "wide": (11, 29)})
        opt = hs.ShardedOptimizer(params, hs.Muon(0.1), mesh)
        problem.train(opt, mesh, 3, gpu.gradients if device == "cuda" else problem.gradients)
        to_host = gpu.to_host if device == "cuda" else np.array
        return opt.digest(), np.concatenate([to_host(w).ravel() for w in opt.params.values()])

    ((digest, found),) = ranks(1, trained, "cuda")
    np.testing.assert_allclose(found, ranks(1, trained, "cpu")[0][1], atol=1e-5)
    assert [one for one, _ in ranks(2, trained, "cuda")] == [digest] * 2


def test_a_save_finds_one_bit_that_differs_between_replicas(ranks, tmp_path):
    def check():
        mesh, opt = problem.build("mixed", mesh={"device": "cuda"})
        hs.save(tmp_path, opt)
        for name in ("embed", "layer.w", "layer.bias", "out.bias"):
            values = gpu.to_host(opt.params[name])
            flipped = values.copy()
            flipped.reshape(-1).view(np.uint8)[-1] ^= 128 * mesh.rank
            opt.params[name] = flipped
            assert f"{name!r} is not the same on rank 1" in error_of(hs.save, tmp_path, opt)
            opt.params[name] = values

    ranks(2, check)


def test_offload_is_refused(ranks):
    def refusal():
        return error_of(problem.build, mesh={"device": "cuda"}, groups=GROUPS, offload=True)

    assert all("offload=True is for Adam" in message for message in ranks(2, refusal))
