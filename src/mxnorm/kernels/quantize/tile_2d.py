"""`tile_2d_kernel` reads a 2-D tile once and quantises it in either direction or both, in any layout.

It serves column-wise copies and square blocks. For the rebased layout, row_amax.py computes the row scales first.

Grid: one CTA for each tile. Under a norm, a tile needs the rstd of all its rows, so the grid has two kinds of work
item. Statistics read whole rows from DRAM and publish their rstd. Tiles follow a few MB behind, and find their input in
the L2 cache. There are two exceptions: a tile that holds whole rows reduces them itself, and for a small input, which
would gain nothing, the prologue computes all the statistics. A persistent grid has fewer CTAs than work items.

Synchronisation: a tile spins until the rstd of its rows is published. No order of execution can deadlock: a CTA takes
its work item from an atomic counter once it is running, a tile waits only for statistics that were taken before it,
and statistics wait for nothing.
"""

import triton
import triton.language as tl

from ..common import control, layouts, memory, reductions
from ..common.control import loop_condition
from ..common.elements import SIGN
from ..common.memory import Position
from . import encoding, outputs, rebased_blocks, tensor_scales, tile_2d_input, transforms
from .tile_2d_input import RSTD_OFFSET, Origin


@triton.jit
def tile_2d_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    if not CONFIG.uses_work_counter:
        tile = tl.program_id(0).to(params.row_count.dtype)
        origin = tile_2d_input.start_tile(ptrs, params, tile, tile + params.prefetch_distance, CONFIG)
        _quantize_tile(ptrs, params, origin, tensor_scales.load_tensor_scale(ptrs, scalar, CONFIG), CONFIG)
    else:
        if tl.program_id(0) < params.prefetch_distance:
            transforms.prefetch_rows(ptrs, params, tl.program_id(0).to(params.row_count.dtype), CONFIG)
        control.wait_for_previous_kernel(CONFIG)
        tensor_scale = tensor_scales.load_tensor_scale(ptrs, scalar, CONFIG)
        if CONFIG.is_persistent:
            work_id = _take_work_id(ptrs, params)
            while loop_condition(work_id < params.work_count, disable_licm=True):
                _process_work_item(ptrs, params, work_id, tensor_scale, CONFIG)
                work_id = _take_work_id(ptrs, params)
        else:
            if params.is_precomputed:
                # Skip the work items that are statistics.
                tile = tl.program_id(0).to(params.row_count.dtype)
                work_id = tile + (tile // params.tiles_per_row + 1) * (CONFIG.tile_2d.rows // CONFIG.tiling.rows)
            else:
                work_id = _take_work_id(ptrs, params)
            _process_work_item(ptrs, params, work_id, tensor_scale, CONFIG)


@triton.jit
def _take_work_id(ptrs: tl.tuple, params: tl.tuple) -> tl.tensor:
    return tl.atomic_add(ptrs.scratch, 1, sem="relaxed").to(params.row_count.dtype)


@triton.jit
def _process_work_item(
    ptrs: tl.tuple, params: tl.tuple, work_id: tl.tensor, tensor_scale: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Work items come in groups: the statistics of one tile row, then the tiles of an earlier one."""
    STATISTICS: tl.constexpr = CONFIG.tile_2d.rows // CONFIG.tiling.rows  # work items in a group
    tile_row, index = work_id // (STATISTICS + params.tiles_per_row), work_id % (STATISTICS + params.tiles_per_row)
    if CONFIG.tile_2d.has_whole_rows:
        origin = tile_2d_input.locate_tile(params, work_id, 0 * work_id, CONFIG)
        _quantize_tile(ptrs, params, origin, tensor_scale, CONFIG)
    elif index < STATISTICS:
        if tile_row * CONFIG.tile_2d.rows < params.scratch_size - RSTD_OFFSET:
            tile_2d_input.publish_rstd(ptrs, params, tile_row * STATISTICS + index, CONFIG)
    elif tile_row >= params.consumer_offset:
        origin = tile_2d_input.locate_tile(params, tile_row - params.consumer_offset, index - STATISTICS, CONFIG)
        _quantize_tile(ptrs, params, origin, tensor_scale, CONFIG)


@triton.jit
def _quantize_tile(
    ptrs: tl.tuple, params: tl.tuple, origin: Origin, tensor_scale: tl.tensor, CONFIG: tl.constexpr
) -> None:
    y = tile_2d_input.load_tile(ptrs, params, origin, CONFIG)
    BLOCK: tl.constexpr = CONFIG.codec.block
    if CONFIG.codec.square:
        block_amax = reductions.compute_block_amax(split_into_blocks(y, BLOCK), BLOCK, CONFIG)
        square_amax = reductions.compute_square_amax(block_amax, BLOCK, CONFIG)
        row_amax, column_amax = _repeat_rows(square_amax, BLOCK), _repeat_rows(square_amax.trans(), BLOCK)
    elif CONFIG.rebase is None:
        row_blocks, column_blocks = split_into_blocks(y, BLOCK), split_into_blocks(y.trans(), BLOCK)
        row_amax = reductions.compute_block_amax(row_blocks, BLOCK, CONFIG)
        column_amax = reductions.compute_block_amax(column_blocks, BLOCK, CONFIG)
    else:
        row_amax, column_amax = None, None
    if ptrs.data is not None or CONFIG.fake_quantize_limit is not None:
        scale = load_second_level_scale(ptrs, params, origin, tensor_scale, IS_COLUMNWISE=False, CONFIG=CONFIG)
        quantize_copy(ptrs, params, origin, y, row_amax, scale, IS_COLUMNWISE=False, CONFIG=CONFIG)
    if ptrs.column_data is not None:
        scale = load_second_level_scale(ptrs, params, origin, tensor_scale, IS_COLUMNWISE=True, CONFIG=CONFIG)
        quantize_copy(ptrs, params, origin, y, column_amax, scale, IS_COLUMNWISE=True, CONFIG=CONFIG)


@triton.jit
def _locate_blocks(params: tl.tuple, origin: Origin, IS_COLUMNWISE: tl.constexpr, CONFIG: tl.constexpr) -> Position:
    """Return the position of each of the tile's blocks in one copy, which is the transpose if it is column-wise."""
    TILE: tl.constexpr = CONFIG.tile_2d
    BLOCK: tl.constexpr = CONFIG.codec.block
    BLOCKS_PER_ROW: tl.constexpr = (TILE.rows if IS_COLUMNWISE else TILE.columns) // BLOCK
    row_count = memory.get_row_width(params, CONFIG) if IS_COLUMNWISE else params.row_count
    block = tl.arange(0, TILE.rows * TILE.columns // BLOCK)
    row = (origin.column if IS_COLUMNWISE else origin.row) + block // BLOCKS_PER_ROW
    column = (origin.row if IS_COLUMNWISE else origin.column) + block % BLOCKS_PER_ROW * BLOCK
    return Position(row, row < row_count, column)


@triton.jit
def load_second_level_scale(
    ptrs: tl.tuple,
    params: tl.tuple,
    origin: Origin,
    tensor_scale: tl.tensor,
    IS_COLUMNWISE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return `tensor_scale` or, in the rebased layout, the row scale of each of the tile's blocks in one copy."""
    if CONFIG.rebase is None:
        return tensor_scale
    else:
        position = _locate_blocks(params, origin, IS_COLUMNWISE, CONFIG)
        row_scale = rebased_blocks.cast_to_word_pointer(ptrs.column_row_scale if IS_COLUMNWISE else ptrs.row_scale)
        return tl.load(row_scale + position.row, position.row_mask, 0) & ~SIGN  # another CTA may have flagged the row


@triton.jit
def quantize_copy(
    ptrs: tl.tuple,
    params: tl.tuple,
    origin: Origin,
    y: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    IS_COLUMNWISE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Encode and store one copy of the tile `y`. `scale` is from `load_second_level_scale`."""
    CODEC: tl.constexpr = CONFIG.codec
    if IS_COLUMNWISE:
        y = y.trans()
    position = _locate_blocks(params, origin, IS_COLUMNWISE, CONFIG)
    column = position.column

    # When values are loaded one at a time, adjacent registers hold a column. Under a square block's one scale, Triton's
    # cast for the row-wise copy would then duplicate the column-wise copy's, which elements.py forbids.
    DUPLICATES_CAST: tl.constexpr = CODEC.square and not CONFIG.is_vectorized and ptrs.column_data is not None
    PACKS_WORDS: tl.constexpr = CODEC.layout.transposes_data and (IS_COLUMNWISE or DUPLICATES_CAST)
    output = outputs.locate_output(ptrs, params, position, CONFIG, IS_COLUMNWISE)
    blocks = encoding.encode_blocks(split_into_blocks(y, CODEC.block), amax, scale, CONFIG, PACKS_WORDS)
    if IS_COLUMNWISE and not CODEC.layout.transposes_data:
        layouts.store_scales(output, column, blocks.block_scale, CONFIG)
        _store_untransposed(ptrs, params, origin, blocks.data.reshape(y.shape), CONFIG)
    else:
        outputs.store_blocks(ptrs, output, column, blocks, scale, CONFIG, IS_COLUMNWISE)


@triton.jit
def _store_untransposed(
    ptrs: tl.tuple, params: tl.tuple, origin: Origin, data: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Store the column-wise copy's codes in the orientation of `x`. `data` is transposed."""
    width = memory.get_row_width(params, CONFIG)
    row = origin.row + tl.arange(0, CONFIG.tile_2d.rows)[:, None]
    column = origin.column + tl.arange(0, CONFIG.tile_2d.columns)[None, :]
    addresses = ptrs.column_data + memory.multiply_wide(row, width) + column
    mask = (row < params.row_count) & (column < width)
    tl.store(addresses, data.trans(), mask, eviction_policy=CONFIG.eviction_policy)


@triton.jit
def split_into_blocks(y: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return y.reshape(y.shape[0] * y.shape[1] // BLOCK, BLOCK)


@triton.jit
def _repeat_rows(square_amax: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the amax of each row-wise block, given that of each square block."""
    ROWS: tl.constexpr = square_amax.shape[0]
    COLUMNS: tl.constexpr = square_amax.shape[1]
    return tl.broadcast_to(square_amax[:, None, :], (ROWS, BLOCK, COLUMNS)).reshape(ROWS * BLOCK * COLUMNS)
