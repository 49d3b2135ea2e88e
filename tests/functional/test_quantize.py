"""quantize, dequantize and fake_quantize on each back end, against the reference on the CPU."""

import re

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    POWER_OF_TWO_FORMATS,
    assert_same_bytes,
    assert_same_values,
    format_test_id,
    get_best_layout,
    make_extreme_values,
    needs_gpu,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Format, QTensor
from mxnorm.core.formats import BLOCKS, ELEMENTS
from mxnorm.ops import quantize as quantize_op
from mxnorm.reference import chunks


def check_round_trip(x, format, layout="compact"):
    q, expected = mxnorm.quantize(x, format, layout=layout), quantize_with_reference(x, format, layout=layout)
    assert_same_bytes(q, expected)
    with mxnorm.backend("reference"):
        values = expected.dequantize(x.dtype)
    assert_same_values(q.dequantize(x.dtype), values)
    assert_same_values(mxnorm.fake_quantize(x, format), values)


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_named_formats(backend, format, dtype):
    check_round_trip(make_extreme_values(130, 416, dtype), format, get_best_layout(format))


@pytest.mark.parametrize("format", POWER_OF_TWO_FORMATS, ids=format_test_id)
def test_every_element_and_rounding(kernels, format):
    check_round_trip(make_extreme_values(64, 256, torch.float32), format)


@pytest.mark.parametrize("scale", ["e4m3", "fp32"])
@pytest.mark.parametrize("element", ELEMENTS)
def test_every_element_under_the_other_scales(kernels, element, scale):
    check_round_trip(make_extreme_values(64, 256, torch.float32), Format(element, scale=scale))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_every_block(kernels, format, block):
    check_round_trip(make_extreme_values(33, 392, torch.bfloat16), Format.get(format, block=block), "swizzled")


@pytest.mark.parametrize("shape", [(1,), (77,), (3, 5, 41), (2, 1, 3, 64), (1, 70_001), (0, 64), (4, 0), (2, 0, 8)])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_block128"])
def test_ragged_shapes(backend, format, shape):
    x = randn(*shape)
    check_round_trip(x, format, get_best_layout(format))
    q, block = mxnorm.quantize(x, format), Format.get(format).block
    assert q.shape == shape
    assert q.scale.shape == (*shape[:-1], -(-shape[-1] // block))
    padded = torch.nn.functional.pad(x, (0, -shape[-1] % block))
    assert torch.equal(q.data.view(torch.uint8), mxnorm.quantize(padded, format).data.view(torch.uint8))


@needs_gpu
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_amperes_software_encoders_on_this_gpu(kernels, monkeypatch, format):
    from mxnorm.kernels.quantize import plan
    from mxnorm.kernels.quantize.blockwise import blockwise_kernel
    from mxnorm.kernels.runtime.compiler import LOADED_KERNELS
    from mxnorm.kernels.runtime.launch import Launch

    launched, load_and_enqueue = [], Launch._load_and_enqueue

    def record_launch(self, *arguments):
        load_and_enqueue(self, *arguments)
        launched.append((self.signature, self.device))

    monkeypatch.setattr(plan, "get_architecture", lambda device: 80)
    monkeypatch.setattr(quantize_op, "_get_plan", quantize_op._Plan)
    monkeypatch.setattr(Launch, "_load_and_enqueue", record_launch)
    check_round_trip(make_extreme_values(67, 384, torch.float32), format)

    encoders = [(signature, device) for signature, device in launched if signature.kernel is blockwise_kernel]
    assert {signature.config.arch for signature, _ in encoders} == {80}
    for key in encoders:
        assert not re.search(r"cvt\.rn\.satfinite\.e\dm\d", LOADED_KERNELS[key].compiled.asm["ptx"])


@pytest.mark.parametrize("shape", [(1000,), (3, 700), (5, 7, 40), (2, 9, 3, 100)])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block128"])
def test_reference_does_not_depend_on_its_chunks(monkeypatch, format, shape):
    x = torch.randn(shape)
    unchunked = mxnorm.quantize(x, format, layout=get_best_layout(format))
    values = unchunked.dequantize()
    monkeypatch.setattr(chunks, "_CPU_ELEMENTS", 256)
    assert_same_bytes(mxnorm.quantize(x, format, layout=get_best_layout(format)), unchunked)
    assert_same_values(unchunked.dequantize(), values)
    assert_same_values(mxnorm.fake_quantize(x, format), values)


def test_stored_dtypes(backend):
    stored = {name: mxnorm.quantize(randn(2, 128), name) for name in FORMAT_NAMES}
    assert {name: (format_test_id(q.data.dtype), format_test_id(q.scale.dtype)) for name, q in stored.items()} == {
        "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu"),
        "mxfp8_e5m2": ("float8_e5m2", "float8_e8m0fnu"),
        "mxfp6_e2m3": ("uint8", "float8_e8m0fnu"),
        "mxfp6_e3m2": ("uint8", "float8_e8m0fnu"),
        "mxfp4": ("float4_e2m1fn_x2", "float8_e8m0fnu"),
        "mxint8": ("int8", "float8_e8m0fnu"),
        "nvfp4": ("float4_e2m1fn_x2", "float8_e4m3fn"),
        "fp8_block128": ("float8_e4m3fn", "float32"),
    }


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_block128"])
def test_qtensor_from_a_users_strided_bytes(backend, format):
    q = mxnorm.quantize(randn(3, 5, 200), format)
    data = torch.nn.functional.pad(q.data.view(torch.uint8), (1, 2))[..., 1:-2]
    scale = q.scale if format == "fp8_block128" else q.scale.view(torch.uint8)
    scale = scale.transpose(0, 1).contiguous().transpose(0, 1)
    tensor_scale = None if q.tensor_scale is None else q.tensor_scale.item()
    rebuilt = QTensor(data, scale, format, shape=q.shape, tensor_scale=tensor_scale)
    assert_same_bytes(rebuilt, q)
    assert_same_values(rebuilt.dequantize(), q.dequantize())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=format_test_id)
def test_every_fp8_code_decodes_with_nan_and_infinity_kept(backend, dtype):
    data = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype)
    ones = torch.full((8,), 127, dtype=torch.uint8, device=DEVICE)
    q = QTensor(data, ones, "mxfp8" if dtype == torch.float8_e4m3fn else "mxfp8_e5m2")
    assert_same_values(q.dequantize(), data.float())
    assert_same_values(q.dequantize(torch.float64), data.double())


def test_gradient_passes_straight_through(backend):
    x, grad = randn(4, 100).requires_grad_(), randn(4, 100)
    y = mxnorm.fake_quantize(x, "mxfp4")
    y.backward(grad)
    assert_same_values(y, mxnorm.fake_quantize(x.detach(), "mxfp4"))
    assert torch.equal(x.grad, grad)
    assert not mxnorm.quantize(x).dequantize().requires_grad


def test_meta_tensors():
    out = mxnorm.norm_quantize(torch.empty(3, 64, device="meta"), norm="rms", format="nvfp4")
    assert (out.rowwise.data.shape, out.rowwise.dequantize().shape, out.rstd.shape) == ((3, 32), (3, 64), (3,))


def test_deterministic_mode_and_inference_mode(backend):
    x = randn(3, 64)
    expected = mxnorm.quantize(x, "mxfp4")
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode():
            residual = torch.zeros_like(x)
            mxnorm.norm_quantize(x, norm="rms", residual=residual, residual_out=residual)
            assert_same_bytes(mxnorm.quantize(residual, "mxfp4"), expected)
    finally:
        torch.use_deterministic_algorithms(False)
