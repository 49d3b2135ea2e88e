"""Kernels for the backward pass of h = activation(gate) * up, which write quantised operands and nothing else.

From one read of a 2-D tile of gate, up and h's gradient, `gated_gradients_kernel` computes the tiles of d_gate, d_up
and h, and stores [d_gate | d_up] in both directions and h column-wise. For the rebased layout,
`clear_gated_scales_kernel` first sets all the row scales to zero, and `gated_amax_kernel` computes the same tiles to
raise them.

`ptrs` has the fields of `GatedGradientPointers`, and `CONFIG` is a `GatedGradientConfig`.

Grid: one CTA for each tile of h. `clear_gated_scales_kernel` has one for each `CLEAR_SIZE` scales.
Synchronisation: `gated_amax_kernel`'s CTAs combine their results with an atomic maximum. None waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import activations, control, memory, reductions
from ..common.memory import Position, Rows
from . import row_amax, tile_2d, tile_2d_input, transforms
from .tile_2d_input import Origin


class _Results(NamedTuple):
    """Vectors of each result, with +0 outside the matrix."""

    gate_grad: tl.tensor
    up_grad: tl.tensor
    h: tl.tensor  # in the dtype of gate and up, in which it may take half the registers


class _InputRows(NamedTuple):
    gate: Rows
    up: Rows
    grad: Rows


class _ColumnwisePointers(NamedTuple):
    """The fields of `QuantizePointers` that `tile_2d.quantize_copy` reads for a column-wise copy."""

    column_data: tl.tensor
    column_scale: tl.tensor
    column_row_scale: tl.tensor


class _MatrixShape(NamedTuple):
    """Likewise, the fields of `QuantizeParams`."""

    row_count: tl.tensor
    width: tl.tensor


@triton.jit
def clear_gated_scales_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    control.release_next_kernel_and_wait(CONFIG)
    index = row_amax.locate_cleared_scales(params)
    row_amax.clear_row_scales(ptrs.row_scale, index, params.row_count)
    row_amax.clear_row_scales(ptrs.column_row_scale, index, 2 * params.width)
    row_amax.clear_row_scales(ptrs.h_row_scale, index, params.width)


@triton.jit
def gated_amax_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """Iterate over the tile's rows. Each thread keeps the running amax of its 8 columns of each result."""
    TILING: tl.constexpr = CONFIG.tiling
    # In reverse order: the previous kernel left the gradient's end in the L2 cache, and the next one reads its start.
    tile = params.tile_count - 1 - tl.program_id(0).to(params.row_count.dtype)
    origin = _start_tile(ptrs, params, tile, tile - params.prefetch_distance, CONFIG)
    thread_row, thread_column = memory.locate_thread(0, CONFIG)
    gate_amax = tl.zeros((TILING.thread_count, 8), tl.float32)
    up_amax, h_amax = gate_amax, gate_amax
    for offset in range(0, CONFIG.tile_2d.rows, TILING.chunk_count * TILING.rows):
        first_row, vector_amaxes = origin.row + offset + thread_row, ()
        for i in tl.static_range(TILING.chunk_count):
            row = first_row + i * TILING.rows
            position = Position(row, row < params.row_count, origin.column + thread_column)
            results = _compute_results(ptrs, params, position, CONFIG)
            gate_amax = reductions.merge_amax(gate_amax, results.gate_grad)
            up_amax = reductions.merge_amax(up_amax, results.up_grad)
            h_amax = reductions.merge_amax(h_amax, memory.cast_to_float32(results.h, CONFIG))
            magnitudes = reductions.merge_amax(tl.abs(results.gate_grad), results.up_grad)
            vector_amaxes = vector_amaxes + (reductions.compute_block_amax(magnitudes, TILING.chunk_width, CONFIG),)
        # After all the loads, which the compiler would not move above an atomic.
        if ptrs.row_scale is not None:
            for i in tl.static_range(TILING.chunk_count):
                row, is_first_thread = first_row + i * TILING.rows, thread_column == 0
                row_amax.publish_amax(
                    ptrs.row_scale, row, params.row_count, vector_amaxes[i], is_first_thread, CONFIG.grad_rowwise
                )
    if ptrs.column_row_scale is not None:
        _raise_column_scales(ptrs.column_row_scale, params, origin, gate_amax, CONFIG.grad_columnwise)
        _raise_column_scales(ptrs.column_row_scale + params.width, params, origin, up_amax, CONFIG.grad_columnwise)
        _raise_column_scales(ptrs.h_row_scale, params, origin, h_amax, CONFIG.h_columnwise)


@triton.jit
def _raise_column_scales(
    pointer: tl.tensor, params: tl.tuple, origin: Origin, thread_amax: tl.tensor, CONFIG: tl.constexpr
) -> None:
    by_column = thread_amax.reshape(CONFIG.tiling.rows, CONFIG.tiling.chunk_width).trans()
    row_amax.raise_row_scales(pointer, origin.column, params.width, by_column, CONFIG)


