"""Torch modules and losses as the parts of a Pipeline."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.utils._pytree import tree_map_only

from hpcshard.core.checks import listed
from hpcshard.core.dtypes import Array, Gradients
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.p2p import as_tuple
from hpcshard.pipeline.stage import (
    Activation,
    AdapterLayer,
    AdapterLoss,
    Context,
    Factory,
    Loss,
    device_of,
    is_model_input,
    microbatch_of,
)
from hpcshard.sharding.engine import Engine
from hpcshard.torch.arrays import as_array, as_array_on_same_stream, as_tensor, device_named, moved
from hpcshard.torch.buffers import buffer_facts
from hpcshard.torch.malloc import GradientHeap, return_free_memory, tunes_malloc
from hpcshard.torch.model_state import ModelState
from hpcshard.torch.running_stats import RunningStats
from hpcshard.torch.seeding import built_seeded, others_kept, torch_seeded
from hpcshard.torch.tensor_parts import is_dense
from hpcshard.torch.validation import checked_module

_NO_CONTEXT = contextlib.nullcontext()


def layer(build: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> Factory:
    """A pipeline layer whose module is `build(*args, **kwargs)`, made only on its own stage.

    The pipeline seeds all that it draws from the generators of torch, NumPy and `random`, such as
    initial weights and dropout. The backward pass is not split.

    Args:
        build: A module's class, or a function that returns a module.
        args: Positional arguments for `build`.
        kwargs: Keyword arguments for `build`.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise HpcshardError(
            f"layer needs a class or function that builds a module, not a {type(build).__name__} "
            "object. For example: layer(nn.Linear, 8, 8), or layer(lambda: nn.Linear(8, 8))"
        )

    def factory(rng: np.random.Generator) -> _ModuleLayer:
        with _OthersKept():
            _seed_others(rng)
            return _ModuleLayer(built_seeded(lambda: build(*args, **kwargs), rng))

    return factory


def loss(
    function: Callable[[Any, Any], Tensor | tuple[Tensor, Any]], *, trained: bool = False
) -> Loss:
    """A pipeline loss whose gradient comes from autograd.

    Args:
        function: `(output, target)` -> the microbatch's mean loss, as a tensor of one element.
            Or `(mean, tokens)`, to weight the microbatch by what the mean is over.
        trained: Whether it is a module whose parameters are trained and saved, as `loss.<name>`.
    """
    if not callable(function):
        raise HpcshardError(f"loss needs a function of (output, target), not {function!r}")
    if trained and not isinstance(function, nn.Module):
        raise HpcshardError("trained=True needs the loss as a module that holds its parameters")
    return _AutogradLoss(function, is_trained=trained)


