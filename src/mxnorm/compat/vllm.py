"""A drop-in replacement for vLLM's fused Gemma RMSNorm and MXFP8 cast."""

import torch

from ..core.planning import QuantizeOptions
from ..core.problems import QuantizeInputs
from ..ops.quantize import launch_quantize


def gemma_rmsnorm_mxfp8(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None, mxfp8: bool = True
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Apply exact RMSNorm with norm weight 1 + `weight`, rounded to x's dtype. Add x to `residual` in place.

    Returns:
        float8_e4m3fn data and flat, swizzled uint8 scales; with mxfp8=False, the normalised tensor and None.
    """
    options = QuantizeOptions(
        norm="rms",
        format="mxfp8" if mxfp8 else None,
        layout="swizzled",
        eps=eps,
        weight_offset=1.0,
        round_first=True,
        keep_values=not mxfp8,
        keep_rstd=False,
        raw_scale=True,
    )
    outputs = launch_quantize(options, QuantizeInputs(x, weight, residual), residual)
    return (outputs.data, outputs.scale) if mxfp8 else (outputs.values, None)  # type: ignore[return-value]
