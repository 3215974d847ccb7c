"""Launches the script for a few steps, with all that it saves sent to a scratch folder."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from hpcshard.core import trial
from hpcshard.core.checks import counted
from hpcshard.core.errors import HpcshardError
from hpcshard.core.grid import UnfitRanksError
from hpcshard.core.records import HANG_TIMEOUT_VARIABLE, HUNG, MAILBOX_VARIABLE, write_record
from hpcshard.core.trial import Observation, Trial
from hpcshard.core.write_guard import remove_created
from hpcshard.launch import rank
from hpcshard.launch.attempt import POLL_SECONDS, LauncherProcess, Reaper, Signals
from hpcshard.launch.launchers import Launcher
from hpcshard.launch.placement import Host

_REPORT_SECONDS = 10.0  # The ranks' own report of a hang says more, so it gets a head start.


class Interrupted(BaseException):
    """A signal, whose number is the argument, has ended the check."""


@dataclass
class Launches:
    """`variables` go to every rank, and `folder` must be shared by all `hosts`."""

    command: Sequence[str]
    launcher: Launcher
    hosts: Sequence[Host]
    variables: dict[str, str]
    folder: Path
    signals: Signals
    timeout: float
    is_verbose: bool

    def __post_init__(self) -> None:
        self._numbers, self._reaper = itertools.count(1), Reaper()
        self._began, self._last_name = self.folder.stat().st_mtime, ""
        self._created = self.folder / "created"
        self._created.touch()

    def close(self) -> None:
        """Remove the checkpoint files that the script's own code has left outside the folder."""
        remove_created(self._created, self._began)

    def run(self, name: str, ranks: int, steps: int) -> list[Observation]:
        """Take up to so many steps, from where an earlier launch of that name has stopped."""
        if name != self._last_name:  # A fresh start must not find another's files.
            self._last_name = name
            remove_created(self._created, self._began)
        (own := self.folder / str(next(self._numbers))).mkdir()
        files = (str(path) for path in (own / "seen", own / "multiple", self._created))
        plan = Trial(str(self.folder / name), steps, self._began, *files)
        for path in (plan.observations, plan.multiple):  # NFS may deny a new file for a minute.
            Path(path).touch()
        write_record(own / "trial.json", plan)
        variables = self.variables | {
            trial.VARIABLE: str(own / "trial.json"),
            HANG_TIMEOUT_VARIABLE: str(self.timeout),
            MAILBOX_VARIABLE: "",
        }
        words = self.launcher.command(spread(ranks, self.hosts), own / "hosts")
        words += rank.wrapped(self.command, variables)
        process = LauncherProcess(words, self.launcher.environment, is_quiet=not self.is_verbose)
        try:
            status = self._wait(process, Path(plan.observations))
        finally:
            process.end()
            self._reaper.sweep()
        error, lines = process.error_text(), Path(plan.observations).read_bytes().split(b"\n")
        seen = [msgspec.json.decode(line, type=Observation) for line in lines[:-1]]
        if seen and seen[0].ranks != ranks:
            raise HpcshardError(
                f"the command ran on {counted(seen[0].ranks, 'rank')}, not on {ranks}. Give the "
                "script alone, with no launcher, and see `hpcshard doctor`"
            )
        if any(it.is_saved and not it.run for it in seen):
            return [it for it in seen if not it.is_saved]
        message = f"on {counted(ranks, 'rank')}, {self._failure(status, seen, error)}"
        if multiples := Path(plan.multiple).read_text("ascii").split():
            raise UnfitRanksError(message, int(multiples[0]))
        raise HpcshardError(message)

    def _wait(self, process: LauncherProcess, observations: Path) -> int | None:
        """The exit status, or None if it has gone silent."""
        size, give_up = 0, time.monotonic() + self.timeout
        while (status := process.wait(POLL_SECONDS)) is None and not self.signals.received:
            with observations.open("rb") as file:  # Opening makes NFS look again.
                if (now := os.fstat(file.fileno()).st_size) != size:
                    size, give_up = now, time.monotonic() + self.timeout + _REPORT_SECONDS
            if time.monotonic() > give_up:
                break
        if self.signals.received:
            raise Interrupted(self.signals.received[0])
        return status

    def _failure(self, status: int | None, seen: list[Observation], error: str) -> str:
        when = f"after step {seen[-1].step}" if seen else "before its first step"
        output = f"\n{error}" * bool(error)
        if status in (None, HUNG):
            return (
                f"the command made no progress for {self.timeout:g} s, {when}. If it is only "
                f"slow, raise --timeout{output}"
            )
        if status == 0 and not seen:
            return (
                "the command ended with no step of an hpcshard.Run. The check needs a Run's "
                f"loop, or hpcshard's Trainer or Strategy{output}"
            )
        how = f"failed with status {status}" if status else "ended without saving"
        return f"the command {how}, {when}:{output}"


def spread(ranks: int, hosts: Sequence[Host]) -> list[Host]:
    """Over as many hosts as there are, and beyond their slots if need be."""
    slots = sorted((turn, at) for at, host in enumerate(hosts) for turn in range(host.slots))
    taken = [at for _, at in itertools.islice(itertools.cycle(slots), ranks)]
    return [replace(host, slots=taken.count(at)) for at, host in enumerate(hosts) if at in taken]
