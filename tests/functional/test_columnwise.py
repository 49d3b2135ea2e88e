"""Column-wise outputs, square blocks, sm_margin and Transformer Engine's buffers."""

import json
import math

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    HAS_GPU,
    assert_same_bytes,
    assert_same_values,
    check_norm_quantize,
    format_test_id,
    get_best_layout,
    get_bits,
    make_extreme_values,
    make_transposed_copy,
    needs_gpu,
    poison_allocator,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Format
from mxnorm.core.layouts import round_up, swizzle
from mxnorm.reference import chunks

# The thread method, as a signal handler cannot interrupt a CUDA call that is blocked on a hung GPU.
deadlock_timeout = pytest.mark.timeout(300, method="thread")
MAX_SM_MARGIN = torch.cuda.get_device_properties().multi_processor_count - 1 if HAS_GPU else 1


def check_quantize_both(x, format, layout="compact"):
    poison_allocator()
    rowwise, columnwise = mxnorm.quantize_both(x, format, layout=layout)
    assert_same_bytes(rowwise, quantize_with_reference(x.contiguous(), format, layout=layout))
    assert_same_bytes(columnwise, quantize_with_reference(make_transposed_copy(x), format, layout=layout))
    assert columnwise.data.is_contiguous()
    return rowwise, columnwise


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_every_format(backend, format):
    check_quantize_both(make_extreme_values(130, 200, torch.bfloat16), format, get_best_layout(format))
    check_norm_quantize(randn(70, 160), randn(160), norm="mx", format=format, columnwise=True)


@pytest.mark.parametrize("rowwise", [True, False])
@pytest.mark.parametrize("rows", [0, 1, 33, 127, 4097])
@pytest.mark.parametrize(("norm", "format"), [("rms", "mxfp8"), ("mx", "nvfp4")])
def test_ragged_rows(backend, norm, format, rows, rowwise):
    width = 2880 if HAS_GPU else 32
    poison_allocator()
    options = {"norm": norm, "format": format, "layout": "swizzled", "rowwise": rowwise, "columnwise": True}
    out = check_norm_quantize(randn(rows, width), randn(width), **options)
    assert out.columnwise.shape == (width, rows)


@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (77,), (1, 1), (33, 7), (3, 11, 100)])
def test_ragged_shapes_without_a_norm(backend, shape):
    check_quantize_both(randn(*shape), "nvfp4", "swizzled")
    check_quantize_both(randn(*shape), "fp8_block128")


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("width", [100, 288])
def test_every_option_at_once_in_place(backend, width, dtype):
    x, residual = randn(3, 40, width, dtype=dtype)[:, 5:], randn(3, 35, width, dtype=dtype)
    options = {"weight_offset": 1.0, "keep_normed": True, "round_first": True, "layout": "swizzled"}
    check_norm_quantize(
        x, randn(width), norm="rms", residual=residual, residual_out=residual, columnwise=True, **options
    )


@pytest.mark.parametrize("block", [16, 64, 128])
def test_other_blocks(kernels, block):
    format = Format.get("mxfp4", block=block)
    check_norm_quantize(
        randn(70, 128), norm=mxnorm.Norm("mx", 1, 128), format=format, layout="swizzled", columnwise=True
    )


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_block128"])
@pytest.mark.parametrize(("norm", "width"), [("rms", 128), ("rms", 7), ("mx", 96), (mxnorm.Norm("mx", 1, 64), 128)])
def test_rows_that_fit_in_a_2d_tile(kernels, norm, width, format):
    check_norm_quantize(randn(141, width), randn(width), norm=norm, format=format, columnwise=True)


def test_every_e4m3_scale(backend):
    scales = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    x = 6 * scales.repeat_interleave(16).expand(16, -1).contiguous().to(DEVICE)
    rowwise, columnwise = mxnorm.quantize_both(x, "nvfp4", tensor_scale=1.0)
    assert get_bits(rowwise.scale).tolist() == [list(range(128))] * 16
    assert get_bits(columnwise.scale)[::16, 0].tolist() == list(range(128))


def test_rows_too_wide_for_one_tile(backend):
    width = 65_536 if HAS_GPU else 8320
    check_norm_quantize(randn(3, width), randn(width), norm="rms", format="fp8_block128", columnwise=True)


def test_a_nan_propagates_to_its_row_and_the_column_blocks_that_contain_it(backend):
    x = randn(70, 96)
    x[40, 3] = math.nan
    out = check_norm_quantize(x, randn(96), norm="rms", columnwise=True, layout="swizzled")
    assert out.rowwise.dequantize().isnan().all(1).nonzero().tolist() == [[40]]
    assert out.columnwise.dequantize().isnan().all(0).tolist() == [32 <= row < 64 for row in range(70)]


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_block128"])
def test_a_transposed_view(backend, format):
    x = make_extreme_values(70, 136, torch.bfloat16).T
    layout = get_best_layout(format)
    assert_same_bytes(
        mxnorm.quantize(x, format, layout=layout), quantize_with_reference(x.contiguous(), format, layout=layout)
    )
    check_quantize_both(x, format, layout)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_block128"])
