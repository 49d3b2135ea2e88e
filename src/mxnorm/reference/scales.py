"""Block scales and the tensor scale."""

import math

import torch

from ..core.formats import ELEMENTS, MIN_TENSOR_SCALE, Format
from ..utils.arguments import FLOAT32_MAX
from . import elements


def compute_block_amax(values: torch.Tensor, block: int) -> torch.Tensor:
    """Return the largest magnitude in each block of float32 rows; NaN where the block holds one."""
    magnitudes = values.view(torch.int32) & 0x7FFFFFFF
    return magnitudes.unflatten(-1, (-1, block)).amax(-1).view(torch.float32)


def _get_finite_magnitudes(values: torch.Tensor) -> torch.Tensor:
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0)


def compute_finite_amax(values: torch.Tensor) -> torch.Tensor:
    return _get_finite_magnitudes(values).amax().float()


def compute_tensor_scale(amax: torch.Tensor, format: Format) -> torch.Tensor:
    # On a GPU, dividing by a Python number multiplies by its reciprocal.
    quotient = amax.clamp(max=FLOAT32_MAX) / torch.full_like(amax, format.scaled_max)
    return torch.where(amax == 0, 1.0, quotient.clamp_(MIN_TENSOR_SCALE, FLOAT32_MAX))


def compute_row_amax(matrix: torch.Tensor) -> torch.Tensor:
    """Return the largest finite magnitude in each row, as float32."""
    return _get_finite_magnitudes(matrix).amax(1).float()


def compute_row_scale(row_amax: torch.Tensor, format: Format) -> torch.Tensor:
    """Return each row's second-level scale.

    A row of zeros gets the minimum scale, not 1, so that the largest row scale is the matrix's tensor scale.
    """
    return compute_tensor_scale(row_amax.clamp(min=MIN_TENSOR_SCALE), format)


def sanitize_tensor_scale(tensor_scale: torch.Tensor) -> torch.Tensor:
    """Return NaN for a scale that is out of range. A GPU tensor is not read back to the host to check it."""
    value = tensor_scale.reshape(()).float()
    return torch.where((value >= MIN_TENSOR_SCALE) & (value <= FLOAT32_MAX), value, math.nan)


def encode(
    block_amax: torch.Tensor, format: Format, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each block's stored scale (uint8 or float32) and its values' multiplier, NaN if any is not finite."""
    element = format.encoding
    is_nonfinite = ~(block_amax <= FLOAT32_MAX)
    if format.scale == "e8m0":
        bits = block_amax.view(torch.int32).clamp(max=0x7F800000)
        if element.emax == 0:
            # Only here can a subnormal maximum reach byte 1: give it an exponent field of its own.
            bits = torch.where(bits < 0x800000, 2 * bits - 0x800000, bits)
        byte = (((bits + format.exponent_carry) >> 23) - element.emax).clamp_(0, 254)
        block_scale, inv_scale = byte.to(torch.uint8).masked_fill_(is_nonfinite, 255), _make_power_of_two(254 - byte)
    elif tensor_scale is not None:
        is_nonfinite |= tensor_scale.isnan()
        unrounded_scale = block_amax * (tensor_scale.reciprocal() * (1 / element.max))
        block_scale = elements.encode_(unrounded_scale.masked_fill_(is_nonfinite, 0.0), ELEMENTS["e4m3"])
        inv_scale = (decode(block_scale, format) * tensor_scale).reciprocal_().masked_fill_(block_scale == 0, 0.0)
        block_scale.masked_fill_(is_nonfinite, 0x7F)
    else:
        block_scale = (block_amax * (1 / element.max)).clamp_(min=2.0**-126).masked_fill_(is_nonfinite, math.nan)
        inv_scale = block_scale.reciprocal()
    return block_scale, inv_scale.masked_fill_(is_nonfinite, math.nan)


def decode(block_scale: torch.Tensor, format: Format) -> torch.Tensor:
    """Return the float32 value of each stored scale, without the tensor scale."""
    if format.scale == "e8m0":
        return _make_power_of_two(block_scale.int()).masked_fill_(block_scale == 255, math.nan)
    return elements.decode(block_scale, ELEMENTS["e4m3"]) if format.scale == "e4m3" else block_scale


def _make_power_of_two(biased: torch.Tensor) -> torch.Tensor:
    """2 ** (biased - 127). The lowest, 2^-127, is a subnormal."""
    return (biased << 23).clamp_(min=0x400000).view(torch.float32)
