"""The GEMMs that pass FP8 or FP4 bytes to cuBLAS, through scaled_mm, without fast accumulation.

Each `multiply_*` function returns a @ b.T * output_scale + bias in a new tensor.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..core import rebasing
from ..core.formats import FORMATS, Format
from ..core.layouts import SCALE_DTYPES, TILE_ROWS, get_data_dtype, round_up, swizzle
from ..core.problems import GemmProblem, GemmRunner
from ..core.qtensor import QTensor
from .epilogue import apply_epilogue
from .operands import wrap_with_alignment

_HOPPER = 9
# scaled_mm requires both of b's stored dimensions to be multiples of this.
_MULTIPLE = 16


class _Scaling(NamedTuple):
    """One operand's scale arguments for scaled_mm. NVFP4 has lists of two."""

    scale: torch.Tensor | list[torch.Tensor]
    kind: F.ScalingType | list[F.ScalingType]
    swizzle: F.SwizzleType | list[F.SwizzleType] | None = None


def supports_native(problem: GemmProblem, major: int | None) -> bool:
    if major not in (10, 12) or problem.exact:
        return False
    if _has_formats(problem, "mxfp4"):  # PyTorch's MXFP4 kernel writes only bfloat16
        return major == 10 and problem.out_dtype == torch.bfloat16
    return _has_formats(problem, "mxfp8") or _has_formats(problem, "nvfp4")


def supports_rebased(problem: GemmProblem, major: int | None) -> bool:
    a, b = problem.a.format, problem.b.format
    if major != _HOPPER or problem.exact or a is None or b is None:
        return False
    # cuBLAS takes E5M2 on one side at most.
    if not rebasing.supports_rebasing(a) or not rebasing.supports_rebasing(b) or a.element == b.element == "e5m2":
        return False
    return has_rowwise_cublas() or (b.element != "e5m2" and problem.out_dtype == torch.bfloat16)


def supports_block128(problem: GemmProblem, major: int | None) -> bool:
    return major == _HOPPER and not problem.exact and _has_formats(problem, "fp8_block128") and has_rowwise_cublas()


@lru_cache
def has_rowwise_cublas() -> bool:
    """Before CUDA 12.9, cuBLAS has no row-wise or 1x128 scales. PyTorch has a more limited kernel for the former."""
    if torch.version.cuda is None:
        return True
    major, minor, *_ = map(int, torch.version.cuda.split("."))
    return (major, minor) >= (12, 9)


def plan_native(problem: GemmProblem, _backend_name: str | None) -> GemmRunner:
    return wrap_with_alignment(problem, partial(multiply_native, dtype=problem.out_dtype))


def plan_block128(problem: GemmProblem, _backend_name: str | None) -> GemmRunner:
    return wrap_with_alignment(problem, partial(multiply_block128, dtype=problem.out_dtype))


