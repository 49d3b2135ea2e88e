"""Rebasing in plain PyTorch, for frozen weights. GEMMs on the reference back end are exact, and need none of it."""

import math

import torch
import torch.nn.functional as F

from ..core import rebasing
from ..core.formats import Format
from . import elements, scales
from .chunks import iterate_chunks


def find_flagged_rows(values: torch.Tensor, format: Format) -> torch.Tensor:
    """Return, for each row of a matrix, whether it contains an out-of-range block."""
    block_amax = scales.compute_block_amax(
        F.pad(values.float(), (0, -values.shape[1] % format.block)).contiguous(), format.block
    )
    block_scale, _ = scales.encode(block_amax, format, None)
    _, row_scale = _choose_scales(block_amax, block_scale, format)
    return row_scale < 0


def rebase_codes(codes: torch.Tensor, scale: torch.Tensor, format: Format) -> tuple[torch.Tensor, ...]:
    """Return the rebased codes, block scales and row scales of a matrix's FP8 codes and compact scales (uint8)."""
    results = codes.new_empty(codes.shape), scale.new_empty(scale.shape), scale.new_empty(len(scale), dtype=torch.float)
    for rows, _ in () if codes.is_meta else iterate_chunks(codes.shape, codes.device, whole_rows=True):
        values, block_scale = elements.decode(codes[rows].contiguous(), format.encoding), scale[rows]
        block_amax = scales.compute_block_amax(values, format.block) * scales.decode(block_scale, format)
        new_scale, row_scale = _choose_scales(block_amax, block_scale, format)
        shift = ((127 + block_scale.int() - new_scale).clamp_(min=0) << 23).view(torch.float32)
        shifted = (values.unflatten(1, (-1, format.block)) * shift[..., None]).flatten(1)
        for result, part in zip(
            results, (elements.encode_(shifted, format.encoding), new_scale, row_scale), strict=True
        ):
            result[rows] = part
    return results


def _choose_scales(
    block_amax: torch.Tensor, block_scale: torch.Tensor, format: Format
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each block's scale byte in the result, and each row's scale."""
    is_nonfinite, lowered_scale = (
        (block_scale == 255).any(1, keepdim=True),
        (block_scale.int() - rebasing.get_headroom(format)).clamp_(min=0),
    )
    row_scale_byte = (
        lowered_scale.amax(1, keepdim=True)
        .clamp_(rebasing.MIN_ROW_SCALE, rebasing.MAX_ROW_SCALE)
        .masked_fill_(is_nonfinite, 255)
    )
    row_scale = (row_scale_byte << 23).view(torch.float32).masked_fill_(is_nonfinite, math.nan)
    is_out_of_range = ((block_amax > 0) & (block_amax < row_scale * rebasing.get_min_block_amax(format))) | (
        lowered_scale > row_scale_byte
    )
    return torch.where(is_out_of_range, lowered_scale, row_scale_byte), torch.where(
        is_out_of_range.any(1, keepdim=True), -row_scale, row_scale
    ).squeeze(1)
