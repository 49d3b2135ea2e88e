"""The kernels of the norms' backward pass. With z = x * rstd and dz = grad * (weight_offset + weight), in float32:

    x_grad = rstd * (dz - z * mean(dz * z))        weight_grad = sum over rows of grad * z

Grid: `backward_kernel` has `params.group_count` groups of `CONFIG.row.tile_count` CTAs, one for each tile of a row.
Each group takes a fixed set of rows and stores its partial sum of weight_grad. `reduce_weight_grad_kernel`, with one
CTA for each `REDUCE_COLUMNS` columns, adds the partial sums in a fixed order. So the result is the same on every run.

Synchronisation: if a row has several CTAs, they add up the mean through `ptrs.dots`, which starts as zeros. It holds a
counter and a timeout flag, then a word for each tile of each row.

CUDA does not guarantee that a row's CTAs are resident together: an MPS or green context may have too few SMs. So a CTA
polls at most `CONFIG.max_polls` times for a partial sum. After that it sets the timeout flag and runs to its end
without waiting, still publishing its own sums. A second launch returns at once unless the flag is set. If it is, that
launch computes the result again from the sums that the first one published, in the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import control, memory, reductions
from ..common.elements import SIGN, cast_from_bits, cast_to_bits
from ..common.memory import Position
from . import weights

# Indices in `ptrs.dots`. The counter and the timeout flag have a cache line of their own.
TIMEOUT_FLAG = tl.constexpr(1)
DOT_OFFSET = tl.constexpr(32)

REDUCE_COLUMNS = tl.constexpr(16)


class Tile(NamedTuple):
    """A tile's operands, each as a tuple of chunks."""

    z: tl.tuple
    grad: tl.tuple
    dz: tl.tuple


