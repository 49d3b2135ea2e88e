"""Kernels for a row-wise copy that reduces nothing along a row.

`blockwise_kernel` quantises, or fake-quantises, a tile. `tensor_amax_kernel` runs before it if the tensor scale
follows from the input. Tiles are independent, so the width is a run-time value and a row may have any length.

Grid: one CTA for each tile, row by row. `blockwise_kernel` then has CTAs that clear the padding of the scales.
Synchronisation: `tensor_amax_kernel`'s CTAs combine their results with an atomic maximum. None waits for another.
"""

import triton
import triton.language as tl

from ..common import control, elements, memory, reductions
from ..common.memory import Position
from ..norm import weights
from . import encoding, outputs, tensor_scales, transforms


@triton.jit
def blockwise_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    tile = tl.program_id(0)
    control.prefetch_and_wait(_prefetch_tile, ptrs, params, tile, tile + params.prefetch_distance, CONFIG)
    if CONFIG.codec.layout.pads_scales and tile >= params.tile_count:
        outputs.clear_scale_padding(ptrs, params, tile, CONFIG)
    else:
        position = _locate_tile(tile, params, CONFIG)
        chunks = _load_tile(ptrs, params, position, CONFIG)
        tensor_scale = tensor_scales.load_tensor_scale(ptrs, scalar, CONFIG)
        for i in tl.static_range(CONFIG.tiling.chunk_count):
            column = position.column + i * CONFIG.tiling.chunk_width
            blocks = encoding.encode_blocks(chunks[i], None, tensor_scale, CONFIG)
            output = outputs.locate_output(ptrs, params, position, CONFIG)
            outputs.store_blocks(ptrs, output, column, blocks, tensor_scale, CONFIG)


@triton.jit
def tensor_amax_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """Raise the first word of `ptrs.scratch`, which starts as zero, to the bits of the maximum finite magnitude."""
    # In reverse order, so that the next kernel starts on tiles that are still in the L2 cache.
    tile = params.tile_count - 1 - tl.program_id(0)
    control.prefetch_and_wait(_prefetch_tile, ptrs, params, tile, tile - params.prefetch_distance, CONFIG)
    chunks = _load_tile(ptrs, params, _locate_tile(tile, params, CONFIG), CONFIG)
    tl.atomic_max(ptrs.scratch, elements.cast_to_bits(reductions.compute_cta_amax(chunks, CONFIG)), sem="relaxed")


@triton.jit
def _locate_tile(tile: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> Position:
    row, column = memory.locate_thread((tile // params.tiles_per_row).to(params.row_count.dtype), CONFIG)
    row_mask = row < params.row_count
    first_column = (tile % params.tiles_per_row).to(params.width.dtype) * CONFIG.tiling.tile_width
    return Position(row, row_mask, first_column + column)


@triton.jit
def _prefetch_tile(ptrs: tl.tuple, params: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG.can_prefetch:
        transforms.prefetch_input(ptrs, params, _locate_tile(tile, params, CONFIG), CONFIG.tiling.tile_width, CONFIG)


@triton.jit
def _load_tile(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the input's chunks, times `ptrs.weight` if a layer folds a norm's weight into its own."""
    chunks = transforms.load_input_chunks(ptrs, params, position, CONFIG)
    if ptrs.weight is None:
        return chunks
    else:
        weight = weights.load_weight_chunks(ptrs, params, position.column, CONFIG.tiling.chunk_count, CONFIG)
        weighted = ()
        for i in tl.static_range(CONFIG.tiling.chunk_count):
            weighted = weighted + (chunks[i] * weight[i],)
        return weighted
