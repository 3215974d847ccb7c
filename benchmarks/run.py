"""Measures hpcshard beside its peers and floors, and writes tables, JSON and a plot.

examples:
  python benchmarks/run.py step network
  python benchmarks/run.py training --case distilgpt2-float32-8 --without deepspeed
  python benchmarks/run.py --publish
  python benchmarks/run.py muon --publish
"""

import argparse
import shutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import targets
from contest.cases import Case
from harness import Unavailable
from parts.training import PEERS
from pool import Pool
from results import PARTS, Results, part

ROOT = Path(__file__).resolve().parents[1]
PLOT = "benchmarks.png"


@dataclass(frozen=True)
class Suite:
    """What every part is given."""

    pool: Pool
    tiny: bool
    cases: list
    without: list
    most_rounds: int

    def rounds(self, usual):
        return min(usual, self.most_rounds or usual)


def measure(suite, name, results):
    results.data["tiny"] |= suite.tiny
    if not (suite.cases and name == "training"):
        results.forget(name)
    for section, work in part(name).sections(suite):
        began = time.monotonic()
        try:
            outcome = {"figures": work()}
        except Unavailable as error:
            outcome = {"problem": f"missing: {error}"}
        except Exception as error:  # The other sections' figures are still worth having.
            traceback.print_exc()
            outcome = {"problem": f"failed: {str(error).partition(chr(10))[0]}"}
        seconds = round(time.monotonic() - began, 1)
        results.record(name, section, seconds, **outcome)
        print(f"{name}: {section}: {outcome.get('problem', f'{seconds} s')}", file=sys.stderr)
    suite.pool.rest()


def report(results, names):
    folder, blocks = results.path.parent, results.blocks()
    texts = {name: f"## {name}\n\n{text}\n" for name, text in blocks.items()}
    (folder / "results.md").write_text("\n".join(texts.values()))
    print(*(texts[n] for n in texts if n.split(".")[0] in (*names, "losses")), sep="\n")
    print(f"## targets\n\n{targets.as_table(results.figures)}\n")
    (folder / PLOT).unlink(missing_ok=True)
    if results.figures.get("training") and find_spec("matplotlib"):
        from plot import draw

        draw(results.figures["training"], folder / PLOT)
    print(f"written to {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")


def publish(results, docs, names=()):
    """With `names`, only those parts' tables, and their losses."""
    if not results.figures or results.data["tiny"] or not all(map(results.figures.get, names)):
        sys.exit(f"{results.path} has no full-size figures to publish: run `make bench` first")
    report(results, ())
    page = docs / "benchmarks.md"
    page.write_text(results.fill(page.read_text(), names))
    if (plot := results.path.with_name(PLOT)).exists() and (not names or "training" in names):
        shutil.copyfile(plot, docs / PLOT)
    print(f"published in {page}")


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    add("--case", type=Case.parse, action="append", default=[], help="as for duel.py")
    peers = [peer for group in PEERS.values() for peer in group]
    add("--without", choices=peers, action="append", default=[], help="leave out a peer")
    add("--rounds", type=int, help="time at most so many rounds of anything")
    add("--tiny", action="store_true", help="shrink everything, to try the code")
    add("--out", type=Path, help="the folder for results (default: build/bench)")
    add(
        "--publish",
        nargs="?",
        type=Path,
        const=ROOT / "docs",
        metavar="DOCS",
        help="measure nothing, and put the last results of the parts into the manual",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {min(unknown)!r}; choose among {', '.join(PARTS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main():
    args = arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # So that the ranks end too.
    folder = args.out or ROOT / "build" / ("bench-tiny" if args.tiny else "bench")
    results = Results(folder / "results.json")
    if args.publish:
        return publish(results, args.publish, args.parts)
    if not args.parts:
        results.data["tiny"] = False
    names, cases = args.parts or PARTS, [case.name for case in args.case]
    with Pool(thrifty=args.tiny) as pool:
        suite = Suite(pool, args.tiny, cases, args.without, args.rounds or args.tiny)
        for name in names:
            measure(suite, name, results)
    report(results, names)
    problems = results.problems()
    return any(
        where.split(":")[0] in names and what.startswith("failed") for where, what in problems
    )


if __name__ == "__main__":
    sys.exit(main())