class _ModuleLayer(AdapterLayer):
    """Implements Layer. A tuple of activations becomes the module's positional arguments."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._state = module, checked_module(module)
        self._device: torch.device | None = None
        self._has_run = False
        self._trained = self._state.parameters
        self._stats: tuple[RunningStats, Engine] | None = None
        tunes_malloc()  # A bad value is refused here, where all ranks fail together.

    @property
    def params(self) -> dict[str, Array]:
        return self._state.arrays()

    @params.setter
    def params(self, views: Mapping[str, Array]) -> None:
        if views:
            self._place(as_tensor(next(iter(views.values()))).device)
        self._state.adopt(views, is_layer=True)
        self._heap = GradientHeap(self._state.parameters.values())

    @property
    def buffers(self) -> dict[str, Array]:
        """For a layer of the user's that holds this one. The pipeline itself calls `attach`."""
        found = self._state.buffers.read().items()
        return {name: as_array(b) for name, b in found if b is not None and is_dense(b)}

    @classmethod
    def in_a_row(cls) -> contextlib.AbstractContextManager[object]:
        return _OthersKept()

    @classmethod
    def attach(cls, layers: Mapping[str, "_ModuleLayer"], engine: Engine) -> None:
        frozen = {tensor.name for tensor in engine.layout.tensors if tensor.frozen}
        idle: list[str] = []
        for name, one in layers.items():
            if one._device is None:  # It has no weights.
                one._place(device_named(engine.device.name))
            facts = buffer_facts(one._state.buffers.read())
            engine.comms.replicas.require_same(f"layer {name!r}", facts)
            own = one._state.parameters
            one._trained = {key: p for key, p in own.items() if f"{name}.{key}" not in frozen}
            idle += [f"{name}.{key}" for key, p in one._trained.items() if not p.requires_grad]
        if idle := [name for name in idle if name not in engine.settings.ties]:
            engine.comms.replicas.warn(
                f"{listed(idle, 3)} require no gradient, but get optimizer state, so that they can "
                "be unfrozen. To save that memory, name them in the Pipeline's frozen="
            )
        modules = {f"{name}.": one._state for name, one in layers.items()}
        on_stream = partial(_on_pipeline_stream, device_named(engine.device.name))
        state = ModelState(modules, engine, on_stream, watch=False)
        for prefix, stats in state.stats.items():
            layers[prefix[:-1]]._stats = stats, engine

    def forward(self, x: Activation, context: Context) -> tuple[Activation, Any]:
        device = self.prepare(context)
        with _on_pipeline_stream(device):
            given = [_as_input(item) for item in as_tuple(x)]
            differentiable = context.needs_backward
            leaves = _leaves(
                [_moved(item, device) for item in given], differentiable=differentiable
            )
            with _seeded(context.rng), self.running(context):
                y = self._module(*map(_private, leaves))
            outputs = as_tuple(y)
            if not outputs or not all(isinstance(output, Tensor) for output in outputs):
                raise HpcshardError(
                    f"{type(self._module).__name__} must return a tensor or a flat tuple of "
                    f"tensors, but returned a {type(y).__name__}. Wrap it in a module that does"
                )
            arrays = [as_array_on_same_stream(output.contiguous().detach()) for output in outputs]
        if is_model_input(context, x):
            leaves = [None] * len(leaves)
        origins = [getattr(item, "device", None) for item in given]
        return _shaped_like(y, arrays), (isinstance(x, tuple), origins, leaves, outputs, context)

    def backward(self, saved: Any, dy: Activation) -> tuple[Activation, dict[str, Array]]:
        is_tuple, origins, leaves, outputs, context = saved
        incoming = () if dy is None else zip(outputs, as_tuple(dy), strict=True)
        assert self._device is not None
        # Activation checkpointing runs forward passes again, and a hook may draw noise.
        with _on_pipeline_stream(self._device), _seeded(context.rng), self.tracking(context):
            pairs = [
                (y, _private(moved(as_tensor(g), y.device))) for y, g in incoming if g is not None
            ]
            found, own = self.gradients(pairs, leaves)
            # A NumPy layer needs a NumPy gradient.
            dx = [
                None if gradient is None else _as_gradient(moved(gradient, origin))
                for gradient, origin in zip(found, origins, strict=True)
            ]
        return tuple(dx) if is_tuple else dx[0], own

    def prepare(self, context: Context) -> torch.device:
        """Get ready for a forward pass, and return the device that it runs on."""
        if not self._has_run:
            self._has_run = True
            if self._device is None:
                self._place(device_named(device_of(context)))
            return_free_memory()
        assert self._device is not None
        if self._state.guard:
            self._state.guard.release_all()
        self._state.check()
        return self._device

    def gradients(
        self, pairs: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Any]
    ) -> tuple[list[Tensor | None], dict[str, Array]]:
        """Those of the leaves, and of the parameters."""
        found, own = _gradients(pairs, [*leaves, *self._trained.values()]), {}
        for (key, parameter), made in zip(self._trained.items(), found[len(leaves) :], strict=True):
            if made is not None and (gradient := _after_hooks(parameter, made)) is not None:
                self._heap.before_send(parameter, gradient)
                own[key] = _as_gradient(gradient)
        return found[: len(leaves)], own

    def running(self, context: Context) -> contextlib.AbstractContextManager[object]:
        """A block for a forward pass. Only one that `needs_backward` leaves a trace."""
        if context.training and context.needs_backward and torch.is_grad_enabled():
            return self.tracking(context)
        return self._in_mode(context)

    def tracking(self, context: Context) -> contextlib.AbstractContextManager[object]:
        """A block whose effect on running statistics belongs to the context's microbatch."""
        if self._stats is None or not context.needs_backward:
            return _NO_CONTEXT
        stats, engine = self._stats
        return stats.microbatch(engine, microbatch_of(context).number)

    def _place(self, device: torch.device) -> None:
        """Move the module. Before its weights are views, since cuDNN's RNNs then copy theirs."""
        self._device = device
        with _on_pipeline_stream(device):
            self._module.to(device)

    @contextlib.contextmanager
    def _in_mode(self, context: Context) -> Iterator[None]:
        """Training leaves each submodule in the mode that it was built in."""
        modes = [] if context.training else [(m, m.training) for m in self._module.modules()]
        state, is_undone = self._state, not context.needs_backward
        buffers = state.buffers.read() if is_undone else {}
        kept = {name: None if b is None else b.detach().clone() for name, b in buffers.items()}
        extra = state.extra_states() if is_undone and context.training else {}
        try:
            if modes:
                self._module.eval()
            with torch.set_grad_enabled(context.needs_backward), self.tracking(context):
                yield
        finally:
            for module, training in modes:
                module.training = training
            for name, values in kept.items():
                state.buffers.set(name, values)
            for name, plain in extra.items():
                state.set_extra_state(name, plain)


