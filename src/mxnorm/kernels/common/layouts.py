"""Device functions that address, load and store a quantised tensor's codes and block scales in a `Layout`."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core import rebasing
from . import elements
from .memory import multiply_wide

REBASED_PADDING = tl.constexpr(rebasing.PADDING)


class QuantizedMatrix(NamedTuple):
    """A quantised matrix whose blocks lie along its rows. A column-wise copy has the shape of the transpose."""

    data: tl.tensor
    scale: tl.tensor
    row_count: tl.tensor
    width: tl.tensor


class QuantizedRows(NamedTuple):
    """Each thread's row of a quantised matrix."""

    data: tl.tensor  # pointer to the row's first byte
    scale: tl.tensor  # pointer to the row's first scale
    scale_stride: tl.tensor  # between the row's scales, unless they are swizzled
    width: tl.tensor
    block_count: tl.tensor  # in a row
    row: tl.tensor
    row_mask: tl.tensor  # whether the row exists
    scale_mask: tl.tensor  # whether it exists, or is padding whose scales this thread must set to zero


@triton.jit
def _count_blocks(width: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.is_width_aligned or CONFIG.codec.layout.is_rebased:
        return (width >> 7) * (128 // CONFIG.codec.block)  # in a form from which the compiler can infer its alignment
    else:
        return (width + (CONFIG.codec.block - 1)) // CONFIG.codec.block


@triton.jit
def count_row_bytes(block_count: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return block_count * (CONFIG.codec.block // CONFIG.codec.element.per_byte)


@triton.jit
def locate_rows(
    matrix: QuantizedMatrix,
    row: tl.tensor,
    row_mask: tl.tensor,
    CONFIG: tl.constexpr,
    IS_COLUMNWISE: tl.constexpr = False,
) -> QuantizedRows:
    """Return where each thread's `row` of `matrix` lies in the codec's layout."""
    LAYOUT: tl.constexpr = CONFIG.codec.layout
    data, scale, width = matrix.data, matrix.scale, matrix.width
    if LAYOUT.is_rebased:
        width = (width + (REBASED_PADDING - 1)) // REBASED_PADDING * REBASED_PADDING
    block_count, scale_stride = _count_blocks(width, CONFIG), tl.full((), 1, tl.int32)
    padded_row_count = (matrix.row_count + 127) & -128
    if LAYOUT.scale_order == "swizzled":
        scale += multiply_wide(row >> 7, (block_count + 3) >> 2) * 512 + ((row & 31) * 16 + (row >> 5 & 3) * 4)
    elif CONFIG.codec.has_fp32_scales:
        scale, scale_stride = scale + row, matrix.row_count
    elif LAYOUT.scale_order == "padded" and IS_COLUMNWISE:
        scale, scale_stride = scale + row, padded_row_count
    elif LAYOUT.scale_order == "padded":
        scale += multiply_wide(row, (block_count + 3) & -4)
    else:
        scale += multiply_wide(row, block_count)
    if CONFIG.codec.has_partial_block:
        data += multiply_wide(row, width)
    else:
        data += multiply_wide(row, count_row_bytes(block_count, CONFIG))
    scale_mask = row < padded_row_count if LAYOUT.pads_scales and CONFIG.tile_2d is not None else row_mask
    return QuantizedRows(data, scale, scale_stride, width, block_count, row, row_mask, scale_mask)


@triton.jit
def locate_scale(rows: QuantizedRows, block: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.codec.layout.scale_order == "swizzled":
        return rows.scale + ((block >> 2) * 512 + (block & 3))
    else:
        return rows.scale + multiply_wide(block, rows.scale_stride)


@triton.jit
def _locate_data(
    rows: QuantizedRows, column: tl.tensor, COUNT: tl.constexpr, IS_PACKED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the addresses of `COUNT` bytes or, if `IS_PACKED`, 32-bit words."""
    if IS_PACKED:
        first = rows.data.to(tl.pointer_type(tl.uint32)) + column // (4 * CONFIG.codec.element.per_byte)
        return first[:, None] + tl.arange(0, COUNT)[None, :]
    else:
        return (rows.data + column)[:, None] + tl.arange(0, COUNT)[None, :]


@triton.jit
def store_data(rows: QuantizedRows, column: tl.tensor, data: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG.codec.has_partial_block:
        mask = rows.row_mask[:, None] & (column[:, None] + tl.arange(0, data.shape[1])[None, :] < rows.width)
    else:
        mask = (rows.row_mask & (column < rows.block_count * CONFIG.codec.block))[:, None]
    addresses = _locate_data(rows, column, data.shape[1], data.dtype == tl.uint32, CONFIG)
    tl.store(addresses, data, mask, eviction_policy=CONFIG.eviction_policy)


@triton.jit
def store_scales(rows: QuantizedRows, column: tl.tensor, block_scale: tl.tensor, CONFIG: tl.constexpr) -> None:
    block, is_first_thread = column // CONFIG.codec.block, column % CONFIG.codec.block == 0
    address, mask = locate_scale(rows, block, CONFIG), rows.row_mask & (block < rows.block_count)
    if not CONFIG.codec.layout.pads_scales:
        tl.store(address, block_scale, is_first_thread & mask)
    else:
        padded_mask = is_first_thread & rows.scale_mask & (block < (rows.block_count + 3) & -4)
        if CONFIG.tile_2d is None:
            tl.store(address, tl.where(mask, block_scale, 0), padded_mask)
        else:
            # With tl.where, Triton would select before it distributes the scales, in each of a block's four threads.
            tl.store(address, block_scale, mask)
            tl.store(address, 0, padded_mask & ~mask)


@triton.jit
def load_codes(rows: QuantizedRows, column: tl.tensor, CONFIG: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Return each thread's 8 codes, and its block's stored scale."""
    block = column // CONFIG.codec.block
    mask = rows.row_mask & (block < rows.block_count)
    IS_FP4: tl.constexpr = CONFIG.codec.element.per_byte == 2
    codes = tl.load(_locate_data(rows, column, 1 if IS_FP4 else 8, IS_FP4, CONFIG), mask[:, None], 0)
    if IS_FP4:
        codes = elements.unpack_fp4_words(codes)
    return codes, tl.load(locate_scale(rows, block, CONFIG), mask, 0)


@triton.jit
def clear_padding_rows(
    scale: tl.tensor, index: tl.tensor, row_count: tl.tensor, width: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Set to zero the scales of the rows that pad `row_count` to a multiple of 128.

    Each thread stores one word, which is four scales of a row. `index` numbers the CTAs that do this.
    """
    words_per_row = (_count_blocks(width, CONFIG) + 3) >> 2
    word = index.to(words_per_row.dtype) * CONFIG.tiling.thread_count + tl.arange(0, CONFIG.tiling.thread_count)
    IS_SWIZZLED: tl.constexpr = CONFIG.codec.layout.scale_order == "swizzled"
    row = (word >> 2 & 31) + (word & 3) * 32 if IS_SWIZZLED else word // words_per_row
    last_rows = scale.to(tl.pointer_type(tl.uint32)) + (row_count & -128).to(tl.int64) * words_per_row
    tl.store(last_rows + word, 0, (word < words_per_row * 128) & (row >= (row_count & 127)))
