"""Device functions that load a norm's weight, `ptrs.weight`."""

import triton
import triton.language as tl

from ..common import memory


@triton.jit
def locate_weight(ptrs: tl.tuple, params: tl.tuple, column: tl.tensor, CONFIG: tl.constexpr) -> memory.Rows:
    zeros = tl.zeros(column.shape, tl.int32)
    return memory.Rows(ptrs.weight + zeros, params.weight_stride, memory.get_row_width(params, CONFIG), zeros == 0)


@triton.jit
def load_weight(ptrs: tl.tuple, params: tl.tuple, column: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return a vector of `weight_offset + weight`, with zeros past the end of the row."""
    rows = locate_weight(ptrs, params, column, CONFIG)
    weight = memory.load_vector(rows, column, CONFIG)
    if CONFIG.row is not None and CONFIG.row.adds_weight_offset:
        if CONFIG.row.width % 8 == 0:
            weight += tl.where(column < rows.width, params.weight_offset, 0.0)[:, None]
        else:
            weight += tl.where(memory.compute_mask(rows, column, 8, CONFIG), params.weight_offset, 0.0)
    return weight


@triton.jit
def load_weight_chunks(
    ptrs: tl.tuple, params: tl.tuple, column: tl.tensor, MAX_COUNT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Return the weight's first `MAX_COUNT` chunks in a tile, or an empty tuple if there is no weight."""
    chunks = ()
    if ptrs.weight is not None:
        for i in tl.static_range(min(MAX_COUNT, CONFIG.tiling.chunk_count)):
            chunks = chunks + (load_weight(ptrs, params, column + i * CONFIG.tiling.chunk_width, CONFIG),)
    return chunks
