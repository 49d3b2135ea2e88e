"""The record of a Transformers model's modules that `save_pretrained` stores in config.json.

Version 2 is `{"version": 2, "submodels": {name: class name}, "modules": [entry, ...]}`. An entry has `names`, in which
* stands for every layer index, `recipe`, `norm`, `frozen` (false, true or "rebased"), `folded` and, for a separate
norm, `formula`. Names are relative to the saved model. With `submodels`, another class finds its own modules.
A gated MLP's entry has `activation`, and a layer that computes its siblings' outputs too has `merged`.

Version 1 has no `submodels`, `folded` or `formula`, and its names are relative to the base model.
"""

import json
import re
from collections import defaultdict
from dataclasses import asdict
from typing import NotRequired, TypedDict

import torch

from .. import nn
from ..core.formats import Format
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..nn.linear import QuantizedLinear
from ..utils.deferred_import import is_pretrained_model
from . import fusion, swap
from .freeze import freeze_layer, rebase_layer
from .names import get_parent_name, get_pattern, join_names, list_ancestors
from .norm_probe import NormFormula, find_formula
from .plan import plan_conversion
from .provenance import mark_checkpoint_norm

STORED_VERSION = 2
REBASED = "rebased"

_WRAPPERS = re.compile(
    r"\.(base_layer|original_module|modules_to_save\.\w+|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b"
)


class _FormatFields(TypedDict):
    element: str
    block: int
    scale: str
    rounding: str
    square: bool


class _RecipeFields(TypedDict):
    input: _FormatFields | None
    weight: _FormatFields | None
    grad: _FormatFields | None
    exact: bool
    saved: NotRequired[_FormatFields | None]


class _NormFields(TypedDict):
    kind: str
    p: int
    block: int


class _FormulaFields(TypedDict):
    shape: list[int]
    eps: float | None
    weight_offset: float
    has_weight: bool


class Entry(TypedDict):
    names: list[str]
    norm: _NormFields | None
    recipe: _RecipeFields | None
    frozen: bool | str  # for a separate norm: whether frozen layers hold its weight
    folded: NotRequired[bool]  # whether a separate MXNorm's weight is folded into the layers'
    formula: NotRequired[_FormulaFields]
    merged: NotRequired[bool]
    activation: NotRequired[str]  # of a gated MLP, which has no other setting


class Record(TypedDict):
    version: int
    modules: list[Entry]
    submodels: NotRequired[dict[str, str]]


def build_record(model: torch.nn.Module) -> Record:
    """Describe the model's modules as they are now, with one entry for each distinct setting."""
    settings: dict[str, dict[str, str | None]] = defaultdict(dict)  # as JSON, by pattern and by name
    for name, module in _name_modules(model).items():
        settings[get_pattern(name)][name] = _describe_module(module)
    names = defaultdict(list)
    for pattern, by_name in settings.items():
        distinct = set(by_name.values())
        for name, setting in ({pattern: distinct.pop()} if len(distinct) == 1 else by_name).items():
            if setting is not None:
                names[setting].append(name)
    entries = [json.loads(setting) | {"names": listed} for setting, listed in names.items()]
    return {"version": STORED_VERSION, "submodels": _find_submodels(model), "modules": entries}


def needs_package(record: Record) -> bool:
    """Return whether the checkpoint would give wrong results in a model that is not converted."""
    return any(entry["frozen"] or (entry["norm"] and entry["norm"]["kind"] == "mx") for entry in record["modules"])


def apply_record(model: torch.nn.Module, record: Record) -> None:
    """Convert and freeze the modules of a newly built model, before its weights are loaded."""
    modules = dict(model.named_modules(remove_duplicate=False))
    by_pattern = defaultdict(list)
    for name in modules:
        by_pattern[get_pattern(name)].append(name)
    is_frozen = any(entry["frozen"] for entry in record["modules"])
    restored, merged = set(), set()
    for entry in record["modules"]:
        for saved_name in entry["names"]:
            candidates, is_required = _map_name(saved_name, model, record)
            names = [name for each in candidates for name in by_pattern.get(each) or [each] if name in modules]
            if is_required and not names:
                raise ValueError(f"the config's quantization_config names {saved_name}, which the model does not have")
            for name in names:
                if modules[name] not in restored:
                    restored.add(modules[name])
                    _apply_entry(model, name, entry, folds_by_default=not is_frozen)
                    if entry.get("merged"):
                        merged.add(modules[name])
    if record["modules"] and not restored:
        raise ValueError(f"the config's quantization_config names no module of a {type(model).__name__}")
    plan = plan_conversion(model, None, (), is_strict=False)
    for name, group in plan.groups.items():
        for layer in restored.intersection(group.consumers):
            vars(layer)["input_norms"] = (plan.modules[name],)
        if not merged.isdisjoint(group.consumers):
            fusion.merge_layers(restored.intersection(group.consumers), modules)


