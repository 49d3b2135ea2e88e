"""Converting a model in place."""

import warnings
from collections.abc import Iterable

import torch

from .. import nn
from ..core.formats import Format
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..utils.arguments import check_flag
from . import fusion, swap
from .names import Groups, check_model, list_ancestors
from .observers import notify_observers
from .plan import IN_SKIP, ConversionPlan, plan_conversion
from .provenance import get_checkpoint_norm
from .tensor_parallel import record_shard

# On each module that a conversion left alone, for `describe`
SKIP_REASON = "_mxnorm_skip_reason"


def convert[Model: torch.nn.Module](
    model: Model,
    *,
    norm: str | Norm,
    recipe: str | Format | Recipe | None = "mxfp8",
    groups: Groups | None = None,
    skip: Iterable[str] = (),
    force: bool = False,
    fuse: bool = False,
) -> Model:
    """In place, give the blocks' linear layers a recipe, and fuse into them the norms that feed them.

    Parameters and state-dict keys do not change. Converting again replaces the last conversion, and
    norm="rms", recipe=None gives back the original modules. Returns the model.

    Args:
        norm: "rms", "mx" or a Norm. It has no default: use the one that the model was, or will be, trained with.
        groups: for a model of your own, each glob of norms' names, and the linear layers that those norms feed,
            named from the norm's parent.
        skip: globs of the names of modules to leave as they are, with all that is in them.
        force: replace the norm that a loaded checkpoint was trained with.
        fuse: run gated MLPs as fused blocks, and the layers after one norm as one GEMM, while they are trained.
    """
    check_model(model)
    check_flag("force", force)
    check_flag("fuse", fuse)
    norm, recipe = Norm.get(norm), None if recipe is None else Recipe.get(recipe)
    plan = plan_conversion(model, groups, skip)
    modules = {name: module for name, module in plan.modules.items() if plan.skip_reasons.get(name) != IN_SKIP}
    for name, module in modules.items():
        if swap.is_converted(module) and (reason := swap.get_skip_reason(module)):
            raise ValueError(f"{name or 'model'} cannot be converted again: {reason}")
    layers = {module for name, module in modules.items() if name not in plan.groups and name not in plan.skip_reasons}
    _check_plan(plan, norm, recipe, layers)
    if not force:
        _check_norm_is_kept(model, plan, norm)
    if recipe is not None:
        _warn_if_mostly_unconverted(model, plan, layers)

    all_modules = dict(model.named_modules())
    parents = [module for module in all_modules.values() if not layers.isdisjoint(module.children())]
    for module in (*modules.values(), *(parent for parent in parents if type(parent) is nn.GatedMLP)):
        swap.restore_module(module)
    # A module that the user built from ours has a norm or a recipe of its own, which the conversion overrides.
    for layer in layers:
        if recipe is not None or isinstance(layer, nn.Linear):
            swap.convert_linear(layer, recipe)
            record_shard(layer)
    for name, (formula, consumers) in plan.groups.items():
        module, converted_consumers = plan.modules[name], layers.intersection(consumers)
        shared_recipe = recipe if converted_consumers else None
        if shared_recipe or norm.kind == "mx" or isinstance(module, nn.RMSNorm | nn.MXNorm):
            swap.convert_norm(module, formula, norm, shared_recipe)
        for layer in converted_consumers if shared_recipe else ():
            vars(layer)["input_norms"] += (module,)
        if fuse and shared_recipe:
            fusion.merge_layers(converted_consumers, all_modules)
    if fuse and recipe is not None:
        fusion.fuse_mlps(parents)
    for name, module in plan.modules.items():
        vars(module).pop(SKIP_REASON, None)
        if name in plan.skip_reasons and (recipe is not None or norm.kind == "mx"):
            vars(module)[SKIP_REASON] = plan.skip_reasons[name]
    notify_observers(model)
    return model


def _check_plan(plan: ConversionPlan, norm: Norm, recipe: Recipe | None, layers: set[torch.nn.Module]) -> None:
    has_skipped_mxnorm = any(isinstance(module, nn.MXNorm) for module in plan.modules.values())
    if norm.kind == "mx" and not plan.groups and not has_skipped_mxnorm:
        raise ValueError("norm='mx' needs groups: no RMSNorm of this model is known to feed its linear layers")
    if recipe is not None and not layers:
        reasons = "; ".join(dict.fromkeys(plan.skip_reasons.values())) or "it has none"
        raise ValueError(f"model has no linear layer that can be converted: {reasons}")
    for name, group in plan.groups.items():
        norm.check_width(f"{name}'s width", *group.formula.shape or ())


def _check_norm_is_kept(model: torch.nn.Module, plan: ConversionPlan, norm: Norm) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in plan.groups:
        module = modules[name]
        current_norm = module.norm if isinstance(module, nn.RMSNorm | nn.MXNorm) else Norm("rms")
        if norm != current_norm and (checkpoint_norm := get_checkpoint_norm(name, modules)) not in (None, norm):
            raise ValueError(
                f"norm={norm} would replace the norm that {name} was loaded with, {checkpoint_norm}, and the model "
                "would compute something else than it was trained to. Pass that norm, or force=True to replace it"
            )


def _warn_if_mostly_unconverted(model: torch.nn.Module, plan: ConversionPlan, layers: set[torch.nn.Module]) -> None:
    """Count only the blocks' matrices that the user did not skip. Embeddings are never converted."""
    converted_count = total_count = 0
    for name, module in model.named_modules():
        is_counted = not plan.bodies.isdisjoint(list_ancestors(name)) and plan.skip_reasons.get(name) != IN_SKIP
        if is_counted and not isinstance(module, torch.nn.Embedding):
            count = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.ndim > 1)
            total_count += count
            converted_count += count * (module in layers)
    if 2 * converted_count < total_count:
        warnings.warn(
            f"mxnorm.convert quantises only {converted_count / total_count:.0%} of the parameters in this model's "
            "blocks. mxnorm.describe(model) lists the matrices that are left",
            stacklevel=3,
        )
