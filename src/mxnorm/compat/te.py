"""Transformer Engine's fused RMSNorm and MXFP8 cast, with the same output buffers, for any shape and device."""

from typing import NamedTuple

import torch

from ..core.formats import Format
from ..core.planning import QuantizeOptions
from ..core.problems import QuantizeInputs
from ..ops.quantize import launch_quantize
from ..utils.arguments import check_flag

_SQUARE_MXFP8 = Format.get("mxfp8", square=True)


class MXFP8Output(NamedTuple):
    """The outputs for an M x D input. All except `rsigma` are uint8, or None if not requested. Scale padding is 0."""

    rowwise_data: torch.Tensor | None  # x's shape
    rowwise_scale_inv: torch.Tensor | None  # (M rounded up to 128, D / 32 rounded up to 4)
    columnwise_data: torch.Tensor | None  # x's shape: not transposed
    columnwise_scale_inv: torch.Tensor | None  # (M / 32 rounded up to 4, D rounded up to 128)
    rsigma: torch.Tensor  # (M,), float32


def rmsnorm_mxfp8(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    *,
    rowwise: bool = True,
    columnwise: bool = True,
    swizzled: bool = False,
    zero_centered_gamma: bool = False,
    with_2d_quantization: bool = False,
    sm_margin: int = 0,
    round_first: bool = False,
) -> MXFP8Output:
    """Apply exact RMSNorm, and quantise to MXFP8 along rows, along columns or both. It is not differentiable.

    Args:
        swizzled: order the scales' bytes for cuBLAS. Their shapes stay the same.
        zero_centered_gamma: multiply by 1 + weight instead of weight.
        with_2d_quantization: 32 x 32 values share a scale.
        sm_margin: the number of multiprocessors to leave free for other kernels.
        round_first: round the normalised values to x's dtype before quantising them, as Transformer Engine's unfused
            path does. Otherwise they are quantised from float32.
    """
    check_flag("swizzled", swizzled)
    check_flag("zero_centered_gamma", zero_centered_gamma)
    check_flag("with_2d_quantization", with_2d_quantization)
    options = QuantizeOptions(
        norm="rms",
        format=_SQUARE_MXFP8 if with_2d_quantization else "mxfp8",
        layout="te_swizzled" if swizzled else "te",
        eps=eps,
        weight_offset=1.0 if zero_centered_gamma else 0.0,
        round_first=round_first,
        rowwise=rowwise,
        columnwise=columnwise,
        sm_margin=sm_margin,
        is_layout_public=False,
    )
    outputs = launch_quantize(options, QuantizeInputs(x, weight))
    return MXFP8Output(outputs.data, outputs.scale, outputs.column_data, outputs.column_scale, outputs.rstd)  # type: ignore[arg-type]
