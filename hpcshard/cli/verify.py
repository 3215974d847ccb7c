"""Check every byte of a checkpoint against its checksums. Exits with 1 if any is damaged.

So it does if trained weights have become infinite or NaN.
PATH is one checkpoint, or a run folder, all of whose checkpoints are checked.

example: hpcshard verify runs/demo
"""

import argparse
import json

from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.folders import checkpoints_at
from hpcshard.checkpoint.reader import problems_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint or a run folder")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    results = []
    folders = checkpoints_at(path_of("PATH", args.path))
    for folder in folders:
        problems = problems_of(folder)
        if problems and folder != folders[-1] and not folder.exists():
            continue  # A live run has pruned it meanwhile.
        results.append({"path": str(folder), "ok": not problems, "problems": problems})
        if not args.json:
            print(f"{'FAILED' if problems else 'ok'}  {folder}", *problems, sep="\n  ", flush=True)
    is_ok = all(result["ok"] for result in results)
    if args.json:
        print(json.dumps({"ok": is_ok, "checkpoints": results}, indent=2))
    return 0 if is_ok else 1
