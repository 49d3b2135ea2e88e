"""mxnorm.linear on each GEMM back end, and the rebased back end's fix-up kernel."""

import math

import pytest
import torch
from layer_model import assert_near, compute_relative_error
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    POWER_OF_TWO_FORMATS,
    assert_same_values,
    format_test_id,
    get_best_layout,
    make_extreme_values,
    needs_gpu,
    randn,
)

import mxnorm
from mxnorm import Format, QTensor
from mxnorm.core import rebasing
from mxnorm.core.problems import GemmProblem, OperandMeta
from mxnorm.core.recipe import OperandConfig
from mxnorm.functional.operands import quantize_operands
from mxnorm.gemm.dequantized import dequantize_blocks
from mxnorm.gemm.table import select_backend
from mxnorm.reference.rebase import find_flagged_rows, rebase_codes

# The first two row counts run on the small-M kernel, and the last on cuBLAS.
ROWS = [3, 70, 301]
REBASED = [format for format in POWER_OF_TWO_FORMATS if rebasing.supports_rebasing(format)]


def compute_expected(x, weight):
    return x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T


def run_linear(x, weight, bias=None, **options):
    return mxnorm.linear(x, weight, bias, out_dtype=torch.float32, **options)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_format(backend, name, rows):
    x, weight = (
        mxnorm.quantize(randn(rows, 384), name),
        mxnorm.quantize(randn(80, 384), name, layout=get_best_layout(name)),
    )
    bias = randn(80)
    assert_near(run_linear(x, weight, bias), compute_expected(x, weight) + bias)
    assert compute_relative_error(run_linear(x, weight, exact=True), compute_expected(x, weight)) < 2e-6


@pytest.mark.parametrize("rows", ROWS[::2])
@pytest.mark.parametrize(
    "formats",
    [
        ("mxfp8_e5m2", "mxfp4"),
        ("mxfp6_e3m2", "mxfp8_e5m2"),
        ("nvfp4", "fp8_block128"),
        (Format("e4m3", 16, "fp32"), Format("int8", 128)),
        (Format("int2", 128, rounding="floor"), Format("e2m1", 16, square=True)),
    ],
    ids=range(5),
)
def test_mixed_formats_on_a_ragged_shape(backend, formats, rows):
    x = mxnorm.quantize(randn(rows, 1, 203), formats[0], layout=get_best_layout(formats[0]))
    weight = mxnorm.quantize(randn(37, 203), formats[1])
    assert_near(run_linear(x, weight), compute_expected(x, weight))


@pytest.mark.parametrize("rows", ROWS[::2])
@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
def test_output_dtypes(backend, dtype, rows):
    x, weight, bias = mxnorm.quantize(randn(rows, 128)), mxnorm.quantize(randn(48, 128)), randn(97)[1::2]
    out = mxnorm.linear(x, weight, bias, out_dtype=dtype)
    assert out.dtype == dtype and out.is_contiguous()
    assert_near(out, compute_expected(x, weight) + bias)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_block128"])
@pytest.mark.parametrize(
    ("rows", "out"), [(2, 24), *(pytest.param(*sizes, marks=needs_gpu) for sizes in ((40, 24), (2, 3100), (40, 3100)))]
)
def test_split_k_is_deterministic(backend, name, rows, out):
    x, weight = mxnorm.quantize(randn(rows, 4128), name), mxnorm.quantize(randn(out, 4128), name)
    assert_near(run_linear(x, weight, bias := randn(out)), compute_expected(x, weight) + bias)
    assert_same_values(run_linear(x, weight), run_linear(x, weight))


@pytest.mark.parametrize(("rows", "width", "out"), [(0, 64, 8), (3, 0, 8), (3, 64, 0)])
def test_empty(backend, rows, width, out):
    bias = randn(out, dtype=torch.float32)
    result = run_linear(mxnorm.quantize(randn(rows, width)), mxnorm.quantize(randn(out, width)), bias)
    assert_same_values(result, bias.expand(rows, out))


