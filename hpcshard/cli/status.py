"""Say how a run is doing: whether its job is alive, its step, loss and time left.

The state is running, finished, stopped, failed, hung or killed. It needs no MPI.

example: hpcshard status runs/demo
"""

import argparse
import json
from typing import Any

from hpcshard.checkpoint.files import path_of
from hpcshard.core.checks import counted
from hpcshard.core.columns import aligned
from hpcshard.report.markup import duration, legible
from hpcshard.report.status import status_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")


def run(args: argparse.Namespace) -> int:
    facts = status_of(path_of("RUN", args.run))
    print(json.dumps(facts, indent=2) if args.json else "\n".join(aligned(_rows(facts))))
    return 0


def _rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    now, loss, saved = facts["time"], facts["loss"], facts["checkpoint"]
    is_starting = facts["state"] == "running" and facts["ranks"] is None
    reason = "starting" if is_starting else facts["reason"]
    rows = {
        "state": facts["state"] + f" ({reason})" * bool(reason),
        "step": f"{facts['step']:,}" + (f" of {facts['total']:,}" if facts["total"] else ""),
        "loss": f"{loss:.6g}" if type(loss) is float else None,
        "last step": (at := facts["last_step_time"]) and f"{duration(max(now - at, 0))} ago",
        "a step takes": (pace := facts["seconds_a_step"]) and duration(pace),
        "time left": (left := facts["seconds_left"]) and duration(left),
        "time limit": (end := facts["deadline"]) and f"in {duration(max(end - now, 0))}",
        "job": facts["job"] and f"{facts['scheduler']} {facts['job']}",
        "on": facts["ranks"]
        and f"{counted(facts['ranks'], 'rank')}, {counted(facts['nodes'], 'node')}",
        "checkpoint": "none" if saved is None else f"step {saved:,}",
        "audits": None if (passed := facts["audits_passed"]) is None else f"{passed:,} passed",
        "set aside": ", ".join(facts["hosts_set_aside"]),
    }
    return [(name, legible(value)) for name, value in rows.items() if value]
