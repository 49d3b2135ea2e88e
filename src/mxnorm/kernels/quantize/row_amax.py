"""Kernels that compute the row scales of either rebased copy or both, before `tile_2d_kernel` encodes them.

`clear_row_scales_kernel` sets the scales to zero, and `amax_kernel` raises each to what a 2-D tile needs.

Grid: one CTA for each `CLEAR_SIZE` scales, then one CTA for each tile.
Synchronisation: `amax_kernel`'s CTAs combine their results with an atomic maximum. None waits for another.
"""

import triton
import triton.language as tl

from ..common import control, reductions
from . import rebased_blocks, tile_2d_input
from .prologue import CLEAR_SIZE


@triton.jit
def clear_row_scales_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    control.release_next_kernel_and_wait(CONFIG)
    index = locate_cleared_scales(params)
    clear_row_scales(ptrs.row_scale, index, params.row_count)
    clear_row_scales(ptrs.column_row_scale, index, params.width)


@triton.jit
def locate_cleared_scales(params: tl.tuple) -> tl.tensor:
    """Return the indices of the scales that this CTA sets to zero."""
    return tl.program_id(0).to(params.row_count.dtype) * CLEAR_SIZE + tl.arange(0, CLEAR_SIZE)


@triton.jit
def clear_row_scales(pointer: tl.tensor, index: tl.tensor, row_count: tl.tensor) -> None:
    """`pointer` is None for a copy that has no row scales."""
    if pointer is not None:
        tl.store(pointer + index, 0.0, index < row_count)


@triton.jit
def amax_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    # In reverse order: the previous kernel left the tensor's end in the L2 cache, and the next one reads its start.
    tile = params.tile_count - 1 - tl.program_id(0).to(params.row_count.dtype)
    origin = tile_2d_input.start_tile(ptrs, params, tile, tile - params.prefetch_distance, CONFIG)
    y = tile_2d_input.load_tile(ptrs, params, origin, CONFIG)
    if ptrs.row_scale is not None:
        raise_row_scales(ptrs.row_scale, origin.row, params.row_count, y, CONFIG)
    if ptrs.column_row_scale is not None:
        raise_row_scales(ptrs.column_row_scale, origin.column, params.width, y.trans(), CONFIG)


@triton.jit
def raise_row_scales(
    pointer: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, y: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Raise the scales of the rows of `y`, which start at `first_row`, to what its values need."""
    row = first_row + tl.arange(0, y.shape[0])
    publish_amax(pointer, row, row_count, reductions.compute_block_amax(y, y.shape[1], CONFIG), True, CONFIG)


@triton.jit
def publish_amax(
    pointer: tl.tensor, row: tl.tensor, row_count: tl.tensor, amax: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Raise the scale of each `row` to what `amax` needs, where `mask` is true."""
    row_scale = rebased_blocks.compute_row_scale(amax, CONFIG)
    tl.atomic_max(
        rebased_blocks.cast_to_word_pointer(pointer) + row, row_scale, (row < row_count) & mask, sem="relaxed"
    )
