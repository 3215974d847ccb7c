"""Moves optimizer state between the engine's shards and the form that plain PyTorch has it in."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import DTYPES, HostArray, full_precision, wide
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import owned_segments
from hpcshard.sharding.rules import WHOLE, count_slot
from hpcshard.sharding.state import MASTER, WEIGHT
from hpcshard.torch.arrays import as_array, as_tensor
from hpcshard.torch.param_groups import Member
from hpcshard.torch.plain_state import StateCodec
from hpcshard.torch.whole import standing_in

MASTERS = "masters"
"""A key beside `state` and `param_groups`, which torch passes over."""


class StateDicts:
    """The state of `members`, which train `parameters` on `engine`."""

    def __init__(
        self, members: Sequence[Member], parameters: Mapping[str, nn.Parameter], engine: Engine
    ) -> None:
        self._members, self._parameters, self._engine = members, parameters, engine
        names = {id(parameter): name for name, parameter in parameters.items()}
        trained = {tensor.name for tensor in engine.layout.tensors if not tensor.frozen}
        self._names = {
            member: [
                name
                for group in member.optimizer.param_groups
                for parameter in group["params"]
                if (name := names[id(parameter)]) in trained
            ]
            for member in members
        }
        """Each one's trained parameters."""

    def take_over(self) -> None:
        """At sharding: leave each rank its share of the state that there is. Collective."""
        engine = self._engine
        with engine.comms.world.failing_together():
            states = self._checked_states()
        if any(states.values()):
            self._write_slices(states, {})
        updates = engine.counters.updates.tolist()
        engine.comms.world.require_same(
            "the optimizer's state", {"the list of step counts": updates}
        )
        for member, names in self._names.items():
            if member.whole:
                member.whole.start(names, engine.whole.held, engine.comms.replicas)
        self._drop_others_state()

    def load(self, state_dicts: Sequence[Mapping[str, Any]]) -> None:
        """One for each member. An error changes nothing."""
        self._engine.wait_for_weights()
        before = [(m.optimizer, dict(vars(m.optimizer))) for m in self._members]
        masters = {name: t for given in state_dicts for name, t in given.get(MASTERS, {}).items()}
        # Torch casts state to its parameter's dtype.
        halves = (p for p in self._parameters.values() if p.element_size() == 2)
        grads = {parameter: parameter.grad for parameter in halves}
        try:
            with standing_in(
                {p: p.new_zeros((), dtype=torch.float32).expand(p.shape) for p in grads}
            ):
                for member, given in zip(self._members, state_dicts, strict=True):
                    _load(member, given)
            states = self._checked_states()
            self._check_masters(masters)
        except BaseException:
            for optimizer, attributes in before:
                vars(optimizer).update(attributes)
            raise
        finally:
            for parameter, grad in grads.items():
                parameter.grad = grad
        self._write_slices(states, masters)
        self._drop_others_state()
        for name in self._engine.whole.held:  # Torch does not copy tensors that need no cast.
            whole = self._engine.whole.optimizer_of[name]
            whole.restore(name, whole.dump(name))

    def gather(self) -> list[dict[str, Any]]:
        """One for each member, on the CPU of every rank. Collective."""
        engine = self._engine
        engine.wait_for_weights()
        slots, codec = self._gather_slices(), StateCodec(torch.device("cpu"), self._parameters)
        masters = {n: found.pop(MASTER) for n, found in slots.items() if MASTER in found}
        for tensor, count in zip(engine.layout.tensors, engine.counters.updates, strict=True):
            if tensor.rule == WHOLE.name:
                owner, replicas = engine.whole.owners[tensor.name], engine.comms.replicas
                with replicas.failing_together():
                    optimizer = engine.whole.optimizer_of[tensor.name]
                    state = optimizer.dump(tensor.name) if replicas.rank == owner else None
                slots[tensor.name] = codec.revived(replicas.broadcast(state, owner))
            elif not tensor.frozen:
                counted = codec.revived(count_slot(tensor.rule, count))
                slots[tensor.name] = counted | slots[tensor.name] if count else {}
        state_dicts = []
        for member, names in self._names.items():
            states = {self._parameters[name]: slots[name] for name in names if slots[name]}
            with _holding(member.optimizer, states):
                state_dict = _own_class(member).state_dict(member.optimizer)
            own = {name: masters[name] for name in names if name in masters}
            state_dicts.append(state_dict | ({MASTERS: own} if own else {}))
        return state_dicts

    def _checked_states(self) -> dict[str, dict[str, Any]]:
        """What the members now have for each trained parameter."""
        states: dict[str, dict[str, Any]] = {}
        layout, moments = self._engine.layout, self._engine.settings.moments
        for member, names in self._names.items():
            group_of = {id(p): g for g in member.optimizer.param_groups for p in g["params"]}
            for name in names:
                found = member.optimizer.state.get(self._parameters[name], {})
                states[name] = entry = {k: v for k, v in found.items() if v is not None}
                if member.whole:
                    member.whole.dump(name)
                    member.whole.require_fit(name, group_of[id(self._parameters[name])])
                    continue
                tensor = layout.tensors[layout.index_of[name]]
                shapes = {k: tuple(np.shape(v)) for k, v in entry.items() if k != "step"}
                if entry and shapes != (
                    expected := dict.fromkeys(moments[tensor.rule], tensor.shape)
                ):
                    raise HpcshardError(
                        f"the optimizer's state of {name!r} is {shapes}, but must be {expected}. "
                        "It belongs to another model or optimizer"
                    )
        return states

    def _check_masters(self, masters: Mapping[str, Tensor]) -> None:
        shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        if misfits := [
            name for name, master in masters.items() if shapes.get(name) != master.shape
        ]:
            raise HpcshardError(f"the masters of {listed(misfits, 3)} belong to another model")

    def _write_slices(
        self, states: Mapping[str, Mapping[str, Any]], masters: Mapping[str, Tensor]
    ) -> None:
        """Replace this rank's slices of the moments, and the counts. Masters stay unless given."""
        engine, tensors = self._engine, self._engine.layout.tensors
        for bucket in engine.layout.updated_buckets:
            for slot in engine.slots(bucket).keys() - {WEIGHT}:
                values = np.zeros(bucket.slice_length, DTYPES[wide(bucket.dtype)])
                if slot == MASTER:
                    engine.read(bucket, slot, values)
                for part in owned_segments(bucket, engine.slice_index):
                    name = tensors[part.tensor].name
                    whole = masters.get(name) if slot == MASTER else states[name].get(slot)
                    if whole is not None:
                        piece = whole.reshape(-1).narrow(0, part.start, part.length)
                        values[part.offset : part.offset + part.length] = as_array(piece.cpu())
                engine.write(bucket, slot, values)

        def count(tensor: Any) -> int:
            """Only Adam needs the number. The others ask whether there was an update before."""
            state = states.get(tensor.name, {})
            return (
                bool(state) if tensor.rule == WHOLE.name or not state else int(state.get("step", 1))
            )

        engine.restore(
            replace(engine.counters, updates=np.array(list(map(count, tensors)), np.int64))
        )

    def _drop_others_state(self) -> None:
        for member, names in self._names.items():
            if member.whole is None:
                member.optimizer.state.clear()
                continue
            for name in set(names) - self._engine.whole.held.keys():
                member.whole.forget(name)

    def _gather_slices(self) -> dict[str, dict[str, Tensor]]:
        """Each trained parameter's moments and master."""
        engine, tensors = self._engine, self._engine.layout.tensors
        replicas = engine.comms.replicas
        order = np.argsort(replicas.allgather(engine.slice_index))
        found: dict[str, dict[str, HostArray]] = {t.name: {} for t in tensors if not t.frozen}
        for bucket in engine.layout.updated_buckets:
            for slot in list(engine.slots(bucket))[1:]:
                own = engine.read(bucket, slot)
                if slot == MASTER:
                    own = full_precision(engine.read(bucket, WEIGHT), own)
                values = replicas.allgather_rows(own)[order].reshape(-1)
                for part in bucket.segments:
                    tensor = tensors[part.tensor]
                    if not part.start:
                        found[tensor.name][slot] = np.empty(tensor.shape, values.dtype)
                    target = found[tensor.name][slot].reshape(-1)[part.start :]
                    target[: part.length] = values[part.offset : part.offset + part.length]
        return {n: {slot: as_tensor(a) for slot, a in slots.items()} for n, slots in found.items()}


