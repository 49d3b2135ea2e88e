"""The device function that finishes a tile of a GEMM."""

import triton
import triton.language as tl

from ..common import memory


@triton.jit
def store_output(
    ptrs: tl.tuple,
    params: tl.tuple,
    total: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Apply the second-level scales, the output scale and the bias to `total`, and store it where `mask` is true.

    `a_row` and `b_row` broadcast to the shape of `total`. A rebased operand's block scales include its row scale.
    """
    if ptrs.a_row_scale is not None and not CONFIG.a.codec.layout.is_rebased:
        total *= tl.load(ptrs.a_row_scale + a_row, a_row < params.m)
    elif ptrs.a_tensor_scale is not None:
        total *= tl.load(ptrs.a_tensor_scale)
    if ptrs.b_tensor_scale is not None:
        total *= tl.load(ptrs.b_tensor_scale)
    if ptrs.output_scale is not None:
        total *= tl.load(ptrs.output_scale + b_row, b_row < params.n)
    if ptrs.bias is not None:
        total += memory.cast_to_float32(tl.load(ptrs.bias + b_row, b_row < params.n), CONFIG)
    store_mask = mask & (a_row < params.m) & (b_row < params.n)
    address = ptrs.out + memory.multiply_wide(a_row, params.n) + b_row
    tl.store(address, memory.cast_from_float32(total, ptrs.out.dtype.element_ty, CONFIG), store_mask)
