"""Write a checkpoint's weights and buffers to one file, with their true shapes.

PATH is one checkpoint, or a run folder, which stands for its newest. The ending of OUT sets the
format: .safetensors, .h5 or .npz.

example: hpcshard export runs/demo model.safetensors
"""

import argparse
import json

from rich.filesize import decimal

from hpcshard.checkpoint.export import export
from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.reader import newest_at


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint or a run folder")
    parser.add_argument("out", metavar="OUT", help="the file to write, or to replace")
    parser.add_argument(
        "--no-aliases", action="store_true", help="write a tied weight under its own name only"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    reader, out = newest_at(path_of("PATH", args.path)), path_of("OUT", args.out)
    count = len(export(reader, out, aliases=not args.no_aliases))
    step, size = reader.index.step, out.stat().st_size
    if args.json:
        print(json.dumps({"path": str(out), "step": step, "tensors": count, "bytes": size}))
    else:
        print(f"wrote {count} tensors of step {step} to {out} ({decimal(size)})")
    return 0
