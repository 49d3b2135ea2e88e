"""Device functions that move vectors between memory and float32 registers.

`params` has the fields of `addressing.RowAddressing` that a function reads.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Position(NamedTuple):
    """Where each thread's vector lies in the tensor."""

    row: tl.tensor
    row_mask: tl.tensor  # whether the row exists
    column: tl.tensor  # of the vector's first value


class Rows(NamedTuple):
    """Each thread's row of a tensor."""

    start: tl.tensor  # pointer to column 0
    column_stride: tl.tensor
    width: tl.tensor
    row_mask: tl.tensor


@triton.jit
def locate_thread(row_tile: tl.tensor, CONFIG: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Return each thread's row, and the first column of its vector within a chunk."""
    TILING: tl.constexpr = CONFIG.tiling
    thread = tl.arange(0, TILING.thread_count)
    return row_tile * TILING.rows + thread // TILING.threads_per_row, thread % TILING.threads_per_row * 8


@triton.jit
def make_position(params: tl.tuple, row: tl.tensor, column: tl.tensor, CONFIG: tl.constexpr) -> Position:
    """For a tile that exists. If it is one row, the mask is always true, in a form that the compiler removes."""
    return Position(row, column >= 0 if CONFIG.tiling.rows == 1 else row < params.row_count, column)


@triton.jit
def shift_position(position: Position, column_offset: tl.tensor) -> Position:
    return Position(position.row, position.row_mask, position.column + column_offset)


@triton.jit
def multiply_wide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `a * b` in 64 bits. Neither may be negative: an unsigned wide multiplication is one instruction."""
    wide_a = (a.to(tl.uint32) if a.dtype == tl.int32 else a).to(tl.int64)
    return wide_a * (b.to(tl.uint32) if b.dtype == tl.int32 else b).to(tl.int64)


@triton.jit
def get_row_width(params: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the width: a constant if `CONFIG.row` has it, unless that would duplicate a cast (see elements.py)."""
    if CONFIG.row is None or CONFIG.row.width % 8 != 0:
        return mark_aligned(params.width, CONFIG)
    else:
        return tl.full((), CONFIG.row.width, tl.int32)


@triton.jit
def mark_aligned(count: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `count` in a form from which the compiler can infer that it is a multiple of 8."""
    if CONFIG.is_vectorized:
        count = (count >> 3) * 8
    return count


@triton.jit
def locate_strided_rows(
    pointer: tl.tensor, strides: tl.tuple, position: Position, params: tl.tuple, CONFIG: tl.constexpr
) -> Rows:
    """`strides` has one entry for each dimension, innermost first, so the column stride leads.

    `params.row_sizes` has the sizes of the row dimensions in the same order, except for the outermost.
    """
    row = position.row
    for dim in tl.static_range(len(params.row_sizes)):
        pointer += multiply_wide(row % params.row_sizes[dim], mark_aligned(strides[dim + 1], CONFIG))
        row = row // params.row_sizes[dim]
    pointer += multiply_wide(row, mark_aligned(strides[len(params.row_sizes) + 1], CONFIG))
    return Rows(pointer, strides[0], get_row_width(params, CONFIG), position.row_mask)


@triton.jit
def locate_dense_rows(pointer: tl.tensor, position: Position, params: tl.tuple, CONFIG: tl.constexpr) -> Rows:
    width = get_row_width(params, CONFIG)
    return Rows(pointer + multiply_wide(position.row, width), tl.full((), 1, tl.int32), width, position.row_mask)


@triton.jit
def compute_mask(rows: Rows, column: tl.tensor, COUNT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return which of the `COUNT` values from `column` exist."""
    if CONFIG.is_vectorized:
        return (rows.row_mask & (column < rows.width))[:, None]
    else:
        return rows.row_mask[:, None] & (column[:, None] + tl.arange(0, COUNT)[None, :] < rows.width)


@triton.jit
def _compute_addresses(rows: Rows, column: tl.tensor, COUNT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.is_vectorized:
        return (rows.start + column)[:, None] + tl.arange(0, COUNT)[None, :]
    else:
        columns = column[:, None] + tl.arange(0, COUNT)[None, :]
        return rows.start[:, None] + columns.to(tl.int64) * rows.column_stride


@triton.jit
def load_vector(rows: Rows, column: tl.tensor, CONFIG: tl.constexpr, COUNT: tl.constexpr = 8) -> tl.tensor:
    """Load `COUNT` values for each thread as float32, with zeros for those that do not exist."""
    # Triton would spread a load of over 128 bits across threads.
    if CONFIG.is_vectorized and COUNT * rows.start.dtype.element_ty.primitive_bitwidth > 128:
        low = load_vector(rows, column, CONFIG, COUNT // 2)
        high = load_vector(rows, column + COUNT // 2, CONFIG, COUNT // 2)
        return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], COUNT)
    else:
        mask = compute_mask(rows, column, COUNT, CONFIG)
        addresses = _compute_addresses(rows, column, COUNT, CONFIG)
        return cast_to_float32(tl.load(addresses, mask, 0.0, eviction_policy=CONFIG.eviction_policy), CONFIG)


@triton.jit
def load_chunks(rows: Rows, column: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    chunks = ()
    for i in tl.static_range(CONFIG.tiling.chunk_count):
        chunks = chunks + (load_vector(rows, column + i * CONFIG.tiling.chunk_width, CONFIG),)
    return chunks


@triton.jit
def store_vector(rows: Rows, column: tl.tensor, values: tl.tensor, CONFIG: tl.constexpr) -> None:
    COUNT: tl.constexpr = values.shape[1]
    DTYPE: tl.constexpr = rows.start.dtype.element_ty
    if CONFIG.is_vectorized and COUNT * DTYPE.primitive_bitwidth > 128:
        low, high = values.reshape(values.shape[0], 2, COUNT // 2).permute(0, 2, 1).split()
        store_vector(rows, column, low, CONFIG)
        store_vector(rows, column + COUNT // 2, high, CONFIG)
    else:
        addresses, mask = _compute_addresses(rows, column, COUNT, CONFIG), compute_mask(rows, column, COUNT, CONFIG)
        tl.store(addresses, cast_from_float32(values, DTYPE, CONFIG), mask, eviction_policy=CONFIG.eviction_policy)


@triton.jit
def cast_to_float32(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if values.dtype != tl.bfloat16:
        return values.to(tl.float32)
    elif CONFIG.arch and CONFIG.is_vectorized and len(values.shape) == 2:
        # One instruction for each value. The compiler's cast takes two for the upper value of each pair.
        return tl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }",
            "=r,=r,r",
            [values],
            tl.float32,
            is_pure=True,
            pack=2,
        )
    else:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def cast_from_float32(values: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Round `values` to the nearest `DTYPE`, with ties to even."""
    if CONFIG.arch or tl.bfloat16 != DTYPE:
        return values.to(DTYPE)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def round_to_dtype(values: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Round `values` to the nearest `DTYPE`, and return them as float32."""
    if CONFIG.arch and tl.bfloat16 == DTYPE:
        # One instruction: a pair of bfloat16 values whose lower one is zero is the upper one as a float32.
        return tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [values], tl.float32, is_pure=True, pack=1
        )
    else:
        return cast_to_float32(cast_from_float32(values, DTYPE, CONFIG), CONFIG)


@triton.jit
def prefetch_values(rows: Rows, column: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Prefetch up to `count` values of each row from `column` into the L2 cache. The row's first thread issues it.

    DRAM then stays busy while threads compute. A prefetch cannot make a later load stale, so it may precede
    `wait_for_previous_kernel` and fill the gap between two kernels.
    """
    if CONFIG.can_prefetch:
        size = tl.minimum(rows.width - column, count) * (rows.start.dtype.element_ty.primitive_bitwidth // 8)
        is_first_thread = tl.arange(0, CONFIG.tiling.thread_count) % CONFIG.tiling.threads_per_row == 0
        mask = rows.row_mask & is_first_thread & (size > 0)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r",
            [rows.start + column, size.to(tl.int32), mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
