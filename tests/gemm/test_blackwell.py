"""Blackwell's native GEMMs: the arguments of scaled_mm on any machine, and the results on a Blackwell GPU."""

import pytest
import torch
import torch.nn.functional as F
from layer_model import assert_near, check_first_tokens_unchanged, check_layer, make_layer
from support import DEVICE, HAS_GPU, get_bits, randn

import mxnorm
from mxnorm import Format, Recipe
from mxnorm.core.recipe import OperandConfig
from mxnorm.functional import operands
from mxnorm.gemm import cublas, table
from mxnorm.ops import gemm

MAJOR = torch.cuda.get_device_capability()[0] if HAS_GPU else 0
each_format = pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])


def make_operand(x, name, layout="swizzled"):
    return operands.quantize_operands(x, OperandConfig(Format.get(name)), layout).rowwise


def record_scaled_mm_arguments(monkeypatch, call):
    """Return the two matrices and the two block scales that `call` passes to either form of scaled_mm."""
    arguments = []

    def record_arguments(a, b, *args, **options):
        scales = [s[0] if isinstance(s, list) else s for s in (*args, options.get("scale_a"), options.get("scale_b"))]
        arguments.extend([a, b, *(s for s in scales if isinstance(s, torch.Tensor))])
        return torch.zeros(a.shape[0], b.shape[1], dtype=torch.bfloat16, device=a.device)

    for owner, attribute in ((F, "scaled_mm"), (torch, "_scaled_mm")):
        monkeypatch.setattr(owner, attribute, record_arguments)
    call()
    return arguments


@pytest.fixture
def validating_scaled_mm(monkeypatch):
    """Make scaled_mm validate the scales of meta tensors.

    In PyTorch 2.16 the functional overload's meta kernel skips them, and the `out` overload runs the C++ validation
    that a GPU call gets. In 2.11 the `out` overload has no meta kernel, and the functional one validates in Python.
    """
    scaled_mm = torch._scaled_mm_v2

    def call_out_overload(a, b, *arguments):
        functional = scaled_mm(a, b, *arguments)
        return scaled_mm(a, b, *arguments, out=torch.empty_like(functional))

    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2.out", "Meta"):
        monkeypatch.setattr(torch, "_scaled_mm_v2", call_out_overload)


@each_format
@pytest.mark.parametrize("fault", ["size", "dtype"])
def test_scaled_mm_refuses_invalid_scales(validating_scaled_mm, monkeypatch, name, fault):
    """The control for the next test, which passes vacuously if PyTorch validates nothing."""
    a, get_scaling = make_operand(randn(128, 512), name).to("meta"), cublas._get_native_scaling
    corrupt = {"size": lambda scale: scale.repeat(3, 1), "dtype": lambda scale: scale.view(torch.uint8)}[fault]

    def get_corrupted_scaling(q):
        scaling = get_scaling(q)
        if name == "nvfp4":
            block_scale, tensor_scale = scaling.scale
            return scaling._replace(scale=[corrupt(block_scale), tensor_scale])
        return scaling._replace(scale=corrupt(scaling.scale))

    monkeypatch.setattr(cublas, "_get_native_scaling", get_corrupted_scaling)
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)scal(e|ing)"):
        cublas.multiply_native(a, a, None, None, torch.bfloat16)


@each_format
@pytest.mark.parametrize("layout", ["compact", "swizzled"])
@pytest.mark.parametrize(("rows", "width", "out"), [(256, 512, 128), (1, 48, 33), (130, 2880, 129)])
def test_scaled_mm_accepts_the_operands_shapes_dtypes_and_strides(validating_scaled_mm, name, layout, rows, width, out):
    a, b = (make_operand(randn(count, width), name, layout).to("meta") for count in (rows, out))
    vector = torch.empty(out, device="meta")
    layer_input = operands.quantize_operands(randn(rows, width), Recipe.get(name).fprop.a, layout).rowwise.to("meta")
    for left, output_scale, bias in (
        (a, None, None),
        (a, None, vector),
        (a, vector, None),
        (layer_input, None, vector),
    ):
        try:
            result = cublas.multiply_native(left, b, output_scale, bias, torch.bfloat16)
        except RuntimeError as error:
            if name == "mxfp4" and "for MX scaling scale_a must have" in str(error):
                pytest.xfail("PyTorch's meta check counts MXFP4's scales by the packed width")
            raise
        assert (result.shape, result.dtype, result.is_contiguous()) == ((rows, out), torch.bfloat16, True)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize(("rows", "width", "out"), [(256, 512, 128), (33, 2880, 144)])
