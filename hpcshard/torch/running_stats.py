"""BatchNorm's and InstanceNorm's running statistics, over all microbatches in their order.

Every microbatch starts from the statistics that the step began with, so its effect is the same on
any rank. That effect is `new = kept * old + added`. At the step, the first replica applies the
effects one after the other.
"""

import contextlib
import math
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from hpcshard.core.dtypes import HostArray
from hpcshard.sharding.engine import Engine
from hpcshard.torch.arrays import as_array, as_tensor

_KEYS = ("running_mean", "running_var", "num_batches_tracked")


class _Snapshot(NamedTuple):
    values: Tensor
    """Each layer's mean and variance, end to end."""
    counts: Tensor
    """Each layer's `num_batches_tracked`."""


class _Passes(NamedTuple):
    """Some forward passes of one microbatch."""

    number: int
    before: _Snapshot
    after: _Snapshot
    momenta: list[float | None]
    calls: Counter[int] | None
    """By id, since not every layer counts its batches. None if no pass has run."""


class _Effect(NamedTuple):
    """What passes do to any statistics. All arrays but `added` have an entry for each layer."""

    number: int
    start: int
    """A hash of the statistics that they started from."""
    kept: HostArray
    """NaN for a cumulative average, whose `added` is the sum of the batches' statistics."""
    added: HostArray
    batches: HostArray
    edited_count: HostArray
    """The new `num_batches_tracked` where the statistics were edited, and elsewhere -1."""


Effects = dict[int, list[_Effect]]
"""By the serial number of a RunningStats."""


