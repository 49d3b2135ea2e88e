"""Fuses a converted model's gated MLPs, and merges the layers that take one norm's output."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from .. import nn
from ..core.activations import ACTIVATIONS
from ..functional.stacked_weights import MAX_STACKED_WEIGHTS
from . import forward_methods, swap
from .names import get_parent_name
from .norm_probe import run_probe

_INPUT_NAMES = (("gate_proj", "up_proj"), ("gate_up_proj",))
_PROBE_WIDTH = 16


class MLPFormula(NamedTuple):
    """down_proj(activation(gate) * up)"""

    input_names: tuple[str, ...]
    activation_name: str | None  # of the submodule that computes it
    activation: str


def find_mlp_formula(module: torch.nn.Module) -> MLPFormula | None:
    """Return how `module` computes a gated MLP, or None if its output on a test input differs from every formula."""
    children = module._modules
    input_names = next((names for names in _INPUT_NAMES if {*names, "down_proj"} <= children.keys()), None)
    if input_names is None or module._parameters or module._buffers or hasattr(module, "norm"):
        return None
    other_names = [name for name in children if name not in (*input_names, "down_proj")]
    if len(other_names) > 1 or any(module.get_submodule(name).state_dict() for name in other_names):
        return None
    generator = torch.Generator().manual_seed(0)
    x, gate_weight, up_weight, down_weight = torch.randn(
        4, _PROBE_WIDTH, _PROBE_WIDTH, generator=generator, dtype=torch.float64, device="cpu"
    )
    # Large rows expose a clamp.
    x = (x * torch.logspace(-1, 3, _PROBE_WIDTH, dtype=torch.float64, device="cpu")[:, None])[None]
    weights = {"gate_proj": gate_weight, "up_proj": up_weight, "gate_up_proj": torch.cat([gate_weight, up_weight], 1)}
    probe = copy.copy(module)
    # The class's method runs no hooks, and no kernel that has replaced it on the instance.
    vars(probe).update(
        {name: partial(type(children[name]).forward, module.get_submodule(name)) for name in other_names},  # type: ignore[union-attr]
        **{name: partial(torch.matmul, other=weights[name]) for name in input_names},
        down_proj=partial(torch.matmul, other=down_weight),
        training=True,
    )
    actual = run_probe(type(module).forward, probe, x)
    for name, function in ACTIVATIONS.items() if actual is not None else ():
        if torch.allclose(actual, (function(x @ gate_weight) * (x @ up_weight)) @ down_weight, rtol=1e-7, atol=1e-7):  # type: ignore[arg-type]
            return MLPFormula(input_names, next(iter(other_names), None), name)
    return None


def fuse_mlp(module: torch.nn.Module, formula: MLPFormula) -> None:
    swap.change_class(module, nn.GatedMLP, {"norm": None, **formula._asdict()})


def fuse_mlps(modules: Iterable[torch.nn.Module]) -> None:
    """Fuse each gated MLP in `modules` that has one of our layers."""
    for module in modules:
        has_layers = any(isinstance(child, nn.Linear) for child in module.children())
        if not has_layers or isinstance(module, nn.GatedMLP) or hasattr(type(module), "unshard"):
            continue
        if forward_methods.has_replaceable_forward(module) and (formula := find_mlp_formula(module)):
            fuse_mlp(module, formula)


def merge_layers(consumers: Iterable[torch.nn.Module], modules: Mapping[str, torch.nn.Module]) -> None:
    """Let the first of a norm's consumers in each parent compute its siblings' outputs too."""
    layers, by_parent = {layer for layer in consumers if type(layer) is nn.Linear}, defaultdict(list)
    for name, module in modules.items():
        if module in layers:
            layers.remove(module)
            by_parent[get_parent_name(name)].append(module)
    for siblings in by_parent.values():
        first, *others = siblings[:MAX_STACKED_WEIGHTS]
        vars(first)["merged_layers"] = tuple(others)
