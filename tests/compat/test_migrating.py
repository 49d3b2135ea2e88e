"""The vLLM example in docs/migrating.md, run against mocks of vLLM's layers, and Transformer Engine's rounding."""

import pytest
import torch
from doc_pages import ROOT, read_code_blocks, run_code_blocks
from support import get_bits, make_transposed_copy, quantize_with_reference, randn
from vllm_mocks import (
    FP8_KEY,
    MXFP8_KEY,
    NVFP4_KEY,
    GemmaRMSNorm,
    Linear,
    QuantizedActivation,
    RMSNorm,
    install_vllm_mocks,
)

import mxnorm


def load_documented_function(monkeypatch, is_rocm):
    install_vllm_mocks(monkeypatch, is_rocm)
    page = ROOT / "docs" / "migrating.md"
    blocks = [block for block in read_code_blocks(page, "python") if "from vllm" in block]
    return run_code_blocks(blocks, page)["normalize_for"]


def assert_equals_vllm(normalize_for, linear, norm, has_residual, format):
    """`linear` must read the output of `norm` quantised to `format`, and the residual must be vLLM's."""
    x = randn(5, 160)
    residual = randn(5, 160) if has_residual else None
    expected, expected_residual = norm(x, residual) if has_residual else (norm(x), x.clone())
    if format:
        tensor_scale = linear.input_global_scale if format == "nvfp4" else None
        expected = quantize_with_reference(expected, format, tensor_scale=tensor_scale).dequantize()

    actual, actual_residual = normalize_for(linear, norm, x, residual)
    assert isinstance(actual, QuantizedActivation if format else torch.Tensor)
    torch.testing.assert_close(linear.decode_input(actual), expected.float().cpu(), rtol=2**-22, atol=0)
    assert torch.equal(actual_residual, expected_residual)


@pytest.mark.parametrize("has_residual", [True, False])
@pytest.mark.parametrize("key", [None, FP8_KEY])
def test_a_layer_without_quantized_input_gets_every_token_and_the_residual(monkeypatch, key, has_residual):
    normalize_for = load_documented_function(monkeypatch, is_rocm=False)
    assert_equals_vllm(normalize_for, Linear(key, is_rocm=False), RMSNorm(randn(160)), has_residual, format=None)


@pytest.mark.parametrize("has_residual", [True, False])
@pytest.mark.parametrize("norm_class", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize(
    ("key", "format", "is_rocm"), [(MXFP8_KEY, "mxfp8", False), (NVFP4_KEY, "nvfp4", False), (MXFP8_KEY, "mxfp8", True)]
)
def test_a_quantized_layer_gets_its_platforms_scale_layout(monkeypatch, key, format, is_rocm, norm_class, has_residual):
    normalize_for = load_documented_function(monkeypatch, is_rocm)
    assert_equals_vllm(normalize_for, Linear(key, is_rocm), norm_class(randn(160)), has_residual, format)


def test_a_norm_over_part_of_the_row_stays_with_vllm(monkeypatch):
    normalize_for = load_documented_function(monkeypatch, is_rocm=False)
    norm = RMSNorm(randn(160), variance_size_override=64)
    assert_equals_vllm(normalize_for, Linear(MXFP8_KEY, is_rocm=False), norm, has_residual=True, format=None)


@pytest.mark.parametrize("options", [{}, {"round_first": False}, {"round_first": True}], ids=str)
def test_te_round_first_selects_the_intermediate_rounding(backend, options):
    x, weight = randn(64, 128), randn(128)
    output = mxnorm.compat.te.rmsnorm_mxfp8(x, weight, 1e-5, **options)
    unrounded = x.float() * output.rsigma[:, None] * weight.float()
    rounded = unrounded.to(x.dtype)
    expected, other = (rounded, unrounded) if options.get("round_first") else (unrounded, rounded)

    rowwise, columnwise = (
        quantize_with_reference(values, "mxfp8") for values in (expected, make_transposed_copy(expected))
    )
    assert torch.equal(get_bits(output.rowwise_data), get_bits(rowwise.data))
    assert torch.equal(get_bits(output.rowwise_scale_inv)[:64], get_bits(rowwise.scale))
    assert torch.equal(get_bits(output.columnwise_data).T, get_bits(columnwise.data))
    assert torch.equal(get_bits(output.columnwise_scale_inv)[:2].T, get_bits(columnwise.scale))
    assert (
        0.02 < (get_bits(rowwise.data) != get_bits(quantize_with_reference(other, "mxfp8").data)).float().mean() < 0.05
    )


def test_te_round_first_must_be_a_bool():
    with pytest.raises(TypeError, match="round_first must be True or False"):
        mxnorm.compat.te.rmsnorm_mxfp8(randn(2, 32), randn(32), 1e-5, round_first="yes")
