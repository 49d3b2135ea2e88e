"""Device functions that decode a quantised matrix, one tile at a time, into operands of the bfloat16 tensor cores.

Each thread loads 16 bytes of a row, and a *quad* of four threads loads `CONFIG.quad_width` consecutive columns. The
tensor cores expect other columns from each thread. As a sum may be taken in any order, the columns are permuted and no
value moves between threads. Both operands of a GEMM must be permuted alike, by `permute_columns`.

`OPERAND` is `CONFIG.a` or `CONFIG.b`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import elements, layouts, scales
from ..common.layouts import QuantizedMatrix, QuantizedRows


class TileReader(NamedTuple):
    """A tile's rows, repeated for each quad in a step of `CONFIG.block_k` columns."""

    rows: QuantizedRows
    offset: tl.tensor  # the quad's first column within a step


@triton.jit
def make_reader(matrix: QuantizedMatrix, row: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr) -> TileReader:
    ROWS: tl.constexpr = row.shape[0]
    WARPS: tl.constexpr = CONFIG.warp_count
    QUADS: tl.constexpr = CONFIG.block_k // CONFIG.quad_width
    if ROWS // (16 * WARPS):
        # Triton assigns 8 rows to each warp in rotation, and the tensor cores expect 16 from each.
        row = row.reshape(ROWS // (16 * WARPS), WARPS, 2, 8).permute(0, 2, 1, 3).reshape(ROWS)
    row = tl.broadcast_to(row[None, :], (QUADS, ROWS)).reshape(QUADS * ROWS, 1)
    rows = layouts.locate_rows(matrix, row, row < matrix.row_count, OPERAND)
    return TileReader(rows, tl.arange(0, QUADS * ROWS)[:, None] // ROWS * CONFIG.quad_width)


@triton.jit
def load_scales(reader: TileReader, start: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Load a step's stored scales. Each thread loads those of its own columns, even if another loads the same."""
    column = start + reader.offset + tl.arange(0, 4)[None, :] * (CONFIG.quad_width // 4)
    block_scale = _load_scale(reader.rows, column, OPERAND)
    if OPERAND.codec.block < CONFIG.quad_width // 4:
        block_scale = tl.join(block_scale, _load_scale(reader.rows, column + OPERAND.codec.block, OPERAND))
    return block_scale.reshape(column.shape[0], max(4, CONFIG.quad_width // OPERAND.codec.block))


@triton.jit
def _load_scale(rows: QuantizedRows, column: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The load is 1-D, so that Triton assigns each scale to the thread that has its columns."""
    block = column // OPERAND.codec.block
    COUNT: tl.constexpr = column.shape[0] * 4
    address = layouts.locate_scale(rows, block, OPERAND).reshape(COUNT)
    return tl.load(address, (rows.row_mask & (block < rows.block_count)).reshape(COUNT), 0)


@triton.jit
def load_values(
    reader: TileReader, start: tl.tensor, block_scale: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the (rows, block_k) values from column `start`, times `block_scale` unless that is None."""
    CODEC: tl.constexpr = OPERAND.codec
    QUAD_WIDTH: tl.constexpr = CONFIG.quad_width
    rows, quad_start = reader.rows, start + reader.offset
    if CODEC.element.per_byte == 2:
        word = quad_start // 8 + tl.arange(0, QUAD_WIDTH // 8)[None, :]
        mask = rows.row_mask & (word < rows.block_count * (CODEC.block // 8))
        values = elements.decode_fp4_words(tl.load(rows.data.to(tl.pointer_type(tl.uint32)) + word, mask, 0), OPERAND)
    else:
        column = quad_start + tl.arange(0, QUAD_WIDTH)[None, :]
        codes = tl.load(rows.data + column, rows.row_mask & (column < rows.block_count * CODEC.block), 0)
        values = elements.decode_elements(codes, CODEC.element, OPERAND)
    if block_scale is not None:
        scale = scales.decode_scales(block_scale, OPERAND)
        if not CODEC.has_fp32_scales:
            scale = scale.to(values.dtype)  # exact, as is the multiplication
        by_scale = values.reshape(block_scale.shape[0], block_scale.shape[1], QUAD_WIDTH // block_scale.shape[1])
        values = (by_scale * scale[:, :, None]).reshape(block_scale.shape[0], QUAD_WIDTH)

    WARPS: tl.constexpr = CONFIG.warp_count
    QUADS: tl.constexpr = CONFIG.block_k // QUAD_WIDTH
    ROWS: tl.constexpr = values.shape[0] // QUADS
    if ROWS // (16 * WARPS):
        by_warp = values.reshape(QUADS, ROWS // (16 * WARPS), 2, WARPS, 8, QUAD_WIDTH)
        return by_warp.permute(1, 3, 2, 4, 0, 5).reshape(ROWS, CONFIG.block_k)
    else:
        return values.reshape(QUADS, ROWS, QUAD_WIDTH).permute(1, 0, 2).reshape(ROWS, CONFIG.block_k)


@triton.jit
def permute_columns(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Permute each quad's columns, so that its four threads hold two columns each in rotation."""
    by_quad = values.reshape(values.shape[0], CONFIG.block_k // CONFIG.quad_width, 4, CONFIG.quad_width // 8, 2)
    return by_quad.permute(0, 1, 3, 2, 4).reshape(values.shape[0], CONFIG.block_k)


@triton.jit
def load_operand(
    reader: TileReader, start: tl.tensor, block_scale: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """`load_values`, for `tl.dot`. The values stay float32 in the interpreter, which multiplies bfloat16 wrongly."""
    values = load_values(reader, start, block_scale, OPERAND, CONFIG)
    return permute_columns(values.to(tl.bfloat16) if CONFIG.arch else values, CONFIG)


@triton.jit
def get_aligned_k(params: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return K in a form from which the compiler can infer the alignment of rows."""
    return (params.k >> 7) * 128 if CONFIG.is_width_aligned else params.k
