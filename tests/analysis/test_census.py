"""mxnorm.census: its figures."""

import math
from dataclasses import asdict

import census_reference
import numpy as np
import pytest
import torch
from layer_model import round_input
from support import DEVICE, FORMAT_NAMES, make_extreme_values

import mxnorm
from mxnorm.analysis.matrix import Matrix
from mxnorm.analysis.schemes import Scheme
from mxnorm.reference import chunks


def sample_heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(2).exp()


def index_by_scheme(rows):
    return {row.scheme: row for row in rows}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(70, 333), (3, 50, 96), (40, 9, 3, 3), (3, 9000)], ids=str)
def test_metrics_match_a_float64_calculation(monkeypatch, shape, dtype):
    for limit in ("_CPU_ELEMENTS", "_GPU_ELEMENTS"):
        monkeypatch.setattr(chunks, limit, 4096)  # so that scales must span several chunks
    x = sample_heavy_tailed(*shape).to(dtype)
    x[1], x.view(-1)[[5, 77, -1]] = 0, torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    before = x.clone()
    for row in mxnorm.census(x.to(DEVICE), census_reference.SCHEMES):
        actual = asdict(row)
        expected = census_reference.compute_metrics([x.double().flatten(0, -2).numpy()], actual.pop("scheme"))
        # The second bound is the float32 rounding error of the scales.
        assert actual == pytest.approx(expected, rel=1e-4, abs=2e-7)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)


def test_a_uniform_tensor_has_the_published_errors():
    rows = index_by_scheme(mxnorm.census(torch.rand(2048, 1024, device=DEVICE) * 2 - 1))
    assert list(rows) == [*FORMAT_NAMES, "fp8_tensor", "int8_column", "fp8_block32"]
    assert rows["fp8_tensor"].max_error == pytest.approx(1 / 28, rel=1e-4)
    assert rows["int8_column"].max_error == pytest.approx(1 / 254, rel=1e-3)
    bits = [rows[name].bits_per_value for name in ("mxfp8", "mxfp6_e2m3", "mxfp4", "nvfp4", "fp8_block32")]
    assert bits == pytest.approx([8.25, 6.25, 4.25, 4.5, 9], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [5, 40, 200])
def test_the_errors_are_those_of_quantize(dtype, width):
    x = make_extreme_values(33, width, dtype).nan_to_num(0.0, 0.0, 0.0).to(DEVICE)
    for row in mxnorm.census(x, FORMAT_NAMES):
        values = mxnorm.quantize(x, row.scheme).dequantize().double()
        errors = (values - x.double()).abs() / x.abs().max()
        assert (row.max_error, row.rms_error) == pytest.approx(
            [errors.max().item(), errors.square().mean().sqrt().item()], rel=1e-5
        )
        assert row.flushed == ((values == 0) & (x != 0)).sum().item() / x.numel()


@pytest.mark.parametrize("square", [False, True])
def test_an_activation_has_the_second_level_scales_of_a_layers_input(monkeypatch, square):
    for limit in ("_CPU_ELEMENTS", "_GPU_ELEMENTS"):
        monkeypatch.setattr(chunks, limit, 128)  # so that a row spans several chunks
    x = (sample_heavy_tailed(6, 300) * torch.logspace(-8, 8, 6)[:, None]).to(DEVICE)
    x[2], format = 0, mxnorm.Format.get("nvfp4", square=square)
    actual = Matrix(x, has_row_scale=True).read_values(Scheme("nvfp4", format))
    assert torch.equal(actual, round_input(x, format).float())


def test_layout_and_container_do_not_matter():
    x = sample_heavy_tailed(6, 7, 40)
    array = x.numpy()
    frozen = np.asfortranarray(array)
    frozen.flags.writeable = False
    others = [x.permute(2, 0, 1).contiguous().permute(1, 2, 0), torch.nn.Parameter(x), frozen, array.astype(">f4")]
    others.append(array[::-1].copy()[::-1])
    assert [mxnorm.census(other) for other in others] == [mxnorm.census(x)] * len(others)


def test_scalars_zeros_and_tensors_with_no_finite_value():
    assert index_by_scheme(mxnorm.census(torch.tensor(5.0)))["mxfp4"].max_error == pytest.approx(1 / 5)
    assert mxnorm.census(np.float64(5)) == mxnorm.census(torch.tensor([5.0], dtype=torch.float64))
    assert {(row.max_error, row.flushed, row.snr_db) for row in mxnorm.census(torch.zeros(3, 5))} == {(0, 0, math.inf)}
    for row in mxnorm.census(torch.full((4,), math.nan)):
        assert row.non_finite == 4 and math.isnan(row.max_error) and math.isnan(row.snr_db)


def test_magnitude_does_not_matter_until_float32_ends():
    x = torch.randn(8, 64, dtype=torch.float64)
    for multiplier in (2.0**-90, 2.0**100):
        assert mxnorm.census((x * multiplier).float(), "mxfp4") == mxnorm.census(x.float(), "mxfp4")
    for huge, tiny in zip(mxnorm.census(x * 1e300), mxnorm.census(x * 1e-300), strict=True):
        assert (huge.saturated, huge.max_error, tiny.flushed, tiny.max_error) == (1, 1, 1, 1)


def test_formats_are_named_so_that_they_can_be_asked_for_again():
    custom_format = mxnorm.Format("e2m1", 16, rounding="floor", square=True)
    rows = mxnorm.census(x := torch.randn(32, 32), ["all", custom_format, mxnorm.Format("e4m3"), "mxfp4:block=16"])
    assert [row.scheme for row in rows[11:]] == ["e2m1:block=16:rounding=floor:square=true", "e2m1:block=16"]
    assert mxnorm.census(x, [row.scheme for row in rows]) == rows
    assert repr(rows).splitlines()[1].split()[:2] == ["mxfp8", "8.25"]


@pytest.mark.parametrize(
    ("tensor", "formats", "error", "message"),
    [
        ([1.0], None, TypeError, "tensor must be"),
        (torch.ones(3, dtype=torch.int32), None, TypeError, "tensor .* integers"),
        (torch.ones(3).to(torch.float8_e4m3fn), None, TypeError, "already quantised"),
        (mxnorm.quantize(torch.ones(32)), None, TypeError, "already quantised"),
        (torch.ones(3, device="meta"), None, TypeError, "meta"),
        (torch.ones(0, 3), None, ValueError, "tensor .* empty"),
        (torch.ones(3), [], ValueError, "formats is empty"),
        (torch.ones(3), [8], TypeError, "formats must hold"),
        (torch.ones(3), "fp9", ValueError, "formats must be .* got 'fp9'"),
        (torch.ones(3), "mxfp4:block=7", ValueError, "formats .* block must be"),
        (torch.ones(3), "mxfp4:size=16", ValueError, "'size' is not"),
    ],
)
def test_bad_arguments_are_named(tensor, formats, error, message):
    with pytest.raises(error, match=message):
        mxnorm.census(tensor, formats)


def test_an_mps_tensor_is_measured_on_the_cpu(monkeypatch):
    """MPS has no float64. The stand-in for device memory holds NaN, so only its CPU copy gives the expected rows."""
    host, device = torch.randn(4, 32), torch.full((4, 32), math.nan)
    expected, copy_to_cpu = mxnorm.census(host, "mxfp8"), torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda tensor: tensor.data_ptr() == device.data_ptr()))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: host if tensor.is_mps else copy_to_cpu(tensor))
    assert mxnorm.census(device, "mxfp8") == expected
