"""`rowwise_kernel` quantises whole rows, for a norm or a scale for each row, in any layout.

A row that fits in registers is read once. A wider row is read again for each reduction, from the L2 cache.

Grid: one CTA for each tile of `CONFIG.tiling.rows` rows, then CTAs that clear the padding of the scales. A persistent
grid has fewer CTAs, which stride over the same work items.
Synchronisation: none between CTAs.
"""

import triton
import triton.language as tl

from ..common import control, memory, reductions
from ..common.control import loop_condition
from ..common.memory import Position
from ..norm import statistics, weights
from . import encoding, outputs, row_scales, tensor_scales, transforms


@triton.jit
def rowwise_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    work_id = tl.program_id(0).to(params.row_count.dtype)
    if ptrs.row_scale is None:
        _run_work_items(ptrs, scalar, params, work_id, CONFIG)
    else:
        # With row scales, the grid is never persistent and has no tensor scale. The loops would make it spill.
        next_tile = work_id + params.prefetch_distance
        control.prefetch_and_wait(transforms.prefetch_rows, ptrs, params, work_id, next_tile, CONFIG)
        if CONFIG.codec.layout.pads_scales and work_id >= params.tile_count:
            outputs.clear_scale_padding(ptrs, params, work_id, CONFIG)
        else:
            _process_rows(ptrs, params, work_id, scalar, CONFIG)


