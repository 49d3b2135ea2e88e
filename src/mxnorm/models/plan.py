"""Finds what each norm and linear layer of a model is for, and so what conversion may do with it."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from .. import nn
from . import blocks, families, swap
from .blocks import ModulesByName
from .names import Groups, check_groups, check_names, get_parent_name, join_names, list_ancestors, match_names
from .norm_probe import NormFormula, find_formula
from .weight_reads import find_bypassed_children

IN_SKIP = "it is in skip"
BYPASSED = "its parent reads its weight directly"


class NormGroup(NamedTuple):
    formula: NormFormula
    consumers: list[torch.nn.Module]  # the linear layers that take the norm's output


class ConversionPlan(NamedTuple):
    modules: dict[str, torch.nn.Module]  # every norm and linear layer, in the model's order
    groups: dict[str, NormGroup]  # each norm that can be converted
    skip_reasons: dict[str, str]  # why each module stays as it is, unless it is a linear layer that can be converted
    bodies: set[str]  # the modules whose linear layers are converted. That leaves out the head, where it can be told.


def plan_conversion(
    model: torch.nn.Module, groups: Groups | None, skip: Iterable[str], is_strict: bool = True
) -> ConversionPlan:
    """With `is_strict`, raise ValueError for a norm that feeds linear layers and cannot be converted."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = {name for pattern in check_names("skip", skip) for name in match_names("skip", pattern, modules)}
    all_blocks = blocks.find_blocks(modules)
    text_blocks = [name for name in all_blocks if not blocks.is_in_other_modality(name, modules)]
    norm_groups = _find_converted_groups(modules) | _find_family_groups(modules, text_blocks)
    bodies = set(text_blocks if all_blocks else [""])
    for name, layers in _expand_groups(groups, modules).items():
        if skipped.isdisjoint(list_ancestors(name)):
            norm_groups |= _check_group(name, layers, modules)
            if bodies.isdisjoint(list_ancestors(name)):
                bodies.add(get_parent_name(name))

    candidates = {
        name: module
        for name, module in modules.items()
        if name in norm_groups or swap.is_linear(module) or type(module).__name__.endswith("Norm")
    }
    bypassed = find_bypassed_layers(modules)
    reasons: dict[torch.nn.Module, str] = {}  # by module, so that one with two names stays if either says so
    for name, module in candidates.items():
        ancestors = list_ancestors(name)
        reason: str | None
        if not skipped.isdisjoint(ancestors):
            reason = IN_SKIP
        elif name in norm_groups:
            if (reason := swap.get_skip_reason(module)) and is_strict:
                raise ValueError(f"{name} cannot be converted: {reason}")
        elif not swap.is_linear(module):
            is_rms_norm = find_formula(module) is not None
            reason = "it is not known to feed a block's linear layers" if is_rms_norm else "it is not an RMSNorm"
        elif bodies.isdisjoint(ancestors):
            is_in_block = any(ancestor in all_blocks for ancestor in ancestors)
            reason = "it is outside the language model" if is_in_block else "it is outside the blocks"
        elif any(_is_adapter_of_other(modules[ancestor], module) for ancestor in ancestors):
            reason = "it belongs to an adapter"
        elif all_blocks and blocks.is_router(name, modules):
            reason = "it is a router"
        else:
            reason = BYPASSED if module in bypassed else swap.get_skip_reason(module)
        if reason:
            reasons[module] = reason
    skip_reasons = {name: reasons[module] for name, module in candidates.items() if module in reasons}
    norm_groups = {name: group for name, group in norm_groups.items() if name not in skip_reasons}
    return ConversionPlan(candidates, norm_groups, skip_reasons, bodies)


def find_bypassed_layers(modules: ModulesByName) -> set[torch.nn.Module]:
    parent_names = {ancestor for name in modules if swap.is_linear(modules[name]) for ancestor in list_ancestors(name)}
    # An adapter reads its base layer's weight for other purposes, and calls the layer too.
    parents = [name for name in parent_names if modules[name]._modules and not _is_adapter(modules[name])]
    parents = [name for name in parents if not isinstance(modules[name], nn.GatedMLP)]
    names = {join_names(parent, child) for parent in parents for child in find_bypassed_children(modules[parent])}
    names |= {name for pattern in names if "*" in pattern for name in modules if fnmatchcase(name, pattern)}
    return {layer for name in names & modules.keys() for layer in _list_wrapped(modules[name])}


def _find_converted_groups(modules: ModulesByName) -> dict[str, NormGroup]:
    """Return the groups of an earlier conversion, which may have been given `groups` or come from a checkpoint."""
    consumers: dict[torch.nn.Module, list[torch.nn.Module]] = {}
    for layer in modules.values():
        for norm in getattr(layer, "input_norms", None) or ():
            consumers.setdefault(norm, []).append(layer)
    return {
        name: NormGroup(formula, consumers.get(module, []))
        for name, module in modules.items()
        if isinstance(module, nn.RMSNorm | nn.MXNorm)
        and swap.is_converted(module)
        and (formula := find_formula(module))
    }


