"""Compare `quantize` with implementations that share no code with it."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from support import DEVICE, DTYPES, POWER_OF_TWO_FORMATS, format_test_id, get_bits, make_extreme_values, randn

import mxnorm
from mxnorm import Format

ML_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
TORCHAO_ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}
# (codes per unit, minimum code, maximum code)
INTEGERS = {"int8": (64, -127, 127), "int4": (1, -7, 7), "int2": (1, -2, 1), "ternary": (1, -1, 1)}
F32 = np.float32


def get_element_max(element):
    if element in INTEGERS:
        codes_per_unit, _, max_code = INTEGERS[element]
        return max_code / codes_per_unit
    return float(ml_dtypes.finfo(ML_DTYPES[element]).max)


def cast_with_numpy(values, element):
    return np.clip(values, -get_element_max(element), get_element_max(element)).astype(F32).astype(ML_DTYPES[element])


def encode_with_numpy(values, element):
    if element in INTEGERS:
        codes_per_unit, min_code, max_code = INTEGERS[element]
        return np.clip(np.rint(values * codes_per_unit), min_code, max_code).astype(np.int8).view(np.uint8)
    codes = cast_with_numpy(values, element).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4 if element == "e2m1" else codes


def make_finite_edge_values(rows, width, dtype):
    return make_extreme_values(rows, width, dtype).nan_to_num(0.0, 0.0, 0.0)


@pytest.mark.parametrize("rounding", ["rceil", "floor", "ceil", "even"])
@pytest.mark.parametrize("element", TORCHAO_ELEMENTS)
def test_equals_torchao(backend, element, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    # Every bf16 mantissa as a block's maximum, at magnitudes whose scale byte is above 0: torchao does not
    # divide by 2^-127.
    block_amax = (1 + torch.arange(128) / 128)[:, None, None] * 2.0 ** torch.randint(-90, 120, (128, 6, 1))
    x = (torch.rand(128, 6, 32) * 2 - 1) ** 3 * block_amax
    x[..., :1] = block_amax
    x = torch.cat([x.flatten(1), torch.randn(5, 192), torch.zeros(1, 192)]).bfloat16()
    for block, layout in ((32, "compact"), (32, "swizzled"), (16, "compact"), (64, "compact")):
        mode = mx.ScaleCalculationMode(rounding)
        scale, data = mx.to_mx(x, TORCHAO_ELEMENTS[element], block, mode, layout == "swizzled")
        q = mxnorm.quantize(x.to(DEVICE), Format(element, block, rounding=rounding), layout=layout)
        assert torch.equal(get_bits(q.scale).flatten(), get_bits(scale).flatten())
        assert torch.equal(get_bits(q.data), get_bits(data))


@pytest.mark.parametrize("element", [*ML_DTYPES, *INTEGERS])
def test_rounding_of_every_bf16_value(backend, element):
    bf16_values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    # Under floor, a block whose amax is the element's maximum has scale 1 until the next power of two.
    # Larger values would change the scale; every value's rounding is covered under its own in the next test.
    bf16_values = bf16_values[bf16_values.abs() < 2 ** (math.floor(math.log2(get_element_max(element))) + 1)]
    values = torch.cat([bf16_values, bf16_values.nextafter(bf16_values * 2), bf16_values.nextafter(bf16_values * 0)])
    values = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    x = torch.nn.functional.pad(values, (1, 0), value=get_element_max(element))
    q = mxnorm.quantize(x.view(1, -1).to(DEVICE), Format(element, rounding="floor"))
    assert (get_bits(q.scale) == 127).all()
    np.testing.assert_array_equal(get_bits(q.data), encode_with_numpy(x.view(1, -1).numpy(), element))


@pytest.mark.parametrize("element", ML_DTYPES)
def test_every_bf16_value_as_a_block_maximum(backend, element):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.isfinite()].view(1, -1)
    q = mxnorm.quantize(x.to(DEVICE), Format(element, 16, rounding="floor"))
    scale = 2.0 ** (get_bits(q.scale).numpy().repeat(16, axis=1) - 127.0)
    scaled = x.double().numpy() / scale
    np.testing.assert_array_equal(get_bits(q.data), encode_with_numpy(scaled, element))
    expected = cast_with_numpy(scaled, element).astype(np.float64) * scale
    np.testing.assert_array_equal(q.dequantize().cpu().double(), expected)


def compute_exact_scale_byte(maximum, format):
    if maximum == 0:
        return 0
    amax, element_max = Fraction(maximum), Fraction(get_element_max(format.element))
    emax, floor = math.frexp(element_max)[1] - 1, math.frexp(maximum)[1] - 1
    if format.rounding == "rceil":
        exponent = floor - emax + (amax > element_max * Fraction(2) ** (floor - emax))
    elif format.rounding == "ceil":
        exponent = floor + (amax > Fraction(2) ** floor) - emax
    elif format.rounding == "even":
        half_ulp = Fraction(1, 2 ** (int(format.element[-1]) + 1))
        exponent = floor + (amax / Fraction(2) ** floor >= 2 - half_ulp) - emax
    else:
        exponent = floor - emax
    return min(max(exponent, -127), 127) + 127


@pytest.mark.parametrize("format", POWER_OF_TWO_FORMATS, ids=format_test_id)
def test_scales_equal_exact_arithmetic_near_every_threshold(backend, format):
    mantissas = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64], dtype=torch.float64)
    exponents = torch.tensor([-149, -140, *range(-129, -108), -1, 0, 1, 125, 126, 127], dtype=torch.float64)
    thresholds = (mantissas[:, None] * 2**exponents).float().flatten()
    block_amax = torch.cat([thresholds, thresholds.nextafter(thresholds * 2), thresholds.nextafter(thresholds * 0)])
    x = block_amax[:, None] * torch.linspace(-1, 0.9, 32)
    q = mxnorm.quantize(x.to(DEVICE), format)
    expected = np.array([[compute_exact_scale_byte(maximum, format)] for maximum in block_amax.tolist()])
    np.testing.assert_array_equal(get_bits(q.scale), expected)
    scaled = x.double().numpy() / 2.0 ** (expected - 127)
    np.testing.assert_array_equal(get_bits(q.data), encode_with_numpy(scaled, format.element))


@pytest.mark.parametrize("tensor_scale", [None, 1.0, 0.003, 2.0**-117])
@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
def test_nvfp4_equals_numpy(backend, dtype, tensor_scale):
    wide_range_values = randn(64, 256, dtype=dtype) * 2.0 ** -torch.arange(64, device=DEVICE).div(3).to(dtype)[:, None]
    for x in (wide_range_values, make_finite_edge_values(64, 256, dtype)):
        q = mxnorm.quantize(x, "nvfp4", tensor_scale=tensor_scale)
        blocks = x.cpu().float().numpy().reshape(64, 16, 16)
        block_amax = np.abs(blocks).max(-1)
        expected_tensor_scale = F32(tensor_scale or max(block_amax.max() / F32(2688), 2.0**-117))
        scale = cast_with_numpy(block_amax * (F32(1) / expected_tensor_scale * F32(1 / 6)), "e4m3")
        inv_scale = np.where(scale.astype(F32) == 0, F32(0), F32(1) / (scale.astype(F32) * expected_tensor_scale))
        assert q.tensor_scale.item() == expected_tensor_scale
        np.testing.assert_array_equal(get_bits(q.scale), scale.view(np.uint8))
        np.testing.assert_array_equal(
            get_bits(q.data), encode_with_numpy(blocks * inv_scale[..., None], "e2m1").reshape(64, -1)
        )
        values = (
            cast_with_numpy(blocks * inv_scale[..., None], "e2m1").astype(F32)
            * scale.astype(F32)[..., None]
            * expected_tensor_scale
        )
        np.testing.assert_array_equal(q.dequantize().cpu(), np.nan_to_num(values).reshape(64, -1))


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
def test_fp8_block128_equals_numpy(backend, dtype):
    x = make_finite_edge_values(64, 512, dtype)
    q = mxnorm.quantize(x, "fp8_block128")
    blocks = x.cpu().float().numpy().reshape(64, 4, 128)
    scale = np.maximum(np.abs(blocks).max(-1) * F32(1 / 448), F32(2.0**-126))
    np.testing.assert_array_equal(q.scale.cpu(), scale)
    np.testing.assert_array_equal(
        get_bits(q.data), encode_with_numpy(blocks * (1 / scale)[..., None], "e4m3").reshape(64, -1)
    )
    assert q.scale.stride() == (1, 64)


def test_swizzled_offsets(backend):
    x = make_finite_edge_values(261, 6 * 32, torch.float32)
    compact = get_bits(mxnorm.quantize(x).scale).numpy()
    row, column = np.indices(compact.shape)
    expected = np.zeros(3 * 2 * 512, np.uint8)
    offsets = ((row // 128) * 2 + column // 4) * 512 + (row % 32) * 16 + (row % 128) // 32 * 4 + column % 4
    expected[offsets] = compact
    np.testing.assert_array_equal(get_bits(mxnorm.quantize(x, layout="swizzled").scale), expected)
