"""A linear layer's three GEMMs, with or without a norm in front. Q quantises along the dimension that is summed over.

             norm weight g on the activations    g folded into the weight (MXNorm)
    fprop    Q(z * g) @ Q(W).T                   Q(z) @ Q(W * g).T
    wgrad    Q(G).T @ Q(z * g)                   (Q(G).T @ Q(z)) * g

dgrad is Q(G) @ Q(W) in both cases. It is the gradient of z * g, which the norm's backward pass takes as its input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.problems import GemmOperand, NormTransform
from ..core.qtensor import QTensor
from ..core.recipe import Recipe
from ..gemm.dequantized import dequantize_blocks
from ..kernels.backend import requested_backend, restore_backend
from ..ops.dequantize import launch_dequantize
from ..ops.gemm import build_operand, get_operand_meta, get_operand_tensors, launch_gemm
from ..ops.norm_backward import launch_norm_backward
from .norms import refuse_second_derivative
from .operands import get_layout, quantize_operands
from .sharding import LayerMesh

type _Tensor = torch.Tensor | None


class LinearConfig(NamedTuple):
    """The arguments of a layer's call that have no gradient."""

    recipe: Recipe
    transform: NormTransform | None
    dtype: torch.dtype  # of the output, and of operands that stay unquantised
    frozen: QTensor | None  # in place of the weight
    mesh: LayerMesh | None


class QuantizedInput(NamedTuple):
    rowwise: GemmOperand | None
    columnwise: GemmOperand | None  # if wgrad needs it
    rstd: _Tensor  # of the layer's own norm
    weight_to_fold: _Tensor  # the float32 norm weight, if the operands do not include it


def compute_fprop(
    quantized: QuantizedInput,
    weight: _Tensor,
    bias: _Tensor,
    config: LinearConfig,
    stacked: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """`stacked` holds the weights whose rows follow those of `weight`."""
    gemm, folded = config.recipe.fprop, quantized.weight_to_fold
    b: GemmOperand | None
    if weight is None:
        b = config.frozen
    elif gemm.b.format is None:
        b = (weight if folded is None else weight * folded).to(config.dtype)
    else:
        layout = get_layout(weight.device, gemm)
        b = quantize_operands(weight, gemm.b, layout, weight=folded, mesh=config.mesh, stacked=tuple(stacked)).rowwise
    a = require_operand(quantized.rowwise)
    return launch_gemm(a, require_operand(b), config.dtype, bias=bias, exact=gemm.exact, is_b_stored=weight is None)


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        norm_weight: _Tensor,
        weight: _Tensor,
        bias: _Tensor,
        quantized: QuantizedInput,
        config: LinearConfig,
    ) -> torch.Tensor:
        needs_x_grad, needs_norm_weight_grad, needs_wgrad, *_ = ctx.needs_input_grad
        needs_dgrad = needs_x_grad or needs_norm_weight_grad
        norm_tensors = (x, norm_weight, quantized.rstd) if config.transform and needs_dgrad else (None,) * 3
        wgrad_tensors: tuple[_Tensor, ...] = ()
        if needs_wgrad:
            operand = require_operand(
                quantized.rowwise if config.recipe.wgrad.b.is_transposed_fprop else quantized.columnwise
            )
            wgrad_tensors = quantized.weight_to_fold, *get_operand_tensors(operand)
            ctx.input_meta, ctx.input_width = get_operand_meta(operand), operand.shape[1]
        ctx.save_for_backward(weight if needs_dgrad else None, *norm_tensors, *wgrad_tensors)
        ctx.config, ctx.backend_name = config, requested_backend.get()
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        return compute_fprop(quantized, weight, bias, config)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[_Tensor, ...]:
        refuse_second_derivative()
        weight, x, norm_weight, rstd, *wgrad_tensors = ctx.saved_tensors
        needs_x_grad, needs_norm_weight_grad, needs_wgrad, needs_bias_grad, _, _ = ctx.needs_input_grad
        needs_dgrad = needs_x_grad or needs_norm_weight_grad
        config, (x_dtype, weight_dtype, bias_dtype) = ctx.config, ctx.dtypes
        x_grad = norm_weight_grad = weight_grad = None
        with restore_backend(ctx.backend_name):
            grad_rowwise, grad_columnwise = quantize_gradient(grad, needs_dgrad, needs_wgrad, config)
            if needs_wgrad:
                folded, data, scale, tensor_scale, row_scale = wgrad_tensors
                meta = ctx.input_meta
                operand = build_operand(data, scale, tensor_scale, row_scale, meta.format, meta.layout, ctx.input_width)
                weight_grad = compute_wgrad(
                    require_operand(grad_columnwise), operand, folded, weight_dtype, config.recipe
                )
            del grad_columnwise  # frees it before dgrad allocates
            if needs_dgrad:
                x_grad = compute_dgrad(
                    require_operand(grad_rowwise), weight, config.dtype if config.transform else x_dtype, config
                )
                del grad_rowwise
                if config.transform:
                    needs_grads = needs_x_grad, needs_norm_weight_grad
                    x_grad, norm_weight_grad = launch_norm_backward(
                        x_grad, x, norm_weight, rstd, config.transform.weight_offset, *needs_grads, ctx.backend_name
                    )
        bias_grad = grad.sum(0, dtype=torch.float32).to(bias_dtype) if needs_bias_grad else None
        return x_grad, norm_weight_grad, weight_grad, bias_grad, None, None


