"""Which CPUs a rank keeps, on a made-up node with two sockets and four GPUs."""

import os
import sys
import threading
from unittest import mock

import pytest

from hpcshard.device import binding

NEAR = ["8-11,24-27", "8-11,24-27", "0-3,16-19", "0-3,16-19"]  # The first GPUs are on socket 1.
SOCKETS = [{*range(4), *range(16, 20)}, {*range(8, 12), *range(24, 28)}]
ALL = SOCKETS[0] | SOCKETS[1]


@pytest.fixture
def affinity(tmp_path, monkeypatch):
    """By thread. 0 is what the process started with."""
    for index, cpus in enumerate(NEAR):
        (tmp_path / f"0000:c{index}:00.0").mkdir()
        (tmp_path / f"0000:c{index}:00.0/local_cpulist").write_text(f"{cpus}\n")
    cuda, masks = mock.MagicMock(), {}
    cuda.runtime.getDeviceCount.return_value = len(NEAR)
    cuda.runtime.deviceGetPCIBusId = lambda index: f"0000:C{index}:00.0"
    monkeypatch.setitem(sys.modules, "cupy", mock.Mock(cuda=cuda))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    monkeypatch.setattr(binding, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks.get(os.getpid(), masks[0]))
    monkeypatch.setattr(os, "sched_setaffinity", masks.__setitem__)
    binding._given_cpus.cache_clear()
    yield masks
    binding._given_cpus.cache_clear()


@pytest.mark.parametrize(
    ("given", "threads", "local_rank", "kept"),
    [
        (ALL, "4", 0, SOCKETS[1]),
        (ALL, "", 3, SOCKETS[0]),
        (ALL, "5", 0, ALL),  # Two ranks of five threads do not fit in eight CPUs.
        (SOCKETS[0] | {8, 9}, "1", 0, SOCKETS[0] | {8, 9}),  # Two CPUs are less than their share.
        ({0, 1}, "1", 0, {0, 1}),  # The launcher has bound it elsewhere.
    ],
)
def test_a_rank_moves_near_its_gpu_if_it_keeps_its_share(
    affinity, monkeypatch, given, threads, local_rank, kept
):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    affinity[0] = given
    assert binding.bind_gpu(local_rank).cpus == SOCKETS[local_rank < 2]
    assert os.sched_getaffinity(0) == kept


def test_all_threads_follow_a_change_of_gpu_but_the_users_choice_stands(affinity, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    affinity[0], is_over = ALL, threading.Event()
    (other := threading.Thread(target=is_over.wait)).start()
    try:
        binding.bind_gpu(0)
        binding.bind_gpu(2)
    finally:
        is_over.set()
    assert affinity[other.native_id] == affinity[os.getpid()] == SOCKETS[0]
    affinity[os.getpid()] = {1}
    binding.bind_gpu(0)
    assert affinity[os.getpid()] == {1}
