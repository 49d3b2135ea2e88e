"""The layouts of a quantised tensor: the shapes, strides and dtypes of its parts, and the order of its scales.

compact      one row of scales for each row of data
swizzled     scales in tiles of 128 rows by 4 blocks, as Blackwell's tensor cores read them
te           Transformer Engine's padded buffers, whose column-wise data is not transposed
te_swizzled  the same buffers, with the scales' bytes in swizzled order
rebased      FP8 data under one scale for each row: see rebasing.py
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..utils.arguments import check_choice
from . import rebasing
from .formats import Format
from .tensor_meta import TensorMeta, make_contiguous_meta

# The layouts that the public functions take
PUBLIC_LAYOUTS = ("compact", "swizzled")
SWIZZLED_LAYOUTS = ("swizzled", "te_swizzled")
TE_LAYOUTS = ("te", "te_swizzled")

# A swizzled tile holds the scales of 128 rows by 4 blocks.
TILE_ROWS, TILE_BLOCKS = 128, 4

_DATA_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": torch.uint8,
    "e3m2": torch.uint8,
    "e2m1": torch.float4_e2m1fn_x2,
}
SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn, "fp32": torch.float32}


class QuantizedMeta(NamedTuple):
    data: TensorMeta
    scale: TensorMeta
    row_scale: TensorMeta | None = None


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def check_public_layout(layout: str, format: Format) -> None:
    check_choice("layout", layout, PUBLIC_LAYOUTS)
    if layout == "swizzled" and format.scale == "fp32":
        raise ValueError("layout='swizzled' needs one-byte scales, and this format's scales are fp32")


def get_data_dtype(format: Format) -> torch.dtype:
    return _DATA_DTYPES.get(format.element, torch.int8)


def get_quantized_meta(shape: Sequence[int], format: Format, layout: str, is_columnwise: bool = False) -> QuantizedMeta:
    """Return the parts of a tensor of `shape` quantised along its rows or, with `is_columnwise`, along its columns."""
    if is_columnwise and layout in TE_LAYOUTS:
        return _get_te_columnwise_meta(shape, format)
    return _LAYOUTS[layout]((shape[-1], math.prod(shape[:-1])) if is_columnwise else shape, format)


def _get_block_scaled_meta(shape: Sequence[int], format: Format, is_swizzled: bool) -> QuantizedMeta:
    *leading, width = shape
    rows, blocks, dtype = math.prod(leading), ceil_div(width, format.block), SCALE_DTYPES[format.scale]
    data = make_contiguous_meta((*leading, blocks * format.block // format.encoding.per_byte), get_data_dtype(format))
    if is_swizzled:
        scale = make_contiguous_meta((round_up(rows, TILE_ROWS) * round_up(blocks, TILE_BLOCKS),), dtype)
    elif format.scale == "fp32":
        # Column-major, as scaled_mm requires.
        scale = TensorMeta((*leading, blocks), (*make_contiguous_meta(leading, dtype).strides, max(rows, 1)), dtype)
    else:
        scale = make_contiguous_meta((*leading, blocks), dtype)
    return QuantizedMeta(data, scale)


def _get_te_meta(shape: Sequence[int], format: Format) -> QuantizedMeta:
    scale_shape = round_up(math.prod(shape[:-1]), TILE_ROWS), round_up(ceil_div(shape[-1], format.block), TILE_BLOCKS)
    return QuantizedMeta(make_contiguous_meta(shape, torch.uint8), make_contiguous_meta(scale_shape, torch.uint8))


def _get_te_columnwise_meta(shape: Sequence[int], format: Format) -> QuantizedMeta:
    scale_shape = round_up(ceil_div(math.prod(shape[:-1]), format.block), TILE_BLOCKS), round_up(shape[-1], TILE_ROWS)
    return QuantizedMeta(make_contiguous_meta(shape, torch.uint8), make_contiguous_meta(scale_shape, torch.uint8))


def _get_rebased_meta(shape: Sequence[int], format: Format) -> QuantizedMeta:
    rows, width = shape
    padded_width = round_up(width, rebasing.PADDING)
    return QuantizedMeta(
        make_contiguous_meta((rows, padded_width), torch.uint8),
        make_contiguous_meta((rows, padded_width // format.block), torch.uint8),
        make_contiguous_meta((rows,), torch.float32),
    )


_LAYOUTS: dict[str, Callable[[Sequence[int], Format], QuantizedMeta]] = {
    "compact": partial(_get_block_scaled_meta, is_swizzled=False),
    "swizzled": partial(_get_block_scaled_meta, is_swizzled=True),
    "te": _get_te_meta,
    "te_swizzled": _get_te_meta,
    "rebased": _get_rebased_meta,
}


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """Return (rows, blocks) bytes in the order that Blackwell's tensor cores read, flat and padded with zeros."""
    rows, blocks = scales.shape
    padded = F.pad(scales, (0, -blocks % TILE_BLOCKS, 0, -rows % TILE_ROWS))
    tiles = padded.reshape(ceil_div(rows, TILE_ROWS), 4, 32, ceil_div(blocks, TILE_BLOCKS), TILE_BLOCKS)
    return tiles.transpose(1, 3).flatten()


def unswizzle(scales: torch.Tensor, rows: int, blocks: int) -> torch.Tensor:
    tiles = scales.reshape(ceil_div(rows, TILE_ROWS), ceil_div(blocks, TILE_BLOCKS), 32, 4, TILE_BLOCKS)
    padded = tiles.transpose(1, 3).reshape(round_up(rows, TILE_ROWS), round_up(blocks, TILE_BLOCKS))
    return padded[:rows, :blocks]
