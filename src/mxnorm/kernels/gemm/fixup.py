"""Turns a `GemmProblem` on rebased operands into launches of the kernels in fixup_kernels.py."""

from collections.abc import Callable
from functools import partial

import torch

from ...core.problems import GemmProblem
from ...core.qtensor import QTensor
from ..runtime.device import INTERPRETER, get_architecture, get_sm_count
from ..runtime.launch import load_kernels
from .config import GemmParams, GemmTiling, Schedule, make_config, make_launch
from .fixup_kernels import PARTIAL_TILES_PER_CTA, fixup_kernel, reduce_fixup_kernel

# Half this block_m is faster for a few flagged rows, and twice as slow for many.
_TILING = GemmTiling(block_m=64, block_n=128, block_k=128, stage_count=3, warp_count=8)
_INTERPRETER_TILING = GemmTiling(block_m=64, block_n=512, block_k=256, stage_count=1, warp_count=4)

# Takes a, b, output_scale, bias, and cuBLAS's result, which it corrects in place.
type FixupRunner = Callable[[QTensor, QTensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor], None]


def plan_fixup(problem: GemmProblem) -> FixupRunner:
    schedule = build_schedule(problem, get_architecture(problem.device))
    load_kernels(*schedule.launches, *schedule.precompiled)  # so that a new token count never compiles
    return partial(_launch_fixup, schedule)


def _launch_fixup(
    schedule: Schedule,
    a: QTensor,
    b: QTensor,
    output_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    scratch = out.new_empty(schedule.scratch_size, dtype=torch.int32)
    # If K is not split, the same kernel runs and never accesses `partial_sums`.
    size = schedule.partial_sums_size
    partial_sums = out.new_empty(size, dtype=torch.float32) if size else scratch
    a_ptrs, b_ptrs = (a.data, a.scale, None, a.row_scale), (b.data, b.scale, None, b.row_scale)
    ptrs = (*a_ptrs, *b_ptrs, output_scale, bias, out, partial_sums, scratch)  # a GemmPointers would take longer
    for launch in schedule.launches:
        launch.enqueue(ptrs)


def build_schedule(problem: GemmProblem, arch: int) -> Schedule:
    config = make_config(problem, arch, _INTERPRETER_TILING if arch == INTERPRETER else _TILING)
    cta_count = get_sm_count(problem.device)
    params = GemmParams(problem.m, problem.n, problem.k, split_k=get_max_split_k(problem.k))
    fixup, reduction = (
        make_launch(
            kernel, config, problem, params, cta_count=cta_count, has_partial_sums=True, scratch_dtype=torch.int32
        )
        for kernel in (fixup_kernel, reduce_fixup_kernel)
    )
    scratch_size = problem.m + problem.n + 2
    if params.split_k <= 1:
        return Schedule([fixup], partial_sums_size=0, scratch_size=scratch_size, precompiled=(reduction,))
    partial_sums_size = PARTIAL_TILES_PER_CTA.value * cta_count * config.block_n * config.block_m
    return Schedule([fixup, reduction], partial_sums_size, scratch_size)


def get_max_split_k(k: int) -> int:
    """Splitting a shorter K would save less, in the few calls with flagged rows, than a second launch costs in all."""
    return k // 512 if k >= 8192 else 1