@triton.jit
def gated_gradients_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    tile = tl.program_id(0).to(params.row_count.dtype)
    origin = _start_tile(ptrs, params, tile, tile + params.prefetch_distance, CONFIG)
    width = (params.width >> 7) * 128  # in a form from which the compiler can infer the alignment of the stores
    grad_shape, h_shape = _MatrixShape(params.row_count, 2 * width), _MatrixShape(params.row_count, width)
    h_ptrs = _ColumnwisePointers(ptrs.h_data, ptrs.h_scale, ptrs.h_row_scale)
    up_origin = Origin(origin.row, origin.column + width)

    results = _compute_results(ptrs, params, tile_2d_input.locate_vectors(params, origin, CONFIG), CONFIG)
    # Between the barriers of the stores, each of these loads would stall the whole CTA. Before the inputs' loads,
    # they would make Triton compute each block's scale in all of the block's threads.
    row_scale = _load_row_scale(ptrs, grad_shape, origin, False, CONFIG.grad_rowwise)
    gate_scale = _load_row_scale(ptrs, grad_shape, origin, True, CONFIG.grad_columnwise)
    up_scale = _load_row_scale(ptrs, grad_shape, up_origin, True, CONFIG.grad_columnwise)
    h_scale = _load_row_scale(h_ptrs, h_shape, origin, True, CONFIG.h_columnwise)

    # Reducing both gradients here makes ptxas compute them before the first barrier. It would otherwise keep their
    # factors in registers, and spill.
    gate_amax = _compute_rowwise_amax(results.gate_grad, CONFIG.grad_rowwise)
    up_amax = _compute_rowwise_amax(results.up_grad, CONFIG.grad_rowwise)
    h = memory.cast_to_float32(results.h, CONFIG)
    _store_operand(h_ptrs, h_shape, origin, h, None, h_scale, True, CONFIG.h_columnwise)
    _store_operand(ptrs, grad_shape, origin, results.gate_grad, gate_amax, row_scale, False, CONFIG.grad_rowwise)
    _store_operand(ptrs, grad_shape, origin, results.gate_grad, None, gate_scale, True, CONFIG.grad_columnwise)
    _store_operand(ptrs, grad_shape, up_origin, results.up_grad, up_amax, row_scale, False, CONFIG.grad_rowwise)
    _store_operand(ptrs, grad_shape, up_origin, results.up_grad, None, up_scale, True, CONFIG.grad_columnwise)


@triton.jit
def _compute_rowwise_amax(vectors: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the amax of each of a tile's row-wise blocks or, if the operand is omitted, a value that is not used."""
    amax = tl.zeros((), tl.float32)
    if CONFIG is not None:
        blocks = tile_2d.split_into_blocks(tile_2d_input.arrange_tile(vectors, CONFIG), CONFIG.codec.block)
        amax = reductions.compute_block_amax(blocks, CONFIG.codec.block, CONFIG)
    return amax


@triton.jit
def _load_row_scale(
    ptrs: tl.tuple, shape: _MatrixShape, origin: Origin, IS_COLUMNWISE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the row scale of each of the tile's blocks or, if the operand has none, a value that is not used."""
    scale = tl.full((), 1.0, tl.float32)
    if CONFIG is not None:
        scale = tile_2d.load_second_level_scale(ptrs, shape, origin, scale, IS_COLUMNWISE, CONFIG)
    return scale


@triton.jit
def _store_operand(
    ptrs: tl.tuple,
    shape: _MatrixShape,
    origin: Origin,
    vectors: tl.tensor,
    amax: tl.tensor,
    row_scale: tl.tensor,
    IS_COLUMNWISE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Encode and store a tile's `vectors` in one direction. `CONFIG` is the operand's, or None if it is omitted."""
    if CONFIG is not None:
        y = tile_2d_input.arrange_tile(vectors, CONFIG)
        tile_2d.quantize_copy(ptrs, shape, origin, y, amax, row_scale, IS_COLUMNWISE, CONFIG)


@triton.jit
def _compute_results(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> _Results:
    rows = _locate_inputs(ptrs, params, position, CONFIG)
    gate = memory.load_vector(rows.gate, position.column, CONFIG)
    up = memory.load_vector(rows.up, position.column, CONFIG)
    grad = memory.load_vector(rows.grad, position.column, CONFIG)
    activated = activations.evaluate_activation(gate, CONFIG.activation, CONFIG)
    h = transforms.multiply_rounded(activated.value, up, ptrs.gate_up.dtype.element_ty, CONFIG)
    return _Results(gate_grad=grad * up * activated.derivative, up_grad=grad * activated.value, h=h)


@triton.jit
def _locate_inputs(ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr) -> _InputRows:
    gate = memory.locate_strided_rows(ptrs.gate_up, params.gate_up_strides, position, params, CONFIG)
    up_offset = gate.width if CONFIG.is_vectorized else memory.multiply_wide(gate.width, gate.column_stride)
    up = Rows(gate.start + up_offset, gate.column_stride, gate.width, gate.row_mask)
    return _InputRows(gate, up, memory.locate_strided_rows(ptrs.grad, params.grad_strides, position, params, CONFIG))


@triton.jit
def _start_tile(
    ptrs: tl.tuple, params: tl.tuple, tile: tl.tensor, next_tile: tl.tensor, CONFIG: tl.constexpr
) -> Origin:
    control.prefetch_and_wait(_prefetch_segments, ptrs, params, tile, next_tile, CONFIG)
    return tile_2d_input.locate_tile(params, tile // params.tiles_per_row, tile % params.tiles_per_row, CONFIG)


@triton.jit
def _prefetch_segments(ptrs: tl.tuple, params: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG.can_prefetch and params.prefetch_distance > 0:
        position = tile_2d_input.locate_segments(params, tile, CONFIG)
        rows = _locate_inputs(ptrs, params, position, CONFIG)
        for i in tl.static_range(len(rows)):
            memory.prefetch_values(rows[i], position.column, params.prefetch_length, CONFIG)
