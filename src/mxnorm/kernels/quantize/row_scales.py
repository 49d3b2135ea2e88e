"""Device functions for a second-level scale for each row, in a CTA that holds whole rows.

Above E4M3 block scales, a row scale is a float32. In the rebased layout it is the bits of one: see rebased_blocks.py.
"""

import triton
import triton.language as tl

from ..common import reductions, scales
from ..common.elements import SIGN, cast_from_bits, cast_to_bits
from ..common.memory import Position
from . import rebased_blocks


@triton.jit
def compute_amax_bits(chunks: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the bits of each thread's maximum magnitude. NaN is the highest if rebased, and is otherwise ignored."""
    if CONFIG.rebase is None:
        amax_bits = cast_to_bits(reductions.compute_thread_amax(chunks, CONFIG))
    else:
        amax_bits = tl.zeros((CONFIG.tiling.thread_count,), tl.int32)
        for i in tl.static_range(len(chunks)):
            vector_amax = reductions.compute_block_amax(chunks[i], 8, CONFIG)
            amax_bits = tl.maximum(amax_bits, cast_to_bits(vector_amax) & ~SIGN)
    return amax_bits


@triton.jit
def compute_row_scale(amax_bits: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Reduce `amax_bits` along each row, and return the row's scale as the reference back end computes it."""
    amax = cast_from_bits(reductions.compute_row_max(amax_bits, CONFIG))
    if CONFIG.rebase is None:
        return scales.compute_tensor_scale(tl.maximum(amax, scales.MIN_TENSOR_SCALE), CONFIG)
    else:
        return rebased_blocks.compute_row_scale(amax, CONFIG)


@triton.jit
def store_row_scale(
    ptrs: tl.tuple, params: tl.tuple, position: Position, row_scale: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if CONFIG.rebase is None:
        tl.store(ptrs.row_scale + position.row, row_scale, position.row_mask & (position.column == 0))
    else:
        mask = (position.row < params.row_count) & (position.column == 0)
        tl.store(rebased_blocks.cast_to_word_pointer(ptrs.row_scale) + position.row, row_scale, mask)
        tl.debug_barrier()  # so that this store precedes another thread's store of the row's flag
