"""Runs a command on MPI ranks, and relaunches it on whatever nodes there are until it finishes.

Inside a Slurm allocation it uses srun, and requeues the job at a time limit or a preemption.
It does the like under PBS, LSF, Grid Engine and Flux: `hpcshard template` has their scripts.
Outside, it uses mpiexec, on this machine or on the hosts of a file that you may edit meanwhile.

examples:
  hpcshard launch --np 4 -- python train.py
  hpcshard launch --hostfile hosts --np 2:16 --multiple-of 2 -- python train.py --pipeline 2

exit status: 0 finished; 75 stopped early, and can go on; 130 or 143 interrupted or cancelled;
99 requeued under LSF or Grid Engine; otherwise that of the job's original failure
"""

import argparse
import math
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

from hpcshard.core.checks import non_negative, positive, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.launch.launchers import Launcher, find_launcher
from hpcshard.launch.placement import Host, RankRange
from hpcshard.launch.schedulers import current_scheduler, unknown_allocation
from hpcshard.launch.schedulers.base import FixedHosts, Scheduler, say
from hpcshard.launch.schedulers.flux import Flux, FluxRun
from hpcshard.launch.schedulers.hostfile import Hostfile
from hpcshard.launch.schedulers.node_file import NodeFileScheduler
from hpcshard.launch.state import StateFolder
from hpcshard.launch.supervisor import THREAD_VARIABLES, Options, Supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.allow_abbrev = False  # Or a command's own --h is refused as an ambiguous option.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def add(
        flag: str, metavar: str, kind: Callable[[str], object], default: object, text: str
    ) -> None:
        text += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=text)

    add("--np", "N|MIN:MAX", str, None, "how many ranks (default: one for every slot)")
    add("--multiple-of", "K", int, 1, "keep the number of ranks a multiple of K")
    slots = "slots a node, or one a GPU (default: the scheduler's, or else 1)"
    add("--ranks-per-node", "N|gpu", _count_or_gpu, None, slots)
    add("--threads", "N", int, None, "a rank (default: OMP_NUM_THREADS, its job's CPUs, or 1)")
    add("--max-restarts", "N", int, 20, "relaunches after failures; planned stops are free")
    add("--hang-timeout", "SECONDS", float, None, "relaunch if a step takes longer")
    add("--time-limit", "TIME", str, None, "save and stop within so many seconds, or H:MM:SS")
    add("--grace", "SECONDS", float, 300, "for the job to save and exit when asked to")
    add("--hostfile", "FILE", Path, None, "the hosts, outside Slurm; edit it to resize the job")
    add("--settle", "SECONDS", float, 3, "for which an edited hostfile must stay unchanged")
    add("--hold", "SECONDS", float, 600, "to wait for hosts, or for a file system that is away")
    add("--launcher", "COMMAND", str, None, "with any options, as in 'srun --cpu-bind=cores'")
    add("--state-dir", "DIR", Path, ".", "a folder that all nodes can write")


def _count_or_gpu(text: str) -> int | str:
    try:
        return text if text == "gpu" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number or gpu, not {text!r}") from None


def run(args: argparse.Namespace) -> int:
    args.is_per_gpu = args.ranks_per_node == "gpu"
    args.ranks_per_node = None if args.is_per_gpu else args.ranks_per_node
    for name in ("multiple_of", "ranks_per_node", "threads"):
        if getattr(args, name) is not None:
            whole_number(f"--{name.replace('_', '-')}", getattr(args, name))
    timeout = args.hang_timeout
    options = Options(
        ranks=RankRange.parse(args.np, args.multiple_of),
        max_restarts=whole_number("--max-restarts", args.max_restarts, minimum=0),
        hang_timeout=None if timeout is None else positive("--hang-timeout", timeout),
        grace=positive("--grace", args.grace),
        hold=non_negative("--hold", args.hold),
        command=checked_command(args.command, "launch --np 2", is_here=args.launcher is None),
    )
    try:
        return _supervise(options, args)
    except KeyboardInterrupt:  # Before the supervisor listens, so nothing runs yet.
        return 128 + signal.SIGINT


