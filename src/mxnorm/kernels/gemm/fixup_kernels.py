"""Kernels that compute the flagged rows of a rebased GEMM again, exactly, after cuBLAS. See core/rebasing.py.

A tile is `CONFIG.block_m` flagged rows of one operand by `CONFIG.block_n` rows of the other. A few flagged rows make
too few tiles to fill the GPU, so `fixup_kernel` then splits a long K among up to `params.split_k` CTAs, and
`reduce_fixup_kernel` adds their partial sums.

The rows of a are tokens, so their results must not depend on how many are flagged. Their sums are therefore cut into
segments by the shapes alone, and the segments are added in order, whether one CTA computes them or several.

Grid: one CTA for each SM, in both kernels. The CTAs stride over the work items.
Synchronisation: none between CTAs. The host never learns which rows are flagged: every CTA scans the row scales, and
returns at once if none is negative. Otherwise every CTA writes the same values to `ptrs.scratch`, which lists a's
flagged rows, then b's, and ends with the two counts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import control
from ..common.control import dynamic_range
from ..common.elements import cast_to_bits
from ..common.layouts import QuantizedMatrix
from . import epilogue, operands

SCAN_SIZE = tl.constexpr(2048)
REDUCE_CTAS = tl.constexpr(8)  # the CTAs that add the partial sums of one tile

# `ptrs.partial_sums` holds this many tiles for each CTA: one for b's flagged rows, and the rest for a's.
PARTIAL_TILES_PER_CTA = tl.constexpr(3)


class Workload(NamedTuple):
    """The work for one operand's flagged rows."""

    flagged_rows: tl.tensor  # pointer to their indices
    flagged_count: tl.tensor
    group_count: tl.tensor  # of `block_m` flagged rows
    tile_count: tl.tensor
    segment_count: tl.tensor  # in each tile's sum
    split_k: tl.tensor  # work items for each tile: `segment_count` if their partial sums fit in memory, or else 1


class TileRows(NamedTuple):
    flagged: tl.tensor
    other: tl.tensor  # of the other operand


@triton.jit
def fixup_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    control.wait_for_previous_kernel(CONFIG)
    a_signs, b_signs = _scan_signs(ptrs.a_row_scale, params.m), _scan_signs(ptrs.b_row_scale, params.n)
    a_count, b_count = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    if tl.min(a_signs) < 0:
        a_count = _recompute_flagged_rows(ptrs, params, IS_A=True, CONFIG=CONFIG)
    if tl.min(b_signs) < 0:
        b_count = _recompute_flagged_rows(ptrs, params, IS_A=False, CONFIG=CONFIG)
    if tl.program_id(0) == 0:
        tl.store(_locate_counts(ptrs, params), a_count)
        tl.store(_locate_counts(ptrs, params) + 1, b_count)


@triton.jit
def reduce_fixup_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    control.wait_for_previous_kernel(CONFIG)
    a_count, b_count = tl.load(_locate_counts(ptrs, params)), tl.load(_locate_counts(ptrs, params) + 1)
    if a_count > 0:
        _reduce_partial_sums(ptrs, params, a_count, IS_A=True, CONFIG=CONFIG)
    if b_count > 0:
        _reduce_partial_sums(ptrs, params, b_count, IS_A=False, CONFIG=CONFIG)


