"""Float32 rows to codes and scales, and back."""

import torch
import torch.nn.functional as F

from ..core.formats import Format
from . import elements, scales


def quantize_(
    values: torch.Tensor, format: Format, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return unpacked codes, padded to whole blocks, and stored scales. May overwrite `values`."""
    if padding := -values.shape[-1] % format.block:
        values = F.pad(values, (0, padding))
    block_amax = scales.compute_block_amax(values, format.block)
    if format.square:
        squares = F.pad(block_amax, (0, 0, 0, -len(block_amax) % format.block)).unflatten(0, (-1, format.block))
        block_amax = squares.amax(1, keepdim=True).expand_as(squares).flatten(0, 1)[: len(values)]
    block_scale, inv_scale = scales.encode(block_amax, format, tensor_scale)
    inv_scale = inv_scale.unsqueeze(-1)
    codes = elements.encode_(values.unflatten(-1, (-1, format.block)).mul_(inv_scale), format.encoding)
    # A broadcast masked_fill is slow on the CPU, where testing for NaN first needs no synchronisation.
    is_nonfinite = inv_scale.isnan()
    if not is_nonfinite.is_cpu or is_nonfinite.any():
        codes.masked_fill_(is_nonfinite, format.encoding.nan_code)
    return codes.flatten(-2), block_scale


def dequantize(
    codes: torch.Tensor,
    block_scale: torch.Tensor,
    format: Format,
    tensor_scale: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Return code * scale * tensor_scale, saturated to the range of `dtype` but not yet rounded to it."""
    compute_dtype = torch.promote_types(dtype, torch.float32)
    values = elements.decode(codes, format.encoding).to(compute_dtype).unflatten(-1, (-1, format.block))
    is_infinite = values.isinf() if format.element == "e5m2" else None
    values.mul_(scales.decode(block_scale, format).unsqueeze(-1))
    if tensor_scale is not None:
        values.mul_(tensor_scale)
    saturated = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return (saturated if is_infinite is None else torch.where(is_infinite, values, saturated)).flatten(-2)
