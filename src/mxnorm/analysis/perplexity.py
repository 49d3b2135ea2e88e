"""Measuring a model's perplexity as saved and in other formats."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import nn
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..utils.errors import UserError
from .conversion import convert_model
from .schemes import Scheme


@dataclass
class Result:
    norm: str
    format: str  # "as saved", "none" or a scheme's name
    quantised: str  # "weights", or "weights and activations"; empty in the rows without a scheme
    quantised_share: float  # The fraction of the parameters.
    loss: float
    perplexity: float


@dataclass
class Evaluation:
    model: str
    text: str
    device: str
    dtype: str
    tokens: int
    length: int
    results: list[Result]


class Variant(NamedTuple):
    format: str
    quantized: str
    model: torch.nn.Module


def create_variants(model: torch.nn.Module, schemes: Sequence[Scheme], norm: Norm | None) -> list[Variant]:
    """Convert all variants up front, so that conversion errors come first. They share `model`'s parameters."""
    recipes: list[tuple[str, str, Recipe | None]] = [("none", "", None)] if norm else []
    for name, format in ((scheme.name, scheme.format) for scheme in schemes):
        recipes.append((name, "weights", Recipe(None, format, None)))
        recipes.append((name, "weights and activations", Recipe(format, format, None)))
    try:
        variants = [Variant(name, quantized, _convert_copy(model, recipe, norm)) for name, quantized, recipe in recipes]
    except (TypeError, ValueError) as error:
        raise UserError(f"the model cannot be converted: {error}") from None
    return [Variant("as saved", "", model), *variants]


def _convert_copy(model: torch.nn.Module, recipe: Recipe | None, norm: Norm | None) -> torch.nn.Module:
    model_copy = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    convert_model(model_copy, norm, recipe)
    return model_copy


@torch.inference_mode()
def measure_perplexity(variant: Variant, windows: Sequence[torch.Tensor], advance: Callable[[], None]) -> Result:
    """Measure the perplexity over all tokens except the first of each window."""
    total = 0.0
    for window in windows:
        logits = variant.model(window, use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits.float(), window[0, 1:], reduction="sum").item()
        advance()
    loss = total / sum(window.numel() - 1 for window in windows)
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return Result(
        _describe_norm(variant.model),
        variant.format,
        variant.quantized,
        _compute_quantized_fraction(variant.model),
        loss,
        perplexity,
    )


def _describe_norm(model: torch.nn.Module) -> str:
    powers = sorted({module.norm.p for module in model.modules() if isinstance(module, nn.MXNorm)})
    if powers:
        return "MXNorm, " + ", ".join(f"p={p}" for p in powers)
    return "RMSNorm" if any("RMSNorm" in type(module).__name__ for module in model.modules()) else "its own"


def _compute_quantized_fraction(model: torch.nn.Module) -> float:
    layers = [m for m in model.modules() if isinstance(m, nn.Linear) and m.recipe and m.recipe.weight]
    sizes = [(layer.in_features * layer.out_features, layer.is_frozen) for layer in layers]
    total = sum(parameter.numel() for parameter in model.parameters()) + sum(size for size, frozen in sizes if frozen)
    return sum(size for size, _ in sizes) / total
