"""A tensor of any dtype or layout as dense parts that a message or a checkpoint can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpcshard.core.values import dtype_named

Form = dict[str, Any]
"""How the parts fit together, in plain values. `kind` is always there."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ARRAY_DTYPES = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype_named(str(dtype).removeprefix("torch."))
}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)


def is_supported(tensor: Tensor) -> bool:
    has_own_storage = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not has_own_storage or torch.nn.parameter.is_lazy(tensor):
        return False
    is_packed = tensor.is_quantized and tensor.dtype not in _QUANTIZED
    return not (tensor.is_nested or tensor.is_meta or is_packed)


def is_dense(tensor: Tensor | None) -> bool:
    """Whether a NumPy array can hold it as it is."""
    if tensor is None or tensor.layout != torch.strided or tensor.dtype not in _ARRAY_DTYPES:
        return False
    return is_supported(tensor)


def parts_of(tensor: Tensor | None) -> tuple[Form, list[Tensor]]:
    """Of None or a supported tensor. The parts may be views of it."""
    if tensor is None:
        return {"kind": "none"}, []
    form, parts = _parts_of(tensor.detach())
    return form | {"on_cpu": tensor.is_cpu}, parts


def _parts_of(tensor: Tensor) -> tuple[Form, list[Tensor]]:
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        form = {"kind": "per_tensor", "scale": tensor.q_scale(), "zero": tensor.q_zero_point()}
        return form, [tensor.int_repr()]
    if tensor.is_quantized:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        form = {"kind": "per_channel", "axis": tensor.q_per_channel_axis()}
        return form, [tensor.int_repr(), scales, zeros]
    if tensor.is_mkldnn:
        return {"kind": "mkldnn"}, [tensor.to_dense()]
    if tensor.layout == torch.strided and tensor.dtype in _ARRAY_DTYPES:
        return {"kind": "dense"}, [tensor]
    if tensor.layout == torch.strided:
        form = {"kind": "bits", "dtype": _name(tensor.dtype)}
        return form, [tensor.resolve_conj().view(_INTEGERS[tensor.itemsize])]
    form = {"kind": _name(tensor.layout), "shape": tuple(tensor.shape)}
    if tensor.layout == torch.sparse_coo:
        form["coalesced"] = tensor.is_coalesced()
        stored = tensor.detach()._coalesced_(True)  # Or torch would not show its entries.
        return form, [stored.indices(), stored.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return form, [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return form, [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def assembled(form: Form, parts: Sequence[Tensor], device: torch.device) -> Tensor | None:
    """The inverse of `parts_of`, in memory of its own. What was on a GPU goes to `device`."""
    if form["kind"] == "none":
        return None
    first, *others = (part.to("cpu" if form["on_cpu"] else device, copy=True) for part in parts)
    match form["kind"]:
        case "dense":
            return first
        case "bits":
            return first.view(getattr(torch, form["dtype"]))
        case "mkldnn":
            return first.to_mkldnn()
        case "per_tensor":
            return torch._make_per_tensor_quantized_tensor(first, form["scale"], form["zero"])
        case "per_channel":
            scales, zeros = others
            return torch._make_per_channel_quantized_tensor(first, scales, zeros, form["axis"])
        case "sparse_coo":
            return torch.sparse_coo_tensor(
                first,
                others[0],
                form["shape"],
                is_coalesced=form["coalesced"],
                check_invariants=True,
            )
    indices, values = others
    layout = getattr(torch, form["kind"])
    return torch.sparse_compressed_tensor(
        first, indices, values, form["shape"], layout=layout, check_invariants=True
    )


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")
