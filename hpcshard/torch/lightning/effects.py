"""What a LightningModule's step does besides computing, noted on one rank and done on all.

Every rank does it in the order of the batches. So logged values and metrics are the serial run's.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from hpcshard.core.errors import HpcshardError
from hpcshard.core.values import fingerprint
from hpcshard.torch.adapting import replaced
from hpcshard.training.variables import is_scripts

_LOG = inspect.signature(LightningModule.log)
_BUILT_IN = vars(LightningModule()).keys() - {"training"}
_MOST_COMPARED = 256  # Larger arrays and dicts are taken to be constants, such as a vocabulary.
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Effect(NamedTuple):
    """A call, by the name of the Recorder's method that makes it."""

    method: str
    arguments: tuple[Any, ...]


class Recorder:
    """Holds back the effects of one pass's steps: logs, metrics' updates and appends to lists."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._is_training = module, module.trainer.training
        self._callbacks: list[Any] = module.trainer.callbacks  # type: ignore[attr-defined]
        self._effects: list[Effect] = []
        self._batch: Any = None
        self.totals: dict[str, dict[str, Any]] = {}
        """For each value that is logged by epoch, `log`'s arguments with the total so far."""
        self._logs_totals = False
        self._extended: set[tuple[Any, ...]] = set()
        self._metrics = metrics_of(module)
        self._stand_ins = {name: self._stand_in(name) for name in self._metrics}
        self._note_log = torch.compiler.disable(self._logged)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def recording(self, batch: Any, effects: list[Effect]) -> Iterator[None]:
        """A block whose effects go into `effects`, and do not happen."""
        trainer = self._module.trainer
        before, was_stopping = self._attributes(), trainer.should_stop
        with self._noting_logs(batch, effects) as stack:
            for name, methods in self._stand_ins.items():
                stack.enter_context(replaced(self._metrics[name], **methods))
            yield
        if trainer.should_stop and not was_stopping:
            trainer.should_stop = False
            self._note("stop")
        for path, (value, mark) in self._attributes().items():
            earlier, earlier_mark = before.get(path, (value, 0 if type(value) is list else None))
            if type(value) is list and value is earlier and mark >= earlier_mark:
                if mark > earlier_mark:
                    self._note("extend", path, value[earlier_mark:])
                    del value[earlier_mark:]
            elif value is not earlier or mark != earlier_mark:
                name = ".".join(map(str, path))
                self._refuse(f"changes {name}", "Append to a list, or use a metric")

    @contextlib.contextmanager
    def logging(self, batch: Any) -> Iterator[None]:
        """A hook's block, whose logs count as those of `batch`."""
        effects: list[Effect] = []
        with self._noting_logs(batch, effects):
            yield
        self.replay(effects)

    def module_marks(self) -> dict[tuple[Any, ...], Any]:
        """What shows a change in the module's plain values, other than its lists."""
        found = self._attributes().items()
        return {
            path: repr(value) if isinstance(value, int | float | str) else mark
            for path, (value, mark) in found
            if path[0] == "self" and not isinstance(value, list | deque)
        }

    def list_lengths(self, *, extended: bool) -> dict[str, int]:
        """Of all lists, or of those that this pass's steps have appended to."""
        return {
            ".".join(map(str, path)): mark
            for path, (value, mark) in self._attributes().items()
            if type(value) is list and (path in self._extended or not extended)
        }

    def resume(self, totals: dict[str, dict[str, Any]]) -> None:
        """Go on from an earlier launch's `totals`. Lightning takes them only inside a step."""
        self.totals, self._logs_totals = totals, True

    def replay(self, effects: list[Effect]) -> None:
        if self._logs_totals:
            self._logs_totals = False
            for call in self.totals.values():
                if _reduction_of(call) == "mean":  # Two terms give the same sum and count.
                    self._log(call | {"value": 0.0, "batch_size": call["batch_size"] - 1})
                self._log(call | {"batch_size": 1})
        for method, arguments in effects:
            getattr(self, method)(*arguments)

    def log(self, call: dict[str, Any]) -> None:
        self._log(call)
        if not (self._is_training and call.get("on_epoch")):
            return
        total, reduction = self.totals.get(call["name"]), _reduction_of(call)
        if reduction:
            value = torch.as_tensor(call["value"], device=self._module.device).squeeze()
            value = value if value.dtype == torch.float64 else value.to(_logged_dtype())
            if reduction == "mean":
                value, count = value * call["batch_size"], call["batch_size"]
                call = call | {"batch_size": count + (total["batch_size"] if total else 0)}
            call = call | {"value": _FOLDS[reduction](total["value"], value) if total else value}
        self.totals[call["name"]] = call

    def call_metric(self, name: str, method: str, args: Any, kwargs: Any) -> None:
        with torch.no_grad(), self._module.trainer.precision_plugin.forward_context():
            getattr(self._metrics[name], method)(*args, **kwargs)

    def extend(self, path: tuple[Any, ...], items: list[Any]) -> None:
        self._extended.add(path)
        holder = self._owners()
        for key in path[:-1]:
            holder = holder.setdefault(key, {})
            holder = holder if isinstance(holder, dict) else vars(holder)
        holder.setdefault(path[-1], []).extend(items)

    def stop(self) -> None:
        self._module.trainer.should_stop = True

    def refuse(self, message: str) -> None:
        raise HpcshardError(message)

    @contextlib.contextmanager
    def _noting_logs(self, batch: Any, effects: list[Effect]) -> Iterator[contextlib.ExitStack]:
        self._batch, self._effects = batch, effects
        with contextlib.ExitStack() as stack:
            for owner in (self._module, *self._callbacks):
                stack.enter_context(replaced(owner, log=self._note_log))
            yield stack
        self._batch = None

    def _note(self, method: str, *arguments: Any) -> None:
        copies = apply_to_collection(
            arguments, Tensor, lambda tensor: tensor.detach().clone(), allow_frozen=True
        )
        self._effects.append(Effect(method, copies))

    def _refuse(self, what: str, remedy: str) -> None:
        step = "training_step" if self._is_training else "an evaluation step"
        other = "" if self._is_training else ", or pass split_evaluation=False to the Strategy"
        self._note("refuse", f"{step} {what}, but a rank runs only some batches. {remedy}{other}")

    def _logged(self, *args: Any, **kwargs: Any) -> None:
        call = dict(_LOG.bind(None, *args, **kwargs).arguments)
        del call["self"]
        call.pop("sync_dist_group", None)
        if callable(reduce := call.get("reduce_fx")):
            call["reduce_fx"] = reduce.__name__
        if isinstance(call["value"], Metric):
            call["value"] = self._name_of(call["value"])
        by_epoch = not self._is_training if call.get("on_epoch") is None else call["on_epoch"]
        if by_epoch and _reduction_of(call) == "mean" and call.get("batch_size") is None:
            call["batch_size"] = extract_batch_size(self._batch)
        self._note("log", call)

    def _log(self, call: dict[str, Any]) -> None:
        if isinstance(value := call["value"], dict) and "metric" in value:
            call = call | {"value": self._metrics[value["metric"]]}
        # Lightning keeps an epoch's values by the hook that logs them, and several replay them.
        hook = {"_current_fx_name": "training_step"} if self._is_training else {}
        with replaced(self._module, **hook):
            self._module.log(**call)

    def _name_of(self, metric: Metric) -> dict[str, str]:
        for name, known in self._metrics.items():
            if known is metric:
                return {"metric": name}
        raise HpcshardError(f"make the logged {type(metric).__name__} an attribute of the module")

    def _stand_in(self, name: str) -> dict[str, Callable[..., Any]]:
        """A metric's methods for the length of a step. A copy gives the batch's own value."""
        copy = self._metrics[name].clone()

        def noted(method: str, *args: Any, **kwargs: Any) -> Any:
            if method == "compute":
                self._refuse(f"calls self.{name}.compute()", "Log the metric itself")
                return copy.compute()
            self._note("call_metric", name, method, args, kwargs)
            copy.reset()
            return copy(*args, **kwargs) if method == "forward" else None

        methods = ("forward", "update", "reset", "compute")
        disable: Any = torch.compiler.disable
        return {method: functools.partial(disable(noted), method) for method in methods}

    def _owners(self) -> dict[Any, Any]:
        """The objects whose attributes a step is watched for changing, by their names in errors."""
        data = getattr(self._module.trainer, "datamodule", None)
        callbacks = {f"{type(one).__name__}#{n}": one for n, one in enumerate(self._callbacks)}
        return {"self": self._module, "datamodule": data} | callbacks

    def _attributes(self) -> dict[tuple[Any, ...], tuple[Any, Any]]:
        """Their plain values by their keys, each with what shows a change in place."""
        own = {name: value for name, value in vars(self._module).items() if name not in _BUILT_IN}
        if not self._is_training:
            own |= dict(self._module.named_buffers(recurse=False))
        return dict(_leaves((), self._owners() | {"self": own}, set()))


