"""Flux, from inside the instance that `flux batch` or `flux alloc` starts for a job."""

import json
import math
import os
import shlex
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcshard.core.errors import HpcshardError
from hpcshard.core.records import STOPPED_EARLY
from hpcshard.launch.placement import Host, total_slots
from hpcshard.launch.schedulers.base import SchedulerError, ask, say
from hpcshard.launch.schedulers.node_file import FIRST_JOB_VARIABLE, NodeFileScheduler

_NO_LIMIT = 2**32 - 1


class Flux(NodeFileScheduler):
    name = "Flux"

    def __init__(self) -> None:
        self.has_allocation = bool(os.environ.get("FLUX_URI"))
        self.job_id = _in_ascii(os.environ.get("FLUX_ENCLOSING_ID", "")) * self.has_allocation

    def connect(self, ranks_per_node: int | None) -> None:
        is_own = ask("flux", "getattr", "security.owner").strip() == str(os.getuid())
        if "FLUX_JOB_ID" in os.environ or not is_own:
            raise HpcshardError(
                "`hpcshard launch` needs a Flux instance of its own. Start it with `flux batch` or "
                "inside `flux alloc`, or unset FLUX_URI to run without Flux"
            )
        with suppress(SchedulerError):  # An instance that Flux did not start has no job.
            self.job_id = self.job_id or _in_ascii(ask("flux", "getattr", "jobid").strip())
            self._jobspec = _json("--parent", "job", "info", "--original", self.job_id, "jobspec")
            self.is_batch = "script" in self._jobspec["attributes"]["system"].get("files", {})
        super().connect(ranks_per_node)

    def granted_hosts(self) -> list[Host]:
        """A slot for each core."""
        names = ask("flux", "hostlist", "--expand", "instance").split()
        self._gpus: dict[str, int] = {}
        cores: dict[str, int] = {}
        for group in _json("resource", "R")["execution"]["R_lite"]:
            for rank in _ids(group["rank"]):
                for counts, kind in ((cores, "core"), (self._gpus, "gpu")):
                    found = len(_ids(group["children"].get(kind, "")))
                    counts[names[rank]] = counts.get(names[rank], 0) + found
        return [Host(name, cores[name]) for name in dict.fromkeys(names) if name in cores]

    def deadline(self) -> float:
        left = ask("flux", "job", "timeleft").strip()
        if not left.isdecimal():
            raise SchedulerError(f"flux gives {left[:80]!r} as the time left")
        return math.inf if int(left) >= _NO_LIMIT else time.time() + int(left)

    def resubmit(self) -> int:
        """The jobspec holds the script, its arguments, its environment and the request."""
        system = self._jobspec["attributes"]["system"]
        system.setdefault("environment", {})[FIRST_JOB_VARIABLE] = self.first_job_id
        system.pop("dependencies", None)
        new = ask("flux", "--parent", "job", "submit", stdin=json.dumps(self._jobspec))
        say(f"it goes on as job {_in_ascii(new.strip())}")
        return STOPPED_EARLY

    def _share(self, granted: list[Host], ranks_per_node: int | None) -> list[Host]:
        return super()._share(granted, ranks_per_node or min(self._gpus.values()) or None)


class FluxRun:
    """The launcher `flux run`."""

    def __init__(self, options: list[str]) -> None:
        self._options, self._last_name = options, ""
        self.environment = dict(os.environ)

    @classmethod
    def named_by(cls, given: str | None) -> "FluxRun | None":
        """None if the command line `given` is another launcher's."""
        with suppress(ValueError):
            words = shlex.split("flux run" if given is None else given)
            if words[:2] == ["flux", "run"]:
                return cls(words[2:])
        return None

    def command(self, hosts: Sequence[Host], listing: Path) -> list[str]:
        # Launches that run side by side have their listings in one folder.
        name = f"hpcshard-{zlib.crc32(bytes(listing.parent)):08x}"
        last, self._last_name = self._last_name, name
        if last not in ("", name):  # A hung job outlives its `flux run`, and keeps the nodes.
            with suppress(SchedulerError):
                if left := ask("flux", "jobs", f"--name={last}", "-n", "-o", "{id.dec}").split():
                    ask("flux", "cancel", *left)
        listing.write_text("".join(f"{host.name}\n" * host.slots for host in hosts))
        return [
            *("flux", "run", f"--nodes={len(hosts)}", f"--ntasks={total_slots(hosts)}"),
            "--exclusive",  # So that the ranks get all of the job's cores and GPUs.
            f"--requires=host:{','.join(host.name for host in hosts)}",
            f"--taskmap=hostfile:{listing}",
            "--setopt=exit-on-error",
            *self._options,
            f"--job-name={name}",
        ]


def _in_ascii(job: str) -> str:
    """Flux takes an f for the hooked one that begins its ids."""
    return os.fsdecode(os.fsencode(job).replace(b"\xc6\x92", b"f"))


def _json(*words: str) -> Any:
    try:
        return json.loads(ask("flux", *words))
    except ValueError:
        raise SchedulerError(f"`flux {' '.join(words)}` printed no JSON") from None


def _ids(idset: str) -> list[int]:
    """'0-2,5' is 0, 1, 2, 5."""
    runs = (run.split("-") for run in idset.strip("[]").split(",") if run)
    return [number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
