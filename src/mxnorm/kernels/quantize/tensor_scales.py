"""Device functions that obtain the tensor scale from `CONFIG.tensor_scale_source`. CTA 0 also stores it."""

import triton
import triton.language as tl

from ..common import memory, reductions, scales
from ..common.elements import MAX_FINITE, cast_from_bits, make_nan
from ..norm import weights


@triton.jit
def load_tensor_scale(ptrs: tl.tuple, scalar: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the tensor scale or, if there is none, a value that is not used."""
    if CONFIG.tensor_scale_source == "bound":
        scale = tl.load(ptrs.tensor_scale)  # from the prologue
    elif CONFIG.tensor_scale_source == "amax":
        scale = scales.compute_tensor_scale(cast_from_bits(tl.load(ptrs.scratch)), CONFIG)
    elif CONFIG.tensor_scale_source == "tensor":
        scale = memory.cast_to_float32(tl.load(ptrs.user_scale), CONFIG)
        scale = tl.where((scale >= scales.MIN_TENSOR_SCALE) & (scale <= MAX_FINITE), scale, make_nan())
    else:
        scale = tl.full((), scalar, tl.float32)
    if ptrs.tensor_scale is not None and CONFIG.tensor_scale_source != "bound":
        tl.store(ptrs.tensor_scale, scale, tl.program_id(0) == 0)
    return scale


@triton.jit
def compute_bound_scale(ptrs: tl.tuple, params: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the tensor scale that covers every value that the norm and its weight can produce."""
    weight_amax = tl.full((), 1.0, tl.float32)
    if ptrs.weight is not None and not CONFIG.transform.fold_norm_weight:
        weight_amax = tl.zeros((), tl.float32)
        _, column = memory.locate_thread(0, CONFIG)
        for tile in range(CONFIG.row.tile_count):
            tile_column = column + tile * CONFIG.tiling.tile_width
            chunks = weights.load_weight_chunks(ptrs, params, tile_column, CONFIG.tiling.chunk_count, CONFIG)
            weight_amax = tl.maximum(weight_amax, reductions.compute_cta_amax(chunks, CONFIG))
    scale = scales.compute_tensor_scale(weight_amax * CONFIG.transform.norm.output_bound, CONFIG)
    tl.store(ptrs.tensor_scale, scale, tl.program_id(0) == 0)
    return scale