class _AutogradLoss(AdapterLoss):
    """Implements Loss. Called as one, by a loss of the user's that holds it, it trains nothing."""

    def __init__(self, function: Callable[[Any, Any], Any], *, is_trained: bool) -> None:
        self._function, self._is_trained = function, is_trained
        self._layer: _ModuleLayer | None = None
        self._warn: Callable[[str], None] | None = None
        """Until the first training microbatch."""

    def __call__(self, output: Activation, target: Any, scale: float) -> tuple[Any, Activation]:
        value, gradient, _ = self._score(output, target, scale, None)
        return value, gradient

    def layer(self, warn: Callable[[str], None]) -> _ModuleLayer | None:
        module, self._warn = self._function, warn
        if self._is_trained and isinstance(module, nn.Module):
            self._layer = _ModuleLayer(module)
        return self._layer

    def score(
        self, output: Activation, target: Any, scale: float, context: Context
    ) -> tuple[Any, Activation, Gradients]:
        with _seeded(context.rng):
            return self._score(output, target, scale, context)

    def _score(
        self, output: Activation, target: Any, scale: float, context: Context | None
    ) -> tuple[Any, Activation, Gradients]:
        leaves = _leaves([_as_input(array) for array in as_tuple(output)], differentiable=True)
        layer = self._layer if context else None
        device = layer.prepare(context) if layer and context else leaves[0].device
        running = layer.running(context) if layer and context else _NO_CONTEXT
        with _on_pipeline_stream(device), running, torch.enable_grad():
            outputs = _shaped_like(output, [_private(leaf).to(device) for leaf in leaves])
            result = self._function(outputs, _moved(target, device))
            is_pair = isinstance(result, tuple) and len(result) == 2
            value, weight = result if is_pair else (result, None)
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise HpcshardError(
                    "the loss must be a tensor of one element, the mean, or a pair (mean, tokens)"
                )
            self._warn_of_untrained(value)
            pairs = [(value, torch.full_like(value, scale))]
            is_training = context is not None and context.training
            found, own = (
                layer.gradients(pairs, leaves)
                if layer and is_training
                else (_gradients(pairs, leaves), {})
            )
            gradients = _shaped_like(output, [_as_gradient(gradient) for gradient in found])
            mean = as_array_on_same_stream(value.detach().double().reshape(()))
        if isinstance(weight, Tensor) and weight.numel() == 1:
            weight = weight.item()
        return (mean, weight) if is_pair else mean, gradients, own

    def _warn_of_untrained(self, value: Tensor) -> None:
        warn, self._warn = self._warn, None
        if warn is None:
            return
        own = set(self._layer._module.parameters() if self._layer else ())
        if not own.issuperset(_parameters_behind(value)):
            warn(
                "the loss function uses parameters that require a gradient, but the pipeline does "
                "not train them. Use loss(module, trained=True) with a module that holds them, or "
                "else freeze them"
            )


def _parameters_behind(value: Tensor) -> Iterator[nn.Parameter]:
    nodes = [value.grad_fn] if value.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield leaf
        following = {found for found, _ in node.next_functions if found} - seen
        nodes += following
        seen |= following


