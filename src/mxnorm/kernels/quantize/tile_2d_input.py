"""Device functions that load a 2-D tile and apply the input transform to it. tile_2d.py describes the grid.

`ptrs.scratch` starts as zeros. It holds the work counter, then the bits of each row's rstd. No rstd is zero, so a
word of zero means that the row's has not been published.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import control, memory
from ..common.elements import SIGN, cast_from_bits, cast_to_bits
from ..common.memory import Position
from ..norm import statistics, weights
from . import transforms

# The index of the first rstd in `ptrs.scratch`, which leaves the work counter a cache line of its own.
RSTD_OFFSET = tl.constexpr(32)


class Origin(NamedTuple):
    """The first row and column of a tile."""

    row: tl.tensor
    column: tl.tensor


@triton.jit
def locate_tile(params: tl.tuple, tile_row: tl.tensor, tile_column: tl.tensor, CONFIG: tl.constexpr) -> Origin:
    return Origin(tile_row * CONFIG.tile_2d.rows, tile_column.to(params.width.dtype) * CONFIG.tile_2d.columns)


@triton.jit
def start_tile(ptrs: tl.tuple, params: tl.tuple, tile: tl.tensor, next_tile: tl.tensor, CONFIG: tl.constexpr) -> Origin:
    """Start a CTA that processes one tile and waits for no rstd, and return the tile's origin."""
    control.prefetch_and_wait(_prefetch_segments, ptrs, params, tile, next_tile, CONFIG)
    return locate_tile(params, tile // params.tiles_per_row, tile % params.tiles_per_row, CONFIG)


@triton.jit
def _prefetch_segments(ptrs: tl.tuple, params: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG.can_prefetch:
        transforms.prefetch_input(ptrs, params, locate_segments(params, tile, CONFIG), params.prefetch_length, CONFIG)


@triton.jit
def locate_segments(params: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> Position:
    """Return what to prefetch for `tile`: its share of its tile row, as a few long segments and not many short rows."""
    TILING: tl.constexpr = CONFIG.tiling
    ROWS: tl.constexpr = CONFIG.tile_2d.rows
    # Each tile takes TILING.rows segments, and each row of a tile row has the same whole number of them.
    first_segment = tile % params.tiles_per_row * TILING.rows
    segment = first_segment + tl.arange(0, TILING.thread_count) // TILING.threads_per_row
    row = tile // params.tiles_per_row * ROWS + segment % ROWS
    row_mask = row < params.row_count
    return Position(row, row_mask, (segment // ROWS).to(params.width.dtype) * params.prefetch_length)


@triton.jit
def publish_rstd(ptrs: tl.tuple, params: tl.tuple, row_tile: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Compute and publish the rstd of each row in `row_tile`. Rows past the end get one too, as if they were zeros."""
    transforms.prefetch_rows(ptrs, params, row_tile + params.prefetch_distance, CONFIG)
    row, column = memory.locate_thread(row_tile, CONFIG)
    rstd = transforms.stream_rstd(ptrs, params, Position(row, row < params.row_count, column), CONFIG.statistics)
    tl.atomic_xchg(ptrs.scratch + RSTD_OFFSET + row, cast_to_bits(rstd), column == 0, sem="relaxed")
    if ptrs.rstd is not None:
        tl.store(ptrs.rstd + row, rstd, (row < params.row_count) & (column == 0))


@triton.jit
def _wait_for_rstd(ptrs: tl.tuple, params: tl.tuple, first_row: tl.tensor) -> tl.tensor:
    """Return the rstd of each thread's 8 rows from `first_row`, with the shape (8, threads, 1)."""
    words = (ptrs.scratch + RSTD_OFFSET + first_row)[:, None] + tl.arange(0, 8)[None, :]
    bits = tl.load(words, volatile=True)
    if params.is_precomputed == 0:
        while tl.min(tl.min(bits, 1)) == 0:
            bits = tl.load(words, volatile=True)
    return cast_from_bits(bits).trans()[:, :, None]


@triton.jit
def _compute_tile_rstd(
    ptrs: tl.tuple, params: tl.tuple, position: Position, h: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Store and return the rstd of a tile that holds whole rows, with the shape (8, threads, 8)."""
    TILE: tl.constexpr = CONFIG.tile_2d
    NORM: tl.constexpr = CONFIG.transform.norm
    partial_sum = statistics.compute_partial_sum((h,), position.column, NORM, CONFIG)
    partial_sum = partial_sum.reshape(TILE.rows // 4, TILE.columns // 64, 4, 8)
    row_sum = tl.sum(tl.sum(partial_sum, 3, keep_dims=True), 1, keep_dims=True)
    rstd = statistics.compute_rstd(row_sum, params.eps, NORM)
    rstd = tl.broadcast_to(rstd, partial_sum.shape).reshape(position.row.shape)
    if ptrs.rstd is not None:
        tl.store(ptrs.rstd + position.row, rstd, position.row_mask & (position.column == 0))
    return tl.broadcast_to(rstd[:, None], h.shape).reshape(8, TILE.thread_count, 8)


@triton.jit
def load_tile(ptrs: tl.tuple, params: tl.tuple, origin: Origin, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the values to encode, of shape (rows, columns) with +0 outside the tensor. Store the norm's outputs."""
    position = locate_vectors(params, origin, CONFIG)
    y = transforms.load_input(ptrs, params, position, CONFIG)
    if CONFIG.row is not None:
        y = _normalize_tile(ptrs, params, origin, position, y, CONFIG)
    elif ptrs.weight is not None:
        y *= weights.load_weight(ptrs, params, position.column, CONFIG)
    return arrange_tile(y, CONFIG)


@triton.jit
def locate_vectors(params: tl.tuple, origin: Origin, CONFIG: tl.constexpr) -> Position:
    """Return the position of each vector of a tile."""
    TILE: tl.constexpr = CONFIG.tile_2d
    # Vectors are numbered so that Triton assigns consecutive rows to one thread, and a block's rows to one warp.
    vector = tl.arange(0, TILE.vectors_per_thread * TILE.thread_count)
    row, column = _locate_thread(vector % TILE.thread_count, origin, CONFIG)
    row += vector // TILE.thread_count
    return Position(row, row < params.row_count, column)


@triton.jit
def arrange_tile(vectors: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Give the shape (rows, columns) to `vectors`, which are in the order of `locate_vectors`. No data moves."""
    TILE: tl.constexpr = CONFIG.tile_2d
    COUNT: tl.constexpr = TILE.vectors_per_thread
    # The axes: row in the thread, warp row, warp column, lane row, lane column, column in the thread.
    by_thread = vectors.reshape(COUNT, TILE.rows // 32, TILE.columns // TILE.warp_width, 32 // COUNT, COUNT, 8)
    return by_thread.permute(1, 3, 0, 2, 4, 5).reshape(TILE.rows, TILE.columns)


@triton.jit
def _normalize_tile(
    ptrs: tl.tuple, params: tl.tuple, origin: Origin, position: Position, h: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Multiply `h` by rstd and the weight. Each is applied only if the problem has it."""
    THREADS: tl.constexpr = CONFIG.tile_2d.thread_count
    first_row, first_column = _locate_thread(tl.arange(0, THREADS), origin, CONFIG)
    if ptrs.weight is not None:
        weight = weights.load_weight(ptrs, params, first_column, CONFIG)
    if CONFIG.transform.computes_rstd and CONFIG.tile_2d.has_whole_rows:
        rstd = _compute_tile_rstd(ptrs, params, position, h, CONFIG)
    elif CONFIG.transform.computes_rstd:
        rstd = _wait_for_rstd(ptrs, params, first_row)
    elif ptrs.input_rstd is not None:
        rows = first_row[:, None] + tl.arange(0, 8)[None, :]
        rstd = tl.load(ptrs.input_rstd + rows, rows < params.row_count, 0.0).trans()[:, :, None]
    y = h.reshape(8, THREADS, 8)
    # Not before rstd is known: an in-place store overwrites the input that the statistics read.
    transforms.store_residual(ptrs, params, position, y.reshape(8 * THREADS, 8), CONFIG)
    if CONFIG.transform.norm is not None:
        y *= rstd
    normalized = y.reshape(8 * THREADS, 8)
    if ptrs.weight is not None:
        # Adding -0 changes no value. Past the last row, adding +0 undoes the -0 from a negative weight.
        zero = cast_from_bits(tl.where(first_row + tl.arange(0, 8)[:, None] < params.row_count, SIGN, 0))
        y = tl.fma(y, weight[None, :, :], zero[:, :, None])
    weighted = y.reshape(8 * THREADS, 8)
    return transforms.finish_norm(ptrs, params, position, normalized, weighted, STORES_OUT=True, CONFIG=CONFIG)


@triton.jit
def _locate_thread(thread: tl.tensor, origin: Origin, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the first row and column of each thread's values."""
    TILE: tl.constexpr = CONFIG.tile_2d
    COUNT: tl.constexpr = TILE.vectors_per_thread
    WARP_COLUMNS: tl.constexpr = TILE.columns // TILE.warp_width
    warp, lane = thread // 32, thread % 32
    row = origin.row + warp // WARP_COLUMNS * 32 + lane // COUNT * COUNT
    return row, origin.column + warp % WARP_COLUMNS * TILE.warp_width + lane % COUNT * 8
