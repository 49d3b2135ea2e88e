"""Quantisation of a layer's input with one second-level scale for each row."""

import pytest
import torch
from layer_model import make_layer
from support import (
    DTYPES,
    assert_same_bytes,
    assert_same_values,
    format_test_id,
    get_bits,
    make_extreme_values,
    needs_gpu,
    poison_allocator,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Format, QTensor, Recipe
from mxnorm.core.formats import MIN_TENSOR_SCALE
from mxnorm.core.layouts import swizzle
from mxnorm.core.planning import QuantizeOptions, build_quantize_problem
from mxnorm.core.problems import QuantizeInputs
from mxnorm.functional.operands import quantize_operands
from mxnorm.ops.quantize import launch_quantize

NVFP4 = Format.get("nvfp4")


def check_rows(x, format, layout):
    """Check that each row has the bytes and the scale that `quantize` gives that row alone."""
    poison_allocator()
    actual = quantize_operands(x, Recipe.get(format).fprop.a, layout).rowwise
    rows = [quantize_with_reference(row, format) for row in x]
    is_zero = ~x.nan_to_num(0, 0, 0).any(1).cpu()
    expected_row_scale = torch.stack([row.tensor_scale for row in rows]).masked_fill(is_zero, MIN_TENSOR_SCALE)
    expected_scale = torch.stack([get_bits(row.scale) for row in rows])
    assert_same_values(actual.row_scale, expected_row_scale)
    assert torch.equal(get_bits(actual.data), torch.stack([get_bits(row.data) for row in rows]))
    assert torch.equal(get_bits(actual.scale), swizzle(expected_scale) if layout == "swizzled" else expected_scale)


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("format", [NVFP4, Format("e4m3", 32, "e4m3")], ids=format_test_id)
def test_extreme_values(backend, format, dtype):
    x = make_extreme_values(33, 576, dtype)
    x[1] = 0
    check_rows(x, format, "compact")


@pytest.mark.parametrize("layout", ["compact", "swizzled"])
@pytest.mark.parametrize("width", [3, 100, 14_336, 33_024])
def test_widths(backend, width, layout):
    check_rows(randn(3, width + 8)[:, :width], NVFP4, layout)


def test_user_row_scales(backend):
    x, row_scale = randn(5, 576), randn(5, dtype=torch.float32).exp() / 1000
    outputs = launch_quantize(QuantizeOptions(None, NVFP4, has_row_scale=True), QuantizeInputs(x, row_scale=row_scale))
    assert_same_values(outputs.row_scale, row_scale)
    for index, row in enumerate(x):
        actual = QTensor(outputs.data[index], outputs.scale[index], NVFP4, tensor_scale=row_scale[index])
        assert_same_bytes(actual, quantize_with_reference(row, NVFP4, tensor_scale=row_scale[index]))


def test_columnwise_operand_keeps_the_tensor_scale(backend):
    x = randn(33, 64) / 100
    x[1], x[2, 3] = 0, torch.inf
    columns = quantize_operands(x, Recipe.get(NVFP4).fprop.a, "compact", "compact").columnwise
    actual = QTensor(columns.data, columns.scale, NVFP4, shape=x.T.shape, tensor_scale=columns.tensor_scale)
    assert_same_bytes(actual, quantize_with_reference(x.T, NVFP4))


def test_one_launch_of_one_kernel_for_any_token_count():
    pytest.importorskip("triton")
    from mxnorm.kernels.quantize.plan import build_schedule

    signatures = set()
    for token_count in (1, 33, 8192):
        x = (token_count, 14_336), (14_336, 1), torch.bfloat16, torch.device("cpu")
        problem = build_quantize_problem(QuantizeOptions(None, NVFP4, "swizzled", has_row_scale=True), x)
        (launch,) = build_schedule(problem, 90, is_aligned=True).launches
        signatures.add(launch.signature)
    (signature,) = signatures
    assert signature.config.row.tile_count == 1  # the row is read once


@needs_gpu
def test_new_token_count_compiles_nothing(monkeypatch):
    layer = mxnorm.freeze(make_layer(1184, 64, None, "nvfp4", torch.bfloat16))
    layer(randn(1, 1184))
    monkeypatch.setattr("triton.compile", lambda *args, **kwargs: pytest.fail("compiled a kernel"))
    for token_count in (2, 40, 130, 1000):
        assert layer(randn(token_count, 1184)).isfinite().all()
