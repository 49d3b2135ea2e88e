"""Device functions for block scales and second-level scales. They match reference/scales.py bit for bit."""

import triton
import triton.language as tl

from ...core import formats
from . import elements
from .elements import MAX_FINITE, cast_from_bits, cast_to_bits, make_nan

MIN_TENSOR_SCALE = tl.constexpr(formats.MIN_TENSOR_SCALE)


@triton.jit
def _invert_scale(scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `1 / scale`, correctly rounded, unlike Triton's `/`. `scale` is at least 2^-126; zero gives any value."""
    if not CONFIG.arch:
        return tl.div_rn(1.0, scale)
    elif CONFIG.codec.element.max >= 6 and not CONFIG.codec.has_user_scale:
        # These scales are under 2^126, where rcp.rn is exactly this sequence. Its branch for the rest costs registers.
        estimate = elements.approximate_reciprocal(scale)
        return tl.fma(estimate, tl.fma(scale, estimate, -1.0) * -1.0, estimate)
    else:
        nonzero = tl.where(scale == 0, 1.0, scale)  # zero would take rcp.rn's slow path
        return tl.inline_asm_elementwise("rcp.rn.f32 $0, $1;", "=f,f", [nonzero], tl.float32, is_pure=True, pack=1)


@triton.jit
def compute_tensor_scale(amax: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    quotient = tl.div_rn(tl.minimum(amax, MAX_FINITE), CONFIG.codec.scaled_max)
    return tl.where(amax == 0, 1.0, tl.maximum(quotient, MIN_TENSOR_SCALE))


@triton.jit
def encode_scales(amax: tl.tensor, tensor_scale: tl.tensor, CONFIG: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Return each block's stored scale (uint8 or float32) and `inv_scale`, which is NaN if `amax` is not finite."""
    ELEMENT: tl.constexpr = CONFIG.codec.element
    if CONFIG.codec.scale == "e8m0":
        is_finite = amax <= MAX_FINITE
        bits = cast_to_bits(amax)
        if ELEMENT.emax == 0:
            # Only for these elements can a subnormal amax reach byte 1, so give it an exponent field of its own.
            bits = tl.where(bits < 0x800000, 2 * bits - 0x800000, bits)
        byte = tl.maximum(((bits + CONFIG.codec.exponent_carry) >> 23) - ELEMENT.emax, 0)
        if ELEMENT.emax > 1:
            inv_scale = cast_from_bits((254 - byte) << 23)
        else:
            byte = tl.minimum(byte, 254)
            inv_scale = _decode_exponent(254 - byte)
        block_scale, inv_scale = tl.where(is_finite, byte, 255).to(tl.uint8), tl.where(is_finite, inv_scale, make_nan())
    elif CONFIG.codec.scale == "e4m3":
        # Zero times an infinity is NaN, which then propagates to `inv_scale`.
        unrounded = tl.fma(amax, 0.0, amax) * (_invert_scale(tensor_scale, CONFIG) * (1 / ELEMENT.max))
        block_scale = elements.encode_elements(unrounded, CONFIG.codec.e4m3, CONFIG)
        scale = elements.decode_elements(block_scale, CONFIG.codec.e4m3, CONFIG)
        if CONFIG.tile_2d is not None:
            # A 2-D tile packs its scales into words, and a cast that is packed may have no other use: see elements.py.
            block_scale = tl.minimum((scale * 2.0**-120).to(tl.uint32, bitcast=True) >> 20, 0x7F).to(tl.uint8)
        inv_scale = tl.where(scale == 0, 0.0, _invert_scale(scale * tensor_scale, CONFIG))
    else:
        block_scale = tl.where(amax <= MAX_FINITE, tl.maximum(amax * (1 / ELEMENT.max), 2.0**-126), make_nan())
        inv_scale = _invert_scale(block_scale, CONFIG)
    return block_scale, inv_scale


@triton.jit
def decode_scales(block_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the float32 value of each stored scale, without the second-level scale."""
    if CONFIG.codec.scale == "e8m0":
        scale = tl.where(block_scale == 255, make_nan(), _decode_exponent(block_scale.to(tl.int32)))
    elif CONFIG.codec.scale == "e4m3":
        scale = elements.decode_elements(block_scale, CONFIG.codec.e4m3, CONFIG)
    else:
        scale = block_scale
    return scale


@triton.jit
def _decode_exponent(biased: tl.tensor) -> tl.tensor:
    """Return 2 ** (biased - 127). The lowest result, 2^-127, is subnormal."""
    return cast_from_bits(tl.maximum(biased << 23, 0x400000))
