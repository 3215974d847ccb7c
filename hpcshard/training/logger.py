"""What a run tells of itself at each step: progress on standard error, metrics and the trace."""

import contextlib
import copy
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from hpcshard.core.errors import HpcshardError, log
from hpcshard.core.undo import unchanged
from hpcshard.launch.schedulers.base import Scheduler
from hpcshard.sharding.engine import Engine
from hpcshard.training.metrics import BATCH, RESULTS, SPLIT, MetricsFile, as_json
from hpcshard.training.sampler import Sampler, dealer_of
from hpcshard.training.status import AXES, Launch, RunStatus
from hpcshard.training.timing import TimeSplit
from hpcshard.training.trace import Trace

_LINES_PER_RUN = 20
_LONGEST_SILENCE_SECONDS = 30.0
_REDRAW_SECONDS = 0.1
_LAUNCHERS = ("mpiexec", "mpirun", "hydra_", "prte", "orte", "slurmstepd")


class RunLogger:
    """Writes a launch's progress, metrics, record and trace. `resources` closes the files.

    Construction, `end_step` and `note_slowest` are collective. The time since the clock's last lap
    is recorded as that of the resume.
    """

    def __init__(
        self,
        engine: Engine,
        sampler: Sampler | None,
        status: RunStatus,
        resources: ExitStack,
        *,
        progress: bool,
        traced: range,
        on_metrics: Callable[[dict[str, Any]], object] | None,
        scheduler: Scheduler,
        claim: str,
    ) -> None:
        step, clock, comms = engine.steps_taken, engine.clock, engine.comms
        self._engine, self._status, self._world = engine, status, comms.world
        self._speaks = progress and self._world.rank == 0
        self._on_metrics, self._dealer = on_metrics, dealer_of(sampler) if sampler else None
        self._metrics: MetricsFile | None = None
        self._progress: _Bar | _Lines | None = None
        self._trace: Trace | None = None
        self._logged: dict[str, Any] = {}
        self._redone = _RedoneSteps({})
        with self._world.failing_together():
            self._load_kernels()
            if self._world.rank == 0:
                self._metrics = MetricsFile(status.run, step)
                resources.callback(self._metrics.close)
        self._split = TimeSplit(comms, clock, sampler)
        resume_seconds, now = sum(clock.lap()), round(time.time(), 3)
        if traced:
            self._trace = Trace(status.run, self._world.job_rank, clock, traced)
            resources.callback(self._trace.close)
            self._trace.begin_step(step)
        if self._metrics:
            tail = self._metrics.tail
            results = tail.results if step else {}  # A fresh start may be another experiment.
            if engine.settings.sends_sums:  # Its bits then depend on the ranks.
                results = {
                    n: it for n, it in results.items() if it.get("ranks") == comms.world.size
                }
            self._redone = _RedoneSteps(results)
            resources.callback(self._redone.warn)
            launch = Launch(
                ranks=self._world.size,
                nodes=len({info.host for info in self._split.ranks}),
                mesh={axis: getattr(comms.grid, axis) for axis in AXES},
                auto=None if comms.choice is None else dict(comms.choice),
                batch=self._dealer.settings["batch"] if self._dealer else None,
                scheduler=scheduler.name or None,
                job=scheduler.job_id or None,
                claim=claim,
                deadline=None,
                first_step=step,
                began=now,
                resume_seconds=round(resume_seconds, 3),
                redone_steps=tail.dropped_steps,
                redone_seconds=round(tail.dropped_seconds, 3),
                step=step,
                time=now,
                state="running",
                slowest=[],
            )
            status.begin(launch, tail.last_line)
            resources.callback(status.close)
        resources.callback(self.end_loop)

    def say(self, text: str) -> None:
        if self._speaks:
            announce(text)

    def begin_loop(self, total: int) -> None:
        if self._speaks and self._engine.steps_taken < total:
            has_terminal = os.environ.get("TERM", "dumb") != "dumb" and _reaches_terminal(2)
            self._progress = (_Bar if has_terminal else _Lines)(self._engine.steps_taken, total)

    def end_loop(self) -> None:
        if self._progress:
            self._progress.close()
            self._progress = None

    def add(self, values: Mapping[str, Any]) -> None:
        """A user's values, for the next line written."""
        if "step" in values:
            raise HpcshardError("run.log: the name 'step' is taken by the run's own count")
        self._logged |= {name: as_json(name, value) for name, value in values.items()}

    def undone(self) -> contextlib.AbstractContextManager[None]:
        """A block whose values are dropped."""
        return unchanged(self._logged)

    def flush(self, step: int, line: Mapping[str, Any] | None = None) -> None:
        """Join the values added since to the line of `step`, which may begin with `line`."""
        self._redone.note(step, line, self._logged)
        values, self._logged = {**(line or {}), **self._logged}, {}
        if self._metrics and values:
            self._metrics.write(step, values)
            if self._on_metrics:
                self._on_metrics({"step": step, **copy.deepcopy(values)})

    def begin_step(self) -> None:
        self._begun_at = time.monotonic()

    def lap(self) -> list[float]:
        """This rank's seconds in each phase of the step that has just ended."""
        seconds = self._engine.clock.lap()
        if self._trace:
            self._trace.begin_step(self._engine.steps_taken)
        return seconds

    def end_step(self, seconds: list[float], means: dict[str, float]) -> None:
        step, now = self._engine.steps_taken, round(time.time(), 3)
        self._split.add_step(seconds, means)
        if launch := self._status.launch:
            launch.step, launch.time = step, now
        self.flush(step, self._line(now) | {SPLIT: means} if launch else None)
        if self._split.is_due:
            self.note_slowest()
            if launch:
                self._status.write_launch()

    def note_slowest(self) -> None:
        slowest = self._split.slowest()
        if self._status.launch:
            self._status.launch.slowest = slowest

    def sync(self) -> None:
        if self._metrics:
            self._metrics.sync()

    def _load_kernels(self) -> None:
        """A cost of starting, which the first step would pass off as seconds of `reduce`."""
        for dtype in {bucket.dtype for bucket in self._engine.layout.reduced_buckets}:
            for device in (self._engine.device, self._engine.optimizer_device):
                device.load_kernels(dtype)

    def _line(self, now: float) -> dict[str, Any]:
        result = self._engine.last_result
        assert result is not None
        shown = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": result.lr}
        if self._progress:
            self._progress.show(result.step, shown | self._logged)
        dealer = self._dealer
        if (
            dealer
            and (size := dealer.batching.span(result.step - 1).size) != dealer.settings["batch"]
        ):
            shown[BATCH] = size
        return {name: as_json(name, value) for name, value in shown.items()} | {
            "skipped": result.skipped,
            "loss_scale": as_json("loss_scale", self._engine.counters.loss_scale),
            "ranks": self._world.size,
            "seconds": round(time.monotonic() - self._begun_at, 6),
            "time": now,
        }


