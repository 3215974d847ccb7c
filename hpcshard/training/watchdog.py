"""Ends a job that has stopped making progress, and says which ranks held it up.

Steps are collective, so all ranks fall silent together. Each then leaves its stack in a shared
folder, and one reads them all. A rank that left none is the one that froze.
"""

import contextlib
import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from hpcshard.comm.abort import abort_job
from hpcshard.comm.consensus import Group
from hpcshard.core.clock import Stopwatch
from hpcshard.core.records import HUNG, read_record, write_record
from hpcshard.training.status import Ending, RunStatus

_PACKAGE = str(Path(__file__).parents[1])
_MOST_STACKS = 8
_TICK_SECONDS = 0.25
_COLLECT_SECONDS = 3.0
_REPORT_SECONDS = 30.0
_STDERR = 2


@dataclass(frozen=True)
class StackDump:
    """Where one rank's threads were when its watchdog fired."""

    host: str
    step: int
    is_in_library: bool
    stack: str
    other_threads: str


def dump_stack(step: int, trainer: int) -> StackDump:
    """This process now. `trainer` identifies the thread that runs the loop."""
    frames = sys._current_frames()
    stack = traceback.extract_stack(frames[trainer])
    others = "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and thread.ident not in (trainer, threading.get_ident())
    )
    is_in_library = stack[-1].filename.startswith(_PACKAGE)
    return StackDump(socket.gethostname(), step, is_in_library, "".join(stack.format()), others)


def who_is_behind(dumps: Mapping[int, StackDump], hosts: list[str]) -> str:
    """Name the ranks that are behind. `hosts` has one entry a rank."""
    behind = [rank for rank in range(len(hosts)) if rank not in dumps]
    why = "no answer, so frozen, dead, or stuck in a call that holds the GIL"
    if not behind:
        behind = [rank for rank, dump in dumps.items() if not dump.is_in_library]
        why = "busy outside hpcshard"
    if len(behind) in (0, len(hosts)) and len(groups := _by_stack(dumps)) > 1:
        behind, why = groups[0], "not where the others are"
    if not behind:
        return "every rank waits at the same place, so suspect the network or the file system"
    places = list(dict.fromkeys(hosts[rank] for rank in sorted(behind)))
    more = ", ..." * (len(places) > _MOST_STACKS)
    verb = "is" if len(behind) == 1 else "are"
    return f"{_rank_list(behind)} on {', '.join(places[:_MOST_STACKS])}{more} {verb} behind: {why}"


def stacks(dumps: Mapping[int, StackDump]) -> str:
    """Each distinct stack once, the rarest first."""
    return "".join(
        f"{_rank_list(ranks)}, in step {dumps[ranks[0]].step}:\n{dumps[ranks[0]].stack}"
        for ranks in _by_stack(dumps)[:_MOST_STACKS]
    )


def _rank_list(ranks: Iterable[int]) -> str:
    """Such as 'rank 3' or 'ranks 0-2, 5'."""
    ordered = sorted(ranks)
    runs = [[*run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def _by_stack(dumps: Mapping[int, StackDump]) -> list[list[int]]:
    groups = defaultdict(list)
    for rank, dump in sorted(dumps.items()):
        groups[dump.step, dump.stack].append(rank)
    return sorted(groups.values(), key=len)


class Watchdog:
    """A thread that ends the job if the one that created it makes no progress."""

    def __init__(self, timeout: float, world: Group, status: RunStatus) -> None:
        """Collective."""
        self._timeout, self._rank, self._status = timeout, world.job_rank, status
        self._hosts = [h for _, h in sorted(world.allgather((self._rank, socket.gethostname())))]
        launch = world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        self._folder = status.run / "hangs" / launch
        self._trainer, self._beats, self._step = threading.get_ident(), 0, status.first_step
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hpcshard watchdog", daemon=True)
        self._postpone_dump()
        self._thread.start()

    def beat(self, step: int) -> None:
        self._step = step
        self._beats += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        silence = Stopwatch()
        while not self._closed.wait(_TICK_SECONDS):
            self._postpone_dump()
            if silence.unchanged_for(self._beats) >= self._timeout:
                faulthandler.cancel_dump_traceback_later()
                self._end_job(dump_stack(self._step, self._trainer))
            self._status.heartbeat()
        faulthandler.cancel_dump_traceback_later()

    def _postpone_dump(self) -> None:
        """It happens only if a call holds the GIL, and so keeps the watchdog from reporting."""
        faulthandler.dump_traceback_later(self._timeout + 2 * _TICK_SECONDS, file=_STDERR)

    def _end_job(self, own: StackDump) -> None:
        # The file system may be what hangs, so the report has a time limit too.
        threading.Timer(_REPORT_SECONDS, os._exit, [HUNG]).start()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_record(self._folder / f"rank-{self._rank}.json", own)
        give_up = time.monotonic() + _COLLECT_SECONDS
        # Only one rank looks, or the file system would list ranks² entries.
        while time.monotonic() < give_up and (
            self._rank or len(self._dump_files()) < len(self._hosts)
        ):
            time.sleep(_TICK_SECONDS)
        abort_job(HUNG, lambda: self._report(own))

    def _dump_files(self) -> list[Path]:
        with contextlib.suppress(OSError):
            return list(self._folder.glob("rank-*.json"))
        return []

    def _report(self, own: StackDump) -> None:
        dumps = {self._rank: own}
        for path in self._dump_files():
            if dump := read_record(path, StackDump):
                dumps[int(path.stem.removeprefix("rank-"))] = dump
        summary = f"no progress for {self._timeout:g} s; {who_is_behind(dumps, self._hosts)}"
        where = f"The stacks of all threads are in {self._folder}"
        print(f"{summary}\n{stacks(dumps)}{where}", file=sys.stderr, flush=True)
        self._status.end(Ending("hung", own.step, summary))
