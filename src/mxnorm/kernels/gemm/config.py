"""The arguments of the GEMM kernels, which compute a @ b.T where a is (M, K) and b is (N, K)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.problems import GemmProblem, OperandMeta
from ..common.config import KernelConfig, Tiling, make_codec
from ..runtime.launch import Launch
from ..runtime.triton_api import Kernel

# How many bfloat16 terms sum to one value of each dtype
_TERM_COUNTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class GemmPointers[T](NamedTuple):
    a: T
    a_scale: T | None
    a_tensor_scale: T | None
    a_row_scale: T | None
    b: T
    b_scale: T
    b_tensor_scale: T | None
    b_row_scale: T | None
    output_scale: T | None
    bias: T | None
    out: T
    partial_sums: T | None  # if K is split
    scratch: T


class GemmParams(NamedTuple):
    m: int
    n: int
    k: int
    split_k: int = 1  # the number of ranges that K is split into, each with CTAs of its own
    steps_per_split: int = 0
    prefetches_b: int = 0


@dataclass(frozen=True, kw_only=True)
class GemmTiling:
    block_m: int
    block_n: int
    block_k: int
    stage_count: int
    warp_count: int


@dataclass(frozen=True, kw_only=True)
class GemmKernelConfig(KernelConfig):
    a: KernelConfig  # without a codec if the operand is not quantised
    b: KernelConfig
    block_m: int
    block_n: int
    block_k: int
    quad_width: int  # the columns of a row that four consecutive threads load
    stage_count: int
    warp_count: int
    term_count: int  # bfloat16 terms that sum to one value of a


class Schedule(NamedTuple):
    launches: list[Launch]
    partial_sums_size: int
    scratch_size: int
    precompiled: tuple[Launch, ...] = ()  # not enqueued, but the same call with a longer K would need them


def make_config(problem: GemmProblem, arch: int, tile: GemmTiling) -> GemmKernelConfig:
    # Rebased rows are padded at any K, which may be a token count and so must not change the kernel.
    is_width_aligned = problem.k % 128 == 0 and problem.b.layout != "rebased"
    tiling = Tiling(threads_per_row=32, rows=tile.warp_count, chunk_count=1)

    def make_operand_config(operand: OperandMeta) -> KernelConfig:
        codec = make_codec(operand.format, operand.layout) if operand.format else None
        return KernelConfig(
            arch=arch, tiling=tiling, is_vectorized=False, codec=codec, is_width_aligned=is_width_aligned
        )

    a, b = make_operand_config(problem.a), make_operand_config(problem.b)
    if b.codec is None:
        raise ValueError("the GEMM kernels need a quantised operand b; got one with no format")
    a_dtype = problem.a.dtype if a.codec is None else torch.float32 if a.codec.has_fp32_scales else torch.bfloat16
    term_count = _TERM_COUNTS[a_dtype]
    # Several terms take more shared memory. An fp32 scale multiplies a step's sum, so a step must lie within its block.
    block_k = min(tile.block_k // min(term_count, 2), b.codec.block if b.codec.has_fp32_scales else tile.block_k)
    return GemmKernelConfig(
        arch=arch,
        tiling=tiling,
        is_vectorized=False,
        is_width_aligned=is_width_aligned,
        a=a,
        b=b,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=block_k,
        quad_width=min(block_k, 64 * b.codec.element.per_byte),
        stage_count=tile.stage_count if arch in (90, 100) else 2,  # other GPUs have less shared memory
        warp_count=tile.warp_count,
        term_count=term_count,
    )


def make_launch(
    kernel: Kernel,
    config: GemmKernelConfig,
    problem: GemmProblem,
    params: GemmParams,
    *,
    cta_count: int,
    has_partial_sums: bool,
    scratch_dtype: torch.dtype,
) -> Launch:
    dtypes: GemmPointers[torch.dtype] = GemmPointers._make(
        (
            *_get_operand_dtypes(problem.a),
            *_get_operand_dtypes(problem.b),
            torch.float32 if problem.has_output_scale else None,
            problem.bias_dtype,
            problem.out_dtype,
            torch.float32 if has_partial_sums else None,
            scratch_dtype,
        )
    )
    unaligned = ["output_scale", "bias", "a_tensor_scale", "b_tensor_scale"]
    unaligned += [] if problem.a.layout == "rebased" else ["a_row_scale"]
    return Launch(
        kernel, config, device=problem.device, cta_count=cta_count, dtypes=dtypes, params=params, unaligned=unaligned
    )


def _get_operand_dtypes(operand: OperandMeta) -> tuple[torch.dtype | None, ...]:
    """Return the dtypes of the data, the block scales, the tensor scale and the row scales."""
    if operand.format is None:
        return operand.dtype, None, None, None
    has_row_scale = operand.has_row_scale or operand.layout == "rebased"
    return (
        torch.uint8,
        torch.float32 if operand.format.scale == "fp32" else torch.uint8,
        torch.float32 if operand.format.has_tensor_scale and not has_row_scale else None,
        torch.float32 if has_row_scale else None,
    )
