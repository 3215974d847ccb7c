"""Reads from ranks' stacks what each is waiting for, and says who holds up whom."""

import dis
import functools
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from types import CodeType, FrameType
from typing import NamedTuple

_MOST_STACKS = 8
_STEP_PACKAGES = ("hpcshard.sharding.", "hpcshard.pipeline.")
_COMPUTING = "hpcshard.sharding.muon"  # Their other long work is done in other packages.
_COLLECTIVE = re.compile(
    r"(?i:all_?(reduce|gather|to_?all)\w*|reduce_scatter\w*|bcast|barrier)|(Gather|Scatter)v?|Reduce"
)
_ROOTED = re.compile(r"gather|scatter|reduce|broadcast")  # Arrays have such methods too.
_COMMUNICATOR = re.compile(r"comm|mesh|world", re.IGNORECASE)


class Place(NamedTuple):
    """What a thread is doing, as far as its stack tells."""

    is_waiting: bool = False
    """For other ranks, inside hpcshard."""
    is_in_step: bool = False
    collective: str | None = None
    """The script's own collective call that it is in."""


@dataclass(frozen=True)
class StackDump:
    """Where one rank's threads are in a job that makes no progress, and for how long."""

    host: str
    step: int
    is_in_library: bool
    stack: str
    other_threads: str
    place: Place = Place()  # noqa: RUF009  # It is immutable.
    beat: int = 0
    """Numbers the progress that was made last, alike on all ranks."""
    silent_seconds: float = 0.0
    """Since then."""
    waited_seconds: float = 0.0
    """In which it has only waited for other ranks, and no message has gone through."""
    idle_seconds: float = 0.0
    """In which it has done no work, whether it waited for ranks or for anything else."""
    stop_seconds: float = 0.0
    """Since a stop signal came, if one has."""


def place_of(frame: FrameType | None) -> Place:
    """`frame` is a thread's innermost."""
    if frame is None:
        return Place()
    modules = [_module_of(each) for each, _ in traceback.walk_stack(frame)]
    if modules[0] == _COMPUTING:
        return Place()
    is_waiting = modules[0].startswith(_STEP_PACKAGES) or any(
        module.startswith("hpcshard.comm.") for module in modules
    )
    if is_waiting:
        return Place(True, any(module.startswith(_STEP_PACKAGES) for module in modules))
    if modules[0].startswith("hpcshard."):
        return Place()
    if modules[0] == "torch.distributed.distributed_c10d":
        return Place(collective=frame.f_code.co_name)
    return Place(collective=_collective_on(frame.f_code, frame.f_lineno))


def stack_texts(trainer: int) -> tuple[bool, str, str]:
    """Whether thread `trainer` is in hpcshard's own code, its stack, and those of the others."""
    frames = sys._current_frames()
    others = "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and thread.ident not in (trainer, threading.get_ident())
    )
    if (own := frames.get(trainer)) is None:
        return False, "", others
    return _module_of(own).startswith("hpcshard."), "".join(traceback.format_stack(own)), others


def who_is_behind(dumps: Mapping[int, StackDump], hosts: list[str]) -> str:
    """Name the ranks that are behind. `hosts` has one entry a rank."""
    behind = [rank for rank in range(len(hosts)) if rank not in dumps]
    why = "no answer, so frozen, dead, or stuck in a call that holds the GIL"
    active = {rank: dump for rank, dump in dumps.items() if not dump.place.is_waiting}
    calls = {rank: dump.place.collective for rank, dump in active.items() if dump.place.collective}
    if not behind:
        behind = [rank for rank in active if not (dumps[rank].is_in_library or rank in calls)]
        why = "busy outside hpcshard"
    if not behind and 0 < len(active) - len(calls) < len(hosts):
        behind, why = [*active.keys() - calls.keys()], "at work in hpcshard, or on the file system"
    if not behind and 0 < len(calls) < len(hosts):
        behind, why = (
            [*calls],
            f"in the script's own {calls[min(calls)]}(), which others do not call",
        )
        if any(dump.place.is_in_step for dump in dumps.values()):
            why += (
                " because they are in a step. Ranks have unequal numbers of microbatches, so make "
                "no collective call between a step's first accumulate and the end of opt.step()"
            )
    if len(behind) == len(hosts) and len(groups := _by_stack(dumps)) > 1:
        behind, why = groups[0], "not where the others are"
    if not behind:
        where = "at the same place" if len(_by_stack(dumps)) == 1 else "for another"
        return f"every rank waits {where}, so suspect the network or the file system"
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


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.lru_cache(64)
def _collective_on(code: CodeType, line: int) -> str | None:
    """mpi4py's calls leave no frame, so this goes by the names that the line uses."""
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    names = [
        str(each.argval)
        for each in dis.get_instructions(code)
        if each.opname.startswith("LOAD_") and any(each.offset in span for span in spans)
        if each.opname != "LOAD_CONST"
    ]
    on_communicator = any(map(_COMMUNICATOR.search, names))
    for name in names:
        if _COLLECTIVE.fullmatch(name) or (on_communicator and _ROOTED.fullmatch(name)):
            return name
    return None
