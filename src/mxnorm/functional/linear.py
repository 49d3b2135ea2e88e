"""A linear layer's forward pass, up to its quantised input: validation, DTensors, and the op mxnorm::linear."""

import torch
import torch.nn.functional as F

from .. import __version__
from ..core.norm import Norm
from ..core.planning import QuantizeOptions
from ..core.problems import NormTransform, QuantizeInputs
from ..core.qtensor import QTensor
from ..core.recipe import Recipe
from ..core.validation import check_dtype, check_tensor
from ..ops.library import is_recording_graph, register_op
from ..ops.quantize import launch_quantize
from ..reference.norms import add_weight_offset
from . import sharding
from .frozen import FrozenTensors, divide_by_norm_weight
from .input_cache import QuantizedInputCache, find_cache, flatten_to_matrix
from .linear_autograd import LinearConfig, LinearFunction, QuantizedInput, compute_fprop
from .norms import apply_norm
from .operands import get_layout, quantize_operands
from .sharding import LayerMesh


def apply_linear(
    x: torch.Tensor,
    weight: torch.Tensor | FrozenTensors,
    bias: torch.Tensor | None,
    recipe: Recipe | None,
    norm_weight: torch.Tensor | None = None,
    transform: NormTransform | None = None,
    mesh: LayerMesh | None = None,
    is_inside_op: bool = False,
) -> torch.Tensor:
    """Return transform(x) @ weight.T + bias, with the operands quantised as `recipe` says. It is differentiable."""
    if not is_inside_op and is_recording_graph():
        # Dynamo cannot follow the input cache. Inside the op, this function runs on traced tensors.
        return _call_op(x, weight, bias, recipe, norm_weight, transform)
    if sharding.has_dtensor(x, norm_weight, weight.codes if isinstance(weight, FrozenTensors) else weight, bias):
        return _apply_to_dtensors(x, weight, bias, recipe, norm_weight, transform)
    # A frozen layer's recipe always has its weight's format.
    frozen = weight.to_qtensor(recipe.weight, x.shape[-1]) if isinstance(weight, FrozenTensors) else None  # type: ignore[union-attr, arg-type]
    trainable = None if isinstance(weight, FrozenTensors) else weight
    _check_arguments(x, trainable, frozen, bias, norm_weight)
    dtype = get_compute_dtype(x)
    if recipe is None or not (recipe.input or recipe.weight or recipe.grad):
        y = apply_norm(x, norm_weight, transform.norm, transform.eps, transform.weight_offset) if transform else x
        return F.linear(y, weight.to(dtype), None if bias is None else bias.to(dtype))  # type: ignore[union-attr]

    is_grad_enabled = torch.is_grad_enabled()
    needs_wgrad = is_grad_enabled and trainable is not None and trainable.requires_grad
    cache = None if transform else find_usable_cache(x, weight, recipe, needs_wgrad)
    if cache is not None and needs_wgrad and (pending := cache.pending_outputs.pop(id(weight), None)):
        parameters = (weight,) if bias is None else (weight, bias)
        if pending.is_result_of(x, parameters, recipe) and pending.output.dtype == dtype:
            return pending.output
    needs_x_grad = is_grad_enabled and x.requires_grad
    if isinstance(weight, FrozenTensors) and weight.norm_weight is not None and (cache is None or needs_x_grad):
        # The weight includes a separate norm's weight, so x and its gradient must not.
        x = divide_by_norm_weight(x, weight.norm_weight)
    config, matrix = LinearConfig(recipe, transform, dtype, frozen, mesh), flatten_to_matrix(x)
    quantized = quantize_input(matrix, norm_weight, config, cache, needs_wgrad)
    if is_grad_enabled and any(t is not None and t.requires_grad for t in (x, norm_weight, trainable, bias)):
        out = LinearFunction.apply(matrix, norm_weight, trainable, bias, quantized, config)
    else:
        out = compute_fprop(quantized, trainable, bias, config)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def get_compute_dtype(x: torch.Tensor) -> torch.dtype:
    """Return autocast's dtype if it is enabled, and otherwise x's."""
    device_type = x.device.type
    is_autocasting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocasting else x.dtype