@pytest.mark.parametrize("rows", ROWS[::2])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "fp8_block128"])
def test_views_of_larger_tensors(backend, name, rows):
    x, parent = mxnorm.quantize(randn(rows, 256), name), mxnorm.quantize(randn(49, 384), name)
    data = parent.data.view(torch.uint8)[1:, parent.data.shape[1] // 3 :]
    weight = QTensor(data, parent.scale[1:, parent.scale.shape[1] // 3 :], name)
    assert_near(run_linear(x, weight), compute_expected(x, weight))


@pytest.mark.parametrize("rows", ROWS[::2])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "fp8_block128"])
@pytest.mark.parametrize("spread", [4, 6, 20, 50])
def test_blocks_with_reciprocal_scales(backend, name, spread, rows):
    scales = 2.0 ** (spread - 2 * spread * (torch.arange(512, device=DEVICE) // 128 % 2))
    x, weight = mxnorm.quantize(randn(rows, 512) * scales, name), mxnorm.quantize(randn(80, 512) / scales, "mxfp8")
    assert compute_relative_error(run_linear(x, weight), compute_expected(x, weight), dim=1) < 0.01


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_a_zero_weight_column_times_a_huge_activation(backend, name):
    x, weight = randn(300, 256, dtype=torch.float32), randn(80, 256)
    x[:, 77], weight[:, 77] = 2.0 ** (torch.arange(300) / 5), 0
    x, weight = mxnorm.quantize(x, name), mxnorm.quantize(weight)
    assert compute_relative_error(run_linear(x, weight), compute_expected(x, weight), dim=1) < 0.01


@pytest.mark.parametrize(("rows", "width"), [(4200, 96), (300, 8300)], ids=["large_m", "split_k"])
def test_out_of_range_blocks_in_some_rows_of_each_operand(backend, rows, width):
    x, weight, bias = randn(rows, width, dtype=torch.float32), randn(70, width, dtype=torch.float32), randn(70)
    x[::61, 0], x[:, 40], weight[:, 0], weight[3::9, 40] = 1e9, 0, 0, 1e9
    x, weight = mxnorm.quantize(x), mxnorm.quantize(weight)
    out, expected = run_linear(x, weight, bias), compute_expected(x, weight) + bias
    assert compute_relative_error(out, expected, dim=0) < 1e-3 and compute_relative_error(out, expected, dim=1) < 1e-3


@pytest.mark.parametrize("rows", ROWS[::2])
def test_tiny_times_huge(backend, rows):
    x, weight = mxnorm.quantize(randn(rows, 64) * 2.0**-110), mxnorm.quantize(randn(32, 64) * 2.0**115)
    assert_near(run_linear(x, weight), compute_expected(x, weight))


@pytest.mark.parametrize("rows", ROWS[::2])
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_nan_propagates(backend, name, rows):
    x, weight = randn(rows, 256), randn(32, 256)
    x[1, 200], weight[5, 3], weight[:, 128:] = math.nan, math.inf, 0
    out = run_linear(mxnorm.quantize(x, name), mxnorm.quantize(weight, name))
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[1], expected[:, 5] = True, True
    assert torch.equal(out.isnan(), expected)


def make_rebased_operands(x, format):
    """Return (operand, source matrix) for each kernel that writes the rebased layout."""
    from mxnorm.kernels.quantize.rebase import rebase_quantized

    config = OperandConfig(format)
    both = quantize_operands(x, config, "rebased", "rebased")
    stored = rebase_quantized(quantize_operands(x, config, "compact").rowwise)
    return [
        (quantize_operands(x, config, "rebased").rowwise, x),
        (both.rowwise, x),
        (both.columnwise, x.T),
        (stored, x),
    ]


@pytest.mark.parametrize("format", REBASED, ids=format_test_id)
def test_rebasing_error_is_within_tolerance(kernels, format):
    """No value changes by more than 2^-7 of its block's amax, and a row that is not flagged has one scale."""
    spreads = randn(64, 6, dtype=torch.float32) * torch.linspace(0, 9, 64, device=DEVICE)[:, None]
    x = torch.cat([randn(64, 192) * 2 ** spreads.repeat_interleave(32, 1), make_extreme_values(32, 192, torch.float32)])
    operands = make_rebased_operands(x, format)
    assert all(
        torch.equal(operand.row_scale < 0, find_flagged_rows(source, format)) for operand, source in operands[:3]
    )
    for operand, source in operands:
        expected = mxnorm.quantize(source, format).dequantize(torch.float64).unflatten(1, (-1, 32))
        padded_values = QTensor(operand.data, operand.scale, operand.format).dequantize(torch.float64)
        values, is_finite = (
            padded_values[:, : operand.shape[1]].unflatten(1, (-1, 32)),
            ~expected.isnan().flatten(1).any(1),
        )
        assert torch.equal(operand.row_scale.isnan(), ~is_finite) and padded_values[~is_finite].isnan().all()
        assert not padded_values[is_finite, operand.shape[1] :].any()
        block_error = (values - expected).abs().amax(2)
        assert (block_error <= 2**-7 * expected.abs().amax(2))[is_finite].all()
        row_scale, scales = operand.row_scale, operand.scale.view(torch.float8_e8m0fnu).float()
        assert torch.equal((scales == row_scale.abs()[:, None]).all(1)[is_finite], row_scale[is_finite] > 0)


@pytest.mark.parametrize("format", [format for format in REBASED if format.encoding.is_fp8], ids=format_test_id)
def test_stored_bytes_are_rebased_as_the_reference_does(kernels, format):
    x = make_extreme_values(64, 256, torch.float32)
    q, (actual, _) = mxnorm.quantize(x, format), make_rebased_operands(x, format)[-1]
    codes, scale, row_scale = rebase_codes(q.data.view(torch.uint8), q.scale.view(torch.uint8), format)
    is_finite = ~row_scale.isnan()
    assert torch.equal(actual.row_scale.view(torch.int32), row_scale.view(torch.int32)) and torch.equal(
        actual.scale, scale
    )
    assert torch.equal(actual.data[is_finite], codes[is_finite])


@pytest.mark.parametrize("name", ["mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"])
def test_narrow_formats_rebase_without_loss(kernels, name):
    for operand, source in make_rebased_operands(randn(96, 192), Format.get(name)):
        assert (operand.row_scale > 0).all()
        assert torch.equal(
            dequantize_blocks(operand, QTensor.dequantize).float(), mxnorm.quantize(source, name).dequantize()
        )


@pytest.mark.parametrize(
    ("major", "a", "b", "expected"),
    [
        (8, "mxfp8", "mxfp8", "exact"),
        (9, "mxfp8", "mxfp4", "rebased"),
        (9, "mxfp8_e5m2", "mxfp8_e5m2", "exact"),
        (9, "mxint8", "mxfp8", "exact"),
        (9, "nvfp4", "nvfp4", "exact"),
        (10, "mxfp8", "mxfp8", "native"),
        (10, "mxfp4", "mxfp4", "native"),
        (10, "mxfp8", "mxfp4", "exact"),
        (10, "fp8_block128", "fp8_block128", "exact"),
        (12, "nvfp4", "nvfp4", "native"),
        (12, "mxfp4", "mxfp4", "exact"),
    ],
)
def test_backend_selection(major, a, b, expected):
    operands = OperandMeta(Format.get(a)), OperandMeta(Format.get(b))
    problem = GemmProblem(torch.device("cpu"), *operands, m=512, n=64, k=128, out_dtype=torch.bfloat16)
    assert select_backend(problem, major).name == expected


def test_errors():
    x, weight = mxnorm.quantize(randn(2, 64)), mxnorm.quantize(randn(8, 64))
    for arguments, options, message in [
        ((randn(2, 64), weight), {}, "x must be a QTensor"),
        ((x, mxnorm.quantize(randn(8, 63))), {}, r"weight must have shape \(out_features, 64\)"),
        ((x, mxnorm.quantize(torch.empty(8, 64, device="meta"))), {}, "weight is on meta"),
        ((x, weight, randn(7)), {}, r"bias must have shape \(8,\)"),
        ((x, weight), {"out_dtype": torch.int8}, "out_dtype must"),
        ((x, weight), {"exact": None}, "exact must be True or False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mxnorm.linear(*arguments, **options)
