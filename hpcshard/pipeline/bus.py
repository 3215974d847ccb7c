"""Delivers items and credits: straight to an actor on this rank, or through a link."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hpcshard.pipeline.actor import Actor
from hpcshard.pipeline.channel import STOP, Receiver, Sender
from hpcshard.pipeline.graph import Edge, Graph
from hpcshard.pipeline.p2p import Links

_STEP_KIND = -1


class Bus:
    """Construction opens the graph's links, and so is collective."""

    def __init__(self, graph: Graph, links: Links, seconds: float | None) -> None:
        self._graph, self._links = graph, links
        self._senders: dict[Edge, Sender] = {}
        self._receivers: dict[Edge, Receiver] = {}
        self._actors: Mapping[str, Actor] = {}
        self.stopped = False
        """Whether this rank knows that the step has failed. All that it sends then says so."""
        links.open(map(graph.ranks_of, graph.edges), seconds)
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

    def begin(self, actors: Mapping[str, Actor], kinds: Sequence[int]) -> None:
        self._actors, self.stopped = actors, False
        for end in self._ends:
            end.begin([_STEP_KIND] if self._graph.task[end.edge.source].per_step else kinds)

    def send(self, edge: Edge, item: Any) -> None:
        if sender := self._senders.get(edge):
            sender.send(item)
        else:
            self._actors[edge.target].mailbox[edge].append(item)

    def return_credit(self, edge: Edge) -> None:
        if receiver := self._receivers.get(edge):
            receiver.return_credit(stopped=self.stopped)
        else:
            self._actors[edge.source].credits[edge] += 1

    def poll(self) -> bool:
        """Deliver one thing that has arrived, items before credits. False if nothing has."""
        for edge, receiver in self._receivers.items():
            mailbox = self._actors[edge.target].mailbox[edge]
            if receiver.deliver(mailbox):
                if mailbox and mailbox[-1] is STOP:
                    self.stopped = True
                return True
        for edge, sender in self._senders.items():
            if (has_stopped := sender.take_credit()) is not None:
                self._actors[edge.source].credits[edge] += 1
                self.stopped |= has_stopped
                return True
        return False

    def unsettled(self) -> Edge | None:
        """Once this rank has fired its last: an edge on which a message is still under way."""
        return next((end.edge for end in self._ends if not end.has_sent_all()), None)
