"""Converting a loaded model without changing its norms, unless a norm is requested."""

import glob

import torch

from .. import nn
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..models.convert import convert


def is_frozen(model: torch.nn.Module) -> bool:
    return any(getattr(module, "is_frozen", False) for module in model.modules())


def convert_model(model: torch.nn.Module, norm: Norm | None, recipe: Recipe | str | None) -> None:
    """Apply `recipe` in place. `norm` replaces the model's norms; with None, each norm module is kept."""
    if norm is not None:
        convert(model, norm=norm, recipe=recipe, force=True)
        return
    # A model may have been saved with MXNorm in only some modules, or with several values of p.
    norms = {
        name: module.norm if isinstance(module, nn.MXNorm) else None
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and not any(module.children())
    }
    mx_norms = dict.fromkeys(filter(None, norms.values()))
    for mx_norm in mx_norms:
        others = [glob.escape(name) for name, module_norm in norms.items() if module_norm != mx_norm]
        convert(model, norm=mx_norm, recipe=recipe, skip=others)
    if not mx_norms:
        convert(model, norm="rms", recipe=recipe)
