"""Torch modules and losses as the parts of a Pipeline."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from hpcshard.core.dtypes import Array
from hpcshard.core.errors import HpcshardError
from hpcshard.pipeline.p2p import as_tuple
from hpcshard.pipeline.stage import Activation, Context, Factory, Loss, device_of, is_model_input
from hpcshard.torch.arrays import as_array, as_array_on_same_stream, as_tensor, device_named, moved
from hpcshard.torch.data import built_seeded, torch_seeded
from hpcshard.torch.malloc import GradientHeap, return_free_memory, tunes_malloc
from hpcshard.torch.validation import checked_module

_NO_CONTEXT = contextlib.nullcontext()


def layer(build: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> Factory:
    """A pipeline layer whose module is `build(*args, **kwargs)`, made only on its own stage.

    Initial weights and dropout are seeded by the pipeline. The backward pass is not split.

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
        return _ModuleLayer(built_seeded(lambda: build(*args, **kwargs), rng))

    return factory


def loss(function: Callable[[Any, Any], Tensor]) -> Loss:
    """A pipeline loss whose gradient comes from autograd.

    Args:
        function: `(output, target)` -> the microbatch's mean loss, as a tensor of one element.
    """
    if not callable(function):
        raise HpcshardError(f"loss needs a function of (output, target), not {function!r}")

    def with_gradient(output: Activation, target: Any, scale: float) -> tuple[Array, Activation]:
        leaves = _leaves([as_tensor(array) for array in as_tuple(output)], differentiable=True)
        device = leaves[0].device
        with _on_pipeline_stream(device), torch.enable_grad():
            outputs = _shaped_like(output, [_private(leaf) for leaf in leaves])
            value = function(outputs, _moved(target, device))
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise HpcshardError("the loss must be a tensor of one element, the mean")
            found = _gradients([(value, torch.full_like(value, scale))], leaves)
            gradients = [_as_gradient(gradient) for gradient in found]
            mean = as_array_on_same_stream(value.detach().double().reshape(()))
            return mean, _shaped_like(output, gradients)

    return with_gradient


class _ModuleLayer:
    """Implements Layer. A tuple of activations becomes the module's positional arguments."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._state = module, checked_module(module)
        self._device: torch.device | None = None
        self._has_run = False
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
        return {name: as_array(buffer) for name, buffer in self._state.buffers().items()}

    def forward(self, x: Activation, context: Context) -> tuple[Activation, Any]:
        if not self._has_run:
            self._has_run = True
            if self._device is None:  # It has no weights.
                self._place(device_named(device_of(context)))
            return_free_memory()
        assert self._device is not None
        if self._state.guard:
            self._state.guard.release_all()
        with _on_pipeline_stream(self._device):
            given = [as_tensor(array) for array in as_tuple(x)]
            inputs = [moved(tensor, self._device) for tensor in given]
            leaves = _leaves(inputs, differentiable=context.needs_backward)
            self._state.check()
            is_plain = context.training and context.needs_backward and torch.is_grad_enabled()
            with torch_seeded(context.rng), _NO_CONTEXT if is_plain else self._in_mode(context):
                y = self._module(*map(_private, leaves))
            outputs = as_tuple(y)
            if not outputs or not all(isinstance(output, Tensor) for output in outputs):
                raise HpcshardError(
                    f"{type(self._module).__name__} must return a tensor or a flat tuple of "
                    f"tensors, but returned a {type(y).__name__}. Wrap it in a module that does"
                )
            arrays = [as_array_on_same_stream(output.contiguous().detach()) for output in outputs]
        if is_model_input(context, x):
            leaves = [leaf.detach() for leaf in leaves]
        origins = [tensor.device for tensor in given]
        return _shaped_like(y, arrays), (isinstance(x, tuple), origins, leaves, outputs)

    def backward(self, saved: Any, dy: Activation) -> tuple[Activation, dict[str, Array]]:
        is_tuple, origins, leaves, outputs = saved
        parameters = self._state.parameters
        incoming = () if dy is None else zip(outputs, as_tuple(dy), strict=True)
        with _on_pipeline_stream(leaves[0].device):
            pairs = [
                (y, _private(moved(as_tensor(g), y.device))) for y, g in incoming if g is not None
            ]
            found = _gradients(pairs, [*leaves, *parameters.values()])
            for place, origin in enumerate(origins):  # A NumPy layer needs a NumPy gradient.
                if (gradient := found[place]) is not None:
                    found[place] = moved(gradient, origin)
            for parameter, gradient in zip(parameters.values(), found[len(leaves) :], strict=True):
                if gradient is not None:
                    self._heap.before_send(parameter, gradient)
            gradients = [_as_gradient(gradient) for gradient in found]
        dx, of_weights = gradients[: len(leaves)], gradients[len(leaves) :]
        named = zip(parameters, of_weights, strict=True)
        return tuple(dx) if is_tuple else dx[0], {n: g for n, g in named if g is not None}

    def _place(self, device: torch.device) -> None:
        """Move the module. Before its weights are views, since cuDNN's RNNs then copy theirs."""
        self._device = device
        with _on_pipeline_stream(device):
            self._module.to(device)

    @contextlib.contextmanager
    def _in_mode(self, context: Context) -> Iterator[None]:
        """Training leaves each submodule in the mode that it was built in."""
        modes = [] if context.training else [(m, m.training) for m in self._module.modules()]
        buffers = {} if context.needs_backward else self._state.buffers()
        kept = {name: buffer.clone() for name, buffer in buffers.items()}
        try:
            if modes:
                self._module.eval()
            with torch.set_grad_enabled(context.needs_backward):
                yield
        finally:
            for module, training in modes:
                module.training = training
            for name, values in kept.items():
                self._state.set_buffer(name, values)


def _on_pipeline_stream(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Run torch on the stream that the pipeline queues its work on, which is CuPy's current one."""
    if device.type == "cpu":
        return _NO_CONTEXT
    import cupy

    handle = cupy.cuda.get_current_stream(device.index).ptr
    external = torch.cuda.ExternalStream(handle, device) if handle else None  # type: ignore[no-untyped-call]
    return torch.cuda.stream(external or torch.cuda.default_stream(device))


def _gradients(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """For each input, its gradient or None. `pairs` has outputs and theirs."""
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    wanted = tuple(tensor for tensor in inputs if tensor.requires_grad)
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
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _as_gradient(gradient: Tensor | None) -> Array | None:
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        raise HpcshardError("a gradient is sparse, which is not supported. Use sparse=False")
    return as_array_on_same_stream(gradient.contiguous())


def _leaves(tensors: Sequence[Tensor], *, differentiable: bool) -> list[Tensor]:
    return [t.requires_grad_(differentiable and t.is_floating_point()) for t in tensors]


def _private(tensor: Tensor) -> Tensor:
    """A copy that may be changed in place, laid out alike whether or not it crossed a stage."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _moved(target: Any, device: torch.device) -> Any:
    if isinstance(target, tuple):
        return tuple(_moved(item, device) for item in target)
    if isinstance(target, Tensor):
        return moved(target, device)
    return moved(as_tensor(target), device) if hasattr(target, "flags") else target


def _shaped_like(model: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(model, tuple) else items[0]
