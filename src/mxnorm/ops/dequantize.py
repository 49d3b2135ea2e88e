"""Dequantisation: a direct launch when eager, and the op mxnorm::dequantize when traced."""

from collections.abc import Sequence

import torch

from ..core.formats import Format
from ..core.qtensor import QTensor, make_qtensor
from ..gemm.dequantized import dequantize_directly
from ..kernels.backend import requested_backend
from .library import needs_dispatcher, register_op


def launch_dequantize(q: QTensor, dtype: torch.dtype, depends_on: torch.Tensor | None = None) -> torch.Tensor:
    """`q` must be compact or swizzled, with no row scales. `depends_on` is as in launch_quantize."""
    if needs_dispatcher(q.data, q.scale, q.tensor_scale):
        op = torch.ops.mxnorm.dequantize.default
        return op(q.data, q.scale, q.tensor_scale, q.shape, dtype, q.format.code, q.layout, depends_on)
    return dequantize_directly(q, dtype, requested_backend.get())


def _run_op(
    data: torch.Tensor,
    scale: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    format: str,
    layout: str,
    _depends_on: torch.Tensor | None,
) -> torch.Tensor:
    q = make_qtensor(data, scale, Format.from_code(format), torch.Size(shape), layout, tensor_scale)
    return dequantize_directly(q, dtype, requested_backend.get())


def _run_fake_op(
    data: torch.Tensor, _scale: object, _tensor_scale: object, shape: Sequence[int], dtype: torch.dtype, *_: object
) -> torch.Tensor:
    return data.new_empty(shape, dtype=dtype)


register_op(
    "dequantize(Tensor data, Tensor scale, Tensor? tensor_scale, SymInt[] shape, ScalarType dtype, str format, "
    "str layout, Tensor? depends_on) -> Tensor",
    _run_op,
    _run_fake_op,
)
QTensor.dequantize_function = launch_dequantize
