"""At a fixed batch shape, a token's output does not depend on the values of other tokens."""

import pytest
import torch
from layer_model import assert_near, check_first_tokens_unchanged, check_layer, make_layer
from support import DEVICE, FORMAT_NAMES, HAS_GPU, assert_same_values, needs_gpu, randn

import mxnorm
from mxnorm import Format, Recipe
from mxnorm.gemm.table import plan_gemm


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_format(backend, name):
    layer = make_layer(128, 16, None, name)
    check_first_tokens_unchanged(layer, 6, 128)
    check_first_tokens_unchanged(mxnorm.freeze(layer), 6, 128)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("nvfp4", "nvfp4", None),
        Recipe("nvfp4", None, "nvfp4"),
        Recipe("nvfp4", "mxfp4", exact=True),
        Recipe(Format("e4m3", 32, "e4m3"), "mxfp8"),
    ],
    ids=["quantization-aware", "input only", "exact", "e4m3 elements"],
)
def test_recipes_with_row_scales(backend, recipe):
    layer = make_layer(128, 16, None, recipe)
    check_first_tokens_unchanged(layer, 6, 128)
    check_layer(layer, randn(6, 128, dtype=torch.float32) * torch.logspace(-2, 2, 6, device=DEVICE)[:, None])


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_under_a_norm(backend, norm):
    check_first_tokens_unchanged(make_layer(128, 16, norm, "nvfp4"), 6, 128)


def test_frozen_layer_with_a_large_batch(backend):
    check_first_tokens_unchanged(mxnorm.freeze(make_layer(128, 16, None, "nvfp4")), 300, 128)


@pytest.mark.parametrize("grad_format", ["mxfp8", None])
def test_compiled_layer(grad_format):
    layer = make_layer(128, 16, None, Recipe("nvfp4", "nvfp4", grad_format))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    check_first_tokens_unchanged(compiled, 6, 128)
    check_layer(layer, randn(9, 128, dtype=torch.float32), call=compiled)


@pytest.mark.parametrize(
    ("token_count", "width", "out_features"), [(130, 1024, 16), pytest.param(1100, 8192, 4096, marks=needs_gpu)]
)
def test_fixup_sum_order_does_not_depend_on_the_flagged_row_count(
    kernels, monkeypatch, token_count, width, out_features
):
    """One flagged row's sum is split over several CTAs. With every row flagged, one CTA computes each sum."""
    monkeypatch.setattr("mxnorm.kernels.gemm.fixup.get_max_split_k", lambda k: k // 256)
    monkeypatch.setattr("mxnorm.ops.gemm._get_runner", plan_gemm)  # bypasses the plan cache
    weight = randn(out_features, width, dtype=torch.float32) * 2 ** (3 * randn(1, width, dtype=torch.float32).tanh())
    weight[:, :32] = 0
    with mxnorm.backend("reference"):
        x, weight = randn(token_count, width, dtype=torch.float32), mxnorm.quantize(weight)
    x *= 2 ** (4 * randn(1, width, dtype=torch.float32))  # so that float32 sums are inexact
    outputs = []
    for flagged_row_count in (1, 65, token_count):
        x[:flagged_row_count, 0] = 1e9
        with mxnorm.backend("reference"):
            quantized = mxnorm.quantize(x)
            expected = quantized.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
        outputs.append(mxnorm.linear(quantized, weight, out_dtype=torch.float32))
        assert_near(outputs[-1], expected)
    assert_same_values(outputs[1][0], outputs[0][0])
    assert_same_values(outputs[2][:65], outputs[1][:65])
