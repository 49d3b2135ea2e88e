import dataclasses
import math

import pytest
import torch

import mxnorm
from mxnorm import Format, Norm

PUBLISHED = {
    1: {16: 0.48142, 32: 0.42606, 64: 0.38519, 128: 0.35366},
    2: {16: 0.46883, 32: 0.41851, 64: 0.38031, 128: 0.35032},
}


def test_named_formats():
    assert Format.get("mxfp8") == Format("e4m3", 32, "e8m0", "rceil")
    assert Format.get("nvfp4") == Format("e2m1", 16, "e4m3")
    assert Format.get("fp8_block128") == Format("e4m3", 128, "fp32")
    assert Format.get("mxfp8", rounding="floor", block=64) == Format("e4m3", 64, rounding="floor")
    assert Format.get(Format("int4"), block=16) == Format("int4", 16)


def test_values_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Format.get("mxfp8").block = 64
    with pytest.raises(dataclasses.FrozenInstanceError):
        Norm("mx").p = 1


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("block", [16, 32, 64, 128])
def test_correction_matches_the_table(p, block):
    assert mxnorm.correction(p, block) == pytest.approx(PUBLISHED[p][block], abs=5e-6)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("block", [3, 32, 200])
def test_correction_matches_monte_carlo(p, block):
    samples = torch.randn(50_000, block).abs().amax(1).double() ** p
    standard_error = samples.std() / math.sqrt(len(samples))
    assert abs(mxnorm.correction(p, block) ** -p - samples.mean()) < 4 * standard_error


def test_correction_matches_closed_forms():
    assert mxnorm.correction(2, 1) == pytest.approx(1.0, rel=1e-10)
    assert mxnorm.correction(1, 1) == pytest.approx(math.sqrt(math.pi / 2), rel=1e-10)
    assert mxnorm.correction(1, 2) == pytest.approx(math.sqrt(math.pi) / 2, rel=1e-10)


def test_output_bounds():
    bounds = [norm.get_output_bound(4096) for norm in (Norm("rms"), Norm("mx"), Norm("mx", p=1))]
    assert bounds == pytest.approx([64, 27.03, 300.4], rel=1e-3)