class RunningStats:
    """Those of one model. With `watch`, it finds out by itself where a microbatch begins."""

    def __init__(self, model: nn.Module, engine: Engine, *, watch: bool) -> None:
        self._comms, self._serial = engine.comms, next(engine.comms.serials)
        self._norms = norms = norms_of(model)
        self._sizes = [len(norm.running_mean) for norm in norms]
        self._device = norms[0].running_mean.device
        self._weight = norms[0]._parameters.get("weight")
        self._passes: defaultdict[int, list[_Passes]] = defaultdict(list)
        """By the id of the engine whose step they belong to."""
        self._watches, self._has_warned, self._opened_in_eval = watch, False, False
        self._last: tuple[int, int] | None = None
        """The engine and number of the latest microbatch."""
        self.begin()
        ids = set(map(id, norms))
        for earlier in list(_instances):
            if not ids.isdisjoint(map(id, earlier._norms)):
                _instances.remove(earlier)
        _instances.add(self)
        holders = (m for m in model.modules() if not ids.isdisjoint(map(id, m.modules())))
        self._watched = list(holders) if watch else [m for m in norms if _has_own_forward(m)]
        if self._watched:
            _watch(self, self._watched)

    def begin(self) -> None:
        """Take the statistics as they are now for those that microbatches start from."""
        self._base, self._calls = self._snapshot(), Counter[int]()
        self._seed, self._has_run = torch.initial_seed(), False
        self._versions = self._current_versions() if self._watches else []

    def end(self, engine: Engine, number: int) -> None:
        """Keep the effect of the passes since `begin` for the step, and undo it."""
        is_unseen = self._watches and not self._has_run and self._last is None
        if is_unseen and (self._calls or self._may_be_edited()):
            self._warn_of_lost_passes()
            self.begin()
        self._has_run = True
        self._end(id(engine), number)

    @contextlib.contextmanager
    def microbatch(self, engine: Engine, number: int) -> Iterator[None]:
        """A block whose passes belong to that microbatch."""
        self.begin()
        try:
            yield
        finally:
            self.end(engine, number)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A block whose passes count for nothing. The caller restores the buffers."""
        before = vars(self) | {"_calls": self._calls.copy()}
        before["_passes"] = defaultdict(list, {key: p[:] for key, p in self._passes.items()})
        try:
            yield
        finally:
            vars(self).update(before)

    def _end(self, engine_id: int, number: int) -> None:
        momenta = [norm.momentum for norm in self._norms]
        calls = self._calls if self._has_run else None
        self._passes[engine_id].append(
            _Passes(number, self._base, self._snapshot(), momenta, calls)
        )
        self._write(self._base)
        self._last, self._calls = (engine_id, number), Counter()
        self._seed, self._has_run = torch.initial_seed(), False

    def _before_forward(self, module: nn.Module) -> None:
        """A pass opens a microbatch if it is the first with autograd, or in a `seeded` block."""
        is_next = torch.initial_seed() != self._seed
        is_first = not self._has_run and (torch.is_grad_enabled() or self._last is not None)
        if self._opened_in_eval and module.training and self._last is None:
            is_first = self._has_run or is_first  # That was a validation, and edits may follow it.
        if self._watches and (is_next or is_first) and self._is_plain_pass():
            self._opened_in_eval = not module.training
            if self._last is None:
                self.begin()
            elif self._has_run:  # Passes have followed the latest backward pass.
                self._end(*self._last)
            self._seed, self._has_run = torch.initial_seed(), True
        if module.training and isinstance(module, _NormBase):
            self._calls[id(module)] += 1

    def _warn_of_lost_passes(self) -> None:
        if self._comms.replicas.size > 1 and not self._has_warned:
            self._has_warned = True
            self._comms.replicas.warn(
                "of some forward passes, only rank 0's reach the running statistics, which then "
                "depend on the rank count. Those are passes ahead of a step's first backward pass "
                "that have none of their own, or a compiled function's first after an edit of the "
                "statistics. Make the former in eval() mode, or compile the model itself"
            )

    def _may_be_edited(self) -> bool:
        """Where compiled code hid the microbatch's start: whether more than passes has changed."""
        now = self._snapshot()
        batches = _on_host(now.counts - self._base.counts)
        of_means, of_variances, of_counts = np.subtract(self._current_versions(), self._versions).T
        changed = self._changed(_on_host(self._base.values.double()), _on_host(now.values.double()))
        is_sound = (of_counts == batches) & (of_means == of_variances)
        is_sound &= (of_means == 0) | (of_means == batches)  # It depends on the backend.
        return not (is_sound & ((batches > 0) | ~changed)).all()

    def _current_versions(self) -> list[list[int]]:
        """How often each buffer has been changed in place."""
        found = ([norm._buffers.get(key) for key in _KEYS] for norm in self._norms)
        return [[0 if b is None or b.is_inference() else b._version for b in row] for row in found]

    def _changed(self, before: HostArray, after: HostArray) -> HostArray:
        """For each layer."""
        differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
        return np.logical_or.reduceat(differs, 2 * np.cumsum([0, *self._sizes[:-1]]))

    def _is_plain_pass(self) -> bool:
        """False in a recomputation, and with other weights, as in `functional_call`."""
        weight = self._norms[0]._parameters.get("weight")
        is_own = weight is None or weight is self._weight
        return is_own and torch._C._current_graph_task_id() < 0

    def _take_effects(self, engine: Engine) -> list[_Effect]:
        if self._last and self._last[0] == id(engine):
            self._end(*self._last)
        found = (self._effect(passes) for passes in self._passes.pop(id(engine), ()))
        return [effect for effect in found if effect]

    def _effect(self, passes: _Passes) -> _Effect | None:
        before, after = (_on_host(s.values.double()) for s in (passes.before, passes.after))
        old, new = (_on_host(snapshot.counts) for snapshot in (passes.before, passes.after))
        changed, batches = self._changed(before, after), new - old
        calls = batches.copy()
        for at, norm in enumerate(self._norms):
            has_moved = changed[at] and norm.training and passes.momenta[at] is not None
            is_uncounted = not batches[at] and (has_moved or _is_instance_norm(norm))
            if is_uncounted and passes.calls is not None:
                # Compiled code and F.batch_norm hide the calls, and then one is likeliest.
                calls[at] = max(passes.calls[id(norm)], changed[at])
        if not changed.any() and not calls.any():
            return None
        is_edit = (calls < 0) | (changed & (calls == 0))
        kept = np.array(list(map(_kept, self._norms, passes.momenta, np.maximum(calls, 0))))
        kept[is_edit] = 0.0
        is_sum = np.isnan(kept)
        weights = self._spread(np.where(is_sum, old, kept))
        with np.errstate(invalid="ignore"):
            added = self._spread(np.where(is_sum, new, 1)) * after
            added -= np.where(weights == 0, 0, weights * before)
        dtype = np.float64 if passes.after.values.dtype == torch.float64 else np.float32
        added = np.where(self._spread(changed | (calls > 0)), added, 0).astype(dtype)
        start = xxhash.xxh3_64_intdigest(before.data)
        return _Effect(passes.number, start, kept, added, batches, np.where(is_edit, new, -1))

    def _folded(self, effects: list[_Effect]) -> tuple[HostArray, HostArray]:
        start = self._snapshot()
        values, counts = _on_host(start.values.double()), _on_host(start.counts)
        for effect in sorted(effects, key=lambda effect: effect.number):
            is_sum, total = np.isnan(effect.kept), counts + effect.batches
            weights = self._spread(np.where(is_sum, counts, effect.kept))
            with np.errstate(invalid="ignore"):
                values = np.where(weights == 0, 0, weights * values) + effect.added
            values /= self._spread(np.where(is_sum, total, 1))
            counts = np.where(effect.edited_count < 0, total, effect.edited_count)
        return values, counts

    def _spread(self, by_layer: HostArray) -> HostArray:
        return np.repeat(by_layer, np.multiply(self._sizes, 2))

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The statistics and the counts, with stand-ins for those that the script has removed."""

        def buffer(norm: nn.Module, key: str, shape: tuple[int, ...]) -> Tensor:
            found = norm._buffers.get(key)
            if found is not None and found.shape == shape:
                return found.data  # So that autograd sees no change.
            return torch.zeros(shape, dtype=torch.float32 if shape else torch.int64, device=device)

        device = self._device
        sized = zip(self._norms, self._sizes, strict=True)
        values = [buffer(n, key, (s,)) for n, s in sized for key in _KEYS[:2]]
        return values, [buffer(norm, _KEYS[2], ()) for norm in self._norms]

    def _snapshot(self) -> _Snapshot:
        values, counts = self._tensors()
        return _Snapshot(torch.cat(values), torch.stack(counts))

    def _write(self, snapshot: _Snapshot) -> None:
        values, counts = self._tensors()
        torch._foreach_copy_(values, snapshot.values.split_with_sizes(list(map(len, values))))
        torch._foreach_copy_(counts, snapshot.counts.unbind())

    def _forget(self, engine: Engine) -> None:
        self._passes.pop(id(engine), None)
        if self._last and self._last[0] == id(engine):
            self._last = next(((key, p[-1].number) for key, p in self._passes.items()), None)
        self.begin()


_instances: "weakref.WeakSet[RunningStats]" = weakref.WeakSet()
_by_module: "weakref.WeakValueDictionary[int, RunningStats]" = weakref.WeakValueDictionary()
_hooks: list[RemovableHandle] = []


def norms_of(model: nn.Module) -> list[Any]:
    """Its layers that keep running statistics of their own, on the device of the first."""
    norms = [
        (module, mean)
        for module in model.modules()
        if isinstance(module, _NormBase) and (mean := module.running_mean) is not None
    ]
    uses = Counter(id(mean) for _, mean in norms)
    return [m for m, mean in norms if mean.device == norms[0][1].device and uses[id(mean)] == 1]


def end_microbatch(own: RunningStats | None, engine: Engine, number: int) -> None:
    """Other optimizers' models may have run in it too, as in a GAN."""
    for stats in _on_mesh(engine).values():
        if stats is own or stats._has_run:
            stats.end(engine, number)


