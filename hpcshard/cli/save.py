"""Have a run's live job save after its current step, and go on. Waits for the checkpoint.

example: hpcshard save runs/demo
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.folders import step_folder
from hpcshard.core.errors import HpcshardError
from hpcshard.launch import requests
from hpcshard.report.markup import legible
from hpcshard.report.status import status_of
from hpcshard.training.status import last_launch_number

_LOOK_SECONDS = 0.25
_VISIBLE_SECONDS = 70.0  # NFS may deny a new file for a minute.
_Facts = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--no-wait", action="store_true", help="return once the job has been asked")


def run(args: argparse.Namespace) -> int:
    def has_saved(before: _Facts, now: _Facts) -> bool:
        saved = now["checkpoint"]
        return bool(saved != before["checkpoint"] and (saved or 0) >= before["step"])

    return ask(args, requests.SAVE, has_saved)


def ask(args: argparse.Namespace, request: str, is_done: Callable[[_Facts, _Facts], bool]) -> int:
    """Send it, and wait until `is_done` with the status before and now, or the job has ended."""
    folder = path_of("RUN", args.run)
    before = now = status_of(folder)
    if before["state"] != "running":
        raise HpcshardError(
            f"{folder} has no live job: {_ending(now)}. If `hpcshard launch` is relaunching it, "
            "ask again soon. A job that waits in a queue is the scheduler's to cancel"
        )
    asked = None  # The launch that has the request. One that follows a crash must get it again.
    unheard_since = time.monotonic()
    while now["state"] == "running" and not (asked and is_done(before, now)):
        if asked == (launch := last_launch_number(folder)) or not now["ranks"]:
            unheard_since = time.monotonic()
        elif requests.send(folder, request):
            asked, before = launch, now  # A resume may have taken the step back.
        elif time.monotonic() - unheard_since > _VISIBLE_SECONDS:
            raise HpcshardError(
                f"the job in {folder} takes no requests, as when an earlier hpcshard has started "
                "it. To have it save and end, send TERM to its `hpcshard launch`, or to a rank"
            )
        if asked and args.no_wait:
            return 0
        time.sleep(_LOOK_SECONDS)
        now = status_of(folder)
    if now["state"] not in ("running", "stopped", "finished") or now["checkpoint"] is None:
        raise HpcshardError(f"the job has ended before it could {request}: {_ending(now)}")
    print(step_folder(folder, now["checkpoint"]))
    is_stopped = request == requests.STOP and now["state"] == "stopped"
    if is_stopped and now["reason"] != requests.REASON and not requests.has_unserved_stop(folder):
        raise HpcshardError(f"the job may be launched again, since {_ending(now)}")
    return 0


def _ending(facts: _Facts) -> str:
    reason = f" ({legible(facts['reason'])})" if facts["reason"] else ""
    return f"its state is {legible(facts['state'])}{reason}, at step {facts['step']}"
