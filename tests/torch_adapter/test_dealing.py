"""A serial script's DataLoader, dealt to the ranks; and torch.distributed over a mesh."""

import os
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

import hpcshard as hs
from hpcshard.torch.dealing import ELSEWHERE, dealt_batches
from support import torch_models as tm


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(23))


LOADERS = {
    "shuffled": lambda: DataLoader(range(23), 3, shuffle=True),
    "workers": lambda: DataLoader(
        range(23), 3, shuffle=True, drop_last=True, num_workers=1, persistent_workers=True
    ),
    "unbatched": lambda: DataLoader(torch.arange(16).view(8, 2), None, shuffle=True),
    "iterable": lambda: DataLoader(Counting(), 3),
    "list": lambda: list(torch.arange(23).split(3)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_serial_batch_is_on_the_rank_whose_round_sums_it(ranks, kind):
    def deal():
        mesh, found = hs.Mesh(sharding=1, presum=2), {}
        torch.manual_seed(mesh.rank)
        loader = LOADERS[kind]()
        for epoch in range(2):
            options = {"accumulation": 5, "first_step": 2 * epoch, "start": 5 * epoch}
            for one, batch in dealt_batches(loader, mesh, **options):
                if batch is not ELSEWHERE:
                    found[one.step, one.number] = batch.tolist()
        return found

    def serial():
        torch.manual_seed(0)
        loader = LOADERS[kind]()
        return {
            (2 * epoch + at // 5, at % 5): batch.tolist()
            for epoch in range(2)
            for at, batch in enumerate(loader)
            if at >= 5 * epoch
        }

    first, second = ranks(2, deal)
    assert first | second == ranks(1, serial)[0]
    assert {number for _, number in first} == {0, 1, 4}
    assert {number for _, number in second} == {2, 3}


def test_an_endless_sampler_is_refused(ranks):
    def check():
        with tm.refused("sampler has no length"):
            dealt_batches(DataLoader(range(4), 2, sampler=iter(range(4))), hs.Mesh())

    ranks(2, check)


def test_torch_distributed_starts_over_the_mesh(ranks):
    def count():
        mesh = hs.Mesh(sharding=1)
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            hs.torch.init_process_group(mesh)
        try:
            hs.torch.init_process_group(mesh)
            with tm.refused("started already, with other ranks"):
                hs.torch.init_process_group(hs.Mesh(comm=mesh.sharding))
            distributed.all_reduce(total := torch.tensor(mesh.rank + 1))
            return distributed.get_rank(), total.item()
        finally:
            distributed.destroy_process_group()

    assert ranks(3, count) == [(0, 6), (1, 6), (2, 6)]
