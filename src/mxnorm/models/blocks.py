"""Finds the decoder and encoder layers of the Transformers models in a module tree, and the parts that stay."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from ..utils.deferred_import import is_pretrained_model
from .names import get_parent_name, list_ancestors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

type ModulesByName = Mapping[str, torch.nn.Module]


def find_blocks(modules: ModulesByName) -> list[str]:
    """Return the names of Transformers' repeated layers, without those nested in another."""
    blocks: dict[str, None] = {}
    for name, module in modules.items():
        ancestors = list_ancestors(name)
        is_list_item = isinstance(modules[get_parent_name(name)], torch.nn.ModuleList) and bool(module._modules)
        is_repeated = is_list_item and any(is_pretrained_model(modules[ancestor]) for ancestor in ancestors)
        is_layer = any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)
        if (is_layer or is_repeated) and not any(ancestor in blocks for ancestor in ancestors):
            blocks[name] = None
    return list(blocks)


def get_config(name: str, modules: ModulesByName) -> "PreTrainedConfig | None":
    """Return the config of the nearest module at or above `name` that has one, or else of a module inside it."""
    nearest = [*(modules[ancestor] for ancestor in reversed(list_ancestors(name))), *modules[name].modules()]
    configs = (vars(module).get("config") for module in nearest)
    return next((config for config in configs if hasattr(config, "get_text_config")), None)


def is_in_other_modality(name: str, modules: ModulesByName) -> bool:
    """Return whether a block of a multimodal model belongs to a vision or audio encoder, or to its projector."""
    models = [modules[ancestor] for ancestor in list_ancestors(name) if is_pretrained_model(modules[ancestor])]
    if not models or not (outer_config := get_config("", {"": models[0]})) or not outer_config.sub_configs:
        return False
    # `get_text_config` returns the outer config itself where there is no such nested one.
    text_types = {type(outer_config.get_text_config(decoder=True)), type(outer_config.get_text_config(encoder=True))}
    return type(get_config(name, modules)) not in (text_types - {type(outer_config)} or text_types)


def is_router(name: str, modules: ModulesByName) -> bool:
    """Return whether a linear layer chooses or weights experts. A small error there changes which expert runs."""
    parent = modules[get_parent_name(name)]
    is_beside_experts = "experts" in parent._modules and re.search(r"(gate|router)$", name) is not None
    return is_beside_experts or re.search("Router|Gating|MoeGate|MoEGate", type(parent).__name__) is not None
