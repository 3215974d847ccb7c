"""Makes every use of a torch parameter wait for its allgather, which `overlap=True` leaves running.

After a step each trained parameter has a subclass of Parameter, until its first use. So any torch
function waits for it, wherever it is called. Code that is handed the memory without a torch
function, as a C++ extension or TorchScript is, is covered by a hook before each module's forward.
Outside the weight's module, such code finds NaN wherever the new values have yet to arrive.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.overlap import WaitingViews

_PROPERTIES = (
    *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta"),
    *("is_sparse", "layout", "ndim", "requires_grad", "shape"),
)
_METHODS = ("dim", "element_size", "is_floating_point", "numel", "requires_grad_", "size")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in _METHODS),
}
_MOST_FAILED_STEPS = 5
_REMEDY = "Pass weight.contiguous() to the code that reads its memory, or do without overlap"
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class WeightGuard:
    """Guards `parameters`, whose keys are those of `views`. With `model`, its modules wait too."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        views: WaitingViews,
        model: nn.Module | None = None,
    ) -> None:
        self._gather = views.gather
        self._names = {id(p): views.names[key] for key, p in parameters.items()}
        self.views: dict[str, Array] = {
            key: self._gather.flat.params[views.names[key]] for key in parameters
        }
        """The memory for the parameters to adopt. Nothing else may keep it."""
        self._trained = [p for p in parameters.values() if self._gather.moves(self._names[id(p)])]
        self._class = _pending_class(self._call)
        # Read now, since torch.func.functional_call swaps them while a module runs.
        modules = () if model is None else model.modules()
        self._modules = {id(m): (m, list(m.parameters(recurse=False))) for m in modules}
        self._pending: set[int] = set()
        self._missed: set[int] = set()
        """Those that a backward pass was the first to wait for."""
        self._follows_gather, self._failed_steps = False, 0.0
        self._hook = _uncompiled(partial(_call_weakly, weakref.WeakMethod(self._before_forward)))
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)
        self._gather.guards.append(self._after_step)
        _instances.add(self)

    def release(self, parameters: Iterable[Tensor]) -> None:
        """Wait for them, and make them plain parameters again."""
        for parameter in parameters:
            if type(parameter) is self._class:
                self._gather.wait_for(self._names[id(parameter)])
                parameter.__class__ = nn.Parameter
                self._pending.discard(id(parameter))
                if torch._C._current_graph_task_id() >= 0:
                    self._missed.add(id(parameter))
        if not self._pending:
            _remove(self._handles)

    def release_all(self) -> None:
        self.release(self._trained)

    def failure(self, parameter: nn.Parameter) -> HpcshardError | None:
        """Call it for each gradient. One of a weight that nothing waited for cannot be trusted."""
        if id(parameter) not in self._pending and id(parameter) not in self._missed:
            return None
        return HpcshardError(
            f"{self._names[id(parameter)]!r} has a gradient, but neither its module nor any torch "
            "function has read it since the step, so with overlap=True it may have been read "
            f"half-gathered. {_REMEDY}. This step's gradients are discarded"
        )

    def check_step(self, *, skipped: bool) -> None:
        """Raise if no step that began during a gather has had finite gradients, of several."""
        if self._follows_gather:
            self._failed_steps = self._failed_steps + 1 if skipped else -math.inf
        self._follows_gather = not skipped
        if self._failed_steps >= _MOST_FAILED_STEPS:
            raise HpcshardError(
                "with overlap=True, every step that began while weights were being gathered had "
                "gradients that are not finite. TorchScript, torch.func or an extension probably "
                f"reads a weight before its module is called. {_REMEDY}"
            )

    def _after_step(self) -> None:
        self._missed.clear()
        # A pipeline's layer waits for all its weights before any of its code runs.
        if self._modules and _has_compiled():
            self._finish(self._trained, "code from torch.compile cannot wait by itself")
            return
        if not hasattr(torch._C, "_storage_Use_Count"):  # As in torch 2.6 for the CPU.
            self._finish(self._trained, "this build of PyTorch cannot count a weight's views")
            return
        with torch._C.DisableTorchFunctionSubclass():
            unguarded = {id(p): p for p in self._trained if not self._can_guard(p)}
        self._finish(unguarded.values(), "a tensor views it, or it is no plain Parameter")
        for parameter in self._trained:
            if id(parameter) not in unguarded:
                parameter.__class__ = self._class
                self._pending.add(id(parameter))
        if _release_before_compiling not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(_release_before_compiling)
        # A hook on each module would end up in the model's copies and pickles.
        if self._modules and self._pending and not self._handles:
            self._handles.append(register_module_forward_pre_hook(self._hook))

    def _can_guard(self, parameter: nn.Parameter) -> bool:
        # One use is the parameter's, and one is the storage object's.
        uses = torch._C._storage_Use_Count(parameter.untyped_storage()._cdata)
        return uses <= 2 and type(parameter) in (nn.Parameter, self._class)

    def _finish(self, parameters: Iterable[nn.Parameter], reason: str) -> None:
        parameters = list(parameters)
        self._gather.wait_in_step([self._names[id(p)] for p in parameters], reason)
        self.release(parameters)

    def _call(
        self, _: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        pending = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is self._class]
        self.release(pending or self._trained)  # It may lie in a container that is not searched.
        return func(*args, **kwargs or {})

    def _before_forward(self, module: nn.Module, _: object) -> None:
        is_script = isinstance(module, torch.jit.ScriptModule)
        if id(module) not in self._modules:
            if is_script:  # It may be a scripted or traced copy, which shares the weights.
                self.release_all()
            return
        # TorchScript calls no hooks, and inference has fused paths that a subclass would turn off.
        if is_script or not torch.is_grad_enabled():
            self.release(module.parameters())
        self.release(self._modules[id(module)][1])


_instances: weakref.WeakSet[WeightGuard] = weakref.WeakSet()


def _release_before_compiling(*_: object) -> None:
    for guard in list(_instances):
        guard.release_all()


def _call_weakly(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    if bound := method():
        bound(*arguments)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def _pending_class(call: Callable[..., Any]) -> type[nn.Parameter]:
    """A subclass whose torch functions all go to `call`."""

    class Parameter(nn.Parameter):
        __torch_function__ = classmethod(_uncompiled(call))

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return nn.Parameter(*args, **kwargs)  # For deepcopy, which asks for the type first.

    return Parameter


def _has_compiled() -> bool:
    """Whether torch.compile has run in this process. Meeting a subclass would change its graphs."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and (dynamo.counters["frames"] or dynamo.counters["stats"]["unique_graphs"]))
