"""All of a model's state but its weights: kept alike on the replicas, and carried by checkpoints.

That is its buffers, running statistics and extra state, and what the run froze or pruned.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import prune

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError
from hpcshard.core.undo import unchanged
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.state import MODEL, Stateful
from hpcshard.torch import running_stats
from hpcshard.torch.arrays import as_array, as_tensor
from hpcshard.torch.buffers import BufferBroadcast, Buffers, BufferTable, split
from hpcshard.torch.module_state import ModuleState
from hpcshard.torch.running_stats import RunningStats
from hpcshard.torch.tensor_parts import assembled, is_dense, parts_of
from hpcshard.torch.validation import check_buffers, warn_of_loose_state

Records = list[dict[str, Any]]
"""Each has a `kind`, a `name` and a `value`. See `MODEL`."""


class ModelState:
    """Joins a stage's `modules`, by the prefixes of their names, to its engine. Collective.

    With `watch`, they are called by the script, and not by a pipeline. `on_stream` makes a block
    in which torch and CuPy have the same current stream.
    """

    def __init__(
        self,
        modules: Mapping[str, ModuleState],
        engine: Engine,
        on_stream: Callable[[], AbstractContextManager[object]],
        *,
        watch: bool,
    ) -> None:
        self._modules, self._engine, self._replicas = modules, engine, engine.comms.replicas
        self._device, self._on_stream = torch.device(engine.device.name), on_stream
        self._buffers = _AllBuffers(modules)
        self._parameters = {
            prefix + name: parameter
            for prefix, module in modules.items()
            for name, parameter in module.parameters.items()
        }
        self._flags: dict[str, bool] | None = None
        """Each parameter's `requires_grad`, as the script set it before the run."""
        self._warned: set[str] = set()
        buffers = self._buffers.read()
        self._built = {name: _meta_of(buffer) for name, buffer in buffers.items()}
        self._broadcast = BufferBroadcast({}, engine)
        self._own = buffers
        """The tensors that were the buffers from the start, or that a step has put there."""
        for prefix, module in modules.items():
            warn_of_loose_state(module, prefix, self._replicas.warn)
        self._extra_states()
        if self._replicas.size > 1:
            with on_stream():
                self._share_non_persistent()
                self._share({})
        self.stats = {
            prefix: RunningStats(module.model, engine, watch=watch)
            for prefix, module in modules.items()
            if running_stats.norms_of(module.model)
        }

        engine.stateful[MODEL] = Stateful(self._dump, self._restore)
        engine.buffers.maps.append(self._buffers)  # type: ignore[arg-type]
        engine.on_start.append(self._note_flags)
        engine.after_step.append(self._finish_step)
        engine.on_discard.append(self._forget_step)
        engine.undo.append(partial(self._undone, is_on_stream=watch))
        engine.save_checks.append(self._update_aliases)
        self._aliases: dict[str, str] = {}
        self._update_aliases()

    def _note_flags(self) -> None:
        if self._flags is None:
            self._flags = {name: p.requires_grad for name, p in self._parameters.items()}

    def _forget_step(self) -> None:
        running_stats.forget_step(list(self.stats.values()), self._engine)

    @contextmanager
    def _undone(self, *, is_on_stream: bool) -> Iterator[None]:
        """Non-persistent buffers are left out: they are caches, whose sizes attributes may hold."""
        buffers, extra = self._buffers.read(), self._extra_states()
        with ExitStack() as stack:
            if not is_on_stream:
                stack.enter_context(self._on_stream())
            stack.enter_context(unchanged(buffers))
            for stats in self.stats.values():
                stack.enter_context(stats.undone())
            yield
            for name, now in self._buffers.read().items():
                if now is not buffers.get(name, now) and (place := self._buffers.find(name)):
                    place[0].assign(place[1], buffers[name])
            for name, value in extra.items():
                self._set_extra_state(name, value)

    def _finish_step(self) -> None:
        with self._on_stream():
            effects = running_stats.take_effects(self._engine)
            if self._replicas.size > 1:
                self._share(effects)
            elif effects:
                running_stats.fold(self._engine, effects)
                self._engine.device.synchronize()
            self._forget_step()

    def _share(self, effects: running_stats.Effects) -> None:
        """The first replica has a microbatch in every step, so all others follow it."""
        engine, replicas = self._engine, self._replicas
        is_first, buffers = replicas.rank == 0, self._buffers.read()
        forms, parts = split(buffers) if is_first else ({}, {})
        extra = self._extra_states() if is_first else {}
        has_news = is_first and (forms != self._broadcast.forms or bool(extra))
        replicas.max_in_place(flags := np.array([bool(effects), has_news], np.uint8))
        if flags[0]:
            running_stats.fold(engine, effects)
        if flags[1]:
            forms, extra = replicas.broadcast((forms, extra))
            if forms != self._broadcast.forms:
                self._broadcast = BufferBroadcast(forms, engine)
            for name, value in () if is_first else extra.items():
                self._set_extra_state(name, value)
        if self._broadcast.forms:
            own = {name: b for name, b in buffers.items() if b is self._own.get(name)}
            for name, values in self._broadcast.share(own, parts).items():
                if name in own:
                    self._buffers.write({name: values})
                elif place := self._buffers.find(name):  # The script has assigned it.
                    place[0].replace(place[1], values)
                    is_new = (now := place[0].get(place[1])) is not buffers.get(name)
                    self._own[name] = now if is_new else None
            engine.device.synchronize()  # As the weights are, they are complete for any stream.

    def _share_non_persistent(self) -> None:
        """Only at the start. Later, each rank may fill such a buffer as a cache of its own."""
        buffers = self._buffers.read(persistent=False)
        forms, parts = split(buffers)
        if first := self._replicas.broadcast(forms):
            differs = np.array([forms.get(name) != first[name] for name in first], np.uint8)
            self._replicas.max_in_place(differs)
            alike = {name: first[name] for name, no in zip(first, differs, strict=True) if not no}
            self._buffers.write(BufferBroadcast(alike, self._engine).share(buffers, parts))
            self._engine.device.synchronize()

    def _extra_states(self) -> dict[str, Any]:
        states, unsaved = dict[str, Any](), list[str]()
        for prefix, module in self._modules.items():
            found = module.extra_states()
            states |= {prefix + name: value for name, value in found.items()}
            unsaved += [prefix + name for name in module.with_extra_state if name not in found]
        if unsaved := [name for name in unsaved if name not in self._warned]:
            self._warned.update(unsaved)
            self._replicas.warn(
                f"{listed(unsaved)} will not be synchronized or saved. That takes a "
                "set_extra_state, and state made of tensors, numbers, strings, lists and dicts"
            )
        return states

    def _set_extra_state(self, name: str, value: Any) -> None:
        for prefix, module in self._modules.items():
            if name.startswith(prefix) and name[len(prefix) :] in module.with_extra_state:
                module.set_extra_state(name[len(prefix) :], value)

    def _update_aliases(self) -> None:
        aliases, ties = dict[str, str](), self._engine.settings.ties
        for prefix, module in self._modules.items():
            module.buffers.read()
            shared = module.buffers.aliases.items()
            found = {alias: name for alias, name in shared if is_dense(module.buffers.get(name))}
            found |= module.aliases | {now: n for n, (_, now) in module.reparametrized().items()}
            aliases |= {prefix + a: ties.get(prefix + n, prefix + n) for a, n in found.items()}
        for alias in self._aliases:
            del self._engine.aliases[alias]
        self._engine.aliases.update(aliases)
        self._aliases = aliases

    def _dump(self) -> Records:
        buffers = self._buffers.read()
        check_buffers(buffers)
        flags = self._flags or {}
        tables: dict[str, Mapping[str, Any]] = {
            "reparametrized": self._reparametrized(),
            "buffer": {name: _plain(buffers.get(name)) for name in self._unusual(buffers)},
            "extra_state": self._extra_states(),
            "requires_grad": {
                name: not flag
                for name, flag in flags.items()
                if self._parameters[name].requires_grad != flag
            },
        }
        return [
            {"kind": kind, "name": name, "value": value}
            for kind, table in tables.items()
            for name, value in table.items()
        ]

    def _restore(self, records: Records) -> None:
        """`records` are those of all stages."""

        def table(kind: str) -> dict[str, Any]:
            return {record["name"]: record["value"] for record in records if record["kind"] == kind}

        live, saved = self._buffers.read(), table("buffer")
        self._reparametrize(table("reparametrized"))
        for name in self._unusual(live):
            if name not in saved and self._built.get(name, ()) is None:
                self._buffers.write({name: None})
        self._buffers.write(
            {
                name: assembled(plain["form"], list(map(as_tensor, plain["parts"])), self._device)
                for name, plain in saved.items()
                if self._buffers.find(name)
            }
        )
        for name, value in table("extra_state").items():
            self._set_extra_state(name, value)
        self._note_flags()
        for name, flag in ((self._flags or {}) | table("requires_grad")).items():
            if name in self._parameters:
                self._parameters[name].requires_grad_(flag)

    def _unusual(self, buffers: Buffers) -> list[str]:
        """The buffers that are no arrays, or that are no longer as the script built them."""
        return [
            name
            for name in {**self._built, **buffers}
            if _meta_of(buffer := buffers.get(name)) != self._built.get(name)
            or not (buffer is None or is_dense(buffer))
        ]

    def _reparametrized(self) -> dict[str, str]:
        return {
            prefix + name: how
            for prefix, module in self._modules.items()
            for name, (how, _) in module.reparametrized().items()
        }

    def _reparametrize(self, saved: Mapping[str, str]) -> None:
        """Pruning is only a mask, which is a buffer. Any other reparametrization is code."""
        live = self._reparametrized()
        lacking = {n: how for n, how in saved.items() if n in self._parameters and n not in live}
        if names := [name for name, how in lacking.items() if how != "pruned"]:
            raise HpcshardError(
                f"the run parametrized {listed(names, 3)} after sharding, which a checkpoint "
                "cannot repeat. When resuming, register that again between shard and the load"
            )
        for prefix, module in self._modules.items():
            for name, (owner, key) in module.places.items():
                if prefix + name in lacking:
                    prune.identity(owner, key)  # type: ignore[no-untyped-call]