def quantize_gradient(
    grad: torch.Tensor, needs_dgrad: bool, needs_wgrad: bool, config: LinearConfig
) -> tuple[GemmOperand | None, GemmOperand | None]:
    """Return the first operands of dgrad and of wgrad."""
    recipe = config.recipe
    if recipe.grad is None or config.frozen is not None or not (needs_dgrad or needs_wgrad):
        return grad, grad.T
    rowwise_layout = get_layout(grad.device, recipe.dgrad) if needs_dgrad else None
    columnwise_layout = get_layout(grad.device, recipe.wgrad) if needs_wgrad else None
    operands = quantize_operands(grad, recipe.dgrad.a, rowwise_layout, columnwise_layout, mesh=config.mesh)
    return operands.rowwise, operands.columnwise


def compute_wgrad(
    grad: GemmOperand, x: GemmOperand, folded: _Tensor, dtype: torch.dtype, recipe: Recipe
) -> torch.Tensor:
    output_scale = folded
    if recipe.wgrad.b.is_transposed_fprop:
        x, scale = _transpose_values(x)
        if scale is not None and scale.ndim and isinstance(grad, torch.Tensor):
            # The row scales lie along the summed dimension, so they multiply the gradient, in float32.
            grad = (grad.T * scale).T
        elif scale is not None:
            output_scale = scale if folded is None else scale * folded
    return launch_gemm(grad, x, dtype, output_scale=output_scale, exact=recipe.exact)


def compute_dgrad(
    grad: GemmOperand,
    weight: torch.Tensor,
    dtype: torch.dtype,
    config: LinearConfig,
    stacked: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """The weight is quantised only now, as a copy from the forward pass would undo FSDP's sharding."""
    gemm, output_scale = config.recipe.dgrad, None
    depends_on = grad.data if isinstance(grad, QTensor) else grad
    b: GemmOperand | None
    if config.frozen is not None:
        b, output_scale = _transpose_values(config.frozen)
    elif gemm.b.format is None:
        b = weight.to(config.dtype).T
    elif gemm.b.is_transposed_fprop:
        rowwise = quantize_operands(weight, gemm.b, "compact", mesh=config.mesh, depends_on=depends_on).rowwise
        b, output_scale = _transpose_values(require_operand(rowwise))
    else:
        layout = get_layout(weight.device, gemm)
        b = quantize_operands(
            weight, gemm.b, None, layout, mesh=config.mesh, depends_on=depends_on, stacked=tuple(stacked)
        ).columnwise
    return launch_gemm(grad, require_operand(b), dtype, output_scale=output_scale, exact=gemm.exact)


def _transpose_values(operand: GemmOperand) -> tuple[torch.Tensor, _Tensor]:
    """Return the operand's values as an unquantised transpose, and the second-level scale that they do not include."""
    if isinstance(operand, QTensor):
        return dequantize_blocks(operand, launch_dequantize).T, operand.second_level_scale
    return operand.T, None


def require_operand(operand: GemmOperand | None) -> GemmOperand:
    if operand is None:
        raise RuntimeError("a GEMM operand was not quantised, which is a bug in mxnorm")
    return operand
