"""The pipeline's encoding stage, for every kernel and layout: from float32 values to codes and block scales."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import elements, reductions, scales
from ..common.elements import MAX_FINITE
from . import rebased_blocks


class EncodedBlocks(NamedTuple):
    data: tl.tensor  # codes as uint8 or packed in uint32 words or, for fake quantisation, dequantised values
    block_scale: tl.tensor  # as it is stored
    is_out_of_range: tl.tensor  # of a rebased block: see core/rebasing.py


@triton.jit
def encode_blocks(
    values: tl.tensor,
    amax: tl.tensor,
    second_level_scale: tl.tensor,
    CONFIG: tl.constexpr,
    PACKS_WORDS: tl.constexpr = False,
) -> EncodedBlocks:
    """Encode `values`, whose last axis lies within a block. Values past the end of a row must be +0.

    Args:
        amax: each block's maximum magnitude, or None to compute it from `values`.
        second_level_scale: the tensor scale or each row's scale, as row_scales.py returns it.
        PACKS_WORDS: whether adjacent values may be in registers that are not adjacent. See `encode_fp8_words`.
    """
    if amax is None:
        block_amax = reductions.compute_block_amax(values, CONFIG.codec.block, CONFIG)
    else:
        block_amax = amax
    block_scale, inv_scale = scales.encode_scales(block_amax, second_level_scale, CONFIG)
    is_out_of_range = tl.zeros(block_amax.shape, tl.int1)
    if CONFIG.rebase is not None:
        stored_scale, is_out_of_range = rebased_blocks.choose_block_scale(
            block_scale, block_amax, second_level_scale, CONFIG
        )
        scaled = rebased_blocks.scale_values(values, inv_scale, block_scale, stored_scale, CONFIG)
        data, block_scale = rebased_blocks.encode_values(scaled, PACKS_WORDS, CONFIG), stored_scale.to(tl.uint8)
    elif CONFIG.fake_quantize_limit is not None:
        codes = elements.encode_elements(values * inv_scale[:, None], CONFIG.codec.element, CONFIG)
        data = dequantize_codes(codes, block_scale, second_level_scale, CONFIG.fake_quantize_limit, CONFIG)
    else:
        data = _encode_data(values, inv_scale, PACKS_WORDS, CONFIG)
    return EncodedBlocks(data, block_scale, is_out_of_range)


@triton.jit
def _encode_data(values: tl.tensor, inv_scale: tl.tensor, PACKS_WORDS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    ELEMENT: tl.constexpr = CONFIG.codec.element
    scaled, is_finite = values * inv_scale[:, None], (inv_scale == inv_scale)[:, None]
    if ELEMENT.per_byte == 2:
        # Built in the same way as the words, the mask has their register layout and skips shared memory.
        is_finite = elements.deinterleave_vectors(tl.broadcast_to(is_finite, values.shape))[0]
        data = tl.where(is_finite, elements.encode_fp4_words(values, inv_scale[:, None], CONFIG), 0)
    elif CONFIG.arch < 90 or (ELEMENT.is_fp8 and not PACKS_WORDS):
        data = elements.encode_elements(scaled, ELEMENT, CONFIG)
    elif ELEMENT.is_fp8:
        data = elements.encode_fp8_words(scaled, ELEMENT.name)
    elif ELEMENT.is_integer:
        data = tl.where(is_finite, elements.encode_integer_words(scaled, ELEMENT), 0)
    else:
        data = tl.where(is_finite, elements.encode_fp6_words(values, inv_scale[:, None], CONFIG), 0)
    return data


@triton.jit
def dequantize_codes(
    codes: tl.tensor, block_scale: tl.tensor, tensor_scale: tl.tensor, LIMIT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return `code * block_scale * tensor_scale` in float32, saturated at the magnitude `LIMIT`."""
    decoded = elements.decode_elements(codes, CONFIG.codec.element, CONFIG)
    values = decoded * scales.decode_scales(block_scale, CONFIG)[:, None]
    if CONFIG.codec.has_tensor_scale:
        values *= tensor_scale
    saturated = tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if CONFIG.codec.element.name == "e5m2":
        saturated = tl.where(tl.abs(decoded) <= MAX_FINITE, saturated, values)
    return saturated
