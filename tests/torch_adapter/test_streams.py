"""Iterable data sets as streams, whose samples no resize skips or repeats."""

import random
import threading

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import hpcshard as hs
from support import torch_models as tm
from support.checkpoints import warnings


class Files(IterableDataset):
    """Uneven files, shuffled by the global generator. It splits itself over a loader's workers."""

    def __init__(self, files=(range(7), range(100, 105), range(200, 211))):
        self.files, self.epoch = files, 0

    def shard(self, num_shards, index):
        return type(self)(self.files[index::num_shards])

    def set_epoch(self, epoch):
        self.epoch = epoch

    def samples(self):
        worker = get_worker_info()
        every = [1000 * self.epoch + sample for file in self.files for sample in file]
        return every[worker.id :: worker.num_workers] if worker else every

    def __iter__(self):
        samples = self.samples()
        while samples:
            yield samples.pop(random.randrange(min(3, len(samples))))


class Seeking(Files):
    """It goes on from a saved offset. Reading from the start is an error once `is_resumed`."""

    offset, is_resumed = 0, False

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]

    def __iter__(self):
        assert self.offset or self.epoch or not Seeking.is_resumed
        for sample in self.samples()[self.offset :]:
            self.offset += 1
            yield sample


class Forgetful(Seeking):
    """Its state lacks its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for sample in self.samples()[self.offset :]:
            self.offset += 1
            buffer.append(sample)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer


class Restless(Files):
    """It changes what it holds, shares its attributes with shallow copies, and holds a lock."""

    def __init__(self, *files):
        super().__init__(*files)
        self.rng, self.order, self.lock = random.Random(0), list(range(23)), threading.Lock()

    def __setstate__(self, attributes):
        self.__dict__ = attributes

    def __iter__(self):
        self.rng.shuffle(self.order)
        return (self.samples()[at] for at in self.order if at < len(self.samples()))


def read(folder, kind, steps, options, tracks=True):
    model, opt = tm.sharded()
    sampler = hs.Sampler(None, opt.mesh, batch={0: 5, 5: 9}, microbatch=2)
    loader, found = hs.torch.Loader(kind(), sampler, **options), {}
    with warnings() as said, hs.Run(folder, opt, sampler=sampler, progress=False) as run:
        Seeking.is_resumed = kind is Seeking and opt.steps_taken > 0
        run.track(**{"loader": loader} if tracks else {})
        for step in run.steps(steps):
            for batch, microbatch in zip(loader.at(step), sampler.at(step), strict=True):
                found[step, microbatch.number] = batch.tolist()
                opt.backward(model(0, 0))
            opt.step()
    return found, " ".join(said)


def launches(ranks, folder, kind, plan, tracks=True, **options):
    found, said = {}, ""
    for count, steps, workers in plan:
        for some, text in ranks(
            count, read, folder, kind, steps, options | {"num_workers": workers}, tracks
        ):
            assert not found.keys() & some.keys()
            found, said = found | some, said + text
    return dict(sorted(found.items())), said


@pytest.mark.parametrize(
    ("kind", "streams", "tracks", "warning"),
    [
        (Files, 1, True, ""),
        (Files, 3, False, "call run.track(loader=loader)"),
        (Restless, 2, True, ""),
        (Seeking, 2, True, ""),
        (Forgetful, 2, True, "does not bring back its samples"),
    ],
)
def test_a_resize_neither_skips_nor_repeats(ranks, tmp_path, kind, streams, tracks, warning):
    whole, _ = launches(ranks, tmp_path / "whole", kind, [(1, 9, 0)], streams=streams)
    plan = [(2, 2, 2), (3, 6, 0), (1, 9, 0)]
    resized, said = launches(ranks, tmp_path / "resized", kind, plan, tracks, streams=streams)
    assert resized == whole
    assert warning in said and (warning or "stream" not in said)
    for stream in range(streams):
        own = [s for (_, number), some in whole.items() if number % streams == stream for s in some]
        epoch = kind().shard(streams, stream).samples()
        assert sorted(own[: len(epoch)]) == epoch and own[len(epoch)] >= 1000
        assert len(set(own)) == len(own)


def test_bad_input(ranks, tmp_path):
    class Plain(IterableDataset):
        def __iter__(self):
            return iter(())

    def check():
        mesh = hs.Mesh()
        sampler = hs.Sampler(None, mesh, batch=4, microbatch=2)
        for dataset, options, message in (
            (range(4), {}, "is for an IterableDataset"),
            (Plain(), {"streams": 2}, r"needs a method shard\(num_shards, index\)"),
            (Files(), {"streams": 3}, "more than a step's 2 microbatches"),
            (Plain(), {}, "stream 0 has no samples"),
        ):
            with tm.refused(message):
                next(hs.torch.Loader(dataset, sampler, **options).at(0))
        with tm.refused("a stream has no epochs"):
            sampler.steps_in(1)

        loader = hs.torch.Loader(dataset := Files(), sampler)
        assert all(torch.is_tensor(batch) for batch in loader.at(0))
        dataset.epoch = 1
        with tm.refused("has changed the IterableDataset"):
            next(loader.at(1))
        with tm.refused("has read 1 streams, not 2"):
            hs.torch.Loader(Files(), sampler, streams=2).load_state_dict(loader.state_dict())
        other = hs.torch.Loader(Files([range(50, 99)]), sampler)
        other.load_state_dict(loader.state_dict())
        with tm.refused("no longer gives the samples that it gave in step 0"):
            next(other.at(1))

    ranks(1, check)
