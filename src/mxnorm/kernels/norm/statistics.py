"""Device functions for a norm's row statistic. They match reference/norms.py. `NORM` is a `NormConfig`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ...core import norm as core_norm
from ..common import reductions
from ..common.elements import MAX_FINITE, make_nan

MIN_MEAN_SQUARE = tl.constexpr(core_norm.MIN_MEAN_SQUARE)


@dataclass(frozen=True, kw_only=True)
class NormConfig:
    """A `Norm`, with the constants that follow from the row width."""

    kind: str
    p: int
    block: int
    sum_scale: float  # converts the sum over a row to its mean
    output_bound: float  # on the magnitude of a normalised value


def make_norm_config(norm: core_norm.Norm, width: int) -> NormConfig:
    return NormConfig(
        kind=norm.kind,
        p=norm.p,
        block=norm.block,
        sum_scale=norm.get_sum_scale(width),
        output_bound=norm.get_output_bound(width),
    )


@triton.jit
def compute_partial_sum(chunks: tl.tuple, column: tl.tensor, NORM: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return each thread's part of the sum over its row: of squares, or of block maxima to the power `NORM.p`."""
    if NORM.kind == "rms":
        squares = tl.zeros((column.shape[0], 2), tl.float32)
        for i in tl.static_range(len(chunks)):
            squares = reductions.accumulate_dot(squares, chunks[i], chunks[i])
        total = tl.sum(squares, 1)
    else:
        total = tl.zeros(column.shape, tl.float32)
        for i in tl.static_range(len(chunks)):
            amax = reductions.compute_block_amax(chunks[i], NORM.block, CONFIG)
            if NORM.p == 2:
                total = tl.fma(amax, amax, total)
            else:
                total += amax
        total = tl.where(column % NORM.block == 0, total, 0.0)  # every thread of a block holds its amax
    return total


@triton.jit
def compute_rstd(row_sum: tl.tensor, eps: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """Return a positive rstd, or NaN if `row_sum` is NaN or the mean square overflows."""
    mean = row_sum * NORM.sum_scale
    if NORM.p == 1:
        mean *= mean
    mean_square = mean + eps
    return tl.where(mean_square <= MAX_FINITE, tl.rsqrt(tl.maximum(mean_square, MIN_MEAN_SQUARE)), make_nan())
