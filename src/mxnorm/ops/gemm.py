"""A GEMM on its back end: a direct launch when eager, and the op mxnorm::gemm when traced."""

from functools import lru_cache

import torch

from ..core.formats import Format
from ..core.problems import GemmOperand, GemmProblem, OperandMeta
from ..core.qtensor import QTensor, make_qtensor
from ..gemm.table import plan_gemm
from ..kernels.backend import requested_backend
from .library import needs_dispatcher, register_op

type _Tensor = torch.Tensor | None

_get_runner = lru_cache(maxsize=4096)(plan_gemm)


def launch_gemm(
    a: GemmOperand,
    b: GemmOperand,
    dtype: torch.dtype,
    *,
    output_scale: _Tensor = None,
    bias: _Tensor = None,
    exact: bool = False,
    is_b_stored: bool = False,
) -> torch.Tensor:
    """Return a @ b.T * output_scale + bias. See GemmProblem."""
    a_tensors, b_tensors = get_operand_tensors(a), get_operand_tensors(b)
    if needs_dispatcher(*a_tensors, *b_tensors, output_scale, bias):
        encodings = *_encode_operand(a), *_encode_operand(b)
        op = torch.ops.mxnorm.gemm.default
        return op(*a_tensors, *b_tensors, output_scale, bias, *encodings, a.shape[1], dtype, exact, is_b_stored)
    return _run_directly(a, b, output_scale, bias, dtype, exact, is_b_stored)


def get_operand_tensors(operand: GemmOperand) -> tuple[torch.Tensor, _Tensor, _Tensor, _Tensor]:
    """Return the data, the block scales, the tensor scale and the row scales."""
    if type(operand) is QTensor:
        return operand.data, operand.scale, operand.tensor_scale, operand.row_scale
    return operand, None, None, None  # type: ignore[return-value]


def build_operand(
    data: torch.Tensor,
    scale: _Tensor,
    tensor_scale: _Tensor,
    row_scale: _Tensor,
    format: Format | None,
    layout: str,
    width: int,
) -> GemmOperand:
    """The inverse of `get_operand_tensors`."""
    if format is None or scale is None:
        return data
    return make_qtensor(data, scale, format, torch.Size((data.shape[0], width)), layout, tensor_scale, row_scale)


def get_operand_meta(operand: GemmOperand) -> OperandMeta:
    if isinstance(operand, QTensor):
        return OperandMeta(operand.format, operand.layout, operand.row_scale is not None)
    return OperandMeta(None, dtype=operand.dtype)


def _encode_operand(operand: GemmOperand) -> tuple[str | None, str]:
    return (operand.format.code, operand.layout) if isinstance(operand, QTensor) else (None, "compact")


def _run_directly(
    a: GemmOperand,
    b: GemmOperand,
    output_scale: _Tensor,
    bias: _Tensor,
    dtype: torch.dtype,
    exact: bool,
    is_b_stored: bool,
) -> torch.Tensor:
    (m, k), n, device = a.shape, b.shape[0], a.device
    if 0 in (m, n, k) or device.type == "meta":
        out = torch.zeros((m, n), dtype=dtype, device=device)
        return out if bias is None else out.add_(bias)
    metas, bias_dtype = (get_operand_meta(a), get_operand_meta(b)), None if bias is None else bias.dtype
    problem = GemmProblem(device, *metas, m, n, k, dtype, output_scale is not None, bias_dtype, exact, is_b_stored)
    return _get_runner(requested_backend.get(), problem)(a, b, output_scale, bias)


def _run_op(
    a_data: torch.Tensor,
    a_scale: _Tensor,
    a_tensor_scale: _Tensor,
    a_row_scale: _Tensor,
    b_data: torch.Tensor,
    b_scale: _Tensor,
    b_tensor_scale: _Tensor,
    b_row_scale: _Tensor,
    output_scale: _Tensor,
    bias: _Tensor,
    a_format: str | None,
    a_layout: str,
    b_format: str | None,
    b_layout: str,
    k: int,
    dtype: torch.dtype,
    exact: bool,
    is_b_stored: bool,
) -> torch.Tensor:
    a = build_operand(a_data, a_scale, a_tensor_scale, a_row_scale, _decode_format(a_format), a_layout, k)
    b = build_operand(b_data, b_scale, b_tensor_scale, b_row_scale, _decode_format(b_format), b_layout, k)
    return _run_directly(a, b, output_scale, bias, dtype, exact, is_b_stored)


def _run_fake_op(
    a_data: torch.Tensor,
    _a_scale: object,
    _a_tensor_scale: object,
    _a_row_scale: object,
    b_data: torch.Tensor,
    *rest: object,
) -> torch.Tensor:
    (dtype,) = (argument for argument in rest if isinstance(argument, torch.dtype))
    return a_data.new_empty((a_data.shape[0], b_data.shape[0]), dtype=dtype)


def _decode_format(code: str | None) -> Format | None:
    return None if code is None else Format.from_code(code)


register_op(
    "gemm(Tensor a_data, Tensor? a_scale, Tensor? a_tensor_scale, Tensor? a_row_scale, Tensor b_data, Tensor? b_scale, "
    "Tensor? b_tensor_scale, Tensor? b_row_scale, Tensor? output_scale, Tensor? bias, str? a_format, str a_layout, "
    "str? b_format, str b_layout, SymInt k, ScalarType dtype, bool exact, bool is_b_stored) -> Tensor",
    _run_op,
    _run_fake_op,
)