class _RedoneSteps:
    """Compares steps that are taken again with what was `recorded`, until one differs.

    A script may replace a result with a value of its own, so a line is judged once it is complete.
    """

    def __init__(self, recorded: dict[int, dict[str, Any]]) -> None:
        self._recorded, self._step = recorded, 0
        self._differences: dict[str, str] = {}

    def note(self, step: int, line: Mapping[str, Any] | None, logged: Mapping[str, Any]) -> None:
        if line and (self._recorded or self._differences):
            self.warn()
            self._step, before = step, self._recorded.pop(step, {})
            self._differences = {
                key: f"its {key} was {_shown(before[key])}, and is now {_shown(line[key])}"
                for key in RESULTS
                if before.get(key, line[key]) != line[key]
            }
        for key in self._differences.keys() & logged.keys():
            del self._differences[key]

    def warn(self) -> None:
        if self._differences:
            log.warning(
                "hpcshard: step %d was taken again with other bits: %s. Unless the script, its "
                "libraries or its threads have changed, it is not deterministic or loses state on "
                "a resume, or some hardware is faulty. `hpcshard check` tests the script",
                *(self._step, "; ".join(self._differences.values())),
            )
            self._recorded, self._differences = {}, {}


def _shown(result: object) -> str:
    return "missing or not finite" if result is None else repr(result)


def announce(text: str) -> None:
    print(f"hpcshard: {text}", file=sys.stderr, flush=True)


class _Lines:
    """Progress as plain lines, for a log file."""

    def __init__(self, first: int, total: int) -> None:
        self._first, self._total = first, total
        self._shown_step, self._shown_at = first, time.monotonic()

    def show(self, step: int, values: Mapping[str, Any]) -> None:
        elapsed = time.monotonic() - self._shown_at
        is_milestone = step % max(self._total // _LINES_PER_RUN, 1) == 0
        at_an_end = step in (self._first + 1, self._total)
        if at_an_end or is_milestone or elapsed >= _LONGEST_SILENCE_SECONDS:
            pace = elapsed / (step - self._shown_step)
            left = timedelta(seconds=round(min(pace * (self._total - step), 1e12)))
            parts = (f"step {step}/{self._total}", _summary(values), f"{pace:.3g} s/step")
            print(*parts, f"{left} left", sep="  ", file=sys.stderr, flush=True)
            self._shown_step, self._shown_at = step, time.monotonic()

    def close(self) -> None:
        """Lines leave nothing to clear up."""


class _Bar:
    """Progress as a bar, for a terminal."""

    def __init__(self, first: int, total: int) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True, force_terminal=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            redirect_stdout=_reaches_terminal(1),
        )
        self._task = self._bar.add_task("", completed=first, total=total)
        self._drawn_at = 0.0
        self._bar.start()
        console.show_cursor()  # A job that is killed could not bring it back.

    def show(self, step: int, values: Mapping[str, Any]) -> None:
        self._bar.update(self._task, completed=step, description=_summary(values))
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._bar.refresh()
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        self._bar.stop()


def _summary(values: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in values.items() if type(value) in (int, float)}
    return "  ".join(f"{name} {value:.4g}" for name, value in shown.items())


def _reaches_terminal(descriptor: int) -> bool:
    """Under mpiexec its own output decides: MPICH gives ranks pipes, and Open MPI a terminal."""
    launcher, pid = None, os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            name, _, fields = stat.partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                launcher = pid
            pid = int(fields.split()[1])
    if launcher is None:
        return os.isatty(descriptor)
    try:
        target = Path(f"/proc/{launcher}/fd/{descriptor}").readlink()
    except OSError:
        return False
    return str(target).startswith(("/dev/pts/", "/dev/tty"))
