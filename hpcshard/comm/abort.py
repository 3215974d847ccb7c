"""Ends the whole job when one rank fails.

Left alone, a failed rank waits in MPI_Finalize while the others wait for its next message, and
the job holds its allocation until the time limit.
"""

import atexit
import contextlib
import functools
import math
import os
import signal
import stat
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from hpcshard.comm.runtime import mpi
from hpcshard.core.errors import PlannedExit
from hpcshard.core.exit_hook import on_uncaught_exit
from hpcshard.device.binding import gpu_fault

INTERRUPTED = 130
_FORWARDING_SECONDS = 0.2  # Launchers drop the output that is still in transit at an abort.
_CONNECTING_SECONDS = 2.0
_EARLY_FROM, _EARLY_UNTIL = 0.1, 0.5  # Not from 0, since the launcher's clock may lag a little.


@functools.cache
def abort_job_on_failure() -> None:
    """From now on, an uncaught exception or a failing exit on this rank ends the job."""
    pid = os.getpid()  # A forked child, such as a data loader's, is not a rank.
    print_exception = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        report = functools.partial(print_exception, kind, error, trace)
        if os.getpid() == pid:
            _end_job(INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, report)
        report()

    def on_exit(error: SystemExit, code: object) -> None:
        if os.getpid() == pid and code not in (None, 0) and not isinstance(error, PlannedExit):
            status = code % 256 if isinstance(code, int) else 1
            _end_job(status or 1, functools.partial(traceback.print_exception, error))

    sys.excepthook = on_exception
    on_uncaught_exit(on_exit)


def abort_if_ending_badly(*, in_mid_round: bool) -> None:
    """For the end of the script: catches the failures that the hooks cannot see."""
    trace = getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame.f_back is None:
        why = "its script ended with the exception above."  # Another excepthook took it.
    elif in_mid_round:
        why = "an exception interrupted a microbatch, and other ranks still wait for its gradients."
    else:
        return
    abort_job(1, functools.partial(print, why, file=sys.stderr))


def abort_job(status: int, report: Callable[[], None], *, in_turn: bool = True) -> None:
    """Call `report`, then end every rank. Does not return. `in_turn` lets lower ranks go first."""
    world = mpi().COMM_WORLD
    try:
        _report(world.rank, world.size, report, in_turn=in_turn)
        _wait_until_early_in_a_second()
    finally:
        world.Abort(status)
        os._exit(status)  # MPICH's abort can return before the launcher kills this process.


def _wait_until_early_in_a_second() -> None:
    """If the clock's second changes while MPICH's launcher handles an abort, it kills its proxy.

    Nothing then ends the other ranks, and the launcher may wait for them for ever.
    """
    if not _EARLY_FROM <= (fraction := time.time() % 1) <= _EARLY_UNTIL:
        time.sleep((_EARLY_FROM - fraction) % 1)


def _end_job(status: int, report: Callable[[], None]) -> None:
    """Returns only if this process can simply exit, with no rank left waiting."""
    if "mpi4py.MPI" in sys.modules and mpi().Is_initialized():
        if not mpi().Is_finalized() and mpi().COMM_WORLD.size > 1:
            abort_job(status, report)
    elif place := _place_before_init():
        # MPICH's launcher waits on when a task exits before MPI_Init, unless a signal killed it.
        try:
            _report(*place, report, in_turn=True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
    elif os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        # Open MPI's launcher crashes or hangs if a task connects while it is ending the job.
        # The others started with this one, so they are likely to be about to.
        atexit.register(time.sleep, _CONNECTING_SECONDS)


def _place_before_init() -> tuple[int, int] | None:
    """The rank and size of a task that speaks PMI. Its subprocesses do not inherit the socket."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        rank, size, socket = (int(os.environ[f"PMI_{name}"]) for name in ("RANK", "SIZE", "FD"))
        if size > 1 and stat.S_ISSOCK(os.fstat(socket).st_mode):
            return rank, size
    return None


def _report(rank: int, size: int, report: Callable[[], None], *, in_turn: bool) -> None:
    sys.stderr = sys.__stderr__  # torch.distributed's hook captures it, to print too late.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    time.sleep(_turn_seconds(rank) * in_turn)
    host = os.uname().nodename
    print(f"hpcshard: rank {rank} of {size} on {host} ends the job:", file=sys.stderr)
    report()
    if fault := gpu_fault():  # It may have come to light as another error, or been caught.
        print(f"hpcshard: the GPU of rank {rank} on {host} has failed: {fault}", file=sys.stderr)
    print(end="", file=sys.stderr, flush=True)
    time.sleep(_FORWARDING_SECONDS)


def _turn_seconds(rank: int) -> float:
    """Low ranks report first, so that an error which all ranks hit is printed once."""
    return 0.0 if rank == 0 else min(2.0 + 0.6 * math.log2(rank), 6.0)
