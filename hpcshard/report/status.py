"""How a run stands now, from the ends of its files. It reads no more of a long run."""

import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import UNSET

from hpcshard.checkpoint.files import explained
from hpcshard.checkpoint.folders import checkpoints_in
from hpcshard.checkpoint.lease import claims_in, live_token
from hpcshard.core.errors import HpcshardError
from hpcshard.training.metrics import FILE_NAME, LONGEST_SECONDS, as_json, lines_backwards, parsed
from hpcshard.training.status import Launch, last_launch

_RECENT_STEPS = 200


def launch_now(run: Path, last_line: dict[str, Any] | None) -> tuple[Launch | None, str | None]:
    """The last launch as it stands, and the live job's token. That job may still be resuming."""
    with explained("read", run):
        token = live_token(run)
    if launch := last_launch(run):
        launch.catch_up(run, last_line)
        if launch.state == "running" and not _is_live(launch, token):
            launch.state = "killed"
    return launch, token


def _is_live(launch: Launch, token: str | None) -> bool:
    return token is not None and launch.claim in (token, UNSET)  # An earlier release wrote none.


def audits_of(launch: Launch | None) -> dict[str, Any]:
    """What a run's last launch tells of all its audits."""
    passed = launch.audits_passed if launch else UNSET
    return {
        "audits_passed": None if passed is UNSET else passed,
        "hosts_set_aside": (launch and launch.hosts_set_aside) or [],
    }


def status_of(run: Path) -> dict[str, Any]:
    """What `hpcshard status --json` prints."""
    with explained("read", run):
        has_job = run.is_dir() and bool(claims_in(run))
        if not has_job and not (run / FILE_NAME).is_file():
            raise HpcshardError(
                f"{run} is not a run folder: it has no {FILE_NAME}. Give the folder that was "
                "passed to hpcshard.Run"
            )
        lines = _recent_lines(run)
    launch, token = launch_now(run, lines[0] if lines else None)
    checkpoint = max(checkpoints_in(run), default=None)
    step = max(lines[0]["step"] if lines else 0, checkpoint or 0)
    audits = audits_of(launch)
    is_training = bool(launch and launch.state == "running")
    if token and not (launch and launch.state in ("running", "hung") and _is_live(launch, token)):
        launch = None  # It is that of the job before.
    pace = _pace([line for line in lines if launch and line["step"] > launch.first_step])
    total = (launch and launch.total) or None
    facts = {
        "run": str(run),
        "state": launch.state if launch else "running" if token else "killed",
        "reason": launch and launch.reason,
        "step": step,
        "total": total,
        "loss": next((line["loss"] for line in lines if "loss" in line), None),
        "last_step_time": launch.time if launch and launch.step > launch.first_step else None,
        "seconds_a_step": pace,
        "seconds_left": pace * max(total - step, 0) if pace and total and is_training else None,
        "deadline": (launch and is_training and launch.deadline) or None,
        "scheduler": (launch and launch.scheduler) or None,
        "job": (launch and launch.job) or None,
        "ranks": launch and launch.ranks,
        "nodes": launch and launch.nodes,
        "checkpoint": checkpoint,
        **audits,
        "time": round(time.time(), 3),
    }
    return dict(as_json("the status", facts))


def _recent_lines(run: Path) -> list[dict[str, Any]]:
    """The newest first."""
    with suppress(FileNotFoundError), (run / FILE_NAME).open("rb") as file:
        lines = islice(lines_backwards(file.fileno()), _RECENT_STEPS)
        return [record for _, line in lines if (record := parsed(line))]
    return []


def _pace(lines: list[dict[str, Any]]) -> float | None:
    """The seconds from one step's end to the next, saves and evaluations included."""
    timed = [line for line in lines if type(line.get("time")) is float]
    if len(timed) < 2 or timed[0]["step"] <= timed[-1]["step"]:
        return None
    pace = (timed[0]["time"] - timed[-1]["time"]) / (timed[0]["step"] - timed[-1]["step"])
    return float(pace) if 0 < pace < LONGEST_SECONDS else None
