"""What merged layers and the gated MLP share: the GEMMs of several weights that are stacked along their rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from ..core.problems import GemmOperand
from ..core.recipe import Recipe
from ..core.validation import INPUT_DTYPES
from ..kernels.backend import requested_backend, restore_backend
from ..ops.gemm import build_operand, get_operand_meta, get_operand_tensors
from .input_cache import NormSource, QuantizedInputCache, flatten_to_matrix
from .linear import get_compute_dtype, quantize_input
from .linear_autograd import LinearConfig, QuantizedInput, compute_dgrad, compute_wgrad, require_operand
from .operands import get_layout
from .sharding import has_dtensor

type _Tensor = torch.Tensor | None

MAX_STACKED_WEIGHTS = 3
# The kernels take stacked weights whose row counts are multiples of this.
_ROW_MULTIPLE = 32


def can_stack(x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor], recipe: Recipe) -> bool:
    """Return whether the weights are being trained, and stacking them would change none of their quantised values."""
    if not torch.is_grad_enabled() or has_dtensor(x, *weights, *biases) or not recipe.supports_stacking:
        return False
    multiple = max(_ROW_MULTIPLE, *(format.block for format in (recipe.weight, recipe.grad) if format))
    dtype = weights[0].dtype
    return (
        x.dtype in INPUT_DTYPES
        and dtype in INPUT_DTYPES
        and all(bias.requires_grad and bias.device == x.device for bias in biases)
        and all(
            weight.requires_grad
            and weight.dtype == dtype
            and weight.device == x.device
            and weight.shape[1:] == x.shape[-1:]
            and weight.shape[0] % multiple == 0
            and weight.is_contiguous()
            for weight in weights
        )
    )


class StackedProjection:
    """The part of one call's autograd context that holds no tensors once `get_saved_tensors` has been called."""

    def __init__(
        self, config: LinearConfig, source: NormSource | None, row_counts: list[int], x_dtype: torch.dtype
    ) -> None:
        self.config, self.row_counts, self._source, self._x_dtype = config, row_counts, source, x_dtype
        self._transform = None if source is None else source.transform
        self._backend_name = requested_backend.get()

    def restore_backend(self) -> AbstractContextManager[None]:
        return restore_backend(self._backend_name)

    def split_parameters(self, parameters: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the weights, and the tensors that follow them."""
        remaining = iter(parameters)
        return [next(remaining) for _ in self.row_counts], list(remaining)

    def get_saved_tensors(self, quantized: QuantizedInput, weights: Sequence[torch.Tensor]) -> tuple[_Tensor, ...]:
        """Return what `compute_gradients` needs."""
        source, self._source = self._source, None
        if source is not None:
            return *weights, quantized.weight_to_fold, source.x, source.rstd, source.weight
        operand = require_operand(quantized.columnwise)
        self._input_meta, self._token_count = get_operand_meta(operand), operand.shape[1]
        return *weights, quantized.weight_to_fold, *get_operand_tensors(operand)

    def compute_gradients(
        self, saved: Sequence[torch.Tensor], grad_operands: list[GemmOperand | None]
    ) -> tuple[_Tensor, Sequence[torch.Tensor]]:
        """Return the gradients of the input and of each weight.

        `grad_operands` holds the output gradient's row-wise operand, or None to skip dgrad, and its column-wise one.
        The list is emptied, so that each is freed after its GEMM.
        """
        (weight, *stacked), (folded, *input_tensors) = self.split_parameters(saved)
        recipe, grad = self.config.recipe, require_operand(grad_operands.pop())
        if self._transform is None:
            data, scale, tensor_scale, row_scale = input_tensors
            meta = self._input_meta
            x = build_operand(data, scale, tensor_scale, row_scale, meta.format, meta.layout, self._token_count)
        else:
            source = NormSource(self._transform, *input_tensors)
            x = source.quantize_columnwise(recipe, get_layout(weight.device, recipe.wgrad), depends_on=grad.data)
        weight_grads = compute_wgrad(grad, x, folded, weight.dtype, recipe).split(self.row_counts)
        del grad, x
        rowwise = grad_operands.pop()
        x_grad = None if rowwise is None else compute_dgrad(rowwise, weight, self._x_dtype, self.config, stacked)
        return x_grad, weight_grads


def build_projection(
    x: torch.Tensor, weights: Sequence[torch.Tensor], cache: QuantizedInputCache | None, recipe: Recipe
) -> tuple[torch.Tensor, QuantizedInput, StackedProjection]:
    """Return x as a matrix, its quantised operands, and the context of the stacked GEMMs.

    With a cache there is no column-wise operand: the backward pass computes it from the norm's saved input.
    """
    config, matrix = LinearConfig(recipe, None, get_compute_dtype(x), None, None), flatten_to_matrix(x)
    if cache is None:
        quantized, source = quantize_input(matrix, None, config, None, needs_wgrad=True), None
    else:
        quantized, source = QuantizedInput(cache.rowwise, None, None, cache.weight_to_fold), cache.source
    return matrix, quantized, StackedProjection(config, source, [len(weight) for weight in weights], x.dtype)