def _find_family_groups(modules: ModulesByName, block_names: list[str]) -> dict[str, NormGroup]:
    norm_groups: dict[str, NormGroup] = {}
    unmatched: dict[tuple[str | None, str, str], None] = {}
    matched = set()
    for block in block_names:
        model_type = getattr(blocks.get_config(block, modules), "model_type", None)
        registered = families.get_registered_groups(model_type)
        inner_names = [name for name, _ in modules[block].named_modules(remove_duplicate=False)]
        for pattern, candidates in families.get_candidate_groups(model_type, modules[block]).items():
            if registered is not None:
                unmatched |= {(model_type, pattern, layer): None for layer in candidates}
            for name in (join_names(block, inner) for inner in inner_names if fnmatchcase(inner, pattern)):
                layers = [layer for layer in candidates if _get_sibling(name, layer, modules) is not None]
                matched |= {(model_type, pattern, layer) for layer in layers}
                if registered is not None:
                    norm_groups |= _check_group(name, layers, modules) if layers else {}
                else:
                    norm_groups |= _match_group(name, layers, modules)
    for model_type, pattern, layer in unmatched:
        if (model_type, pattern, layer) not in matched:
            raise ValueError(f"register_family({model_type!r}): no decoder layer has both {pattern} and {layer}")
    return norm_groups


def _expand_groups(groups: Groups | None, modules: ModulesByName) -> dict[str, list[str]]:
    checked = {} if groups is None else check_groups(groups)
    return {name: layers for pattern, layers in checked.items() for name in match_names("groups", pattern, modules)}


def _match_group(name: str, layer_names: Iterable[str], modules: ModulesByName) -> dict[str, NormGroup]:
    """Return the group if the module is an RMSNorm, with those of the layers that take its width."""
    wrapped = (inner for layer in layer_names for inner in _list_wrapped(_get_sibling(name, layer, modules)))
    layers, groups = [layer for layer in wrapped if swap.is_linear(layer)], {}
    for norm_name, norm in _name_wrapped(name, modules):
        if layers and (formula := find_formula(norm)) is not None:
            shape = formula.shape or (swap.get_in_features(layers[0]),)
            if consumers := [layer for layer in layers if (swap.get_in_features(layer),) == shape]:
                groups[norm_name] = NormGroup(formula._replace(shape=shape), consumers)
    return groups


def _check_group(name: str, layer_names: list[str], modules: ModulesByName) -> dict[str, NormGroup]:
    """As `_match_group`, for names that the user gave. Raise an error for any that does not fit."""
    for norm_name, norm in _name_wrapped(name, modules):
        if (formula := find_formula(norm)) is None:
            raise TypeError(f"groups: {norm_name} is a {type(norm).__name__}, and not an RMSNorm: its output differs")
        for layer_name in layer_names:
            full_name = join_names(get_parent_name(name), layer_name)
            if (sibling := _get_sibling(name, layer_name, modules)) is None:
                raise ValueError(f"groups: {name} is to feed {full_name}, which the model does not have")
            for layer in _list_wrapped(sibling):
                if not swap.is_linear(layer):
                    raise TypeError(f"groups: {full_name} is a {type(layer).__name__}, and not a torch.nn.Linear")
                if formula.shape not in (None, (width := swap.get_in_features(layer),)):
                    raise ValueError(
                        f"groups: {name} has shape {formula.shape}, but {full_name} takes {width} features"
                    )
    return _match_group(name, layer_names, modules)


def _get_sibling(name: str, relative_name: str, modules: ModulesByName) -> torch.nn.Module | None:
    """Look up by attribute, which also passes through the wrappers of activation checkpointing and torch.compile."""
    try:
        return modules[get_parent_name(name)].get_submodule(relative_name)
    except AttributeError:
        return None


def _list_wrapped(module: torch.nn.Module | None) -> list[torch.nn.Module]:
    """Return the modules that one of PEFT's wrappers runs in place of the original, or else the module itself."""
    if module is None:
        return []
    if _is_adapter(module):
        return [module.get_base_layer()]  # type: ignore[operator]
    if {"original_module", "modules_to_save"} <= module._modules.keys():
        return [module.get_submodule("original_module"), *module.get_submodule("modules_to_save").children()]
    return [module]


def _name_wrapped(name: str, modules: ModulesByName) -> Iterator[tuple[str, torch.nn.Module]]:
    wrapped = _list_wrapped(modules[name])
    return ((inner, module) for inner, module in modules[name].named_modules(prefix=name) if module in wrapped)


def _is_adapter(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer")


def _is_adapter_of_other(module: torch.nn.Module, layer: torch.nn.Module) -> bool:
    return _is_adapter(module) and layer not in _list_wrapped(module)
