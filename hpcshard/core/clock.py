"""Keeps time: a rank's split into phases, and how long something has stood still."""

from collections.abc import Callable
from time import monotonic, perf_counter

PHASES = ("compute", "reduce", "update", "gather", "pipeline_wait", "checkpoint")
_LONGEST_GAP_SECONDS = 3.0


class Clock:
    """`with clock.reduce:` charges a block to that phase, less the phases nested in it.

    Time outside every block is compute. Only one thread at a time may use a clock, and no block
    may stay open across a `yield`.
    """

    def __init__(self) -> None:
        self.compute = _Phase(self, "compute")
        self.reduce = _Phase(self, "reduce")
        self.update = _Phase(self, "update")
        self.gather = _Phase(self, "gather")
        self.pipeline_wait = _Phase(self, "pipeline_wait")
        self.checkpoint = _Phase(self, "checkpoint")
        self.on_span: Callable[[int, float, float], None] | None = None
        """Told of each stretch of one phase: its place in PHASES, its start and its end."""
        self._seconds = [0.0] * len(PHASES)
        self._open = [PHASES.index("compute")]
        self._since = perf_counter()

    def lap(self) -> list[float]:
        """The seconds of each phase since the last lap, in the order of PHASES."""
        self._charge()
        seconds, self._seconds = self._seconds, [0.0] * len(PHASES)
        return seconds

    def now(self) -> float:
        return perf_counter()

    def _charge(self) -> None:
        phase, start = self._open[-1], self._since
        self._since = now = perf_counter()
        self._seconds[phase] += now - start
        if self.on_span:
            self.on_span(phase, start, now)


class _Phase:
    __slots__ = ("_clock", "_number")

    def __init__(self, clock: Clock, name: str) -> None:
        self._clock, self._number = clock, PHASES.index(name)

    def __enter__(self) -> None:
        self._clock._charge()
        self._clock._open.append(self._number)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._clock._charge()
        self._clock._open.pop()


class Stopwatch:
    """Measures a silence, leaving out the time for which this process was itself suspended.

    Read it at least once a second. A longer gap is taken for `scontrol suspend` or Ctrl-Z.
    """

    def __init__(self) -> None:
        self._watched: object = None
        self._seconds = 0.0
        self._read_at = monotonic()

    def unchanged_for(self, watched: object) -> float:
        """For how many seconds `watched` has had this value."""
        now = monotonic()
        gap, self._read_at = min(now - self._read_at, _LONGEST_GAP_SECONDS), now
        self._seconds = self._seconds + gap if watched == self._watched else 0.0
        self._watched = watched
        return self._seconds
