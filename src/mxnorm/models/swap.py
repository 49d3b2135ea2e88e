"""Turns one module into ours and back, by changing its class.

The object stays the same, and so do its parameters, its hooks and every reference to it.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import nn
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..core.validation import INPUT_DTYPES
from ..functional.sharding import has_dtensor
from ..nn.linear import SeparateLinear
from . import forward_methods
from .norm_probe import NormFormula

_ORIGINAL = "_mxnorm_original"


class _Original(NamedTuple):
    """What `restore_module` needs."""

    module_class: type[torch.nn.Module]
    added_attributes: tuple[str, ...]
    replaced_attributes: dict[str, object]
    forward: Callable[..., object] | None


class MXNormForRMSNorm(nn.MXNorm):
    """Transformers initialises a norm's weight only if its class has "RMSNorm" in its name."""


def get_original_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    return vars(module)[_ORIGINAL].module_class if is_converted(module) else type(module)


def is_converted(module: torch.nn.Module) -> bool:
    return _ORIGINAL in vars(module)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or _is_conv1d(module)


def get_in_features(layer: Any) -> int:
    return layer.nx if _is_conv1d(layer) else layer.in_features


def get_skip_reason(module: torch.nn.Module) -> str | None:
    """Return why a linear layer or a recognised norm cannot change class."""
    original_class, name = get_original_class(module), type(module).__name__
    if getattr(module, "is_frozen", False):
        return "it is frozen"
    if hasattr(type(module), "unshard"):
        return "it is a unit of FSDP, so convert before sharding"
    if is_converted(module) and not type(module).__module__.startswith("mxnorm."):
        return f"its class changed to {name} after mxnorm.convert(); expected mxnorm.nn.Linear, RMSNorm or MXNorm"
    if is_linear(module) and original_class not in (torch.nn.Linear, nn.Linear, _get_conv1d_class()):
        return f"{name} may compute something else than torch.nn.Linear"
    if not forward_methods.has_replaceable_forward(module):
        return "its forward method has been replaced"
    weight = getattr(module, "weight", None)
    if weight is not None and weight.dtype not in INPUT_DTYPES:
        return f"its weight has dtype {weight.dtype}"
    if weight is not None and type(weight) not in (torch.Tensor, torch.nn.Parameter) and not has_dtensor(weight):
        return f"its weight is a {type(weight).__name__}"
    return None


def convert_linear(layer: Any, recipe: Recipe | None) -> None:
    restore_module(layer)
    attributes = {"_recipe": recipe, "input_norms": (), "merged_layers": (), "shard": vars(layer).get("shard")}
    new_class: type[SeparateLinear] = nn.Linear
    if _is_conv1d(layer):
        from .conv1d import Conv1D

        new_class, attributes = Conv1D, attributes | {"in_features": layer.nx, "out_features": layer.nf}
    change_class(layer, new_class, attributes)


def convert_norm(module: torch.nn.Module, formula: NormFormula, norm: Norm, recipe: Recipe | None) -> None:
    """`formula.shape` must be set."""
    restore_module(module)
    with torch.device("meta"):
        template = build_norm(formula, norm, recipe)
    attributes = {name: value for name, value in vars(template).items() if name not in vars(torch.nn.Module())}
    if not formula.has_weight and "weight" not in module._parameters:
        attributes["weight"] = None
    is_plain_mxnorm = norm.kind == "mx" and type(module) in (torch.nn.RMSNorm, nn.RMSNorm, nn.MXNorm)
    change_class(module, nn.MXNorm if is_plain_mxnorm else type(template), attributes)


def build_norm(formula: NormFormula, norm: Norm, recipe: Recipe | None) -> nn.RMSNorm | nn.MXNorm:
    arguments = formula.shape or (), formula.eps, formula.has_weight
    if norm.kind == "rms":
        return nn.RMSNorm(*arguments, weight_offset=formula.weight_offset, recipe=recipe)
    return MXNormForRMSNorm(*arguments, p=norm.p, block=norm.block, weight_offset=formula.weight_offset, recipe=recipe)


def restore_module(module: torch.nn.Module) -> None:
    if not is_converted(module):
        return
    original, slot = vars(module).pop(_ORIGINAL), forward_methods.find_forward_slot(module)
    if isinstance(module, nn.RMSNorm | nn.MXNorm):
        module.set_frozen_weight(None)
    for name in original.added_attributes:
        del vars(module)[name]
    vars(module).update(original.replaced_attributes)
    module.__class__ = original.module_class
    if slot is not None:
        slot.set_function(original.forward)


def change_class(module: torch.nn.Module, new_class: type[torch.nn.Module], attributes: dict[str, object]) -> None:
    slot = forward_methods.find_forward_slot(module)
    replaced = {name: vars(module)[name] for name in attributes.keys() & vars(module).keys()}
    original = _Original(type(module), tuple(attributes), replaced, slot and forward_methods.get_replacement(slot))
    vars(module).update(attributes, **{_ORIGINAL: original})
    module.__class__ = new_class
    if slot is not None:
        slot.set_function(None)


def _get_conv1d_class() -> type | None:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_conv1d(module: torch.nn.Module) -> bool:
    return isinstance(module, _get_conv1d_class() or ())
