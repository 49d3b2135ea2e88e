"""A gated activation's backward pass: a direct launch when eager, and the op mxnorm::gated_gradients when traced."""

from collections.abc import Iterable
from functools import lru_cache, partial

import torch

from ..core import rebasing
from ..core.formats import Format
from ..core.layouts import get_quantized_meta
from ..core.planning import GatedGradientOptions, build_gated_gradient_problem
from ..core.problems import GatedOperands, OperandSpec
from ..core.qtensor import QTensor, make_qtensor
from ..core.tensor_meta import TensorMeta, allocate, allocate_untraced
from ..core.validation import TensorKey, get_tensor_key
from ..kernels.backend import requested_backend, select_gated_gradient_runner
from .library import needs_dispatcher, register_op

type _Tensor = torch.Tensor | None

_PART_COUNT = 3  # an operand's data, scale and row_scale


def launch_gated_gradients(
    options: GatedGradientOptions, gate_up: torch.Tensor, grad: torch.Tensor
) -> GatedOperands[QTensor]:
    """No gradient flows."""
    if not needs_dispatcher(gate_up, grad):
        return _launch_directly(options, gate_up, grad)
    problem = build_gated_gradient_problem(options, get_tensor_key("gate_up", gate_up), get_tensor_key("grad", grad))
    parts = torch.ops.mxnorm.gated_gradients.default(
        gate_up.detach(),
        grad.detach(),
        options.activation,
        options.grad_format.code,
        options.input_format.code,
        options.dgrad_layout,
        options.wgrad_layout,
    )
    metas = _list_part_metas(problem.operands)
    typed_parts = [meta and part.view(meta.dtype) for part, meta in zip(parts, metas, strict=True)]
    return _wrap_parts(_replace_with_storage_formats(problem.operands), typed_parts)


class _Plan:
    def __init__(
        self, backend_name: str | None, options: GatedGradientOptions, gate_up: TensorKey, grad: TensorKey
    ) -> None:
        problem = build_gated_gradient_problem(options, gate_up, grad)
        self.device, self.part_metas = problem.device, _list_part_metas(problem.operands)
        self.stored_specs = _replace_with_storage_formats(problem.operands)
        self.run = select_gated_gradient_runner(backend_name, problem)


_get_plan = lru_cache(maxsize=4096)(_Plan)


def _launch_directly(
    options: GatedGradientOptions, gate_up: torch.Tensor, grad: torch.Tensor
) -> GatedOperands[QTensor]:
    plan = _get_plan(requested_backend.get(), options, get_tensor_key("gate_up", gate_up), get_tensor_key("grad", grad))
    operands = _wrap_parts(plan.stored_specs, allocate_untraced(plan.part_metas, plan.device))
    plan.run(gate_up, grad, operands)
    return operands


def _list_part_metas(specs: GatedOperands[OperandSpec]) -> list[TensorMeta | None]:
    metas: list[TensorMeta | None] = []
    for spec in specs:
        metas.extend(
            (None,) * _PART_COUNT if spec is None else get_quantized_meta(spec.shape, spec.format, spec.layout)
        )
    return metas


def _replace_with_storage_formats(specs: GatedOperands[OperandSpec]) -> list[OperandSpec | None]:
    return [
        spec._replace(format=rebasing.get_storage_format(spec.format)) if spec and spec.layout == "rebased" else spec
        for spec in specs
    ]


def _wrap_parts(stored_specs: Iterable[OperandSpec | None], parts: Iterable[_Tensor]) -> GatedOperands[QTensor]:
    """`parts` are in the order of `_list_part_metas`."""
    remaining, operands = iter(parts), []
    for spec in stored_specs:
        data, scale, row_scale = next(remaining), next(remaining), next(remaining)
        operands.append(spec and make_qtensor(data, scale, spec.format, spec.shape, spec.layout, None, row_scale))  # type: ignore[arg-type]
    return GatedOperands(*operands)


def _run_op(
    is_fake: bool,
    gate_up: torch.Tensor,
    grad: torch.Tensor,
    activation: str,
    grad_format: str,
    input_format: str,
    dgrad_layout: str | None,
    wgrad_layout: str | None,
) -> tuple[_Tensor, ...]:
    """Return the operands' parts, with one-byte floats as uint8, as mxnorm::quantize does."""
    options = GatedGradientOptions(
        activation, Format.from_code(grad_format), Format.from_code(input_format), dgrad_layout, wgrad_layout
    )
    if is_fake:
        keys = get_tensor_key("gate_up", gate_up), get_tensor_key("grad", grad)
        parts = allocate(_list_part_metas(build_gated_gradient_problem(options, *keys).operands), grad.device)
    else:
        parts = []
        for q in _launch_directly(options, gate_up, grad):
            parts.extend((None,) * _PART_COUNT if q is None else (q.data, q.scale, q.row_scale))
    return tuple(
        part if part is None or part.dtype in (torch.uint8, torch.float32) else part.view(torch.uint8) for part in parts
    )


register_op(
    "gated_gradients(Tensor gate_up, Tensor grad, str activation, str grad_format, str input_format, "
    f"str? dgrad_layout, str? wgrad_layout) -> ({', '.join(['Tensor'] * _PART_COUNT * len(GatedOperands._fields))})",
    partial(_run_op, False),
    partial(_run_op, True),
)
