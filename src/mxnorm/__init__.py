"""Normalisation fused with block quantisation. Public names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import compat as compat
    from . import nn as nn
    from .analysis.storage_error import census as census
    from .core.formats import Format as Format
    from .core.norm import Norm as Norm
    from .core.norm import correction as correction
    from .core.qtensor import QTensor as QTensor
    from .core.recipe import Recipe as Recipe
    from .functional.gated import gated_quantize as gated_quantize
    from .functional.matmul import linear as linear
    from .functional.norm_quantize import NormOutput as NormOutput
    from .functional.norm_quantize import norm_quantize as norm_quantize
    from .functional.norms import mx_norm as mx_norm
    from .functional.norms import rms_norm as rms_norm
    from .functional.quantize import fake_quantize as fake_quantize
    from .functional.quantize import quantize as quantize
    from .functional.quantize import quantize_both as quantize_both
    from .kernels.backend import backend as backend
    from .models.convert import convert as convert
    from .models.describe import describe as describe
    from .models.families import register_family as register_family
    from .models.freeze import freeze as freeze
    from .models.freeze import unfreeze as unfreeze

__version__ = "0.6.0"

_MODULES = {
    "Format": "core.formats",
    "Norm": "core.norm",
    "NormOutput": "functional.norm_quantize",
    "QTensor": "functional.quantize",
    "Recipe": "core.recipe",
    "backend": "kernels.backend",
    "census": "analysis.storage_error",
    "convert": "models.convert",
    "correction": "core.norm",
    "describe": "models.describe",
    "fake_quantize": "functional.quantize",
    "freeze": "models.freeze",
    "gated_quantize": "functional.gated",
    "linear": "functional.matmul",
    "mx_norm": "functional.norms",
    "norm_quantize": "functional.norm_quantize",
    "quantize": "functional.quantize",
    "quantize_both": "functional.quantize",
    "register_family": "models.families",
    "rms_norm": "functional.norms",
    "unfreeze": "models.freeze",
}
_SUBPACKAGES = ("compat", "nn")
__all__ = [*_MODULES, *_SUBPACKAGES]
# A saved QTensor refers to this name.
_MODULES["rebuild_qtensor"] = "functional.quantize"


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
