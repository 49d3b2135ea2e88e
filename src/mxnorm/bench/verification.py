"""Compare a kernel provider's result with the reference back end's, so that no wrong result is timed."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import NormOutput, QTensor, backend, norm_quantize, quantize
from ..compat.te import MXFP8Output
from .cases import EPS, KernelCase, KernelInputs
from .providers import Provider, build_providers


class WrongResultError(Exception):
    """A provider's result differs from the expected one."""


class _QuantizedResult(NamedTuple):
    rowwise: QTensor | None
    columnwise: QTensor | None = None
    rstd: torch.Tensor | None = None


def verify_provider(name: str, provider: Provider, case: KernelCase, inputs: KernelInputs) -> None:
    """Raise `WrongResultError` unless `provider` matches the reference on `inputs`."""
    checks = (_compare_bytes if case.quantized_output_count else _compare_values)(name, provider, case, inputs)
    if failed := [part for part, passed in checks.items() if not passed]:
        raise WrongResultError(f"{name}, {case.title}, differs from the reference in: {', '.join(failed)}")


def has_same_bytes(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    integer_dtype = torch.uint8 if actual.itemsize == 1 else torch.int32
    return torch.equal(actual.view(integer_dtype), expected.view(integer_dtype))


def _compare_values(name: str, provider: Provider, case: KernelCase, inputs: KernelInputs) -> dict[str, bool]:
    """A norm's reduction order differs from the reference's, so its outputs may differ by one ULP."""
    with backend("reference"):
        expected_result = build_providers(case)[name](*inputs)
    pairs = zip(_list_tensors(provider(*inputs)), _list_tensors(expected_result), strict=True)
    if not case.has_norm:
        return {"values": all(torch.equal(actual, expected) for actual, expected in pairs)}
    rtol = torch.finfo(case.dtype).eps
    return {
        "values": all(
            torch.allclose(actual, expected, rtol=rtol, atol=1e-5 * expected.abs().max().item())
            for actual, expected in pairs
        )
    }


def _list_tensors(result: object) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, tuple):
        return list(result)
    raise TypeError(f"result must be a tensor or a tuple of tensors; got {type(result).__name__}")


def _compare_bytes(name: str, provider: Provider, case: KernelCase, inputs: KernelInputs) -> dict[str, bool]:
    """rstd may differ from the reference's in its last bits. Given rstd, every byte must equal the reference's."""
    x, weight, residual = inputs
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"inputs.x must be a tensor for op {case.op!r}; got {type(x).__name__}")
    updated_residual = None if residual is None else residual.clone()
    result = _convert_result(provider(x, weight, updated_residual))
    rstd = result.rstd
    if name == "compat.vllm":
        # It returns no rstd. norm_quantize launches the same kernel for these options, and does return it.
        rstd = norm_quantize(x, weight, norm="rms", eps=EPS, residual=residual, layout="swizzled").rstd
    y = x.float() if residual is None else x.float() + residual
    checks = {"residual": updated_residual is None or torch.equal(updated_residual, y.to(x.dtype))}
    with backend("reference"):
        if rstd is not None:
            expected_rstd = norm_quantize(y, norm="mx" if name == "mx" else "rms", eps=EPS).rstd
            checks["rstd"] = torch.allclose(rstd, expected_rstd, rtol=2**-20, atol=0)
            y = y * rstd[:, None]
        if weight is not None:
            y = (y * (1 + weight.float())).to(x.dtype) if name == "compat.vllm" else y * weight.float()
        outputs = [("row-wise", result.rowwise, y)]
        if case.quantized_output_count == 2:
            outputs.append(("column-wise", result.columnwise, y.T))
        for direction, actual, values in outputs:
            if actual is None:
                checks[f"{direction} output (missing)"] = False
                continue
            expected = quantize(values, actual.format, layout=actual.layout, tensor_scale=actual.tensor_scale)
            checks[f"{direction} data"] = has_same_bytes(actual.data, expected.data)
            checks[f"{direction} scales"] = has_same_bytes(actual.scale, expected.scale)
    return checks


def _convert_result(result: object) -> _QuantizedResult:
    """Convert the return value of a quantising provider to one common type."""
    match result:
        case NormOutput(rowwise=rowwise, columnwise=columnwise, rstd=rstd):
            return _QuantizedResult(rowwise, columnwise, rstd)
        case MXFP8Output(
            rowwise_data=torch.Tensor() as data,
            rowwise_scale_inv=torch.Tensor() as scale,
            columnwise_data=torch.Tensor() as column_data,
            columnwise_scale_inv=torch.Tensor() as column_scale,
            rsigma=rstd,
        ):
            return _QuantizedResult(
                _wrap_te_buffers(data, scale), _wrap_te_buffers(column_data.T, column_scale.T), rstd
            )
        case QTensor():
            return _QuantizedResult(result)
        case (QTensor() as first, QTensor() as second):  # quantize_both
            return _QuantizedResult(first, second)
        case (torch.Tensor() as data, torch.Tensor() as scale):  # compat.vllm
            return _QuantizedResult(QTensor(data, scale, "mxfp8", layout="swizzled"))
    raise TypeError(f"result must hold quantised tensors; got {type(result).__name__}")


def _wrap_te_buffers(data: torch.Tensor, scale: torch.Tensor) -> QTensor:
    row_count, width = data.shape
    unpadded_scale = scale[:row_count, : math.ceil(width / 32)]
    return QTensor(F.pad(data, (0, -width % 32)), unpadded_scale, "mxfp8", shape=data.shape)
