"""The pipeline's last stage, for every kernel: store encoded blocks in the output's layout."""

import triton
import triton.language as tl

from ..common import layouts, memory
from ..common.elements import SIGN
from ..common.layouts import QuantizedMatrix
from ..common.memory import Position
from . import rebased_blocks
from .encoding import EncodedBlocks


@triton.jit
def locate_output(
    ptrs: tl.tuple, params: tl.tuple, position: Position, CONFIG: tl.constexpr, IS_COLUMNWISE: tl.constexpr = False
) -> tl.tuple:
    """Return each thread's row of an output, for `store_blocks`. A column-wise `position` is in the transpose."""
    width = memory.get_row_width(params, CONFIG)
    if CONFIG.fake_quantize_limit is not None:
        return memory.locate_dense_rows(ptrs.out, position, params, CONFIG)
    else:
        if IS_COLUMNWISE:
            matrix = QuantizedMatrix(ptrs.column_data, ptrs.column_scale, row_count=width, width=params.row_count)
        else:
            matrix = QuantizedMatrix(ptrs.data, ptrs.scale, row_count=params.row_count, width=width)
        return layouts.locate_rows(matrix, position.row, position.row_mask, CONFIG.storage, IS_COLUMNWISE)


@triton.jit
def store_blocks(
    ptrs: tl.tuple,
    output: tl.tuple,
    column: tl.tensor,
    blocks: EncodedBlocks,
    second_level_scale: tl.tensor,
    CONFIG: tl.constexpr,
    IS_COLUMNWISE: tl.constexpr = False,
) -> None:
    """Store `blocks` at `column` of `output`. In the rebased layout, flag each row that has an out-of-range block."""
    if CONFIG.fake_quantize_limit is not None:
        memory.store_vector(output, column, blocks.data, CONFIG)
    elif IS_COLUMNWISE and CONFIG.rebase is None:
        layouts.store_scales(output, column, blocks.block_scale, CONFIG)
        layouts.store_data(output, column, blocks.data, CONFIG)
    else:
        layouts.store_data(output, column, blocks.data, CONFIG.storage)
        layouts.store_scales(output, column, blocks.block_scale, CONFIG.storage)
    if CONFIG.rebase is not None:
        row_scale = rebased_blocks.cast_to_word_pointer(ptrs.column_row_scale if IS_COLUMNWISE else ptrs.row_scale)
        tl.store(row_scale + output.row, second_level_scale | SIGN, blocks.is_out_of_range & output.row_mask)


@triton.jit
def clear_scale_padding(ptrs: tl.tuple, params: tl.tuple, work_id: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Run one of the work items that follow the tiles, which set the scales of the padding rows to zero."""
    index = work_id - params.tile_count
    layouts.clear_padding_rows(ptrs.scale, index, params.row_count, memory.get_row_width(params, CONFIG), CONFIG)
