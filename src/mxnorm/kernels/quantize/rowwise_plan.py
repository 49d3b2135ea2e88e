"""The tilings and launches of `rowwise_kernel`."""

from ...core import rebasing
from ...core.layouts import ceil_div
from ..common import tuning
from ..common.config import VECTOR_SIZE, Tiling
from .builder import LaunchBuilder, Schedule
from .prologue import prologue_kernel
from .rowwise import rowwise_kernel

# From this many values, a prologue finds the weight's amax sooner than every CTA can for itself.
PROLOGUE_MIN_VALUES = 1 << 22


def schedule_rowwise(builder: LaunchBuilder) -> Schedule:
    problem, tiling = builder.problem, choose_tiling(builder)
    config = builder.make_config(tiling, row_width=builder.padded_width)
    tile_count = ceil_div(problem.rows, tiling.rows)
    work_count = tile_count + builder.count_padding_items(tiling)
    has_full_size_output = problem.outputs.values or problem.outputs.residual
    prefetch_bytes = tuning.SHORT_ROW_PREFETCH_BYTES if has_full_size_output else tuning.ROW_PREFETCH_BYTES
    params = builder.params._replace(
        work_count=work_count,
        tile_count=tile_count,
        prefetch_distance=builder.count_tiles(prefetch_bytes, tiling.rows * problem.width),
    )
    if config.tensor_scale_source != "bound" or problem.inputs.weight is None:
        return Schedule([builder.make_launch(rowwise_kernel, config, params, work_count)])
    prologue = builder.make_launch(prologue_kernel, config, params, cta_count=1)
    if problem.rows * problem.width < PROLOGUE_MIN_VALUES:
        return Schedule([builder.make_launch(rowwise_kernel, config, params, work_count)], precompiled=(prologue,))
    params = params._replace(is_precomputed=1)
    return Schedule([prologue, builder.make_launch(rowwise_kernel, config, params, work_count)])


def choose_tiling(builder: LaunchBuilder) -> Tiling:
    codec, is_16_bit = builder.codec, builder.value_bytes == 2
    vector_count = ceil_div(builder.padded_width, VECTOR_SIZE)
    if builder.layout.is_rebased:
        # Tiled as for the largest block, so that no chunk is all padding: see common/elements.py.
        block, is_fp4 = rebasing.PADDING, False
    else:
        block = max(builder.norm_block, codec.block if codec else 0)
        is_fp4 = codec is not None and codec.element.per_byte == 2
    # FP4 is compute-bound: on wide rows it needs no idle threads, and several resident CTAs.
    is_wide_fp4 = is_fp4 and vector_count > 768 and is_16_bit
    max_chunks = 7 if is_wide_fp4 else 5 if is_16_bit else 4 if vector_count > 256 else 2
    if builder.stores_only_fp32:
        max_chunks = 1 if tuning.fills_one_chunk(vector_count) else 2
    threads = tuning.choose_threads_per_row(vector_count, max_chunks=max_chunks, block=block, max_threads=512)
    chunk_count = ceil_div(vector_count, threads)
    if threads == 512 and chunk_count > 5:
        # The row may not fit in registers. With one row at a time on each SM, a second read finds it in the L2 cache.
        return Tiling(
            threads_per_row=1024, rows=1, chunk_count=4 if is_16_bit else 2, max_registers=64, preloaded_weight_chunks=1
        )
    max_registers, preloaded_weight_chunks = None, chunk_count
    if is_16_bit and (is_wide_fp4 or (threads == 512 and chunk_count > 3)):
        max_registers, preloaded_weight_chunks = None if builder.arch < 90 else 64 if chunk_count <= 5 else 80, 2
    return Tiling(
        threads_per_row=threads,
        rows=tuning.choose_tile_rows(threads, builder.problem.rows, builder.arch),
        chunk_count=chunk_count,
        max_registers=max_registers,
        preloaded_weight_chunks=preloaded_weight_chunks,
    )