@contextlib.contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    """As `all_seeded`, but torch's seed is the generator's next draw, which digests depend on."""
    with _OthersKept():
        _seed_others(rng)
        with torch_seeded(rng):
            yield


def _seed_others(rng: np.random.Generator) -> None:
    """Seed NumPy and `random` from the generator's state, with no draw."""
    seed = xxhash.xxh3_64_intdigest(repr(rng.bit_generator.state).encode())
    np.random.seed(seed >> 32)
    random.seed(seed)


class _OthersKept:
    """As `others_kept`, unless it lies in another such block.

    Reading their states costs several times as much as seeding them, so a chunk does it only once.
    """

    _depth: ClassVar[int] = 0

    def __enter__(self) -> None:
        self._block = _NO_CONTEXT if _OthersKept._depth else others_kept()
        self._block.__enter__()
        _OthersKept._depth += 1

    def __exit__(self, *_: object) -> None:
        _OthersKept._depth -= 1
        self._block.__exit__(None, None, None)


def _after_hooks(parameter: nn.Parameter, gradient: Tensor) -> Tensor | None:
    """Autograd runs a post-accumulate hook only for a gradient that it leaves in `.grad`."""
    if not (hooks := parameter._post_accumulate_grad_hooks):
        return gradient
    parameter.grad = _private(gradient)
    try:
        with torch.no_grad():
            for hook in list(hooks.values()):
                hook(parameter)
        changed: Tensor | None = parameter.grad
        return changed
    finally:
        parameter.grad = None


def _on_pipeline_stream(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Run torch on the stream that the pipeline queues its work on, which is CuPy's current one."""
    if device.type == "cpu":
        return _NO_CONTEXT
    import cupy

    handle = cupy.cuda.get_current_stream(device.index).ptr
    external = torch.cuda.ExternalStream(handle, device) if handle else None  # type: ignore[no-untyped-call]
    return torch.cuda.stream(external or torch.cuda.default_stream(device))


def _gradients(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Any]
) -> list[Tensor | None]:
    """For each input, its gradient or None. `pairs` has outputs and theirs."""
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    is_wanted = [isinstance(item, Tensor) and item.requires_grad for item in inputs]
    wanted = tuple(itertools.compress(inputs, is_wanted))
    if not pairs or not wanted:
        return [None] * len(inputs)
    outputs, output_gradients = zip(*pairs, strict=True)
    for output, gradient in pairs:
        if gradient.shape != output.shape:
            raise HpcshardError(
                f"an output of shape {tuple(output.shape)} got a gradient of shape "
                f"{tuple(gradient.shape)} from the next layer or the loss"
            )
    # This is torch.autograd.grad without its Python prelude, which a small layer feels.
    found = iter(
        _engine_run_backward(
            outputs, output_gradients, False, False, wanted, True, accumulate_grad=False
        )
    )
    return [next(found) if yes else None for yes in is_wanted]


def _as_gradient(gradient: Tensor | None) -> Array | None:
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        raise HpcshardError("a gradient is sparse, which is not supported. Use sparse=False")
    return as_array_on_same_stream(gradient.contiguous())


def _as_input(item: Any) -> Any:
    """The model's own input and output may be anything."""
    if isinstance(item, Tensor):
        return item.detach()
    return as_tensor(item) if hasattr(item, "flags") else item


def _leaves(items: Sequence[Any], *, differentiable: bool) -> list[Any]:
    for item in items:
        if isinstance(item, Tensor):
            item.requires_grad_(differentiable and item.is_floating_point())
    return list(items)


def _private(item: Any) -> Any:
    """A copy that may be changed in place, laid out alike whether or not it crossed a stage."""
    if not isinstance(item, Tensor):
        return item
    is_strided = item.layout == torch.strided
    return item.clone(memory_format=torch.contiguous_format) if is_strided else item.clone()


def _moved(item: Any, device: torch.device) -> Any:
    """With its tensors on `device`. Arrays become tensors, but not those in lists and dicts."""
    if isinstance(item, tuple):
        return tuple(_moved(inner, device) for inner in item)
    if isinstance(item, Tensor) or hasattr(item, "flags"):
        return moved(item if isinstance(item, Tensor) else as_tensor(item), device)
    return tree_map_only(Tensor, lambda tensor: moved(tensor, device), item)


def _shaped_like(model: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(model, tuple) else items[0]
