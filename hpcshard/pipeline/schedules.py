"""The cut of a model into chunks, and the schedules that run them, as graphs. Pure.

Chunk c lies on stage c % stages. Only an interleaved schedule has more chunks than stages. Each
stage's order is fixed, so its replicas reduce in one order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from hpcshard.core.checks import listed, non_negative, whole_number
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.graph import Edge, Graph, Task, simulate

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")

FORWARD, BACKWARD, WEIGHTS, REPORT = "forward", "backward", "weights", "report"
LIVE = "live"
"""Labels the edges that have an item for as long as a chunk keeps anything of a microbatch."""

_EVALUATION_CREDITS = 3


def task_name(kind: str, chunk: int) -> str:
    return f"{kind} {chunk}"


def training_graph(schedule: str, stages: int, chunks: int, microbatches: int) -> Graph:
    """`chunks` counts those of all stages.

    Costs are those of a matrix product: the forward pass, the input gradient and the weight
    gradient take one unit each.
    """
    split = schedule == "zero-bubble"
    tasks, edges = _forward_chain(stages, chunks, microbatches, BACKWARD, microbatches)
    for chunk in range(chunks):
        forward, backward, weights = (task_name(k, chunk) for k in (FORWARD, BACKWARD, WEIGHTS))
        stage, reduction = chunk % stages, f"the reduction of chunk {chunk}"
        edges.append(Edge(forward, backward, "saved", microbatches))
        edges.append(Edge(forward, weights if split else backward, LIVE, microbatches))
        if chunk:
            edges.append(Edge(backward, task_name(BACKWARD, chunk - 1), "gradient", microbatches))
        if split:
            tasks += [Task(backward, stage), Task(weights, stage, collective=reduction)]
            edges.append(Edge(backward, weights, "deferred", microbatches))
        else:
            tasks.append(Task(backward, stage, cost=2.0, collective=reduction))
    orders = {
        stage: tuple(_order(schedule, stage, stages, chunks // stages, microbatches))
        for stage in range(stages)
    }
    orders[stages - 1] += (REPORT,)
    return _with_fitted_credits(Graph(tuple(tasks), tuple(edges), microbatches, orders))


def evaluation_graph(stages: int, chunks: int, microbatches: int) -> Graph:
    """It has no collectives and so needs no order. Later chunks go first, which frees memory."""
    tasks, edges = _forward_chain(stages, chunks, microbatches, FORWARD, _EVALUATION_CREDITS)
    return Graph(tuple(reversed(tasks)), tuple(edges), microbatches)


def _forward_chain(
    stages: int, chunks: int, microbatches: int, loss_from: str, credits: int
) -> tuple[list[Task], list[Edge]]:
    names = [task_name(FORWARD, chunk) for chunk in range(chunks)]
    tasks = [Task(name, chunk % stages) for chunk, name in enumerate(names)]
    tasks.append(Task(REPORT, stages - 1, per_step=True, cost=0.0))
    edges = [Edge(names[c - 1], names[c], "activation", credits) for c in range(1, chunks)]
    edges.append(Edge(task_name(loss_from, chunks - 1), REPORT, "loss", microbatches))
    return tasks, edges


def _order(schedule: str, stage: int, stages: int, depth: int, microbatches: int) -> Iterator[str]:
    """Some forward passes, then one forward and one backward in turn, then the rest.

    With `depth` chunks on a stage, they take turns at groups of `stages` microbatches. A short last
    group keeps its gaps: leaving firings out of an order that ends cannot make it deadlock.
    """
    slots = -(-microbatches // stages) * stages * depth
    later = stages - 1 - stage
    ahead = later if depth == 1 else 2 * later + (depth - 1) * stages
    ahead = slots if schedule == "gpipe" else ahead

    def firing(kind: str, slot: int) -> Iterator[str]:
        group, within = divmod(slot, stages * depth)
        turn, member = divmod(within, stages)
        if slot >= 0 and group * stages + member < microbatches:
            level = turn if kind == FORWARD else depth - 1 - turn
            yield task_name(kind, level * stages + stage)

    for slot in range(slots + ahead + stage):
        yield from firing(FORWARD, slot)
        yield from firing(BACKWARD, slot - ahead)
        if schedule == "zero-bubble":
            # Late stages have memory to spare. They put weight gradients off, to fill the bubble.
            yield from firing(WEIGHTS, slot - ahead - stage)


def _with_fitted_credits(graph: Graph) -> Graph:
    """Give each edge the credits that it uses at full speed, and a link one more for its delay."""
    edges = []
    for edge, peak in simulate(graph).peaks.items():
        source, target = graph.ranks_of(edge)
        edges.append(replace(edge, capacity=min(peak + (source != target), graph.microbatches)))
    return replace(graph, edges=tuple(edges))


def partition(
    names: Sequence[str],
    stages: int,
    depth: int,
    costs: Iterable[float] | None,
    cuts: Iterable[int | str] | None,
) -> list[range]:
    """The layers of each chunk. A stage has `depth` of them."""
    count = stages * depth
    parts = f"{stages} stages" + (f" of {depth} chunks each" if depth > 1 else "")
    if count > len(names):
        raise HpcshardError(
            f"{parts} need at least {count} layers, but there are {len(names)}: {listed(names)}. "
            "Use a shorter pipeline, or cut the model into more layers"
        )
    if cuts is None:
        starts = _balanced(_checked_costs(names, costs), count)
    elif costs is not None:
        raise HpcshardError("give costs or cuts, not both: cuts leave nothing to balance")
    else:
        starts = [_position(names, cut) for cut in _as_list("cuts", cuts)]
        if len(starts) != count - 1:
            raise HpcshardError(f"{parts} need {count - 1} cuts, but cuts has {len(starts)}")
    chunks = [range(*ends) for ends in pairwise([0, *starts, len(names)])]
    if not all(chunks):
        raise HpcshardError(
            f"cuts must rise, and lie between 1 and {len(names) - 1}, but are at {starts}. "
            "Each is the first layer of a part, from the second part on"
        )
    return chunks


def _as_list(option: str, values: Iterable[Any]) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | dict):
        raise HpcshardError(f"{option} must be a list, not {values!r}")
    return list(values)


def _checked_costs(names: Sequence[str], costs: Iterable[float] | None) -> list[float]:
    costs = [1.0] * len(names) if costs is None else _as_list("costs", costs)
    if len(costs) != len(names):
        raise HpcshardError(f"costs has {len(costs)} numbers, but there are {len(names)} layers")
    return [non_negative(f"the cost of layer {n!r}", c) for n, c in zip(names, costs, strict=True)]


def _position(names: Sequence[str], cut: int | str) -> int:
    if not isinstance(cut, str):
        return whole_number("each of cuts, unless it is a layer's name,", cut)
    if cut not in names:
        raise HpcshardError(f"cuts: {cut!r} is not a layer. The layers are {listed(names)}")
    return names.index(cut)


def _balanced(costs: Sequence[float], count: int) -> list[int]:
    """The costliest part sets the pace, so it comes first. Among equals, the most even cut wins."""
    totals = np.cumsum([0.0, *costs]) / (max(costs) or 1.0)
    limit, _ = _best_cut(totals, count, np.maximum)
    _, starts = _best_cut(
        totals, count, lambda score, part: np.where(part <= limit, score + part * part, np.inf)
    )
    return starts


def _best_cut(
    totals: HostArray, count: int, extend: Callable[[HostArray, HostArray], HostArray]
) -> tuple[float, list[int]]:
    """The lowest score, and its cuts. `extend` adds a part of some cost to a score."""
    parts = np.arange(count)
    scores = np.full((count + 1, totals.size), np.inf)
    scores[0, 0] = 0.0
    last_start = np.zeros(scores.shape, int)
    for end in range(1, totals.size):
        options = extend(scores[:-1, :end], totals[end] - totals[:end])
        last_start[1:, end] = options.argmin(axis=1)
        scores[1:, end] = options[parts, last_start[1:, end]]
    starts = [totals.size - 1]
    for part in range(count, 1, -1):
        starts.append(int(last_start[part, starts[-1]]))
    return float(scores[-1, -1]), starts[:0:-1]
