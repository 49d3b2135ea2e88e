"""down(activation(gate(x)) * up(x)) as one autograd node, with the activation fused into the quantisers.

The backward pass keeps only gate and up. It recomputes the activation, and the column-wise input if a norm made it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import __version__
from ..core.activations import ACTIVATIONS
from ..core.problems import GemmOperand
from ..core.qtensor import QTensor
from ..core.recipe import OperandConfig, Recipe
from ..core.validation import check_tensor
from ..ops.dequantize import launch_dequantize
from ..ops.gemm import build_operand, get_operand_tensors
from ..ops.library import is_recording_graph, register_op
from .gated import quantize_gated_gradients
from .linear import apply_linear, find_usable_cache
from .linear_autograd import (
    QuantizedInput,
    compute_dgrad,
    compute_fprop,
    compute_wgrad,
    quantize_gradient,
    require_operand,
)
from .merged_linear import apply_merged_linear
from .norms import refuse_second_derivative
from .operands import Gating, get_layout, quantize_operands
from .stacked_weights import StackedProjection, build_projection, can_stack

# The fused backward kernel takes intermediate sizes that are multiples of this.
SIZE_MULTIPLE = 128


def apply_gated_mlp(
    x: torch.Tensor,
    input_weights: Sequence[torch.Tensor],
    down_weight: torch.Tensor,
    activation: str,
    recipe: Recipe,
    is_inside_op: bool = False,
) -> torch.Tensor:
    """`input_weights` holds gate's and up's weights, or one that stacks them in that order."""
    if not is_inside_op and is_recording_graph():
        return torch.ops.mxnorm.gated_mlp(x, input_weights, down_weight, activation, recipe.code, __version__)
    intermediate_size = sum(len(weight) for weight in input_weights) // 2
    if (
        intermediate_size % SIZE_MULTIPLE
        or not down_weight.requires_grad
        or not can_stack(x, input_weights, (), recipe)
    ):
        _, *others = input_weights
        outputs = [apply_merged_linear(x, input_weights, (), recipe, is_inside_op=True)]
        outputs += [apply_linear(x, weight, None, recipe, is_inside_op=True) for weight in others]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
        return apply_linear(ACTIVATIONS[activation](gate) * up, down_weight, None, recipe, is_inside_op=True)
    check_tensor("down_proj's weight", down_weight, (len(down_weight), intermediate_size), x.device)
    cache = find_usable_cache(x, input_weights[0], recipe, needs_wgrad=True)
    matrix, quantized, projection = build_projection(x, input_weights, cache, recipe)
    out = _GatedMLPFunction.apply(matrix, quantized, projection, activation, down_weight, *input_weights)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


class _GatedMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _x: torch.Tensor,
        quantized: QuantizedInput,
        projection: StackedProjection,
        activation: str,
        down_weight: torch.Tensor,
        *input_weights: torch.Tensor,
    ) -> torch.Tensor:
        config, (first, *stacked) = projection.config, input_weights
        recipe = config.recipe
        gate_up = compute_fprop(quantized, first, None, config, stacked)
        gate, up = gate_up.chunk(2, 1)
        layout = get_layout(gate.device, recipe.fprop)
        hidden = quantize_operands(gate, recipe.fprop.a, layout, gating=Gating(up, activation)).rowwise
        saved: GemmOperand = gate_up
        if recipe.saved is not None:
            saved = require_operand(quantize_operands(gate_up, OperandConfig(recipe.saved), "compact").rowwise)
        ctx.save_for_backward(
            down_weight, *get_operand_tensors(saved), *projection.get_saved_tensors(quantized, input_weights)
        )
        ctx.projection, ctx.activation = projection, activation
        return compute_fprop(QuantizedInput(hidden, None, None, None), down_weight, None, config)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        down_weight, data, scale, tensor_scale, row_scale, *projection_tensors = ctx.saved_tensors
        projection, (needs_x_grad, *_) = ctx.projection, ctx.needs_input_grad
        config, recipe = projection.config, projection.config.recipe
        with projection.restore_backend():
            grad_rowwise, grad_columnwise = quantize_gradient(grad, True, True, config)
            hidden_grad = compute_dgrad(require_operand(grad_rowwise), down_weight, config.dtype, config)
            del grad_rowwise
            gate_up = build_operand(
                data, scale, tensor_scale, row_scale, recipe.saved, "compact", sum(projection.row_counts)
            )
            if isinstance(gate_up, QTensor):
                gate_up = launch_dequantize(gate_up, config.dtype, depends_on=hidden_grad)
            dgrad_layout = get_layout(grad.device, recipe.dgrad) if needs_x_grad else None
            wgrad_layout = get_layout(grad.device, recipe.wgrad)
            *grad_operands, hidden = quantize_gated_gradients(
                gate_up, hidden_grad, ctx.activation, recipe.grad, recipe.input, dgrad_layout, wgrad_layout
            )
            del gate_up, hidden_grad
            down_grad = compute_wgrad(
                require_operand(grad_columnwise), require_operand(hidden), None, down_weight.dtype, recipe
            )
            del grad_columnwise, hidden
            x_grad, weight_grads = projection.compute_gradients(projection_tensors, grad_operands)
        return x_grad, None, None, None, down_grad, *weight_grads


def _run_op(
    x: torch.Tensor,
    input_weights: list[torch.Tensor],
    down_weight: torch.Tensor,
    activation: str,
    recipe: str,
    _version: str,
) -> torch.Tensor:
    return apply_gated_mlp(x, input_weights, down_weight, activation, Recipe.from_code(recipe), is_inside_op=True)


register_op(
    "gated_mlp(Tensor x, Tensor[] input_weights, Tensor down_weight, str activation, str recipe, str version) "
    "-> Tensor",
    _run_op,
)
