import math

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    NORMS,
    assert_same_bytes,
    assert_same_values,
    check_norm_quantize,
    format_test_id,
    get_best_layout,
    randn,
)

import mxnorm
from mxnorm import Format, Norm
from mxnorm.core.formats import BLOCKS


@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_every_format_and_norm(backend, format, norm):
    check_norm_quantize(randn(35, 352), randn(352), norm=norm, format=format, layout=get_best_layout(format))
    check_norm_quantize(randn(35, 352), norm=norm, format=format)


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_every_option_at_once(backend, format, dtype):
    x, residual = randn(2, 9, 288, dtype=dtype), randn(2, 9, 288, dtype=dtype)
    options = {"eps": 0.1, "weight_offset": 1.0, "keep_normed": True, "round_first": True, "layout": "swizzled"}
    check_norm_quantize(x, randn(288, dtype=dtype), norm="mx", format=format, residual=residual, **options)


@pytest.mark.parametrize("format_block", BLOCKS)
@pytest.mark.parametrize("norm_block", BLOCKS)
def test_the_norms_block_is_not_the_formats(kernels, norm_block, format_block):
    format = Format.get("mxfp4", block=format_block)
    check_norm_quantize(randn(5, 3 * norm_block), norm=Norm("mx", block=norm_block), format=format)


@pytest.mark.parametrize("width", [1, 7, 24, 100, 1001])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_ragged_widths_pad_with_positive_zeros(backend, format, width):
    options = {"weight_offset": -9.0, "residual": randn(3, width), "keep_normed": True, "layout": "swizzled"}
    check_norm_quantize(randn(3, width), randn(width), norm="rms", format=format, **options)


@pytest.mark.parametrize("width", [16_384, 20_000, 65_536, 140_032])
@pytest.mark.parametrize(("norm", "format"), [("rms", "mxfp8"), ("mx", "nvfp4")])
def test_wide_rows_in_place(backend, norm, format, width):
    residual = randn(2, width)
    options = {"residual": residual, "residual_out": residual, "layout": "swizzled"}
    out = check_norm_quantize(randn(2, width), randn(width), norm=norm, format=format, **options)
    assert out.residual is residual


@pytest.mark.parametrize("width", [7168, 14_336, 16_384])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_wide_rows_that_load_the_norm_weight_after_the_reduction(kernels, format, width):
    check_norm_quantize(randn(2, width), randn(width), norm="mx", format=format, weight_offset=1.0)


def test_a_large_batch_gets_the_same_tensor_scale_from_the_prologue(kernels):
    x, weight = randn(4096, 1024), randn(1024)
    large, small = (check_norm_quantize(rows, weight, norm="rms", format="nvfp4").rowwise for rows in (x, x[:3]))
    assert large.tensor_scale == small.tensor_scale


@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
def test_gaussian_rows_are_normalized_to_unit_rms(backend, norm):
    out = mxnorm.norm_quantize(randn(64, 4096) * 37, norm=norm)
    assert out.rowwise.dequantize().square().mean().sqrt().item() == pytest.approx(1, abs=0.01)


def test_exact_norm_agrees_with_pytorch(backend):
    x, weight = randn(8, 576, dtype=torch.float32), randn(576, dtype=torch.float32)
    normed = mxnorm.norm_quantize(x, weight, norm="rms", eps=1e-5, keep_normed=True).normed
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(x, (576,), weight, 1e-5), rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [256, 40_000])
@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
def test_default_tensor_scale_covers_the_output_bound(backend, norm, width):
    x, weight = torch.zeros(1, width, device=DEVICE), randn(width, dtype=torch.float32).clamp(-2, 2)
    x[0, -5], weight[-5] = 1e3, -4
    bound = torch.tensor(norm.get_output_bound(width))
    q = check_norm_quantize(x, weight, norm=norm, format="nvfp4", weight_offset=1.0).rowwise
    assert q.tensor_scale.item() == bound * 3 / 2688
    assert q.dequantize()[0, -5].item() == pytest.approx(-3 * bound.item(), rel=1e-5)

    weight[0], weight[20] = math.inf, math.nan
    assert check_norm_quantize(x, weight, norm=norm, format="nvfp4").rowwise.tensor_scale.item() == bound * 4 / 2688
    assert check_norm_quantize(x, norm=norm, format="nvfp4").rowwise.tensor_scale.item() == bound / 2688


@pytest.mark.parametrize(
    "target", ["x", "residual", "view", "strided", "shifted x", "shifted residual", "interleaved with x"]
)
def test_residual_out_may_share_memory_with_the_inputs(backend, target):
    pool, other = randn(301, 128), randn(300, 64)
    low, high, right = pool[:-1, :64], pool[1:, :64], pool[:-1, 64:]
    x, residual, out = {
        "x": (low, other, low),
        "residual": (other, low, low),
        "view": (other, low, low[:]),
        "strided": (low, other, randn(64, 300).T),
        "shifted x": (low, other, high),
        "shifted residual": (other, low, high),
        "interleaved with x": (low, right, right),
    }[target]
    assert check_norm_quantize(x, norm="rms", residual=residual, residual_out=out).residual is out


def test_autograd_detects_an_in_place_update(backend):
    residual, weight = randn(2, 64), randn(64).requires_grad_()
    loss = (residual * weight).sum()
    mxnorm.norm_quantize(randn(2, 64), weight, norm="rms", residual=residual, residual_out=residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("with_residual", [False, True])
def test_vllm_replacement(backend, with_residual):
    x, weight = randn(33, 1152), randn(1152)
    residual = randn(33, 1152) if with_residual else None
    options = {"weight_offset": 1.0, "round_first": True, "layout": "swizzled", "eps": 1e-5}
    expected = check_norm_quantize(x, weight, norm="rms", residual=residual, **options)

    updated = residual.clone() if with_residual else None
    data, scale = mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, weight, 1e-5, updated)
    assert (data.dtype, scale.dtype, scale.shape) == (torch.float8_e4m3fn, torch.uint8, (128 * 36,))
    assert_same_bytes(mxnorm.QTensor(data, scale, "mxfp8", layout="swizzled"), expected.rowwise)
    if with_residual:
        assert_same_values(updated, expected.residual)

    normed, absent_scale = mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, weight, 1e-5, residual, mxfp8=False)
    assert absent_scale is None
    assert normed.dtype == torch.bfloat16
    assert_same_bytes(mxnorm.quantize(normed, layout="swizzled"), expected.rowwise)
