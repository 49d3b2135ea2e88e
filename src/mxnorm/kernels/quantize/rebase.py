"""`rebase_kernel` rebases a matrix that is already quantised. Its block scales alone determine each row's scale.

Grid: one CTA for each tile of `CONFIG.tiling.rows` whole rows.
Synchronisation: none between CTAs.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.formats import Format
from ...core.layouts import QuantizedMeta, ceil_div, get_quantized_meta
from ...core.qtensor import QTensor, make_qtensor
from ...core.rebasing import get_storage_format
from ...core.tensor_meta import allocate_untraced
from ..common import control, elements, layouts, memory, reductions, scales
from ..common.config import Tiling, make_codec
from ..common.layouts import QuantizedMatrix, QuantizedRows
from ..common.memory import Position
from ..runtime.device import INTERPRETER, get_architecture
from ..runtime.launch import Launch, load_kernels
from . import outputs, rebased_blocks, row_scales
from .config import QuantizeConfig, make_rebase_config
from .encoding import EncodedBlocks


class RebasePointers[T](NamedTuple):
    source_data: T
    source_scale: T
    data: T
    scale: T
    row_scale: T


class RebaseParams(NamedTuple):
    row_count: int
    width: int


@triton.jit
def rebase_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    TILING: tl.constexpr = CONFIG.tiling
    row, column = memory.locate_thread(tl.program_id(0).to(params.row_count.dtype), CONFIG)
    row_mask = row < params.row_count
    source_matrix = QuantizedMatrix(ptrs.source_data, ptrs.source_scale, params.row_count, params.width)
    source = layouts.locate_rows(source_matrix, row, row_mask, CONFIG)
    size = layouts.count_row_bytes(source.block_count, CONFIG)
    source_bytes = memory.Rows(source.data, column_stride=1, width=size, row_mask=row_mask & (size % 16 == 0))
    memory.prefetch_values(source_bytes, column=0, count=65536, CONFIG=CONFIG)
    control.wait_for_previous_kernel(CONFIG)
    row_scale = rebased_blocks.derive_row_scale(_compute_max_scale(source, column, params, CONFIG), CONFIG)
    row_scales.store_row_scale(ptrs, params, Position(row, row_mask, column), row_scale, CONFIG)

    matrix = QuantizedMatrix(ptrs.data, ptrs.scale, params.row_count, params.width)
    output = layouts.locate_rows(matrix, row, row_mask, CONFIG.storage)
    start = tl.zeros((), params.width.dtype)
    while start < output.width:
        chunks = ()
        for i in tl.static_range(TILING.chunk_count):
            chunks = chunks + (layouts.load_codes(source, start + column + i * TILING.chunk_width, CONFIG),)
        for i in tl.static_range(TILING.chunk_count):
            codes, block_scale = chunks[i]
            blocks = _rebase_codes(codes, block_scale, row_scale, CONFIG)
            outputs.store_blocks(ptrs, output, start + column + i * TILING.chunk_width, blocks, row_scale, CONFIG)
        start += TILING.tile_width


@triton.jit
def _compute_max_scale(source: QuantizedRows, column: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the maximum scale byte in each thread's row."""
    max_scale = tl.zeros((CONFIG.tiling.thread_count,), tl.int32)
    first_block = tl.zeros((), params.width.dtype)
    while first_block < source.block_count:
        for i in tl.static_range(4):
            block = first_block + i * CONFIG.tiling.threads_per_row + column // 8
            address = layouts.locate_scale(source, block, CONFIG)
            block_scale = tl.load(address, source.row_mask & (block < source.block_count), 0)
            max_scale = tl.maximum(max_scale, block_scale.to(tl.int32))
        first_block += 4 * CONFIG.tiling.threads_per_row
    return reductions.compute_row_max(max_scale, CONFIG)


@triton.jit
def _rebase_codes(
    codes: tl.tensor, block_scale: tl.tensor, row_scale: tl.tensor, CONFIG: tl.constexpr
) -> EncodedBlocks:
    values = elements.decode_elements(codes, CONFIG.codec.element, CONFIG)
    if CONFIG.codec.element.name == "e5m2":
        values = tl.fma(values, 0.0, values)  # makes an infinity NaN, which the cast preserves and does not saturate
    amax = reductions.compute_block_amax(values, CONFIG.codec.block, CONFIG) * scales.decode_scales(block_scale, CONFIG)
    stored_scale, is_out_of_range = rebased_blocks.choose_block_scale(block_scale, amax, row_scale, CONFIG)
    scaled = rebased_blocks.rescale_elements(values, block_scale, stored_scale)
    data = rebased_blocks.encode_values(scaled, PACKS_WORDS=False, CONFIG=CONFIG)
    return EncodedBlocks(data, stored_scale.to(tl.uint8), is_out_of_range)


def rebase_quantized(q: QTensor) -> QTensor:
    """Return the matrix `q` in the rebased layout. Its data and scales must be contiguous and aligned."""
    launch, meta, storage_format = _plan_rebase(q.format, q.layout, q.shape, q.device)
    data, scale, row_scale = allocate_untraced(meta, q.device)
    launch.enqueue((q.data, q.scale, data, scale, row_scale))
    return make_qtensor(data, scale, storage_format, q.shape, "rebased", row_scale=row_scale)  # type: ignore[arg-type]


def precompile_rebase(format: Format, layout: str, width: int, device: torch.device) -> None:
    """Compile the kernel that `rebase_quantized` launches for any number of rows."""
    load_kernels(build_launch(format, layout, (1, width), device, get_architecture(device)))


@lru_cache(maxsize=4096)
def _plan_rebase(
    format: Format, layout: str, shape: tuple[int, ...], device: torch.device
) -> tuple[Launch, QuantizedMeta, Format]:
    launch = build_launch(format, layout, shape, device, get_architecture(device))
    return launch, get_quantized_meta(shape, format, "rebased"), get_storage_format(format)


def build_launch(format: Format, layout: str, shape: tuple[int, ...], device: torch.device, arch: int) -> Launch:
    if arch == INTERPRETER:
        tiling = Tiling(threads_per_row=64, rows=32, chunk_count=2)
    else:
        tiling = Tiling(threads_per_row=64, rows=2, chunk_count=4)
    codec, rebase, params = make_codec(format, layout), make_rebase_config(format, arch, tiling), RebaseParams(*shape)
    byte = torch.uint8
    return Launch(
        rebase_kernel,
        QuantizeConfig(arch=arch, tiling=tiling, is_vectorized=True, codec=codec, rebase=rebase),
        device=device,
        cta_count=ceil_div(params.row_count, tiling.rows),
        dtypes=RebasePointers(source_data=byte, source_scale=byte, data=byte, scale=byte, row_scale=torch.float32),
        params=params,
    )
