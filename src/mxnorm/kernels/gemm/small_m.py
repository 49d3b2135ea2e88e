"""Turns a `GemmProblem` with a small M into launches of the kernels in small_m_kernels.py."""

from functools import partial

import torch

from ...core.layouts import ceil_div
from ...core.problems import GemmOperand, GemmProblem, GemmRunner
from ...core.qtensor import QTensor
from ..runtime.device import INTERPRETER, get_architecture, get_sm_count
from ..runtime.launch import load_kernels
from .config import GemmParams, GemmTiling, Schedule, make_config, make_launch
from .small_m_kernels import PACK_ROWS, pack_a_kernel, reduce_split_k_kernel, small_m_kernel


def plan_small_m_gemm(problem: GemmProblem) -> GemmRunner:
    """The runner takes contiguous, aligned operands."""
    return partial(_launch_small_m, problem, build_schedule(problem, get_architecture(problem.device)))


def precompile_small_m_gemm(problem: GemmProblem, max_m: int) -> None:
    """Compile the kernels that `problem` launches with any M up to `max_m`."""
    arch = get_architecture(problem.device)
    sizes = [tiling.block_m for tiling in list_tilings(problem, arch) if tiling.block_m <= max_m]
    load_kernels(*(launch for m in sizes for launch in build_schedule(problem._replace(m=m), arch).launches))


def _launch_small_m(
    problem: GemmProblem,
    schedule: Schedule,
    a: GemmOperand,
    b: QTensor,
    output_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    out = b.data.new_empty((problem.m, problem.n), dtype=problem.out_dtype)
    size = schedule.partial_sums_size
    partial_sums = out.new_empty(size, dtype=torch.float32) if size else None
    scratch = out.new_empty(schedule.scratch_size, dtype=torch.bfloat16)
    a_ptrs = (a.data, a.scale, a.tensor_scale, a.row_scale) if isinstance(a, QTensor) else (a, None, None, None)
    # A GemmPointers would take longer to build.
    ptrs = (*a_ptrs, b.data, b.scale, b.tensor_scale, b.row_scale, output_scale, bias, out, partial_sums, scratch)
    for launch in schedule.launches:
        launch.enqueue(ptrs)
    return out


def build_schedule(problem: GemmProblem, arch: int) -> Schedule:
    m, n, k, tilings = problem.m, problem.n, problem.k, list_tilings(problem, arch)
    config = make_config(problem, arch, next((tiling for tiling in tilings if m <= tiling.block_m), tilings[-1]))
    n_tile_count, step_count = ceil_div(n, config.block_n), ceil_div(k, config.block_k)
    steps_per_split = ceil_div(step_count, _choose_split_k(problem, n_tile_count, step_count, config.warp_count))
    split_k = ceil_div(step_count, steps_per_split)
    params = GemmParams(m, n, k, split_k, steps_per_split, prefetches_b=int(_is_b_small(problem)))
    grids = [
        (pack_a_kernel, ceil_div(m, PACK_ROWS.value) * step_count),
        (small_m_kernel, ceil_div(m, config.block_m) * n_tile_count * split_k),
    ]
    if split_k > 1:
        grids.append((reduce_split_k_kernel, ceil_div(m * n, config.tiling.thread_count)))
    return Schedule(
        [
            make_launch(
                kernel,
                config,
                problem,
                params,
                cta_count=count,
                has_partial_sums=split_k > 1,
                scratch_dtype=torch.bfloat16,
            )
            for kernel, count in grids
        ],
        partial_sums_size=split_k * m * n if split_k > 1 else 0,
        scratch_size=config.term_count * step_count * m * config.block_k,
    )


def list_tilings(problem: GemmProblem, arch: int) -> tuple[GemmTiling, ...]:
    """Return the tilings for any M. A problem uses the first whose `block_m` covers its M, or else the last."""
    if arch == INTERPRETER:
        return (GemmTiling(block_m=128, block_n=64, block_k=256, stage_count=1, warp_count=4),)
    block_n, warp_count = (64, 4) if _is_b_small(problem) else (128, 8)
    if _get_values_per_byte(problem) == 2:
        smallest = GemmTiling(block_m=16, block_n=64, block_k=256, stage_count=3, warp_count=4)
    else:
        smallest = GemmTiling(block_m=16, block_n=block_n, block_k=128, stage_count=3, warp_count=warp_count)
    return (
        smallest,
        GemmTiling(block_m=64, block_n=block_n, block_k=128, stage_count=3, warp_count=warp_count),
        GemmTiling(block_m=128, block_n=128, block_k=128, stage_count=3, warp_count=8),
    )


def _choose_split_k(problem: GemmProblem, n_tile_count: int, step_count: int, warp_count: int) -> int:
    """Return how many ranges to split K into, so that a small N still has enough CTAs to saturate DRAM."""
    if problem.k <= 1024 and _is_b_small(problem):
        return 1  # adding the partial sums would take longer than the GEMM
    return max(1, min(16 // warp_count * get_sm_count(problem.device) // n_tile_count, step_count // 2))


def _is_b_small(problem: GemmProblem) -> bool:
    """A small b is latency-bound, so it gets more CTAs and is prefetched. Prefetching only slows a large one."""
    return problem.n * problem.k // _get_values_per_byte(problem) <= 6 << 20


def _get_values_per_byte(problem: GemmProblem) -> int:
    return problem.b.format.encoding.per_byte if problem.b.format else 1
