"""Prints a batch script that runs a command to its end under `hpcshard launch`.

elastic, elastic-gpu and fixed are for Slurm. Words after NAME are written into the script, as the
arguments of `hpcshard launch`. Without any, the script passes on its own.

examples:
  hpcshard template elastic > job.sh
  hpcshard template pbs --multiple-of 2 -- python train.py --pipeline 2 > job.sh
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

_FOLDER = Path(__file__).with_name("templates")  # In a checkout, a link to slurm/.
_ARGUMENTS = '"$@"'


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [[options of hpcshard launch] -- COMMAND [ARGUMENT ...]]"
    names = sorted(_templates())
    parser.add_argument("name", metavar="NAME", choices=names, help=", ".join(names))
    words = parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    words.required = False  # Or argparse names it too when NAME is missing.


def run(args: argparse.Namespace) -> int:
    script = _templates()[args.name].read_text(encoding="utf-8")
    if args.words:
        before, _, after = script.rpartition(_ARGUMENTS)
        script = before + " ".join(map(_quoted, args.words)) + after
    sys.stdout.write(script)
    return 0


def _templates() -> dict[str, Path]:
    return {path.stem: path for path in _FOLDER.glob("*") if path.suffix in (".sbatch", ".sh")}


def _quoted(word: str) -> str:
    """For bash, on one line: a scheduler would take a new line that starts with # for an option."""
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    characters = map(chr, os.fsencode(word))
    escaped = (c if " " <= c <= "~" and c not in "\\'" else f"\\x{ord(c):02x}" for c in characters)
    return f"$'{''.join(escaped)}'"
