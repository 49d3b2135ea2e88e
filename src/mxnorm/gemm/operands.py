"""Copies a GEMM's operands where their strides or alignment differ from those that the kernels and cuBLAS take."""

from collections.abc import Callable

import torch

from ..core.layouts import get_quantized_meta
from ..core.problems import GemmOperand, GemmProblem, GemmRunner, OperandMeta
from ..core.qtensor import QTensor, make_qtensor
from ..core.tensor_meta import make_aligned, make_aligned_like


def wrap_with_alignment(problem: GemmProblem, run: Callable[..., torch.Tensor]) -> GemmRunner:
    """Return a runner that passes contiguous, aligned operands to `run`. A user's QTensor may hold any views."""
    align_a = _plan_alignment(problem.a, problem.m, problem.k, is_stored=False)
    align_b = _plan_alignment(problem.b, problem.n, problem.k, problem.is_b_stored)

    def run_aligned(
        a: GemmOperand, b: GemmOperand, output_scale: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return run(align_a(a), align_b(b), output_scale, None if bias is None else bias.contiguous())

    return run_aligned


def _plan_alignment(meta: OperandMeta, rows: int, width: int, is_stored: bool) -> Callable[..., GemmOperand]:
    if meta.format is None:
        return make_aligned
    if meta.layout == "rebased" and not is_stored:
        return lambda q: q  # this package allocated it
    scale_strides = get_quantized_meta((rows, width), meta.format, meta.layout).scale.strides

    def align(q: QTensor) -> QTensor:
        data, scale = make_aligned(q.data), make_aligned_like(q.scale, scale_strides)
        row_scale = None if q.row_scale is None else make_aligned(q.row_scale)
        if data is q.data and scale is q.scale and row_scale is q.row_scale:
            return q
        return make_qtensor(data, scale, q.format, q.shape, q.layout, q.tensor_scale, row_scale)

    return align
