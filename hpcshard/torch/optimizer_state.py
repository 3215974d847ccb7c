"""`opt.state` of a sharded optimizer: edits take effect, and reads of absent values are refused.

A rank holds only slices of a fused optimizer's moments, and only some of a per-tensor one's.
An edit needs no more than that if every rank makes it, so only the check of that is collective.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from operator import methodcaller
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.layout import Bucket, Segment, owned_segments
from hpcshard.sharding.rules import count_slot
from hpcshard.torch.arrays import as_tensor, on_current_stream
from hpcshard.torch.param_groups import Member

_Edit = Callable[[Tensor], object]
"""Changes a whole tensor in place, each element without regard to the others."""

_RAREST_CHECK = 128  # Steps.
_EDITS = {
    *("zero_", "fill_", "copy_", "add_", "sub_", "mul_", "div_", "clamp_", "clamp_min_"),
    *("clamp_max_", "masked_fill_", "index_fill_", "nan_to_num_", "__setitem__"),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"),
}
_NEED_NO_VALUES = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu"),
    *("is_sparse", "itemsize", "nbytes", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "__len__", "zeros_like", "ones_like", "full_like"),
}


class ShardedState(Tensor):
    """Stands for a tensor of the state, of which this rank has a part or nothing."""

    edit: Callable[[_Edit], None]

    @classmethod
    def like(cls, parameter: Tensor, edit: Callable[[_Edit], None]) -> "ShardedState":
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        nan = torch.full((), torch.nan, dtype=dtype, device=parameter.device)
        made = Tensor._make_subclass(cls, nan.expand(parameter.shape))
        made.edit = edit
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        first, *others = args or [None]
        is_alone = not any(isinstance(leaf, cls) for leaf in tree_leaves((others, kwargs)))
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(first, cls) and is_alone:
                if name in _NEED_NO_VALUES:
                    return func(*args, **kwargs)
                if name in _EDITS:
                    first.edit(lambda whole: func(whole, *others, **kwargs))
                    return first
                is_move = name in ("to", "cpu", "cuda", "float")
                if name in ("data", "detach") or (is_move and func(*args, **kwargs) is first):
                    return first
        raise HpcshardError(
            f"{name} needs values of opt.state that other ranks hold. To read them, call "
            "opt.full_state_dict() on every rank, and opt.load_state_dict to put a changed one "
            "back. Clearing, assigning, and in-place edits such as zero_() and mul_() work as is"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded optimizer state of shape {tuple(self.shape)}>"


class OptimizerState:
    """Keeps the `state` of `optimizer`, and of the `members` that it is made of, true."""

    def __init__(
        self,
        optimizer: Optimizer,
        members: Sequence[Member],
        parameters: Mapping[str, nn.Parameter],
        engine: Engine,
    ) -> None:
        self._optimizer, self._engine = weakref.ref(optimizer), engine
        names = {parameter: name for name, parameter in parameters.items()}
        trained = {tensor.name for tensor in engine.layout.tensors if not tensor.frozen}
        self._fused: list[_FusedState] = []
        self._elsewhere: dict[Member, set[Tensor]] = {}
        for member in members:
            held = (p for group in member.optimizer.param_groups for p in group["params"])
            own = {p: names[p] for p in held if names[p] in trained}
            if member.whole is None:
                self._fused.append(_FusedState(member, own, engine))
            elif not member.whole.replicated and not member.whole.shared.wrapped():
                self._elsewhere[member] = {p for p in own if own[p] not in engine.whole.held}
        is_joined = members[0].optimizer is not optimizer
        self._joined = _JoinedState(members) if is_joined else None
        self._show()
        engine.framework_waits.append(self.apply_edits)
        engine.on_discard.append(self._show_counts)
        if self._fused and engine.comms.replicas.size > 1:
            engine.save_checks.append(self._require_same_edits)
            engine.step_checks.append(self._check_seldom)

    def apply_edits(self) -> None:
        """Take over the entries that the script has removed or replaced."""
        if (optimizer := self._optimizer()) is None:
            return
        if self._joined is not None and optimizer.state is not self._joined:
            given, optimizer.state = dict(optimizer.state), self._joined  # type: ignore[assignment]
            self._joined.clear()
            self._joined.update(given)
        for fused in self._fused:
            fused.apply_edits()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """A block in which optimizers run their own steps, and find their own state only."""
        for member, elsewhere in self._elsewhere.items():
            state = member.optimizer.state
            for parameter in elsewhere & state.keys():
                del state[parameter]
            if isinstance(state, _OwnedState):
                state.elsewhere = set()
        try:
            yield
        finally:
            self._show()

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[None]:
        """As `stepping`, and the fused optimizers have no entries."""
        self.apply_edits()
        with self.stepping(), contextlib.ExitStack() as stack:
            for fused in self._fused:
                stack.enter_context(fused.withdrawn())
            yield

    def _check_seldom(self, _: range) -> None:
        step = self._engine.steps_taken
        if step.bit_count() == 1 or step % _RAREST_CHECK == 0:
            self._require_same_edits()

    def _require_same_edits(self) -> None:
        """Collective. Compares their number and the step counts, but not the values."""
        replicas, updates = self._engine.comms.replicas, self._engine.counters.updates
        own = sum(fused.edits for fused in self._fused), xxhash.xxh3_64_intdigest(updates.data)
        rows = replicas.allgather_rows(np.array(own, np.uint64))
        for rank in np.flatnonzero((rows != rows[0]).any(axis=1)):
            raise HpcshardError(
                f"rank {rank} has not made the same edits of opt.state as rank 0, but each holds "
                "only its share. Make every edit on all ranks, and resume from a checkpoint"
            )

    def _show(self) -> None:
        for member, elsewhere in self._elsewhere.items():
            optimizer = member.optimizer
            if elsewhere and type(optimizer.state) in (dict, defaultdict):
                optimizer.state = _OwnedState(dict, optimizer.state)
            if isinstance(optimizer.state, _OwnedState):
                optimizer.state.elsewhere = elsewhere
        if self._joined is not None and (joined := self._optimizer()):
            joined.state = self._joined  # type: ignore[assignment]
        self._show_counts()

    def _show_counts(self) -> None:
        for fused in self._fused if self._optimizer() else ():
            fused.show()


class _FusedState:
    """The entries of a fused optimizer, whose parameters have these `names`."""

    def __init__(self, member: Member, names: Mapping[Tensor, str], engine: Engine) -> None:
        self._member, self._engine, self._parameters = member, engine, list(names)
        self._indices = [engine.layout.index_of[name] for name in names.values()]
        self._shown: dict[Tensor, dict[str, Any]] = {}
        """A copy of the entries, as they were last made."""
        self._identities: list[int] = []
        """Of the objects in the state, when it last held no edit."""
        self._updates: HostArray | None = None
        self._counts = np.zeros(len(names), np.int64)
        self._steps = np.zeros(len(names), np.float32)
        """The memory of each entry's `step`."""
        self._is_withdrawn, self.edits = False, 0

    def show(self) -> None:
        """Bring the entries up to the engine's counts."""
        if self._updates is self._engine.counters.updates or self._is_withdrawn:
            return
        self._updates = self._engine.counters.updates
        before, self._counts = self._counts, self._updates[self._indices]
        self._steps[:] = self._counts
        if changed := np.flatnonzero((before > 0) != (self._counts > 0)).tolist():
            for at in changed:
                self._show_entry(at, exists=bool(self._counts[at]))
            self._identities = self._current_identities()

    def apply_edits(self) -> None:
        if self._is_withdrawn:
            return
        engine, has_same_steps = self._engine, self._steps == self._counts.astype(np.float32)
        if self._identities == self._current_identities() and has_same_steps.all():
            return
        entries = [self._checked_entry(at) for at in range(len(self._parameters))]
        updates = engine.counters.updates.copy()
        for at, (index, entry) in enumerate(zip(self._indices, entries, strict=True)):
            shown = self._shown.get(self._parameters[at], {})
            if not entry and not shown:
                continue
            for slot in self._slots(at):
                if (value := entry.get(slot)) is not shown.get(slot):
                    fill = Tensor.zero_ if value is None else partial(_copy_from, value)
                    self._edit(index, slot, fill)
            if not entry or "step" not in self._expected(at):
                updates[index] = max(updates[index], 1) if entry else 0
            elif entry["step"] != np.float32(updates[index]).item():
                updates[index] = int(entry["step"])
            self._show_entry(at, exists=bool(entry))
        engine.restore(replace(engine.counters, updates=updates))
        self._updates, self._counts = updates, updates[self._indices]
        self._steps[:], self._identities = self._counts, self._current_identities()

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[None]:
        self._member.optimizer.state.clear()
        self._shown.clear()
        self._identities = []
        self._counts, self._updates = np.zeros_like(self._counts), None
        self._is_withdrawn = True
        try:
            yield
        finally:
            self._is_withdrawn = False

    def _current_identities(self) -> list[int]:
        state = self._member.optimizer.state
        entries = map(methodcaller("values"), filter(None, state.values()))
        return [*map(id, state), *map(id, chain.from_iterable(entries))]

    def _slots(self, at: int) -> tuple[str, ...]:
        return self._moments[self._engine.layout.tensors[self._indices[at]].rule]

    def _expected(self, at: int) -> list[str]:
        rule = self._engine.layout.tensors[self._indices[at]].rule
        return [*count_slot(rule, 0), *self._slots(at)]

    def _checked_entry(self, at: int) -> dict[str, Any]:
        """What the script has there, without keys of its own."""
        parameter, expected = self._parameters[at], self._expected(at)
        found = self._member.optimizer.state.get(parameter) or {}
        entry = {key: found[key] for key in expected if found.get(key) is not None}
        shown = self._shown.get(parameter, {})

        def fits(key: str, value: Any) -> bool:
            if isinstance(value, ShardedState):
                return value is shown.get(key)
            if key == "step":
                return np.shape(value) == () and bool(value >= 0)
            return isinstance(value, Tensor) and value.shape == parameter.shape

        if entry and not all(key in entry and fits(key, entry[key]) for key in expected):
            name = self._engine.layout.tensors[self._indices[at]].name
            raise HpcshardError(
                f"opt.state of {name!r} must be empty, or have all of {expected}, with its own "
                f"moments or new tensors of shape {tuple(parameter.shape)}. To move state between "
                "parameters, edit opt.full_state_dict() and pass it to opt.load_state_dict"
            )
        return entry

    def _show_entry(self, at: int, *, exists: bool) -> None:
        parameter, state = self._parameters[at], self._member.optimizer.state
        shown = self._shown.pop(parameter, {})
        if not exists or not self._slots(at):
            for key in shown if parameter in state else ():
                state[parameter].pop(key, None)
            if not state.get(parameter):
                state.pop(parameter, None)
            return
        for key in self._expected(at):
            if key not in shown and key == "step":
                shown[key] = torch.from_numpy(self._steps[at, ...])
            elif key not in shown:
                edit = partial(self._edit, self._indices[at], key)
                shown[key] = ShardedState.like(parameter, edit)
        self._shown[parameter] = shown
        state.setdefault(parameter, {}).update(shown)

    def _edit(self, index: int, slot: str, edit: _Edit) -> None:
        """Run it on a tensor that has this rank's slices, and zeros elsewhere."""
        engine, parameter = self._engine, self._parameters[self._indices.index(index)]
        with on_current_stream(engine.device), torch.no_grad():
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            whole = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            pairs = [
                (
                    as_tensor(engine.owned(bucket, slot))[part.offset :][: part.length],
                    whole.view(-1)[part.start :][: part.length],
                )
                for bucket, part in self._places[index]
            ]
            for own, piece in pairs:
                piece.copy_(own)
            edit(whole)
            for own, piece in pairs:
                own.copy_(piece)
        self.edits += 1

    @cached_property
    def _moments(self) -> dict[str, tuple[str, ...]]:
        return self._engine.settings.moments

    @cached_property
    def _places(self) -> dict[int, list[tuple[Bucket, Segment]]]:
        places = defaultdict(list)
        for bucket in self._engine.layout.updated_buckets:
            for part in owned_segments(bucket, self._engine.slice_index):
                places[part.tensor].append((bucket, part))
        return places


