"""Take a run that has no live job back to one of its checkpoints.

Nothing is removed: the later checkpoints, and a copy of the metrics, go into RUN/rolled-back-N.

example: hpcshard rollback runs/demo 1500
"""

import argparse

from hpcshard.checkpoint.files import path_of
from hpcshard.training.history import roll_back


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("step", metavar="STEP", type=int, help="the step of a checkpoint in it")


def run(args: argparse.Namespace) -> int:
    aside = roll_back(folder := path_of("RUN", args.run), args.step)
    print(f"{folder} goes on from step {args.step}. What came later is in {aside}")
    return 0
