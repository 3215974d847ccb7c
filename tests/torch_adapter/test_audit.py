"""Audits of torch models leave their buffers and loaders as they were."""

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import hpcshard as hs
from hpcshard.core.values import fingerprint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        small = [nn.Linear(6, 6) for _ in range(9)]  # Torch packs a run of such gradients itself.
        self.layers = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), *small, nn.Linear(6, 1))
        self.register_buffer("passes", torch.zeros(()))
        self.register_buffer("last", torch.zeros(6))
        self.total = 0.0

    def forward(self, x):
        self.passes += 1
        self.last = x[0].detach()
        self.total += float(x.detach().sum())
        return self.layers(x)

    def get_extra_state(self):
        return self.total

    def set_extra_state(self, total):
        self.total = total


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] + torch.randn(6)


class Stream(IterableDataset):
    def __init__(self, seed=0):
        self.seed = seed

    def shard(self, num_shards, index):
        return Stream(index)

    def __iter__(self):
        return iter(torch.randn(50, 6, generator=torch.Generator().manual_seed(self.seed)))


def train(folder, every, source, faulty=None, **options):
    mesh = hs.Mesh(presum=options.pop("presum", None))
    torch.manual_seed(0)
    model, rows = Net(), torch.randn(40, 6)
    opt = hs.torch.shard(model, torch.optim.AdamW(model.parameters()), mesh, **options)
    sampler = hs.Sampler(None if source == "streams" else 40, mesh, batch=20, microbatch=4)
    loader = {
        "indexed": lambda: hs.torch.Loader(Noisy(rows), sampler),
        "workers": lambda: hs.torch.Loader(Noisy(rows), sampler, num_workers=1, prefetch_factor=3),
        "streams": lambda: hs.torch.Loader(Stream(), sampler, streams=3),
    }[source]()
    if mesh.rank == faulty:
        model.layers[4].bias.register_hook(lambda grad: grad.nextafter(grad + 1))
    with hs.Run(folder, opt, sampler=sampler, audit_every=every, progress=False) as run:
        results = []
        for step in run.steps(4):
            for batch in loader.at(step):
                opt.backward(model(batch).square().mean())
                with torch.no_grad():
                    model(batch + 1)
            results.append(opt.step())
    state = fingerprint("", model.state_dict()).hash
    return opt.digest(), results, state, fingerprint("", torch.get_rng_state()).hash


@pytest.mark.parametrize(
    ("count", "source", "options"),
    [(2, "workers", {}), (3, "indexed", {"overlap": True}), (3, "streams", {"presum": 2})],
)
def test_an_audit_changes_nothing(ranks, tmp_path, count, source, options):
    def both():
        return [train(tmp_path / str(every), every, source, **options) for every in (None, 2)]

    for plain, audited in ranks(count, both):
        assert audited == plain
    assert '"audits_passed": 2' in (tmp_path / "2/launches/1.json").read_text()


@pytest.mark.parametrize("source", ["indexed", "streams"])
def test_the_rank_at_fault_is_named(ranks, tmp_path, source):
    def run():
        named = r"of 'layers.4.bias' differs.*rank 1 on \S+ is at fault"
        with pytest.raises(hs.HpcshardError, match=named):
            train(tmp_path, 2, source, faulty=1)

    ranks(3, run)


def test_an_audit_changes_nothing_in_a_pipeline(ranks, tmp_path):
    def run(every):
        mesh, rows = hs.Mesh(pipeline=2), torch.arange(240.0).cos().view(40, 6)
        model = [hs.torch.layer(nn.Linear, 6, 6), hs.torch.layer(Net)]
        loss = hs.torch.loss(lambda output, _: output.square().mean())
        pipe = hs.Pipeline(model, loss, mesh, rule=hs.AdamW())
        sampler = hs.Sampler(40, mesh, batch=20, microbatch=4)
        with hs.Run(tmp_path / str(every), pipe, sampler=sampler, audit_every=every) as run:
            for step in run.steps(2):
                pipe.step(sampler.at(step), lambda mb: (rows[mb.indices], None))
        return pipe.digest(), fingerprint("", dict(hs.read_weights(tmp_path / str(every)))).hash

    assert all(plain == audited for plain, audited in ranks(4, lambda: (run(None), run(1))))
    assert '"audits_passed": 2' in (tmp_path / "1/launches/1.json").read_text()
