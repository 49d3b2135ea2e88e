"""The tilings and launches of `blockwise_kernel` and `tensor_amax_kernel`."""

from ...core.layouts import ceil_div, round_up
from ..common import tuning
from ..common.addressing import is_column_major
from ..common.config import VECTOR_SIZE, Codec, Tiling
from ..runtime.device import INTERPRETER
from ..runtime.triton_api import Kernel
from .blockwise import blockwise_kernel, tensor_amax_kernel
from .builder import LaunchBuilder, Schedule
from .config import QuantizeConfig, QuantizeParams
from .prologue import prologue_kernel


def schedule_blockwise(builder: LaunchBuilder, codec: Codec) -> Schedule:
    config, params = _plan_grid(builder, choose_tiling(builder, codec, is_amax_pass=False))
    cta_count = params.tile_count + builder.count_padding_items(config.tiling)
    return schedule_with_tensor_amax(builder, blockwise_kernel, config, params, cta_count)


def schedule_with_tensor_amax(
    builder: LaunchBuilder, kernel: Kernel, config: QuantizeConfig, params: QuantizeParams, cta_count: int
) -> Schedule:
    """Schedule `kernel`, after a pass for the input's amax if the tensor scale follows from that."""
    if config.codec is None or config.tensor_scale_source != "amax":
        return Schedule([builder.make_launch(kernel, config, params, cta_count)])
    amax_config, amax_params = _plan_grid(builder, choose_tiling(builder, config.codec, is_amax_pass=True))
    amax_params = amax_params._replace(scratch_size=1)
    launches = [
        builder.make_launch(prologue_kernel, amax_config, amax_params, cta_count=1),
        builder.make_launch(tensor_amax_kernel, amax_config, amax_params, amax_params.tile_count),
        builder.make_launch(kernel, config, params._replace(scratch_size=1), cta_count),
    ]
    return Schedule(launches, scratch_size=1)


def _plan_grid(builder: LaunchBuilder, tiling: Tiling) -> tuple[QuantizeConfig, QuantizeParams]:
    tiles_per_row = ceil_div(builder.padded_width, tiling.tile_width)
    tile_values = tiling.rows * min(tiling.tile_width, builder.problem.width)
    params = builder.params._replace(
        tile_count=ceil_div(builder.problem.rows, tiling.rows) * tiles_per_row,
        tiles_per_row=tiles_per_row,
        prefetch_distance=builder.count_tiles(tuning.TILE_PREFETCH_BYTES, tile_values),
    )
    return builder.make_config(tiling, row_width=None), params


def choose_tiling(builder: LaunchBuilder, codec: Codec, *, is_amax_pass: bool) -> Tiling:
    width, block_threads = builder.padded_width, codec.block // VECTOR_SIZE
    if is_column_major(builder.problem.inputs.x):
        # A tall tile, so that a CTA uses all of each cache line that it reads.
        return Tiling(threads_per_row=max(4, block_threads), rows=64, chunk_count=2)
    vector_count = ceil_div(width, VECTOR_SIZE)
    thread_limit = 512 if builder.arch == INTERPRETER else tuning.DEFAULT_THREAD_COUNT
    max_threads = tuning.choose_threads_per_row(vector_count, max_chunks=2, block=codec.block, max_threads=thread_limit)

    def make_tiling(threads: int, max_chunks: int) -> Tiling:
        rows = tuning.choose_tile_rows(threads, builder.problem.rows, builder.arch)
        return Tiling(threads_per_row=threads, rows=rows, chunk_count=min(max_chunks, ceil_div(vector_count, threads)))

    # Each CTA of the amax pass ends with an atomic, so that pass has larger tiles.
    chunk_counts = (4, 3) if is_amax_pass else (1,) if builder.stores_only_fp32 and codec.element.is_fp8 else (2, 3)
    tilings = [make_tiling(threads, count) for threads in (max_threads, min(max_threads, 32)) for count in chunk_counts]
    tilings.append(make_tiling(min(max_threads, max(8, block_threads)), max_chunks=3))
    # The first that leaves at most a tenth of its threads idle, or else the one that leaves fewest.
    return max(tilings, key=lambda tiling: min(0.9, width / round_up(width, tiling.tile_width)))
