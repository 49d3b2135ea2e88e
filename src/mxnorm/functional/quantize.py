"""Block quantisation without a norm."""

import torch

from ..core.formats import Format
from ..core.planning import QuantizeOptions, require_format
from ..core.problems import QuantizeInputs
from ..core.qtensor import QTensor
from ..core.qtensor import rebuild_qtensor as rebuild_qtensor
from ..ops.quantize import launch_quantize
from .operands import wrap_outputs


def quantize(
    x: torch.Tensor,
    format: str | Format = "mxfp8",
    *,
    layout: str = "compact",
    tensor_scale: torch.Tensor | float | None = None,
) -> QTensor:
    """Quantise x in blocks along its last dimension. No gradient flows.

    Args:
        x: bfloat16, float16 or float32, of any shape and strides.
        format: a Format or its name.
        layout: the scales' order: "compact", or "swizzled" for Blackwell's matmuls.
        tensor_scale: NVFP4's second scale. By default it comes from x's largest finite magnitude,
            which takes a second read of x.
    """
    outputs = launch_quantize(
        QuantizeOptions(None, require_format(format), layout), QuantizeInputs(x, tensor_scale=tensor_scale)
    )
    rowwise, _ = wrap_outputs(outputs, format, x.shape, layout)
    return rowwise  # type: ignore[return-value]


def quantize_both(
    x: torch.Tensor,
    format: str | Format = "mxfp8",
    *,
    layout: str = "compact",
    tensor_scale: torch.Tensor | float | None = None,
) -> tuple[QTensor, QTensor]:
    """`quantize` of x and of its transpose, from one read. Leading dimensions fold into the transpose's last."""
    options = QuantizeOptions(None, require_format(format), layout, columnwise=True)
    outputs = launch_quantize(options, QuantizeInputs(x, tensor_scale=tensor_scale))
    return wrap_outputs(outputs, format, x.shape, layout)  # type: ignore[return-value]


def fake_quantize(
    x: torch.Tensor, format: str | Format = "mxfp8", *, tensor_scale: torch.Tensor | float | None = None
) -> torch.Tensor:
    """`quantize(x, format).dequantize(x.dtype)` in one pass. The gradient passes straight through."""
    if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, format, tensor_scale)
    return _round_to_format(x, format, tensor_scale)


def _round_to_format(x: torch.Tensor, format: str | Format, tensor_scale: torch.Tensor | float | None) -> torch.Tensor:
    options = QuantizeOptions(None, require_format(format), keep_values=True)
    return launch_quantize(options, QuantizeInputs(x, tensor_scale=tensor_scale)).values  # type: ignore[return-value]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: object, x: torch.Tensor, format: str | Format, tensor_scale: torch.Tensor | float | None
    ) -> torch.Tensor:
        return _round_to_format(x, format, tensor_scale)

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad, None, None
