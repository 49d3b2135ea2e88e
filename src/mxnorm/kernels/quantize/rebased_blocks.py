"""Device functions that move MX blocks onto one scale for each row. core/rebasing.py defines the result.

A row scale is held as the bits of its float32, in an int32. Its sign bit flags a row with an out-of-range block.
"""

import triton
import triton.language as tl

from ...core import rebasing
from ..common import elements, scales
from ..common.elements import cast_from_bits

MIN_ROW_SCALE, MAX_ROW_SCALE = tl.constexpr(rebasing.MIN_ROW_SCALE), tl.constexpr(rebasing.MAX_ROW_SCALE)


@triton.jit
def cast_to_word_pointer(row_scale: tl.tensor) -> tl.tensor:
    return row_scale.to(tl.pointer_type(tl.int32))


@triton.jit
def derive_row_scale(max_block_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return a row's scale, given its maximum scale byte. The bits increase with that byte, and NaN is the highest."""
    byte = max_block_scale.to(tl.int32)
    is_nonfinite = byte == 255
    exponent = tl.minimum(tl.maximum(byte - CONFIG.rebase.headroom, MIN_ROW_SCALE), MAX_ROW_SCALE)
    return tl.where(is_nonfinite, 0x7FC00000, exponent << 23)


@triton.jit
def compute_row_scale(row_amax: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    byte, _ = scales.encode_scales(row_amax, 1.0, CONFIG)
    return derive_row_scale(byte, CONFIG)


@triton.jit
def choose_block_scale(block_scale: tl.tensor, amax: tl.tensor, row_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Return each block's scale byte in the result, and whether the block is out of range of `row_scale`."""
    byte = tl.maximum(block_scale.to(tl.int32) - CONFIG.rebase.headroom, 0)
    is_too_small = (amax < cast_from_bits(row_scale) * CONFIG.rebase.min_block_amax) & (amax > 0)
    is_out_of_range = is_too_small | (byte > row_scale >> 23)
    return tl.where(is_out_of_range, byte, row_scale >> 23), is_out_of_range


@triton.jit
def rescale_elements(values: tl.tensor, block_scale: tl.tensor, stored_scale: tl.tensor) -> tl.tensor:
    """Convert `values` from units of the scale byte `block_scale` to units of the scale byte `stored_scale`."""
    return values * cast_from_bits(tl.maximum(127 + block_scale.to(tl.int32) - stored_scale, 0) << 23)[:, None]


@triton.jit
def scale_values(
    values: tl.tensor, inv_scale: tl.tensor, block_scale: tl.tensor, stored_scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return `values` in units of `stored_scale`, such that a cast to the storage format gives the format's values."""
    if CONFIG.rebase.needs_rounding:
        ELEMENT: tl.constexpr = CONFIG.codec.element
        scaled = values * inv_scale[:, None]
        if CONFIG.codec.saturates:
            scaled = tl.minimum(tl.maximum(scaled, ELEMENT.lowest), ELEMENT.max)
        return rescale_elements(elements.round_to_element(scaled, ELEMENT), block_scale, stored_scale)
    else:
        return values * cast_from_bits((254 - stored_scale) << 23)[:, None]


@triton.jit
def encode_values(scaled: tl.tensor, PACKS_WORDS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Cast `scaled` to the storage format's element."""
    STORAGE: tl.constexpr = CONFIG.storage
    if PACKS_WORDS and CONFIG.arch >= 90:
        return elements.encode_fp8_words(scaled, STORAGE.codec.element.name)
    else:
        return elements.encode_elements(scaled, STORAGE.codec.element, STORAGE)
