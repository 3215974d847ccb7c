"""Nested, complex and foreign parameters, against serial PyTorch. No test here needs JAX."""

import collections

import h5py
import numpy as np
import pytest
import torch

import hpcshard as hs
from hpcshard.sharding.interchange import to_native
from support import spectral

Pair = collections.namedtuple("Pair", "scale shift")
ONES = np.ones(3, np.float32)


class Foreign:
    """An array that has nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def by_name(tree):
    first, (w, b) = tree["layers"]
    return {"layers.0.z": first["z"], "layers.1.0": w, "layers.1.1": b, "gain": tree["gain"]}


FORMS = {
    "nested": (lambda tree: tree, lambda grads: grads),
    "flat": (by_name, by_name),
    "named gradients": (lambda tree: tree, by_name),
    "streamed": (lambda tree: tree, lambda grads: reversed(by_name(grads).items())),
    "listed pairs": (lambda tree: tree, lambda grads: list(by_name(grads).items())),
    "dlpack": (lambda tree: spectral.mapped(Foreign, tree),) * 2,
}


def train(rule, form):
    """The gradient of `spectral.loss`, by hand and in PyTorch's convention."""
    mesh, (as_params, as_grads) = hs.Mesh(), FORMS[form]
    opt = hs.ShardedOptimizer(as_params(spectral.initial()), rule, mesh, **spectral.OPTIONS)
    for _ in range(spectral.STEPS):
        for x in spectral.MICROBATCHES[mesh.rank :: mesh.size]:
            z, w, b, gain = (opt.params if form == "flat" else by_name(opt.params)).values()
            error = gain * (x @ z) * w + b - 1
            dy = 2 * error / error.size
            dz = x.conj().T @ (dy * w * gain.conj())
            dw = (dy.conj() * gain * (x @ z)).real.sum(0)
            dgain = np.array((dy * (x @ z * w).conj()).sum())
            grads = {"layers": [{"z": np.asfortranarray(dz)}, (dw, dy.sum(0))], "gain": dgain}
            opt.accumulate(as_grads(grads), weight=len(x))
        opt.step()
    weights = opt.params if form == "flat" else by_name(opt.params)
    return list(weights.values()), opt.digest()


@pytest.mark.parametrize(("kind", "arguments"), spectral.RULES)
def test_complex_weights_train_as_in_torch_in_every_form(ranks, kind, arguments):
    rule = getattr(hs, kind)(**arguments)
    weights, digest = ranks(1, train, rule, "nested")[0]
    spectral.assert_as_in_torch(weights, kind, arguments)
    assert ranks(3, lambda: {train(rule, form)[1] for form in FORMS}) == [{digest}] * 3


def test_the_tree_keeps_its_form_and_takes_edits(ranks, tmp_path):
    def attempt():
        def build():
            tree = [Pair(ONES + 1, ONES * 2j), {7: (ONES + 2, None)}]
            return hs.ShardedOptimizer(tree, hs.SGD(1.0), hs.Mesh(), ties={"again": "0.shift"})

        opt = build()
        held = opt.params
        assert type(held[0]) is Pair and held[1][7][1] is None
        opt.accumulate([Pair(None, ONES * 1j), {7: (ONES, None)}])
        opt.accumulate({"again": ONES * 3j})
        opt.step()
        assert [held[0].scale[0], held[0].shift[0], held[1][7][0][0]] == [2, 0, 2.5]

        held[0].shift[...] = 1 + 2j
        for call in (opt.step, opt.digest, lambda: opt.params):
            opt.params[1][7] = (ONES * 5, None)
            with pytest.raises(hs.HpcshardError, match=r"'1\.7\.0' was replaced.*params = tree"):
                call()
        tree = opt.params
        tree[0], tree[1][7] = Pair(tree[1][7][0], None), (tree[0].scale,)
        opt.params = tree
        hs.save(tmp_path / "saved", opt)
        hs.load(tmp_path / "saved", opt := build())
        (scale, shift), rest = opt.params
        assert [scale[0], shift[0], rest[7][0][0], shift.dtype] == [2.5, 1 + 2j, 2, np.complex64]

    ranks(2, attempt)
    assert hs.read_weights(tmp_path / "saved")["0.shift"].tolist() == [[1, 2]] * 3


def test_mistakes_raise_on_every_rank(ranks):
    def attempt():
        mesh, params = hs.Mesh(), {"a": {"z": ONES * 1j, "w": ONES}}
        for changes, message in [
            ({"params": params | {"a.w": ONES + 1}}, "two arrays have the path 'a.w'"),
            ({"params": {"a": {(1, 2): ONES}}}, "keys must be non-empty strings or whole numbers"),
            ({"conjugate": "yes"}, "conjugate must be one of"),
            ({"conjugate": bool(mesh.rank)}, "conjugate is False on rank 0 but True"),
            ({"groups": {"a.z": hs.Muon()}}, "only Adam, AdamW and SGD update complex weights"),
        ]:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.ShardedOptimizer(**{"params": params, "rule": hs.SGD(), "mesh": mesh} | changes)
        opt = hs.ShardedOptimizer(params, hs.SGD(1.0), mesh)
        for name, gradient, message in [
            ("z", np.ones((3, 2), np.float32), r"is float32 \(3, 2\), but .* complex64 \(3,\)"),
            ("w", ONES * 1j, "has dtype complex64"),
            ("w", Foreign(ONES.astype(">f4")), "cannot be read through DLPack"),
            ("v", ONES, "belongs to no parameter"),
        ]:
            for grads in ({"a": {name: gradient}}, iter([(f"a.{name}", gradient)])):
                with pytest.raises(hs.HpcshardError, match=f"rank 1: .*'a.{name}' {message}"):
                    opt.accumulate(grads) if mesh.rank else opt.step()
        opt.accumulate(params)
        opt.step()
        assert not opt.params["a"]["z"].any()

    ranks(2, attempt)


def test_torchs_tensors_come_with_their_values():
    z = torch.tensor([1 + 2j, 3 - 4j], requires_grad=True)
    for tensor in (z, z.conj(), z.conj().imag, z.real.bfloat16()):
        array = to_native("it", tensor)
        assert (f"torch.{array.dtype}", array.tolist()) == (str(tensor.dtype), tensor.tolist())


def test_a_microbatch_takes_unsorted_and_repeated_samples_from_hdf5(ranks, tmp_path):
    rows = np.arange(10.0).reshape(5, 2)
    (mb,) = ranks(1, lambda: hs.Sampler(5, hs.Mesh(), batch=12, microbatch=12).at(0))[0]
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["rows"] = rows
        with pytest.raises(TypeError, match="increasing order"):
            file["rows"][mb.indices]
        np.testing.assert_array_equal(mb.take(file["rows"]), rows[mb.indices])
