"""Turns any `QuantizeProblem` into launches."""

from collections.abc import Callable
from functools import cache, partial

import torch

from ...core.problems import QuantizeInputs, QuantizeOutputs, QuantizeProblem, QuantizeRunner
from ...core.tensor_meta import TensorMeta
from ..common.addressing import are_aligned, is_column_major
from ..common.transpose import plan_transpose
from ..runtime.device import get_architecture
from ..runtime.launch import load_kernels
from .blockwise_plan import schedule_blockwise
from .builder import LaunchBuilder, Schedule
from .rowwise_plan import schedule_rowwise
from .tile_2d_plan import schedule_tile_2d


def plan_quantize(problem: QuantizeProblem) -> QuantizeRunner:
    x = problem.inputs.x
    if _is_transposed_cast(problem):
        transposed = problem.inputs._replace(x=TensorMeta(x.shape[::-1], x.strides[::-1], x.dtype))
        runner = plan_quantize(problem._replace(inputs=transposed, outputs=_swap_copies(problem.outputs)))
        return lambda inputs, outputs: runner(inputs, _swap_copies(outputs))
    # Up to 128 columns, a CTA has enough rows to read a column-major input without a copy.
    if problem.transform and problem.width > 128 and not problem.sm_margin and is_column_major(x):
        copy_x = plan_transpose(x, problem.device)
        runner = plan_quantize(problem._replace(inputs=problem.inputs._replace(x=x.to_contiguous())))
        return lambda inputs, outputs: runner(inputs._replace(x=copy_x(inputs.x)), outputs)
    return partial(_launch_quantize, cache(partial(_load_schedule, problem)))


def build_schedule(problem: QuantizeProblem, arch: int, is_aligned: bool) -> Schedule:
    """Choose the grid for `problem`, and return its launches for sm_`arch`. This needs no GPU."""
    builder = LaunchBuilder(problem, arch, is_aligned)
    codec = builder.codec
    if codec and (problem.outputs.column_data or codec.square or problem.inputs.rstd):
        return schedule_tile_2d(builder, codec)
    if codec is None or problem.transform or problem.outputs.row_scale:
        return schedule_rowwise(builder)
    return schedule_blockwise(builder, codec)


def _load_schedule(problem: QuantizeProblem, is_aligned: bool) -> Schedule:
    schedule = build_schedule(problem, get_architecture(problem.device), is_aligned)
    load_kernels(*schedule.launches, *schedule.precompiled)  # so that a new token count never compiles
    return schedule


def _launch_quantize(
    get_schedule: Callable[[bool], Schedule],
    inputs: QuantizeInputs[torch.Tensor],
    outputs: QuantizeOutputs[torch.Tensor],
) -> None:
    x, weight, residual, tensor_scale, row_scale, rstd, up, x2, x3 = inputs
    schedule = get_schedule(are_aligned(x, weight, residual, outputs.residual, up, x2, x3))
    if isinstance(tensor_scale, float):
        user_scale, scalar = None, tensor_scale
    else:
        user_scale, scalar = tensor_scale if row_scale is None else row_scale, 1.0
    scratch = x.new_empty(schedule.scratch_size, dtype=torch.int32) if schedule.scratch_size else None
    # A QuantizePointers would take longer to build.
    ptrs = (x, weight, residual, user_scale, rstd, *outputs, scratch, up, x2, x3)
    for launch in schedule.launches:
        launch.enqueue(ptrs, scalar)


def _is_transposed_cast(problem: QuantizeProblem) -> bool:
    """Return whether `x` is the transpose of a row-major matrix, whose copies are those of `x`, swapped."""
    inputs, outputs = problem.inputs, problem.outputs
    changes_input = problem.transform or problem.gating or problem.stacked or inputs.weight
    is_cast = not (changes_input or outputs.values or outputs.row_scale or outputs.column_row_scale)
    return is_cast and len(inputs.x.shape) == 2 and is_column_major(inputs.x)


def _swap_copies[T](outputs: QuantizeOutputs[T]) -> QuantizeOutputs[T]:
    return QuantizeOutputs(
        data=outputs.column_data,
        scale=outputs.column_scale,
        column_data=outputs.data,
        column_scale=outputs.scale,
        tensor_scale=outputs.tensor_scale,
    )
