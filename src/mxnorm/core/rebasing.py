"""Rebasing, which lets FP8 tensor cores that take one scale for each row multiply MX formats.

MX scales are powers of two. So all the blocks of a row can move onto one *row scale*, by a change of exponent in an FP8
*storage format*. Only values that become subnormal in the storage format lose bits.

A block whose values could change by more than TOLERANCE of its amax is *out of range*. It keeps a scale of its own, and
its row is *flagged* by storing the row scale negated. So a rebased tensor is always a valid MXFP8 tensor with compact
scales, and after cuBLAS has applied the row scales, a fix-up kernel can compute the flagged rows again from the block
scales. A row that contains NaN has NaN as its row scale.
"""

import math
from functools import lru_cache

from .formats import Format

TOLERANCE = 2.0**-7

# Rows are padded with zeros to a multiple of this, so that operands of different block sizes have equal widths.
PADDING = 128

# As scale bytes. Within these, multiplying a sum by two row scales cannot overflow or underflow in either order.
MIN_ROW_SCALE, MAX_ROW_SCALE = 127 - 60, 127 + 40


def supports_rebasing(format: Format) -> bool:
    return format.scale == "e8m0" and format.element != "int8"  # E4M3 has too few mantissa bits for int8


def preserves_format(format: Format, width: int) -> bool:
    """Return whether a matrix, once rebased, is still in `format` and has no more padding."""
    return supports_rebasing(format) and format.encoding.is_fp8 and not format.square and width % PADDING == 0


@lru_cache
def get_storage_format(format: Format) -> Format:
    """Return the format of the rebased tensor."""
    return Format("e5m2" if format.element == "e5m2" else "e4m3", format.block)


def get_headroom(format: Format) -> int:
    """Return how many binades the storage format's range extends above the range of `format`'s element."""
    return math.floor(math.log2(get_storage_format(format).encoding.max / _get_max_magnitude(format)))


def get_min_block_amax(format: Format) -> float:
    """Return the smallest amax, in units of the row scale, of a block that is in range."""
    step = get_storage_format(format).encoding.smallest
    within_tolerance = step / 2 / TOLERANCE
    lossless = step / format.encoding.smallest * 2 ** math.floor(math.log2(_get_max_magnitude(format)))
    return min(within_tolerance, lossless)


def _get_max_magnitude(format: Format) -> float:
    return max(format.encoding.max, -format.encoding.lowest)
