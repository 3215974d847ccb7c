"""Have a run's live job save after its current step, and end. Waits for the checkpoint.

`hpcshard launch` then neither relaunches nor requeues it. To go on, submit the same command.

example: hpcshard stop runs/demo
"""

import argparse

from hpcshard.cli.save import ask
from hpcshard.cli.save import configure as configure
from hpcshard.launch import requests


def run(args: argparse.Namespace) -> int:
    return ask(args, requests.STOP, lambda *_: False)