@triton.jit
def _run_work_items(
    ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, work_id: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Obtain the tensor scale, and run this CTA's work items from `work_id`."""
    if work_id < params.prefetch_distance:
        transforms.prefetch_rows(ptrs, params, work_id, CONFIG)
        if ptrs.weight is not None:
            if work_id == 0:
                weight = weights.locate_weight(ptrs, params, tl.arange(0, CONFIG.tiling.thread_count), CONFIG)
                memory.prefetch_values(weight, column=0, count=65536, CONFIG=CONFIG)
    control.wait_for_previous_kernel(CONFIG)

    if work_id < params.tile_count:
        if CONFIG.tensor_scale_source == "bound" and params.is_precomputed == 0:
            tensor_scale = tensor_scales.compute_bound_scale(ptrs, params, CONFIG)
        else:
            tensor_scale = tensor_scales.load_tensor_scale(ptrs, scalar, CONFIG)
        if CONFIG.is_persistent:
            while loop_condition(work_id < params.tile_count, disable_licm=True):
                transforms.prefetch_rows(ptrs, params, work_id + params.prefetch_distance, CONFIG)
                _process_rows(ptrs, params, work_id, tensor_scale, CONFIG)
                work_id += tl.num_programs(0)
        else:
            transforms.prefetch_rows(ptrs, params, work_id + params.prefetch_distance, CONFIG)
            _process_rows(ptrs, params, work_id, tensor_scale, CONFIG)
    if ptrs.scale is not None and CONFIG.codec.layout.pads_scales:
        while (work_id >= params.tile_count) & (work_id < params.work_count):
            outputs.clear_scale_padding(ptrs, params, work_id, CONFIG)
            work_id += tl.num_programs(0)


@triton.jit
def _process_rows(
    ptrs: tl.tuple, params: tl.tuple, row_tile: tl.tensor, tensor_scale: tl.tensor, CONFIG: tl.constexpr
) -> None:
    row, column = memory.locate_thread(row_tile, CONFIG)
    position = memory.make_position(params, row, column, CONFIG)
    if CONFIG.row.tile_count == 1:
        rstd = _process_resident_rows(ptrs, params, position, tensor_scale, CONFIG)
    else:
        rstd = _process_streamed_rows(ptrs, params, position, tensor_scale, CONFIG)
    if ptrs.rstd is not None:
        tl.store(ptrs.rstd + row, rstd, position.row_mask & (column == 0))


@triton.jit
def _process_resident_rows(
    ptrs: tl.tuple, params: tl.tuple, position: Position, tensor_scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Quantise rows that fit in registers, and return their rstd."""
    h, weight = _load_tile(ptrs, params, position, CONFIG)
    if CONFIG.transform.norm is None:
        rstd = tl.full(position.row.shape, 1.0, tl.float32)
    else:
        partial_sum = statistics.compute_partial_sum(h, position.column, CONFIG.transform.norm, CONFIG)
        rstd = transforms.reduce_rstd(partial_sum, params, CONFIG)
    if ptrs.row_scale is None:
        _quantize_tile(ptrs, params, position, h, weight, rstd, tensor_scale, STORES_OUT=True, CONFIG=CONFIG)
    else:
        amax_bits, weight = _compute_tile_amax(ptrs, params, position, h, weight, rstd, STORES_OUT=True, CONFIG=CONFIG)
        row_scale = _publish_row_scale(ptrs, params, position, amax_bits, CONFIG)
        # The compiler reuses the normalised values of the amax pass.
        _quantize_tile(ptrs, params, position, h, weight, rstd, row_scale, STORES_OUT=False, CONFIG=CONFIG)
    return rstd


@triton.jit
def _process_streamed_rows(
    ptrs: tl.tuple, params: tl.tuple, position: Position, tensor_scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Quantise rows of several tiles, and return their rstd."""
    if CONFIG.transform.norm is None:
        rstd = tl.full(position.row.shape, 1.0, tl.float32)
    else:
        rstd = transforms.stream_rstd(ptrs, params, position, CONFIG)
    if ptrs.row_scale is None:
        scale = tensor_scale
    else:
        scale = _publish_row_scale(ptrs, params, position, _stream_amax(ptrs, params, position, rstd, CONFIG), CONFIG)
    for tile in range(CONFIG.row.tile_count):
        tile_position = memory.shift_position(position, tile * CONFIG.tiling.tile_width)
        h, weight = _load_tile(ptrs, params, tile_position, CONFIG)
        _quantize_tile(ptrs, params, tile_position, h, weight, rstd, scale, STORES_OUT=True, CONFIG=CONFIG)
    return rstd


@triton.jit
def _load_tile(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the tile's chunks of `h` and the weight's first chunks. Store `h` in `ptrs.residual_out`."""
    h = transforms.load_input_chunks(ptrs, params, position, CONFIG)
    weight = weights.load_weight_chunks(ptrs, params, position.column, CONFIG.tiling.preloaded_weight_chunks, CONFIG)
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        chunk_position = memory.shift_position(position, i * CONFIG.tiling.chunk_width)
        transforms.store_residual(ptrs, params, chunk_position, h[i], CONFIG)
    return h, weight


@triton.jit
def _compute_tile_amax(
    ptrs: tl.tuple,
    params: tl.tuple,
    position: Position,
    h: tl.tuple,
    weight: tl.tuple,
    rstd: tl.tensor,
    STORES_OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Return the bits of each thread's amax of the values to encode, and all the weight's chunks."""
    chunks = ()
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        y, weight = transforms.normalize_chunk(ptrs, params, position, h, weight, rstd, i, STORES_OUT, CONFIG)
        chunks = chunks + (y,)
    return row_scales.compute_amax_bits(chunks, CONFIG), weight


@triton.jit
def _stream_amax(
    ptrs: tl.tuple, params: tl.tuple, position: Position, rstd: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the bits of each thread's amax over all tiles of its row, keeping none in registers."""
    amax_bits = tl.zeros(position.row.shape, tl.int32)
    for tile in range(CONFIG.row.tile_count):
        start = memory.shift_position(position, tile * CONFIG.tiling.tile_width)
        h = transforms.load_input_chunks(ptrs, params, start, CONFIG)
        tile_amax, _weight = _compute_tile_amax(ptrs, params, start, h, (), rstd, STORES_OUT=False, CONFIG=CONFIG)
        amax_bits = tl.maximum(amax_bits, tile_amax)
    return amax_bits


@triton.jit
def _publish_row_scale(
    ptrs: tl.tuple, params: tl.tuple, position: Position, amax_bits: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Store and return each row's scale. If it is the caller's, the compiler removes the code for `amax_bits`."""
    if ptrs.user_scale is not None:
        row_scale = tl.load(ptrs.user_scale + position.row, position.row_mask, 1.0)
    else:
        row_scale = row_scales.compute_row_scale(amax_bits, CONFIG)
    row_scales.store_row_scale(ptrs, params, position, row_scale, CONFIG)
    return row_scale


@triton.jit
def _quantize_tile(
    ptrs: tl.tuple,
    params: tl.tuple,
    position: Position,
    h: tl.tuple,
    weight: tl.tuple,
    rstd: tl.tensor,
    second_level_scale: tl.tensor,
    STORES_OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Normalise, encode and store each chunk of the tile `h`."""
    IS_UNWEIGHTED: tl.constexpr = ptrs.weight is None or CONFIG.transform.fold_norm_weight
    if ptrs.data is not None:
        output = outputs.locate_output(ptrs, params, position, CONFIG)
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        column = position.column + i * CONFIG.tiling.chunk_width
        y, weight = transforms.normalize_chunk(ptrs, params, position, h, weight, rstd, i, STORES_OUT, CONFIG)
        if ptrs.data is not None:
            if IS_UNWEIGHTED and not CONFIG.transform.round_first and ptrs.row_scale is None:
                # Rounding is monotonic, so this is the amax of `y`. The compiler shares the reduction with MXNorm's.
                amax = reductions.compute_block_amax(h[i], CONFIG.codec.block, CONFIG) * rstd
                blocks = encoding.encode_blocks(y, amax, second_level_scale, CONFIG)
            else:
                blocks = encoding.encode_blocks(y, None, second_level_scale, CONFIG)
            outputs.store_blocks(ptrs, output, column, blocks, second_level_scale, CONFIG)
