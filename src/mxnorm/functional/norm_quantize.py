"""Normalisation and block quantisation in one pass."""

from typing import NamedTuple

import torch

from ..core.formats import Format
from ..core.norm import Norm
from ..core.planning import QuantizeOptions, require_format
from ..core.problems import QuantizeInputs
from ..core.qtensor import QTensor
from ..ops.quantize import launch_quantize
from .operands import wrap_outputs


class NormOutput(NamedTuple):
    """What norm_quantize returns. A field is None where it was not requested."""

    rowwise: QTensor | None
    columnwise: QTensor | None
    rstd: torch.Tensor
    residual: torch.Tensor | None
    normed: torch.Tensor | None


def norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    *,
    norm: str | Norm,
    format: str | Format = "mxfp8",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: torch.Tensor | None = None,
    residual_out: torch.Tensor | None = None,
    rowwise: bool = True,
    columnwise: bool = False,
    layout: str = "compact",
    tensor_scale: torch.Tensor | float | None = None,
    keep_normed: bool = False,
    round_first: bool = False,
    sm_margin: int = 0,
) -> NormOutput:
    """Quantise y = ((x + residual) * rstd) * (weight_offset + weight), computed in float32. No gradient flows.

    Args:
        x: bfloat16, float16 or float32, of any shape and strides. Rows lie along the last dimension.
        weight: the norm's weight, one value for each column, in any of those dtypes.
        norm: "rms", "mx" or a Norm. It has no default: use the one that the model was trained with.
        format: a Format or its name.
        eps: added to the mean square, under the root.
        weight_offset: added to the weight; 1.0 gives Gemma's (1 + weight).
        residual: added to x first. The sum is normalised unrounded, and returned in this tensor's dtype.
        residual_out: where to write that sum. Pass `residual` itself to update it in place.
        rowwise: return y quantised along its rows.
        columnwise: return y's transpose quantised along its rows, with x's leading dimensions folded.
        layout: the scales' order: "compact", or "swizzled" for Blackwell's matmuls.
        tensor_scale: NVFP4's second scale. By default it comes from the largest value that the norm and
            its weight can produce, so it needs no pass over x and no calibration.
        keep_normed: also return y, in x's dtype.
        round_first: round y to x's dtype before quantising it, as a separate norm would.
        sm_margin: launch no more CTAs than fit on this many fewer multiprocessors. The bytes do not change.
    """
    if norm is None:
        Norm.get(norm)  # raises
    format = require_format(format)
    options = QuantizeOptions(
        norm,
        format,
        layout,
        eps,
        weight_offset,
        round_first,
        rowwise=rowwise,
        columnwise=columnwise,
        keep_values=keep_normed,
        sm_margin=sm_margin,
    )
    outputs = launch_quantize(options, QuantizeInputs(x, weight, residual, tensor_scale), residual_out)
    return NormOutput(*wrap_outputs(outputs, format, x.shape, layout), outputs.rstd, outputs.residual, outputs.values)  # type: ignore[arg-type]
