"""Races chosen contenders on one training case, to try out settings or a change to the code.

A workload is mlp, odd, narrow, brief, distilgpt2, small, gpt or busy. "-muon" or "-rmsprop" takes
the place of AdamW, for hpcshard, ddp and zero. "-untuned" leaves malloc as it comes.
A contender is hpcshard, stage1, presum, overlap, floor, ddp, zero, fsdp2, hybrid or deepspeed, and
may be followed by settings. Those in capitals are environment variables.

example: python benchmarks/duel.py mlp-float32-1 hpcshard hpcshard:comm_buffer_mb=8 ddp floor
"""

import argparse
import ast
import contextlib
import statistics

from contest.cases import Case
from contest.contenders import FLOOR, contenders_for
from contest.heats import run_heat
from namespaces import linked_namespaces
from pool import Pool


def contender_of(case, text, ranks_a_node):
    key, _, rest = text.partition(":")
    settings = dict(item.split("=", 1) for item in rest.split(",") if item)
    for name, value in settings.items():
        with contextlib.suppress(ValueError, SyntaxError):
            settings[name] = ast.literal_eval(value)
    return contenders_for(case, ranks_a_node)[key].but(
        FLOOR if text == "floor" else text, **settings
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    form = "WORKLOAD-DTYPE-MICROBATCHES[-OPTIMIZER][-untuned]"
    parser.add_argument("case", type=Case.parse, help=form)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try the code")
    parser.add_argument("--tcp", action="store_true", help="between two network namespaces")
    parser.add_argument("--gbit", type=float, help="with --tcp: limit the link to this rate")
    parser.add_argument("--ranks-a-node", type=int, default=1, help="with --tcp")
    parser.add_argument("--burst", type=int, default=1, help="steps in a turn; overlap needs 2+")
    args = parser.parse_args()
    case = args.case.tiny() if args.tiny else args.case
    try:
        contenders = [contender_of(case, text, args.ranks_a_node) for text in args.contenders]
    except (KeyError, ValueError) as error:
        parser.error(f"not a contender, or not NAME=VALUE: {error}")
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(linked_namespaces(args.gbit)) if args.tcp else None
        where = {"site": link.site(args.ranks_a_node), "meter": link.bytes_sent} if link else {}
        pool = stack.enter_context(Pool())
        results = run_heat(pool, case, contenders, args.rounds, burst=args.burst, **where)
    first = None
    for name, result in results.items():
        if "problem" in result:
            print(f"{result['problem']}  {name}")
            continue
        median = statistics.median(result["seconds"])
        first = first or median
        print(
            f"{median * 1e3:8.1f} ms (best {min(result['seconds']) * 1e3:7.1f})"
            f"  {median / first:5.2f} x  {result['peak_bytes'] / result['parameters']:6.2f} B/param"
            f"  update differs by {result.get('difference', 0):.0e}  {name}"
            + (f"  {result['wire_bytes'] / 1e6:.0f} MB on the link" if link else "")
        )
    return not all(r.get("agrees", "problem" not in r) for r in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
