"""Seeding by microbatch, and a DataLoader fed from a Sampler."""

import multiprocessing
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import hpcshard as hs
from hpcshard.device import cpu_threads
from hpcshard.torch import workers
from support import torch_models as tm
from support.waiting import wait_for


def draws():
    return torch.rand(()).item(), np.random.random(), random.random()


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index, *draws()


def test_seeded_draws_depend_on_the_microbatch_alone(ranks):
    def draw():
        mesh = hs.Mesh()
        sampler, found = hs.Sampler(11, mesh, batch=5, microbatch=2), {}
        seed_all(mesh.rank)
        outside = draws()
        seed_all(mesh.rank)
        for step in range(2):
            for microbatch in sampler.at(step):
                with hs.torch.seeded(microbatch):
                    found[step, microbatch.number] = draws()
        assert draws() == outside
        return found

    (alone,), (first, second) = ranks(1, draw), ranks(2, draw)
    assert alone == first | second
    assert len({value for values in alone.values() for value in values}) == 18


def test_loaded_batches_do_not_depend_on_ranks_workers_or_the_start(ranks):
    def load(steps, **options):
        mesh = hs.Mesh()
        sampler, found = hs.Sampler(11, mesh, batch=5, microbatch=3), {}
        loader = hs.torch.Loader(Augmented(), sampler, collate_fn=list, **options)
        seed_all(mesh.rank)
        outside = draws()
        seed_all(mesh.rank)
        next(loader.at(steps[0]), None)  # A step that is left half done.
        for step in steps:
            for batch, microbatch in zip(loader.at(step), sampler.at(step), strict=True):
                assert [sample[0] for sample in batch] == microbatch.indices.tolist()
                found[step, microbatch.number] = batch, draws()
        assert draws() == outside
        return found

    def merged(count, *arguments, **options):
        results = ranks(count, lambda: load(*arguments, **options))
        return {key: value for result in results for key, value in result.items()}

    expected = merged(1, [0, 1, 2, 3])
    assert len({batch[0][1] for batch, _ in expected.values()}) == 8
    assert all(batch[0][1:] != in_loop for batch, in_loop in expected.values())
    assert merged(3, [2, 3, 0, 1]) == expected  # One rank has no microbatches.
    assert merged(1, [2, 3, 0, 1], num_workers=2, persistent_workers=True) == expected


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_stop_signals_from_their_start_but_not_their_ranks_term(ranks, method):
    def load():
        sampler = hs.Sampler(11, hs.Mesh(), batch=5, microbatch=5)
        options = {"num_workers": 1, "multiprocessing_context": method, "worker_init_fn": abs}
        loader, start = hs.torch.Loader(range(11), sampler, **options), workers.start

        def signal_workers():
            (worker,) = set(multiprocessing.active_children()) - others
            script = f"for name in TERM USR1 INT; do kill -$name {worker.pid}; done"
            subprocess.run(["sh", "-c", script], check=True, timeout=100)
            return worker

        others = set(multiprocessing.active_children())
        with mock.patch.object(workers, "start", lambda it: (start(it), signal_workers())[0]):
            for step in range(6):
                assert next(loader.at(step)).tolist() == sampler.at(step)[0].indices.tolist()
                worker = signal_workers()
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
        wait_for(lambda: worker.terminate() or not worker.is_alive())
        return worker.exitcode

    assert ranks(1, load) == [0]


def test_kernel_threads_follow_the_callers_floating_point_mode(ranks):
    def halve():
        def work(index):
            halves[index] = bool(np.float32(2e-38) / np.float32(2))

        seen = []
        with mock.patch.object(cpu_threads, "_workers", return_value=ThreadPoolExecutor(1)):
            for flushes in (True, False, True, False):
                halves, is_supported = [None] * 2, torch.set_flush_denormal(flushes)
                cpu_threads.side_by_side(work, 2)
                seen.append(halves == [not (flushes and is_supported)] * 2)
        return seen

    assert ranks(1, halve) == [[True] * 4]


def test_bad_input(ranks):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(11))

    def check():
        sampler = hs.Sampler(11, hs.Mesh(), batch=5, microbatch=2)
        for call, message in (
            (lambda: hs.torch.Loader(range(12), sampler), "12 samples, but the sampler deals 11"),
            (
                lambda: hs.torch.Loader(Stream(), sampler),
                "a Stream cannot be read by index.*n=None",
            ),
            (lambda: hs.torch.Loader(range(11), range(11)), "must be an hpcshard.Sampler"),
            (lambda: hs.torch.Loader(range(11), sampler, shuffle=True), "Drop 'shuffle'"),
            (lambda: hs.torch.seeded(sampler.at(0)), "one item of sampler.at"),
        ):
            with tm.refused(message):
                call()

    ranks(1, check)
