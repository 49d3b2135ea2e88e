"""Finds which separate MXNorm's weight each linear layer folds into its own, so that `freeze` can do the same."""

from typing import TypeGuard

import torch
import torch.fx

from .. import nn
from ..nn.linear import SeparateLinear
from ..reference import norms
from . import offloading
from .names import get_parent_name


class _ChildTracer(torch.fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return not module._modules or isinstance(module, SeparateLinear)


def find_folded_norms(model: torch.nn.Module, layers: dict[str, SeparateLinear]) -> dict[str, list[nn.MXNorm]]:
    """Return the norms of each layer that folds a norm weight. Raise ValueError if a norm's layers cannot be found."""
    modules = dict(model.named_modules())
    input_norms = {layer: layer.input_norms for layer in layers.values()}
    for name, norm in modules.items():
        if not _has_weight_to_fold(norm):
            continue
        parent = modules[get_parent_name(name)]
        unknown = [m for m in parent.modules() if m in input_norms and m.input_norms is None and _can_share(m, norm)]
        consumers = _trace_consumers(parent, norm) if unknown else []
        # On the meta device, the state dict that is loaded later says which layers hold the norm weight.
        if consumers is None and not get_norm_weight(norm).is_meta:
            raise ValueError(
                f"{name} is an MXNorm whose layers fold its weight into their own, and it is not known which layers "
                "those are: call the model once before freezing it, or convert it with groups"
            )
        for layer in set(unknown).intersection(consumers or ()):
            input_norms[layer] = (*(input_norms[layer] or ()), norm)
    folded = {
        name: [norm for norm in input_norms[layer] or () if _has_weight_to_fold(norm) and _can_share(layer, norm)]
        for name, layer in layers.items()
    }
    # One frozen weight cannot hold two norm weights. Such a layer quantises its own input instead.
    return {name: group for name, group in folded.items() if group and _have_equal_weights(group)}


def get_norm_weight(norm: nn.MXNorm) -> torch.Tensor:
    """Return the float32 norm weight that the norm's layers fold."""
    with offloading.load_tensors(norm):
        if norm.frozen_weight is not None:
            return norm.frozen_weight.view(torch.float32)
        return norms.add_weight_offset(norm.weight.detach(), norm.weight_offset)  # type: ignore[union-attr]


def _has_weight_to_fold(module: torch.nn.Module) -> TypeGuard[nn.MXNorm]:
    return isinstance(module, nn.MXNorm) and module.fold_norm_weight and module.weight is not None


def _can_share(layer: torch.nn.Module, norm: torch.nn.Module) -> bool:
    if not isinstance(layer, SeparateLinear) or not isinstance(norm, nn.MXNorm) or not layer.recipe or not norm.recipe:
        return False
    return norm.normalized_shape == (layer.in_features,) and norm.recipe.can_share_input(layer.recipe)


def _have_equal_weights(group: list[nn.MXNorm]) -> bool:
    first, *others = group
    norm_weight = get_norm_weight(first)
    return all(
        norm_weight.is_meta or torch.equal(get_norm_weight(other).to(norm_weight.device), norm_weight)
        for other in others
    )


def _trace_consumers(parent: torch.nn.Module, norm: torch.nn.Module) -> list[torch.nn.Module] | None:
    """Return the modules that `parent` calls on the norm's output, or None if it cannot be traced."""
    try:
        graph = _ChildTracer().trace(parent)
    except Exception:  # symbolic tracing fails in many ways, such as on control flow that depends on a shape
        return None
    modules = {node: parent.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"}
    pending, consumers = [node for node, module in modules.items() if module is norm], []
    while pending:
        for user in pending.pop().users:
            if user in modules:
                consumers.append(modules[user])
            elif user.op == "call_method" and user.target in ("view", "reshape", "flatten", "contiguous"):
                pending.append(user)
    return consumers
