"""The exact GEMM back end: it multiplies the dequantised values, and accumulates in float32."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import torch

from ..core.formats import Format
from ..core.problems import DequantizeProblem, DequantizeRunner, GemmOperand, GemmProblem, GemmRunner
from ..core.qtensor import QTensor, make_qtensor
from ..core.tensor_meta import make_contiguous_meta
from ..kernels.backend import select_dequantize_runner, uses_triton
from .epilogue import apply_epilogue

# Below this many outputs cuBLAS may split the sum, and PyTorch lets it add the partial sums in bfloat16.
_UNSPLIT_OUTPUTS = 1 << 23


def plan_gemm(problem: GemmProblem, backend_name: str | None) -> GemmRunner:
    is_strict = problem.exact or not uses_triton(backend_name, problem.device)
    return partial(multiply_dequantized, dtype=problem.out_dtype, is_strict=is_strict, backend_name=backend_name)


def precompile(problem: GemmProblem, backend_name: str | None) -> None:
    for operand in (problem.a, problem.b):
        if (format := operand.format) is not None:
            dtype, layout = _get_operand_dtype(format, problem.device), _get_scale_layout(operand.layout)
            _get_dequantize_runner(backend_name, problem.device, format, layout, (1,), dtype)


def multiply_dequantized(
    a: GemmOperand,
    b: GemmOperand,
    output_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    is_strict: bool,
    backend_name: str | None = None,
) -> torch.Tensor:
    """Return a @ b.T * output_scale + bias. Unless `is_strict`, a GPU keeps 16 bits of a float32 value, for speed."""
    dequantize = partial(dequantize_directly, backend_name=backend_name)
    left = dequantize_blocks(a, dequantize) if isinstance(a, QTensor) else a
    right = (dequantize_blocks(b, dequantize) if isinstance(b, QTensor) else b).T
    second_level_scales = [q.second_level_scale for q in (a, b) if isinstance(q, QTensor)]
    scales = [scale for scale in (*second_level_scales, output_scale) if scale is not None]
    dtypes = {left.dtype, right.dtype}
    needs_float32 = (is_strict and torch.float32 in dtypes) or (not second_level_scales and dtypes == {torch.float32})
    with torch.autocast(left.device.type, enabled=False):
        if needs_float32 or not _supports_bfloat16_gemm(left.device):
            out = torch.mm(left.float(), right.float())
        elif len(dtypes) > 1 or torch.float32 in dtypes:
            out = _multiply_split(left, right)
        elif dtypes == {dtype} and not scales and left.shape[0] * right.shape[1] >= _UNSPLIT_OUTPUTS:
            return torch.mm(left, right) if bias is None else torch.addmm(bias.to(dtype), left, right)
        else:
            out = torch.mm(left, right, out_dtype=torch.float32)
    return apply_epilogue(out, scales, bias, dtype)


def dequantize_blocks(q: QTensor, dequantize: Callable[[QTensor, torch.dtype], torch.Tensor]) -> torch.Tensor:
    """Return a matrix's values without its second-level scale, in the fastest dtype that holds them exactly."""
    one = q.data.new_ones((), dtype=torch.float32) if q.format.has_tensor_scale else None
    rows, width = q.shape
    # The padding is dequantised too, which keeps the rows aligned for cuBLAS.
    padded_shape = torch.Size((rows, q.data.shape[1] * q.format.encoding.per_byte))
    padded = make_qtensor(q.data, q.scale, q.format, padded_shape, _get_scale_layout(q.layout), one)
    return dequantize(padded, _get_operand_dtype(q.format, q.device))[:, :width]


def dequantize_directly(q: QTensor, dtype: torch.dtype, backend_name: str | None) -> torch.Tensor:
    """Dequantise a compact or swizzled tensor without the dispatcher."""
    run = _get_dequantize_runner(backend_name, q.device, q.format, q.layout, q.shape, dtype)
    out = q.data.new_empty(q.shape, dtype=dtype)
    run(q.data, q.scale, q.tensor_scale, out)
    return out


@lru_cache(maxsize=4096)
def _get_dequantize_runner(
    backend_name: str | None,
    device: torch.device,
    format: Format,
    layout: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> DequantizeRunner:
    return select_dequantize_runner(
        backend_name, DequantizeProblem(device, format, layout, make_contiguous_meta(shape, dtype))
    )


@cache
def _supports_bfloat16_gemm(device: torch.device) -> bool:
    """Return whether torch.mm takes bfloat16 operands with a float32 `out_dtype`: CUDA needs compute capability 8.0."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _get_operand_dtype(format: Format, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if _supports_bfloat16_gemm(device) and format.scale != "fp32" else torch.float32


def _get_scale_layout(layout: str) -> str:
    """A rebased tensor is also a valid tensor with compact scales."""
    return "compact" if layout == "rebased" else layout


def _split_into_bfloat16(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return two terms whose sum is `values` to 16 bits. Unlike float16, bfloat16 has the range for any scale."""
    high = values.bfloat16()
    return high, None if values.dtype == torch.bfloat16 else torch.sub(values, high).bfloat16()


def _multiply_split(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    (left_high, left_low), (right_high, right_low) = _split_into_bfloat16(left), _split_into_bfloat16(right)
    out = torch.mm(left_high, right_high, out_dtype=torch.float32)
    if left_low is not None:
        out += torch.mm(left_low, right_high, out_dtype=torch.float32)
    if right_low is not None:
        out += torch.mm(left_high, right_low, out_dtype=torch.float32)
    return out
