"""`prologue_kernel` computes what all the CTAs of the next kernel share.

That is a tensor scale that follows from the norm's weight, and scratch memory that holds every rstd or only zeros.

Grid: one CTA for each tile of rows if it computes rstd, and otherwise from 1 to 32 CTAs.
Synchronisation: none between CTAs.
"""

import triton
import triton.language as tl

from ..common import control
from . import tensor_scales, tile_2d_input, transforms

# The words that a CTA sets to zero with one store.
CLEAR_SIZE = tl.constexpr(1024)


@triton.jit
def prologue_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    row_tile = tl.program_id(0).to(params.row_count.dtype)
    if CONFIG.uses_work_counter and params.is_precomputed:
        transforms.prefetch_rows(ptrs, params, row_tile, CONFIG)
    control.release_next_kernel_and_wait(CONFIG)
    if CONFIG.tensor_scale_source == "bound":
        if row_tile == 0:
            tensor_scales.compute_bound_scale(ptrs, params, CONFIG)
    if CONFIG.uses_work_counter and params.is_precomputed:
        tile_2d_input.publish_rstd(ptrs, params, row_tile, CONFIG)
    elif ptrs.scratch is not None:
        start = tl.program_id(0).to(params.scratch_size.dtype) * CLEAR_SIZE
        while start < params.scratch_size:
            word = start + tl.arange(0, CLEAR_SIZE)
            tl.store(ptrs.scratch + word, 0, word < params.scratch_size)
            start += tl.num_programs(0) * CLEAR_SIZE