def multiply_rebased(
    a: QTensor, b: QTensor, output_scale: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """An output is correct only if neither of its operands' rows is flagged."""
    if a.row_scale is None or b.row_scale is None:
        raise ValueError(f"a and b must have the rebased layout; got {a.layout!r} and {b.layout!r}")
    b_scale = b.row_scale if output_scale is None else b.row_scale * output_scale
    a_scaling = _Scaling(a.row_scale.unsqueeze(1), F.ScalingType.RowWise)
    b_scaling = _Scaling(_pad_vector(b_scale, round_up(b.shape[0], _MULTIPLE)).unsqueeze(0), F.ScalingType.RowWise)
    return _call_scaled_mm(a, b, a.shape[0], a_scaling, b_scaling, None, bias, dtype)


def multiply_block128(
    a: QTensor, b: QTensor, output_scale: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    padded_m, kind = round_up(a.shape[0], 4), F.ScalingType.BlockWise1x128  # cuBLAS aligns each column of scales
    b_scale = b.scale if output_scale is None else b.scale * output_scale.unsqueeze(1)
    a_scaling = _Scaling(_pad_column_major(a.scale, padded_m), kind)
    b_scaling = _Scaling(_pad_column_major(b_scale, round_up(b.shape[0], _MULTIPLE)), kind)
    return _call_scaled_mm(a, b, padded_m, a_scaling, b_scaling, None, bias, dtype)


def multiply_native(
    a: QTensor, b: QTensor, output_scale: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Blackwell's block-scaled GEMM. Swizzled scales already cover any rows and blocks that are added as padding."""
    return _call_scaled_mm(a, b, a.shape[0], _get_native_scaling(a), _get_native_scaling(b), output_scale, bias, dtype)


def _has_formats(problem: GemmProblem, name: str) -> bool:
    """Return whether both operands have the named format's element, block and scale type."""
    expected = FORMATS[name]
    return all(
        format is not None
        and (format.element, format.block, format.scale) == (expected.element, expected.block, expected.scale)
        for format in (problem.a.format, problem.b.format)
    )


def _is_mxfp4(format: Format) -> bool:
    return format.element == "e2m1" and format.scale == "e8m0"


def _get_native_scaling(q: QTensor) -> _Scaling:
    scale = q.scale if q.layout == "swizzled" else swizzle(q.scale.view(torch.uint8))
    scale = scale.view(SCALE_DTYPES[q.format.scale]).view(round_up(q.shape[0], TILE_ROWS), -1)
    if not q.format.has_tensor_scale:
        return _Scaling(scale, F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4)
    # scaled_mm takes only a scalar second-level scale, so row scales are applied to its output.
    tensor_scale = scale.new_ones((), dtype=torch.float32) if q.tensor_scale is None else q.tensor_scale
    kinds = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    return _Scaling([scale, tensor_scale], kinds, [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE])


def _call_scaled_mm(
    a: QTensor,
    b: QTensor,
    padded_m: int,
    a_scaling: _Scaling,
    b_scaling: _Scaling,
    output_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    # PyTorch's MXFP4 kernel writes only bfloat16, and silently ignores a bias.
    is_mxfp4 = _is_mxfp4(a.format)
    row_scale = a.second_level_scale if a.tensor_scale is None else None
    scales_output = output_scale is not None or row_scale is not None
    gemm_dtype = torch.float32 if scales_output and not is_mxfp4 else dtype
    m, n = a.shape[0], b.shape[0]
    padded_n, fused_bias = round_up(n, _MULTIPLE), None
    if bias is not None and not scales_output and gemm_dtype != torch.float32 and not is_mxfp4:
        fused_bias, bias = _pad_vector(bias.to(dtype), padded_n), None
        if fused_bias.storage_offset():
            fused_bias = fused_bias.clone()  # cuBLAS requires it to be aligned
    left, right = _pad_codes(a, padded_m), _pad_codes(b, padded_n).T
    is_emulated = left.is_cpu and a_scaling.swizzle is None
    multiply: Callable[..., torch.Tensor] = _emulate_scaled_mm if is_emulated else F.scaled_mm
    scales = a_scaling.scale, a_scaling.kind, b_scaling.scale, b_scaling.kind
    swizzles = () if a_scaling.swizzle is None else (a_scaling.swizzle, b_scaling.swizzle)
    out = multiply(left, right, *scales, *swizzles, bias=fused_bias, output_dtype=gemm_dtype)
    if (padded_m, padded_n) != (m, n):
        out = out[:m, :n].clone(memory_format=torch.contiguous_format)
    return apply_epilogue(out, (row_scale, output_scale), bias, dtype)


def _pad_codes(q: QTensor, rows: int) -> torch.Tensor:
    data = q.data
    if rows != data.shape[0] or data.shape[1] % _MULTIPLE:
        data = F.pad(data.view(torch.uint8), (0, -data.shape[1] % _MULTIPLE, 0, rows - data.shape[0]))
    return data.view(get_data_dtype(q.format))


def _pad_vector(vector: torch.Tensor, count: int) -> torch.Tensor:
    return vector if vector.shape[0] == count else F.pad(vector, (0, count - vector.shape[0]))


def _pad_column_major(scale: torch.Tensor, rows: int) -> torch.Tensor:
    if scale.shape[0] == rows and scale.stride() == (1, rows):
        return scale
    padded = scale.new_zeros(scale.shape[1], rows).T
    padded[: scale.shape[0]] = scale
    return padded


def _emulate_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    a_kind: F.ScalingType,
    b_scale: torch.Tensor,
    _b_kind: F.ScalingType,
    *,
    bias: torch.Tensor | None,
    output_dtype: torch.dtype,
) -> torch.Tensor:
    """Run Hopper's GEMMs under `backend("triton")` on the CPU, where scaled_mm takes only tensor-wise scales."""
    if a_kind == F.ScalingType.BlockWise1x128:
        a_scale, b_scale = a_scale.repeat_interleave(128, 1), b_scale.repeat_interleave(128, 1).T
    out = (a.double() * a_scale) @ (b.double() * b_scale)
    return (out if bias is None else out + bias).to(output_dtype)