def _leaves(
    path: tuple[Any, ...], values: Mapping[Any, Any], seen: set[int]
) -> Iterator[tuple[Any, Any]]:
    for key, value in values.items():
        inner = vars(value) if _is_plain(type(value)) else value  # type: ignore[arg-type]
        if isinstance(inner, dict) and len(inner) <= _MOST_COMPARED:
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _leaves((*path, key), inner, seen)
        elif isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) <= _MOST_COMPARED:
            is_objects = isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"
            yield (*path, key), (value, repr(value) if is_objects else fingerprint("", value))
        elif isinstance(value, deque):  # A full one keeps its length.
            yield (*path, key), (value, (len(value), id(value[-1]) if value else None))
        else:
            yield (*path, key), (value, len(value) if isinstance(value, list | dict | set) else -1)


@functools.cache
def _is_plain(kind: type) -> bool:
    """Whether it is a plain class of the script's. Libraries' objects and layers keep caches."""
    has_fields = (
        not issubclass(kind, torch.nn.Module | Tensor | dict | list) and kind.__dictoffset__
    )
    return bool(has_fields) and is_scripts(kind)


def _reduction_of(call: Mapping[str, Any]) -> str | None:
    """How an epoch's values are combined. None for a metric, which does that itself."""
    if isinstance(call["value"], dict):
        return None
    return str(call.get("reduce_fx", "mean")).lower().replace("avg", "mean")


def _logged_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def metrics_of(module: LightningModule) -> dict[str, Any]:
    kinds = Metric | MetricCollection
    return {name: one for name, one in module.named_modules() if isinstance(one, kinds)}
