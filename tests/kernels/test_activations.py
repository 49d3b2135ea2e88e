"""The kernels' activations and their derivatives, against float64."""

import math

import pytest
import torch

from mxnorm.core.activations import ACTIVATIONS

pytest.importorskip("triton")

from kernel_activations import evaluate_activation


def compute_exact_cdf(activation, x):
    """Return activation(x) / x and its derivative, in forms that have no cancellation in either tail."""
    if activation == "gelu":
        return torch.erfc(-x / math.sqrt(2)) / 2, torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    linear, cubic = (1.0, 0.0) if activation == "silu" else (math.sqrt(8 / math.pi), 0.044715)
    z = linear * (x + cubic * x**3)
    return z.sigmoid(), z.sigmoid() * (-z).sigmoid() * linear * (1 + 3 * cubic * x * x)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_relative_error_is_under_the_documented_bound(activation):
    magnitudes = torch.cat([torch.logspace(-120, 127.9, 4096, base=2), torch.rand(8192) * 15, torch.rand(4096) * 100])
    x = torch.cat([magnitudes, -magnitudes])
    value, derivative = evaluate_activation(activation, x)

    x = x.double()
    cdf, density = compute_exact_cdf(activation, x)
    torch.testing.assert_close(x * cdf, ACTIVATIONS[activation](x), rtol=1e-14, atol=1e-14)
    is_normal = cdf > 2.0**-125
    assert ((value - x * cdf).abs() <= 2**-20 * (x * cdf).abs())[is_normal].all()
    assert (value[~is_normal].abs() <= 2.0**-117).all()
    # The derivative crosses zero, so its error is relative to the magnitudes of its two terms.
    bound = 2**-20 * (cdf + x.abs() * density) + 2.0**-117
    assert ((derivative - (cdf + x * density)).abs() <= bound).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_special_values(activation):
    value, derivative = evaluate_activation(activation, torch.tensor([0.0, math.inf, -math.inf, math.nan]))
    torch.testing.assert_close(value, torch.tensor([0.0, math.inf, math.nan, math.nan]), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(derivative, torch.tensor([0.5, *[math.nan] * 3]), rtol=2**-20, atol=0, equal_nan=True)
