"""Notes the signals that ask a run to stop, and holds Ctrl-C back until all ranks can take it.

Signals belong to the process, so a stop that one run could not serve waits for the next. Python
runs no handler while a rank is blocked in MPI, so a thread hears of signals too, through a pipe.
"""

import atexit
import contextlib
import functools
import os
import select
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hpcshard.comm.abort import INTERRUPTED, abort_job
from hpcshard.core.clock import Stopwatch
from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.records import STOPPED_EARLY

_UNUSABLE = {"SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGCHLD"}
_NOTICE = (
    b"hpcshard: Ctrl-C: saving at the end of the step. Press it again to end the job at once\n"
)
_STDERR = 2
_LINGER_SECONDS = 300.0  # As long as the supervisor's default --grace.
_TICK_MILLISECONDS = 500


class _Inbox:
    """The signals that this process has received and not yet served."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.listeners: list[StopSignals] = []
        self.stops: dict[int, None] = {}
        """In the order of their arrival."""
        self.lingering: set[int] = set()
        """Stop signals that are still caught after their run, for the sake of other ranks' runs."""
        self.interrupts = 0
        self.pipe: tuple[int, int] | None = None
        self._heard_interrupts = 0
        self._lock = threading.RLock()  # A handler may run while its own thread holds it.

    @property
    def is_holding(self) -> bool:
        return any(listener.is_holding for listener in self.listeners)

    def open_pipe(self) -> None:
        if self.pipe is None:
            self.pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            threading.Thread(target=self._hear, name="hpcshard-signals", daemon=True).start()
        if (other := signal.set_wakeup_fd(self.pipe[1])) not in (-1, self.pipe[1]):
            signal.set_wakeup_fd(other)  # An event loop cannot do without it, and a run can.

    def close_pipe(self) -> None:
        if self.pipe and (other := signal.set_wakeup_fd(-1)) != self.pipe[1]:
            signal.set_wakeup_fd(other)

    def forget_stops(self) -> None:
        with self._lock:
            self._drain()
            self.stops.clear()

    def forget_interrupts(self) -> None:
        with self._lock:
            self._drain()
            self.interrupts = self._heard_interrupts = 0

    def _hear(self) -> None:
        assert self.pipe is not None
        poller = select.poll()
        poller.register(self.pipe[0], select.POLLIN)
        lingered = Stopwatch()
        while True:
            poller.poll(_TICK_MILLISECONDS)
            with self._lock:
                self._drain()
                if self._heard_interrupts > 1 and self.is_holding:
                    _end_at_once()
                is_due = bool(self.lingering.intersection(list(self.stops))) and not self.listeners
            if lingered.unchanged_for(is_due) > _LINGER_SECONDS and is_due:
                why = f"its run has ended, and a stop signal came {_LINGER_SECONDS:g} s ago."
                abort_job(STOPPED_EARLY, functools.partial(print, why, file=sys.__stderr__))

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self.pipe[0], 4096) if self.pipe else b"":
                handler = signal.getsignal(number)
                self._heard_interrupts += handler is _on_interrupt
                if handler is _on_stop:
                    self.stops[number] = None


_inbox = _Inbox()


