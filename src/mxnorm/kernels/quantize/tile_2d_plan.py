"""The tilings and launches of `tile_2d_kernel`, and of the kernels that precede it."""

import triton

from ...core import rebasing
from ...core.layouts import TILE_BLOCKS, TILE_ROWS, ceil_div, round_up
from ..common import tuning
from ..common.config import VECTOR_SIZE, Codec, Layout, Tile2D, Tiling
from ..common.tuning import round_up_to_power_of_two
from ..runtime.device import INTERPRETER
from .blockwise_plan import schedule_with_tensor_amax
from .builder import LaunchBuilder, Schedule
from .config import QuantizeConfig, QuantizeParams
from .prologue import CLEAR_SIZE, prologue_kernel
from .row_amax import amax_kernel, clear_row_scales_kernel
from .tile_2d import tile_2d_kernel
from .tile_2d_input import RSTD_OFFSET

_STATISTICS_PREFETCH_BYTES = 3 << 20

# How far tiles follow behind their statistics.
_CONSUMER_OFFSET_BYTES = 6 << 20

# Above this, the rows between the statistics and the tiles barely fit in the L2 cache beside the outputs.
_WIDE_ROW_BYTES = 32 << 10

# Without a limit, MXNorm's whole-row 2-D kernel takes enough registers to cost a CTA on each SM. Limited to 96, it has
# an 8-byte stack under Triton 3.6, but a 168-byte one under 3.9, where it needs 127 registers not to spill.
_NARROW_MX_REGISTERS = 96 if triton.__version__.startswith("3.6.") else 128


def schedule_tile_2d(builder: LaunchBuilder, codec: Codec) -> Schedule:
    problem, is_rebased = builder.problem, builder.layout.is_rebased
    if is_rebased and builder.transform.computes_rstd:
        raise ValueError("a column-wise output in the rebased layout needs inputs.rstd under a norm; got None")
    tile, tiling = choose_tiling(builder, codec)
    has_static_width = problem.transform or (is_rebased and problem.inputs.weight)
    config = builder.make_config(tiling, row_width=problem.width if has_static_width else None, tile_2d=tile)
    multiple = get_padding_multiple(builder.layout, codec.block)
    tiles_per_row = ceil_div(round_up(problem.width, multiple), tile.columns)
    tile_count = ceil_div(round_up(problem.rows, multiple), tile.rows) * tiles_per_row
    params = builder.params._replace(work_count=tile_count, tile_count=tile_count, tiles_per_row=tiles_per_row)
    if config.uses_work_counter:
        return _schedule_with_prologue(builder, config, _add_statistics(builder, config, tile, params))

    params = params._replace(
        prefetch_distance=builder.count_tiles(tuning.TILE_PREFETCH_BYTES, tile.rows * tile.columns),
        prefetch_length=get_prefetch_length(problem.width, tiles_per_row, tile, tiling),
    )
    if is_rebased:
        clear_count = ceil_div(max(problem.rows, problem.width), CLEAR_SIZE.value)
        grids = (clear_row_scales_kernel, clear_count), (amax_kernel, tile_count), (tile_2d_kernel, tile_count)
        return Schedule([builder.make_launch(kernel, config, params, cta_count) for kernel, cta_count in grids])
    if config.tensor_scale_source == "bound":
        return _schedule_with_prologue(builder, config, params)
    return schedule_with_tensor_amax(builder, tile_2d_kernel, config, params, tile_count)


def get_padding_multiple(layout: Layout, block: int) -> int:
    """Return the multiple to which tiles must cover a dimension, so that they write the padding of either copy."""
    if layout.is_rebased:
        return rebasing.PADDING
    return max(TILE_ROWS, TILE_BLOCKS * block) if layout.pads_scales else 1