def test_bytes_equal_torchaos(backend, monkeypatch, name, rows, width, out):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x, weight, element = randn(rows, width), randn(out, width), torch.float8_e4m3fn
    element = torch.float4_e2m1fn_x2 if name == "mxfp4" else element
    a, b = (
        mx.MXTensor.to_mx(t, element, 32, mx.ScaleCalculationMode.RCEIL, mx.KernelPreference.AUTO) for t in (x, weight)
    )
    expected = record_scaled_mm_arguments(monkeypatch, lambda: torch.mm(a, b.t()))
    actual = record_scaled_mm_arguments(
        monkeypatch,
        lambda: cublas.multiply_native(make_operand(x, name), make_operand(weight, name), None, None, x.dtype),
    )
    assert len(actual) == len(expected) == 4
    for actual_arg, expected_arg in zip(actual[:2], expected[:2], strict=True):
        assert (actual_arg.dtype, actual_arg.shape) == (expected_arg.dtype, expected_arg.shape)
        assert actual_arg.stride() == expected_arg.stride()
    for actual_arg, expected_arg in zip(actual, expected, strict=True):
        assert actual_arg.dtype == expected_arg.dtype
        assert torch.equal(get_bits(actual_arg).flatten(), get_bits(expected_arg).flatten())


def test_nvfp4_layout_equals_torchaos(backend, monkeypatch):
    """torchao rounds a few scales differently, so the tensors here need no rounding."""
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

    def make_representable(rows):
        codes = torch.tensor([-6, -3, -0.5, 0, 1, 1.5, 4, 6])[torch.randint(8, (rows, 20, 16))]
        codes[:, :, 0], scales = 6, 2.0 ** torch.randint(-3, 6, (rows, 20, 1))
        scales[0] = 448
        return (codes * scales).flatten(1).to(DEVICE, torch.bfloat16)

    x, weight, one = make_representable(33), make_representable(144), torch.ones((), device=DEVICE)
    activation_options = nv.QuantizeTensorToNVFP4Kwargs()  # without it, torchao multiplies the dequantised values
    a, b = (nv.NVFP4Tensor.to_nvfp4(t, per_tensor_scale=one, act_quant_kwargs=activation_options) for t in (x, weight))
    expected = record_scaled_mm_arguments(monkeypatch, lambda: torch.mm(a, b.t()))
    actual = record_scaled_mm_arguments(
        monkeypatch,
        lambda: cublas.multiply_native(make_operand(x, "nvfp4"), make_operand(weight, "nvfp4"), None, None, x.dtype),
    )
    for actual_arg, expected_arg in zip(actual, expected, strict=True):
        assert actual_arg.dtype == expected_arg.dtype
        assert torch.equal(get_bits(actual_arg).flatten(), get_bits(expected_arg).flatten())


def emulate_scaled_mm(a, b, a_scale, kind, b_scale, *_, bias, output_dtype):
    """Compute scaled_mm's documented result for swizzled scales."""
    name = "nvfp4" if isinstance(kind, list) else "mxfp8" if a.dtype == torch.float8_e4m3fn else "mxfp4"

    def dequantize_operand(data, scale):
        scale, tensor_scale = scale if name == "nvfp4" else (scale, None)
        return mxnorm.QTensor(data, scale.flatten(), name, layout="swizzled", tensor_scale=tensor_scale).dequantize(
            torch.float64
        )

    out = dequantize_operand(a, a_scale) @ dequantize_operand(b.T, b_scale).T
    return (out if bias is None else out + bias).to(output_dtype)


@each_format
@pytest.mark.parametrize("norm", [None, "rms", "mx"])
def test_layers_on_a_simulated_blackwell_gpu(kernels, monkeypatch, name, norm):
    calls = []
    monkeypatch.setattr(table, "get_major_capability", lambda backend_name, device: 10)
    # Bypass the caches that hold the real device's selections.
    monkeypatch.setattr(operands, "select_layout", table.select_layout.__wrapped__)
    monkeypatch.setattr(gemm, "_get_runner", table.plan_gemm)
    monkeypatch.setattr(F, "scaled_mm", lambda *args, **options: calls.append(1) or emulate_scaled_mm(*args, **options))
    check_layer(make_layer(96, 72, norm, Recipe(name, name, name), torch.bfloat16), randn(42, 96))
    assert len(calls) == 3
    if name == "nvfp4":
        check_first_tokens_unchanged(make_layer(96, 72, norm, name), 6, 96)
        assert len(calls) == 5
    if name == "mxfp8":
        layer, x = mxnorm.freeze(make_layer(128, 72, norm, name), rebase=True), randn(42, 128)
        actual, layer.recipe = layer(x), Recipe(exact=True)
        assert_near(actual, layer(x).double(), roundings=2)
        assert len(calls) == 4


@each_format
@pytest.mark.skipif(MAJOR < 10, reason="needs a Blackwell GPU")
@pytest.mark.parametrize(("rows", "width", "out"), [(256, 512, 128), (33, 2880, 129)])
def test_on_a_blackwell_gpu(name, rows, width, out):
    if table.select_layout(None, torch.device(DEVICE), Recipe.get(name).fprop) != "swizzled":
        pytest.skip(f"scaled_mm does not take {name} on this GPU")
    x, weight = (mxnorm.quantize(randn(count, width), name, layout="swizzled") for count in (rows, out))
    bias = randn(out)
    expected = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T + bias
    assert_near(mxnorm.linear(x, weight, bias), expected, roundings=2)
    for norm in (None, "rms", "mx"):
        check_layer(make_layer(width, out, norm, Recipe(name, name, name), torch.bfloat16), randn(rows, width))