@triton.jit
def _scan_signs(row_scale: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Return integers of which at least one is negative if any row is flagged."""
    signs = tl.zeros((SCAN_SIZE,), tl.int32)
    for start in dynamic_range(0, row_count, 4 * SCAN_SIZE):
        for i in tl.static_range(4):
            row = start + i * SCAN_SIZE + tl.arange(0, SCAN_SIZE)
            signs |= cast_to_bits(tl.load(row_scale + row, row < row_count, 0.0))
    return signs


@triton.jit
def _list_flagged_rows(row_scale: tl.tensor, row_count: tl.tensor, flagged_rows: tl.tensor) -> tl.tensor:
    """Store the indices of the flagged rows in order, and return their count."""
    count = tl.zeros((), tl.int32)
    for start in dynamic_range(0, row_count, SCAN_SIZE):
        row = start + tl.arange(0, SCAN_SIZE)
        is_flagged = (tl.load(row_scale + row, row < row_count, 0.0) < 0).to(tl.int32)
        new_count = tl.sum(is_flagged)
        if new_count > 0:
            tl.store(flagged_rows + count + tl.cumsum(is_flagged) - 1, row, is_flagged > 0)
        count += new_count
    tl.debug_barrier()
    return count


@triton.jit
def _locate_counts(ptrs: tl.tuple, params: tl.tuple) -> tl.tensor:
    return ptrs.scratch + params.m + params.n


@triton.jit
def _plan_workload(
    ptrs: tl.tuple, params: tl.tuple, flagged_count: tl.tensor, IS_A: tl.constexpr, CONFIG: tl.constexpr
) -> Workload:
    group_count = tl.cdiv(flagged_count, CONFIG.block_m)
    tiles_per_group = tl.cdiv(params.n if IS_A else params.m, CONFIG.block_n)
    tile_count = group_count.to(tl.int64) * tiles_per_group
    cta_count = tl.num_programs(0)
    ctas_per_tile = cta_count // (tiles_per_group if IS_A else tile_count)
    segment_count = tl.maximum(tl.minimum(ctas_per_tile, params.split_k), 1).to(tl.int32)
    split_k = tl.where(tile_count * segment_count <= (PARTIAL_TILES_PER_CTA - 1) * cta_count, segment_count, 1)
    flagged_rows = ptrs.scratch if IS_A else ptrs.scratch + params.m
    return Workload(flagged_rows, flagged_count, group_count, tile_count, segment_count, split_k)


@triton.jit
def _load_tile_rows(
    work: Workload, tile: tl.tensor, offset: tl.tensor, padding_row: tl.tensor, CONFIG: tl.constexpr
) -> TileRows:
    """Return the tile's flagged rows, padded with `padding_row`, and the other operand's rows at `offset` in it."""
    index = (tile % work.group_count).to(tl.int32) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    flagged = tl.load(work.flagged_rows + index, index < work.flagged_count, padding_row)
    return TileRows(flagged, (tile // work.group_count).to(tl.int32) * CONFIG.block_n + offset)


@triton.jit
def _locate_partial_sums(
    ptrs: tl.tuple, work_id: tl.tensor, offset: tl.tensor, IS_A: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the addresses of a work item's partial sums, for the other operand's rows at `offset` in the tile."""
    index = work_id + tl.num_programs(0) if IS_A else work_id
    row_start = ptrs.partial_sums + (index * CONFIG.block_n + offset)[:, None] * CONFIG.block_m
    return row_start + tl.arange(0, CONFIG.block_m)[None, :]


@triton.jit
def _multiply_segment(
    ptrs: tl.tuple,
    params: tl.tuple,
    rows: TileRows,
    first_step: tl.tensor,
    step_count: tl.tensor,
    IS_A: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return a tile's (block_n, block_m) sums over at most `step_count` steps from `first_step`."""
    BLOCK_K: tl.constexpr = CONFIG.block_k
    FLAGGED: tl.constexpr = CONFIG.a if IS_A else CONFIG.b
    OTHER: tl.constexpr = CONFIG.b if IS_A else CONFIG.a
    end_step = tl.minimum(first_step + step_count, tl.cdiv(params.k, BLOCK_K))
    a = QuantizedMatrix(ptrs.a, ptrs.a_scale, params.m, params.k)
    b = QuantizedMatrix(ptrs.b, ptrs.b_scale, params.n, params.k)
    other = operands.make_reader(b if IS_A else a, rows.other, OTHER, CONFIG)
    flagged = operands.make_reader(a if IS_A else b, rows.flagged, FLAGGED, CONFIG)
    next_other_scale = operands.load_scales(other, first_step * BLOCK_K, OTHER, CONFIG)
    next_flagged_scale = operands.load_scales(flagged, first_step * BLOCK_K, FLAGGED, CONFIG)
    total = tl.zeros((CONFIG.block_n, CONFIG.block_m), tl.float32)
    for step in dynamic_range(first_step, end_step, num_stages=CONFIG.stage_count):
        start, other_scale, flagged_scale = step * BLOCK_K, next_other_scale, next_flagged_scale
        next_other_scale = operands.load_scales(other, start + BLOCK_K, OTHER, CONFIG)
        next_flagged_scale = operands.load_scales(flagged, start + BLOCK_K, FLAGGED, CONFIG)
        other_values = operands.load_operand(other, start, other_scale, OTHER, CONFIG)
        flagged_values = operands.load_operand(flagged, start, flagged_scale, FLAGGED, CONFIG)
        total = tl.dot(other_values, flagged_values.trans(), total)
    return total


@triton.jit
def _store_tile(
    ptrs: tl.tuple, params: tl.tuple, total: tl.tensor, rows: TileRows, IS_A: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    if IS_A:
        epilogue.store_output(ptrs, params, total, rows.flagged[None, :], rows.other[:, None], mask=True, CONFIG=CONFIG)
    else:
        # Where both rows are flagged, only a's pass stores the result, as the two could differ in the last bit.
        mask = cast_to_bits(tl.load(ptrs.a_row_scale + rows.other, rows.other < params.m, 0.0)) >= 0
        epilogue.store_output(ptrs, params, total, rows.other[:, None], rows.flagged[None, :], mask[:, None], CONFIG)


@triton.jit
def _recompute_flagged_rows(ptrs: tl.tuple, params: tl.tuple, IS_A: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Multiply one operand's flagged rows by all the other's rows, and return how many are flagged."""
    if IS_A:
        row_count, count = params.m, _list_flagged_rows(ptrs.a_row_scale, params.m, ptrs.scratch)
    else:
        row_count, count = params.n, _list_flagged_rows(ptrs.b_row_scale, params.n, ptrs.scratch + params.m)
    work = _plan_workload(ptrs, params, count, IS_A, CONFIG)
    segment_steps = tl.cdiv(tl.cdiv(params.k, CONFIG.block_k), work.segment_count)
    # The operands start from opposite ends of the grid, so that a few flagged rows in each are computed concurrently.
    work_id = (tl.program_id(0) if IS_A else tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    while work_id < work.tile_count * work.split_k:
        rows = _load_tile_rows(work, work_id // work.split_k, tl.arange(0, CONFIG.block_n), row_count, CONFIG)
        first_step = (work_id % work.split_k).to(tl.int32) * segment_steps
        if IS_A:
            total = tl.zeros((CONFIG.block_n, CONFIG.block_m), tl.float32)
            for segment in dynamic_range(0, work.segment_count // work.split_k):
                segment_start = first_step + segment * segment_steps
                total += _multiply_segment(ptrs, params, rows, segment_start, segment_steps, IS_A, CONFIG)
        else:
            total = _multiply_segment(ptrs, params, rows, first_step, segment_steps, IS_A, CONFIG)
        if work.split_k == 1:
            _store_tile(ptrs, params, total, rows, IS_A, CONFIG)
        else:
            tl.store(_locate_partial_sums(ptrs, work_id, tl.arange(0, CONFIG.block_n), IS_A, CONFIG), total)
        work_id += tl.num_programs(0)
    return count


@triton.jit
def _reduce_partial_sums(
    ptrs: tl.tuple, params: tl.tuple, flagged_count: tl.tensor, IS_A: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Add the partial sums in a fixed order, so that the result is the same on every run."""
    ROWS: tl.constexpr = CONFIG.block_n // REDUCE_CTAS
    work, work_id = _plan_workload(ptrs, params, flagged_count, IS_A, CONFIG), tl.program_id(0)
    while (work.split_k > 1) & (work_id < work.tile_count * REDUCE_CTAS):
        tile, offset = work_id // REDUCE_CTAS, work_id % REDUCE_CTAS * ROWS + tl.arange(0, ROWS)
        rows = _load_tile_rows(work, tile, offset, params.m if IS_A else params.n, CONFIG)
        total = tl.zeros((ROWS, CONFIG.block_m), tl.float32)
        for first_split in dynamic_range(0, work.split_k, 8):
            for i in tl.static_range(8):
                mask = tl.full(total.shape, first_split + i, tl.int32) < work.split_k
                address = _locate_partial_sums(ptrs, tile * work.split_k + first_split + i, offset, IS_A, CONFIG)
                total += tl.load(address, mask, 0.0)
        _store_tile(ptrs, params, total, rows, IS_A, CONFIG)
        work_id += tl.num_programs(0)
