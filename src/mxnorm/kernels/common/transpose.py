"""`transpose_kernel` copies a column-major tensor to a row-major one, for kernels that reduce along rows.

PyTorch's own copy is several times slower.

Grid: one CTA for each 2-D tile.
Synchronisation: none between CTAs.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.layouts import ceil_div
from ...core.tensor_meta import TensorMeta
from ..runtime.device import get_architecture
from ..runtime.launch import Launch
from . import control, memory
from .addressing import compute_row_addressing
from .config import VECTOR_SIZE, KernelConfig, Tile2D, Tiling
from .memory import Position

_TILE = Tile2D(rows=64, columns=64)
_TILING = Tiling(threads_per_row=32, rows=4, chunk_count=1)


class TransposePointers[T](NamedTuple):
    x: T
    out: T


class TransposeParams(NamedTuple):
    row_count: int
    width: int
    row_sizes: tuple[int, ...]
    x_strides: tuple[int, ...]
    tiles_per_row: int


@triton.jit
def transpose_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    """`CONFIG.is_vectorized` describes `ptrs.out`. `ptrs.x` is read one value at a time."""
    TILE: tl.constexpr = CONFIG.tile_2d
    control.wait_for_previous_kernel(CONFIG)
    tile = tl.program_id(0).to(params.row_count.dtype)
    # A group is a range of rows that are adjacent in memory.
    group_size = params.row_sizes[0] if len(params.row_sizes) else params.row_count
    tile_row, group_tile_rows = tile // params.tiles_per_row, tl.cdiv(group_size, TILE.rows)
    group_start = tile_row // group_tile_rows * group_size
    group_row = tile_row % group_tile_rows * TILE.rows + tl.arange(0, TILE.rows)
    column = (tile % params.tiles_per_row).to(params.width.dtype) * TILE.columns + tl.arange(0, TILE.columns)
    group = Position(row=group_start, row_mask=True, column=column)
    x = memory.locate_strided_rows(ptrs.x, params.x_strides, group, params, CONFIG.unvectorized)
    position = Position(group_start + group_row, group_row < group_size, column)
    out = memory.locate_dense_rows(ptrs.out, position, params, CONFIG)
    mask = out.row_mask[:, None] & (column < out.width)[None, :]
    values = tl.load(x.start + memory.multiply_wide(column, x.column_stride)[None, :] + group_row[:, None], mask)
    tl.store(out.start[:, None] + column[None, :], values, mask)


def plan_transpose(x: TensorMeta, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that makes a contiguous copy of a tensor like `x`."""
    launch = build_launch(x, device, get_architecture(device))

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        out = tensor.new_empty(x.shape)
        launch.enqueue(TransposePointers(tensor, out))
        return out

    return copy_tensor


def build_launch(x: TensorMeta, device: torch.device, arch: int) -> Launch:
    addressing, width = compute_row_addressing([x]), x.shape[-1]
    (x_strides,), tiles_per_row = addressing.strides, ceil_div(width, _TILE.columns)
    group_size = addressing.row_sizes[0] if addressing.row_sizes else x.rows
    return Launch(
        transpose_kernel,
        KernelConfig(arch=arch, tiling=_TILING, is_vectorized=width % VECTOR_SIZE == 0, tile_2d=_TILE),
        device=device,
        cta_count=x.rows // group_size * ceil_div(group_size, _TILE.rows) * tiles_per_row,
        dtypes=TransposePointers(x=x.dtype, out=x.dtype),
        params=TransposeParams(x.rows, width, addressing.row_sizes, x_strides, tiles_per_row),
        unaligned=("x",),
    )
