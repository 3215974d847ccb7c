"""Keeps a DataLoader's workers alive through the signals that ask a run to stop.

Launchers and Slurm signal every process, but the step under way still needs its data. Workers start
with those signals blocked, so that they are safe while they import too. Only a TERM from their own
rank ends them, since that is how torch and multiprocessing do it.
"""

import atexit
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from hpcshard.comm.signals import stop_numbers

_LOOK_SECONDS = 1.0


class _WorkerInit:
    """A `worker_init_fn` that calls the user's, after letting the rank end the worker."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    def __call__(self, number: int) -> None:
        is_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        if is_blocked and (rank := multiprocessing.parent_process()):
            threading.Thread(target=_end_with, args=[rank.pid], daemon=True).start()
        if self._then:
            self._then(number)


def _end_with(rank: int) -> None:
    while os.getppid() == rank:
        term = signal.sigtimedwait([signal.SIGTERM], _LOOK_SECONDS)
        if term and term.si_pid == rank:
            break
    os._exit(0)


def loader_of(dataset: Any, **options: Any) -> DataLoader[Any]:
    """A DataLoader for `start`. Unless `options` say otherwise, it yields items as they are."""
    defaults: dict[str, Any] = {
        "batch_size": None,
        "collate_fn": _unchanged,
        "generator": torch.Generator(),  # Or each start would draw from the global one.
    }
    init = _WorkerInit(options.pop("worker_init_fn", None))
    return DataLoader(dataset, **defaults | options, worker_init_fn=init)


def _unchanged(item: Any) -> Any:
    return item


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, for one that `loader_of` made."""
    if not loader.num_workers:
        return iter(loader)
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "forkserver":  # The server would hand the mask on to all of the script's children.
        return iter(loader)
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *stop_numbers()}
    others, mask = (
        multiprocessing.active_children(),
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers),
    )
    try:
        if method == "spawn":  # The first worker would start the tracker, which unblocks signals.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _ended_at_exit().update(set(multiprocessing.active_children()) - set(others))
    return batches


@functools.cache
def _ended_at_exit() -> WeakSet[BaseProcess]:
    """multiprocessing sends one TERM and waits for ever. It is lost if another's is pending."""
    workers: WeakSet[BaseProcess] = WeakSet()

    def end() -> None:
        while alive := set(workers) & set(multiprocessing.active_children()):
            for worker in alive:
                worker.terminate()
            alive.pop().join(_LOOK_SECONDS)

    atexit.register(end)
    return workers