def _supervise(options: Options, args: argparse.Namespace) -> int:
    stop_by = time.time() + _time_limit(args.time_limit)
    scheduler = _scheduler(args, options.ranks)
    scheduler.stop_by = min(scheduler.stop_by, stop_by)
    if args.is_per_gpu:
        scheduler.use_gpus()
    launcher = launcher_for(args.launcher, scheduler)
    threads = args.threads or threads_for(scheduler)
    folder = StateFolder(args.state_dir, scheduler, options.command, threads)
    try:
        return scheduler.exit_status(Supervisor(options, scheduler, launcher, folder).run())
    except OSError as error:
        raise HpcshardError(f"cannot keep the job's state in {folder.path}: {error}") from None


def _time_limit(text: str | None) -> float:
    if text is None:
        return math.inf
    # Schedulers differ on whether 1:30 is hours or minutes.
    match = re.fullmatch(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])|([0-9]{1,9})", text.strip())
    hours, minutes, seconds, total = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    if not (total := total + 3600 * hours + 60 * minutes + seconds):
        raise HpcshardError(
            f"--time-limit must be seconds or H:MM:SS, such as 5400 or 1:30:00, not {text!r}"
        )
    return total


def checked_command(words: list[str], example: str, *, is_here: bool) -> list[str]:
    """A launcher of the user's may start a container, which alone has the command."""
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise HpcshardError(f"no command to run. Try: hpcshard {example} -- python train.py")
    if is_here and shutil.which(command[0]) is None:
        hint = "Activate its environment, or give its full path"
        if Path(command[0]).is_file():
            hint = "Put its interpreter first, as in `python train.py`"
        raise HpcshardError(f"the command {command[0]!r} is not found or not executable. {hint}")
    return command


def _scheduler(args: argparse.Namespace, ranks: RankRange) -> Scheduler:
    settle = non_negative("--settle", args.settle)
    if (found := current_scheduler()).has_allocation:
        if isinstance(found, NodeFileScheduler):
            found.least_ranks = ranks.least
            if args.hostfile:
                found.given_hosts = Hostfile(args.hostfile, args.ranks_per_node or 1, 0).hosts()
        elif args.hostfile:
            raise HpcshardError(
                f"{found.name} job {found.job_id} has its own hosts. Leave out --hostfile"
            )
        found.connect(args.ranks_per_node)
        return found
    if args.hostfile:
        return Hostfile(args.hostfile, args.ranks_per_node or 1, settle)
    if variable := unknown_allocation():
        say(
            f"{variable} tells of a scheduler that hpcshard does not know, so only this machine is "
            "used. Give the job's hosts with --hostfile, and its time with --time-limit"
        )
    if args.ranks_per_node:
        slots = args.ranks_per_node
        if not ranks.place([Host("localhost", slots)]):
            raise HpcshardError(
                f"--ranks-per-node {slots} is too few for {ranks.least} ranks on this one machine. "
                "Leave it out, or name more hosts with --hostfile"
            )
    elif args.np:  # Within the range, as many as there are cores.
        slots = max(ranks.least, len(os.sched_getaffinity(0)))
    else:
        slots = ranks.least
    return FixedHosts([Host("localhost", slots)])


def launcher_for(given: str | None, scheduler: Scheduler) -> Launcher:
    flux_run = FluxRun.named_by(given) if isinstance(scheduler, Flux) else None
    return flux_run or find_launcher(given, scheduler)


def threads_for(scheduler: Scheduler) -> int:
    """Without an allocation the default is 1, so that the bits depend on neither ranks nor host."""
    for name in THREAD_VARIABLES:
        outermost = os.environ.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            return int(outermost)
    return scheduler.cpus_per_rank or 1
