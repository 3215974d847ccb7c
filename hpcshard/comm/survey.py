"""Gathers what `hpcshard doctor` judges: each rank's surroundings, and real trials."""

import os
import shutil
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import threadpoolctl

from hpcshard.comm.awareness import Awareness, agreed_awareness, cuda_awareness
from hpcshard.comm.group import Group
from hpcshard.comm.link_speeds import measure_links
from hpcshard.comm.runtime import library_name, mpi
from hpcshard.comm.transport import CudaAwareTransport, StagedTransport, Transport
from hpcshard.core.errors import HpcshardError
from hpcshard.device.binding import Binding, bind_gpu
from hpcshard.device.gauge import copy_bandwidth
from hpcshard.device.interface import Device
from hpcshard.device.select import bind_device

TRIAL_BYTES = 8 << 20
_REPEATS = 5


@dataclass(frozen=True)
class RankFacts:
    host: str
    library: str
    cpus: frozenset[int]
    threads: int
    awareness: Awareness
    gpu: Binding | str
    """Why there is none, if so."""


@dataclass(frozen=True)
class Trial:
    is_correct: bool
    seconds: float
    """For a sum of TRIAL_BYTES."""
    latency: float


@dataclass(frozen=True)
class GpuTrial:
    """In bytes a second, on the slowest rank."""

    is_correct: bool
    copying: float
    within: dict[str, float]
    """By path: between two ranks of a node, each way at once. Empty if no node has two."""
    between: dict[str, float]
    """Likewise between nodes, with all their ranks sending."""


def survey(everyone: Group) -> list[RankFacts]:
    node = everyone.comm.Split_type(mpi().COMM_TYPE_SHARED, everyone.rank)
    gpu: Binding | str
    try:
        gpu = bind_gpu(node.rank)
    except HpcshardError as error:
        gpu = str(error)
    node.Free()
    with everyone.failing_together():
        awareness = cuda_awareness()
    threads = max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
    cpus = frozenset(os.sched_getaffinity(0))
    mine = RankFacts(socket.gethostname(), library_name(), cpus, threads, awareness, gpu)
    return everyone.allgather(mine)


def try_collective(everyone: Group) -> Trial:
    pattern = np.arange(TRIAL_BYTES // 8, dtype=np.float64)
    expected = pattern * everyone.size + sum(range(everyone.size))
    is_correct, medians = True, []
    for count in (pattern.size, 1):
        times = np.empty(1 + _REPEATS)
        for repeat in range(times.size):
            values = pattern[:count] + everyone.rank
            everyone.barrier()
            began = time.perf_counter()
            everyone.sum_in_place(values)
            times[repeat] = time.perf_counter() - began
            is_correct &= np.array_equal(values, expected[:count])
        everyone.max_in_place(times)
        medians.append(float(statistics.median(times[1:])))  # The first makes the connections.
    return Trial(everyone.first_rank_with(not is_correct) is None, *medians)


def try_gpu_messages(everyone: Group, ranks: Sequence[RankFacts]) -> GpuTrial:
    """Every rank must have a GPU. The staged path is the yardstick for the direct one."""
    nodes = defaultdict(list)
    for rank, facts in enumerate(ranks):
        nodes[facts.host].append(rank)
    mine = ranks[everyone.rank].gpu
    assert isinstance(mine, Binding)
    with everyone.failing_together():
        device = bind_device("cuda", mine.index)
    transports: list[Transport] = [StagedTransport(everyone, device)]
    if agreed_awareness(everyone).aware:
        transports.append(CudaAwareTransport(everyone, device))
    is_correct = [_arrives_intact(everyone, device, transport) for transport in transports]
    within: dict[str, float] = {}
    between: dict[str, float] = {}
    for transport in transports:
        speeds = everyone.allgather(measure_links(everyone, [*nodes.values()], device, transport))
        for found, rounds in ((within, slice(1)), (between, slice(1, None))):
            if rates := [speed.bandwidth for own in speeds for speed in own[rounds] if speed]:
                found[transport.path] = min(rates)
    copying = min(everyone.allgather(copy_bandwidth(device)))
    return GpuTrial(everyone.first_rank_with(not all(is_correct)) is None, copying, within, between)


def _arrives_intact(everyone: Group, device: Device, transport: Transport) -> bool:
    """Each rank sends to the next."""
    if everyone.size == 1:
        return True
    pattern = np.arange(TRIAL_BYTES // 8)
    before, after = ((everyone.rank + step) % everyone.size for step in (-1, 1))
    inbox = device.zeros(pattern.size, pattern.dtype)
    receiving = transport.receive(everyone, before, inbox)
    transport.send(everyone, after, device.upload(pattern + everyone.rank)).wait()
    receiving.wait()
    return np.array_equal(device.download(inbox), pattern + before)


def try_folder(everyone: Group, folder: Path) -> list[str | None]:
    """Each rank's trouble with writing where rank 0 can read it. Leaves nothing behind."""
    scratch = trouble = None
    if everyone.rank == 0:
        try:  # A run creates its folder, so the nearest one that exists decides.
            nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
            scratch = Path(tempfile.mkdtemp(prefix=".hpcshard-doctor-", dir=nearest))
        except OSError as error:
            trouble = f"not writable ({error.strerror})"
    scratch = everyone.broadcast(scratch)
    if scratch is None:
        return everyone.allgather(trouble)
    try:
        try:
            (scratch / str(everyone.rank)).write_text("written")
        except FileNotFoundError:
            trouble = "not shared with rank 0"
        except OSError as error:
            trouble = f"not writable ({error.strerror})"
        troubles = everyone.allgather(trouble)
        if everyone.rank == 0:
            for rank, known in enumerate(troubles):
                if known is None and not (scratch / str(rank)).exists():
                    troubles[rank] = "written to, but rank 0 does not see the file"
        return everyone.broadcast(troubles)
    finally:
        if everyone.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
