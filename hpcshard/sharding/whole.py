"""Rules that need whole tensors, such as Muon, the user's own, and most of torch's.

Their gradient sums, masters and weights are sliced like all others. At the step, an all-to-all
brings each tensor's sums to its owner, which keeps its state. A second one takes the new weights
back to the slices, in place of the sums, and from there the usual update stores and gathers them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.routes import Route
from hpcshard.comm.transport import Transport
from hpcshard.core.clock import Clock
from hpcshard.core.dtypes import DTYPES, Array, HostArray, is_half, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import VALUE, encode
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import Layout
from hpcshard.sharding.muon import Muon, muon_cost
from hpcshard.sharding.owners import assign_owners, plan_exchange
from hpcshard.sharding.params import FlatParams
from hpcshard.sharding.reduce_scatter import GradShard
from hpcshard.sharding.rules import (
    WHOLE,
    Delegated,
    Rule,
    WholeOptimizer,
    comparable,
    learning_rate,
    update_rule_of,
)
from hpcshard.sharding.state import Counters


class RuleOptimizer:
    """Implements WholeOptimizer by a TensorRule."""

    replicated = False

    def __init__(self, rule: Any, device: Device) -> None:
        self._rule, self._device = rule, device
        self.name = "muon" if type(rule) is Muon else type(rule).__name__
        self._state: dict[str, dict[str, Any]] = {}

    def cost(self, name: str, shape: tuple[int, ...]) -> float:
        if not isinstance(self._rule, Muon):
            return float(np.prod(shape))
        if len(shape) != 2:
            raise HpcshardError(
                f"Muon is for matrices, but {name!r} has shape {shape}. Give it another rule, as "
                f"in groups={{{name!r}: hpcshard.AdamW()}}"
            )
        return muon_cost(shape, self._rule.ns_steps)

    def step(self, weights: Mapping[str, Array], gradients: Mapping[str, Array], step: int) -> None:
        rule = self._rule
        lr, before = learning_rate(rule, step), comparable(rule)
        for name, gradient in gradients.items():
            weight = weights[name]
            result = rule.update(weight, gradient, self._state.setdefault(name, {}), lr)
            if result is not None and result is not weight:
                raise HpcshardError(
                    f"{self.name}.update must change the weight in place, as with `weight -= ...`, "
                    "and return nothing"
                )
        if comparable(rule) != before:
            raise HpcshardError(
                f"{self.name}.update changed the rule's attributes, which would then depend on the "
                "tensors that a rank owns. Keep all that changes in `state`"
            )

    def dump(self, name: str) -> dict[str, Any]:
        """An array's order of strides is kept, since a product's bits can depend on it."""

        def with_order(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: with_order(item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(map(with_order, value))
            if not self._device.holds(value) or value.flags.c_contiguous:
                return value
            order = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
            return {VALUE: value, "kind": "tensor", "order": order}

        state: dict[str, Any] = with_order(self._state.get(name, {}))
        return state

    def restore(self, name: str, state: dict[str, Any]) -> None:
        self._state[name] = self._on_device(state)

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, dict) and VALUE in value:
            ordered = self._on_device(value[VALUE].transpose(value["order"]))
            return ordered.transpose(np.argsort(value["order"]).tolist())
        if isinstance(value, dict):
            return {key: self._on_device(item) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return (
                type(value)(map(self._on_device, value)) if type(value) in (list, tuple) else value
            )
        array = self._device.empty(value.size, value.dtype).reshape(value.shape)
        self._device.assign(array, value)
        return array


class WholeTensors:
    """A stage's tensors whose rules need them whole. `rule_of` has each tensor's in `rules`."""

    def __init__(
        self,
        layout: Layout,
        rules: Sequence[Rule],
        rule_of: Sequence[int],
        comms: ProcessGroups,
        params: FlatParams,
        shard: GradShard,
        transport: Transport,
        clock: Clock,
    ) -> None:
        self._layout, self._comms, self._params, self._shard = layout, comms, params, shard
        self._device, self._transport, self._clock = params.device, transport, clock
        by_rule: dict[int, WholeOptimizer] = {
            number: rule.optimizer
            if isinstance(rule, Delegated)
            else RuleOptimizer(rule, self._device)
            for number, rule in enumerate(rules)
            if update_rule_of(rule) is WHOLE
        }
        self._optimizers = list(dict.fromkeys(by_rule.values()))
        tensors = {
            index: tensor
            for index, tensor in enumerate(layout.tensors)
            if tensor.rule == WHOLE.name and tensor.stored
        }
        names = {index: tensor.tie or tensor.name for index, tensor in tensors.items()}
        self.optimizer_of = {names[index]: by_rule[rule_of[index]] for index in tensors}
        """By parameter. They dump and restore the state of those in `held`."""
        replicated = {i for i in tensors if self.optimizer_of[names[i]].replicated}
        owners: dict[int, int] = {}
        for some in (sorted(tensors.keys() - replicated), sorted(replicated)):
            sizes = [tensors[i].size for i in some]
            costs = [self.optimizer_of[names[i]].cost(names[i], tensors[i].shape) for i in some]
            owners |= zip(some, assign_owners(sizes, costs, layout.replicas), strict=True)
        me = comms.replicas.rank
        self.owners = {names[index]: owners[index] for index in tensors}
        """The replica that updates each, or of a replicated one, that speaks for all."""
        self.held = {names[i]: i for i in tensors if owners[i] == me or i in replicated}
        """Those that this rank updates, each with its place in the layout."""
        self._exchanges = {
            dtype: plan_exchange(
                layout,
                {index: owner for index, owner in owners.items() if tensors[index].dtype == dtype},
                replicated,
                params.slices,
                me,
            )
            for dtype in sorted({tensor.dtype for tensor in tensors.values()})
        }
        self._buffers = self._allocate(self._device.zeros)
        self._weights = self._views(self._buffers)

    def update(
        self,
        counters: Counters,
        scale: float,
        touched: HostArray,
        load_masters: Callable[[], None],
    ) -> None:
        """Replace the sums by the new weights, at full precision. No weight changes. Collective.

        `load_masters` replaces the sums of half-precision tensors by their masters.
        """
        if not self._optimizers:
            return
        with self._clock.reduce:
            gradients = self._allocate(self._device.empty)  # Fresh, since a rule may keep one.
            self._to_owners(gradients)
            if halves := {d: buffer for d, buffer in self._buffers.items() if is_half(d)}:
                load_masters()
                self._to_owners(halves)
        with self._clock.update, self._comms.world.failing_together():
            self._prepare(gradients, scale)
            self._step(self._views(gradients), counters, touched)
        with self._clock.gather:
            self._to_slices()

    def _prepare(self, gradients: Mapping[str, Array], scale: float) -> None:
        """Turn the sums into means, and copy the weights that are their own masters."""
        for dtype, exchange in self._exchanges.items():
            if exchange.length:
                self._device.ordered_sum(gradients[dtype], [gradients[dtype]], [scale], fresh=True)
            if not is_half(dtype):
                tensors, views = self._layout.tensors, self._params.params
                pieces = [(at, views[tensors[i].name]) for i, at in exchange.offsets.items()]
                self._device.pack(self._buffers[dtype], pieces)

    def _step(self, gradients: Mapping[str, Array], counters: Counters, touched: HostArray) -> None:
        step, updates = counters.step, counters.updates
        for optimizer in self._optimizers:
            names = [name for name in self.held if self.optimizer_of[name] is optimizer]
            live = {name: gradients[name] for name in names if touched[self.held[name]]}
            with _blaming(optimizer):
                optimizer.step({name: self._weights[name] for name in names}, live, step)
            for name in live:
                if not updates[self.held[name]]:  # Now, rather than hours later at the first save.
                    encode(f"the optimizer's state of {name!r}", optimizer.dump(name), lambda _: "")

    def _to_owners(self, buffers: Mapping[str, Array]) -> None:
        for dtype, buffer in buffers.items():
            exchange, sums = self._exchanges[dtype], self._shard.flat[dtype]
            local = [(s.in_buffer, sums[s.in_shard :][: s.length]) for s in exchange.local]
            self._move(exchange.to_owners, sums, buffer, local)

    def _to_slices(self) -> None:
        for dtype, buffer in self._buffers.items():
            exchange, sums = self._exchanges[dtype], self._shard.flat[dtype]
            local = [(s.in_shard, buffer[s.in_buffer :][: s.length]) for s in exchange.local]
            self._move(exchange.to_slices, buffer, sums, local)

    def _move(
        self, route: Route, source: Array, target: Array, local: Sequence[tuple[int, Array]]
    ) -> None:
        self._device.pack(target, local)
        if route.phases:
            self._transport.start(self._comms.replicas, route, source, target).wait()

    def _allocate(self, make: Callable[[int, np.dtype[Any]], Array]) -> dict[str, Array]:
        return {d: make(e.length, DTYPES[wide(d)]) for d, e in self._exchanges.items()}

    def _views(self, buffers: Mapping[str, Array]) -> dict[str, Array]:
        views = {}
        for name, index in self.held.items():
            tensor = self._layout.tensors[index]
            start = self._exchanges[tensor.dtype].offsets[index]
            views[name] = buffers[tensor.dtype][start : start + tensor.size].reshape(tensor.shape)
        return views


@contextlib.contextmanager
def _blaming(optimizer: WholeOptimizer) -> Iterator[None]:
    """Only the owner meets an error in a rule's code, but all ranks must hear of it."""
    try:
        yield
    except HpcshardError:
        raise
    except Exception as error:
        raise HpcshardError(f"the step of {optimizer.name} failed: {error!r}") from error