def _copy_from(source: Tensor, whole: Tensor) -> None:
    whole.copy_(source)


class _OwnedState(defaultdict[Any, Any]):
    """The state of a per-tensor optimizer. It lists only the entries that this rank owns."""

    elsewhere: set[Tensor] = set()  # noqa: RUF012 (It is replaced, and never changed.)

    def __missing__(self, key: Any) -> Any:
        return _AbsentEntry(key) if key in self.elsewhere else super().__missing__(key)

    def __delitem__(self, key: Any) -> None:
        if key in self or key not in self.elsewhere:
            super().__delitem__(key)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key, *(default or ([_AbsentEntry(key)] * (key in self.elsewhere))))


class _AbsentEntry(dict[str, Any]):
    """One that another rank owns, and edits."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def __missing__(self, key: str) -> ShardedState:
        return ShardedState.like(self._parameter, lambda _: None)


class _JoinedState(MutableMapping[Any, Any]):
    """The state of several optimizers, as that of one."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._owners = {
            parameter: member
            for member in members
            for group in member.optimizer.param_groups
            for parameter in group["params"]
        }

    def __getitem__(self, key: Any) -> Any:
        return self._owners[key].optimizer.state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owners[key].optimizer.state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._owners[key].optimizer.state[key]

    def __contains__(self, key: object) -> bool:
        return key in self._owners and key in self._owners[key].optimizer.state

    def __iter__(self) -> Iterator[Any]:
        return iter(
            [key for m in self._members for key in m.optimizer.state if key in self._owners]
        )

    def __len__(self) -> int:
        return len(list(iter(self)))
