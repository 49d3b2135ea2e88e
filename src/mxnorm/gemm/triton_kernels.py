"""The GEMM back ends that launch Triton kernels: the small-M kernel, and cuBLAS on rebased operands with a fix-up.

The kernels are imported inside the functions, as Triton may not be installed.
"""

import torch

from ..core import rebasing
from ..core.problems import GemmProblem, GemmRunner, OperandMeta
from ..core.qtensor import QTensor
from . import cublas
from .operands import wrap_with_alignment


def plan_small_m(problem: GemmProblem, _backend_name: str | None) -> GemmRunner:
    from ..kernels.gemm.small_m import plan_small_m_gemm

    return wrap_with_alignment(problem, plan_small_m_gemm(problem))


def precompile_small_m(problem: GemmProblem, max_m: int) -> None:
    from ..kernels.gemm.small_m import precompile_small_m_gemm

    precompile_small_m_gemm(problem, max_m)


def plan_rebased(problem: GemmProblem, _backend_name: str | None) -> GemmRunner:
    from ..kernels.gemm.fixup import plan_fixup
    from ..kernels.quantize.rebase import rebase_quantized

    launch_fixup = plan_fixup(_get_rebased_problem(problem))

    def run(a: QTensor, b: QTensor, output_scale: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        a = a if a.layout == "rebased" else rebase_quantized(a)
        b = b if b.layout == "rebased" else rebase_quantized(b)
        out = cublas.multiply_rebased(a, b, output_scale, bias, problem.out_dtype)
        launch_fixup(a, b, output_scale, bias, out)
        return out

    return wrap_with_alignment(problem, run)


def precompile_rebased(problem: GemmProblem, _backend_name: str | None) -> None:
    from ..kernels.gemm.fixup import plan_fixup
    from ..kernels.quantize.rebase import precompile_rebase

    plan_fixup(_get_rebased_problem(problem))
    for operand in (problem.a, problem.b):
        if operand.format is not None and operand.layout != "rebased":
            precompile_rebase(operand.format, operand.layout, problem.k, problem.device)


def _get_rebased_problem(problem: GemmProblem) -> GemmProblem:
    a, b = (
        OperandMeta(operand.format and rebasing.get_storage_format(operand.format), "rebased", has_row_scale=True)
        for operand in (problem.a, problem.b)
    )
    return problem._replace(a=a, b=b)
