"""One GEMM in each pass for several layers that take the same norm's output, such as q, k and v.

The first layer computes all the outputs, and leaves the others' in the input cache. Each of those layers then takes
its own, so the model's code calls the layers as before.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .. import __version__
from ..core.recipe import Recipe
from ..ops.library import is_recording_graph, register_op
from ..utils.torch_internals import get_version
from .input_cache import PendingOutput, flatten_to_matrix
from .linear import apply_linear, find_usable_cache
from .linear_autograd import QuantizedInput, compute_fprop, quantize_gradient
from .norms import refuse_second_derivative
from .stacked_weights import StackedProjection, build_projection, can_stack


def apply_merged_linear(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor],
    recipe: Recipe,
    is_inside_op: bool = False,
) -> torch.Tensor:
    """Return the first layer's output. `biases` is empty, or has one for each weight."""
    if not is_inside_op and is_recording_graph():
        return torch.ops.mxnorm.merged_linear(x, weights, biases, recipe.code, __version__)
    cache = (
        find_usable_cache(x, weights[0], recipe, needs_wgrad=True) if can_stack(x, weights, biases, recipe) else None
    )
    if cache is None:
        return apply_linear(x, weights[0], biases[0] if biases else None, recipe, is_inside_op=True)
    matrix, quantized, projection = build_projection(x, weights, cache, recipe)
    first, *others = _MergedFunction.apply(matrix, quantized, projection, x.shape[:-1], *weights, *biases)
    for index, output in enumerate(others, 1):
        parameters = (weights[index], *([biases[index]] if biases else []))
        versions = tuple(map(get_version, parameters))
        cache.pending_outputs[id(weights[index])] = PendingOutput(weakref.ref(x), parameters, versions, recipe, output)
    return first


class _MergedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _x: torch.Tensor,
        quantized: QuantizedInput,
        projection: StackedProjection,
        leading_shape: torch.Size,
        *parameters: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        weights, biases = projection.split_parameters(parameters)
        first, *stacked = weights
        out = compute_fprop(quantized, first, torch.cat(biases) if biases else None, projection.config, stacked)
        ctx.save_for_backward(*projection.get_saved_tensors(quantized, weights))
        ctx.projection, ctx.bias_dtypes = projection, [bias.dtype for bias in biases]
        # A layer that the model does not call must get no gradient, rather than a gradient of zeros.
        ctx.set_materialize_grads(False)
        # Copies, as the model's code may take any view of a layer's output, and a saved view would keep all of `out`.
        out = out.view(*leading_shape, out.shape[1])
        return tuple(torch.ops.aten.split_with_sizes_copy.default(out, projection.row_counts, -1))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        projection, (needs_x_grad, *_) = ctx.projection, ctx.needs_input_grad
        template = next((grad for grad in grads if grad is not None), None)
        if template is None:
            return (None,) * len(ctx.needs_input_grad)
        parts = [
            template.new_zeros((*template.shape[:-1], count)) if grad is None else grad
            for grad, count in zip(grads, projection.row_counts, strict=True)
        ]
        with projection.restore_backend():
            operands = quantize_gradient(flatten_to_matrix(torch.cat(parts, -1)), needs_x_grad, True, projection.config)
            x_grad, weight_grads = projection.compute_gradients(ctx.saved_tensors, list(operands))
        bias_grads = [
            None if grad is None else flatten_to_matrix(grad).sum(0, dtype=torch.float32).to(dtype)
            for grad, dtype in zip(grads, ctx.bias_dtypes, strict=False)
        ]
        used_weight_grads = [None if grad is None else each for grad, each in zip(grads, weight_grads, strict=True)]
        return x_grad, None, None, None, *used_weight_grads, *bias_grads


def _run_op(
    x: torch.Tensor, weights: list[torch.Tensor], biases: list[torch.Tensor], recipe: str, _version: str
) -> torch.Tensor:
    return apply_merged_linear(x, weights, biases, Recipe.from_code(recipe), is_inside_op=True)


register_op("merged_linear(Tensor x, Tensor[] weights, Tensor[] biases, str recipe, str version) -> Tensor", _run_op)
