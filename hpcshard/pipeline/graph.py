"""Task graphs, the rule by which a task fires, and a simulator of both. Pure."""

import graphlib
import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hpcshard.core.checks import listed, whole_number
from hpcshard.core.errors import HpcshardError

_WAITS_SHOWN = 8


@dataclass(frozen=True)
class Task:
    name: str
    rank: int
    per_step: bool = False
    """Whether it fires once a step, or else once a microbatch."""
    cost: float = 1.0
    """The time that one firing takes in a simulation."""
    collective: str | None = None
    """Tasks that name the same collective fire together, and block their ranks until they can."""


@dataclass(frozen=True, eq=False)
class Edge:
    """Carries one item for each firing of its source.

    A per-step target takes a step's items as one list. Every firing of a per-microbatch target
    reads the one item of a per-step source.
    """

    source: str
    target: str
    label: str
    """The item's name among the source's outputs and the target's inputs."""
    capacity: int = 1
    """The source's credits. It spends one as it starts, and gets it back once the target ends."""

    def __str__(self) -> str:
        return f"the {self.label} edge from {self.source!r} to {self.target!r}"


@dataclass(frozen=True)
class Graph:
    tasks: tuple[Task, ...]
    edges: tuple[Edge, ...]
    microbatches: int
    orders: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """A rank's firings in sequence. Without one, it fires the first of its tasks that is ready."""

    def __post_init__(self) -> None:
        whole_number("the number of microbatches", self.microbatches)
        if twice := [name for name, n in Counter(t.name for t in self.tasks).items() if n > 1]:
            raise HpcshardError(f"task names must differ, but {listed(twice)} came twice")
        self._check_edges()
        self._check_orders()

    @cached_property
    def task(self) -> dict[str, Task]:
        return {task.name: task for task in self.tasks}

    def firings(self, name: str) -> int:
        return 1 if self.task[name].per_step else self.microbatches

    def ranks_of(self, edge: Edge) -> tuple[int, int]:
        return self.task[edge.source].rank, self.task[edge.target].rank

    def _check_edges(self) -> None:
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        inputs = Counter((edge.target, edge.label) for edge in self.edges)
        for edge in self.edges:
            if edge.source not in self.task or edge.target not in self.task:
                raise HpcshardError(f"{edge} names no task. The tasks are {listed(self.task)}")
            if inputs[edge.target, edge.label] > 1:
                raise HpcshardError(f"{edge} shares its label with another input. Rename one")
            whole_number(f"the capacity of {edge}", edge.capacity)
            sorter.add(edge.target, edge.source)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise HpcshardError(f"the edges {cycle} form a cycle. Remove one of them") from None

    def _check_orders(self) -> None:
        due: dict[int, Counter[str]] = {rank: Counter() for rank in self.orders}
        for task in self.tasks:
            if task.rank in due:
                due[task.rank][task.name] = self.firings(task.name)
            elif task.collective:
                raise HpcshardError(
                    f"task {task.name!r} is collective, so rank {task.rank} needs an order. "
                    "Otherwise the timing of messages would decide the order of collectives"
                )
        for rank, order in self.orders.items():
            found = Counter(order)
            for name in found | due[rank]:
                if found[name] != due[rank][name]:
                    raise HpcshardError(
                        f"the order of rank {rank} lists {name!r} {found[name]} times, "
                        f"but it fires {due[rank][name]} times there"
                    )


def replicated(graph: Graph, replicas: int) -> Graph:
    """Copies of a graph on ranks of their own, joined only by their collectives."""
    width = 1 + max(task.rank for task in graph.tasks)
    tasks: list[Task] = []
    edges: list[Edge] = []
    orders = {}
    for replica in range(replicas):
        name = {old: f"{old} of replica {replica}" if replica else old for old in graph.task}
        first = replica * width
        tasks += [replace(t, name=name[t.name], rank=first + t.rank) for t in graph.tasks]
        edges += [replace(e, source=name[e.source], target=name[e.target]) for e in graph.edges]
        for rank, order in graph.orders.items():
            orders[first + rank] = tuple(name[old] for old in order)
    return Graph(tuple(tasks), tuple(edges), graph.microbatches, orders)


