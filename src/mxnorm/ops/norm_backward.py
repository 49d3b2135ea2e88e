"""A norm's backward pass: a direct launch when eager, and the op mxnorm::norm_backward when traced."""

from functools import lru_cache, partial

import torch

from ..core.problems import NormBackwardInputs, NormBackwardOutputs, NormBackwardProblem, NormBackwardRunner
from ..core.tensor_meta import TensorMeta, allocate, allocate_untraced, make_contiguous_meta
from ..kernels.backend import requested_backend, select_norm_backward_runner
from .library import needs_dispatcher, register_op

type _Gradients = tuple[torch.Tensor | None, torch.Tensor | None]
# The fields of a TensorMeta. A plain tuple is faster to build.
type _MetaFields = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def launch_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    rstd: torch.Tensor,
    weight_offset: float,
    needs_x_grad: bool,
    needs_weight_grad: bool,
    backend_name: str | None,
) -> _Gradients:
    """Return the gradients of x and the weight. `backend_name` is the forward pass's: autograd has its own threads."""
    op = torch.ops.mxnorm.norm_backward.default if needs_dispatcher(grad, x, weight) else _run_real_op
    return op(grad, x, weight, rstd, weight_offset, needs_x_grad, needs_weight_grad, backend_name)


def build_norm_backward_problem(
    device: torch.device,
    grad: _MetaFields,
    x: _MetaFields,
    weight: _MetaFields | None,
    weight_offset: float,
    needs_x_grad: bool,
    needs_weight_grad: bool,
) -> NormBackwardProblem:
    x_meta, weight_meta = TensorMeta(*x), weight and TensorMeta(*weight)
    rstd = make_contiguous_meta((x_meta.rows,), torch.float32)
    outputs = NormBackwardOutputs(
        x_meta.to_contiguous() if needs_x_grad else None,
        weight_meta.to_contiguous() if weight_meta and needs_weight_grad else None,
    )
    inputs = NormBackwardInputs(TensorMeta(*grad), x_meta, weight_meta, rstd)
    return NormBackwardProblem(device, float(weight_offset), inputs, outputs)


@lru_cache(maxsize=4096)
def _get_plan(backend_name: str | None, *arguments: object) -> tuple[NormBackwardProblem, NormBackwardRunner]:
    """`arguments` are those of build_norm_backward_problem."""
    problem = build_norm_backward_problem(*arguments)  # type: ignore[arg-type]
    return problem, select_norm_backward_runner(backend_name, problem)


def _run_op(
    is_fake: bool,
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    rstd: torch.Tensor,
    weight_offset: float,
    needs_x_grad: bool,
    needs_weight_grad: bool,
    backend_name: str | None = None,
) -> _Gradients:
    key = (
        x.device,
        (grad.shape, grad.stride(), grad.dtype),
        (x.shape, x.stride(), x.dtype),
        None if weight is None else (weight.shape, weight.stride(), weight.dtype),
        weight_offset,
        needs_x_grad,
        needs_weight_grad,
    )
    if is_fake:
        x_grad, weight_grad = allocate(build_norm_backward_problem(*key).outputs, x.device)
    else:
        problem, run = _get_plan(backend_name or requested_backend.get(), *key)
        x_grad, weight_grad = allocate_untraced(problem.outputs, problem.device)
        run(NormBackwardInputs(grad, x, weight, rstd.contiguous()), NormBackwardOutputs(x_grad, weight_grad))
    return x_grad, weight_grad


_run_real_op = partial(_run_op, False)
register_op(
    "norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor rstd, float weight_offset, bool needs_x_grad, "
    "bool needs_weight_grad, str? backend) -> (Tensor, Tensor)",
    _run_real_op,
    partial(_run_op, True),
)
