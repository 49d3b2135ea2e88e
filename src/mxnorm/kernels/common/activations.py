"""Device functions for the activations in core/activations.py, in float32.

Each activation is x * cdf(x), for a cumulative distribution function. Its relative error is under 2^-20 even in the
negative tail, down to where cdf(x) is below 2^-126 and becomes zero. For that, the rounding error of each exponential's
argument is computed with a fused multiply-add and corrected to first order. Arguments are clamped so that the
correction is finite. A non-finite x still gives non-finite results, through the multiplication by x.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .elements import approximate_reciprocal

_LN2, _LOG2_E = tl.constexpr(math.log(2)), tl.constexpr(1 / math.log(2))
_INV_SQRT_2PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
_MIN_NORMAL = tl.constexpr(2.0**-126)

# gelu_tanh's cdf is sigmoid(x * (_LINEAR + _CUBIC * x^2)).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)


def _split_base2_coefficient(coefficient: float) -> tuple[tl.constexpr, tl.constexpr]:
    """Return -coefficient / ln(2) as a multiple of 2^-20 and a remainder."""
    value = -coefficient / math.log(2)
    high = round(value * 2**20) / 2**20
    return tl.constexpr(high), tl.constexpr(value - high)


_LINEAR_HIGH, _LINEAR_LOW = _split_base2_coefficient(_LINEAR.value)
_CUBIC_HIGH, _CUBIC_LOW = _split_base2_coefficient(_CUBIC.value)

# The minimax polynomial in a / (a + 3) - 1/2 for (a + 3) * exp(a^2 / 2) * Phi(-a) on [0, 14], highest power first.
# Phi is the normal distribution's cdf. The relative error is under 2^-24.
_NORMAL_TAIL = tl.constexpr(
    (-0.068927385, -0.11624757, 0.06890362, 0.22171858, -0.16767195, -0.3780613, 0.92007715, -1.0186642, 0.72908366)
)


class Activated(NamedTuple):
    """The compiler removes the code for a field that is not used."""

    value: tl.tensor
    derivative: tl.tensor


@triton.jit
def evaluate_activation(x: tl.tensor, NAME: tl.constexpr, CONFIG: tl.constexpr) -> Activated:
    if NAME == "silu":
        return _evaluate_silu(x, CONFIG)
    elif NAME == "gelu_tanh":
        return _evaluate_gelu_tanh(x, CONFIG)
    else:
        tl.static_assert(NAME == "gelu")
        return _evaluate_gelu(x, CONFIG)


@triton.jit
def _evaluate_silu(x: tl.tensor, CONFIG: tl.constexpr) -> Activated:
    # At the limit, the exponential is finite and its reciprocal is below 2^-126.
    exponential = _compute_exp(tl.clamp(x, -88.0, 88.0) * -1.0, None, CONFIG)
    return _multiply_by_sigmoid(x, exponential, 1.0, CONFIG)


@triton.jit
def _evaluate_gelu_tanh(x: tl.tensor, CONFIG: tl.constexpr) -> Activated:
    clamped = tl.clamp(x, -10.05, 10.05)  # where the sigmoid's argument is 88.5
    square = clamped * clamped
    factor = tl.fma(square, _CUBIC_HIGH, _LINEAR_HIGH)
    # The subtraction is exact, as `factor` is under 16 in magnitude.
    factor_error = tl.fma(square, _CUBIC_HIGH, _LINEAR_HIGH - factor) + tl.fma(square, _CUBIC_LOW, _LINEAR_LOW)
    factor_error = tl.fma(tl.fma(clamped, clamped, square * -1.0), _CUBIC_HIGH, factor_error)
    power = clamped * factor
    power_error = tl.fma(clamped, factor_error, tl.fma(clamped, factor, power * -1.0))
    exponential = _compute_corrected_exp2(power, power_error * _LN2, CONFIG)
    return _multiply_by_sigmoid(x, exponential, tl.fma(square, 3 * _CUBIC, _LINEAR), CONFIG)


@triton.jit
def _multiply_by_sigmoid(x: tl.tensor, exponential: tl.tensor, slope: tl.tensor, CONFIG: tl.constexpr) -> Activated:
    """Return x * sigmoid(z), given exp(-z) as `exponential` and dz/dx as `slope`."""
    sigmoid = _compute_reciprocal(exponential + 1.0, CONFIG)
    value = x * sigmoid
    # exponential * sigmoid is 1 - sigmoid, without the cancellation.
    return Activated(value, tl.fma(value, exponential * sigmoid * slope, sigmoid))


@triton.jit
def _evaluate_gelu(x: tl.tensor, CONFIG: tl.constexpr) -> Activated:
    magnitude = tl.minimum(tl.abs(x), 14.0)
    half = magnitude * -0.5
    exponent = half * magnitude
    gaussian = _compute_exp(exponent, tl.fma(half, magnitude, exponent * -1.0), CONFIG)
    reciprocal = _compute_reciprocal(magnitude + 3.0, CONFIG)
    variable = tl.fma(magnitude, reciprocal, -0.5)
    polynomial = tl.full(x.shape, _NORMAL_TAIL[0], tl.float32)
    for i in tl.static_range(1, 9):
        polynomial = tl.fma(polynomial, variable, _NORMAL_TAIL[i])
    tail = polynomial * reciprocal * gaussian
    cdf = tl.where(x > 0, 1.0 - tail, tail)
    return Activated(x * cdf, tl.fma(x, gaussian * _INV_SQRT_2PI, cdf))


@triton.jit
def _compute_exp(exponent: tl.tensor, exponent_error: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return exp(exponent + exponent_error). `exponent_error` is a rounding error, or None."""
    power = exponent * _LOG2_E
    remainder = tl.fma(power, -_LN2, exponent)
    if exponent_error is not None:
        remainder += exponent_error
    return _compute_corrected_exp2(power, remainder, CONFIG)


@triton.jit
def _compute_corrected_exp2(power: tl.tensor, remainder: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return 2^power * exp(remainder), for a `remainder` near zero."""
    if CONFIG.arch:
        result = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [power], tl.float32, is_pure=True, pack=1
        )
    else:
        result = _flush_subnormals(tl.exp2(power))
    return tl.fma(result, remainder, result)


@triton.jit
def _compute_reciprocal(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.arch:
        return approximate_reciprocal(values)
    else:
        return _flush_subnormals(tl.div_rn(1.0, values))


@triton.jit
def _flush_subnormals(magnitudes: tl.tensor) -> tl.tensor:
    """The interpreter's equivalent of an instruction's `.ftz`."""
    return tl.where(magnitudes < _MIN_NORMAL, 0.0, magnitudes)
