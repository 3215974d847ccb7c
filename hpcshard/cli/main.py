"""The hpcshard command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import codecs
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from hpcshard.core.errors import HpcshardError
from hpcshard.core.version import VERSION

COMMANDS = {
    "check": "test whether a script keeps its bits when it is stopped and resized",
    "launch": "run a job, and relaunch it on whatever nodes there are",
    "template": "print a batch script for Slurm or another scheduler",
    "doctor": "check this machine or allocation for common faults",
    "plan": "choose a mesh for a model and a cluster, and see whether it fits",
    "tune": "measure this allocation, and write a cluster file",
    "status": "say how a run is doing",
    "save": "have a live run save, and go on",
    "stop": "have a live run save, and end",
    "rollback": "take a run back to an earlier checkpoint",
    "fork": "start a new run folder from one of a run's checkpoints",
    "inspect": "describe a checkpoint",
    "verify": "check a checkpoint's checksums",
    "export": "write a checkpoint's weights to one file",
    "report": "write one HTML page about a run",
}


def main(argv: Sequence[str] | None = None) -> int:
    _print_any_text()
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hpcshard",
        description="Sharded training that resumes on any rank count with the same bits.",
        epilog="example: hpcshard inspect runs/demo",
    )
    parser.add_argument("--version", action="version", version=f"hpcshard {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if words[:1] == [name]:  # Import only the command that runs, to start quickly.
            module = importlib.import_module(f"hpcshard.cli.{name}")
            subparser.description = module.__doc__
            subparser.set_defaults(handler=module.run)
            module.configure(subparser)
    args = parser.parse_args(words)
    try:
        status = int(args.handler(args))
        sys.stdout.flush()
        return status
    except HpcshardError as error:
        print(f"hpcshard: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _print_any_text() -> None:
    """In any locale: a path keeps its bytes, and a character that the locale lacks is escaped."""

    def escaped(error: Any) -> tuple[str | bytes, int]:
        try:
            return codecs.lookup_error("surrogateescape")(error)
        except UnicodeError:
            return codecs.lookup_error("backslashreplace")(error)

    codecs.register_error("hpcshard", escaped)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="hpcshard")