def take_effects(engine: Engine) -> Effects:
    """Those of this rank's microbatches in the step."""
    found = {serial: stats._take_effects(engine) for serial, stats in _on_mesh(engine).items()}
    return {serial: effects for serial, effects in found.items() if effects}


def fold(engine: Engine, effects: Effects) -> None:
    """Apply all replicas' effects, on every replica. Collective."""
    replicas, models = engine.comms.replicas, _on_mesh(engine)
    joined: Effects = defaultdict(list)
    for given in replicas.gather(effects):
        for serial in given.keys() & models.keys():
            if joined[serial] and joined[serial][0].start != given[serial][0].start:
                models[serial]._warn_of_lost_passes()
            joined[serial] += given[serial]
    results = replicas.broadcast({s: models[s]._folded(found) for s, found in joined.items()})
    for serial in results.keys() & models.keys():
        stats = models[serial]
        values, counts = map(as_tensor, results[serial])
        stats._write(_Snapshot(values.to(stats._base.values), counts.to(stats._base.counts)))
        stats.begin()


def forget_step(own: list[RunningStats], engine: Engine) -> None:
    for stats in _on_mesh(engine).values():
        if stats in own or (stats._last and stats._last[0] == id(engine)):
            stats._forget(engine)


def _on_mesh(engine: Engine) -> dict[int, RunningStats]:
    return {stats._serial: stats for stats in _instances if stats._comms is engine.comms}


def _kept(norm: nn.Module, momentum: float | None, calls: int) -> float:
    if not calls or (momentum is None and _is_instance_norm(norm)):
        return 1.0
    return math.nan if momentum is None else (1.0 - float(momentum)) ** int(calls)


def _has_own_forward(norm: nn.Module) -> bool:
    return type(norm).forward is not _BatchNorm.forward


def _is_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, _InstanceNorm)


def _on_host(tensor: Tensor) -> HostArray:
    array: HostArray = as_array(tensor.cpu())
    return array


def _watch(stats: RunningStats, modules: list[nn.Module]) -> None:
    """By one global hook, since one on a module would end up in its copies, pickles and scripts."""
    _by_module.update(dict.fromkeys(map(id, modules), stats))
    weakref.finalize(stats, _unhook_if_unused)
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
    if not _hooks:
        _hooks.append(register_module_forward_pre_hook(_before_forward))


def _unhook_if_unused() -> None:
    if _hooks and not list(_by_module.values()):
        _hooks.pop().remove()


def _before_forward(module: nn.Module, _: object) -> None:
    if torch.compiler.is_compiling():
        return
    if type(module).__name__ == "OptimizedModule":
        module = module.get_submodule("_orig_mod")
    if stats := _by_module.get(id(module)):
        stats._before_forward(module)