def test_square_blocks(backend, format):
    format, x = Format.get(format, square=True), randn(150, 200) * randn(150, 1).exp()
    size = format.block
    x[140, 190] = math.inf
    rowwise, columnwise = check_quantize_both(x, format, get_best_layout(format))
    assert_same_values(columnwise.dequantize().T, rowwise.dequantize())
    assert_same_values(mxnorm.fake_quantize(x, format), rowwise.dequantize(x.dtype))

    # A square's scale equals that of a one-row block with the same amax.
    square_amax = torch.nn.functional.max_pool2d(x.float().abs()[None], size, ceil_mode=True)[0]
    repeated_amax = square_amax.repeat_interleave(size, 0)[:150].repeat_interleave(size, 1)
    expected = quantize_with_reference(
        repeated_amax, Format.get(format, square=False), tensor_scale=rowwise.tensor_scale
    )
    assert torch.equal(get_bits(mxnorm.quantize(x, format).scale), get_bits(expected.scale))

    out = check_norm_quantize(randn(150, 160), randn(160), norm="mx", format=format, columnwise=True)
    assert_same_values(out.columnwise.dequantize().T, out.rowwise.dequantize())
    check_norm_quantize(randn(40, 160), norm="rms", format=format)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "fp8_block128"])
def test_both_outputs_with_square_blocks_from_misaligned_rows(backend, format):
    format, x = Format.get(format, square=True), randn(150, 201)[:, 1:]
    for q, values in zip(mxnorm.quantize_both(x, format), (x, make_transposed_copy(x)), strict=True):
        assert_same_bytes(q, quantize_with_reference(values, format))
    check_norm_quantize(x, norm="rms", format=format, columnwise=True)


@pytest.mark.parametrize("square", [False, True])
def test_reference_does_not_depend_on_its_chunks(monkeypatch, square):
    x, format = torch.randn(3, 40, 300)[:, 3:], Format.get("nvfp4", square=square)

    def quantize_all():
        normed = mxnorm.norm_quantize(x, norm="rms", format=format, columnwise=True)
        return *mxnorm.quantize_both(x, format), normed.rowwise, normed.columnwise

    unchunked = quantize_all()
    monkeypatch.setattr(chunks, "_CPU_ELEMENTS", 256)
    for q, expected in zip(quantize_all(), unchunked, strict=True):
        assert_same_bytes(q, expected)


@pytest.mark.parametrize("rows", [1, 141])
@pytest.mark.parametrize(("norm", "format"), [("rms", "mxfp8"), ("mx", "nvfp4")])
def test_small_and_large_inputs_give_the_same_bytes(kernels, request, norm, format, rows):
    x, weight, residual = randn(rows, 416), randn(416), randn(rows, 416)

    def quantize_in_place():
        updated = residual.clone()
        poison_allocator()
        options = {"norm": norm, "format": format, "layout": "swizzled", "columnwise": True}
        return check_norm_quantize(x, weight, residual=updated, residual_out=updated, **options)

    small = quantize_in_place()
    request.getfixturevalue("large_input_schedule")
    large = quantize_in_place()
    assert_same_values(large.rstd, small.rstd)
    for actual, expected in ((large.rowwise, small.rowwise), (large.columnwise, small.columnwise)):
        assert_same_bytes(actual, expected)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_sm_margin_changes_no_byte(kernels, format, columnwise):
    x, weight = (randn(4097, 2880), randn(2880)) if HAS_GPU else (randn(141, 1024), randn(1024))
    options = {"norm": "rms", "format": format, "layout": "swizzled", "columnwise": columnwise}
    expected = mxnorm.norm_quantize(x, weight, **options)
    for margin in {1, MAX_SM_MARGIN}:
        poison_allocator()
        out = mxnorm.norm_quantize(x, weight, sm_margin=margin, **options)
        assert_same_values(out.rstd, expected.rstd)
        assert_same_bytes(out.rowwise, expected.rowwise)
        assert (out.columnwise is not None) == columnwise
        if columnwise:
            assert_same_bytes(out.columnwise, expected.columnwise)


@needs_gpu
@pytest.mark.parametrize("columnwise", [False, True])
def test_sm_margin_limits_the_grid(tmp_path, columnwise):
    x = randn(4096, 4096)
    mxnorm.norm_quantize(x, norm="rms", columnwise=columnwise, sm_margin=MAX_SM_MARGIN)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        mxnorm.norm_quantize(x, norm="rms", columnwise=columnwise, sm_margin=MAX_SM_MARGIN)
        torch.cuda.synchronize()
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = [event["args"] for event in events if event.get("cat") == "kernel"]
    assert len(launches) == 1 + columnwise  # the column-wise kernel has a prologue
    for launch in launches:
        threads = launch["grid"][0] * launch["block"][0]
        assert threads <= 2048
        assert threads * launch["registers per thread"] <= 65_536