def _name_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Name the modules as in a model without wrappers. Where a wrapper shares a name, our module has it."""
    modules = sorted(model.named_modules(remove_duplicate=False), key=lambda item: _is_ours(item[1]))
    return {_WRAPPERS.sub("", f".{name}").removeprefix("."): module for name, module in modules}


def _find_submodels(model: torch.nn.Module) -> dict[str, str]:
    return {
        name: type(module).__name__.removeprefix("FSDP")
        for name, module in _name_modules(model).items()
        if is_pretrained_model(module)
    }


def _is_ours(module: torch.nn.Module) -> bool:
    return isinstance(module, QuantizedLinear | nn.RMSNorm | nn.MXNorm)


def _describe_module(module: torch.nn.Module) -> str | None:
    if isinstance(module, nn.GatedMLP):
        return json.dumps({"norm": None, "recipe": None, "frozen": False, "activation": module.activation})
    if not isinstance(module, QuantizedLinear | nn.RMSNorm | nn.MXNorm):
        return None
    norm = module.norm if isinstance(module, nn.NormLinear | nn.RMSNorm | nn.MXNorm) else None
    setting: dict[str, object] = {"norm": norm and asdict(norm), "recipe": module.recipe and asdict(module.recipe)}
    if isinstance(module, QuantizedLinear):
        setting["frozen"] = module.is_frozen and (REBASED if module.weight.is_rebased else True)
        setting["folded"] = module.is_frozen and module.weight.norm_weight is not None
        if isinstance(module, nn.Linear) and module.merged_layers:
            setting["merged"] = True
    elif (formula := find_formula(module)) is not None:
        setting |= {
            "frozen": module.frozen_weight is not None,
            "folded": module.fold_norm_weight,
            "formula": formula._asdict(),
        }
    return json.dumps(setting)


def _map_name(saved_name: str, model: torch.nn.Module, record: Record) -> tuple[list[str], bool]:
    """Return the names that a saved module may have in `model`, and whether the model must have one of them."""
    submodels = _find_submodels(model)
    if "submodels" not in record:
        # In version 1, the innermost model that shares the config wrote the names.
        base = next(name for name, module in model.named_modules() if module is model.base_model)
        inner = [name for name in submodels if model.get_submodule(name).config is model.config and name != base]
        names = {get_pattern(name) for name, _ in model.named_modules()}
        prefixes = [base] if get_pattern(join_names(base, saved_name)) in names else inner
        return [join_names(prefix, saved_name) for prefix in prefixes], True
    for ancestor in list_ancestors(saved_name):
        matches = [name for name, class_name in submodels.items() if class_name == record["submodels"].get(ancestor)]
        if list(record["submodels"].values()).count(record["submodels"].get(ancestor, "")) > 1 or len(matches) > 1:
            # As with T5's encoder and decoder, which have one class
            matches = [name for name in matches if name.rpartition(".")[2] == ancestor.rpartition(".")[2]]
        if matches:
            return [join_names(matches[0], saved_name.removeprefix(ancestor).removeprefix("."))], True
    # It is in a head or a vision encoder, which another class may lack.
    return [saved_name], False


def _apply_entry(model: torch.nn.Module, name: str, entry: Entry, folds_by_default: bool) -> None:
    module, recipe = model.get_submodule(name), _read_recipe(entry["recipe"])
    norm = None if entry["norm"] is None else Norm(**entry["norm"])
    if "activation" in entry:
        _restore_mlp(name, module, entry["activation"])
    elif isinstance(module, nn.NormLinear) and norm is not None:
        module.norm, module.recipe = norm, recipe
    elif norm is None and swap.is_linear(module):
        swap.convert_linear(module, recipe)
    elif norm is not None and (formula := _read_formula(entry, module)) is not None:
        module = _restore_norm(model, name, formula, norm, recipe)
        module.fold_norm_weight = norm.kind == "mx" and entry.get("folded", folds_by_default)
        if entry["frozen"]:
            module.set_frozen_weight(torch.empty(module.normalized_shape, dtype=torch.int32))
        mark_checkpoint_norm(module)
        return
    else:
        raise ValueError(
            f"the config's quantization_config describes {name} as a layer that its class, {type(module).__name__}, "
            "cannot be converted to: load the model with the class that builds that layer"
        )
    if entry["frozen"] and isinstance(module, QuantizedLinear):
        freeze_layer(module, torch.empty(module.in_features, dtype=torch.float32) if entry.get("folded") else None)
        if entry["frozen"] == REBASED:
            rebase_layer(module)


def _restore_mlp(name: str, module: torch.nn.Module, activation: str) -> None:
    if isinstance(module, nn.GatedMLP):
        module.activation = activation
    elif (formula := fusion.find_mlp_formula(module)) is None:
        raise ValueError(
            f"the config's quantization_config describes {name} as a gated MLP; got a {type(module).__name__}"
        )
    else:
        is_same = formula.activation == activation
        fusion.fuse_mlp(module, formula if is_same else formula._replace(activation=activation, activation_name=None))


def _restore_norm(
    model: torch.nn.Module, name: str, formula: NormFormula, norm: Norm, recipe: Recipe | None
) -> nn.RMSNorm | nn.MXNorm:
    """Change the module's class if it has the saved norm's parameter, and replace the module otherwise."""
    module = model.get_submodule(name)
    built = find_formula(module)
    if built is not None and built.has_weight == formula.has_weight and built.shape in (None, formula.shape):
        swap.convert_norm(module, formula, norm, recipe)
    else:
        setattr(
            model.get_submodule(get_parent_name(name)), name.rpartition(".")[2], swap.build_norm(formula, norm, recipe)
        )
    return model.get_submodule(name)  # type: ignore[return-value]


def _read_formula(entry: Entry, module: torch.nn.Module) -> NormFormula | None:
    if (fields := entry.get("formula")) is None:
        return None if "folded" in entry else find_formula(module)
    return NormFormula(tuple(fields["shape"]), fields["eps"], fields["weight_offset"], fields["has_weight"])


def _read_recipe(fields: _RecipeFields | None) -> Recipe | None:
    if fields is None:
        return None
    formats = fields["input"], fields["weight"], fields["grad"], fields.get("saved")
    input, weight, grad, saved = (None if each is None else Format(**each) for each in formats)
    return Recipe(input, weight, grad, fields["exact"], saved)