class Actor:
    """A task's mailbox and credits during one step. The simulator and the executor share it."""

    def __init__(self, task: Task, firings: int) -> None:
        self.task, self.firings = task, firings
        self.fired = 0
        self.mailbox: dict[Edge, deque[Any]] = {}
        self.credits: dict[Edge, int] = {}
        self.items_due: dict[Edge, int] = {}
        """For each input, the items that a step brings."""
        self.from_step: set[Edge] = set()
        """The inputs whose source fires once a step."""

    def waits_on(self) -> Edge | None:
        """An input that is not ready, or an output without credit."""
        for edge, items in self.mailbox.items():
            if not items or (self.task.per_step and len(items) < self.items_due[edge]):
                return edge
        for edge, credits in self.credits.items():
            if not credits:
                return edge
        return None

    def start(self) -> dict[str, Any]:
        """Spend the credits for one firing. Returns its inputs by label."""
        for edge in self.credits:
            self.credits[edge] -= 1
        return {
            edge.label: list(items)
            if self.task.per_step and edge not in self.from_step
            else items[0]
            for edge, items in self.mailbox.items()
        }

    def finish(self) -> list[Edge]:
        """Consume the firing's inputs. Returns an edge for each credit that is due upstream."""
        self.fired += 1
        consumed = []
        for edge, items in self.mailbox.items():
            if self.fired == self.firings:
                consumed += [edge] * len(items)
                items.clear()
            elif edge not in self.from_step:
                consumed.append(edge)
                items.popleft()
        return consumed

    @property
    def firing(self) -> str:
        """Its current or next firing, in words."""
        which = "" if self.task.per_step else f" at microbatch {self.fired}"
        return f"task {self.task.name!r}{which}"

    @property
    def waiting(self) -> str:
        """What it waits for, in words."""
        edge, who = self.waits_on(), self.firing
        if edge is None:
            return f"{who} waits for the other ranks of {self.task.collective}"
        if edge in self.mailbox:
            return f"{who} waits for input on {edge}"
        return f"{who} waits for credit on {edge}, whose capacity is {edge.capacity}"


class RunQueue:
    """One rank's actors that have yet to fire. If `ordered`, it has an entry for each firing."""

    def __init__(self, actors: Iterable[Actor], *, ordered: bool) -> None:
        self.pending, self._ordered = deque(actors), ordered

    def candidates(self) -> Iterable[Actor]:
        """The actors that may fire next."""
        return (self.pending[0],) if self._ordered and self.pending else self.pending

    def ready(self) -> Actor | None:
        for actor in self.candidates():
            if actor.waits_on() is None:
                return actor
        return None

    def advance(self, finished: Actor) -> None:
        if self._ordered or finished.fired == finished.firings:
            self.pending.remove(finished)


def make_actors(graph: Graph, rank: int | None = None) -> dict[str, Actor]:
    """Fresh actors for one step, by name: those of one rank, or of all."""
    tasks = [task for task in graph.tasks if rank in (None, task.rank)]
    actors = {task.name: Actor(task, graph.firings(task.name)) for task in tasks}
    for edge in graph.edges:
        if source := actors.get(edge.source):
            source.credits[edge] = edge.capacity
        if target := actors.get(edge.target):
            target.mailbox[edge] = deque()
            target.items_due[edge] = graph.firings(edge.source)
            if graph.task[edge.source].per_step:
                target.from_step.add(edge)
    return actors


def run_queue(graph: Graph, actors: Mapping[str, Actor], rank: int) -> RunQueue:
    if rank in graph.orders:
        return RunQueue(map(actors.__getitem__, graph.orders[rank]), ordered=True)
    return RunQueue((actor for actor in actors.values() if actor.task.rank == rank), ordered=False)


