"""Make a new run folder that goes on from one of a run's checkpoints, with its metrics so far.

The run is not changed, and may still be going. The files are hard links where that is possible.

example: hpcshard fork runs/demo runs/demo-lower-lr --step 1500
"""

import argparse

from hpcshard.checkpoint.files import path_of
from hpcshard.training.history import fork


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("new", metavar="NEW", help="the new run's folder")
    parser.add_argument("--step", type=int, help="that of a checkpoint (default: the newest)")


def run(args: argparse.Namespace) -> int:
    step = fork(path_of("RUN", args.run), new := path_of("NEW", args.new), args.step)
    print(f"{new} goes on from step {step}")
    return 0
