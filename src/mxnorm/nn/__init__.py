"""Modules."""

from torch.nn.modules.module import register_module_module_registration_hook

from ..utils.deferred_import import import_hf_if_needed
from .gated_mlp import GatedMLP
from .linear import Linear, NormLinear
from .norms import MXNorm, RMSNorm

__all__ = ["GatedMLP", "Linear", "MXNorm", "NormLinear", "RMSNorm"]

# One of these modules may be assigned into a Transformers model without any other call to this package.
register_module_module_registration_hook(import_hf_if_needed)
