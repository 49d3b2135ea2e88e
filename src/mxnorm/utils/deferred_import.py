"""Imports `mxnorm.hf` once the program uses Transformers, so that no model with our modules is saved without it."""

import sys
from importlib import import_module

import torch


def is_pretrained_model(module: torch.nn.Module) -> bool:
    """Test for Transformers' PreTrainedModel without importing it. Before it is imported, no instance can exist."""
    return isinstance(module, _get_pretrained_model_class() or ())


def import_hf_if_needed(*_registration: object) -> None:
    """Import `mxnorm.hf` if Transformers' models are imported. It also serves as a module registration hook."""
    if "mxnorm.hf" not in sys.modules and _get_pretrained_model_class() is not None:
        import_module("mxnorm.hf")


def _get_pretrained_model_class() -> type | None:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
