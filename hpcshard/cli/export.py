"""Write a checkpoint's weights and buffers to one file, with their true shapes.

PATH is one checkpoint, or a run folder, which stands for its newest. The ending of OUT sets the
format: .safetensors, .h5 or .npz.

example: hpcshard export runs/demo model.safetensors
"""

import argparse
import json

from rich.filesize import decimal

from hpcshard.checkpoint.export import export, optimizer_state, tensors_of
from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.reader import newest_at
from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError, log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint or a run folder")
    parser.add_argument("out", metavar="OUT", help="the file to write, or to replace")
    parser.add_argument(
        "--no-aliases", action="store_true", help="write a tied weight under its own name only"
    )
    parser.add_argument(
        "--trained", action="store_true", help="leave out frozen weights and buffers"
    )
    parser.add_argument(
        "--masters", action="store_true", help="write half-precision weights' float32 masters"
    )
    parser.add_argument(
        "--optimizer",
        action="store_true",
        help="as --masters, and add the state as optimizer/NAME/SLOT",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    reader, out = newest_at(path_of("PATH", args.path)), path_of("OUT", args.out)
    masters = args.masters or args.optimizer
    tensors = tensors_of(reader, aliases=not args.no_aliases, trained=args.trained, masters=masters)
    state, irregular = optimizer_state(reader) if args.optimizer else ({}, [])
    if taken := sorted(state.keys() & tensors.keys()):
        raise HpcshardError(f"{taken[0]!r} names both a weight and a part of the optimizer's state")
    export(reader.index, tensors | state, out)
    if irregular:
        log.warning(
            "hpcshard: this optimizer has state that is more than tensors by parameter: %s. The "
            "file has its numbers, but to go on in plain PyTorch, use opt.full_state_dict()",
            listed(irregular, 3),
        )
    count, step, size = len(tensors) + len(state), reader.index.step, out.stat().st_size
    if args.json:
        print(json.dumps({"path": str(out), "step": step, "tensors": count, "bytes": size}))
    else:
        print(f"wrote {count} tensors of step {step} to {out} ({decimal(size)})")
    return 0
