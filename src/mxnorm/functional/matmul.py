"""The matmul of two quantised tensors."""

import math

import torch

from ..core.qtensor import QTensor, make_qtensor
from ..core.validation import check_dtype, check_tensor
from ..ops.gemm import launch_gemm
from ..utils.arguments import check_flag


def linear(
    x: QTensor,
    weight: QTensor,
    bias: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    exact: bool = False,
) -> torch.Tensor:
    """Return x @ weight.T + bias of the dequantised values, on the device's fastest back end. No gradient flows.

    Args:
        x: of shape (..., in_features), in any format and layout.
        weight: of shape (out_features, in_features), in any format and layout.
        bias: one value for each output feature.
        out_dtype: bfloat16, float16 or float32.
        exact: use no back end that may change an operand's values.
    """
    for name, q in (("x", x), ("weight", weight)):
        if not isinstance(q, QTensor):
            raise TypeError(f"{name} must be a QTensor, as mxnorm.quantize returns; got {type(q).__name__}")
    if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape (out_features, {x.shape[-1]}) to match x; got {tuple(weight.shape)}")
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device}, but x is on {x.device}")
    check_dtype("out_dtype", out_dtype)
    check_flag("exact", exact)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], x.device)
        bias = bias.detach()
    out = launch_gemm(_flatten_to_matrix(x), weight, out_dtype, bias=bias, exact=exact, is_b_stored=True)
    return out.view(*x.shape[:-1], weight.shape[0])


def _flatten_to_matrix(q: QTensor) -> QTensor:
    if len(q.shape) == 2:
        return q
    rows, scale = math.prod(q.shape[:-1]), q.scale
    data = q.data.view(torch.uint8).reshape(rows, q.data.shape[-1])
    if q.layout == "compact":
        scale = (scale.view(torch.uint8) if scale.itemsize == 1 else scale).reshape(rows, scale.shape[-1])
    return make_qtensor(data, scale, q.format, torch.Size((rows, q.shape[-1])), q.layout, q.tensor_scale)
