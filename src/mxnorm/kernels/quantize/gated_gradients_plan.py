"""Turns a `GatedGradientProblem` into launches of the kernels in gated_gradients.py."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from ...core.layouts import TILE_BLOCKS, ceil_div, get_quantized_meta, round_up
from ...core.problems import GatedGradientProblem, GatedGradientRunner, GatedOperands, OperandSpec
from ...core.qtensor import QTensor
from ..common.addressing import are_aligned, compute_row_addressing, get_dtypes
from ..common.config import LAYOUTS, KernelConfig, Tile2D, Tiling, make_codec
from ..runtime.device import INTERPRETER, get_architecture
from ..runtime.launch import Launch, load_kernels
from ..runtime.triton_api import Kernel
from .config import QuantizeConfig, make_rebase_config
from .gated_gradients import clear_gated_scales_kernel, gated_amax_kernel, gated_gradients_kernel
from .prologue import CLEAR_SIZE
from .tile_2d_plan import get_padding_multiple, get_prefetch_length

# A tile's columns must divide 128, which every width is a multiple of. A prefetch distance of 0 disables prefetching.
# `gated_amax_kernel`'s tile is one chunk wide, and each iteration loads `chunk_count` vectors for each thread.
AMAX_TILE_ROWS = 128
AMAX_TILING = Tiling(threads_per_row=16, rows=8, chunk_count=4, max_registers=128)
AMAX_PREFETCH_BYTES = 0
# `gated_gradients_kernel` has three results for each value, so a thread holds half as many values as in tile_2d.py.
ENCODE_TILE = Tile2D(rows=64, columns=64, vectors_per_thread=4)
ENCODE_MAX_REGISTERS = 168
ENCODE_PREFETCH_BYTES = 4 << 20

# The interpreter's time depends on the number of operations, not of values.
_INTERPRETER_AMAX_TILING = replace(AMAX_TILING, rows=32, chunk_count=2)
_INTERPRETER_ENCODE_TILE = replace(ENCODE_TILE, rows=128, columns=128)

_REGISTERS_PER_SM = 65536
_NO_PARTS = (None, None, None)


class GatedGradientPointers[T](NamedTuple):
    """The inputs, then the data, scale and row_scale of each of `GatedOperands`."""

    gate_up: T
    grad: T
    data: T | None
    scale: T | None
    row_scale: T | None
    column_data: T | None
    column_scale: T | None
    column_row_scale: T | None
    h_data: T | None
    h_scale: T | None
    h_row_scale: T | None


class GatedGradientParams(NamedTuple):
    row_count: int
    width: int  # of h
    # See `RowAddressing`.
    row_sizes: tuple[int, ...]
    gate_up_strides: tuple[int, ...]
    grad_strides: tuple[int, ...]
    tile_count: int
    tiles_per_row: int
    prefetch_distance: int  # in tiles
    prefetch_length: int  # values in each segment that a tile prefetches


@dataclass(frozen=True, kw_only=True)
class GatedGradientConfig(KernelConfig):
    activation: str
    # How each operand is encoded and stored, or None if it is omitted
    grad_rowwise: QuantizeConfig | None
    grad_columnwise: QuantizeConfig | None
    h_columnwise: QuantizeConfig | None


class _Grid(NamedTuple):
    tile: Tile2D
    tiling: Tiling
    prefetch_bytes: int


def plan_gated_gradients(problem: GatedGradientProblem) -> GatedGradientRunner:
    # Tiles end with the last column, so they do not write the scales that pad a row's blocks to a multiple of 4.
    rowwise = problem.operands.grad_rowwise
    clears_scales = (
        rowwise is not None
        and rowwise.layout == "swizzled"
        and rowwise.shape[1] % (TILE_BLOCKS * rowwise.format.block) != 0
    )
    return partial(_launch_gated_gradients, cache(partial(_load_launches, problem)), clears_scales)


def _launch_gated_gradients(
    get_launches: Callable[[bool], list[Launch]],
    clears_scales: bool,
    gate_up: torch.Tensor,
    grad: torch.Tensor,
    operands: GatedOperands[QTensor],
) -> None:
    if clears_scales and operands.grad_rowwise is not None:
        operands.grad_rowwise.scale.view(torch.uint8).zero_()
    ptrs: list[torch.Tensor | None] = [gate_up, grad]
    for q in operands:
        ptrs += _NO_PARTS if q is None else (q.data, q.scale, q.row_scale)
    for launch in get_launches(are_aligned(gate_up, grad)):
        launch.enqueue(ptrs)


def _load_launches(problem: GatedGradientProblem, is_aligned: bool) -> list[Launch]:
    launches = build_launches(problem, get_architecture(problem.device), is_aligned)
    load_kernels(*launches)
    return launches


def build_launches(problem: GatedGradientProblem, arch: int, is_aligned: bool) -> list[Launch]:
    """Return the launches for sm_`arch`. This needs no GPU."""
    rows, width = problem.grad.shape
    specs = [spec for spec in problem.operands if spec]
    build_launch = partial(_build_launch, problem, arch, is_aligned)
    block = max(spec.format.block for spec in specs)
    padded_rows = round_up(rows, max(get_padding_multiple(LAYOUTS[spec.layout], spec.format.block) for spec in specs))
    encode = build_launch(gated_gradients_kernel, _choose_encode_grid(arch, block), padded_rows)
    if all(spec.layout != "rebased" for spec in specs):
        return [encode]
    tiling = _INTERPRETER_AMAX_TILING if arch == INTERPRETER else AMAX_TILING
    grid = _Grid(Tile2D(rows=AMAX_TILE_ROWS, columns=tiling.chunk_width), tiling, AMAX_PREFETCH_BYTES)
    clear = build_launch(clear_gated_scales_kernel, grid, rows, ceil_div(max(rows, 2 * width), CLEAR_SIZE.value))
    return [clear, build_launch(gated_amax_kernel, grid, rows), encode]


def _choose_encode_grid(arch: int, block: int) -> _Grid:
    """Enlarge `ENCODE_TILE` to a whole number of blocks in both directions."""
    tile = _INTERPRETER_ENCODE_TILE if arch == INTERPRETER else ENCODE_TILE
    tile = replace(tile, rows=max(tile.rows, block), columns=max(tile.columns, block))
    max_registers = min(ENCODE_MAX_REGISTERS, _REGISTERS_PER_SM // tile.thread_count)
    tiling = Tiling(threads_per_row=32, rows=tile.thread_count // 32, chunk_count=1, max_registers=max_registers)
    return _Grid(tile, tiling, ENCODE_PREFETCH_BYTES)


def _build_launch(
    problem: GatedGradientProblem,
    arch: int,
    is_aligned: bool,
    kernel: Kernel,
    grid: _Grid,
    covered_rows: int,
    cta_count: int | None = None,
) -> Launch:
    """By default, there is one CTA for each tile of `covered_rows` rows."""
    (rows, width), tile, tiling = problem.grad.shape, grid.tile, grid.tiling
    addressing = compute_row_addressing([problem.grad, problem.gate_up])
    grad_strides, gate_up_strides = addressing.strides
    grad_rowwise, grad_columnwise, h_columnwise = (
        spec and _make_operand_config(spec, arch, tiling, tile) for spec in problem.operands
    )
    config = GatedGradientConfig(
        arch=arch,
        tiling=tiling,
        is_vectorized=is_aligned and addressing.can_vectorize,
        tile_2d=tile,
        activation=problem.activation,
        grad_rowwise=grad_rowwise,
        grad_columnwise=grad_columnwise,
        h_columnwise=h_columnwise,
    )
    tiles_per_row, value_bytes = width // tile.columns, 2 * problem.gate_up.dtype.itemsize + problem.grad.dtype.itemsize
    params = GatedGradientParams(
        row_count=rows,
        width=width,
        row_sizes=addressing.row_sizes,
        gate_up_strides=gate_up_strides,
        grad_strides=grad_strides,
        tile_count=ceil_div(covered_rows, tile.rows) * tiles_per_row,
        tiles_per_row=tiles_per_row,
        prefetch_distance=ceil_div(grid.prefetch_bytes, tile.rows * tile.columns * value_bytes),
        prefetch_length=get_prefetch_length(width, tiles_per_row, tile, tiling),
    )
    dtypes = get_dtypes((problem.gate_up, problem.grad))
    for spec in problem.operands:
        dtypes += get_dtypes(get_quantized_meta(spec.shape, spec.format, spec.layout) if spec else _NO_PARTS)
    return Launch(
        kernel,
        config,
        device=problem.device,
        cta_count=cta_count or params.tile_count,
        dtypes=GatedGradientPointers._make(dtypes),
        params=params,
        unaligned=() if config.is_vectorized else ("gate_up", "grad"),
    )


def _make_operand_config(spec: OperandSpec, arch: int, tiling: Tiling, tile: Tile2D) -> QuantizeConfig:
    is_rebased = spec.layout == "rebased"
    return QuantizeConfig(
        arch=arch,
        tiling=tiling,
        is_vectorized=True,
        codec=make_codec(spec.format, "compact" if is_rebased else spec.layout),
        tile_2d=tile,
        rebase=make_rebase_config(spec.format, arch, tiling) if is_rebased else None,
    )