def quantize_input(
    x: torch.Tensor,
    norm_weight: torch.Tensor | None,
    config: LinearConfig,
    cache: QuantizedInputCache | None,
    needs_wgrad: bool,
) -> QuantizedInput:
    recipe, transform = config.recipe, config.transform
    needs_columnwise = needs_wgrad and not recipe.wgrad.b.is_transposed_fprop
    columnwise_layout = get_layout(x.device, recipe.wgrad) if needs_columnwise else None
    if cache is not None:
        columnwise = cache.get_columnwise(columnwise_layout) if columnwise_layout else None
        return QuantizedInput(cache.rowwise, columnwise, None, cache.weight_to_fold)
    # LinearFunction gives the gradients, so autograd must not record what follows.
    x, weight_to_fold = x.detach() if x.requires_grad else x, None
    if transform and transform.fold_norm_weight and norm_weight is not None:
        weight_to_fold = add_weight_offset(norm_weight.detach(), transform.weight_offset)
    if recipe.input is not None:
        layout = get_layout(x.device, recipe.fprop)
        operands = quantize_operands(
            x, recipe.fprop.a, layout, columnwise_layout, weight=norm_weight, transform=transform, mesh=config.mesh
        )
        return QuantizedInput(operands.rowwise, operands.columnwise, operands.rstd, weight_to_fold)
    rstd = None
    if transform:
        weight, offset = (None, 0.0) if transform.fold_norm_weight else (norm_weight, transform.weight_offset)
        options = QuantizeOptions(transform.norm, None, eps=transform.eps, weight_offset=offset, keep_values=True)
        outputs = launch_quantize(options, QuantizeInputs(x, weight))
        x, rstd = outputs.values, outputs.rstd  # type: ignore[assignment]
    x = x.to(config.dtype)
    return QuantizedInput(x, x.T, rstd, weight_to_fold)


def find_usable_cache(
    x: torch.Tensor, weight: torch.Tensor | FrozenTensors, recipe: Recipe, needs_wgrad: bool
) -> QuantizedInputCache | None:
    cache = find_cache(x)
    if cache is None or not cache.recipe.can_share_input(recipe):
        return None
    if not isinstance(weight, FrozenTensors):
        return None if needs_wgrad and recipe.grad and not cache.has_columnwise else cache
    if weight.norm_weight is not None:
        return cache if cache.is_for_frozen_layers else None
    return cache if cache.weight_to_fold is None else None


def _check_arguments(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    frozen: QTensor | None,
    bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
) -> None:
    check_dtype("x", x.dtype)
    out_features = 0
    if weight is not None:
        out_features = weight.shape[0]
        check_tensor("weight", weight, (out_features, x.shape[-1]), x.device)
    elif frozen is not None:
        out_features = frozen.shape[0]
        if frozen.device != x.device:
            raise ValueError(f"weight is on {frozen.device}, but x is on {x.device}")
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, x.shape[-1:], x.device)
    if bias is not None:
        check_tensor("bias", bias, (out_features,), x.device)


def _apply_to_dtensors(
    x: torch.Tensor,
    weight: torch.Tensor | FrozenTensors,
    bias: torch.Tensor | None,
    recipe: Recipe | None,
    norm_weight: torch.Tensor | None,
    transform: NormTransform | None,
) -> torch.Tensor:
    if isinstance(weight, FrozenTensors) and not sharding.has_dtensor(weight.codes):
        raise TypeError("x is a DTensor, and this frozen layer's weight is not sharded: pass a local tensor")

    def apply_locally(local: sharding.LayerTensors, mesh: LayerMesh) -> torch.Tensor:
        local_weight = weight.to_local() if isinstance(weight, FrozenTensors) else local.weight
        return apply_linear(local.x, local_weight, local.bias, recipe, local.norm_weight, transform, mesh, True)

    tensors = sharding.LayerTensors(x, norm_weight, weight.codes if isinstance(weight, FrozenTensors) else weight, bias)
    return sharding.run_local_layer(apply_locally, tensors, has_norm=transform is not None)


def _call_op(
    x: torch.Tensor,
    weight: torch.Tensor | FrozenTensors,
    bias: torch.Tensor | None,
    recipe: Recipe | None,
    norm_weight: torch.Tensor | None,
    transform: NormTransform | None,
) -> torch.Tensor:
    weights = weight if isinstance(weight, FrozenTensors) else (weight, None, None, None)
    norm = (
        (transform.norm.code, transform.eps, transform.weight_offset, transform.fold_norm_weight)
        if transform
        else (None, 0.0, 0.0, False)
    )
    return torch.ops.mxnorm.linear(x, *weights, bias, norm_weight, recipe.code if recipe else None, *norm, __version__)


def _run_op(
    x: torch.Tensor,
    weight: torch.Tensor,
    block_scale: torch.Tensor | None,
    second_level_scale: torch.Tensor | None,
    folded_norm_weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    recipe: str | None,
    norm: str | None,
    eps: float,
    weight_offset: float,
    fold_norm_weight: bool,
    _version: str,
) -> torch.Tensor:
    """With `block_scale`, `weight` holds a frozen weight's codes."""
    return apply_linear(
        x,
        weight if block_scale is None else FrozenTensors(weight, block_scale, second_level_scale, folded_norm_weight),
        bias,
        None if recipe is None else Recipe.from_code(recipe),
        norm_weight,
        None if norm is None else NormTransform(Norm.from_code(norm), eps, weight_offset, fold_norm_weight),
        is_inside_op=True,
    )


register_op(
    "linear(Tensor x, Tensor weight, Tensor? block_scale, Tensor? second_level_scale, Tensor? folded_norm_weight, "
    "Tensor? bias, Tensor? norm_weight, str? recipe, str? norm, float eps, float weight_offset, bool fold_norm_weight, "
    "str version) -> Tensor",
    _run_op,
)
