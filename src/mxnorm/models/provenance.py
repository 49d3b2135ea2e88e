"""Which norm a model's checkpoint was trained with."""

from collections.abc import Mapping

import torch

from .. import nn
from ..core.norm import Norm
from . import blocks

_CHECKPOINT_NORM = "_mxnorm_checkpoint_norm"


def mark_checkpoint_norm(module: nn.RMSNorm | nn.MXNorm) -> None:
    """Record that the module's present norm came from a checkpoint."""
    vars(module)[_CHECKPOINT_NORM] = module.norm


def get_checkpoint_norm(name: str, modules: Mapping[str, torch.nn.Module]) -> Norm | None:
    """Return the norm that the module had when `from_pretrained` loaded it, or None if it was not loaded."""
    module = modules[name]
    if _CHECKPOINT_NORM in vars(module):
        return vars(module)[_CHECKPOINT_NORM]
    parent_name = name.rpartition(".")[0]
    # Transformers' loader marks each parameter. A deep copy or an offloading hook drops the mark.
    if any(getattr(parameter, "_is_hf_initialized", False) for parameter in modules[parent_name].parameters()):
        return Norm("rms")
    # A config keeps the checkpoint's name when it only serves to build a new model, whose norm weights are all equal.
    if not getattr(blocks.get_config(parent_name, modules), "name_or_path", ""):
        return None
    weight = module._parameters.get("weight")
    if weight is None or weight.is_meta:
        return Norm("rms") if "_hf_hook" in vars(module) else None
    local_weight = getattr(weight, "to_local", weight.detach)()
    return Norm("rms") if (local_weight != local_weight[:1]).any() else None
