"""The pipeline's first stages, for every quantisation kernel: load, and apply the input transform.

All arithmetic is in float32:

    h = x + residual                            load_input, which is elementwise
    h = activation(x) * up                      load_input, with gating
    y = (h * rstd) * (weight_offset + weight)   normalize_chunk, or tile_2d_input.load_tile for a 2-D tile

Every kernel reads its input through `load_input` and `prefetch_input` alone, the passes for rstd and amax included. So
an elementwise transform is one branch of `load_input`, which a field of `InputTransform` selects.
"""

import triton
import triton.language as tl

from ..common import activations, memory, reductions
from ..common.memory import Position
from ..norm import statistics, weights


@triton.jit
def load_input(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> tl.tensor:
    """Return each thread's vector of `h`, with zeros outside the tensor."""
    h = memory.load_vector(_locate_x(ptrs, params, position, CONFIG), position.column, CONFIG)
    if ptrs.up is not None:
        up_rows = memory.locate_strided_rows(ptrs.up, params.up_strides, position, params, CONFIG)
        up = memory.load_vector(up_rows, position.column, CONFIG)
        activated = activations.evaluate_activation(h, CONFIG.transform.activation, CONFIG).value
        if CONFIG.transform.rounds_gating:
            h = memory.cast_to_float32(multiply_rounded(activated, up, ptrs.x.dtype.element_ty, CONFIG), CONFIG)
        else:
            h = activated * up
    if ptrs.residual is not None:
        residual = memory.locate_strided_rows(ptrs.residual, params.residual_strides, position, params, CONFIG)
        h += memory.load_vector(residual, position.column, CONFIG)
    return h


@triton.jit
def multiply_rounded(activated: tl.tensor, up: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `activated * up` as a `DTYPE`. As in eager PyTorch, `activated` is rounded to it first."""
    return memory.cast_from_float32(memory.round_to_dtype(activated, DTYPE, CONFIG) * up, DTYPE, CONFIG)


@triton.jit
def _locate_x(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> memory.Rows:
    """Return each thread's row of `x` or, past its last row, of the matrices that are stacked under it."""
    rows = memory.locate_strided_rows(ptrs.x, params.x_strides, position, params, CONFIG)
    if ptrs.x2 is not None:
        rows = _select_stacked_rows(rows, ptrs.x2, params.x2_strides, 0, params, position, CONFIG)
    if ptrs.x3 is not None:
        rows = _select_stacked_rows(rows, ptrs.x3, params.x3_strides, 1, params, position, CONFIG)
    return rows


@triton.jit
def _select_stacked_rows(
    rows: memory.Rows,
    pointer: tl.tensor,
    strides: tl.tuple,
    INDEX: tl.constexpr,
    params: tl.tuple,
    position: Position,
    CONFIG: tl.constexpr,
) -> memory.Rows:
    """Replace `rows` from the first row of stacked matrix number `INDEX`, which is at `pointer`."""
    row = position.row - params.stacked_first_rows[INDEX]
    shifted = Position(row, position.row_mask, position.column)
    stacked = memory.locate_strided_rows(pointer, strides, shifted, params, CONFIG)
    start, column_stride = tl.where(row >= 0, stacked.start, rows.start), rows.column_stride
    if CONFIG.is_vectorized:
        start = tl.multiple_of(start, 16)  # Triton 3.9 does not infer the alignment of selected pointers
    else:
        column_stride = tl.where(row[:, None] >= 0, stacked.column_stride, column_stride)
    return memory.Rows(start, column_stride, rows.width, rows.row_mask)


@triton.jit
def prefetch_input(
    ptrs: tl.tuple, params: tl.tuple, position: Position, count: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Prefetch what `load_input` reads, for `count` columns from `position`."""
    memory.prefetch_values(_locate_x(ptrs, params, position, CONFIG), position.column, count, CONFIG)
    if ptrs.up is not None:
        up = memory.locate_strided_rows(ptrs.up, params.up_strides, position, params, CONFIG)
        memory.prefetch_values(up, position.column, count, CONFIG)
    if ptrs.residual is not None:
        residual = memory.locate_strided_rows(ptrs.residual, params.residual_strides, position, params, CONFIG)
        memory.prefetch_values(residual, position.column, count, CONFIG)


@triton.jit
def load_input_chunks(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> tl.tuple:
    chunks = ()
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        chunk_position = memory.shift_position(position, i * CONFIG.tiling.chunk_width)
        chunks = chunks + (load_input(ptrs, params, chunk_position, CONFIG),)
    return chunks


@triton.jit
def prefetch_rows(ptrs: tl.tuple, params: tl.tuple, row_tile: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Prefetch the whole rows of `row_tile`."""
    if CONFIG.can_prefetch and CONFIG.row.width <= 65536:
        row, _ = memory.locate_thread(row_tile, CONFIG)
        prefetch_input(ptrs, params, Position(row, row < params.row_count, 0), CONFIG.row.width, CONFIG)


@triton.jit
def store_residual(ptrs: tl.tuple, params: tl.tuple, position: Position, h: tl.tensor, CONFIG: tl.constexpr) -> None:
    if ptrs.residual_out is not None:
        rows = memory.locate_strided_rows(ptrs.residual_out, params.residual_out_strides, position, params, CONFIG)
        memory.store_vector(rows, position.column, h, CONFIG)


@triton.jit
def reduce_rstd(partial_sum: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Sum `partial_sum` along each row, and return the rstd of each thread's row."""
    return statistics.compute_rstd(reductions.compute_row_sum(partial_sum, CONFIG), params.eps, CONFIG.transform.norm)


@triton.jit
def stream_rstd(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the rstd of each thread's row, reading all its tiles and keeping none in registers."""
    TILES: tl.constexpr = CONFIG.row.tile_count
    partial_sum = tl.zeros((CONFIG.tiling.thread_count,), tl.float32)
    # Unrolling a short loop lets all its loads start at once.
    for tile in tl.range(TILES, loop_unroll_factor=TILES if TILES * CONFIG.tiling.chunk_count <= 8 else 1):
        h = load_input_chunks(ptrs, params, memory.shift_position(position, tile * CONFIG.tiling.tile_width), CONFIG)
        partial_sum += statistics.compute_partial_sum(h, position.column, CONFIG.transform.norm, CONFIG)
    return reduce_rstd(partial_sum, params, CONFIG)


@triton.jit
def normalize_chunk(
    ptrs: tl.tuple,
    params: tl.tuple,
    position: Position,
    h: tl.tuple,
    weight: tl.tuple,
    rstd: tl.tensor,
    CHUNK: tl.constexpr,
    STORES_OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Return the values to encode for chunk number `CHUNK` of the tile `h`, which starts at `position`.

    Also return `weight`, the weight's chunks that are loaded so far, with one more unless it is complete.
    """
    WIDTH: tl.constexpr = CONFIG.tiling.chunk_width
    normalized = h[CHUNK] * rstd[:, None]
    weighted = normalized
    if ptrs.weight is not None:
        if len(weight) < CONFIG.tiling.chunk_count:
            weight = weight + (weights.load_weight(ptrs, params, position.column + len(weight) * WIDTH, CONFIG),)
        weighted = normalized * weight[CHUNK]
    chunk_position = memory.shift_position(position, CHUNK * WIDTH)
    return finish_norm(ptrs, params, chunk_position, normalized, weighted, STORES_OUT, CONFIG), weight


@triton.jit
def finish_norm(
    ptrs: tl.tuple,
    params: tl.tuple,
    position: Position,
    normalized: tl.tensor,
    weighted: tl.tensor,
    STORES_OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Store `weighted`, which is `normalized` times the weight, in `ptrs.out`. Return the values to encode."""
    if ptrs.out is not None and STORES_OUT:
        out = memory.locate_dense_rows(ptrs.out, position, params, CONFIG)
        memory.store_vector(out, position.column, weighted, CONFIG)
    y = normalized if CONFIG.transform.fold_norm_weight else weighted
    if CONFIG.transform.round_first:
        y = memory.cast_to_float32(memory.cast_from_float32(y, ptrs.x.dtype.element_ty, CONFIG), CONFIG)
    return y