def _own_class(member: Member) -> type[Optimizer]:
    """Whose methods read and write its state. A fused one may no longer be of its own class."""
    return member.kind if member.whole else Optimizer


def _load(member: Member, given: Mapping[str, Any]) -> None:
    optimizer, state_dict = member.optimizer, {k: v for k, v in given.items() if k != MASTERS}
    own = optimizer.param_groups
    for group in state_dict.get("param_groups", ()):
        needed = {key for key, value in optimizer.defaults.items() if type(value) in (float, tuple)}
        if (needed & own[0].keys()) - group.keys() or ("betas" in group) != ("betas" in own[0]):
            raise HpcshardError("this state_dict belongs to another kind of optimizer")
    _own_class(member).load_state_dict(optimizer, state_dict)
    for group, old in zip(optimizer.param_groups, own, strict=True):
        # Other versions and libraries lack some of the switches.
        group.update(
            {key: old[key] for key in (optimizer.defaults.keys() & old.keys()) - group.keys()}
        )
    member.rules()


@contextlib.contextmanager
def _holding(optimizer: Optimizer, states: Mapping[Any, Any]) -> Iterator[None]:
    own = dict(optimizer.state)
    optimizer.state.update(states)
    try:
        yield
    finally:
        optimizer.state.clear()
        optimizer.state.update(own)
