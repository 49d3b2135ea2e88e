"""`dequantize_kernel` computes the values of a quantised tensor.

Grid: vectors are numbered across rows, so that one kernel keeps its threads busy at any width. Each thread has
`CONFIG.tiling.chunk_count` of them.
Synchronisation: none between CTAs.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.layouts import ceil_div, get_quantized_meta
from ...core.problems import DequantizeProblem, DequantizeRunner
from ...core.tensor_meta import make_aligned, make_aligned_like, make_contiguous_meta
from ..common import control, layouts, memory
from ..common.config import VECTOR_SIZE, KernelConfig, Tiling, make_codec
from ..common.layouts import QuantizedMatrix
from ..common.memory import Position
from ..common.tuning import DEFAULT_THREAD_COUNT
from ..runtime.device import INTERPRETER, get_architecture
from ..runtime.launch import Launch, load_kernels
from . import encoding


class DequantizePointers[T](NamedTuple):
    data: T
    scale: T
    tensor_scale: T | None
    out: T


class DequantizeParams(NamedTuple):
    row_count: int
    width: int
    vector_count: int
    vectors_per_row: int


@dataclass(frozen=True, kw_only=True)
class DequantizeConfig(KernelConfig):
    limit: float  # the magnitude at which values saturate


@triton.jit
def dequantize_kernel(ptrs: tl.tuple, scalar: tl.tensor, params: tl.tuple, CONFIG: tl.constexpr) -> None:
    TILING: tl.constexpr = CONFIG.tiling
    control.wait_for_previous_kernel(CONFIG)
    first_vector = tl.program_id(0).to(params.vector_count.dtype) * (TILING.chunk_count * TILING.thread_count)
    chunks = ()
    for i in tl.static_range(TILING.chunk_count):
        vector = first_vector + i * TILING.thread_count + tl.arange(0, TILING.thread_count)
        row = (vector // params.vectors_per_row).to(params.row_count.dtype)
        column = (vector % params.vectors_per_row).to(params.width.dtype) * 8
        row_mask = vector < params.vector_count
        matrix = QuantizedMatrix(ptrs.data, ptrs.scale, params.row_count, memory.get_row_width(params, CONFIG))
        codes, block_scale = layouts.load_codes(layouts.locate_rows(matrix, row, row_mask, CONFIG), column, CONFIG)
        chunks = chunks + ((row, row_mask, column, codes, block_scale),)
    tensor_scale = scalar if ptrs.tensor_scale is None else tl.load(ptrs.tensor_scale)
    for i in tl.static_range(TILING.chunk_count):
        row, row_mask, column, codes, block_scale = chunks[i]
        values = encoding.dequantize_codes(codes, block_scale, tensor_scale, CONFIG.limit, CONFIG)
        out = memory.locate_dense_rows(ptrs.out, Position(row, row_mask, column), params, CONFIG)
        memory.store_vector(out, column, values, CONFIG)


def plan_dequantize(problem: DequantizeProblem) -> DequantizeRunner:
    arch = get_architecture(problem.device)
    # A column-wise copy's width is the token count. With both variants loaded, a new count never compiles.
    variants = (make_contiguous_meta((width,), problem.out.dtype) for width in (1, VECTOR_SIZE))
    load_kernels(*(build_launch(problem._replace(out=out), arch) for out in variants))
    scale_strides = get_quantized_meta(problem.out.shape, problem.format, problem.layout).scale.strides
    return partial(_launch_dequantize, build_launch(problem, arch), scale_strides)


def _launch_dequantize(
    launch: Launch,
    scale_strides: tuple[int, ...],
    data: torch.Tensor,
    scale: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    # A user's QTensor may hold any views.
    launch.enqueue(DequantizePointers(make_aligned(data), make_aligned_like(scale, scale_strides), tensor_scale, out))


def build_launch(problem: DequantizeProblem, arch: int) -> Launch:
    out, width, codec = problem.out, problem.out.shape[-1], make_codec(problem.format, problem.layout)
    tiling = Tiling(threads_per_row=2048 if arch == INTERPRETER else DEFAULT_THREAD_COUNT, rows=1, chunk_count=2)
    vectors_per_row = ceil_div(width, VECTOR_SIZE)
    params = DequantizeParams(out.rows, width, vector_count=out.rows * vectors_per_row, vectors_per_row=vectors_per_row)
    config = DequantizeConfig(
        arch=arch, tiling=tiling, is_vectorized=width % VECTOR_SIZE == 0, codec=codec, limit=torch.finfo(out.dtype).max
    )
    return Launch(
        dequantize_kernel,
        config,
        device=problem.device,
        cta_count=ceil_div(params.vector_count, tiling.chunk_count * tiling.thread_count),
        dtypes=DequantizePointers(
            data=torch.uint8,
            scale=torch.float32 if codec.has_fp32_scales else torch.uint8,
            tensor_scale=torch.float32 if codec.has_tensor_scale else None,
            out=out.dtype,
        ),
        params=params,
        unaligned=("scale", "tensor_scale"),
    )
