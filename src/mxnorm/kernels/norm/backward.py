"""Turns a `NormBackwardProblem` into launches of the kernels in backward_kernels.py."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from ...core.layouts import ceil_div
from ...core.problems import NormBackwardInputs, NormBackwardOutputs, NormBackwardProblem, NormBackwardRunner
from ..common import tuning
from ..common.addressing import are_aligned, compute_row_addressing, get_dtypes, is_column_major
from ..common.config import VECTOR_SIZE, KernelConfig, RowConfig, Tiling
from ..common.transpose import plan_transpose
from ..runtime.device import INTERPRETER, get_architecture, get_sm_count
from ..runtime.launch import Launch, load_kernels
from .backward_kernels import DOT_OFFSET, REDUCE_COLUMNS, backward_kernel, reduce_weight_grad_kernel

# Without a register limit, ptxas saves registers by issuing only two loads at a time.
_REDUCE_TILING = Tiling(threads_per_row=32, rows=4, chunk_count=4, max_registers=168)


class BackwardPointers[T](NamedTuple):
    """The fields of `NormBackwardInputs` and `NormBackwardOutputs`, then scratch memory."""

    grad: T
    x: T
    weight: T | None
    rstd: T
    x_grad: T | None
    weight_grad: T | None
    partial_sums: T | None
    dots: T | None


class BackwardParams(NamedTuple):
    row_count: int
    width: int
    # See `RowAddressing`.
    row_sizes: tuple[int, ...]
    x_strides: tuple[int, ...]
    grad_strides: tuple[int, ...]
    weight_stride: int
    weight_offset: float
    row_tile_count: int
    group_count: int
    prefetch_distance: int  # in tiles of rows


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(KernelConfig):
    max_polls: int = 0  # how many times a CTA polls for a partial sum before it times out
    is_retry: bool = False  # whether the launch runs only after a timeout


class Schedule(NamedTuple):
    launches: list[Launch]
    partial_sums_size: int
    dots_size: int
    precompiled: list[Launch]  # not enqueued, but the same call with more rows would need them


def plan_norm_backward(problem: NormBackwardProblem) -> NormBackwardRunner:
    x, grad = problem.inputs.x, problem.inputs.grad
    if is_column_major(x):
        copy_x = plan_transpose(x, problem.device)
        runner = plan_norm_backward(problem._replace(inputs=problem.inputs._replace(x=x.to_contiguous())))
        return lambda inputs, outputs: runner(inputs._replace(x=copy_x(inputs.x)), outputs)
    if is_column_major(grad):
        copy_grad = plan_transpose(grad, problem.device)
        runner = plan_norm_backward(problem._replace(inputs=problem.inputs._replace(grad=grad.to_contiguous())))
        return lambda inputs, outputs: runner(inputs._replace(grad=copy_grad(inputs.grad)), outputs)
    return partial(_launch_backward, cache(partial(_load_schedule, problem)))


def _launch_backward(
    get_schedule: Callable[[bool], Schedule],
    inputs: NormBackwardInputs[torch.Tensor],
    outputs: NormBackwardOutputs[torch.Tensor],
) -> None:
    schedule = get_schedule(are_aligned(inputs.grad, inputs.x, inputs.weight))
    partial_sums = inputs.rstd.new_empty(schedule.partial_sums_size) if schedule.partial_sums_size else None
    dots = inputs.rstd.new_zeros(schedule.dots_size, dtype=torch.int32) if schedule.dots_size else None
    ptrs = (*inputs, *outputs, partial_sums, dots)
    for launch in schedule.launches:
        launch.enqueue(ptrs)


def _load_schedule(problem: NormBackwardProblem, is_aligned: bool) -> Schedule:
    schedule = build_schedule(problem, get_architecture(problem.device), is_aligned)
    load_kernels(*schedule.launches, *schedule.precompiled)
    return schedule


def build_schedule(problem: NormBackwardProblem, arch: int, is_aligned: bool) -> Schedule:
    inputs, outputs = problem.inputs, problem.outputs
    row_count, width, sm_count = inputs.x.rows, inputs.x.shape[-1], get_sm_count(problem.device)
    addressing = compute_row_addressing([inputs.x, inputs.grad], inputs.weight)
    x_strides, grad_strides = addressing.strides
    tiling, ctas_per_sm = choose_tiling(width)
    row_tile_count, ctas_per_row = ceil_div(row_count, tiling.rows), ceil_div(width, tiling.tile_width)
    group_count = min(row_tile_count, max(1, ctas_per_sm * sm_count // ctas_per_row))
    shares_dots = ctas_per_row > 1 and outputs.x_grad is not None
    config = BackwardConfig(
        arch=arch,
        tiling=tiling,
        is_vectorized=is_aligned and addressing.can_vectorize,
        row=RowConfig(width=width, tile_count=ctas_per_row, adds_weight_offset=problem.weight_offset != 0),
        max_polls=get_max_polls(arch) if shares_dots and ctas_per_row <= sm_count // 2 else 0,
    )
    params = BackwardParams(
        row_count=row_count,
        width=width,
        row_sizes=addressing.row_sizes,
        x_strides=x_strides,
        grad_strides=grad_strides,
        weight_stride=addressing.weight_stride,
        weight_offset=problem.weight_offset,
        row_tile_count=row_tile_count,
        group_count=group_count,
        prefetch_distance=_choose_prefetch_distance(problem, tiling, group_count, ctas_per_sm),
    )
    scratch_dtypes = torch.float32 if outputs.weight_grad else None, torch.int32 if shares_dots else None
    make_launch = partial(
        Launch,
        device=problem.device,
        dtypes=BackwardPointers._make((*get_dtypes((*inputs, *outputs)), *scratch_dtypes)),
        params=params,
        unaligned=("rstd", *(() if config.is_vectorized else ("grad", "x", "weight"))),
    )
    configs = [config, replace(config, max_polls=0, is_retry=True)] if shares_dots else [config]
    launches = [make_launch(backward_kernel, config, cta_count=group_count * ctas_per_row) for config in configs]
    precompiled: list[Launch] = []
    if outputs.weight_grad:
        reduce_config, cta_count = replace(config, tiling=_REDUCE_TILING), ceil_div(width, REDUCE_COLUMNS.value)
        reduction = make_launch(reduce_weight_grad_kernel, reduce_config, cta_count=cta_count)
        (launches if group_count > 1 else precompiled).append(reduction)
    return Schedule(
        launches,
        partial_sums_size=group_count * width if outputs.weight_grad else 0,
        dots_size=DOT_OFFSET.value + row_count * ctas_per_row if shares_dots else 0,
        precompiled=precompiled,
    )


def choose_tiling(width: int) -> tuple[Tiling, int]:
    """Return the tiling, and how many CTAs to launch for each SM."""
    vector_count, thread_count = ceil_div(width, VECTOR_SIZE), tuning.DEFAULT_THREAD_COUNT
    if vector_count > 1792:
        # Several CTAs for each row. One could hold 2,048 vectors, but takes up to a quarter longer.
        return Tiling(threads_per_row=128, rows=1, chunk_count=4, max_registers=168), 3
    if vector_count > 1024 or tuning.fills_one_chunk(vector_count):
        threads = tuning.choose_threads_per_row(vector_count, max_chunks=1, block=16, max_threads=1024)
        rows = max(1, thread_count // threads)
        tiling = Tiling(threads_per_row=threads, rows=rows, chunk_count=ceil_div(vector_count, threads))
        return tiling, ceil_div(768, tiling.thread_count)
    if vector_count > 512:
        return Tiling(threads_per_row=512, rows=1, chunk_count=2, max_registers=64), 2
    threads = tuning.choose_threads_per_row(vector_count, max_chunks=3, block=16, max_threads=thread_count)
    return Tiling(threads_per_row=threads, rows=thread_count // threads, chunk_count=ceil_div(vector_count, threads)), 3


def get_max_polls(arch: int) -> int:
    """Return how many times a CTA polls for a partial sum before it times out.

    Each poll is a round trip to the L2 cache, so a GPU waits a millisecond or more. The interpreter runs one CTA at a
    time, so its waits always time out.
    """
    return 2 if arch == INTERPRETER else 4096


def _choose_prefetch_distance(problem: NormBackwardProblem, tiling: Tiling, group_count: int, ctas_per_sm: int) -> int:
    width, value_bytes = problem.inputs.x.shape[-1], 2 * problem.inputs.x.dtype.itemsize
    if width > tiling.tile_width:
        return group_count  # the same group's next row
    if ctas_per_sm > 1 and value_bytes > 4:
        return 0  # float32 has enough loads in flight, and prefetching further ahead makes it up to a quarter slower
    distance = ceil_div(tuning.SHORT_ROW_PREFETCH_BYTES, tiling.rows * width * value_bytes)
    # Beyond half the groups, it is up to 8% slower at widths 2,880 and 4,096.
    return min(distance, group_count // 2) if ctas_per_sm > 1 else distance
