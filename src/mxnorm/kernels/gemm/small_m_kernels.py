"""Kernels for the exact GEMM a @ b.T with a small M, whose time is that of reading b's stored bytes.

`pack_a_kernel` writes a to `ptrs.scratch` as bfloat16, in the column order of operands.py. `small_m_kernel` decodes b
in registers. Its tile is (block_n, block_m), as the tensor cores need the long side first. If K is split,
`reduce_split_k_kernel` adds the partial sums.

Grid: one CTA for each `PACK_ROWS` rows of each step along K; then one for each tile of each split; then one thread for
each output value.
Synchronisation: none between CTAs.
"""

import triton
import triton.language as tl

from ..common import control, layouts, memory
from ..common.control import dynamic_range
from ..common.layouts import QuantizedMatrix
from ..common.memory import multiply_wide
from . import epilogue, operands

PACK_ROWS = tl.constexpr(16)


@triton.jit
def _locate_packed(
    ptrs: tl.tuple, params: tl.tuple, TERM: tl.constexpr, row: tl.tensor, step: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the addresses of a step's columns in the packed copy of a, which is (terms, steps, M, block_k)."""
    BLOCK_K: tl.constexpr = CONFIG.block_k
    start = multiply_wide(TERM * tl.cdiv(params.k, BLOCK_K) + step, params.m) * BLOCK_K
    return ptrs.scratch + start + (row[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :])


@triton.jit
def pack_a_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """A value that bfloat16 cannot hold is stored as a sum of `CONFIG.term_count` terms."""
    BLOCK_K: tl.constexpr = CONFIG.block_k
    control.release_next_kernel_and_wait(CONFIG)
    step_count = tl.cdiv(params.k, BLOCK_K)
    step, row = tl.program_id(0) % step_count, tl.program_id(0) // step_count * PACK_ROWS + tl.arange(0, PACK_ROWS)
    row_mask = (row < params.m)[:, None]
    if CONFIG.a.codec is None:
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(ptrs.a + multiply_wide(row[:, None], params.k) + column, row_mask & (column < params.k), 0.0)
    else:
        a = QuantizedMatrix(ptrs.a, ptrs.a_scale, params.m, operands.get_aligned_k(params, CONFIG))
        reader = operands.make_reader(a, row, CONFIG.a, CONFIG)
        block_scale = operands.load_scales(reader, step * BLOCK_K, CONFIG.a, CONFIG)
        values = operands.load_values(reader, step * BLOCK_K, block_scale, CONFIG.a, CONFIG)
    values = operands.permute_columns(memory.cast_to_float32(values, CONFIG), CONFIG)
    for term in tl.static_range(CONFIG.term_count):
        rounded = memory.cast_from_float32(values, tl.bfloat16, CONFIG)
        tl.store(_locate_packed(ptrs, params, term, row, step, CONFIG), rounded, row_mask)
        values -= memory.cast_to_float32(rounded, CONFIG)


@triton.jit
def small_m_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    BLOCK_M: tl.constexpr = CONFIG.block_m
    BLOCK_N: tl.constexpr = CONFIG.block_n
    BLOCK_K: tl.constexpr = CONFIG.block_k
    B: tl.constexpr = CONFIG.b
    m_tile_count = tl.cdiv(params.m, BLOCK_M)
    m_tile, index = tl.program_id(0) % m_tile_count, tl.program_id(0) // m_tile_count
    split, first_b_row = index % params.split_k, (index // params.split_k).to(params.n.dtype) * BLOCK_N
    a_row, b_row = m_tile * BLOCK_M + tl.arange(0, BLOCK_M), first_b_row + tl.arange(0, BLOCK_N)
    first_step = split * params.steps_per_split
    end_step = tl.minimum(first_step + params.steps_per_split, tl.cdiv(params.k, BLOCK_K))
    if params.prefetches_b:
        _prefetch_segment(ptrs.b, params.n * params.k // B.codec.element.per_byte, CONFIG.vectorized)
        _prefetch_segment(ptrs.b_scale, params.n * params.k // B.codec.block, CONFIG.vectorized)
    control.wait_for_previous_kernel(CONFIG)

    matrix = QuantizedMatrix(ptrs.b, ptrs.b_scale, params.n, operands.get_aligned_k(params, CONFIG))
    reader = operands.make_reader(matrix, b_row, B, CONFIG)
    if B.codec.has_fp32_scales:
        # Multiplying the values by fp32 scales would round them, so the scales multiply each step's sum.
        rows = layouts.locate_rows(matrix, b_row, b_row < params.n, B)
    else:
        next_scale = operands.load_scales(reader, first_step * BLOCK_K, B, CONFIG)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in dynamic_range(first_step, end_step, num_stages=CONFIG.stage_count):
        start = step * BLOCK_K
        if B.codec.has_fp32_scales:
            b = operands.load_operand(reader, start, None, B, CONFIG)
            block_scale = tl.load(layouts.locate_scale(rows, start // B.codec.block, B), rows.row_mask, 0.0)
            step_sum = _accumulate_terms(ptrs, params, tl.zeros(total.shape, tl.float32), b, a_row, step, CONFIG)
            total += step_sum * block_scale[:, None]
        else:
            # Load the scales one step ahead, as Triton does not pipeline loads this small.
            block_scale = next_scale
            next_scale = operands.load_scales(reader, start + BLOCK_K, B, CONFIG)
            b = operands.load_operand(reader, start, block_scale, B, CONFIG)
            total = _accumulate_terms(ptrs, params, total, b, a_row, step, CONFIG)

    a_row, b_row = a_row[None, :], b_row[:, None]
    if ptrs.partial_sums is None:
        epilogue.store_output(ptrs, params, total, a_row, b_row, mask=True, CONFIG=CONFIG)
    else:
        mask = (a_row < params.m) & (b_row < params.n)
        tl.store(ptrs.partial_sums + multiply_wide(split * params.m + a_row, params.n) + b_row, total, mask)


@triton.jit
def _prefetch_segment(pointer: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Prefetch `count` values from `pointer`, with one contiguous segment for each warp in the grid."""
    warp, _ = memory.locate_thread(tl.program_id(0), CONFIG)
    length = tl.cdiv(count, tl.num_programs(0) * CONFIG.warp_count * 128) * 128
    values = memory.Rows(pointer, column_stride=1, width=count & -16, row_mask=warp >= 0)
    memory.prefetch_values(values, warp * length, length, CONFIG)


@triton.jit
def _accumulate_terms(
    ptrs: tl.tuple,
    params: tl.tuple,
    total: tl.tensor,
    b: tl.tensor,
    a_row: tl.tensor,
    step: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    for term in tl.static_range(CONFIG.term_count):
        a = tl.load(_locate_packed(ptrs, params, term, a_row, step, CONFIG), (a_row < params.m)[:, None], 0.0)
        total = tl.dot(b, (a if CONFIG.arch else memory.cast_to_float32(a, CONFIG)).trans(), total)
    return total


@triton.jit
def reduce_split_k_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """Add the partial sums in a fixed order, so that the result is the same on every run."""
    control.wait_for_previous_kernel(CONFIG)
    count = params.m * params.n
    index = tl.program_id(0) * CONFIG.tiling.thread_count + tl.arange(0, CONFIG.tiling.thread_count)
    total = tl.zeros(index.shape, tl.float32)
    for first_split in dynamic_range(0, params.split_k, 8):
        split = first_split + tl.arange(0, 8)[:, None]
        address = ptrs.partial_sums + split * count + index
        total += tl.sum(tl.load(address, (split < params.split_k) & (index < count), 0.0), 0)
    epilogue.store_output(ptrs, params, total, index // params.n, index % params.n, mask=True, CONFIG=CONFIG)