def get_prefetch_length(width: int, tiles_per_row: int, tile: Tile2D, tiling: Tiling) -> int:
    """Return the number of values in each segment of `tile_2d_input.locate_segments`."""
    segments_per_row = max(1, tiles_per_row * tiling.rows // tile.rows)
    return round_up(ceil_div(width, segments_per_row), 64)


def _schedule_with_prologue(builder: LaunchBuilder, config: QuantizeConfig, params: QuantizeParams) -> Schedule:
    if params.is_precomputed:
        cta_count = (params.scratch_size - RSTD_OFFSET.value) // config.tiling.rows
    else:
        cta_count = min(32, 1 + params.scratch_size // CLEAR_SIZE.value)
    prologue = builder.make_launch(prologue_kernel, config, params, cta_count)
    tiles = builder.make_launch(tile_2d_kernel, config, params, params.work_count)
    return Schedule([prologue, tiles], params.scratch_size)


def _add_statistics(
    builder: LaunchBuilder, config: QuantizeConfig, tile: Tile2D, params: QuantizeParams
) -> QuantizeParams:
    """Return `params` for a grid whose CTAs take their work items from a counter."""
    tile_rows, width = params.tile_count // params.tiles_per_row, params.width
    params = params._replace(
        prefetch_distance=builder.count_tiles(_STATISTICS_PREFETCH_BYTES, config.tiling.rows * width),
        scratch_size=RSTD_OFFSET.value + (0 if tile.has_whole_rows else tile_rows * tile.rows),
    )
    if tile.has_whole_rows:
        return params
    if not config.is_persistent and should_precompute_rstd(params.row_count, width * builder.value_bytes):
        return params._replace(is_precomputed=1)
    consumer_offset = min(tile_rows - 1, builder.count_tiles(_CONSUMER_OFFSET_BYTES, tile.rows * width))
    group_size = tile.rows // config.tiling.rows + params.tiles_per_row
    return params._replace(work_count=(tile_rows + consumer_offset) * group_size, consumer_offset=consumer_offset)


def should_precompute_rstd(row_count: int, row_bytes: int) -> bool:
    """Return whether the input is too small for tiles to gain from sharing a grid with their statistics."""
    return row_count <= 128 or row_count * row_bytes <= 4 << 20


def choose_tiling(builder: LaunchBuilder, codec: Codec) -> tuple[Tile2D, Tiling]:
    """Return the 2-D tile, and the tiling with which the same threads reduce whole rows."""
    width, norm_block, value_bytes = builder.problem.width, builder.norm_block, builder.value_bytes
    has_norm = builder.problem.transform is not None and not builder.layout.is_rebased
    has_whole_rows = has_norm and builder.padded_width <= 128 and norm_block <= 64  # 64 is one warp's columns
    row_bytes = width * value_bytes if has_norm else 0
    # Stores are fastest in long contiguous segments, and a transposed copy's are as long as the tile is tall.
    if builder.layout.transposes_data or has_whole_rows:
        evict_first = row_bytes > _WIDE_ROW_BYTES
        tile = Tile2D(rows=max(64, codec.block), columns=128, has_whole_rows=has_whole_rows, evict_first=evict_first)
    elif row_bytes > 2 * _WIDE_ROW_BYTES:
        tile = Tile2D(rows=32, columns=512, evict_first=True)
    else:
        tile = Tile2D(rows=32, columns=256)
    max_registers = 128 if builder.arch >= 90 else None
    if max_registers and has_whole_rows and norm_block > 16 and value_bytes == 2 and codec.element.is_fp8:
        max_registers = _NARROW_MX_REGISTERS
    threads, chunk_count = 32, 1
    if has_norm and not has_whole_rows:
        vector_count = ceil_div(width, VECTOR_SIZE)
        max_chunks = 2 if builder.arch == INTERPRETER else 36 // round_up_to_power_of_two(value_bytes)
        min_threads = max(ceil_div(vector_count, max_chunks), norm_block // VECTOR_SIZE, 4)
        threads = min(tile.thread_count, round_up_to_power_of_two(min_threads))
        chunk_count = ceil_div(vector_count, threads * ceil_div(vector_count, threads * max_chunks))
    rows = tile.thread_count // threads
    return tile, Tiling(threads_per_row=threads, rows=rows, chunk_count=chunk_count, max_registers=max_registers)