@needs_gpu
@deadlock_timeout
@pytest.mark.parametrize(("rows", "margin"), [(333, 0), (4097, 0), (4097, MAX_SM_MARGIN)])
def test_the_same_bytes_in_1000_runs_with_a_concurrent_stream(rows, margin):
    x, weight, residual = randn(rows, 2880), randn(2880), randn(rows, 2880)
    options = {"norm": "rms", "columnwise": True, "layout": "swizzled"}
    expected = check_norm_quantize(x, weight, residual=residual, **options)

    def get_output_bytes(out):
        tensors = (
            out.rowwise.data,
            out.rowwise.scale,
            out.columnwise.data,
            out.columnwise.scale,
            out.rstd,
            out.residual,
        )
        return [tensor.view(torch.uint8) for tensor in tensors]

    other_stream, gemm_operand = torch.cuda.Stream(), randn(4096, 4096)
    differences = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for _ in range(1000):
        other_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other_stream):
            gemm_operand @ gemm_operand
        updated = residual.clone()
        out = mxnorm.norm_quantize(x, weight, residual=updated, residual_out=updated, sm_margin=margin, **options)
        for actual_bytes, expected_bytes in zip(get_output_bytes(out), get_output_bytes(expected), strict=True):
            differences += (actual_bytes != expected_bytes).any()
    assert differences == 0


@needs_gpu
def test_a_margin_that_leaves_no_multiprocessor_is_refused():
    with pytest.raises(ValueError, match="sm_margin must be under"):
        mxnorm.norm_quantize(randn(2, 64), norm="rms", sm_margin=MAX_SM_MARGIN + 1)


@deadlock_timeout
def test_ctas_may_start_in_any_order(kernels, large_input_schedule, monkeypatch):
    if HAS_GPU:
        pytest.skip("only the interpreter's CTA order can be set")
    from triton.runtime.interpreter import interpreter_builder as builder

    # The interpreter runs one CTA at a time, so a CTA that waits for a later one deadlocks.
    set_grid_index = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_grid_index(builder.grid_dim[0] - 1 - x, y, z))
    check_norm_quantize(randn(200, 160), norm="rms", format="nvfp4", tensor_scale=0.01, columnwise=True)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 256), {}),
        ((33, 100), {"zero_centered_gamma": True}),
        ((2, 70, 96), {"with_2d_quantization": True, "sm_margin": 1}),
        ((33, 96), {"rowwise": False}),
        ((33, 96), {"columnwise": False}),
        ((129, 40), {"columnwise": False, "sm_margin": 1}),
        ((0, 96), {}),
        pytest.param((70, 33_024), {}, marks=needs_gpu),
        pytest.param((70, 33_001), {}, marks=needs_gpu),
        pytest.param((70, 33_024), {"with_2d_quantization": True}, marks=needs_gpu),
        pytest.param((70, 33_001), {"with_2d_quantization": True}, marks=needs_gpu),
    ],
    ids=str,
)
def test_transformer_engines_buffers(backend, shape, options, swizzled):
    x, weight = randn(*shape), randn(shape[-1])
    poison_allocator()
    out = mxnorm.compat.te.rmsnorm_mxfp8(x, weight, 1e-5, swizzled=swizzled, **options)

    x = x.flatten(0, -2).float()
    torch.testing.assert_close(out.rsigma, (x.square().mean(-1) + 1e-5).rsqrt(), rtol=2**-20, atol=0)
    y = x * out.rsigma[:, None] * (weight.float() + options.get("zero_centered_gamma", 0))
    format = Format.get("mxfp8", square=options.get("with_2d_quantization", False))
    for name, values in (("rowwise", y), ("columnwise", make_transposed_copy(y))):
        data, scale = getattr(out, f"{name}_data"), getattr(out, f"{name}_scale_inv")
        if not options.get(name, True):
            assert (data, scale) == (None, None)
            continue
        q = quantize_with_reference(values, format)
        codes, scales = get_bits(q.data)[:, : values.shape[1]], get_bits(q.scale)
        padded = torch.zeros(round_up(scales.shape[0], 128), round_up(scales.shape[1], 4), dtype=torch.uint8)
        padded[: scales.shape[0], : scales.shape[1]] = scales
        if name == "columnwise":
            codes, padded = codes.T, padded.T
        assert (data.dtype, scale.dtype, data.is_contiguous(), scale.is_contiguous()) == (
            torch.uint8,
            torch.uint8,
            True,
            True,
        )
        assert torch.equal(data.cpu(), codes.reshape(shape))
        assert torch.equal(scale.cpu(), swizzle(scales).view(padded.shape) if swizzled else padded)