@triton.jit
def backward_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    CTAS_PER_ROW: tl.constexpr = CONFIG.row.tile_count
    cta = tl.program_id(0).to(params.row_count.dtype)
    polls_left = tl.zeros((), tl.int32)
    if CONFIG.is_retry:
        control.wait_for_previous_kernel(CONFIG)
        if tl.load(ptrs.dots + TIMEOUT_FLAG) == 0:
            return
    else:
        _prefetch_tile(ptrs, params, cta // CTAS_PER_ROW, cta % CTAS_PER_ROW, CONFIG)
        control.wait_for_previous_kernel(CONFIG)
    if CONFIG.max_polls > 0:
        polls_left = tl.where(tl.load(ptrs.dots + TIMEOUT_FLAG, volatile=True) == 0, CONFIG.max_polls, 0)
        # Take the CTA index from an atomic counter, not `tl.program_id`, so that a row's CTAs start consecutively.
        cta = tl.atomic_add(ptrs.dots, 1, sem="relaxed").to(params.row_count.dtype)
    group, tile_column = cta // CTAS_PER_ROW, (cta % CTAS_PER_ROW).to(tl.int32)

    thread_row, column = memory.locate_thread(0, CONFIG)
    column += tile_column * CONFIG.tiling.tile_width
    partial_sums = _make_zero_chunks(CONFIG)
    row_tile, next_rstd = group, _load_rstd(ptrs, params, group, CONFIG)
    while row_tile < params.row_tile_count:
        _prefetch_tile(ptrs, params, row_tile + params.prefetch_distance, tile_column, CONFIG)
        position = memory.make_position(params, row_tile * CONFIG.tiling.rows + thread_row, column, CONFIG)
        # Load `rstd` one iteration ahead. `x` and `grad` are prefetched into L2 and `rstd` is not, so loading it in the
        # same iteration would stall on DRAM.
        rstd = next_rstd[:, None]
        next_rstd = _load_rstd(ptrs, params, row_tile + params.group_count, CONFIG)
        tile = _load_tile(ptrs, params, position, rstd, CONFIG)
        partial_sums = _accumulate_weight_grad(partial_sums, tile)
        if ptrs.x_grad is not None:
            dot = reductions.compute_row_sum(_compute_thread_dot(tile, CONFIG), CONFIG)
            if CTAS_PER_ROW > 1:
                words = ptrs.dots + DOT_OFFSET + row_tile.to(tl.int64) * CTAS_PER_ROW
                dot, polls_left = _sum_across_ctas(words, tile_column, dot, polls_left, CONFIG)
            _store_x_grad(ptrs, params, position, tile, rstd, (dot * (1 / CONFIG.row.width))[:, None], CONFIG)
        row_tile += params.group_count
    if ptrs.dots is not None and not CONFIG.is_retry:
        # Each warp polls independently and has its own `polls_left`. A scalar store would run in warp 0 only.
        thread = tl.arange(0, CONFIG.tiling.thread_count)
        timed_out = tl.full(thread.shape, polls_left, tl.int32) == 0
        tl.atomic_xchg(ptrs.dots + TIMEOUT_FLAG + thread % 32, 1, timed_out & (thread % 32 == 0), sem="relaxed")
    if ptrs.partial_sums is not None:
        # The tile's first row of threads stores the sum over all its rows.
        _store_partial_sums(
            ptrs, params, Position(group + 0 * thread_row, thread_row == 0, column), partial_sums, CONFIG
        )


@triton.jit
def _prefetch_tile(
    ptrs: tl.tuple, params: tl.tuple, row_tile: tl.tensor, tile_column: tl.tensor, CONFIG: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = CONFIG.tiling.tile_width
    column = tile_column * WIDTH
    row, _ = memory.locate_thread(row_tile, CONFIG)
    position = Position(row, row < params.row_count, column)
    x = memory.locate_strided_rows(ptrs.x, params.x_strides, position, params, CONFIG)
    memory.prefetch_values(x, column, WIDTH, CONFIG)
    grad = memory.locate_strided_rows(ptrs.grad, params.grad_strides, position, params, CONFIG)
    memory.prefetch_values(grad, column, WIDTH, CONFIG)


@triton.jit
def _sum_across_ctas(
    words: tl.tensor, tile_column: tl.tensor, partial_sum: tl.tensor, polls_left: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """Return the row's sum and the new `polls_left`, which stays zero after a timeout.

    A word of zero has not been published, so a `partial_sum` of zero is published as -0.
    """
    CTAS_PER_ROW: tl.constexpr = CONFIG.row.tile_count
    thread, bits = tl.arange(0, CONFIG.tiling.thread_count), cast_to_bits(partial_sum)
    tl.atomic_xchg(words + tile_column + thread, tl.where(bits == 0, SIGN, bits), thread == 0, sem="relaxed")
    total = tl.zeros((32,), tl.float32)
    for start in range(0, CTAS_PER_ROW, 32):
        index = start + tl.arange(0, 32)  # every warp loads all the words
        published = tl.load(words + index, index < CTAS_PER_ROW, SIGN, volatile=True)
        if CONFIG.max_polls > 0:
            while (tl.max((published == 0).to(tl.int32)) > 0) & (polls_left > 0):
                published = tl.load(words + index, index < CTAS_PER_ROW, SIGN, volatile=True)
                polls_left -= 1
        total += cast_from_bits(published)
    row_sum = tl.full((CONFIG.tiling.thread_count,), tl.sum(total), tl.float32)
    return row_sum, tl.where(polls_left > 0, CONFIG.max_polls, 0)


@triton.jit
def _load_rstd(ptrs: tl.tuple, params: tl.tuple, row_tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    row, _ = memory.locate_thread(row_tile, CONFIG)
    return tl.load(ptrs.rstd + row, row < params.row_count, 0.0)


@triton.jit
def _make_zero_chunks(CONFIG: tl.constexpr) -> tl.tuple:
    chunks = ()
    for _ in tl.static_range(CONFIG.tiling.chunk_count):
        chunks = chunks + (tl.zeros((CONFIG.tiling.thread_count, 8), tl.float32),)
    return chunks


@triton.jit
def _load_tile(ptrs: tl.tuple, params: tl.tuple, position: Position, rstd: tl.tensor, CONFIG: tl.constexpr) -> Tile:
    x_rows = memory.locate_strided_rows(ptrs.x, params.x_strides, position, params, CONFIG)
    x = memory.load_chunks(x_rows, position.column, CONFIG)
    grad_rows = memory.locate_strided_rows(ptrs.grad, params.grad_strides, position, params, CONFIG)
    grad = memory.load_chunks(grad_rows, position.column, CONFIG)
    weight = weights.load_weight_chunks(ptrs, params, position.column, CONFIG.tiling.chunk_count, CONFIG)
    z, dz = (), ()
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        z = z + (x[i] * rstd,)
        dz = dz + (grad[i] if ptrs.weight is None else grad[i] * weight[i],)
    return Tile(z, grad, dz)


@triton.jit
def _compute_thread_dot(tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    total = tl.zeros((CONFIG.tiling.thread_count, 2), tl.float32)
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        total = reductions.accumulate_dot(total, tile.dz[i], tile.z[i])
    return tl.sum(total, 1)


@triton.jit
def _accumulate_weight_grad(partial_sums: tl.tuple, tile: Tile) -> tl.tuple:
    sums = ()
    for i in tl.static_range(len(partial_sums)):
        sums = sums + (tl.fma(tile.grad[i], tile.z[i], partial_sums[i]),)
    return sums


@triton.jit
def _store_x_grad(
    ptrs: tl.tuple,
    params: tl.tuple,
    position: Position,
    tile: Tile,
    rstd: tl.tensor,
    mean: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    rows = memory.locate_dense_rows(ptrs.x_grad, position, params, CONFIG)
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        column = position.column + i * CONFIG.tiling.chunk_width
        memory.store_vector(rows, column, tl.fma(tile.z[i], -mean, tile.dz[i]) * rstd, CONFIG)


@triton.jit
def _store_partial_sums(
    ptrs: tl.tuple, params: tl.tuple, position: Position, partial_sums: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Sum `partial_sums` over the tile's rows and store the result. With one group, that is weight_grad itself."""
    TILING: tl.constexpr = CONFIG.tiling
    WARP_ROWS: tl.constexpr = min(TILING.rows, TILING.thread_count // 32)  # rows left after summing within each warp
    for i in tl.static_range(TILING.chunk_count):
        chunk = partial_sums[i]
        if TILING.rows > 1:
            warp_sums = tl.sum(chunk.reshape(WARP_ROWS, TILING.rows // WARP_ROWS, TILING.chunk_width), 1)
            total = _sum_rows_pairwise(warp_sums).reshape(1, TILING.threads_per_row, 8)
            chunk = tl.broadcast_to(total, (TILING.rows, TILING.threads_per_row, 8)).reshape(TILING.thread_count, 8)
        column = position.column + i * TILING.chunk_width
        if params.group_count == 1:
            weight_grad = memory.locate_dense_rows(ptrs.weight_grad, position, params, CONFIG)
            memory.store_vector(weight_grad, column, chunk, CONFIG)
        else:
            scratch = memory.locate_dense_rows(ptrs.partial_sums, position, params, CONFIG)
            memory.store_vector(scratch, column, chunk, CONFIG)


@triton.jit
def _sum_rows_pairwise(rows: tl.tensor) -> tl.tensor:
    """Across warps, `tl.sum` would send all of a warp's values to one bank of shared memory."""
    if rows.shape[0] == 1:
        return rows
    else:
        even, odd = rows.reshape(rows.shape[0] // 2, 2, rows.shape[1]).permute(0, 2, 1).split()
        return _sum_rows_pairwise(even + odd)


@triton.jit
def reduce_weight_grad_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """Sum the `params.group_count` rows of `ptrs.partial_sums` into `ptrs.weight_grad`."""
    control.wait_for_previous_kernel(CONFIG)
    ROWS: tl.constexpr = CONFIG.tiling.chunk_count * CONFIG.tiling.thread_count
    column = tl.program_id(0) * REDUCE_COLUMNS + tl.arange(0, REDUCE_COLUMNS)
    total = tl.zeros((ROWS, REDUCE_COLUMNS), tl.float32)
    start = tl.zeros((), tl.int32)
    while start < params.group_count:
        group = start + tl.arange(0, ROWS)[:, None]
        mask = (group < params.group_count) & (column < CONFIG.row.width)[None, :]
        total += tl.load(ptrs.partial_sums + group.to(tl.int64) * CONFIG.row.width + column[None, :], mask, 0.0)
        start += ROWS
    weight_grad = memory.cast_from_float32(tl.sum(total, 0), ptrs.weight_grad.dtype.element_ty, CONFIG)
    tl.store(ptrs.weight_grad + column, weight_grad, column < CONFIG.row.width)