class _AllBuffers(Mapping[str, Stateful]):
    """The buffers of all modules, by their full names. As a mapping, it has the dense ones."""

    def __init__(self, modules: Mapping[str, ModuleState]) -> None:
        self._tables = {prefix: module.buffers for prefix, module in modules.items()}

    def read(self, *, persistent: bool = True) -> dict[str, Tensor | None]:
        return {
            prefix + name: buffer
            for prefix, table in self._tables.items()
            for name, buffer in table.read(persistent=persistent).items()
        }

    def write(self, buffers: Buffers) -> None:
        for name, values in buffers.items():
            if place := self.find(name):
                place[0].set(place[1], values)

    def find(self, name: str) -> tuple[BufferTable, str] | None:
        for prefix, table in self._tables.items():
            if name.startswith(prefix) and table.has_place_for(name[len(prefix) :]):
                return table, name[len(prefix) :]
        return None

    def __iter__(self) -> Iterator[str]:
        return (name for name, buffer in self.read().items() if is_dense(buffer))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Stateful:
        if (place := self.find(name)) is None:
            raise KeyError(name)
        return Stateful(partial(_dump_buffer, *place), partial(_restore_buffer, *place))


def _dump_buffer(table: BufferTable, name: str) -> HostArray:
    buffer = table.get(name)
    assert buffer is not None
    return _copied(buffer)


def _restore_buffer(table: BufferTable, name: str, array: HostArray) -> None:
    table.set(name, as_tensor(array).to(table.device_for(name), copy=True))


def _copied(tensor: Tensor) -> HostArray:
    """A copy, since a tensor that NumPy has viewed can never be resized, as observers' are."""
    array: HostArray = as_array(tensor.detach().to("cpu", copy=True).resolve_conj().resolve_neg())
    return array


def _plain(buffer: Tensor | None) -> dict[str, Any]:
    form, parts = parts_of(buffer)
    return {"form": form, "parts": list(map(_copied, parts))}


def _meta_of(buffer: Tensor | None) -> tuple[object, ...] | None:
    return None if buffer is None else (buffer.shape, buffer.dtype)
