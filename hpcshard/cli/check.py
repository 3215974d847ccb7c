"""Tests whether a training script keeps its bits when it is stopped and resized.

It runs the unchanged script for a few steps: straight through, stopped and resumed, and on other
numbers of ranks. It compares gradients, weights, buffers, optimizer state and tracked objects after
each step, and names the first that differ and the cause. All that hpcshard, the Trainer and
Lightning would save goes to a scratch folder. Inside an allocation, it uses the job's nodes.

examples:
  hpcshard check -- python train.py
  hpcshard check --steps 20 --ranks 8,12,16 -- python train.py --size large

exit status: 0 the bits are the same; 1 they differ, or the check could not be made
"""

import argparse
import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from hpcshard.check.experiment import Experiment
from hpcshard.check.launches import Interrupted, Launches
from hpcshard.cli.launch import checked_command, launcher_for, threads_for
from hpcshard.core.checks import positive, whole_number
from hpcshard.core.errors import HpcshardError
from hpcshard.launch.attempt import Signals
from hpcshard.launch.launchers import OVERLAP
from hpcshard.launch.placement import MOST_RANKS, Host
from hpcshard.launch.schedulers import current_scheduler
from hpcshard.launch.schedulers.slurm import Slurm
from hpcshard.launch.supervisor import THREAD_VARIABLES

_LAUNCHERS = ("mpiexec", "mpirun", "srun", "sbatch", "torchrun", "hpcshard")
# Ranks may have to share cores, and would spin while they wait.
_YIELDING = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.allow_abbrev = False
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("--steps", metavar="N", type=int, default=6, help="to compare (default: 6)")
    counts = "the ranks of the straight run, and then those to resize through (default: 1,2,3)"
    add("--ranks", metavar="A,B,...", help=counts)
    patience = "for the start, and for each step (default: 180)"
    add("--timeout", metavar="SECONDS", type=float, default=180.0, help=patience)
    add("--launcher", metavar="COMMAND", help="with any options, as for `hpcshard launch`")
    shared = "where its folder is made, which all nodes must share (default: .)"
    add("--scratch", metavar="DIR", type=Path, default=Path(), help=shared)
    add("--verbose", action="store_true", help="show the script's output")


def run(args: argparse.Namespace) -> int:
    ranks = _checked_ranks(args.ranks)
    steps = whole_number("--steps", args.steps, minimum=max(len(ranks or ()) - 1, 2))
    timeout = positive("--timeout", args.timeout)
    command = checked_command(args.command, "check", is_here=args.launcher is None)
    if Path(command[0]).name in _LAUNCHERS:
        raise HpcshardError(f"the check starts the ranks itself. Leave {command[0]} out")
    scheduler = current_scheduler()
    if scheduler.has_allocation:
        scheduler.connect(None)
        if isinstance(scheduler, Slurm):
            scheduler.share_cpus()
    hosts = scheduler.hosts() if scheduler.has_allocation else [Host("localhost", 1)]
    launcher = launcher_for(args.launcher, scheduler)
    launcher.environment |= OVERLAP  # The shell of `srun --pty` holds the job's CPUs.
    variables = {name: os.environ.get(name, value) for name, value in _YIELDING.items()}
    variables |= dict.fromkeys(THREAD_VARIABLES, str(threads_for(scheduler)))
    variables["PYTHONUNBUFFERED"] = "1"
    signals = Signals()  # From here on, one must leave time to clear up.
    try:
        folder = Path(tempfile.mkdtemp(prefix=".hpcshard-check-", dir=args.scratch)).resolve()
        try:
            launches = Launches(
                command, launcher, hosts, variables, folder, signals, timeout, args.verbose
            )
            with contextlib.closing(launches):
                return _report(Experiment(launches, steps, ranks, _say))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except Interrupted as interruption:
        return 128 + int(interruption.args[0])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HpcshardError(
            f"cannot write in {args.scratch}: {error.strerror}. Name another with --scratch"
        ) from None


def _report(experiment: Experiment) -> int:
    findings = experiment.findings()
    *most, last = map(str, experiment.ranks)
    passed = (
        f"PASSED: {experiment.steps} steps of {experiment.folder} have the same bits on "
        f"{', '.join(most)} and {last} ranks, stopped and resumed."
    )
    notes = [f"Note: {note}" for note in experiment.notes]
    for lines in ([finding.lines() for finding in findings] or [[passed]]) + [notes] * bool(notes):
        print("", *lines, sep="\n")
    return int(bool(findings))


def _say(text: str) -> None:
    print(f"hpcshard check: {text}", file=sys.stderr, flush=True)


def _checked_ranks(text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = re.split(r"\s*,\s*|\s+", text.strip())
    counts = [int(word) if re.fullmatch("[0-9]{1,9}", word) else 0 for word in words]
    if len(set(counts)) < 2 or not 1 <= min(counts) <= max(counts) <= MOST_RANKS:
        raise HpcshardError(
            f"--ranks needs two or more different counts, such as 4,6,8, not {text!r}"
        )
    return counts
