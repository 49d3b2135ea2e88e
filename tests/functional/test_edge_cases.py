"""Classes of bug that users have reported in other normalisation and MX libraries."""

import math

import pytest
import torch
from support import (
    DEVICE,
    FORMAT_NAMES,
    HAS_GPU,
    NORMS,
    assert_same_bytes,
    assert_same_values,
    check_norm_quantize,
    format_test_id,
    get_best_layout,
    get_bits,
    make_block,
    needs_gpu,
    poison_allocator,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Format, QTensor
from mxnorm.core.layouts import swizzle


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_zeros(backend, format):
    x = randn(3, 256)
    x[0], x[1, :128] = 0, 0
    for q in (mxnorm.quantize(x, format), mxnorm.norm_quantize(x, norm="mx", format=format, eps=0.0).rowwise):
        assert (q.dequantize()[x == 0] == 0).all()
        assert q.dequantize().isfinite().all()
    zero_weight_output = mxnorm.norm_quantize(x, torch.zeros_like(x[0]), norm="rms", format=format).rowwise
    for q in (mxnorm.quantize(torch.zeros_like(x), format), zero_weight_output):
        assert (q.dequantize() == 0).all()
        assert q.tensor_scale is None or q.tensor_scale == 1
        assert q.format.scale == "fp32" or (get_bits(q.scale) == 0).all()


def test_the_sign_of_zero_is_kept(backend):
    for format in ("mxfp8", "mxfp6_e2m3", "mxfp4", "nvfp4"):
        values = mxnorm.fake_quantize(make_block(1.0, -0.0, -1e-9, 0.0), format)
        assert values[0, :4].signbit().tolist() == [False, True, True, False]


def test_tiny_values(backend):
    x = torch.full((1, 32), 2.0**-120, device=DEVICE)
    q = mxnorm.quantize(x)
    assert get_bits(q.scale).item() == 0
    assert (q.data.float() == 128).all()
    assert torch.equal(q.dequantize(), x)


def test_scale_decoding(backend):
    data = torch.ones(256, 32, device=DEVICE).to(torch.float8_e4m3fn)
    q = QTensor(data, torch.arange(256, dtype=torch.uint8, device=DEVICE)[:, None], "mxfp8")
    assert_same_values(q.dequantize()[:, 0], torch.tensor([*(2.0 ** (b - 127) for b in range(255)), math.nan]))


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_a_non_finite_value_affects_only_its_block(backend, format, special):
    x, size = randn(3, 256), Format.get(format).block
    x[1, size : 2 * size] = 0
    expected = mxnorm.fake_quantize(x, format)
    x[1, size + 9], expected[1, size : 2 * size] = special, math.nan
    q = mxnorm.quantize(x, format)
    assert_same_values(q.dequantize(x.dtype), expected)
    assert q.scale[1, 1].float().isnan()
    assert (get_bits(q.data).view(3, 256 // size, -1)[1, 1] == (0x7F if "fp8" in format else 0)).all()


@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "fp8_block128"])
def test_a_non_finite_value_affects_only_its_normalized_row(backend, format, norm):
    x, weight = randn(4, 96), randn(96)
    options = {"norm": norm, "format": format, "layout": get_best_layout(format)}
    expected = mxnorm.norm_quantize(x, weight, **options).rowwise.dequantize()
    x[1, 40], x[2, 7], expected[1:3] = math.nan, -math.inf, math.nan
    out = check_norm_quantize(x, weight, **options)
    assert_same_values(out.rowwise.dequantize(), expected)
    assert out.rstd.isnan().tolist() == [False, True, True, False]


def test_exponent(backend):
    assert [get_bits(mxnorm.quantize(make_block(amax)).scale).item() for amax in (448, 449)] == [127, 128]
    assert mxnorm.fake_quantize(make_block(957))[0, 0] == 960
    assert mxnorm.fake_quantize(make_block(957), Format.get("mxfp8", rounding="floor"))[0, 0] == 896


def test_huge_values_saturate(backend):
    assert mxnorm.fake_quantize(make_block(63488, dtype=torch.float16))[0, 0] == 65504
    for dtype in (torch.bfloat16, torch.float32):
        lowest = torch.finfo(dtype).min
        assert mxnorm.quantize(make_block(lowest, dtype=dtype)).dequantize(dtype)[0, 0] == lowest


@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
def test_a_row_that_overflows_is_nan(backend, norm):
    out = mxnorm.norm_quantize(torch.full((1, 64), 1e30, device=DEVICE), norm=norm)
    assert out.rstd.isnan().all()
    assert out.rowwise.dequantize().isnan().all()


def test_fp4_ties(backend):
    x = make_block(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)
    for values in (mxnorm.quantize(x, "mxfp4").dequantize(), mxnorm.fake_quantize(x, "mxfp4")):
        assert values[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


def test_fp8_rounding(backend):
    q = mxnorm.quantize(make_block(448, 126.24, 1.97, 1.0625, 1.0625001))
    assert q.dequantize()[0, :5].tolist() == [448, 128, 2, 1, 1.125]


def test_nvfp4_scale_range(backend):
    q = mxnorm.quantize(make_block(100, size=16), "nvfp4", tensor_scale=1 / 2688)
    assert get_bits(q.scale).item() == 0x7E
    assert q.dequantize()[0, 0].item() == pytest.approx(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=format_test_id)
def test_scalar_types(backend, dtype):
    x = randn(3, 64) * 50
    for call in (mxnorm.quantize, lambda *args, **kw: mxnorm.norm_quantize(*args, norm="rms", **kw).rowwise):
        expected = call(x, format="nvfp4", tensor_scale=2.0)
        assert expected.tensor_scale == 2
        on_device = torch.tensor([1, 2], dtype=dtype, device=DEVICE)[1:]
        for scale in (2, torch.tensor(2, dtype=dtype), on_device):
            assert_same_bytes(call(x, format="nvfp4", tensor_scale=scale), expected)


@needs_gpu
@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_tensor_scale_on_the_gpu_gives_nan(backend, value):
    q = mxnorm.quantize(randn(2, 32), "nvfp4", tensor_scale=torch.tensor(value, device=DEVICE))
    assert (get_bits(q.scale) == 0x7F).all()
    assert q.dequantize().isnan().all()


@pytest.mark.parametrize("width", [96, 2880])
@pytest.mark.parametrize("rows", [1, 33, 129])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_swizzle_padding_is_zero(backend, format, rows, width):
    x = randn(rows, width)
    x[0, 0] = math.nan
    padding = swizzle(torch.ones(rows, width // Format.get(format).block)) == 0
    for call in (mxnorm.quantize, lambda *args, **kw: mxnorm.norm_quantize(*args, norm="rms", **kw).rowwise):
        poison_allocator()
        scale = get_bits(call(x, format=format, layout="swizzled").scale)
        assert (scale[padding] == 0).all()
        assert (scale[~padding] != 0).all()


@pytest.mark.parametrize(("rows", "width"), [(2**19 + 3, 4096), (2**24 + 3, 32)], ids=["2^31 values", "2^24 rows"])
def test_large_tensors(backend, rows, width):
    if not HAS_GPU and backend == "triton":
        pytest.skip("too slow for the interpreter; the next test covers its addressing")
    row = randn(1, width)
    # Without a GPU, the rows have stride 0 to save memory.
    x = torch.cat([torch.ones_like(row).expand(rows - 1, -1), row]) if HAS_GPU else row.expand(rows, -1)
    out, single_row = (mxnorm.norm_quantize(t, norm="mx").rowwise for t in (x, row))
    assert_same_bytes(QTensor(out.data[-1:], out.scale[-1:], "mxfp8"), single_row)
    if HAS_GPU:
        for tensor in (x, x.view(1, -1)):
            layout = "swizzled" if tensor is x else "compact"
            values = mxnorm.quantize(tensor, "mxfp4", layout=layout).dequantize(x.dtype)
            assert_same_values(values.view(rows, width)[-1:], mxnorm.fake_quantize(row, "mxfp4"))


def test_offsets_past_2_to_the_31(backend):
    x = torch.empty(2**31 + 2**29, dtype=torch.bfloat16, device=DEVICE).as_strided((5, 64), (2**29 + 8, 1))
    x.copy_(randn(5, 64))
    check_norm_quantize(x, norm="rms")
    assert_same_bytes(mxnorm.quantize(x.T), quantize_with_reference(x.T.contiguous(), "mxfp8"))


STRIDED = {
    "column slice": lambda: randn(9, 256)[:, 64:160],
    "misaligned start": lambda: randn(9 * 96 + 1)[1:].view(9, 96),
    "misaligned rows": lambda: randn(9, 99)[:, :96],
    "every other column": lambda: randn(9, 192)[:, ::2],
    "transpose": lambda: randn(96, 9).T,
    "3-D slice": lambda: randn(4, 7, 96)[1:, 2:5],
    "4-D permutation": lambda: randn(2, 3, 5, 96).permute(2, 0, 1, 3)[:, :, ::2],
    "broadcast": lambda: randn(1, 96).expand(9, 96),
}


@pytest.mark.parametrize("view", STRIDED)
def test_strides(backend, view):
    x = STRIDED[view]()
    assert_same_bytes(mxnorm.quantize(x, "nvfp4"), quantize_with_reference(x.contiguous(), "nvfp4"))
    check_norm_quantize(x, randn(96), norm="mx", residual=randn(*x.shape), keep_normed=True)
    check_norm_quantize(randn(*x.shape), randn(96), norm="rms", format="fp8_block128", residual=x)


def test_strided_norm_weight(backend):
    for weight in (randn(192)[::2], randn(97)[1:], randn(1).expand(96)):
        check_norm_quantize(randn(3, 96), weight, norm="rms", format="nvfp4")


@pytest.mark.parametrize("name", ["x", "weight", "residual"])
def test_lazily_negated_views(backend, name):
    tensors = {"x": randn(3, 96), "weight": randn(96), "residual": randn(3, 96)}
    view = torch.complex(tensors[name].float(), tensors[name].float()).conj().imag
    lazy, plain = (mxnorm.norm_quantize(**tensors | {name: t}, norm="mx") for t in (view, view.resolve_neg()))
    assert_same_bytes(lazy.rowwise, plain.rowwise)


@pytest.mark.parametrize("width", [576, 1152, 2880, 5120])
@pytest.mark.parametrize("tokens", [0, 1, 33])
@pytest.mark.parametrize(("norm", "format"), [("rms", "mxfp8"), ("mx", "nvfp4")])
def test_ragged_sizes(backend, norm, format, tokens, width):
    x, residual = randn(tokens, width), randn(tokens, width)
    check_norm_quantize(x, randn(width), norm=norm, format=format, residual=residual, layout="swizzled")


def test_fp16_range(backend):
    out = mxnorm.norm_quantize(
        torch.full((2, 576), 300, dtype=torch.float16, device=DEVICE), norm="rms", keep_normed=True
    )
    assert (out.normed == 1).all()
    assert (out.rowwise.dequantize() == 1).all()


@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(backend, autocast):
    weight, residual = torch.nn.Parameter(randn(96, dtype=torch.float32)), randn(5, 96, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        check_norm_quantize(randn(5, 96), weight, norm="rms", residual=residual, keep_normed=True)


@pytest.mark.parametrize(("norm", "format"), [("rms", "mxfp8"), ("mx", "nvfp4")])
def test_batch_size(backend, norm, format):
    width = 2880 if HAS_GPU else 96
    x, weight = randn(4096, width), randn(width)
    full_batch = mxnorm.norm_quantize(x, weight, norm=norm, format=format)
    for size, count in ((255, 4096), (1, 4)):
        parts = [mxnorm.norm_quantize(part, weight, norm=norm, format=format) for part in x[:count].split(size)]
        for get_field in (lambda out: out.rstd, lambda out: out.rowwise.data, lambda out: out.rowwise.scale):
            assert torch.equal(
                torch.cat([get_bits(get_field(part)) for part in parts]), get_bits(get_field(full_batch))[:count]
            )


def test_inputs_are_read_only(backend):
    # float32 and contiguous, so that no conversion makes a copy by accident.
    inputs = x, weight, residual, scale = [
        randn(*s, dtype=torch.float32).abs() for s in ((6, 160), (160,), (6, 160), ())
    ]
    before = [tensor.clone() for tensor in inputs]
    q = mxnorm.quantize(x, "nvfp4", tensor_scale=scale)
    mxnorm.fake_quantize(x)
    mxnorm.norm_quantize(x, weight, norm="mx", format="nvfp4", residual=residual, weight_offset=1.0, tensor_scale=scale)
    mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, weight, 1e-6)
    q.dequantize()
    assert_same_bytes(q, quantize_with_reference(x, "nvfp4", tensor_scale=scale))
    assert all(torch.equal(actual, expected) for actual, expected in zip(inputs, before, strict=True))

    mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, weight, 1e-6, residual)
    assert torch.equal(residual, before[0] + before[2])


def test_an_updated_norm_weight_is_read(backend):
    x, weight = randn(2, 64), torch.nn.Parameter(randn(64))
    for _ in range(2):
        check_norm_quantize(x, weight, norm="rms", format="nvfp4")
        weight.data.mul_(3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_other_device(backend):
    for device in ("cuda:0", "cuda:1"):
        out = check_norm_quantize(randn(3, 64).to(device), norm="rms")
        assert out.rowwise.dequantize().device == torch.device(device)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("width", [7, 1000, 16_384, 40_001])
def test_threads_do_not_change_a_rows_sum(width):
    x, threads = torch.randn(5, width), torch.get_num_threads()
    full_batch = mxnorm.norm_quantize(x, norm="rms").rstd
    torch.set_num_threads(3)
    try:
        assert torch.equal(torch.cat([mxnorm.norm_quantize(row, norm="rms").rstd for row in x.split(1)]), full_batch)
    finally:
        torch.set_num_threads(threads)
