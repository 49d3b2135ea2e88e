"""The norms by themselves, differentiable."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.norm import Norm
from ..core.planning import QuantizeOptions
from ..core.problems import QuantizeInputs
from ..kernels.backend import requested_backend
from ..ops.norm_backward import launch_norm_backward
from ..ops.quantize import launch_quantize
from . import sharding


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> torch.Tensor:
    """Apply exact RMSNorm over the last dimension, and multiply by (weight_offset + weight).

    It is computed in float32 and returned in x's dtype.
    """
    return apply_norm(x, weight, "rms", eps, weight_offset)


def mx_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    p: int = 2,
    block: int = 32,
    weight_offset: float = 0.0,
) -> torch.Tensor:
    """As rms_norm, with the RMS estimated from the maxima of blocks of `block`: their p-mean times a constant.

    The gradient is straight-through: RMSNorm's own, taken at the estimated rstd.
    """
    return apply_norm(x, weight, "mx" if (p, block) == (2, 32) else Norm("mx", p, block), eps, weight_offset)


def apply_norm(
    x: torch.Tensor, weight: torch.Tensor | None, norm: str | Norm, eps: float, weight_offset: float
) -> torch.Tensor:
    if sharding.has_dtensor(x, weight):
        return sharding.run_on_local_rows(lambda x, weight: apply_norm(x, weight, norm, eps, weight_offset), x, weight)
    requires_grad = getattr(x, "requires_grad", False) or getattr(weight, "requires_grad", False)
    needs_grad = requires_grad and torch.is_grad_enabled()
    options = QuantizeOptions(norm, None, eps=eps, weight_offset=weight_offset, keep_values=True, keep_rstd=needs_grad)
    if not needs_grad:
        return launch_quantize(options, QuantizeInputs(x, weight)).values  # type: ignore[return-value]

    def compute_output(x: torch.Tensor, weight: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        outputs = launch_quantize(options, QuantizeInputs(x, weight))
        return outputs.rstd, outputs.values

    return NormFunction.apply(x, weight, weight_offset, compute_output)


class NormFunction(torch.autograd.Function):
    """The gradient of any norm. `compute_output` takes x and the weight, and returns rstd and the normalised rows."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        weight_offset: float,
        compute_output: Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        rstd, normalized = compute_output(x, weight)
        ctx.save_for_backward(x, weight, rstd)
        ctx.weight_offset = weight_offset
        ctx.backend_name = None if torch.compiler.is_compiling() else requested_backend.get()
        return normalized

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None, None]:
        refuse_second_derivative()
        x, weight, rstd = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, *_ = ctx.needs_input_grad
        x_grad, weight_grad = launch_norm_backward(
            grad, x, weight, rstd, ctx.weight_offset, needs_x_grad, needs_weight_grad, ctx.backend_name
        )
        return x_grad, weight_grad, None, None


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("mxnorm has no second derivative: call backward without create_graph=True")
