"""Freezing a model for inference, and undoing it."""

from typing import cast

import torch

from .. import nn
from ..core import rebasing
from ..core.qtensor import QTensor
from ..core.recipe import OperandConfig
from ..core.validation import check_dtype
from ..functional.operands import quantize_operands
from ..functional.sharding import has_dtensor
from ..nn.frozen_weight import FrozenWeight
from ..nn.linear import NormLinear, QuantizedLinear, SeparateLinear
from ..reference import norms
from ..utils.arguments import check_flag
from . import folding, offloading
from .names import check_model
from .observers import notify_observers
from .plan import BYPASSED, find_bypassed_layers


def freeze[Model: torch.nn.Module](model: Model, *, rebase: bool = False) -> Model:
    """In place, make each of our linear layers drop its weight and keep only the quantised copy. Returns the model.

    The output does not change: a layer that folds an MXNorm's weight into its own does so before it is frozen. A layer
    whose recipe leaves the weight unquantised stays as it is. Gradients still reach a frozen layer's input.

    Args:
        rebase: store MXFP8 weights as Hopper's tensor cores take them, and so spare each large batch that work.
            A weight's smallest values may then lose bits. Layers that are frozen already are rebased too.
    """
    check_model(model)
    check_flag("rebase", rebase)
    all_layers = _find_layers(model)
    if not all_layers:
        raise ValueError("model has no mxnorm.nn.Linear or mxnorm.nn.NormLinear to freeze")
    layers = {
        name: layer
        for name, layer in all_layers.items()
        if layer.recipe and layer.recipe.weight and not layer.is_frozen
    }
    bypassed = find_bypassed_layers(dict(model.named_modules()))
    for name, layer in layers.items():
        if layer in bypassed:
            raise ValueError(f"{name} cannot be frozen: {BYPASSED}. Set its recipe to None")
        _check_weight(name, layer)
    rebased = [layer for layer in all_layers.values() if rebase and can_rebase(layer)]
    if rebase and not rebased:
        raise ValueError(
            "rebase=True needs a layer with an MXFP8 weight, an MXFP8, MXFP6 or MXFP4 input, exact=False and "
            f"in_features that is a multiple of {rebasing.PADDING}; model has none"
        )
    _check_changeable(model, {name: layer for name, layer in all_layers.items() if name in layers or layer in rebased})
    separate_layers = {name: layer for name, layer in layers.items() if isinstance(layer, SeparateLinear)}
    folded_norms = folding.find_folded_norms(model, separate_layers)

    for name, layer in layers.items():
        norm_weight = None
        for norm in folded_norms.get(name, ()):
            norm_weight = folding.get_norm_weight(norm)
            if norm.frozen_weight is None:
                norm.set_frozen_weight(norm_weight.view(torch.int32))
                offloading.offload_tensors(norm, offloading.get_offload_hook(norm))
        freeze_layer(layer, norm_weight)
    for layer in rebased:
        rebase_layer(layer)
    notify_observers(model)
    return model


def unfreeze[Model: torch.nn.Module](model: Model) -> Model:
    """In place, give each frozen layer a parameter with its dequantised weight. Returns the model.

    The layers keep their recipes. A NormLinear whose norm weight was folded in gets a norm weight of one.
    """
    check_model(model)
    layers = {name: layer for name, layer in _find_layers(model).items() if layer.is_frozen}
    if not layers:
        raise ValueError("model has no frozen layer to unfreeze")
    _check_changeable(model, layers)
    has_adapters = any(hasattr(type(module), "get_base_layer") for module in model.modules())
    for layer in layers.values():
        frozen, hook = layer.weight, offloading.get_offload_hook(layer.weight)
        with offloading.load_tensors(frozen):
            values = frozen.dequantize()
        requires_grad = frozen.was_trainable and not has_adapters
        del layer.weight
        layer.weight = torch.nn.Parameter(values, requires_grad)
        if isinstance(layer, NormLinear) and frozen.holds_norm_weight:
            layer.norm_weight = torch.nn.Parameter(torch.full_like(values[0], 1 - layer.weight_offset), requires_grad)
        offloading.offload_tensors(layer, hook)
    for module in model.modules():
        if isinstance(module, nn.MXNorm):
            module.set_frozen_weight(None)
            module.fold_norm_weight = True
    notify_observers(model)
    return model


def can_rebase(layer: QuantizedLinear) -> bool:
    recipe = layer.recipe
    if recipe is None or recipe.exact or recipe.input is None or recipe.weight is None:
        return False
    return rebasing.supports_rebasing(recipe.input) and rebasing.preserves_format(recipe.weight, layer.in_features)


def freeze_layer(layer: QuantizedLinear, separate_norm_weight: torch.Tensor | None) -> None:
    """`separate_norm_weight` is the float32 weight of a separate MXNorm, if the layer folds it."""
    has_own_norm_weight = False
    with offloading.load_tensors(layer):
        matrix = layer.weight.detach().T if layer.is_weight_transposed else layer.weight.detach()
        folded = separate_norm_weight = None if separate_norm_weight is None else separate_norm_weight.to(matrix.device)
        if isinstance(layer, NormLinear) and layer.norm.kind == "mx" and layer.norm_weight is not None:
            folded, has_own_norm_weight = norms.add_weight_offset(layer.norm_weight.detach(), layer.weight_offset), True
        config = OperandConfig(layer.recipe.weight if layer.recipe else None)
        frozen = FrozenWeight(
            cast(QTensor, quantize_operands(matrix, config, "compact", weight=folded).rowwise),
            layer.weight,
            holds_norm_weight=has_own_norm_weight,
            separate_norm_weight=separate_norm_weight,
            is_transposed=layer.is_weight_transposed,
        )
    del layer.weight
    layer.weight = frozen
    if isinstance(layer, NormLinear) and has_own_norm_weight:
        layer.norm_weight = None
    offloading.offload_tensors(frozen, offloading.get_offload_hook(layer))


def rebase_layer(layer: QuantizedLinear) -> None:
    weight = layer.weight
    if not weight.is_rebased:
        hook = offloading.get_offload_hook(weight)
        stored = weight.forward()  # loads offloaded buffers
        weight.codes, weight.scale = stored.codes, stored.scale
        weight.rebase()
        offloading.offload_tensors(weight, hook)


def _find_layers(model: torch.nn.Module) -> dict[str, QuantizedLinear]:
    return {name or "model": module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def _check_weight(name: str, layer: QuantizedLinear) -> None:
    if "weight" not in layer._parameters:
        raise ValueError(f"{name}'s weight is computed, as by pruning or a parametrisation: make it permanent first")
    check_dtype(f"{name}'s weight", layer.weight.dtype)


def _check_changeable(model: torch.nn.Module, layers: dict[str, QuantizedLinear]) -> None:
    for name, layer in layers.items():
        if has_dtensor(*layer.parameters(), *layer.buffers()):
            raise TypeError(f"{name} is sharded: load its full state dict into a new model first")
    for name, module in model.named_modules():
        hook = offloading.get_offload_hook(module)
        if hook and hook.place_submodules and not set(module.modules()).isdisjoint(layers.values()):
            raise ValueError(f"{name} is offloaded as one unit: dispatch the model without preload_module_classes")