class StopSignals:
    """One run's hold on the signals that ask it to stop, and on Ctrl-C.

    Any signal that would raise KeyboardInterrupt counts as Ctrl-C. While `is_holding`, the first
    is only noted and a second ends the job. At other times it raises at once, as ever.
    """

    def __init__(self, names: Sequence[int | str]) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise HpcshardError(f"stop_signals must be a list such as ['USR1'], not {names!r}")
        self.numbers = {_signal_named(name) for name in names}
        self._previous: dict[int, Any] = {}
        self.is_holding = self.speaks = self._lingers = False

    @property
    def received(self) -> int:
        """The number of the first stop signal that is still to be served, or 0."""
        return next((n for n in list(_inbox.stops) if n in self.numbers), 0) if _inbox.stops else 0

    @property
    def is_interrupted(self) -> bool:
        return bool(_inbox.interrupts)

    def listen(self, *, speaks: bool = False, lingers: bool = False) -> None:
        """`speaks` answers a Ctrl-C on standard error. `lingers` is for a run on part of a job.

        Launchers end all ranks when one is killed. So after such a run, a stop signal ends this
        rank only once the other runs have had time to save.
        """
        self.speaks, self._lingers = speaks, lingers
        if threading.current_thread() is not threading.main_thread():
            if self.numbers:
                log.warning("hpcshard: a Run outside the main thread cannot save on a signal")
            return
        _inbox.listeners.append(self)
        _inbox.open_pipe()
        for number in self.numbers:
            self._previous[number] = _note_from_now(number)
        for other in signal.valid_signals():
            if signal.getsignal(other) is signal.default_int_handler:
                self._previous[other] = signal.signal(other, _on_interrupt)

    def restore(self) -> None:
        self.is_holding = False
        while self._previous:
            number, handler = self._previous.popitem()
            if self._lingers and handler in (signal.SIG_DFL, None, _on_stop):
                _inbox.lingering.add(number)
                _ignore_at_exit(number)
            elif number in self.numbers or signal.getsignal(number) is _on_interrupt:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self in _inbox.listeners:
            _inbox.listeners.remove(self)
            if not _inbox.listeners:
                _inbox.forget_interrupts()
                if not _inbox.lingering:
                    _inbox.close_pipe()

    def release(self) -> None:
        """Stop holding. A Ctrl-C that came too late for the ranks to agree on is raised now."""
        self.is_holding = False
        if self.is_interrupted and not _inbox.is_holding:
            self.interrupt()

    def interrupt(self) -> None:
        _inbox.forget_interrupts()
        raise KeyboardInterrupt

    def note_served(self) -> None:
        """Keep the handlers, so that a repeated signal cannot kill a rank on its way out."""
        _inbox.forget_stops()
        for number in self.numbers & self._previous.keys():
            del self._previous[number]
            _ignore_at_exit(number)


def stop_numbers() -> set[signal.Signals]:
    """The stop signals of the runs that are open."""
    return {number for listener in _inbox.listeners for number in listener.numbers}


@contextlib.contextmanager
def keeping_usr1() -> Iterator[None]:
    """A block that starts MPI. MPICH would then swallow USR1, so it is noted for the first run."""
    was_caught = "mpi4py.MPI" in sys.modules or _is_caught(signal.SIGUSR1)
    yield
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and not was_caught and _is_caught(signal.SIGUSR1):
        _note_from_now(signal.SIGUSR1)


def _is_caught(number: int) -> bool:
    """Unlike `signal.getsignal`, this sees the handlers of C libraries."""
    with contextlib.suppress(OSError, IndexError):
        mask = Path("/proc/self/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def _note_from_now(number: int) -> Any:
    """Returns the handler before."""
    previous = signal.signal(number, _on_stop)
    signal.siginterrupt(number, False)  # Not all C libraries retry an interrupted call.
    return previous


@functools.cache
def _ignore_at_exit(number: int) -> None:
    """Python removes its handlers before MPI is finalized, but leaves SIG_IGN in place."""
    atexit.register(signal.signal, number, signal.SIG_IGN)


def _on_stop(number: int, _: object) -> None:
    _inbox.stops[number] = None


def _on_interrupt(_number: int, _: object) -> None:
    if not _inbox.is_holding:
        _inbox.forget_interrupts()
        raise KeyboardInterrupt
    if os.getpid() != _inbox.pid:  # A worker that was forked in a step, which still needs it.
        return
    _inbox.interrupts += 1
    if _inbox.interrupts > 1:
        _end_at_once()
    if any(listener.speaks for listener in _inbox.listeners):
        with contextlib.suppress(OSError):  # Not `print`, which this may have interrupted.
            os.write(_STDERR, _NOTICE)


def _end_at_once() -> None:
    why = "a second Ctrl-C. The steps since the last checkpoint are not saved."
    abort_job(INTERRUPTED, functools.partial(print, why, file=sys.__stderr__), in_turn=False)


def _signal_named(name: object) -> signal.Signals:
    for known, number in signal.Signals.__members__.items():
        spelled = isinstance(name, str) and name.upper() in (known, known.removeprefix("SIG"))
        numbered = isinstance(name, int) and not isinstance(name, bool) and name == number
        if (spelled or numbered) and number.name not in _UNUSABLE:
            return number
    raise HpcshardError(
        f"stop_signals must name signals that a run can catch, such as 'USR1', not {name!r}"
    )


def _leave_signals_to_parent() -> None:
    """In a forked child, whose own signals must not reach the parent's pipe."""
    _inbox.close_pipe()
    _inbox.pipe, _inbox._lock = None, threading.RLock()
    # multiprocessing ends its workers with TERM, and waits for ever for one that survives it.
    if signal.getsignal(signal.SIGTERM) is _on_stop:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_leave_signals_to_parent)
