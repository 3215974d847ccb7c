"""Runs one rank's actors through a step.

When a task fails, its rank stops working, but goes on firing: it sends STOP for each item, and
flags each credit. That spreads along the edges, and to the replicas at the next collective. So the
step runs out at once, with every message matched, and all ranks raise the error together.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpcshard.comm.consensus import Group
from hpcshard.core.clock import Clock
from hpcshard.core.errors import HpcshardError, log
from hpcshard.pipeline.actor import Actor, cast
from hpcshard.pipeline.blame import TaskError, blamed
from hpcshard.pipeline.bus import Bus
from hpcshard.pipeline.channel import STOP
from hpcshard.pipeline.graph import Edge, Graph, replicated
from hpcshard.pipeline.p2p import Links, Vote, wait_until
from hpcshard.pipeline.simulator import simulate

GRACE_SECONDS = 3.0
"""How long a rank that failed waits for the others. Then it raises alone, which ends the job."""

Work = Callable[..., Mapping[str, Any]]
"""(firing, **inputs) -> outputs, both by label. An output that is left out is None."""


class Carrier:
    """Construction and `run` are collective over `world`.

    `links` joins the graph's ranks. `replicas` holds the ranks that run this rank's tasks in other
    copies of the graph, and is None if collective tasks have no one to wait for.
    """

    def __init__(
        self,
        graph: Graph,
        links: Links,
        world: Group,
        replicas: Group | None = None,
        stall_seconds: float | None = None,
        clock: Clock | None = None,
    ) -> None:
        # All replicas follow one order, so two of them prove any number.
        self.simulation = simulate(replicated(graph, 2) if replicas else graph)
        self.graph, self._links, self._stall_seconds = graph, links, stall_seconds
        self._world, self._replicas = world, replicas
        self._clock = clock or Clock()
        self._bus = Bus(graph, links, stall_seconds)
        self._failure: HpcshardError | None = None
        self._give_up_at = 0.0
        self.interrupted = False
        """Whether this rank left a step with messages under way, so that no other can follow."""

    def run(
        self,
        work: Mapping[str, Work],
        kinds: Sequence[int],
        origin: Callable[[Edge], str] = lambda edge: f"task {edge.source!r}",
    ) -> None:
        """Microbatches of one kind give an edge items of one form. `origin` is who makes them."""
        rank, bus = self._links.rank, self._bus
        actors, crews = cast(self.graph, rank)
        crew = crews[rank]
        self._failure, self.interrupted = None, True
        bus.begin(actors, kinds)
        for _ in range(sum(actor.firings for actor in crew.actors)):
            while not (actor := crew.ready()):
                if not self._wait(bus.poll):
                    raise self._stall("; ".join(map(self._placed, crew.candidates())))
            self._fire(actor, work[actor.task.name], origin)
            crew.end_turn()
        while edge := bus.unsettled():
            if not self._wait(lambda: not bus.unsettled()):
                raise self._stall(f"its last messages wait to be received on {edge}")
        self._conclude()

    def _fire(self, actor: Actor, work: Work, origin: Callable[[Edge], str]) -> None:
        bus = self._bus
        if actor.task.collective and self._replicas:
            vote = self._vote(self._replicas, bus.stopped)
            if not self._wait(vote.test, for_replicas=True):
                raise self._stall(actor.waiting)
            bus.stopped |= vote.any
        inputs = actor.start()
        outputs: Mapping[str, Any] = {}
        if not bus.stopped:
            try:
                outputs = work(actor.fired, **inputs)
            except TaskError as error:
                self._fail(actor, error)
            except Exception as error:
                failure = blamed("its work", error)
                failure.__cause__ = error
                self._fail(actor, failure)
        for edge in actor.credits:
            try:
                bus.send(edge, STOP if bus.stopped else outputs.get(edge.label))
            except HpcshardError as error:
                self._fail(
                    actor, blamed(f"the result of {origin(edge)} does not fit {edge}", error)
                )
                bus.send(edge, STOP)
        for edge in actor.finish():
            bus.return_credit(edge)

    def _fail(self, actor: Actor, error: TaskError) -> None:
        self._links.device.synchronize()  # Raises if the GPU has failed, which ends the job.
        error.args = (f"in {actor.firing}, {error}",)
        self._failure, self._bus.stopped = error, True
        self._give_up_at = time.monotonic() + GRACE_SECONDS

    def _conclude(self) -> None:
        """All ranks learn whether any has failed."""
        failure = self._failure
        vote = self._vote(self._world, failure is not None)
        # Twice the patience, since a rank that waits on an edge has more to tell.
        if not (self._wait(vote.test) or (not failure and self._wait(vote.test))):
            raise self._stall("it has done its tasks, and waits for the other ranks")
        # A rank that failed may have voted and then given up. The others must not block for it.
        if vote.any and not wait_until(self._vote(self._world, True).test, self._stall_seconds):
            raise self._stall("another rank has failed, and has left the step alone")
        self.interrupted = False
        if vote.any:
            self._world.raise_if_any(failure)

    def _vote(self, group: Group, yes: bool) -> Vote:
        """The last is kept, since MPI may write to one that this rank has given up on."""
        self._last_vote = Vote(group, yes)
        return self._last_vote

    def _wait(self, is_done: Callable[[], bool], *, for_replicas: bool = False) -> bool:
        seconds = self._give_up_at - time.monotonic() if self._failure else self._stall_seconds

        def poll() -> bool:
            self._links.progress()  # Messages leave as the GPU finishes them.
            return is_done()

        with self._clock.reduce if for_replicas else self._clock.pipeline_wait:
            return wait_until(poll, seconds)

    def _placed(self, actor: Actor) -> str:
        edge = actor.waits_on()
        assert edge is not None
        peer = sum(self.graph.ranks_of(edge)) - actor.task.rank
        return f"{actor.waiting} (its other end is on rank {self._links.job_ranks[peer]})"

    def _stall(self, waits: str) -> HpcshardError:
        if self._failure:
            return self._failure
        report = f"rank {self._world.job_rank} has stalled for {self._stall_seconds:g} s: {waits}"
        # Only one rank's exception is shown, but it takes every rank's wait to find the cause.
        log.error("hpcshard: %s", report)
        return HpcshardError(
            f"{report}. Look at a rank that reports no wait. If it is only slow, "
            "raise stall_seconds"
        )
