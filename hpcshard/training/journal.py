"""All that a run tells of itself: progress, metrics, the launch's record and the trace."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.training.launches import AXES, Launch, LaunchFile
from hpcshard.training.metrics import SPLIT, MetricsFile, as_json
from hpcshard.training.progress import Progress, announce, start_progress
from hpcshard.training.sampler import Sampler
from hpcshard.training.timing import Timing
from hpcshard.training.trace import Trace


class Journal:
    """`open`, `end_step` and `finish` are collective."""

    def __init__(self, folder: Path, engine: Engine, *, progress: bool, traced: range) -> None:
        self._folder, self._engine, self._traced = folder, engine, traced
        self._world = engine.comms.world
        self._speaks = progress and self._world.rank == 0
        self._metrics: MetricsFile | None = None
        self._record: LaunchFile | None = None
        self._progress: Progress | None = None
        self._trace: Trace | None = None
        self._logged: dict[str, Any] = {}

    def open(self, sampler: Sampler | None) -> None:
        """The clock's last lap must have been just before the resume."""
        step, clock, comms = self._engine.steps_taken, self._engine.clock, self._engine.comms
        with self._world.failing_together():
            self._load_kernels()
            if self._world.rank == 0:
                self._metrics = MetricsFile(self._folder, step)
        self._timing = Timing(comms, clock, sampler)
        resume_seconds, now = sum(clock.lap()), round(time.time(), 3)
        if self._traced:
            self._trace = Trace(self._folder, self._world.job_rank, clock, self._traced)
            self._trace.begin_step(step)
        if self._metrics:
            launch = Launch(
                ranks=self._world.size,
                nodes=len({seat.host for seat in self._timing.seats}),
                mesh={axis: getattr(comms.grid, axis) for axis in AXES},
                auto=None if comms.choice is None else dict(comms.choice),
                batch=sampler._batch if sampler else None,
                first_step=step,
                began=now,
                resume_seconds=round(resume_seconds, 3),
                redone_steps=self._metrics.tail.dropped_steps,
                redone_seconds=round(self._metrics.tail.dropped_seconds, 3),
                step=step,
                time=now,
            )
            self._record = LaunchFile(self._folder, launch, self._metrics.tail)

    def say(self, text: str) -> None:
        if self._speaks:
            announce(text)

    def begin_loop(self, total: int) -> None:
        if self._speaks and self._engine.steps_taken < total:
            self._progress = start_progress(self._engine.steps_taken, total)

    def end_loop(self) -> None:
        if self._progress:
            self._progress.close()
            self._progress = None

    def add(self, values: Mapping[str, Any]) -> None:
        """A user's values, for the next line written."""
        if "step" in values:
            raise HpcshardError("run.log: the name 'step' is taken by the run's own count")
        self._logged |= {name: as_json(name, value) for name, value in values.items()}

    def flush(self, step: int) -> None:
        """Join the values added since to the line of `step`."""
        values, self._logged = self._logged, {}
        if self._metrics and values:
            self._metrics.write(step, values)

    def begin_step(self) -> None:
        self._begun_at = time.monotonic()

    def end_step(self) -> None:
        seconds, now = self._engine.clock.lap(), round(time.time(), 3)
        if self._trace:
            self._trace.begin_step(self._engine.steps_taken)
        split = self._timing.end_step(seconds)
        if self._record:
            self._record.launch.step = self._engine.steps_taken
            self._record.launch.time = now
            self._logged = self._line(now) | {SPLIT: split} | self._logged
        self.flush(self._engine.steps_taken)
        if self._timing.is_due:
            self._update_record()

    def sync(self) -> None:
        if self._metrics:
            self._metrics.sync()

    def finish(self, reason: str | None) -> None:
        if self._record:
            self._record.launch.state = "finished" if reason is None else "stopped"
            self._record.launch.reason = reason
        self._update_record()

    def close(self) -> None:
        self.end_loop()
        if self._record and self._record.launch.state == "running":
            self._record.launch.state = "failed"
            self._record.write()
        for part in (self._trace, self._metrics):
            if part:
                part.close()
        self._trace = self._metrics = self._record = None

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
        return {name: as_json(name, value) for name, value in shown.items()} | {
            "skipped": result.skipped,
            "loss_scale": as_json("loss_scale", self._engine.counters.loss_scale),
            "ranks": self._world.size,
            "seconds": round(time.monotonic() - self._begun_at, 6),
            "time": now,
        }

    def _update_record(self) -> None:
        slowest = self._timing.slowest()
        if self._record:
            self._record.launch.slowest = slowest
            self._record.write()
