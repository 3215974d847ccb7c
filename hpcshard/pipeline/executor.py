"""Runs one rank's actors through a step.

When a task fails, its rank stops working, but goes on firing: it sends STOP for each item, and
flags each credit. That spreads along the edges, and to the replicas at the next collective. So the
step runs out at once, with every message matched, and all ranks raise the error together.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcshard.comm.consensus import Group
from hpcshard.core.clock import Clock
from hpcshard.core.errors import HpcshardError, log
from hpcshard.pipeline.graph import Actor, Edge, Graph, make_actors, replicated, run_queue, simulate
from hpcshard.pipeline.p2p import STOP, Links, Receiver, Sender, wait_until

GRACE_SECONDS = 3.0
"""How long a rank that failed waits for the others. Then it raises alone, which ends the job."""

Work = Callable[..., Mapping[str, Any]]
"""(firing, **inputs) -> outputs, both by label. An output that is left out is None."""

_STEP_KIND = -1


class TaskError(HpcshardError):
    """A failure in a user's code. The message says where, and the cause is what was raised."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank may be the one to print it, and a traceback travels only as text."""
        cause = self.__cause__
        if cause is None or isinstance(cause, HpcshardError):
            return TaskError, self.args
        return TaskError, (f"{self}\n\n{''.join(traceback.format_exception(cause)).rstrip()}",)


def error_in(where: str, error: Exception) -> TaskError:
    if isinstance(error, HpcshardError):
        return TaskError(f"{where}: {error}")
    return TaskError(f"{where} raised {type(error).__name__}: {error}")


class _Vote:
    """Finds out, without blocking, whether any rank of a group says yes. Collective."""

    def __init__(self, group: Group, yes: bool) -> None:
        self._mine, self.total = np.array([yes], np.int32), np.zeros(1, np.int32)
        self.test: Callable[[], bool] = group.comm.Iallreduce(self._mine, self.total).Test


class Executor:
    """One rank's part of a graph. Construction and `run` are collective over `world`.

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
        self._stopped = False
        """Whether this rank knows that the step has failed. All that it sends then says so."""
        self._failure: HpcshardError | None = None
        self._give_up_at = 0.0
        self.interrupted = False
        """Whether this rank left a step with messages under way, so that no other can follow."""

        links.open(map(graph.ranks_of, graph.edges), stall_seconds)
        self._senders: dict[Edge, Sender] = {}
        self._receivers: dict[Edge, Receiver] = {}
        edges_between: Counter[frozenset[int]] = Counter()
        for edge in graph.edges:
            source, target = graph.ranks_of(edge)
            pair = frozenset((source, target))
            edges_between[pair] += 1
            tag = 2 * edges_between[pair]
            if source == links.rank != target:
                self._senders[edge] = Sender(edge, links, target, tag)
            elif target == links.rank != source:
                self._receivers[edge] = Receiver(edge, links, source, tag)
        self._ends: list[Sender | Receiver] = [*self._receivers.values(), *self._senders.values()]

    def run(
        self,
        work: Mapping[str, Work],
        kinds: Sequence[int],
        origin: Callable[[Edge], str] = lambda edge: f"task {edge.source!r}",
    ) -> None:
        """Run a step. Microbatches of one kind give an edge items of the same shapes and dtypes.

        `origin` says, for error messages, what makes an edge's items.
        """
        self._actors = make_actors(self.graph, self._links.rank)
        queue = run_queue(self.graph, self._actors, self._links.rank)
        self._failure, self._stopped, self.interrupted = None, False, True
        for end in self._ends:
            end.begin([_STEP_KIND] if self.graph.task[end.edge.source].per_step else kinds)
        while queue.pending:
            while not (actor := queue.ready()):
                if not self._wait(self._poll):
                    raise self._stall("; ".join(map(self._describe_wait, queue.candidates())))
            self._fire(actor, work[actor.task.name], origin)
            queue.advance(actor)
        for end in self._ends:
            if not (end.has_sent_all() or self._wait(end.has_sent_all)):
                raise self._stall(f"its last messages wait to be received on {end.edge}")
        self._conclude()

    def _fire(self, actor: Actor, work: Work, origin: Callable[[Edge], str]) -> None:
        if actor.task.collective and self._replicas:
            vote = self._vote(self._replicas, self._stopped)
            if not self._wait(vote.test, for_replicas=True):
                raise self._stall(actor.waiting)
            self._stopped |= bool(vote.total[0])
        inputs = actor.start()
        outputs: Mapping[str, Any] = {}
        if not self._stopped:
            try:
                outputs = work(actor.fired, **inputs)
            except TaskError as error:
                self._fail(actor, error)
            except Exception as error:
                failure = error_in("its work", error)
                failure.__cause__ = error
                self._fail(actor, failure)
        for edge in actor.credits:
            item = STOP if self._stopped else outputs.get(edge.label)
            if (sender := self._senders.get(edge)) is None:
                self._actors[edge.target].mailbox[edge].append(item)
                continue
            try:
                sender.send(item)
            except HpcshardError as error:
                where = f"the result of {origin(edge)} does not fit {edge}"
                self._fail(actor, error_in(where, error))
                sender.send(STOP)
        for edge in actor.finish():
            if receiver := self._receivers.get(edge):
                receiver.return_credit(stopped=self._stopped)
            else:
                self._actors[edge.source].credits[edge] += 1

    def _poll(self) -> bool:
        """Deliver one thing that has arrived, items before credits. False if nothing has."""
        for edge, receiver in self._receivers.items():
            mailbox = self._actors[edge.target].mailbox[edge]
            if receiver.deliver(mailbox):
                if mailbox and mailbox[-1] is STOP:
                    self._stopped = True
                return True
        for edge, sender in self._senders.items():
            if (has_stopped := sender.take_credit()) is not None:
                self._actors[edge.source].credits[edge] += 1
                self._stopped |= has_stopped
                return True
        return False

    def _fail(self, actor: Actor, error: TaskError) -> None:
        self._links.device.synchronize()  # Raises if the GPU has failed, which ends the job.
        error.args = (f"in {actor.firing}, {error}",)
        self._failure, self._stopped = error, True
        self._give_up_at = time.monotonic() + GRACE_SECONDS

    def _conclude(self) -> None:
        """All ranks learn whether any has failed."""
        failure = self._failure
        vote = self._vote(self._world, failure is not None)
        # Twice the patience, since a rank that waits on an edge has more to tell.
        if not (self._wait(vote.test) or (not failure and self._wait(vote.test))):
            raise self._stall("it has done its tasks, and waits for the other ranks")
        any_failed = vote.total[0]
        # A rank that failed may have voted and then given up. The others must not block for it.
        if any_failed and not wait_until(self._vote(self._world, True).test, self._stall_seconds):
            raise self._stall("another rank has failed, and has left the step alone")
        self.interrupted = False
        if any_failed:
            self._world.raise_if_any(failure)

    def _vote(self, group: Group, yes: bool) -> _Vote:
        # Kept, since MPI may write to one that this rank has given up on.
        self._last_vote = _Vote(group, yes)
        return self._last_vote

    def _wait(self, is_done: Callable[[], bool], *, for_replicas: bool = False) -> bool:
        seconds = self._give_up_at - time.monotonic() if self._failure else self._stall_seconds

        def poll() -> bool:
            self._links.progress()  # Messages leave as the GPU finishes them.
            return is_done()

        with self._clock.reduce if for_replicas else self._clock.pipeline_wait:
            return wait_until(poll, seconds)

    def _describe_wait(self, actor: Actor) -> str:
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
