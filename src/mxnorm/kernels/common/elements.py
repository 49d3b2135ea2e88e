"""Device functions for element codes. They match reference/elements.py bit for bit.

A cast to FP8 whose result is packed into a word may have no other use: ptxas 12.8 and 12.9 merge the cast with the
packing, and leave the other use a register that nothing wrote. Equal casts count as one, so the compiler must never be
able to tell that stored values are padding, which is all zeros. tests/test_targets.py looks for both faults.
"""

import triton
import triton.language as tl

from ...utils.arguments import FLOAT32_MAX

SIGN = tl.constexpr(-(2**31))  # the sign bit of a float32, as an int32
MAX_FINITE = tl.constexpr(FLOAT32_MAX)

_FP4_ZERO = tl.constexpr(0x4AFFFFFA)  # the bits of 2^23 - 3


@triton.jit
def cast_from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def cast_to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def make_nan() -> tl.tensor:
    return cast_from_bits(tl.full((), 0x7FC00000, tl.int32))


@triton.jit
def approximate_reciprocal(values: tl.tensor) -> tl.tensor:
    """Return `1 / values` to 1 ulp, with subnormals flushed to zero. The interpreter cannot run this."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [values], tl.float32, is_pure=True, pack=1)


@triton.jit
def encode_elements(values: tl.tensor, ELEMENT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return one uint8 code for each float32 value. NaN becomes `ELEMENT.nan_code`."""
    # Ampere has no cast to FP8, and Ada's rounds twice.
    if ELEMENT.is_fp8 and CONFIG.arch >= 90:
        # cvt.rn.satfinite saturates, and turns NaN into 0x7F.
        codes = values.to(tl.float8e4nv if ELEMENT.name == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        if ELEMENT.is_integer:
            codes = cast_to_bits(_encode_integer(values, ELEMENT))
        else:
            codes = _encode_float(values, ELEMENT)
        codes = tl.where(values == values, codes, ELEMENT.nan_code).to(tl.uint8)
    return codes


@triton.jit
def _encode_integer(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Return a float32 whose low byte is the code."""
    return tl.fma(tl.clamp(values, ELEMENT.lowest, ELEMENT.max), 1.0 * ELEMENT.codes_per_unit, 1.5 * 2**23)


@triton.jit
def _encode_float(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Return an int32 whose low byte is the code. reference/elements.py explains the method."""
    DROPPED: tl.constexpr = 23 - ELEMENT.mantissa_bits
    magnitude = tl.minimum(tl.abs(values), ELEMENT.max)
    binade = tl.maximum(cast_to_bits(magnitude) & 0x7F800000, (127 + ELEMENT.emin) << 23)
    steps = cast_to_bits(tl.fma(cast_from_bits(binade), 2.0**DROPPED, magnitude))
    codes_below = (binade >> DROPPED) - ((127 + ELEMENT.emin) << ELEMENT.mantissa_bits)
    return steps + codes_below + (cast_to_bits(values) >> 31 & 1 << (ELEMENT.bits - 1))


@triton.jit
def round_to_element(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Round each value, which must be in range, to the nearest element, as float32. A zero loses its sign."""
    # Adding 1.5 * 2^23 steps makes the adder round to one step, whatever the sign.
    if ELEMENT.is_integer:
        STEPS: tl.constexpr = 1.5 * 2**23 / ELEMENT.codes_per_unit
        return (values + STEPS) - STEPS
    else:
        STEPS: tl.constexpr = 1.5 * 2 ** (23 - ELEMENT.mantissa_bits)  # type: ignore[no-redef]
        binade = tl.maximum(cast_from_bits(cast_to_bits(values) & 0x7F800000), 2.0**ELEMENT.emin)
        return tl.fma(binade, -STEPS, tl.fma(binade, STEPS, values))


@triton.jit
def decode_elements(codes: tl.tensor, ELEMENT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the float32 value of each uint8 code."""
    if ELEMENT.is_integer:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32) * (1 / ELEMENT.codes_per_unit)
    elif ELEMENT.name == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif ELEMENT.name == "e4m3" and CONFIG.arch >= 90:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # The bits, moved into a float32, are the value under float32's exponent bias.
        SIGN_BIT: tl.constexpr = 1 << (ELEMENT.bits - 1)
        wide = codes.to(tl.int32)
        bits = (wide & (SIGN_BIT - 1)) << (23 - ELEMENT.mantissa_bits) | (wide & SIGN_BIT) << (32 - ELEMENT.bits)
        values = cast_from_bits(bits) * 2.0 ** (126 + ELEMENT.emin)
        if ELEMENT.name == "e4m3":
            values = tl.where(wide & 0x7F == 0x7F, make_nan(), values)
    return values


@triton.jit
def encode_fp8_words(values: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Encode `values` as FP8, with every 4 codes packed into one uint32. This needs Hopper or later.

    Triton's own cast packs adjacent registers, and after a transpose those do not hold adjacent values.
    """
    CAST: tl.constexpr = "cvt.rn.satfinite." + NAME + "x2.f32"
    return _pack_words(
        values, "{ .reg .b16 a, b; " + CAST + " a, $2, $1; " + CAST + " b, $4, $3; mov.b32 $0, {a, b}; }"
    )


@triton.jit
def encode_fp6_words(values: tl.tensor, inv_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Encode `values * inv_scale` as FP6, packed as in `encode_fp8_words`. NaN gives an arbitrary code.

    Scaled so that their subnormals coincide, FP6 is the FP8 with as many mantissa bits and its sign two bits lower.
    """
    ELEMENT: tl.constexpr = CONFIG.codec.element
    E4M3: tl.constexpr = ELEMENT.mantissa_bits == 3
    FP8_RATIO: tl.constexpr = 2.0 ** ((-6 if E4M3 else -14) - ELEMENT.emin)
    # Only a power of two stays exact among float32's subnormals.
    scaled = values * (inv_scale * FP8_RATIO) if CONFIG.codec.scale == "e8m0" else values * inv_scale * FP8_RATIO
    if CONFIG.codec.saturates:
        scaled = tl.clamp(scaled, -ELEMENT.max * FP8_RATIO, ELEMENT.max * FP8_RATIO)
    words = encode_fp8_words(scaled, "e4m3" if E4M3 else "e5m2")
    return words & 0x1F1F1F1F | words >> 2 & 0x20202020


@triton.jit
def encode_integer_words(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Encode `values` as integers, packed as in `encode_fp8_words`. NaN gives an arbitrary code."""
    PACK: tl.constexpr = "prmt.b32 a, $1, $2, 0x40; prmt.b32 b, $3, $4, 0x40; prmt.b32 $0, a, b, 0x5410;"
    return _pack_words(_encode_integer(values, ELEMENT), "{ .reg .b32 a, b; " + PACK + " }")


@triton.jit
def _pack_words(values: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tensor:
    even, odd = values.reshape(values.shape[0], values.shape[1] // 4, 2, 2).split()
    v0, v2 = even.split()
    v1, v3 = odd.split()
    return tl.inline_asm_elementwise(ASSEMBLY, "=r,f,f,f,f", [v0, v1, v2, v3], tl.uint32, is_pure=True, pack=1)


@triton.jit
def encode_fp4_words(values: tl.tensor, inv_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Pack every 8 of `values * inv_scale` as FP4 codes in a uint32, lowest bits first. NaN gives an arbitrary code."""
    if CONFIG.arch >= 100:
        # PTX ISA, cvt to .e2m1x2: the first source operand goes to the upper four bits.
        words = tl.inline_asm_elementwise(
            """{ .reg .b8 a, b, c, d;
            cvt.rn.satfinite.e2m1x2.f32 a, $2, $1;
            cvt.rn.satfinite.e2m1x2.f32 b, $4, $3;
            cvt.rn.satfinite.e2m1x2.f32 c, $6, $5;
            cvt.rn.satfinite.e2m1x2.f32 d, $8, $7;
            mov.b32 $0, {a, b, c, d}; }""",
            "=r,f,f,f,f,f,f,f,f",
            deinterleave_vectors(values * inv_scale),
            tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        signs, codes = (
            deinterleave_vectors(values),
            deinterleave_vectors(_encode_fp4_magnitudes(values, inv_scale, CONFIG)),
        )
        words = tl.zeros(codes[0].shape, tl.uint32)
        for i in tl.static_range(7, -1, -1):
            words = _append_sign(words, signs[i], CONFIG) * 8 + codes[i]
        words -= _FP4_ZERO * 0x11111111 % 2**32
    return words


@triton.jit
def deinterleave_vectors(values: tl.tensor) -> tl.tuple:
    """Return 8 tensors: the first of every 8 values, the second, and so on."""
    even, odd = values.reshape(values.shape[0], values.shape[1] // 8, 2, 2, 2).split()
    v04, v26 = even.split()
    v15, v37 = odd.split()
    v0, v4 = v04.split()
    v1, v5 = v15.split()
    v2, v6 = v26.split()
    v3, v7 = v37.split()
    return v0, v1, v2, v3, v4, v5, v6, v7


@triton.jit
def _encode_fp4_magnitudes(values: tl.tensor, inv_scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `_FP4_ZERO` plus the code of each magnitude m, which is min(2m, m + 2, m / 2 + 4, 7), rounded.

    Float32 steps by a half below 2^23 and by one above. So one sum that reaches 2^23 at m = 4 rounds both middle
    terms, ties to even. As integers, and in this order, Hopper takes the minimum of three in one instruction.
    """
    if CONFIG.codec.scale != "e8m0":
        # Only a power of two may skip the multiplication's rounding.
        values, inv_scale = values * inv_scale, 1.0
    fine = tl.fma(tl.abs(values), inv_scale, 2.0**23 - 3)
    coarse = tl.fma(tl.abs(values), inv_scale * 0.5, 2.0**23 - 2)
    return tl.minimum(tl.minimum(cast_to_bits(fine), _FP4_ZERO + 7), cast_to_bits(coarse)).to(tl.uint32)


@triton.jit
def _append_sign(words: tl.tensor, values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.arch:
        # The compiler often spends two instructions on this.
        return tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $2, $1, 1;", "=r,r,r", [words, cast_to_bits(values)], tl.uint32, is_pure=True, pack=1
        )
    else:
        return words << 1 | values.to(tl.uint32, bitcast=True) >> 31


@triton.jit
def unpack_fp4_words(words: tl.tensor) -> tl.tensor:
    """Invert the packing of `encode_fp4_words`, and return a uint8 code for each value."""
    even = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    codes = tl.join(even, even >> 4).reshape(words.shape[0], words.shape[1] * 8)
    return (codes & 15).to(tl.uint8)


@triton.jit
def decode_fp4_words(words: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the values of each uint32's 8 codes. On a GPU they are bfloat16, which is multiplied two at a time."""
    if not CONFIG.arch:
        return decode_elements(unpack_fp4_words(words), CONFIG.codec.element, CONFIG)
    else:
        # A code's magnitude looks up the two bytes of a bfloat16, four codes at a time. Its sign joins the upper.
        DECODE_FOUR: tl.constexpr = """
            prmt.b32 upper, 0x3f3f3f00, 0x40404040, index; prmt.b32 lower, 0xc0800000, 0xc0804000, index;
            lop3.b32 upper, upper, signs, 0x80808080, 0xf8;
            prmt.b32 a, lower, upper, 0x5140; prmt.b32 b, lower, upper, 0x7362;"""
        v0, v1, v2, v3, v4, v5, v6, v7 = tl.inline_asm_elementwise(
            "{ .reg .b32 index, shifted, signs, upper, lower, a, b; shl.b32 shifted, $8, 4;"
            + "and.b32 index, $8, 0x77777777; prmt.b32 signs, shifted, $8, 0x5140;"
            + DECODE_FOUR
            + "mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; shr.b32 index, index, 16; prmt.b32 signs, shifted, $8, 0x7362;"
            + DECODE_FOUR
            + "mov.b32 {$4, $5}, a; mov.b32 {$6, $7}, b; }",
            "=h,=h,=h,=h,=h,=h,=h,=h,r",
            [words],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        even, odd = tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7))
        return tl.join(even, odd).reshape(words.shape[0], words.shape[1] * 8)