@dataclass(frozen=True)
class Simulation:
    time: float
    bubble: float
    """The busiest rank's idle time, over its compute time."""
    peaks: dict[Edge, int]
    """The most credits that each edge had spent at once."""
    peak_items: dict[tuple[int, str], int]
    """By source rank and label: the most items that were alive at once."""


def simulate(graph: Graph) -> Simulation:
    """Run a graph on a clock, with no data and no time for messages. Raises if it deadlocks.

    One run is a proof for every timing. A task that is ready stays ready until it fires, since no
    other takes its items or credits, and collectives have their fixed place in each rank's order.
    So all runs of a graph end in the same state: finished, or stuck at the same firings.
    """
    run = _Simulator(graph)
    while run.advance():
        pass
    stuck = [actor for queue in run.queues.values() for actor in queue.candidates()]
    if stuck:
        # A task without credit is the likelier cause. The others wait for its output.
        stuck.sort(key=lambda actor: actor.waits_on() in actor.mailbox)
        waits = "; ".join(f"on rank {a.task.rank}, {a.waiting}" for a in stuck[:_WAITS_SHOWN])
        raise HpcshardError(f"the graph deadlocks: {waits}. Raise a capacity, or change an order")
    busy: dict[int, float] = dict.fromkeys(run.queues, 0.0)
    for task in graph.tasks:
        busy[task.rank] += task.cost * graph.firings(task.name)
    compute = max(busy.values(), default=0.0)
    bubble = run.now / compute - 1 if compute else 0.0
    return Simulation(run.now, bubble, run.peaks, dict(run.peak_items))


class _Simulator:
    def __init__(self, graph: Graph) -> None:
        self._actors = actors = make_actors(graph)
        ranks = dict.fromkeys(task.rank for task in graph.tasks)
        self.queues = {rank: run_queue(graph, actors, rank) for rank in ranks}
        self.now = 0.0
        self.peaks = dict.fromkeys(graph.edges, 0)
        self.peak_items: Counter[tuple[int, str]] = Counter()
        self._items: Counter[tuple[int, str]] = Counter()
        self._members = Counter(task.collective for task in graph.tasks)
        self._gathering: dict[str, list[Actor]] = {}
        self._engaged: dict[int, Actor] = {}
        """By rank: the actor that is firing, or blocked in a collective."""
        self._ends: list[tuple[float, int]] = []
        self._woken = set(self.queues)

    def advance(self) -> bool:
        """Start what can start, and move on to the next end. False if nothing is running."""
        for rank in self._woken:
            if rank not in self._engaged and (actor := self.queues[rank].ready()):
                self._engage(actor)
        self._woken.clear()
        if not self._ends:
            return False
        self.now = self._ends[0][0]
        while self._ends and self._ends[0][0] == self.now:
            self._finish(heapq.heappop(self._ends)[1])
        return True

    def _engage(self, actor: Actor) -> None:
        self._engaged[actor.task.rank] = actor
        if (collective := actor.task.collective) is None:
            self._start(actor)
            return
        self._gathering.setdefault(collective, []).append(actor)
        if len(self._gathering[collective]) == self._members[collective]:
            for member in self._gathering.pop(collective):
                self._start(member)

    def _start(self, actor: Actor) -> None:
        actor.start()
        for edge, credits in actor.credits.items():
            self.peaks[edge] = max(self.peaks[edge], edge.capacity - credits)
            key = actor.task.rank, edge.label
            self._items[key] += 1
            self.peak_items[key] = max(self.peak_items[key], self._items[key])
        heapq.heappush(self._ends, (self.now + actor.task.cost, actor.task.rank))

    def _finish(self, rank: int) -> None:
        actor = self._engaged.pop(rank)
        self._woken.add(rank)
        for edge in actor.credits:
            target = self._actors[edge.target]
            target.mailbox[edge].append(None)
            self._woken.add(target.task.rank)
        for edge in actor.finish():
            source = self._actors[edge.source]
            source.credits[edge] += 1
            self._items[source.task.rank, edge.label] -= 1
            self._woken.add(source.task.rank)
        self.queues[rank].advance(actor)
